"""Small envs for the command line, which finds this module in its working directory."""

import atexit
import os
import sys
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marlspec as ms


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
        if self.fault == "exit":
            sys.exit(1)
        if self.fault == "pipe":
            raise BrokenPipeError("the game's server has gone")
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


class Leaving(Team):
    """The scout leaves after its first step."""

    def step(self, actions):
        seen, rewards, ended, cut, infos = super().step(actions)
        if self.time == 1:
            ended["scout"], self.agents = True, ["tank"]
        return {agent: seen[agent] for agent in ended}, rewards, ended, cut, infos


class Pension(ms.Transform):
    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set(("agents", "reward"), torch.tensor([[1.0], [2.0]]))


def pensioned():
    """A transform fills the scout's place with 1 in each step all the same."""
    return ms.TransformedEnv(ms.from_pettingzoo(Leaving), Pension())


class Picky(Team):
    def reset(self, seed=None, options=None):
        self.width = options["width"]
        return super().reset(seed)


class Film(Team):
    """Its picture gets brighter with each step, in an array that it reuses."""

    def __init__(self, render_mode=None, grows=False):
        super().__init__()
        self.render_mode, self.grows = render_mode, grows
        self.canvas = np.zeros((15, 21, 3), "uint8")

    def render(self):
        if self.render_mode != "rgb_array":
            return "text"
        self.canvas[:] = 50 * self.time
        return self.canvas.repeat(self.time + 1, 0) if self.grows else self.canvas


class Countdown(ms.EnvBase):
    """No groups. It pays 2 in each of 3 steps."""

    def __init__(self):
        super().__init__()
        self.observation_spec = {"left": ms.DiscreteTensorSpec(4)}
        self.action_spec = ms.DiscreteTensorSpec(2)

    def _reset(self, tensordict=None):
        return {"left": 3}

    def _step(self, tensordict):
        left = tensordict["left"] - 1
        return {"left": left, "reward": torch.tensor([2.0]), "done": (left == 0).reshape(1)}

    def _set_seed(self, seed):
        pass


def vector(of="Team", **arguments):
    return ms.SerialEnv(2, lambda: ms.from_pettingzoo(globals()[of], **arguments))


def limited(groups="all"):
    env = ms.from_pettingzoo("mpe2.simple_speaker_listener_v4", groups=groups)
    return ms.TransformedEnv(env, ms.Compose(ms.StepCounter(3), ms.RewardSum()))


def foraging(players=2):
    return gymnasium.make(f"lbforaging:Foraging-5x5-{players}p-1f-v3", disable_env_checker=True)


def in_dicts(state=False):
    from tests.adapters.dict_teams import InDicts  # The installed command can't import `tests`.

    return InDicts(ids=["x", "y"], masks="info" if state else None)


def scenario():
    from vmas.scenarios.dispersion import Scenario

    return Scenario()


def noisy():
    print("noise from Python")
    os.write(1, b"noise from C\n")
    atexit.register(print, "noise at exit")
    return Team()
