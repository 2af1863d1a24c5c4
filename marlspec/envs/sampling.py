"""Random actions that obey their masks."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec.data.layout import Found
from marlspec.data.shapes import concrete
from marlspec.data.steps import Step
from marlspec.data.teams import Values, members_of
from marlspec.data.values import MISSING, wrap_objects
from marlspec.envs.schema import Schema
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import choices_ndim, drawn

Sampler = Callable[[int], Any]
"""From a seed to a legal action that a spec can't describe, such as a text."""
Samplers = dict[Hashable, Sampler]
"""Samplers by the action's key and the agent's position in its group."""


def random_actions(
    schema: Schema, now: Step | None, samplers: Samplers, generator: torch.Generator
) -> Step:
    """A step with just a random action for every agent. A mask with nothing legal is ignored."""
    unnamed = schema.unnamed  # So the draws don't depend on the kinds' names.
    found: Found = {}
    if unnamed.mask_of and now is not None:
        found = unnamed.values(now, unnamed.mask_of.values())
    chosen: Found = {}
    for i in unnamed.actions:
        column = key, leaf, _ = unnamed.columns[i]
        positions = unnamed.kind_of[i].positions if samplers else []
        if any((key, position) in samplers for position in positions):
            chosen[i] = _from_samplers(leaf, [samplers[key, at] for at in positions], generator)
            continue
        masks = found.get(unnamed.mask_of.get(i, -1))
        if isinstance(masks, Tensor) and not leaf.is_dynamic:
            masks = masks.bool()
        elif masks is not None:
            masks = [_fitted(mask, leaf) for mask in members_of(masks)]
        chosen[i] = drawn(leaf, column.at(), masks, generator)
    return schema.form.read(unnamed.step(chosen))


def _fitted(mask: Any, leaf: Leaf) -> Any:
    """A mask as `rand` takes it. One mask serves all the items of a dynamic dim."""
    if not isinstance(mask, Tensor):
        return MISSING
    if leaf.is_dynamic and mask.ndim <= leaf.ndim - choices_ndim(leaf):
        mask = mask.unsqueeze(leaf.shape.index(-1))
    return mask.bool()


def _from_samplers(leaf: Leaf, samplers: list[Sampler], generator: torch.Generator) -> Values:
    """The actions of a kind's agents, who each have a sampler."""

    def draw(sampler: Sampler) -> Any:
        return sampler(int(torch.randint(2**31, (), generator=generator, device=generator.device)))

    if leaf.dtype is not None:
        values = [torch.as_tensor(draw(own)).expand(concrete(leaf.shape)) for own in samplers]
        return torch.stack(values).to(leaf.device, leaf.dtype)
    objects = np.empty((len(samplers), *leaf.shape), dtype=object)
    for index in np.ndindex(objects.shape):
        objects[index] = draw(samplers[index[0]])
    return [wrap_objects(objects[i, ...]) for i in range(len(samplers))]
