"""`torch.stack` on specs."""

from collections.abc import Sequence
from typing import Any

from marlspec.specs.base import TensorSpec
from marlspec.specs.composite_stack import LazyStackedCompositeSpec
from marlspec.specs.stack import LazyStackedTensorSpec


def stack_specs(tensors: Sequence[TensorSpec], dim: int = 0) -> Any:
    """One dense spec if all are equal, and otherwise a lazy stack."""
    first = tensors[0]
    composite = isinstance(first, TensorSpec) and not first._leaves_only
    stack = (LazyStackedCompositeSpec if composite else LazyStackedTensorSpec)(*tensors, dim=dim)
    return stack._dense_if_alike()
