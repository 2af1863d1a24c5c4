"""Stacking any tensordicts over time, for the entries of a step that aren't in its columns."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Block, Values
from marlspec.data.errors import Code, Key, Place, SpecError, show_dtype
from marlspec.data.layout import Column, Found, Layout, Node, Record, Stack
from marlspec.data.shapes import spliced
from marlspec.data.stacks import StackForm
from marlspec.data.teams import by_name, kinds_in
from marlspec.data.values import (
    MISSING,
    describe,
    is_lazy,
    is_node,
    snapshots,
    unwrap_objects,
    wrap_objects,
)

# Steps are joined this many at a time, as a small tensor's bookkeeping outweighs its data.
CHUNK = 64
_WAY_OUT = "; run check_env_specs, or if this is meant, call rollout with return_contiguous=False"


class _Seen(NamedTuple):
    """A leaf as it was in the first step, and the dim of it that time will be."""

    shape: torch.Size
    dtype: torch.dtype | None
    device: torch.device | None
    axis: int


class _Track:
    """Columns with like leaves, which one kernel copies in each step."""

    def __init__(self, leaf: _Seen) -> None:
        self.leaf, self.shape = leaf, torch.Size((0,))
        self.columns: list[int] = []
        self.counts: list[int] = []
        self.steps: list[Any] = []
        self.chunks: list[Tensor] = []

    def include(self, column: int, count: int) -> None:
        self.columns.append(column)
        self.counts.append(count)
        self.shape = torch.Size((self.shape[0] + count, *self.leaf.shape))

    def add(self, found: Found) -> bool:
        """Copies a step's values. False if any of them isn't like the first step's."""
        dtype = self.leaf.dtype
        parts: list[Any] = [found[i] for i in self.columns]
        if dtype is None:
            values = chain.from_iterable(map(members_of, parts))
            self.steps.append([snapshots(unwrap_objects(v, self.leaf.shape)) for v in values])
            return True
        join = torch.cat
        try:
            if list in map(type, parts):
                parts, join = list(chain.from_iterable(parts)), torch.stack
            # Both would promote a dtype without a word.
            for part in parts:
                if part.dtype is not dtype:
                    return False
            step = join(parts) if join is torch.stack or len(parts) > 1 else parts[0].clone()
        except (AttributeError, RuntimeError, TypeError):
            return False
        self.steps.append(step)
        return isinstance(step, Tensor) and step.shape == self.shape

    def finish(self) -> Iterator[tuple[int, Values]]:
        axis = self.leaf.axis
        if self.leaf.dtype is None:
            objects = (wrap_objects(np.stack(steps, axis)) for steps in zip(*self.steps))
            return zip(self.columns, (list(islice(objects, count)) for count in self.counts))
        self.compact()
        chunks, self.chunks = self.chunks, []
        whole = chunks[0] if len(chunks) == 1 else torch.cat(chunks, axis + 1)
        # Each column gets an autograd version of its own.
        return zip(self.columns, whole.unsafe_split_with_sizes(self.counts))

    def compact(self) -> None:
        if self.steps and self.leaf.dtype is not None:
            self.chunks.append(torch.stack(self.steps, self.leaf.axis + 1))
            self.steps.clear()


