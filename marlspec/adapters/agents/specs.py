"""The specs of an adapted env, from its agents' spaces."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from gymnasium import Space, spaces

from marlspec.adapters.agents.infos import leaf_for
from marlspec.adapters.agents.table import AgentCodecs, Slot
from marlspec.adapters.spaces import space_from_spec
from marlspec.adapters.spaces.to_space import AnyObject
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import SpecError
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
    groups: dict[str, list[Slot]], specs: dict[Hashable, CompositeSpec]
) -> dict[str, Any]:
    """The entries of the observation, action, reward and done specs."""
    roles: dict[str, Any] = {"observation": {}, "action": {}, "reward": {}}
    roles["done"] = dict.fromkeys(FLAGS, DiscreteTensorSpec(2, 1, dtype=torch.bool))
    for name, slots in groups.items():
        team: Any = LazyStackedCompositeSpec(*(specs[slot.name] for slot in slots))
        keys = dict.fromkeys(
            key for representative in representatives_of(team) for key in representative
        )
        # A group with dynamic dims is lazy, however alike its agents are.
        if len(team.kinds) == 1 and not team.is_dynamic:
            team = team[0].expand(len(slots))
        for role, entries in roles.items():
            entries[name] = team.select(
                *(k for k in keys if _ROLE_OF.get(k, "observation") == role)
            )
    return roles


def state_space_of(env: Any) -> Any:
    """The `state_space` of an env that has been reset, or else one for states like its first."""
    if (declared := getattr(env, "state_space", None)) is not None:
        return declared
    problem = f"state=True needs a state() method that gives the state, and {env} has none"
    try:
        first = env.state()
    # Behind a wrapper, a `state` that is missing or is no method shows only in the call.
    except (NotImplementedError, AttributeError, TypeError) as error:
        detail = f" that works: {error}" if str(error) else ""
        raise SpecError(problem + detail) from error
    if first is None:
        raise SpecError(f"{problem}: it returned None after the env's reset()")
    return _space_like(first)


def _space_like(value: Any) -> Space[Any]:
    """A space with the value's structure, shapes and dtypes, and no bounds."""
    if isinstance(value, Mapping):
        return spaces.Dict([(key, _space_like(part)) for key, part in value.items()])
    array = as_numbers(value)
    has_arrays = isinstance(value, tuple) and any(getattr(part, "ndim", 0) for part in value)
    if array is not None and not has_arrays:
        if array.dtype == bool:
            return spaces.Box(0, 1, array.shape, bool)
        return space_from_spec(leaf_for(array, typed=hasattr(value, "dtype")))
    if isinstance(value, tuple | list):
        return spaces.Tuple(map(_space_like, value))
    return AnyObject()
