"""Some of a vector's envs, stepped in one process on their parts of a buffer."""

import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pickle import PicklingError
from typing import Any, NamedTuple

import cloudpickle
from tensordict import TensorDict, TensorDictBase

from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, SpecError
from marlspec.data.overlay import merge
from marlspec.data.values import MISSING_ENTRY
from marlspec.envs.base import EnvBase
from marlspec.envs.buffered import BufferEnv, Runner
from marlspec.envs.check.expectation import Expectation
from marlspec.envs.checkpoints import State
from marlspec.envs.findings import EnvFailure, Finding
from marlspec.envs.sampling import Samplers
from marlspec.envs.schema import ROLES, Schema
from marlspec.envs.seeding import nesting
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import merged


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
        self._found: list[list[Finding]] = []
        first = self.envs[0]
        if adapted and isinstance(first, BufferEnv):
            # These work right in the vector's memory, so no tensordict is made for them.
            self._runner = first._runner_for(self.envs, schema, buffer)
        else:
            parts = zip(self.envs, buffer.parts, written.parts)
            self._runner = OneByOne([TensorDictRunner(env, schema, *own) for env, *own in parts])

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

    def first_picture(self) -> tuple[Any, float | None] | None:
        """That of the vector's first env, if it is here."""
        return self.envs[0]._first_picture() if self._first == 0 else None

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


class OneByOne:
    """A `Runner` from one for each env."""

    def __init__(self, runners: Sequence["TensorDictRunner"]) -> None:
        self._runners = runners
        self.at = 0

    def report_to(self, i: int, findings: list[Finding] | None) -> None:
        self._runners[i].report_to(findings)

    def reset(self, envs: Sequence[int], options: Any, given: Sequence[int]) -> None:
        for self.at in envs:
            self._runners[self.at].reset(options, given)

    def step(self, envs: Sequence[int], given: Sequence[int], written: Sequence[int]) -> None:
        for self.at in envs:
            self._runners[self.at].step(given, written)


class TensorDictRunner:
    """Runs an env by its public methods. Entries that no spec has stay here, in its tensordict."""

    def __init__(self, env: EnvBase, schema: Schema, buffer: Buffer, written: Buffer) -> None:
        self._env, self._schema, self._buffer, self._written = env, schema, buffer, written
        self._current: TensorDictBase = TensorDict()
        self._findings: list[Finding] | None = None

    def report_to(self, findings: list[Finding] | None) -> None:
        self._findings = findings
        self._env._report_to(findings)
        if findings is not None:
            self._at_reset = Expectation(self._env, "observation", "done")
            self._at_step = Expectation(self._env, "observation", "done", "reward")
            whole = merged(self._schema.specs[role] for role in ROLES)
            self._stand_in = whole.project(whole.zero())

    def reset(self, options: Any, given: Sequence[int]) -> None:
        states = self._buffer.read(given) if given else None
        self._current = self._env.reset(states, options=options)
        if self._findings is not None:
            self._note(self._findings, self._at_reset.findings(self._current))
        self._publish(self._current, self._schema.at_reset)

    def step(self, given: Sequence[int], written: Sequence[int]) -> None:
        current = merge(self._current, self._buffer.read(given))
        if written:
            current.set("next", self._written.read(written))
        stepped = self._env.step(current)
        self._current = self._env.step_mdp(stepped)
        following = stepped.get("next")
        if self._findings is not None:
            self._note(self._findings, self._at_step.findings(following))
        if self._schema.states:
            following = merge(self._current.copy(), following)
        self._publish(following, self._schema.at_step)

    def _note(self, findings: list[Finding], found: list[Finding]) -> None:
        """Keeps the faults that the buffer hides. The check sees wrong values for itself."""
        findings += [finding for finding in found if finding.code not in (Code.VALUE, Code.NAN)]

    def _publish(self, data: TensorDictBase, columns: Sequence[int]) -> None:
        if self._findings is not None:
            # What doesn't fit has been noted, and the check goes on with a value in the spec.
            self._buffer.write(self._stand_in, set(columns).difference(self._schema.states))
            with suppress(SpecError):
                self._buffer.write(data, (), columns)
            return
        absent = set(columns).difference(self._buffer.write(data, columns), self._schema.states)
        if absent:
            raise self._schema.columns[min(absent)].at().error(0, MISSING_ENTRY, Code.MISSING)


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
