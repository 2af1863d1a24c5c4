"""One raw env in play: who is in which slot after each step, and what the env gave them."""

from collections.abc import Mapping
from typing import Any

from marlspec.adapters.agents import api_warnings, infos
from marlspec.adapters.agents.drivers import Driver, ParallelDriver, RawStep
from marlspec.adapters.agents.kind_writer import KindWriter
from marlspec.adapters.agents.table import AgentTable, Slot, no_agents
from marlspec.adapters.agents.value_writer import ALL, Target, ValueWriter
from marlspec.adapters.spaces import Codec, Misfit
from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, Key, show_some
from marlspec.data.values import MISSING
from marlspec.envs.schema import Schema

Columns = dict[tuple[Slot, ...], dict[Key, Target]]
"""The columns of each kind by their key within its group, and under `()` those of the root."""


def columns_of(served: Schema, buffer: Buffer, groups: Mapping[str, list[Slot]]) -> Columns:
    """Sorts a buffer's columns by their slots. Each array has shape `(*envs, slots, ...)`."""
    found: Columns = {(): {}}
    for kind in served.kinds:
        slots = tuple(groups[kind.group][at] for at in kind.positions) if kind.group else ()
        for own_key, i in kind.columns.items():
            key, leaf, _ = served.columns[i]
            key = own_key if slots else key
            found.setdefault(slots, {})[key] = Target(key, leaf, buffer.arrays[i])
    return found


class Game:
    """Follows what a driver reports: it admits agents, checks, and has each kind written.

    Actions, plain rewards and flags are left to a `Batch`, which has them for many games at once.

    Attributes:
        groups: The slots of each group.
        slots: All slots, kind by kind.
        agents: Who is in each of `slots`.
        acting: Who acts next, each with its place in `slots`. They are in the env's own order, as
            it may resolve actions in that order.
        ends: The episode's `FLAGS`.
    """

    def __init__(
        self,
        env: Any,
        driver: Driver,
        table: AgentTable,
        writer: ValueWriter,
        groups: dict[str, list[Slot]],
        *,
        masked: bool,
        keeps_all_infos: bool,
        state_codec: Codec | None,
    ) -> None:
        self._env, self.driver, self._table, self._writer = env, driver, table, writer
        self.groups = groups
        self._masked, self._keeps_all_infos = masked, keeps_all_infos
        self._obeys_all_masks = masked and all(slot.codecs.takes_masks for slot in table.slots)
        self._state_codec = state_codec
        self._settled = False
        """Whether all who are present were observed in the latest step, and nobody left."""

    def use(self, served: Schema, buffer: Buffer) -> None:
        """Hands this env's part of the columns to the writers of its kinds."""
        columns = columns_of(served, buffer, self.groups)
        self._root = columns.pop(())
        self.kind_writers = [
            KindWriter(list(slots), targets, self._writer, self._keeps_all_infos)
            for slots, targets in columns.items()
        ]
        self.slots = [slot for slots in columns for slot in slots]
        self._places = {slot: place for place, slot in enumerate(self.slots)}

    def reset(self, seed: int | None, options: Any) -> RawStep:
        """Starts an episode. Give the result to `take`."""
        self._table.clear()
        self._settled = False
        raw_step = self.driver.reset(seed, options)
        if not raw_step.present:
            raise no_agents(self._env)
        return raw_step

    def take(self, raw_step: RawStep) -> bool:
        """Takes in a reset or a step, and returns whether the flags may have changed."""
        writer, table = self._writer, self._table
        observed = raw_step.observations.keys()
        steady = raw_step.steady and self._settled and observed >= self._everyone
        if not steady:
            self._fill_slots(raw_step)
        everyone = self._everyone
        if not (steady and len(observed) == len(everyone) and raw_step.rewards.keys() <= everyone):
            api_warnings.warn_of_strangers(writer, table, raw_step)
        if not self._obeys_all_masks:
            api_warnings.warn_of_info_masks(writer, table, raw_step.infos, self._masked)
        if writer.findings is not None:
            self._note_for_a_check(raw_step)
        for kind_writer in self.kind_writers:
            kind_writer.take(raw_step)
        if self._keeps_all_infos:
            self._take_shared_infos(raw_step.infos)
        if self._state_codec is not None:
            self._take_state(self._state_codec)
        return not steady

    def _fill_slots(self, raw_step: RawStep) -> None:
        writer, table = self._writer, self._table
        table.release()
        if writer.findings is not None:
            api_warnings.note_returns(writer, table, raw_step)
        left = [table.admit(agent) for agent in raw_step.left]
        for slot in left + [table.admit(agent) for agent in raw_step.present]:
            slot.terminated = bool(raw_step.terminations.get(slot.agent))
            slot.truncated = bool(raw_step.truncations.get(slot.agent))
        for slot in left:
            slot.present, slot.leaving = False, True
            if not (slot.terminated or slot.truncated):
                slot.terminated = True
                problem = "counted as terminated, as it left env.agents with neither flag"
                writer.warn(slot, ("done",), problem, Code.MISSING)
        for agent, key, problem, code in raw_step.remarks:
            writer.warn(table.slot_of.get(agent), key, problem, code)

        self._everyone, acting = set(raw_step.present), set(raw_step.acting)
        self._settled = not left and raw_step.observations.keys() >= self._everyone
        for slot in self.slots:
            slot.acts = slot.present and slot.agent in acting
            slot.observed = (slot.present or slot.leaving) and slot.agent in raw_step.observations
        if not self._settled:
            api_warnings.warn_of_blind_moves(writer, table)
        for kind_writer in self.kind_writers:
            kind_writer.follow_slots()
        self.agents = [slot.agent for slot in self.slots]
        self.acting = [(agent, self._places[table.slot_of[agent]]) for agent in raw_step.acting]

        over = not raw_step.present
        terminated = over and all(slot.terminated for slot in left)
        truncated = over and any(slot.truncated for slot in left)
        self.ends = over, terminated, truncated

    def _note_for_a_check(self, raw_step: RawStep) -> None:
        api_warnings.note_missing_observations(self._writer, self._table)
        for agent, key, problem, code in raw_step.notes:
            self._writer.note(self._table.slot_of[agent], key, problem, code, is_fault=False)
        if isinstance(self.driver, ParallelDriver) and not raw_step.is_first:
            api_warnings.note_missing_results(self._writer, self._table, raw_step)

    def _take_shared_infos(self, given: Mapping[Any, Any]) -> None:
        shared = {key: value for key, value in given.items() if key not in self._table.slot_of}
        if (target := self._root.get(("info",))) is not None:
            target.array.fill(infos.copy_of(shared))
            return
        lost = [key for key, value in shared.items() if type(value) is not dict or value]
        if lost:
            problem = (
                f"dropped the infos under {show_some(lost)}, which is no agent in the env: "
                "such keys are kept only if the first reset has any, and no group is named 'info'"
            )
            self._writer.warn(None, ("info",), problem, Code.UNDECLARED)

    def _take_state(self, codec: Codec) -> None:
        try:
            parts = codec.split(self._env.state())
        except Misfit as misfit:
            self._writer.refuse(None, ("state", *misfit.key), misfit.problem, misfit.code)
            parts = [MISSING] * len(codec.leaves)
        for (key, _), part in zip(codec.leaves, parts):
            self._writer.store(self._root["state", *key], ALL, [part], [None])
