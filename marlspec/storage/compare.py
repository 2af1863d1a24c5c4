"""The differences between two specs, as lines of text."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from marlspec.data.arrays import to_array
from marlspec.data.errors import Key, locate, plural, show_dtype, show_id, show_some
from marlspec.data.kinds import sorted_by
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import (
    entries_in,
    free_ndim,
    is_composite,
    kinds_along,
    representatives_of,
    take,
)
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import arguments_of
from marlspec.specs.stack import LazyStackedTensorSpec


def diff(a: TensorSpec, b: TensorSpec) -> list[str]:
    """What differs between two specs, a line for each entry.

    It is empty exactly when `a == b` and the keys are in the same order, which `==` ignores, but
    `Flat` and the heads follow.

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


class EnvSide(NamedTuple):
    """One of two envs to compare.

    Attributes:
        specs: Its `env.specs`, or a spec from a file.
        groups: Its `env.groups`, or `None` for a file, which has no ids.
    """

    specs: TensorSpec
    groups: Mapping[str, Sequence[object]] | None = None


def diff_envs(a: EnvSide, b: EnvSide) -> list[str]:
    """`diff` for two unbatched envs, with agents' ids in place of positions, in dense groups too.

    Agents are paired by position, as data is. A pair is named by its id on the side that has one,
    or as `'old'/'new'` if the two differ. Ids alone make no difference.

    >>> from marlspec import DiscreteTensorSpec
    >>> def side(n):
    ...     team = CompositeSpec(action=DiscreteTensorSpec(n)).expand(1)
    ...     specs = CompositeSpec({("input_spec", "full_action_spec", "team"): team})
    ...     return EnvSide(specs, {"team": ["scout"]})
    >>> diff_envs(side(4), side(5))
    ["agent 'scout', key ('input_spec', 'full_action_spec', 'team', 'action'): n 4 != 5"]
    """
    first, second = a.groups or {}, b.groups or {}
    names = {}
    for group in {**first, **second}:
        pairs = zip_longest(*(map(show_id, side.get(group, ())) for side in (first, second)))
        names[group] = ["/".join(dict.fromkeys(filter(None, pair))) for pair in pairs]
    return list(_compare(a.specs, b.specs, _Spot(names=names)))


_GROUP_DEPTH = 3
"""In `env.specs`, a group's key is like `("input_spec", "full_action_spec", group)`."""


class _Spot(NamedTuple):
    key: Key = ()
    members: tuple[Sequence[int], ...] = ()
    """The positions in each stack on the way."""

    names: Mapping[str, list[str]] = {}
    """For each group of an env, what to call the agent at each position."""

    def agents(self, positions: Sequence[int]) -> str:
        """These rising positions of the group on the way, by id; empty if ids aren't known."""
        names = self.names.get(self.key[_GROUP_DEPTH - 1], []) if self.is_in_group else []
        if not positions or positions[-1] >= len(names):
            return ""
        shown = ", ".join(names[i] for i in positions[:6])
        if len(positions) > 6:
            shown += f", ... ({len(positions)} in all)"
        return f"{plural('agent', len(positions))} {shown}"

    @property
    def is_in_group(self) -> bool:
        return len(self.key) >= _GROUP_DEPTH and self.key[_GROUP_DEPTH - 1] in self.names

    def line(self, text: str) -> str:
        if len(self.members) == 1 and (agents := self.agents(self.members[0])):
            where = f"{agents}, {locate(self.key)}"
        elif all(len(positions) == 1 for positions in self.members):
            where = locate(self.key, tuple(positions[0] for positions in self.members))
        else:
            levels = [f"{plural('member', len(p))} {show_some(p)}" for p in reversed(self.members)]
            where = " of ".join(levels) + (f", {locate(self.key)}" if self.key else "")
        return f"{where}: {text}" if where else text


def _compare(a: Any, b: Any, at: _Spot) -> Iterator[str]:
    if a == b and _order(a) == _order(b):
        return
    if isinstance(a, Leaf) and type(a) is type(b):
        yield at.line("; ".join(_leaf_fields(a, b)))
    elif isinstance(a, CompositeSpec) and isinstance(b, CompositeSpec):
        is_group = at.is_in_group and len(at.key) == _GROUP_DEPTH and not at.members
        by_agent = is_group and a.ndim == b.ndim == 1 and min(*a.shape, *b.shape) > 0
        yield from _members_in_turn(a, b, 0, at) if by_agent else _composites(a, b, at)
    elif is_composite(a) == is_composite(b) and (_is_stack(a) or _is_stack(b)):
        yield from _stacks(a, b, at)
    else:
        yield at.line(f"{_brief(a)} != {_brief(b)}")


def _order(spec: TensorSpec) -> list[Any]:
    """The keys at all depths, in their order."""
    if isinstance(spec, CompositeSpec):
        return [(name, _order(entry)) for name, entry in entries_in(spec).items()]
    if isinstance(spec, LazyStackedTensorSpec):
        return [_order(member) for member in representatives_of(spec)]
    return []


def _composites(a: CompositeSpec, b: CompositeSpec, at: _Spot) -> Iterator[str]:
    if fields := list(_common_fields(a, b)):
        yield at.line("; ".join(fields))
    first = [name for name in entries_in(a) if name in entries_in(b)]
    second = [name for name in entries_in(b) if name in entries_in(a)]
    if first != second:
        start = next(i for i, name in enumerate(first) if name != second[i])
        yield at.line(f"order of keys {show_some(first[start:])} != {show_some(second[start:])}")
    for name in {**entries_in(a), **entries_in(b)}:
        inner = at._replace(key=(*at.key, name))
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
    yield from _members_in_turn(a, b, dim, at)


def _members_in_turn(a: Any, b: Any, dim: int, at: _Spot) -> Iterator[str]:
    count, most = sorted((a.shape[dim], b.shape[dim]))
    if count != most and _is_stack(a) == _is_stack(b):
        extra = "" if at.members else at.agents(range(count, most))
        side = "first" if a.shape[dim] == most else "second"
        only = f"; only the {side} has the place of {extra}" if extra else ""
        yield at.line(f"number of members {a.shape[dim]} != {b.shape[dim]}{only}")
    if count == 0:
        return
    if count != most:
        # A few bytes of a file can give a dense spec a billion positions.
        a, b = (x if _is_stack(x) else x[(*[slice(None)] * dim, slice(count))] for x in (a, b))
    pairs = zip(kinds_along(a, dim).numbers, kinds_along(b, dim).numbers)
    for positions in sorted_by(pairs).members:
        first, second = take(a, dim, positions[0]), take(b, dim, positions[0])
        yield from _compare(first, second, at._replace(members=(*at.members, positions)))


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
