"""Codecs for the spaces that become one leaf."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.utils.env_checker import data_equivalence

from marlspec.adapters.spaces.codec import Codec, Masks, Misfit, Sampler
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import Code
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import choices_of
from marlspec.specs.leaves.non_tensor import NonTensorSpec

_CONTAINERS = (spaces.Dict, spaces.Tuple, spaces.OneOf, spaces.Sequence, spaces.Graph)


@dataclass(frozen=True)
class ArrayCodec(Codec):
    """A `Box`: the value is the part."""

    leaf: Leaf
    dtype: np.dtype[Any]

    @property
    def spec(self) -> Leaf:
        return self.leaf

    @property
    def is_plain(self) -> bool:
        return True

    def split(self, value: Any) -> list[Any]:
        return [value]

    def join(self, parts: Sequence[Any]) -> Any:
        return np.asarray(parts[0], self.dtype)

    def split_batch(self, batch: Any) -> list[Any]:
        is_empty = isinstance(batch, tuple | list) and not batch
        return self.split_each(batch) if is_empty else self.split(batch)

    def join_batch(self, parts: Sequence[Any]) -> Any:
        return self.join(parts)


@dataclass(frozen=True)
class BitsCodec(ArrayCodec):
    """A `MultiBinary`, in whose masks 0 and 1 force a bit and 2 leaves it free."""

    def _nested_masks(self, mask: Any) -> Masks:
        array = as_numbers(mask)
        return super()._nested_masks(mask) if array is None else self._flat_masks(array)

    def _flat_masks(self, array: np.ndarray) -> Masks:
        shape = tuple(self.leaf.shape)
        if array.size == 2 * self.leaf.shape.numel():
            return super()._flat_masks(array)
        if array.size != self.leaf.shape.numel():
            raise Misfit((), f"expected a mask of shape {shape}, found {array.shape}")
        strange = (array != 0) & (array != 1) & (array != 2)
        if strange.any():
            raise Misfit((), f"expected a mask of 0s, 1s and 2s, found {array[strange][0]}")
        return super()._flat_masks(np.stack([array != 1, array != 0], -1))


@dataclass(frozen=True)
class IndexCodec(ArrayCodec):
    """A `Discrete`, whose part counts from 0."""

    start: tuple[int, ...]

    @cached_property
    def is_plain(self) -> bool:
        return not any(self.start)

    @cached_property
    def _offset(self) -> np.ndarray:
        return np.array(self.start, self.dtype).reshape(self.leaf.shape)

    def split(self, value: Any) -> list[Any]:
        array = None if self.is_plain else as_numbers(value)
        if array is not None and not array.ndim and self.leaf.shape == (1,):
            array = array.reshape(1)  # A single number is taken, and needs the offset too.
        if array is None or array.shape[array.ndim - self.leaf.ndim :] != self.leaf.shape:
            return [value]  # The caller's check of the form finds what is wrong, if anything.
        if array.dtype.kind == "f":
            return [array - self._offset]
        # In a narrow dtype, a value outside the space could wrap around into it.
        return [np.subtract(array.astype(np.int64), self._offset.astype(np.int64))]

    def join(self, parts: Sequence[Any]) -> Any:
        array = np.asarray(parts[0], self.dtype)
        return array[()] if self.is_plain else array + self._offset


@dataclass(frozen=True)
class MultiIndexCodec(IndexCodec):
    """A `MultiDiscrete`, whose masks are nested tuples with an array for each element."""

    def join(self, parts: Sequence[Any]) -> Any:
        return np.asarray(super().join(parts))

    def _nested_masks(self, mask: Any) -> Masks:
        arrays = _arrays_in(mask)
        if arrays is None:
            return super()._nested_masks(mask)
        expected, found = list(choices_of(self.leaf).sizes), [array.size for array in arrays]
        if found != expected:
            raise Misfit((), f"expected masks of sizes {expected}, found {found}")
        return self._flat_masks(np.concatenate([np.zeros(0, bool), *arrays]))


@dataclass(frozen=True, eq=False)
class ObjectCodec(Codec):
    """A space that no tensor describes: the value is kept as non-tensor data."""

    space: Space[Any]

    @cached_property
    def spec(self) -> Leaf:
        return NonTensorSpec((), "cpu")

    @property
    def samplers(self) -> dict[int, Sampler]:
        return {0: self._sample}

    def split(self, value: Any) -> list[Any]:
        return [value]

    def join(self, parts: Sequence[Any]) -> Any:
        return parts[0]

    def mask_parts(self, mask: Any) -> Masks:
        if mask is not None:
            name = type(self.space).__name__
            problem = f"expected None as the mask for {name}, whose values aren't tensors"
            raise Misfit((), f"{problem}: put that mask into the observation", Code.MASK)
        return [None]

    def _sample(self, seed: int) -> Any:
        space = copy.deepcopy(self.space)  # The env's own generator stays as it is.
        space.seed(seed)
        return space.sample()

    def __hash__(self) -> int:
        return hash(type(self.space))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectCodec) and (
            self.space is other.space
            or data_equivalence(_contents(self.space), _contents(other.space), exact=True)
        )


def _contents(item: Any) -> Any:
    """What to compare: a custom space seldom defines `==`, so its attributes stand in for it."""
    if isinstance(item, _CONTAINERS) or (
        isinstance(item, Space) and type(item).__eq__ is object.__eq__
    ):
        return type(item), _contents({**vars(item), "_np_random": None})
    if isinstance(item, dict):
        return {key: _contents(value) for key, value in item.items()}
    return list(map(_contents, item)) if isinstance(item, tuple | list) else item


def _arrays_in(mask: Any) -> list[np.ndarray] | None:
    """The flat arrays in nested tuples, or `None` if there is anything else."""
    array = as_numbers(mask)
    if array is not None and array.size:
        return list(array.reshape(-1, array.shape[-1])) if array.ndim else None
    if not isinstance(mask, tuple | list):
        return None
    found = [_arrays_in(item) for item in mask]
    if any(arrays is None for arrays in found):
        return None
    return [array for arrays in found for array in arrays or ()]
