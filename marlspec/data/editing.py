"""What a tensordict does to its entries, done to whole blocks.

Where tensordict would raise, or do something unusual, these give `None` or `False` and change
nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from marlspec.data.blocks import Block
from marlspec.data.errors import Key
from marlspec.data.shapes import spliced


def selected(block: Block, keys: Sequence[Key], strict: bool) -> Block | None:
    """A block with only these keys. A nested block that is kept whole is shared."""
    entries: dict[str, Any] = {}
    inner: dict[str, list[Key]] = {}
    for key in keys:
        values = block.entries.get(key[0])
        if values is not None:
            entries[key[0]] = values
            if len(key) > 1:
                inner.setdefault(key[0], []).append(key[1:])
        elif strict:
            return None
    for name, rest in inner.items():
        if type(entries[name]) is not Block:
            return None
        entries[name] = selected(entries[name], rest, strict)
        if entries[name] is None:
            return None
    return block.like(entries)


def without(block: Block, keys: Sequence[Key]) -> Block:
    """A block without these keys. A nested block that loses none is shared."""
    entries = dict(block.entries)
    for name, *rest in keys:
        if not rest:
            entries.pop(name, None)
        elif type(entries.get(name)) is Block:
            entries[name] = without(entries[name], [tuple(rest)])
    return block.like(entries)


def is_under_leaf(blocks: Sequence[Block], key: Key) -> bool:
    """Whether the way to `key` leads through a tensor in any block."""
    return any(type(b.find(key[:depth])) is Tensor for depth in range(1, len(key)) for b in blocks)


def remove(blocks: Sequence[Block], key: Key) -> bool:
    """Takes `key` out of the blocks that have it, if any does."""
    holders = [block for block in blocks if key and block.find(key) is not None]
    for block in holders:
        del block.find(key[:-1])[key[-1]]
    return bool(holders)


def put(blocks: Sequence[Block], key: Key, shares: Sequence[Any]) -> bool:
    """Gives each block its share under `key`, and makes nested blocks as needed."""
    if is_under_leaf(blocks, key):
        return False
    for block, share in zip(blocks, shares):
        for name in key[:-1]:
            block = block.entries.setdefault(name, block.like({}))
        block.entries[key[-1]] = share
    return True


def named_alike(blocks: Sequence[Block]) -> bool:
    """Whether the members' dims have the same names in all these blocks, nested ones included."""
    ndim = len(blocks[0].shape)
    unnamed = [None] * ndim
    names = blocks[0].names or unnamed
    return all((b.names or unnamed)[:ndim] == names for top in blocks for b in top.walk())


def can_update(target: Block, source: Block) -> bool:
    """Whether `update` has no batch size to check, and no dim name to take over."""
    if target.shape != source.shape:
        return False
    for name, values in source.entries.items():
        if type(values) is Block:
            held = target.entries.get(name)
            if type(held) is Block:
                if not can_update(held, values):
                    return False
            elif values.names and values.names[: len(target.shape)] != target.names:
                return False
    return True


def update(target: Block, source: Block) -> None:
    """Writes the entries of `source` into `target`, and merges nested blocks."""
    for name, values in list(source.entries.items()):
        held = target.entries.get(name)
        if type(values) is Block and type(held) is Block:
            update(held, values)
        else:
            target.set(name, values)


def assign(targets: Sequence[Any], sources: Sequence[Any], index: tuple[Any, ...]) -> bool:
    """Copies each source into the memory of its target, at the members' `index`."""
    pairs: list[tuple[Tensor, Tensor]] = []
    if not all(_paired(target, source, pairs) for target, source in zip(targets, sources)):
        return False
    # An index picks among the batch dims, so only the dims behind those must agree.
    target_ndim = len(targets[0].shape) + 1 if index else 0
    source_ndim = len(sources[0].shape) + 1 if index else 0
    for target, source in pairs:
        if target.shape[target_ndim:] != source.shape[source_ndim:]:
            return False
    written = {target.untyped_storage().data_ptr() for target, _ in pairs}
    copies = [x.clone() if x.untyped_storage().data_ptr() in written else x for _, x in pairs]
    for (target, _), source in zip(pairs, copies):
        target[(slice(None), *index)] = source
    return True


def _paired(target: Any, source: Any, pairs: list[tuple[Tensor, Tensor]]) -> bool:
    if type(target) is not type(source):
        return False
    if type(source) is Block:
        return all(_paired(target.get(name), values, pairs) for name, values in source.items())
    pairs.append((target, source))
    is_expanded = any(n > 1 and not step for n, step in zip(target.shape, target.stride()))
    return target.dtype is source.dtype and target.device == source.device and not is_expanded


def joined(blocks: Sequence[Block], dim: int) -> Block | None:
    """Like blocks end to end along the members' `dim`."""
    first = blocks[0]
    forms = {(spliced(b.shape, dim, dim + 1), b.device, frozenset(b.entries)) for b in blocks}
    if len(forms) > 1:
        return None
    entries: dict[str, Any] = {}
    for name in first.entries:
        parts = [block.entries[name] for block in blocks]
        classes = set(map(type, parts))
        if classes == {Tensor}:
            entries[name] = torch.cat(parts, dim + 1)
        elif classes == {Block} and (nested := joined(parts, dim)) is not None:
            entries[name] = nested
        else:
            return None
    shape = spliced(first.shape, dim, dim + 1, (sum(block.shape[dim] for block in blocks),))
    return Block(entries, first.count, shape, first.device, first.names)


def gathered(block: Block, dim: int, index: Tensor) -> Block:
    """`gather` along the members' `dim`, with an index for each member side by side."""

    def gather(tensor: Tensor) -> Tensor:
        own = tensor.shape[index.ndim :]
        spread = index.reshape(*index.shape, *[1] * len(own)).expand(*index.shape, *own)
        return tensor.gather(dim + 1, spread)

    result = block.map(gather)
    result.rebatch(tuple(index.shape[1:]), block.names or [None] * len(block.shape))
    return result
