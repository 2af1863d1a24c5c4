"""Between any data of a team, dense or lazy, and its values for each kind."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor

from marlspec.data.errors import Key, Place
from marlspec.data.group import Entries, Group, are_alike, form_of, joined, stacked_along
from marlspec.data.group_stack import GroupStack
from marlspec.data.kinds import Kinds
from marlspec.data.shapes import Shape, spliced
from marlspec.data.values import (
    MISSING,
    Names,
    describe,
    is_lazy,
    is_node,
    named,
    names_of,
    table_of,
    tensordict_of,
)

Values: TypeAlias = Tensor | TensorDict | list[Any]
"""A value for each of some members.

Like values are one *block*: a tensor, a `Ragged` or a tensordict, with the members along its first
dim. Anything else is a list, with `MISSING` for a member that has no value.
"""


def members_of(values: Values) -> Sequence[Any]:
    """Each member's own value, in the same memory."""
    if isinstance(values, list):
        return values
    members: Sequence[Any] = (values[0],) if values.shape[0] == 1 else values.unbind(0)
    return members


def holders(values: Values) -> Sequence[int]:
    """The members that have a value."""
    if not isinstance(values, list):
        return range(values.shape[0])
    return [i for i, value in enumerate(values) if value is not MISSING]


def stacked(values: Values) -> Tensor | None:
    """The values as one tensor; `None` unless they are tensors of one shape, dtype and device."""
    if not isinstance(values, list):
        return values if isinstance(values, Tensor) else None
    first = values[0]
    if not isinstance(first, Tensor) or not isinstance(form_of(first), tuple) or first.is_meta:
        return None
    if len(values) == 1:
        return first.unsqueeze(0)
    dtype = first.dtype
    for value in values:
        if not isinstance(value, Tensor) or value.dtype is not dtype:
            return None
    try:
        return torch.stack(values)
    except RuntimeError:
        return None


# Tensordicts and their entries


def entries_of(value: Any) -> Mapping[str, Any] | None:
    """The entries of a tensordict or a dict; `None` for anything else.

    An entry of a lazy stack that is no single value is a list, by member.
    """
    if type(value) is dict:
        return value
    if type(value) is TensorDict:
        return dict(table_of(value))
    if is_lazy(value):
        tables: list[Any] = [entries_of(member) for member in value.tensordicts]
        names = dict.fromkeys(name for table in tables for name in table)
        return {n: _of_all(value, n, [table.get(n, MISSING) for table in tables]) for n in names}
    if is_node(value) or (isinstance(value, Mapping) and not is_non_tensor(value)):
        return dict(value.items())
    return None


def _of_all(stack: TensorDictBase, name: str, found: list[Any]) -> Any:
    if type(stack) is GroupStack and name in table_of(stack.group.shared):
        return stack.get(name)
    if all(map(is_node, found)) or all(map(is_non_tensor, found)):
        return stack.get(name)
    whole = stacked(found)
    return found if whole is None else whole.movedim(0, stack.stack_dim)


