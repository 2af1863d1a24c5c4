"""One raw env in play: who is in which slot after each step, and what the env gave them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marlspec.adapters.agents import infos, notes
from marlspec.adapters.agents.drivers import Driver, RawStep
from marlspec.adapters.agents.kind_writer import KindWriter
from marlspec.adapters.agents.masks import refuse_undeclared_mask
from marlspec.adapters.agents.table import AgentTable, Slot, no_agents
from marlspec.adapters.agents.value_writer import ALL, Target, ValueWriter
from marlspec.adapters.spaces import Codec, Misfit
from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, Key, show_id
from marlspec.data.values import MISSING
from marlspec.envs.schema import Schema

Columns = dict[tuple[Slot, ...], dict[Key, Target]]
"""The columns of each kind by their key within its group, and under `()` those of the root."""

_BLIND = (
    "expected an observation for an agent who acts, found it missing: give one, or "
    "if only those who are observed act, as in RLlib, use from_gymnasium"
)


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
        self._keeps_all_infos = keeps_all_infos
        self._lacks_masks = not masked and any(slot.codecs.takes_masks for slot in table.slots)
        self._state_codec = state_codec
        self._settled = False
        """Whether all who are present were observed in the latest step, and nobody left."""

    def use(self, served: Schema, buffer: Buffer) -> None:
        """Hands this env's part of the columns to the writers of its kinds."""
        columns = columns_of(served, buffer, self.groups)
        self._root = columns.pop(())
        self._root_infos = self._root.get(("info",))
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
        steady = (
            raw_step.steady and self._settled and raw_step.observations.keys() >= self._everyone
        )
        if not steady:
            self._fill_slots(raw_step)
        if not raw_step.rewards.keys() <= self._everyone:
            self._refuse_stray_rewards(raw_step.rewards)
        if self._lacks_masks:
            self._refuse_late_masks(raw_step.infos)
        if self._writer.findings is not None:
            notes.note_step(self._writer, self._table, raw_step, self.driver)
        for kind_writer in self.kind_writers:
            kind_writer.take(raw_step)
        if self._root_infos is not None:
            slots = self._table.slot_of
            shared = {key: value for key, value in raw_step.infos.items() if key not in slots}
            self._root_infos.array.fill(infos.copy_of(shared))
        if self._state_codec is not None:
            self._take_state(self._state_codec)
        return not steady

    def _fill_slots(self, raw_step: RawStep) -> None:
        writer, table = self._writer, self._table
        table.release()
        if writer.findings is not None:
            notes.note_arrivals(writer, table, raw_step)
        left = [table.admit(agent) for agent in raw_step.left]
        for slot in left + [table.admit(agent) for agent in raw_step.present]:
            slot.terminated = bool(raw_step.terminations.get(slot.agent))
            slot.truncated = bool(raw_step.truncations.get(slot.agent))
        for slot in left:
            slot.present, slot.leaving = False, True
            if not (slot.terminated or slot.truncated):
                slot.terminated = True
                problem = "counted as terminated, as it left env.agents with neither flag"
                writer.note(slot, ("done",), problem, Code.MISSING, is_fault=False)

        self._everyone, acting = set(raw_step.present), set(raw_step.acting)
        self._settled = not left and raw_step.observations.keys() >= self._everyone
        for slot in self.slots:
            slot.acts = slot.present and slot.agent in acting
            slot.observed = (slot.present or slot.leaving) and slot.agent in raw_step.observations
            if slot.acts and not slot.observed:
                writer.refuse(slot, ("observation",), _BLIND, Code.MISSING)
        for kind_writer in self.kind_writers:
            kind_writer.follow_slots()
        self.agents = [slot.agent for slot in self.slots]
        self.acting = [(agent, self._places[table.slot_of[agent]]) for agent in raw_step.acting]

        over = not raw_step.present
        terminated = over and all(slot.terminated for slot in left)
        truncated = over and any(slot.truncated for slot in left)
        self.ends = over, terminated, truncated

    def _refuse_stray_rewards(self, rewards: Mapping[Any, Any]) -> None:
        """A reward belongs to a life, which takes in the step in which it ends."""
        table = self._table
        for agent, reward in rewards.items():
            slot = table.slot_of.get(agent)
            is_there = slot is not None and (slot.present or slot.leaving)
            if is_there or (isinstance(reward, int | float) and not reward) or not np.any(reward):
                continue
            if agent in table.ever_present:
                who, cure = "has left", "keep the agent present until its last reward"
            elif slot is None:
                who, cure = "is not in the env", "add it to the rewards of the agents who earn it"
            else:
                continue  # It is yet to come, and the reward is kept in its place.
            problem = f"expected no reward for {show_id(agent)}, who {who}, found {reward}: {cure}"
            self._writer.refuse(slot, ("reward",), problem, Code.UNDECLARED)

    def _refuse_late_masks(self, given: Mapping[Any, Any]) -> None:
        for agent, info in given.items():
            if isinstance(info, (dict, Mapping)) and info.get("action_mask") is not None:
                slot = self._table.slot_of.get(agent)
                if slot is not None and slot.codecs.takes_masks:
                    refuse_undeclared_mask(self._writer, slot, "info")

    def _take_state(self, codec: Codec) -> None:
        try:
            parts = codec.split(self._env.state())
        except Misfit as misfit:
            self._writer.refuse(None, ("state", *misfit.key), misfit.problem, misfit.code)
            parts = [MISSING] * len(codec.leaves)
        for (key, _), part in zip(codec.leaves, parts):
            self._writer.store(self._root["state", *key], ALL, [part], [None])
