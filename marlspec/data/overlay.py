"""Combining tensordicts entry by entry, whether their groups are dense or lazy."""

from functools import lru_cache
from itertools import repeat
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.group import Entries, Group
from marlspec.data.group_stack import GroupStack
from marlspec.data.steps import Keys
from marlspec.data.teams import with_agent_dim
from marlspec.data.values import is_lazy, is_node, lazy_stack, table_of, tensordict_of

KeyTree = dict[str, Any]
"""A set of keys as nested dicts, with `True` at the leaves."""


def overlay(
    old: TensorDictBase, new: TensorDictBase, not_old: Keys, not_new: Keys
) -> TensorDictBase:
    """New tensordicts with the leaves of `new` over those of `old`, each less some keys.

    A node that held nothing but such keys is left out too.
    """
    return _overlay(old, new, _key_tree(not_old), _key_tree(not_new))


def without(data: TensorDictBase, keys: Keys) -> TensorDictBase:
    """`overlay` with nothing new."""
    return _overlay(data, None, _key_tree(keys), {})


@lru_cache(maxsize=256)
def _key_tree(keys: Keys) -> KeyTree:
    tree: KeyTree = {}
    for *path, name in keys:
        node = tree
        for part in path:
            if node.get(part) is True:
                break
            node = node.setdefault(part, {})
        else:
            node[name] = True
    return tree


def _overlay(old: Any, new: Any, not_old: KeyTree, not_new: KeyTree) -> TensorDictBase:
    """Either may be `None`."""
    first = new if old is None else old
    last = old if new is None else new
    if type(first) is type(last) is TensorDict and first.batch_size == last.batch_size:
        below, above = ({} if node is None else table_of(node) for node in (old, new))
        return tensordict_of(_entries(below, above, not_old, not_new), last.batch_size, last.device)
    if type(first) is type(last) is GroupStack and first.batch_size == last.batch_size:
        group = last.group
        if group.can_stand_over(first.group):
            olds, news = (
                repeat({}) if x is None else map(table_of, x.group.tensordicts) for x in (old, new)
            )
            shared, *rest = (_entries(a, b, not_old, not_new) for a, b in zip(olds, news))
            dense = tensordict_of(shared, last.batch_size, last.device)
            return GroupStack.of(Group.of(group.kinds, group.dim, dense, rest, group.orders))
    if old is not None and new is not None:
        return merge(_overlay(old, None, not_old, {}), _overlay(None, new, {}, not_new))
    keys = not_old if new is None else not_new
    if is_lazy(last):
        return lazy_stack([_overlay(td, None, keys, {}) for td in last.tensordicts], last.stack_dim)
    return _overlay(last.to_tensordict(), None, keys, {})


def _entries(old: Entries, new: Entries, not_old: KeyTree, not_new: KeyTree) -> Entries:
    old, new = _without(old, not_old), _without(new, not_new)
    entries = old | new
    for name, entry in list(entries.items()):
        if type(entry) is not Tensor and is_node(entry):
            below = old.get(name)
            keys = _inside(not_old, name), _inside(not_new, name)
            entries[name] = node = _overlay(below if is_node(below) else None, new.get(name), *keys)
            if any(keys) and _is_empty(node):
                del entries[name]
    return entries


def _inside(keys: KeyTree, name: str) -> KeyTree:
    inner = keys.get(name)
    return inner if isinstance(inner, dict) else {}


def _without(entries: Entries, keys: KeyTree) -> Entries:
    if keys and not keys.keys().isdisjoint(entries):
        return {name: entry for name, entry in entries.items() if keys.get(name) is not True}
    return entries


def _is_empty(node: TensorDictBase) -> bool:
    if type(node) is GroupStack:
        return not any(map(table_of, node.group.tensordicts))
    return type(node) is TensorDict and not table_of(node)


def merge(target: TensorDictBase, source: TensorDictBase) -> TensorDictBase:
    """Writes `source` into `target`, and adopts the nested tensordicts that `target` lacks.

    Returns `target`, or a lazy form of it if it is dense and `source` is lazy.
    """
    if is_lazy(source) and not is_lazy(target):
        dim = source.stack_dim
        members = with_agent_dim(target, dim, source.batch_size[dim]).unbind(dim)
        target = GroupStack(*members, stack_dim=dim)
    if is_lazy(target):
        if type(target) is type(source) is GroupStack and target.can_merge(source):
            target.merge(source.group)
        else:
            target.update(source)
        return target
    entries: list[tuple[Any, Any]] = list(source.items())
    for name, value in entries:
        old: Any = target.get(name, None) if type(value) is not Tensor and is_node(value) else None
        if is_node(old):
            value = merge(old, value)
        if value is not old:
            target.set(name, value)
    return target


def filled_in(data: TensorDictBase, defaults: TensorDictBase) -> TensorDictBase:
    """`data` with the entries of `defaults` that it lacks. It may be changed, and so may they."""
    return merge(data, merge(defaults, data.copy()))
