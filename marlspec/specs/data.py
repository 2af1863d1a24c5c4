"""Taking tensors and tensordicts apart and putting them together, ragged ones too."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDictBase,
    is_non_tensor,
)
from torch import Tensor

from marlspec.specs.shapes import Shape


class _Missing:
    def __repr__(self) -> str:
        return "nothing"

    def __reduce__(self) -> str:
        return "MISSING"


MISSING: Any = _Missing()
"""Stands for an entry that isn't there, since `None` is a legal non-tensor value."""


def describe(value: Any) -> str:
    """What kind of thing `value` is, for the "found" half of a message."""
    if value is None or value is MISSING:
        return repr(value)
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    if isinstance(value, TensorDictBase) and not is_non_tensor(value):
        return f"a tensordict of batch size {tuple(value.batch_size)}"
    if is_plain(value):
        return f"a tensor of shape {tuple(value.shape)}"
    return type(value).__name__


def is_plain(value: Any) -> bool:
    """Whether `value` is an ordinary tensor, with one shape and readable values."""
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta)
    )


def is_node(value: Any) -> bool:
    """Whether `value` is a tensordict with entries, and not wrapped non-tensor data."""
    return (
        not isinstance(value, Tensor)
        and isinstance(value, TensorDictBase)
        and not isinstance(value, NonTensorStack)
    )


def is_lazy(value: Any) -> bool:
    """Whether `value` is a lazy stack of tensordicts."""
    return type(value) is LazyStackedTensorDict


def has_tensors(value: Any) -> bool:
    """Whether `value` is a tensor, or a tensordict or a list with one inside."""
    if is_node(value):
        value = value.tensordicts if is_lazy(value) else list(value.values())
    return any(map(has_tensors, value)) if isinstance(value, list) else isinstance(value, Tensor)


def stacked(rows: Sequence[Any], dim: int = 0) -> Tensor | None:
    """The rows as one tensor, or `None` unless they share shape, dtype and device."""
    first = rows[0]
    if not is_plain(first):
        return None
    if len(rows) == 1:
        return first.unsqueeze(dim)  # type: ignore[no-any-return]
    dtype = first.dtype
    for row in rows:
        if not isinstance(row, Tensor) or row.dtype is not dtype:
            return None
    try:
        return torch.stack(list(rows), dim)
    except RuntimeError:
        return None


def rows_of(block: Tensor) -> Sequence[Tensor]:
    """Splits a tensor that nobody else holds along its first dim.

    Views from `unbind` share a version counter, so a write to one would break `backward`
    through the others. These rows each have their own.
    """
    shape = block.shape
    if shape[0] == 1:
        return (block[0],)
    if block.requires_grad:
        return [row.clone() for row in block.unbind()]
    if len(shape) == 1:
        return [row.data for row in block.unbind()]
    return block.flatten(0, 1).unsafe_split_with_sizes([shape[1]] * shape[0])


class _LazyEntries:
    """Reads a lazy stack like a dict. A ragged entry is a list."""

    def __init__(self, stack: LazyStackedTensorDict) -> None:
        self._stack: Any = stack

    def keys(self) -> Any:
        return self._stack.keys()

    def get(self, name: str, default: Any) -> Any:
        try:
            return self._stack.get(name, default)
        except RuntimeError:
            return self._stack.get(name, default, as_list=True)


def entries_of(value: Any) -> Any:
    """Something with `keys` and `get` for a tensordict or a dict; `None` for anything else."""
    if is_lazy(value):
        return _LazyEntries(value)
    if is_node(value) or (isinstance(value, Mapping) and not is_non_tensor(value)):
        return dict(value.items())
    return None


def payload(value: Any) -> Any:
    """The Python object behind non-tensor data, as nested lists if it differs by position."""
    if isinstance(value, NonTensorStack):
        return value.tolist()
    return value.data if isinstance(value, NonTensorData) else value


def wrap_objects(objects: np.ndarray) -> Any:
    """Non-tensor data with the batch size and the items of an array of objects."""
    if objects.ndim == 0:
        return NonTensorData(objects.item(), batch_size=())
    if objects.size == 0:
        return NonTensorData(None, batch_size=objects.shape)
    return NonTensorStack(*(wrap_objects(objects[i, ...]) for i in range(len(objects))))


def unwrap_objects(value: Any, shape: Shape) -> np.ndarray:
    """The inverse of `wrap_objects`. A single object stands for every position."""
    objects = np.empty(shape, dtype=object)
    if shape and isinstance(value, NonTensorStack):
        for i, part in enumerate(value.unbind(0)):
            objects[i, ...] = unwrap_objects(part, shape[1:])
    else:
        flat = objects.reshape(-1)
        for i in range(math.prod(shape)):
            flat[i] = payload(value)
    return objects


def lazy_stack(members: Sequence[Any], dim: int) -> LazyStackedTensorDict:
    """A lazy stack that holds these very tensordicts."""
    return LazyStackedTensorDict(*members, stack_dim=dim)


def merge(target: Any, source: Any, *, overwrite: bool = True) -> Any:
    """Writes `source` into `target`, entry by entry and member by member.

    Returns `target`, or a lazy form of it if it is dense and `source` is lazy. Nested
    tensordicts that `target` lacks are adopted, not copied.
    """
    lazy = target if is_lazy(target) else source if is_lazy(source) else None
    if lazy is not None:
        dim = lazy.stack_dim
        if lazy is target:
            parts = _batched_like(source, target).unbind(dim)
            target.tensordicts[:] = [
                merge(member, part, overwrite=overwrite)
                for member, part in zip(target.tensordicts, parts, strict=True)
            ]
            return target
        members = _batched_like(target, source).unbind(dim)
        return merge(lazy_stack(members, dim), source, overwrite=overwrite)
    held = dict(target.items())
    for name, value in source.items():
        old = held.get(name)
        if old is not None and is_node(old) and is_node(value):
            value = merge(old, value, overwrite=overwrite)
            if value is old:
                continue
        elif old is not None and not overwrite:
            continue
        target.set(name, value)
    return target


def _batched_like(data: Any, other: Any) -> Any:
    """`data` with the batch dims of `other`, which `td["agents", "x"] = x` leaves out."""
    if data.batch_dims >= other.batch_dims:
        return data
    data = data.copy()
    data.batch_size = other.batch_size
    return data
