"""Where an index or a reshape puts the stack dim of a lazy stack, if it leaves it whole."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marlspec.data.shapes import Shape

_EVERYTHING = slice(None)


class MemberIndex(NamedTuple):
    items: tuple[Any, ...]
    """The index of each member, as ints, slices, `None`s and tensors of positions."""
    stack_dim: int
    """Where the stack dim is in the result."""


def beside_stack_dim(index: Any, shape: Shape, stack_dim: int) -> MemberIndex | None:
    """The index as each member sees it. `None` if it picks among members, or is unusual."""
    items = [_read(item) for item in (index if isinstance(index, tuple) else (index,))]
    if any(item is NotImplemented for item in items):
        return None
    gaps = [i for i, item in enumerate(items) if item is Ellipsis] or [len(items)]
    spare = len(shape) - sum(map(_dims_used, items))
    if spare < 0 or len(gaps) > 1:
        return None
    dtypes = [item.dtype for item in items if isinstance(item, Tensor)]
    if torch.bool in dtypes and len(dtypes) > 1:  # The dim names would differ from tensordict's.
        return None
    items[gaps[0] : gaps[0] + 1] = [_EVERYTHING] * spare
    inner: list[Any] = []
    dim = before = 0
    for item in items:
        used = _dims_used(item)
        if dim <= stack_dim < dim + used:
            if not isinstance(item, slice) or item != _EVERYTHING:
                return None
            before = len(inner)
        elif isinstance(item, Tensor) and item.dtype is torch.bool:
            if item.shape != shape[dim : dim + used]:
                return None
            inner += item.nonzero().unbind(1)
        else:
            inner.append(item)
        dim += used
    tensors = [i for i, item in enumerate(inner) if isinstance(item, Tensor)]
    new_dim = sum(not isinstance(item, int | Tensor) for item in inner[:before])
    if tensors:
        # Tensors that stand apart would put their dims in front of the members' dim of a block.
        between = inner[tensors[0] : tensors[-1]]
        if tensors[0] < before <= tensors[-1] or any(
            i is None or type(i) is slice for i in between
        ):
            return None
        if tensors[0] < before:
            new_dim += max(inner[i].ndim for i in tensors)
    return MemberIndex(tuple(inner), new_dim)


def block_indexer(items: tuple[Any, ...], shape: Shape) -> Callable[[Tensor], Tensor]:
    """What indexes a block as `items` would each of its members, which have this batch size."""
    outer, rows = (_EVERYTHING, *items), items[0] if items else None
    if (
        isinstance(rows, Tensor)
        and rows.ndim == 1
        and rows.is_cpu
        and all(type(item) is slice and item == _EVERYTHING for item in items[1:])
        and bool(((rows >= 0) & (rows < shape[0])).all())
    ):
        # For a minibatch this is several times as fast, but it would first copy a strided block.
        return lambda x: x.index_select(1, rows) if x.is_cpu and x.is_contiguous() else x[outer]
    return lambda x: x[outer]


def has_gap(index: Any) -> bool:
    """Whether anything follows an ellipsis."""
    return type(index) is tuple and any(item is Ellipsis for item in index[:-1])


def stack_dim_after_reshape(old: Shape, stack_dim: int, new: Shape) -> int | None:
    """`None` if the reshape mixes the members with another dim."""

    def around(shape: Shape, dim: int) -> tuple[int, int, int]:
        return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])

    if min(old) < 0 or old[stack_dim] == 0:
        return None
    fitting = [dim for dim in range(len(new)) if around(new, dim) == around(old, stack_dim)]
    # Among dims of size 1, the stack dim keeps its distance from the end if it can.
    return min(fitting, key=lambda dim: abs(len(new) - dim - len(old) + stack_dim), default=None)


def _dims_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype is torch.bool else 1


def _read(item: Any) -> Any:
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if isinstance(item, np.integer):
        return operator.index(item)
    if isinstance(item, list | range) and {int, bool}.issuperset(map(type, item)):
        item = np.array(item)
    if isinstance(item, np.ndarray) and item.dtype.kind in "bi":
        item = torch.from_numpy(item.copy())
    if type(item) is not Tensor or item.dtype not in (torch.bool, torch.int32, torch.int64):
        return NotImplemented
    if item.ndim:
        return item
    return NotImplemented if item.dtype is torch.bool else int(item)
