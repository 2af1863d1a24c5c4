"""The data of unlike agents, as a few ordinary tensordicts."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict, is_non_tensor
from torch import Tensor

from marlspec.data.kinds import Kinds, along, as_index, kinds_of, overlap, sorted_by
from marlspec.data.ragged import Ragged
from marlspec.data.shapes import spliced
from marlspec.data.values import MISSING, names_of, table_of, tensordict_of, whole_shape

Entries = dict[str, Any]


class Group:
    """The entries of some agents, who lie along the batch dim `dim`.

    Attributes:
        shared: What has one shape and dtype in all agents; for lists, that of an item. A nested
            node that all have is a group of its own here, behind its lazy stack.
        parts: For each kind, the rest of its entries, with just its agents along `dim`.
        orders: For each kind, the order in which it lists its keys. Any others follow these.
    """

    __slots__ = ("dim", "kinds", "orders", "parts", "shared")

    def __init__(
        self,
        kinds: Kinds,
        dim: int,
        shared: TensorDict,
        parts: list[TensorDict],
        orders: Sequence[Sequence[str]],
    ) -> None:
        self.kinds, self.dim, self.orders = kinds, dim, orders
        self.shared, self.parts = shared, parts

    @staticmethod
    def of(
        kinds: Kinds,
        dim: int,
        shared: TensorDict,
        rest: Sequence[Entries] | None = None,
        orders: Sequence[Sequence[str]] | None = None,
    ) -> "Group":
        """A group in which each kind has these further entries, or none."""
        device, names = shared.device, names_of(shared)
        sizes = _part_sizes(kinds, dim, shared.batch_size)
        tables = rest or [{}] * len(sizes)
        parts = [tensordict_of(table, size, device, names) for table, size in zip(tables, sizes)]
        return Group(kinds, dim, shared, parts, orders or [()] * len(parts))

    @property
    def tensordicts(self) -> list[TensorDict]:
        return [self.shared, *self.parts]

    def map(self, change: Callable[[TensorDict], TensorDict], dim: int | None = None) -> "Group":
        """The group of what an operation makes of each tensordict. The agents end up at `dim`."""
        dim = self.dim if dim is None else dim
        rest = [table_of(change(part)) if table_of(part) else {} for part in self.parts]
        return Group.of(self.kinds, dim, change(self.shared), rest, self.orders)

    def holding(self, tensordicts: Iterable[TensorDict], dim: int | None = None) -> "Group":
        """A group of the same kinds with other `tensordicts`, whose agents are at `dim`."""
        shared, *parts = tensordicts
        return Group(self.kinds, self.dim if dim is None else dim, shared, parts, self.orders)

    def is_laid_out_like(self, other: "Group") -> bool:
        """Whether both have the same kinds, and each key in the same tensordicts."""
        if self.kinds is not other.kinds or self.dim != other.dim:
            return False
        pairs = zip(self.tensordicts, other.tensordicts)
        return all(table_of(mine).keys() == table_of(theirs).keys() for mine, theirs in pairs)

    def can_stand_over(self, other: "Group") -> bool:
        """Whether both have the same kinds, and no key is shared in one but not in the other."""
        if self.kinds is not other.kinds or self.dim != other.dim:
            return False
        for one, another in (self, other), (other, self):
            shared = table_of(one.shared).keys()
            if not all(map(shared.isdisjoint, map(table_of, another.parts))):
                return False
        return True

    # Reading

    def names(self, kind: int) -> list[str]:
        """The keys of one kind's agents."""
        return list(self.in_order({**table_of(self.shared), **table_of(self.parts[kind])}, kind))

    def in_order(self, entries: Entries, kind: int) -> Entries:
        """Some entries of a kind, in the order in which it lists them."""
        ordered = {name: entries[name] for name in self.orders[kind] if name in entries}
        return ordered if len(ordered) == len(entries) else ordered | entries

    def all_names(self) -> list[str]:
        """The keys that any agent has."""
        kinds = range(len(self.parts))
        return list(dict.fromkeys(name for kind in kinds for name in self.names(kind)))

    def by_kind(self, name: str) -> list[Any]:
        """Each kind's entry under a key that isn't shared, or `MISSING`."""
        return [table_of(part).get(name, MISSING) for part in self.parts]

    def place_of(self, name: str, position: int) -> tuple[Any, int]:
        """The entry in which an agent has its value under a key, or `MISSING`, and where."""
        shared = table_of(self.shared)
        if name in shared:
            return shared[name], position
        kind, row = self.kinds.places[position]
        return table_of(self.parts[kind]).get(name, MISSING), row

    def sliced(self, positions: slice) -> "Group":
        """Views of some of the agents, of which there must be at least one."""
        chosen = range(self.kinds.count)[positions]
        numbers, rows = zip(*(self.kinds.places[position] for position in chosen))
        kinds, parts, orders = self._views(numbers, rows, numbers)
        return Group(kinds, self.dim, self.shared[along(self.dim, positions)], parts, orders)

    # Writing

    def remove(self, name: str) -> None:
        for tensordict in self.tensordicts:
            table_of(tensordict).pop(name, None)

    def share(self, name: str, entry: Any) -> None:
        """Holds an entry that has all agents along `dim`."""
        for part in self.parts:
            table_of(part).pop(name, None)
        table_of(self.shared)[name] = entry

    def divide(self, name: str, entries: Sequence[Any]) -> None:
        """Holds an entry for each kind, or `MISSING`. If they are alike, they are shared."""
        self.remove(name)
        if are_alike(entries, self.dim):
            self.share(name, joined(entries, self.kinds, self.dim, self.dim))
            return
        for part, entry in zip(self.parts, entries):
            if entry is not MISSING:
                table_of(part)[name] = entry

    def split_kinds(self, labels: Sequence[Hashable]) -> None:
        """Parts the agents of a kind that have different labels. Nothing is copied."""
        numbers, rows = zip(*self.kinds.places)
        finer = list(zip(numbers, labels))
        if len(set(finer)) > len(self.parts):
            self.kinds, self.parts, self.orders = self._views(numbers, rows, finer)

    def _views(
        self, numbers: Sequence[int], rows: Sequence[int], labels: Sequence[Hashable]
    ) -> tuple[Kinds, list[TensorDict], list[Sequence[str]]]:
        """New kinds, parts and orders, for agents that lie in these rows of these kinds' parts.

        Agents with one label are of one kind, unless no view can reach just their rows.
        """
        found: list[tuple[int, ...]] = []
        for members in sorted_by(labels).members:
            is_empty = not table_of(self.parts[numbers[members[0]]])
            if is_empty or isinstance(as_index([rows[i] for i in members]), slice):
                found.append(members)
            else:
                # Within a run of neighbouring rows, the row and the place in the kind rise alike.
                runs = sorted_by(rows[member] - i for i, member in enumerate(members))
                found += map(tuple, runs.by_kind(members))
        kinds = kinds_of(tuple(sorted(found)))
        parts = [
            self.parts[numbers[members[0]]][along(self.dim, as_index([rows[i] for i in members]))]
            for members in kinds.members
        ]
        return kinds, parts, [self.orders[numbers[members[0]]] for members in kinds.members]

    def regrouped(self, kinds: Kinds) -> list[Entries | None]:
        """The entries of `parts`, for other kinds. `None` for one whose agents aren't alike."""
        if kinds is self.kinds:
            return [table_of(part) for part in self.parts]
        results: list[Entries | None] = []
        for pieces, interleaving in overlap(self.kinds, kinds):
            tables = []
            for kind, where in pieces:
                part = self.parts[kind]
                is_whole = where is None or not table_of(part)
                tables.append(table_of(part if is_whole else part[along(self.dim, where)]))
            results.append(_joined_tables(tables, interleaving, self.dim))
        return results


