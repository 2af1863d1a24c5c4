"""The steps of a run, stacked over time."""

import math
import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import BlockStack, tensordict_of
from marlspec.data.blocks import Block
from marlspec.data.errors import Code, Key, Place, SpecError, show_dtype
from marlspec.data.overlay import aligned, key_tree, overlay
from marlspec.data.shapes import Shape, spliced
from marlspec.data.steps import NEXT, NO_KEYS, Address, Columns, Keys, Step, StepForm
from marlspec.data.values import (
    MISSING,
    describe,
    is_lazy,
    is_node,
    unwrap_objects,
    wrap_objects,
)

_WAY_OUT = "run check_env_specs, or if this is meant, call rollout with return_contiguous=False"
_CHUNK = 64
"""Steps are joined this many at a time, as a small tensor's bookkeeping outweighs its data."""
_LARGE = 2**16
"""From this many bytes on, a column goes straight to its place in the result, if there is one."""


class Recording:
    """Keeps steps that are in one form. None is copied on the way, since none can change.

    Args:
        contiguous: Whether each agent's entries become single tensors. Else the steps stay apart.
        length: How many steps there will be, if that is known.
    """

    def __init__(self, form: StepForm, contiguous: bool, length: int | None = None) -> None:
        self._form, self._contiguous = form, contiguous
        self._before, self._after = _Half(form, (), length), _Half(form, NEXT, length)
        self._steps: list[Step] = []

    def add(self, now: Step, after: Step) -> None:
        """Takes the input and the result of a step.

        Raises:
            SpecError: If entries, shapes or dtypes differ from those of the first step. That may
                show only some steps later, or in `finish`.
        """
        if self._contiguous:
            self._before.add(now, elsewhere=self._after.keys)
            self._after.add(after)
        else:
            self._steps.append(now._replace(next=after))

    def steps(self) -> list[Step]:
        """Each step with its `next`; or if they are contiguous, one with time as a batch dim."""
        if not self._contiguous:
            return self._steps
        return [self._before.finish()._replace(next=self._after.finish())]

    def finish(self) -> TensorDictBase:
        return stacked_steps(self.steps(), self._contiguous)


def stacked_steps(steps: Sequence[Step], contiguous: bool) -> TensorDictBase:
    """What `Recording.steps` gave, as a tensordict with a last batch dim named `"time"`."""
    if not contiguous:
        apart = [step.tensordict() for step in steps]
        return BlockStack(*apart, stack_dim=apart[0].ndim, stack_dim_name="time")
    data = steps[0].tensordict(copy=False)
    data.names = [*[None] * (data.ndim - 1), "time"]
    return data


class _Half:
    """The inputs of all steps, or under `key`, their results."""

    def __init__(self, form: StepForm, key: Key, length: int | None) -> None:
        self._form, self._key, self._length = form, key, length
        self._axis = len(form.batch_size) + 1
        self._count = 0
        self._first: Columns = {}
        self._pending: dict[Address, list[Tensor]] = {}
        self._chunks: dict[Address, list[Tensor]] = {}
        self._whole: Columns = {}
        self._extras: list[TensorDictBase | None] = []
        self.keys: Keys = NO_KEYS
        """Those of the first step."""

    def add(self, step: Step, elsewhere: Keys = NO_KEYS) -> None:
        """A key that the first step lacked is left out if it is one that is kept `elsewhere`.

        That is a memory that a policy writes under `"next"`, and finds at the root from then on.
        """
        if not self._count:
            self._start(step)
        elif step.extras is not None or step.columns.keys() != self._first.keys():
            if only_there := elsewhere - self.keys:
                step = step.without(only_there)
            self._require_keys(step.columns)
        self._extras.append(step.extras)
        columns = step.columns
        for address, whole in self._whole.items():
            self._require_alike(address, [columns[address]], self._count)
            whole.select(self._axis, self._count).copy_(columns[address])
        for address, parts in self._pending.items():
            parts.append(columns[address])
        self._count += 1
        if self._count % _CHUNK == 0:
            self._compact()

    def finish(self) -> Step:
        self._compact()
        columns: Columns = {}
        for address in self._first:
            chunks = self._chunks.pop(address, None) or [self._whole.pop(address)]
            columns[address] = chunks[0] if len(chunks) == 1 else torch.cat(chunks, self._axis)
        form = self._form.with_batch_size((*self._form.batch_size, self._count))
        if all(extras is None for extras in self._extras):
            return Step(columns, None, form)
        model = next(extras for extras in self._extras if extras is not None)
        nothing = overlay(model, None, key_tree(Step.of(model).keys()))
        each = [nothing if extras is None else extras for extras in self._extras]
        return Step(columns, _over_time(each, self._axis - 1, Place(self._key)), form)

    def _start(self, step: Step) -> None:
        self._first, self.keys = step.columns, frozenset(step.keys())
        for address, tensor in step.columns.items():
            if self._length is not None and tensor.nbytes >= _LARGE and not tensor.requires_grad:
                self._whole[address] = self._room_for(address, tensor, self._length)
            else:
                self._pending[address], self._chunks[address] = [], []

    def _room_for(self, address: Address, tensor: Tensor, length: int) -> Tensor:
        """Memory in the order of the result's: a dense group has its agents behind the time."""
        axis, group = self._axis, self._form.groups.get(address[0][0])
        agents, envs, own = tensor.shape[0], tensor.shape[1:axis], tensor.shape[axis:]
        if group is None or group.is_lazy:
            return _empty(tensor, (agents, *envs, length, *own))
        return _empty(tensor, (*envs, length, agents, *own)).movedim(axis, 0)

    def _compact(self) -> None:
        for address, parts in self._pending.items():
            if parts:
                self._require_alike(address, parts, self._count - len(parts))
                self._chunks[address].append(_stacked(parts, self._axis))
                parts.clear()

    def _require_alike(self, address: Address, parts: list[Tensor], start: int) -> None:
        first = self._first[address]
        if (step := _first_unlike(first, parts)) is not None:
            raise _misfit(self._place(address), first[0], parts[step][0], start + step)

    def _require_keys(self, columns: Columns) -> None:
        for address in self._first.keys() ^ columns.keys():
            first, found = (own.get(address, MISSING) for own in (self._first, columns))
            raise _misfit(self._place(address), first, found, self._count)

    def _place(self, address: Address) -> Place:
        key, kind = address
        group = self._form.groups.get(key[0])
        member = () if group is None or not group.is_lazy else group.kinds.members[kind][:1]
        return Place((*self._key, *key), members=[member])


