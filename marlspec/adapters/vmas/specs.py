"""The specs of a VMAS env, and where each agent's values lie in its data."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor

from marlspec.adapters.pettingzoo import grouping, infos, team
from marlspec.adapters.pettingzoo.roster import AgentCodecs, Seat
from marlspec.data.errors import Code, Key, SpecError
from marlspec.envs.findings import Finding
from marlspec.envs.schema import ROLES, Schema
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import keys_of, take
from marlspec.specs.leaves.base import Leaf


class TeamColumn(NamedTuple):
    """One key of the agents of one kind in one group."""

    key: Key
    leaf: Leaf
    """One agent's spec, in one env."""
    seats: list[Seat]
    is_dense: bool

    def finding(self, row: int, problem: str, code: Code) -> Finding:
        seat = self.seats[row]
        return Finding(self.key, problem, seat.name, (seat.position,), code)


def seats_of(raw: Any) -> list[Seat]:
    """A seat for each agent that takes actions, in VMAS's order."""
    names = [agent.name for agent in raw.agents]
    for name, count in Counter(names).items():
        if count > 1:
            raise SpecError(f"{count} agents of the scenario are named {name!r}: give each its own")
    pairs = zip(raw.observation_space, raw.action_space)
    return [Seat(name, AgentCodecs(*map(_modern, pair))) for name, pair in zip(names, pairs)]


def lay_out(
    seats: list[Seat], groups: Any, kinds: Any, info: Any, first_infos: Sequence[Any], num_envs: int
) -> tuple[dict[str, list[Seat]], grouping.Listing | None, dict[str, Any]]:
    """The seats of each group, the named kinds, and the entries of each role's spec for one env."""
    names = [seat.name for seat in seats]
    first = {name: _first_env(given, num_envs) for name, given in zip(names, first_infos)}
    masked = any(seat.codecs.sees_mask for seat in seats)
    specs: dict[Hashable, CompositeSpec] = {}
    for seat, own in zip(seats, infos.info_specs(info, first, names)):
        # VMAS's infos are all tensors, so there is no rest to keep as objects.
        own = own.exclude(infos.OTHER) if info is True else own
        own = own if own is not None and keys_of(own) else None
        specs[seat.name] = team.agent_spec(seat.codecs, own, masked, False)
    by_name = dict(zip(names, seats))
    listed, named = grouping.sort_agents(groups, kinds, specs)
    grouped = {group: [by_name[i] for i in ids] for group, ids in listed.items()}
    for group, members in grouped.items():
        for position, seat in enumerate(members):
            seat.group, seat.position = group, position
    return grouped, named, {role: {} for role in ROLES} | team.env_specs(grouped, specs)


def team_columns(schema: Schema, grouped: Mapping[str, list[Seat]]) -> dict[int, TeamColumn]:
    """The columns of an unbatched schema that lie in a group."""
    found = {}
    for i, (key, leaf, members) in enumerate(schema.columns):
        if (seats := grouped.get(key[0])) is None:
            continue
        if members[0]:
            found[i] = TeamColumn(key, leaf, [seats[position] for (position,) in members], False)
        else:
            found[i] = TeamColumn(key, take(leaf, 0, 0), seats, True)
    return found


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
        return (info[0].float() if info.dtype is torch.bfloat16 else info[0]).numpy(force=True)
    return None
