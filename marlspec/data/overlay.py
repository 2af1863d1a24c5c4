"""Combining tensordicts entry by entry, whether their groups are dense or lazy."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from marlspec.data.errors import Key
from marlspec.data.group import Entries
from marlspec.data.group_stack import GroupStack
from marlspec.data.teams import with_agent_dim
from marlspec.data.values import is_lazy, is_node, lazy_stack, table_of, tensordict_of

KeyTree = dict[str, Any]
"""A set of keys as nested dicts, with `True` at the leaves."""


def without(data: Any, keys: frozenset[Key]) -> Any:
    """New tensordicts of the same leaves, less these keys and the nodes that held nothing else."""
    return _without(data, _key_tree(keys))


@lru_cache(maxsize=256)
def _key_tree(keys: Iterable[Key]) -> KeyTree:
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


def _without(node: Any, keys: KeyTree) -> Any:
    def kept(entries: Entries) -> Entries:
        result = {}
        for name, entry in entries.items():
            inner = keys.get(name, {})
            if inner is True:
                continue
            if type(entry) is not Tensor and is_node(entry):
                entry = _without(entry, inner)
                if inner and _is_empty(entry):
                    continue
            result[name] = entry
        return result

    if type(node) is GroupStack:
        return GroupStack.of(node.group.map_entries(kept))
    if is_lazy(node):
        return lazy_stack([_without(member, keys) for member in node.tensordicts], node.stack_dim)
    entries = table_of(node) if type(node) is TensorDict else dict(node.items())
    return tensordict_of(kept(entries), node.batch_size, node.device)


def _is_empty(node: Any) -> bool:
    if type(node) is GroupStack:
        return not any(map(table_of, node.group.tensordicts))
    return type(node) is TensorDict and not table_of(node)


def merge(target: Any, source: Any) -> Any:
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
    for name, value in list(source.items()):
        old = target.get(name, None) if type(value) is not Tensor and is_node(value) else None
        if is_node(old):
            value = merge(old, value)
        if value is not old:
            target.set(name, value)
    return target


def filled_in(data: Any, defaults: Any) -> Any:
    """`data` with the entries of `defaults` that it lacks. It may be changed, and so may they."""
    return merge(data, merge(defaults, data.copy()))
