"""Telling of what an env says that has no place in the data, and of what it fails to say."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marlspec.adapters.pettingzoo.drivers import EVERYONE, RawStep
from marlspec.adapters.pettingzoo.intake import Intake
from marlspec.adapters.pettingzoo.ledger import Ledger, agree, show_amount
from marlspec.adapters.pettingzoo.masks import warn_of_ignored_mask
from marlspec.adapters.pettingzoo.roster import Roster
from marlspec.data.errors import Code, show_id


def warn_of_strangers(intake: Intake, roster: Roster, raw_step: RawStep) -> None:
    """Tells of rewards, observations and flags for ids that aren't in the env."""
    seats = roster.seat_of
    for agent, reward in raw_step.rewards.items():
        if agent not in seats and np.any(reward):
            problem = f"dropped a reward for {show_id(agent)}, who is not in the env"
            intake.warn(None, ("reward",), problem, Code.UNDECLARED)
    for agent, observation in raw_step.observations.items():
        if observation is not None and not (agent in seats and seats[agent].observed):
            problem = f"dropped an observation for {show_id(agent)}, who is not in the env"
            intake.warn(None, ("observation",), problem, Code.UNDECLARED)
    if raw_step.steady:
        return
    for flags in raw_step.terminations, raw_step.truncations:
        for agent, flag in flags.items():
            if flag and agent != EVERYONE and agent not in roster.ever_seated:
                problem = f"dropped a flag for {show_id(agent)}, who is not in the env"
                intake.warn(None, ("done",), problem, Code.UNDECLARED)


def warn_of_info_masks(
    intake: Intake, roster: Roster, infos: Mapping[Any, Any], masked: bool
) -> None:
    """Tells of masks in the infos that nothing obeys. `masked` is whether the env has any."""
    for agent, info in infos.items():
        if isinstance(info, (dict, Mapping)) and info.get("action_mask") is not None:
            seat = roster.seat_of.get(agent)
            if seat is not None and not (masked and seat.codecs.takes_masks):
                warn_of_ignored_mask(intake, seat, "infos")


def warn_of_blind_moves(intake: Intake, roster: Roster) -> None:
    """Tells of agents who are to act, and have no observation."""
    for seat in roster.seats:
        if seat.acts and not seat.observed:
            problem = (
                "expected an observation, found it missing, and the agent acts all the same: "
                "if only those who are observed act, as in RLlib, use from_gymnasium"
            )
            intake.warn(seat, ("observation",), problem, Code.MISSING, is_fault=True)


def note_returns(intake: Intake, roster: Roster, raw_step: RawStep) -> None:
    """For a check: tells of agents who come back. Call it before they are seated."""
    for seat in roster.seats:
        if seat.occupant and not seat.present and seat.agent in raw_step.present:
            problem = "started afresh, as it came back after it had left"
            intake.note(seat, ("present",), problem, is_fault=False)


def note_missing_observations(intake: Intake, roster: Roster) -> None:
    """For a check: tells of agents who leave unobserved."""
    for seat in roster.seats:
        if seat.leaving and not seat.observed:
            problem = "expected an observation, found it missing"
            intake.note(seat, ("observation",), problem, Code.MISSING, is_fault=False)


def note_missing_results(intake: Intake, roster: Roster, raw_step: RawStep) -> None:
    """For a check: tells of the rewards and flags that a Parallel step lacks."""
    told = [("reward", "reward", raw_step.rewards)]
    if EVERYONE not in raw_step.terminations and EVERYONE not in raw_step.truncations:
        told += [("terminated", "flag", raw_step.terminations)]
        told += [("truncated", "flag", raw_step.truncations)]
    for seat in roster.seats:
        for name, noun, given in told:
            if (seat.leaving or seat.acts) and seat.agent not in given:
                problem = f"expected a {noun}, found it missing"
                intake.note(seat, (name,), problem, Code.MISSING, is_fault=seat.present)


def note_unequal_sums(intake: Intake, roster: Roster, ledger: Ledger) -> None:
    """For a check: gives both returns of each leaver for whom `rewards` and `last()` disagree."""
    for seat in roster.seats:
        if seat.leaving and seat.agent in ledger.disputed:
            paid, told = ledger.sums[seat.agent]
            if not agree(paid, told, np.abs(paid)):
                problem = (
                    f"over the episode env.rewards add up to {show_amount(paid)}, "
                    f"and last() gives {show_amount(told)}"
                )
                intake.note(seat, ("reward",), problem, Code.UNDECLARED, is_fault=False)
