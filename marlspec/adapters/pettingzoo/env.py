"""A PettingZoo env behind the `EnvBase` API."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from pettingzoo import AECEnv

from marlspec.adapters.pettingzoo import grouping, infos, team
from marlspec.adapters.pettingzoo.cohort import Cohort
from marlspec.adapters.pettingzoo.drivers import ParallelDriver, RawStep, TurnDriver
from marlspec.adapters.pettingzoo.intake import Intake, Target
from marlspec.adapters.pettingzoo.roster import Roster, Seat
from marlspec.adapters.spaces import Misfit, codec_for
from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, Key, SpecError
from marlspec.data.values import MISSING
from marlspec.envs.buffered import BufferEnv
from marlspec.envs.findings import Finding, show_id
from marlspec.envs.flags import FLAGS
from marlspec.envs.schema import Schema
from marlspec.specs.base import Device
from marlspec.specs.interface import signature_of, take


class _Wishes(NamedTuple):
    groups: Any
    roster: Any
    state: bool
    info: Any


class PettingZooEnv(BufferEnv):
    """What `from_pettingzoo` returns.

    Attributes:
        unwrapped: The PettingZoo env, as it was given or made.
    """

    def __init__(
        self,
        env: Any,
        groups: Any,
        roster: Any,
        state: bool,
        info: Any,
        observe_idle: bool,
        device: Device | None,
    ) -> None:
        super().__init__((), device)
        if state and getattr(env, "state_space", None) is None:
            raise SpecError(f"state=True needs a state_space, and {env} has none")
        self.unwrapped = env
        self._wishes = _Wishes(groups, roster, state, info)
        self._turn_based = isinstance(env, AECEnv)
        self._driver = TurnDriver(env, observe_idle) if self._turn_based else ParallelDriver(env)
        self._intake = Intake()
        self._seeds: np.random.Generator | None = None
        # With a number as the roster, the first episode's seed decides which kinds there are.
        self._specs_follow_seed = isinstance(roster, Integral)
        self._next_seed = 0 if self._specs_follow_seed else None
        self._closed = False
        self._lay_out()

    @property
    def occupants(self) -> dict[str, list[Any]]:
        return {
            name: [seat.agent if seat.present or seat.leaving else None for seat in seats]
            for name, seats in self._seats.items()
        }

    def render(self) -> Any:
        return self.unwrapped.render()

    def close(self) -> None:
        if not self._closed:
            self._closed, self._running = True, False
            self.unwrapped.close()

    # Laying out

    def _lay_out(self) -> None:
        """Resets the env once to see its masks, infos and kinds, and builds all from that."""
        groups, roster, state, info = self._wishes
        first = self._driver.reset(self._next_seed, None)
        self._roster = Roster(self.unwrapped, roster, first.present)
        seats = self._roster.seats
        self._masked = any(seat.codecs.sees_mask for seat in seats) or self._infos_have_masks(first)
        built: dict[Hashable, Any] = {}
        specs = {}
        given = {agent: first.infos.get(agent) for agent in first.present}
        for seat, own in zip(seats, infos.info_specs(info, given, [seat.name for seat in seats])):
            kind = seat.codecs.kind, None if own is None else signature_of(own)
            if kind not in built:
                built[kind] = team.agent_spec(seat.codecs, own, self._masked, roster is not None)
            specs[seat.name] = built[kind]
        self.groups = grouping.assign(groups, specs)
        by_name = {seat.name: seat for seat in seats}
        self._seats = {name: [by_name[i] for i in ids] for name, ids in self.groups.items()}
        self._samplers = {}
        for name, members in self._seats.items():
            for position, seat in enumerate(members):
                seat.group, seat.position = name, position
                codec = seat.codecs.action
                for i, sampler in codec.samplers.items():
                    self._samplers[(name, "action", *codec.leaves[i][0]), position] = sampler
        roles = team.env_specs(self._seats, specs)
        self._state_codec = codec_for(self.unwrapped.state_space) if state else None
        if self._state_codec is not None:
            roles["observation"]["state"] = self._state_codec.spec
        for role, entries in roles.items():
            self._specs.set(role, entries)
        served = Schema(self._specs)
        self._use(served, Buffer(served.layout))

    def _use(self, served: Schema, buffer: Buffer) -> None:
        """Hands the buffer's columns to the cohorts."""
        super()._use(served, buffer)
        self._root: dict[Key, Target] = {}
        found: dict[tuple[Seat, ...], dict[Key, Target]] = {}
        for i, (key, leaf, members) in enumerate(served.columns):
            seats = self._seats.get(key[0])
            if seats is None:
                self._root[key] = Target(key, leaf, self._buffer.arrays[i])
                continue
            if members[0]:
                seats = [seats[position] for (position,) in members]
            own = leaf if members[0] else take(leaf, 0, 0)
            target = Target(key[1:], own, self._buffer.by_agent(i))
            found.setdefault(tuple(seats), {})[key[1:]] = target
        self._cohorts = [
            Cohort(list(seats), targets, self._intake, keep_other=self._wishes.info is True)
            for seats, targets in found.items()
        ]

    def _infos_have_masks(self, raw_step: RawStep) -> bool:
        given = filter(None, map(raw_step.infos.get, raw_step.present))
        return any(isinstance(i, Mapping) and "action_mask" in i for i in given)

    # Running

    def _set_seed(self, seed: int) -> None:
        differs = seed != self._next_seed
        self._next_seed = seed
        if self._specs_follow_seed and differs:
            self._lay_out()

    def _own_state(self) -> dict[str, Any]:
        seeds = None if self._seeds is None else self._seeds.bit_generator.state
        return {"seeds": seeds, "next_seed": self._next_seed}

    def _state_loader(self, state: dict[str, Any]) -> Callable[[], None]:
        seeds = None
        if state["seeds"] is not None:
            seeds = np.random.default_rng()
            seeds.bit_generator.state = state["seeds"]

        def load() -> None:
            self._seeds, self._next_seed = seeds, state["next_seed"]

        return load

    def _restart(self, which: Any, options: Any, given: Sequence[int] = ()) -> None:
        seed, self._next_seed = self._next_seed, None
        if seed is not None:
            self._seeds = np.random.default_rng([abs(seed), 2 if seed < 0 else 1])
        elif self._seeds is not None:
            # Some envs reseed from the system on an unseeded reset, and would never repeat.
            seed = int(self._seeds.integers(2**31))
        self._running = self._specs_follow_seed = self._closed = False
        self._roster.clear()
        self._steps, self._settled = 0, False
        raw_step = self._driver.reset(seed, options)
        if not raw_step.present:
            raise SpecError(
                "expected agents after the env's reset(), found env.agents empty: "
                "it must be a copy of possible_agents, not the same list"
            )
        self._record(raw_step)
        self._running = True

    def _advance(self) -> None:
        # In the env's own order of agents, as it may resolve actions in that of the dict.
        actions = self._no_actions.copy()
        for cohort in self._cohorts:
            cohort.give_actions(actions)
        # If the env or a conversion raises, the buffer is no longer the env's state.
        self._running = False
        self._steps += 1
        self._record(self._driver.step(actions))
        self._running = True

    def _record(self, raw_step: RawStep) -> None:
        steady = (
            raw_step.steady and self._settled and raw_step.observations.keys() >= self._everyone
        )
        checked = self._intake.findings is not None
        if not steady:
            self._reseat(raw_step)
        if not self._masked and (checked or not steady or self._steps == 1):
            self._warn_of_late_masks(raw_step)
        if checked:
            self._note_gaps(raw_step)
        for cohort in self._cohorts:
            cohort.take(raw_step)
        if self._state_codec is not None:
            self._take_state(self._state_codec)

    def _reseat(self, raw_step: RawStep) -> None:
        self._roster.release()
        if self._intake.findings is not None:
            self._note_returns(raw_step)
        left = [self._roster.seat(agent) for agent in raw_step.left]
        for seat in left + [self._roster.seat(agent) for agent in raw_step.present]:
            seat.terminated = bool(raw_step.terminations.get(seat.agent))
            seat.truncated = bool(raw_step.truncations.get(seat.agent))
        for seat in left:
            seat.present, seat.leaving = False, True
            if not (seat.terminated or seat.truncated):
                seat.terminated = True
                problem = "counted as terminated, as it left env.agents with neither flag"
                self._intake.note(seat, ("done",), problem, is_fault=False)
        self._no_actions = acting = dict.fromkeys(raw_step.acting)
        self._everyone = set(raw_step.present)
        self._settled = not left and raw_step.observations.keys() >= self._everyone
        for seat in self._roster.seats:
            seat.acts = seat.present and seat.agent in acting
            seat.observed = (seat.present or seat.leaving) and seat.agent in raw_step.observations
        for cohort in self._cohorts:
            cohort.reseat()
        over = not raw_step.present
        terminated = over and all(seat.terminated for seat in left)
        truncated = over and any(seat.truncated for seat in left)
        for name, flag in zip(FLAGS, (over, terminated, truncated)):
            self._root[name,].array.fill(flag)

    def _warn_of_late_masks(self, raw_step: RawStep) -> None:
        if self._infos_have_masks(raw_step):
            problem = "undeclared: ignored the masks in the infos, as the first reset gave none"
            self._intake.warn(None, ("action_mask",), problem, Code.UNDECLARED)

    def _note_returns(self, raw_step: RawStep) -> None:
        for seat in self._roster.seats:
            if seat.occupant and not seat.present and seat.agent in raw_step.present:
                problem = "started afresh, as it came back after it had left"
                self._intake.note(seat, ("present",), problem, is_fault=False)

    def _note_gaps(self, raw_step: RawStep) -> None:
        """Tells of what the env should have done and didn't."""
        intake, told = self._intake, []
        if self._steps and not self._turn_based:
            told = [
                ("reward", "reward", raw_step.rewards),
                ("terminated", "flag", raw_step.terminations),
                ("truncated", "flag", raw_step.truncations),
            ]
        seated = {seat.agent for seat in self._roster.seats}
        for agent, reward in raw_step.rewards.items():
            if agent not in seated and np.any(reward):
                problem = f"dropped a reward for {show_id(agent)}, who is not in the env"
                intake.note(None, ("reward",), problem, is_fault=False)
        for seat in self._roster.seats:
            due = seat.leaving or seat.acts
            if due and not seat.observed:
                problem = "expected an observation, found it missing"
                intake.note(seat, ("observation",), problem, Code.MISSING, is_fault=seat.present)
            if told and seat.leaving and seat.agent in self.unwrapped.agents:
                problem = "counted as gone, as it has finished but is still in env.agents"
                intake.note(seat, ("present",), problem, Code.VALUE, is_fault=False)
            for name, noun, given in told if due else ():
                if seat.agent not in given:
                    problem = f"expected a {noun}, found it missing"
                    intake.note(seat, (name,), problem, Code.MISSING, is_fault=seat.present)

    def _take_state(self, codec: Any) -> None:
        try:
            parts = codec.split(self.unwrapped.state())
        except Misfit as misfit:
            self._intake.refuse(None, ("state", *misfit.key), misfit.problem, misfit.code)
            parts = [MISSING] * len(codec.leaves)
        for (key, _), part in zip(codec.leaves, parts):
            self._intake.store(self._root["state", *key], [0], [part], [None])

    def _report_to(self, findings: list[Finding] | None) -> None:
        self._intake.findings = findings

    def _pin_specs(self) -> None:
        self._specs_follow_seed = False