class Recorder:
    """Copies a tensordict at each step, and gives them all as one with time at dim `axis`.

    The result is dense in time and lazy where the steps are. Errors start with `key`.
    """

    def __init__(self, axis: int, key: Key = ()) -> None:
        self._axis, self._key, self._count = axis, key, 0
        self._columns: list[Column[_Seen]] = []
        self._tracks: dict[Any, _Track] = {}

    def add(self, data: TensorDictBase, step: int = 0, elsewhere: "Recorder | None" = None) -> None:
        """Records a step. A key that the first step lacked may be one that `elsewhere` keeps."""
        if not self._count:
            self._layout = Layout(self._survey([data], Place(self._key), self._axis), self._columns)
        strays: list[Place] = []
        try:
            found = self._layout.split(data, strays=strays)
        except SpecError as error:
            raise SpecError(f"{error}{_WAY_OUT}", error.violations) from None
        for at in strays:
            if elsewhere is None or not elsewhere._keeps(at.key):
                raise gained(at, step)
        for track in self._tracks.values():
            if len(found) < len(self._columns) or not track.add(found):
                raise self._misfit(found, step)
        self._count += 1
        if self._count % CHUNK == 0:
            for track in self._tracks.values():
                track.compact()

    def finish(self) -> TensorDictBase:
        columns = dict(pair for track in self._tracks.values() for pair in track.finish())
        timed = Layout(self._with_time(self._layout.root, self._axis), self._columns)
        data: TensorDictBase = timed.join(columns)
        return data

    def _survey(self, values: Values, at: Place, axis: int) -> Node:
        """The layout of like values."""
        first: Any = values if isinstance(values, Block) else values[0]
        if is_lazy(first):
            form = StackForm(kinds_in(first), first.stack_dim, "tensordicts")
            inner = axis - (form.dim < axis)
            pairs = zip(form.split_each(values, at, 0), form.places(at))
            return Stack(form, [self._survey(part, place, inner) for part, place in pairs], at)
        if isinstance(first, Block) or is_node(first):
            entries = {
                name: self._survey(inner, at.child(name), axis)
                for name, inner in by_name(values, at).items()
            }
            return Record(entries, at, first.shape, first.device)
        dtype = first.dtype if isinstance(first, Tensor) else None
        leaf = _Seen(first.shape, dtype, first.device, axis)
        # Floats stay apart by key, so that one's gradients don't spread to the others.
        apart = at.key if dtype is None or dtype.is_floating_point else None
        track = self._tracks.setdefault((leaf, apart, type(values)), _Track(leaf))
        track.include(len(self._columns), len(at.members))
        self._columns.append(Column(at.key, leaf, at.members))
        return track.columns[-1]

    def _with_time(self, node: Node, axis: int) -> Node:
        if isinstance(node, Record):
            entries = {name: self._with_time(inner, axis) for name, inner in node.entries.items()}
            shape = spliced(node.shape, axis, axis, (self._count,))
            return Record(entries, node.at, shape, node.device)
        if isinstance(node, Stack):
            dim = node.form.dim
            parts = [self._with_time(part, axis - (dim < axis)) for part in node.parts]
            return Stack(replace(node.form, dim=dim + (dim >= axis)), parts, node.at)
        return node

    def _keeps(self, key: Key) -> bool:
        key = self._key + key
        return any(column.key[: len(key)] == key for column in self._columns)

    def _misfit(self, found: Found, step: int) -> SpecError:
        for i, column in enumerate(self._columns):
            for member, value in enumerate(members_of(found.get(i, [MISSING]))):
                if value is MISSING:
                    return lost(column.at(), member, step)
                if column.leaf.dtype is not None and _in_words(value) != _in_words(column.leaf):
                    return changed(column.at(), member, column.leaf, value, step)
        return SpecError(f"expected plain tensors, found others in step {step + 1}{_WAY_OUT}")


def gained(at: Place, step: int) -> SpecError:
    """The error for an entry that only a later step has. Steps count from 0 here."""
    problem = f"missing in the first step but present in step {step + 1}"
    return at.error(0, problem + _WAY_OUT, Code.UNDECLARED)


def lost(at: Place, member: int, step: int) -> SpecError:
    problem = f"present in the first step but missing in step {step + 1}"
    return at.error(member, problem + _WAY_OUT, Code.MISSING)


def changed(at: Place, member: int, first: Any, found: Any, step: int) -> SpecError:
    expected = f"expected {_in_words(first)} as in the first step"
    return at.error(member, f"{expected}, found {_in_words(found)} in step {step + 1}{_WAY_OUT}")


def _in_words(value: Any) -> str:
    if not isinstance(value, Tensor | _Seen):
        return describe(value)
    device = "" if value.device == torch.device("cpu") else f" on {value.device}"
    return f"shape {tuple(value.shape)} and dtype {show_dtype(value.dtype)}{device}"
