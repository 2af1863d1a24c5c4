"""Many envs on Ray actors."""

import os
import random
import shutil
import signal
import site
import socket
import sys
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import torch

from marlspec import extras
from marlspec.data.buffer import Buffer
from marlspec.envs.schema import Schema
from marlspec.vector.base import STARTUP_ALLOWANCE, MakeEnv, read_timeout, split_envs
from marlspec.vector.remote import CLOSING_ALLOWANCE, RemoteEnv
from marlspec.vector.worker import GOING_ON, Worker

_HOME = "USERPROFILE" if sys.platform == "win32" else "HOME"
_TOKEN = Path(".ray", "auth_token")


class _Actor(Worker):
    def __init__(self, home: str | None) -> None:
        super().__init__()
        if home is not None:
            os.environ[_HOME] = home

    def answer(self, request: bytes, common: bytes = b"") -> Any:
        """The reply; in mid-batch, a reference to that of the call by which the actor goes on."""
        reply = super().answer(request, common)
        if reply != GOING_ON:
            return reply
        return extras.require("ray", "ray").get_runtime_context().current_actor.go_on.remote()

    def locate(self) -> tuple[str, int]:
        return socket.gethostname(), os.getpid()

    def _search_path(self, parents: list[str]) -> list[str]:
        # A runtime_env is the user's word on what the actors import.
        if extras.require("ray", "ray").get_runtime_context().runtime_env:
            return [*sys.path, *parents]
        return super()._search_path(parents)


class RayEnv(RemoteEnv):
    """`n` envs on Ray actors, as one env of batch size `(n,)`. It gives `SerialEnv`'s data.

    It needs the `ray` extra. It fails and closes as `ParallelEnv` does, and can't be copied or
    pickled either. Its actors are set up like that one's workers, but their default device is the
    CPU. If Ray is already initialised, that connection is used and left open.

    The actors are spread over the nodes in proportion to their CPUs, so a head without any gets
    none. They reserve no CPUs. On a cluster they have their node's working directory and
    environment variables, or those of the job's `runtime_env`, whose modules come before those on
    this process's import path.

    Args:
        n: The number of envs.
        make_env: Makes an unbatched env; or a list of `n` makers. What they import must be
            installed on every node.
        workers: The number of actors. By default one for each of the cluster's CPUs, up to `n`.
        timeout: The seconds that a step or a reset may take. Starting up has 120 more.
        address: The cluster to join, from one of its nodes. By default that of `RAY_ADDRESS`;
            without it a local Ray is started on loopback, and ended on `close`.

    Raises:
        ValueError: Ray is already connected to another cluster than `address`.
    """

    _shares_memory = False

    def __init__(
        self,
        n: int,
        make_env: MakeEnv,
        *,
        workers: int | None = None,
        timeout: float | None = 60.0,
        address: str | None = None,
    ) -> None:
        self._ray = ray = extras.require("ray", "ray")
        # Bad arguments are refused before Ray takes its time to start.
        split_envs(n, make_env, workers)
        read_timeout(timeout)
        self._actors: list[Any] = []
        user = object()
        _SESSION.join(ray, user, address)
        self._leave = partial(_leave, os.getpid(), ray, user, self._actors)
        self._finalizer = weakref.finalize(self, self._leave, CLOSING_ALLOWANCE)
        try:
            if workers is None:
                workers = max(int(ray.cluster_resources().get("CPU", 1)), 1)
            # The nodes may lack the driver's GPU.
            super().__init__(n, make_env, workers, timeout, torch.device("cpu"))
        except BaseException:
            self._finalizer()
            raise

    def _launch(self) -> None:
        ray = self._ray
        # Actors reserve no CPU, so more workers than CPUs, or two vectors, can't wait for ever.
        actor = ray.remote(num_cpus=0)(_Actor)
        while True:
            nodes = _nodes_for(ray, len(self._spans))
            for node in nodes:
                placed = actor.options(label_selector={"ray.io/node-id": node})
                self._actors.append(placed.remote(_SESSION.real_home))
            started = [each.locate.remote() for each in self._actors]
            ray.wait(started, num_returns=len(started), timeout=STARTUP_ALLOWANCE)
            if set(nodes) <= _cpus_by_node(ray).keys():
                return
            # Ray goes on listing a lost node for some seconds, and then fails its actors.
            while self._actors:
                ray.kill(self._actors.pop())

    def _make_buffers(self, schema: Schema) -> tuple[Buffer, Buffer]:
        return Buffer(schema.layout, self.batch_size), Buffer(schema.layout, self.batch_size)

    def _send(self, requests: list[bytes], common: bytes, timeout: float | None) -> None:
        if not self._ray.is_initialized():
            raise RuntimeError("Ray has been shut down")
        stored = self._ray.put(common) if common else common
        calls = zip(self._actors, requests)
        self._replies = [actor.answer.remote(request, stored) for actor, request in calls]

    def _receive(self, timeout: float | None) -> Iterator[tuple[int, bytes]]:
        ray, waiting = self._ray, {reply: i for i, reply in enumerate(self._replies)}
        self._replies = []
        heard = dict.fromkeys(waiting.values(), time.monotonic())
        while waiting:
            oldest = min(heard.values())
            left = None if timeout is None else max(oldest + timeout - time.monotonic(), 0)
            ready, _ = ray.wait(list(waiting), timeout=left)
            if not ready:
                raise self._timed_out([i for i in heard if heard[i] == oldest], timeout)
            i = waiting.pop(ready[0])
            try:
                reply = ray.get(ready[0])
            except ray.exceptions.RayError as error:
                raise RuntimeError(f"{self._who(i)} died: {error}") from None
            if isinstance(reply, bytes):
                del heard[i]
                yield i, reply
            else:
                waiting[reply], heard[i] = i, time.monotonic()

    def _end_workers(self, allowance: float) -> bool:
        self._finalizer.detach()
        return self._leave(allowance)


