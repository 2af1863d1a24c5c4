"""Letting `torch.compile` past work that follows from specs alone."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, TypeVarTuple

from torch.compiler import is_dynamo_compiling

Args = TypeVarTuple("Args")
T = TypeVar("T")


class _Kept:
    """Holds what compiled code was given, where that code's guards can look it up."""


def constant(function: Callable[[*Args], T]) -> Callable[[*Args], T]:
    """Makes `torch.compile` call a function while it traces, instead of tracing into it.

    It compiles anew for other argument objects, so they must be ones that don't change.
    """

    def keep(*args: *Args) -> str:
        result = function(*args)
        setattr(_kept, name := f"_{id(result)}", result)
        return name

    # All that `torch.compiler.assume_constant_result` does, after an import that takes seconds.
    keep._dynamo_marked_constant = True  # type: ignore[attr-defined]

    @wraps(function)
    def call(*args: *Args) -> T:
        result: T = getattr(_kept, keep(*args)) if is_dynamo_compiling() else function(*args)
        return result

    return call


_kept = _Kept()
