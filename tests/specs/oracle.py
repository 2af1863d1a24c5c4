"""The slow, obvious way to read a spec's values: one member and one key at a time."""

import numpy as np
import torch
from tensordict import is_non_tensor

import marlspec as ms


def is_stack(spec):
    return isinstance(spec, ms.LazyStackedTensorSpec)


def members(stack):
    return stack.unbind(stack.stack_dim)


def parts(stack, value, lead=0):
    """Each member's share of a value that has `lead` extra dims."""
    found = value if isinstance(value, list) else value.unbind(lead + stack.stack_dim)
    assert len(found) == len(members(stack))
    return list(found)


def leaves(spec, value, lead=0, key=(), index=()):
    """Each leaf of each member, as `(key, index, leaf, its value)`."""
    if is_stack(spec):
        for i, (member, part) in enumerate(zip(members(spec), parts(spec, value, lead))):
            yield from leaves(member, part, lead, key, (*index, i))
    elif isinstance(spec, ms.CompositeSpec):
        assert set(value.keys()) == set(spec.keys())
        for name, entry in spec.items():
            inner = value.get(name)
            if is_non_tensor(inner) and entry.dtype is not None:
                inner = inner.data
            yield from leaves(entry, inner, lead, (*key, name), index)
    else:
        yield key, index, spec, value


def tensors(spec, value, lead=0):
    return [found for found in leaves(spec, value, lead) if found[2].dtype is not None]


def same(spec, a, b, lead=0):
    """Whether two values are equal in every leaf, with the same shapes and dtypes."""
    pairs = zip(tensors(spec, a, lead), tensors(spec, b, lead), strict=True)
    return all(
        (x.dtype, x.shape, x.tolist()) == (y.dtype, y.shape, y.tolist())
        for (*_, x), (*_, y) in pairs
    )


def numbers(tensor):
    """A tensor as an array of Python numbers, which compare exactly."""
    return np.array(tensor.tolist(), dtype=object).reshape(tensor.shape)


def holds(leaf, x):
    """Whether the values of `x` belong to `leaf`, worked out from its public attributes."""
    values = numbers(x)
    if isinstance(leaf, ms.UnboundedContinuousTensorSpec):
        return not x.isnan().any()
    if isinstance(leaf, ms.BoundedTensorSpec):
        triples = np.broadcast(numbers(leaf.low), values, numbers(leaf.high))
        return all(low <= value <= high for low, value, high in triples)
    if not all(float(value).is_integer() for value in values.flat):
        return False
    if isinstance(leaf, ms.UnboundedDiscreteTensorSpec):
        return True
    if isinstance(leaf, ms.DiscreteTensorSpec | ms.MultiDiscreteTensorSpec):
        counts = numbers(leaf.nvec) if hasattr(leaf, "nvec") else leaf.n
        return bool(np.all((values >= 0) & (values < counts)))
    if not set(values.flat) <= {0, 1}:
        return False
    if isinstance(leaf, ms.BinaryDiscreteTensorSpec):
        return True
    sizes = leaf.nvec.tolist() if hasattr(leaf, "nvec") else [leaf.n] * (leaf.n > 0)
    return not sizes or all((hot.sum(-1) == 1).all() for hot in x.double().split(sizes, -1))


def spoil(spec, value, random, lead=0):
    """Overwrites some leaves of `value` with numbers that may or may not be in the spec."""
    for *_, x in tensors(spec, value, lead):
        if random.random() < 0.5:
            pool = [0, 1, 2, 7, 100] + [torch.nan, -0.5, torch.inf] * x.is_floating_point()
            noise = torch.tensor(random.choices(pool, k=x.numel()), dtype=torch.float64)
            x.copy_(noise.reshape(x.shape))
    return value
