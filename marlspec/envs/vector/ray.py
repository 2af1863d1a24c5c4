"""Many envs on Ray actors."""

import os
import site
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from marlspec import extras
from marlspec.data.buffer import Buffer
from marlspec.envs.schema import Schema
from marlspec.envs.vector.base import MakeEnv
from marlspec.envs.vector.remote import RemoteEnv
from marlspec.envs.vector.worker import Worker


class _Session:
    """The connection to Ray. If a `RayEnv` made it, the last one to close ends it."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._cleanup: ExitStack | None = None
        self.real_home: str | None = None

    def join(self, ray: Any, user: object, address: str | None) -> None:
        if not ray.is_initialized():
            with ExitStack() as cleanup:
                if address in (None, "local"):
                    self._start(ray, cleanup)
                else:
                    ray.init(address, logging_level="ERROR")
                cleanup.callback(ray.shutdown)
                self._users, self._cleanup = set(), cleanup.pop_all()
        self._users.add(user)

    def leave(self, ray: Any, user: object, actors: list[Any]) -> None:
        if user in self._users:
            self._users.remove(user)
            for actor in actors if ray.is_initialized() else ():
                ray.kill(actor)
            if self._cleanup is not None and not self._users:
                self._cleanup.close()
                self._cleanup = self.real_home = None

    def _start(self, ray: Any, cleanup: ExitStack) -> None:
        # Even with usage statistics off, Ray asks the cloud providers' metadata addresses where
        # it runs, unless it finds this file in the home folder. So it starts in a home of its own.
        home = cleanup.enter_context(TemporaryDirectory(prefix="marlspec-ray-"))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        if (settings := Path.home() / ".ray").is_dir():  # It holds the user's token.
            Path(home, ".ray").symlink_to(settings)
        self.real_home = str(Path.home())
        quiet = {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
        with patch.dict(os.environ, quiet):
            ray.init("local", include_dashboard=False, logging_level="ERROR")


class _Actor(Worker):
    def __init__(self, home: str | None) -> None:
        super().__init__()
        if home is not None:
            os.environ["HOME"] = home


_SESSION = _Session()


class RayEnv(RemoteEnv):
    """`n` envs on Ray actors, as one env of batch size `(n,)`. It gives `SerialEnv`'s data.

    It needs the `ray` extra, and fails as `ParallelEnv` does. If Ray is already initialised, that
    connection is used and left open.

    Args:
        n: The number of envs.
        make_env: Makes an unbatched env. What it imports must be installed on every node.
        workers: The number of actors, which are spread over the nodes. By default one for each of
            the cluster's CPUs, up to `n`.
        timeout: The seconds that a step or a reset may take. Starting up has 120 more.
        address: The cluster to join. By default a local Ray is started, and ended on `close`.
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
        self._ray: Any = extras.require("ray", "ray")
        self._actors: list[Any] = []
        user = object()
        self._finalizer = weakref.finalize(self, _SESSION.leave, self._ray, user, self._actors)
        self._finalizer.atexit = False  # Ray ends its own processes at exit.
        _SESSION.join(self._ray, user, address)
        try:
            if workers is None:
                workers = max(int(self._ray.cluster_resources().get("CPU", 1)), 1)
            super().__init__(n, make_env, workers, timeout)
        except BaseException:
            self._finalizer()
            raise

    def _launch(self) -> None:
        # Actors reserve no CPU, so more workers than CPUs, or two vectors, can't wait for ever.
        actor = self._ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_Actor)
        self._actors += [actor.remote(_SESSION.real_home) for _ in self._spans]

    def _make_buffers(self, schema: Schema) -> tuple[Buffer, Buffer]:
        return Buffer(schema.layout, self.batch_size), Buffer(schema.layout, self.batch_size)

    def _exchange(
        self, requests: list[bytes], timeout: float | None
    ) -> Iterator[tuple[int, bytes]]:
        ray, start = self._ray, time.monotonic()
        if not ray.is_initialized():
            raise RuntimeError("Ray has been shut down")
        calls = zip(self._actors, requests)
        waiting = {actor.answer.remote(request): i for i, (actor, request) in enumerate(calls)}
        while waiting:
            left = None if timeout is None else max(start + timeout - time.monotonic(), 0)
            ready, _ = ray.wait(list(waiting), timeout=left)
            if not ready:
                raise self._timed_out(sorted(waiting.values()), timeout)
            i = waiting.pop(ready[0])
            try:
                reply = ray.get(ready[0])
            except ray.exceptions.RayError as error:
                raise RuntimeError(f"{self._who(i)} died: {error}") from None
            yield i, reply

    def _kill(self) -> None:
        self._finalizer()
