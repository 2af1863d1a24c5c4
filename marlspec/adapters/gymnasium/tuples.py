"""A Gymnasium env with a space for each agent, behind PettingZoo's Parallel API."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from gymnasium import spaces

from marlspec.adapters.gymnasium.base import GymnasiumTeam, infos_for_each
from marlspec.adapters.spaces import codec_for
from marlspec.data.arrays import as_numbers, to_array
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
        pairs = zip(observations.spaces, actions.spaces)
        self._spaces: dict[str, tuple[spaces.Space[Any], spaces.Space[Any]]]
        self._spaces = dict(zip(self.possible_agents, pairs))
        self._latest_actions: dict[str, Any] = {}

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self._spaces[agent][1]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        observations, info = self.raw_reset(seed, options)
        self.agents = list(self.possible_agents)
        return _each(self.possible_agents, observations, "an observation"), self.infos_by_agent(
            info
        )

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        self._latest_actions |= actions
        everyone = (actions[a] if a in actions else self._idle(a) for a in self.possible_agents)
        observations, reward, *flags, info = self.raw_step(tuple(everyone))
        terminated, truncated = (self._numbers(flag, "flag") for flag in flags)
        self.agents = [a for a in self.possible_agents if not (terminated[a] or truncated[a])]
        by_agent = [
            _each(self.possible_agents, observations, "an observation"),
            terminated,
            truncated,
        ]
        if len(actions) < len(self.possible_agents):
            involved = dict.fromkeys([*actions, *self.agents])
            by_agent = [{agent: values[agent] for agent in involved} for values in by_agent]
        return (
            by_agent[0],
            self._numbers(reward, "reward"),
            *by_agent[1:],
            self.infos_by_agent(info),
        )

    def _idle(self, agent: str) -> Any:
        """The env takes a whole tuple, so one who has finished gets a first option, or about 0."""
        codec = codec_for(self.action_space(agent))
        if any(leaf.dtype is None for _, leaf in codec.leaves):
            return self._latest_actions[agent]
        return codec.join([to_array(leaf.project(leaf.zero())) for _, leaf in codec.leaves])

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
