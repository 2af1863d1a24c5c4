"""Many envs in worker processes, over shared memory."""

import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from marlspec.data.buffer import Buffer, buffer_bytes
from marlspec.envs.schema import Schema
from marlspec.envs.vector.base import MakeEnv
from marlspec.envs.vector.remote import RemoteEnv
from marlspec.envs.vector.worker import shared_buffers

# A new interpreter is safe where torch has started threads, which a fork is not. Unlike
# multiprocessing's "spawn" it doesn't run the caller's script again, and needs no helper process.
_PROGRAM = (
    "import sys; sys.path[:0] = sys.argv[4:];"
    "from marlspec.envs.vector.worker import serve; serve(*map(int, sys.argv[1:4]))"
)
_SHARED_MEMORY = Path("/dev/shm")


class ParallelEnv(RemoteEnv):
    """`n` envs in worker processes, as one env of batch size `(n,)`. It gives `SerialEnv`'s data.

    Fixed-size entries travel through shared memory, and only dynamic and non-tensor ones are
    pickled. If an env raises or a worker dies, the error is a `RuntimeError` that names the env;
    a hang is a `TimeoutError`. Either closes this env, as Ctrl-C does. It needs a POSIX system.

    Args:
        n: The number of envs.
        make_env: Makes an unbatched env. It may be a lambda or a closure.
        workers: The number of processes. By default one for each core, up to `n`.
        timeout: The seconds that a step or a reset may take. Starting up has 120 more.

    >>> from marlspec import from_pettingzoo
    >>> with ParallelEnv(2, lambda: from_pettingzoo("mpe2.simple_v3"), workers=1) as env:
    ...     env.rollout(10).batch_size
    torch.Size([2, 10])
    """

    _shares_memory = True

    def __init__(
        self, n: int, make_env: MakeEnv, *, workers: int | None = None, timeout: float | None = 60.0
    ) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._files: list[Any] = []
        self._finalizer = weakref.finalize(
            self, _end, os.getpid(), self._processes, self._connections, self._files
        )
        super().__init__(n, make_env, workers, timeout)

    def _launch(self) -> None:
        # The file has no name, so nothing of it is left however the processes end.
        folder = _SHARED_MEMORY if _SHARED_MEMORY.is_dir() else None
        self._memory = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        lifeline, held = socket.socketpair()
        self._files += [self._memory, held]
        with lifeline:
            for _ in self._spans:
                near, far = socket.socketpair()
                with near, far:
                    if self._timeout is not None:
                        # A stopped worker must not block a large send for ever.
                        limit = struct.pack("ll", int(min(self._timeout, 2**31 - 200)) + 1, 0)
                        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
                    passed = far.fileno(), lifeline.fileno(), self._memory.fileno()
                    command = [sys.executable, "-c", _PROGRAM, *map(str, passed), *sys.path]
                    # In a session of its own, a worker doesn't see the terminal's Ctrl-C.
                    self._processes.append(
                        subprocess.Popen(
                            command,
                            stdin=subprocess.DEVNULL,
                            pass_fds=passed,
                            start_new_session=True,
                        )
                    )
                    self._connections.append(Connection(near.detach()))

    def _make_buffers(self, schema: Schema) -> tuple[Buffer, Buffer]:
        self._memory.truncate(2 * self.batch_size[0] * buffer_bytes(schema.layout))
        return shared_buffers(self._memory.fileno(), schema, self.batch_size)

    def _exchange(
        self, requests: list[bytes], timeout: float | None
    ) -> Iterator[tuple[int, bytes]]:
        poller, waiting = select.poll(), {}
        i = 0
        try:
            for i, (connection, request) in enumerate(zip(self._connections, requests)):
                connection.send_bytes(request)
                poller.register(connection, select.POLLIN)
                waiting[connection.fileno()] = i
            start = time.monotonic()
            while waiting:
                ready = poller.poll(250)
                for descriptor, _ in ready:
                    poller.unregister(descriptor)
                    i = waiting.pop(descriptor)
                    yield i, self._connections[i].recv_bytes()
                for i in () if ready else waiting.values():
                    # A child of the env's may hold the socket open after the worker has died.
                    if self._processes[i].poll() is not None:
                        raise EOFError
                if not ready and timeout is not None and time.monotonic() - start > timeout:
                    break
        except BlockingIOError:
            raise self._timed_out([i], timeout) from None
        except (EOFError, ConnectionError):
            raise RuntimeError(f"{self._who(i)} died{self._cause_of_death(i)}") from None
        if waiting:
            raise self._timed_out(sorted(waiting.values()), timeout)

    def _cause_of_death(self, i: int) -> str:
        try:
            code = self._processes[i].wait(2)
        except subprocess.TimeoutExpired:
            return ""
        return (
            f" of signal {-code} ({signal.strsignal(-code)})"
            if code < 0
            else f" with exit code {code}"
        )

    def _kill(self) -> None:
        self._finalizer()
        # The mapping goes with the last array over it.
        for name in ("_buffer", "_written", "_views", "_ends", "_action_reader"):
            self.__dict__.pop(name, None)


def _end(owner: int, processes: list[Any], *handles: list[Any]) -> None:
    if os.getpid() != owner:
        return
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        process.wait()
    for group in handles:
        for handle in group:
            handle.close()
