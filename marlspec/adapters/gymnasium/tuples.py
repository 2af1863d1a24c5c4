"""A Gymnasium env with a space for each agent, behind PettingZoo's Parallel API."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from gymnasium import spaces

from marlspec.adapters.gymnasium.base import GymnasiumTeam, idle_action, infos_for_each
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import SpecError
from marlspec.data.values import describe


def speaks_in_tuples(env: Any) -> bool:
    """Whether both of an env's spaces are `Tuple`s."""
    both = getattr(env, "observation_space", None), getattr(env, "action_space", None)
    return all(isinstance(space, spaces.Tuple) for space in both)


class TupleTeam(GymnasiumTeam):
    """The agents are `"agent_0"` and so on. One is in the episode while its flags are false."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        observations, actions = env.observation_space, env.action_space
        if len(observations) != len(actions) or not len(actions):
            raise SpecError(
                "expected an observation space and an action space for each agent, found "
                f"{len(observations)} and {len(actions)}: a single-agent env's Tuples are no team"
            )
        self.possible_agents = [f"agent_{i}" for i in range(len(actions))]
        self.infos_by_agent = partial(_infos, self.possible_agents)
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> Any:
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> Any:
        return self.env.action_space[self.possible_agents.index(agent)]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        observations, info = self.raw_reset(seed, options)
        self.agents = list(self.possible_agents)
        return _each(self.agents, observations, "an observation"), self.infos_by_agent(info)

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        agents = self.possible_agents
        whole = (actions[a] if a in actions else idle_action(self.action_space(a)) for a in agents)
        observations, reward, *flags, info = self.raw_step(tuple(whole))
        terminated, truncated = (self._numbers(flag, "flag") for flag in flags)
        self.agents = [a for a in agents if not (terminated[a] or truncated[a])]
        seen = _each(agents, observations, "an observation")
        rewards = self._numbers(reward, "reward")
        if len(actions) < len(agents):
            involved = dict.fromkeys([*actions, *self.agents])
            seen, terminated, truncated = (
                {agent: values[agent] for agent in involved}
                for values in (seen, terminated, truncated)
            )
            shared = as_numbers(reward)
            if shared is not None and shared.size == 1:
                rewards = {agent: rewards[agent] for agent in involved}
        return seen, rewards, terminated, truncated, self.infos_by_agent(info)

    def _numbers(self, given: Any, noun: str) -> dict[str, Any]:
        array, count = as_numbers(given), len(self.possible_agents)
        if array is None or (array.size != 1 and array.shape not in ((count,), (count, 1))):
            found = describe(given) if array is None else f"shape {array.shape}"
            raise SpecError(
                f"expected one {noun} for all, or one for each of {count} agents, found {found}"
            )
        return dict(zip(self.possible_agents, array.ravel().tolist() * (count // array.size)))


def _infos(agents: list[str], info: Any) -> dict[str, Any]:
    """A Gymnasium env has one info, so each agent gets it, with its own part of the masks."""
    if not isinstance(info, Mapping):
        return _each(agents, info, "one info dict, or one")
    masks = {}
    if info.get("action_mask") is not None:
        masks = _each(agents, info["action_mask"], "an info['action_mask']")
    return infos_for_each(info, agents, masks)


def _each(agents: list[str], values: Any, noun: str) -> dict[str, Any]:
    is_row = isinstance(values, tuple | list) or getattr(values, "ndim", 0) > 0
    if not is_row or len(values) != len(agents):
        found = len(values) if is_row else describe(values)
        raise SpecError(f"expected {noun} for each of {len(agents)} agents, found {found}")
    return dict(zip(agents, values))