def leaves_in(entry: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each leaf of a tensordict or a dict that lies under `key`, with its whole key."""
    entries = None if isinstance(entry, Tensor) else entries_of(entry)
    if entries is None:
        yield key, entry
        return
    for name, inner in entries.items():
        yield from leaves_in(inner, (*key, name))


def by_name(values: Values, at: Place, names: Collection[str] | None = None) -> dict[str, Values]:
    """The values of each entry that any of some tensordicts or dicts has.

    Entries other than `names`, if given, may be left out.
    """
    if type(values) is TensorDict:
        return {name: members_first(entry, 0) for name, entry in table_of(values).items()}
    if type(values) is list and len(values) == 1 and type(values[0]) is TensorDict:
        return {name: [entry] for name, entry in table_of(values[0]).items()}
    tables = []
    for i, value in enumerate(members_of(values)):
        table = {} if value is MISSING else entries_of(value)
        if table is None:
            raise at.error(i, f"expected a tensordict or a dict, found {describe(value)}")
        tables.append(table)
    found = dict.fromkeys(name for table in tables for name in table)
    wanted = found if names is None else [name for name in found if name in names]
    return {name: [table.get(name, MISSING) for table in tables] for name in wanted}


def from_names(
    table: Mapping[str, Values], count: int, shape: Shape, device: torch.device | None
) -> Values:
    """The inverse of `by_name`: a block if it can be one. `shape` is one member's batch size."""
    entries = dict(table)
    for name, values in table.items():
        if type(values) is list:
            forms = set(map(form_of, values))
            if len(forms) > 1 or not isinstance(forms.pop(), tuple):
                return [one_of(table, shape, device, i) for i in range(count)]
            entries[name] = stacked_along(values, 0)
    return tensordict_of(entries, (count, *shape), device)


def one_of(
    table: Mapping[str, Values], shape: Shape, device: torch.device | None, member: int = 0
) -> TensorDict:
    """The tensordict of one member, from the values of each entry."""
    entries = {name: values[member] for name, values in table.items()}
    for entry in entries.values():
        if not (isinstance(entry, Tensor) or type(entry) in (TensorDict, GroupStack)):
            entries = {name: entry for name, entry in entries.items() if entry is not MISSING}
            return TensorDict(entries, shape, device)
    return tensordict_of(entries, shape, device)


# Teams and their kinds


def split_team(
    data: TensorDictBase, kinds: Kinds, axis: int, names: Collection[str] | None = None, to: int = 0
) -> list[Values]:
    """Each kind's part of a tensordict that has all members along `axis`. They may be views.

    A part is a dense tensordict with its members along `to`. It is a list of them if they aren't
    alike, or if the data is another lazy stack than a group's. Entries other than `names`, if
    given, may be left out.
    """
    parts = _dense_parts(data, kinds, axis, names, to)
    if any([part is None for part in parts]):  # noqa: C419
        members = kinds.by_kind(data.unbind(axis))
        return [own if part is None else part for part, own in zip(parts, members)]
    return parts


def _dense_parts(
    data: TensorDictBase, kinds: Kinds, axis: int, names: Collection[str] | None, to: int
) -> list[Any]:
    """`split_team`, with `None` in place of a list."""
    group = None
    tables: list[Entries] = [{} for _ in kinds.members]
    unlike = set()
    if type(data) is GroupStack and data.stack_dim == axis:
        group = data.group
        data = group.shared
        for i, rest in enumerate(group.regrouped(kinds)):
            if rest is None:
                unlike.add(i)
            elif rest:
                tables[i] = {name: _moved(entry, axis, to) for name, entry in rest.items()}
    elif type(data) is not TensorDict:
        return [None] * len(tables)
    for name, entry in table_of(data).items():
        if names is None or name in names:
            if type(entry) is Tensor and not entry.is_nested:
                shares: Sequence[Any] = kinds.split(entry, axis, to)
            else:
                shares = _shares(entry, kinds, axis, to)
                unlike.update([i for i, share in enumerate(shares) if share is None])
            for table, share in zip(tables, shares):
                table[name] = share
    shape, device = spliced(data.batch_size, axis, axis + 1), data.device
    before, after = shape[:to], shape[to:]
    dim_names = _moved_names(names_of(data), axis, to)
    parts: list[Any] = []
    for i, (table, members) in enumerate(zip(tables, kinds.members)):
        if group is not None:
            table = group.in_order(table, group.kinds.numbers[members[0]])
        own = (*before, len(members), *after)
        parts.append(None if i in unlike else tensordict_of(table, own, device, dim_names))
    return parts


def split_entry(entry: Any, kinds: Kinds, axis: int) -> list[Values]:
    """Each kind's values of an entry that has all members along `axis`."""
    if is_node(entry):
        return split_team(entry, kinds, axis)
    if isinstance(entry, Tensor) and not entry.is_nested:
        return list(kinds.split(entry, axis))
    return list(kinds.by_kind(entry.unbind(axis)))


def members_first(entry: Any, axis: int) -> Values:
    """The values of an entry that has its members along `axis`."""
    if isinstance(entry, Tensor) or type(entry) is TensorDict:
        values: Values = _moved(entry, axis, 0)
        return values
    return list(entry.unbind(axis))


def _shares(entry: Any, kinds: Kinds, axis: int, to: int) -> Sequence[Any]:
    if isinstance(entry, Tensor):
        return [None] * len(kinds.members) if entry.is_nested else kinds.split(entry, axis, to)
    if is_node(entry):
        return _dense_parts(entry, kinds, axis, None, to)
    return [stacked_along(own, to) for own in kinds.by_kind(entry.unbind(axis))]


def join_team(
    parts: Sequence[Values],
    kinds: Kinds,
    axis: int,
    source: int = 0,
    *,
    lazy: bool = True,
    copy: bool = False,
) -> TensorDictBase:
    """The inverse of `split_team`, for parts that have their members along `source`.

    The result's tensors are contiguous. Unless it is a `copy`, they may be those of the parts. If
    it needn't be `lazy`, it is a dense tensordict wherever all members are alike.
    """
    if _are_like_blocks(parts, source):
        return TeamJoiner(kinds, axis, source, lazy, copy).of_blocks(parts)
    members: list[Any] = kinds.by_member(
        p if isinstance(p, list) else p.unbind(source) for p in parts
    )
    stack: TensorDictBase = GroupStack(*members, stack_dim=axis)
    return stack.clone() if copy else stack


def _are_like_blocks(parts: Sequence[Any], source: int) -> bool:
    """Whether all are tensordicts, whose members have one batch size and device."""
    first = parts[0]
    if type(first) is not TensorDict:
        return False
    shape = spliced(first.batch_size, source, source + 1)
    for part in parts[1:]:
        if type(part) is not TensorDict or part.device != first.device:
            return False
        if spliced(part.batch_size, source, source + 1) != shape:
            return False
    return True


@dataclass
class TeamJoiner:
    """Puts the entries of a team's kinds together. The attributes are as for `join_team`."""

    kinds: Kinds
    axis: int
    source: int
    lazy: bool
    copy: bool

    def of_blocks(self, blocks: Sequence[Any], key: Key = ()) -> TensorDictBase:
        first, source = blocks[0], self.source
        shape = spliced(first.batch_size, source, source + 1)
        names = _moved_names(names_of(first), source, self.axis)
        return self.of_tables(
            [table_of(block) for block in blocks], key, shape, first.device, names
        )

    def of_tables(
        self,
        tables: Sequence[Entries],
        key: Key,
        shape: Shape,
        device: torch.device | None,
        names: Names = None,
    ) -> TensorDictBase:
        """`shape` is one member's batch size. A nested dict stands for a block of that size."""
        kinds, axis = self.kinds, self.axis
        shared: Entries = {}
        rest: list[Entries] = [{} for _ in tables]
        for name in dict.fromkeys(chain.from_iterable(tables)):
            entries = [table.get(name, MISSING) for table in tables]
            if type(entries[0]) is dict and set(map(type, entries)) == {dict}:
                shared[name] = self.of_tables(entries, (*key, name), shape, device, names)
            elif (leaf := self.shared_leaf(entries, (*key, name))) is not None:
                shared[name] = leaf
            elif _are_like_blocks(entries, self.source):
                shared[name] = self.of_blocks(entries, (*key, name))
            else:
                for own, entry, members in zip(rest, entries, kinds.members):
                    if type(entry) is dict:
                        entry = _block_of(entry, (len(members), *shape), device)
                    if entry is not MISSING:
                        own[name] = _placed(entry, self.source, axis, self.copy)
        dense = tensordict_of(shared, (*shape[:axis], kinds.count, *shape[axis:]), device, names)
        if not self.lazy:
            if not any(rest) and GroupStack not in map(type, shared.values()):
                return dense
            dense = GroupStack.of_dense(dense, kinds, axis).group.shared
        return GroupStack.of(Group.of(kinds, axis, dense, rest, list(map(tuple, tables))))

    def shared_leaf(self, entries: Sequence[Any], key: Key) -> Any:
        """The kinds' entries under a key as one leaf; `None` unless they are like leaves."""
        if not are_alike(entries, self.source):
            return None
        if len(entries) == 1:
            return _placed(entries[0], self.source, self.axis, self.copy)
        return joined(entries, self.kinds, self.axis, self.source)


def _block_of(table: Entries, shape: Shape, device: torch.device | None) -> TensorDict:
    entries = {n: _block_of(x, shape, device) if type(x) is dict else x for n, x in table.items()}
    return tensordict_of(entries, shape, device)


def _placed(entry: Any, source: int, axis: int, copy: bool) -> Any:
    """An entry with its members along `axis`, and contiguous."""
    if type(entry) is Tensor:
        moved = entry if source == axis else entry.movedim(source, axis)
        if not moved.is_contiguous():
            return moved.contiguous()
        return moved.clone() if copy else moved
    if type(entry) is TensorDict:
        entries = {name: _placed(x, source, axis, copy) for name, x in table_of(entry).items()}
        return _with_moved_dim(entry, entries, source, axis)
    entry = _moved(entry, source, axis)
    if copy:
        return entry.clone()
    return entry.contiguous() if isinstance(entry, Tensor) else entry


def _moved(entry: Any, source: int, axis: int) -> Any:
    """A view of an entry, with its members along `axis`."""
    if source == axis:
        return entry
    if type(entry) is TensorDict:
        entries = {name: _moved(inner, source, axis) for name, inner in table_of(entry).items()}
        return _with_moved_dim(entry, entries, source, axis)
    if is_non_tensor(entry):
        return stacked_along(entry.unbind(source), axis)
    return entry.movedim(source, axis)


def _with_moved_dim(node: TensorDict, entries: Entries, source: int, axis: int) -> TensorDict:
    shape = list(node.batch_size)
    shape.insert(axis, shape.pop(source))
    return tensordict_of(
        entries, tuple(shape), node.device, _moved_names(names_of(node), source, axis)
    )


def _moved_names(names: Names, source: int, axis: int) -> Names:
    if names is None:
        return None
    names = list(names)
    names.insert(axis, names.pop(source))
    return named(names)


def with_agent_dim(node: TensorDictBase, ndim: int, count: int) -> TensorDictBase:
    """A group that `td["agents", "x"] = x` or a dict has left without its agents' dim, with it.

    Whatever has other batch dims than the first `ndim`, or entries that don't fit, stays as it is.
    """
    if type(node) is not TensorDict or node.ndim != ndim:
        return node
    wider = node.copy()
    try:
        wider.batch_size = torch.Size((*node.batch_size, count))
    except RuntimeError:
        return node
    return wider
