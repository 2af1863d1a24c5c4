"""Leaf specs as JSON objects, and back."""

import math
import re
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec.data.arrays import NUMPY_DTYPES
from marlspec.data.errors import show_dtype
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.discrete import (
    BinaryDiscreteTensorSpec,
    DiscreteTensorSpec,
    MultiDiscreteTensorSpec,
    MultiOneHotDiscreteTensorSpec,
    OneHotDiscreteTensorSpec,
)
from marlspec.specs.leaves.interface import arguments_of
from marlspec.specs.leaves.non_tensor import NonTensorSpec
from marlspec.specs.leaves.ranges import (
    BoundedTensorSpec,
    UnboundedContinuousTensorSpec,
    UnboundedDiscreteTensorSpec,
)
from marlspec.storage.document import Node

LEAVES: dict[str, tuple[type[Leaf], tuple[str, ...]]] = {
    "unbounded_continuous": (UnboundedContinuousTensorSpec, ()),
    "unbounded_discrete": (UnboundedDiscreteTensorSpec, ()),
    "bounded": (BoundedTensorSpec, ("low", "high")),
    "discrete": (DiscreteTensorSpec, ("n",)),
    "one_hot": (OneHotDiscreteTensorSpec, ("n",)),
    "multi_discrete": (MultiDiscreteTensorSpec, ("nvec",)),
    "multi_one_hot": (MultiOneHotDiscreteTensorSpec, ("nvec",)),
    "binary": (BinaryDiscreteTensorSpec, ("n",)),
    "non_tensor": (NonTensorSpec, ()),
}
"""Each `type` of the format, with its class and the arguments that it stores."""

TYPE_NAMES = {cls: name for name, (cls, _) in LEAVES.items()}
_DTYPES = {show_dtype(dtype): dtype for dtype in NUMPY_DTYPES}


def write_leaf(leaf: Leaf) -> dict[str, Any]:
    fields: dict[str, Any] = {"type": TYPE_NAMES[type(leaf)]}
    fields |= {name: _write_array(value) for name, value in arguments_of(leaf).items()}
    fields["shape"] = list(leaf.shape)
    if leaf.dtype is not None:
        fields["dtype"] = show_dtype(leaf.dtype)
    return fields | {"device": str(leaf.device)}


def read_leaf(node: Node, device: torch.device | None) -> Leaf:
    cls, names = LEAVES[node["type"].value]
    typed = () if cls is NonTensorSpec else ("dtype",)
    node.only("type", *names, "shape", *typed, "device")
    dtype = _DTYPES[node["dtype"].choice(_DTYPES)] if typed else None
    arguments: dict[str, Any] = {}
    for name in names:
        if name == "n":
            arguments[name] = _read_integer(node[name])
        else:
            arguments[name] = _read_array(node[name], torch.int64 if name == "nvec" else dtype)
    shape = node["shape"].shape(-1)
    with node.blamed():
        return cls(**arguments, shape=shape, device=device, dtype=dtype)


def count_bounds(node: Node) -> int:
    """How many pairs of `low` and `high` the leaf's constructor will compare."""
    if node["type"].value != "bounded":
        return 0
    low, high = (_array_shape(node[name])[::-1] for name in ("low", "high"))
    return math.prod(map(max, zip_longest(low, high, fillvalue=1)))


def _write_array(value: Tensor | int) -> Any:
    if not isinstance(value, Tensor):
        return _write_number(value)
    values = [_write_number(number) for number in value.flatten().tolist()]
    if value.ndim > 1:
        return {"shape": list(value.shape), "values": values}
    return values if value.ndim else values[0]


def _write_number(number: float) -> float | str:
    if isinstance(number, float):
        return number if math.isfinite(number) else str(number)
    # Many JSON tools read every number as a float64, which would round these.
    return int(number) if abs(number) < 2**53 else str(number)


def _array_shape(node: Node) -> tuple[int, ...]:
    if isinstance(node.value, dict):
        return node["shape"].shape(0)
    return (len(node.value),) if isinstance(node.value, list) else ()


def _read_array(node: Node, dtype: Any) -> np.ndarray:
    shape = _array_shape(node)
    if isinstance(node.value, dict):
        node.only("shape", "values")
        node = node["values"]
        items = list(node.items())
    else:
        items = list(node.items()) if shape else [node]
    if len(items) != math.prod(shape):
        raise node.unexpected(f"{math.prod(shape)} values for shape {tuple(shape)}")
    values = list(map(_read_float if dtype.is_floating_point else _read_integer, items))
    if dtype.is_floating_point:
        wide = "float64"
    elif dtype is torch.uint64:
        wide = "uint64"
    else:
        wide = "int64"
    with node.blamed():
        try:
            return np.array(values, dtype=wide).reshape(shape)
        except OverflowError:
            raise ValueError(f"found a number that {show_dtype(dtype)} can't hold") from None


def _read_float(node: Node) -> float:
    value = node.value
    if value in ("inf", "-inf"):
        return float(value)
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    raise node.unexpected('a finite number, "inf" or "-inf"')


def _read_integer(node: Node) -> int:
    value = node.value
    if type(value) is int or (type(value) is str and re.fullmatch(r"-?[0-9]{1,20}", value)):
        return int(value)
    raise node.unexpected("an integer")
