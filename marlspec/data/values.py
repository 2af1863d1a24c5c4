"""Telling single values apart: tensors, lists, tensordicts and non-tensor data."""

import math
from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import cache
from numbers import Integral
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
)
from torch import Tensor
from torch.compiler import is_compiling

from marlspec.data.errors import Code, show_dtype
from marlspec.data.ragged import Ragged, element_shape
from marlspec.data.shapes import Shape, fits

T = TypeVar("T")
Names = list[Any] | None
"""A name or `None` for each batch dim; `None` if no dim has a name."""
# Dense data is told without a cached function, which `torch.compile` warns of.
_USUAL = frozenset({TensorDict, Tensor, dict, list, type(None)})


class _Missing:
    def __repr__(self) -> str:
        return "nothing"

    def __reduce__(self) -> str:
        return "MISSING"


MISSING: Any = _Missing()
"""Stands for an entry that isn't there, since `None` is a legal non-tensor value."""
MISSING_ENTRY = "expected an entry, found it missing"


def describe(value: Any) -> str:
    """What kind of thing `value` is, for the "found" half of a message."""
    if value is None or value is MISSING:
        return repr(value)
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    if isinstance(value, TensorDictBase) and not is_non_tensor(value):
        return f"a tensordict of batch size {tuple(value.batch_size)}"
    if isinstance(value, Ragged):
        return f"a Ragged of shape {whole_shape(value)}"
    if is_plain(value):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        return f"an array of dtype {value.dtype} and shape {value.shape}"
    return type(value).__name__


def show_form(entry: Any, batch_dims: Collection[int] = ()) -> str:
    """An entry's dtype, shape and device, for a message. The shape leaves out `batch_dims`."""
    if entry is MISSING:
        return "no entry"
    shape = tuple(size for dim, size in enumerate(whole_shape(entry)) if dim not in batch_dims)
    if not isinstance(entry, Tensor):
        return f"{'non-tensor data' if is_non_tensor(entry) else 'a tensordict'} of shape {shape}"
    device = "" if entry.device.type == "cpu" else f" on {entry.device}"
    return f"{show_dtype(entry.dtype)} of shape {shape}{device}"


def is_plain(value: Any) -> TypeGuard[Tensor]:
    """Whether `value` is an ordinary tensor, with one shape and readable values."""
    return (
        isinstance(value, Tensor)
        and type(value) is not Ragged
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta)
    )


def whole_shape(tensor: Tensor) -> Shape:
    """A tensor's shape as a spec has it. For lists it goes on into an element, with -1s."""
    if type(tensor) is Ragged:
        return (*tensor.shape, *element_shape(tensor))
    return tensor.shape


def form_problem(value: Any, shape: Shape) -> tuple[str, Code] | None:
    """What keeps `value` from being a tensor of this shape, in which -1 is any size."""
    if value is MISSING:
        return MISSING_ENTRY, Code.MISSING
    if not (is_plain(value) or type(value) is Ragged):
        return f"expected a tensor, found {describe(value)}", Code.TYPE
    if not fits(found := whole_shape(value), shape):
        return f"expected shape {tuple(shape)}, found {tuple(found)}", Code.SHAPE
    return None


def tensordict_of(
    entries: dict[Any, Any], shape: Shape, device: torch.device | None = None, names: Names = None
) -> TensorDict:
    """A tensordict of entries that are known to fit it, which skips tensordict's checks."""
    size = shape if type(shape) is torch.Size else torch.Size(shape)
    if is_compiling():
        return TensorDict._new_unsafe(entries, size, device, names and list(names), nested=False)
    # All that `_new_unsafe` does, in a third of its time. A step makes dozens of these.
    node: Any = object.__new__(TensorDict)
    node._tensordict, node._batch_size = dict(entries), size
    node._device, node._td_dim_names = device, names and list(names)
    return node  # type: ignore[no-any-return]


