"""Checking the actions of adapted envs, a kind at a time, before any env is stepped."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from marlspec.data.arrays import NUMPY_DTYPES, to_array
from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Values, stacked
from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, show_dtype
from marlspec.data.shapes import fits
from marlspec.data.values import MISSING, describe, is_lazy, is_plain, unwrap_objects
from marlspec.envs.findings import Finding
from marlspec.envs.schema import Schema
from marlspec.specs.leaves.interface import choices_of, interval_of, takes_mask

AgentAt = Callable[[str, int, tuple[int, ...]], Any]
"""From a group, a position in it and the index of an env, to the id of the agent there."""


class ActionReader:
    """Copies actions from a tensordict into a buffer. Those of agents who don't act are ignored.

    The buffer must have an adapter's layout: groups at the root, with a `"mask"` for who acts.
    `limits` are two buffers with the least and greatest actions, where the schema's don't hold.
    """

    def __init__(
        self, schema: Schema, buffer: Buffer, limits: Sequence[Buffer], env: tuple[int, ...] = ()
    ) -> None:
        self._buffer, self._env = buffer, env
        by_env = buffer.lead and schema.is_dynamic
        self._parts = [
            ActionReader(schema, part, [limit.parts[i] for limit in limits], (i,))
            for i, part in enumerate(buffer.parts if by_env else ())
        ]
        actions = () if by_env else schema.actions
        self._columns = {i: _ActionColumn(schema, buffer, limits, i) for i in actions}

    def read(self, data: TensorDictBase, agent_at: AgentAt, which: np.ndarray | None) -> None:
        """Reads the actions of `which` envs, or of all."""
        if self._parts:
            for i, (part, member) in enumerate(zip(self._parts, data.unbind(0))):
                if which is None or which[i]:
                    part.read(member, agent_at, None)
            return
        found = self._buffer.layout.split(data, self._buffer.lead, self._columns)
        for i, column in self._columns.items():
            try:
                column.read(found.get(i), data, which)
            except _Refusal as refusal:
                *env, position = self._env + refusal.index
                agent = agent_at(column.key[0], position, tuple(env))
                finding = Finding(column.key, refusal.problem, agent, (position,), refusal.code)
                raise finding.error(f"env {env[0]}, " if env else "") from None


@dataclass
class _Refusal(Exception):
    index: tuple[int, ...]
    """The index of the env, if there are several, and the agent's position in its group."""
    problem: str
    code: Code


