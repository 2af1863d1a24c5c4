"""Combining two tensordicts entry by entry, whether their groups are dense or lazy."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_non_tensor
from torch import Tensor

from marlspec.data import editing
from marlspec.data.block_stack import BlockStack, tensordict_of, whole_blocks
from marlspec.data.blocks import Block
from marlspec.data.errors import Key
from marlspec.data.values import is_lazy, is_node, unwrap_objects, wrap_objects

KeyTree = dict[str, Any]
"""A set of keys as nested dicts, with `True` at the leaves."""
_NO_KEYS: KeyTree = {}


def key_tree(keys: Iterable[Key]) -> KeyTree:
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


def parts_of(stack: Any) -> Sequence[Any]:
    """What holds the entries of a lazy stack: its blocks, or else its members."""
    parts: Sequence[Any] = getattr(stack, "blocks", None) or stack.tensordicts
    return parts


def aligned(lazy: Any, *nodes: Any) -> tuple[list[Any], Callable[..., Any]]:
    """The matching parts of some tensordicts, cut as `lazy` is, and how to stack such parts."""
    dim, blocks = lazy.stack_dim, getattr(lazy, "blocks", None)
    if blocks is not None:
        kinds = lazy.kinds
        found = [[None] * len(blocks) if n is None else whole_blocks(n, kinds, dim) for n in nodes]
        if None not in found and all(n is None or n.batch_size == lazy.batch_size for n in nodes):
            return found, lambda parts, dim=dim: BlockStack.of(kinds, parts, dim)
    count = lazy.batch_size[dim]
    members = [[None] * count if n is None else _batched_like(n, lazy).unbind(dim) for n in nodes]
    return members, lambda parts, dim=dim: BlockStack(*parts, stack_dim=dim)


def _is_nested(value: Any) -> bool:
    return type(value) is Block or is_node(value)


def _like(node: Any, entries: dict[str, Any]) -> Any:
    if type(node) is Block:
        return Block(entries, node.count, node.shape, node.device)
    return tensordict_of(entries, node.batch_size, node.device)


def _batched_like(data: Any, other: Any) -> Any:
    """`data` with the batch dims of `other`, which `td["agents", "x"] = x` leaves out."""
    if data.batch_dims >= other.batch_dims:
        return data
    data = data.copy()
    data.batch_size = other.batch_size
    return data


def overlay(old: Any, new: Any, not_old: KeyTree = _NO_KEYS, not_new: KeyTree = _NO_KEYS) -> Any:
    """Fresh tensordicts with the entries of `new` over those of `old`. Either may be `None`."""
    if type(old if new is None else new) is not Block and (is_lazy(new) or is_lazy(old)):
        (olds, news), stack = aligned(new if is_lazy(new) else old, old, new)
        return stack([overlay(a, b, not_old, not_new) for a, b in zip(olds, news)])
    olds, news = _without(old, not_old), _without(new, not_new)
    entries = olds | news
    for name, value in [item for item in entries.items() if type(item[1]) is not Tensor]:
        if type(value) is Block or is_node(value):
            before, trees = olds.get(name), (_inside(not_old, name), _inside(not_new, name))
            entries[name] = node = overlay(
                before if _is_nested(before) else None, news.get(name), *trees
            )
            if any(trees) and not is_lazy(node) and not list(node.keys()):
                del entries[name]
    if old is None or new is None or (old.shape == new.shape and old.device == new.device):
        return _like(old if new is None else new, entries)
    # One of them lacks batch dims or a device, so its entries must be checked.
    result = _like(old if len(old.shape) > len(new.shape) else new, {})
    for name, value in entries.items():
        result.set(name, value)
    return result


def _without(data: Any, keys: KeyTree) -> dict[str, Any]:
    if data is None:
        return {}
    entries = data.entries if type(data) is Block else dict(data.items())
    for name, inner in keys.items():
        if inner is True and name in entries:
            entries = entries.copy()
            del entries[name]
    return entries


def _inside(keys: KeyTree, name: str) -> KeyTree:
    inner = keys.get(name)
    return inner if isinstance(inner, dict) else _NO_KEYS


def merge(target: Any, source: Any, *, overwrite: bool = True) -> Any:
    """Writes `source` into `target`, and adopts the nested tensordicts that `target` lacks.

    Returns `target`, or a lazy form of it if it is dense and `source` is lazy.
    """
    if type(target) is not Block and (is_lazy(target) or is_lazy(source)):
        lazy = target if is_lazy(target) else source
        (targets, sources), stack = aligned(lazy, target, source)
        if type(targets[0]) is Block and not all(map(editing.can_update, targets, sources)):
            targets, sources = (td.unbind(lazy.stack_dim) for td in (target, source))
            stack = lambda parts: BlockStack(*parts, stack_dim=lazy.stack_dim)  # noqa: E731
        parts = [merge(a, b, overwrite=overwrite) for a, b in zip(targets, sources, strict=True)]
        if lazy is not target:
            return stack(parts)
        if type(parts[0]) is not Block:
            target.tensordicts[:] = parts
        return target
    for name, value in list(source.items()):
        old = target.get(name, None)
        if type(value) is not Tensor and _is_nested(old) and _is_nested(value):
            value = merge(old, value, overwrite=overwrite)
            if value is not old:
                target.set(name, value)
        elif old is None or overwrite:
            target.set(name, value)
    return target


def where(mask: Tensor, new: Any, old: Any) -> Any:
    """`new`, with the values of `old`, where it has them, at the false positions of `mask`.

    The mask has the first batch dims.
    """
    if old is None:
        return new
    if mask.ndim == 0:
        if mask:
            return new
        return overlay(new, old) if is_node(old) else old
    if _is_nested(new) and _is_nested(old):
        lazy = new if is_lazy(new) else old
        if not is_lazy(lazy):
            entries = {name: where(mask, value, old.get(name, None)) for name, value in new.items()}
            if type(new) is Block:
                return _like(new, entries)
            return TensorDict(entries, new.batch_size, new.device)
        dim, ((news, olds), stack) = lazy.stack_dim, aligned(lazy, new, old)
        if type(news[0]) is Block:
            masks = lazy.kinds.split(mask, dim) if dim < mask.ndim else [mask[None]] * len(news)
        else:
            masks = list(mask.unbind(dim)) if dim < mask.ndim else [mask] * len(news)
        return stack(list(map(where, masks, news, olds)))
    if _is_nested(new) or _is_nested(old) or old.shape != new.shape:
        return new
    mask = mask.reshape(mask.shape + (1,) * (new.ndim - mask.ndim))
    if is_non_tensor(new):
        objects = (unwrap_objects(value, new.shape) for value in (new, old))
        return wrap_objects(np.where(mask.numpy(force=True), *objects))
    return torch.where(mask.to(new.device), new, old)


def copied(value: Any) -> Any:
    """A `clone` that copies non-tensor data too, which tensordict doesn't do under a device."""
    if not is_node(value) or getattr(value, "blocks", None) is not None:
        return value.clone()
    if is_lazy(value):
        return BlockStack(*map(copied, value.tensordicts), stack_dim=value.stack_dim)
    entries = {name: copied(inner) for name, inner in value.items()}
    return tensordict_of(entries, value.batch_size, value.device)
