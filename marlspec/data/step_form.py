"""Between the columns of a step and its tensordict."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data import layout
from marlspec.data.errors import Code, Index, Key, Place, SpecError
from marlspec.data.kinds import Kinds
from marlspec.data.over_time import densified
from marlspec.data.ragged import Ragged, as_lists, dynamic_dims, stack_lists
from marlspec.data.shapes import Shape, concrete, fits
from marlspec.data.stacks import StackForm
from marlspec.data.steps import Address, Column, Columns, Step, copies, copy_of
from marlspec.data.teams import (
    Values,
    by_name,
    from_names,
    join_team,
    members_of,
    one_of,
    split_team,
    stacked,
    with_agent_dim,
)
from marlspec.data.values import describe, is_lazy, is_node, tensordict_of, whole_shape

Table = dict[str, Any]
"""Columns by name, in nested dicts."""


class Holder(NamedTuple):
    """Whoever holds some columns: the root, or the members of one kind in a stack.

    Attributes:
        path: The key of their tensordicts.
        members: Each one's positions in the stacks on the way.
        env_dims: For each of those stacks, the dim of the env's batch that it runs along, if any.
    """

    path: Key
    members: Sequence[Index]
    env_dims: tuple[int | None, ...]


class Stack(NamedTuple):
    """A stack of tensordicts: as a rule a group.

    Attributes:
        dim: Where its members lie in its own batch size.
        is_lazy: If not, its data is dense wherever the members are alike.
        numbers: That of each kind, for addresses.
    """

    kinds: Kinds
    dim: int
    is_lazy: bool
    numbers: tuple[int, ...]


@dataclass(eq=False)
class StepForm:
    """How columns lie in a tensordict. It takes entries that no spec has too, such as a policy's.

    Attributes:
        holders: By their numbers.
        stacks: Outer ones come first.
        groups: The stacks at the root whose members are agents, by name.
        nodes: For each tensordict of the specs, its batch dims beyond the envs'.
        leaves: For each leaf of the specs, its shape beyond the batch dims of its tensordict.
    """

    batch_size: Shape
    device: torch.device | None
    holders: list[Holder] = field(default_factory=lambda: [Holder((), ((),), ())])
    stacks: dict[Address, Stack] = field(default_factory=dict)
    groups: dict[str, Stack] = field(default_factory=dict)
    nodes: dict[Address, Shape] = field(default_factory=dict)
    leaves: dict[Address, Shape] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.is_lazy = ((), 0) in self.stacks
        """Whether the root itself is a stack, of unlike envs."""
        self._envs = [
            tuple(size for dim, size in enumerate(self.batch_size) if dim not in holder.env_dims)
            for holder in self.holders
        ]

    def with_batch_size(self, batch_size: Shape) -> "StepForm":
        """The form of other batch dims. If the envs are unlike, it can only gain last ones."""
        growth = len(batch_size) - len(self.batch_size)
        stacks = {
            address: stack._replace(
                dim=stack.dim + growth * (stack.dim >= self.env_ndim(address[1]))
            )
            for address, stack in self.stacks.items()
        }
        groups = {name: stacks[(name,), 0] for name in self.groups}
        return replace(self, batch_size=tuple(batch_size), stacks=stacks, groups=groups)

    def env_ndim(self, number: int) -> int:
        """How many dims of envs a kind's columns have behind their first."""
        return len(self._envs[number])

    def rows_of(self, envs: Tensor, number: int) -> Tensor:
        """A value for each env, in a shape that broadcasts against a kind's rows."""
        _, members, env_dims = self.holders[number]
        if self.env_ndim(number) == envs.ndim:
            return envs[None]
        rows = []
        for member in members:
            places = dict(zip(env_dims, member))
            rows.append(envs[tuple(places.get(dim, slice(None)) for dim in range(envs.ndim))])
        return torch.stack(rows)

    def read(self, step: Step) -> Step:
        """A step of any form in this one. Only other kinds make that a copy."""
        other = step.form
        if other is self:
            return step
        if (other.stacks, other.batch_size, other.device) != (
            self.stacks,
            self.batch_size,
            self.device,
        ):
            return self.split(step.tensordict(copy=False))
        return Step(step.columns, self, step.next and self.read(step.next))

    def at_root(self, entries: Mapping[str, Tensor]) -> Step:
        """A step of just these entries, which nobody may change later."""
        if self.is_lazy:
            return self.split(tensordict_of(dict(entries), self.batch_size, self.device))
        return Step({((name,), 0): tensor[None] for name, tensor in entries.items()}, self)

    # From a tensordict

    def split(
        self, data: TensorDictBase, before: Step | None = None, names: Collection[str] | None = None
    ) -> Step:
        """A copy of a tensordict as a step.

        Args:
            data: It may be dense where the specs are lazy, or lazy where they aren't.
            before: Flags that are as in this step stay its tensors.
            names: If given, a group's entries with other names may be left out.

        Raises:
            SpecError: If it has another batch size, or a group has another number of agents.
        """
        data = self._fitted(data)
        following = data.get("next", None)
        columns: Columns = {}
        if following is None:
            self._collect_node((), 0, [data], columns, names)
        else:
            self._collect_node((), 0, [data.exclude("next")], columns, names)
        written = None if following is None else self.split(following)
        return Step(copies(columns, before), self, written)

    def _fitted(self, data: TensorDictBase) -> TensorDictBase:
        if not is_node(data):
            raise SpecError(f"expected a tensordict, found {describe(data)}")
        if data.batch_size != self.batch_size:
            data = data.copy()
            try:
                data.batch_size = torch.Size(self.batch_size)
            except RuntimeError:
                raise self._misfit(data) from None
        if self.device is not None and data.device != self.device:
            data = data.to(self.device)
        return data

    def _misfit(self, data: TensorDictBase) -> SpecError:
        batch = tuple(self.batch_size)
        for name, entry in data.items() if type(data) is TensorDict else ():
            if isinstance(entry, Tensor) and entry.shape[: len(batch)] != batch:
                problem = f"expected a shape that starts with {batch}, found {tuple(entry.shape)}"
                return Place((name,)).error(0, problem, Code.SHAPE)
        return SpecError(f"expected data with the env's batch size {batch}, found {describe(data)}")

    def _collect_node(
        self,
        key: Key,
        number: int,
        values: Values,
        columns: Columns,
        names: Collection[str] | None = None,
    ) -> None:
        """Adds the columns of the tensordicts that a kind has under a key."""
        at = Place(key, (), self.holders[number].members)
        stack = self.stacks.get((key, number))
        if stack is not None:
            for kind, part in zip(stack.numbers, self._by_kind(stack, values, at, number, names)):
                self._collect_node(key, kind, part, columns)
            return
        if type(values) is list and not self._has_unlike_envs:
            values = [densified(value) if is_lazy(value) else value for value in values]
        for name, inner in by_name(values, at).items():
            address = (*key, name), number
            if type(inner) is Tensor and -1 not in self.leaves.get(address, ()):
                columns[address] = inner
            elif address in self.leaves:
                columns[address] = self._leaf(address, inner)
            elif (
                address in self.nodes
                or address in self.stacks
                or self._is_plain_node(address, inner)
            ):
                self._collect_node(*address, inner, columns, names)
            else:
                columns[address] = column_of(inner)

    def _by_kind(
        self, stack: Stack, values: Values, at: Place, number: int, names: Collection[str] | None
    ) -> Sequence[Values]:
        """Each kind's part of the stacks that some members hold."""
        kinds, dim = stack.kinds, stack.dim
        nodes = list(members_of(values))
        for i, node in enumerate(nodes):
            if is_lazy(node) and node.stack_dim < dim and not self._has_unlike_envs:
                node = densified(node, dim)
            nodes[i] = with_agent_dim(node, dim, kinds.count)
        first = nodes[0]
        if len(nodes) == 1 and is_node(first) and first.batch_size[dim : dim + 1] == (kinds.count,):
            return split_team(first, kinds, dim, names)
        held = {name for node in nodes if is_node(node) for name in node.keys()}
        return StackForm(kinds, dim, "tensordicts", held).split_each(nodes, at, 0)

    def _is_plain_node(self, address: Address, values: Values) -> bool:
        """Whether these are tensordicts with no more batch dims than the one that holds them."""
        ndim = len(self._batch_at((address[0][:-1], address[1])))
        if isinstance(values, list):
            return all(type(value) is TensorDict and value.ndim <= ndim for value in values)
        return type(values) is TensorDict and values.ndim <= ndim + 1

    def _leaf(self, address: Address, values: Values) -> Column:
        """The column of a leaf of the specs. One with a dynamic dim is a `Ragged`, if it fits."""
        shape = self.leaves[address]
        if -1 not in shape:
            return column_of(values)
        return lists_of(values, len(self._batch_at((address[0][:-1], address[1]))), shape)

    @cached_property
    def _has_unlike_envs(self) -> bool:
        return any(len(envs) < len(self.batch_size) for envs in self._envs)

    def _batch_at(self, address: Address) -> Shape:
        """One member's batch size under a key. A node that no spec has takes its parent's."""
        key, number = address
        while key and (key, number) not in self.nodes:
            key = key[:-1]
        return self._envs[number] + self.nodes.get((key, number), ())

    # To a tensordict

    def join(self, columns: Mapping[Address, Column], *, copy: bool = False) -> TensorDictBase:
        """A tensordict of these columns. Unless it is a `copy`, it may share their memory."""
        tables: dict[int, Table] = {0: {}}
        for (key, number), column in columns.items():
            # A stack copies its tensors as it puts them in place.
            needs_copy = copy and (not number or type(column) is list)
            self._put(tables, key, number, copy_of(column) if needs_copy else column)
        for key, number in self._empty_nodes:
            if number in tables:
                self._put(tables, key, number, None)
        for (key, number), stack in reversed(self.stacks.items()):
            if not key or any([kind in tables for kind in stack.numbers]):  # noqa: C419
                parts = [self._node(tables.get(kind, {}), key, kind) for kind in stack.numbers]
                stacks = self._stacks(stack, parts, number, copy)
                if not key:
                    return stacks[0]
                self._put(tables, key, number, stacks)
        data: TensorDictBase = self._node(tables[0], (), 0)[0]
        return data

    def _put(self, tables: dict[int, Table], key: Key, number: int, values: Values | None) -> None:
        """Puts values under a key; with `None`, only makes sure that a node is there."""
        table = tables.setdefault(number, {})
        start = len(self.holders[number].path)
        for name in key[start:] if values is None else key[start:-1]:
            if type(table.get(name)) is not dict:
                table[name] = {}
            table = table[name]
        if values is not None:
            table[key[-1]] = values

    def _node(self, table: Table, key: Key, number: int) -> Values:
        for name, inner in table.items():
            if type(inner) is dict:
                table[name] = self._node(inner, (*key, name), number)
        shape = self._batch_at((key, number))
        if not number:
            return [one_of(table, shape, self.device)]
        return from_names(table, len(self.holders[number].members), shape, self.device)

    def _stacks(self, stack: Stack, parts: list[Values], number: int, copy: bool) -> list[Any]:
        """The stack that each member of a kind holds."""
        each = (
            StackForm(stack.kinds, stack.dim, "tensordicts").unpooled(parts) if number else [parts]
        )
        return [
            join_team(own, stack.kinds, stack.dim, lazy=stack.is_lazy, copy=copy) for own in each
        ]

    @cached_property
    def _empty_nodes(self) -> list[Address]:
        """The tensordicts of the specs that hold nothing, and so leave no trace in columns."""
        inner = (*self.nodes, *self.stacks, *self.leaves)
        parents = {(key[:-1], number) for key, number in inner}
        return [
            (key, number)
            for key, number in self.nodes
            if (key, number) not in parents and key != self.holders[number].path
        ]


