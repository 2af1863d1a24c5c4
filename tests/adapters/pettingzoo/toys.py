"""Small PettingZoo envs that follow a script, and insist on actions that their spaces contain."""

from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import AECEnv, ParallelEnv


def box(*shape, low=0, high=9):
    return spaces.Box(low, high, shape, np.float32)


@dataclass
class Role:
    """An agent's spaces, and the steps in which it joins and leaves."""

    sees: Space = field(default_factory=lambda: box(2))
    does: Space = field(default_factory=lambda: spaces.Discrete(3))
    joins: int = 0
    leaves: int = 10**6
    cut_off: bool = False


def random_mask(space, rng):
    """A mask in Gymnasium's form that leaves something legal."""
    match space:
        case spaces.Discrete():
            mask = rng.integers(2, size=space.n, dtype=np.int8)
            mask[rng.integers(space.n)] = 1
            return mask
        case spaces.MultiDiscrete():
            return tuple(random_mask(part, rng) for part in space)
        case spaces.MultiBinary():
            return rng.integers(3, size=space.shape, dtype=np.int8)
        case spaces.Tuple():
            return tuple(random_mask(part, rng) for part in space)
        case spaces.Dict():
            return {key: random_mask(part, rng) for key, part in space.items()}
        case spaces.Sequence():
            return None, random_mask(space.feature_space, rng)
    return None


def is_legal(space, mask, action):
    match space:
        case _ if mask is None:
            return True
        case spaces.Discrete():
            return bool(mask[action - space.start])
        case spaces.MultiBinary():
            return ((mask == 2) | (mask == action)).all()
        case spaces.Dict():
            return all(is_legal(part, mask[key], action[key]) for key, part in space.items())
        case spaces.Sequence():
            return all(is_legal(space.feature_space, mask[1], item) for item in action)
    return all(map(is_legal, space, mask, action))


class Script:
    """What both toys share. Values depend only on the seed, the step and the agent.

    `masks` is `None`, `"observation"` or `"info"`. `see`, `pay` and `tell` take the step and the
    agent (and `see` the honest observation), and give its observation, reward and info.
    """

    metadata = {"name": "toy"}

    def __init__(self, *roles, ids=None, length=6, masks=None, listed=True, **hooks):
        roles = roles or (Role(), Role())
        self.roles = dict(zip(ids or [f"a_{i}" for i in range(len(roles))], deepcopy(roles)))
        self.length, self.masks, self.hooks = length, masks, hooks
        self.received, self.resets, self.closed = [], [], 0
        if listed:
            self.possible_agents = list(self.roles)

    def action_space(self, agent):
        return self.roles[agent].does

    def observation_space(self, agent):
        role = self.roles[agent]
        if not self._sees_mask(agent):
            return role.sees
        return spaces.Dict(observation=role.sees, action_mask=spaces.MultiBinary(int(role.does.n)))

    def close(self):
        self.closed += 1

    def _begin(self, seed, options):
        self.resets.append((seed, options))
        self.seed, self.time = seed or 0, 0
        self.agents = self._joining()

    def _joining(self):
        return [agent for agent, role in self.roles.items() if role.joins == self.time]

    def _sees_mask(self, agent):
        return self.masks == "observation" and isinstance(self.action_space(agent), spaces.Discrete)

    def _rng(self, agent):
        return np.random.default_rng([self.seed, self.time, list(self.roles).index(agent)])

    def _mask(self, agent):
        given = self.masks == "info" or self._sees_mask(agent)
        return random_mask(self.action_space(agent), self._rng(agent)) if given else None

    def _observation(self, agent):
        space = self.roles[agent].sees
        space.seed(int(self._rng(agent).integers(2**31)))
        value = space.sample()
        if self._sees_mask(agent):
            value = {"observation": value, "action_mask": self._mask(agent)}
        return self.hooks["see"](self.time, agent, value) if "see" in self.hooks else value

    def _reward(self, agent):
        if "pay" in self.hooks:
            return self.hooks["pay"](self.time, agent)
        return int(self._rng(agent).integers(-5, 6))

    def _info(self, agent):
        info = {"action_mask": self._mask(agent)} if self.masks == "info" else {}
        return info | (self.hooks["tell"](self.time, agent) if "tell" in self.hooks else {})

    def _flags(self, agent):
        role = self.roles[agent]
        leaves = self.time >= role.leaves
        return leaves and not role.cut_off, role.cut_off if leaves else self.time >= self.length

    def _take(self, actions):
        for agent, action in actions.items():
            space = self.action_space(agent)
            assert space.contains(action), (agent, action)
            assert "see" in self.hooks or is_legal(space, self._mask(agent), action)
        self.received.append(actions)
        self.time += 1


class Together(Script, ParallelEnv):
    """`edit` may change the five dicts of a step."""

    def reset(self, seed=None, options=None):
        self._begin(seed, options)
        return self._each(self._observation), self._each(self._info)

    def step(self, actions):
        assert list(actions) == self.agents
        self._take(actions)
        self.agents += self._joining()
        flags = self._each(self._flags)
        ends = [{agent: pair[i] for agent, pair in flags.items()} for i in (0, 1)]
        told = (
            self._each(self._observation),
            self._each(self._reward),
            *ends,
            self._each(self._info),
        )
        self.agents[:] = [agent for agent in self.agents if not any(flags[agent])]
        if "edit" in self.hooks:
            self.hooks["edit"](self.time, *told)
        return told

    def _each(self, value_of):
        return {agent: value_of(agent) for agent in self.agents}


class InTurns(Script, AECEnv):
    """With `patient`, a finished agent waits for its turn. Only `open_eyed` ones observe idly."""

    def reset(self, seed=None, options=None):
        self._begin(seed, options)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: self._info(agent) for agent in self.agents}
        self.agent_selection = self._last = self.agents[0]

    def observe(self, agent):
        assert agent == self.agent_selection or self.hooks.get("open_eyed"), "not its turn"
        return self._observation(agent)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            assert action is None
            self.agents.remove(mover)
            # The others' rewards go stale, as they do in some real envs.
            tables = self.rewards, self.terminations, self.truncations, self.infos
            for table in (*tables, self._cumulative_rewards):
                del table[mover]
        else:
            self._take({mover: action})
            self._last = mover
            self.agents += self._joining()
            self._cumulative_rewards |= dict.fromkeys([mover, *self._joining()], 0)
            for agent in self.agents:
                self.rewards[agent], self.infos[agent] = self._reward(agent), self._info(agent)
                if not (self.terminations.get(agent) or self.truncations.get(agent)):
                    self.terminations[agent], self.truncations[agent] = self._flags(agent)
            self._accumulate_rewards()
        order = list(self.roles)
        start = order.index(self._last) + 1
        queue = [agent for agent in order[start:] + order[:start] if agent in self.agents]
        finished = [agent for agent in queue if self.terminations[agent] or self.truncations[agent]]
        queue = queue if self.hooks.get("patient") else finished + queue
        self.agent_selection = queue[0] if queue else None


BOTH_FORMS = [Together, InTurns]
