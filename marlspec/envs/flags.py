"""The done flags and the `"_reset"` and `"_step"` entries in an env's data."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.blocks import Block
from marlspec.data.errors import Key, SpecError
from marlspec.data.overlay import parts_of
from marlspec.data.shapes import Shape
from marlspec.data.values import describe, is_lazy, is_node

FLAGS = ("done", "terminated", "truncated")


def complete_flags(data: Any, path: Key) -> bool:
    """Derives the done flags that the node at `path` lacks. False if it has none to go by."""
    if is_lazy(data):
        return all([complete_flags(part, path) for part in parts_of(data)])  # noqa: C419
    if path:
        node = data.get(path[0], None)
        return (is_node(node) or type(node) is Block) and complete_flags(node, path[1:])
    done, terminated, truncated = (data.get(name, None) for name in FLAGS)
    given = [flag for flag in (done, terminated, truncated) if flag is not None]
    if len(given) in (0, 3) or not all(isinstance(flag, Tensor) for flag in given):
        return bool(given)
    never = torch.zeros_like(given[0], dtype=torch.bool)
    if done is None:
        done = given[0].logical_or(given[-1])
        data.set("done", done)
    if terminated is None:
        terminated = done.logical_and(~never if truncated is None else truncated.logical_not())
        data.set("terminated", terminated)
    if truncated is None:
        data.set("truncated", done.logical_and(terminated.logical_not()))
    return True


def reset_mask(tensordict: TensorDictBase | None, batch_size: Shape) -> Tensor | None:
    """Which envs of the batch the `"_reset"` entry names; `None` if there is no such entry."""
    return _envs_named("_reset", tensordict, batch_size)


def step_mask(tensordict: TensorDictBase, batch_size: Shape) -> Tensor | None:
    """Which envs of a batch are to move, by the `"_step"` entry; `None` if none is to rest."""
    moving = _envs_named("_step", tensordict, batch_size) if batch_size else None
    return None if moving is None or moving.all() else moving


def _envs_named(key: str, tensordict: TensorDictBase | None, batch_size: Shape) -> Tensor | None:
    mask = None if tensordict is None else tensordict.get(key, None)
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.numel() != torch.Size(batch_size).numel():
        expected = (*batch_size, 1)
        raise SpecError(f"key {key!r}: expected bools of shape {expected}, found {describe(mask)}")
    return mask.reshape(batch_size).bool()
