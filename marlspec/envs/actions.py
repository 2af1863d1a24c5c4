"""Checking the actions of adapted envs, a kind at a time, before any env is stepped."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from marlspec.envs.findings import Finding
from marlspec.envs.frames import Frame
from marlspec.specs.arrays import NUMPY_DTYPES, to_array
from marlspec.specs.base import Rows
from marlspec.specs.data import MISSING, describe, is_lazy, is_plain, stacked, unwrap_objects
from marlspec.specs.errors import show_dtype
from marlspec.specs.shapes import fits

AgentAt = Callable[[str, int, tuple[int, ...]], Any]
"""From a group, a position in it and the index of an env, to the id of the agent there."""


class ActionReader:
    """Copies actions from a tensordict into a frame. Those of agents who don't act are ignored.

    The frame must have an adapter's layout: groups at the root, with a `"mask"` for who acts.
    """

    def __init__(self, frame: Frame, env: tuple[int, ...] = ()) -> None:
        self._frame, self._env = frame, env
        by_env = frame.lead and frame.schema.is_dynamic
        self._parts = [
            ActionReader(part, (i,)) for i, part in enumerate(frame.parts if by_env else ())
        ]
        self._columns = {} if by_env else {i: _Column(frame, i) for i in frame.schema.actions}

    def read(self, data: Any, agent_at: AgentAt) -> None:
        if self._parts:
            for part, member in zip(self._parts, data.unbind(0)):
                part.read(member, agent_at)
            return
        found = self._frame.schema.layout.split(data, self._frame.lead)
        for i, column in self._columns.items():
            try:
                column.read(found[i], data)
            except _Refusal as refusal:
                *env, position = self._env + refusal.index
                agent = agent_at(column.key[0], position, tuple(env))
                finding = Finding(column.key, refusal.problem, agent, (position,))
                raise finding.error(f"env {env[0]}, " if env else "") from None


@dataclass
class _Refusal(Exception):
    index: tuple[int, ...]
    """The index of the env, if there are several, and the agent's position in its group."""
    problem: str


