"""What a save holds: each agent's steps and return, and each key's range."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from rich.console import Console
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.cli.output import SHARED, Earner, count, key_name, return_cells, right, say, table
from marlspec.data.arrays import to_array
from marlspec.data.errors import Key, show_dtype
from marlspec.data.group_stack import GroupStack
from marlspec.data.ragged import Ragged, items_of, sizes_of
from marlspec.data.shapes import spliced
from marlspec.data.values import MISSING, is_lazy, is_node, is_plain, table_of


def show_save(console: Console, data: Any) -> None:
    """Prints a summary of whatever `save` takes. A list's items count as so many envs."""
    items = list(_items(data))
    tally, keys = _Tally(), dict[Key, _Range]()
    for item in items:
        if is_node(item):
            tally.add(item)
        for key, value in _leaves(item, ()):
            keys.setdefault(key, _Range()).add(value)
    if tally.steps or tally.returns:
        _show_agents(console, tally)
    has_lists = any(found.lengths for found in keys.values())
    listing = table("key", "dtype", *map(right, ["min", "max", "NaN", *["lengths"] * has_lists]))
    for key, found in keys.items():
        ends = ["" if end is None else _number(end) for end in (found.low, found.high)]
        cells = [key_name(key), ", ".join(found.dtypes), *ends, str(found.nans)]
        if has_lists:
            cells.append(" x ".join(f"{low}..{high}" for low, high in found.lengths.values()))
        listing.add_row(*cells)
    console.print(listing)


def _show_agents(console: Console, tally: "_Tally") -> None:
    envs = max(tally.envs, 1)
    each = f" in each of {envs} envs" * (envs > 1)
    say(
        console,
        f"{_number(tally.length / envs)} step{'s' * (tally.length != envs)}{each}",
        label="Save",
    )
    listing = table("group", "agent", right("steps"), right("return"))
    paid = {earner[:2] for earner in tally.returns}
    unpaid = [(*agent, ("reward",)) for agent in tally.steps if agent not in paid]
    order = {agent: i for i, agent in enumerate(tally.steps)}
    for earner in sorted([*tally.returns, *unpaid], key=lambda e: order.get(e[:2], len(order))):
        total = tally.returns.get(earner)
        group, agent, value = return_cells(earner, None if total is None else total / envs)
        steps = _number(tally.steps.get(earner[:2], tally.length) / envs)
        listing.add_row(group, agent, steps, value)
    console.print(listing)
    means = ", and means over the envs" * (envs > 1)
    ends = count(tally.ends, "episode")
    say(console, f"Steps and returns are sums over time{means}. The save has the end of {ends}.")


class _Tally:
    """Sums over all steps and envs. A save has no ids, so agents go by their positions."""

    def __init__(self) -> None:
        self.envs = self.length = self.ends = 0
        self.steps: dict[tuple[str, Any], int] = {}
        self.returns: dict[Earner, np.ndarray] = {}

    def add(self, data: TensorDictBase) -> None:
        if data.ndim:
            time = data.names.index("time") if "time" in data.names else data.ndim - 1
            self.envs += math.prod(spliced(data.batch_size, time, time + 1))
        for part in _dense_parts(data):
            self._add_steps(part)

    def _add_steps(self, data: TensorDictBase) -> None:
        rows, ndim = math.prod(data.batch_size), data.ndim
        following = data.get("next", None)
        following = following if is_node(following) else data
        self.length += rows
        if is_plain(done := following.get("done", None)) and done.numel():
            self.ends += int(done.reshape(rows, -1).bool().any(-1).sum())
        groups = [n for n, entry in following.items() if is_node(entry) and entry.ndim == ndim + 1]
        for group in groups:
            results, inputs = following.get(group), data.get(group, None)
            if not _takes_room(results):
                continue
            before = after = results.unbind(ndim)
            if is_node(inputs) and inputs.ndim > ndim and _takes_room(inputs):
                before = inputs.unbind(ndim)
            for position, (then, now) in enumerate(zip(before, after)):
                moves = _moves(then, rows, is_input=following is not data)
                self.steps[group, position] = self.steps.get((group, position), 0) + moves
                absent = None if before is after else _absent(then, now, rows)
                self._add_rewards(group, position, now, absent)
        self._add_rewards("", SHARED, following.exclude(*groups), None)

    def _add_rewards(
        self, group: str, agent: Any, data: TensorDictBase, absent: np.ndarray | None
    ) -> None:
        for part in _dense_parts(data):
            for key, value in _leaves(part.exclude("info", "observation"), ()):
                if "reward" in key and is_plain(value) and value.numel():
                    each = to_array(value).astype(float).reshape(part.batch_size.numel(), -1)
                    if absent is not None and part is data:
                        each = each[~absent]
                    earner = group, agent, key
                    self.returns[earner] = self.returns.get(earner, 0) + each.sum(0)


