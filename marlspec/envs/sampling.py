"""Random actions that obey their masks."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Values
from marlspec.data.layout import Column, Found
from marlspec.data.shapes import concrete
from marlspec.data.values import MISSING, wrap_objects
from marlspec.envs.schema import Schema
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import choices_ndim, drawn

Sampler = Callable[[int], Any]
"""From a seed to a legal action that a spec can't describe, such as a text."""
Samplers = dict[Hashable, Sampler]
"""Samplers by the action's key and the agent's position in its group."""


def random_actions(
    schema: Schema, data: TensorDictBase | None, samplers: Samplers, generator: torch.Generator
) -> TensorDictBase:
    """Data with a random action for every agent. A mask with nothing legal is ignored."""
    has_masks = schema.mask_of and data is not None
    found = schema.layout.split(data, wanted=set(schema.mask_of.values())) if has_masks else {}
    chosen: Found = {}
    for i in schema.actions:
        column = key, leaf, _ = schema.columns[i]
        if samplers and any((key, position) in samplers for position in _positions(column)):
            chosen[i] = _from_samplers(column, samplers, generator)
            continue
        masks = found.get(schema.mask_of.get(i, -1))
        if isinstance(masks, Tensor) and not leaf.is_dynamic:
            masks = masks.bool()
        elif masks is not None:
            masks = [_fitted(mask, leaf) for mask in members_of(masks)]
        chosen[i] = drawn(leaf, column.at(), masks, generator)
    actions: TensorDictBase = schema.layout.join(chosen)
    return actions


def _fitted(mask: Any, leaf: Leaf) -> Any:
    """A mask as `rand` takes it. One mask serves all the items of a dynamic dim."""
    if not isinstance(mask, Tensor):
        return MISSING
    if leaf.is_dynamic and mask.ndim <= leaf.ndim - choices_ndim(leaf):
        mask = mask.unsqueeze(leaf.shape.index(-1))
    return mask.bool()


def _positions(column: Column[Leaf]) -> list[int]:
    """The agents of a column: its members in a lazy group, and its last dim in a dense one."""
    if column.members[0]:
        return [index[-1] for index in column.members]
    return list(range(column.leaf.shape[-1])) if column.leaf.shape else []


def _from_samplers(column: Column[Leaf], samplers: Samplers, generator: torch.Generator) -> Values:
    key, leaf, members = column

    def draw(position: int) -> Any:
        seed = torch.randint(2**31, (), generator=generator, device=generator.device)
        return samplers[key, position](int(seed))

    if leaf.dtype is not None:
        values = [torch.as_tensor(draw(i[-1])).expand(concrete(leaf.shape)) for i in members]
        return torch.stack(values).to(leaf.device, leaf.dtype)
    objects = np.empty((len(members), *leaf.shape), dtype=object)
    for index in np.ndindex(objects.shape):
        objects[index] = draw(members[index[0]][-1] if members[0] else index[-1])
    return [wrap_objects(objects[i, ...]) for i in range(len(members))]
