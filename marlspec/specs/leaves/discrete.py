"""Leaves that hold choices among options: as indices, as bits and as one-hots."""

import operator
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from marlspec.data import shapes
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import Place, SpecError, show_dtype
from marlspec.data.shapes import Shape, ShapeLike
from marlspec.specs.base import Device
from marlspec.specs.leaves.base import Leaf, Move
from marlspec.specs.leaves.choices import Choices
from marlspec.specs.leaves.interval import Interval, limits, to_ordinal
from marlspec.specs.leaves.ranges import RangeLeaf


class IndexLeaf(RangeLeaf):
    """Whole numbers from 0 up. The interval is in int64 if the dtype is a float."""

    def _set_counts(self, counts: Any) -> None:
        dtype = self._dtype
        floating = dtype.is_floating_point
        most = int(2 / torch.finfo(dtype).eps) if floating else limits(dtype)[1]
        if isinstance(counts, int):
            largest = counts
        elif counts.numel():
            largest = int(counts.max())
        else:
            largest = 1
        if largest > most + 1:
            raise SpecError(
                f"expected at most {most + 1} options for {show_dtype(dtype)}, found {largest}"
            )
        high = torch.as_tensor(counts - 1, dtype=torch.int64 if floating else dtype, device="cpu")
        self._interval = Interval(high.new_zeros(()), high)

    def _sample(self, shape: Shape, generator: torch.Generator | None) -> Tensor:
        return self._cast(self._interval.sample(shape, self._device, generator))

    def _corrected(self, block: Tensor) -> Tensor | None:
        return self._nearest(block) if block.is_floating_point() else self._interval.clamped(block)

    def _nearest(self, block: Tensor) -> Tensor:
        return self._cast(self._interval.nearest(block))

    def _cast(self, block: Tensor) -> Tensor:
        return block if block.dtype is self._dtype else block.to(self._dtype)

    def _expected(self, position: Shape) -> str:
        return f"an integer in [0, {int(self._bounds_at(position)[1])}]"


class DiscreteTensorSpec(IndexLeaf):
    """An index below `n`.

    >>> DiscreteTensorSpec(3).rand(mask=torch.tensor([False, False, True]))
    tensor(2)
    """

    def __init__(
        self,
        n: int,
        shape: ShapeLike | None = (),
        device: Device | None = None,
        dtype: torch.dtype | None = torch.int64,
    ) -> None:
        super().__init__(() if shape is None else shape, device, dtype or torch.int64)
        self._n = _read_count(n, least=1)
        self._set_counts(self._n)

    @property
    def n(self) -> int:
        """The number of options."""
        return self._n

    def to_one_hot(self, x: Tensor) -> Tensor:
        """Indices as bool one-hots along a new last dim."""
        return self._choices.one_hot(_checked(self, x).long().unsqueeze(-1))

    def to_one_hot_spec(self) -> "OneHotDiscreteTensorSpec":
        """The spec of what `to_one_hot` gives."""
        return OneHotDiscreteTensorSpec(self._n, (*self._shape, self._n), self._device)

    def _arguments(self) -> dict[str, Any]:
        return {"n": self._n}

    @cached_property
    def _choices(self) -> Choices:
        return Choices((self._n,))


