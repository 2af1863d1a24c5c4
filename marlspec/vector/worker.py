"""The far end of `ParallelEnv` and `RayEnv`: a shard that answers messages."""

import gc
import pickle
import select
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from io import BufferedRandom, BufferedWriter, TextIOWrapper
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch

from marlspec.data.buffer import Buffer
from marlspec.data.errors import SpecError
from marlspec.envs.findings import EnvFailure
from marlspec.envs.schema import Schema
from marlspec.envs.seeding import derived
from marlspec.vector.collecting import HEARTBEAT, Collector, Setup, WorkerBatch
from marlspec.vector.pickling import dumps
from marlspec.vector.serialization import SentBuffer, packed_states
from marlspec.vector.shard import Shard
from marlspec.vector.shared_memory import shared_buffers

_BUFFERED_FILES = TextIOWrapper, BufferedWriter, BufferedRandom
_REGISTRIES = (
    ("pettingzoo", "aec_registry"),
    ("pettingzoo", "parallel_registry"),
    ("gymnasium", "registry"),
)

GOING_ON = b"going on"
"""The reply of a worker in mid-batch. Its engine passes it on, and calls `go_on` for the next."""

Registry = dict[str, Any]
Warned = tuple[str, type[Warning], str, int]
"""A warning's text, class, file and line."""


class Reply(NamedTuple):
    succeeded: bool
    result: Any
    """On failure, an `EnvFailure` or a traceback."""
    buffer: SentBuffer | None
    warnings: list[Warned]


class Settings:
    """What a script has set for its whole process, which a new interpreter wouldn't know of.

    It is made in the parent, and applied in each worker.

    Args:
        device: The default device for the workers.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._dtype = device, torch.get_default_dtype()
        self._socket_timeout = socket.getdefaulttimeout()
        self._seed = int(torch.randint(2**62, (), device="cpu"))
        self._pickled = {
            (module, name): _dumped(registry)
            for module, name in _REGISTRIES
            if (registry := getattr(sys.modules.get(module), name, None))
        }
        self._entries: list[tuple[Registry, Registry]] = []

    def apply(self, first_env: int) -> None:
        torch.set_default_dtype(self._dtype)
        if self._device.type != "cpu":
            torch.set_default_device(self._device)
        socket.setdefaulttimeout(self._socket_timeout)
        # Forked workers start with equal global generators.
        torch.manual_seed(derived(self._seed, first_env))
        np.random.seed()
        # A package that is imported here registers its ids a second time.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for (module, name), entries in self._pickled.items():
            self._entries.append((getattr(import_module(module), name), _loaded(entries)))

    def register_envs(self) -> None:
        """Makes the parent's ids known, over any that an import here has registered since."""
        for registry, entries in self._entries:
            registry.update(entries)


# An entry that can't travel is left out, as most are never used. Using it is an error.


def _dumped(registry: Registry) -> dict[str, bytes]:
    entries = {}
    for name, entry in registry.items():
        with suppress(Exception):
            entries[name] = dumps(entry)
    return entries


def _loaded(entries: dict[str, bytes]) -> Registry:
    registry = {}
    for name, entry in entries.items():
        with suppress(Exception):
            registry[name] = pickle.loads(entry)
    return registry


class Worker:
    """Answers each pickled `(name, arguments, buffers)` with a pickled `Reply`.

    A step that leaves nothing to tell, as its results are in shared memory, gets an empty answer.
    """

    def __init__(self, memory: int | None = None) -> None:
        self._memory = memory
        self._shard: Any = None
        self._warnings: list[Warned] = []
        self._show_warning, warnings.showwarning = warnings.showwarning, self._keep_warning
        torch.set_num_threads(1)

    def answer(self, request: bytes, common: bytes = b"") -> bytes:
        try:
            name, arguments, buffers = pickle.loads(request)
            if name in ("step", "reset"):
                return self._move(name, arguments, buffers)
            handler = getattr(self, f"_{name}", None) or getattr(self._shard, name)
            result = handler(common, *arguments) if common else handler(*arguments)
            return GOING_ON if result is GOING_ON else self._reply(True, result)
        except EnvFailure as failure:
            return self._reply(False, failure)
        except Exception:
            return self._reply(False, traceback.format_exc())

    def go_on(self) -> bytes:
        """Collects more of the running batch. The reply is the batch, or `GOING_ON` again."""
        return self.answer(pickle.dumps(("go_on", (), [])))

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

    def _move(self, name: str, arguments: Sequence[Any], buffers: list[SentBuffer]) -> bytes:
        """Answers a step or a reset."""
        shard, is_shared = self._shard, self._memory is not None
        for sent, buffer in zip(buffers, (shard.buffer, shard.written)):
            sent.write_to(buffer)
        getattr(shard, name)(*arguments)
        if is_shared and not shard.buffer.objects and not self._warnings:
            return b""
        return self._reply(True, None, SentBuffer.of(shard.buffer, self._results, is_shared))

    def _reply(self, succeeded: bool, result: object, buffer: SentBuffer | None = None) -> bytes:
        reply = dumps(Reply(succeeded, result, buffer, self._warnings))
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
        self._results = {*schema.at_reset, *schema.at_step}

    def _packed_states(self) -> bytes:
        return packed_states(self._shard.states)

    def _prepare(self, request: bytes, setup: Setup | None) -> str | None:
        """Gets ready for a batch, and returns what keeps it from that. No env moves."""
        try:
            if setup is not None:
                self._collector = Collector(self._shard, self._envs, setup)
            self._collector.read(request)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _collect(self, seed: int) -> WorkerBatch | SpecError | bytes:
        self._batch = self._collector.collect(seed)
        return self._go_on()

    def _go_on(self) -> WorkerBatch | SpecError | bytes:
        """A `SpecError`, as of an illegal action, is a result: it has left the envs unharmed."""
        end = time.monotonic() + HEARTBEAT
        try:
            for result in self._batch:
                if result is not None:
                    return result
                if time.monotonic() > end:
                    break
        except SpecError as error:
            return error
        return GOING_ON


def serve(channel: int, memory: int) -> None:
    """The main function of a worker process, given its file descriptors.

    It returns when the parent hangs up, so that the interpreter ends as a script's does.
    """
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What an env says before it hangs is seen.
    connection, worker = Connection(channel), Worker(memory)
    poller = select.poll()
    poller.register(channel, select.POLLOUT | select.POLLIN)  # The second tells of a hang-up.
    with suppress(EOFError, OSError):
        while True:
            request, common = connection.recv_bytes(), b""
            if not request:  # It announces a request with a common part.
                common, request = connection.recv_bytes(), connection.recv_bytes()
            reply = worker.answer(request, common)
            while reply == GOING_ON:
                # While the parent is learning it reads nothing, which must not hold the batch up.
                if poller.poll(0):
                    connection.send_bytes(GOING_ON)
                reply = worker.go_on()
            connection.send_bytes(reply)
    worker.close()
