"""Which lazy stacks are saved as a block per kind."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, UnbatchedTensor

from marlspec.data.block_stack import BlockStack
from marlspec.data.blocks import Block, named
from marlspec.data.kinds import Kinds, sorted_by
from marlspec.data.values import is_plain
from marlspec.storage import limits


def blocks_in(stack: LazyStackedTensorDict) -> tuple[Kinds, Sequence[Block]] | None:
    """The kinds and their blocks, if the members have one batch size and hold only tensors.

    It makes no members and copies nothing: where there are members, an entry is a list of theirs.
    """
    if type(stack) is BlockStack and stack.blocks is not None:
        return stack.kinds, stack.blocks
    forms = []
    for member in stack.tensordicts:
        if (form := _form(member, 0)) is None:
            return None
        forms.append(form)
    kinds = sorted_by(forms)
    blocks = [_block(members) for members in kinds.by_kind(stack.tensordicts)]
    return (kinds, blocks) if len({(b.shape, b.device) for b in blocks}) == 1 else None


def empty_entries(block: Block) -> int:
    """How many entries of all its members have no elements, and so take no room in a file."""
    count = 0
    for values in block.entries.values():
        count += block.count * _is_empty(values)
        if type(values) is Block:
            count += empty_entries(values)
    return count


def _is_empty(values: Any) -> bool:
    if type(values) is Block:
        return all(map(_is_empty, values.entries.values()))
    return bool((values[0] if type(values) is list else values).numel() == 0)


def _form(data: Any, depth: int) -> Hashable:
    """All that a save keeps of a tensordict but its elements; `None` unless it has only tensors."""
    if type(data) is not TensorDict or depth > limits.DEPTH:
        return None
    entries = []
    for name, value in data.items():
        form: Hashable
        if is_plain(value) and not isinstance(value, UnbatchedTensor):
            form = value.shape, value.dtype, value.device
        elif (form := _form(value, depth + 1)) is None:
            return None
        entries.append((name, form))
    return data.batch_size, data.device, tuple(data.names), tuple(entries)


def _block(members: Sequence[Any]) -> Block:
    first, entries = members[0], {}
    for name, column in zip(first.keys(), zip(*(member.values() for member in members))):
        entries[name] = list(column) if isinstance(column[0], torch.Tensor) else _block(column)
    return Block(entries, len(members), first.batch_size, first.device, named(first.names))
