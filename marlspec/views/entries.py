"""Tensordicts as flat tables from keys to values, and back."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import NonTensorStack, TensorDict, is_non_tensor
from torch import Tensor

from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import MISSING, describe, entries_of, is_lazy, is_node, is_plain
from marlspec.specs.errors import Key, SpecError
from marlspec.specs.leaf import Leaf
from marlspec.specs.shapes import Shape, leading

Table = dict[Key, Any]
_FLAT = {Tensor, type(MISSING)}


class Frame(NamedTuple):
    """What a view keeps as it is: the dims in front of the spec's, their names, and the device."""

    lead: Shape
    names: Sequence[str | None] = ()
    device: torch.device | None = None

    @classmethod
    def of(cls, data: Any, lead: Shape) -> "Frame":
        if not is_node(data):
            return cls(lead)
        # Asking a lazy stack would compare the names of all its members.
        while is_lazy(data) and data.stack_dim >= len(lead):
            data = data.tensordicts[0]
        names = data.names[: len(lead)]
        return cls(lead, names if any(names) else (), data.device)

    def holding(self, entries: dict[str, Any], shape: Shape) -> TensorDict:
        batch = torch.Size((*self.lead, *shape))
        names: Any = [*self.names, *[None] * (len(batch) - len(self.names))] if self.names else None
        return TensorDict(entries, batch, self.device, names, non_blocking=False)


class Entries:
    """The leaves of some data by key, and the keys of its nested tensordicts.

    A leaf is one value with all agents along `axis`, or a list with each agent's own value or
    `MISSING`.
    """

    def __init__(self, data: Any, axis: int | None = None) -> None:
        if not is_node(data) and entries_of(data) is None:
            raise SpecError(f"expected a tensordict, found {describe(data)}")
        self.nodes: set[Key] = set()
        self.leaves = self._read(data, (), axis)

    def _read(self, data: Any, above: Key, axis: int | None) -> Table:
        if is_lazy(data):
            if axis is not None and axis < data.batch_dims:
                members = data.tensordicts if axis == data.stack_dim else data.unbind(axis)
                return self._columns(members, above)
            # Rows that don't stack stay a tuple, which is no tensor for whoever needs one.
            return {
                key: tuple(rows) if (whole := stack_alike(rows, data.stack_dim)) is None else whole
                for key, rows in self._columns(data.tensordicts, above).items()
            }
        table = {}
        for name, value in data.items():
            key = (*above, name) if isinstance(name, str) else (*above, *name)
            if type(value) is not Tensor and (is_node(value) or isinstance(value, dict)):
                self.nodes.add(key)
                table.update(self._read(value, key, axis))
            else:
                table[key] = value
        return table

    def _columns(self, members: Sequence[Any], above: Key) -> Table:
        """For each leaf that any member has, a list of every member's value or `MISSING`."""
        if any(map(is_lazy, members)):
            tables = [{} if m is MISSING else self._read(m, above, None) for m in members]
            keys = dict.fromkeys(key for table in tables for key in table)
            return {key: [table.get(key, MISSING) for table in tables] for key in keys}
        by_name: dict[str, list[Any]] = defaultdict(lambda: [MISSING] * len(members))
        for i, member in enumerate(members):
            if member is not MISSING:
                for name, value in member.items():
                    by_name[name][i] = value
        columns = {}
        for name, column in by_name.items():
            key = (*above, name)
            if not set(map(type, column)) <= _FLAT and any(map(is_node, column)):
                self.nodes.add(key)
                columns.update(self._columns([v if is_node(v) else MISSING for v in column], key))
                column = [MISSING if is_node(value) else value for value in column]
                if all(value is MISSING for value in column):
                    continue
            columns[key] = column
        return columns


class Form:
    """A dense composite as a table of leaves, which turns tables of values into tensordicts."""

    def __init__(self, spec: CompositeSpec) -> None:
        self.leaves: dict[Key, Leaf] = {}
        self.shapes: dict[Key, Shape] = {}
        self.empty_nodes: list[Key] = []
        self._read(spec, ())

    def _read(self, spec: Any, key: Key) -> None:
        if isinstance(spec, Leaf):
            self.leaves[key] = spec
            return
        self.shapes[key] = tuple(spec.shape)
        if key and spec.is_empty():
            self.empty_nodes.append(key)
        for name, entry in spec.items():
            self._read(entry, (*key, name))

    def lead_of(self, data: Any, table: Table) -> Shape:
        """The dims of `data` in front of the spec's. Its batch size may leave the last ones out."""
        for key, leaf in self.leaves.items():
            value = table.get(key)
            if isinstance(value, Tensor):
                lead = leading(value.shape, leaf.ndim)
                if value.shape[len(lead) :] == leaf.shape or not is_node(data):
                    return lead
        batch, shape = tuple(getattr(data, "batch_size", ())), self.shapes[()]
        lead = leading(batch, len(shape))
        return lead if batch[len(lead) :] == shape else batch

    def build(self, table: Table, frame: Frame, nodes: Container[Key] = ()) -> TensorDict:
        """A tensordict of these leaves, and of the spec's empty composites that are in `nodes`."""
        tree: dict[str, Any] = {}
        empty: Table = {key: {} for key in self.empty_nodes if key in nodes}
        for key, value in (empty | table).items():
            node = tree
            for name in key[:-1]:
                node = node.setdefault(name, {})
            node[key[-1]] = value
        return self._nest(tree, (), (), frame)

    def _nest(self, tree: dict[str, Any], key: Key, outer: Shape, frame: Frame) -> TensorDict:
        shape = self.shapes.get(key, outer)
        for name, value in tree.items():
            if type(value) is dict:
                tree[name] = self._nest(value, (*key, name), shape, frame)
        return frame.holding(tree, shape)


def stack_alike(rows: Sequence[Any], dim: int) -> Any:
    """The rows stacked along `dim`, or `None` unless they share shape, dtype and device."""
    first = rows[0]
    if is_plain(first):
        dtype = first.dtype
        # torch.stack checks the rest itself, but would promote dtypes.
        try:
            if all([row.dtype is dtype for row in rows]):  # noqa: C419 (a list is faster)
                return torch.stack(tuple(rows), dim)
        except (AttributeError, TypeError, RuntimeError, IndexError):
            return None
    elif all(is_non_tensor(row) and row.shape == first.shape for row in rows):
        return NonTensorStack(*rows, stack_dim=dim)
    return None


def shape_problem(value: Any, shape: Shape) -> str | None:
    """What keeps `value` from being a tensor of this shape."""
    if value is MISSING:
        return "expected an entry, found it missing"
    if not is_plain(value):
        return f"expected a tensor, found {describe(value)}"
    return None if value.shape == shape else f"expected shape {shape}, found {tuple(value.shape)}"
