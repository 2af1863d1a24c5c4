"""`RayEnv`, on a local Ray and on a real cluster of two nodes and a head without CPUs."""

import ast
import ipaddress
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import psutil
import pytest
import ray
from ray._private import ray_constants
from ray.cluster_utils import Cluster

import marlspec as ms
from marlspec.vector.ray import on_loopback
from tests.adapters.pettingzoo.toys import InTurns
from tests.envs.toys import assert_same, clock
from tests.test_docs import script_of
from tests.vector import crowds, engines, workers
from tests.vector.engines import MAKERS

ROOT = Path(__file__).parents[2]
NODE = {"object_store_memory": 100 * 2**20, "resources": {"TPU": 0}}
CLUSTERS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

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

# The script sets `mark`, and `stuck_on` to a node whose actor is to stop in mid-batch.
POLICY = """
import time
from pathlib import Path
import ray, torch

mark, stuck_on, is_stuck = 0, None, Path(__file__).with_name("stuck")

def actor(rows):
    if stuck_on and stuck_on == ray.get_runtime_context().get_node_id():
        is_stuck.touch()
        time.sleep(300)
    near = rows["observation", "near"]
    is_tank = "pose" in rows["observation"].keys()
    action = near.lengths() % 3 if is_tank else near.with_values((near.values()[:, 0] > 0).long())
    return {"action": action, "mark": torch.full(rows.batch_size, mark)}
"""


@pytest.fixture(scope="module", autouse=True)
def no_network_address():
    """Ray looks its address up before it starts a process, so a fault of ours ends here."""

    def refuse(address):
        pytest.fail("Ray was about to use this machine's network address")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ray._private.services.node_ip_address_from_perspective", refuse)
        yield


def assert_ray_is_only_on_loopback():
    """This process and all that it has started: where they listen, and whom they talk to."""
    me, listening = psutil.Process(), set()
    for process in me, *me.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for each in process.net_connections():
                for end in filter(None, (each.laddr, each.raddr)):
                    address = ipaddress.ip_address(end.ip.removeprefix("::ffff:"))
                    assert address.is_loopback, (process.cmdline(), each)
                if each.status == psutil.CONN_LISTEN:
                    listening.add(process.name())
    assert {"gcs_server", "raylet"} < listening


@pytest.fixture
def sigterms():
    """Those that the script's own handler has got."""
    got = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: got.append(number))
    yield got
    signal.signal(signal.SIGTERM, before)


