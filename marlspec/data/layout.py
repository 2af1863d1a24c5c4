"""Data as a flat list of columns, each of which holds one key for all members of a kind."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import torch

from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Block, Names, Values
from marlspec.data.errors import Index, Key, Place
from marlspec.data.shapes import Shape, concrete
from marlspec.data.stacks import StackForm, as_entries
from marlspec.data.teams import by_name, gathered, join_group
from marlspec.data.values import MISSING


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


Change: TypeAlias = "Callable[[Record, str, Any], Values | Mapping[str, Any] | None]"
"""Given a record, a name and the values under it: new values, entries to go on with, or nothing."""
_VALUES = (torch.Tensor, Block, list)


class Leading(NamedTuple):
    """The dims that data has in front of its spec's, with their names, and its device."""

    shape: Shape
    names: Names = None
    device: torch.device | None = None

    def names_for(self, ndim: int) -> Names:
        """The names of a batch of `ndim` dims that starts with these."""
        if self.names is None:
            return None
        return [*self.names, *[None] * (ndim - len(self.names))]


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
        self.numbers = frozenset(n for node in entries.values() for n in _numbers(node))
        self._leaves = [(name, node) for name, node in entries.items() if isinstance(node, int)]
        self._nested = [(name, node) for name, node in entries.items() if not isinstance(node, int)]

    def split(self, values: Values, job: _Splitting) -> None:
        wanted, found = job.wanted, job.found
        if type(values) is Block:
            table = values.entries
        else:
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
        shape = torch.Size((*lead, *self.shape)) if lead else self.shape
        return Block(entries, len(self.at.members), shape, self.device)

    def map(self, table: Mapping[str, Any], change: Change, lead: Leading, dim: int) -> Block:
        """A block of the members along `dim`, with what `change` makes of each entry of `table`.

        Unlike `split` and `join`, it keeps the table's order and the entries that the layout lacks.
        A nested block that is left without entries is dropped, unless it is declared empty.
        """
        entries: dict[str, Values] = {}
        for name, given in table.items():
            values = change(self, name, given)
            if isinstance(values, _VALUES):
                entries[name] = values
            elif values is not None:
                inner = self.entries.get(name)
                is_declared_empty = isinstance(inner, Record) and not inner.entries
                if not isinstance(inner, Record):
                    inner = Record({}, self.at.child(name), self.shape, self.device)
                block = inner.map(values, change, lead, dim)
                if block.entries or is_declared_empty:
                    entries[name] = block
        sizes = list(self.shape)
        count = sizes.pop(dim)
        shape = (*lead.shape, *sizes)
        names = lead.names and lead.names_for(len(shape))
        return Block(entries, count, shape, lead.device, names)


class Stack:
    """The stacks that the members `at` a place hold, with a part for each kind."""

    def __init__(self, form: StackForm, parts: list[Node], at: Place) -> None:
        self.form, self.parts, self.at = form, parts, at
        self.numbers = frozenset(n for node in parts for n in _numbers(node))

    def split(self, values: Values, job: _Splitting) -> None:
        names = None if job.strays is not None else lambda: self._names(job.wanted)
        parts = self.form.split_each(values, self.at, len(job.lead), names)
        for node, part in zip(self.parts, parts):
            if not isinstance(node, int):
                node.split(part, job)
            elif (job.wanted is None or node in job.wanted) and holders(part):
                job.found[node] = part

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
            if self.form.holds != "tensordicts" or not (keep or any(parts)):
                return None
            parts = [_joined(node, columns, lead, keep=True) for node in self.parts]
        if len(self.at.members) == 1:
            return [self.form.join(parts, len(lead))]
        return [self.form.join(own, len(lead)) for own in self.form.unpooled(parts)]


@dataclass(frozen=True)
class GroupForm(StackForm):
    """A group that is laid out by kind, though its data is dense unless it `is_lazy`."""

    is_lazy: bool = True

    def join(self, parts: Sequence[Values], lead_ndim: int) -> Any:
        blocks: Any = parts if self.is_lazy else list(map(gathered, parts))
        return join_group(blocks, self.kinds, lead_ndim + self.dim, lazy=self.is_lazy)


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
    def _by_place(self) -> dict[tuple[Key, Index], int]:
        return {(column.key, column.members[0]): i for i, column in enumerate(self.columns)}


def holders(values: Values) -> Sequence[int]:
    """The members that have a value."""
    if not isinstance(values, list):
        return range(values.count if isinstance(values, Block) else values.shape[0])
    return [i for i, value in enumerate(values) if value is not MISSING]


def _numbers(node: Node) -> Collection[int]:
    return (node,) if isinstance(node, int) else node.numbers


def _joined(node: Node, columns: Mapping[int, Values], lead: Shape, keep: bool = False) -> Any:
    return columns.get(node) if isinstance(node, int) else node.join(columns, lead, keep)
