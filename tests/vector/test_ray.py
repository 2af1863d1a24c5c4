"""`RayEnv`, on a local Ray and on a real cluster of two nodes and a head without CPUs."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

import marlspec as ms
from marlspec.vector.ray import without_probes
from tests.adapters.pettingzoo.toys import InTurns
from tests.envs.toys import clock
from tests.vector import crowds, engines, workers
from tests.vector.engines import MAKERS

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.xdist_group("ray")

# Both vectors hang in a step, holding the GIL, and a forked child has copies of all descriptors.
DOOMED = """
import ctypes, os, sys, threading, time
import marlspec as ms
from tests.envs.toys import clock

def make():
    env = clock()
    env.unwrapped.pid = os.getpid
    env.unwrapped.step = lambda actions: (os.mkdir(f"{folder}/{os.getpid()}"), hold_the_gil())
    return env

def hold_the_gil():
    ctypes.PyDLL(None).sleep(300)

folder = sys.argv[1]
envs = [ms.ParallelEnv(2, make, workers=2)]
if not (child := os.fork()):
    time.sleep(300)
    os._exit(0)
envs.append(ms.RayEnv(1, make))
pids = [pid for env in envs for pid in env.call("pid")]
for env in envs:
    threading.Thread(target=env.rollout, args=(5,)).start()
while len(os.listdir(folder)) < 3:
    time.sleep(0.05)
print("hanging", sys.modules["ray"].get_runtime_context().gcs_address, child, *pids, flush=True)
"""


def test_a_local_ray_is_started_and_ended_and_its_actors_end_cleanly(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ray").mkdir()  # Without a token.
    with (
        engines.script_settings(),
        ms.RayEnv(2, lambda: engines.diarist(tmp_path), workers=1) as env,
    ):
        assert ray.is_initialized()
        engines.assert_workers_are_like_the_script(env)
        assert env.call("run", Path.home) == [tmp_path] * 2 and Path.home() == tmp_path
        # The home that Ray's own processes have is the one that keeps them from probing.
        raylet = psutil.Process(env.call("run", os.getppid)[0])
        assert Path(raylet.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
        pids = env.call("run", os.getpid)
    assert not ray.is_initialized()
    engines.assert_nothing_was_lost(tmp_path, 2)
    engines.assert_gone([*pids, raylet.pid])

    # This needs the token that the first start made.
    with ms.RayEnv(3, crowds.makers(InTurns), workers=1) as again:
        crowds.assert_gives_the_raw_values(again, InTurns)


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    """Its runtime_env and the driver's path each have a module `twice`."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("runtime_env", "driver")}
    for name, folder in folders.items():
        (folder / "twice.py").write_text(f"origin = {name!r}")
    variables = {"PYTHONPATH": os.pathsep.join([str(folders["runtime_env"]), str(ROOT)])}
    store = {"object_store_memory": 100 * 2**20}
    head = {**store, "num_cpus": 0, "include_dashboard": False}
    with without_probes(tmp_path_factory.mktemp("home")), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folders["driver"])
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            for _ in range(2):
                cluster.add_node(**store, num_cpus=1)
            ray.init(cluster.address, logging_level="ERROR", runtime_env={"env_vars": variables})
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


class TestOnACluster:
    @pytest.mark.parametrize("name", MAKERS)
    def test_it_gives_serial_data_and_then_fails_cleanly(self, cluster, name):
        make, timeout = partial(engines.rigged, MAKERS[name]), engines.TIMEOUT.get(name, 60)
        count = None if name == "busy" else 1
        with ms.RayEnv(3, make, workers=count, timeout=timeout, address=cluster.address) as env:
            engines.assert_gives_serial_data(env, name)
            nodes = set(env.call("run", lambda: ray.get_runtime_context().get_node_id()))
            assert len(nodes) == (count or 2) and cluster.head_node.node_id not in nodes
            assert env.call("run", lambda: __import__("twice").origin) == ["runtime_env"] * 3
            engines.assert_fails_cleanly(env, engines.ENDINGS[name])
        assert ray.is_initialized()

    def test_it_collects_in_its_workers(self, cluster):
        workers.assert_all_that_leaves_it_open(ms.RayEnv, "InTurns")

    def test_an_actor_that_dies_in_mid_batch(self, cluster):
        workers.assert_a_failure_closes_it(ms.RayEnv, "die")

    def test_envs_whose_specs_differ_show_the_diff(self, cluster, tmp_path):
        engines.assert_specs_that_differ_show_the_diff(partial(ms.RayEnv, workers=1), tmp_path)

    def test_another_address_than_the_connected_one_is_refused(self, cluster):
        with pytest.raises(ValueError, match=f"'127.0.0.1:1', found .* to '{cluster.address}'"):
            ms.RayEnv(1, clock, address="127.0.0.1:1")

    def test_a_script_joins_ray_address_and_all_workers_end_when_it_is_killed(
        self, cluster, tmp_path
    ):
        with subprocess.Popen(
            [sys.executable, "-c", DOOMED, tmp_path],
            cwd=ROOT,
            env={**os.environ, "RAY_ADDRESS": cluster.address},
            stdout=subprocess.PIPE,
            text=True,
        ) as parent:
            try:
                line = next(line for line in parent.stdout if line.startswith("hanging"))
            finally:
                parent.kill()
        _, address, child, *pids = line.split()
        try:
            assert address == cluster.address
            engines.assert_gone(list(map(int, pids)))
        finally:
            os.kill(int(child), signal.SIGKILL)
