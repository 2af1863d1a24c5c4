"""Checking the actions of adapted envs, a kind at a time, before any env is stepped."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from marlspec.data.arrays import NUMPY_DTYPES, to_array
from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, Index, show_dtype
from marlspec.data.layout import Found
from marlspec.data.ragged import Ragged, dims_of, items_of, sizes_of
from marlspec.data.shapes import Shape, fits
from marlspec.data.teams import Values, members_of, stacked
from marlspec.data.values import MISSING, describe, is_plain, unwrap_objects, whole_shape
from marlspec.envs.findings import Finding
from marlspec.envs.schema import Schema
from marlspec.specs.leaves.interface import choices_of, interval_of, takes_mask

AgentAt = Callable[[str, int, tuple[int, ...]], Any]
"""From a group, a position in it and the index of an env, to the id of the agent there."""
Locate = Callable[[Index], tuple[Index, Index]]
"""From a position among some values, to the index of their agent and the position in its action."""


class ActionReader:
    """Copies actions into a buffer. Those of agents who don't act are ignored.

    The buffer must have an adapter's layout: groups at the root, with a `"mask"` for who acts.
    `limits` are two buffers with the least and greatest actions, where the schema's don't hold.
    """

    def __init__(self, schema: Schema, buffer: Buffer, limits: Sequence[Buffer]) -> None:
        self._columns = {i: _ActionColumn(schema, buffer, limits, i) for i in schema.actions}

    def read(self, found: Found, agent_at: AgentAt, which: np.ndarray | None, first: int) -> None:
        """Reads the actions of `which` envs, or of all. Errors number the envs from `first`."""
        for i, column in self._columns.items():
            try:
                column.read(found.get(i), which)
            except _Refusal as refusal:
                *env, row = refusal.index
                position = column.positions[row]
                agent = agent_at(column.key[0], position, tuple(env))
                finding = Finding(column.key, refusal.problem, agent, (position,), refusal.code)
                raise finding.error(f"env {first + env[0]}, " if env else "") from None


def action_problem(value: Any, batch: Shape, shape: Shape) -> tuple[str, Code] | None:
    """What keeps `value` from being one agent's actions, of this shape, in each env of a batch."""
    if value is MISSING:
        return "expected an action, found it missing", Code.MISSING
    if not (is_plain(value) or isinstance(value, Ragged)):
        return f"expected a tensor, found {describe(value)}", Code.TYPE
    if value.dtype.is_complex:
        return f"expected real numbers, found {show_dtype(value.dtype)}", Code.DTYPE
    found = tuple(whole_shape(value))
    if found[: len(batch)] != batch:
        return f"expected shape {(*batch, *shape)} with the batch dims, found {found}", Code.SHAPE
    if not fits(found[len(batch) :], shape):
        return f"expected shape {shape}, found {found[len(batch) :]}", Code.SHAPE
    return None


@dataclass
class _Refusal(Exception):
    index: tuple[int, ...]
    """The index of the env, if there are several, and the agent's row in its kind."""
    problem: str
    code: Code


