"""The steps of a run, stacked over time."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import BlockStack, tensordict_of
from marlspec.data.errors import Key, Place
from marlspec.data.recorder import CHUNK, Recorder, changed, gained, lost
from marlspec.data.shapes import Shape
from marlspec.data.steps import NEXT, Address, Columns, Step, StepForm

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
            self._before.add(now, elsewhere=self._after)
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
        self._pending: list[Columns] = []
        self._chunks: dict[Address, list[Tensor]] = {}
        self._whole: Columns = {}
        self._extras = Recorder(len(form.batch_size), key)
        self._has_extras = False

    def add(self, step: Step, elsewhere: "_Half | None" = None) -> None:
        """A key that the first step lacked may be one that `elsewhere` keeps."""
        columns = step.columns
        if not self._count:
            self._start(step)
        elif columns.keys() != self._first.keys():
            self._require_keys(columns, elsewhere)
        if self._has_extras or step.extras is not None:
            self._add_extras(step.extras, elsewhere)
        if self._whole:
            columns = dict(columns)
            for address, whole in self._whole.items():
                self._require_alike(address, [columns[address]], self._count)
                whole.select(self._axis, self._count).copy_(columns.pop(address))
        self._pending.append(columns)
        self._count += 1
        if len(self._pending) == CHUNK:
            self._compact()

    def finish(self) -> Step:
        self._compact()
        columns: Columns = {}
        for address in self._first:
            chunks = self._chunks.pop(address, None) or [self._whole.pop(address)]
            columns[address] = chunks[0] if len(chunks) == 1 else torch.cat(chunks, self._axis)
        form = self._form.with_batch_size((*self._form.batch_size, self._count))
        return Step(columns, self._extras.finish() if self._has_extras else None, form)

    def _start(self, step: Step) -> None:
        self._first, self._has_extras = step.columns, step.extras is not None
        if not self._has_extras:
            self._extras.add(tensordict_of({}, self._form.batch_size))
        for address, tensor in step.columns.items():
            if self._length is not None and tensor.nbytes >= _LARGE and not tensor.requires_grad:
                self._whole[address] = self._room_for(address, tensor, self._length)
            else:
                self._chunks[address] = []

    def _room_for(self, address: Address, tensor: Tensor, length: int) -> Tensor:
        """Memory in the order of the result's: a dense group has its agents behind the time."""
        axis, group = self._axis, self._form.groups.get(address[0][0])
        agents, envs, own = tensor.shape[0], tensor.shape[1:axis], tensor.shape[axis:]
        if group is None or group.is_lazy:
            return _empty(tensor, (agents, *envs, length, *own))
        return _empty(tensor, (*envs, length, agents, *own)).movedim(axis, 0)

    def _add_extras(self, extras: TensorDictBase | None, elsewhere: "_Half | None") -> None:
        if extras is None:
            extras = tensordict_of({}, self._form.batch_size)
        self._extras.add(extras, self._count, None if elsewhere is None else elsewhere._extras)

    def _compact(self) -> None:
        """Joins the pending steps, as a small tensor's bookkeeping outweighs its data."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        for address, chunks in self._chunks.items():
            parts = [columns[address] for columns in pending]
            self._require_alike(address, parts, self._count - len(parts))
            chunks.append(torch.stack(parts, self._axis))

    def _require_alike(self, address: Address, parts: list[Tensor], start: int) -> None:
        first = previous = self._first[address]
        shape, dtype, device = first.shape, first.dtype, first.device
        for step, part in enumerate(parts, start):
            if part is previous:
                continue
            if part.dtype is not dtype or part.shape != shape or part.device != device:
                raise changed(self._place(address), 0, first[0], part[0], step)
            previous = part

    def _require_keys(self, columns: Columns, elsewhere: "_Half | None") -> None:
        for address in self._first:
            if address not in columns:
                raise lost(self._place(address), 0, self._count)
        for address in columns:
            if address not in self._first and not (elsewhere and address in elsewhere._first):
                raise gained(self._place(address), self._count)

    def _place(self, address: Address) -> Place:
        key, kind = address
        group = self._form.groups.get(key[0])
        member = () if group is None or not group.is_lazy else group.kinds.members[kind][:1]
        return Place((*self._key, *key), members=[member])


def _empty(like: Tensor, shape: Shape) -> Tensor:
    """NumPy asks for huge pages, which makes the first write to so much memory far cheaper."""
    if not like.is_cpu:
        return like.new_empty(shape)
    room = np.empty(math.prod(shape) * like.element_size(), np.uint8)
    return torch.from_numpy(room).view(like.dtype).reshape(shape)