def _leave(owner: int, ray: ModuleType, user: object, actors: list[Any], allowance: float) -> bool:
    if os.getpid() != owner or user not in _SESSION.users:
        return True
    try:
        return not ray.is_initialized() or _ended(ray, actors, allowance)
    finally:
        for actor in actors if ray.is_initialized() else ():
            ray.kill(actor)
        _SESSION.leave(user)


def _ended(ray: ModuleType, actors: list[Any], allowance: float) -> bool:
    """Asks the actors to close their envs and end. True if all did within `allowance` seconds."""
    deadline = time.monotonic() + allowance
    places = [actor.locate.remote() for actor in actors]
    for actor in actors:
        actor.close.remote()
    ends = [actor.__ray_terminate__.remote() for actor in actors]
    _, late = ray.wait(ends, num_returns=len(ends), timeout=allowance) if ends else ([], [])
    # Ray counts an actor as ended before its exit handlers have run, and may kill it then.
    psutil = extras.require("psutil", "ray")
    for place in places:
        with suppress(ray.exceptions.RayError, psutil.Error):
            host, pid = ray.get(place, timeout=0)
            if host == socket.gethostname():
                psutil.Process(pid).wait(max(deadline - time.monotonic(), 0))
    return not late


# The connection to Ray, and where on it the actors go


