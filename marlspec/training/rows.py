"""Tables: the data of one kind as a flat list of rows, to pick from and to hand out."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor
from torch import Tensor

from marlspec.data.blocks import Block, Values
from marlspec.data.errors import Key, show_dtype
from marlspec.data.overlay import copied
from marlspec.data.teams import gathered
from marlspec.data.values import lazy_stack, tensordict_of, unwrap_objects, wrap_objects

Table: TypeAlias = Block | np.ndarray
"""A block with the rows as its members, and arrays of objects for non-tensor data.

Rows that don't stack, such as those with a dynamic dim, are an array of their tensordicts.
"""


def objects(items: Sequence[Any]) -> np.ndarray:
    """An array of these very objects, whatever they hold."""
    return np.fromiter(items, object, len(items))


def table_of(part: Values, ndim: int) -> Block | None:
    """The members and their first `ndim` dims as rows; `None` if they don't stack."""
    if type(part) is not Block:
        part = gathered(part)
        if type(part) is not Block:
            return None
    if not ndim and part.is_whole():
        return part
    entries: dict[str, Any] = {}
    for name, values in part.entries.items():
        if type(values) is list:
            values = gathered(values)
        if isinstance(values, Tensor):
            entries[name] = values.flatten(0, ndim) if ndim else values
        elif type(values) is list and all(map(is_non_tensor, values)):
            whole = np.stack([unwrap_objects(value, value.shape) for value in values])
            entries[name] = whole.reshape(-1, *whole.shape[ndim + 1 :])
        elif (inner := table_of(values, ndim)) is not None:
            entries[name] = inner
        else:
            return None
    count = part.count * torch.Size(part.shape[:ndim]).numel()
    return Block(entries, count, part.shape[ndim:], part.device)


def taken(table: Table, index: Tensor) -> Table:
    """A copy of these rows."""
    if isinstance(table, np.ndarray):
        return objects([copied(row) for row in table[index.numpy(force=True)]])
    entries: dict[str, Any] = {}
    for name, values in table.entries.items():
        if isinstance(values, Tensor):
            entries[name] = _selected(values, index)
        elif isinstance(values, Block):
            entries[name] = taken(values, index)
        else:
            entries[name] = values[index.numpy(force=True)]
    return Block(entries, index.shape[0], table.shape, table.device)


class Picker:
    """Takes the same rows of one kind, step after step.

    Most entries are flags, which stay the same tensors for many steps. Their rows are kept.
    """

    def __init__(self, index: Tensor) -> None:
        self.index = index
        self._flags: dict[str, tuple[Tensor, Tensor]] = {}

    def taken(self, block: Block, ndim: int) -> Block:
        """`taken(table_of(block, ndim), index)` for a whole block that is never written into."""
        entries: dict[str, Any] = {}
        for name, values in block.entries.items():
            column, own = self._flags.get(name, (None, None))
            if own is not None and column is values:
                entries[name] = own.clone()
            elif isinstance(values, Block):
                entries[name] = Picker(self.index).taken(values, ndim)
            else:
                entries[name] = _selected(values.flatten(0, ndim), self.index)
                if values.dtype is torch.bool:
                    self._flags[name] = values, entries[name].clone()
        return Block(entries, self.index.shape[0], block.shape[ndim:], block.device)


def _selected(values: Tensor, index: Tensor) -> Tensor:
    # A policy's entries may be on another device than the env's.
    own = index if values.is_cpu and index.is_cpu else index.to(values.device)
    return values.index_select(0, own)


def joined(first: Any, second: Any) -> Any:
    """The rows of two tables, or of two of their columns, that have the same `forms`."""
    if isinstance(first, Block):
        entries = {name: joined(first.get(name), values) for name, values in second.items()}
        return Block(entries, first.count + second.count, second.shape, second.device)
    pair = first, second
    return torch.cat(pair) if isinstance(first, Tensor) else np.concatenate(pair)


def detached(table: Table) -> Table:
    if isinstance(table, np.ndarray):
        return objects([row.detach() for row in table])
    return table.map(lambda values: values.detach() if isinstance(values, Tensor) else values)


def forms(table: Table, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """What one row holds under each key, in words."""
    if isinstance(table, np.ndarray):
        yield key, "steps that lie apart"
        return
    yield key, "a tensordict"
    for name, values in table.items():
        if isinstance(values, Block):
            yield from forms(values, (*key, name))
        elif isinstance(values, Tensor):
            shape, dtype = tuple(values.shape[1:]), show_dtype(values.dtype)
            yield (*key, name), f"shape {shape} and dtype {dtype} on {values.device}"
        else:
            yield (*key, name), "non-tensor data"


def as_tensordict(table: Table, source: Table, row: int = 0) -> TensorDictBase:
    """The rows as a tensordict. A lazy stack can't be empty, so `source[row]` lends its keys."""
    if isinstance(table, Block):
        return _dense(table)
    if len(table):
        return lazy_stack(list(table), 0)
    assert isinstance(source, np.ndarray)
    model = table_of([source[row]], 0)
    if model is None:
        return tensordict_of({}, (0,))
    return as_tensordict(taken(model, torch.zeros(0, dtype=torch.int64)), model)


def by_agent(table: Table, counts: list[int], source: Table) -> list[TensorDictBase]:
    """A tensordict for each run of `counts` rows. They were taken from `source`."""
    each = len(source) // len(counts)
    return [as_tensordict(part, source, i * each) for i, part in enumerate(_split(table, counts))]


def _split(values: Any, counts: list[int]) -> Sequence[Any]:
    if isinstance(values, Tensor):
        # Each part gets an autograd version of its own.
        return values.unsafe_split_with_sizes(counts)
    if isinstance(values, np.ndarray):
        return np.split(values, np.cumsum(counts[:-1], dtype=int))
    columns = {name: _split(inner, counts) for name, inner in values.items()}
    return [
        Block({name: parts[i] for name, parts in columns.items()}, n, values.shape, values.device)
        for i, n in enumerate(counts)
    ]


def _dense(table: Block) -> TensorDictBase:
    entries = dict(table.entries)
    for name, values in entries.items():
        if not isinstance(values, Tensor):
            entries[name] = _dense(values) if type(values) is Block else wrap_objects(values)
    return tensordict_of(entries, (table.count, *table.shape), table.device)
