"""The done flags and the `"_reset"` and `"_step"` entries in an env's data."""

from typing import Any

import torch
from torch import Tensor

from marlspec.data.errors import SpecError
from marlspec.data.shapes import Shape
from marlspec.data.steps import Step, over
from marlspec.data.values import describe
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import entries_in, is_composite, map_parts, with_entries

FLAGS = ("done", "terminated", "truncated")


def completed_flags(spec: Any) -> Any:
    """A done spec with all three flags wherever it has one of them."""
    if not is_composite(spec):
        return spec
    spec = map_parts(spec, completed_flags)
    if isinstance(spec, CompositeSpec):
        given = next((spec[name] for name in FLAGS if name in spec), None)
        if given is not None:
            return with_entries(spec, {**dict.fromkeys(FLAGS, given), **entries_in(spec)})
    return spec


def derived_flags(done: Any, terminated: Any, truncated: Any) -> tuple[Tensor, Tensor, Tensor]:
    """All three flags, from those that aren't `None`.

    `done` alone counts as terminated, and it is set wherever one of the other two is.
    """
    reasons = [flag for flag in (terminated, truncated) if flag is not None]
    if reasons:
        ended = reasons[0].logical_or(reasons[-1])
        if done is None:
            done = ended
        elif done.shape == ended.shape:  # Else the check tells of the wrong shape.
            done = done.masked_fill(ended, True)
    if terminated is None:
        terminated = done.bool() if truncated is None else done.logical_and(truncated.logical_not())
    if truncated is None:
        truncated = done.logical_and(terminated.logical_not())
    return done, terminated, truncated


def reset_mask(now: Step | None, batch_size: Shape) -> Tensor | None:
    """Which envs of the batch the `"_reset"` entry names; `None` if there is no such entry."""
    return _envs_named("_reset", now, batch_size)


def with_reset_mask(now: Step, envs: Tensor) -> Step:
    """The input of a reset of these envs of the batch."""
    return over(now, now.form.at_root({"_reset": envs.unsqueeze(-1)}))


def step_mask(now: Step, batch_size: Shape) -> Tensor | None:
    """Which envs of a batch are to move, by the `"_step"` entry; `None` if none is to rest."""
    moving = _envs_named("_step", now, batch_size) if batch_size else None
    return None if moving is None or moving.all() else moving


def _envs_named(key: str, now: Step | None, batch_size: Shape) -> Tensor | None:
    mask = None if now is None else now.root(key)
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.numel() != torch.Size(batch_size).numel():
        expected = (*batch_size, 1)
        raise SpecError(f"key {key!r}: expected bools of shape {expected}, found {describe(mask)}")
    return mask.reshape(batch_size).bool()
