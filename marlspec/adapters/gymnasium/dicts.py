"""A Gymnasium env that speaks in dicts by agent id, as RLlib's do, and its driver."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from marlspec.adapters.agents.drivers import EVERYONE, RawStep, flags_for_all
from marlspec.adapters.gymnasium.base import (
    GymnasiumTeam,
    attribute_of,
    idle_action,
    infos_for_each,
    innermost,
)
from marlspec.adapters.gymnasium.tuples import speaks_in_tuples
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import SpecError, show_id, show_some
from marlspec.data.values import describe

_SPACES = ("observation_space", "action_space")


def speaks_in_dicts(env: Any) -> bool:
    """Whether an env names its agents, and has spaces by those names."""
    if speaks_in_tuples(env):
        return _shares_one_space(env)
    has_methods = all(callable(attribute_of(env, f"get_{name}")) for name in _SPACES)
    has_dicts = any(_listed_spaces(env, name) for name in _SPACES)
    return (has_methods or has_dicts or bool(_common_keys(env))) and bool(_agents_of(env))


class DictTeam(GymnasiumTeam):
    """The agents of such an env, and their spaces."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.possible_agents = _agents_of(env)
        self.infos_by_agent = partial(_infos, set(self.possible_agents))

    def observation_space(self, agent: Any) -> Any:
        return self._space("observation_space", agent)

    def action_space(self, agent: Any) -> Any:
        return self._space("action_space", agent)

    def _space(self, name: str, agent: Any) -> Any:
        """Raises `LookupError` if the agent has none."""
        whole: Any = getattr(self.env, name, None)
        has_a_part = isinstance(whole, spaces.Dict) and agent in whole.spaces
        if has_a_part and whole is not getattr(innermost(self.env), name, None):
            space = whole[agent]  # A wrapper's, which the inner env's tables don't know of.
        elif listed := _listed_spaces(self.env, name):
            space = listed[agent]
        elif callable(method := attribute_of(self.env, f"get_{name}")):
            space = method(agent)
        else:
            space = whole[agent] if has_a_part else None
        if space is None:
            raise LookupError(agent)
        return space


class DictDriver:
    """Those who get an observation, and haven't finished, act next.

    An agent is present from its first observation or reward until its own true flag or that of
    `EVERYONE`, and doesn't come back. The env's own `agents` isn't read, as it may never change.
    """

    def __init__(self, team: DictTeam) -> None:
        self._team = team
        self._agents = set(team.possible_agents)
        self._present: list[Any] = []
        self._acting: list[Any] = []
        self._gone: set[Any] = set()
        self._steps = 0
        self._wants_all_actions = bool(_common_keys(team.env))
        """As an env with two `Dict`s does, until it shows RLlib's protocol by naming `EVERYONE`."""
        self._onlookers: list[Any] = []
        """Those who have finished, and whom the latest step observed all the same."""

    def reset(self, seed: int | None, options: Any) -> RawStep:
        observations, info = self._team.raw_reset(seed, options)
        self._gone, self._steps, self._onlookers = set(), 0, []
        self._check_observations(observations)
        if not observations:
            raise SpecError(
                "expected an observation for an agent who acts first, found none after the "
                "env's reset()"
            )
        self._present = self._acting = first = list(observations)
        return RawStep(observations, self._infos(info), {}, {}, {}, first, first, is_first=True)

    def step(self, actions: dict[Any, Any]) -> RawStep:
        if self._wants_all_actions:
            actions = actions | {
                a: idle_action(self._team.action_space(a)) for a in self._onlookers
            }
        observations, reward, terminated, truncated, info = self._team.raw_step(actions)
        self._steps += 1
        self._check_observations(observations)
        terminations = self._by_agent(terminated, "terminated flag")
        truncations = self._by_agent(truncated, "truncated flag")
        rewards = self._by_agent(reward, "reward")
        rewards = {agent: own for agent, own in rewards.items() if own is not None}
        if EVERYONE in terminations or EVERYONE in truncations:
            self._wants_all_actions = False

        def finished(agent: Any) -> Any:
            return terminations.get(agent) or truncations.get(agent)

        named = dict.fromkeys([*self._present, *observations, *rewards])
        here = [agent for agent in named if agent not in self._gone and agent != EVERYONE]
        if rewards.keys() == {EVERYONE}:
            rewards = dict.fromkeys(here, rewards[EVERYONE])
        if finished(EVERYONE):
            terminations, truncations = flags_for_all(here, terminations, truncations)
        else:
            for agent in self._gone:
                if agent in observations and agent in terminations and not finished(agent):
                    raise SpecError(
                        f"{self._when()}: expected agent {show_id(agent)} to stay finished, found "
                        "an observation and false flags for it: give one who comes back a new id"
                    )

        left = [agent for agent in here if finished(agent)]
        self._gone.update(left)
        present = [agent for agent in here if agent not in self._gone]
        acting = [agent for agent in observations if agent not in self._gone]
        self._onlookers = [agent for agent in observations if agent in self._gone]
        steady = not left and present == self._present and acting == self._acting
        self._present, self._acting = present, acting
        # A flag for one who isn't there says nothing.
        flags = [{agent: own.get(agent) for agent in left} for own in (terminations, truncations)]
        tables = observations, self._infos(info), rewards, flags[0], flags[1]
        return RawStep(*tables, present, acting, left, steady)

    def _check_observations(self, observations: Any) -> None:
        if not isinstance(observations, dict | Mapping):
            raise SpecError(
                f"{self._when()}: expected a dict of observations by agent, "
                f"found {describe(observations)}"
            )
        self._refuse_strangers(observations.keys() - self._agents, "observation")

    def _by_agent(self, given: Any, noun: str) -> Mapping[Any, Any]:
        """Rewards or flags as a dict, in which one for all is under `EVERYONE`."""
        if isinstance(given, dict | Mapping):
            strangers = given.keys() - self._agents - {EVERYONE}
            self._refuse_strangers({agent for agent in strangers if np.any(given[agent])}, noun)
            if strangers:  # A false flag, or no reward, says nothing.
                return {agent: own for agent, own in given.items() if agent not in strangers}
            return given
        array = as_numbers(given)
        if array is None or array.size != 1:
            found = describe(given) if array is None else f"shape {array.shape}"
            raise SpecError(
                f"{self._when()}: expected one {noun} for all, or a dict of them by agent, "
                f"found {found}"
            )
        return {EVERYONE: array.item()}

    def _refuse_strangers(self, strangers: set[Any], noun: str) -> None:
        if strangers:
            raise SpecError(
                f"{self._when()}: expected {noun}s for the agents that the env lists and has "
                f"spaces for ({show_some(self._team.possible_agents, 10)}), "
                f"found one for agent {show_id(min(strangers, key=repr))}"
            )

    def _infos(self, info: Any) -> Mapping[Any, Any]:
        if not isinstance(info, dict | Mapping):
            raise SpecError(f"{self._when()}: expected a dict as the info, found {describe(info)}")
        return self._team.infos_by_agent(info) if info else info

    def _when(self) -> str:
        return f"in step {self._steps} of the episode" if self._steps else "after the env's reset()"


