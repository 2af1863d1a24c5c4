"""Values of our specs as values of Gymnasium spaces, and back."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDict

from marlspec.adapters.agents import infos
from marlspec.adapters.spaces import Misfit, codec_for, space_from_spec
from marlspec.data.arrays import to_array
from marlspec.data.errors import Key, SpecError
from marlspec.data.shapes import fits
from marlspec.data.values import lazy_stack, payload, snapshot, wrap_objects
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import is_composite
from marlspec.specs.leaves.interface import raw_shape
from marlspec.specs.stack import LazyStackedTensorSpec


class Converter:
    """A spec with its space, and the conversion of values between them."""

    def __init__(self, spec: Any, space: Space[Any] | None = None) -> None:
        self.spec = spec
        self.space = space_from_spec(spec) if space is None else space
        self._codec = codec_for(self.space)

    def read(self, value: Any, *, is_real: bool = True) -> Any:
        """A value of the space. The zeros of an unobserved agent may have to be moved into it."""
        plain = as_plain(self.spec, value if is_real else self.spec.project(value))
        parts = [infos.lookup(plain, key) for key, _ in self._codec.leaves]
        for i, sampler in () if is_real else self._codec.samplers.items():
            parts[i] = sampler(0)
        return self._codec.join(parts)

    def write(self, value: Any) -> Any:
        keys = (key for key, _ in self._codec.leaves)
        return _built(self.spec, dict(zip(keys, self._codec.split(value))), ())


def as_plain(spec: Any, value: Any) -> Any:
    """Nested dicts of new NumPy values, with the keys of the codec of `space_from_spec(spec)`."""
    if isinstance(spec, LazyStackedTensorSpec):
        rows = value if isinstance(value, list) else value.unbind(spec.stack_dim)
        members = spec.unbind(spec.stack_dim)
        return {str(i): as_plain(member, rows[i]) for i, member in enumerate(members)}
    if isinstance(spec, CompositeSpec):
        return {name: as_plain(entry, value.get(name)) for name, entry in spec.items()}
    if spec.dtype is None:
        return snapshot(payload(value))
    is_one_hot = raw_shape(spec) != spec.shape
    return np.array(spec.to_numpy(value) if is_one_hot else to_array(value))[()]


def _built(spec: Any, parts: dict[Key, Any], key: Key) -> Any:
    """The value of `spec` that has these parts."""
    if isinstance(spec, LazyStackedTensorSpec):
        rows = [_built(member, parts, (*key, str(i))) for i, member in enumerate(spec.unbind(0))]
        return torch.stack(rows) if not is_composite(spec) else lazy_stack(rows, 0)
    if isinstance(spec, CompositeSpec):
        entries = {name: _built(entry, parts, (*key, name)) for name, entry in spec.items()}
        return TensorDict(entries, () if -1 in spec.shape else spec.shape, spec.device)
    if spec.dtype is None:
        objects = np.empty(spec.shape, dtype=object)
        objects.fill(parts[key])
        return wrap_objects(objects)
    try:
        value = spec.encode(parts[key])
    except SpecError as error:
        raise Misfit(key, str(error)) from None
    if not fits(value.shape, spec.shape):
        raise Misfit(key, f"expected shape {tuple(raw_shape(spec))}, found {np.shape(parts[key])}")
    return value


def space_mask(space: Space[Any], legal: Any) -> Any:
    """Our bool masks in the form that `space.sample` takes; `None` where it takes none."""
    if legal is None:
        return None
    match space:
        case spaces.Discrete():
            return np.asarray(legal, np.int8)
        case spaces.MultiDiscrete():
            flat = np.resize(legal, space.nvec.sum()).astype(np.int8)
            return _nested(iter(np.split(flat, space.nvec.cumsum()[:-1])), space.shape)
        case spaces.MultiBinary() if legal.shape[-1] == space.shape[-1]:
            return np.resize(legal, space.shape).astype(np.int8) * np.int8(2)
        case spaces.MultiBinary():
            pairs = np.resize(legal, (*space.shape, 2))
            return np.where(pairs[..., 0] == pairs[..., 1], 2, pairs[..., 1]).astype(np.int8)
        case spaces.Dict():
            return {key: space_mask(part, legal.get(str(key))) for key, part in space.items()}
        case spaces.Tuple() | spaces.OneOf():
            return tuple(space_mask(s, legal.get(str(i))) for i, s in enumerate(space.spaces))
        case spaces.Sequence():
            return None, space_mask(space.feature_space, legal)
        case spaces.Graph():
            nodes = space_mask(space.node_space, legal.get("nodes"))
            edges = (
                None
                if space.edge_space is None
                else space_mask(space.edge_space, legal.get("edges"))
            )
            # `sample` wants a mask for each of its 10 nodes, and one for all edges.
            return (nodes,) * 10 if isinstance(space.node_space, spaces.Discrete) else nodes, edges
    return None


def _nested(items: Iterator[Any], shape: tuple[int, ...]) -> Any:
    return tuple(_nested(items, shape[1:]) for _ in range(shape[0])) if shape else next(items)


def cast_mask(space: Space[Any], mask: Any) -> Any:
    """A mask of `space_mask` as a value of the space that the raw env declares for its masks."""
    if isinstance(space, spaces.Dict):
        return {key: cast_mask(part, mask[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(cast_mask, space.spaces, mask))
    return _flat(mask).astype(space.dtype).reshape(space.shape or -1)


def _flat(mask: Any) -> np.ndarray:
    if isinstance(mask, np.ndarray):
        return mask.ravel()
    parts = mask.values() if isinstance(mask, dict) else mask or ()
    return np.concatenate([np.zeros(0, np.int8), *map(_flat, parts)])
