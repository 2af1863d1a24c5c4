"""Arithmetic on shapes in which -1 stands for any size."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from marlspec.data.errors import SpecError

ShapeLike = int | Sequence[int]
Shape = tuple[int, ...]


def as_shape(shape: Any) -> torch.Size:
    """Reads an int or a sequence of ints as a shape."""
    try:
        sizes = shape if isinstance(shape, Iterable) else (shape,)
        result = torch.Size(map(operator.index, sizes))
    except TypeError:
        raise SpecError(f"expected a shape made of integers, found {shape!r}") from None
    if result and min(result) < -1:
        raise SpecError(f"expected sizes of at least 0, or -1 for any, found {tuple(result)}")
    return result


def from_arguments(sizes: tuple[Any, ...]) -> torch.Size:
    """Reads the arguments of `f(2, 3)` or `f((2, 3))`."""
    return as_shape(sizes[0] if len(sizes) == 1 else sizes)


def as_dim(dim: int, ndim: int) -> int:
    """Counts `dim` from the front."""
    if not -ndim <= dim < ndim:
        raise IndexError(f"expected a dim in [{-ndim}, {ndim - 1}], found {dim}")
    return dim % ndim


def concrete(shape: Shape) -> Shape:
    """The shape of a sample: 1 in each dynamic dim."""
    return tuple(map(abs, shape)) if -1 in shape else shape


def fits(found: Shape, expected: Shape) -> bool:
    """Whether `expected`, with its dynamic dims, allows `found`."""
    return found == expected or (
        len(found) == len(expected) and all(e in (-1, f) for f, e in zip(found, expected))
    )


def leading(found: Shape, ndim: int) -> Shape:
    """The dims of `found` in front of its last `ndim`."""
    return tuple(found[: max(len(found) - ndim, 0)])


def common(shapes: Iterable[Shape], otherwise: int) -> Shape:
    """The sizes on which shapes of one rank agree, and `otherwise` where they don't."""
    return tuple(sizes[0] if len(set(sizes)) == 1 else otherwise for sizes in zip(*shapes))


def spliced(shape: Shape, start: int, stop: int, sizes: Shape = ()) -> Shape:
    """`shape` with `sizes` in place of its dims `start` to `stop`."""
    return (*shape[:start], *sizes, *shape[stop:])


def regrouped(old: Shape, new: Shape) -> Shape:
    """Checks that `new` has as many elements as `old`, and works out its -1 if it can be known."""
    fixed_old = math.prod(size for size in old if size != -1)
    fixed_new = math.prod(size for size in new if size != -1)
    divides = fixed_new > 0 and fixed_old % fixed_new == 0
    if -1 in old:
        if divides and new.count(-1) in (1, old.count(-1)):
            return new
    elif -1 not in new:
        if fixed_old == fixed_new:
            return new
    elif divides and new.count(-1) == 1:
        return tuple(fixed_old // fixed_new if size == -1 else size for size in new)
    raise SpecError(f"can't reshape dims {tuple(old)} to {tuple(new)}")


def changed_span(old: Shape, new: Shape) -> tuple[int, int, Shape]:
    """The least run of dims that a reshape touches: its start, its stop and its new sizes."""

    def count(shape: Shape) -> tuple[int, bool]:
        return math.prod(size for size in shape if size != -1), -1 in shape

    def can_stay(size: int, other: int, old_rest: Shape, new_rest: Shape) -> bool:
        return size == other and (size > 0 or count(old_rest) == count(new_rest))

    new = tuple(regrouped(old, new))
    while old and new and can_stay(old[-1], new[-1], old[:-1], new[:-1]):
        old, new = old[:-1], new[:-1]
    start, stop = 0, len(old)
    while old and new and can_stay(old[0], new[0], old[1:], new[1:]):
        start, old, new = start + 1, old[1:], new[1:]
    return start, stop, new


def expanded(old: Shape, new: Shape) -> Shape:
    """Checks that `old` broadcasts to `new`, in which -1 keeps a dim as it is."""
    added = len(new) - len(old)
    if added < 0 or any(n not in (-1, o) and o not in (1, -1) for o, n in zip(old, new[added:])):
        raise SpecError(f"can't expand shape {tuple(old)} to {tuple(new)}")
    return (*new[:added], *(o if n == -1 else n for o, n in zip(old, new[added:])))
