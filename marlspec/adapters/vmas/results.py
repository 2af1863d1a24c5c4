"""What VMAS gives for each agent, as columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlspec.adapters.agents.infos import is_flag, lookup
from marlspec.adapters.agents.table import Slot
from marlspec.adapters.agents.value_writer import wider_info
from marlspec.adapters.vmas.specs import finding
from marlspec.data.errors import Code, Key, show_dtype
from marlspec.data.steps import Step
from marlspec.data.teams import leaves_in
from marlspec.data.values import MISSING, describe
from marlspec.envs.findings import Finding
from marlspec.envs.schema import Schema

_FLAGS = ("terminated", "truncated", "done", "mask", "present", "observed")


class WorldStep(NamedTuple):
    """What a reset or a step of VMAS gives. The sequences are by agent."""

    observations: Sequence[Any]
    rewards: Sequence[Tensor] | None
    ends: Tensor
    """Two rows of bools: which envs are terminated, and which truncated."""
    infos: Sequence[Any]


class Results:
    """Stacks the agents' tensors into the columns of the env's layout, gradients and all."""

    def __init__(self, served: Schema, slots: list[Slot], wants_all_infos: bool) -> None:
        self._served, self._slots = served, slots
        self._numbers = {slot.name: number for number, slot in enumerate(slots)}
        keys = [column.key for column in served.columns]
        names = (key[1] if key[0] in served.groups else key[0] for key in keys)
        self._flag_names = {i: name for i, name in enumerate(names) if name in _FLAGS}
        self._running_flags: dict[int, Tensor] = {}
        self._info_keys: set[Key] | None = None
        if wants_all_infos:
            self._info_keys = {key[2:] for key in keys if key[1:2] == ("info",)}

    def step(self, world: WorldStep) -> Step:
        """All that a step gives, or without rewards, a reset."""
        served = self._served
        if world.rewards is None or world.ends.any():
            found = self._flags(world.ends)
            self._running_flags = {}
        else:
            self._running_flags = self._running_flags or self._flags(world.ends)
            found = dict(self._running_flags)
        for i in served.at_reset if world.rewards is None else served.at_step:
            if i not in found:
                rows = [self._value(i, row, world) for row in range(served.kind_of[i].rows[0])]
                # VMAS has copied each value already.
                found[i] = rows[0].unsqueeze(0) if len(rows) == 1 else torch.stack(rows)
        if self._info_keys is not None:
            self._refuse_other_infos(self._info_keys, world.infos)
        return served.step(found)

    def _flags(self, ends: Tensor) -> dict[int, Tensor]:
        """All agents stay until their env ends."""
        terminated, truncated = ends
        done = terminated | truncated
        by_name = dict(zip(_FLAGS, (terminated, truncated, done, ~done, ~done, done | True)))
        flags = {}
        for i, name in self._flag_names.items():
            _, leaf, members = self._served.columns[i]
            flags[i] = by_name[name].reshape(leaf.shape).expand(len(members), *leaf.shape)
        return flags

    def _value(self, column: int, row: int, step: WorldStep) -> Tensor:
        """One agent's value, in its spec's shape and dtype."""
        served = self._served
        (group, name, *inner), leaf, members = served.columns[column]
        number = self._numbers[served.groups[group][members[row][0]]]
        slot, shape, num_envs = self._slots[number], tuple(leaf.shape), leaf.shape[0]
        if name == "reward":
            value = MISSING if step.rewards is None else step.rewards[number]
        elif name == "info" and is_flag(tuple(inner)):
            is_there = lookup(step.infos[number], (*inner[:-1], inner[-1][1:])) is not MISSING
            return torch.full(shape, is_there, device=leaf.device)
        elif name == "info":
            value = lookup(step.infos[number], tuple(inner))
            if value is MISSING:
                return torch.zeros(shape, dtype=leaf.dtype, device=leaf.device)
        elif name == "action_mask" and not slot.codecs.sees_mask:
            return torch.ones(shape, dtype=torch.bool, device=leaf.device)
        else:
            named = name == "action_mask" or slot.codecs.is_wrapped
            value = lookup(step.observations[number], (name, *inner) if named else tuple(inner))
        if not isinstance(value, Tensor):
            problem = f"expected a tensor, found {describe(value)}"
            raise finding(served, column, row, problem, Code.TYPE).error()
        if value.shape != shape:
            # Scenarios give one number per env with and without a last dim of 1.
            if not {value.shape, torch.Size(shape)} <= {(num_envs,), (num_envs, 1)}:
                problem = f"expected shape {shape} with the envs' dim, found {tuple(value.shape)}"
                raise finding(served, column, row, problem, Code.SHAPE).error()
            value = value.reshape(shape)
        if value.dtype is leaf.dtype:
            return value
        cast: Tensor = value.to(leaf.dtype)
        if not cast.is_floating_point() and (changed := cast != value).any():
            cure = wider_info((name, *inner)) if name == "info" else "keep to the first one's dtype"
            problem = f"expected values that {show_dtype(leaf.dtype)} holds"
            problem += f", found {value[changed][0].item()}: {cure}"
            raise finding(served, column, row, problem, Code.DTYPE).error()
        return cast

    def _refuse_other_infos(self, kept: set[Key], infos: Sequence[Any]) -> None:
        for slot, info in zip(self._slots, infos):
            for key, _ in leaves_in(info):
                if key and key not in kept:
                    problem = (
                        "undeclared: the first reset gave no value of it for each env: "
                        "name the entries that you want, with info={key: spec}"
                    )
                    raise Finding((slot.group, "info", *key), problem, slot.name).error()
