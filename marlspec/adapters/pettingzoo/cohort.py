"""The agents of one kind in one group of one env, and their part of the kind's columns."""

import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any

from marlspec.adapters.pettingzoo.drivers import RawStep
from marlspec.adapters.pettingzoo.infos import InfoColumns
from marlspec.adapters.pettingzoo.intake import ALL, Intake, Rows, Target
from marlspec.adapters.pettingzoo.masks import MaskColumns, warn_of_ignored_mask
from marlspec.adapters.pettingzoo.roster import Seat
from marlspec.adapters.spaces import Misfit
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import Code, Key
from marlspec.data.values import MISSING, describe, snapshot
from marlspec.envs.findings import Finding


class Cohort:
    """Copies what an env might change later, arrays and objects, as soon as the env gives it.

    Attributes:
        targets: By key within the group.
    """

    def __init__(
        self, seats: list[Seat], targets: dict[Key, Target], intake: Intake, keeps_all_infos: bool
    ) -> None:
        self.seats, self.targets, self._intake = seats, targets, intake
        self._observations = [t for key, t in targets.items() if key[0] == "observation"]
        self._masks = [t for key, t in targets.items() if key[0] == "action_mask"]
        self._mask_columns = MaskColumns(targets, intake) if self._masks else None
        self._info_columns = None
        if infos := [t for key, t in targets.items() if key[0] == "info"]:
            self._info_columns = InfoColumns(infos, intake, keeps_all_infos, bool(self._masks))
        # Equal specs can hide unlike spaces, such as two that start at different numbers.
        codecs = {own.observation for own in {seat.codecs for seat in seats}}
        self._shared_codec = codecs.pop() if len(codecs) == 1 else None
        leaves = seats[0].codecs.observation.leaves
        self._in_codec_order = [targets["observation", *key] for key, _ in leaves]
        self._seen_rows: list[int] = []
        self.reseat()

    def reseat(self) -> None:
        """Follows a change in who is observed, and clears the rows of those who no longer are."""
        seats = self.seats
        for row in self._seen_rows:
            if not seats[row].observed:
                for target in self._observations + self._masks:
                    target.clear(row)
        self._seen_rows = [row for row, seat in enumerate(seats) if seat.observed]
        self._seen_seats = [seats[row] for row in self._seen_rows]
        self._seen_agents = [seat.agent for seat in self._seen_seats]
        self._rows: Rows = ALL if len(self._seen_rows) == len(seats) else self._seen_rows

    def joined_actions(self) -> list[Any]:
        """Each seat's action in the form that its space contains; `None` if it doesn't act."""
        return [
            self._joined_action(row, seat) if seat.acts else None
            for row, seat in enumerate(self.seats)
        ]

    def _joined_action(self, row: int, seat: Seat) -> Any:
        codec = seat.codecs.action
        parts = [snapshot(self.targets["action", *key].array[row]) for key, _ in codec.leaves]
        try:
            return codec.join(parts)
        except Misfit as misfit:
            key = (seat.group, "action", *misfit.key)
            finding = Finding(key, misfit.problem, seat.agent, (seat.position,), misfit.code)
            raise finding.error() from None

    def take(self, raw_step: RawStep) -> None:
        """Writes observations, masks and infos."""
        if self._seen_agents:
            observations = raw_step.observations
            values = [observations[agent] for agent in self._seen_agents]
            if self._mask_columns is not None:
                self._mask_columns.take(self._seen_rows, self._seen_seats, values, raw_step.infos)
            if not self._take_together(values):
                self._take_one_by_one(values)
        if self._info_columns is not None:
            self._info_columns.take(self.seats, raw_step.infos)

    def _take_together(self, values: list[Any]) -> bool:
        """Writes the observations leaf by leaf. False if any of them needs a closer look."""
        codec = self._shared_codec
        if codec is None or self._intake.findings is not None:
            return False
        try:
            columns = codec.split_columns(values)
        except Misfit:
            return False
        for target, column in zip(self._in_codec_order, columns):
            if not target.fill(self._rows, column):
                return False
        return True

    def _take_one_by_one(self, values: list[Any]) -> None:
        columns: dict[Key, list[Any]] = {target.key[1:]: [] for target in self._observations}
        for seat, value in zip(self._seen_seats, values):
            for (key, _), part in zip(seat.codecs.observation.leaves, self._parts(seat, value)):
                columns[key].append(part)
        for target, column in zip(self._observations, columns.values()):
            self._intake.store(target, self._rows, column, self._seen_seats)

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

    def take_rewards(self, rewards: Mapping[Any, Any]) -> None:
        """Writes rewards that need a look at each, such as arrays."""
        block = self.targets["reward",].array
        shape = block.shape[1:]
        for row, seat in enumerate(self.seats):
            value = rewards.get(seat.agent, 0)
            array = as_numbers(value)
            # A plain 0 is what envs start and clear rewards of any shape with.
            fits = array is not None and (
                array.shape == shape or (array.size == 1 and (shape == (1,) or not array.any()))
            )
            if not fits:
                self._intake.refuse(seat, ("reward",), _reward_problem(value, shape), Code.SHAPE)
            block[row].flat[:] = array if fits else 0


def _reward_problem(value: object, shape: tuple[int, ...]) -> str:
    array = as_numbers(value)
    found = describe(value) if array is None else f"shape {array.shape}"
    if shape != (1,):
        way_out = "a wrapper that changes the rewards must define its own reward_space(agent)"
        return f"expected shape {shape} as in reward_space, found {found}: {way_out}"
    if array is None:
        return f"expected one number, found {found}"
    return f"expected one number, found {found}: for several, define reward_space(agent)"
