"""Stricter than `==`, which overlooks dtypes, laziness, key order and dim names."""

import torch
from marlspec.data.block_stack import stack_dim_name
from tensordict import LazyStackedTensorDict, NonTensorData

from marlspec import CompositeSpec, LazyStackedTensorSpec
from tests.data.teams import peek


def anatomy(data):
    """Everything that a save must keep, as plain values. It makes no members."""
    if isinstance(data, torch.Tensor):
        copy = torch.empty(data.numel(), dtype=data.dtype)
        copy.view(data.shape).copy_(data.detach())
        return data.dtype, data.shape, copy.view(torch.uint8).tolist()
    if isinstance(data, list):
        return [anatomy(item) for item in data]
    # A stack whose members name their dims differently has no names to give.
    names = stack_dim_name(data) if isinstance(data, LazyStackedTensorDict) else data.names
    form = type(data).__name__, data.batch_size, names, data.device
    if isinstance(data, NonTensorData):
        return *form, repr(data.data)
    if isinstance(data, LazyStackedTensorDict):
        return *form, data.stack_dim, anatomy(list(peek(data)))
    return *form, [(name, anatomy(entry)) for name, entry in data.items()]


def outline(spec):
    """The classes and the keys of a spec, in order, member by member."""
    if isinstance(spec, LazyStackedTensorSpec):
        return type(spec), spec.kinds, [outline(member) for member in spec.unbind(spec.stack_dim)]
    if isinstance(spec, CompositeSpec):
        return [(name, outline(entry)) for name, entry in spec.items()]
    return spec
