"""The Gymnasium space that each spec describes."""

from contextlib import suppress
from typing import Any, cast

import numpy as np
from gymnasium import Space, spaces

from marlspec.adapters.spaces.from_space import numbered
from marlspec.data.arrays import NUMPY_DTYPES, to_array
from marlspec.data.errors import Key, SpecError, fault
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import take
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.discrete import (
    BinaryDiscreteTensorSpec,
    DiscreteTensorSpec,
    MultiDiscreteTensorSpec,
    MultiOneHotDiscreteTensorSpec,
    OneHotDiscreteTensorSpec,
)
from marlspec.specs.leaves.interface import interval_of, raw_shape
from marlspec.specs.leaves.non_tensor import NonTensorSpec
from marlspec.specs.leaves.ranges import BoundedTensorSpec, RangeLeaf
from marlspec.specs.mapping import leaves_of
from marlspec.specs.stack import LazyStackedTensorSpec


class AnyObject(Space[Any]):
    """The space of a `NonTensorSpec`: it contains everything, and samples `None`."""

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> None:
        return None

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyObject)

    def __repr__(self) -> str:
        return "AnyObject()"


def space_from_spec(spec: TensorSpec) -> Space[Any]:
    """The Gymnasium space of a spec: the inverse of `spec_from_space`, as far as a spec tells.

    A one-hot becomes the space of its index, a leading dynamic dim a stacked `Sequence`, and a
    lazy stack a `Tuple` of its members.

    bfloat16 becomes float32, a bound at int64's limit is open, and a leaf with no elements is an
    empty `Box`. Gymnasium 1.2 has graphs only of `Box` and `Discrete`, so there any other comes
    back as a `Dict`.

    Raises:
        SpecError: No space fits, as with a dynamic dim or a lazy stack's dim that isn't the first.

    >>> space_from_spec(CompositeSpec(move=OneHotDiscreteTensorSpec(5)))
    Dict('move': Discrete(5))
    """
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, found {type(spec).__name__}")
    return _space(spec, ())


def _space(spec: TensorSpec, key: Key) -> Space[Any]:
    if isinstance(spec, NonTensorSpec):
        return AnyObject()
    if isinstance(spec, LazyStackedTensorSpec):
        if spec.stack_dim:
            raise _refusal(key, f"expected a stack along dim 0, found dim {spec.stack_dim}")
        return spaces.Tuple(_space(member, key) for member in spec.unbind(0))
    if -1 in spec.shape[1:]:
        raise _refusal(key, f"expected only the first dim to be dynamic, found {tuple(spec.shape)}")
    if -1 in spec.shape:
        return spaces.Sequence(_space(take(spec, 0, 0), key), stack=True)
    if isinstance(spec, CompositeSpec):
        return _composite_space(spec, key)
    if isinstance(spec, OneHotDiscreteTensorSpec | MultiOneHotDiscreteTensorSpec):
        return _space(spec.to_categorical_spec(), key) if spec.shape[-1] else _empty_box(spec)
    if isinstance(spec, RangeLeaf):
        return _range_space(spec) if spec.shape.numel() else _empty_box(spec)
    raise _refusal(key, f"expected one of marlspec's own specs, found {type(spec).__name__}")


def _range_space(leaf: RangeLeaf) -> Space[Any]:
    shape, dtype = tuple(leaf.shape), _numpy_dtype(leaf)
    if isinstance(leaf, BinaryDiscreteTensorSpec):
        return spaces.MultiBinary(leaf.n if leaf.ndim == 1 else shape)
    if isinstance(leaf, DiscreteTensorSpec | MultiDiscreteTensorSpec):
        counts = np.array(leaf.n) if isinstance(leaf, DiscreteTensorSpec) else to_array(leaf.nvec)
        # Gymnasium keeps the count itself in the space's dtype, which must be an integer one.
        fits = dtype.kind in "iu" and counts.max() <= np.iinfo(dtype).max
        whole = dtype.name if fits else "int64"
        if not shape:
            return spaces.Discrete(int(counts), dtype=whole)
        return spaces.MultiDiscrete(np.broadcast_to(counts, shape), dtype=whole)
    if dtype.kind == "i" and not isinstance(leaf, BoundedTensorSpec):
        return spaces.Box(-np.inf, np.inf, shape, dtype)
    low, high = (
        to_array(end.expand(shape)) for end in (interval_of(leaf).low, interval_of(leaf).high)
    )
    box = spaces.Box(low.copy(), high.copy(), shape, dtype)
    if dtype.kind in "iu" and dtype.itemsize == 8:
        # These limits stand for infinity, and Gymnasium overflows if it samples up to them.
        box.bounded_above = high < np.iinfo(dtype).max
        box.bounded_below = low > np.iinfo(np.int64).min
    return box


def _numpy_dtype(leaf: Leaf) -> np.dtype[Any]:
    assert leaf.dtype is not None
    return NUMPY_DTYPES[leaf.dtype]


def _empty_box(leaf: Leaf) -> Space[Any]:
    """Only a `Box` can have no elements, as consolidation's placeholders do."""
    nothing = np.zeros(raw_shape(leaf), _numpy_dtype(leaf))
    return spaces.Box(nothing, nothing, nothing.shape, nothing.dtype)


def _composite_space(spec: CompositeSpec, key: Key) -> Space[Any]:
    names = set(spec.keys())
    if _is_graph(spec):
        nodes, edges = (
            _space(_item(spec[name]), (*key, name)) if name in names else None
            for name in ("nodes", "edges")
        )
        # Gymnasium 1.2 has graphs only of Box and Discrete, and asserts so.
        with suppress(AssertionError):
            return spaces.Graph(cast("Space[Any]", nodes), edges)
    fields = {name: _space(entry, (*key, name)) for name, entry in spec.items()}
    if names and names == set(numbered(len(names))):
        return spaces.Tuple(fields[name] for name in numbered(len(names)))
    branches = numbered(len(names) - 1)
    is_numbered = branches and names == {"index", *branches}
    if is_numbered and fields["index"] == spaces.Discrete(len(branches)):
        return spaces.OneOf(fields[name] for name in branches)
    return spaces.Dict(list(fields.items()))  # A dict's keys would be sorted.


def _is_graph(spec: CompositeSpec) -> bool:
    leaves = [leaf for _, leaf in leaves_of(spec)]
    if not leaves or not all(leaf.shape[:1] == (-1,) for leaf in leaves):
        return False
    if set(spec.keys()) != {"nodes", "edges", "edge_links"}:
        return set(spec.keys()) == {"nodes"} and not spec.shape
    links = spec["edge_links"]
    return (
        isinstance(links, RangeLeaf) and links.shape == (-1, 2) and _numpy_dtype(links).kind != "f"
    )


def _item(spec: TensorSpec) -> TensorSpec:
    """The spec without the first dim of each leaf."""
    if isinstance(spec, CompositeSpec):
        return CompositeSpec({name: _item(entry) for name, entry in spec.items()})
    item: TensorSpec = take(spec, 0, 0)
    return item


def _refusal(key: Key, problem: str) -> SpecError:
    return fault(key, f"no Gymnasium space fits: {problem}")
