"""The lazy stack in front of a group.

A parent calls private hooks on its children, so overriding public methods would not be enough.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Self

import torch
from tensordict import (
    LazyStackedTensorDict,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    is_tensor_collection,
)
from tensordict._pytree import _register_lazy_td_node
from tensordict.base import (
    _NESTED_TENSORS_AS_LISTS,
    _NESTED_TENSORS_AS_LISTS_NONTENSOR,
    BEST_ATTEMPT_INPLACE,
    NO_DEFAULT,
    _register_tensor_class,
)
from tensordict.utils import _compact_body, _compact_render, _unravel_key_to_tuple
from torch import Tensor

from marlspec.data.errors import SpecError, plural, show_some
from marlspec.data.group import Entries, Group, are_alike, form_of, joined
from marlspec.data.group_dims import DimOperations
from marlspec.data.group_files import FileOperations
from marlspec.data.kinds import Kinds, crossed, one_kind, sorted_by
from marlspec.data.members import Members, are_like_nodes, is_parameter
from marlspec.data.shapes import Shape, spliced
from marlspec.data.values import (
    MISSING,
    is_node,
    named,
    names_of,
    show_form,
    table_of,
    tensordict_like,
    tensordict_of,
)

Plain: Any = LazyStackedTensorDict
_BY_MEMBER = (_NESTED_TENSORS_AS_LISTS, _NESTED_TENSORS_AS_LISTS_NONTENSOR)
"""The `is_leaf`s with which tensordict asks for each member's leaves, to pair them with others."""
_MEMBERS_SHOWN = 16
_WAY_OUT = "use ByKind, which gives dense data with every key, or index an agent first"


class UnevenKeyError(SpecError, KeyError):
    """An entry was read for all agents at once, though they don't all have it in one form."""

    __str__ = SpecError.__str__