class _Column:
    """One action key of one kind. Its arrays have shape `(*lead, agents, ...)`."""

    def __init__(self, frame: Frame, column: int) -> None:
        self._leaf: Any
        self.key, self._leaf, self._members = frame.schema.columns[column]
        self._is_dense = not self._members[0]
        self._shape = tuple(self._leaf.shape[self._is_dense :])
        self._axis, self._is_loose = len(frame.lead), column in frame.objects
        self._target = frame.by_agent(column)
        acting = frame.schema.beside(column, (self.key[0], "mask"))
        masks = frame.schema.mask_of.get(column)
        assert acting is not None
        self._acting = self._movers = frame.by_agent(acting)
        self._branches = list(_branches(frame, column))
        self._masks = None if masks is None else frame.by_agent(masks)
        if self._leaf.dtype is not None:
            interval = self._leaf._interval
            self._low, self._high = to_array(interval.low), to_array(interval.high)

    def read(self, rows: Rows, data: Any) -> None:
        if self._branches:
            chosen = [index == branch for index, branch in self._branches]
            self._acting = np.all([self._movers, *chosen], 0)
        axis = self._axis
        block = None if self._is_loose else stacked(rows)
        if block is not None and block.ndim > axis:
            values = to_array(block)
            values = values[0, ...] if self._is_dense else values.swapaxes(0, axis)
            if values.shape == self._target.shape and values.dtype.kind != "c":
                self._store(values, ...)
                return
        group, whole = data.get(self.key[0], None), self._is_dense
        if whole and is_lazy(group) and group.batch_size == self._acting.shape:
            # A primer can make the data of a dense group lazy, and then only some may have actions.
            rows, whole = [agent.get(self.key[1:], MISSING) for agent in group.unbind(axis)], False
        for index in map(tuple, np.argwhere(self._acting).tolist()):
            if whole:
                self._read_one(rows[0], index, index)
            else:
                self._read_one(rows[index[-1]], index[:-1], index)

    def _read_one(self, row: Any, inside: tuple[int, ...], index: tuple[int, ...]) -> None:
        """Takes `row[inside]` as the action of the agent at `index`."""
        if row is MISSING:
            raise self._error(index, "expected an action, found it missing")
        batch = self._acting.shape[: len(inside)]
        if self._leaf.dtype is None:
            self._target[index] = unwrap_objects(row, batch)[inside]
            return
        if not is_plain(row):
            raise self._error(index, f"expected a tensor, found {describe(row)}")
        if row.is_complex():
            raise self._error(index, f"expected real numbers, found {show_dtype(row.dtype)}")
        shape = tuple(row.shape)
        if shape[: len(batch)] != batch:
            wanted = (*batch, *self._shape)
            raise self._error(index, f"expected shape {wanted} with the batch dims, found {shape}")
        if not fits(shape[len(batch) :], self._shape):
            raise self._error(index, f"expected shape {self._shape}, found {shape[len(batch) :]}")
        self._store(to_array(row[inside]), index)

    def _store(self, values: np.ndarray, index: Any) -> None:
        """Checks and keeps the action of the agent at `index`, or those of all for `...`."""
        leaf = self._leaf
        if leaf.dtype.is_floating_point:
            self._refuse(values != values, values, index, lambda _: "a number")
        else:
            outside = (values < self._low) | (values > self._high)
            if values.dtype.kind == "f":
                outside |= values != np.floor(values)
            if self._refuse(outside, values, index, leaf._expected):
                values = np.where(outside, self._low, values)
        values = values.astype(NUMPY_DTYPES[leaf.dtype])
        if self._masks is not None:
            self._check_mask(values, self._masks[index], index)
        self._target[index] = values

    def _check_mask(self, values: np.ndarray, mask: np.ndarray, index: Any) -> None:
        sizes = np.array(self._leaf._choices.sizes)
        starts = sizes.cumsum() - sizes
        if self._is_loose:
            # One mask serves all the items of a sequence.
            mask = np.broadcast_to(mask, (len(values), *mask.shape))
        picks = values.reshape(*mask.shape[:-1], len(sizes)).astype(np.int64) + starts
        illegal = ~np.take_along_axis(mask, picks, -1)
        if np.count_nonzero(illegal):
            illegal &= np.logical_or.reduceat(mask, starts, -1)
            expected = "an action that its action_mask allows"
            self._refuse(illegal.reshape(values.shape), values, index, lambda _: expected)

    def _refuse(self, wrong: Any, values: np.ndarray, index: Any, expected: Any) -> bool:
        """Raises if an agent who acts has a wrong value. Returns whether an idle one has."""
        if not np.count_nonzero(wrong):
            return False
        for position in map(tuple, np.argwhere(wrong).tolist()):
            split = self._acting.ndim if index is ... else 0
            agent = position[:split] if index is ... else index
            if self._acting[agent]:
                inner = position[split:]
                text = expected((0,) * self._is_dense + inner)
                at = f" at {list(inner)}" if inner else ""
                raise self._error(agent, f"expected {text}, found {values[position]}{at}")
        return True

    def _error(self, index: tuple[int, ...], problem: str) -> _Refusal:
        position = index[-1] if self._is_dense else self._members[index[-1]][0]
        return _Refusal((*index[:-1], position), problem)


def _branches(frame: Frame, column: int) -> Iterator[tuple[np.ndarray, int]]:
    """For each `OneOf` around a column: its indices, and the one for which the column counts.

    A `OneOf` is known by its form, an `"index"` followed by `"0"`, `"1"` and so on.
    """
    key = frame.schema.columns[column].key
    for depth, name in enumerate(key[2:], 2):
        index = frame.schema.beside(column, (*key[:depth], "index"))
        if name.isdecimal() and index is not None and index < column:
            indices = frame.by_agent(index)
            if indices.ndim == len(frame.lead) + 1 and indices.dtype.kind == "i":
                yield indices, int(name)