class _ActionColumn:
    """One action key of one kind. Its arrays have shape `(*lead, agents, ...)`."""

    def __init__(self, schema: Schema, buffer: Buffer, limits: Sequence[Buffer], i: int) -> None:
        self._leaf: Any
        self.key, self._leaf, self._members = schema.columns[i]
        self._is_dense = not self._members[0]
        self._shape = tuple(self._leaf.shape[self._is_dense :])
        self._axis, self._is_variable = len(buffer.lead), i in buffer.objects
        self._is_float = self._leaf.dtype is not None and self._leaf.dtype.is_floating_point
        self._target = buffer.by_agent(i)
        acting, masks = schema.layout.beside(i, (self.key[0], "mask")), schema.mask_of.get(i)
        assert acting is not None
        self._acting = self._movers = buffer.by_agent(acting)
        self._branches = list(_branches(buffer, i))
        self._masks = None if masks is None else buffer.by_agent(masks)
        if limits and not self._is_variable:
            self._limits = [limit.by_agent(i) for limit in limits]
        elif self._leaf.dtype is not None:
            interval = interval_of(self._leaf)
            self._limits = [to_array(interval.low), to_array(interval.high)]
            if not self._is_variable:
                self._limits = [np.broadcast_to(x, self._target.shape).copy() for x in self._limits]

    def read(self, given: Values | None, data: TensorDictBase, which: np.ndarray | None) -> None:
        self._acting = self._movers if which is None else self._movers & which[:, None]
        for chosen, branch in self._branches:
            self._acting = self._acting & (chosen == branch)
        axis = self._axis
        block = None if self._is_variable or given is None else stacked(given)
        if block is not None and block.ndim > axis:
            values = to_array(block)
            values = values[0, ...] if self._is_dense else values.swapaxes(0, axis)
            if values.shape == self._target.shape and values.dtype.kind != "c":
                self._store(values, ...)
                return
        each = [MISSING] * len(self._members) if given is None else members_of(given)
        group, whole = data.get(self.key[0], None), self._is_dense
        if whole and is_lazy(group) and group.batch_size == self._acting.shape:
            # A primer can make the data of a dense group lazy, and then only some may have actions.
            each, whole = [agent.get(self.key[1:], MISSING) for agent in group.unbind(axis)], False
        for index in map(tuple, np.argwhere(self._acting).tolist()):
            if whole:
                self._read_one(each[0], index, index)
            else:
                self._read_one(each[index[-1]], index[:-1], index)

    def _read_one(self, value: Any, inside: tuple[int, ...], index: tuple[int, ...]) -> None:
        """Takes `value[inside]` as the action of the agent at `index`."""
        if value is MISSING:
            raise self._error(index, "expected an action, found it missing", Code.MISSING)
        batch = self._acting.shape[: len(inside)]
        if self._leaf.dtype is None:
            self._target[index] = unwrap_objects(value, batch)[inside]
            return
        if not is_plain(value):
            raise self._error(index, f"expected a tensor, found {describe(value)}", Code.TYPE)
        if value.is_complex():
            raise self._error(
                index, f"expected real numbers, found {show_dtype(value.dtype)}", Code.DTYPE
            )
        shape = tuple(value.shape)
        if shape[: len(batch)] != batch:
            wanted = (*batch, *self._shape)
            raise self._error(
                index, f"expected shape {wanted} with the batch dims, found {shape}", Code.SHAPE
            )
        if not fits(shape[len(batch) :], self._shape):
            raise self._error(
                index, f"expected shape {self._shape}, found {shape[len(batch) :]}", Code.SHAPE
            )
        self._store(to_array(value[inside]), index)

    def _store(self, values: np.ndarray, index: Any) -> None:
        """Checks and keeps the action of the agent at `index`, or those of all for `...`."""
        if self._is_float:
            if np.count_nonzero(nan := values != values):
                self._refuse(nan, values, index, Code.NAN, lambda _: "a number")
        else:
            low, high = self._limits
            if index is not ... and not self._is_variable:
                low, high = low[index], high[index]
            outside = (values < low) | (values > high)
            if values.dtype.kind == "f":
                outside |= values != np.floor(values)
            if np.count_nonzero(outside):
                least, most, _ = np.broadcast_arrays(low, high, values)
                expected = partial(self._range, least, most)
                self._refuse(outside, values, index, Code.VALUE, expected)
                values = np.where(outside, low, values)
        if self._is_variable:
            values = values.astype(NUMPY_DTYPES[self._leaf.dtype])
        if self._masks is not None:
            self._check_mask(values, self._masks[index], index)
        self._target[index] = values

    def _range(self, low: np.ndarray, high: np.ndarray, position: tuple[int, ...]) -> str:
        noun = "an integer" if takes_mask(self._leaf) else "a value"
        return f"{noun} in [{int(low[position])}, {int(high[position])}]"

    def _check_mask(self, values: np.ndarray, mask: np.ndarray, index: Any) -> None:
        sizes = np.array(choices_of(self._leaf).sizes)
        starts = sizes.cumsum() - sizes
        if self._is_variable:
            # One mask serves all the items of a sequence.
            mask = np.broadcast_to(mask, (len(values), *mask.shape))
        picks = values.reshape(*mask.shape[:-1], len(sizes)).astype(np.int64) + starts
        illegal = ~np.take_along_axis(mask, picks, -1)
        if np.count_nonzero(illegal):
            illegal &= np.logical_or.reduceat(mask, starts, -1)
            expected = "an action that its action_mask allows"
            self._refuse(
                illegal.reshape(values.shape), values, index, Code.MASK, lambda _: expected
            )

    def _refuse(
        self, wrong: Any, values: np.ndarray, index: Any, code: Code, expected: Any
    ) -> None:
        """Raises if any wrong value is that of an agent who acts."""
        for position in map(tuple, np.argwhere(wrong).tolist()):
            split = self._acting.ndim if index is ... else 0
            agent = position[:split] if index is ... else index
            if self._acting[agent]:
                inner = position[split:]
                at = f" at {list(inner)}" if inner else ""
                raise self._error(
                    agent, f"expected {expected(position)}, found {values[position]}{at}", code
                )

    def _error(self, index: tuple[int, ...], problem: str, code: Code) -> _Refusal:
        position = index[-1] if self._is_dense else self._members[index[-1]][0]
        return _Refusal((*index[:-1], position), problem, code)


def _branches(buffer: Buffer, column: int) -> Iterator[tuple[np.ndarray, int]]:
    """For each `OneOf` around a column: its indices, and the one for which the column counts.

    A `OneOf` is known by its form, an `"index"` followed by `"0"`, `"1"` and so on.
    """
    key = buffer.layout.columns[column].key
    for depth, name in enumerate(key[2:], 2):
        index = buffer.layout.beside(column, (*key[:depth], "index"))
        if name.isdecimal() and index is not None and index < column:
            indices = buffer.by_agent(index)
            if indices.ndim == len(buffer.lead) + 1 and indices.dtype.kind == "i":
                yield indices, int(name)
