"""The data of a step as columns, which is how the parts of this package hand it to each other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data import overlay as tensordicts
from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Block, Values
from marlspec.data.errors import Key, Place
from marlspec.data.kinds import Kinds
from marlspec.data.overlay import KeyTree, copied, key_tree, overlay, parts_of
from marlspec.data.shapes import Shape
from marlspec.data.teams import by_name, gathered, join_group, split_team
from marlspec.data.values import is_lazy, is_node

Address = tuple[Key, int]
"""A key from the root, and the number of a kind in its group. Outside the groups that is 0."""
Columns = dict[Address, Tensor]
"""Tensors of shape `(agents, *envs, ...)`. Outside the groups there is one agent."""
Keys = frozenset[Key]

NEXT: Key = ("next",)
NO_KEYS: Keys = frozenset()


class Step(NamedTuple):
    """The input or the result of a step. Nothing in it is ever written in place.

    What user code gave is the exception: it stays that code's tensordict, all in `extras` and with
    no `form`, until a part of ours needs the columns. So neighbouring user parts share it.

    Attributes:
        extras: The entries that are no tensor for each agent of a kind: texts, dynamic shapes,
            and whatever doesn't fit the form.
        next: What a policy wrote under `"next"`.
    """

    columns: Columns
    extras: TensorDictBase | None = None
    form: "StepForm | None" = None
    next: "Step | None" = None

    @staticmethod
    def of(data: TensorDictBase) -> "Step":
        """A tensordict of user code's, as it is."""
        return Step({}, data)

    def tensordict(self, *, copy: bool = True) -> TensorDictBase:
        """The data for user code, which may write into it. Only a step's last use needs no copy."""
        if self.form is None:
            assert self.extras is not None
            return self.extras
        columns = _copies(self.columns) if copy else self.columns
        data = self.form.join(columns)
        if self.extras is not None:
            data = overlay(copied(self.extras) if copy else self.extras, data)
        if self.next is not None:
            data.set("next", self.next.tensordict(copy=copy))
        return data

    def written(self) -> "Step | None":
        """What is under `"next"`."""
        if self.form is not None:
            return self.next
        data = self.tensordict().get("next", None)
        return None if data is None else Step.of(data)

    def root(self, name: str) -> Any:
        """An entry at the root, or `None`."""
        column = self.columns.get(((name,), 0))
        if column is not None:
            return column[0]
        return None if self.extras is None else self.extras.get(name, None)

    def keys(self) -> set[Key]:
        """Those of all leaves, whichever agents have them."""
        loose = () if self.extras is None else _leaf_keys(self.extras, ())
        return {key for key, _ in self.columns}.union(loose)

    def without(self, keys: Keys) -> "Step":
        """The step less the leaves under these keys, and with `NEXT`, less what is there."""
        columns = {address: x for address, x in self.columns.items() if address[0] not in keys}
        extras = None if self.extras is None else overlay(self.extras, None, _tree(keys))
        return Step(columns, extras, self.form, None if NEXT in keys else self.next)

    def detached(self) -> "Step":
        columns = {a: x.detach() if x.requires_grad else x for a, x in self.columns.items()}
        extras = None if self.extras is None else self.extras.detach()
        return Step(columns, extras, self.form, self.next and self.next.detached())


class Group(NamedTuple):
    kinds: Kinds
    is_lazy: bool


