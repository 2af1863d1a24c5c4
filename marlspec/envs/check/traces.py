"""Copies of an env's results, and where two runs differ."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tensordict import NonTensorStack, TensorDictBase
from torch import Tensor

from marlspec.data.arrays import to_array
from marlspec.data.errors import Index, Key
from marlspec.data.ragged import Ragged
from marlspec.data.values import is_lazy, is_node, is_plain, payload

Stacks = tuple[tuple[int, int], ...]
"""The dim and the position in each lazy stack or `Ragged` on the way to an entry."""
Trace = dict[tuple[Key, Stacks], np.ndarray]


def trace_of(data: TensorDictBase) -> Trace:
    """A copy of each tensor and text. Infos are left out, as they often hold the time of day."""
    return dict(_entries(data.copy(), (), ()))


def differences(a: Trace, b: Trace, ndim: int) -> Iterator[tuple[Key, Index]]:
    """The key and the index, in up to `ndim` leading dims, of each value that differs."""
    for (key, stacks), first in a.items():
        second = b.get((key, stacks))
        if second is None:
            continue
        own = min(max(ndim - sum(dim < ndim for dim, _ in stacks), 0), first.ndim)
        if first.shape != second.shape:
            unequal = np.ones(first.shape[:own], bool)
        else:
            unequal = (first != second) & ((first == first) | (second == second))
            unequal = np.any(unequal, tuple(range(own, first.ndim)))
        for index in np.argwhere(unequal).tolist():
            for dim, position in reversed(stacks):
                index.insert(dim, position)
            yield key, tuple(index[:ndim])


def _entries(
    value: Any, key: Key, stacks: Stacks
) -> Iterator[tuple[tuple[Key, Stacks], np.ndarray]]:
    if is_lazy(value):
        for i, member in enumerate(value.unbind(value.stack_dim)):
            yield from _entries(member, key, (*stacks, (value.stack_dim, i)))
    elif isinstance(value, Ragged):
        for i, lists in enumerate(value.unbind(0)):
            yield from _entries(lists, key, (*stacks, (0, i)))
    elif is_node(value):
        for name in value.keys():
            if name != "info":
                yield from _entries(value.get(name), (*key, name), stacks)
    elif is_plain(value):
        yield (key, stacks), to_array(value).copy()
    elif not isinstance(value, Tensor):
        texts = _texts(payload(value), value.batch_dims * isinstance(value, NonTensorStack))
        yield (key, stacks), np.broadcast_to(np.array(texts, object), value.batch_size)


def _texts(item: Any, depth: int) -> Any:
    """Other objects needn't be comparable, so they count as equal."""
    if depth and isinstance(item, list):
        return [_texts(part, depth - 1) for part in item]
    return item if isinstance(item, str) else ""