def _stacked(parts: list[Tensor], axis: int) -> Tensor:
    """`torch.stack`. A flag is often one tensor throughout, which is quicker to repeat."""
    first = parts[0]
    if all(map(operator.is_, parts, repeat(first))):
        shape = spliced(first.shape, axis, axis, (len(parts),))
        return first.unsqueeze(axis).expand(shape).clone(memory_format=torch.contiguous_format)
    return torch.stack(parts, axis)


def _over_time(steps: Sequence[Any], axis: int, at: Place) -> Any:
    """Any like values as one with time at `axis`. It is lazy where they are, but not in time."""
    first = steps[0]
    for step, value in enumerate(steps):
        if _sort_of(value) != _sort_of(first):
            raise _misfit(at, first, value, step)
    if isinstance(first, Tensor):
        if (unlike := _first_unlike(first, steps)) is not None:
            raise _misfit(at, first, steps[unlike], unlike)
        return torch.stack(list(steps), axis)
    if lazy := [value for value in steps if is_lazy(value)]:
        dim, (parts, stack) = lazy[0].stack_dim, aligned(lazy[0], *steps)
        results = []
        for i, part in enumerate(zip(*parts)):
            member = lazy[0].kinds.members[i][0] if type(part[0]) is Block else i
            results.append(_over_time(part, axis - (dim < axis), at.inside([member])))
        return stack(results, dim + (dim >= axis))
    if _sort_of(first) != "tensordict":
        return wrap_objects(np.stack([unwrap_objects(value, first.shape) for value in steps], axis))
    entries = {}
    for name in dict.fromkeys(name for value in steps for name in value.keys()):
        own = [value.get(name, MISSING) for value in steps]
        # A block's tensors have its members in front.
        in_block = type(first) is Block and isinstance(own[0], Tensor)
        entries[name] = _over_time(own, axis + 1 if in_block else axis, at.child(name))
    shape = spliced(first.shape, axis, axis, (len(steps),))
    if type(first) is Block:
        return Block(entries, first.count, shape, first.device)
    return tensordict_of(entries, shape, first.device)


def _sort_of(value: Any) -> str:
    if type(value) is Block or is_node(value):
        return "tensordict"
    if value is MISSING:
        return "nothing"
    return "tensor" if isinstance(value, Tensor) else "object"


def _first_unlike(first: Tensor, parts: Sequence[Tensor]) -> int | None:
    """`torch.stack` would promote a dtype without a word."""
    shape, dtype, device, previous = first.shape, first.dtype, first.device, first
    for i, part in enumerate(parts):
        if part is previous:
            continue
        if part.dtype is not dtype or part.shape != shape or part.device != device:
            return i
        previous = part
    return None


def _misfit(at: Place, first: Any, found: Any, step: int) -> SpecError:
    """The error for an entry that a later step has in another form. Steps count from 0 here."""
    if first is MISSING:
        problem, code = "missing in the first step but present", Code.UNDECLARED
    elif found is MISSING:
        problem, code = "present in the first step but missing", Code.MISSING
    else:
        problem = f"expected {_in_words(first)} as in the first step, found {_in_words(found)}"
        code = Code.OTHER
    return at.error(0, f"{problem} in step {step + 1}; {_WAY_OUT}", code)


def _in_words(value: Any) -> str:
    if not isinstance(value, Tensor):
        return describe(value)
    device = "" if value.is_cpu else f" on {value.device}"
    return f"shape {tuple(value.shape)} and dtype {show_dtype(value.dtype)}{device}"


def _empty(like: Tensor, shape: Shape) -> Tensor:
    """NumPy asks for huge pages, which makes the first write to so much memory far cheaper."""
    if not like.is_cpu:
        return like.new_empty(shape)
    room = np.empty(math.prod(shape) * like.element_size(), np.uint8)
    return torch.from_numpy(room).view(like.dtype).reshape(shape)
