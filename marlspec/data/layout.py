"""Data as a flat list of columns, each of which holds one key for all members of a kind."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import torch

from marlspec.data.errors import Index, Key, Place
from marlspec.data.ragged import Ragged
from marlspec.data.shapes import Shape, concrete
from marlspec.data.stacks import StackForm, as_entries
from marlspec.data.teams import Values, by_name, from_names, holders, members_of, one_of


class LeafForm(Protocol):
    """What this layer knows of a leaf. Non-tensor data has no dtype."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def dtype(self) -> torch.dtype | None: ...
    @property
    def device(self) -> torch.device | None: ...


L = TypeVar("L", bound=LeafForm, covariant=True)
Found = dict[int, Values]
"""Values by the number of their column."""


class Column(NamedTuple, Generic[L]):
    """One leaf under one key. Its values have shape `(len(members), *lead, *leaf.shape)`."""

    key: Key
    leaf: L
    members: Sequence[Index]
    """Each member's positions in the stacks on the way; a single `()` if there are none."""

    def at(self, lead: Shape = ()) -> Place:
        return Place(self.key, lead, self.members)


Node: TypeAlias = "int | Record | Stack"
"""A part of a layout. A leaf is the number of its column."""


class _Splitting:
    """The arguments and the result of one `Layout.split`."""

    __slots__ = ("found", "lead", "strays", "wanted")

    def __init__(
        self, lead: Shape, wanted: Collection[int] | None, strays: list[Place] | None
    ) -> None:
        self.lead, self.wanted, self.strays = lead, wanted, strays
        self.found: Found = {}


class Record:
    """The tensordicts that the members `at` a place hold."""

    def __init__(
        self, entries: dict[str, Node], at: Place, shape: Shape, device: torch.device | None
    ) -> None:
        self.entries, self.at, self.device = entries, at, device
        self.shape = torch.Size(concrete(shape))
        self.fixed_shape = self.shape[: shape.index(-1)] if -1 in shape else self.shape
        """The batch size in data with `Ragged` leaves, which have the dynamic dims themselves."""
        self.numbers = frozenset(n for node in entries.values() for n in _numbers(node))
        self._leaves = [(name, node) for name, node in entries.items() if isinstance(node, int)]
        self._nested = [(name, node) for name, node in entries.items() if not isinstance(node, int)]

    def split(self, values: Values, job: _Splitting) -> None:
        wanted, found = job.wanted, job.found
        table = by_name(values, self.at, self.entries if job.strays is None else None)
        if job.strays is not None and not table.keys() <= self.entries.keys():
            for name in (name for name in table if name not in self.entries):
                job.strays.append(self.at.child(name).only(holders(table[name])))
        for name, number in self._leaves:
            if (wanted is None or number in wanted) and name in table:
                found[number] = table[name]
        for name, node in self._nested:
            if name in table and (wanted is None or not node.numbers.isdisjoint(wanted)):
                node.split(table[name], job)

    def join(self, columns: Mapping[int, Values], lead: Shape, keep: bool = False) -> Any:
        entries = {}
        for name, node in self.entries.items():
            if isinstance(node, int):
                if node in columns:
                    entries[name] = columns[node]
            elif (values := node.join(columns, lead)) is not None:
                entries[name] = as_entries(values) if type(values) is list else values
        if self.entries and not (entries or keep):
            return None
        shape = (*lead, *self.shape)
        if self.fixed_shape != self.shape and any(
            type(columns.get(i)) is Ragged for i in self.numbers
        ):
            shape = (*lead, *self.fixed_shape)
        if self.at.members == ((),):
            return [one_of(entries, shape, self.device)]
        return from_names(entries, len(self.at.members), shape, self.device)


