"""Our action masks in the forms that Gymnasium spaces take."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces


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
