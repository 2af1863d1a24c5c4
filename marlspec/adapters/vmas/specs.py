"""The specs of a VMAS env, and where each agent's values lie in its data."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gymnasium import spaces
from torch import Tensor

from marlspec.adapters.agents import grouping, infos
from marlspec.adapters.agents.specs import agent_spec, env_specs
from marlspec.adapters.agents.table import AgentCodecs, Slot, place_in_groups
from marlspec.data.arrays import to_array
from marlspec.data.errors import Code, SpecError
from marlspec.envs.findings import Finding
from marlspec.envs.schema import ROLES, Schema
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import keys_of


def slots_of(raw: Any) -> list[Slot]:
    """A slot for each agent that takes actions, in VMAS's order."""
    names = [agent.name for agent in raw.agents]
    for name, count in Counter(names).items():
        if count > 1:
            raise SpecError(f"{count} agents of the scenario are named {name!r}: give each its own")
    pairs = zip(raw.observation_space, raw.action_space)
    return [Slot(name, AgentCodecs(*map(_modern, pair))) for name, pair in zip(names, pairs)]


def lay_out(
    slots: list[Slot], groups: Any, kinds: Any, info: Any, first_infos: Sequence[Any], num_envs: int
) -> tuple[grouping.Listing, grouping.Listing | None, dict[str, Any]]:
    """The groups, the named kinds, and the entries of each role's spec for one env."""
    names = [slot.name for slot in slots]
    first = {name: _first_env(given, num_envs) for name, given in zip(names, first_infos)}
    masked = any(slot.codecs.sees_mask for slot in slots)
    specs: dict[Hashable, CompositeSpec] = {}
    for slot, own in zip(slots, infos.info_specs(info, first, names)):
        # VMAS's infos are all tensors, so there is no rest to keep as objects.
        own = own.exclude(infos.OTHER) if info is True else own
        own = own if own is not None and keys_of(own) else None
        specs[slot.name] = agent_spec(slot.codecs, own, masked, False)
    listed, named = grouping.sort_agents(groups, kinds, specs)
    roles = env_specs(place_in_groups(slots, listed), specs)
    return listed, named, {role: {} for role in ROLES} | roles


def finding(schema: Schema, column: int, row: int, problem: str, code: Code) -> Finding:
    """A finding about the agent in one row of a column."""
    key, position = schema.columns[column].key, schema.kind_of[column].positions[row]
    return Finding(key, problem, schema.groups[key[0]][position], (position,), code)


def _modern(space: Any) -> spaces.Space[Any]:
    """One of the four spaces of the old `gym` package that VMAS makes, as Gymnasium's."""
    if hasattr(space, "spaces"):
        return spaces.Dict([(name, _modern(inner)) for name, inner in space.spaces.items()])
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return spaces.Discrete(space.n)
    return spaces.Box(space.low, space.high, space.shape, space.dtype)


def _first_env(info: Any, num_envs: int) -> Any:
    """An agent's info as one env has it. Entries without a value for each env are left out."""
    if isinstance(info, Mapping):
        return {name: _first_env(inner, num_envs) for name, inner in info.items()}
    if isinstance(info, Tensor) and info.shape[:1] == (num_envs,):
        return to_array(info[0])
    return None