@dataclass(frozen=True)
class StepForm:
    """How columns lie in a tensordict. It names no leaves, so it takes a policy's entries too.

    Attributes:
        further: The batch dims that a nested tensordict has beyond the envs' and the agents'.
        loose: The keys that stay in `extras` whatever they hold; `()` for all.
    """

    batch_size: Shape
    device: torch.device | None
    groups: Mapping[str, Group]
    further: Mapping[Address, Shape]
    loose: Keys

    def with_batch_size(self, batch_size: Shape) -> "StepForm":
        return replace(self, batch_size=tuple(batch_size))

    def is_loose(self, key: Key) -> bool:
        return _overlaps(key, self.loose)

    def read(self, step: Step, before: Step | None = None) -> Step:
        """Any step in this form. `before` is as for `split`."""
        if step.form is self or step.form == self:
            return step
        return self.split(step.tensordict(), before)

    def step(self, found: Mapping[Address, Values]) -> Step:
        """A step of just these values, which nobody may change later."""
        columns: Columns = {}
        loose: dict[Address, Values] = {}
        for address, values in found.items():
            if isinstance(values, Tensor) and not (self.loose and self.is_loose(address[0])):
                columns[address] = values
            else:
                loose[address] = values
        return Step(columns, self.join(loose) if loose else None, self)

    def at_root(self, entries: Mapping[str, Tensor]) -> Step:
        """A step of just these entries."""
        return self.step({((name,), 0): tensor[None] for name, tensor in entries.items()})

    def split(self, data: TensorDictBase, before: Step | None = None) -> Step:
        """A copy of a tensordict as a step. Flags that are as in `before` stay its tensors."""
        if self.device is not None and data.device != self.device:
            data = data.to(self.device)
        columns: Columns = {}
        loose: set[Key] = set()
        if () in self.loose or data.batch_size != self.batch_size:
            loose.add(())
        else:
            self._collect_root(data, columns, loose)
        extras = None
        if loose:
            columns = {a: x for a, x in columns.items() if not _overlaps(a[0], loose)}
            extras = copied(overlay(data, None, key_tree([NEXT, *(key for key, _ in columns)])))
        following = data.get("next", None)
        written = None if following is None else self.split(following)
        return Step(_copies(columns, before), extras, self, written)

    def join(self, columns: Mapping[Address, Values]) -> TensorDictBase:
        """A tensordict that holds these very values, where their memory allows it."""
        root, groups = self.blocks(columns)
        for name, parts in groups.items():
            kinds, lazy = self.groups[name]
            root.entries[name] = [join_group(parts, kinds, len(self.batch_size), lazy=lazy)]
        data: TensorDictBase = members_of(root)[0]
        return data

    def blocks(self, columns: Mapping[Address, Values]) -> tuple[Block, dict[str, list[Block]]]:
        """The entries outside the groups, and a block for each kind of each group that has any."""
        shape, device = self.batch_size, self.device
        root = Block({}, 1, shape, device)
        groups: dict[str, list[Block]] = {}
        for (key, kind), values in columns.items():
            group = self.groups.get(key[0])
            if group is None:
                self._put(root, key, 0, kind, values)
                continue
            if key[0] not in groups:
                own = self._shape_at((key[:1], kind), shape)
                groups[key[0]] = [Block({}, len(ids), own, device) for ids in group.kinds.members]
            if len(key) == 2:
                groups[key[0]][kind].entries[key[1]] = values
            else:
                self._put(groups[key[0]][kind], key, 1, kind, values)
        return root, groups

    def _put(self, block: Block, key: Key, start: int, kind: int, values: Values) -> None:
        for depth in range(start, len(key) - 1):
            if key[depth] not in block.entries:
                inner = block.entries[key[depth]] = block.like({})
                inner.shape = self._shape_at((key[: depth + 1], kind), block.shape)
            block = block.entries[key[depth]]
        block.entries[key[-1]] = values

    def _shape_at(self, address: Address, outer: Shape) -> Shape:
        further = self.further.get(address)
        return outer if further is None else (*self.batch_size, *further)

    def _collect_root(self, data: TensorDictBase, columns: Columns, loose: set[Key]) -> None:
        for name, values in by_name([data], Place()).items():
            if name == "next":
                continue
            parts = self._by_kind(members_of(values)[0], name) if name in self.groups else [values]
            if parts is None:
                loose.add((name,))
            for kind, part in enumerate(parts or ()):
                self._collect(((name,), kind), part, self.batch_size, columns, loose)

    def _by_kind(self, node: Any, name: str) -> Sequence[Values] | None:
        """Each kind's part of a group; `None` if it is no such group."""
        kinds, axis = self.groups[name].kinds, len(self.batch_size)
        if not is_node(node):
            return None
        if node.ndim == axis and not is_lazy(node):
            # A dict, or `td["agents", "x"] = x`, makes a tensordict without the agents' dim.
            node = node.copy()
            try:
                node.batch_size = (*self.batch_size, kinds.count)
            except RuntimeError:
                return None
        if node.batch_size[axis : axis + 1] != (kinds.count,):
            return None
        return split_team(node, kinds, axis)

    def _collect(
        self, address: Address, values: Values, shape: Shape, columns: Columns, loose: set[Key]
    ) -> None:
        """Sorts the values of some members, whose batch size is `shape`, into columns and loose."""
        key, kind = address
        if key in self.loose:
            loose.add(key)
            return
        if type(values) is list:
            values = gathered(values)
        if isinstance(values, Tensor) and values.shape[1 : len(shape) + 1] == shape:
            columns[address] = values
            return
        shape = self._shape_at(address, shape)
        if type(values) is not Block or len(values.shape) > len(shape):
            loose.add(key)
            return
        if not values.entries and not self._is_group(key):
            loose.add(key)
        is_plain = values.shape == shape and not self.loose
        for name, inner in values.entries.items():
            if is_plain and type(inner) is Tensor:
                columns[(*key, name), kind] = inner
            else:
                self._collect(((*key, name), kind), inner, shape, columns, loose)

    def _is_group(self, key: Key) -> bool:
        return len(key) == 1 and key[0] in self.groups