class GroupStack(DimOperations, FileOperations):
    """A `LazyStackedTensorDict` whose data is a `Group`.

    An operation on keys or on other dims than the agents' is that operation on each of the group's
    tensordicts. Whatever isn't overridden here goes member by member, and is slow but right, since
    the members are views. `keys()` lists what any agent has, so what goes by keys can't drop one.
    """

    _group: Group
    _members: Members | None = None
    _is_locked = _hook_out = _hook_in = None
    # For these tensordict means a stack that holds the very tensordicts that it is given.
    lazy_stack, _new_lazy_unsafe = Plain.lazy_stack, Plain._new_lazy_unsafe

    def __new__(cls, *members: Any, **options: Any) -> Any:
        """tensordict makes a result as `type(self)(*members)`. Not all members fit a group."""
        if are_like_nodes(members) and not any(map(_has_parameters, members)):
            return object.__new__(cls)
        return Plain(*members, **options)

    def __init__(self, *members: TensorDict, **options: Any) -> None:
        super().__init__(*(member.copy() for member in members), **options)

    @staticmethod
    def of(group: Group) -> "GroupStack":
        stack = object.__new__(GroupStack)
        stack._group, stack.stack_dim = group, group.dim
        stack._batch_size = group.shared.batch_size
        return stack

    @staticmethod
    def of_dense(dense: TensorDict, kinds: Kinds, dim: int) -> "GroupStack":
        """A stack that shares all leaves of a tensordict, which has the agents along `dim`."""
        entries = {name: _as_shared(entry, kinds, dim) for name, entry in table_of(dense).items()}
        return GroupStack.of(Group.of(kinds, dim, tensordict_like(dense, entries)))

    @staticmethod
    def _grouped(data: Any) -> Any:
        return grouped(data)

    @property
    def group(self) -> Group:
        """The data, with whatever has been changed in a member."""
        if self._members is not None and self._members.held:
            self._members.take_in(self._nested)
        return self._group

    # Members

    @property
    def tensordicts(self) -> Sequence[TensorDict]:
        return self._views().all()

    @tensordicts.setter
    def tensordicts(self, members: Sequence[TensorDict]) -> None:
        first, dim, count = members[0], self.stack_dim, len(members)
        names = names_of(first)
        shape = spliced(first.batch_size, dim, dim, (count,))
        empty = tensordict_of({}, shape, first.device, names and [*names[:dim], None, *names[dim:]])
        self._group, self._members = Group.of(one_kind(count), dim, empty), None
        self._batch_size = empty.batch_size
        for position, member in enumerate(members):
            self._views().adopt(position, member, is_new=True)
        orders = [list(table_of(member)) for member in members]
        self._group.orders = [orders[kind[0]] for kind in self.group.kinds.members]

    def _views(self) -> Members:
        if self._members is None:
            self._members = Members(self._group)
        return self._members

    def _nested(self, nodes: list[TensorDict]) -> "GroupStack":
        nested = object.__new__(GroupStack)
        nested.stack_dim = self.stack_dim
        nested.tensordicts = nodes
        nested._td_dim_name = self._td_dim_name
        return nested

    def _all_tensordicts(self) -> list[TensorDict]:
        """The group's, and the members that someone holds."""
        return [*self.group.tensordicts, *self._views().held.values()]

    def _show(self, *names: str) -> None:
        if self._members is not None and self._members.held:
            self._members.show(names)

    def as_plain(self) -> LazyStackedTensorDict:
        """tensordict's own lazy stack, of these very members."""
        return Plain(*self.tensordicts, stack_dim=self.stack_dim, stack_dim_name=self._td_dim_name)  # type: ignore[no-any-return]

    def insert(self, index: int, tensordict: TensorDictBase) -> None:
        plain = self.as_plain()
        plain.insert(index, tensordict)
        if not are_like_nodes(plain.tensordicts):
            raise SpecError("expected an ordinary tensordict with the other members' batch size")
        self.tensordicts, self._td_dim_name = plain.tensordicts, plain._td_dim_name

    def extend(self, tensordicts: Any) -> None:
        is_stack = isinstance(tensordicts, TensorDictBase)
        for member in tensordicts.unbind(self.stack_dim) if is_stack else tensordicts:
            self.append(member)

    # Device, names and locks, which all the group's tensordicts agree on

    @property
    def device(self) -> torch.device | None:
        return self._group.shared.device

    def _set_device(self, device: torch.device | None) -> Self:
        for tensordict in self._all_tensordicts():
            tensordict._set_device(device)
        return self

    def clear_device_(self) -> Self:
        for tensordict in self._all_tensordicts():
            tensordict.clear_device_()
        return self

    @Plain.names.getter  # type: ignore[untyped-decorator]
    def names(self) -> list[str | None]:
        return list(self._group.shared.names)

    def _has_names(self) -> bool:
        return names_of(self._group.shared) is not None

    def _set_names(self, names: Any) -> None:
        for tensordict in self.group.tensordicts:
            tensordict._set_names(names)
        own = self.names
        del own[self.stack_dim]
        for member in self._views().held.values():
            member._set_names(named(own))

    def _erase_names(self) -> None:
        self._set_names(None)

    @property
    def _td_dim_name(self) -> str | None:
        return self._group.shared.names[self.stack_dim]  # type: ignore[no-any-return]

    @_td_dim_name.setter
    def _td_dim_name(self, name: str | None) -> None:
        names = self.names
        if names[self.stack_dim] != name:
            names[self.stack_dim] = name
            self._set_names(named(names))

    @Plain.is_locked.getter  # type: ignore[untyped-decorator]
    def is_locked(self) -> bool:
        return self._group.shared.is_locked

    @property
    def _lock_parents_weakrefs(self) -> list[Any]:
        return [ref for ref in self._group.shared._lock_parents_weakrefs if ref() is not self]

    def _propagate_lock(self, parents: Any = None, *, is_compiling: bool) -> None:
        # The plain class passes a lock on to whatever it has as its `tensordicts`.
        self._is_locked = True
        parents = None if is_compiling else [*(parents or ()), weakref.ref(self)]
        for tensordict in self._all_tensordicts():
            tensordict._propagate_lock(parents, is_compiling=is_compiling)

    def _propagate_unlock(self) -> list[Any]:
        self._is_locked = None
        self._erase_cache()
        return [node for td in self._all_tensordicts() for node in (*td._propagate_unlock(), td)]

    @property
    def _is_shared(self) -> bool:
        return self._group.shared._is_shared

    @property
    def _is_memmap(self) -> bool:
        return self._group.shared._is_memmap

    def is_shared(self) -> bool:
        return self._is_shared

    def is_memmap(self) -> bool:
        return self._is_memmap

    @property
    def _has_non_tensor(self) -> bool:
        return any(tensordict._has_non_tensor for tensordict in self.group.tensordicts)

    @property
    def _reads_return_copies(self) -> bool:
        return False

    def _storage_is_read_only(self) -> bool:
        return False

    # Reading

    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: Any = None,
        *,
        sort: bool = False,
    ) -> Any:
        holder = self.as_plain() if is_leaf in _BY_MEMBER else self._stand_in()
        return holder.keys(include_nested, leaves_only, is_leaf, sort=sort)

    def _stand_in(self) -> TensorDict:
        """A tensordict with some agents' entry under each key that any has."""
        group = self.group
        entries = _union([table_of(tensordict) for tensordict in group.tensordicts])
        return tensordict_of({name: entries[name] for name in group.all_names()}, ())

    def _key_list(self) -> list[str]:
        return self.group.all_names()

    def _maybe_get_list(self, key: str) -> Any:
        """A parent's view of keys only looks at what class an entry has."""
        return _union([table_of(tensordict) for tensordict in self.group.tensordicts]).get(key)

    def entry_class(self, key: Any) -> Any:
        found = self._stand_in().entry_class(key)
        return Plain if found in (TensorDict, GroupStack) else found

    def _get_str(self, key: str, default: Any = NO_DEFAULT, **options: Any) -> Any:
        group = self.group
        if options and self._is_everyones(key):
            return self.as_plain()._get_str(key, default, **options)
        if key in table_of(group.shared):
            return table_of(group.shared)[key]
        entries = group.by_kind(key)
        if all(entry is MISSING for entry in entries):
            return self._default_get(key, default)
        if are_alike(entries, group.dim):  # As after a cast to one dtype.
            if self.is_locked:
                return joined(entries, group.kinds, group.dim, group.dim)
            group.divide(key, entries)
            self._show(key)
            return table_of(group.shared)[key]
        if all(entry is MISSING or type(entry) is TensorDict for entry in entries):
            return self._node_of_some(entries)
        if all(is_tensor_collection(entry) and not is_non_tensor(entry) for entry in entries):
            return self.as_plain()._get_str(key, default)
        raise _uneven(key, entries, group)

    def _node_of_some(self, nodes: Sequence[Any]) -> "GroupStack":
        """A nested node that some agents lack, who get an empty one. It takes no new entries."""
        group, shared = self._group, tensordict_like(self, {})
        rest = [{} if node is MISSING else table_of(node.copy()) for node in nodes]
        return GroupStack.of(Group.of(group.kinds, group.dim, shared, rest)).lock_()  # type: ignore[no-any-return]

    def _plain_leaf(self, key: Any) -> Any:
        """A lazy stack of groups prints an entry by this, which must not fail for any key."""
        entries = [x for x in self.group.by_kind(key) if isinstance(x, Tensor)]
        if entries and not self._is_everyones(key):
            return torch.Size([-1]), entries
        return super()._plain_leaf(key)

    def _is_everyones(self, key: str) -> bool:
        entries = self._group.by_kind(key)
        return key in table_of(self._group.shared) or all(x is not MISSING for x in entries)

    @property
    def requires_grad(self) -> bool:
        return any(tensordict.requires_grad for tensordict in self.group.tensordicts)

    def _to_tensordict(self, *, retain_none: Any) -> Any:
        return TensorDictBase._to_tensordict(self, retain_none=retain_none)

    def _cast_reduction(self, **how: Any) -> Any:
        if not how["further_reduce"]:
            return self.to_tensordict()._cast_reduction(**how)
        return super()._cast_reduction(**how)

    def __repr__(self) -> str:
        header = [f"batch_size=[{','.join(map(str, self.batch_size))}]"]
        if self.device is not None:
            header.append(f"device={self.device}")
        start = f"{type(self).__name__}({', '.join(header)}, stack_dim={self.stack_dim}, fields="
        kinds = []
        for members in finest_kinds(self, self.stack_dim).members:
            label = f"{plural('member', len(members))} {show_some(members, _MEMBERS_SHOWN)}"
            kinds.append((label, ("", _compact_body(self._views().get(members[0])))))
        return f"{start}{_compact_render(('', kinds), '', len(start), 1)})"

    # Writing

    def _set_str(self, key: str, value: Any, *, inplace: Any, validated: bool, **how: Any) -> Any:
        group = self.group
        if not (validated or isinstance(value, list)):
            value, validated = self._validate_value(value, key=key), True
        if inplace is BEST_ATTEMPT_INPLACE and not self._is_everyones(key):
            inplace = False
        if inplace is not False and key in table_of(group.shared) and validated:
            group.shared._set_str(key, value, inplace=inplace, validated=True, **how)
        elif inplace is False and validated and not self.is_locked and _can_share(value, group.dim):
            group.share(key, _as_shared(value, group.kinds, group.dim))
            self._show(key)
        else:
            super()._set_str(key, value, inplace=inplace, validated=validated, **how)
        return self

    def _set_tuple(self, key: Any, value: Any, **how: Any) -> Any:
        if len(key) == 1:
            return self._set_str(key[0], value, **how)
        if key[0] not in self._key_list() and how["inplace"] is not True:
            nested = tensordict_like(self, {})._set_tuple(key[1:], value, **how)
            return self._set_str(key[0], nested, inplace=False, validated=True)
        held = table_of(self._group.shared).get(key[0])
        if type(held) is not GroupStack or held.batch_size != self.batch_size:
            return super()._set_tuple(key, value, **how)
        held._set_tuple(key[1:], value, **how)
        return self

    def _update_entries(self, source: Any, **how: Any) -> Any:
        is_usual = how["keys_to_update"] is None and how["is_leaf"].__name__ == "_is_leaf_nontensor"
        other = self._group_of(source, self.batch_size, self.stack_dim) if is_usual else None
        if other is None or self.is_locked:
            return super()._update_entries(source, **how)
        if how["inplace"]:
            return self if self._assign(..., other) else super()._update_entries(source, **how)
        self.merge(other.map(TensorDict.clone) if how["clone"] else other)
        return self

    def can_merge(self, other: "GroupStack") -> bool:
        is_alike = other.batch_size == self.batch_size and other.stack_dim == self.stack_dim
        return is_alike and not self.is_locked

    def merge(self, other: Group) -> None:
        """`update` from a group of the same batch size, without tensordict's checks."""
        group = self.group
        if self.device is not None and other.shared.device != self.device:
            other = other.map(lambda tensordict: tensordict.to(self.device))
        for name in dict.fromkeys(chain.from_iterable(map(table_of, other.tensordicts))):
            old, new = table_of(group.shared).get(name), table_of(other.shared).get(name)
            if new is None:
                self._merge_parts(name, other)
            elif isinstance(new, Tensor) or is_non_tensor(new):
                group.share(name, new)
                self._show(name)
            elif type(old) is type(new) is GroupStack and old.can_merge(new):
                old.merge(new.group)
            elif type(old) is GroupStack:
                old.update(new)
            elif any(map(is_tensor_collection, group.by_kind(name))):
                self._merge_members(name, other)
            else:
                self.set(name, new)

    def _merge_parts(self, name: str, other: Group) -> None:
        group, entries = self._group, other.by_kind(name)
        are_tensors = all(isinstance(x, Tensor) or x is MISSING for x in entries)
        has_gaps = any(entry is MISSING for entry in entries)
        is_partly_replaced = has_gaps and name in table_of(group.shared)
        if other.kinds is not group.kinds or not are_tensors or is_partly_replaced:
            self._merge_members(name, other)
            return
        if has_gaps:
            pairs = zip(group.by_kind(name), entries)
            entries = [old if new is MISSING else new for old, new in pairs]
        group.divide(name, entries)
        self._show(name)

    def _merge_members(self, name: str, other: Group) -> None:
        source = GroupStack.of(other)._select(name)
        for member, own in zip(self.tensordicts, source.tensordicts):
            member.update(own)
        self._views().take_in(self._nested)

    def _group_of(self, data: Any, shape: Shape, dim: int) -> Group | None:
        """Data of this batch size as a group along `dim`, if that takes no copy."""
        if type(data) is TensorDict and data.batch_size == shape and _can_share(data, dim):
            data = GroupStack.of_dense(data, self._group.kinds, dim)
        if type(data) is GroupStack and data.batch_size == shape and data.stack_dim == dim:
            return data.group
        return None

    def _setitem_index(self, index: Any, value: Any) -> None:
        if isinstance(value, int | float):
            value = torch.full_like(self[index], value)
        if not self._assign_at(index, value):
            super()._setitem_index(index, value)

    def _set_at_str(self, key: str, value: Any, index: Any, **how: Any) -> Any:
        if not isinstance(value, int | float):
            return super()._set_at_str(key, value, index, **how)
        self._select(key)[index] = value
        return self

    def _update_at_(self, source: Any, index: Any, **how: Any) -> Any:
        # Here an ellipsis reaches over a leaf's own dims too.
        has_gap = type(index) is tuple and any(item is Ellipsis for item in index[:-1])
        if how["keys_to_update"] is None and not has_gap and self._assign_at(index, source):
            return self
        return super()._update_at_(source, index, **how)

    def _assign(self, index: Any, other: Group) -> bool:
        """Copies a group into this one's memory, if that has its keys in the same tensordicts."""
        group = self.group
        pairs = [(group.shared, other.shared)]
        if any(map(table_of, other.parts)):
            if other.kinds is not group.kinds:
                return False
            pairs += zip(group.parts, other.parts)
        if not all(_has_room(target, source) for target, source in pairs):
            return False
        for target, source in pairs:
            if table_of(source):
                target[index] = source
        return True

    def _del(self, key: Any) -> None:
        holders = [td for td in self.group.tensordicts if key and key in td.keys(True)]
        if not holders:
            self._stand_in().del_(key)  # For tensordict's error.
        for tensordict in holders:
            tensordict.del_(key)
        self._show(key[0])

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for tensordict in self.group.tensordicts:
            tensordict.requires_grad_(requires_grad)
        self._show(*self._key_list())
        return self

    def _detach_(self) -> None:
        self._take_entries(self.group.map(TensorDict.detach))

    def _take_entries(self, other: Group) -> Self:
        """Takes the entries of a group of the same kinds in place of its own."""
        names = self._key_list()
        for mine, theirs in zip(self._group.tensordicts, other.tensordicts):
            entries = dict(table_of(theirs))
            table_of(mine).clear()
            table_of(mine).update(entries)
        self._show(*names)
        return self

    # Operations on keys and on leaves

    def _select(self, *keys: Any, inplace: bool = False, strict: bool = False, **_: Any) -> Any:
        if strict:
            self._stand_in().select(*keys)  # For tensordict's error.
        result = self._narrowed(lambda x: x._select(*keys, strict=False, inplace=inplace), inplace)
        if not inplace:  # tensordict lists the keys in the order in which they were selected.
            order = [name for key in keys for name in _unravel_key_to_tuple(key)[:1]]
            result._group.orders = [order] * len(result._group.parts)
        return result

    def _exclude(self, *keys: Any, inplace: bool = False, **_: Any) -> Any:
        return self._narrowed(lambda td: td._exclude(*keys, inplace=inplace), inplace)

    def _narrowed(self, narrow: Callable[[Any], Any], inplace: bool) -> "GroupStack":
        names = self._key_list() if inplace else []
        result = GroupStack.of(self.group.map(narrow))
        self._show(*names)
        return self if inplace else result

    def _clone(self, recurse: bool = True) -> "GroupStack":
        def copy_of(entry: Any) -> Any:
            if recurse:
                return entry.clone()
            return entry if isinstance(entry, Tensor) else entry.copy()

        def clone(node: TensorDict) -> TensorDict:
            return tensordict_like(node, {name: copy_of(x) for name, x in table_of(node).items()})

        group = self.group
        return GroupStack.of(group.holding(map(clone, group.tensordicts)))

    def _apply_nest(self, fn: Any, *others: Any, **how: Any) -> Any:
        """A user's function sees one agent's leaf. tensordict's own conversions see all at once."""
        sees_keys = how.get("named") or how.get("call_on_nested")
        by_member = sees_keys or how.get("is_leaf") in _BY_MEMBER
        renames = how.get("names", NO_DEFAULT) is not NO_DEFAULT
        reshapes = renames or how.get("batch_size") is not None
        if how.get("is_leaf") is _NESTED_TENSORS_AS_LISTS_NONTENSOR and how.get("out") is None:
            # `consolidate` gives each member views of one storage, which a copy would leave.
            return _as_it_lies(self.as_plain()._apply_nest(fn, *others, **how))
        if others or by_member or reshapes or not how.get("checked") or how.get("out") is not None:
            return super()._apply_nest(fn, *others, **how)
        group = self.group
        results = [tensordict._apply_nest(fn, **how) for tensordict in group.tensordicts]
        if how.get("inplace"):
            self._show(*self._key_list())
            return self
        if all(result is None for result in results):
            return None
        device = next(result.device for result in results if result is not None)
        tables = [{} if result is None else table_of(result) for result in results]
        shared = tensordict_of(tables[0], self.batch_size, device, names_of(self))
        return GroupStack.of(Group.of(group.kinds, group.dim, shared, tables[1:], group.orders))

    def _flatten_keys_outplace(self, separator: str, is_leaf: Any) -> Any:
        return grouped(super()._flatten_keys_outplace(separator, is_leaf))

    def _where(self, *args: Any, **how: Any) -> Any:
        return grouped(super()._where(*args, **how))

    def _masked_fill(self, *args: Any, **how: Any) -> Any:
        return grouped(super()._masked_fill(*args, **how))

    def _compare(self, *args: Any, **how: Any) -> Any:
        return grouped(super()._compare(*args, **how))


