"""Keeping what is worked out from specs until any of them changes."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_edition = object()


def note_change() -> None:
    """Outdates every `Cached` value. Each change to a spec that already exists calls this."""
    global _edition
    _edition = object()


class Cached(Generic[T]):
    """Something worked out from specs, kept until any spec is changed.

    A composite doesn't know which stacks and envs hold it, so one mark for the whole process
    stands in for that. Reading costs one comparison, and nothing can go stale.
    """

    __slots__ = ("_edition", "_value")

    def __init__(self) -> None:
        self._edition: object = None

    def get(self, compute: Callable[[], T]) -> T:
        if self._edition is not _edition:
            edition = _edition
            self._value = compute()
            self._edition = edition
        return self._value

    def put(self, value: T) -> None:
        self._value, self._edition = value, _edition

    def __reduce__(self) -> tuple[Any, ...]:
        return Cached, ()