def _infos(agents: set[Any], info: Mapping[Any, Any]) -> dict[Any, Any]:
    """Each agent's info. An `"action_mask"` beside the agents' entries is by agent, or for all."""
    masks = info.get("action_mask")
    if isinstance(masks, Mapping) and masks.keys() <= agents:
        return infos_for_each({**info, "action_mask": None}, agents, masks)
    return infos_for_each(info, agents, {})


def _shares_one_space(env: Any) -> bool:
    """Whether RLlib's method says that the env's whole observation space is each agent's."""
    try:
        first = attribute_of(env, "get_observation_space")(_agents_of(env)[0])
    except (TypeError, LookupError):
        return False
    return first is env.observation_space


def _agents_of(env: Any) -> list[Any]:
    """The ids, in an order that is the same in every process."""
    listed, agents, ids = (
        attribute_of(env, name) for name in ("possible_agents", "agents", "_agent_ids")
    )
    if listed is not None and len(listed):
        # RLlib's base class fills both lists from the set, in the order of its hashes.
        is_from_set = isinstance(ids, set) and listed is not agents and list(listed) == list(ids)
        return _in_order(ids if is_from_set else listed)
    keys = [key for name in _SPACES for key in _listed_spaces(env, name)]
    for found in dict.fromkeys(keys), _common_keys(env), ids, agents:
        if isinstance(found, dict | list | tuple | set | frozenset) and found:
            return _in_order(found)
    return []


def _in_order(agents: Any) -> list[Any]:
    if not isinstance(agents, set | frozenset):
        return list(agents)
    try:
        return sorted(agents)
    except TypeError:
        return sorted(agents, key=repr)


def _listed_spaces(env: Any, name: str) -> Mapping[Any, Any]:
    """The env's `observation_spaces` or `action_spaces`; empty if that is no dict."""
    listed = attribute_of(env, f"{name}s")
    return listed if isinstance(listed, Mapping) else {}


def _common_keys(env: Any) -> list[Any]:
    """The keys of the env's two spaces, if they are `Dict`s with the same keys."""
    observations, actions = (getattr(env, name, None) for name in _SPACES)
    if not (isinstance(observations, spaces.Dict) and isinstance(actions, spaces.Dict)):
        return []
    return list(observations.spaces) if set(observations.spaces) == set(actions.spaces) else []