class _ActionColumn:
    """One action key of one kind. Its arrays have shape `(*envs, agents, ...)`."""

    def __init__(self, schema: Schema, buffer: Buffer, limits: Sequence[Buffer], i: int) -> None:
        self._leaf: Any
        self.key, self._leaf, _ = schema.columns[i]
        kind, masks = schema.kind_of[i], schema.mask_of.get(i)
        self.positions = kind.positions
        self._axis, self._is_variable = len(buffer.lead), i in buffer.objects
        self._is_float = self._leaf.dtype is not None and self._leaf.dtype.is_floating_point
        self._target = buffer.arrays[i]
        self._acting = self._movers = buffer.arrays[kind.columns["mask",]]
        self._branches = list(_branches(schema, buffer, i))
        self._masks = None if masks is None else buffer.arrays[masks]
        if masks is not None:
            sizes = np.array(choices_of(self._leaf).sizes)
            self._starts = sizes.cumsum() - sizes
        if limits and not self._is_variable:
            self._limits = [limit.arrays[i] for limit in limits]
        elif self._leaf.dtype is not None:
            interval = interval_of(self._leaf)
            self._limits = [to_array(interval.low), to_array(interval.high)]
            if not self._is_variable:
                self._limits = [np.broadcast_to(x, self._target.shape).copy() for x in self._limits]

    def read(self, given: Values | None, which: np.ndarray | None) -> None:
        self._acting = self._movers if which is None else self._movers & which[:, None]
        for chosen, branch in self._branches:
            self._acting = self._acting & (chosen == branch)
        if isinstance(given, Ragged) and self._are_lists_of_all(given):
            self._read_lists(given)
            return
        column = None if self._is_variable or given is None else stacked(given)
        if is_plain(column) and column.ndim > self._axis:
            values = to_array(column).swapaxes(0, self._axis)
            if values.shape == self._target.shape and values.dtype.kind != "c":
                self._target[...] = self._checked(values, ..., self._locate_in_column)
                return
        each = [MISSING] * len(self.positions) if given is None else members_of(given)
        for index in map(tuple, np.argwhere(self._acting).tolist()):
            self._read_one(each[index[-1]], index[:-1], index)

    def _locate_in_column(self, position: Index) -> tuple[Index, Index]:
        return position[: self._axis + 1], position[self._axis + 1 :]

    def _are_lists_of_all(self, lists: Ragged) -> bool:
        """Whether each agent has a list of the action's items in each env."""
        agents = self._acting.shape[::-1]
        if not self._is_variable or self._leaf.dtype is None or lists.dtype.is_complex:
            return False
        return dims_of(lists) == (0,) and whole_shape(lists) == (*agents, *self._leaf.shape)

    def _read_lists(self, lists: Ragged) -> None:
        """Checks the items of all lists at once. They come by agent, and then by env."""
        lengths = to_array(sizes_of(lists)[0])
        offsets = [0, *lengths.cumsum().tolist()]
        owners = np.arange(lengths.size).repeat(lengths.ravel())
        agents = np.unravel_index(owners, lengths.shape)[::-1]

        def locate(position: Index) -> tuple[Index, Index]:
            item, *inner = position
            return tuple(int(x[item]) for x in agents), (item - offsets[owners[item]], *inner)

        items = self._checked(to_array(items_of(lists)), agents, locate)
        each = (items[start:stop] for start, stop in pairwise(offsets))
        self._target[...] = np.fromiter(each, object, lengths.size).reshape(lengths.shape).T

    def _read_one(self, value: Any, env: Index, index: Index) -> None:
        """Takes `value[env]` as the action of the agent at `index`."""
        batch = self._acting.shape[: len(env)]
        if self._leaf.dtype is None and value is not MISSING:
            self._target[index] = unwrap_objects(value, batch)[env]
        elif problem := action_problem(value, batch, tuple(self._leaf.shape)):
            raise _Refusal(index, *problem)
        else:
            values = to_array(value[env])
            # One mask serves all the items of a list.
            agents = tuple(np.full(len(values), i) for i in index) if self._is_variable else index
            self._target[index] = self._checked(values, agents, lambda position: (index, position))

    def _checked(self, values: np.ndarray, agents: Any, locate: Locate) -> np.ndarray:
        """The values to keep. `agents` indexes their agents, or for lists, that of each item."""
        if self._is_float:
            if np.count_nonzero(nan := values != values):
                self._refuse(nan, values, locate, Code.NAN, lambda _: "a number")
        else:
            low, high = self._limits
            if agents is not ... and not self._is_variable:
                low, high = low[agents], high[agents]
            outside = (values < low) | (values > high)
            if values.dtype.kind == "f":
                outside |= values != np.floor(values)
            if np.count_nonzero(outside):
                least, most, _ = np.broadcast_arrays(low, high, values)
                expected = partial(self._range, least, most)
                self._refuse(outside, values, locate, Code.VALUE, expected)
                values = np.where(outside, low, values)
        if self._is_variable:
            values = values.astype(NUMPY_DTYPES[self._leaf.dtype])
        if self._masks is not None:
            self._check_mask(values, self._masks[agents], locate)
        return values

    def _range(self, low: np.ndarray, high: np.ndarray, position: Index) -> str:
        noun = "an integer" if takes_mask(self._leaf) else "a value"
        return f"{noun} in [{int(low[position])}, {int(high[position])}]"

    def _check_mask(self, values: np.ndarray, mask: np.ndarray, locate: Locate) -> None:
        starts = self._starts
        picks = values.reshape(*mask.shape[:-1], len(starts)).astype(np.int64) + starts
        illegal = ~np.take_along_axis(mask, picks, -1)
        if np.count_nonzero(illegal):
            illegal &= np.logical_or.reduceat(mask, starts, -1)
            expected = "an action that its action_mask allows"
            self._refuse(
                illegal.reshape(values.shape), values, locate, Code.MASK, lambda _: expected
            )

    def _refuse(
        self,
        wrong: np.ndarray,
        values: np.ndarray,
        locate: Locate,
        code: Code,
        expected: Callable[[Index], str],
    ) -> None:
        """Raises if any wrong value is that of an agent who acts."""
        for position in map(tuple, np.argwhere(wrong).tolist()):
            agent, inner = locate(position)
            if self._acting[agent]:
                at = f" at {list(inner)}" if inner else ""
                problem = f"expected {expected(position)}, found {values[position]}{at}"
                raise _Refusal(agent, problem, code)


def _branches(schema: Schema, buffer: Buffer, column: int) -> Iterator[tuple[np.ndarray, int]]:
    """For each `OneOf` around a column: its indices, and the one for which the column counts.

    A `OneOf` is known by its form, an `"index"` followed by `"0"`, `"1"` and so on.
    """
    key = schema.columns[column].key[1:]
    for depth, name in enumerate(key[1:], 1):
        index = schema.kind_of[column].columns.get((*key[:depth], "index"))
        if name.isdecimal() and index is not None and index < column:
            indices = buffer.arrays[index]
            if indices.ndim == len(buffer.lead) + 1 and indices.dtype.kind == "i":
                yield indices, int(name)
