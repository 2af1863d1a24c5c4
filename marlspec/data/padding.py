"""Rows of steps from a rollout, made equally long."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import BlockStack, tensordict_of
from marlspec.data.steps import widened
from marlspec.data.values import is_lazy, is_node, unwrap_objects, wrap_objects


def padded_rows(rollout: TensorDictBase, index: Tensor, filled: Tensor) -> TensorDictBase:
    """The steps at `index` of the flattened rollout, with `"filled"`, blank where that is false.

    Both tensors have shape `(rows, time)`. Blank is zero, or `None` for non-tensor data.
    """
    if is_lazy(rollout):
        steps = _single_steps(rollout)
        rows = [BlockStack(*(steps[i] for i in row), stack_dim=0) for row in index.tolist()]
        data: Any = BlockStack(*rows, stack_dim=0)
    else:
        data = rollout.reshape(-1)[index]
    data = _blanked(data, filled)
    data.set("filled", filled)
    data.names = [None, "time"]
    return data  # type: ignore[no-any-return]


def _single_steps(data: Any) -> list[Any]:
    """Each position of the batch in order, which works for steps of unlike shapes too."""
    if not data.ndim:
        return [data]
    return [step for part in data.unbind(0) for step in _single_steps(part)]


def _blanked(value: Any, filled: Tensor) -> Any:
    """A copy with blanks. `filled` has the first batch dims."""
    if isinstance(value, Tensor):
        keep = widened(filled, value).to(value.device)
        return torch.where(keep, value, value.new_zeros(()))
    if is_lazy(value):
        dim, blocks = value.stack_dim, getattr(value, "blocks", None)
        if dim < filled.ndim:
            return BlockStack(*map(_blanked, value.tensordicts, filled.unbind(dim)), stack_dim=dim)
        if blocks is None:
            return BlockStack(*(_blanked(td, filled) for td in value.tensordicts), stack_dim=dim)
        blocks = [block.map(lambda tensor: _blanked(tensor, filled[None])) for block in blocks]
        return BlockStack.of(value.kinds, blocks, dim)
    if is_node(value):
        entries = {name: _blanked(inner, filled) for name, inner in value.items()}
        return tensordict_of(entries, value.batch_size, value.device)
    objects = unwrap_objects(value, value.shape)
    objects[~filled.numpy(force=True)] = None
    return wrap_objects(objects)