class _Session:
    """If a `RayEnv` connected to Ray, the last one to close disconnects.

    Attributes:
        real_home: The user's home folder, while a Ray runs that was started in another.
    """

    def __init__(self) -> None:
        self.users: set[object] = set()
        self.real_home: str | None = None
        self._cleanup: ExitStack | None = None
        self._address: str | None = None

    def join(self, ray: ModuleType, user: object, address: str | None) -> None:
        if not ray.is_initialized():
            self._connect(ray, address)
        elif address and address not in ("auto", self._address):
            _require_connected_to(ray, address)
        self.users.add(user)

    def leave(self, user: object) -> None:
        self.users.remove(user)
        if self._cleanup is not None and not self.users:
            with _keeping_the_stop_handler():
                self._cleanup.close()
            self._cleanup = self._address = self.real_home = None

    def _connect(self, ray: ModuleType, address: str | None) -> None:
        if not address or address == "auto":
            address = os.environ.get("RAY_ADDRESS") or address or "local"
        self.real_home = str(Path.home()) if address == "local" else None
        with _keeping_the_stop_handler(), ExitStack() as cleanup:
            if address == "local":
                home = cleanup.enter_context(TemporaryDirectory(prefix="marlspec-ray-"))
                with on_loopback(Path(home)):
                    # If Ray finds a TPU, it asks Google's metadata address about it.
                    ray.init(
                        "local",
                        resources={"TPU": 0},
                        include_dashboard=False,
                        logging_level="ERROR",
                    )
            else:
                ray.init(address, logging_level="ERROR")
            cleanup.callback(ray.shutdown)
            self.users, self._address, self._cleanup = set(), address, cleanup.pop_all()


_SESSION = _Session()


@contextmanager
def _keeping_the_stop_handler() -> Iterator[None]:
    """Ray replaces the script's handler of `SIGTERM` when it connects, and when it disconnects."""
    stop = getattr(signal, "SIGBREAK", signal.SIGTERM)  # On Windows, Ray takes that one.
    handler = signal.getsignal(stop)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(stop, handler)


@contextmanager
def on_loopback(home: Path) -> Iterator[None]:
    """A Ray that is started inside listens only on loopback, and contacts no other address.

    Ray uses loopback if clusters are off, as they are on macOS. It reads that switch when it is
    imported, so this sets the variable for its new processes, and the constant for this one.

    Even with usage statistics off, Ray asks the cloud providers' metadata addresses where it runs,
    unless it finds a certain file in the home folder. So it starts in the empty folder `home`.
    """
    constants: Any = extras.require("ray._private.ray_constants", "ray")
    clusters_were_on = constants.ENABLE_RAY_CLUSTER
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    has_token = (Path.home() / _TOKEN).is_file()
    if has_token:
        (home / _TOKEN).parent.mkdir()
        shutil.copy(Path.home() / _TOKEN, home / _TOKEN)
    changes = {
        _HOME: str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = clusters_were_on
        for name in changes.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)
        # Ray makes a token once in a process, and its later starts need it when `home` is gone.
        if not has_token and (home / _TOKEN).is_file():
            os.environ["RAY_AUTH_TOKEN"] = (home / _TOKEN).read_text()


def _cpus_by_node(ray: ModuleType) -> dict[str, float]:
    return {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}


def _nodes_for(ray: ModuleType, actors: int) -> list[str]:
    """A node for each actor, in proportion to the nodes' CPUs."""
    cpus = _cpus_by_node(ray)
    if not any(cpus.values()):
        warnings.warn("no node of Ray's has a CPU, so the envs run on those without", stacklevel=2)
        cpus = dict.fromkeys(cpus, 1)
    nodes = [node for node in cpus if cpus[node]]
    random.SystemRandom().shuffle(nodes)  # Else all small vectors would share the first nodes.
    taken: Counter[str] = Counter()
    for _ in range(actors):
        taken[min(nodes, key=lambda node: (taken[node] + 1) / cpus[node])] += 1
    return list(taken.elements())


def _require_connected_to(ray: ModuleType, address: str) -> None:
    advice = "pass no address, or call ray.shutdown() first"
    if "://" in address or ray.util.client.ray.is_connected():
        raise ValueError(f"Ray is already connected, perhaps not to {address!r}: {advice}")

    def located(address: str) -> tuple[str, str]:
        host, _, port = address.rpartition(":")
        host = host.strip("[]") if host.startswith("[") else socket.gethostbyname(host)
        is_here = host.startswith("127.") or host in ("::1", ray.util.get_node_ip_address())
        return "here" if is_here else host, port

    current = ray.get_runtime_context().gcs_address
    host, port = located(current)
    if (host, port) != (("here", port) if address == "local" else located(address)):
        raise ValueError(
            f"expected Ray at {address!r}, found it connected to {current!r}: {advice}"
        )
