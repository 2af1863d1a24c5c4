"""Stacking tensordicts over time, once per kind and key."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from marlspec.specs.data import (
    MISSING,
    describe,
    entries_of,
    is_lazy,
    is_node,
    lazy_stack,
    rows_of,
    stacked,
    unwrap_objects,
    wrap_objects,
)
from marlspec.specs.errors import Index, Key, SpecError, Violation, error_for, show_dtype

# Steps are joined this many at a time, as a small tensor's bookkeeping outweighs its data.
_CHUNK = 64
_WAY_OUT = "; run check_env_specs, or if this is meant, call rollout with return_contiguous=False"


@dataclass
class _Track:
    """Leaves of one shape and dtype, which are stacked together."""

    axis: int
    shape: torch.Size
    dtype: torch.dtype | None
    places: list[tuple[Key, Index]] = field(default_factory=list)
    now: list[Any] = field(default_factory=list)
    steps: list[Any] = field(default_factory=list)
    chunks: list[Tensor] = field(default_factory=list)

    def commit(self, step: int) -> None:
        if self.dtype is None:
            self.steps.append([unwrap_objects(value, self.shape) for value in self.now])
        else:
            block = stacked(self.now)
            if block is None or block.shape[1:] != self.shape or block.dtype is not self.dtype:
                raise self._misfit(step)
            self.steps.append(block.clone() if len(self.now) == 1 else block)
            if len(self.steps) == _CHUNK:
                self._compact()
        self.now.clear()

    def finish(self) -> Iterator[Any]:
        if self.dtype is None:
            return (wrap_objects(np.stack(objects, self.axis)) for objects in zip(*self.steps))
        self._compact()
        chunks, self.chunks = self.chunks, []
        return iter(rows_of(chunks[0] if len(chunks) == 1 else torch.cat(chunks, self.axis + 1)))

    def _compact(self) -> None:
        if self.steps:
            self.chunks.append(torch.stack(self.steps, self.axis + 1))
            self.steps.clear()

    def _misfit(self, step: int) -> SpecError:
        def form(shape: torch.Size, dtype: Any) -> str:
            return f"shape {tuple(shape)} and dtype {show_dtype(dtype)}"

        expected = form(self.shape, self.dtype)
        forms = [form(x.shape, x.dtype) if isinstance(x, Tensor) else describe(x) for x in self.now]
        i = next((i for i, found in enumerate(forms) if found != expected), 0)
        problem = f"expected {expected} as in the first step, found {forms[i]} in step {step + 1}"
        return error_for([Violation(*self.places[i], problem + _WAY_OUT)])


@dataclass
class _Node:
    """The form of a tensordict in the first step."""

    key: Key
    index: Index
    batch_size: tuple[int, ...]
    axis: int
    device: torch.device | None
    stack_dim: int | None = None
    members: list["_Node"] = field(default_factory=list)
    entries: dict[str, "_Node | _Track"] = field(default_factory=dict)


class Recorder:
    """Copies a tensordict at each step, and gives them all as one with time at dim `axis`.

    The result is dense in time and lazy where the steps are.
    """

    def __init__(self, axis: int, key: Key = ()) -> None:
        self._axis, self._key, self._count = axis, key, 0
        self._tracks: dict[Any, _Track] = {}
        self._root: _Node | None = None

    def add(self, data: Any, elsewhere: "Recorder | None" = None) -> None:
        """Records a step. A key that the first step lacked may be one that `elsewhere` keeps."""
        if self._root is None:
            self._root = self._survey(data, self._key, (), self._axis)
        self._collect(data, self._root, elsewhere)
        for track in self._tracks.values():
            track.commit(self._count)
        self._count += 1

    def finish(self) -> Any:
        assert self._root is not None
        return self._build(self._root, {id(t): t.finish() for t in self._tracks.values()})

    def _survey(self, data: Any, key: Key, index: Index, axis: int) -> _Node:
        node = _Node(key, index, tuple(data.batch_size), axis, data.device)
        if is_lazy(data):
            node.stack_dim = data.stack_dim
            inner = axis - (data.stack_dim < axis)
            node.members = [
                self._survey(member, key, (*index, i), inner)
                for i, member in enumerate(data.tensordicts)
            ]
            return node
        for name, value in data.items():
            if is_node(value):
                node.entries[name] = self._survey(value, (*key, name), index, axis)
                continue
            dtype = value.dtype if isinstance(value, Tensor) else None
            form = axis, value.shape, dtype
            # Floats stay apart by key, so that one's gradients don't spread to the others.
            apart = (*key, name) if dtype is None or dtype.is_floating_point else None
            track = self._tracks.setdefault((form, value.device, apart), _Track(*form))
            track.places.append(((*key, name), index))
            node.entries[name] = track
        return node

    def _collect(self, data: Any, node: _Node, elsewhere: "Recorder | None") -> None:
        if node.stack_dim is not None:
            members = data.unbind(node.stack_dim) if is_node(data) else ()
            if len(members) != len(node.members):
                problem = f"expected {len(node.members)} members, found {describe(data)}"
                raise error_for([Violation(node.key, node.index, problem + _WAY_OUT)])
            for member, inner in zip(members, node.members):
                self._collect(member, inner, elsewhere)
            return
        table = dict(data.items()) if type(data) is TensorDict else entries_of(data) or {}
        if table.keys() != node.entries.keys():
            self._compare_keys(set(table.keys()), node, elsewhere)
        for name, entry in node.entries.items():
            if type(entry) is _Track:
                entry.now.append(table.get(name, MISSING))
            else:
                self._collect(table.get(name, MISSING), entry, elsewhere)  # type: ignore[arg-type]

    def _compare_keys(self, names: set[str], node: _Node, elsewhere: "Recorder | None") -> None:
        for name in sorted(names ^ node.entries.keys()):
            key = (*node.key, name)
            if name in names and elsewhere is not None and elsewhere._keeps(key):
                continue
            first, later = ("missing", "present") if name in names else ("present", "missing")
            problem = f"{first} in the first step but {later} in step {self._count + 1}"
            raise error_for([Violation(key, node.index, problem + _WAY_OUT)])

    def _keeps(self, key: Key) -> bool:
        key = self._key + key
        places = (place for track in self._tracks.values() for place in track.places)
        return any(kept[: len(key)] == key for kept, _ in places)

    def _build(self, node: _Node, rows: dict[int, Iterator[Any]]) -> Any:
        if node.stack_dim is not None:
            members = [self._build(member, rows) for member in node.members]
            return lazy_stack(members, node.stack_dim + (node.stack_dim >= node.axis))
        entries = {
            name: next(rows[id(entry)]) if isinstance(entry, _Track) else self._build(entry, rows)
            for name, entry in node.entries.items()
        }
        batch = node.batch_size
        return TensorDict(
            entries, (*batch[: node.axis], self._count, *batch[node.axis :]), node.device
        )
