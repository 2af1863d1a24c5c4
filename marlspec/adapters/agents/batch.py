"""Any number of raw envs, run on one buffer. A lone env is a batch of one."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, pairwise, repeat
from operator import add, attrgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from marlspec.adapters.agents.drivers import RawStep
from marlspec.adapters.agents.game import Game, columns_of
from marlspec.data.buffer import Buffer
from marlspec.data.errors import Key
from marlspec.envs.flags import FLAGS
from marlspec.envs.schema import Schema

Actions = dict[int, dict[Any, Any]]
"""By env, and then by agent."""

_NUMBERS = frozenset({int, float, bool, np.float64, np.float32, np.int64, np.int32})
_FLAG_KEYS = ("mask", "observed", "present", "terminated", "truncated", "done", "occupant")
_FLAGS_OF = attrgetter("acts", *_FLAG_KEYS[1:])


class _KindColumns(NamedTuple):
    """The columns of one kind in all envs, each of shape `(envs, slots, ...)`."""

    arrays: dict[Key, np.ndarray]
    places: slice
    """Where its slots are among a game's."""
    has_plain_actions: bool
    """Whether an env takes a row of the action's column as it is."""
    has_index_actions: bool


class Batch:
    """Steps the raw envs one by one, and reads or fills a column for all of them at once.

    That goes for actions, flags and rewards that are plain numbers. Anything else is copied before
    the next env moves, as envs may reuse their arrays and dicts, and even share them.

    Attributes:
        at: The env that is being worked on, and so the one to blame for an exception.
    """

    def __init__(self, games: Sequence[Game], served: Schema, buffer: Buffer) -> None:
        self._games, self._served, self._buffer = games, served, buffer
        self.at = 0
        columns = [
            {key: t.array if buffer.lead else t.array[np.newaxis] for key, t in targets.items()}
            for targets in columns_of(served, buffer, games[0].groups).values()
        ]
        root, *kinds = columns
        self._ends = [root[name,].reshape(len(games), copy=False) for name in FLAGS]
        bounds = accumulate(
            (len(kind_writer.slots) for kind_writer in games[0].kind_writers), initial=0
        )
        self._kinds = []
        for arrays, (start, stop) in zip(kinds, pairwise(bounds)):
            codecs = {slot.codecs for game in games for slot in game.slots[start:stop]}
            plain = all(own.action.is_plain for own in codecs)
            index = all(isinstance(own.spaces[1], Discrete) for own in codecs)
            self._kinds.append(_KindColumns(arrays, slice(start, stop), plain, index))
        self._pays_numbers = all(arrays["reward",].shape[2:] == (1,) for arrays in kinds)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a view is no view.
        return Batch, (self._games, self._served, self._buffer)

    def reset(self, envs: Sequence[int], start: Callable[[int], RawStep]) -> None:
        """Has `start` reset each of these envs, whose numbers rise."""
        self._record(envs, start)

    def actions(self, envs: Sequence[int]) -> Actions:
        """For each of these envs, the actions in the buffer of those who act."""
        rows: Iterable[list[Any]] = repeat([])
        for number in range(len(self._kinds)):
            rows = map(add, rows, self._actions_of(number, envs))
        actions = {}
        for i, row in zip(envs, rows):
            actions[i] = {agent: row[place] for agent, place in self._games[i].acting}
        return actions

    def step(self, envs: Sequence[int], actions: Actions) -> None:
        """Steps each of these envs, whose numbers rise, with its part of what `actions` gave."""
        self._record(envs, lambda i: self._games[i].driver.step(actions[i]))

    def _actions_of(self, number: int, envs: Sequence[int]) -> list[list[Any]]:
        """For each env, the action of each slot of one kind."""
        kind = self._kinds[number]
        if not kind.has_plain_actions:
            found = []
            for self.at in envs:
                found.append(self._games[self.at].kind_writers[number].joined_actions())
            return found
        column = kind.arrays["action",][self._index(envs)]
        if kind.has_index_actions:
            return column.tolist()  # type: ignore[no-any-return]
        column = column.copy()  # An env may keep its actions, or write into them.
        if column.ndim > 2:
            return list(map(list, column))
        return [[own[i, ...] for i in range(len(own))] for own in column]

    def _record(self, envs: Sequence[int], move: Callable[[int], RawStep]) -> None:
        changed, paid, rewards = [], [], []
        for i in envs:
            self.at, game = i, self._games[i]
            raw_step = move(i)
            if game.take(raw_step):
                changed.append(i)
            own = list(map(raw_step.rewards.get, game.agents, repeat(0)))
            if self._pays_numbers and _NUMBERS.issuperset(map(type, own)):
                paid.append(i)
                rewards += own
            else:
                for kind_writer in game.kind_writers:
                    kind_writer.take_rewards(raw_step.rewards)
        if paid:
            self._fill_rewards(paid, rewards)
        if changed:
            self._fill_flags(changed)

    def _fill_rewards(self, envs: Sequence[int], rewards: list[float]) -> None:
        index = self._index(envs)
        table = np.array(rewards, np.float32).reshape(len(envs), -1, 1)
        for kind in self._kinds:
            kind.arrays["reward",][index] = table[:, kind.places]

    def _fill_flags(self, envs: Sequence[int]) -> None:
        index, games = self._index(envs), [self._games[i] for i in envs]
        slots = chain.from_iterable(game.slots for game in games)
        table = np.fromiter(chain.from_iterable(map(_FLAGS_OF, slots)), np.int64)
        table = table.reshape(len(games), -1, len(_FLAG_KEYS), 1)
        for kind in self._kinds:
            for number, name in enumerate(_FLAG_KEYS):
                if (array := kind.arrays.get((name,))) is not None:
                    flags = table[:, kind.places, number]
                    array[index] = flags if name in FLAGS else flags[..., 0]
        for array, ends in zip(self._ends, zip(*(game.ends for game in games))):
            array[index] = ends

    def _index(self, envs: Sequence[int]) -> slice | np.ndarray:
        """A slice for neighbours, which is much faster than an array."""
        first, last = envs[0], envs[-1]
        return slice(first, last + 1) if last - first + 1 == len(envs) else np.array(envs)
