"""Small envs whose every value can be told in advance."""

import os
import signal
import time

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, lazy_stack

import marlspec as ms


class Counting(ms.EnvBase):
    """A batch of counters. The action is added to the count, which ends the episode at `limit`."""

    def __init__(self, limit=3, batch_size=()):
        super().__init__(batch_size)
        self.limit = torch.as_tensor(limit).expand(batch_size).unsqueeze(-1)
        column = (*batch_size, 1)
        count = ms.UnboundedDiscreteTensorSpec(column)
        self.observation_spec = {"count": count}
        self.action_spec = ms.BoundedTensorSpec(1, 1, column, dtype=torch.int64)
        self.count, self.seeds = count.zero(), []

    def _reset(self, tensordict=None):
        rows = None if tensordict is None else tensordict.get("_reset", None)
        self.count.masked_fill_(torch.tensor(True) if rows is None else rows, 0)
        return TensorDict(count=self.count, batch_size=self.batch_size)

    def _step(self, tensordict):
        self.count += tensordict["action"]  # In place, on a tensor that was handed out.
        results = {"count": self.count, "reward": self.count.float()}
        return TensorDict(results | {"terminated": self.count >= self.limit}, self.batch_size)

    def _set_seed(self, seed):
        self.seeds.append(seed)


class Secret(ms.EnvBase):
    """Draws a secret of 10 before each step, and rewards the action that matches it."""

    def __init__(self):
        super().__init__()
        self.observation_spec = {"secret": ms.DiscreteTensorSpec(10)}
        self.action_spec = ms.DiscreteTensorSpec(10)

    def draw(self):
        return torch.randint(10, (), generator=self.generator)

    def _reset(self, tensordict=None):
        self.secret = self.draw()
        return {"secret": self.secret}

    def _step(self, tensordict):
        reward = (tensordict["action"] == self.secret).float().reshape(1)
        return self._reset() | {"reward": reward}

    def _set_seed(self, seed):
        pass


class Scouts(ms.EnvBase):
    """Two unlike agents with masks. One has a lidar, which grows each step if `dynamic`."""

    def __init__(self, dynamic=False, limit=4):
        super().__init__()
        self.dynamic, self.limit = dynamic, limit
        floats, stack = ms.UnboundedContinuousTensorSpec, ms.LazyStackedCompositeSpec
        masks = [ms.BinaryDiscreteTensorSpec(n, dtype=torch.bool) for n in (2, 3)]
        lidar = floats((3, -1 if dynamic else 1, 2))
        self.observation_spec = {
            "agents": stack(
                ms.CompositeSpec(observation=floats(2), lidar=lidar, action_mask=masks[0]),
                ms.CompositeSpec(observation=floats(3), action_mask=masks[1]),
            )
        }
        actions = [ms.CompositeSpec(action=ms.DiscreteTensorSpec(n)) for n in (2, 3)]
        self.action_spec = {"agents": stack(*actions)}
        self.reward_spec = {"agents": ms.CompositeSpec(reward=floats((2, 1)), shape=(2,))}

    def _observe(self):
        t, width = self.t, self.t + 1 if self.dynamic else 1
        members = [
            TensorDict(observation=torch.full((n,), float(t)), action_mask=torch.arange(n) == t % n)
            for n in (2, 3)
        ]
        members[0]["lidar"] = torch.full((3, width, 2), float(t))
        return TensorDict(agents=lazy_stack(members))

    def _reset(self, tensordict=None):
        self.t = 0
        return self._observe()

    def _step(self, tensordict):
        self.t += 1
        self.received = tensordict.clone()
        result = self._observe()
        result["agents", "reward"] = torch.tensor([[1.0], [2.0]])
        return result.set("truncated", torch.tensor([self.t >= self.limit]))

    def _set_seed(self, seed):
        pass


class Clock(ParallelEnv):
    """Two unlike agents who see the step number. `trouble` strikes at step 2 if seeded `victim`.

    It is cut off after `limits[seed % len(limits)]` steps.
    """

    metadata = {"name": "clock"}
    possible_agents = ["a_0", "a_1"]

    def __init__(self, limits=(1000,), trouble=None, victim=1, width=3):
        self.limits, self.trouble, self.victim = limits, trouble, victim
        self.widths, self.seed = {"a_0": 2, "a_1": width}, None

    def observation_space(self, agent):
        return spaces.Box(0, 1000, (self.widths[agent],), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(self.widths[agent])

    def reset(self, seed=None, options=None):
        self.seed = seed if self.seed is None else self.seed
        self.agents, self.t = list(self.possible_agents), 0
        return self._observe(), self._infos(options)

    def step(self, actions):
        self.t += 1
        if self.t == 2 and self.seed == self.victim and self.trouble:
            {
                "raise": lambda: 1 / 0,
                "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "hang": lambda: (print("hanging", flush=True), time.sleep(300)),
            }[self.trouble]()
        over = self.t >= self.limits[(self.seed or 0) % len(self.limits)]
        flags = [dict.fromkeys(self.agents, flag) for flag in (False, over)]
        result = self._observe(), {a: float(actions[a]) for a in self.agents}, *flags, self._infos()
        self.agents = [] if over else self.agents
        return result

    def _observe(self):
        return {a: np.full(self.widths[a], self.t, np.float32) for a in self.agents}

    def _infos(self, options=None):
        return {a: {"pid": os.getpid(), "note": f"{self.t} {options}"} for a in self.agents}


def clock(**arguments):
    return ms.from_pettingzoo(Clock(**arguments))


def assert_same(a, b):
    """Equal in form, dtypes and values, non-tensor ones too."""
    assert type(a).__name__ == type(b).__name__
    if isinstance(a, ms.Ragged):
        assert a.dtype == b.dtype and a.equal(b)
    elif isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0)
    elif isinstance(a, LazyStackedTensorDict) and not isinstance(a, NonTensorStack):
        assert (a.stack_dim, a.batch_size) == (b.stack_dim, b.batch_size)
        for pair in zip(a.tensordicts, b.tensordicts):
            assert_same(*pair)
    elif isinstance(a, TensorDict):
        assert (set(a.keys()), a.batch_size) == (set(b.keys()), b.batch_size)
        for key in a.keys():
            assert_same(a.get(key), b.get(key))
    else:
        assert a.tolist() == b.tolist()
