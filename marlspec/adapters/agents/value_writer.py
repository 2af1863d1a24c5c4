"""Copying what an env gives into arrays of its specs' shapes and dtypes."""

from collections.abc import Sequence
from operator import attrgetter, countOf
from typing import Any

import numpy as np

from marlspec.adapters.agents.table import Slot
from marlspec.adapters.spaces.codec import neutral_part
from marlspec.data.arrays import NUMPY_DTYPES, as_numbers, cast
from marlspec.data.buffer import blank
from marlspec.data.errors import Code, Key
from marlspec.data.shapes import concrete, fits
from marlspec.data.values import MISSING, describe, snapshot
from marlspec.envs.findings import Finding
from marlspec.specs.leaves.base import Leaf

Rows = slice | Sequence[int]
"""Some rows of a column, or `ALL` of them."""
ALL = slice(None)

_DTYPE = attrgetter("dtype")


class Target:
    """One env's part of a column, with one row per slot.

    Attributes:
        leaf: One agent's spec.
    """

    def __init__(self, key: Key, leaf: Leaf, array: np.ndarray) -> None:
        self.key, self.leaf, self.array = key, leaf, array
        self._dtype = array.dtype
        self._row_shape = None if array.dtype.hasobject else array.shape[1:]
        self._item_shape = None
        """The shape of a list's items, if only the leaf's first dim is dynamic."""
        if leaf.dtype is not None and leaf.shape[:1] == (-1,) and -1 not in leaf.shape[1:]:
            self._dtype, self._item_shape = NUMPY_DTYPES[leaf.dtype], tuple(leaf.shape[1:])

    def clear(self, row: int | slice = ALL) -> None:
        self.array[row, ...].fill(blank(self.leaf))

    def fill(self, rows: Rows, values: Sequence[Any] | np.ndarray) -> bool:
        """Writes numbers that need no look at each, with one copy. False for all else.

        Some of the rows may have been written even so.
        """
        try:
            if self._item_shape is not None:
                return self._fill_lists(rows, values)
            if type(values[0]) is not np.ndarray:
                values = np.array(values)
            elif len(values) > 1 and countOf(map(_DTYPE, values), values[0].dtype) < len(values):
                return False
            shape, dtype = values[0].shape, values[0].dtype
            if dtype is not self._dtype:
                values = self._rounded(np.array(values))
            if shape != self._row_shape:
                return False
            if isinstance(rows, slice):
                self.array[...] = values  # It raises if the values differ in shape.
                return True
            # NumPy would gather the values into an array of their own first.
            for row, value in zip(rows, values):
                if value.shape != shape:
                    return False
                self.array[row] = value
        except (AttributeError, ValueError, TypeError, RuntimeError, FloatingPointError):
            return False
        return True

    def _fill_lists(self, rows: Rows, values: Sequence[Any] | np.ndarray) -> bool:
        array, dtype, item_shape = self.array, self._dtype, self._item_shape
        for row, value in enumerate(values) if rows is ALL else zip(rows, values):  # type: ignore[arg-type]
            if type(value) is not np.ndarray or not value.ndim or value.shape[1:] != item_shape:
                return False
            array[row] = value.copy() if value.dtype is dtype else self._rounded(value)
        return True

    @np.errstate(over="raise")
    def _rounded(self, floats: np.ndarray) -> np.ndarray:
        """A copy in the column's dtype. It raises if that takes more than rounding floats."""
        if not floats.dtype.kind == self._dtype.kind == "f":
            raise TypeError
        return floats.astype(self._dtype)


class ValueWriter:
    """Stores values, and deals with those that are off.

    While a check listens, everything is listed in `findings` and nothing is refused.
    """

    def __init__(self) -> None:
        self.findings: list[Finding] | None = None

    def note(
        self,
        slot: Slot | None,
        key: Key,
        problem: str,
        code: Code = Code.OTHER,
        *,
        is_fault: bool = True,
    ) -> None:
        """Something that only a check tells of, as the data is right all the same."""
        if self.findings is not None:
            self.findings.append(_finding(slot, key, problem, code, is_fault))

    def refuse(self, slot: Slot | None, key: Key, problem: str, code: Code) -> None:
        """Something that the data can't hold."""
        self.note(slot, key, problem, code)
        if self.findings is None:
            raise _finding(slot, key, problem, code, True).error()

    def store(
        self, target: Target, rows: Rows, values: Sequence[Any], slots: Sequence[Slot | None]
    ) -> None:
        """Writes `values` to `rows`, which are the rows of `slots`.

        `MISSING` stands for a value that has been refused already.
        """
        array = target.array
        if self.findings is None and target.fill(rows, values):
            return
        positions = range(len(array)) if isinstance(rows, slice) else rows
        for row, value, slot in zip(positions, values, slots):
            if target.leaf.dtype is None:
                array[row, ...].fill(None if value is MISSING else snapshot(value))
            else:
                numbers = None if value is MISSING else self._read(target, value, slot)
                # After a refusal a check goes on with a value that is no second fault.
                array[row] = neutral_part(target.leaf) if numbers is None else numbers

    def _read(self, target: Target, value: Any, slot: Slot | None) -> np.ndarray | None:
        """The value in the leaf's shape and dtype, or `None` if it is refused."""
        key, leaf = target.key, target.leaf
        assert leaf.dtype is not None
        # An info has no space that its env could break.
        has_space = key[0] != "info"
        shape, dtype = tuple(leaf.shape), NUMPY_DTYPES[leaf.dtype]
        array = as_numbers(value)
        if array is None:
            self.refuse(
                slot, key, f"expected numbers of shape {shape}, found {describe(value)}", Code.TYPE
            )
            return None
        if shape == (1,) and not array.ndim:
            array = array.reshape(1)
            if has_space:
                self.note(slot, key, "reshaped a single number to (1,)", Code.SHAPE, is_fault=False)
        if array.shape == (0,) and shape[:1] == (-1,):
            # An empty list can't say what shape or dtype its items would have.
            return np.zeros((0, *concrete(shape[1:])), dtype)
        if not fits(array.shape, shape):
            self.refuse(slot, key, f"expected shape {shape}, found {array.shape}", Code.SHAPE)
            return None
        result, changed = cast(array, dtype)
        if dtype.kind == "f" and array.dtype != dtype:
            overflows = np.isinf(result) & np.isfinite(array)
            changed = array[overflows][0] if overflows.any() else None
        if changed is not None:
            cure = "give its space a dtype that does" if has_space else wider_info(key)
            problem = f"expected values that {dtype} holds, found {changed}: {cure}"
            self.refuse(slot, key, problem, Code.DTYPE)
            return None
        is_plain_integer = isinstance(value, int) and dtype.kind != "f"
        if has_space and array.dtype != dtype and not is_plain_integer:
            self.note(slot, key, f"cast from {array.dtype} to {dtype}", Code.DTYPE, is_fault=False)
        return result


def wider_info(key: Key) -> str:
    """What to do about an entry, under `"info"`, that its column's dtype can't hold."""
    name = key[1] if len(key) == 2 else key[1:]
    return f"pass info={{{name!r}: spec}}, with a spec whose dtype does"


def _finding(slot: Slot | None, key: Key, problem: str, code: Code, is_fault: bool) -> Finding:
    if slot is None:
        return Finding(key, problem, code=code, is_fault=is_fault)
    return Finding((slot.group, *key), problem, slot.agent, (slot.position,), code, is_fault)
