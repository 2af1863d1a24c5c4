"""An adapted env without its raw env, for a deployed policy: the caller brings the observations."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from marlspec.adapters.agents.batch import Batch
from marlspec.adapters.agents.drivers import RawStep
from marlspec.adapters.agents.game import Game
from marlspec.adapters.agents.table import AgentTable, place_in_groups
from marlspec.adapters.agents.value_writer import ValueWriter
from marlspec.data.buffer import Buffer
from marlspec.data.errors import SpecError, show_id, show_some
from marlspec.data.steps import Step
from marlspec.data.values import describe
from marlspec.envs.buffered import StandIn
from marlspec.envs.sampling import Samplers
from marlspec.envs.schema import Schema
from marlspec.specs.composite import CompositeSpec


class Blueprint(NamedTuple):
    """All that the adapter has learnt from a raw env. It answers an `AgentTable` in its place.

    Attributes:
        spaces: Each agent's observation space and action space.
        all_act: Whether everyone who is present acts in each step.
        infos_by_agent: Each agent's info, from what the raw env gives as its infos.
    """

    specs: CompositeSpec
    groups: dict[str, list[Hashable]]
    kinds: dict[str, list[Hashable]] | None
    samplers: Samplers
    spaces: dict[Hashable, tuple[Any, Any]]
    masked: bool
    keeps_all_infos: bool
    all_act: bool
    infos_by_agent: Callable[[Any], Mapping[Any, Any]]

    def observation_space(self, agent: Hashable) -> Any:
        return self.spaces[agent][0]

    def action_space(self, agent: Hashable) -> Any:
        return self.spaces[agent][1]


class AdaptedStandIn(StandIn):
    """It admits, checks and converts as the adapter does, with the same `Game` and `Batch`."""

    def __init__(self, plan: Blueprint) -> None:
        super().__init__((), plan.specs.device)
        self._plan, self._samplers = plan, plan.samplers
        self.groups, self.kinds = plan.groups, plan.kinds
        self._take_specs(plan.specs.clone())
        self._table = AgentTable(plan, list(plan.spaces), (), False)
        slots = place_in_groups(self._table.slots, plan.groups)
        options = {"masked": plan.masked, "keeps_all_infos": plan.keeps_all_infos}
        self._driver = _Told()
        self._game = Game(
            plan, self._driver, self._table, ValueWriter(), slots, state_codec=None, **options
        )
        self._present: Sequence[Hashable] = ()
        self._gone: set[Hashable] = set()
        self._use(self._schema, Buffer(self._schema.layout))

    def _use(self, served: Schema, buffer: Buffer) -> None:
        super()._use(served, buffer)
        self._game.use(served, buffer)
        self._batch = Batch([self._game], served, buffer)

    def _see(
        self,
        observations: Mapping[Hashable, Any],
        infos: Mapping[Hashable, Any] | None,
        acting: Iterable[Hashable] | None,
        *,
        is_first: bool,
    ) -> Step:
        movers = self._checked(observations, infos, acting)
        present = movers if self._plan.all_act else list(self._plan.spaces)
        staying = set(present)
        if acting is None and not is_first and self._gone & staying:
            raise SpecError(
                f"{show_some([agent for agent in movers if agent in self._gone])} comes back, "
                "which starts a new life, as the policy was trained in a Parallel env: pass "
                "acting=raw.agents if it is one; to play by turns, train in the turn-based form"
            )
        left = [] if is_first else [agent for agent in self._present if agent not in staying]
        seen = {agent: observations[agent] for agent in (*present, *left) if agent in observations}
        ended = dict.fromkeys(left, True)
        infos = self._infos(infos, {agent: observations[agent] for agent in movers})
        self._driver.raw_step = RawStep(seen, infos, {}, ended, {}, present, movers, left)
        if is_first:
            if not movers:
                raise SpecError("expected an agent who acts at an episode's start, found none")
            self._batch.reset([0], lambda _: self._game.reset(None, None))
        else:
            self._batch.step([0], {0: {}})
        self._present = present
        self._gone = set() if is_first else self._gone.union(left)
        self._edits()
        return self._result(self._served.at_step, anew=is_first)

    def _raw_actions(self, now: Step) -> dict[Hashable, Any]:
        if not self._present:
            return {}
        self._take_step(now, self._edits(), None)
        return self._batch.actions([0])[0]

    def _checked(self, observations: Any, infos: Any, acting: Any) -> list[Hashable]:
        """Those who act."""
        for name, given in {"observations": observations, "infos": infos}.items():
            if not isinstance(given, Mapping) and (given is not None or name == "observations"):
                raise TypeError(f"expected a dict by agent as {name}, found {describe(given)}")
        if isinstance(acting, str):
            raise TypeError(f"expected a list of ids as acting, found {acting!r}")
        movers = list(observations if acting is None else acting)
        for agent in (*observations, *movers):
            if agent not in self._plan.spaces:
                known = show_some(list(self._plan.spaces), 10)
                raise SpecError(f"unknown agent {show_id(agent)}; the agents are {known}")
            if agent not in observations:
                problem = "expected one for an agent who acts, found it missing"
                raise SpecError(f"agent {show_id(agent)}, key 'observation': {problem}")
        return movers

    def _infos(self, infos: Any, movers: Mapping[Hashable, Any]) -> Mapping[Any, Any]:
        """The infos by agent. They may be left out only if the `movers` took nothing from them."""
        by_agent = self._plan.infos_by_agent(infos) if infos else {}
        if infos and "action_mask" not in by_agent:
            return by_agent
        required = {"action_mask", "info"}
        if infos == {}:
            # Many envs have no entries to tell at a reset, and the data has flags for that.
            required = {"action_mask"}
        for kind in self._game.kind_writers:
            for slot in (slot for slot in kind.slots if slot.name in movers):
                needed = {key[0] for key in kind.targets} & required
                if slot.codecs.sees_mask or slot.codecs.wraps(movers[slot.name]):
                    needed.discard("action_mask")
                if needed:
                    found = "one agent's info" if infos else "no infos"
                    raise SpecError(
                        f"agent {show_id(slot.name)}, key {min(needed)!r}: expected it in the "
                        f"infos, as in training, found {found}: pass the raw env's infos, by "
                        "agent, with an empty dict for an agent who has none"
                    )
        return by_agent

    def _restart(self, which: np.ndarray | None, options: Any, given: Sequence[int] = ()) -> None:
        """`_see` has filled the buffer."""
        self._running = True

    def _advance(self, which: np.ndarray | None = None) -> None:
        """The caller steps the raw env."""

    def _set_seed(self, seed: int) -> None:
        """It draws nothing."""


class _Told:
    """A driver that reports what it was told."""

    raw_step: RawStep

    def reset(self, seed: int | None, options: Any) -> RawStep:
        return self.raw_step

    def step(self, actions: dict[Any, Any]) -> RawStep:
        return self.raw_step