def column_of(values: Values) -> Column:
    """Values as a tensor if they are alike, and otherwise as objects."""
    tensor = stacked(values)
    return list(members_of(values)) if tensor is None else tensor


def lists_of(values: Values, ndim: int, shape: Shape) -> Column:
    """Values as a `Ragged` of elements with this shape; as they are if they don't fit it.

    Each member's value has `ndim` batch dims.
    """

    def fitted(value: Any, ndim: int) -> Tensor | None:
        if not isinstance(value, Tensor):
            return None
        if type(value) is not Ragged and value.shape[ndim:] == (0,) and shape[0] == -1:
            # An empty list can't say what shape its items would have.
            return value.reshape((*value.shape, *concrete(shape[1:])))
        return value if fits(whole_shape(value)[ndim:], shape) else None

    if not isinstance(values, list):
        block = fitted(values, ndim + 1)
        return (
            column_of(values) if block is None else as_lists(block, ndim + 1, dynamic_dims(shape))
        )
    each: list[Any] = [fitted(value, ndim) for value in values]
    if any(value is None for value in each) or len({value.dtype for value in each}) > 1:
        return column_of(values)
    return stack_lists(each, ndim, dynamic_dims(shape))


def step_form_of(
    tree: layout.Layout[Any], batch_size: Shape, device: torch.device | None
) -> tuple[StepForm, list[Address], dict[Address, layout.Stack]]:
    """The form of an env's data.

    Returns:
        The form; the address of each of the layout's columns; and the stacks of leaves, each of
        which is a single column of a step, by their addresses.
    """
    form = StepForm(batch_size, device)
    addresses: dict[int, Address] = {}
    leaf_stacks: dict[Address, layout.Stack] = {}

    def visit(node: layout.Node, number: int, ndim: int) -> None:
        _, _, env_dims = form.holders[number]
        kept = [dim for dim in range(len(batch_size)) if dim not in env_dims]
        if isinstance(node, int):
            key, leaf, _ = tree.columns[node]
            addresses[node] = key, number
            form.leaves[key, number] = () if leaf.dtype is None else tuple(leaf.shape[ndim:])
        elif isinstance(node, layout.Record):
            form.nodes[node.at.key, number] = tuple(node.fixed_shape[len(kept) :])
            for inner in node.entries.values():
                visit(inner, number, len(node.fixed_shape))
        elif node.form.holds != "tensordicts":
            addresses.update(dict.fromkeys(node.numbers, (node.at.key, number)))
            form.leaves[node.at.key, number], leaf_stacks[node.at.key, number] = (), node
        else:
            key, dim, first = node.at.key, node.form.dim, len(form.holders)
            env_dim = kept[dim] if dim < len(kept) else None
            for place in node.form.places(node.at):
                form.holders.append(Holder(key, place.members, (*env_dims, env_dim)))
            numbers = tuple(range(first, len(form.holders)))
            form.stacks[key, number] = Stack(node.form.kinds, dim, node.form.is_lazy, numbers)
            if node.form.is_group:
                form.groups[key[0]] = form.stacks[key, number]
            for part, kind in zip(node.parts, numbers):
                visit(part, kind, 0)

    visit(tree.root, 0, 0)
    return replace(form), [addresses[i] for i in range(len(tree.columns))], leaf_stacks