def _part_sizes(kinds: Kinds, dim: int, size: torch.Size) -> list[torch.Size]:
    if not dim and len(size) == 1:
        return kinds.sizes
    before, after = size[:dim], size[dim + 1 :]
    return [before + own + after for own in kinds.sizes]


def form_of(entry: Any, dim: int | None = None) -> Hashable:
    """What entries must agree in to lie side by side, which some already do along `dim`.

    What can lie beside nothing, such as a lazy stack, gets a form of its own.
    """

    def own(shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape) if dim is None else spliced(tuple(shape), dim, dim + 1)

    if isinstance(entry, Tensor):
        if type(entry) is Ragged or (entry.layout is torch.strided and not entry.is_nested):
            return own(whole_shape(entry)), entry.ndim, entry.dtype, entry.device
    elif entry is MISSING:
        return None
    elif type(entry) is TensorDict:
        forms = frozenset((name, form_of(inner, dim)) for name, inner in table_of(entry).items())
        return own(entry.batch_size), entry.device, forms
    elif is_non_tensor(entry):
        return own(entry.batch_size), "objects"
    return object()


def are_alike(entries: Sequence[Any], dim: int) -> bool:
    """Whether these leaves, which have some agents each along `dim`, can be joined."""
    first = entries[0]
    if type(first) is not Tensor:
        if first is MISSING or not (isinstance(first, Tensor) or is_non_tensor(first)):
            return False
        return all(form_of(entry, dim) == form_of(first, dim) for entry in entries[1:])
    # The usual case, without a form for each. Sizes that `torch.export` leaves open have no hash.
    shape, dtype = first.shape, first.dtype
    for entry in entries[1:]:
        if type(entry) is not Tensor or entry.dtype is not dtype:
            return False
        own = entry.shape
        if own[dim + 1 :] != shape[dim + 1 :] or own[:dim] != shape[:dim]:
            return False
        if entry.device != first.device:
            return False
    return True


