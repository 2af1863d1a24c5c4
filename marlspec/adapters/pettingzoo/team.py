"""The specs of an adapted env, from its agents' spaces."""

from collections.abc import Hashable
from typing import Any

import torch

from marlspec.adapters.pettingzoo.roster import AgentCodecs, Seat
from marlspec.envs.flags import FLAGS
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.composite_stack import LazyStackedCompositeSpec
from marlspec.specs.interface import representatives_of
from marlspec.specs.leaves.discrete import BinaryDiscreteTensorSpec, DiscreteTensorSpec
from marlspec.specs.leaves.ranges import UnboundedContinuousTensorSpec, UnboundedDiscreteTensorSpec

_ROLE_OF = {"action": "action", "reward": "reward", **dict.fromkeys(FLAGS, "done")}


def agent_spec(
    codecs: AgentCodecs,
    info: Any,
    masked: bool,
    numbered: bool,
    reward_shape: tuple[int, ...] = (1,),
) -> CompositeSpec:
    """Everything about one agent, with its action mask if `masked`."""
    flag = DiscreteTensorSpec(2, dtype=torch.bool)
    entries: dict[Any, Any] = {"observation": codecs.observation.spec}
    # By leaves, as an empty part of the space leaves nothing to decide and needs no entry.
    entries |= {("action", *key): leaf for key, leaf in codecs.action.leaves}
    for (key, _), shape in zip(codecs.action.leaves, codecs.action.mask_shapes):
        if masked and shape is not None:
            entries["action_mask", *key] = BinaryDiscreteTensorSpec(
                shape[-1], shape, dtype=torch.bool
            )
    entries |= dict.fromkeys(("mask", "present", "observed"), flag)
    if numbered:
        entries["occupant"] = UnboundedDiscreteTensorSpec(())
    if info is not None:
        entries["info"] = info
    entries["reward"] = UnboundedContinuousTensorSpec(reward_shape, dtype=torch.float32)
    return CompositeSpec(entries | dict.fromkeys(FLAGS, flag.unsqueeze(0)))


def env_specs(
    groups: dict[str, list[Seat]], specs: dict[Hashable, CompositeSpec]
) -> dict[str, Any]:
    """The entries of the observation, action, reward and done specs."""
    roles: dict[str, Any] = {"observation": {}, "action": {}, "reward": {}}
    roles["done"] = dict.fromkeys(FLAGS, DiscreteTensorSpec(2, 1, dtype=torch.bool))
    for name, seats in groups.items():
        team: Any = LazyStackedCompositeSpec(*(specs[seat.name] for seat in seats))
        keys = dict.fromkeys(
            key for representative in representatives_of(team) for key in representative
        )
        # Agents with dynamic specs can differ in any step, which no dense tensordict holds.
        if len(team.kinds) == 1 and not team.is_dynamic:
            team = team[0].expand(len(seats))
        for role, entries in roles.items():
            entries[name] = team.select(
                *(k for k in keys if _ROLE_OF.get(k, "observation") == role)
            )
    return roles
