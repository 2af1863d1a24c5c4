"""The far end of `ParallelEnv` and `RayEnv`: a shard that answers messages."""

import gc
import mmap
import pickle
import sys
import traceback
import warnings
from contextlib import suppress
from functools import partial
from io import BufferedRandom, BufferedWriter, TextIOWrapper
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from marlspec.data.buffer import Buffer, buffer_bytes
from marlspec.data.shapes import Shape
from marlspec.envs.findings import EnvFailure
from marlspec.envs.loop import Plan
from marlspec.envs.schema import Schema
from marlspec.vector.collecting import Collector
from marlspec.vector.settings import Settings
from marlspec.vector.shard import Shard

_BUFFERED_FILES = TextIOWrapper, BufferedWriter, BufferedRandom

Payload = list[tuple[np.ndarray | None, dict[int, np.ndarray]]]
"""For each buffer in a message: its bytes, unless they are shared, and some of its objects."""
Warned = tuple[str, type[Warning], str, int]
"""A warning's text, class, file and line."""


class Reply(NamedTuple):
    succeeded: bool
    result: Any
    """On failure, an `EnvFailure` or a traceback."""
    payload: Payload
    warnings: list[Warned]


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
    """Answers each pickled `(name, arguments, payload)` with a pickled `Reply`.

    A step that leaves nothing to tell, as its results are in shared memory, gets an empty answer.
    """

    def __init__(self, memory: int | None = None) -> None:
        self._memory = memory
        self._shard: Any = None
        self._warnings: list[Warned] = []
        self._show_warning, warnings.showwarning = warnings.showwarning, self._keep_warning
        torch.set_num_threads(1)

    def answer(self, request: bytes) -> bytes:
        try:
            name, arguments, payload = pickle.loads(request)
            if name in ("step", "reset"):
                shard = self._shard
                unpack(payload, (shard.buffer, shard.written))
                getattr(shard, name)(*arguments)
                if self._memory is not None and not shard.buffer.objects and not self._warnings:
                    return b""
                return self._reply(True, None, [pack(shard.buffer, None, self._memory is None)])
            handler = getattr(self, f"_{name}", None) or getattr(self._shard, name)
            return self._reply(True, handler(*arguments), [])
        except EnvFailure as failure:
            return self._reply(False, failure, [])
        except Exception:
            return self._reply(False, traceback.format_exc(), [])

    def close(self) -> None:
        warnings.showwarning = self._show_warning
        if self._shard is not None:
            # A file that is collected as part of a cycle may be closed before it is flushed.
            files = [each for each in gc.get_objects() if type(each) in _BUFFERED_FILES]
            try:
                self._shard.close()
            finally:
                for file in files:
                    with suppress(OSError, ValueError):
                        file.flush()

    def _reply(self, succeeded: bool, result: object, payload: Payload) -> bytes:
        reply = dumps(Reply(succeeded, result, payload, self._warnings))
        self._warnings.clear()
        return reply

    def _keep_warning(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: object = None,
        line: str | None = None,
    ) -> None:
        self._warnings.append((str(message), category, filename, lineno))

    def _start(self, path: list[str], settings: Settings, makers: bytes, envs: range) -> Any:
        sys.path[:] = dict.fromkeys(self._search_path(path))
        settings.apply(envs.start)

        def make_known_env(make: Any) -> Any:
            settings.register_envs()
            return make()

        known = [partial(make_known_env, make) for make in pickle.loads(makers)]
        self._envs, self._shard = envs, Shard(known, envs.start)
        return self._shard.describe()

    def _search_path(self, parents: list[str]) -> list[str]:
        return [*parents, *sys.path]

    def _attach(self, plan: Any, n: int, adapted: bool) -> None:
        schema, envs = Schema(*plan), self._envs
        if self._memory is None:
            buffers = [Buffer(schema.layout, (len(envs),)) for _ in range(2)]
        else:
            whole = shared_buffers(self._memory, schema, (n,))
            buffers = [buffer.view(slice(envs.start, envs.stop)) for buffer in whole]
        self._shard.attach(schema, *buffers, adapted)

    def _prepare(self, count: int, layers: bytes, order: bytes, plan: Plan) -> str | None:
        """Gets ready to collect, and returns what keeps it from that. No env moves."""
        try:
            self._collector = Collector(self._shard, self._envs, count, layers, plan)
            self._collector.read(order)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _collect(self, order: bytes, seed: int) -> Any:
        return self._collector.collect(order, seed)


def serve(channel: int, memory: int) -> None:
    """The main function of a worker process, given its file descriptors.

    It returns when the parent hangs up, so that the interpreter ends as a script's does.
    """
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What an env says before it hangs is seen.
    connection, worker = Connection(channel), Worker(memory)
    with suppress(EOFError, OSError):
        while True:
            connection.send_bytes(worker.answer(connection.recv_bytes()))
    worker.close()
