"""Small envs for the command line, which finds this module in its working directory."""

import atexit
import os
from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Team(ParallelEnv):
    """Agent number i earns i + 1 in each of 4 steps. The scout alone has a growing track."""

    metadata: ClassVar = {"name": "team"}

    def __init__(self, names=("scout", "tank"), width=3, fault=None):
        self.possible_agents, self.width, self.fault = list(names), width, fault

    def observation_space(self, agent):
        if agent != self.possible_agents[0]:
            return spaces.Dict(eye=spaces.Box(0, 9, (self.width,)))
        track = spaces.Sequence(spaces.Discrete(7))
        return spaces.Dict({"eye": spaces.Box(0, 9, (2,)), "[b]track": track})

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        if self.fault == "raise":
            raise ZeroDivisionError("first line\nsecond [red]line")
        agents, over = self.agents, self.time == 4
        self.agents = [] if over else agents
        rewards = {agent: i + 1 for i, agent in enumerate(agents)}
        ended, cut = dict.fromkeys(agents, over), dict.fromkeys(agents, False)
        return self._observe(), rewards, ended, cut, {agent: {} for agent in agents}

    def _observe(self):
        scout, *others = self.possible_agents
        level = 11 if self.fault == "bounds" and self.time == 2 else 1
        eye = np.full(self.width, level, "float64" if self.fault == "dtype" else "float32")
        seen = {"eye": np.ones(2, "float32"), "[b]track": (1,) * self.time}
        return {scout: seen} | {agent: {"eye": eye} for agent in others}


class Relay(ParallelEnv):
    """No `possible_agents`. Runner i joins in step 2i, leaves in step 2i + 2, and earns 10**i."""

    metadata: ClassVar = {"name": "relay"}

    def observation_space(self, agent):
        return spaces.Discrete(1)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.time = [0], 0
        return {0: 0}, {0: {}}

    def step(self, actions):
        self.time += 1
        before = self.agents
        self.agents = [self.time // 2] if self.time < 6 else []
        everyone = dict.fromkeys(before + self.agents, 0)
        rewards = everyone | {agent: 10**agent for agent in before}
        ended = {agent: agent not in self.agents for agent in everyone}
        return everyone, rewards, ended, dict.fromkeys(everyone, False), {a: {} for a in everyone}


def noisy():
    print("noise from Python")
    os.write(1, b"noise from C\n")
    atexit.register(print, "noise at exit")
    return Team()
