"""One step of an env as NumPy arrays over a single piece of memory."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data import shapes
from marlspec.data.arrays import NUMPY_DTYPES, cast, to_array
from marlspec.data.errors import Code, Place, SpecError, show_dtype
from marlspec.data.layout import Layout, LeafForm
from marlspec.data.over_time import densified
from marlspec.data.ragged import Ragged, dynamic_dims, packed, stack_lists
from marlspec.data.shapes import Shape
from marlspec.data.steps import Column
from marlspec.data.teams import Values, members_of, stacked
from marlspec.data.values import (
    MISSING,
    form_problem,
    snapshots,
    unwrap_objects,
    wrap_objects,
)

Objects = dict[int, np.ndarray]
"""The arrays of the columns of variable size: those with dynamic or non-tensor leaves."""

_CPU = torch.device("cpu")


def _spans(layout: Layout[LeafForm]) -> tuple[dict[int, slice], int]:
    """Where each column of fixed size lies in a buffer's bytes, and their total."""
    sizes = {
        i: (width := NUMPY_DTYPES[leaf.dtype].itemsize, width * len(members) * leaf.shape.numel())
        for i, (_, leaf, members) in enumerate(layout.columns)
        if leaf.dtype is not None and -1 not in leaf.shape
    }
    spans, end = {}, 0
    # The widest dtypes go first, which aligns them all without gaps.
    for i in sorted(sizes, key=lambda i: -sizes[i][0]):
        spans[i] = slice(end, end + sizes[i][1])
        end = spans[i].stop
    return spans, end // 8 * 8 + 8


def buffer_bytes(layout: Layout[LeafForm]) -> int:
    """The size of one env's buffer."""
    return _spans(layout)[1]


