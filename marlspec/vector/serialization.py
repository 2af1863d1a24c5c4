"""The data that travels between a vector and its workers: buffers, steps and states."""

import io
import pickle
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from marlspec.data.arrays import to_array
from marlspec.data.buffer import Buffer
from marlspec.data.ragged import Dims, Ragged, dims_of, items_of, packed, sizes_of
from marlspec.data.steps import Address, Column, Objects, Step
from marlspec.envs.checkpoints import State

# A buffer, step by step


class _Pool(NamedTuple):
    """A buffer's dynamic column. An array for each agent would take far longer to pickle.

    Attributes:
        values: Those of all lists, flat and one list after another.
        lengths: A row for each list, with its size in each dim.
    """

    values: np.ndarray
    lengths: np.ndarray

    @staticmethod
    def of(column: np.ndarray) -> "_Pool":
        lists = column.ravel().tolist()
        return _Pool(np.concatenate(lists, axis=None), np.array([own.shape for own in lists]))

    def lists(self) -> np.ndarray:
        """A flat array of the lists, each of which is a view of `values`."""
        lists, start = np.empty(len(self.lengths), object), 0
        ends = self.lengths.prod(1).cumsum().tolist()
        for i, (end, shape) in enumerate(zip(ends, self.lengths.tolist())):
            lists[i], start = self.values[start:end].reshape(shape), end
        return lists


class SentBuffer(NamedTuple):
    """What the far end can't see of a buffer: columns of variable size, and bytes not shared."""

    raw: np.ndarray | None
    pools: dict[int, _Pool]
    objects: dict[int, np.ndarray]

    @staticmethod
    def of(buffer: Buffer, columns: Collection[int], is_shared: bool) -> "SentBuffer":
        sent = SentBuffer(None if is_shared else buffer.raw, {}, {})
        for i in buffer.objects.keys() & columns:
            if buffer.layout.columns[i].leaf.dtype is None:
                sent.objects[i] = buffer.objects[i]
            else:
                sent.pools[i] = _Pool.of(buffer.objects[i])
        return sent

    def write_to(self, buffer: Buffer) -> None:
        if self.raw is not None:
            buffer.raw[...] = self.raw
        for i, pool in self.pools.items():
            buffer.objects[i][...] = pool.lists().reshape(buffer.objects[i].shape)
        buffer.put_objects(self.objects)


# The steps of a batch


class _SentTensor(NamedTuple):
    """A tensor, or the items of a `Ragged` with its lengths in each of its dynamic `dims`."""

    values: np.ndarray
    dtype: torch.dtype
    lengths: np.ndarray | None = None
    dims: Dims = ()

    @staticmethod
    def of(tensor: Tensor) -> "_SentTensor":
        if not isinstance(tensor, Ragged):
            return _SentTensor(to_array(tensor), tensor.dtype)
        lengths = to_array(torch.stack(sizes_of(tensor)))
        return _SentTensor(to_array(items_of(tensor)), tensor.dtype, lengths, dims_of(tensor))

    def tensor(self) -> Tensor:
        values = torch.from_numpy(self.values).to(self.dtype)
        if self.lengths is None:
            return values
        return packed(values, torch.from_numpy(self.lengths).unbind(0), self.dims)


class SentStep(NamedTuple):
    """A step with arrays in place of tensors, which pickle many times as fast."""

    columns: dict[Address, _SentTensor | Objects]
    next: "SentStep | None"

    @staticmethod
    def of(step: Step) -> "SentStep":
        columns = {
            address: _SentTensor.of(column) if isinstance(column, Tensor) else column
            for address, column in step.columns.items()
        }
        return SentStep(columns, None if step.next is None else SentStep.of(step.next))

    def column(self, address: Address) -> Column | None:
        column = self.columns.get(address)
        return column.tensor() if isinstance(column, _SentTensor) else column


# The envs' states, which come with each batch and are seldom read


def packed_states(states: Callable[[], list[State]]) -> bytes:
    """What `states` gives. If it raises, the error waits for a caller who wants them."""
    file = io.BytesIO()
    try:
        _StatePickler(file, pickle.HIGHEST_PROTOCOL).dump(states())
    except Exception as error:
        return pickle.dumps(str(error))
    return file.getvalue()


def unpacked_states(data: bytes) -> list[State]:
    states: list[State] | str = pickle.loads(data)
    if isinstance(states, str):
        raise RuntimeError(states)
    return states


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the 5 kB of a generator that hasn't drawn, as an adapted env's, as its seed."""

    def reducer_override(self, value: object) -> Any:
        if type(value) is Tensor and value.is_cpu and value.dtype is torch.uint8:
            seed = int.from_bytes(value.numpy().tobytes()[:8], "little")
            if torch.equal(value, _seeded_state(seed)):
                return _seeded_state, (seed,)
        return super().reducer_override(value)


def _seeded_state(seed: int) -> Tensor:
    return torch.Generator("cpu").manual_seed(seed).get_state()
