"""Between the columns of a step and its tensordict."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data import layout
from marlspec.data.errors import Code, Index, Key, Place, SpecError
from marlspec.data.group_stack import GroupStack
from marlspec.data.kinds import Kinds, one_kind
from marlspec.data.over_time import densified
from marlspec.data.ragged import Ragged, as_lists, dynamic_dims, stack_lists
from marlspec.data.shapes import Shape, concrete, fits
from marlspec.data.stacks import StackForm
from marlspec.data.steps import Address, Column, Columns, Step, copy_of
from marlspec.data.teams import (
    TeamJoiner,
    Values,
    by_name,
    from_names,
    join_team,
    members_first,
    members_of,
    one_of,
    split_entry,
    split_team,
    stacked,
    with_agent_dim,
)
from marlspec.data.values import describe, is_lazy, is_node, table_of, tensordict_of, whole_shape

_FLAG_BYTES = 2**20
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


_ROOT = Stack(one_kind(1), 0, False, (0,))
"""The root, as a group of one."""


class _Flag(NamedTuple):
    """A bool leaf of all agents of a group, and the same as each kind's column."""

    whole: Tensor
    columns: Sequence[Tensor]


@dataclass
class _GroupJoiner(TeamJoiner):
    """Most of a group's leaves are flags that seldom change, so the latest of each is kept."""

    flags: dict[Key, _Flag]

    def shared_leaf(self, entries: Sequence[Any], key: Key) -> Any:
        flag = self.flags.get(key)
        if flag is not None and all(map(operator.is_, entries, flag.columns)):
            return flag.whole.clone()
        leaf = super().shared_leaf(entries, key)
        if _is_flag(leaf):
            self.flags[key] = _Flag(leaf.clone(), entries)
        return leaf


