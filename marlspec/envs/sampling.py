"""Random actions that obey their masks."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec.envs.schema import Schema
from marlspec.specs.base import Rows
from marlspec.specs.data import MISSING, rows_of, wrap_objects
from marlspec.specs.layout import Column
from marlspec.specs.leaf import Leaf
from marlspec.specs.place import Audit, Place
from marlspec.specs.shapes import concrete

Sampler = Callable[[int], Any]
"""From a seed to a legal action that a spec can't describe, such as a text."""
Samplers = dict[Hashable, Sampler]
"""Samplers by the action's key and the agent's position in its group."""


def random_actions(
    schema: Schema, data: Any, samplers: Samplers, generator: torch.Generator
) -> Any:
    """Data with a random action for every agent. A mask with nothing legal is ignored."""
    found = schema.layout.split(data) if schema.mask_of and data is not None else None
    drawn = {}
    for i in schema.actions:
        column = key, leaf, members = schema.columns[i]
        at = Place(key, (), members)
        if samplers and any((key, position) in samplers for position in _positions(column)):
            drawn[i] = _from_samplers(column, samplers, generator)
        elif found is not None and i in schema.mask_of:
            masks = [_fitted(row, leaf) for row in found[schema.mask_of[i]]]
            drawn[i] = leaf._rand(at, leaf._read_masks(masks, at, Audit()), generator)
        else:
            drawn[i] = leaf._rand(at, None, generator)
    return schema.join(drawn)


def _fitted(mask: Any, leaf: Leaf) -> Any:
    """A mask as `rand` takes it. One mask serves all the items of a dynamic dim."""
    if not isinstance(mask, Tensor):
        return MISSING
    if leaf.is_dynamic and mask.ndim <= leaf.ndim - leaf._choices_ndim:
        mask = mask.unsqueeze(leaf.shape.index(-1))
    return mask.bool()


def _positions(column: Column) -> list[int]:
    """The agents of a column: its rows in a lazy group, and its last dim in a dense one."""
    if column.rows[0]:
        return [row[-1] for row in column.rows]
    return list(range(column.leaf.shape[-1])) if column.leaf.shape else []


def _from_samplers(column: Column, samplers: Samplers, generator: torch.Generator) -> Rows:
    key, leaf, members = column

    def draw(position: int) -> Any:
        seed = torch.randint(2**31, (), generator=generator, device=generator.device)
        return samplers[key, position](int(seed))

    if leaf.dtype is not None:
        values = [torch.as_tensor(draw(row[-1])).expand(concrete(leaf.shape)) for row in members]
        return rows_of(torch.stack(values).to(leaf.device, leaf.dtype))
    objects = np.empty((len(members), *leaf.shape), dtype=object)
    for index in np.ndindex(objects.shape):
        objects[index] = draw(members[index[0]][-1] if members[0] else index[-1])
    return [wrap_objects(objects[i, ...]) for i in range(len(members))]
