"""Copying what an env gives into arrays of its specs' shapes and dtypes."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from marlspec.adapters.pettingzoo.roster import Seat
from marlspec.data.arrays import NUMPY_DTYPES, as_numbers, cast, to_array
from marlspec.data.buffer import blank
from marlspec.data.errors import Code, Key
from marlspec.data.shapes import fits
from marlspec.data.values import MISSING, describe, snapshot
from marlspec.envs.findings import Finding
from marlspec.specs.leaves.base import Leaf


class Target(NamedTuple):
    """A column of a buffer, with one row per seat."""

    key: Key
    leaf: Leaf
    """One agent's spec."""
    array: np.ndarray

    def clear(self) -> None:
        self.array.fill(blank(self.leaf))

    def fill(self, rows: Any, values: Sequence[Any]) -> bool:
        """Writes numbers that need no look at each. False, with nothing written, for all else."""
        array = self.array
        if len(values) == 1 and type(block := values[0]) is np.ndarray:
            shape = block.shape
        elif array.dtype.hasobject:
            return False
        else:
            try:
                block = np.array(values)
            except (ValueError, TypeError, RuntimeError):
                return False
            shape = block.shape[1:]
        given, wanted = block.dtype, array.dtype
        exact = given == wanted or given.kind == wanted.kind == "f"
        if not exact or shape != array.shape[1:] or wanted.hasobject:
            return False
        array[rows] = block
        return True


class Intake:
    """Stores values, and deals with those that are off.

    While a check listens, everything is listed in `findings` and nothing is refused.
    """

    def __init__(self) -> None:
        self.findings: list[Finding] | None = None
        self._told: set[tuple[Key, Code, bool]] = set()

    def note(
        self,
        seat: Seat | None,
        key: Key,
        problem: str,
        code: Code = Code.OTHER,
        *,
        is_fault: bool = True,
    ) -> None:
        """Something that the adapter can live with."""
        if self.findings is not None:
            self.findings.append(_finding(seat, key, problem, code, is_fault))

    def warn(
        self, seat: Seat | None, key: Key, problem: str, code: Code, *, is_fault: bool = False
    ) -> None:
        """Something that makes the data differ from what the env said. Each sort is told once."""
        self.note(seat, key, problem, code, is_fault=is_fault)
        if (key, code, is_fault) not in self._told:
            if self.findings is None:
                warnings.warn(str(_finding(seat, key, problem, code, is_fault)), stacklevel=2)
            self._told.add((key, code, is_fault))

    def refuse(self, seat: Seat | None, key: Key, problem: str, code: Code) -> None:
        """Something that the data can't hold."""
        self.note(seat, key, problem, code)
        if self.findings is None:
            raise _finding(seat, key, problem, code, True).error()

    def store(self, target: Target, rows: Any, values: Sequence[Any], seats: Sequence[Any]) -> None:
        """Writes `values` to `rows`, a slice or a list, which are the rows of `seats`.

        `MISSING` stands for a value that has been refused already.
        """
        array = target.array
        if self.findings is None and target.fill(rows, values):
            return
        positions = range(len(array))[rows] if isinstance(rows, slice) else rows
        for row, value, seat in zip(positions, values, seats):
            if target.leaf.dtype is None:
                array[row, ...].fill(None if value is MISSING else snapshot(value))
            else:
                numbers = None if value is MISSING else self._read(target, value, seat)
                array[row] = _stand_in(target.leaf) if numbers is None else numbers

    def _read(self, target: Target, value: Any, seat: Seat | None) -> np.ndarray | None:
        """The value in the leaf's shape and dtype, or `None` if it is refused."""
        key, leaf, _ = target
        assert leaf.dtype is not None
        # An info has no space that its env could break.
        has_space = key[0] != "info"
        shape, dtype = tuple(leaf.shape), NUMPY_DTYPES[leaf.dtype]
        array = as_numbers(value)
        if array is None:
            self.refuse(
                seat, key, f"expected numbers of shape {shape}, found {describe(value)}", Code.TYPE
            )
            return None
        if shape == (1,) and isinstance(value, int | float | np.generic):
            array = array.reshape(1)
            if has_space:
                self.note(seat, key, "reshaped a single number to (1,)", Code.SHAPE, is_fault=False)
        if not fits(array.shape, shape):
            self.refuse(seat, key, f"expected shape {shape}, found {array.shape}", Code.SHAPE)
            return None
        result, changed = cast(array, dtype)
        if changed is not None and dtype.kind != "f":
            problem = f"expected values that {dtype} holds, found {changed}"
            self.warn(seat, key, problem, Code.DTYPE, is_fault=True)
            return result if self.findings is None else None
        is_plain_integer = isinstance(value, int) and dtype.kind != "f"
        if has_space and array.dtype != dtype and not is_plain_integer:
            self.note(seat, key, f"cast from {array.dtype} to {dtype}", Code.DTYPE, is_fault=False)
        return result


def _stand_in(leaf: Leaf) -> np.ndarray:
    """What a check goes on with after a refusal. It is in the spec, so it is no second fault."""
    return to_array(leaf.project(leaf.zero()))


def _finding(seat: Seat | None, key: Key, problem: str, code: Code, is_fault: bool) -> Finding:
    if seat is None:
        return Finding(key, problem, code=code, is_fault=is_fault)
    return Finding((seat.group, *key), problem, seat.agent, (seat.position,), code, is_fault)
