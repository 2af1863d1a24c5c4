"""The values of a stack, taken apart per kind and put together again, in every form they have."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tensordict import NonTensorData, NonTensorStack, is_non_tensor, is_tensor_collection
from torch import Tensor

from marlspec.data.errors import Code, Place
from marlspec.data.group import are_alike
from marlspec.data.kinds import Kinds
from marlspec.data.ragged import Ragged
from marlspec.data.teams import Values, entries_of, join_team, members_of, split_team, stacked
from marlspec.data.values import MISSING, describe, is_lazy, is_node, is_plain


class SplitError(Exception):
    """A value isn't one of this stack. Whoever knows its place makes a violation of this."""


@dataclass(frozen=True)
class StackForm:
    """How the members of a stack lie in one value.

    Attributes:
        holds: What the members are. Tensors of unlike shapes are uneven, and their value a list.
        names: The entries that any member has, if they are tensordicts.
        is_group: Whether the members are the agents of one of an env's groups.
        is_lazy: If not, tensordicts make a dense one wherever they are alike.
    """

    kinds: Kinds
    dim: int
    holds: Literal["tensordicts", "tensors", "uneven", "objects"]
    names: Collection[str] = ()
    is_group: bool = False
    is_lazy: bool = True

    def places(self, at: Place) -> list[Place]:
        """For each kind, the place of its members."""
        if at.members == ((),):
            return [Place(at.key, at.lead, members) for members in self.kinds.paths]
        return [at.inside(kind) for kind in self.kinds.members]

    def split(
        self, value: Any, lead_ndim: int, names: Collection[str] | None = None
    ) -> Sequence[Values]:
        """Takes one value apart. `names` is as for `split_team`. May raise `SplitError`."""
        kinds, count, axis = self.kinds, self.kinds.count, lead_ndim + self.dim
        members: Sequence[Any] | None = None
        if self.holds == "tensordicts":
            if is_node(value) and len(value.batch_size) > axis:
                if value.batch_size[axis] == count:
                    return split_team(value, kinds, axis, names)
            elif isinstance(value, dict) or (is_node(value) and not is_lazy(value)):
                members = self._split_entries(value, axis)
        elif self.holds != "objects" and isinstance(value, NonTensorData):
            return self.split(value.data, lead_ndim)
        elif _has_dims(value) and value.shape[axis : axis + 1] == (count,):
            if isinstance(value, Tensor):
                return kinds.split(value, axis)
            members = value.unbind(axis)
        elif isinstance(value, Tensor) and value.is_nested and axis == 0:
            members = value.unbind()
        if isinstance(value, list | tuple):
            members = value
        elif members is None and (value is MISSING or self.holds == "objects"):
            members = [value] * count
        if members is None or len(members) != count:
            raise SplitError(f"expected {count} members along dim {axis}, found {describe(value)}")
        return kinds.by_kind(members)

    def _split_entries(self, value: Any, axis: int) -> list[Any]:
        """Splits a dict, or a tensordict without the stack dim, as `td["a", "b"] = x` makes one."""
        tables: list[dict[str, Any]] = [{} for _ in range(self.kinds.count)]
        for name, entry in value.items():
            shares = _unbound(entry, len(tables), axis)
            if shares is None and name in self.names:
                expected = f"expected {len(tables)} members along dim {axis}"
                raise SplitError(f"{expected}, found {describe(entry)} under {name!r}")
            for table, share in zip(tables, shares or ()):
                table[name] = share
        return tables

    def split_each(
        self, values: Values, at: Place, lead_ndim: int, names: Collection[str] | None = None
    ) -> Sequence[Values]:
        """Takes apart the stacks that several members hold, and pools their parts by kind."""
        return split_all(values, at, self.split, lead_ndim, names)

    def unpooled(self, parts: Sequence[Values]) -> Iterable[Sequence[Values]]:
        """The inverse of `pooled`."""
        sizes = [len(kind) for kind in self.kinds.members]
        if len(parts[0]) == sizes[0]:
            return (parts,)
        listed = [list(members_of(part)) for part in parts]
        return (
            [own[i * size : (i + 1) * size] for own, size in zip(listed, sizes)]
            for i in range(len(parts[0]) // sizes[0])
        )

    def join(self, parts: Sequence[Values], lead_ndim: int) -> Any:
        """The inverse of `split`."""
        kinds, axis = self.kinds, lead_ndim + self.dim
        if self.holds == "tensordicts":
            return join_team(parts, kinds, axis, lazy=self.is_lazy)
        if self.holds == "tensors":
            blocks: list[Any] = [stacked(part) for part in parts]
            if all(block is not None for block in blocks) and are_alike(blocks, 0):
                return kinds.join(blocks, axis)
        members = kinds.by_member(map(members_of, parts))
        if self.holds == "objects" and all(map(is_non_tensor, members)):
            return NonTensorStack(*members, stack_dim=axis)
        return members


def split_all(
    values: Values, at: Place, split: Callable[..., Sequence[Values]], *arguments: Any
) -> Sequence[Values]:
    """`split(value, *arguments)` for the value of each member `at` a place, pooled by kind."""
    splits = []
    for i, value in enumerate(members_of(values)):
        try:
            splits.append(split(value, *arguments))
        except SplitError as error:
            raise at.error(i, str(error), Code.SHAPE) from None
    return pooled(splits)


def pooled(splits: Sequence[Sequence[Values]]) -> Sequence[Values]:
    """For each kind, its parts of several stacks, one after another."""
    if len(splits) == 1:
        return splits[0]
    return [[value for part in parts for value in members_of(part)] for parts in zip(*splits)]


def as_entries(stacks: list[Any]) -> list[Any]:
    """Stacks as a tensordict holds them: an uneven one, which is a list, as a single object."""
    return [NonTensorData(stack) if type(stack) is list else stack for stack in stacks]


def _has_dims(leaf: Any) -> bool:
    return is_plain(leaf) or isinstance(leaf, Ragged) or is_non_tensor(leaf)


def _unbound(value: Any, count: int, axis: int) -> Sequence[Any] | None:
    """Each member's share of a tensor or of nested entries, or `None` if a size is off."""
    if (_has_dims(value) or is_tensor_collection(value)) and len(value.shape) > axis:
        return value.unbind(axis) if value.shape[axis] == count else None
    if is_non_tensor(value):
        return [value] * count
    if is_lazy(value) or (entries := entries_of(value)) is None:
        return None
    return by_position({name: _unbound(e, count, axis) for name, e in entries.items()}, count)


def by_position(columns: dict[Any, Any], count: int) -> list[Any] | None:
    """A dict of sequences as a list of dicts; `None` if any of them is."""
    if any(column is None for column in columns.values()):
        return None
    return [{name: column[i] for name, column in columns.items()} for i in range(count)]