def tensordict_like(model: TensorDictBase, entries: dict[str, Any]) -> TensorDict:
    """`tensordict_of`, with the batch size, device and dim names of `model`."""
    return tensordict_of(entries, model.batch_size, model.device, names_of(model))


def table_of(node: TensorDict) -> dict[str, Any]:
    """The very dict in which an ordinary tensordict has its entries."""
    return node._tensordict


def names_of(node: TensorDictBase) -> Names:
    """A tensordict's dim names, without the cost of a list if it has none."""
    names = node._td_dim_names if type(node) is TensorDict else node._maybe_names()
    return None if names is None else list(names)


def named(names: Sequence[str | None]) -> Names:
    return None if names.count(None) == len(names) else list(names)


def is_node(value: object) -> bool:
    """Whether `value` is a tensordict with entries, and not wrapped non-tensor data."""
    cls: type = type(value)
    return cls is TensorDict if cls in _USUAL else _is_node_class(cls)


def is_lazy(value: object) -> bool:
    """Whether `value` is a lazy stack of tensordicts."""
    cls: type = type(value)
    return cls not in _USUAL and _is_lazy_class(cls)


# These classes have `ABCMeta`, which makes `isinstance` several times as slow as a lookup.
@cache
def _is_node_class(cls: type) -> bool:
    return issubclass(cls, TensorDictBase) and not issubclass(cls, NonTensorStack)


@cache
def _is_lazy_class(cls: type) -> bool:
    return _is_node_class(cls) and issubclass(cls, LazyStackedTensorDict)


def has_tensors(value: Any) -> bool:
    """Whether `value` is a tensor, or a tensordict or a list with one inside."""
    if is_node(value):
        value = list(value.tensordicts if is_lazy(value) else value.values())
    return any(map(has_tensors, value)) if isinstance(value, list) else isinstance(value, Tensor)


def payload(value: Any) -> Any:
    """The Python object behind non-tensor data, as nested lists if it differs by position."""
    if isinstance(value, NonTensorStack):
        return value.tolist()
    return value.data if isinstance(value, NonTensorData) else value


def wrap_objects(objects: np.ndarray) -> Any:
    """Non-tensor data with the batch size and the items of an array of objects."""
    if objects.ndim == 0:
        return NonTensorData(objects.item(), batch_size=())
    if objects.size == 0:
        return NonTensorData(None, batch_size=objects.shape)
    return NonTensorStack(*(wrap_objects(objects[i, ...]) for i in range(len(objects))))


def unwrap_objects(value: Any, shape: Shape) -> np.ndarray:
    """The inverse of `wrap_objects`. A single object stands for every position."""
    objects = np.empty(shape, dtype=object)
    if shape and isinstance(value, NonTensorStack):
        for i, part in enumerate(value.unbind(0)):
            objects[i, ...] = unwrap_objects(part, shape[1:])
    else:
        flat = objects.reshape(-1)
        for i in range(math.prod(shape)):
            flat[i] = payload(value)
    return objects


def lazy_stack(members: Sequence[Any], dim: int) -> LazyStackedTensorDict:
    """A lazy stack that holds these very tensordicts."""
    return LazyStackedTensorDict(*members, stack_dim=dim)


def widened(flags: Tensor, like: Tensor) -> Tensor:
    """Flags with a dim of size 1 for each further dim of `like`."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


def snapshot(value: T) -> T:
    """A copy that its owner can't change later. An object that can't be copied is kept as it is."""
    try:
        return deepcopy(value)
    except TypeError:
        return value


def snapshots(objects: np.ndarray) -> np.ndarray:
    """An array of objects with a `snapshot` of each."""
    copies = np.fromiter(map(snapshot, objects.flat), object, objects.size)
    return copies.reshape(objects.shape)


def require_count(name: str, count: int) -> int:
    """A number of steps or moves, as an int."""
    if isinstance(count, bool) or not isinstance(count, Integral):
        raise TypeError(f"expected an int as {name}, found {describe(count)}")
    if count < 1:
        raise ValueError(f"expected {name} of at least 1, found {count}")
    return int(count)
