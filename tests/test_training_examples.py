"""The training examples, run briefly. `make train` does the full runs."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marlspec as ms
from examples import mappo, recurrent

ROOT = Path(__file__).parent.parent


class Chores(ParallelEnv):
    """Unlike agents who each earn up to 1 a step. One has a mask and leaves after two steps."""

    metadata: ClassVar = {}
    possible_agents = ("picker", "pusher")
    _observations: ClassVar = {
        "picker": spaces.Dict(
            observation=spaces.Box(0, 1, (3,)), action_mask=spaces.MultiBinary(4)
        ),
        "pusher": spaces.Dict(observation=spaces.Box(0, 1, (1,)), gear=spaces.Discrete(2)),
    }
    _actions: ClassVar = {"picker": spaces.Discrete(4), "pusher": spaces.Box(-1, 1, (1,))}

    def __init__(self):
        self._random = np.random.default_rng()

    def observation_space(self, agent):
        return self._observations[agent]

    def action_space(self, agent):
        return self._actions[agent]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents, self._time = list(self.possible_agents), 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert actions.get("picker") != 3
        rewards = {
            agent: float(action == self._wanted) if agent == "picker" else float(action[0])
            for agent, action in actions.items()
        }
        self._time += 1
        observations = self._observe()
        done = {agent: self._time == (2 if agent == "picker" else 4) for agent in actions}
        self.agents = [agent for agent in actions if not done[agent]]
        return observations, rewards, done, dict.fromkeys(done, False), {a: {} for a in done}

    def _observe(self):
        self._wanted = self._random.integers(3)
        hint, legal = np.eye(3, dtype=np.float32)[self._wanted], np.int8([1, 1, 1, 0])
        seen = {
            "picker": {"observation": hint, "action_mask": legal},
            "pusher": {"observation": np.zeros(1, np.float32), "gear": 1},
        }
        return {agent: seen[agent] for agent in self.agents}


def run_mappo(out, *arguments):
    command = [sys.executable, "examples/mappo.py", "--out", out, *map(str, arguments)]
    # The Ray setting keeps a local instance on the loopback address.
    settings = {"PYTHONPATH": str(ROOT), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run(command, cwd=ROOT, env={**os.environ, **settings}, check=True)
    return json.loads((out / "result.json").read_text())


@pytest.mark.parametrize("flags", [[], ["--shared"]])
def test_mappo_learns_with_masks_mixed_actions_and_an_early_leaver(tmp_path, flags):
    env = "tests.test_training_examples:Chores"
    result = run_mappo(tmp_path, "--env", env, "--steps", 8000, "--episodes", 30, *flags)
    # The best return is (2 + 4) / 2, and a random picker loses 2/3 of it.
    assert result["return"] > 2.7
    assert result["return_scrambled"] < result["return"] - 0.4


def test_mappo_writes_its_files_and_every_engine_gives_the_same_run(tmp_path):
    brief = ["--steps", 1200, "--envs", 4, "--episodes", 2]
    runs = [run_mappo(tmp_path / name, "--engine", name, *brief) for name in mappo.ENGINES]
    first, out = runs[0], tmp_path / "serial"
    assert [steps for steps, _ in first["curve"]] == [1000, 1200]
    for run in runs[1:]:
        assert (run["curve"], run["return"]) == (first["curve"], first["return"])
    assert (out / "curve.png").read_bytes().startswith(b"\x89PNG")
    model = mappo.Model(ms.from_json((out / "specs.json").read_text()), shared=False)
    model.load_state_dict(torch.load(out / "weights.pt"))
    # The same two episodes, played one at a time without the script's bookkeeping.
    returns = []
    with ms.from_pettingzoo(first["env"]) as env:
        for seed in range(2):
            env.set_seed(seed)
            episode = env.rollout(100, lambda td: model.act(td, greedy=True))
            returns.append(episode["next", "agents", "reward"][:, 0].sum().item())
    assert first["return"] == pytest.approx(sum(returns) / 2, rel=1e-5)


def test_advantages_stop_at_an_agents_end():
    ones, ended = torch.ones(1, 3, 1), torch.tensor([[[False], [True], [False]]])
    found = mappo.advantages(ones, 0 * ones, 2 * ones, ended).flatten().tolist()
    going = 1 + 2 * mappo.GAMMA
    assert found == pytest.approx([going + mappo.GAMMA * mappo.LAMBDA, 1, going])


def test_recurrent_carries_a_memory_of_each_agents_own_width():
    rollout = recurrent.main(episodes=2)
    for i, width in enumerate([8, 32]):
        hidden, following = rollout["agents"][:, i]["hidden"], rollout["next", "agents"][:, i]
        assert hidden.shape == (25, width)
        assert not hidden[0].any()
        assert hidden[1:].any(-1).all()
        assert torch.equal(hidden[1:], following["hidden"][:-1])