def _is_flag(leaf: Any) -> bool:
    """Whether it is worth keeping. A tensor of inference mode would break a later `backward`."""
    is_small = type(leaf) is Tensor and leaf.dtype is torch.bool and leaf.nbytes <= _FLAG_BYTES
    return is_small and leaf.is_cpu and not torch.is_inference_mode_enabled()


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
        self._flags: dict[Key, _Flag] = {}
        self._depths = [len(holder.path) for holder in self.holders]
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
        is_same_batch = other.batch_size == self.batch_size and other.device == self.device
        if not is_same_batch or other.stacks != self.stacks:
            return self.split(step.tensordict(copy=False))
        return Step(step.columns, self, step.next and self.read(step.next))

    def at_root(self, entries: Mapping[str, Tensor]) -> Step:
        """A step of just these entries, which nobody may change later."""
        if self.is_lazy:
            return self.split(tensordict_of(dict(entries), self.batch_size, self.device))
        return Step({((name,), 0): tensor[None] for name, tensor in entries.items()}, self)

    # From a tensordict

    def split(self, data: TensorDictBase, names: Collection[str] | None = None) -> Step:
        """A copy of a tensordict as a step. A flag that is as it last was stays the same tensor.

        Args:
            data: It may be dense where the specs are lazy, or lazy where they aren't.
            names: If given, entries of the root and of a group that have others may be left out.

        Raises:
            SpecError: If it has another batch size, or a group has another number of agents.
        """
        data = self._fitted(data)
        columns: Columns = {}
        if self.is_lazy:
            self._collect((), 0, [data.exclude("next")], columns)
        else:
            for name, values in self._by_name([data], Place()).items():
                if name != "next" and (names is None or name in names):
                    self._collect((name,), 0, values, columns, names)
        following = (
            table_of(data).get("next") if type(data) is TensorDict else data.get("next", None)
        )
        return Step(columns, self, None if following is None else self.split(following))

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

    def _collect(
        self,
        key: Key,
        number: int,
        values: Values,
        columns: Columns,
        names: Collection[str] | None = None,
    ) -> None:
        """Adds copies of the columns that a kind has under a key."""
        address = key, number
        if address in self.stacks:
            self._collect_stacks(key, number, values, columns, names)
        elif address in self.leaves:
            columns[address] = self._leaf(address, values)
        elif address in self.nodes or self._is_plain_node(address, values):
            self._collect_entries(key, number, values, columns)
        else:
            columns[address] = copy_of(column_of(values))

    def _collect_entries(self, key: Key, number: int, values: Values, columns: Columns) -> None:
        at = Place(key, (), self.holders[number].members)
        for name, inner in self._by_name(values, at).items():
            self._collect((*key, name), number, inner, columns)

    def _by_name(self, values: Values, at: Place) -> dict[str, Values]:
        if type(values) is list and not self._has_unlike_envs:
            values = [densified(value) if is_lazy(value) else value for value in values]
        return by_name(values, at)

    def _collect_stacks(
        self, key: Key, number: int, values: Values, columns: Columns, names: Collection[str] | None
    ) -> None:
        """`_collect` for the stack that each member of a kind holds."""
        stack = self.stacks[key, number]
        kinds, dim = stack.kinds, stack.dim
        nodes = list(members_of(values))
        for i, node in enumerate(nodes):
            if is_lazy(node) and node.stack_dim < dim and not self._has_unlike_envs:
                node = densified(node, dim)
            nodes[i] = with_agent_dim(node, dim, kinds.count)
        if not number and is_node(nodes[0]) and nodes[0].shape[dim : dim + 1] == (kinds.count,):
            self._collect_group(key, stack, nodes[0], columns, names)
            return
        held = {name for node in nodes if is_node(node) for name in node.keys()}
        at = Place(key, (), self.holders[number].members)
        parts = StackForm(kinds, dim, "tensordicts", held).split_each(nodes, at, 0)
        for kind, part in zip(stack.numbers, parts):
            self._collect(key, kind, part, columns)

    def _collect_group(
        self,
        key: Key,
        stack: Stack,
        node: TensorDictBase,
        columns: Columns,
        names: Collection[str] | None = None,
    ) -> None:
        """`_collect` for a tensordict with all agents of a group.

        A tensor that they share is copied once for all kinds. The rest goes kind by kind.
        """
        kinds, dim = stack.kinds, stack.dim
        if type(node) is GroupStack and node.stack_dim == dim and node.group.kinds is kinds:
            shared, parts = node.group.shared, node.group.parts
        elif type(node) is TensorDict:
            shared, parts = node, []
        else:
            for kind, part in zip(stack.numbers, split_team(node, kinds, dim, names)):
                self._collect(key, kind, part, columns)
            return
        for name, entry in table_of(shared).items():
            if names is not None and name not in names:
                continue
            inner = (*key, name)
            if type(entry) is Tensor and inner not in self._not_tensors and not entry.is_nested:
                for kind, column in zip(stack.numbers, self._shared_columns(inner, entry, stack)):
                    columns[inner, kind] = column
            elif is_node(entry) and entry.ndim == node.ndim and inner not in self._not_nodes:
                self._collect_group(inner, stack, entry, columns)
            else:
                for kind, share in zip(stack.numbers, split_entry(entry, kinds, dim)):
                    self._collect(inner, kind, share, columns)
        for kind, part in zip(stack.numbers, parts):
            for name, entry in table_of(part).items():
                if names is None or name in names:
                    self._collect((*key, name), kind, members_first(entry, dim), columns)

    def _shared_columns(self, key: Key, leaf: Tensor, stack: Stack) -> Sequence[Tensor]:
        flag = self._flags.get(key)
        if flag is not None and _is_flag(leaf) and torch.equal(leaf, flag.whole):
            return flag.columns
        whole = leaf.clone()
        columns = stack.kinds.split(whole, stack.dim)
        if _is_flag(whole):
            self._flags[key] = _Flag(whole, columns)
        return columns

    @cached_property
    def _not_tensors(self) -> frozenset[Key]:
        """The keys under which the specs have something else than a plain tensor for any kind."""
        lists = (address for address, shape in self.leaves.items() if -1 in shape)
        return frozenset(key for key, _ in (*lists, *self.nodes, *self.stacks))

    @cached_property
    def _not_nodes(self) -> frozenset[Key]:
        return frozenset(key for key, _ in (*self.leaves, *self.stacks))

    def _is_plain_node(self, address: Address, values: Values) -> bool:
        """Whether these are tensordicts with no more batch dims than the one that holds them."""
        ndim = len(self._batch_at((address[0][:-1], address[1])))
        if isinstance(values, list):
            return all(type(value) is TensorDict and value.ndim <= ndim for value in values)
        return type(values) is TensorDict and values.ndim <= ndim + 1

    def _leaf(self, address: Address, values: Values) -> Column:
        """A copy of the column of a leaf of the specs. With a dynamic dim it is a `Ragged`."""
        key, number = address
        shape = self.leaves[address]
        if -1 in shape:
            return copy_of(lists_of(values, len(self._batch_at((key[:-1], number))), shape))
        if not number and type(values[0]) is Tensor and not values[0].is_nested:
            return self._shared_columns(key, values[0][None], _ROOT)[0]
        return copy_of(values if type(values) is Tensor else column_of(values))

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
        has_objects = False
        for (key, number), column in columns.items():
            if not number or type(column) is list:
                # A stack copies its tensors as it puts them in place.
                column = copy_of(column) if copy else column
                has_objects = has_objects or type(column) is list
            if number in tables and len(key) == self._depths[number] + 1:
                tables[number][key[-1]] = column
            else:
                self._put(tables, key, number, column)
        for key, number in self._empty_nodes:
            if number in tables:
                self._put(tables, key, number, None)
        for (key, number), stack in reversed(self.stacks.items()):
            if not key or any([kind in tables for kind in stack.numbers]):  # noqa: C419
                own = [tables.get(kind, {}) for kind in stack.numbers]
                if self._has_only_plain_groups and not has_objects:
                    joiner = _GroupJoiner(
                        stack.kinds, stack.dim, 0, stack.is_lazy, copy, self._flags
                    )
                    stacks = [joiner.of_tables(own, key, self.batch_size, self.device)]
                else:
                    parts = [
                        self._node(table, key, kind) for table, kind in zip(own, stack.numbers)
                    ]
                    stacks = self._stacks(stack, parts, number, copy)
                if not key:
                    return stacks[0]
                self._put(tables, key, number, stacks)
        data: TensorDictBase = members_of(self._node(tables[0], (), 0))[0]
        return data

    def _put(self, tables: dict[int, Table], key: Key, number: int, values: Values | None) -> None:
        """Puts values under a key; with `None`, only makes sure that a node is there."""
        table = tables.get(number)
        if table is None:
            table = tables[number] = {}
        for name in key[self._depths[number] : None if values is None else -1]:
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
        kinds, dim = stack.kinds, stack.dim
        each = StackForm(kinds, dim, "tensordicts").unpooled(parts) if number else [parts]
        return [join_team(own, kinds, dim, lazy=stack.is_lazy, copy=copy) for own in each]

    @cached_property
    def _has_only_plain_groups(self) -> bool:
        """Whether no tensordict in a stack has batch dims beyond the envs' and the agents'."""
        has_further_dims = any(number and shape for (_, number), shape in self.nodes.items())
        return len(self.stacks) == len(self.groups) and not has_further_dims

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
        if block is None:
            return column_of(values)
        return as_lists(block, ndim + 1, dynamic_dims(shape))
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
