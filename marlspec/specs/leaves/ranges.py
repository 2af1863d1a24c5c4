"""Leaves that hold a range of numbers."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from marlspec.data import shapes
from marlspec.data.arrays import as_numbers, to_array
from marlspec.data.errors import SpecError
from marlspec.data.shapes import Shape, ShapeLike
from marlspec.specs.base import Device
from marlspec.specs.leaves.base import Leaf, Move
from marlspec.specs.leaves.interval import Interval, everything


class RangeLeaf(Leaf):
    """A leaf whose values are those of an `Interval`: by default, all of its dtype."""

    @cached_property
    def _interval(self) -> Interval:
        return everything(self._dtype)

    def _sample(self, shape: Shape, generator: torch.Generator | None) -> Tensor:
        return self._interval.sample(shape, self._device, generator)

    def _corrected(self, block: Tensor) -> Tensor | None:
        return self._interval.clamped(block)

    def _nearest(self, block: Tensor) -> Tensor:
        return self._interval.nearest(block)

    def _expected(self, position: Shape) -> str:
        return "a number"

    def _bounds_at(self, position: Shape) -> tuple[Any, Any]:
        def at(bound: Tensor) -> Any:
            index = position[len(position) - bound.ndim :]
            return to_array(bound)[tuple(i % size for i, size in zip(index, bound.shape))]

        return at(self._interval.low), at(self._interval.high)


class UnboundedContinuousTensorSpec(RangeLeaf):
    """Any number but NaN. Samples are standard normal.

    >>> UnboundedContinuousTensorSpec((3, -1)).is_in(torch.zeros(3, 7))
    True
    """

    def __init__(
        self,
        shape: ShapeLike | None = (1,),
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(1 if shape is None else shape, device, dtype or torch.get_default_dtype())


class UnboundedDiscreteTensorSpec(RangeLeaf):
    """Any integer. Samples are uniform over the dtype's whole range."""

    def __init__(
        self,
        shape: ShapeLike | None = (1,),
        device: Device | None = None,
        dtype: torch.dtype | None = torch.int64,
    ) -> None:
        super().__init__(1 if shape is None else shape, device, dtype or torch.int64)

    def _sample(self, shape: Shape, generator: torch.Generator | None) -> Tensor:
        values = super()._sample(shape, generator)
        return (values * 100).round() if values.is_floating_point() else values

    def _corrected(self, block: Tensor) -> Tensor | None:
        return self._nearest(block) if block.is_floating_point() else None

    def _nearest(self, block: Tensor) -> Tensor:
        values = super()._nearest(block)
        return values.nan_to_num().round() if values.is_floating_point() else values

    def _expected(self, position: Shape) -> str:
        return "an integer"


class BoundedTensorSpec(RangeLeaf):
    """Numbers from `low` to `high`, both included.

    The bounds are numbers, arrays or tensors that broadcast to `shape`, and may be infinite.
    Without a `shape` it is that of the bounds, or `(1,)` for two numbers.

    >>> BoundedTensorSpec(0, [1, 2]).project(torch.tensor([-1.0, 5.0]))
    tensor([0., 2.])
    """

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: ShapeLike | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        given = [array.shape for array in map(as_numbers, (low, high)) if array is not None]
        try:
            joint = np.broadcast_shapes(*given)
        except ValueError:
            raise SpecError(
                f"expected bounds of one shape, found {given[0]} and {given[1]}"
            ) from None
        shape = (joint or (1,)) if shape is None else shape
        super().__init__(shape, device, dtype or torch.get_default_dtype())
        pairs = zip(reversed(joint), reversed(self._shape))
        if len(joint) > self.ndim or any(size not in (1, full) for size, full in pairs):
            raise SpecError(
                f"expected bounds that broadcast to shape {tuple(self._shape)}, found {joint}"
            )
        self._interval = Interval.between(low, high, self._dtype)

    @property
    def low(self) -> Tensor:
        """The lower bound in the spec's shape, with size 1 in dynamic dims."""
        return self._spread(self._interval.low)

    @property
    def high(self) -> Tensor:
        """The upper bound in the spec's shape, with size 1 in dynamic dims."""
        return self._spread(self._interval.high)

    def _spread(self, bound: Tensor) -> Tensor:
        return bound.to(self._device, copy=True).expand(shapes.concrete(self._shape))

    def _arguments(self) -> dict[str, Any]:
        return {"low": self._interval.low, "high": self._interval.high}

    def _expected(self, position: Shape) -> str:
        low, high = self._bounds_at(position)
        return f"a value in [{low!s}, {high!s}]"

    def _moved(self, shape: Shape, move: Move) -> Self:
        interval = self._interval
        low, high = move(interval.low), move(interval.high)
        if low is not interval.low or high is not interval.high:
            interval = Interval(low, high)
        return self._with(_shape=torch.Size(shape), _interval=interval)

    def _placeholder(self, shape: Shape) -> Self:
        interval = self._interval
        if interval.low.ndim or interval.high.ndim:
            low, high = to_array(interval.low).min(), to_array(interval.high).max()
            interval = Interval.between(low, high, self._dtype)
        return self._with(_shape=torch.Size(shape), _interval=interval)
