"""Policies, transforms and batches as bytes, on their way between a caller and its workers."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.arrays import to_array
from marlspec.data.block_stack import BlockStack
from marlspec.data.errors import SpecError, show_key
from marlspec.data.step_form import StepForm
from marlspec.data.steps import Address, Step
from marlspec.data.values import is_lazy
from marlspec.envs.schema import Schema

_WAY_OUT = "or collect without in_workers"


def packed(
    value: object, known: Sequence[object], what: str, without_schemas: bool = False
) -> bytes:
    """A pickle, in which each of the `known` objects stands for the far end's own.

    Transforms go `without_schemas`, as they work those out again for the far end's envs.

    Raises:
        TypeError: If `value`, which is called `what`, can't be pickled or isn't on the CPU.
    """
    file = io.BytesIO()
    try:
        _Packer(file, known, without_schemas).dump(value)
    except _NotOnTheCpu as device:
        problem = f"it holds a tensor on {device}: give the workers a copy on the CPU, {_WAY_OUT}"
        raise TypeError(f"{what} can't be sent to a worker, as {problem}") from None
    except Exception as error:
        way_out = f"keep that out of what it refers to, {_WAY_OUT}"
        raise TypeError(f"{what} can't be sent to a worker: {error}; {way_out}") from error
    return file.getvalue()


def unpacked(parcel: bytes, known: Sequence[object]) -> Any:
    """The inverse of `packed`, with this end's objects in the order of the other's."""
    return _Unpacker(parcel, known).load()


class _NotOnTheCpu(Exception):
    pass


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, known: Sequence[object], without_schemas: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._without_schemas = without_schemas
        self._numbers = {id(each): number for number, each in enumerate(known)}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, Tensor) and not value.is_cpu:
            raise _NotOnTheCpu(value.device)
        if self._without_schemas and type(value) is Schema:
            return -1
        return self._numbers.get(id(value))


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: bytes, known: Sequence[object]) -> None:
        super().__init__(io.BytesIO(parcel))
        self._known = known

    def persistent_load(self, number: int) -> object:
        return None if number < 0 else self._known[number]


class Arrays(NamedTuple):
    """A step with arrays for columns, which pickle many times as fast as tensors do."""

    columns: dict[Address, tuple[np.ndarray, torch.dtype]]
    extras: TensorDictBase | None
    next: "Arrays | None"

    @staticmethod
    def of(step: Step) -> "Arrays":
        columns = {address: (to_array(x), x.dtype) for address, x in step.columns.items()}
        return Arrays(columns, step.extras, None if step.next is None else Arrays.of(step.next))


def joined(parts: Sequence[Arrays], form: StepForm) -> Step:
    """The steps of all workers as one of the whole vector."""
    columns = {}
    for address in dict.fromkeys(address for part in parts for address in part.columns):
        found = [part.columns.get(address) for part in parts]
        forms = {own and (own[0].shape[0], own[0].shape[2:], own[1]) for own in found}
        if len(forms) > 1:
            raise SpecError(
                f"key {show_key(address[0])}: expected the same entry from each worker, found "
                "others: have the policy write it in one shape and dtype in every step"
            )
        whole = np.concatenate([own[0] for own in found if own], 1)
        columns[address] = torch.from_numpy(whole).to(parts[0].columns[address][1])
    extras = [part.extras for part in parts if part.extras is not None]
    following = [part.next for part in parts if part.next is not None]
    written = joined(following, form) if following else None
    return Step(columns, _joined_extras(extras) if extras else None, form, written)


def _joined_extras(parts: Sequence[Any]) -> TensorDictBase:
    if is_lazy(parts[0]):  # Dynamic specs make a vector's data lazy over its envs.
        return BlockStack(*(env for part in parts for env in part.unbind(0)), stack_dim=0)
    whole: Any = torch.cat(list(parts))
    return whole  # type: ignore[no-any-return]