def joined(entries: Sequence[Any], kinds: Kinds, dim: int, source: int = 0) -> Any:
    """Like leaves that have a kind's agents along `source`, as one with all along `dim`."""
    if not isinstance(entries[0], Tensor):
        return stacked_along(kinds.by_member(entry.unbind(source) for entry in entries), dim)
    if len(entries) == 1:
        return entries[0] if dim == source else entries[0].movedim(source, dim).contiguous()
    return kinds.join(entries, dim, source)


def stacked_along(values: Sequence[Any], dim: int) -> Any:
    """The values of agents that have one form, side by side along `dim`."""
    first = values[0]
    if is_non_tensor(first):
        return NonTensorStack(*values, stack_dim=dim)
    if type(first) is not TensorDict:
        return first.unsqueeze(dim) if len(values) == 1 else torch.stack(list(values), dim)
    entries = {n: stacked_along([table_of(v)[n] for v in values], dim) for n in table_of(first)}
    names = names_of(first)
    shape = spliced(first.batch_size, dim, dim, (len(values),))
    return tensordict_of(entries, shape, first.device, names and [*names[:dim], None, *names[dim:]])


def _joined_tables(tables: Sequence[Entries], kinds: Kinds, dim: int) -> Entries | None:
    """The entries of some kinds as those of all their agents; `None` unless they are alike."""
    first = tables[0]
    if len(tables) == 1:
        return first
    if any(table.keys() != first.keys() for table in tables):
        return None
    entries: Entries = {}
    for name, entry in first.items():
        own = [table[name] for table in tables]
        if are_alike(own, dim):
            entries[name] = joined(own, kinds, dim, dim)
        elif type(entry) is TensorDict and len({form_of(node, dim) for node in own}) == 1:
            inner: Any = _joined_tables([table_of(node) for node in own], kinds, dim)
            shape = spliced(entry.batch_size, dim, dim + 1, (kinds.count,))
            entries[name] = tensordict_of(inner, shape, entry.device, names_of(entry))
        else:
            return None
    return entries
