"""The one device of an env that was given none."""

import torch

from marlspec.data.shapes import Shape
from marlspec.envs.flags import completed_flags
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import layout_of
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.specs.leaves.ranges import UnboundedContinuousTensorSpec


def device_of_leaves(specs: CompositeSpec) -> torch.device | None:
    """Where an env's actions lie, or else its observations."""
    for role in ("action", "observation"):
        for _, leaf, _ in layout_of(specs[role]).columns:
            if leaf.dtype is not None:
                return leaf.device
    return None


def default_specs(batch_size: Shape, device: torch.device) -> dict[str, CompositeSpec]:
    """The reward and the done flags that an env has until it sets its own."""
    column = (*batch_size, 1)
    reward = UnboundedContinuousTensorSpec(column, device=device)
    flag = DiscreteTensorSpec(2, column, dtype=torch.bool, device=device)
    return {
        "reward": CompositeSpec(reward=reward, shape=batch_size),
        "done": completed_flags(CompositeSpec(done=flag, shape=batch_size)),
    }


def generator_on(device: torch.device, seed: int = 0) -> torch.Generator:
    return torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed)