def _absent(before: TensorDictBase, after: TensorDictBase, rows: int) -> np.ndarray | None:
    """The steps on neither side of which an agent is present. Their rewards are in no life."""
    for name, when_absent in ("present", False), ("done", True):
        sides = [agent.get(name, None) for agent in (before, after)]
        if all(is_plain(flags) and flags.numel() == rows for flags in sides):
            then, now = (to_array(flags).ravel() == when_absent for flags in sides)
            return np.asarray(then & now)
    return None


def _moves(agent: TensorDictBase, rows: int, *, is_input: bool) -> int:
    """Without a `"mask"` an agent moves while it is present, and without that until it is done."""
    for name in ("mask", "present", "done")[: 3 if is_input else 2]:
        flags = agent.get(name, None)
        if is_plain(flags) and flags.dtype is torch.bool and flags.numel() == rows:
            return int((~flags if name == "done" else flags).sum())
    return rows


@dataclass
class _Range:
    """The values under one key, of all agents and steps. NaNs are counted apart."""

    dtypes: dict[str, None] = field(default_factory=dict)
    low: Any = None
    high: Any = None
    nans: int = 0
    lengths: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each dynamic dim of a `Ragged`, the least and the greatest size."""

    def add(self, value: Any) -> None:
        self.dtypes[show_dtype(value.dtype) if isinstance(value, Tensor) else "object"] = None
        if not isinstance(value, Tensor):
            return
        if isinstance(value, Ragged):
            self._add_lengths(value)
            value = items_of(value)
        if value.is_complex():
            self.nans += int(value.isnan().sum())
            return
        array = to_array(value.float() if value.itemsize == 1 else value).ravel()
        numbers = array[array == array]
        self.nans += array.size - numbers.size
        if numbers.size:
            low, high = numbers.min().item(), numbers.max().item()
            self.low = low if self.low is None else min(self.low, low)
            self.high = high if self.high is None else max(self.high, high)

    def _add_lengths(self, lists: Ragged) -> None:
        for dim, sizes in enumerate(sizes_of(lists)):
            if sizes.numel():
                ends = [int(sizes.min()), int(sizes.max()), *self.lengths.get(dim, ())]
                self.lengths[dim] = min(ends), max(ends)


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, list):
        for item in data:
            yield from _items(item)
    else:
        yield data


def _dense_parts(data: Any) -> Iterator[TensorDictBase]:
    """A tensordict that is lazy over steps or envs, as parts that aren't."""
    if is_lazy(data):
        for member in data.tensordicts:
            yield from _dense_parts(member)
    else:
        yield data


def _leaves(value: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if type(value) is GroupStack:
        group = value.group
        for name in group.all_names():
            for entry in [table_of(group.shared).get(name, MISSING), *group.by_kind(name)]:
                if entry is not MISSING:
                    yield from _leaves(entry, (*key, name))
    elif is_lazy(value):
        for member in value.tensordicts:
            yield from _leaves(member, key)
    elif is_node(value):
        for name, inner in value.items():
            yield from _leaves(inner, (*key, name))
    else:
        yield key, value


def _takes_room(group: TensorDictBase) -> bool:
    """Whether a group has numbers. Without any, a few bytes can declare a billion agents."""
    if is_lazy(group) and -1 in group.batch_size:
        return all(map(_takes_room, group.tensordicts))
    return any(isinstance(leaf, Tensor) and leaf.numel() for _, leaf in _leaves(group, ()))


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"
