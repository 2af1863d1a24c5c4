"""Some of a vector's envs, stepped in one process on their parts of a buffer."""

import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pickle import PicklingError
from typing import Any, NamedTuple

import cloudpickle

from marlspec.data.buffer import Buffer
from marlspec.data.errors import SpecError
from marlspec.envs.base import EnvBase
from marlspec.envs.buffered import BufferEnv, Runner
from marlspec.envs.checkpoints import State
from marlspec.envs.findings import EnvFailure, Finding
from marlspec.envs.sampling import Samplers
from marlspec.envs.schema import Schema
from marlspec.envs.seeding import nesting
from marlspec.specs.composite import CompositeSpec
from marlspec.vector.runners import OneByOne, runner_for


class Description(NamedTuple):
    """What a vector needs to know of an env."""

    specs: CompositeSpec
    groups: dict[str, list[Hashable]]
    samplers: Samplers
    is_adapted: bool
    kinds: dict[str, list[Hashable]] | None
    """`None` unless the env names its kinds."""


class Shard:
    """Envs `first` and on. Each method is one command of the vector's.

    The buffers have lead `(len(envs),)`. The first holds a step's inputs and then its results; the
    second, what a policy wrote under `"next"`.
    """

    def __init__(self, makers: Iterable[Callable[[], EnvBase]], first: int) -> None:
        self._first = first
        self.envs: list[EnvBase] = []
        self._runner: Runner = OneByOne([])
        made: set[int] = set()
        try:
            for i, make_env in enumerate(makers):
                with self._blaming(i):
                    env = _checked(make_env())
                    if id(_innermost(env)) in made:
                        raise SpecError("expected make_env to make a new env, found the same again")
                    made.add(id(_innermost(env)))
                    self.envs.append(env)
        except BaseException:
            self.close()
            raise

    def describe(self) -> list[Description | None]:
        """Each env's description; `None` for one that is like the first, to keep replies small."""
        all_of = [
            Description(env._specs, env.groups, env._samplers, _is_adapted(env), env.kinds)
            for env in self.envs
        ]
        first = all_of[0]
        return [
            first,
            *(
                None if d._replace(samplers={}) == first._replace(samplers={}) else d
                for d in all_of[1:]
            ),
        ]

    def stand_in_maker(self) -> bytes | str:
        """That of the first env as a pickle, which outlasts the env; or why there is none."""
        env = self.envs[0]
        if not (isinstance(env, BufferEnv) and self.adapted):
            return (
                f"{BufferEnv._NO_STAND_IN}, found a vector of others or of transformed ones: "
                "put transforms around the vector"
            )
        try:
            pickled: bytes = cloudpickle.dumps(env._stand_in_maker())
        except (SpecError, TypeError, PicklingError) as error:
            return str(error)
        return pickled

    def attach(self, schema: Schema, buffer: Buffer, written: Buffer, adapted: bool) -> None:
        self.buffer, self.written, self.adapted = buffer, written, adapted
        self._runner = runner_for(self.envs, schema, buffer, written, adapted)
        self._found: list[list[Finding]] = []

    def listen(self, on: bool) -> None:
        """Starts or stops collecting what a check would find in each env alone."""
        self._found = [[] for _ in self.envs]
        for i, found in enumerate(self._found):
            self._runner.report_to(i, found if on else None)

    def findings(self) -> list[Finding]:
        """What has been found since the last call."""
        result = [f.in_env((i,)) for i, own in enumerate(self._found, self._first) for f in own]
        for own in self._found:
            own.clear()
        return result

    def seed(self, seed: int) -> None:
        with nesting(None):
            self._each(lambda i, env: env.set_seed(seed + i))

    def states(self) -> list[State]:
        return self._each(lambda _, env: env.state_dict())

    def load(self, states: Sequence[State]) -> str | None:
        """Gives the envs their states, out of the whole vector's. Returns any refusal."""
        for i, env in enumerate(self.envs):
            with self._blaming(i):
                try:
                    env.load_state_dict(states[self._first + i])
                except (KeyError, TypeError, ValueError) as error:
                    return f"env {self._first + i}: {error}"
        return None

    def lacking(self, name: str) -> list[int]:
        """The envs that have no such method."""
        return [i for i, env in enumerate(self.envs, self._first) if not _method(env, name)]

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        return self._each(lambda _, env: _method(env, name)(*args, **kwargs))

    def reset(self, which: Sequence[bool] | None, options: Any, given: Sequence[int]) -> None:
        self._run(self._runner.reset, which, options, given)

    def step(
        self, which: Sequence[bool] | None, given: Sequence[int], written: Sequence[int]
    ) -> None:
        self._run(self._runner.step, which, given, written)

    def render(self) -> list[Any]:
        return [env.render() for env in self.envs]

    def occupants(self) -> list[Any]:
        return [env.occupants for env in self.envs]

    def close(self) -> None:
        """Closes all envs, also if one of them raises."""
        with ExitStack() as closing:
            for env in self.envs:
                closing.callback(env.close)
            self.envs, self._runner = [], OneByOne([])

    def _run(
        self, method: Callable[..., None], which: Sequence[bool] | None, *arguments: object
    ) -> None:
        """Calls a method of the runner for those of the vector's `which` envs that are here."""
        envs: Sequence[int] = range(len(self.envs))
        if which is not None:
            envs = [i for i in envs if which[self._first + i]]
        try:
            if envs:
                method(envs, *arguments)
        except Exception as error:
            raise self._failure(self._runner.at, error) from error

    def _each(self, function: Callable[[int, EnvBase], Any]) -> list[Any]:
        """Calls `function` with each env's index in the vector, and the env."""
        results = []
        for i, env in enumerate(self.envs):
            with self._blaming(i):
                results.append(function(self._first + i, env))
        return results

    @contextmanager
    def _blaming(self, i: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._failure(i, error) from error

    def _failure(self, i: int, error: Exception) -> EnvFailure:
        trace = "".join(traceback.format_exception(error)).rstrip()
        cause = f"env {self._first + i} raised {type(error).__name__}: {error}"
        return EnvFailure(f"{cause}\n\n{trace}", cause if isinstance(error, SpecError) else None)


def _checked(env: Any) -> EnvBase:
    if not isinstance(env, EnvBase):
        raise TypeError(
            f"expected make_env to return a marlspec env, found {type(env).__name__}: "
            "see from_pettingzoo"
        )
    if env.batch_size:
        raise SpecError(f"expected an unbatched env, found batch size {tuple(env.batch_size)}")
    env._pin_specs()
    return env


def _innermost(env: object) -> object:
    return getattr(env, "unwrapped", env)


def _method(env: EnvBase, name: str) -> Any:
    """The raw env's method, or `None`. Not all of PettingZoo's wrappers pass attributes on."""
    raw = _innermost(env)
    method = getattr(raw, name, None) or getattr(_innermost(raw), name, None)
    return method if callable(method) else None


def _is_adapted(env: EnvBase) -> bool:
    return isinstance(env, BufferEnv) and env._can_share_a_buffer()