class Stack:
    """The stacks that the members `at` a place hold, with a part for each kind."""

    def __init__(self, form: StackForm, parts: list[Node], at: Place) -> None:
        self.form, self.parts, self.at = form, parts, at
        self.numbers = frozenset(n for node in parts for n in _numbers(node))

    def split(self, values: Values, job: _Splitting) -> None:
        names = None if job.strays is not None else self._names(job.wanted)
        parts = self.form.split_each(values, self.at, len(job.lead), names)
        for node, part in zip(self.parts, parts):
            if not isinstance(node, int):
                node.split(part, job)
            elif (job.wanted is None or node in job.wanted) and holders(part):
                job.found[node] = part

    def columns_of(self, values: Values, wanted: Collection[int]) -> Found:
        """These columns of the stacks that the members hold."""
        job = _Splitting((), wanted, None)
        self.split(values, job)
        return job.found

    def _names(self, wanted: Collection[int] | None) -> Collection[str] | None:
        """The entries that lead to wanted columns, which are all that need regrouping."""
        if wanted is None or self._by_name is None:
            return self.form.names or None
        return [name for name, numbers in self._by_name.items() if not numbers.isdisjoint(wanted)]

    @cached_property
    def _by_name(self) -> dict[str, set[int]] | None:
        found: dict[str, set[int]] = {}
        for part in self.parts:
            if not isinstance(part, Record):
                return None
            for name, node in part.entries.items():
                found.setdefault(name, set()).update(_numbers(node))
        return found

    def join(self, columns: Mapping[int, Values], lead: Shape, keep: bool = False) -> Any:
        parts: list[Any] = [_joined(node, columns, lead) for node in self.parts]
        if type(None) in map(type, parts):
            if self.form.holds != "tensordicts" or not (keep or any(p is not None for p in parts)):
                return None
            parts = [_joined(node, columns, lead, keep=True) for node in self.parts]
        if len(self.at.members) == 1:
            return [self.form.join(parts, len(lead))]
        return [self.form.join(own, len(lead)) for own in self.form.unpooled(parts)]


class Layout(Generic[L]):
    """Takes data apart into columns, and puts it together again."""

    def __init__(self, root: Node, columns: Sequence[Column[L]]) -> None:
        self.root, self.columns = root, columns

    def split(
        self,
        data: Any,
        lead: Shape = (),
        wanted: Collection[int] | None = None,
        strays: list[Place] | None = None,
    ) -> Found:
        """The columns that `data` has for any member. Their shapes and dtypes aren't checked.

        Args:
            data: A value with the dims `lead` in front of the layout's.
            lead: See `data`.
            wanted: The columns to look for; by default all.
            strays: A list to which the place of each entry that the layout lacks is added.

        Raises:
            SpecError: If something else stands for a tensordict, or a stack has another size.
        """
        if isinstance(self.root, int):
            return {self.root: [data]}
        job = _Splitting(lead, wanted, strays)
        self.root.split([data], job)
        return job.found

    def join(self, columns: Mapping[int, Values], lead: Shape = ()) -> Any:
        """Data with just these columns, whose shapes and devices must be the layout's."""
        return members_of(_joined(self.root, columns, lead, keep=True))[0]

    def beside(self, column: int, key: Key) -> int | None:
        """The column under `key` for the same members."""
        members = self.columns[column].members
        found = self._by_place.get((key, members[0]))
        return found if found is not None and self.columns[found].members == members else None

    def under(self, keys: Collection[Key]) -> list[int]:
        """The columns with these keys."""
        wanted = set(keys)
        return [i for i, column in enumerate(self.columns) if column.key in wanted]

    def stacks(self) -> Iterator[tuple[Key, StackForm]]:
        """The outermost stacks of tensordicts."""
        nodes = [self.root]
        for node in nodes:
            if isinstance(node, Record):
                nodes.extend(node.entries.values())
            elif isinstance(node, Stack) and node.form.holds == "tensordicts":
                yield node.at.key, node.form

    @cached_property
    def batch_ndims(self) -> dict[int, int]:
        """For each column in a tensordict, how many of its leaf's dims are that one's batch."""
        nodes = [self.root]
        found: dict[int, int] = {}
        for node in nodes:
            if isinstance(node, Record):
                nodes.extend(node.entries.values())
                found |= {n: len(node.fixed_shape) for n in node.entries.values() if type(n) is int}
            elif isinstance(node, Stack):
                nodes.extend(node.parts)
        return found

    @cached_property
    def _by_place(self) -> dict[tuple[Key, Index], int]:
        return {(column.key, column.members[0]): i for i, column in enumerate(self.columns)}


def _numbers(node: Node) -> Collection[int]:
    return (node,) if isinstance(node, int) else node.numbers


def _joined(node: Node, columns: Mapping[int, Values], lead: Shape, keep: bool = False) -> Any:
    return columns.get(node) if isinstance(node, int) else node.join(columns, lead, keep)
