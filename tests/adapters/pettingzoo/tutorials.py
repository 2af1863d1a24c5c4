"""The four envs that PettingZoo's tutorials build, retold with the habits that readers copy.

All make their spaces on demand. The two hand games seed their action spaces with a number that
only a seeded `reset` stores. The two chases draw from the global `random`, whatever the seed, and
give tuples as observations. The masked one declares neither its masks nor their dict, and its
first masks are lists.
"""

import random
from functools import cache

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from gymnasium.utils import seeding
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import AgentSelector

UNSEEN, ROUNDS = 3, 5


def score(mine, theirs):
    return [0, 1, -1][(mine - theirs) % 3]


class Hands:
    metadata = {"name": "hands", "render_modes": []}
    possible_agents = ["player_0", "player_1"]
    render_mode = None

    @cache  # noqa: B019
    def observation_space(self, agent):
        return Discrete(4)

    @cache  # noqa: B019
    def action_space(self, agent):
        return Discrete(3, seed=self.np_random_seed)

    def _begin(self, seed):
        if seed is not None:
            self.np_random, self.np_random_seed = seeding.np_random(seed)
        self.agents, self.rounds = self.possible_agents[:], 0

    def _each(self, value):
        return dict.fromkeys(self.agents, value)

    def _outcome(self, hands):
        """What each player sees and earns."""
        self.rounds += 1
        seen = dict(zip(self.agents, [hands[agent] for agent in reversed(self.agents)]))
        return seen, {agent: score(hands[agent], seen[agent]) for agent in self.agents}


class HandsInTurns(Hands, AECEnv):
    def reset(self, seed=None, options=None):
        self._begin(seed)
        self.rewards, self._cumulative_rewards = self._each(0), self._each(0)
        self.terminations, self.truncations = self._each(False), self._each(False)
        self.infos = {agent: {} for agent in self.agents}
        # A dict in place of the method of this name.
        self.state, self.seen = self._each(UNSEEN), self._each(UNSEEN)
        self.order = AgentSelector(self.agents)
        self.agent_selection = self.order.next()

    def observe(self, agent):
        return np.array(self.seen[agent])

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        self.state[mover], self._cumulative_rewards[mover] = action, 0
        if self.order.is_last():
            self.seen, self.rewards = self._outcome(self.state)
            self.truncations = self._each(self.rounds >= ROUNDS)
        else:
            self._clear_rewards()
        self.agent_selection = self.order.next()
        self._accumulate_rewards()


class HandsTogether(Hands, ParallelEnv):
    def reset(self, seed=None, options=None):
        self._begin(seed)
        self.state = self._each(np.int64(UNSEEN))
        return self.state, self._each({})

    def step(self, actions):
        self.state, rewards = self._outcome(actions)
        over = self.rounds >= ROUNDS
        told = self.state, rewards, self._each(False), self._each(over), self._each({})
        self.agents = [] if over else self.agents
        return told


MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
SIDE = 7


class Chase(ParallelEnv):
    metadata = {"name": "chase"}
    possible_agents = ["prisoner", "guard"]

    @cache  # noqa: B019
    def observation_space(self, agent):
        return MultiDiscrete([SIDE * SIDE] * 3)

    @cache  # noqa: B019
    def action_space(self, agent):
        return Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.at = {"prisoner": np.zeros(2, int), "guard": np.full(2, SIDE - 1)}
        self.door = np.array([random.randint(2, 5), random.randint(2, 5)])
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions):
        for agent in self.agents:
            self.at[agent] = (self.at[agent] + MOVES[actions[agent]]).clip(0, SIDE - 1)
        self.time += 1
        caught, free = ((self.at["prisoner"] == x).all() for x in (self.at["guard"], self.door))
        prize = -1 if caught else int(free)
        flags = [dict.fromkeys(self.agents, flag) for flag in (bool(prize), self.time > 20)]
        infos = {agent: {} for agent in self.agents}
        told = self._observations(), {"prisoner": prize, "guard": -prize}, *flags, infos
        self.agents = [] if prize or self.time > 20 else self.agents
        return told

    def _observations(self):
        cells = tuple(int(x + SIDE * y) for x, y in (*self.at.values(), self.door))
        return dict.fromkeys(self.agents, cells)


class MaskedChase(Chase):
    def step(self, actions):
        assert all(self._mask(agent)[action] for agent, action in actions.items())
        return super().step(actions)

    def _observations(self):
        seen = super()._observations()
        return {a: {"observation": seen[a], "action_mask": self._mask(a)} for a in seen}

    def _mask(self, agent):
        goals = self.at[agent] + MOVES
        legal = ((goals >= 0) & (goals < SIDE)).all(1)
        if agent == "guard":
            legal &= (goals != self.door).any(1)
        return legal.astype(np.int8) if self.time else legal.astype(int).tolist()
