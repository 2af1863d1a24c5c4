"""The steps of a run, stacked over time."""

import math
import operator
from collections.abc import Sequence
from itertools import repeat

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.errors import Key, Place
from marlspec.data.group import form_of
from marlspec.data.over_time import Stacker
from marlspec.data.ragged import Ragged, element_shape
from marlspec.data.shapes import Shape, spliced
from marlspec.data.step_form import StepForm
from marlspec.data.steps import NEXT, NO_KEYS, Address, Column, Columns, Keys, Step
from marlspec.data.teams import members_of
from marlspec.data.values import MISSING

_WAY_OUT = "run check_env_specs, or if this is meant, call rollout with return_contiguous=False"
_CHUNK = 64
"""Steps are joined this many at a time, as a small tensor's bookkeeping outweighs its data."""
_LARGE = 2**16
"""From this many bytes on, a column goes straight to its place in the result, if there is one."""


class Recording:
    """Keeps steps that are in one form. None is copied on the way, since none can change.

    Args:
        contiguous: Whether the steps become one tensordict. Else they stay apart.
        length: How many steps there will be, if that is known.
    """

    def __init__(self, form: StepForm, contiguous: bool, length: int | None = None) -> None:
        self._contiguous = contiguous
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
        return LazyStackedTensorDict(*apart, stack_dim=apart[0].ndim, stack_dim_name="time")
    data = steps[0].tensordict(copy=False)
    data.names = [*[None] * (data.ndim - 1), "time"]
    return data


class _Half:
    """The inputs of all steps, or under `key`, their results."""

    def __init__(self, form: StepForm, key: Key, length: int | None) -> None:
        self._form, self._key, self._length = form, key, length
        self._count = 0
        self._first: Columns = {}
        self._pending: dict[Address, list[Column]] = {}
        self._chunks: dict[Address, list[Tensor]] = {}
        self._whole: dict[Address, Tensor] = {}
        self.keys: Keys = NO_KEYS
        """Those of the first step."""

    def add(self, step: Step, elsewhere: Keys = NO_KEYS) -> None:
        """A key that the first step lacked is left out if it is one that is kept `elsewhere`.

        That is a memory that a policy writes under `"next"`, and finds at the root from then on.
        """
        if not self._count:
            self._start(step)
        elif step.columns.keys() != self._first.keys():
            step = step.without(elsewhere - self.keys)
            self._require_keys(step.columns)
        columns = step.columns
        for address, whole in self._whole.items():
            (tensor,) = self._checked(address, [columns[address]], self._count)
            whole.select(self._axis(address), self._count).copy_(tensor)
        for address, parts in self._pending.items():
            parts.append(columns[address])
        self._count += 1
        if self._count % _CHUNK == 0:
            self._compact()

    def finish(self) -> Step:
        self._compact()
        columns: Columns = {}
        for address, first in self._first.items():
            if isinstance(first, Tensor):
                chunks = self._chunks.pop(address, None) or [self._whole.pop(address)]
                columns[address] = _concatenated(chunks, self._axis(address))
            else:
                columns[address] = self._objects(address)
        return Step(columns, self._form.with_batch_size((*self._form.batch_size, self._count)))

    def _axis(self, address: Address) -> int:
        """Where time goes in a column."""
        return self._form.env_ndim(address[1]) + 1

    def _start(self, step: Step) -> None:
        self._first, self.keys = step.columns, frozenset(step.keys())
        for address, column in step.columns.items():
            if not isinstance(column, Tensor):
                self._pending[address] = []
            elif self._length is not None and _goes_straight(column):
                self._whole[address] = _room_for(column, self._axis(address), self._length)
            else:
                self._pending[address], self._chunks[address] = [], []

    def _compact(self) -> None:
        for address, chunks in self._chunks.items():
            if parts := self._pending[address]:
                tensors = self._checked(address, parts, self._count - len(parts))
                chunks.append(_stacked(tensors, self._axis(address)))
                parts.clear()

    def _objects(self, address: Address) -> Column:
        stacker, at = self._stacker(address), self._place(address)
        agents = zip(*map(members_of, self._pending[address]))
        return [
            MISSING
            if all(x is MISSING for x in own)
            else stacker.stack(own, at.only([i]), stacker.dim)
            for i, own in enumerate(agents)
        ]

    def _checked(self, address: Address, parts: list[Column], start: int) -> list[Tensor]:
        """Columns that must be like the first step's. `torch.stack` would promote a dtype."""
        first = self._first[address]
        assert isinstance(first, Tensor)
        shape, dtype, device, previous = first.shape, first.dtype, first.device, first
        item = element_shape(first) if isinstance(first, Ragged) else None
        for step, part in enumerate(parts, start):
            if part is previous:
                continue
            if not isinstance(part, Tensor) or part.dtype is not dtype or part.shape != shape:
                raise self._misfit(address, part, step)
            own = element_shape(part) if type(part) is Ragged else None
            if part.device != device or own != item:
                raise self._misfit(address, part, step)
            previous = part
        return parts  # type: ignore[return-value]

    def _require_keys(self, columns: Columns) -> None:
        for address in self._first.keys() ^ columns.keys():
            first, found = (own.get(address, MISSING) for own in (self._first, columns))
            raise self._stacker(address).misfit(self._place(address), first, found, self._count)

    def _misfit(self, address: Address, found: Column, step: int) -> Exception:
        """The error for the first agent whose value is unlike that of the first step."""
        stacker, at = self._stacker(address), self._place(address)
        pairs = list(zip(members_of(self._first[address]), members_of(found)))
        unlike = (i for i, (old, new) in enumerate(pairs) if form_of(old) != form_of(new))
        agent = next(unlike, 0)
        return stacker.misfit(at.only([agent]), *pairs[agent], step)

    def _stacker(self, address: Address) -> Stacker:
        return Stacker(self._axis(address) - 1, _WAY_OUT)

    def _place(self, address: Address) -> Place:
        key, number = address
        members = self._form.holders[number].members
        group = self._form.groups.get(key[0])
        is_dense = group is not None and not group.is_lazy
        return Place((*self._key, *key), members=[()] * len(members) if is_dense else members)


