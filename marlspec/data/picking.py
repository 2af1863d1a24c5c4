"""Copies of data at chosen positions of its first batch dims, with every key of every agent."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor
from torch import Tensor

from marlspec.data.block_stack import BlockStack, stack_dim_name, tensordict_of
from marlspec.data.blocks import Block, Names, named
from marlspec.data.overlay import copied
from marlspec.data.values import is_lazy, is_node, unwrap_objects, wrap_objects

# Torch can't index these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Picks:
    """Positions to copy. Call it on a tensordict or an entry; a group keeps its form.

    Args:
        index: Positions in the first `ndim` batch dims, flattened. Its shape takes their place.
        keep: Where this is false, the copy is zero, or `None` for non-tensor data.
    """

    def __init__(self, index: Tensor, ndim: int, keep: Tensor | None = None) -> None:
        self._index, self._ndim, self._shape = index.flatten(), ndim, tuple(index.shape)
        self._blank = self._index[:0] if keep is None else (~keep).flatten().nonzero()[:, 0]

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.of_tensor(value)
        if is_non_tensor(value):
            return self._of_objects(value)
        if not is_node(value):
            return value.from_tensordict(self(value.to_tensordict()))  # A tensorclass
        if not is_lazy(value):
            entries = {name: self(inner) for name, inner in value.items()}
            shape = (*self._shape, *value.batch_size[self._ndim :])
            return tensordict_of(entries, shape, value.device, self._names(value.names))
        if value.stack_dim < self._ndim:
            return self._of_slices(value)
        dim = value.stack_dim - self._ndim + len(self._shape)
        blocks, name = getattr(value, "blocks", None), stack_dim_name(value)
        if blocks is None:
            return BlockStack(*map(self, value.tensordicts), stack_dim=dim, stack_dim_name=name)
        return BlockStack.of(value.kinds, [self._of_block(block) for block in blocks], dim, name)

    def of_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.dtype in _SIGNED:
            return self.of_tensor(tensor.view(_SIGNED[tensor.dtype])).view(tensor.dtype)
        count, back = tensor.shape[: self._ndim].numel(), tensor.shape[self._ndim :]
        # Single values are picked several times as fast without a dim of their own.
        flat = tensor.reshape(count, back.numel()).squeeze(1)
        # A policy's entries may be on another device than the env's.
        found = flat.index_select(0, self._index.to(tensor.device))
        if len(self._blank):
            found.index_fill_(0, self._blank.to(tensor.device), 0)
        return found.reshape((*self._shape, *back))

    def _of_block(self, block: Block) -> Block:
        """The members become one more batch dim, which is faster than picking along the second."""
        members = torch.arange(block.count, device=self._index.device)[:, None]
        index = members * math.prod(block.shape[: self._ndim]) + self._index
        picks = Picks(index.reshape(block.count, *self._shape), self._ndim + 1)
        picks._blank = (members * len(self._index) + self._blank).flatten()
        found = block.map(picks.of_tensor)
        for inner in found.walk():
            inner.shape = (*self._shape, *inner.shape[self._ndim :])
            inner.names = inner.names and self._names(inner.names)
        return found

    def _names(self, names: list[Any]) -> Names:
        """Further dims keep theirs."""
        return named([*[None] * len(self._shape), *names[self._ndim :]])

    def _of_objects(self, value: Any) -> Any:
        back = value.shape[self._ndim :]
        found = unwrap_objects(value, value.shape).reshape(-1, *back)[self._index.tolist()]
        found[self._blank.tolist()] = None
        return wrap_objects(found.reshape((*self._shape, *back)))

    def _of_slices(self, stack: Any) -> Any:
        """Steps that lie apart, as those with a dynamic dim do, stay apart."""
        found = singles(stack.copy(), self._ndim).reshape(-1)[self._index.tolist()]
        blank, zeroed = set(self._blank.tolist()), Picks(torch.tensor(0), 0, torch.tensor(False))
        copies = [zeroed(one) if i in blank else copied(one) for i, one in enumerate(found)]
        return _stacked(np.fromiter(copies, object, len(copies)).reshape(self._shape))


def padded_rows(rollout: TensorDictBase, index: Tensor, filled: Tensor) -> TensorDictBase:
    """The steps at `index` of the flattened rollout, with `"filled"`, blank where that is false.

    Both tensors have shape `(rows, time)`.
    """
    data: TensorDictBase = Picks(index, rollout.ndim, filled)(rollout)
    data.set("filled", filled)
    data.names = [None, "time"]
    return data


def at_times(node: Any, times: Tensor) -> Any:
    """A copy in which each step holds the entries of another, of the same env.

    Args:
        node: A tensordict with batch size `(*envs, time)`.
        times: For each step, the one to copy.
    """
    return Picks(_positions(times), times.ndim)(node)


def at_own_times(group: Any, times: Tensor) -> Any:
    """`at_times` for a group, with `times` of shape `(agents, *envs, time)`."""
    dim = times.ndim - 1
    if not is_lazy(group) or group.stack_dim != dim:
        steps = (times + _positions(torch.zeros_like(times[0]))).movedim(0, -1)
        agents = torch.arange(len(times), device=times.device)
        return Picks(steps * len(agents) + agents, steps.ndim)(group)
    blocks = getattr(group, "blocks", None)
    if blocks is None:
        return BlockStack(*map(at_times, group.tensordicts, times), stack_dim=dim)
    picks = [Picks(_positions(own), own.ndim) for own in group.kinds.split(times, 0)]
    return BlockStack.of(group.kinds, [b.map(p.of_tensor) for b, p in zip(blocks, picks)], dim)


def _positions(times: Tensor) -> Tensor:
    """Positions along the last dim, as positions in the flattened batch."""
    starts = torch.arange(0, times.numel(), times.shape[-1], device=times.device)
    return times + starts.reshape(*times.shape[:-1], 1)


def singles(node: Any, ndim: int) -> np.ndarray:
    """An array with the tensordict at each position of the first `ndim` batch dims."""
    if not ndim:
        return np.fromiter([node], object, 1).reshape(())
    dim = node.stack_dim if is_lazy(node) and node.stack_dim < ndim else 0
    return np.stack([singles(part, ndim - 1) for part in node.unbind(dim)], dim)


def _stacked(nodes: np.ndarray) -> Any:
    """The inverse of `singles`."""
    if not nodes.ndim:
        return nodes.item()
    return BlockStack(*(_stacked(nodes[i, ...]) for i in range(len(nodes))), stack_dim=0)
