"""A PettingZoo env behind the `EnvBase` API."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from marlspec.adapters.pettingzoo import grouping, infos, slips, team
from marlspec.adapters.pettingzoo.cohort import Cohort
from marlspec.adapters.pettingzoo.drivers import ParallelDriver, RawStep
from marlspec.adapters.pettingzoo.intake import Intake, Target
from marlspec.adapters.pettingzoo.loading import close
from marlspec.adapters.pettingzoo.roster import Roster, Seat, no_agents
from marlspec.adapters.pettingzoo.turns import TurnDriver, is_turn_based
from marlspec.adapters.spaces import Misfit, codec_for
from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, Key, SpecError, show_some
from marlspec.data.values import MISSING
from marlspec.envs.buffered import BufferEnv
from marlspec.envs.findings import Finding
from marlspec.envs.flags import FLAGS
from marlspec.envs.schema import Schema
from marlspec.specs.base import Device
from marlspec.specs.interface import signature_of
from marlspec.specs.leaves.non_tensor import NonTensorSpec


class _Wishes(NamedTuple):
    groups: Any
    roster: Any
    state: bool
    info: Any
    reset_options: Mapping[str, Any] | None
    has_reward_spaces: bool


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
        reset_options: Mapping[str, Any] | None = None,
        has_reward_spaces: bool = False,
    ) -> None:
        super().__init__((), device)
        if state and getattr(env, "state_space", None) is None:
            raise SpecError(f"state=True needs a state_space, and {env} has none")
        self.unwrapped = env
        self._wishes = _Wishes(groups, roster, state, info, reset_options, has_reward_spaces)
        self._turn_based = is_turn_based(env)
        self._driver = TurnDriver(env, observe_idle) if self._turn_based else ParallelDriver(env)
        self._intake = Intake()
        self._seeds: np.random.Generator | None = None
        # With a number as the roster, the first episode's seed decides which kinds there are.
        self._specs_follow_seed = isinstance(roster, Integral)
        self._next_seed = 0 if self._specs_follow_seed else None
        self._closed = self._needs_seeds = False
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
            close(self.unwrapped)

    # Laying out

    def _probe(self) -> RawStep:
        """Resets the env and reads its spaces. Some envs can do so only after a seeded reset."""
        seed = self._next_seed
        try:
            return self._first_step(seed)
        except Exception as error:
            if seed is not None or (isinstance(error, SpecError) and error.__cause__ is None):
                raise
            self._needs_seeds = True
            return self._first_step(_fresh_seed())

    def _first_step(self, seed: int | None) -> RawStep:
        try:
            first = self._driver.reset(seed, self._options(None))
        except Exception as error:
            if self._wishes.reset_options is None and not isinstance(error, SpecError):
                error.add_note(
                    "from_pettingzoo resets the env once to learn its layout; "
                    "if the env needs options for that, pass reset_options="
                )
            raise
        wishes = self._wishes
        self._roster = Roster(
            self.unwrapped, wishes.roster, first.present, wishes.has_reward_spaces
        )
        return first

    def _lay_out(self) -> None:
        """Resets the env once to see its masks, infos and kinds, and builds all from that."""
        groups, roster, state, info, *_ = self._wishes
        first = self._probe()
        seats = self._roster.seats
        self._masked = any(seat.codecs.sees_mask for seat in seats) or self._shows_masks(first)
        self._obeys_all_masks = self._masked and all(seat.codecs.takes_masks for seat in seats)
        built: dict[Hashable, Any] = {}
        specs = {}
        given = {agent: first.infos.get(agent) for agent in first.present}
        for seat, own in zip(seats, infos.info_specs(info, given, [seat.name for seat in seats])):
            kind = seat.codecs.kind, seat.reward_shape, None if own is None else signature_of(own)
            if kind not in built:
                built[kind] = team.agent_spec(
                    seat.codecs, own, self._masked, roster is not None, seat.reward_shape
                )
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
        if info is True and "info" not in self.groups and self._has_shared_infos(first):
            roles["observation"]["info"] = NonTensorSpec(())
        for role, entries in roles.items():
            self._specs.set(role, entries)
        served = self._schema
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
            seats = [seats[position] for (position,) in members]
            target = Target(key[1:], leaf, self._buffer.arrays[i])
            found.setdefault(tuple(seats), {})[key[1:]] = target
        self._cohorts = [
            Cohort(list(seats), targets, self._intake, keep_other=self._wishes.info is True)
            for seats, targets in found.items()
        ]

    def _shows_masks(self, first: RawStep) -> bool:
        """Whether the first reset has masks that the spaces don't declare."""
        kinds = {seat.codecs for seat in self._roster.seats if seat.codecs.takes_masks}
        return any(
            infos.lookup(first.infos, (agent, "action_mask")) is not MISSING
            or any(codecs.wraps(first.observations.get(agent)) for codecs in kinds)
            for agent in first.present
        )

    def _has_shared_infos(self, first: RawStep) -> bool:
        names = (seat.name for seat in self._roster.seats)
        listed = getattr(self.unwrapped, "possible_agents", None)
        agents = {*names, *first.present, *first.left, *(() if listed is None else listed)}
        return not agents.issuperset(first.infos)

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
        elif self._needs_seeds:
            seed = _fresh_seed()
        self._running = self._specs_follow_seed = self._closed = False
        self._roster.clear()
        self._steps, self._settled = 0, False
        raw_step = self._driver.reset(seed, self._options(options))
        if not raw_step.present:
            raise no_agents(self.unwrapped)
        self._record(raw_step)
        self._running = True

    def _options(self, own: Any) -> Any:
        """A reset's own options, or a copy of the default, as an env may take entries out."""
        default = self._wishes.reset_options
        return dict(default) if own is None and default is not None else own

    def _advance(self, which: np.ndarray | None = None) -> None:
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
        for cohort in self._cohorts:
            cohort.take(raw_step)
        if self._wishes.info is True:
            self._take_shared_infos(raw_step.infos)
        if self._state_codec is not None:
            self._take_state(self._state_codec)

    def _reseat(self, raw_step: RawStep) -> None:
        self._roster.release()
        if self._intake.findings is not None:
            slips.note_returns(self._intake, self._roster, raw_step)
        left = [self._roster.seat(agent) for agent in raw_step.left]
        for seat in left + [self._roster.seat(agent) for agent in raw_step.present]:
            seat.terminated = bool(raw_step.terminations.get(seat.agent))
            seat.truncated = bool(raw_step.truncations.get(seat.agent))
        for seat in left:
            seat.present, seat.leaving = False, True
            if not (seat.terminated or seat.truncated):
                seat.terminated = True
                problem = "counted as terminated, as it left env.agents with neither flag"
                self._intake.warn(seat, ("done",), problem, Code.MISSING)
        for agent, key, problem, code in raw_step.remarks:
            self._intake.warn(self._roster.seat_of.get(agent), key, problem, code)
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

    def _note_slips(self, raw_step: RawStep) -> None:
        slips.note_missing_observations(self._intake, self._roster)
        if isinstance(self._driver, TurnDriver):
            slips.note_unequal_sums(self._intake, self._roster, self._driver.ledger)
        elif self._steps:
            slips.note_missing_results(self._intake, self._roster, raw_step)

    def _take_shared_infos(self, given: Mapping[Any, Any]) -> None:
        shared = {key: value for key, value in given.items() if key not in self._roster.seat_of}
        if (target := self._root.get(("info",))) is not None:
            target.array.fill(infos.copy_of(shared))
        elif lost := [
            key for key, value in shared.items() if not (type(value) is dict and not value)
        ]:
            problem = (
                f"dropped the infos under {show_some(lost)}, which is no agent in the env: "
                "such keys are kept only if the first reset has any, and no group is named 'info'"
            )
            self._intake.warn(None, ("info",), problem, Code.UNDECLARED)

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


def _fresh_seed() -> int:
    """A seed from the system's entropy, so that two unseeded envs differ."""
    return int(np.random.default_rng().integers(2**31))
