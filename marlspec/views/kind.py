"""One kind of a view: where its members lie, and how their data is checked and read."""

# Or the annotations of the nested functions would be worked out in every call.
from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.blocks import Block, Values
from marlspec.data.errors import (
    Code,
    Index,
    Key,
    Place,
    SpecError,
    Violation,
    error_for,
    show_dtype,
)
from marlspec.data.kinds import as_index
from marlspec.data.layout import Change, Leading, Node, Record
from marlspec.data.shapes import Shape, leading, spliced
from marlspec.data.teams import by_name, entries_of, gathered, members_of
from marlspec.data.values import form_problem, is_node, is_plain
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import layout_of

Dense: TypeAlias = TensorDictBase | Mapping[str, Any]
"""Entries that have the agents side by side, where the spec has them."""

# torch can't scatter these dtypes, so their bits travel as signed integers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def fault(key: Key, problem: str, index: Index = (), code: str = Code.OTHER) -> SpecError:
    return error_for([Violation(key, index, problem, code)])


class Positions:
    """Where the members of one kind lie along the agent dim of a padded tensor."""

    def __init__(self, members: Sequence[int]) -> None:
        self.members, self._index = tuple(members), as_index(members)

    def take(self, whole: Tensor, axis: int, shape: Shape) -> Tensor:
        """This kind's part of the given shape, from the start of every other dim."""
        return whole[self._corner(axis, shape)]

    def put(self, whole: Tensor, axis: int, part: Tensor) -> None:
        """Writes `part` where `take` reads it."""
        signed = _SIGNED.get(whole.dtype)
        if signed is not None:
            whole, part = whole.view(signed), part.view(signed)
        whole[self._corner(axis, part.shape)] = part

    def _corner(self, axis: int, shape: Shape) -> tuple[slice | Tensor, ...]:
        return tuple(self._index if i == axis else slice(size) for i, size in enumerate(shape))


class Kind(Positions):
    """The members of one kind, with the `spec` that has them side by side along `dim`.

    Attributes:
        leaves: The leaves of `spec`, by key.
        shapes: The shape of one member's part of each tensor, by the number of its column.
    """

    def __init__(self, members: Sequence[int], spec: CompositeSpec, dim: int) -> None:
        super().__init__(members)
        layout = layout_of(spec)
        self.spec, self._root, self._dim = spec, cast(Record, layout.root), dim
        self.leaves = {column.key: column.leaf for column in layout.columns}
        self._dense_shapes: dict[int, Shape] = {
            number: tuple(column.leaf.shape)
            for number, column in enumerate(layout.columns)
            if column.leaf.dtype is not None
        }
        self.shapes = {n: spliced(shape, dim, dim + 1) for n, shape in self._dense_shapes.items()}
        self._latest: tuple[Shape | None, dict[Node | None, Shape]] = None, {}
        self._at = Place(members=[(member,) for member in members])

    def map(self, table: Mapping[str, Any], change: Change, lead: Leading) -> Block:
        """A block of these members, with what `change` makes of each entry."""
        return self._root.map(table, change, lead, self._dim)

    def checked(self, part: Values, lead: Leading) -> Block:
        """The members' data as a block in which each entry that the spec has is one tensor."""
        expected = self._block_shapes(lead.shape)

        def check(record: Record, name: str, values: Values) -> Values | Mapping[str, Values]:
            if type(values) is list:
                values = gathered(values)
            node = record.entries.get(name)
            if node in expected:
                if isinstance(values, Tensor) and values.shape == expected[node]:
                    return values
                at = self._place(record, name)
                raise error_for(list(_misfits(values, expected[node][1:], at)))
            if isinstance(node, Record) or (node is None and type(values) is Block):
                return by_name(values, self._place(record, name))
            return values

        return self.map(by_name(part, self._at), check, lead)

    def read(self, dense: Dense, lead: Leading, above: Key = ()) -> Block:
        """A dense form as a block. Each entry that the spec lacks must have a part per member."""
        axis = len(lead.shape) + self._dim

        def read(record: Record, name: str, value: Any) -> Values | Mapping[str, Any] | None:
            node = record.entries.get(name)
            shape = self._dense_shapes.get(node) if isinstance(node, int) else None
            if shape is not None:
                problem = form_problem(value, lead.shape + shape)
            elif is_node(value):
                return entries_of(value)
            else:
                problem = _start_problem(value, (*lead.shape, *record.shape))
            if problem is not None:
                raise fault((*above, *record.at.key, name), problem[0], code=problem[1])
            if shape is None and not is_plain(value):
                return list(value.unbind(axis))
            tensor: Tensor = value if lead.device is None else value.to(lead.device)
            return tensor.movedim(axis, 0) if axis else tensor

        return self.map(entries_of(dense) or {}, read, lead)

    def leads(self, dense: Dense) -> list[Shape]:
        """What the dims of `dense` in front of the spec's may be, shortest first.

        A key of the spec tells, or else the batch size, which may omit the last dims. In a dict of
        other keys, all that can be seen is where the shapes have room for the members.
        """
        batch = tuple(getattr(dense, "batch_size", ()))
        shapes = []
        for key, tensor in _tensors(dense, ()):
            shapes.append(tuple(tensor.shape))
            leaf = self.leaves.get(key)
            if leaf is not None and leaf.dtype is not None:
                lead = leading(tensor.shape, leaf.ndim)
                if not batch or tensor.shape[len(lead) :] == leaf.shape:
                    return [lead]
        own = tuple(self.spec.shape)
        if batch:
            lead = leading(batch, len(own))
            return [lead if batch[len(lead) :] == own else batch]
        if not shapes:
            return [()]
        starts = [shapes[0][:ndim] for ndim in range(len(shapes[0]))]
        return [x for x in starts if all(shape[: len(x + own)] == x + own for shape in shapes)]

    def _block_shapes(self, lead: Shape) -> dict[Node | None, Shape]:
        """The shape of each column's block. The latest are kept, since `lead` seldom changes."""
        latest, shapes = self._latest
        if latest != lead:
            front = (len(self.members), *lead)
            shapes = {number: front + shape for number, shape in self.shapes.items()}
            self._latest = lead, shapes
        return shapes

    def _place(self, record: Record, name: str) -> Place:
        return Place((*record.at.key, name), (), self._at.members)


def _tensors(dense: Dense, above: Key) -> Iterator[tuple[Key, Tensor]]:
    for name, value in (entries_of(dense) or {}).items():
        if isinstance(value, Tensor):
            yield (*above, name), value
        else:
            yield from _tensors(value, (*above, name))


def _start_problem(value: object, batch: Shape) -> tuple[str, Code] | None:
    """What keeps `value` from having a shape that starts with `batch`."""
    shape = getattr(value, "shape", None)
    if shape is not None and shape[: len(batch)] == batch:
        return None
    found = type(value).__name__ if shape is None else tuple(shape)
    return f"expected a shape that starts with {batch}, found {found}", Code.SHAPE


def _misfits(values: Values, shape: Shape, at: Place) -> Iterator[Violation]:
    def form(value: Tensor) -> str:
        return f"{show_dtype(value.dtype)} on {value.device}"

    members = members_of(values)
    first = members[0]
    for i, value in enumerate(members):
        if problem := form_problem(value, shape):
            yield at.violation(i, *problem)
        elif is_plain(first) and form(value) != form(first):
            like = f"like member {at.members[0][0]}"
            yield at.violation(i, f"expected {form(first)} {like}, found {form(value)}", Code.DTYPE)
