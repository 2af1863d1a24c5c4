"""Writing what one env gives the agents of one kind into its part of the kind's columns."""

import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any

from marlspec.adapters.agents.drivers import RawStep
from marlspec.adapters.agents.infos import InfoColumns
from marlspec.adapters.agents.masks import MaskColumns, refuse_undeclared_mask
from marlspec.adapters.agents.table import Slot
from marlspec.adapters.agents.value_writer import ALL, Rows, Target, ValueWriter
from marlspec.adapters.spaces import Misfit
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import Code, Key
from marlspec.data.values import MISSING, describe, snapshot
from marlspec.envs.findings import Finding


class KindWriter:
    """Copies what an env might change later, arrays and objects, as soon as the env gives it.

    Attributes:
        targets: By key within the group.
    """

    def __init__(
        self,
        slots: list[Slot],
        targets: dict[Key, Target],
        writer: ValueWriter,
        keeps_all_infos: bool,
    ) -> None:
        self.slots, self.targets, self._writer = slots, targets, writer
        self._observations = [t for key, t in targets.items() if key[0] == "observation"]
        self._masks = [t for key, t in targets.items() if key[0] == "action_mask"]
        self._mask_columns = MaskColumns(targets, writer) if self._masks else None
        self._info_columns = None
        if infos := [t for key, t in targets.items() if key[0] == "info"]:
            self._info_columns = InfoColumns(infos, writer, keeps_all_infos, bool(self._masks))
        # Equal specs can hide unlike spaces, such as two that start at different numbers.
        codecs = {own.observation for own in {slot.codecs for slot in slots}}
        self._shared_codec = codecs.pop() if len(codecs) == 1 else None
        leaves = slots[0].codecs.observation.leaves
        self._in_codec_order = [targets["observation", *key] for key, _ in leaves]
        self._seen_rows: list[int] = []
        self.follow_slots()

    def follow_slots(self) -> None:
        """Follows a change in who is observed, and clears the rows of those who no longer are."""
        slots = self.slots
        for row in self._seen_rows:
            if not slots[row].observed:
                for target in self._observations + self._masks:
                    target.clear(row)
        self._seen_rows = [row for row, slot in enumerate(slots) if slot.observed]
        self._seen_slots = [slots[row] for row in self._seen_rows]
        self._seen_agents = [slot.agent for slot in self._seen_slots]
        self._rows: Rows = ALL if len(self._seen_rows) == len(slots) else self._seen_rows

    def joined_actions(self) -> list[Any]:
        """Each slot's action in the form that its space contains; `None` if it doesn't act."""
        return [
            self._joined_action(row, slot) if slot.acts else None
            for row, slot in enumerate(self.slots)
        ]

    def _joined_action(self, row: int, slot: Slot) -> Any:
        codec = slot.codecs.action
        parts = [snapshot(self.targets["action", *key].array[row]) for key, _ in codec.leaves]
        try:
            return codec.join(parts)
        except Misfit as misfit:
            key = (slot.group, "action", *misfit.key)
            finding = Finding(key, misfit.problem, slot.agent, (slot.position,), misfit.code)
            raise finding.error() from None

    def take(self, raw_step: RawStep) -> None:
        """Writes observations, masks and infos."""
        if self._seen_agents:
            observations = raw_step.observations
            values = [observations[agent] for agent in self._seen_agents]
            if self._mask_columns is not None:
                self._mask_columns.take(self._seen_rows, self._seen_slots, values, raw_step.infos)
            if not self._take_together(values):
                self._take_one_by_one(values)
        if self._info_columns is not None:
            self._info_columns.take(self.slots, raw_step.infos)

    def _take_together(self, values: list[Any]) -> bool:
        """Writes the observations leaf by leaf. False if any of them needs a closer look."""
        codec = self._shared_codec
        if codec is None or self._writer.findings is not None:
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
        for slot, value in zip(self._seen_slots, values):
            for (key, _), part in zip(slot.codecs.observation.leaves, self._parts(slot, value)):
                columns[key].append(part)
        for target, column in zip(self._observations, columns.values()):
            self._writer.store(target, self._rows, column, self._seen_slots)

    def _parts(self, slot: Slot, observation: Any) -> Iterable[Any]:
        if self._mask_columns is None and slot.codecs.wraps(observation):
            if observation["action_mask"] is not None:
                refuse_undeclared_mask(self._writer, slot, "observation")
            observation = observation["observation"]
        if observation is not MISSING:
            try:
                parts = slot.codecs.observation.split(observation)
            except Misfit as misfit:
                self._writer.refuse(slot, ("observation", *misfit.key), misfit.problem, misfit.code)
            else:
                if self._writer.findings is not None:
                    self._note_strange_objects(slot, parts)
                return parts
        return repeat(MISSING)

    def _note_strange_objects(self, slot: Slot, parts: list[Any]) -> None:
        """A non-tensor spec holds anything, so only the env's own space can judge these."""
        codecs = slot.codecs
        for (key, _), space, part in zip(codecs.observation.leaves, codecs.object_spaces, parts):
            # `None` is what the other branches of a `OneOf` hold.
            with suppress(NotImplementedError):
                if space is not None and part is not None and not space.contains(part):
                    problem = (
                        f"expected a value in {type(space).__name__}, found {reprlib.repr(part)}"
                    )
                    self._writer.note(slot, ("observation", *key), problem, Code.VALUE)

    def take_rewards(self, rewards: Mapping[Any, Any]) -> None:
        """Writes rewards that need a look at each, such as arrays."""
        column = self.targets["reward",].array
        shape = column.shape[1:]
        for row, slot in enumerate(self.slots):
            value = rewards.get(slot.agent, 0)
            array = as_numbers(value)
            # A plain 0 is what envs start and clear rewards of any shape with.
            fits = array is not None and (
                array.shape == shape or (array.size == 1 and (shape == (1,) or not array.any()))
            )
            if not fits:
                self._writer.refuse(slot, ("reward",), _reward_problem(value, shape), Code.SHAPE)
            column[row].flat[:] = array if fits else 0


def _reward_problem(value: object, shape: tuple[int, ...]) -> str:
    array = as_numbers(value)
    found = describe(value) if array is None else f"shape {array.shape}"
    if shape != (1,):
        way_out = "a wrapper that changes the rewards must define its own reward_space(agent)"
        return f"expected shape {shape} as in reward_space, found {found}: {way_out}"
    if array is None:
        return f"expected one number, found {found}"
    return f"expected one number, found {found}: for several, define reward_space(agent)"
