"""The differences between two specs, as lines of text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from marlspec.data.arrays import to_array
from marlspec.data.errors import Key, locate, show_dtype, show_some
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import (
    entries_in,
    free_ndim,
    is_composite,
    representatives_of,
    signature_of,
    take,
)
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import arguments_of
from marlspec.specs.stack import LazyStackedTensorSpec


def diff(a: TensorSpec, b: TensorSpec) -> list[str]:
    """What differs between two specs, a line for each entry. Empty exactly when `a == b`.

    A line names the member and the key, then gives the side of `a` and that of `b`. Members that
    differ in the same way share a line.

    >>> from marlspec import DiscreteTensorSpec
    >>> diff(CompositeSpec(move=DiscreteTensorSpec(4)), CompositeSpec(move=DiscreteTensorSpec(5)))
    ["key 'move': n 4 != 5"]
    """
    for spec in (a, b):
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"expected two specs, found {type(spec).__name__}")
    return list(_compare(a, b, _Spot()))


class _Spot(NamedTuple):
    key: Key = ()
    members: tuple[list[int], ...] = ()
    """The positions in each stack on the way."""

    def line(self, text: str) -> str:
        if all(len(positions) == 1 for positions in self.members):
            where = locate(self.key, tuple(positions[0] for positions in self.members))
        else:
            levels = [f"member{'s' * (len(p) > 1)} {show_some(p)}" for p in reversed(self.members)]
            where = " of ".join(levels) + (f", {locate(self.key)}" if self.key else "")
        return f"{where}: {text}" if where else text


def _compare(a: Any, b: Any, at: _Spot) -> Iterator[str]:
    if a == b:
        return
    if isinstance(a, Leaf) and type(a) is type(b):
        yield at.line("; ".join(_leaf_fields(a, b)))
    elif isinstance(a, CompositeSpec) and isinstance(b, CompositeSpec):
        yield from _composites(a, b, at)
    elif is_composite(a) == is_composite(b) and (_is_stack(a) or _is_stack(b)):
        yield from _stacks(a, b, at)
    else:
        yield at.line(f"{_brief(a)} != {_brief(b)}")


def _composites(a: CompositeSpec, b: CompositeSpec, at: _Spot) -> Iterator[str]:
    if fields := list(_common_fields(a, b)):
        yield at.line("; ".join(fields))
    for name in {**entries_in(a), **entries_in(b)}:
        inner = _Spot((*at.key, name), at.members)
        if name not in entries_in(b):
            yield inner.line(f"only in the first: {_brief(entries_in(a)[name])}")
        elif name not in entries_in(a):
            yield inner.line(f"only in the second: {_brief(entries_in(b)[name])}")
        else:
            yield from _compare(entries_in(a)[name], entries_in(b)[name], inner)


def _stacks(a: Any, b: Any, at: _Spot) -> Iterator[str]:
    """One side may be dense. Members are compared as far as both sides have them."""
    dims = [spec.stack_dim for spec in (a, b) if _is_stack(spec)]
    dim = dims[0]
    if dims != [dim, dim]:
        yield at.line(f"{_brief(a)} != {_brief(b)}")
        dense = b if _is_stack(a) else a
        if len(dims) == 2 or dim >= free_ndim(dense) or -1 in dense.shape[: dim + 1]:
            return
    elif a.shape[dim] != b.shape[dim]:
        yield at.line(f"number of members {a.shape[dim]} != {b.shape[dim]}")
    count = min(a.shape[dim], b.shape[dim])
    first, second = (_members(spec, dim, count) for spec in (a, b))
    pairs: dict[tuple[int, int], list[int]] = {}
    for i in range(count):
        pairs.setdefault((id(first[i]), id(second[i])), []).append(i)
    for positions in pairs.values():
        i = positions[0]
        yield from _compare(first[i], second[i], _Spot(at.key, (*at.members, positions)))


def _members(spec: Any, dim: int, count: int) -> dict[int, Any]:
    """The members by position, with one object for all that are equal."""
    if _is_stack(spec):
        return {
            i: representative
            for kind, representative in zip(spec.kinds, representatives_of(spec))
            for i in kind
        }
    seen: dict[Any, Any] = {}
    parts = (take(spec, dim, i) for i in range(count))
    return {i: seen.setdefault(signature_of(part), part) for i, part in enumerate(parts)}


def _common_fields(a: TensorSpec, b: TensorSpec) -> Iterator[str]:
    if a.shape != b.shape:
        yield f"shape {tuple(a.shape)} != {tuple(b.shape)}"
    if a.dtype != b.dtype:
        yield f"dtype {show_dtype(a.dtype)} != {show_dtype(b.dtype)}"
    if a.device != b.device:
        yield f"device {a.device} != {b.device}"


def _leaf_fields(a: Leaf, b: Leaf) -> Iterator[str]:
    yield from _common_fields(a, b)
    for (name, first), second in zip(arguments_of(a).items(), arguments_of(b).values()):
        if not isinstance(first, Tensor):
            if first != second:
                yield f"{name} {first} != {second}"
        elif text := _parameters(to_array(first), to_array(second), broadcast=name != "nvec"):
            yield f"{name} {text}"


def _parameters(a: np.ndarray, b: np.ndarray, *, broadcast: bool) -> str:
    """The first element that differs, since two long arrays may print alike."""
    if a.shape != b.shape:
        sizes = zip(a.shape[::-1], b.shape[::-1])
        if not (broadcast and all(1 in pair or pair[0] == pair[1] for pair in sizes)):
            return f"{_show_array(a)} != {_show_array(b)}"
        a, b = np.broadcast_arrays(a, b)
    unequal = a != b
    if not unequal.any():
        return ""
    first = np.unravel_index(unequal.argmax(), a.shape)
    more = np.count_nonzero(unequal) - 1
    where = f" at {list(map(int, first))}" if first else ""
    return f"{a[first]!s} != {b[first]!s}{where}" + (f" and {more} more" if more else "")


def _show_array(array: np.ndarray) -> str:
    items = show_some(array.flatten().tolist())
    return f"[{items}]" + (f" in shape {array.shape}" if array.ndim != 1 else "")


def _is_stack(spec: TensorSpec) -> bool:
    return isinstance(spec, LazyStackedTensorSpec)


def _brief(spec: Any) -> str:
    """A spec on one line."""
    if isinstance(spec, Leaf):
        return repr(spec)
    dim = f", stack_dim={spec.stack_dim}" if _is_stack(spec) else ""
    return f"{type(spec).__name__}(shape={tuple(spec.shape)}{dim})"