def grouped(data: Any) -> Any:
    """A copy of a plain lazy stack as a group, if its members fit one. All else stays as it is."""
    if type(data) is not Plain or not data.tensordicts:
        return data
    return GroupStack(*data.tensordicts, stack_dim=data.stack_dim, stack_dim_name=data._td_dim_name)


def finest_kinds(node: TensorDictBase, axis: int) -> Kinds:
    """A group's kinds, with those of the groups in it. Other lazy stacks part all agents."""
    if type(node) is GroupStack and node.stack_dim == axis:
        kinds, shared = node.group.kinds, node.group.shared
    elif type(node) is TensorDict:
        kinds, shared = one_kind(node.batch_size[axis]), node
    else:
        return sorted_by(range(node.batch_size[axis]))
    for entry in filter(is_node, table_of(shared).values()):
        kinds = crossed(kinds, finest_kinds(entry, axis))
    return kinds


def _as_it_lies(stack: Any) -> Any:
    """A plain lazy stack as a group without a copy: each member is a kind, and shares no leaf."""
    if type(stack) is not Plain or not are_like_nodes(stack.tensordicts):
        return stack
    dim, members = stack.stack_dim, stack.tensordicts
    shared = tensordict_of({}, stack.batch_size, stack.device, named(stack.names))
    rest = [table_of(member.unsqueeze(dim)) for member in members]
    for name in members[0].keys():
        if are_like_nodes(member.get(name, None) for member in members):
            table_of(shared)[name] = _as_it_lies(stack.get(name))
    rest = [{n: x for n, x in own.items() if n not in table_of(shared)} for own in rest]
    orders = [list(member.keys()) for member in members]
    return GroupStack.of(Group.of(sorted_by(range(len(members))), dim, shared, rest, orders))