class MultiDiscreteTensorSpec(IndexLeaf):
    """An index below each element of `nvec`, which may have any rank.

    `shape` must end in the shape of `nvec`. A mask has the options of all elements side by side.
    """

    def __init__(
        self,
        nvec: Any,
        shape: ShapeLike | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = torch.int64,
    ) -> None:
        self._nvec = _read_counts(nvec)
        super().__init__(self._nvec.shape if shape is None else shape, device, dtype or torch.int64)
        _require_ending(self._shape, self._nvec.shape)
        self._set_counts(self._nvec)

    @property
    def nvec(self) -> Tensor:
        """The number of options of each element."""
        return self._nvec.to(self._device, copy=True)

    def to_one_hot(self, x: Tensor) -> Tensor:
        """Indices as bool one-hots side by side, in place of the dims of `nvec`."""
        batch = shapes.leading(_checked(self, x).shape, self._nvec.ndim)
        return self._choices.one_hot(x.long().reshape(*batch, self._nvec.numel()))

    def to_one_hot_spec(self) -> "MultiOneHotDiscreteTensorSpec":
        """The spec of what `to_one_hot` gives."""
        shape = (*shapes.leading(self._shape, self._nvec.ndim), self._choices.total)
        return MultiOneHotDiscreteTensorSpec(self._choices.sizes, shape, self._device)

    def _arguments(self) -> dict[str, Any]:
        return {"nvec": self._nvec}

    @cached_property
    def _choices(self) -> Choices:
        return Choices(tuple(self._nvec.flatten().tolist()))

    @property
    def _choices_ndim(self) -> int:
        return self._nvec.ndim

    def _regroup(self, start: int, stop: int, sizes: Shape) -> Self:
        spec, batch_ndim = super()._regroup(start, stop, sizes), self.ndim - self._nvec.ndim
        if start <= batch_ndim:
            return spec
        # Dims made within `nvec` stay part of it, even those of size 1.
        nvec = spec._nvec.expand(spec._shape[batch_ndim:])
        return type(self)(nvec, spec._shape, self._device, self._dtype)

    def _moved(self, shape: Shape, move: Move) -> Self:
        nvec = move(self._nvec)
        while nvec.ndim > max(self._nvec.ndim, 1) and len(nvec) == 1:
            nvec = nvec[0]
        ending = shape[len(shape) - nvec.ndim :]
        if nvec is self._nvec and ending == nvec.shape:
            return super()._moved(shape, move)
        return type(self)(nvec.expand(ending), shape, self._device, self._dtype)

    def _placeholder(self, shape: Shape) -> Self:
        ending = shape[len(shape) - self._nvec.ndim :]
        nvec = self._nvec if ending == self._nvec.shape else np.ones(ending, dtype=np.int64)
        return type(self)(nvec, shape, self._device, self._dtype)


class BinaryDiscreteTensorSpec(IndexLeaf):
    """`n` bits along the last dim, each 0 or 1.

    A mask of width `n` says which bits may be 1. One of width `2 * n` says, bit by bit, whether it
    may be 0 and whether it may be 1.
    """

    _event_ndim = 1

    def __init__(
        self,
        n: int,
        shape: ShapeLike | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = torch.int8,
    ) -> None:
        n = _read_width(n, shape)
        super().__init__(n if shape is None else shape, device, dtype or torch.int8)
        _require_ending(self._shape, (n,))
        self._set_counts(2)

    @property
    def n(self) -> int:
        """The number of bits."""
        return self._shape[-1]

    def _arguments(self) -> dict[str, Any]:
        return {"n": self.n}

    @cached_property
    def _choices(self) -> Choices:
        return Choices((2,) * self.n)

    def _placeholder(self, shape: Shape) -> Self:
        return type(self)(shape[-1], shape, self._device, self._dtype)

    def _options(self, mask: Tensor) -> Tensor:
        if mask.shape[-1:] != (self.n,):
            return mask
        return torch.stack([torch.ones_like(mask), mask], -1).flatten(-2)


class OneHotLeaf(Leaf):
    """One-hots side by side along the last dim, for the values of an index spec."""

    _event_ndim = 1
    _layout: Choices

    def to_categorical(self, x: Tensor) -> Tensor:
        """One-hots as int64 indices."""
        return self._to_raw(_checked(self, x))

    @property
    def _choices(self) -> Choices:
        return self._layout

    def _from_picks(self, picks: Tensor) -> Tensor:
        return self._layout.one_hot(picks).to(self._dtype)

    def _sample(self, shape: Shape, generator: torch.Generator | None) -> Tensor:
        anything = torch.ones(shape, dtype=torch.bool, device=self._device)
        return self._draw(shape, anything, generator)

    def _contains(self, block: Tensor) -> Tensor:
        return (self._nearest(block) == block).all(-1)

    def _nearest(self, block: Tensor) -> Tensor:
        return self._from_picks(self._picks(block))

    def _expected(self, position: Shape) -> str:
        sizes = self._layout.sizes
        return "a one-hot" if len(sizes) == 1 else f"one-hots of sizes {list(sizes)}"

    def _picks(self, block: Tensor) -> Tensor:
        if block.is_floating_point():
            return self._layout.best(block.nan_to_num(0.0, torch.inf, -torch.inf))
        return self._layout.best(to_ordinal(block, block.dtype))

    def _from_raw(self, block: np.ndarray, at: Place) -> Tensor:
        if not self._layout.sizes or (
            block.dtype == bool and block.shape[1:][-1:] == self._shape[-1:]
        ):
            return super()._from_raw(block, at)
        picks = self._tensor(block, self._raw_shape, torch.int64, at)
        picks = picks if len(self._raw_shape) == self.ndim else picks.unsqueeze(-1)
        counts = picks.new_tensor(self._layout.sizes).expand_as(picks)
        outside = (picks < 0) | (picks >= counts)
        if outside.any():
            last, found = counts[outside][0] - 1, picks[outside][0]
            raise at.error(0, f"expected an index in [0, {last}], found {found}")
        return self._from_picks(picks)


