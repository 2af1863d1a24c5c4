"""What follows from an env's five specs, worked out once."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from marlspec.data.errors import SpecError
from marlspec.data.kinds import kinds_of
from marlspec.data.layout import Found, Stack
from marlspec.data.shapes import Shape
from marlspec.data.stacks import StackForm, as_entries
from marlspec.data.step_form import column_of, lists_of, step_form_of
from marlspec.data.steps import NEXT, Address, Columns, Step, over
from marlspec.data.teams import Values, members_of, stacked
from marlspec.data.values import MISSING, widened
from marlspec.envs.agents import Groups, KindNames, require_alike, unique_names
from marlspec.envs.flags import FLAGS, derived_flags
from marlspec.envs.kinds import kinds_in
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import (
    as_stack,
    entries_in,
    is_composite,
    keys_of,
    layout_of,
    layout_with_groups,
    merged,
    representatives_of,
    take,
)
from marlspec.specs.leaves.interface import takes_mask

ROLES = ("observation", "state", "action", "reward", "done")


class Schema:
    """One layout for all of an env's data: its kinds, and the columns that play each role.

    Every group is laid out by kind, also a dense one, so a column has shape `(agents, *envs, ...)`.

    Args:
        groups: The ids of each group's agents.
        names: The named kinds, which stay apart even where their specs are equal.

    Raises:
        SpecError: If the agents of a named kind have unlike specs.
    """

    def __init__(self, specs: CompositeSpec, groups: Groups, names: KindNames) -> None:
        self.specs, self.names = specs.clone(), names
        self.groups = {group: list(ids) for group, ids in groups.items()}
        whole = _whole(specs, groups)
        self.is_dynamic = whole.is_dynamic
        self.layout = layout_with_groups(whole, dict(self._laid_out_groups(whole)))
        self.columns = self.layout.columns
        self.keys = {role: keys_of(specs[role]) for role in ROLES}
        self.kinds = kinds_in(self, {group: list(own) for group, own in names.items()})
        self.kind_of = {i: kind for kind in self.kinds for i in kind.columns.values()}

        self.form, self.addresses, self._leaf_stacks = step_form_of(
            self.layout, tuple(self.specs.shape), self.specs.device
        )
        self._lists = {i for i, own in enumerate(self.addresses) if -1 in self.form.leaves[own]}
        self.actions = self.playing("action")
        self.states = self.playing("state")
        self.dones = self.playing("done")
        self.at_reset = self.playing("observation", "state", "done")
        self.at_step = self.playing("observation", "state", "done", "reward")
        self.mask_of = {i: m for i in self.actions if (m := self._mask_column(i)) is not None}

        flags = (self.addresses[i] for i in self.dones if self.columns[i].key[-1] in FLAGS)
        self._flag_nodes: list[Address] = list(dict.fromkeys((k[:-1], kind) for k, kind in flags))
        self.ends = [i for i in self.dones if self.columns[i].key == ("done",)] or [
            i for i in self.dones if self.columns[i].key[-1] == "done"
        ]
        """The columns that end an episode: the root `done`, or without one, any other."""

        self.rewards = frozenset(self.keys["reward"])
        self.spent = self.rewards | {NEXT, ("_step",), *self.keys["action"]}
        """What the input of a step doesn't pass on to that of the next."""
        self._nobody_done: object = None
        """The latest root `done` that was false throughout. As a rule the next step has it too."""

    # Other schemas of the same env

    @cached_property
    def unnamed(self) -> "Schema":
        """With kinds that go by specs alone."""
        return Schema(self.specs, self.groups, {}) if self.names else self

    @cached_property
    def unbatched(self) -> "Schema":
        """That of the batch's first env."""
        specs = self.specs
        for _ in self.specs.shape:
            specs = take(specs, 0, 0)
        return Schema(specs, self.groups, self.names) if self.specs.shape else self

    def batched(self, batch_size: Shape) -> "Schema":
        """That of a batch of such envs, in which the columns have the same numbers."""
        if not batch_size:
            return self
        return Schema(self.specs.expand(batch_size), self.groups, self.names)

    # Columns

    def playing(self, *roles: str) -> list[int]:
        """The columns of these roles."""
        return self.layout.under([key for role in roles for key in self.keys[role]])

    def names_of(self, columns: Iterable[int]) -> frozenset[str]:
        """The entries of the root and of its groups under which these columns lie."""
        return frozenset(name for i in columns for name in self.columns[i].key[:2])

    def beside(self, column: int, name: str) -> int | None:
        """The column of the same agents that has another last name."""
        kind, key = self.kind_of[column], self.columns[column].key
        return kind.columns.get((*key[len(kind.path) : -1], name))

    # Steps

    def values(self, step: Step, columns: Collection[int]) -> Found:
        """What a step of any form has in these columns, unchecked and not copied."""
        held, addresses = self.form.read(step).columns, self.addresses
        found: Found = {}
        for i in columns:
            if (column := held.get(addresses[i])) is not None:
                found[i] = column
        for address, stack in self._leaf_stacks.items():
            if wanted := stack.numbers.intersection(found):
                found = {i: values for i, values in found.items() if i not in wanted}
                found |= stack.columns_of(held[address], wanted)
        return found

    def get(self, step: Step, column: int) -> Tensor | None:
        """One of `values`, if it is a tensor."""
        values = self.values(step, (column,)).get(column)
        return None if values is None else stacked(values)

    def step(self, found: Mapping[int, Values]) -> Step:
        """A step of just these values, which nobody may change later."""
        columns: Columns = {}
        for i, values in found.items():
            address = self.addresses[i]
            if i in self._lists:
                ndim = self.layout.batch_ndims[i]
                columns[address] = lists_of(values, ndim, self.form.leaves[address])
            else:
                columns[address] = values if type(values) is Tensor else column_of(values)
        for address, stack in self._leaf_stacks.items():
            if address in columns:
                columns[address] = column_of(as_entries(stack.join(found, ())))
        return Step(columns, self.form)

    def write(self, step: Step, found: Mapping[int, Values]) -> Step:
        """The step with these values in their columns."""
        return over(step, self.step(found))

    def with_all_flags(self, result: Step) -> Step:
        """An env's result with the done flags that it lacks: derived from the others, or false."""
        columns, is_complete = dict(result.columns), True
        for path, kind in self._flag_nodes:
            addresses = [((*path, name), kind) for name in FLAGS]
            given = [columns.get(address) for address in addresses]
            if all(flag is None for flag in given):
                is_complete = False
            elif all(flag is None or isinstance(flag, Tensor) for flag in given):
                columns.update(zip(addresses, derived_flags(*given)))
        if not is_complete:
            defaults = self.form.split(self.specs["done"].zero()).columns
            columns |= {address: x for address, x in defaults.items() if address not in columns}
        return result._replace(columns=columns)

    def any_flag(self, step: Step, columns: Sequence[int]) -> Tensor:
        """For each env of the batch, whether any flag in these columns is set."""
        batch, found = self.specs.shape, self.values(step, columns).values()
        flags = [x for values in found for x in members_of(values) if x is not MISSING]
        if not flags:
            return torch.zeros(batch, dtype=torch.bool, device=self.specs.device)
        return torch.cat([flag.reshape(*batch, -1) for flag in flags], -1).bool().any(-1)

    def finished(self, step: Step) -> Tensor | None:
        """Which envs of the batch have ended their episode, or `None` if none has."""
        column = step.columns.get((("done",), 0))
        if column is not None and column is self._nobody_done:
            return None
        root: Tensor | None = step.root("done")
        if root is None:
            ended = self.any_flag(step, self.ends)
            return ended if ended.any() else None
        if root.any():
            return root.reshape(*self.specs.shape, -1).bool().any(-1)
        self._nobody_done = column
        return None

    def ended(self, step: Step, envs: Tensor, flag: str) -> Step:
        """A result in which these envs end, by `flag`: at the root, and for all who still play."""
        changes: dict[int, Tensor] = {}
        for i in self.dones:
            key, kind, reason = self.columns[i].key, self.kind_of[i], self.beside(i, flag)
            if key[-1] != "done" or reason is None:
                continue
            done, given = self.get(step, i), self.get(step, reason)
            if done is None or given is None:
                continue
            ending = widened(kind.rows_of(envs), done)
            if len(key) > 1:
                ending = ending & done.logical_not()
                column = self.beside(i, "present")
                if column is not None and (present := self.get(step, column)) is not None:
                    ending = ending & present.reshape(done.shape)
            changes[i], changes[reason] = done | ending, given | ending
        grouped = [kind for kind in self.kinds if kind.group]
        for kind, name in product(grouped, ("present", "mask")):
            column = kind.flag_column(name)
            if column is not None and (old := self.get(step, column)) is not None:
                changes[column] = old.masked_fill(widened(kind.rows_of(envs), old), False)
        return self.write(step, changes)

    def is_a_result(self, written: Step | None) -> bool:
        """Whether a `"next"` entry is what `step` gave, and not just what a policy wrote there."""
        return written is not None and bool(self.values(written, self.dones))

    def _laid_out_groups(self, whole: Any) -> Iterator[tuple[str, tuple[StackForm, list[Any]]]]:
        """The form, and one agent's spec for each kind, of each group that has its agents' dim."""
        if not isinstance(whole, CompositeSpec):
            return
        axis, ids = whole.ndim, unique_names(self.groups)
        for name, entry in entries_in(whole).items():
            if not is_composite(entry) or entry.ndim <= axis or entry.shape[axis] < 1:
                continue
            root = layout_of(entry).root
            is_lazy = isinstance(root, Stack)
            if root.form.dim != axis if isinstance(root, Stack) else name not in self.groups:
                continue
            stack = as_stack(entry, axis) if isinstance(entry, CompositeSpec) else entry
            kinds, models = kinds_of(stack.kinds), representatives_of(stack)
            if (own := self.names.get(name)) and len(ids[name]) == kinds.count:
                require_alike(own, kinds, ids[name])
                models = [models[kinds.numbers[positions[0]]] for positions in own.values()]
                kinds = kinds_of(tuple(own.values()))
            keys = frozenset(key[0] for key in keys_of(stack))
            yield name, (StackForm(kinds, axis, "tensordicts", keys, True, is_lazy), models)

    def _mask_column(self, action: int) -> int | None:
        key, leaf, _ = self.columns[action]
        if "action" not in key or not takes_mask(leaf):
            return None
        at = key.index("action")
        return self.layout.beside(action, (*key[:at], "action_mask", *key[at + 1 :]))


def default_groups(actions: Any) -> dict[str, list[Hashable]]:
    """The entries of an action spec that have one more batch dim, with positions as ids."""
    return {
        name: list(range(entry.shape[-1]))
        for name, entry in actions.items()
        if is_composite(entry) and entry.ndim == actions.ndim + 1
    }


def _whole(specs: CompositeSpec, groups: Groups) -> Any:
    """All specs as one. A group has its agents' dim there even if only one role's has it."""
    parts = [specs[role] for role in ROLES]
    whole = merged(parts)
    for name in groups:
        if isinstance(whole, CompositeSpec) and name in whole:
            shape = max((part[name].shape for part in parts if name in part), key=len)
            if is_composite(whole[name]) and whole[name].ndim < len(shape):
                with suppress(SpecError):
                    group = CompositeSpec(shape=shape)
                    empty = CompositeSpec({name: group}, shape=whole.shape, device=whole.device)
                    whole = merged([empty, whole])
    return whole