class Buffer:
    """The columns of an unbatched env, or with a `lead` of `(n,)`, those of `n` envs.

    `arrays[i]` has shape `(*lead, members, *leaf.shape)`. A dynamic column instead holds an array
    object per member. Each env's columns of fixed size lie together in `raw`.
    """

    def __init__(
        self,
        layout: Layout[LeafForm],
        lead: Shape = (),
        raw: np.ndarray | None = None,
        objects: Objects | None = None,
    ) -> None:
        spans, size = _spans(layout)
        self.layout, self.lead = layout, tuple(lead)
        self.raw = np.zeros((*lead, size), np.uint8) if raw is None else raw
        self.arrays: list[np.ndarray] = []
        for i, (_, leaf, members) in enumerate(layout.columns):
            shape = (*lead, len(members))
            if i in spans and leaf.dtype is not None:
                flat = self.raw[..., spans[i]].view(NUMPY_DTYPES[leaf.dtype])
                self.arrays.append(flat.reshape((*shape, *leaf.shape), copy=False))
            elif objects is not None:
                self.arrays.append(objects[i])
            elif leaf.dtype is None:
                self.arrays.append(np.empty((*shape, *shapes.concrete(leaf.shape)), object))
            else:
                self.arrays.append(np.empty(shape, object))
                self.arrays[-1].fill(blank(leaf))
        self.objects = {i: array for i, array in enumerate(self.arrays) if i not in spans}
        self._blocks = [array.swapaxes(0, len(lead)) for array in self.arrays]
        self._flags = {i for i in spans if layout.columns[i].leaf.dtype is torch.bool}
        self._as_they_are = {i for i in spans if _shares_bytes(layout.columns[i].leaf)}
        self._latest_flags: dict[int, tuple[bytes, Tensor]] = {}
        self._parts: list[Buffer] | None = None
        self._origin: tuple[Buffer, int | slice] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._origin is not None:
            return Buffer.view, self._origin
        return Buffer, (self.layout, self.lead, self.raw, self.objects)

    @property
    def parts(self) -> list["Buffer"]:
        """Views of each env's part."""
        if self._parts is None:
            self._parts = [self.view(i) for i in range(self.lead[0])]
        return self._parts

    def view(self, index: int | slice) -> "Buffer":
        raw = self.raw[index]
        objects = {i: array[index] for i, array in self.objects.items()}
        part = Buffer(self.layout, raw.shape[:-1], raw, objects)
        part._origin = self, index
        return part

    def put_objects(self, objects: Objects) -> None:
        for i, array in objects.items():
            self.objects[i][...] = array

    def columns(self, columns: Iterable[int], *, anew: bool) -> dict[int, Column]:
        """A copy of each of these columns, as `(members, *lead, ...)`.

        Unless they are wanted `anew`, flags that haven't changed are the last call's tensors.
        """
        if anew:
            self._latest_flags.clear()
        found: dict[int, Column] = {}
        for i in columns:
            if i not in self._flags:
                found[i] = self._column(i)
                continue
            content, latest = self.arrays[i].tobytes(), self._latest_flags.get(i)
            if latest is None or latest[0] != content:
                latest = self._latest_flags[i] = content, self._tensor(i)
            found[i] = latest[1]
        return found

    def read(self, columns: Iterable[int]) -> TensorDictBase:
        """A copy of these columns as a tensordict."""
        data: TensorDictBase = self.layout.join({i: self._column(i) for i in columns}, self.lead)
        return data

    def _column(self, column: int) -> Column:
        if column not in self.objects:
            return self._tensor(column)
        block, leaf = self._blocks[column], self.layout.columns[column].leaf
        if leaf.dtype is None:
            return [wrap_objects(block[i, ...]) for i in range(len(block))]
        lists = self._lists(column)
        return lists if _shares_bytes(leaf) else lists.to(leaf.device, leaf.dtype)

    def _lists(self, column: int) -> Tensor:
        block, leaf = self._blocks[column], self.layout.columns[column].leaf
        arrays, ndim = block.ravel().tolist(), self.layout.batch_ndims.get(column, 0)
        dims = dynamic_dims(leaf.shape[ndim:])
        if ndim or dims != (0,):
            lists = stack_lists([torch.from_numpy(array.copy()) for array in arrays], ndim, dims)
            return lists.reshape(*block.shape, *lists.shape[1:])
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays)).reshape(block.shape)
        return packed(torch.from_numpy(np.concatenate(arrays)), [torch.from_numpy(lengths)])

    def _tensor(self, column: int) -> Tensor:
        tensor = torch.from_numpy(self._blocks[column].copy())
        if column in self._as_they_are:
            return tensor
        leaf = self.layout.columns[column].leaf
        return tensor.to(leaf.device, leaf.dtype)

    def write(
        self, data: TensorDictBase, columns: Collection[int], optional: Collection[int] = ()
    ) -> list[int]:
        """Copies in the columns that `data` has, and returns them.

        A value that doesn't fit is an error for `columns`, and is left out for `optional` ones.
        """
        found = self.layout.split(densified(data, len(self.lead)), self.lead, {*columns, *optional})
        given = [i for i in columns if i in found]
        for i in given:
            self._write_column(i, found[i])
        for i in optional:
            if i in found:
                with suppress(SpecError):
                    self._write_column(i, found[i])
                    given.append(i)
        return given

    def _write_column(self, column: int, values: Values) -> None:
        target, leaf = self._blocks[column], self.layout.columns[column].leaf
        if leaf.dtype is None:
            for i, value in enumerate(members_of(values)):
                objects = unwrap_objects(None if value is MISSING else value, target.shape[1:])
                target[i, ...] = snapshots(objects)
            return
        block = None if column in self.objects else stacked(values)
        if block is not None and block.shape == target.shape and block.dtype is leaf.dtype:
            target[...] = to_array(block)
            return
        at = self.layout.columns[column].at(self.lead)
        for i, value in enumerate(members_of(values)):
            if problem := form_problem(value, (*self.lead, *leaf.shape)):
                raise at.error(i, *problem)
            if column not in self.objects:
                target[i] = _array(value, leaf, at.only([i]))
                continue
            for env in np.ndindex(self.lead):
                target[(i, *env)] = _array(value[env] if env else value, leaf, at.only([i]))


def _array(value: Tensor, leaf: LeafForm, at: Place) -> np.ndarray:
    """A copy in the leaf's dtype, which must hold the values."""
    assert leaf.dtype is not None
    if isinstance(value, Ragged):
        value, mask = value.padded()
        if not mask.all():
            raise at.error(0, "expected lists of one length within one entry of an env", Code.SHAPE)
    array, changed = cast(to_array(value), NUMPY_DTYPES[leaf.dtype])
    if changed is not None:
        raise at.error(0, f"expected dtype {show_dtype(leaf.dtype)}, found {changed}", Code.DTYPE)
    return array


def blank(leaf: LeafForm) -> Any:
    """What stands in a column for a member that has no value: for a list, an empty one."""
    if leaf.dtype is None:
        return None
    if -1 not in leaf.shape:
        return 0
    return np.zeros([max(size, 0) for size in leaf.shape], NUMPY_DTYPES[leaf.dtype])


def _shares_bytes(leaf: LeafForm) -> bool:
    return leaf.device == _CPU and leaf.dtype is not torch.bfloat16
