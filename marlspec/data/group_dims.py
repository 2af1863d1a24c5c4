"""What a group's lazy stack does to batch dims: the same to each of the group's tensordicts."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from tensordict.utils import _unravel_key_to_tuple
from torch import Tensor

from marlspec.data.kinds import along
from marlspec.data.shapes import Shape, spliced

Plain: Any = LazyStackedTensorDict


class DimOperations(Plain):  # type: ignore[misc]
    """The part of `GroupStack` that indexes, reshapes, reorders and joins."""

    tensordicts: Any

    def _assign_at(self, index: Any, value: Any) -> bool:
        items = self._spelled_out(index)
        if items is None or not _is_everything(items[self._item_of_agents(items)]):
            return False
        shape, dim = self._indexed(items)
        other = self._group_of(value, shape, dim)
        return other is not None and self._assign(items, other)

    def _each(self, change: Callable[[Any], Any], dim: int | None = None) -> Any:
        return self.of(self.group.map(change, dim))

    def _spelled_out(self, index: Any) -> tuple[Any, ...] | None:
        """An index that covers all batch dims without an ellipsis; `None` if it can't be one."""
        items = list(index) if isinstance(index, tuple) else [index]
        items = [
            torch.as_tensor(x) if isinstance(x, list | range | np.ndarray) and len(x) else x
            for x in items
        ]
        gaps = [i for i, item in enumerate(items) if item is Ellipsis] or [len(items)]
        spare = self.ndim - sum(map(_dims_used, items))
        if spare < 0 or len(gaps) > 1:
            return None
        items[gaps[0] : gaps[0] + 1] = [slice(None)] * spare
        return tuple(items)

    def _item_of_agents(self, items: Sequence[Any]) -> int:
        """Which item of an index covers the agents' dim."""
        ends = accumulate(map(_dims_used, items))
        return next(i for i, end in enumerate(ends) if end > self.stack_dim)

    def _indexed(self, items: tuple[Any, ...]) -> tuple[Shape, int]:
        """The batch size after an index that takes all agents, and where they are in it."""
        # A probe without agents has no elements to copy. Any other empty dim is ruled out first.
        dim, shape = self.stack_dim, self.batch_size
        device = next((item.device for item in items if isinstance(item, Tensor)), "cpu")
        found = torch.empty(spliced(shape, dim, dim + 1, (0,)), device=device)[items].shape
        if found.count(0) == 1:
            dim = found.index(0)
        else:
            other = torch.empty(spliced(shape, dim, dim + 1, (1,)), device=device)[items].shape
            dim = next(i for i, size in enumerate(found) if size != other[i])
        return spliced(found, dim, dim + 1, (shape[self.stack_dim],)), dim

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and self.stack_dim == 0:
            return self._views().get(range(self.batch_size[0])[index])
        is_key = isinstance(index, str | tuple) and _unravel_key_to_tuple(index)
        items = None if is_key else self._spelled_out(index)
        if items is None:
            return super().__getitem__(index)
        at = self._item_of_agents(items)
        chosen, rest = items[at], items[:at] + items[at + 1 :]
        positions = range(self.batch_size[self.stack_dim])
        if all(map(_is_everything, items)):
            return self
        if _is_everything(chosen):
            return self._each(itemgetter(_trimmed(items)), self._indexed(items)[1])
        if type(chosen) is int and all(map(_is_everything, rest)):
            return self._views().get(positions[chosen])
        if type(chosen) is slice and (chosen.step or 1) > 0 and positions[chosen]:
            part = self.of(self.group.sliced(chosen))
            if not all(map(_is_everything, rest)):
                return part[(*items[:at], slice(None), *items[at + 1 :])]
            for i, position in enumerate(positions[chosen]):
                part._views().adopt(i, self._views().get(position))
            return part
        result = super().__getitem__(index)
        return result if type(chosen) is int else self._grouped(result)

    __getitems__ = __getitem__

    def _unbind(self, dim: int) -> tuple[Any, ...]:
        if dim == self.stack_dim:
            return tuple(self.tensordicts)
        return tuple(self[along(dim, i)] for i in range(self.batch_size[dim]))

    def _split(self, sizes: list[int], dim: int) -> Any:
        spans = torch.arange(self.batch_size[dim]).split(sizes)  # For torch's errors.
        ends = accumulate(map(len, spans))
        return tuple(self.narrow(dim, end - len(span), len(span)) for span, end in zip(spans, ends))

    def narrow(self, dim: int, start: int, length: int) -> Any:
        # For torch's errors.
        torch.empty(self.batch_size, device="meta").narrow(dim, start, length)
        start += self.batch_size[dim] if start < 0 else 0
        return self[along(dim % self.ndim, slice(start, start + length))]

    def _with_agents(self, method: str, shape: Shape, dim: int) -> Any:
        """`reshape`, `view` or `expand` to a shape in which the agents are at `dim`."""

        def change(tensordict: TensorDict) -> Any:
            own = spliced(shape, dim, dim + 1, (tensordict.batch_size[self.stack_dim],))
            if own == tensordict.batch_size:
                return tensordict.copy()
            return getattr(tensordict, method)(own)

        return self._each(change, dim)

    def _reshape(self, shape: Shape, names: Any, leaf_fn: Any = None) -> Any:
        dim = _dim_after_reshape(self.batch_size, self.stack_dim, shape)
        if dim is None:
            return self._grouped(super()._reshape(shape, names, leaf_fn))
        result = self._with_agents("reshape", shape, dim)
        if names is not None:
            result.names = names
        return result

    def _view(self, shape: Shape) -> Any:
        shape = torch.empty(self.batch_size, device="meta").view(shape).shape
        dim = _dim_after_reshape(self.batch_size, self.stack_dim, shape)
        return super()._view(shape) if dim is None else self._with_agents("view", shape, dim)

    def _expand(self, shape: Shape, names: Any) -> Any:
        dim = self.stack_dim + len(shape) - self.ndim
        if shape[dim] != self.batch_size[self.stack_dim]:
            return self._grouped(super()._expand(shape, names))
        return self._with_agents("expand", shape, dim)

    def _permute(self, dims: Sequence[int]) -> Any:
        dims = [*dims, *range(len(dims), self.ndim)]
        return self._each(lambda td: td.permute(dims), dims.index(self.stack_dim))

    def _transpose(self, dim0: int, dim1: int) -> Any:
        dims = list(range(self.ndim))
        dims[dim0], dims[dim1] = dim1, dim0
        return self._permute(dims)

    def _unsqueeze(self, dim: int) -> Any:
        return self._each(lambda td: td.unsqueeze(dim), self.stack_dim + (dim <= self.stack_dim))

    def _squeeze(self, dim: int | None = None) -> Any:
        if dim is not None:
            return self[along(dim, 0)]
        if 1 not in self.batch_size:
            return self
        return self[tuple(0 if size == 1 else slice(None) for size in self.batch_size)]

    def flip(self, dims: Any) -> Any:
        return self._reordered(dims, lambda x, own: x.flip(own))

    def roll(self, shifts: Any, dims: Any = None, *, inplace: bool = False) -> Any:
        if dims is None and self.ndim > 1:
            return super().roll(shifts, inplace=inplace)
        dims = 0 if dims is None else dims
        torch.empty([1] * self.ndim).roll(shifts, dims)  # For torch's errors.
        result = self
        for shift, dim in zip(np.atleast_1d(shifts).tolist(), np.atleast_1d(dims).tolist()):
            result = result._reordered(dim, lambda x, own, by=shift: x.roll(by, own))
        if inplace:
            self.tensordicts = result.tensordicts
        return self if inplace else result

    def _reordered(self, dims: Any, move: Callable[..., Any]) -> Any:
        """A copy in which `move(tensor or tensordict, dim)` has changed the order along dims."""
        dims = np.atleast_1d(dims).tolist()
        torch.empty([0] * self.ndim).flip(dims)  # For torch's errors.
        result = self if dims else self.clone()
        for dim in (dim % self.ndim for dim in dims):
            if dim == self.stack_dim:
                result = result[along(dim, move(torch.arange(self.batch_size[dim]), 0))].clone()
            else:
                result = result._each(partial(lambda td, own: move(td, own), own=dim))
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = _FUNCTIONS.get(func)
        result = None if own is None else own(*args, **(kwargs or {}))
        if result is not None:
            return result
        result = Plain.__torch_function__(func, types, args, kwargs)
        return cls._grouped(result) if own and (kwargs or {}).get("out") is None else result

    def _add_batch_dim(self, **how: Any) -> Any:
        return self.as_plain()._add_batch_dim(**how)


