"""Single agents of a group as tensordicts of views, and taking in what is changed in them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from tensordict import TensorDict, is_non_tensor
from torch import Tensor

from marlspec.data.group import Entries, Group, form_of, stacked_along
from marlspec.data.kinds import along
from marlspec.data.ragged import Ragged, as_lists, dims_of, element_shape
from marlspec.data.shapes import fits, spliced
from marlspec.data.values import MISSING, is_lazy, named, names_of, table_of, tensordict_of

Nest = Callable[[list[TensorDict]], Any]
"""From the nested nodes of all agents, to the lazy stack that has them as its members."""


class Members:
    """The members of a group that have been asked for, and that someone may still hold.

    Each is kept with a record of its entries, which tells what has been set or deleted since. A
    write in place needs no record, since it lands in the group's own memory.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self.held: dict[int, TensorDict] = {}
        self._records: dict[int, Entries] = {}
        self._all: tuple[TensorDict, ...] | None = None

    def get(self, position: int) -> TensorDict:
        if position not in self.held:
            names = self._group.names(self._group.kinds.numbers[position])
            with _lasting_views():
                views = {name: self._view(name, position) for name in names}
                self.adopt(position, self._new(views))
        return self.held[position]

    def all(self) -> tuple[TensorDict, ...]:
        if self._all is None:
            if not self.held:
                with _lasting_views():
                    self._make_all()
            self._all = tuple(map(self.get, range(self._group.kinds.count)))
        return self._all

    def adopt(self, position: int, member: TensorDict, *, is_new: bool = False) -> None:
        """Takes a tensordict as a member. Unless it `is_new`, the group has its entries already."""
        self.held[position] = member
        self._records[position] = {} if is_new else self._record(member)

    def take_in(self, nest: Nest) -> None:
        """Brings the group up to date with the members, and forgets those that nobody holds."""
        changed: dict[str, None] = {}
        for position, record in self._records.items():
            changed.update(dict.fromkeys(_changes(table_of(self.held[position]), record)))
        if changed:
            with _lasting_views():
                self._store(list(changed), nest)
        self._forget_unheld()

    def show(self, names: Collection[str]) -> None:
        """Brings the members up to date with these keys of the group."""
        with _lasting_views():
            for position, member in self.held.items():
                table = table_of(member)
                for name in names:
                    view = self._view(name, position)
                    if view is MISSING:
                        table.pop(name, None)
                    else:
                        table[name] = view
                self._records[position] = self._record(member)

    # Making views

    def _view(self, name: str, position: int) -> Any:
        entry, row = self._group.place_of(name, position)
        return MISSING if entry is MISSING else entry[along(self._group.dim, row)]

    def _make_all(self) -> None:
        group = self._group
        shared = {name: self._unbound(entry) for name, entry in table_of(group.shared).items()}
        for kind, (positions, part) in enumerate(zip(group.kinds.members, group.parts)):
            columns = {name: self._unbound(entry) for name, entry in table_of(part).items()}
            columns |= {name: [views[i] for i in positions] for name, views in shared.items()}
            names = group.names(kind)
            for row, position in enumerate(positions):
                self.adopt(position, self._new({name: columns[name][row] for name in names}))

    def _unbound(self, entry: Any) -> Sequence[Any]:
        dim = self._group.dim
        if type(entry) is Tensor and entry.is_floating_point():
            # Autograd can't follow a write in place into a view from `unbind`.
            return [entry.select(dim, i) for i in range(entry.shape[dim])]
        views: Sequence[Any] = entry.unbind(dim)
        return views

    def _new(self, entries: Entries) -> TensorDict:
        shared, dim = self._group.shared, self._group.dim
        names = names_of(shared)
        names = names and named(names[:dim] + names[dim + 1 :])
        shape = spliced(shared.batch_size, dim, dim + 1)
        member = tensordict_of(entries, shape, shared.device, names)
        if shared.is_locked:
            member._is_shared, member._is_memmap = shared._is_shared, shared._is_memmap
            member._propagate_lock(shared._lock_parents_weakrefs, is_compiling=False)
        return member

    # Taking changes in

    def _record(self, member: TensorDict) -> Entries:
        """A nested group watches its own members. Any other nested node is recorded in depth."""
        record = dict(table_of(member))
        for name, entry in record.items():
            if type(entry) is not Tensor and not self._is_nested_group(name):
                record[name] = _recorded(entry)
        return record

    def _is_nested_group(self, name: str) -> bool:
        entry: Any = table_of(self._group.shared).get(name)
        return is_lazy(entry) and entry.stack_dim == self._group.dim

    def _store(self, names: list[str], nest: Nest) -> None:
        """Puts every agent's values under these keys into the group."""
        group = self._group
        columns = {name: self._values(name) for name in names}
        for name in names:
            group.remove(name)
        for name, values in list(columns.items()):
            if are_like_nodes(values):
                group.share(name, nest(columns.pop(name)))
        forms = [
            tuple(form_of(own[i]) for own in columns.values()) for i in range(group.kinds.count)
        ]
        group.split_kinds(forms)
        for name, values in columns.items():
            entries = [_side_by_side(own, group.dim) for own in group.kinds.by_kind(values)]
            group.divide(name, entries)
        for position, member in self.held.items():
            for name in names:
                _rebind(table_of(member), name, self._view(name, position))
            self._records[position] = self._record(member)

    def _values(self, name: str) -> list[Any]:
        """Each agent's value under a key. What was a list stays one, whatever its new length."""
        values = []
        for position in range(self._group.kinds.count):
            if position in self.held:
                value = table_of(self.held[position]).get(name, MISSING)
            else:
                value = self._view(name, position)
            old, _ = self._group.place_of(name, position)
            is_list = type(old) is Ragged and type(value) is Tensor
            if is_list and fits(value.shape[old.ndim - 1 :], element_shape(old)):
                value = as_lists(value, old.ndim - 1, dims_of(old))
            values.append(value)
        return values

    def _forget_unheld(self) -> None:
        """A member with a node of its own is kept, since someone may hold just that node."""
        self._all = None
        kept = [
            self.held[i]
            for i, record in self._records.items()
            if _Node in map(type, record.values())
        ]
        # Once `held` lets go, only those in `kept` or in a user's hands stay alive.
        alive = WeakValueDictionary(self.held)
        self.held.clear()
        self.held.update(alive)
        self._records = {position: self._records[position] for position in self.held}
        kept.clear()


