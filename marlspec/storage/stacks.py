"""Lazy stacks in other forms than a group's, converted where they enter or leave a file."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor

from marlspec.data.errors import SpecError
from marlspec.data.group import Group, form_of, stacked_along
from marlspec.data.group_stack import GroupStack
from marlspec.data.kinds import Kinds, sorted_by
from marlspec.data.over_time import densified
from marlspec.data.ragged import Ragged
from marlspec.data.shapes import spliced
from marlspec.data.values import is_plain, names_of, table_of, tensordict_of
from marlspec.storage import limits


def converted(stack: LazyStackedTensorDict) -> TensorDictBase:
    """A stack as it is saved: its steps joined, or else its members as a group, if they fit."""
    if stack._td_dim_name == "time" and -1 not in stack.batch_size:
        # Steps that aren't alike, or that torch can't join, are saved apart.
        with suppress(SpecError, RuntimeError):
            return densified(stack, stack.stack_dim + 1)
    return as_group(stack)


def as_group(stack: LazyStackedTensorDict) -> LazyStackedTensorDict:
    """A copy of a plain stack as a group, if its members fit one and aren't steps. Else itself.

    Unlike `grouped`, it keeps the key order and the dim names of each member.
    """
    if type(stack) is not LazyStackedTensorDict or stack._td_dim_name == "time":
        return stack
    members, dim = stack.tensordicts, stack.stack_dim
    outlines = [_outline(member, 0) for member in members]
    kinds = sorted_by(outlines)
    if None in outlines or not _are_like_nodes([members[own[0]] for own in kinds.members]):
        return stack
    group = group_of([stacked_along(own, dim) for own in kinds.by_kind(members)], kinds, dim)
    group._td_dim_name = stack._td_dim_name
    return group


def group_of(parts: Sequence[TensorDict], kinds: Kinds, dim: int) -> GroupStack:
    """The group of each kind's data, with its agents along `dim`.

    Only the leaves that several kinds share are copied, so the others stay in a mapped file.
    """
    first, rest = parts[0], [dict(table_of(part)) for part in parts]
    shape = spliced(first.batch_size, dim, dim + 1, (kinds.count,))
    shared = tensordict_of({}, shape, first.device, names_of(first))
    group = Group.of(kinds, dim, shared, rest, [tuple(table) for table in rest])
    for name in table_of(first):
        if all(name in table_of(part) for part in parts):
            entries = group.by_kind(name)
            if _are_like_nodes(entries, dim):
                group.share(name, group_of(entries, kinds, dim))
            else:
                group.divide(name, entries)
    return GroupStack.of(group)


def _are_like_nodes(nodes: Sequence[TensorDictBase], dim: int | None = None) -> bool:
    """Whether all are tensordicts with one device, dim names and batch size, apart from `dim`."""
    if any(type(node) is not TensorDict for node in nodes):
        return False
    shapes = [node.shape if dim is None else spliced(node.shape, dim, dim + 1) for node in nodes]
    return len({(shape, n.device, tuple(n.names)) for shape, n in zip(shapes, nodes)}) == 1


def _outline(entry: object, depth: int) -> Hashable:
    """All that a save keeps of an entry but its values; `None` if it can't be stacked as it is."""
    if type(entry) is Tensor and is_plain(entry) and entry.ndim < limits.DIMS:
        return entry.shape, entry.dtype, entry.device
    if type(entry) is not TensorDict:
        return form_of(entry) if type(entry) is Ragged or is_non_tensor(entry) else None
    if depth > limits.DEPTH:
        return None
    inner = []
    for name, value in table_of(entry).items():
        if (outline := _outline(value, depth + 1)) is None:
            return None
        inner.append((name, outline))
    return entry.batch_size, entry.device, tuple(names_of(entry) or ()), tuple(inner)
