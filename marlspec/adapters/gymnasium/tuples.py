"""A Gymnasium env with a space for each agent, behind PettingZoo's Parallel API."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marlspec.adapters.spaces import codec_for
from marlspec.data.arrays import as_numbers, to_array
from marlspec.data.errors import SpecError
from marlspec.data.values import describe


class TupleTeam(ParallelEnv):  # type: ignore[misc]
    """The agents are `"agent_0"` and so on. One is in the episode while its flags are false."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        observations, actions = env.observation_space, env.action_space
        if not (isinstance(observations, spaces.Tuple) and isinstance(actions, spaces.Tuple)):
            raise SpecError(
                "expected Tuple spaces with a part for each agent, found "
                f"{type(observations).__name__} observations and {type(actions).__name__} actions: "
                "this looks like a single-agent env; as a team of one, wrap its spaces and values "
                "in tuples"
            )
        if len(observations) != len(actions) or not len(actions):
            raise SpecError(
                "expected an observation space and an action space for each agent, found "
                f"{len(observations)} and {len(actions)}: a single-agent env's Tuples are no team"
            )
        self.env, self.metadata = env, env.metadata
        self.possible_agents = [f"agent_{i}" for i in range(len(actions))]
        self.agents: list[str] = []
        pairs = zip(observations.spaces, actions.spaces)
        self._spaces = dict(zip(self.possible_agents, pairs))
        self._latest_actions: dict[str, Any] = {}

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self._spaces[agent][1]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        observations, info = _results(self.env.reset(seed=seed, options=options), 2, "reset")
        self.agents = list(self.possible_agents)
        return self._each(observations, "an observation"), self._infos(info)

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        self._latest_actions |= actions
        everyone = (actions[a] if a in actions else self._idle(a) for a in self.possible_agents)
        observations, reward, *flags, info = _results(self.env.step(tuple(everyone)), 5, "step")
        terminated, truncated = (self._numbers(flag, "flag") for flag in flags)
        self.agents = [a for a in self.possible_agents if not (terminated[a] or truncated[a])]
        by_agent = [self._each(observations, "an observation"), terminated, truncated]
        if len(actions) < len(self.possible_agents):
            involved = dict.fromkeys([*actions, *self.agents])
            by_agent = [{agent: values[agent] for agent in involved} for values in by_agent]
        return by_agent[0], self._numbers(reward, "reward"), *by_agent[1:], self._infos(info)

    def render(self) -> Any:
        inner, mode = self.env.unwrapped, self.env.render_mode
        # lbforaging and rware keep the old `mode` argument, and without it always open a window.
        if mode == "rgb_array" and "mode" in inspect.signature(inner.render).parameters:
            return inner.render(mode=mode)  # type: ignore[call-arg]
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _idle(self, agent: str) -> Any:
        """The env takes a whole tuple, so one who has finished gets a first option, or about 0."""
        codec = codec_for(self.action_space(agent))
        if any(leaf.dtype is None for _, leaf in codec.leaves):
            return self._latest_actions[agent]
        return codec.join([to_array(leaf.project(leaf.zero())) for _, leaf in codec.leaves])

    def _each(self, values: Any, noun: str) -> dict[str, Any]:
        count = len(self.possible_agents)
        is_row = isinstance(values, tuple | list) or getattr(values, "ndim", 0) > 0
        if not is_row or len(values) != count:
            found = len(values) if is_row else describe(values)
            raise SpecError(f"expected {noun} for each of {count} agents, found {found}")
        return dict(zip(self.possible_agents, values))

    def _numbers(self, given: Any, noun: str) -> dict[str, Any]:
        array, count = as_numbers(given), len(self.possible_agents)
        if array is None or (array.size != 1 and array.shape not in ((count,), (count, 1))):
            found = describe(given) if array is None else f"shape {array.shape}"
            raise SpecError(
                f"expected one {noun} for all, or one for each of {count} agents, found {found}"
            )
        return dict(zip(self.possible_agents, array.ravel().tolist() * (count // array.size)))

    def _infos(self, info: Any) -> dict[str, Any]:
        """A Gymnasium env has one info, so each agent gets it, with its own part of the masks."""
        if not isinstance(info, Mapping):
            return self._each(info, "one info dict, or one")
        shared = {name: value for name, value in info.items() if name not in self._spaces}
        infos = {agent: shared.copy() for agent in self.possible_agents}
        if info.get("action_mask") is not None:
            for agent, mask in self._each(info["action_mask"], "an info['action_mask']").items():
                infos[agent]["action_mask"] = mask
        for agent in info.keys() & infos.keys():
            infos[agent] |= (
                info[agent] if isinstance(info[agent], Mapping) else {agent: info[agent]}
            )
        return infos


def _results(result: Any, count: int, method: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != count:
        found = len(result) if isinstance(result, tuple | list) else describe(result)
        raise SpecError(
            f"expected the env's {method}() to return {count} values as Gymnasium's do, "
            f"found {found}"
        )
    return result
