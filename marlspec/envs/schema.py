"""What follows from an env's five specs, worked out once."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Values, stacked
from marlspec.data.errors import Code, Key, SpecError
from marlspec.data.kinds import kinds_of
from marlspec.data.layout import Column, Found, GroupForm, Node, Record, Stack
from marlspec.data.shapes import Shape
from marlspec.data.steps import NEXT, Address, Columns, Group, Step, StepForm, over, widened
from marlspec.data.values import MISSING, describe
from marlspec.envs.agents import Groups, KindNames, require_alike, unique_names
from marlspec.envs.flags import FLAGS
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
from marlspec.specs.leaves.base import Leaf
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

        self.form = _form_of(self)
        self.addresses: list[Address | None] = [
            None if self.form.is_loose(column.key) else (column.key, self.kind_of[i].number)
            for i, column in enumerate(self.columns)
        ]
        """Where each column is in a step; `None` for one that is in its extras."""

        self.actions = self.playing("action")
        self.states = self.playing("state")
        self.dones = self.playing("done")
        self.at_reset = self.playing("observation", "state", "done")
        self.at_step = self.playing("observation", "state", "done", "reward")
        self.mask_of = {i: m for i in self.actions if (m := self._mask_column(i)) is not None}

        flags = [key for key in self.keys["done"] if key[-1] in FLAGS]
        self.flag_nodes = list(dict.fromkeys(key[:-1] for key in flags))
        self.ends = [i for i in self.dones if self.columns[i].key == ("done",)] or [
            i for i in self.dones if self.columns[i].key[-1] == "done"
        ]
        """The columns that end an episode: the root `done`, or without one, any other."""

        self.rewards = frozenset(self.keys["reward"])
        self.spent = self.rewards | {NEXT, ("_step",), *self.keys["action"]}
        """What the input of a step doesn't pass on to that of the next."""
        self._nobody_done: Tensor | None = None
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

    def beside(self, column: int, name: str) -> int | None:
        """The column of the same agents that has another last name."""
        kind, key = self.kind_of[column], self.columns[column].key
        return kind.columns.get((*key[len(kind.path) : -1], name))

    # Steps

    def values(self, step: Step, columns: Collection[int]) -> Found:
        """What any step has in these columns, unchecked and not copied."""
        if step.form is not None:
            step = self.form.read(step)
        tensors: Mapping[Address | None, Tensor] = step.columns  # type: ignore[assignment]
        found: Found = {}
        for i in columns:
            if (tensor := tensors.get(self.addresses[i])) is not None:
                found[i] = tensor
        if step.extras is not None and len(found) < len(columns):
            return self.layout.split(step.extras, wanted=set(columns) - found.keys()) | found
        return found

    def get(self, step: Step, column: int) -> Tensor | None:
        """One of `values`, if it is a tensor."""
        values = self.values(step, (column,)).get(column)
        return None if values is None else stacked(values)

    def step(self, found: Mapping[int, Values]) -> Step:
        """A step of just these values, which nobody may change later."""
        columns: Columns = {}
        loose: Found = {}
        for i, values in found.items():
            address, tensor = self.addresses[i], stacked(values)
            if address is not None and tensor is not None:
                columns[address] = tensor
            else:
                loose[i] = values
        return Step(columns, self.layout.join(loose) if loose else None, self.form)

    def write(self, step: Step, found: Mapping[int, Values]) -> Step:
        """The step with these values in their columns."""
        return over(step, self.step(found))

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

    def _laid_out_groups(self, whole: Any) -> Iterator[tuple[str, tuple[GroupForm, list[Any]]]]:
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
            yield name, (GroupForm(kinds, axis, "tensordicts", keys, is_lazy), models)

    def _mask_column(self, action: int) -> int | None:
        key, leaf, _ = self.columns[action]
        if "action" not in key or not takes_mask(leaf):
            return None
        at = key.index("action")
        return self.layout.beside(action, (*key[:at], "action_mask", *key[at + 1 :]))


def checked_block(values: Values, column: Column[Leaf]) -> Tensor:
    """A column's values as one tensor. Any other shape is refused, as it might broadcast."""
    block, shape = stacked(values), tuple(column.leaf.shape)
    if block is not None and block.shape[1:] == shape:
        return block
    each = members_of(values)
    for i, value in enumerate(each):
        if not isinstance(value, Tensor) or value.shape != shape:
            found = "it missing" if value is MISSING else describe(value)
            problem = f"expected a tensor of shape {shape}, found {found}"
            raise column.at().error(i, problem, Code.SHAPE)
    return torch.stack([value.to(column.leaf.device, column.leaf.dtype) for value in each])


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


def _form_of(schema: Schema) -> StepForm:
    """Tensors of a fixed shape are columns, at the root and in the groups. All else is loose."""
    ndim = schema.specs.ndim
    groups: dict[str, Group] = {}
    further: dict[Address, Shape] = {}
    loose: set[Key] = set()

    def visit(node: Node, kind: int, outer: Shape) -> None:
        if isinstance(node, int):
            key, leaf, _ = schema.columns[node]
            if leaf.dtype is None or leaf.is_dynamic:
                loose.add(key)
        elif isinstance(node, Record):
            key = node.at.key
            if len(node.shape) > len(outer):
                further[key, kind] = tuple(node.shape[ndim:])
            if key and not node.entries and not (len(key) == 1 and key[0] in groups):
                loose.add(key)
            for inner in node.entries.values():
                visit(inner, kind, node.shape)
        elif isinstance(node.form, GroupForm):
            groups[node.at.key[0]] = Group(node.form.kinds, node.form.is_lazy)
            for number, part in enumerate(node.parts):
                visit(part, number, outer)
        else:
            loose.add(node.at.key)

    visit(schema.layout.root, 0, schema.specs.shape)
    batch_size, device = tuple(schema.specs.shape), schema.specs.device
    return StepForm(batch_size, device, groups, further, frozenset(loose))
