"""The agents of one kind in one group, converted together."""

import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from marlspec.adapters.pettingzoo import infos
from marlspec.adapters.pettingzoo.drivers import RawStep
from marlspec.adapters.pettingzoo.intake import Intake, Target
from marlspec.adapters.pettingzoo.masks import MaskColumns, warn_of_ignored_mask
from marlspec.adapters.pettingzoo.roster import Seat
from marlspec.adapters.spaces import Misfit
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import Code, Key
from marlspec.data.values import MISSING, describe, snapshot
from marlspec.envs.findings import Finding

_NUMBERS = frozenset({int, float, bool, np.float64, np.float32, np.int64, np.int32})


class _Some:
    """Some of a cohort's seats, with their rows and their agents."""

    def __init__(self, seats: list[Seat], flags: list[bool]) -> None:
        rows = [row for row, flag in enumerate(flags) if flag]
        self.is_all = len(rows) == len(seats)
        self.row_list = rows
        self.rows: Any = slice(None) if self.is_all else rows
        self.seats = [seats[row] for row in rows]
        self.agents = [seat.agent for seat in self.seats]


class Cohort:
    """Moves values between the env's dicts and the columns of seats with equal specs."""

    def __init__(
        self, seats: list[Seat], targets: dict[Key, Target], intake: Intake, keep_other: bool
    ) -> None:
        self._seats, self._targets, self._intake = seats, targets, intake
        self._keep_other = keep_other
        own = [seat.codecs for seat in seats]
        self._observations = [t for key, t in targets.items() if key[0] == "observation"]
        self._actions = [t for key, t in targets.items() if key[0] == "action"]
        self._masks = [t for key, t in targets.items() if key[0] == "action_mask"]
        self._infos = [t for key, t in targets.items() if key[0] == "info"]
        self._rewards = targets["reward",].array
        self._mask_columns = MaskColumns(targets, intake) if self._masks else None
        # Equal specs can hide unlike spaces, such as two that start at different numbers.
        codecs = {s.observation for s in set(own)}
        self._shared_codec = codecs.pop() if len(codecs) == 1 else None
        self._in_codec_order = [targets["observation", *k] for k, _ in own[0].observation.leaves]
        self._plain_actions = all(s.action.is_plain for s in own)
        self._index_actions = all(isinstance(s.spaces[1], Discrete) for s in own)
        self._sort_seats()

    def _sort_seats(self) -> None:
        seats = self._seats
        self._agents = [seat.agent for seat in seats]
        self._acting = _Some(seats, [seat.acts for seat in seats])
        self._seen = _Some(seats, [seat.observed for seat in seats])

    def reseat(self) -> None:
        """Writes the flags, after a change in who is present, acts or is observed."""
        seats = self._seats
        flags: dict[str, list[Any]] = {
            "mask": [seat.acts for seat in seats],
            "observed": [seat.observed for seat in seats],
            "present": [seat.present for seat in seats],
            "terminated": [seat.terminated for seat in seats],
            "truncated": [seat.truncated for seat in seats],
            "done": [seat.terminated or seat.truncated for seat in seats],
            "occupant": [seat.occupant for seat in seats],
        }
        for name, values in flags.items():
            if (name,) in self._targets:
                self._targets[name,].array.flat[:] = values
        self._sort_seats()
        if not self._seen.is_all:
            for target in self._observations + self._masks:
                target.clear()

    def give_actions(self, actions: dict[Any, Any]) -> None:
        """Sets the action of each agent who acts, in the form that its space contains."""
        acting = self._acting
        if self._plain_actions:
            block = self._actions[0].array
            block = block if acting.is_all else block[acting.rows]
            if self._index_actions:
                actions.update(zip(acting.agents, block.tolist()))
            else:
                block = block.copy()
                rows = block if block.ndim > 1 else [block[i, ...] for i in range(len(block))]
                actions.update(zip(acting.agents, rows))
            return
        for row, seat in zip(acting.row_list, acting.seats):
            codec = seat.codecs.action
            parts = [self._targets["action", *key].array[row] for key, _ in codec.leaves]
            try:
                actions[seat.agent] = codec.join([snapshot(part) for part in parts])
            except Misfit as misfit:
                key = (seat.group, "action", *misfit.key)
                raise Finding(
                    key, misfit.problem, seat.agent, (seat.position,), misfit.code
                ).error() from None

    def take(self, raw_step: RawStep) -> None:
        """Writes observations, masks, rewards and infos."""
        seen = self._seen
        if seen.agents:
            values = list(map(raw_step.observations.__getitem__, seen.agents))
            if self._mask_columns is not None:
                self._mask_columns.take(seen.row_list, seen.seats, values, raw_step.infos)
            if not self._take_together(values):
                self._take_one_by_one(values)
        self._take_rewards(raw_step.rewards)
        if self._infos:
            self._take_infos(raw_step.infos)

    def _take_together(self, values: list[Any]) -> bool:
        """Writes the observations leaf by leaf. False if any of them needs a closer look."""
        codec = self._shared_codec
        if codec is None or self._intake.findings is not None:
            return False
        try:
            columns = codec.split_columns(values)
        except Misfit:
            return False
        return all(map(Target.fill, self._in_codec_order, repeat(self._seen.rows), columns))

    def _take_one_by_one(self, values: list[Any]) -> None:
        seen = self._seen
        columns: dict[Key, list[Any]] = {target.key[1:]: [] for target in self._observations}
        for seat, value in zip(seen.seats, values):
            for (key, _), part in zip(seat.codecs.observation.leaves, self._parts(seat, value)):
                columns[key].append(part)
        for target, column in zip(self._observations, columns.values()):
            self._intake.store(target, seen.rows, column, seen.seats)

    def _parts(self, seat: Seat, observation: Any) -> Iterable[Any]:
        if self._mask_columns is None and seat.codecs.wraps(observation):
            if observation["action_mask"] is not None:
                warn_of_ignored_mask(self._intake, seat, "observations")
            observation = observation["observation"]
        if observation is not MISSING:
            try:
                parts = seat.codecs.observation.split(observation)
            except Misfit as misfit:
                self._intake.refuse(seat, ("observation", *misfit.key), misfit.problem, misfit.code)
            else:
                if self._intake.findings is not None:
                    self._note_strange_objects(seat, parts)
                return parts
        return repeat(MISSING)

    def _note_strange_objects(self, seat: Seat, parts: list[Any]) -> None:
        """A non-tensor spec holds anything, so only the env's own space can judge these."""
        codecs = seat.codecs
        for (key, _), space, part in zip(codecs.observation.leaves, codecs.object_spaces, parts):
            # `None` is what the other branches of a `OneOf` hold.
            with suppress(NotImplementedError):
                if space is not None and part is not None and not space.contains(part):
                    problem = (
                        f"expected a value in {type(space).__name__}, found {reprlib.repr(part)}"
                    )
                    self._intake.note(seat, ("observation", *key), problem, Code.VALUE)

    def _take_rewards(self, rewards: Mapping[Any, Any]) -> None:
        values, block = list(map(rewards.get, self._agents, repeat(0))), self._rewards
        if _NUMBERS.issuperset(map(type, values)) and block.size == len(values):
            block.flat[:] = values
            return
        shape = block.shape[1:]
        for row, (seat, value) in enumerate(zip(self._seats, values)):
            array = as_numbers(value)
            # A plain 0 is what envs start and clear rewards of any shape with.
            fits = array is not None and (
                array.shape == shape or (array.size == 1 and (shape == (1,) or not array.any()))
            )
            if not fits:
                found = describe(value) if array is None else f"shape {array.shape}"
                problem = f"expected shape {shape} as in reward_space, found {found}"
                if shape == (1,):
                    problem = f"expected one number, found {found}"
                    problem += ": for several, define reward_space(agent)" * (array is not None)
                self._intake.refuse(seat, ("reward",), problem, Code.SHAPE)
            block[row].flat[:] = array if fits else 0

    def _take_infos(self, given: Mapping[Any, Any]) -> None:
        dicts = [given.get(agent) for agent in self._agents]
        for seat, info in zip(self._seats, dicts):
            if info is not None and not isinstance(info, (dict, Mapping)):
                problem = f"ignored {describe(info)}, as an agent's info must be a dict"
                self._intake.warn(seat, ("info",), problem, Code.TYPE)
        for target in self._infos:
            target.clear()
        if self._keep_other:
            self._take_all_infos(dicts)
        else:
            self._take_named_infos(dicts)

    def _take_all_infos(self, dicts: list[Any]) -> None:
        other = self._targets["info", *infos.OTHER]
        for row, info in enumerate(dicts):
            taken: set[Key] = {("action_mask",)} if self._masks else set()
            for target in self._infos:
                value = MISSING if target is other else infos.lookup(info, target.key[1:])
                if infos.held_exactly(value, target.array):
                    target.array[row] = as_numbers(value)
                    taken.add(target.key[1:])
            other.array[row] = infos.remainder(info, taken)

    def _take_named_infos(self, dicts: list[Any]) -> None:
        for target in self._infos:
            for row, (seat, info) in enumerate(zip(self._seats, dicts)):
                if (value := infos.lookup(info, target.key[1:])) is MISSING:
                    continue
                self._intake.store(target, [row], [value], [seat])
                numbers, dtype = as_numbers(value), target.array.dtype
                if numbers is not None and infos.is_too_large(numbers, dtype):
                    problem = f"rounded {reprlib.repr(value)} to {dtype}: give its spec float64"
                    self._intake.warn(seat, target.key, problem, Code.DTYPE)