def _is_everything(item: Any) -> bool:
    return type(item) is slice and item == slice(None)


def _dims_used(item: Any) -> int:
    if item is None or item is Ellipsis or type(item) is bool:
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype is torch.bool else 1


def _trimmed(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """An index without the full slices at its end, which would only cost time."""
    while _is_everything(items[-1]):
        items = items[:-1]
    return items


def _dim_after_reshape(old: Shape, dim: int, new: Shape) -> int | None:
    """Where a reshape puts a dim; `None` if it mixes it with another."""

    def around(shape: Shape, dim: int) -> tuple[int, int, int]:
        return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])

    fitting = [i for i in range(len(new)) if around(new, i) == around(old, dim)]
    # Among dims of size 1, it keeps its distance from the end if it can.
    return min(fitting, key=lambda i: abs(len(new) - i - len(old) + dim), default=None)


def _cat(tensors: Sequence[Any], dim: int = 0, out: Any = None) -> Any:
    if out is not None or any(not isinstance(stack, DimOperations) for stack in tensors):
        return None
    first, *others = groups = [stack.group for stack in tensors]
    ndim = first.shared.ndim
    if not -ndim <= dim < ndim or dim % ndim == first.dim:
        return None
    if not all(map(first.is_laid_out_like, others)):
        return None
    alike = zip(*(group.tensordicts for group in groups))
    return tensors[0].of(first.holding(torch.cat(own, dim) for own in alike))


