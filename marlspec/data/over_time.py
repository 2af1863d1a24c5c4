"""Entries of several steps as one, with a dim for the steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor

from marlspec.data.errors import Code, Place, SpecError
from marlspec.data.group_stack import GroupStack
from marlspec.data.ragged import Dims, Ragged, dims_of, stack_lists
from marlspec.data.shapes import spliced
from marlspec.data.teams import with_agent_dim
from marlspec.data.values import (
    MISSING,
    describe,
    is_lazy,
    is_node,
    named,
    show_form,
    table_of,
    tensordict_like,
    tensordict_of,
    unwrap_objects,
    whole_shape,
    wrap_objects,
)


def densified(data: TensorDictBase, ndim: int | None = None) -> TensorDictBase:
    """Data whose steps or envs lie apart in a lazy stack, as it would be had they not.

    This is how such data enters. A leaf whose sizes differ becomes a `Ragged`, and groups stay
    lazy. Data that is dense in its first `ndim` dims, by default all, is returned as it is.

    Raises:
        SpecError: If the steps differ in keys, ranks or dtypes.
    """
    ndim = data.ndim if ndim is None else ndim
    if is_lazy(data) and data.stack_dim < ndim:
        steps = [densified(step, ndim - 1) for step in data.tensordicts]
        stacker = Stacker(data.stack_dim, "make the steps alike, or exclude the key", lists=True)
        result: TensorDictBase = stacker.stack(steps, Place())
        if data._td_dim_name is not None:
            names = result.names
            names[data.stack_dim] = data._td_dim_name
            result.names = names
        return result
    if type(data) is not TensorDict:
        return data
    table = table_of(data)
    nodes = {name: densified(entry, ndim) for name, entry in table.items() if is_node(entry)}
    if all(node is table[name] for name, node in nodes.items()):
        return data
    return tensordict_like(data, table | nodes)


class Stacker:
    """Stacks like entries along `dim`. The result is lazy where they are, but not along `dim`.

    Args:
        advice: What an error says to do about entries that aren't alike.
        lists: Whether tensors whose sizes differ become a `Ragged`, in place of an error.
    """

    def __init__(self, dim: int, advice: str, *, lists: bool = False) -> None:
        self.dim, self._advice, self._lists = dim, advice, lists

    def stack(self, steps: Sequence[Any], at: Place, ndim: int = 0) -> Any:
        """`ndim` is the number of batch dims of the tensordict that holds each of `steps`."""
        first = steps[0]
        for step, value in enumerate(steps):
            if _sort_of(value) != _sort_of(first):
                raise self.misfit(at, first, value, step)
        if isinstance(first, Tensor):
            return self._tensors(steps, at, ndim)
        if is_non_tensor(first):
            objects = [unwrap_objects(value, first.shape) for value in steps]
            return wrap_objects(np.stack(objects, self.dim))
        if not is_node(first):
            return torch.stack(list(steps), self.dim)  # A tensorclass
        if any(map(is_lazy, steps)):
            return self._groups(steps, at)
        return self._dense(steps, at)

    def misfit(self, at: Place, first: Any, found: Any, step: int) -> SpecError:
        """The error for an entry that a later step has in another form. Steps count from 0 here."""
        if first is MISSING:
            problem, code = "missing in the first step but present", Code.UNDECLARED
        elif found is MISSING:
            problem, code = "present in the first step but missing", Code.MISSING
        else:
            problem = f"expected {_in_words(first)} as in the first step, found {_in_words(found)}"
            code = Code.OTHER
        return at.error(0, f"{problem} in step {step + 1}; {self._advice}", code)

    def _tensors(self, steps: Sequence[Tensor], at: Place, ndim: int) -> Tensor:
        first = steps[0]
        dims = self._dynamic_dims(steps, ndim)
        for step, value in enumerate(steps):
            if _form(value, ndim, dims) != _form(first, ndim, dims):
                raise self.misfit(at, first, value, step)
        if dims:
            return stack_lists(steps, ndim, dims).movedim(0, self.dim)
        return torch.stack(list(steps), self.dim)

    def _dynamic_dims(self, steps: Sequence[Tensor], ndim: int) -> Dims:
        for value in steps:
            if isinstance(value, Ragged):
                return dims_of(value)
        if not self._lists:
            return ()
        sizes = zip(*(value.shape[ndim:] for value in steps))
        return tuple(dim for dim, own in enumerate(sizes) if len(set(own)) > 1)

    def _dense(self, steps: Sequence[TensorDictBase], at: Place) -> TensorDict:
        first, dim = steps[0], self.dim
        # The batch dims of a list of composites differ as the list's length does.
        sizes = list(zip(*(step.batch_size for step in steps)))
        ndim = next((i for i, own in enumerate(sizes) if len(set(own)) > 1), len(sizes))
        entries = {}
        for name in dict.fromkeys(name for step in steps for name in step.keys()):
            own = [step.get(name, MISSING) for step in steps]
            entries[name] = self.stack(own, at.child(name), ndim)
        names = named([*first.names[:dim], None, *first.names[dim:ndim]])
        shape = spliced(first.batch_size[:ndim], dim, dim, (len(steps),))
        return tensordict_of(entries, shape, first.device, names)

    def _groups(self, steps: Sequence[Any], at: Place) -> GroupStack:
        lazy = next(step for step in steps if is_lazy(step))
        axis, count = lazy.stack_dim, lazy.batch_size[lazy.stack_dim]
        new_axis = axis + (axis >= self.dim)
        groups = [step.group for step in steps if type(step) is GroupStack]
        if len(groups) == len(steps) and all(map(groups[0].is_laid_out_like, groups)):
            first = groups[0]
            places = [at, *(at.inside(members[:1]) for members in first.kinds.members)]
            tensordicts = zip(*(group.tensordicts for group in groups))
            return GroupStack.of(first.holding(map(self._dense, tensordicts, places), new_axis))
        steps = [with_agent_dim(step, axis, count) for step in steps]
        for step, value in enumerate(steps):
            if value.batch_size[axis : axis + 1] != (count,):
                raise self.misfit(at, lazy, value, step)
        inner = Stacker(self.dim - (axis < self.dim), self._advice, lists=self._lists)
        agents = zip(*(step.unbind(axis) for step in steps))
        members = [inner.stack(own, at.inside([i])) for i, own in enumerate(agents)]
        return GroupStack(*members, stack_dim=new_axis)


def _sort_of(value: Any) -> str:
    if is_node(value):
        return "tensordict"
    if value is MISSING:
        return "nothing"
    return "tensor" if isinstance(value, Tensor) else "object"


def _form(tensor: Tensor, ndim: int, dims: Dims) -> tuple[Any, ...]:
    """`torch.stack` would promote a dtype without a word."""
    shape = [-1 if i - ndim in dims else size for i, size in enumerate(whole_shape(tensor))]
    return shape, tensor.dtype, tensor.device


def _in_words(value: Any) -> str:
    return show_form(value) if isinstance(value, Tensor) else describe(value)
