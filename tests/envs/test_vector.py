"""The three engines, on real processes and a real Ray cluster of two nodes."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import ray
import torch
from gymnasium import spaces
from ray.cluster_utils import Cluster

import marlspec as ms
from tests.envs.toys import Clock, Counting, Scouts, assert_same, clock

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Without this file, Ray asks the cloud providers' metadata addresses where it runs.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    node = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    with patch.dict(os.environ, HOME=str(home), RAY_USAGE_STATS_ENABLED="0"):
        cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        try:
            cluster.add_node(**node)
            ray.init(cluster.address, logging_level="ERROR")
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture
def engine(request):
    if request.param == "ray":
        return partial(ms.RayEnv, workers=2, address=request.getfixturevalue("cluster").address)
    return ms.SerialEnv if request.param == "serial" else partial(ms.ParallelEnv, workers=2)


engines = pytest.mark.parametrize("engine", ["serial", "parallel", "ray"], indirect=True)
remote_engines = pytest.mark.parametrize("engine", ["parallel", "ray"], indirect=True)


def with_pids(**arguments):
    pid = ms.CompositeSpec(pid=ms.UnboundedDiscreteTensorSpec(()))
    return ms.from_pettingzoo(Clock(**arguments), info=pid)


def pids_of(data):
    return set(data["agents", "info", "pid"].flatten().tolist())


def assert_gone(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(alive, pids))


def busy_team():
    """Dynamic, transformed, with masks, and with a recurrent state."""
    primer = ms.TensorDictPrimer(m=ms.UnboundedContinuousTensorSpec(2), random=True)
    return ms.TransformedEnv(Scouts(dynamic=True), ms.Compose(ms.RewardSum(), primer))


def talking_clock():
    info = ms.CompositeSpec(note=ms.NonTensorSpec(()))
    return ms.from_pettingzoo(Clock(limits=(2, 3)), info=info)


MAKERS = {
    "speaker": lambda: ms.from_pettingzoo("mpe2.simple_speaker_listener_v4", max_cycles=5),
    "tictactoe": lambda: ms.from_pettingzoo("classic/tictactoe-v3"),
    "busy": busy_team,
    "talking": talking_clock,
}


@pytest.mark.parametrize("name", MAKERS)
def test_the_engines_give_identical_rollouts(name, cluster):
    torch.ones(200, 200) @ torch.ones(200, 200)  # Workers must start although torch has threads.
    outs = []
    for engine in (ms.SerialEnv, partial(ms.ParallelEnv, workers=2), partial(ms.RayEnv, workers=2)):
        with engine(3, MAKERS[name]) as env:
            for policy in (None, env.rand_action):
                env.set_seed(5)
                options = {"break_when_any_done": False, "return_contiguous": name != "busy"}
                outs.append(env.rollout(25, policy, **options))
            ms.check_env_specs(env, steps=12)
    for out in outs[1:]:
        assert_same(out, outs[0])


@pytest.mark.parametrize("name", MAKERS)
def test_env_i_plays_like_a_single_env_seeded_seed_plus_i(name):
    with ms.SerialEnv(3, MAKERS[name]) as vector:
        assert vector.agent_spec() == MAKERS[name]().agent_spec()
        vector.set_seed(5)
        out = vector.rollout(12, break_when_any_done=False, return_contiguous=name != "busy")
    for i in range(3):
        env = MAKERS[name]()
        current = env.reset(seed=5 + i)
        for t in range(12):
            step = out[i, t]
            for agent, chosen in zip(current["agents"].unbind(0), step["agents"].unbind(0)):
                agent["action"] = chosen["action"]
            current["agents", "action"] = step["agents", "action"]
            assert_same(env.step(current), step)
            current = env.reset() if current["next", "done"] else env.step_mdp(current)


@engines
def test_only_finished_envs_restart_and_returned_data_stays(engine):
    with engine(2, lambda: clock(limits=(2, 3))) as env:
        env.set_seed(0)
        out = env.rollout(4, break_when_any_done=False)
        first = env.reset()
        kept = first.clone()
        env.rand_step(first.clone())
        env.rollout(3)
        assert_same(first, kept)
        with pytest.raises(RuntimeError, match="env 0 has ended"):
            env.rand_step(first)
    assert out["agents"][..., 1]["observation"][..., 0].tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]
    seen = out["next", "agents"][..., 1]["observation"][..., 0]
    assert seen.tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


@engines
def test_restarted_games_never_get_an_illegal_move_and_a_refused_one_steps_no_env(engine):
    with engine(2, MAKERS["tictactoe"]) as env:
        env.set_seed(0)
        out = env.rollout(200, break_when_any_done=False)
        agents = out["agents"]
        legal = agents["action_mask"].gather(-1, agents["action"].unsqueeze(-1))[..., 0]
        assert legal[agents["mask"]].all() and not out["next", "truncated"].any()
        assert (out["next", "done"][0] != out["next", "done"][1]).any()
        current = env.reset()
        current["agents", "action"] = torch.tensor([[4, 0], [9, 0]])
        with pytest.raises(ms.SpecError, match="env 1, agent 'player_1'.*found 9"):
            env.step(current)
        current["agents", "action"] = torch.tensor([[4, 0], [4, 0]])
        assert env.step(current)["next", "agents", "action_mask"].sum() == 16


def test_options_states_and_renders_pass_through():
    with ms.SerialEnv(2, talking_clock) as env:
        assert env.reset(options={"x": 1})["agents", "info", "note"] == [["0 {'x': 1}"] * 2] * 2
        assert env.occupants == [{"agents": ["a_0", "a_1"]}] * 2

    class Stateless(Counting):
        def __init__(self):
            super().__init__()
            self.state_spec = {"pace": ms.UnboundedDiscreteTensorSpec(1)}

        def _step(self, tensordict):
            return super()._step(tensordict.copy().set("action", tensordict["pace"]))

        def render(self):
            return self.count.item()

    with ms.SerialEnv(2, Stateless) as env:
        current = env.reset(env.state_spec.encode({"pace": [[1], [2]]}))
        assert env.rand_step(current)["next", "count"].tolist() == [[1], [2]]
        assert env.render() == [1, 2]


@engines
def test_an_env_that_raises_is_named_with_its_traceback(engine):
    with engine(3, lambda: with_pids(trouble="raise")) as env:
        pids = pids_of(env.reset(seed=0)) - {os.getpid()}
        with pytest.raises(RuntimeError, match=r"(?s)^env 1 raised ZeroDivisionError.*toys\.py"):
            env.rollout(5)
        assert_gone(pids)


@remote_engines
@pytest.mark.parametrize(("trouble", "error"), [("die", RuntimeError), ("hang", TimeoutError)])
def test_a_worker_that_dies_or_hangs_ends_the_vector(engine, trouble, error):
    shared = set(Path("/dev/shm").glob("tmp*"))
    env = engine(2, lambda: with_pids(trouble=trouble), timeout=3)
    pids = pids_of(env.reset(seed=0))
    with pytest.raises(error, match="worker of env 1 "):
        env.rollout(5)
    assert_gone(pids)
    assert set(Path("/dev/shm").glob("tmp*")) <= shared


@engines
def test_envs_whose_specs_differ_show_the_diff(engine, tmp_path):
    def make():
        try:
            (tmp_path / "first").mkdir()
        except FileExistsError:
            return clock(width=4)
        return clock()

    with pytest.raises(ms.SpecError, match=r"(?s)env 0 and env 1 differ.*member 1.*observation"):
        engine(2, make)


def test_start_up_has_its_own_allowance_and_close_frees_the_memory():
    def mapped():
        return {m.path for m in psutil.Process().memory_maps() if m.path.startswith("/dev/shm/#")}

    before = mapped()
    with ms.ParallelEnv(1, lambda: time.sleep(2) or with_pids(), timeout=1) as env:
        pids = pids_of(env.reset())
        assert mapped() - before
    assert not mapped() - before
    assert_gone(pids)


def test_ray_actors_spread_over_both_nodes(cluster):
    def make():
        env = Counting()
        env.render = lambda: ray.get_runtime_context().get_node_id()
        return env

    with ms.RayEnv(4, make, workers=4) as env:
        assert len(set(env.render())) == 2
    assert ray.is_initialized()


SCRIPT = """
import sys, marlspec as ms
from tests.envs.test_vector import pids_of, with_pids
address = {{}} if {address!r} is None else {{"address": {address!r}}}
env = ms.{engine}(2, lambda: with_pids(trouble={trouble!r}), workers=2, **address)
print("pids", *pids_of(env.reset(seed=0)), flush=True)
env.rollout(5)
"""


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("name", ["ParallelEnv", "RayEnv"])
def test_workers_end_with_an_interrupted_or_killed_parent(name, sent, cluster):
    address = cluster.address if name == "RayEnv" else None
    script = SCRIPT.format(engine=name, trouble="hang", address=address)
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        # A shell ignores Ctrl-C in its background jobs, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        try:
            line = next(line for line in parent.stdout if line.startswith("pids"))
            next(line for line in parent.stdout if "hanging" in line)
            parent.send_signal(sent)
            assert parent.wait(60) != 0
        finally:
            parent.kill()
    assert_gone([int(pid) for pid in line.split()[1:]])


def test_without_an_address_a_local_ray_is_started_and_ended():
    script = SCRIPT.format(engine="RayEnv", trouble=None, address=None)
    script += (
        "import ray; assert ray.is_initialized(); env.close(); assert not ray.is_initialized()"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    line = next(line for line in done.stdout.splitlines() if line.startswith("pids"))
    assert_gone([int(pid) for pid in line.split()[1:]])


def test_bad_input():
    raw = Clock()
    for arguments, error, text in [
        ((2, lambda: ms.from_pettingzoo(raw)), RuntimeError, "env 1.*the same again"),
        ((0, clock), ValueError, "at least 1 env"),
        ((2, clock()), TypeError, "function"),
        ((2, Clock), RuntimeError, "env 0.*from_pettingzoo"),
        ((2, lambda: Counting(3, (2,))), RuntimeError, "unbatched"),
    ]:
        with pytest.raises(error, match=text):
            ms.SerialEnv(*arguments)
    with pytest.raises(ValueError, match="timeout"):
        ms.ParallelEnv(2, clock, timeout=0)
    with pytest.raises(RuntimeError, match="env 0 raised SpecError: unknown env"):
        ms.ParallelEnv(1, lambda: ms.from_pettingzoo("nowhere_v0"))
    with ms.SerialEnv(2, Counting) as env, pytest.raises(ms.SpecError, match="expected actions"):
        env.step(env.reset())


def test_one_mask_serves_all_items_of_a_sequence_action():
    class Spelling(Clock):
        def action_space(self, agent):
            return spaces.Sequence(spaces.Discrete(3))

        def step(self, actions):
            assert actions == {"a_0": (2,), "a_1": (2,)}
            return super().step(dict.fromkeys(actions, 0))

        def _infos(self, options=None):
            return {a: {"action_mask": np.array([0, 0, 1], np.int8)} for a in self.agents}

    with ms.SerialEnv(2, lambda: ms.from_pettingzoo(Spelling())) as env:
        assert env.rollout(9, return_contiguous=False).batch_size == (2, 9)