def _stacked(parts: list[Tensor], axis: int) -> Tensor:
    """`torch.stack`. A flag is often one tensor throughout, which is quicker to repeat."""
    first = parts[0]
    if all(map(operator.is_, parts, repeat(first))):
        shape = spliced(first.shape, axis, axis, (len(parts),))
        return first.unsqueeze(axis).expand(shape).clone(memory_format=torch.contiguous_format)
    return torch.stack(parts, axis)


def _concatenated(chunks: list[Tensor], axis: int) -> Tensor:
    """`torch.cat`, with its memory in the order of `_room_for`, which saves a later copy."""
    if len(chunks) == 1:
        return chunks[0]
    if type(chunks[0]) is not Tensor:
        return torch.cat(chunks, axis)
    return torch.cat([chunk.movedim(0, axis) for chunk in chunks], axis - 1).movedim(axis, 0)


def _goes_straight(column: Tensor) -> bool:
    return type(column) is Tensor and column.nbytes >= _LARGE and not column.requires_grad


def _room_for(column: Tensor, axis: int, length: int) -> Tensor:
    """Memory for all steps in the order of the result's, which has the agents behind the time."""
    agents, envs, own = column.shape[0], column.shape[1:axis], column.shape[axis:]
    return _empty(column, (*envs, length, agents, *own)).movedim(axis, 0)


def _empty(like: Tensor, shape: Shape) -> Tensor:
    """NumPy asks for huge pages, which makes the first write to so much memory far cheaper."""
    if not like.is_cpu:
        return like.new_empty(shape)
    room = np.empty(math.prod(shape) * like.element_size(), np.uint8)
    return torch.from_numpy(room).view(like.dtype).reshape(shape)
