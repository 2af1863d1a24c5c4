"""Stricter than `==`, which overlooks dtypes, laziness, key order and dim names."""

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, is_non_tensor

from marlspec import CompositeSpec, LazyStackedTensorSpec, Ragged
from marlspec.data.ragged import element_shape, items_of, sizes_of
from marlspec.data.values import unwrap_objects


def anatomy(data):
    """Everything that a save must keep, as plain values."""
    if isinstance(data, Ragged):
        return element_shape(data), anatomy([items_of(data), *sizes_of(data)])
    if isinstance(data, torch.Tensor):
        copy = torch.empty(data.numel(), dtype=data.dtype)
        copy.view(data.shape).copy_(data.detach())
        return data.dtype, data.shape, copy.view(torch.uint8).tolist()
    if isinstance(data, list):
        return [anatomy(item) for item in data]
    # A stack whose members name their dims differently has no names to give.
    names = data._td_dim_name if isinstance(data, LazyStackedTensorDict) else data.names
    form = type(data).__name__, data.batch_size, names, data.device
    if isinstance(data, NonTensorData):
        return *form, repr(data.data)
    if isinstance(data, LazyStackedTensorDict):
        return *form, data.stack_dim, anatomy(list(data.tensordicts))
    return *form, [(name, anatomy(entry)) for name, entry in data.items()]


def contents(data):
    """The values under each key of each member, whatever form they are in."""
    if isinstance(data, torch.Tensor):
        return data.dtype, repr(data.tolist())
    if is_non_tensor(data):
        return unwrap_objects(data, data.shape).tolist()
    if isinstance(data, LazyStackedTensorDict):
        return list(map(contents, data.tensordicts))
    return {name: contents(entry) for name, entry in data.items()}


def outline(spec):
    """The classes and the keys of a spec, in order, member by member."""
    if isinstance(spec, LazyStackedTensorSpec):
        return type(spec), spec.kinds, [outline(member) for member in spec.unbind(spec.stack_dim)]
    if isinstance(spec, CompositeSpec):
        return [(name, outline(entry)) for name, entry in spec.items()]
    return spec
