"""The two-way mapping between the values of a space and the leaves of its spec."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from marlspec.data import shapes
from marlspec.data.arrays import NUMPY_DTYPES, as_numbers, to_array
from marlspec.data.buffer import blank
from marlspec.data.errors import Code, Key, Violation
from marlspec.data.shapes import Shape
from marlspec.specs.base import TensorSpec
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import choices_ndim, choices_of, takes_mask
from marlspec.specs.mapping import leaves_of

Masks = list[np.ndarray | None]
Sampler = Callable[[int], Any]


class Misfit(ValueError):
    """A value or a mask lacks the structure of its space.

    Attributes:
        key: The names from the root of the space to the fault.
        problem: What was expected and what was found.
        code: The sort of fault.
    """

    def __init__(self, key: Key, problem: str, code: Code = Code.TYPE) -> None:
        super().__init__(key, problem)
        self.key, self.problem, self.code = key, problem, code

    def __str__(self) -> str:
        return str(Violation(self.key, (), self.problem))

    def under(self, name: str) -> "Misfit":
        """The same fault, seen from one level up."""
        return Misfit((name, *self.key), self.problem, self.code)


@contextmanager
def under(name: str) -> Iterator[None]:
    """Puts `name` in front of the key of a `Misfit`."""
    try:
        yield
    except Misfit as misfit:
        raise misfit.under(name) from None


class Codec(ABC):
    """Takes the values of one space apart into *parts*, one per leaf, and puts them together.

    Subclasses are frozen dataclasses, so codecs are hashable, and equal ones convert identically.
    """

    @property
    @abstractmethod
    def spec(self) -> TensorSpec:
        """A leaf on the CPU, or a composite of shape `()`. Clone it before changing it."""

    @cached_property
    def leaves(self) -> tuple[tuple[Key, Leaf], ...]:
        """Each leaf with its key, in the order of the parts. A bare leaf has the key `()`."""
        return tuple(leaves_of(self.spec))

    @property
    def is_plain(self) -> bool:
        """Whether a value is, as it stands, the only part, and that of a static tensor leaf."""
        return False

    @property
    def is_one_part(self) -> bool:
        """Whether a value that is an array is, as it stands, the only part."""
        return self.is_plain

    @property
    def samplers(self) -> dict[int, Sampler]:
        """By position, a function from a seed to a part, where the leaf's `rand` won't do."""
        return {}

    @abstractmethod
    def split(self, value: Any) -> list[Any]:
        """The parts, without offsets. They aren't cast, copied or checked for shape.

        Raises:
            Misfit: The structure is wrong.
        """

    @abstractmethod
    def join(self, parts: Sequence[Any]) -> Any:
        """The value in the form that the space contains. It may share memory with the parts.

        Raises:
            Misfit: The parts contradict each other, as a sequence's do if their lengths differ.
        """

    def split_columns(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        """`split` for several agents' values: for each leaf, the part of each.

        Raises:
            Misfit: One of them has the wrong structure. `split` tells which.
        """
        return [values] if self.is_one_part else list(zip(*map(self.split, values)))

    # Several values at once, with one more dim in front of each part

    def split_each(self, values: Any) -> list[Any]:
        """`split` for a tuple of values."""
        if not isinstance(values, tuple | list | np.ndarray) or getattr(values, "ndim", 1) == 0:
            raise Misfit((), f"expected a tuple of items, found {type(values).__name__}")
        if not len(values):
            return [empty(leaf, (0, *leaf.shape)) for _, leaf in self.leaves]
        columns = []
        for (key, leaf), column in zip(self.leaves, self.split_columns(tuple(values))):
            array = as_numbers(column)
            if array is None:
                problem = f"expected numbers of shape {tuple(leaf.shape)} in each item"
                raise Misfit(key, f"{problem}, found items that differ or aren't numbers")
            columns.append(array)
        return columns

    def join_each(self, parts: Sequence[Any]) -> Any:
        """The inverse of `split_each`."""
        return tuple(self.join(row) for row in zip(*parts))

    def split_batch(self, batch: Any) -> list[Any]:
        """`split` for a value of Gymnasium's `batch_space` of this space."""
        return self.split_each(batch)

    def join_batch(self, parts: Sequence[Any]) -> Any:
        """The inverse of `split_batch`."""
        return self.join_each(parts)

    # Masks

    @cached_property
    def mask_shapes(self) -> tuple[Shape | None, ...]:
        """The shape of each leaf's mask, or `None` if it has no options.

        It is `(leaf._choices.total,)`, after the leading dims of a `MultiBinary` of a higher rank.
        One mask serves all the items of a sequence.
        """
        return tuple(_mask_shape(leaf) for _, leaf in self.leaves)

    def mask_parts(self, mask: Any) -> Masks:
        """A mask in Gymnasium's form, or one flat array, as new bool arrays of `mask_shapes`.

        A leaf without options, or without a mask, gets `None`.

        Raises:
            Misfit: The mask is malformed.
        """
        if mask is None:
            return [None] * len(self.leaves)
        array = None if is_nested(mask) else as_numbers(mask)
        return self._nested_masks(mask) if array is None else self._flat_masks(array)

    def shared_mask_parts(self, mask: Any) -> Masks:
        """`mask_parts` for one mask of all items, or for equal ones, one for each."""
        try:
            return self.mask_parts(mask)
        except Misfit:
            if not (isinstance(mask, tuple | list) and mask and np.iterable(mask[0])):
                raise
        first, *rest = map(self.mask_parts, mask)
        if not all(np.array_equal(a, b) for other in rest for a, b in zip(first, other)):  # type: ignore[arg-type]
            problem = "expected one mask for all items, found masks that differ"
            raise Misfit((), f"{problem}: put those into the observation", Code.MASK)
        return first

    def _nested_masks(self, mask: Any) -> Masks:
        raise Misfit((), f"expected an array as the mask, found {type(mask).__name__}")

    @cached_property
    def _mask_sizes(self) -> list[int]:
        return [0 if shape is None else math.prod(shape) for shape in self.mask_shapes]

    def _flat_masks(self, array: np.ndarray) -> Masks:
        sizes = self._mask_sizes
        if array.size != sum(sizes):
            raise Misfit(
                (), f"expected a mask of shape ({sum(sizes)},), found {array.shape}", Code.SHAPE
            )
        legal = array.astype(bool)
        if array.dtype != bool and np.count_nonzero(legal != array):
            raise Misfit(
                (), f"expected a mask of 0s and 1s, found {array[legal != array][0]}", Code.MASK
            )
        masks: Masks = []
        rest = legal.ravel()
        for shape, size in zip(self.mask_shapes, sizes):
            masks.append(None if shape is None else rest[:size].reshape(shape))
            rest = rest[size:]
        return masks


def is_nested(mask: Any) -> bool:
    """Whether a mask has parts, and isn't one flat array or list."""
    if not isinstance(mask, (tuple, list)):
        return type(mask) is not np.ndarray and isinstance(mask, Mapping)
    return not (mask and all(isinstance(item, int | float | np.generic) for item in mask))


def empty(leaf: Any, shape: Shape) -> np.ndarray:
    """An array in the leaf's dtype, for a shape with no elements."""
    return np.zeros(shape, NUMPY_DTYPES[leaf.dtype])


def neutral_part(leaf: Leaf) -> Any:
    """A part that says nothing, and is in the leaf: the value nearest 0, no items, or `None`."""
    if leaf.dtype is None or leaf.is_dynamic:
        return blank(leaf)
    return to_array(leaf.project(leaf.zero()))


def _mask_shape(leaf: Leaf) -> Shape | None:
    if not takes_mask(leaf):
        return None
    batch = shapes.leading(leaf.shape, choices_ndim(leaf))
    return (*(size for size in batch if size != -1), choices_of(leaf).total)