class OneHotDiscreteTensorSpec(OneHotLeaf):
    """One of `n` options, as a one-hot along the last dim.

    >>> OneHotDiscreteTensorSpec(3).encode(1)
    tensor([False,  True, False])
    """

    def __init__(
        self,
        n: int,
        shape: ShapeLike | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = torch.bool,
    ) -> None:
        n = _read_width(n, shape)
        super().__init__(n if shape is None else shape, device, dtype or torch.bool)
        _require_ending(self._shape, (n,))
        self._layout = Choices((n,) if n else ())

    @property
    def n(self) -> int:
        """The number of options."""
        return self._shape[-1]

    def to_categorical_spec(self) -> DiscreteTensorSpec:
        """The spec of what `to_categorical` gives."""
        return DiscreteTensorSpec(self.n, self._shape[:-1], self._device)

    def _arguments(self) -> dict[str, Any]:
        return {"n": self.n}

    def _placeholder(self, shape: Shape) -> Self:
        return type(self)(shape[-1], shape, self._device, self._dtype)

    @property
    def _raw_shape(self) -> Shape:
        return self._shape[:-1] if self.n else self._shape

    def _to_raw(self, block: Tensor) -> Tensor:
        return self._picks(block).squeeze(-1) if self.n else block


class MultiOneHotDiscreteTensorSpec(OneHotLeaf):
    """A one-hot for each size in `nvec`, side by side along the last dim."""

    def __init__(
        self,
        nvec: Any,
        shape: ShapeLike | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = torch.bool,
    ) -> None:
        counts = _read_counts(nvec)
        if counts.ndim != 1:
            raise SpecError(f"expected a flat nvec, found shape {tuple(counts.shape)}")
        self._layout = Choices(tuple(counts.tolist()))
        total = self._layout.total
        super().__init__(total if shape is None else shape, device, dtype or torch.bool)
        _require_ending(self._shape, (total,))

    @property
    def nvec(self) -> Tensor:
        """The number of options of each one-hot."""
        return torch.tensor(self._layout.sizes, dtype=torch.int64, device=self._device)

    def to_categorical_spec(self) -> MultiDiscreteTensorSpec:
        """The spec of what `to_categorical` gives."""
        return MultiDiscreteTensorSpec(self._layout.sizes, self._raw_shape, self._device)

    def _arguments(self) -> dict[str, Any]:
        return {"nvec": torch.tensor(self._layout.sizes, dtype=torch.int64, device="cpu")}

    def _placeholder(self, shape: Shape) -> Self:
        return type(self)(self._layout.sizes if shape[-1] else (), shape, self._device, self._dtype)

    @property
    def _raw_shape(self) -> Shape:
        return (*self._shape[:-1], len(self._layout.sizes))

    def _to_raw(self, block: Tensor) -> Tensor:
        return self._picks(block) if self._layout.sizes else block


def _checked(spec: Leaf, x: Tensor) -> Tensor:
    """`x`, whose values must be in `spec` whatever its dtype."""
    if isinstance(x, Tensor) and x.dtype is not spec.dtype:
        wide = (
            x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x.long()
        )
        spec.to(wide.dtype).assert_is_in(wide)
    else:
        spec.assert_is_in(x)
    return x


def _read_count(n: Any, least: int) -> int:
    try:
        count = operator.index(n)
    except TypeError:
        raise SpecError(f"expected an integer for n, found {n!r}") from None
    if count < least:
        raise SpecError(f"expected n of at least {least}, found {count}")
    return count


def _read_width(n: Any, shape: ShapeLike | None) -> int:
    """Width 0 is for placeholders, which spell their shape out."""
    return _read_count(n, least=1 if shape is None else 0)


def _read_counts(nvec: Any) -> Tensor:
    array = as_numbers(nvec)
    if array is None or not ((array >= 1) & (array < 2.0**63) & (array == np.floor(array))).all():
        raise SpecError(f"expected integers of at least 1 for nvec, found {nvec!r}")
    return torch.from_numpy(array.astype(np.int64, order="C"))


def _require_ending(shape: Shape, ending: Shape) -> None:
    if shape[max(len(shape) - len(ending), 0) :] != ending:
        raise SpecError(f"expected a shape that ends in {tuple(ending)}, found {tuple(shape)}")
