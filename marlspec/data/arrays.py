"""Conversions between NumPy and torch that never change an integer's value unnoticed."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64"),
    )
}
TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}
# NumPy has no bfloat16. float32 holds each of its values exactly.
NUMPY_DTYPES[torch.bfloat16] = np.dtype("float32")
# Torch can't index or scatter these dtypes, so their bits travel as signed integers.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`index_select` along the first dim, for any dtype and an index on any device."""
    if tensor.dtype in SIGNED:
        return take_rows(tensor.view(SIGNED[tensor.dtype]), rows).view(tensor.dtype)
    is_near = tensor.is_cpu and rows.is_cpu
    return tensor.index_select(0, rows if is_near else rows.to(tensor.device))


def to_array(tensor: Tensor) -> np.ndarray:
    """A tensor as an array, which may share its memory."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def as_numbers(raw: Any) -> np.ndarray | None:
    """`raw` as an array of real numbers, or `None` if it is something else."""
    try:
        array = to_array(raw) if isinstance(raw, Tensor) else np.asarray(raw)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype == np.float64 and isinstance(raw, list | tuple):
        return _with_exact_integers(array, raw)
    return array if array.dtype.kind in "biuf" else None


def _with_exact_integers(floats: np.ndarray, raw: Any) -> np.ndarray:
    """NumPy reads `[1, 2**63 + 1]` as floats and loses digits. This gets them back."""
    if (np.abs(floats) >= 2.0**53).any():
        exact = np.array(raw, dtype=object)
        if (exact != floats).any():
            with suppress(OverflowError, ValueError):
                integers = exact.astype(np.int64 if (floats < 0).any() else np.uint64)
                return integers if (integers == exact).all() else floats
    return floats


def is_object_array(raw: Any) -> bool:
    """Whether `raw` is an array that stands for a list, as NumPy holds ragged data."""
    return isinstance(raw, np.ndarray) and raw.dtype == object and raw.ndim > 0


def cast(array: np.ndarray, dtype: np.dtype[Any]) -> tuple[np.ndarray, Any]:
    """A copy of `array` in `dtype`, and the first value that the cast changed, or `None`.

    Rounding from one float dtype to another doesn't count as a change.
    """
    if array.dtype == dtype:
        return array.astype(dtype, order="C"), None
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype, order="C")
        if array.dtype.kind == dtype.kind == "f":
            return result, None
        changed = (result != array) | (result.astype(array.dtype) != array)
    return result, array[changed].flat[0].item() if changed.any() else None
