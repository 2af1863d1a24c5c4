"""The faults that only show when an env is run again: ignoring its seed, or `"_reset"`."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.errors import Code, Index, Key
from marlspec.data.values import MISSING
from marlspec.envs import checkpoints
from marlspec.envs.base import EnvBase
from marlspec.envs.check.traces import Trace, differences, trace_of
from marlspec.envs.findings import Finding
from marlspec.envs.interface import finished as finished_in

_MOST_BYTES, _BYTES_PER_ENTRY = 2**26, 2**10
"""What is kept of the first run, and what an entry counts as beyond its data."""
_STEPS_BEFORE, _STEPS_AFTER = 3, 20
"""The most steps around the partial reset."""


@dataclass
class Clock:
    """Where a run is. It moves before the env does, so that it also dates an exception."""

    episode: int = 1
    step: int = 0

    def __str__(self) -> str:
        when = f"step {self.step}" + " (reset)" * (self.step == 0)
        return when + f" of episode {self.episode}" * (self.episode > 1)


class Result(NamedTuple):
    """What one reset or step of a random run gave."""

    data: TensorDictBase
    is_reset: bool = False
    restarted: Tensor | None = None
    """Which envs started again, if this is a reset of a batch that is under way."""


def play(env: EnvBase, steps: int, clock: Clock) -> Iterator[Result]:
    """Takes random steps, and restarts what has finished."""
    clock.episode, clock.step = 1, 0
    current = env.reset()
    yield Result(current, is_reset=True)
    for remaining in reversed(range(steps)):
        clock.step += 1
        current = env.rand_step(current)
        yield Result(current["next"])
        if not remaining:
            return
        finished = finished_in(env, current["next"])
        current = env.step_mdp(current)
        if finished is not None and not env.batch_size:
            clock.episode, clock.step = clock.episode + 1, 0
            current = env.reset()
            yield Result(current, is_reset=True)
        elif finished is not None:
            current = env.reset(current.set("_reset", finished.unsqueeze(-1)))
            yield Result(current, is_reset=True, restarted=finished)


class Replay:
    """Keeps the start of a run, to run the env again beside it. Make it right after `set_seed`."""

    def __init__(self, env: EnvBase, seed: int) -> None:
        self._env, self._seed = env, seed
        # A transform's running statistics are meant to differ in a second run.
        self._state = checkpoints.state_of(env)
        self._traces: list[Trace] = []
        self._bytes = 0

    def keep(self, result: Result) -> None:
        if self._bytes < _MOST_BYTES:
            self._traces.append(trace := trace_of(result.data))
            self._bytes += sum(array.nbytes + _BYTES_PER_ENTRY for array in trace.values())

    def unrepeatable(self, steps: int, clock: Clock) -> Finding | None:
        """The first value that a second run from the same seed doesn't repeat, at `clock`."""
        env, ndim = self._env, len(self._env.batch_size)
        self._rewind()
        for trace, result in zip(self._traces, play(env, steps, clock)):
            found = differences(trace, trace_of(result.data), ndim + 1)
            # The order of keys and kinds depends on what wraps the env.
            if first := min(found, key=lambda each: (each[1][:ndim], *each), default=None):
                problem = (
                    f"differs between two runs from seed {self._seed}: the env ignores its seed, "
                    "or keeps state across reset"
                )
                return self._finding(*first, problem, is_fault=False)
        return None

    def ignored_reset(self, steps: int, *, is_needed: bool) -> Finding | None:
        """Whether a reset of the batch's first env restarts others too, or not even that one.

        Args:
            steps: The most steps in a run.
            is_needed: Whether the envs were seen to end at different times. If they weren't, no
                rollout may ever restart a part of them, and this is only a warning.
        """
        if self._env.batch_size.numel() < 2 or steps < 2:
            return None
        try:
            first = self._run(steps, restarts=1)
        except _Refused as refusal:
            problem = f"the env can't restart a part of its batch: {refusal.__cause__!r}"
            return Finding(("_reset",), problem, is_fault=False)
        ndim = len(self._env.batch_size)
        untouched = self._run(steps, restarts=0)
        changed = _changes(first, untouched, ndim)
        others = {(key, index) for key, index in changed if any(index)}
        if changed and not others:
            return None
        # One run proves nothing: restarting an env may shift the random draws of the others.
        whole = self._run(steps, restarts=self._env.batch_size.numel())
        if others:
            unlike_whole = {key for key, index in _changes(first, whole, ndim) if any(index)}
            blamed = [(key, index) for key, index in others if key not in unlike_whole]
            is_sure = len(blamed) == len(others)
            problem = "the env ignores '_reset': it started again when only the first env was to"
        else:
            blamed = [each for each in _changes(whole, untouched, ndim) if not any(each[1])]
            is_sure = True
            problem = "the env ignores '_reset': it went on when it was to start again"
        if not blamed or _changes(untouched, self._run(steps, restarts=0), ndim):
            return None
        return self._finding(*min(blamed), problem, is_fault=is_sure and is_needed)

    def _run(self, steps: int, restarts: int) -> list[Trace]:
        """The results of the steps after so many envs restart in mid-run, until one finishes."""
        env, before = self._env, min(_STEPS_BEFORE, steps // 2)
        with _global_seed(0):
            self._rewind()
            current = env.reset()
            for _ in range(before):
                current = env.step_mdp(env.rand_step(current))
                if (finished := finished_in(env, current)) is not None:
                    current = env.reset(current.set("_reset", finished.unsqueeze(-1)))
            if restarts:
                current = _restarted(env, current, restarts)
        traces = []
        # Seeding again keeps the reset's own draws from showing in the steps.
        with _global_seed(1):
            env.set_seed(self._seed)
            for _ in range(min(_STEPS_AFTER, steps - before)):
                following = env.rand_step(current)["next"]
                traces.append(trace_of(following))
                if finished_in(env, following) is not None:
                    break
                current = env.step_mdp(current)
        return traces

    def _rewind(self) -> None:
        checkpoints.load(self._env, self._state)
        self._env.set_seed(self._seed)

    def _finding(self, key: Key, index: Index, problem: str, *, is_fault: bool) -> Finding:
        env, ndim = self._env, len(self._env.batch_size)
        where, position = index[:ndim], index[ndim:] if key[0] in env.groups else ()
        agent = env._agent_at(key[0], position[0], where) if position else MISSING
        return Finding(key, problem, agent, position, Code.OTHER, is_fault).in_env(where)


class _Refused(Exception):
    """The env raised in a partial reset."""


def _restarted(env: EnvBase, current: TensorDictBase, count: int) -> TensorDictBase:
    """The input after a reset of so many of the batch's first envs."""
    chosen = torch.arange(env.batch_size.numel(), device=env.device) < count
    try:
        return env.reset(current.set("_reset", chosen.reshape(*env.batch_size, 1)))
    except Exception as error:
        if chosen.all():
            raise
        raise _Refused from error


def _changes(a: list[Trace], b: list[Trace], ndim: int) -> set[tuple[Key, Index]]:
    """The keys and envs in which two runs differ, as far as both go."""
    return {each for pair in zip(a, b) for each in differences(*pair, ndim)}


@contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """Makes an env that draws from the global generators repeat."""
    with keeping_global_generators():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Afterwards puts those of Python, NumPy and torch back where they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