def test_a_local_ray_stays_on_loopback_and_leaves_the_script_as_it_was(
    tmp_path, monkeypatch, sigterms
):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delenv(CLUSTERS, raising=False)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)  # As `import ray` leaves it.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ray").mkdir()  # Without a token.
    with (
        engines.script_settings(),
        ms.RayEnv(2, lambda: engines.diarist(tmp_path), workers=1) as env,
    ):
        assert_ray_is_only_on_loopback()
        assert ray_constants.ENABLE_RAY_CLUSTER and CLUSTERS not in os.environ
        signal.raise_signal(signal.SIGTERM)
        engines.assert_workers_are_like_the_script(env)
        assert env.call("run", Path.home) == [tmp_path] * 2 and Path.home() == tmp_path
        # The home that Ray's own processes have is the one that keeps them from probing.
        raylet = psutil.Process(env.call("run", os.getppid)[0])
        assert Path(raylet.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
        pids = env.call("run", os.getpid)
    assert not ray.is_initialized()
    signal.raise_signal(signal.SIGTERM)
    assert len(sigterms) == 2
    engines.assert_nothing_was_lost(tmp_path, 2)
    engines.assert_gone([*pids, raylet.pid])

    # This needs the token that the first start made. A vector that fails to start ends its Ray.
    engines.assert_specs_that_differ_show_the_diff(partial(ms.RayEnv, workers=1), tmp_path)
    assert not ray.is_initialized()


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    """The job's working directory and the driver's path each have a module `twice`."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("runtime_env", "driver")}
    for name, folder in folders.items():
        (folder / "twice.py").write_text(f"origin = {name!r}")
    job = {"working_dir": str(folders["runtime_env"]), "env_vars": {"PYTHONPATH": str(ROOT)}}
    # Ray gives a node up when it has missed five checks, which by default takes 15 seconds.
    checks = {"health_check_period_ms": 1000}
    head = {**NODE, "num_cpus": 0, "include_dashboard": False, "_system_config": checks}
    with on_loopback(tmp_path_factory.mktemp("home")), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folders["driver"])
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            for _ in range(2):
                cluster.add_node(**NODE, num_cpus=1)
            ray.init(cluster.address, logging_level="ERROR", runtime_env=job)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def node_id():
    return ray.get_runtime_context().get_node_id()


def only_here(folder):
    """`POLICY` as a module of this process. Its file is gone, so that no actor can import it."""
    file = folder / "only_here.py"
    file.write_text(POLICY)
    spec = spec_from_file_location(file.stem, file)
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    file.unlink()
    return module


def from_the_guide(name):
    """A function of the scale guide's, as it is printed there."""
    script = ast.parse(script_of((ROOT / "docs/guides/scale.md").read_text("utf-8")))
    (function,) = (each for each in script.body if getattr(each, "name", None) == name)
    exec(ast.unparse(function), names := {"ms": ms})
    return names[name]


def two_batches(vector, actor, state=None):
    """What the guide's loop should give, and the state after them."""
    env = ms.TransformedEnv(vector, ms.Normalize())
    env.set_seed(0)
    if state is not None:
        env.load_state_dict(state)
    batches = env.batches(20, ms.TeamPolicy(env, {"agents": actor}), in_workers=True)
    return [next(batches), next(batches)], env.state_dict()


@contextmanager
def killed_when(is_time, cluster, node):
    def kill():
        while not is_time():
            if over.wait(0.05):
                return
        cluster.remove_node(node, allow_graceful=False)

    over, killer = threading.Event(), threading.Thread(target=kill)
    killer.start()
    try:
        yield
    finally:
        over.set()
        killer.join()


class TestOnACluster:
    @pytest.mark.parametrize("name", ["busy", "talking", "tictactoe"])
    def test_it_gives_serial_data_and_then_fails_cleanly(self, cluster, name):
        make, timeout = partial(engines.rigged, MAKERS[name]), engines.TIMEOUT.get(name, 60)
        with ms.RayEnv(3, make, workers=1, timeout=timeout, address=cluster.address) as env:
            engines.assert_gives_serial_data(env, name)
            assert cluster.head_node.node_id not in env.call("run", node_id)
            assert env.call("run", lambda: __import__("twice").origin) == ["runtime_env"] * 3
            assert env.call("run", Path("twice.py").exists) == [True] * 3
            engines.assert_fails_cleanly(env, engines.ENDINGS[name])
        assert ray.is_initialized()

    def test_it_starts_just_after_a_node_is_lost_and_collects_in_its_workers(self, cluster):
        # Ray still lists this node, and its CPUs draw both actors.
        cluster.remove_node(cluster.add_node(**NODE, num_cpus=3), allow_graceful=False)
        workers.assert_all_that_leaves_it_open(ms.RayEnv, "InTurns")

    def test_another_address_than_the_connected_one_is_refused(self, cluster):
        with pytest.raises(ValueError, match=f"'127.0.0.1:1', found .* to '{cluster.address}'"):
            ms.RayEnv(1, clock, address="127.0.0.1:1")
        with pytest.raises(ValueError, match="already connected.*pass no address"):
            ms.RayEnv(1, clock, address="ray://127.0.0.1:1")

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

    # This comes last, as it costs the cluster a node.
    def test_two_nodes_share_the_envs_and_one_goes_on_without_the_other(self, cluster, tmp_path):
        makers = [partial(engines.rigged, make) for make in crowds.makers(InTurns)]
        lost, left = cluster.worker_nodes
        module, vectors = only_here(tmp_path), []
        module.mark = 7
        with ms.ParallelEnv(3, makers, workers=2) as parallel:
            before, state = two_batches(parallel, module.actor)
        (after, _), _ = two_batches(ms.SerialEnv(3, makers), module.actor, state)

        def make_vector():
            # Ray counts a lost node's CPUs for a while, and each worker has statistics of its own.
            vectors.append(env := ms.RayEnv(3, makers, workers=1 if vectors else None))
            nodes = {lost, left} if len(vectors) == 1 else {left}
            assert set(env.call("run", node_id)) == {node.node_id for node in nodes}
            assert env.call("run", partial(find_spec, module.__name__)) == [None] * 3
            if len(vectors) == 1:
                assert_ray_is_only_on_loopback()
                crowds.assert_gives_the_raw_values(env, InTurns)
            return env

        with closing(from_the_guide("lasting_batches")(make_vector, module.actor)) as batches:
            first = next(batches)
            assert_same(first, before[0])
            assert type(first["agents"][..., 0]["action"]) is ms.Ragged
            assert first["agents"][..., 0]["mark"].max() == 7
            module.stuck_on = lost.node_id  # The second batch is already running.
            with killed_when(module.is_stuck.exists, cluster, lost):
                assert_same(next(batches), before[1])
                assert_same(next(batches), after)
            with pytest.raises(RuntimeError, match="closed") as failure:
                vectors[0].reset()
            assert "died" in str(failure.value.__cause__)
            engines.assert_fails_cleanly(vectors[1], "die")