def over(old: Step, new: Step, not_old: Keys = NO_KEYS, not_new: Keys = NO_KEYS) -> Step:
    """The entries of `new` over those of `old`, each less some keys."""
    form = new.form or old.form
    if form is None:
        return Step.of(overlay(old.extras, new.extras, _tree(not_old), _tree(not_new)))
    old = form.read(old.without(not_old) if not_old else old)
    new = form.read(new.without(not_new) if not_new else new)
    extras = None
    if old.extras is not None or new.extras is not None:
        if _hold_a_key_in_two_ways(old, new):
            return form.split(overlay(old.tensordict(), new.tensordict()))
        extras = overlay(old.extras, new.extras)
    written = over(old.next, new.next) if old.next and new.next else old.next or new.next
    return Step(old.columns | new.columns, extras, form, written)


def where(envs: Tensor, new: Step, old: Step) -> Step:
    """`new` in these envs of the batch, and elsewhere `old`, as far as that has the entries."""
    form = new.form
    if form is None:
        return Step.of(tensordicts.where(envs, new.tensordict(), old.tensordict()))
    old = form.read(old)
    if _hold_a_key_in_two_ways(old, new):
        return form.split(tensordicts.where(envs, new.tensordict(), old.tensordict()))
    columns, rows = dict(new.columns), envs[None]
    for address, tensor in new.columns.items():
        other = old.columns.get(address, tensor)
        if other is not tensor and other.shape == tensor.shape:
            columns[address] = tensor.where(widened(rows, tensor).to(tensor.device), other)
    extras = None if new.extras is None else tensordicts.where(envs, new.extras, old.extras)
    return Step(columns, extras, form)


def widened(flags: Tensor, like: Tensor) -> Tensor:
    """Flags with a dim of size 1 for each further dim of `like`."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


def _copies(columns: Columns, before: Step | None = None) -> Columns:
    """Contiguous copies. Most columns are flags, so one kernel copies all of one shape.

    If all flags of a shape are as in `before`, that step's tensors serve as their copies.
    """
    copies = dict(columns)
    flags: dict[torch.Size, list[Address]] = {}
    for address, tensor in columns.items():
        if tensor.dtype is torch.bool and tensor.is_cpu:
            flags.setdefault(tensor.shape, []).append(address)
        else:
            copies[address] = tensor.clone() if tensor.is_contiguous() else tensor.contiguous()
    for shape, addresses in flags.items():
        whole = torch.cat([columns[address] for address in addresses]).contiguous()
        parts = None if before is None else _equal_flags(before, addresses, shape, whole)
        if parts is None:
            parts = whole.unsafe_split_with_sizes([shape[0]] * len(addresses))
        copies.update(zip(addresses, parts))
    return copies


def _equal_flags(
    step: Step, addresses: list[Address], shape: torch.Size, whole: Tensor
) -> Sequence[Tensor] | None:
    """The step's flags at these addresses, if each has this shape and joined they equal `whole`."""
    flags = []
    for address in addresses:
        flag = step.columns.get(address)
        if flag is None or flag.dtype is not torch.bool or flag.shape != shape or not flag.is_cpu:
            return None
        flags.append(flag)
    return flags if torch.equal(torch.cat(flags), whole) else None


@lru_cache(maxsize=256)
def _tree(keys: Keys) -> KeyTree:
    return key_tree(keys)


def _overlaps(key: Key, others: Keys | set[Key]) -> bool:
    """Whether `key` is one of `others`, lies under one, or has one under it."""
    return any(key[: len(other)] == other[: len(key)] for other in others)


def _hold_a_key_in_two_ways(a: Step, b: Step) -> bool:
    """Whether one has in its columns what the other has in its extras."""
    for first, second in (a, b), (b, a):
        if first.extras is not None and second.columns:
            loose = set(_leaf_keys(first.extras, ()))
            if any(key in loose for key, _ in second.columns):
                return True
    return False


def _leaf_keys(value: Any, key: Key) -> Iterator[Key]:
    if is_lazy(value):
        for part in parts_of(value):
            yield from _leaf_keys(part, key)
    elif type(value) is Block or is_node(value):
        for name, inner in value.items():
            yield from _leaf_keys(inner, (*key, name))
    else:
        yield key
