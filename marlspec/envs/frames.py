"""One step of an env as NumPy arrays over a single buffer, laid out from its specs."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from marlspec.envs.schema import Schema
from marlspec.specs import shapes
from marlspec.specs.arrays import NUMPY_DTYPES, cast, to_array
from marlspec.specs.base import Rows
from marlspec.specs.data import (
    MISSING,
    is_lazy,
    lazy_stack,
    rows_of,
    stacked,
    unwrap_objects,
    wrap_objects,
)
from marlspec.specs.errors import SpecError, show_dtype
from marlspec.specs.leaf import Leaf
from marlspec.specs.place import Place
from marlspec.specs.shapes import Shape

Objects = dict[int, np.ndarray]
"""The arrays of the loose columns: those with dynamic or non-tensor leaves."""


def is_loose(leaf: Leaf) -> bool:
    """Whether values of `leaf` have no fixed size in bytes."""
    return leaf.dtype is None or leaf.is_dynamic


def _spans(schema: Schema) -> tuple[dict[int, slice], int]:
    """Where each fixed column lies in a frame's bytes, and their total."""
    sizes = {
        i: (dtype := NUMPY_DTYPES[leaf.dtype].itemsize, dtype * len(rows) * math.prod(leaf.shape))  # type: ignore[index]
        for i, (_, leaf, rows) in enumerate(schema.columns)
        if not is_loose(leaf)
    }
    spans, end = {}, 0
    # The widest dtypes go first, which aligns them all without gaps.
    for i in sorted(sizes, key=lambda i: -sizes[i][0]):
        spans[i] = slice(end, end + sizes[i][1])
        end = spans[i].stop
    return spans, end // 8 * 8 + 8


def frame_bytes(schema: Schema) -> int:
    """The size of one env's frame."""
    return _spans(schema)[1]


class Frame:
    """The columns of an unbatched env, for each position of `lead` (envs, time, or both).

    `arrays[i]` has shape `(*lead, rows, *leaf.shape)`. A dynamic column instead holds an array
    object per row. Copying `raw` copies all fixed columns at once.
    """

    def __init__(
        self,
        schema: Schema,
        lead: Shape = (),
        raw: np.ndarray | None = None,
        objects: Objects | None = None,
    ) -> None:
        spans, size = _spans(schema)
        self.schema, self.lead = schema, tuple(lead)
        self.raw = np.zeros((*lead, size), np.uint8) if raw is None else raw
        self.arrays: list[np.ndarray] = []
        for i, (_, leaf, rows) in enumerate(schema.columns):
            shape = (*lead, len(rows))
            if i in spans:
                flat = self.raw[..., spans[i]].view(NUMPY_DTYPES[leaf.dtype])  # type: ignore[index]
                self.arrays.append(flat.reshape((*shape, *leaf.shape), copy=False))
            elif objects is not None:
                self.arrays.append(objects[i])
            elif leaf.dtype is None:
                self.arrays.append(np.empty((*shape, *shapes.concrete(leaf.shape)), object))
            else:
                self.arrays.append(np.empty(shape, object))
                self.arrays[-1].fill(blank(leaf))
        self.objects = {i: array for i, array in enumerate(self.arrays) if i not in spans}
        self._rows_first = [_moved(array, len(lead), 0) for array in self.arrays]
        self._parts: list[Frame] | None = None
        self._origin: tuple[Frame, int | slice] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._origin is not None:
            return Frame.view, self._origin
        return Frame, (self.schema, self.lead, self.raw, self.objects)

    @property
    def parts(self) -> list["Frame"]:
        """Views of each position along the first dim of `lead`."""
        if self._parts is None:
            self._parts = [self.view(i) for i in range(self.lead[0])]
        return self._parts

    def view(self, index: int | slice) -> "Frame":
        raw = self.raw[index]
        objects = {i: array[index] for i, array in self.objects.items()}
        part = Frame(self.schema, raw.shape[:-1], raw, objects)
        part._origin = self, index
        return part

    def copy_from(self, other: "Frame") -> None:
        self.raw[...] = other.raw
        if other.objects:
            self.put_objects(other.objects)

    def put_objects(self, objects: Objects) -> None:
        for i, array in objects.items():
            self.objects[i][...] = array

    def rows_first(self, column: int) -> np.ndarray:
        """A view of a column with shape `(rows, *lead, ...)`, which is how specs see blocks."""
        return self._rows_first[column]

    def by_agent(self, column: int) -> np.ndarray:
        """A view of a group's column with shape `(*lead, agents, ...)`, lazy or dense."""
        array = self.arrays[column]
        return array if self.schema.columns[column].rows[0] else array.squeeze(len(self.lead))

    def read(self, columns: Iterable[int]) -> Any:
        """A copy of these columns as a tensordict. With dynamic specs it is lazy over `lead`."""
        if self.lead and self.schema.is_dynamic:
            return lazy_stack([part.read(columns) for part in self.parts], 0)
        leaves = self.schema.columns
        rows = {i: as_rows(self._rows_first[i].copy(), leaves[i].leaf) for i in columns}
        return self.schema.join(rows, self.lead)

    def write(self, data: Any, columns: Sequence[int], optional: Sequence[int] = ()) -> list[int]:
        """Copies in the columns that `data` has, and returns them.

        A value that doesn't fit is an error for `columns`, and is left out for `optional` ones.
        """
        if self.lead and (self.schema.is_dynamic or (is_lazy(data) and data.stack_dim == 0)):
            pairs = zip(self.parts, data.unbind(0))
            written = [part.write(td, columns, optional) for part, td in pairs]
            return [i for i in written[0] if all(i in others for others in written)]
        found = self.schema.layout.split(data, self.lead)
        given = [i for i in columns if any(row is not MISSING for row in found[i])]
        for i in given:
            self._write_column(i, found[i])
        for i in optional:
            if found[i][0] is not MISSING:
                with suppress(SpecError):
                    self._write_column(i, found[i])
                    given.append(i)
        return given

    def _write_column(self, column: int, rows: Rows) -> None:
        key, leaf, members = self.schema.columns[column]
        target, at = self._rows_first[column], Place(key, self.lead, members)
        if leaf.dtype is None:
            for i, row in enumerate(rows):
                target[i, ...] = unwrap_objects(None if row is MISSING else row, target.shape[1:])
            return
        block = None if leaf.is_dynamic else stacked(rows)
        if block is not None and block.shape == target.shape and block.dtype is leaf.dtype:
            target[...] = to_array(block)
            return
        for i, row in enumerate(rows):
            if problem := leaf._form_problem(row, at):
                raise at.error(i, problem)
            array, changed = cast(to_array(row), NUMPY_DTYPES[leaf.dtype])
            if changed is not None:
                raise at.error(i, f"expected dtype {show_dtype(leaf.dtype)}, found {changed}")
            target[i] = array


