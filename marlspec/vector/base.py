"""What the three engines share: specs, seeding, and the way of data through one buffer."""

import operator
import os
import pickle
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from marlspec.data.buffer import Buffer
from marlspec.data.errors import SpecError, show_lines
from marlspec.data.steps import Step
from marlspec.envs.agents import kind_names
from marlspec.envs.base import EnvBase, overrides
from marlspec.envs.batches import OneThread
from marlspec.envs.buffered import BufferEnv, StandIn
from marlspec.envs.checkpoints import State
from marlspec.envs.edits import Edits
from marlspec.envs.findings import Finding
from marlspec.envs.schema import Schema
from marlspec.envs.seeding import read_seed
from marlspec.storage import diff
from marlspec.vector.shard import Description

Maker = Callable[[], EnvBase]
MakeEnv = Maker | Sequence[Maker]
"""One maker for all envs of a vector, or one for each."""

STARTUP_ALLOWANCE = 120.0
"""The seconds that workers have to start and make their envs, on top of the timeout."""


class VectorEnv(BufferEnv):
    """`n` envs with equal specs as one of batch size `(n,)`. An engine says where they run."""

    _closed = False
    _failure: BaseException | None = None
    """What closed it, unless the caller did."""

    @abstractmethod
    def _command(self, name: str, *arguments: Any) -> list[Any]:
        """Calls a method of every `Shard`, with the buffers in step before and after."""

    @abstractmethod
    def _allocate(self, schema: Schema, adapted: bool) -> tuple[Buffer, Buffer]:
        """Makes the two buffers, and attaches the shards to them."""

    @abstractmethod
    def _release(self) -> None:
        """Closes the envs, and ends all that was started for them."""

    def _set_up(self, descriptions: list[list[Description | None]], adapted: bool = True) -> None:
        """Unless `adapted` is false, envs that all come from an adapter share the buffer."""
        first = _agreed(descriptions)
        count = sum(map(len, descriptions))
        EnvBase.__init__(self, count, first.specs.device)  # The envs have chosen the device.
        self._one_thread = OneThread()
        self._specs, self._samplers = first.specs.expand(count), first.samplers
        self.groups, self.kinds = first.groups, first.kinds
        self._follow_leaves()
        self._adapted = adapted and all(d.is_adapted for own in descriptions for d in own if d)
        served = Schema(first.specs, first.groups, kind_names(first.kinds, first.groups))
        buffer, self._written = self._allocate(served, self._adapted)
        self._use(served, buffer)
        self._stand_in: bytes | str = self._call("stand_in_maker")[0]

    @property
    def occupants(self) -> Any:
        """A list with each env's `occupants`."""
        return [each for shard in self._call("occupants") for each in shard]

    def render(self) -> list[Any]:
        """What each env's `render` returns."""
        return [each for shard in self._call("render") for each in shard]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of each raw env, and gives the list of results.

        The raw env is `unwrapped`, or the env itself if it has none. A wrapper of PettingZoo's
        that lacks the method is looked through. Under a transform, the vector is `env.base_env`.

        Raises:
            AttributeError: An env has no such method. None is called then.

        >>> from marlspec import SerialEnv, from_pettingzoo
        >>> with SerialEnv(2, lambda: from_pettingzoo("mpe2.simple_v3")) as env:
        ...     env.call("action_space", "agent_0")
        [Discrete(5), Discrete(5)]
        """
        if lacking := [i for shard in self._call("lacking", name) for i in shard]:
            raise AttributeError(f"env {lacking[0]} has no method {name!r}")
        return [each for shard in self._call("call", name, args, kwargs) for each in shard]

    def set_seed(self, seed: int) -> None:
        """Seeds `generator`, and env `i` with `seed + i`."""
        super().set_seed(read_seed(seed, self.batch_size[0]))

    def close(self) -> None:
        if not self._closed:
            self._closed, self._running = True, False
            self._release()

    def _require_open(self) -> None:
        """Also waits for a running batch, whose workers use the buffers."""
        self._wait_for_batch()
        if self._closed:
            raise RuntimeError(f"this {type(self).__name__} is closed") from self._failure

    def _call(self, name: str, *arguments: Any) -> list[Any]:
        with self._one_thread:
            self._require_open()
            return self._command(name, *arguments)

    def _stand_in_maker(self) -> Callable[[], StandIn]:
        if isinstance(self._stand_in, str):
            raise SpecError(self._stand_in)
        maker: Callable[[], StandIn] = pickle.loads(self._stand_in)
        return maker

    def _first_picture(self) -> tuple[Any, float | None]:
        if overrides(self, VectorEnv, "render"):
            return super()._first_picture()
        picture, fps = self._call("first_picture")[0]
        return picture, fps

    def _set_seed(self, seed: int) -> None:
        self._call("seed", seed)

    def _own_state(self) -> State:
        return {"envs": [each for shard in self._call("states") for each in shard]}

    def _load_own(self, state: State) -> None:
        for refusal in self._call("load", state["envs"]):
            if refusal is not None:
                raise SpecError(refusal)

    def _restart(self, which: np.ndarray | None, options: Any, given: Sequence[int] = ()) -> None:
        self._running = False
        self._call("reset", None if which is None else which.tolist(), options, given)
        self._ran()

    def _advance(
        self,
        which: np.ndarray | None = None,
        given: Sequence[int] = (),
        written: Sequence[int] = (),
    ) -> None:
        self._running = False
        given = () if self._adapted else given or self._served.actions
        self._call("step", None if which is None else which.tolist(), given, written)
        self._ran()

    def _ran(self) -> None:
        self._running = True
        if self._findings is not None:
            self._findings += [found for shard in self._call("findings") for found in shard]

    def _report_to(self, findings: list[Finding] | None) -> None:
        self._findings = findings
        if not self._closed:
            self._call("listen", findings is not None)

    def _take_step(self, now: Step, edits: Edits | None, which: np.ndarray | None) -> None:
        if self._adapted:
            super()._take_step(now, edits, which)
            return
        tensordict = now.tensordict()
        schema, following = self._served, tensordict.get("next", None)
        # An outer transform may have given an observation another form. The env then keeps its own.
        given = self._buffer.write(tensordict, schema.actions + schema.states, schema.at_reset)
        if schema.actions and not set(given).intersection(schema.actions):
            raise SpecError(f"expected actions under {self.action_keys}, found none")
        written = () if following is None else self._written.write(following, (), schema.at_reset)
        self._advance(which, given, written)

    def _occupants_of(self, env: tuple[int, ...]) -> Any:
        return self.occupants[env[0]]


def split_envs(n: int, make_env: MakeEnv, workers: int | None) -> list[range]:
    """The envs of each worker. By default there is a worker for each core, up to `n`."""
    if operator.index(n) < 1:
        raise ValueError(f"expected at least 1 env, found {n}")
    makers_of(n, make_env)
    if workers is None:
        workers = (
            len(os.sched_getaffinity(0))
            if hasattr(os, "sched_getaffinity")
            else os.cpu_count() or 1
        )
    if operator.index(workers) < 1:
        raise ValueError(f"expected at least 1 worker, found {workers}")
    workers = min(workers, n)
    return [range(n * i // workers, n * (i + 1) // workers) for i in range(workers)]


def makers_of(n: int, make_env: MakeEnv) -> list[Maker]:
    """The maker of each env."""
    makers = list(make_env) if isinstance(make_env, list | tuple) else [make_env] * n
    if len(makers) != n:
        raise ValueError(f"expected a list of {n} makers, one for each env, found {len(makers)}")
    for maker in makers:
        if not callable(maker):
            found = type(maker).__name__
            raise TypeError(f"expected a function that makes a new env, found {found}")
    return makers  # type: ignore[return-value]


def show_envs(envs: range) -> str:
    """Such as `env 2, env 3`, so that a search for one env finds it."""
    return (
        ", ".join(f"env {i}" for i in envs)
        if len(envs) <= 8
        else f"env {envs[0]} to env {envs[-1]}"
    )


def read_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"expected a timeout above 0 seconds, or None, found {timeout}")
    return None if timeout == float("inf") else timeout


def _agreed(descriptions: list[list[Description | None]]) -> Description:
    first, *others = (description for shard in descriptions for description in shard)
    assert first is not None
    for i, other in enumerate(others, 1):
        if other is not None and other.specs != first.specs:
            lines = show_lines(diff(first.specs, other.specs), 10)
            raise SpecError(f"the specs of env 0 and env {i} differ:\n{lines}")
        if other is not None and other.groups != first.groups:
            raise SpecError(f"env 0 has the agents {first.groups}, but env {i} has {other.groups}")
        if other is not None and other.kinds != first.kinds:
            raise SpecError(f"env 0 has the kinds {first.kinds}, but env {i} has {other.kinds}")
    return first
