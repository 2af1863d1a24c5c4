"""Telling of what an env says that has no place in the data, and of what it fails to say."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marlspec.adapters.agents.drivers import EVERYONE, RawStep
from marlspec.adapters.agents.masks import warn_of_ignored_mask
from marlspec.adapters.agents.table import AgentTable
from marlspec.adapters.agents.value_writer import ValueWriter
from marlspec.data.errors import Code, show_id


def warn_of_strangers(writer: ValueWriter, table: AgentTable, raw_step: RawStep) -> None:
    """Tells of rewards, observations and flags for ids that aren't in the env."""
    slots = table.slot_of
    for agent, reward in raw_step.rewards.items():
        if agent not in slots and np.any(reward):
            problem = f"dropped a reward for {show_id(agent)}, who is not in the env"
            writer.warn(None, ("reward",), problem, Code.UNDECLARED)
    for agent, observation in raw_step.observations.items():
        if observation is not None and not (agent in slots and slots[agent].observed):
            problem = f"dropped an observation for {show_id(agent)}, who is not in the env"
            writer.warn(None, ("observation",), problem, Code.UNDECLARED)
    if raw_step.steady:
        return
    for flags in raw_step.terminations, raw_step.truncations:
        for agent, flag in flags.items():
            if flag and agent != EVERYONE and agent not in table.ever_present:
                problem = f"dropped a flag for {show_id(agent)}, who is not in the env"
                writer.warn(None, ("done",), problem, Code.UNDECLARED)


def warn_of_info_masks(
    writer: ValueWriter, table: AgentTable, infos: Mapping[Any, Any], masked: bool
) -> None:
    """Tells of masks in the infos that nothing obeys. `masked` is whether the env has any."""
    for agent, info in infos.items():
        if isinstance(info, (dict, Mapping)) and info.get("action_mask") is not None:
            slot = table.slot_of.get(agent)
            if slot is not None and not (masked and slot.codecs.takes_masks):
                warn_of_ignored_mask(writer, slot, "infos")


def warn_of_blind_moves(writer: ValueWriter, table: AgentTable) -> None:
    """Tells of agents who are to act, and have no observation."""
    for slot in table.slots:
        if slot.acts and not slot.observed:
            problem = (
                "expected an observation, found it missing, and the agent acts all the same: "
                "if only those who are observed act, as in RLlib, use from_gymnasium"
            )
            writer.warn(slot, ("observation",), problem, Code.MISSING, is_fault=True)


def note_returns(writer: ValueWriter, table: AgentTable, raw_step: RawStep) -> None:
    """For a check: tells of agents who come back. Call it before they are admitted."""
    for slot in table.slots:
        if slot.occupant and not slot.present and slot.agent in raw_step.present:
            problem = "started afresh, as it came back after it had left"
            writer.note(slot, ("present",), problem, is_fault=False)


def note_missing_observations(writer: ValueWriter, table: AgentTable) -> None:
    """For a check: tells of agents who leave unobserved."""
    for slot in table.slots:
        if slot.leaving and not slot.observed:
            problem = "expected an observation, found it missing"
            writer.note(slot, ("observation",), problem, Code.MISSING, is_fault=False)


def note_missing_results(writer: ValueWriter, table: AgentTable, raw_step: RawStep) -> None:
    """For a check: tells of the rewards and flags that a Parallel step lacks."""
    told = [("reward", "reward", raw_step.rewards)]
    if EVERYONE not in raw_step.terminations and EVERYONE not in raw_step.truncations:
        told += [("terminated", "flag", raw_step.terminations)]
        told += [("truncated", "flag", raw_step.truncations)]
    for slot in table.slots:
        for name, noun, given in told:
            if (slot.leaving or slot.acts) and slot.agent not in given:
                problem = f"expected a {noun}, found it missing"
                writer.note(slot, (name,), problem, Code.MISSING, is_fault=slot.present)
