"""The near end of `ParallelEnv` and `RayEnv`: sending commands to workers and reading replies."""

import pickle
import sys
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch

from marlspec.data.buffer import Buffer
from marlspec.envs.base import EnvBase
from marlspec.envs.batches import Batches
from marlspec.envs.checkpoints import State
from marlspec.envs.findings import EnvFailure
from marlspec.envs.loop import Loop
from marlspec.envs.schema import Schema
from marlspec.vector.base import (
    STARTUP_ALLOWANCE,
    MakeEnv,
    VectorEnv,
    makers_of,
    read_timeout,
    show_envs,
    split_envs,
)
from marlspec.vector.collecting import BatchesInWorkers, BatchesOfSteps
from marlspec.vector.pickling import dumps, pickled_makers
from marlspec.vector.serialization import SentBuffer, unpacked_states
from marlspec.vector.supervisor import GRACE
from marlspec.vector.worker import Settings, Warned

CLOSING_ALLOWANCE = 10.0
"""The seconds that workers have to close their envs and end."""


class RemoteEnv(VectorEnv):
    """A vector whose envs live in workers. Any failure of one closes it."""

    _shares_memory: bool
    _collecting: object = None
    """Stands for the batches whose episodes are running in the workers, if any are."""
    _finish_batch: Callable[[], None] | None = None
    """While a batch is running in the workers, what takes their replies."""
    _states: list[bytes]
    """Each worker's envs' states, as of the latest whole batch, seeding, load or `state_dict`."""
    _has_moved = False
    """Whether the caller has changed the envs since then, other than by a batch that was lost."""

    def __init__(
        self,
        n: int,
        make_env: MakeEnv,
        workers: int | None,
        timeout: float | None,
        default_device: torch.device,
    ) -> None:
        self._spans = split_envs(n, make_env, workers)
        self._timeout = read_timeout(timeout)
        self._in_step = True
        self._warned: dict[Any, Any] = {}
        makers = makers_of(n, make_env)
        try:
            pickles = [pickled_makers(makers[envs.start : envs.stop]) for envs in self._spans]
        except (pickle.PicklingError, TypeError) as error:
            raise TypeError(f"make_env can't be sent to a worker: {error}") from error
        path = [str(Path(entry).absolute()) for entry in sys.path]
        try:
            self._launch()
            settings = Settings(default_device)
            given = [(path, settings, *own) for own in zip(pickles, self._spans)]
            timeout = self._timeout and self._timeout + STARTUP_ALLOWANCE
            self._set_up(self._ask_each("start", given, timeout))
            self._keep_states()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _launch(self) -> None:
        """Starts a worker for each of `_spans`."""

    @abstractmethod
    def _make_buffers(self, schema: Schema) -> tuple[Buffer, Buffer]: ...

    @abstractmethod
    def _send(self, requests: list[bytes], common: bytes, timeout: float | None) -> None:
        """Has each worker call `answer(request, common)`, and doesn't wait for the replies.

        `common` is empty, or holds what is large and the same for all, such as a policy.
        """

    @abstractmethod
    def _receive(self, timeout: float | None) -> Iterator[tuple[int, bytes]]:
        """Yields `(worker, reply)` as the replies to the latest `_send` come.

        `GOING_ON` isn't yielded: that worker goes on by itself, and has `timeout` seconds anew.
        """

    @abstractmethod
    def _end_workers(self, allowance: float) -> bool:
        """Lets the workers close their envs and end, and kills the late. True if none was."""

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} can't be copied or pickled: "
            "make another, and let it load this one's state_dict()"
        )

    def _allocate(self, schema: Schema, adapted: bool) -> tuple[Buffer, Buffer]:
        buffers = self._make_buffers(schema)
        self._views = [[f.view(slice(s.start, s.stop)) for f in buffers] for s in self._spans]
        self._sends_buffers = bool(buffers[0].objects) or not self._shares_memory
        plan = schema.specs, schema.groups, schema.names
        request = dumps(("attach", (plan, self.batch_size[0], adapted), []))
        self._ask([request] * len(self._spans), self._timeout and self._timeout + STARTUP_ALLOWANCE)
        return buffers

    def _command(self, name: str, *arguments: Any) -> list[Any]:
        if name == "reset":
            self._collecting = None
        if name in ("step", "reset", "call"):
            self._has_moved = True
        if name not in ("step", "reset"):
            requests = [dumps((name, arguments, []))] * len(self._spans)
        elif not self._sends_buffers:
            dump = pickle.dumps if name == "step" else dumps
            requests = [dump((name, arguments, []))] * len(self._spans)
        else:
            requests = [
                dumps((name, arguments, self._inputs(name, arguments, views)))
                for views in self._views
            ]
        return self._ask(requests, self._timeout)

    def _inputs(self, name: str, arguments: Any, views: list[Buffer]) -> list[SentBuffer]:
        """The parts of the buffers that a worker must have, and can't see in shared memory."""
        given, written = arguments[1:] if name == "step" else (arguments[-1], ())
        columns = given or (self._served.actions if name == "step" else ())
        wanted = [columns, written] if written else [columns] if columns else []
        return [SentBuffer.of(v, c, self._shares_memory) for v, c in zip(views, wanted)]

    def _set_seed(self, seed: int) -> None:
        super()._set_seed(seed)
        self._keep_states()

    def _own_state(self) -> State:
        if not self._closed:
            # A worker that is found lost here has cost nothing yet. The next use raises its error.
            with suppress(RuntimeError, TimeoutError):
                self._keep_states()
        elif self._has_moved and self._failure is None:
            self._require_open()
        return {"envs": [state for own in self._states for state in unpacked_states(own)]}

    def _load_own(self, state: State) -> None:
        super()._load_own(state)
        self._keep_states()

    def _keep_states(self) -> None:
        self._states, self._has_moved = self._call("packed_states"), False

    def _make_batches(self, env: EnvBase, loop: Loop, in_workers: bool, prefetch: bool) -> Batches:
        if in_workers:
            self._require_open()
            return BatchesInWorkers(env, self, loop, prefetch)
        return BatchesOfSteps(env, self, loop, prefetch)

    def _wait_for_batch(self) -> None:
        finish, self._finish_batch = self._finish_batch, None
        if finish is not None:
            finish()

    def close(self) -> None:
        super().close()
        self._wait_for_batch()  # With the workers gone, it only marks the batch as lost.

    def _ask_each(
        self, name: str, arguments: Sequence[Any], timeout: float | None, common: bytes = b""
    ) -> list[Any]:
        """Calls a method of each worker, with arguments of its own."""
        self._request([dumps((name, own, [])) for own in arguments], timeout, common)
        return self._results(timeout)

    def _ask(self, requests: list[bytes], timeout: float | None) -> list[Any]:
        self._request(requests, timeout)
        return self._results(timeout)

    def _request(self, requests: list[bytes], timeout: float | None, common: bytes = b"") -> None:
        """The first half of `_ask`."""
        self._require_open()
        self._in_step = False
        try:
            self._send(requests, common, timeout)
        except BaseException as error:
            self._fail(error)
            raise

    def _results(self, timeout: float | None) -> list[Any]:
        """The second half."""
        self._require_open()
        results: list[Any] = [None] * len(self._spans)
        warned: list[Warned] = []
        try:
            for i, reply in self._receive(timeout):
                if reply:
                    succeeded, results[i], buffer, news = pickle.loads(reply)
                    warned += news
                    if not succeeded:
                        if isinstance(results[i], EnvFailure):
                            raise results[i]
                        raise RuntimeError(f"{self._who(i)} failed:\n{results[i]}")
                    if buffer is not None:
                        buffer.write_to(self._views[i][0])
            self._in_step = True
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            for warning in warned:
                warnings.warn_explicit(*warning, registry=self._warned)
        return results

    def _fail(self, error: BaseException) -> None:
        """For Ctrl-C too: with replies still on their way, no later command could be trusted."""
        # The error itself would keep the buffers alive, through its traceback.
        self._failure = RuntimeError(f"it was closed by {type(error).__name__}: {error}")
        self.close()

    def _release(self) -> None:
        if not self._end_workers(CLOSING_ALLOWANCE if self._in_step else GRACE) and self._in_step:
            message = f"killed workers that hadn't ended {CLOSING_ALLOWANCE:g} s after close()"
            warnings.warn(message, stacklevel=3)

    def _who(self, i: int) -> str:
        return f"the worker of {show_envs(self._spans[i])}"

    def _timed_out(self, late: list[int], timeout: float | None) -> TimeoutError:
        return TimeoutError(f"{'; '.join(map(self._who, late))} didn't answer in {timeout:g} s")
