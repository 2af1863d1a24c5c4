"""Letting `torch.compile` and `torch.export` past work that follows from specs alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TypeVar, TypeVarTuple

import torch
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.utils._python_dispatch import _disable_current_modes

Args = TypeVarTuple("Args")
T = TypeVar("T")


class _Kept:
    """Holds what compiled code was given, where that code's guards can look it up."""


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """For making tensors that are kept for later calls, whatever mode this call is in.

    Those of inference mode would break a later `backward`. Those of `torch.export` have no values,
    and indexing by one gives arbitrary data without an error.
    """
    with torch.inference_mode(False):
        if is_exporting() and not is_dynamo_compiling():
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                yield
        else:
            yield


def constant(function: Callable[[*Args], T]) -> Callable[[*Args], T]:
    """Makes `torch.compile` and `torch.export` call a function, instead of tracing into it.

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
        if is_dynamo_compiling():
            result: T = getattr(_kept, keep(*args))
            return result
        if is_exporting():
            with lasting_tensors():
                return function(*args)
        return function(*args)

    return call


_kept = _Kept()