def are_like_nodes(values: Iterable[Any]) -> bool:
    """Whether these are ordinary tensordicts with one batch size and device, as members must be."""
    forms = {(v.batch_size, v.device) if type(v) is TensorDict else None for v in values}
    return len(forms) == 1 and None not in forms


def is_parameter(entry: Any) -> bool:
    """Whether gradients end in it, so that no copy can stand for it."""
    if not isinstance(entry, Tensor) or type(entry) is Ragged:
        return False
    return entry.requires_grad and entry.is_leaf


class _Node:
    """The record of a nested node: itself, and its entries if it is an ordinary tensordict."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.record: Entries | None = None
        if type(node) is TensorDict:
            self.record = {name: _recorded(entry) for name, entry in table_of(node).items()}

    def is_as_it_was(self, node: Any) -> bool:
        """There is no telling for another class, so that is taken in again each time."""
        if node is not self.node or self.record is None:
            return False
        return not _changes(table_of(node), self.record)


def _recorded(entry: Any) -> Any:
    return entry if isinstance(entry, Tensor) or is_non_tensor(entry) else _Node(entry)


def _changes(table: Entries, record: Entries) -> list[str]:
    """The keys that have been set or deleted since the record was made."""
    changed = []
    for name, entry in table.items():
        old = record.get(name)
        if type(old) is _Node:
            if not old.is_as_it_was(entry):
                changed.append(name)
        elif entry is not old or is_parameter(entry):
            changed.append(name)
    return changed + [name for name in record if name not in table]


def _side_by_side(values: Sequence[Any], dim: int) -> Any:
    return MISSING if values[0] is MISSING else stacked_along(values, dim)


def _rebind(table: Entries, name: str, view: Any) -> None:
    """Puts a view in place of the value that it is a copy of. A nested node stays itself."""
    old = table.get(name)
    if type(old) is TensorDict:
        if view is not old:
            for inner, entry in list(table_of(view).items()):
                _rebind(table_of(old), inner, entry)
    elif is_non_tensor(old) or (isinstance(old, Tensor) and not is_parameter(old)):
        table[name] = view


def _lasting_views() -> Any:
    """Members outlive the mode in which they are asked for. This one has gradients on."""
    return torch.inference_mode(False)
