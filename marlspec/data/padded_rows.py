"""Copies of chosen steps of a rollout, with every key of every agent."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase, is_non_tensor
from torch import Tensor

from marlspec.data.arrays import SIGNED, take_rows
from marlspec.data.errors import SpecError
from marlspec.data.group_stack import GroupStack
from marlspec.data.ragged import Ragged, emptied
from marlspec.data.values import (
    describe,
    is_lazy,
    is_node,
    lazy_stack,
    named,
    table_of,
    tensordict_of,
    unwrap_objects,
    widened,
    wrap_objects,
)


def padded_rows(rollout: TensorDictBase, index: Tensor, filled: Tensor) -> TensorDictBase:
    """The steps at `index` of the flattened rollout, with `"filled"`, blank where that is false.

    Both tensors have shape `(rows, time)`.
    """
    if "filled" in rollout.keys():
        raise SpecError(
            "key 'filled': expected no entry of the env's own under the key that marks padding, "
            f"found {describe(rollout.get('filled'))}: rename the entry"
        )
    data: TensorDictBase = take_steps(rollout, index, rollout.ndim, filled)
    data.set("filled", filled)
    data.names = [None, "time"]
    return data


def take_steps(entry: Any, index: Tensor, ndim: int, keep: Tensor | None = None) -> Any:
    """A copy of a tensordict or a leaf at some positions of its first `ndim` batch dims.

    Args:
        entry: It must be dense in those dims. A group keeps its form.
        index: Positions in those dims, flattened. Its shape takes their place.
        ndim: See `entry`.
        keep: Where this is false, the copy is zero, an empty list, or `None` for non-tensor data.
    """
    rows = index.flatten()
    blank = rows[:0] if keep is None else (~keep).flatten().nonzero()[:, 0]

    def of_leaf(leaf: Any) -> Any:
        shape = (*index.shape, *leaf.shape[ndim:])
        if is_non_tensor(leaf):
            steps = unwrap_objects(leaf, leaf.shape).reshape(-1, *leaf.shape[ndim:])
            objects = steps[rows.tolist()]
            objects[blank.tolist()] = None
            return wrap_objects(objects.reshape(shape))
        if isinstance(leaf, Ragged):
            lists: Any = leaf.flatten(0, ndim - 1)[index.to(leaf.device)]
            return (lists if keep is None else emptied(lists, widened(~keep, lists))).clone()
        # Single values are picked several times as fast without a dim of their own.
        flat = leaf.reshape(leaf.shape[:ndim].numel(), leaf.shape[ndim:].numel()).squeeze(1)
        found = take_rows(flat, rows)
        if len(blank):
            bits = found.view(SIGNED[found.dtype]) if found.dtype in SIGNED else found
            bits.index_fill_(0, blank.to(found.device), 0)
        return found.reshape(shape)

    return _with_batch(entry, of_leaf, ndim, index.shape)


def _with_batch(entry: Any, of_leaf: Callable[[Any], Any], ndim: int, batch: torch.Size) -> Any:
    """An entry in which `of_leaf` has put `batch` in place of each leaf's first `ndim` dims."""

    def of_entry(inner: Any) -> Any:
        return _with_batch(inner, of_leaf, ndim, batch)

    if isinstance(entry, Tensor) or is_non_tensor(entry):
        return of_leaf(entry)
    if not is_node(entry):
        return entry.from_tensordict(of_entry(entry.to_tensordict()))  # A tensorclass
    if is_lazy(entry):
        dim = entry.stack_dim - ndim + len(batch)
        if type(entry) is GroupStack:
            return GroupStack.of(entry.group.map(of_entry, dim))
        return lazy_stack(list(map(of_entry, entry.tensordicts)), dim)
    entries = {name: of_entry(inner) for name, inner in table_of(entry).items()}
    names = named([*[None] * len(batch), *entry.names[ndim:]])
    return tensordict_of(entries, (*batch, *entry.batch_size[ndim:]), entry.device, names)
