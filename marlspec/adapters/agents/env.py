"""A raw env that speaks agent by agent, behind the `EnvBase` API."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from marlspec.adapters.agents import grouping, infos
from marlspec.adapters.agents.batch import Batch
from marlspec.adapters.agents.drivers import Driver, ParallelDriver, RawStep, close
from marlspec.adapters.agents.game import Game
from marlspec.adapters.agents.specs import agent_spec, env_specs, state_space_of
from marlspec.adapters.agents.stand_in import AdaptedStandIn, Blueprint
from marlspec.adapters.agents.table import AgentTable, place_in_groups
from marlspec.adapters.agents.value_writer import ValueWriter
from marlspec.adapters.spaces import codec_for
from marlspec.data.buffer import Buffer
from marlspec.data.errors import SpecError
from marlspec.data.values import MISSING
from marlspec.envs.buffered import BufferEnv, Runner, StandIn
from marlspec.envs.findings import Finding
from marlspec.envs.schema import Schema
from marlspec.envs.stepping import own_options
from marlspec.specs.base import Device
from marlspec.specs.interface import signature_of
from marlspec.specs.leaves.non_tensor import NonTensorSpec


class _Wishes(NamedTuple):
    groups: grouping.Rule
    roster: Any
    state: bool
    info: Any
    reset_options: Mapping[str, Any] | None
    kinds: grouping.Rule | None


class AdaptedEnv(BufferEnv):
    """What `from_pettingzoo` and `from_gymnasium` return.

    Attributes:
        unwrapped: The raw env, as it was given or made.
    """

    _has_root_infos = True
    """Whether the raw env may give infos that are no agent's."""

    def __init__(
        self,
        env: Any,
        driver: Driver,
        groups: grouping.Rule,
        roster: Any,
        state: bool,
        info: Any,
        device: Device | None,
        reset_options: Mapping[str, Any] | None = None,
        kinds: grouping.Rule | None = None,
    ) -> None:
        super().__init__((), device)
        self.unwrapped = env
        self._wishes = _Wishes(groups, roster, state, info, reset_options, kinds)
        self._driver = driver
        self._turn_based = not isinstance(driver, ParallelDriver)
        """Whether an agent may be present and not act."""
        self._infos_by_agent: Callable[[Any], Mapping[Any, Any]] = dict
        """From the infos as the raw env gives them. It doesn't refer to that env."""
        self._writer = ValueWriter()
        self._seeds: np.random.Generator | None = None
        # With a number as the roster, the first episode's seed decides which kinds there are.
        self._specs_follow_seed = isinstance(roster, Integral)
        self._layout_seed = 0 if self._specs_follow_seed else None
        self._next_seed: int | None = None
        self._needs_seeds = self._specs_follow_seed
        """Whether an unseeded reset gets a fresh seed, as `None` would fail or go on from ours."""
        self._closed = False
        self._lay_out()

    @property
    def occupants(self) -> dict[str, list[Any]]:
        return {
            name: [slot.agent if slot.present or slot.leaving else None for slot in slots]
            for name, slots in self._slots.items()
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
        seed = self._layout_seed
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
                    "the adapter resets the env once, with a seed, to learn its layout; "
                    "if a PettingZoo env needs options for that, pass reset_options="
                )
            raise
        has_reward_spaces = callable(getattr(self.unwrapped, "reward_space", None))
        self._table = AgentTable(
            self.unwrapped, self._wishes.roster, first.present, has_reward_spaces
        )
        return first

    def _lay_out(self) -> None:
        """Resets the env once to see its masks, infos and kinds, and builds all from that."""
        groups, roster, state, info, *_ = self._wishes
        first = self._probe()
        slots = self._table.slots
        masked = any(slot.codecs.sees_mask for slot in slots) or self._shows_masks(first)
        built: dict[Hashable, Any] = {}
        specs = {}
        given = {agent: first.infos.get(agent) for agent in first.present}
        for slot, own in zip(slots, infos.info_specs(info, given, [slot.name for slot in slots])):
            kind = slot.codecs.kind, slot.reward_shape, None if own is None else signature_of(own)
            if kind not in built:
                built[kind] = agent_spec(
                    slot.codecs, own, masked, roster is not None, slot.reward_shape
                )
            specs[slot.name] = built[kind]
        self.groups, self.kinds = grouping.sort_agents(groups, self._wishes.kinds, specs)
        self._slots = place_in_groups(slots, self.groups)
        self._samplers = {}
        for name, members in self._slots.items():
            for position, slot in enumerate(members):
                codec = slot.codecs.action
                for i, sampler in codec.samplers.items():
                    self._samplers[(name, "action", *codec.leaves[i][0]), position] = sampler
        roles = env_specs(self._slots, specs)
        state_codec = codec_for(state_space_of(self.unwrapped)) if state else None
        if state_codec is not None:
            roles["observation"]["state"] = state_codec.spec
        if info is True and self._has_root_infos:
            if "info" in self.groups:
                raise SpecError(
                    "a group can't be named 'info' with info=True: give it another name"
                )
            roles["observation"]["info"] = NonTensorSpec(())
        for role, entries in roles.items():
            self._specs.set(role, entries)
        self._game = Game(
            self.unwrapped,
            self._driver,
            self._table,
            self._writer,
            self._slots,
            masked=masked,
            keeps_all_infos=info is True,
            state_codec=state_codec,
        )
        served = self._schema
        self._use(served, Buffer(served.layout))

    def _use(self, served: Schema, buffer: Buffer) -> None:
        super()._use(served, buffer)
        self._game.use(served, buffer)
        self._batch = Batch([self._game], served, buffer)

    def _runner_for(self, envs: Sequence[Any], served: Schema, buffer: Buffer) -> Runner:
        return _BatchRunner(envs, served, buffer)

    def _stand_in_maker(self) -> Callable[[], StandIn]:
        if self._table.has_open_slots:
            raise SpecError("expected an env whose agents have fixed places, found one with slots")
        if self._wishes.state:
            raise SpecError("expected an env without state=True, as only the raw env has the state")
        served = self._served
        plan = Blueprint(
            served.specs,
            served.groups,
            self.kinds if self._schema.names else None,
            self._samplers,
            {slot.name: slot.codecs.spaces for slot in self._table.slots},
            masked=bool(served.mask_of),
            keeps_all_infos=self._wishes.info is True,
            all_act=type(self._driver) is ParallelDriver,
            infos_by_agent=self._infos_by_agent,
        )
        return partial(AdaptedStandIn, plan)

    def _shows_masks(self, first: RawStep) -> bool:
        """Whether the first reset has masks that the spaces don't declare."""
        everyone = (slot.codecs for slot in self._table.slots if slot.codecs.takes_masks)
        kinds = {codecs.kind: codecs for codecs in everyone}.values()
        return any(
            infos.lookup(first.infos, (agent, "action_mask")) is not MISSING
            or any(codecs.wraps(first.observations.get(agent)) for codecs in kinds)
            for agent in first.present
        )

    # Running

    def _set_seed(self, seed: int) -> None:
        self._next_seed = seed
        if self._specs_follow_seed and seed != self._layout_seed:
            self._layout_seed = seed
            self._lay_out()

    def _own_state(self) -> dict[str, Any]:
        seeds = None if self._seeds is None else self._seeds.bit_generator.state
        return {"seeds": seeds, "next_seed": self._next_seed}

    def _load_own(self, state: dict[str, Any]) -> None:
        self._seeds, self._next_seed = None, state["next_seed"]
        if state["seeds"] is not None:
            self._seeds = np.random.default_rng()
            self._seeds.bit_generator.state = state["seeds"]

    def _restart(self, which: np.ndarray | None, options: Any, given: Sequence[int] = ()) -> None:
        self._batch.reset([0], lambda _: self._start(options))
        self._running = True

    def _start(self, options: Any) -> RawStep:
        """Resets the raw env with its next seed."""
        seed, self._next_seed = self._next_seed, None
        if seed is not None:
            self._seeds = np.random.default_rng([abs(seed), 2 if seed < 0 else 1])
        elif self._seeds is not None:
            # Some envs reseed from the system on an unseeded reset, and would never repeat.
            seed = int(self._seeds.integers(2**31))
        elif self._needs_seeds:
            seed = _fresh_seed()
        self._running = self._specs_follow_seed = self._closed = False
        first = self._game.reset(seed, self._options(options))
        if self._seeds is None and self._layout_seed is not None:
            # An env that draws its kinds fits its slots only in the episode that they are from.
            seed, self._layout_seed = self._layout_seed, None
            if not self._table.has_room_for(first.present):
                first = self._game.reset(seed, self._options(options))
        return first

    def _options(self, own: Any) -> Any:
        """A reset's own options, or a copy of the default, as an env may take entries out."""
        default = self._wishes.reset_options
        return dict(default) if own is None and default is not None else own

    def _advance(self, which: np.ndarray | None = None) -> None:
        actions = self._batch.actions([0])
        # If the env or a conversion raises, the buffer is no longer the env's state.
        self._running = False
        self._batch.step([0], actions)
        self._running = True

    def _report_to(self, findings: list[Finding] | None) -> None:
        self._writer.findings = findings

    def _pin_specs(self) -> None:
        self._specs_follow_seed = False


class _BatchRunner:
    """The envs of a vector's shard as one `Batch`, each in its part of the vector's buffer."""

    def __init__(self, envs: Sequence[AdaptedEnv], served: Schema, buffer: Buffer) -> None:
        for env, part in zip(envs, buffer.parts):
            env._use(served, part)
        self._envs, self._batch = envs, Batch([env._game for env in envs], served, buffer)

    @property
    def at(self) -> int:
        return self._batch.at

    def report_to(self, i: int, findings: list[Finding] | None) -> None:
        self._envs[i]._report_to(findings)

    def reset(self, envs: Sequence[int], options: Any, given: Sequence[int]) -> None:
        self._batch.reset(envs, lambda i: self._envs[i]._start(own_options(options)))
        for i in envs:
            self._envs[i]._running = True

    def step(self, envs: Sequence[int], given: Sequence[int], written: Sequence[int]) -> None:
        self._batch.step(envs, self._batch.actions(envs))


def _fresh_seed() -> int:
    """A seed from the system's entropy, so that two unseeded envs differ."""
    return int(np.random.default_rng().integers(2**31))