def blank(leaf: Leaf) -> Any:
    """What stands in a row of `leaf` that has no value."""
    if leaf.dtype is None:
        return None
    return np.zeros(shapes.concrete(leaf.shape), NUMPY_DTYPES[leaf.dtype]) if leaf.is_dynamic else 0


def as_rows(block: np.ndarray, leaf: Leaf) -> Rows:
    """The rows of a block that nobody else holds, as values of `leaf`."""
    if leaf.dtype is None:
        return [wrap_objects(block[i, ...]) for i in range(len(block))]
    if leaf.is_dynamic:
        return [_tensor(array.copy(), leaf) for array in block]
    return [_tensor(block[0, ...], leaf)] if len(block) == 1 else rows_of(_tensor(block, leaf))


def _tensor(array: np.ndarray, leaf: Leaf) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    as_is = tensor.dtype is leaf._dtype and leaf._device == tensor.device
    return tensor if as_is else tensor.to(leaf._device, leaf._dtype)


class Tape:
    """Copies of a frame over time, at the cost of one `memcpy` a step."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._bytes, self.length = frame, bytearray(), 0
        self._objects: dict[int, list[np.ndarray]] = {i: [] for i in frame.objects}

    def add(self) -> None:
        self._bytes += self._frame.raw.data
        for i, array in self._frame.objects.items():
            self._objects[i].append(array.copy())
        self.length += 1

    def read(self, *wanted: tuple[Sequence[int], np.ndarray]) -> list[dict[int, Rows]]:
        """For each pair of columns and times, those columns with time as their last batch dim."""
        frame = self._frame
        raw = np.frombuffer(self._bytes, np.uint8).reshape(self.length, *frame.raw.shape)
        objects = {i: np.stack(arrays) for i, arrays in self._objects.items()}
        whole = Frame(frame.schema, (self.length, *frame.lead), raw, objects)
        axis, results = len(frame.lead) + 1, []
        for columns, times in wanted:
            # Without restarts the times are a slice, which spares a copy.
            unbroken = int(times[-1] - times[0]) == len(times) - 1
            index = (*[slice(None)] * axis, slice(times[0], times[-1] + 1) if unbroken else times)
            rows = {}
            for i in columns:
                picked = _moved(whole.rows_first(i), 1, axis)[index]
                block = np.array(picked, order="C", copy=unbroken or None)
                rows[i] = as_rows(block, frame.schema.columns[i].leaf)
            results.append(rows)
        return results


def _moved(array: np.ndarray, source: int, destination: int) -> np.ndarray:
    """`np.moveaxis` without its checks, which cost more than a small column's copy."""
    order = [axis for axis in range(array.ndim) if axis != source]
    order.insert(destination, source)
    return array.transpose(order)
