"""What all heads share, and the plans that they are built from."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from marlspec.data.errors import Place, SpecError
from marlspec.data.shapes import Shape, expanded
from marlspec.data.values import describe, is_plain
from marlspec.specs.leaves.base import Leaf


class Head(Distribution):
    """A distribution over the values of a spec."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, batch_shape: Shape, event_shape: Shape = ()) -> None:
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args=False)

    @property
    def deterministic_sample(self) -> Any:
        """The mode, under the name that TorchRL's actors ask for."""
        return self.mode

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        return self._expanded(expanded(self.batch_shape, tuple(batch_shape)))

    def __repr__(self) -> str:
        shapes = f"batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)}"
        return f"{type(self).__name__}({shapes})"

    def rows(self, index: Tensor) -> Self:
        """The head at these positions of its first batch dim. Only a leaf's head has it."""
        raise NotImplementedError

    def _expanded(self, batch_shape: Shape) -> Self:
        raise NotImplementedError

    def _batch_of(self, value: Tensor) -> Shape:
        """The dims of `value` in front of one action's, in which it must end."""
        event = self._event_shape
        if is_plain(value):
            shape = tuple(value.shape)
            ndim = len(shape) - len(event)
            if ndim >= 0 and shape[ndim:] == event:
                return shape[:ndim]
        raise SpecError(f"expected a shape that ends in {tuple(event)}, found {describe(value)}")


class Plan(ABC):
    """All of a head that follows from its spec, for params of one device and dtype.

    Attributes:
        batch: The spec's first dims, in which the batch shape ends.
        event: The spec's other dims.
        width: The number of params.
    """

    width: int

    def __init__(self, shape: Shape, batch_ndim: int, at: Place) -> None:
        self.batch, self.event = tuple(shape[:batch_ndim]), tuple(shape[batch_ndim:])
        self.at = at

    @abstractmethod
    def head(self, params: Tensor, mask: Any) -> Head: ...


class LeafPlan(Plan):
    def __init__(self, leaf: Leaf, batch_ndim: int, at: Place) -> None:
        super().__init__(leaf.shape, batch_ndim, at)
        assert leaf.dtype is not None
        self.leaf, self.dtype = leaf, leaf.dtype

    def require_same(self, other: "LeafPlan") -> None:
        """Raises unless heads of the two plans are over the same values."""
        if self.event != other.event or not (self.leaf is other.leaf or self.leaf == other.leaf):
            problem = f"expected heads of one spec, found {self.leaf!r} and {other.leaf!r}"
            raise self.at.error(0, problem)
