"""The iterator that `batches` gives, and the lock that it holds on a vector."""

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase

from marlspec.envs.loop import MOVED, Loop

if TYPE_CHECKING:
    from marlspec.envs.base import EnvBase


class Batches(Iterator[TensorDictBase]):
    """Batches that are collected in this process. Unlike a generator, it outlasts an error.

    Args:
        prefetch: Whether each batch starts before the one before it is handed over.
        keeps_gradients: If not, the policy runs under `torch.no_grad()`.
    """

    def __init__(self, env: "EnvBase", loop: Loop, prefetch: bool, keeps_gradients: bool) -> None:
        self._env, self._base, self._loop = env, env._innermost(), loop
        self._prefetch, self._keeps_gradients = prefetch, keeps_gradients
        self._rollouts: Iterator[TensorDictBase] | None = None
        self._outcome: TensorDictBase | Exception | None = None
        """That of the batch that was started last, until it is handed over."""
        self._marks: tuple[object, object] = None, None
        self._has_ended_all = False
        """Whether the batch that was handed over last left no episode running."""

    def __next__(self) -> TensorDictBase:
        with self._base._one_thread:
            self._base._wait_for_batch()
            if self._outcome is not None and self._is_discarded():
                self._outcome = None
                self._forget_episodes()
                if self._base._latest_data is not self._marks[1] and not self._has_ended_all:
                    raise RuntimeError(MOVED)
            if self._outcome is None:
                self._begin()
                self._base._wait_for_batch()
            outcome, self._outcome = self._outcome, None
            if isinstance(outcome, Exception):
                raise outcome
            assert outcome is not None
            if self._prefetch:
                done = outcome.get(("next", "done"), None)
                self._has_ended_all = done is not None and bool(
                    done.select(outcome.ndim - 1, -1).all()
                )
                self._begin()
            return outcome

    def _begin(self) -> None:
        """Starts a batch. Its error is kept for when it is asked for."""
        try:
            self._start()
        except Exception as error:
            self._outcome = error
        self._base._batch_ahead = object()
        self._marks = self._base._batch_ahead, self._base._latest_data

    def _is_discarded(self) -> bool:
        ahead, latest = self._marks
        return self._base._batch_ahead is not ahead or self._base._latest_data is not latest

    def _start(self) -> None:
        """Sees to it that there is an `_outcome` once the env's `_wait_for_batch` returns."""
        rollouts, self._rollouts = self._rollouts or self._loop.rollouts(), None
        with torch.set_grad_enabled(self._keeps_gradients and torch.is_grad_enabled()):
            self._outcome = next(rollouts)
        self._rollouts = rollouts

    def _forget_episodes(self) -> None:
        """Has the next batch start with a reset."""
        self._rollouts = None


class OneThread:
    """A lock that refuses a second thread, which would else step the envs in mid-batch."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise RuntimeError(
                "another thread is using this vector: give each thread its own, or to collect "
                "while you learn, call batches with prefetch=True"
            )

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return OneThread, ()
