"""Letting `torch.compile` past work that follows from specs alone."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def constant(function: F) -> F:
    """Makes `torch.compile` call a function while it traces, and keep the result in its graph.

    It compiles anew for other argument objects, so they must be ones that don't change.
    """
    # All that `torch.compiler.assume_constant_result` does, after an import that takes seconds.
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
