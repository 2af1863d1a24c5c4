"""Many envs in worker processes, over shared memory."""

import os
import select
import signal
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection

import torch

from marlspec.data.buffer import Buffer, buffer_bytes
from marlspec.envs.schema import Schema
from marlspec.vector.base import MakeEnv
from marlspec.vector.remote import CLOSING_ALLOWANCE, RemoteEnv
from marlspec.vector.shared_memory import nameless_file, reserve, shared_buffers
from marlspec.vector.supervisor import EXIT, hang_up
from marlspec.vector.worker import GOING_ON

# A new interpreter is safe where torch has started threads, which a fork of this one is not.
# Unlike multiprocessing's "spawn" it doesn't run the caller's script again.
_PROGRAM = (
    "import sys; sys.path[:0] = sys.argv[2:];"
    "from marlspec.vector.supervisor import main; main(*map(int, sys.argv[1].split()))"
)


class ParallelEnv(RemoteEnv):
    """`n` envs in worker processes, as one env of batch size `(n,)`. It gives `SerialEnv`'s data.

    Fixed-size entries travel through shared memory, which doesn't count against `/dev/shm`. A
    worker sends the lists of a dynamic entry as one array, and pickles non-tensor ones. If an env
    raises or a worker dies, the error is a `RuntimeError` that names the env; a hang is a
    `TimeoutError`. Either closes this env, as Ctrl-C does. It needs a POSIX system, and can't be
    copied or pickled.

    The workers are forked from one new interpreter. That is safe where torch has started threads,
    needs no `__main__` guard, and takes a few seconds. On Linux without a GPU torch is imported
    once for all of them; elsewhere each imports its own.

    A worker has one torch thread. From this process it takes the import path, torch's default
    dtype and device, the default socket timeout, and the ids registered with PettingZoo and
    Gymnasium. Its warnings are raised here. Its global random generators are its own, so an env
    that draws from those differs from engine to engine.

    On `close` each worker closes its envs and ends as a script does: files are flushed, and
    `atexit` handlers run. One that takes more than 10 seconds is killed, with a warning. After a
    failure the limit is 3 seconds.

    Args:
        n: The number of envs.
        make_env: Makes an unbatched env. It may be a lambda, a closure, or a list of `n`.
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
        self._group: _ProcessGroup | None = None
        super().__init__(n, make_env, workers, timeout, torch.get_default_device())

    def _launch(self) -> None:
        self._group = group = _ProcessGroup(len(self._spans))
        self._finalizer = weakref.finalize(self, group.end, CLOSING_ALLOWANCE)

    def _make_buffers(self, schema: Schema) -> tuple[Buffer, Buffer]:
        assert self._group is not None
        reserve(self._group.memory, 2 * self.batch_size[0] * buffer_bytes(schema.layout))
        return shared_buffers(self._group.memory.fileno(), schema, self.batch_size)

    def _send(self, requests: list[bytes], common: bytes, timeout: float | None) -> None:
        assert self._group is not None
        self._group.limit_transfers(timeout)
        for i, (connection, request) in enumerate(zip(self._group.connections, requests)):
            try:
                if common:
                    connection.send_bytes(b"")
                    connection.send_bytes(common)
                connection.send_bytes(request)
            except OSError as error:
                raise self._lost(i, error, timeout) from None

    def _receive(self, timeout: float | None) -> Iterator[tuple[int, bytes]]:
        assert self._group is not None
        connections, poller = self._group.connections, select.poll()
        workers = {connection.fileno(): i for i, connection in enumerate(connections)}
        for source in self._group.reports.fileno(), *workers:
            poller.register(source, select.POLLIN)
        heard = dict.fromkeys(workers.values(), time.monotonic())
        i = 0
        while heard:
            try:
                for descriptor, _ in poller.poll(250):
                    if descriptor not in workers:
                        raise EOFError
                    i = workers[descriptor]
                    reply = connections[i].recv_bytes()
                    if reply == GOING_ON:
                        heard[i] = time.monotonic()
                        continue
                    poller.unregister(descriptor)
                    del heard[i]
                    yield i, reply
            except (EOFError, OSError) as error:
                raise self._lost(i, error, timeout) from None
            if timeout is not None:
                limit = time.monotonic() - timeout
                late = [i for i in heard if heard[i] < limit and not connections[i].poll()]
                if late:
                    raise self._timed_out(late, timeout)

    def _lost(self, i: int, error: Exception, timeout: float | None) -> Exception:
        """What it means that a message to or from worker `i` has failed."""
        assert self._group is not None
        if isinstance(error, BlockingIOError):
            return self._timed_out([i], timeout)
        dead, cause = self._group.first_death() or (i, "")
        return RuntimeError(f"{self._who(dead)} died{cause}")

    def _end_workers(self, allowance: float) -> bool:
        # The mapping goes with the last array over it.
        for name in ("_buffer", "_written", "_views", "_ends", "_action_reader"):
            self.__dict__.pop(name, None)
        if self._group is None:
            return True
        self._finalizer.detach()
        return self._group.end(allowance)


class _ProcessGroup:
    """A supervisor and its workers, in a process group of their own, and the ways to reach them."""

    def __init__(self, workers: int) -> None:
        self._owner = os.getpid()
        self._limit: float | None = None
        with ExitStack() as kept, ExitStack() as handed_over:
            self.memory = kept.enter_context(nameless_file())
            near_ends, far_ends = [], []
            for _ in range(1 + workers):
                near, far = socket.socketpair()
                near_ends.append(kept.enter_context(near))
                far_ends.append(handed_over.enter_context(far).fileno())
                for end in (near, far):
                    end.setblocking(True)  # `socket.setdefaulttimeout` makes new ones not.
            self.reports, *self._channels = near_ends
            self.connections = [
                kept.enter_context(Connection(os.dup(near.fileno()))) for near in self._channels
            ]
            passed = far_ends[0], self.memory.fileno(), *far_ends[1:]
            numbers = " ".join(map(str, (self._owner, int(_can_fork_torch()), *passed)))
            # In a session of their own, the workers don't see the terminal's Ctrl-C.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, numbers, *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,
            )
            self._handles = kept.pop_all()

    def limit_transfers(self, timeout: float | None) -> None:
        """Keeps a stopped worker from blocking a large message for ever."""
        if timeout is not None and timeout != self._limit:
            self._limit, limit = timeout, struct.pack("ll", int(min(timeout, 2**31 - 2)) + 1, 0)
            for channel in self._channels:
                for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                    channel.setsockopt(socket.SOL_SOCKET, option, limit)

    def first_death(self) -> tuple[int, str] | None:
        """Which worker has died and how, if the supervisor lives to tell."""
        self.reports.settimeout(2)
        try:
            i, code = EXIT.unpack(self.reports.recv(EXIT.size))
        except (OSError, struct.error):
            return None
        if code < 0:
            return i, f" of signal {-code} ({signal.strsignal(-code)})"
        return i, f" with exit code {code}"

    def end(self, allowance: float) -> bool:
        """Hangs up, and kills what hasn't ended after `allowance` seconds. True if all had."""
        if os.getpid() != self._owner:
            return True
        with self._handles:
            try:
                for channel in self._channels:
                    hang_up(channel)
                hang_up(self.reports)
                self._supervisor.wait(allowance)
            except subprocess.TimeoutExpired:
                return False
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._supervisor.pid, signal.SIGKILL)
                self._supervisor.wait()
        return True


def _can_fork_torch() -> bool:
    """Imports may wake a GPU's driver, or macOS's frameworks, and neither survives a fork."""
    return sys.platform == "linux" and not (torch.cuda.device_count() or torch.xpu.device_count())
