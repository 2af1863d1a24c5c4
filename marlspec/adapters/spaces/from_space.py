"""Which codec, and so which spec, each Gymnasium space gets."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from marlspec.adapters.spaces.codec import Codec
from marlspec.adapters.spaces.dynamic import GraphCodec, SequenceCodec
from marlspec.adapters.spaces.leaves import (
    ArrayCodec,
    BitsCodec,
    IndexCodec,
    MultiIndexCodec,
    ObjectCodec,
)
from marlspec.adapters.spaces.records import DictCodec, OneOfCodec, TupleCodec
from marlspec.data.arrays import TORCH_DTYPES
from marlspec.data.errors import SpecError
from marlspec.specs.base import TensorSpec
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.discrete import (
    BinaryDiscreteTensorSpec,
    DiscreteTensorSpec,
    MultiDiscreteTensorSpec,
)
from marlspec.specs.leaves.ranges import (
    BoundedTensorSpec,
    UnboundedContinuousTensorSpec,
    UnboundedDiscreteTensorSpec,
)


def spec_from_space(space: Space[Any]) -> TensorSpec:
    """The spec, on the CPU, of a Gymnasium space's values.

    Indices count from 0 whatever their `start`, `Dict` keys become strings, and a `Tuple` gets the
    keys `"0"`, `"1"`, .... `Sequence` and `Graph` get dynamic dims. `Text` and custom spaces are
    non-tensor data.

    - A spec keeps its space's dtype and rank. A subclass of a space counts as its base.
    - The branches of a `OneOf` that aren't chosen hold their value nearest 0, and are ignored in an
      action.
    - A `Sequence` is non-tensor data if its items hold a dynamic or a non-tensor part, and so are a
      `Graph`'s nodes and edges. A graph with no edges has them at length 0.

    Raises:
        SpecError: Two keys of a `Dict` are one string, as `1` and `"1"` are.
        TypeError: The space is of the old `gym` package.

    >>> spec_from_space(spaces.Sequence(spaces.Discrete(3, start=1)))
    DiscreteTensorSpec(n=3, shape=(-1,), dtype=int64)
    """
    return codec_for(space).spec


def codec_for(space: Space[Any]) -> Codec:
    """The codec of a space. Subclasses of Gymnasium's spaces count as their base."""
    match space:
        case spaces.Box() if space.dtype in TORCH_DTYPES:
            return ArrayCodec(_box_spec(space), space.dtype)
        case spaces.Discrete():
            index = DiscreteTensorSpec(int(space.n), (), "cpu", TORCH_DTYPES[space.dtype])
            return IndexCodec(index, space.dtype, (int(space.start),))
        case spaces.MultiDiscrete():
            indices = MultiDiscreteTensorSpec(space.nvec, None, "cpu", TORCH_DTYPES[space.dtype])
            return MultiIndexCodec(indices, space.dtype, tuple(space.start.ravel().tolist()))
        case spaces.MultiBinary():
            return BitsCodec(_bits_spec(space.shape), np.dtype(np.int8))
        case spaces.Dict():
            return _dict_codec(space)
        case spaces.Tuple():
            return TupleCodec(numbered(len(space.spaces)), tuple(map(codec_for, space.spaces)))
        case spaces.OneOf():
            count = len(space.spaces)
            fields = tuple(map(codec_for, (spaces.Discrete(count), *space.spaces)))
            return OneOfCodec(("index", *numbered(count)), fields)
        case spaces.Sequence():
            item = codec_for(space.feature_space)
            return SequenceCodec(item, space.stack) if _stacks(item) else ObjectCodec(space)
        case spaces.Graph():
            return _graph_codec(space)
        case Space():
            return ObjectCodec(space)
    if any(base.__module__.startswith("gym.") for base in type(space).__mro__):
        raise TypeError(
            f"expected a Gymnasium space, found {type(space).__name__} of the old gym package: "
            "import spaces from gymnasium in its place"
        )
    raise TypeError(f"expected a Gymnasium space, found {type(space).__name__}")


def numbered(count: int) -> tuple[str, ...]:
    """The keys of a `Tuple`'s items, or of a `OneOf`'s branches."""
    return tuple(map(str, range(count)))


def _box_spec(box: spaces.Box) -> Leaf:
    dtype = TORCH_DTYPES[box.dtype]
    if box.bounded_below.any() or box.bounded_above.any() or not box.low.size:
        return BoundedTensorSpec(box.low, box.high, box.shape, "cpu", dtype)
    if dtype.is_floating_point:
        return UnboundedContinuousTensorSpec(box.shape, "cpu", dtype)
    return UnboundedDiscreteTensorSpec(box.shape, "cpu", dtype)


def _bits_spec(shape: tuple[int, ...]) -> Leaf:
    if shape:
        return BinaryDiscreteTensorSpec(shape[-1], shape, "cpu")
    return DiscreteTensorSpec(2, (), "cpu", TORCH_DTYPES[np.dtype(np.int8)])


def _dict_codec(space: spaces.Dict) -> Codec:
    keys: dict[str, Any] = {}
    for key in space.spaces:
        if keys.setdefault(str(key), key) is not key:
            raise SpecError(
                f"expected Dict keys that differ as strings, found {keys[str(key)]!r} and {key!r}"
            )
    fields = tuple(map(codec_for, space.spaces.values()))
    return DictCodec(tuple(keys), fields, tuple(space.spaces), tuple(map(type, space.spaces)))


def _graph_codec(graph: spaces.Graph) -> Codec:
    items = {"nodes": codec_for(graph.node_space)}
    if graph.edge_space is not None:
        link = spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int32)
        items |= {"edges": codec_for(graph.edge_space), "edge_links": codec_for(link)}
    if not all(map(_stacks, items.values())):
        return ObjectCodec(graph)
    return GraphCodec(tuple(items), tuple(SequenceCodec(item, True) for item in items.values()))


def _stacks(item: Codec) -> bool:
    """Whether any number of items fit in one tensor per leaf, from which the number can be read."""
    leaves = [leaf for _, leaf in item.leaves]
    return bool(leaves) and not any(leaf.dtype is None or leaf.is_dynamic for leaf in leaves)