def _has_parameters(node: TensorDict) -> bool:
    nested = (entry for entry in table_of(node).values() if type(entry) is TensorDict)
    return any(map(is_parameter, table_of(node).values())) or any(map(_has_parameters, nested))


def _can_share(entry: Any, dim: int) -> bool:
    """Whether an entry with all agents along `dim` can be held as it is."""
    if type(entry) is TensorDict:
        return all(_can_share(inner, dim) for inner in table_of(entry).values())
    if type(entry) is GroupStack:
        return bool(entry.stack_dim == dim)
    return isinstance(form_of(entry), tuple)


def _as_shared(entry: Any, kinds: Kinds, dim: int) -> Any:
    return GroupStack.of_dense(entry, kinds, dim) if type(entry) is TensorDict else entry


def _has_room(target: TensorDict, source: TensorDict) -> bool:
    """Whether an assignment finds a tensor or a nested group to copy each entry into."""
    held = table_of(target)
    for name, entry in table_of(source).items():
        if type(entry) is TensorDict:
            if type(held.get(name)) is not TensorDict or not _has_room(held[name], entry):
                return False
        elif type(entry) is GroupStack:
            if type(held.get(name)) is not GroupStack:
                return False
        elif not (isinstance(entry, Tensor) and isinstance(held.get(name), Tensor)):
            return False
    return True


def _union(tables: Sequence[Entries]) -> Entries:
    """The first entry under each key, and for nested nodes, one with the keys of all."""
    entries: Entries = {}
    for table in tables:
        for name, entry in table.items():
            old = entries.setdefault(name, entry)
            if old is not entry and type(old) is type(entry) is TensorDict:
                entries[name] = tensordict_of(_union([table_of(old), table_of(entry)]), ())
    return entries


def _uneven(key: str, entries: Sequence[Any], group: Group) -> UnevenKeyError:
    owners = [i for i, kind in enumerate(group.kinds.numbers) if entries[kind] is not MISSING]
    if len(owners) < group.kinds.count:
        problem = f"is exclusive to {plural('member', len(owners))} {show_some(owners)}"
    else:
        forms = dict.fromkeys(show_form(entry, range(group.shared.ndim)) for entry in entries)
        problem = f"is uneven: the agents have {' and '.join(forms)}"
    return UnevenKeyError(f"key {key!r} {problem}, so it is no single tensor: {_WAY_OUT}")


# tensordict prints this name.
GroupStack.__name__ = Plain.__name__
_register_lazy_td_node(GroupStack)
_register_tensor_class(GroupStack)
