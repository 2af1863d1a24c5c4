"""The far end of `ParallelEnv` and `RayEnv`: a shard that answers messages."""

import mmap
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch

from marlspec.data.buffer import Buffer, buffer_bytes
from marlspec.data.shapes import Shape
from marlspec.envs.findings import EnvFailure
from marlspec.envs.schema import Schema
from marlspec.envs.vector.shard import Shard

Payload = list[tuple[np.ndarray | None, dict[int, np.ndarray]]]
"""For each buffer in a message: its bytes, unless they are shared, and some of its objects."""


def shared_buffers(descriptor: int, schema: Schema, lead: Shape) -> tuple[Buffer, Buffer]:
    """A vector's two buffers, in a file that other processes map too."""
    raw = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(
        2, *lead, buffer_bytes(schema.layout)
    )
    return Buffer(schema.layout, lead, raw[0]), Buffer(schema.layout, lead, raw[1])


def pack(buffer: Buffer, columns: Any, with_bytes: bool) -> tuple[Any, dict[int, np.ndarray]]:
    objects = {i: array for i, array in buffer.objects.items() if columns is None or i in columns}
    return buffer.raw if with_bytes else None, objects


def unpack(payload: Payload, buffers: Any) -> None:
    for (raw, objects), buffer in zip(payload, buffers):
        if raw is not None:
            buffer.raw[...] = raw
        buffer.put_objects(objects)


def dumps(message: Any) -> bytes:
    """Pickles functions and classes of `__main__` by value, which the far end can't import."""
    return cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL)  # type: ignore[no-any-return]


class Worker:
    """Answers each pickled `(name, arguments, payload)` with `(succeeded, result, payload)`."""

    def __init__(self, memory: int | None = None) -> None:
        self._memory = memory
        self._shard: Any = None
        torch.set_num_threads(1)

    def answer(self, request: bytes) -> bytes:
        try:
            name, arguments, payload = pickle.loads(request)
            if name in ("step", "reset"):
                shard = self._shard
                unpack(payload, (shard.buffer, shard.written))
                getattr(shard, name)(*arguments)
                if self._memory is not None and not shard.buffer.objects:
                    return b""
                return dumps((True, None, [pack(shard.buffer, None, self._memory is None)]))
            handler = getattr(self, f"_{name}", None) or getattr(self._shard, name)
            return dumps((True, handler(*arguments), []))
        except EnvFailure as failure:
            return dumps((False, failure, []))
        except Exception:
            return dumps((False, traceback.format_exc(), []))

    def _start(self, path: list[str], make_env: bytes, envs: range) -> Any:
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        self._envs = envs
        self._shard = Shard(pickle.loads(make_env), envs.start, len(envs))
        return self._shard.describe()

    def _attach(self, specs: Any, n: int, adapted: bool) -> None:
        schema, envs = Schema(specs), self._envs
        if self._memory is None:
            buffers = [Buffer(schema.layout, (len(envs),)) for _ in range(2)]
        else:
            whole = shared_buffers(self._memory, schema, (n,))
            buffers = [buffer.view(slice(envs.start, envs.stop)) for buffer in whole]
        self._shard.attach(schema, *buffers, adapted)

    def _close(self) -> None:
        if self._shard is not None:
            self._shard.close()


def serve(channel: int, lifeline: int, memory: int) -> None:
    """The main function of a worker process, given its file descriptors."""
    threading.Thread(target=_outlive_nobody, args=(lifeline,), daemon=True).start()
    connection, worker = Connection(channel), Worker(memory)
    try:
        while True:
            connection.send_bytes(worker.answer(connection.recv_bytes()))
    except (EOFError, OSError):
        pass


def _outlive_nobody(lifeline: int) -> None:
    """Ends this worker and its children once the parent is gone, even inside an env's step."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
