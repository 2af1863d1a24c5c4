"""The team that the benchmarks use, as marlspec's specs and as TorchRL's.

Agents are of four kinds, which take turns along the team. Each has a bounded vector of its own
length, an unbounded vector and a discrete action of its own size. One kind also has a lidar, and
another a small camera. Every agent is built as its own object, as a user's loop would build it.
"""

from typing import Any, NamedTuple

import torch

import marlspec as ms

SIZES = (4, 64, 1024)
VELOCITY = 4
LIDAR = (20,)
CAMERA = (3, 8, 8)


class Kind(NamedTuple):
    position: int
    """The length of the bounded vector."""
    actions: int
    lidar: bool = False
    camera: bool = False


KINDS = (Kind(3, 3), Kind(5, 4, lidar=True), Kind(7, 5, camera=True), Kind(9, 6))


def kind_of(agent: int) -> Kind:
    return KINDS[agent % len(KINDS)]


def our_agents(count: int) -> list[ms.CompositeSpec]:
    classes = ms.BoundedTensorSpec, ms.UnboundedContinuousTensorSpec, ms.DiscreteTensorSpec
    return [ms.CompositeSpec(_entries(kind_of(i), *classes)) for i in range(count)]


def torchrl_agents(count: int) -> list[Any]:
    from torchrl.data import Bounded, Categorical, Composite, Unbounded

    return [Composite(_entries(kind_of(i), Bounded, Unbounded, Categorical)) for i in range(count)]


def our_team(count: int) -> Any:
    return torch.stack(our_agents(count))


def torchrl_team(count: int) -> Any:
    return torch.stack(torchrl_agents(count))


def _entries(kind: Kind, bounded: Any, unbounded: Any, discrete: Any) -> dict[str, Any]:
    entries = {
        "position": bounded(-1.0, 1.0, (kind.position,)),
        "velocity": unbounded((VELOCITY,)),
        "action": discrete(kind.actions),
    }
    if kind.lidar:
        entries["lidar"] = bounded(0.0, 10.0, LIDAR)
    if kind.camera:
        entries["camera"] = bounded(0, 255, CAMERA, dtype=torch.uint8)
    return entries
