"""The agents of one kind in one group, converted together."""

import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete

from marlspec.adapters.pettingzoo import infos
from marlspec.adapters.pettingzoo.drivers import RawStep
from marlspec.adapters.pettingzoo.intake import Intake, Target
from marlspec.adapters.pettingzoo.roster import Seat
from marlspec.adapters.spaces import Misfit
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import Code, Key
from marlspec.data.values import MISSING, describe, snapshot
from marlspec.envs.findings import Finding
from marlspec.specs.leaves.interface import choices_of, takes_mask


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
        self._rewards = targets["reward",].array[:, 0]
        # Equal specs can hide unlike spaces, such as two that start at different numbers.
        codecs = {None if s.is_wrapped else s.observation for s in set(own)}
        self._shared_codec = codecs.pop() if len(codecs) == 1 else None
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
            block = self._actions[0].array[acting.rows]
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
            for key, column in self._columns(values):
                self._intake.store(
                    self._targets["observation", *key], seen.rows, column, seen.seats
                )
            if self._masks:
                self._take_masks(values, raw_step.infos)
        self._take_rewards(raw_step.rewards)
        if self._infos:
            self._take_infos(raw_step.infos)

    def _columns(self, values: list[Any]) -> Iterable[tuple[Key, Any]]:
        """The observations by leaf: split together if that works, else one by one."""
        codec = self._shared_codec
        if codec is not None and self._intake.findings is None:
            try:
                return zip((key for key, _ in codec.leaves), codec.split_columns(values))
            except Misfit:
                pass
        columns: dict[Key, list[Any]] = {target.key[1:]: [] for target in self._observations}
        for seat, value in zip(self._seen.seats, values):
            for (key, _), part in zip(seat.codecs.observation.leaves, self._parts(seat, value)):
                columns[key].append(part)
        return columns.items()

    def _parts(self, seat: Seat, observation: Any) -> Iterable[Any]:
        if seat.codecs.is_wrapped:
            observation = self._entry(seat, observation, "observation")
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

    def _entry(self, seat: Seat, observation: Any, name: str) -> Any:
        value = infos.lookup(observation, (name,))
        if value is MISSING:
            problem = f"expected a dict with this key, found it missing in {describe(observation)}"
            self._intake.refuse(seat, (name,), problem, Code.MISSING)
        elif name == "observation":
            for extra in observation.keys() - {"observation", "action_mask"}:
                self._intake.note(
                    seat, (name, str(extra)), "undeclared: no space has this key", Code.UNDECLARED
                )
        return value

    def _take_masks(self, observations: list[Any], given: Mapping[Any, Any]) -> None:
        for row, seat, observation in zip(self._seen.row_list, self._seen.seats, observations):
            codec = seat.codecs.action
            if seat.codecs.sees_mask:
                mask = self._entry(seat, observation, "action_mask")
            else:
                mask = infos.lookup(given, (seat.agent, "action_mask"))
            parts: list[Any] = [None] * len(codec.leaves)
            if mask is not MISSING and mask is not None:
                try:
                    parts = codec.mask_parts(mask)
                except Misfit as misfit:
                    self._intake.refuse(
                        seat, ("action_mask", *misfit.key), misfit.problem, misfit.code
                    )
            for (key, leaf), part in zip(codec.leaves, parts):
                if takes_mask(leaf):
                    self._targets["action_mask", *key].array[row] = True if part is None else part
        if self._intake.findings is not None:
            self._note_empty_masks()

    def _note_empty_masks(self) -> None:
        for target in self._masks:
            choices = choices_of(self._targets["action", *target.key[1:]].leaf)
            for row, seat in zip(self._acting.row_list, self._acting.seats):
                if seat.observed and not choices.has_legal(torch.tensor(target.array[row])).all():
                    problem = "ignored a mask with nothing legal for an agent who must act"
                    self._intake.note(seat, target.key, problem, Code.MASK, is_fault=False)

    def _take_rewards(self, rewards: Mapping[Any, Any]) -> None:
        values = list(map(rewards.get, self._agents, repeat(0)))
        try:
            block = np.array(values)
            if block.ndim == 1 and block.dtype.kind in "biuf":
                self._rewards[:] = block
                return
        except (ValueError, TypeError, RuntimeError):
            pass
        for row, (seat, value) in enumerate(zip(self._seats, values)):
            array = as_numbers(value)
            if array is None or array.size != 1:
                found = describe(value) if array is None else f"shape {array.shape}"
                self._intake.refuse(
                    seat, ("reward",), f"expected one number, found {found}", Code.SHAPE
                )
                array = np.zeros(1)
            self._rewards[row] = array.flat[0]

    def _take_infos(self, given: Mapping[Any, Any]) -> None:
        dicts = [given.get(agent) for agent in self._agents]
        taken: list[set[Key]] = [{("action_mask",)} if self._masks else set() for _ in dicts]
        other = self._targets["info", *infos.OTHER] if self._keep_other else None
        for target in self._infos:
            target.clear()
            key = target.key[1:]
            for row, info in enumerate(dicts) if target is not other else ():
                value = infos.lookup(info, key)
                if other is None and value is not MISSING:
                    self._intake.store(target, [row], [value], [self._seats[row]])
                elif other is not None and infos.held_exactly(value, target.array):
                    target.array[row] = as_numbers(value)
                    taken[row].add(key)
        if other is not None:
            for row, info in enumerate(dicts):
                other.array[row] = infos.remainder(info, taken[row])
