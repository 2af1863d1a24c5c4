"""One raw env in play: who sits where after each step, and what the env gave them."""

from collections.abc import Mapping
from typing import Any

from marlspec.adapters.pettingzoo import infos, slips
from marlspec.adapters.pettingzoo.cohort import Cohort
from marlspec.adapters.pettingzoo.drivers import Driver, ParallelDriver, RawStep
from marlspec.adapters.pettingzoo.intake import ALL, Intake, Target
from marlspec.adapters.pettingzoo.roster import Roster, Seat, no_agents
from marlspec.adapters.pettingzoo.turns import TurnDriver
from marlspec.adapters.spaces import Codec, Misfit
from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, Key, show_some
from marlspec.data.values import MISSING
from marlspec.envs.schema import Schema

Columns = dict[tuple[Seat, ...], dict[Key, Target]]
"""The columns of each cohort by their key within its group, and under `()` those of the root."""


def columns_of(served: Schema, buffer: Buffer, groups: Mapping[str, list[Seat]]) -> Columns:
    """Sorts a buffer's columns by their seats. Each array has shape `(*envs, seats, ...)`."""
    found: Columns = {(): {}}
    for kind in served.kinds:
        seats = tuple(groups[kind.group][at] for at in kind.positions) if kind.group else ()
        for own_key, i in kind.columns.items():
            key, leaf, _ = served.columns[i]
            key = own_key if seats else key
            found.setdefault(seats, {})[key] = Target(key, leaf, buffer.arrays[i])
    return found


class Game:
    """Follows what a driver reports: it seats the agents, checks, and has the cohorts copy.

    Actions, plain rewards and flags are left to a `Batch`, which has them for many games at once.

    Attributes:
        groups: The seats of each group.
        seats: All seats, cohort by cohort.
        agents: Who is in each of `seats`.
        acting: Who acts next, each with its place in `seats`. They are in the env's own order, as
            it may resolve actions in that order.
        ends: The episode's `FLAGS`.
    """

    def __init__(
        self,
        env: Any,
        driver: Driver,
        roster: Roster,
        intake: Intake,
        groups: dict[str, list[Seat]],
        *,
        masked: bool,
        keeps_all_infos: bool,
        state_codec: Codec | None,
    ) -> None:
        self._env, self.driver, self._roster, self._intake = env, driver, roster, intake
        self.groups = groups
        self._masked, self._keeps_all_infos = masked, keeps_all_infos
        self._obeys_all_masks = masked and all(seat.codecs.takes_masks for seat in roster.seats)
        self._state_codec = state_codec
        self._settled = False
        """Whether all who are present were observed in the latest step, and nobody left."""

    def use(self, served: Schema, buffer: Buffer) -> None:
        """Hands this env's part of the columns to the cohorts."""
        columns = columns_of(served, buffer, self.groups)
        self._root = columns.pop(())
        self.cohorts = [
            Cohort(list(seats), targets, self._intake, self._keeps_all_infos)
            for seats, targets in columns.items()
        ]
        self.seats = [seat for seats in columns for seat in seats]
        self._places = {seat: place for place, seat in enumerate(self.seats)}

    def reset(self, seed: int | None, options: Any) -> RawStep:
        """Starts an episode. Give the result to `take`."""
        self._roster.clear()
        self._settled = False
        raw_step = self.driver.reset(seed, options)
        if not raw_step.present:
            raise no_agents(self._env)
        return raw_step

    def take(self, raw_step: RawStep) -> bool:
        """Takes in a reset or a step, and returns whether the flags may have changed."""
        intake, roster = self._intake, self._roster
        observed = raw_step.observations.keys()
        steady = raw_step.steady and self._settled and observed >= self._everyone
        if not steady:
            self._reseat(raw_step)
        everyone = self._everyone
        if not (steady and len(observed) == len(everyone) and raw_step.rewards.keys() <= everyone):
            slips.warn_of_strangers(intake, roster, raw_step)
        if not self._obeys_all_masks:
            slips.warn_of_info_masks(intake, roster, raw_step.infos, self._masked)
        if intake.findings is not None:
            self._note_slips(raw_step)
        for cohort in self.cohorts:
            cohort.take(raw_step)
        if self._keeps_all_infos:
            self._take_shared_infos(raw_step.infos)
        if self._state_codec is not None:
            self._take_state(self._state_codec)
        return not steady

    def _reseat(self, raw_step: RawStep) -> None:
        intake, roster = self._intake, self._roster
        roster.release()
        if intake.findings is not None:
            slips.note_returns(intake, roster, raw_step)
        left = [roster.seat(agent) for agent in raw_step.left]
        for seat in left + [roster.seat(agent) for agent in raw_step.present]:
            seat.terminated = bool(raw_step.terminations.get(seat.agent))
            seat.truncated = bool(raw_step.truncations.get(seat.agent))
        for seat in left:
            seat.present, seat.leaving = False, True
            if not (seat.terminated or seat.truncated):
                seat.terminated = True
                problem = "counted as terminated, as it left env.agents with neither flag"
                intake.warn(seat, ("done",), problem, Code.MISSING)
        for agent, key, problem, code in raw_step.remarks:
            intake.warn(roster.seat_of.get(agent), key, problem, code)

        self._everyone, acting = set(raw_step.present), set(raw_step.acting)
        self._settled = not left and raw_step.observations.keys() >= self._everyone
        for seat in self.seats:
            seat.acts = seat.present and seat.agent in acting
            seat.observed = (seat.present or seat.leaving) and seat.agent in raw_step.observations
        if not self._settled:
            slips.warn_of_blind_moves(intake, roster)
        for cohort in self.cohorts:
            cohort.reseat()
        self.agents = [seat.agent for seat in self.seats]
        self.acting = [(agent, self._places[roster.seat_of[agent]]) for agent in raw_step.acting]

        over = not raw_step.present
        terminated = over and all(seat.terminated for seat in left)
        truncated = over and any(seat.truncated for seat in left)
        self.ends = over, terminated, truncated

    def _note_slips(self, raw_step: RawStep) -> None:
        slips.note_missing_observations(self._intake, self._roster)
        if isinstance(self.driver, TurnDriver):
            slips.note_unequal_sums(self._intake, self._roster, self.driver.ledger)
        elif isinstance(self.driver, ParallelDriver) and not raw_step.is_first:
            slips.note_missing_results(self._intake, self._roster, raw_step)

    def _take_shared_infos(self, given: Mapping[Any, Any]) -> None:
        shared = {key: value for key, value in given.items() if key not in self._roster.seat_of}
        if (target := self._root.get(("info",))) is not None:
            target.array.fill(infos.copy_of(shared))
            return
        lost = [key for key, value in shared.items() if type(value) is not dict or value]
        if lost:
            problem = (
                f"dropped the infos under {show_some(lost)}, which is no agent in the env: "
                "such keys are kept only if the first reset has any, and no group is named 'info'"
            )
            self._intake.warn(None, ("info",), problem, Code.UNDECLARED)

    def _take_state(self, codec: Codec) -> None:
        try:
            parts = codec.split(self._env.state())
        except Misfit as misfit:
            self._intake.refuse(None, ("state", *misfit.key), misfit.problem, misfit.code)
            parts = [MISSING] * len(codec.leaves)
        for (key, _), part in zip(codec.leaves, parts):
            self._intake.store(self._root["state", *key], ALL, [part], [None])
