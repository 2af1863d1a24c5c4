"""The training examples, run briefly and in this process. `make train` does the full runs."""

import json
import os
import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from rich.progress import Progress

import marlspec as ms
from examples import entities, mappo, recurrent, self_play, vdn
from tests.adapters.pettingzoo.toys import InTurns, Role, box

EXAMPLES = Path(__file__).parent.parent / "examples"
CHORES = "tests.test_training_examples:Chores"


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


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script as `python` would, and gives its result. Its files go to `tmp_path / out`."""

    def run(script, *arguments, out="."):
        folder = tmp_path / out
        monkeypatch.setattr(sys, "argv", [script, *map(str, ["--out", folder, *arguments])])
        monkeypatch.setattr(sys, "path", list(sys.path))
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
        return json.loads((folder / "result.json").read_text())

    return run


@pytest.mark.parametrize("flags", [[], ["--shared"], ["--engine", "parallel", "--in-workers"]])
def test_mappo_learns_with_masks_mixed_actions_and_an_early_leaver(run, flags):
    result = run("mappo.py", "--env", CHORES, "--steps", 8000, "--episodes", 30, *flags)
    # The best return is (2 + 4) / 2, and a random picker loses 2/3 of it.
    assert result["return"] > 2.7
    assert result["return_scrambled"] < result["return"] - 0.4


def test_mappo_writes_its_files_and_every_engine_gives_the_same_run(run, tmp_path, monkeypatch):
    # There is a worker for each core, and each takes seconds to start.
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    brief = ["--steps", 1200, "--envs", 4, "--episodes", 2]
    first, *others = [run("mappo.py", "--engine", name, *brief, out=name) for name in mappo.ENGINES]
    assert [steps for steps, _ in first["curve"]] == [1000, 1200]
    for other in others:
        assert (other["curve"], other["return"]) == (first["curve"], first["return"])
    out = tmp_path / "serial"
    model = mappo.Model(ms.from_json((out / "specs.json").read_text()), shared=False)
    model.load_state_dict(torch.load(out / "weights.pt"))
    # The same two episodes, played one at a time without the script's bookkeeping.
    returns = []
    with model.wrap(ms.from_pettingzoo(first["env"])) as env:
        for seed in range(2):
            env.set_seed(seed)
            episode = env.rollout(100, ms.TeamPolicy(env, model.policies(greedy=True)))
            returns.append(episode["next", "agents", "reward"][:, 0].sum().item())
    assert first["return"] == pytest.approx(sum(returns) / 2, rel=1e-5)


@pytest.mark.parametrize("flags", [[], ["--engine", "parallel", "--in-workers"]])
def test_mappo_resumes_where_it_was_stopped(run, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    # A batch of 100 steps ends with the episodes, so the unbroken run resets there too.
    brief = ["mappo.py", "--env", CHORES, "--steps", 1080, "--envs", 10, "--episodes", 5, *flags]
    unbroken = run(*brief, out="unbroken")

    def stop_after(path, target, replace=Path.replace):
        replace(path, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", stop_after)
        run(*brief)
    assert torch.load(tmp_path / "checkpoint.pt")["steps"] == 1000
    # The seed is in the checkpoint, so a run that began again would differ.
    resumed = run(*brief, "--resume", "--seed", 1)
    assert [steps for steps, _ in resumed["curve"]] == [1000, 1080]
    assert resumed["curve"] == unbroken["curve"]
    critics = [
        torch.load(tmp_path / out / "weights.pt")["critic.0.weight"] for out in (".", "unbroken")
    ]
    assert torch.equal(*critics)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--resume"], "no checkpoint.pt"), (["--from", "vmas", "--engine", "ray"], "no --engine")],
)
def test_mappo_refuses_options_that_it_cannot_serve(run, capsys, flags, cause):
    with pytest.raises(SystemExit):
        run("mappo.py", *flags)
    assert cause in capsys.readouterr().err


def test_mappo_trains_on_vmas(run):
    scenario = ["--from", "vmas", "--env", "simple_speaker_listener"]
    result = run("mappo.py", *scenario, "--envs", 4, "--steps", 400, "--episodes", 4)
    ((steps, training),) = result["curve"]
    assert steps == 400
    assert max(training, result["return"], result["return_scrambled"]) < 0


@pytest.mark.parametrize("flags", [[], ["--shared"]])
def test_mappo_makes_no_member_of_a_lazy_group_while_it_collects(run, monkeypatch, flags):
    has_members = []

    class Watched(ms.TeamPolicy):
        def forward(self, td):
            td = super().forward(td)
            has_members.append(td["agents"]._members is not None)
            return td

    monkeypatch.setattr(ms, "TeamPolicy", Watched)
    run("mappo.py", "--steps", 60, "--envs", 2, "--episodes", 1, *flags)
    assert has_members == [False] * (30 + 25 + 25)


def test_self_play_learns_to_beat_random_play(run, tmp_path):
    result = run("self_play.py", "--steps", 3200, "--envs", 10, "--games", 40, "--seed", 1)
    assert [steps for steps, _ in result["curve"]][::8] == [0, 3200]
    assert result["win_rate"] == (result["win_rate_first"] + result["win_rate_second"]) / 2
    assert result["win_rate"] > 0.75
    player = self_play.Player(ms.DiscreteTensorSpec(7))
    player.load_state_dict(torch.load(tmp_path / "weights.pt"))


def test_self_play_counts_each_game_once_and_for_its_own_seat():
    first_free = SimpleNamespace(best=lambda rows: rows["action_mask"].int().argmax(-1))
    with ms.SerialEnv(3, lambda: ms.from_pettingzoo("classic/connect_four-v3")) as envs:
        envs.set_seed(0)
        found = self_play.win_rates(first_free, envs, 8)
        # Random actions come from the vector's generator, so the first seat's games repeat.
        envs.set_seed(0)
        policy = ms.TeamPolicy(envs, {"player_0": first_free.best, "player_1": None})
        after = envs.rollout(3 * 42, policy, break_when_any_done=False)["next"]
    results = [row["agents", "reward"][row["done"][:, 0], 0, 0] for row in after]
    wins = sum(int((own[:share] > 0).sum()) for own, share in zip(results, [3, 3, 2]))
    assert 0 < wins < 8
    assert found[0] == wins / 8


class Promises(ms.EnvBase):
    """Two unlike agents are paid at the end of five steps, if both first took the hinted action."""

    def __init__(self, envs):
        super().__init__((envs,))
        self.observation_spec = self._team("observation", ms.UnboundedContinuousTensorSpec, (2, 3))
        self.action_spec = self._team("action", ms.DiscreteTensorSpec, (2, 3))
        self.reward_spec = self._team("reward", ms.UnboundedContinuousTensorSpec, (1, 1))

    def _team(self, name, spec, sizes):
        team = torch.stack([ms.CompositeSpec({name: spec(size)}) for size in sizes])
        return {"agents": team.expand(*self.batch_size, 2)}

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict=None):
        data, self._time = self.observation_spec.zero(), 0
        self._hints = torch.randint(2, (*self.batch_size, 2))
        for agent, hint in zip(data["agents"].unbind(1), self._hints.T):
            agent["observation"].scatter_(1, hint[:, None], 1)
        return data

    def _step(self, tensordict):
        if not self._time:
            self._kept = (tensordict["agents", "action"] == self._hints).all(1, keepdim=True)
        self._time += 1
        data, over = self.observation_spec.zero(), torch.full_like(self._kept, self._time == 5)
        data["agents", "reward"] = (10.0 * self._kept * over)[:, None].repeat(1, 2, 1)
        return data.set("terminated", over)


def test_vdn_learns_what_only_n_steps_can_show():
    # Later observations are blank, so no one-step target depends on the first action.
    torch.manual_seed(0)
    envs = ms.TransformedEnv(Promises(50), ms.RewardSum())
    envs.set_seed(0)
    view = ms.ByKind(envs.agent_spec())
    networks = torch.nn.ModuleDict({kind: vdn.QNetwork(spec) for kind, spec in view.specs.items()})
    _, curve = vdn.train(networks, view, envs, 3000, Progress(disable=True))
    assert curve[0][1] < 3
    assert vdn.evaluate(envs, {kind: network.best for kind, network in networks.items()}) == 10


def test_vdn_writes_its_files_and_has_a_baseline_that_lifts_the_ball(run, tmp_path):
    result = run("vdn.py", "--steps", 1, "--episodes", 10)
    assert result["steps"] == vdn.ENVS * vdn.BATCH
    assert result["return_scripted"] > 25
    network = vdn.QNetwork(ms.ByKind(vdn.make_envs(1).agent_spec()).specs["kind_0"])
    torch.nn.ModuleDict({"kind_0": network}).load_state_dict(torch.load(tmp_path / "weights.pt"))
    normalize = ms.Normalize(frozen=True)
    envs = ms.TransformedEnv(vdn.make_envs(10), normalize)
    normalize.load_state_dict(torch.load(tmp_path / "statistics.pt"))
    assert vdn.evaluate(envs, {"agents": network.best}) == pytest.approx(result["return"])


def test_recurrent_carries_a_memory_of_each_agents_own_width():
    rollout = recurrent.main(episodes=2)
    for i, width in enumerate([8, 32]):
        hidden, following = rollout["agents"][:, i]["hidden"], rollout["next", "agents"][:, i]
        assert hidden.shape == (25, width)
        assert not hidden[0].any()
        assert hidden[1:].any(-1).all()
        assert torch.equal(hidden[1:], following["hidden"][:-1])


def in_turns():
    return InTurns(Role(box(2)), Role(box(3), joins=1, leaves=3), Role(box(2)))


@pytest.mark.parametrize("task", [recurrent.Errands, in_turns])
def test_recurrent_replays_a_chunk_as_it_was_played(task):
    torch.manual_seed(0)
    env = recurrent.make_env(task, 3)
    env.set_seed(0)
    specs = zip(env.groups["agents"], env.agent_spec().unbind(0))
    actors = {agent: recurrent.Actor(spec) for agent, spec in specs}
    batch = next(env.batches(22, ms.TeamPolicy(env, actors)))
    for agent, steps in env.by_agent(ms.chunks(batch, 8)).items():
        moves = steps["mask"]
        assert steps["is_init"][:, 1:].any() and steps["hidden"][:, 0].any() and not moves.all()
        torch.testing.assert_close(actors[agent].log_probs(steps)[moves], steps["log_prob"][moves])


def test_recurrent_learns_what_needs_memory():
    torch.manual_seed(0)
    env = recurrent.make_env(recurrent.Errands, recurrent.ENVS)
    env.set_seed(0)
    actors = recurrent.train(env, 1500)
    # Without memory, the best are 0.25 and 0.5.
    returns = recurrent.evaluate(env, actors, 200)
    assert returns["waiter"] > 0.6 and returns["archer"] > 0.65
    for actor in actors.values():
        actor.memory = False
    returns = recurrent.evaluate(env, actors, 200)
    assert returns["waiter"] < 0.4 and returns["archer"] < 0.6


def test_entities_learns_on_short_lists_and_plays_on_long_ones():
    torch.manual_seed(0)
    with entities.make_envs(entities.Herd) as envs:
        envs.set_seed(0)
        networks = entities.train(envs, 8000, gamma=0)
    greedy = {kind: network.best for kind, network in networks.items()}
    scripted = {kind: partial(entities.scripted, kind) for kind in networks}
    for most in entities.SHORT, entities.LONG:
        with entities.make_envs(partial(entities.Herd, most)) as envs:
            found, best = (entities.evaluate(envs, own, 16) for own in (greedy, scripted))
        for kind in networks:
            assert (found[kind] <= best[kind] + 1e-5).all()
            # Random play earns 0.
            assert found[kind].mean() > 0.3 * best[kind].mean() > 0


def test_entities_runs_on_zombies(monkeypatch, capsys):
    short = partial(entities.pettingzoo.make, max_cycles=3)
    monkeypatch.setattr(entities.pettingzoo, "make", short)
    monkeypatch.setattr(entities, "ENVS", 2)
    monkeypatch.setattr(sys, "argv", ["", "--task", "zombies", "--steps", "1", "--episodes", "2"])
    entities.main()
    # No zombie has come yet.
    assert capsys.readouterr().out.count("archer 0.00 +- 0.00, knight 0.00") == 3
