"""The process that forks a `ParallelEnv`'s workers and watches over them.

It runs no env, so it can end the workers whatever they are doing, even if they hold the GIL.
"""

import gc
import os
import signal
import socket
import struct
import time
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

EXIT = struct.Struct("ii")
"""The report of a worker's end: its index and its exit code."""
GRACE = 3.0
"""The seconds that workers have to end by themselves after a failure."""

_WORKER = "marlspec.vector.worker"


def main(parent: int, preload: int, reports: int, memory: int, *descriptors: int) -> None:
    """Starts a worker on each of the `descriptors`. It returns in the workers only.

    With `preload`, torch is imported once for all. It has done no work yet, so a fork is safe.
    """
    if preload:
        import_module(_WORKER)
        gc.freeze()  # Else each worker's collector would touch, and so copy, all shared pages.
    channels = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    workers = {}
    for i, channel in enumerate(channels):
        if pid := os.fork():
            workers[pid] = i
            continue
        own = channel.detach()
        os.close(reports)
        for other in channels:
            other.close()
        import_module(_WORKER).serve(own, memory)
        return
    _watch(parent, reports, workers, channels)


def hang_up(channel: socket.socket) -> None:
    """Ends a connection for both sides, also if a forked child has a copy of it."""
    with suppress(OSError):
        channel.shutdown(socket.SHUT_RDWR)


def _watch(
    parent: int, reports: int, workers: dict[int, int], channels: list[socket.socket]
) -> NoReturn:
    deadline = float("inf")
    try:
        while workers and time.monotonic() < deadline:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in workers:
                i = workers.pop(pid)
                with suppress(OSError):
                    os.write(reports, EXIT.pack(i, os.waitstatus_to_exitcode(status)))
                hang_up(channels[i])
                continue
            if os.getppid() != parent:
                deadline = min(deadline, time.monotonic() + GRACE)
                for channel in channels:
                    hang_up(channel)
            time.sleep(0.05)
    finally:
        # The group is this process, any workers that are left, and what their envs started.
        os.killpg(0, signal.SIGKILL)
    raise SystemExit