def _stack(tensors: Sequence[Any], dim: int = 0, out: Any = None) -> Any:
    if any(not isinstance(stack, DimOperations) for stack in tensors):
        return None
    ndim = tensors[0].ndim + 1
    if len({stack.batch_size for stack in tensors}) > 1 or not -ndim <= dim < ndim:
        return None
    return _cat([stack.unsqueeze(dim) for stack in tensors], dim, out)


def _gather(input: Any, dim: int, index: Tensor, **how: Any) -> Any:
    if not isinstance(input, DimOperations) or not -input.ndim <= dim < input.ndim:
        return None
    group, dim = input.group, dim % input.ndim
    if dim < index.ndim < input.ndim:
        # With a short index, the agents' dim would become one of the entries'.
        rest = input.batch_size[index.ndim :]
        index = index.reshape(*index.shape, *[1] * len(rest)).expand(*index.shape, *rest)
    is_usual = how.get("out") is None and not how.get("sparse_grad") and index.ndim == input.ndim
    if not is_usual or dim == group.dim or index.shape[group.dim] != group.kinds.count:
        return None
    indices = group.kinds.split(index, group.dim, group.dim)
    parts = [part.gather(dim, own) for part, own in zip(group.parts, indices)]
    return input.of(group.holding([group.shared.gather(dim, index), *parts]))


_FUNCTIONS: dict[Any, Any] = {torch.cat: _cat, torch.stack: _stack, torch.gather: _gather}
