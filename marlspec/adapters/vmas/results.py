"""What VMAS gives for each agent, as blocks."""

import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlspec.adapters.pettingzoo.infos import lookup
from marlspec.adapters.pettingzoo.roster import Seat
from marlspec.adapters.vmas.flags import Flags
from marlspec.adapters.vmas.specs import TeamColumn
from marlspec.data.errors import Code, Key, show_dtype
from marlspec.data.layout import Found
from marlspec.data.values import MISSING, describe
from marlspec.envs.findings import Finding
from marlspec.envs.schema import Schema


class WorldStep(NamedTuple):
    """What a reset or a step of VMAS gives. The sequences are by agent."""

    observations: Sequence[Any]
    rewards: Sequence[Tensor] | None
    ends: Tensor
    """Two rows of bools: which envs are terminated, and which truncated."""
    infos: Sequence[Any]


class Results:
    """Stacks the agents' tensors into the columns of the env's layout, gradients and all."""

    def __init__(
        self,
        served: Schema,
        columns: Mapping[int, TeamColumn],
        seats: list[Seat],
        flags: Flags,
        wants_all_infos: bool,
    ) -> None:
        self._served, self._columns, self._seats = served, columns, seats
        self._flags = flags
        self._numbers = {seat.name: number for number, seat in enumerate(seats)}
        self._warned: set[tuple[Hashable, Key]] = set()
        self._info_keys: set[Key] | None = None
        if wants_all_infos:
            self._info_keys = {c.key[2:] for c in columns.values() if c.key[1] == "info"}

    def columns(self, step: WorldStep) -> Found:
        """New tensors for all that a step gives, or without rewards, a reset."""
        found, num_envs = self._flags.columns(step.ends), step.ends.shape[1]
        for i in self._served.at_reset if step.rewards is None else self._served.at_step:
            if i not in found:
                column = self._columns[i]
                rows = [
                    self._value(column, row, step, num_envs) for row in range(len(column.seats))
                ]
                # VMAS has copied each value already.
                dim = int(column.is_dense)
                block = rows[0].unsqueeze(dim) if len(rows) == 1 else torch.stack(rows, dim)
                found[i] = [block] if column.is_dense else block
        if self._info_keys is not None:
            self._warn_of_other_infos(self._info_keys, step.infos)
        return found

    def _value(self, column: TeamColumn, row: int, step: WorldStep, num_envs: int) -> Tensor:
        """One agent's value, in its spec's shape and dtype."""
        seat, leaf, (_, name, *inner) = column.seats[row], column.leaf, column.key
        number, shape = self._numbers[seat.name], (num_envs, *leaf.shape)
        if name == "reward":
            value = MISSING if step.rewards is None else step.rewards[number]
        elif name == "info":
            value = lookup(step.infos[number], tuple(inner))
            if value is MISSING:
                return torch.zeros(shape, dtype=leaf.dtype, device=leaf.device)
        elif name == "action_mask" and not seat.codecs.sees_mask:
            return torch.ones(shape, dtype=torch.bool, device=leaf.device)
        else:
            named = name == "action_mask" or seat.codecs.is_wrapped
            value = lookup(step.observations[number], (name, *inner) if named else tuple(inner))
        if not isinstance(value, Tensor):
            problem = f"expected a tensor, found {describe(value)}"
            raise column.finding(row, problem, Code.TYPE).error()
        if value.shape != shape:
            # Scenarios give one number per env with and without a last dim of 1.
            if not {value.shape, torch.Size(shape)} <= {(num_envs,), (num_envs, 1)}:
                problem = f"expected shape {shape} with the envs' dim, found {tuple(value.shape)}"
                raise column.finding(row, problem, Code.SHAPE).error()
            value = value.reshape(shape)
        if value.dtype is leaf.dtype:
            return value
        cast: Tensor = value.to(leaf.dtype)
        if name == "info" and not cast.is_floating_point() and (cast != value).any():
            problem = (
                f"expected values that {show_dtype(leaf.dtype)} holds, found "
                f"{value[cast != value][0].item()}: pass a spec with a wider dtype as info="
            )
            self._warn(column.finding(row, problem, Code.DTYPE))
        return cast

    def _warn_of_other_infos(self, kept: set[Key], infos: Sequence[Any]) -> None:
        for seat, info in zip(self._seats, infos):
            for key in set(_keys(info, ())) - kept:
                problem = (
                    "ignored, as the first reset gave no value of it for each env: "
                    "pass a spec that has it as info="
                )
                self._warn(Finding((seat.group, "info", *key), problem, seat.name))

    def _warn(self, finding: Finding) -> None:
        if (sort := (finding.code, finding.key[1:])) not in self._warned:
            self._warned.add(sort)
            warnings.warn(str(finding), stacklevel=2)


def _keys(info: Any, above: Key) -> Iterator[Key]:
    for name, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            yield from _keys(value, (*above, name))
        else:
            yield (*above, name)
