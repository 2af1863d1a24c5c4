"""Some of a vector's envs, stepped in one process on their rows of a frame."""

import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensordict import TensorDict

from marlspec.envs.base import EnvBase
from marlspec.envs.framed import FrameEnv
from marlspec.envs.frames import Frame
from marlspec.envs.sampling import Samplers
from marlspec.envs.schema import Schema
from marlspec.envs.transitions import carried
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import merge
from marlspec.specs.errors import SpecError, show_key


class Description(NamedTuple):
    """What a vector needs to know of an env."""

    specs: CompositeSpec
    groups: dict[str, list[Hashable]]
    samplers: Samplers
    is_adapted: bool


class EnvFailure(RuntimeError):
    """An env of a vector raised. The text has its index, its message and its traceback."""


class Shard:
    """Envs `first` and on. Each method is one command of the vector's.

    The frames have lead `(len(envs),)`. The first holds a step's inputs and then its results; the
    second, what a policy wrote under `"next"`.
    """

    def __init__(self, make_env: Callable[[], EnvBase], first: int, count: int) -> None:
        self._first = first
        self.envs: list[EnvBase] = []
        made: set[int] = set()
        try:
            for i in range(count):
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
            Description(env._specs, env.groups, env._samplers, isinstance(env, FrameEnv))
            for env in self.envs
        ]
        first = all_of[0]
        return [first, *(None if d[:2] == first[:2] else d for d in all_of[1:])]

    def attach(self, frame: Frame, written: Frame, adapted: bool) -> None:
        self.frame, self.written = frame, written
        self._seats = [
            _Adapted(env, part) if adapted else _General(env, part, extra)
            for env, part, extra in zip(self.envs, frame.parts, written.parts)
        ]

    def seed(self, seed: int) -> None:
        for i, env in enumerate(self.envs):
            with self._blaming(i):
                env.set_seed(seed + self._first + i)

    def reset(self, which: Sequence[bool] | None, options: Any, given: Sequence[int]) -> None:
        for i, seat in enumerate(self._seats):
            if which is None or which[self._first + i]:
                with self._blaming(i):
                    seat.reset(options, given)

    def step(self, given: Sequence[int], written: Sequence[int]) -> None:
        i = 0
        try:
            for i, seat in enumerate(self._seats):  # noqa: B007
                seat.step(given, written)
        except Exception as error:
            raise self._failure(i, error) from error

    def render(self) -> list[Any]:
        return [env.render() for env in self.envs]

    def occupants(self) -> list[Any]:
        return [env.occupants for env in self.envs]

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()

    @contextmanager
    def _blaming(self, i: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._failure(i, error) from error

    def _failure(self, i: int, error: Exception) -> EnvFailure:
        trace = "".join(traceback.format_exception(error)).rstrip()
        return EnvFailure(
            f"env {self._first + i} raised {type(error).__name__}: {error}\n\n{trace}"
        )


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


def _innermost(env: EnvBase) -> object:
    return getattr(env, "unwrapped", env)


class _Adapted:
    """An env that has a frame of its own, so that no tensordict is made for it."""

    def __init__(self, env: Any, row: Frame) -> None:
        self._env, self._own, self._row = env, env._frame, row

    def reset(self, options: Any, given: Sequence[int]) -> None:
        self._env._restart(None, options)
        self._row.copy_from(self._own)

    def step(self, given: Sequence[int], written: Sequence[int]) -> None:
        self._own.copy_from(self._row)
        self._env._advance()
        self._row.copy_from(self._own)


class _General:
    """Any other env. Its current tensordict stays here, with any entries that no spec has."""

    def __init__(self, env: EnvBase, row: Frame, written: Frame) -> None:
        self._env, self._row, self._written = env, row, written
        self._schema: Schema = row.schema
        self._current: Any = TensorDict()

    def reset(self, options: Any, given: Sequence[int]) -> None:
        self._current = self._env.reset(self._row.read(given) if given else None, options=options)
        self._publish(self._current, self._schema.at_reset)

    def step(self, given: Sequence[int], written: Sequence[int]) -> None:
        current = merge(self._current, self._row.read(given))
        if written:
            current.set("next", self._written.read(written))
        stepped = self._env.step(current)
        self._current = self._env.step_mdp(stepped)
        following = stepped.get("next")
        if self._schema.states:
            following = carried(self._current, following, {}, {})
        self._publish(following, self._schema.at_step)

    def _publish(self, data: Any, columns: Sequence[int]) -> None:
        absent = set(columns).difference(self._row.write(data, columns), self._schema.states)
        if absent:
            key = show_key(self._schema.columns[min(absent)].key)
            raise SpecError(f"key {key}: expected an entry, found it missing")
