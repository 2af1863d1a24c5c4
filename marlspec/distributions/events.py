"""Telling a value's batch dims from the dims of one action."""

from torch import Tensor

from marlspec.data.errors import SpecError
from marlspec.data.shapes import Shape, leading
from marlspec.data.values import describe, is_plain


def batch_of(value: Tensor, event: Shape) -> Shape:
    """The dims of `value` in front of `event`, in which it must end."""
    batch = leading(value.shape, len(event)) if is_plain(value) else ()
    if not is_plain(value) or value.shape[len(batch) :] != event:
        raise SpecError(f"expected a shape that ends in {tuple(event)}, found {describe(value)}")
    return batch
