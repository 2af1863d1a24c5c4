"""Reading what stands between the brackets of `spec[...]`."""

import operator
from typing import Any

import numpy as np
import torch

from marlspec.data.shapes import Shape

Selection = int | list[int]
"""What is kept of one dim: a position, which drops the dim, or a list of positions."""

EVERYTHING = slice(None)


def index_items(index: Any, ndim: int) -> list[Any]:
    """The index as ints, slices, `None`s and arrays that cover all dims, without `...`."""
    items = [_read_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    used = sum(dims_used(item) for item in items)
    gaps = [i for i, item in enumerate(items) if item is Ellipsis]
    if used > ndim or len(gaps) > 1:
        raise IndexError(f"too many indices for a spec of {ndim} dims: {index!r}")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[EVERYTHING] * (ndim - used), *items[gap + 1 :]]


def dims_used(item: Any) -> int:
    """How many dims an item of an index applies to."""
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def is_everything(item: Any) -> bool:
    return isinstance(item, slice) and item == EVERYTHING


def select(item: Any, size: int) -> Selection:
    """The positions that an int, a slice or a flat array keeps of a dim."""
    if size == -1:
        raise IndexError("a dynamic dim has no positions to index")
    if isinstance(item, int):
        if not -size <= item < size:
            raise IndexError(f"index {item} is out of range for a dim of size {size}")
        return item % size
    if isinstance(item, slice):
        return list(range(size)[item])
    return np.arange(size)[item].tolist()  # type: ignore[no-any-return]


def positions(items: list[Any], shape: Shape) -> torch.Tensor:
    """The flat positions that `items` pick from a tensor of `shape`, in the result's shape."""
    if -1 in shape:
        raise IndexError("a dynamic dim has no positions to index")
    index = tuple(torch.tensor(i, device="cpu") if isinstance(i, np.ndarray) else i for i in items)
    return torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)[index]


def _read_item(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    array = item.numpy(force=True) if isinstance(item, torch.Tensor) else np.array(item)
    if array.size == 0 and array.dtype != bool:
        return array.astype(np.int64)
    if array.dtype.kind in "iu":
        return array.astype(np.int64) if array.ndim else int(array)
    if array.dtype != bool or array.ndim == 0:
        raise IndexError(f"expected ints, slices, lists or masks as an index, found {item!r}")
    return array
