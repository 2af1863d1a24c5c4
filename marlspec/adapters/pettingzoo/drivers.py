"""PettingZoo's two APIs as one: a step takes actions and tells what happened."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from marlspec.adapters.pettingzoo.infos import remainder
from marlspec.data.errors import SpecError
from marlspec.data.values import describe, snapshot
from marlspec.envs.findings import show_id


class RawStep(NamedTuple):
    """The state of play after a reset or a step. The mappings are by agent id."""

    observations: Mapping[Any, Any]
    infos: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    terminations: Mapping[Any, Any]
    truncations: Mapping[Any, Any]
    present: Sequence[Any]
    acting: Sequence[Any]
    left: Sequence[Any] = ()
    """Who left in this step."""
    steady: bool = False
    """Whether the same agents are present and acting as before, and none has finished."""


class ParallelDriver:
    """All agents act in each step."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._present: list[Any] = []
        self._gone: set[Any] = set()

    def reset(self, seed: int | None, options: Any) -> RawStep:
        observations, infos = _dicts(self._env.reset(seed=seed, options=options), 2, "reset")
        self._present, self._gone = list(self._env.agents), set()
        return RawStep(observations, infos, {}, {}, {}, self._present, self._present)

    def step(self, actions: dict[Any, Any]) -> RawStep:
        results = _dicts(self._env.step(actions), 5, "step")
        observations, rewards, terminations, truncations, infos = results
        told = observations, infos, rewards, terminations, truncations
        before, agents = self._present, list(self._env.agents)
        if agents == before and not (any(terminations.values()) or any(truncations.values())):
            return RawStep(*told, before, before, (), True)

        def finished(agent: Any) -> Any:
            return terminations.get(agent) or truncations.get(agent)

        self._present = [agent for agent in agents if not finished(agent)]
        staying, known = set(self._present), {*before, *self._gone}
        left = [agent for agent in before if agent not in staying]
        # An agent can join and finish in one step.
        left += [agent for agent in observations if agent not in known and finished(agent)]
        self._gone.update(left)
        return RawStep(*told, self._present, self._present, left)


class TurnDriver:
    """One agent moves in each step. The `None` steps of finished agents are made here."""

    def __init__(self, env: Any, observe_idle: bool) -> None:
        self._env, self._observe_idle = env, observe_idle
        self._present: list[Any] = []
        self._gone: set[Any] = set()
        self._owed: dict[Any, Any] = {}

    def reset(self, seed: int | None, options: Any) -> RawStep:
        self._env.reset(seed=seed, options=options)
        self._present, self._gone = [], set()
        # What an agent holds at the start has no step of its own, so it goes into the first.
        self._owed = self._totals()
        return self._settle(self._owed)._replace(rewards={})

    def step(self, actions: dict[Any, Any]) -> RawStep:
        (action,) = actions.values()
        self._env.step(action)
        rewards = dict(self._env.rewards)
        for agent, reward in self._owed.items():
            rewards[agent] = rewards.get(agent, 0) + reward
        self._owed = {}
        return self._settle(rewards)

    def _totals(self) -> dict[Any, Any]:
        """What `last()` would give each agent as its reward."""
        return dict(getattr(self._env, "_cumulative_rewards", {}))

    def _settle(self, rewards: dict[Any, Any]) -> RawStep:
        """Sees finished agents out until it is a live one's turn.

        A finished agent leaves when its turn comes, since an env need not let it be observed
        before that.
        """
        env, gone = self._env, self._gone
        observations, infos = {}, dict(env.infos)
        terminations, truncations = dict(env.terminations), dict(env.truncations)
        gone -= {a for a in env.agents if not (terminations.get(a) or truncations.get(a))}
        left, idle_steps = [], 0
        while any(agent not in gone for agent in env.agents):
            agent = env.agent_selection
            if not (env.terminations[agent] or env.truncations[agent]):
                break
            if agent not in gone:
                observations[agent] = snapshot(env.observe(agent))
                infos[agent] = remainder(env.infos.get(agent), set())
                terminations[agent] = env.terminations[agent]
                truncations[agent] = env.truncations[agent]
                gone.add(agent)
                left.append(agent)
                idle_steps = 0
            elif (idle_steps := idle_steps + 1) > len(env.agents):
                raise SpecError(f"agent {show_id(agent)} has finished, but keeps getting the turn")
            # `env.rewards` may be stale after a None step, so go by what `last()` would give.
            before = self._totals()
            env.step(None)
            for other, total in self._totals().items():
                if other not in gone and total != before.get(other, 0):
                    rewards[other] = rewards.get(other, 0) + total - before.get(other, 0)
        present = [agent for agent in env.agents if agent not in gone]
        staying = {*present, *left}
        left += [agent for agent in self._present if agent not in staying]
        self._present = present
        acting = [env.agent_selection] if present else []
        for agent in present if self._observe_idle else ():
            if agent not in acting:
                observations[agent] = snapshot(env.observe(agent))
        observations.update((agent, env.observe(agent)) for agent in acting)
        # Infos are read last, as in `last()`: an env may put its mask there in `observe`.
        for agent in present:
            terminations[agent] = env.terminations.get(agent)
            truncations[agent] = env.truncations.get(agent)
            infos[agent] = env.infos.get(agent, {})
        return RawStep(
            observations, infos, rewards, terminations, truncations, present, acting, left
        )


def _dicts(result: Any, count: int, method: str) -> Any:
    if isinstance(result, tuple | list) and len(result) == count:
        for i, part in enumerate(result):
            if not isinstance(part, (dict, Mapping)):
                found = f"{describe(part)} as item {i}"
                break
        else:
            return result
    else:
        found = describe(result)
    raise SpecError(
        f"expected the env's {method}() to return {count} dicts by agent, found {found}"
    )
