"""The lazy stack that holds a block per kind, and makes its members only when asked.

This is the only module that uses tensordict's private hooks. A parent calls them on its children,
so overriding public methods would not keep a group in blocks.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from itertools import islice
from traceback import walk_stack
from typing import Any

import numpy as np
import tensordict.utils
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from tensordict._lazy import _LazyStackedTensorDictKeysView
from tensordict._pytree import _register_lazy_td_node
from tensordict._reductions import _reduce_td
from tensordict.base import NO_DEFAULT
from tensordict.utils import _as_context_manager, _unravel_key_to_tuple
from torch import Tensor

from marlspec.data import editing
from marlspec.data.blocks import Block, Names, Values, named, regroup, unstacked
from marlspec.data.errors import Key, plural, show_some
from marlspec.data.indexing import (
    MemberIndex,
    beside_stack_dim,
    block_indexer,
    has_gap,
    stack_dim_after_reshape,
)
from marlspec.data.kinds import Kinds, kinds_of
from marlspec.data.shapes import Shape, spliced
from marlspec.data.values import MISSING, is_lazy, is_node

Plain: Any = LazyStackedTensorDict
td_utils: Any = tensordict.utils
Blocks = Sequence[Block]

_MEMBERS_SHOWN = 16

# Stacks share nested blocks, and a block doesn't know who holds it. So each making of members
# renews this mark, which tells every stack to look at its blocks again.
_edition = object()


def tensordict_of(
    entries: dict[Any, Any], shape: Shape, device: torch.device | None = None, names: Names = None
) -> TensorDict:
    """A tensordict of entries that are known to fit it, which skips tensordict's checks."""
    size = shape if type(shape) is torch.Size else torch.Size(shape)
    return TensorDict._new_unsafe(entries, size, device, names and list(names), nested=False)


def members_of(values: Values) -> Sequence[Any]:
    """Each member's own value, in the same memory. A block stays as it is."""
    if isinstance(values, list):
        return values
    return _members(values, members_of) if isinstance(values, Block) else unstacked(values)


def _members(block: Block, unstack: Callable[[Values], Sequence[Any]]) -> list[TensorDict]:
    if block.members is not None:
        return block.members
    names, form = list(block.entries), (torch.Size(block.shape), block.device)
    columns: list[Sequence[Any]] = []
    checked = True
    for values in block.entries.values():
        if type(values) is list:
            columns.append(values)
            checked = checked and _CHECKED.issuperset(map(type, values))
        else:
            columns.append(unstack(values))
    tables = [dict(zip(names, row)) for row in (zip(*columns) if names else [()] * block.count)]
    if checked:
        return [tensordict_of(table, *form, block.names) for table in tables]
    tables = [{n: v for n, v in table.items() if v is not MISSING} for table in tables]
    return [TensorDict(table, *form, block.names) for table in tables]


def _given_up(values: Values) -> Sequence[Any]:
    """`members_of`, after which a block holds its members in place of its entries."""
    if not isinstance(values, Block):
        return members_of(values)
    values.members, values.entries = _members(values, _given_up), {}
    return values.members


def whole_blocks(data: Any, kinds: Kinds, dim: int) -> Blocks | None:
    """A tensordict's blocks for these kinds along `dim`; `None` unless they hold only tensors."""
    if type(data) is BlockStack:
        blocks = data.blocks
        if blocks is None or data.stack_dim != dim or data.kinds.count != kinds.count:
            return None
        if data.kinds is kinds:
            return blocks
        parts: Any = regroup(blocks, data.kinds, kinds)
        if not all(type(part) is Block and part.is_whole() for part in parts):
            return None
        return [part.map(Tensor.contiguous) for part in parts]
    if type(data) is not TensorDict or data.batch_size[dim : dim + 1] != (kinds.count,):
        return None
    columns: dict[str, Any] = {name: _shares(value, kinds, dim) for name, value in data.items()}
    if None in columns.values():
        return None
    shape = spliced(data.batch_size, dim, dim + 1)
    names = named([name for i, name in enumerate(data.names) if i != dim])
    return [
        Block({n: c[i] for n, c in columns.items()}, len(kind), shape, data.device, names)
        for i, kind in enumerate(kinds.members)
    ]


def _shares(value: Any, kinds: Kinds, dim: int) -> Sequence[Any] | None:
    """Each kind's part of a valid entry; `None` unless it is made of ordinary tensors."""
    if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
        return [part.contiguous() for part in kinds.split(value, dim)]
    return whole_blocks(value, kinds, dim)


def stack_dim_name(stack: Any) -> str | None:
    """The name of any lazy stack's own dim, which `names` withholds if the members' differ."""
    return stack._td_dim_name  # type: ignore[no-any-return]


def dense_blocks(data: TensorDictBase, kinds: Kinds, dim: int) -> Any:
    """Each kind's block of a dense tensordict that has all members along `dim`."""
    return regroup([Block.of(data, dim)], kinds.as_one, kinds)


def _on_blocks(method: Callable[..., Any]) -> Any:
    """Makes a hook of a method that takes the blocks.

    The plain class's hook runs where there are none, or where the method gives `NotImplemented`.
    So whatever is unusual, errors included, is tensordict's own doing.
    """
    plain = getattr(Plain, method.__name__)
    general: Any = plain.fget if isinstance(plain, property) else plain

    @wraps(method)
    def hook(self: "BlockStack", *args: Any, **kwargs: Any) -> Any:
        blocks = self.blocks
        result = NotImplemented if blocks is None else method(self, blocks, *args, **kwargs)
        return general(self, *args, **kwargs) if result is NotImplemented else result

    return plain.getter(hook) if isinstance(plain, property) else hook


def _never(name: str) -> Any:
    """A hook that is false in blocks, since whatever makes it true makes members."""

    def method(self: "BlockStack", blocks: Blocks) -> bool:
        return False

    method.__name__ = name
    return _on_blocks(method)


def _dropping(name: str, plain: Callable[..., Any]) -> Any:
    """One of tensordict's operations that keep only the shared keys, with a warning of the rest."""

    @wraps(plain)
    def method(stack: "BlockStack", *args: Any, **kwargs: Any) -> Any:
        lost = [] if kwargs.get("inplace") else list(_exclusive_keys([stack], ()))
        if not lost:
            return plain(stack, *args, **kwargs)
        # Without those keys, the nested nodes have nothing to warn of again.
        result = plain(stack.exclude(*lost), *args, **kwargs)
        keys = show_some([key[0] if len(key) == 1 else key for key in lost])
        warnings.warn(
            f"{name} drops the {plural('key', len(lost))} {keys}, which only some members have: "
            "ByKind gives dense data with every key",
            stacklevel=_callers_level(),
        )
        return result

    return method


def _callers_level() -> int:
    """The `stacklevel` of the nearest frame outside this module and tensordict."""
    files = (frame.f_code.co_filename for frame, _ in walk_stack(sys._getframe(1)))
    inside = (__file__, *td_utils._LIBRARY_DIRS)
    return next((i for i, file in enumerate(files, 1) if not file.startswith(inside)), 1)


def _exclusive_keys(nodes: Sequence[Any], above: Key) -> Iterator[Key]:
    """The outermost keys that some of these nodes, or of their members, lack."""
    while any(map(is_lazy, nodes)):
        nodes = [part for node in nodes for part in _parts(node)]
    tables = [dict(node.items()) for node in nodes]
    for name in dict.fromkeys(name for table in tables for name in table):
        found = [table[name] for table in tables if name in table]
        if len(found) < len(tables):
            yield (*above, name)
        elif all(type(value) is Block or is_node(value) for value in found):
            yield from _exclusive_keys(found, (*above, name))


def _parts(node: Any) -> Sequence[Any]:
    return (getattr(node, "blocks", None) or node.tensordicts) if is_lazy(node) else [node]


class BlockStack(Plain):  # type: ignore[misc]
    """A `LazyStackedTensorDict` that is in one of two states: blocks, or members.

    Whatever isn't overridden here reads `tensordicts`, which makes the members, as views of the
    blocks, and drops the blocks. So an operation that nobody thought of is slow, and right.
    """

    kinds: Kinds = kinds_of(())
    _blocks: Blocks | None = None
    _edition: object
    _is_locked = _hook_out = _hook_in = None

    @staticmethod
    def of(kinds: Kinds, blocks: Blocks, dim: int, name: str | None = None) -> "BlockStack":
        """A stack of whole blocks that have one shape and device. `name` is that of `dim`."""
        stack, shape = object.__new__(BlockStack), blocks[0].shape
        stack.kinds, stack._blocks, stack._edition = kinds, blocks, _edition
        stack.stack_dim, stack._td_dim_name = dim, name
        stack._batch_size = torch.Size((*shape[:dim], kinds.count, *shape[dim:]))
        return stack

    @property
    def blocks(self) -> Blocks | None:
        """A block for each of `kinds`; `None` once the members are made."""
        blocks = self._blocks
        if blocks is None or self._hook_out is not None:
            return None
        if self._edition is not _edition:
            if not all(block.is_whole() for block in blocks):
                return None
            self._edition = _edition
        return blocks

    @property
    def tensordicts(self) -> list[TensorDictBase]:
        global _edition
        if self._blocks is not None:
            # The members stand for the blocks from now on, whatever mode they are asked for in.
            with torch.inference_mode(False), torch.enable_grad():
                self.tensordicts = self.kinds.by_member(map(_given_up, self._blocks))
            _edition = object()
        return self._members

    @tensordicts.setter
    def tensordicts(self, members: list[TensorDictBase]) -> None:
        self._blocks, self._members = None, members

    def _with(self, blocks: Blocks) -> "BlockStack":
        return BlockStack.of(self.kinds, blocks, self.stack_dim, self._td_dim_name)

    def _as_plain(self, members: Sequence[Any]) -> Any:
        return Plain(*members, stack_dim=self.stack_dim, stack_dim_name=self._td_dim_name)

    # State

    _is_shared, _is_memmap = _never("_is_shared"), _never("_is_memmap")
    is_shared, is_memmap = _never("is_shared"), _never("is_memmap")
    is_locked, _has_non_tensor = _never("is_locked"), _never("_has_non_tensor")

    @_on_blocks
    def device(self, blocks: Blocks) -> torch.device | None:
        return blocks[0].device

    @_on_blocks
    def _propagate_unlock(self, blocks: Blocks) -> list[Any]:
        return []

    @_on_blocks
    def _lock_parents_weakrefs(self, blocks: Blocks) -> list[Any]:
        return []

    @_on_blocks
    def __repr__(self, blocks: Blocks) -> str:
        header = [f"batch_size=[{','.join(map(str, self.batch_size))}]"]
        if self.device is not None:
            header.append(f"device={self.device}")
        start = f"{type(self).__name__}({', '.join(header)}, stack_dim={self.stack_dim}, fields="
        fields = td_utils._compact_render(("", _printed_kinds(self, blocks)), "", len(start), 1)
        return f"{start}{fields})"

    # Names

    @_on_blocks
    def names(self, blocks: Blocks) -> Any:
        if any(block.names != blocks[0].names for block in blocks):
            return NotImplemented
        names = list(blocks[0].names or [None] * len(blocks[0].shape))
        names.insert(self.stack_dim, self._td_dim_name)
        return names

    @_on_blocks
    def _has_names(self, blocks: Blocks) -> bool:
        return all(block.names for block in blocks)

    @_on_blocks
    def _set_names(self, blocks: Blocks, names: Any) -> Any:
        names = [None] * self.ndim if names is None else list(names)
        taken = [name for name in names if name is not None]
        if taken:
            nested = (inner.names or () for block in blocks for inner in block.walk())
            taken += {name for own in nested for name in own[self.ndim - 1 :]} - {None}
        if len(names) != self.ndim or len(set(taken)) < len(taken):
            return NotImplemented
        self._td_dim_name = names.pop(self.stack_dim)
        for block in blocks:
            block.rename(names)
        return None

    # Reading

    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: Any = None,
        *,
        sort: bool = False,
    ) -> Any:
        return _BlockKeys(self, include_nested, leaves_only, is_leaf, sort)

    @_on_blocks
    def _key_list(self, blocks: Blocks) -> list[str]:
        shared = set(blocks[0].entries).intersection(*(block.entries for block in blocks))
        return [name for name in blocks[0].entries if name in shared]

    @_on_blocks
    def _maybe_get_list(self, blocks: Blocks, key: str) -> Any:
        found = [block.entries[key] for block in blocks]
        # The keys' view only looks at the class of the first item.
        return self._get_str(key) if Block in map(type, found) else found

    @_on_blocks
    def entry_class(self, blocks: Blocks, key: Any) -> Any:
        found = type(blocks[0].find(_unravel_key_to_tuple(key)))
        return {Tensor: Tensor, Block: Plain}.get(found, NotImplemented)

    @_on_blocks
    def _get_str(self, blocks: Blocks, key: str, default: Any = NO_DEFAULT, **options: Any) -> Any:
        found: list[Any] = [block.entries.get(key) for block in blocks]
        classes, first = set(map(type, found)), found[0]
        if type(None) in classes:
            if not isinstance(default, Tensor | TensorDictBase):
                return self._default_get(key, default)
        elif classes == {Block}:
            if all(b.shape == first.shape and b.device == first.device for b in found):
                return self._with(found)
        elif classes == {Tensor} and not options and len({b.shape[1:] for b in found}) == 1:
            return self.kinds.join(found, self.stack_dim)
        # A list, padding or an error: only this entry needs members for that.
        alone = [b.like({} if v is None else {key: v}) for b, v in zip(blocks, found)]
        return Plain._get_str(self._with(alone), key, default, **options)

    # Writing

    def _set_str(self, key: str, value: Any, **how: Any) -> Any:
        done = self._write((key,), value, **how)
        return self if done else Plain._set_str(self, key, value, **how)

    def _set_tuple(self, key: Any, value: Any, **how: Any) -> Any:
        done = self._write(key, value, **how)
        return self if done else Plain._set_tuple(self, key, value, **how)

    def _write(self, key: Any, value: Any, *, inplace: Any, validated: bool, **_: Any) -> bool:
        blocks = self.blocks
        if blocks is None or isinstance(value, list):
            return False
        targets = [] if inplace is False else [block.find(key) for block in blocks]
        is_held = any(target is not None for target in targets)
        if (is_held or inplace is True) and any(target is None for target in targets):
            return False
        value = value if validated else self._validate_value(value, key=key[-1])
        shares = _shares(value, self.kinds, self.stack_dim)
        # Validating can make the members, if the value shares a nested node with this stack.
        if shares is None or self.blocks is None:
            return False
        return editing.assign(targets, shares, ()) if is_held else editing.put(blocks, key, shares)

    @_on_blocks
    def _update_entries(self, blocks: Blocks, source: Any, **how: Any) -> Any:
        if how["keys_to_update"] is not None or how["is_leaf"].__name__ != "_is_leaf_nontensor":
            return NotImplemented
        if isinstance(source, dict):
            for key, value in source.items():
                if value is self or editing.is_under_leaf(blocks, _unravel_key_to_tuple(key)):
                    return NotImplemented
            source = _tried(lambda: TensorDict(source, self.batch_size))
        elif type(source) is TensorDict and source.batch_dims < self.batch_dims:
            source = _tried(lambda: TensorDict(dict(source.items()), self.batch_size))
        shares = whole_blocks(source, self.kinds, self.stack_dim)
        if shares is None or not all(map(editing.can_update, blocks, shares)):
            return NotImplemented
        if how["inplace"]:
            return self if editing.assign(blocks, shares, ()) else NotImplemented
        for block, share in zip(blocks, shares):
            editing.update(block, share.map(torch.clone) if how["clone"] else share)
        return self

    @_on_blocks
    def _del(self, blocks: Blocks, key: Any) -> Any:
        return None if editing.remove(blocks, key) else NotImplemented

    @_on_blocks
    def _setitem_index(self, blocks: Blocks, index: Any, value: Any) -> Any:
        return None if self._assign(blocks, index, value) else NotImplemented

    @_on_blocks
    def _update_at_(self, blocks: Blocks, source: Any, index: Any, **how: Any) -> Any:
        usual = how["keys_to_update"] is None and not has_gap(index)
        return self if usual and self._assign(blocks, index, source) else NotImplemented

    def _assign(self, blocks: Blocks, index: Any, value: Any) -> bool:
        found = self._member_index(index)
        if found is None:
            return False
        shape = _tried(lambda: self._stand_in(blocks)[found.items].batch_size)
        shares = whole_blocks(value, self.kinds, found.stack_dim)
        if shares is None or shares[0].shape != shape:
            return False
        return editing.assign(blocks, shares, found.items)

    # Copies

    @_on_blocks
    def _select(
        self, blocks: Blocks, *keys: Any, inplace: bool = False, strict: bool = False, **_: Any
    ) -> Any:
        paths = list(map(_unravel_key_to_tuple, keys))
        results: list[Any] = [editing.selected(block, paths, strict) for block in blocks]
        if None in results or (inplace and any(len(path) > 1 for path in paths)):
            return NotImplemented
        if not inplace:
            return self._with(results)
        for block, result in zip(blocks, results):
            block.entries = result.entries
        return self

    @_on_blocks
    def _exclude(self, blocks: Blocks, *keys: Any, inplace: bool = False, **_: Any) -> Any:
        paths = list(map(_unravel_key_to_tuple, keys))
        if not inplace:
            return self._with([editing.without(b, paths) if paths else b.copy() for b in blocks])
        for path in paths:
            editing.remove(blocks, path)
        return self

    @_on_blocks
    def _clone(self, blocks: Blocks, recurse: bool = True) -> "BlockStack":
        return self._with([block.map(torch.clone) if recurse else block.copy() for block in blocks])

    @_on_blocks
    def _members_as_lists(self, blocks: Blocks) -> Any:
        # A parent with a device clones by listing all leaves, and then applying a function that
        # hands the copies out. Listing none leaves the copying to `_apply_nest`. Other callers
        # pair the leaves of two stacks by member, which blocks of unlike kinds would scramble.
        callers = (frame.f_code for frame, _ in islice(walk_stack(sys._getframe()), 64))
        return [] if TensorDictBase._clone_recurse.__code__ in callers else NotImplemented

    @_on_blocks
    def _apply_nest(self, blocks: Blocks, fn: Any, *others: Any, **how: Any) -> Any:
        if getattr(fn, "__qualname__", "").endswith("._clone_recurse.<locals>.pop"):
            return self._clone()
        usual = how.get("checked") and how.get("names", NO_DEFAULT) is NO_DEFAULT
        usual = usual and how.get("batch_size") is None and how.get("out") is None
        if others or how.get("inplace") or how.get("named") or not (usual and _is_pointwise(fn)):
            return NotImplemented
        results, device = [block.map(fn) for block in blocks], how.get("device", NO_DEFAULT)
        if device is not NO_DEFAULT:
            for result in results:
                for block in result.walk():
                    block.device = None if device is None else torch.device(device)
        return self._with(results)

    contiguous = _dropping("contiguous()", Plain.contiguous)
    to_tensordict = _dropping("to_tensordict()", Plain.to_tensordict)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the plain class. A view would take its whole block along, so it is copied."""
        if self.is_consolidated():
            return _reduce_td(self)
        members = self.copy().tensordicts if self.blocks is not None else self.tensordicts
        if not (self._is_shared or self._is_memmap):
            members = [member._fast_apply(_compact, propagate_lock=True) for member in members]
        return _reduce_td(self._as_plain(members))

    def _memmap_(self, **how: Any) -> Any:
        """The files name the plain class, so that they load without marlspec."""
        result = self._as_plain(self.tensordicts)._memmap_(**how)
        return self if how.get("inplace", True) else result

    # Shapes

    def _stand_in(self, blocks: Blocks) -> TensorDict:
        """A member without entries, on which tensordict works out batch sizes and names."""
        return tensordict_of({}, blocks[0].shape, None, blocks[0].names)

    def _moved(
        self,
        blocks: Blocks,
        dim: int,
        move_member: Callable[[Any], Any],
        move_block: Callable[[Tensor], Tensor],
        keep_name: bool = True,
    ) -> Any:
        """The stack along `dim` of members that have all changed their shape in one way."""
        before = self._stand_in(blocks)
        after = _tried(lambda: move_member(before))
        if after is None or not editing.named_alike(blocks):
            return NotImplemented
        if after is not before:
            blocks = [block.map(move_block) for block in blocks]
            for block in blocks:
                block.rebatch(after.batch_size, after.names)
        return BlockStack.of(self.kinds, blocks, dim, self._td_dim_name if keep_name else None)

    def _inner(self, dim: int) -> tuple[int, int]:
        """A dim as the members count it, and the stack dim if that one were gone."""
        if dim > self.stack_dim:
            return dim - 1, self.stack_dim
        if dim < self.stack_dim:
            return dim, self.stack_dim - 1
        return dim, dim

    def _member_index(self, index: Any) -> MemberIndex | None:
        return beside_stack_dim(index, self.batch_size, self.stack_dim)

    def __getitem__(self, index: Any) -> Any:
        blocks = self.blocks
        is_key = isinstance(index, str | tuple) and _unravel_key_to_tuple(index)
        found = None if is_key or blocks is None else self._member_index(index)
        if found is not None and blocks is not None:
            inner, dim = found
            index_block = block_indexer(inner, blocks[0].shape)
            result = self._moved(blocks, dim, lambda td: td[inner], index_block)
            if result is not NotImplemented:
                return result
        return Plain.__getitem__(self, index)

    __getitems__ = __getitem__

    def _reshape(self, shape: Shape, names: Any, leaf_fn: Any = None) -> Any:
        """Keeps each member in one piece where the stack dim stays, which tensordict doesn't."""
        dim = stack_dim_after_reshape(self.batch_size, self.stack_dim, shape)
        if dim is None:
            return Plain._reshape(self, shape, names, leaf_fn)
        inner, ndim, blocks = spliced(shape, dim, dim + 1), self.ndim, self.blocks
        result = NotImplemented
        if blocks is not None:
            result = self._moved(
                blocks,
                dim,
                lambda td: TensorDict(batch_size=inner),
                lambda x: x.reshape(len(x), *inner, *x.shape[ndim:]),
                keep_name=False,
            )
        if result is NotImplemented:
            result = BlockStack(*(td.reshape(inner) for td in self.tensordicts), stack_dim=dim)
        if names is not None:
            result.names = names
        return result

    @_on_blocks
    def _permute(self, blocks: Blocks, dims: list[int]) -> Any:
        dims = [*dims, *range(len(dims), self.ndim)]
        if sorted(dims) != list(range(self.ndim)):
            return NotImplemented
        inner = [self._inner(dim)[0] for dim in dims if dim != self.stack_dim]
        outer = [0, *(dim + 1 for dim in inner)]
        return self._moved(
            blocks,
            dims.index(self.stack_dim),
            lambda td: td.permute(inner) if inner else td,
            lambda x: x.permute(*outer, *range(len(outer), x.ndim)),
        )

    @_on_blocks
    def _transpose(self, blocks: Blocks, dim0: int, dim1: int) -> Any:
        dims = list(range(self.ndim))
        dims[dim0], dims[dim1] = dim1, dim0
        return self._permute(dims)

    @_on_blocks
    def _expand(self, blocks: Blocks, shape: Shape, names: Any) -> Any:
        added, ndim = len(shape) - self.ndim, self.ndim
        dim = self.stack_dim + added
        if shape[dim] != self.kinds.count:
            return NotImplemented
        inner, new_dims = spliced(shape, dim, dim + 1), (slice(None), *[None] * added)
        return self._moved(
            blocks,
            dim,
            lambda td: td.expand(inner).copy(),
            lambda x: x[new_dims].expand(len(x), *inner, *x.shape[ndim:]),
        )

    @_on_blocks
    def _unsqueeze(self, blocks: Blocks, dim: int) -> Any:
        return self[(*[slice(None)] * dim, None)]

    @_on_blocks
    def _squeeze(self, blocks: Blocks, dim: int | None = None) -> Any:
        return NotImplemented if dim is None else self[(*[slice(None)] * dim, 0)]

    @_on_blocks
    def _unbind(self, blocks: Blocks, dim: int) -> Any:
        if dim == self.stack_dim:
            return NotImplemented
        parts = tuple(self[(*[slice(None)] * dim, i)] for i in range(self.batch_size[dim]))
        for part in parts:
            part._td_dim_name = None
        return parts

    @_on_blocks
    def _split(self, blocks: Blocks, sizes: list[int], dim: int) -> Any:
        if dim == self.stack_dim or min(sizes, default=-1) < 0 or sum(sizes) != self.shape[dim]:
            return NotImplemented
        spans = map(slice, np.cumsum([0, *sizes]).tolist(), np.cumsum(sizes).tolist())
        return tuple(self[(*[slice(None)] * dim, span)] for span in spans)

    # Reordering. The plain class goes by the shared keys, and loses the others.

    @_as_context_manager()  # type: ignore[untyped-decorator]
    def flip(self, dims: Any) -> Any:
        dims = np.atleast_1d(dims).tolist()
        torch.empty([0] * self.ndim).flip(dims)  # For torch's errors.
        result = self if dims else self.clone()
        for dim in dims:
            result = result._reordered(dim, lambda x, axis: x.flip(axis))
        return result

    @_as_context_manager()  # type: ignore[untyped-decorator]
    def roll(self, shifts: Any, dims: Any = None, *, inplace: bool = False) -> Any:
        shifts = np.atleast_1d(shifts).tolist()
        dims = [] if dims is None else np.atleast_1d(dims).tolist()
        torch.empty([1] * self.ndim).roll(shifts, dims)  # For torch's errors.
        if inplace and (not dims or self.stack_dim in [dim % self.ndim for dim in dims]):
            if any(_exclusive_keys([self], ())):
                raise RuntimeError("can't roll members with unlike keys in place: omit inplace=")
            return Plain.roll(self, shifts, dims, inplace=True)
        if not dims and self.ndim > 1:
            return _roll_flattened(self, shifts)
        result = self
        for shift, dim in zip(shifts, dims or [0]):
            result = result._reordered(dim, lambda x, axis, by=shift: x.roll(by, axis))
        return self.update(result) if inplace else result

    def _reordered(self, dim: int, move: Callable[..., Any]) -> "BlockStack":
        """A copy in which `move(tensor or tensordict, dim)` has changed the order along a dim."""
        dim, blocks = dim % self.ndim, self.blocks
        inner = self._inner(dim)[0]
        if dim == self.stack_dim:
            copies = self.clone().tensordicts
            return self._holding([copies[i] for i in move(torch.arange(len(copies)), 0).tolist()])
        if blocks is None:
            return self._holding([move(member, inner) for member in self.tensordicts])
        return self._with([block.map(lambda x: move(x, inner + 1)) for block in blocks])

    def _holding(self, members: Sequence[Any]) -> "BlockStack":
        stack = BlockStack(*members, stack_dim=self.stack_dim, stack_dim_name=self._td_dim_name)
        return stack.lock_() if self.is_locked else stack

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = _FUNCTIONS.get(func)
        result = None if own is None else own(*args, **(kwargs or {}))
        return Plain.__torch_function__(func, types, args, kwargs) if result is None else result


def _cat(tensors: Sequence[Any], dim: int = 0, out: Any = None) -> BlockStack | None:
    first = tensors[0]
    if out is not None or any(type(stack) is not BlockStack for stack in tensors):
        return None
    if first.blocks is None or not -first.ndim <= dim < first.ndim:
        return None
    dim %= first.ndim
    found: list[Any] = [whole_blocks(stack, first.kinds, first.stack_dim) for stack in tensors]
    if dim == first.stack_dim or None in found:
        return None
    blocks: list[Any] = [editing.joined(parts, first._inner(dim)[0]) for parts in zip(*found)]
    return None if None in blocks else BlockStack.of(first.kinds, blocks, first.stack_dim)


def _stack(tensors: Sequence[Any], dim: int = 0, out: Any = None) -> BlockStack | None:
    if any(type(stack) is not BlockStack or stack.blocks is None for stack in tensors):
        return None
    ndim = tensors[0].ndim + 1
    if len({stack.batch_size for stack in tensors}) > 1 or not -ndim <= dim < ndim:
        return None
    return _cat([stack.unsqueeze(dim) for stack in tensors], dim, out)


def _gather(input: Any, dim: int, index: Tensor, **how: Any) -> Any:
    if type(input) is not BlockStack or not -input.ndim <= dim < input.ndim:
        return None
    dim, own, blocks = dim % input.ndim, input.stack_dim, input.blocks
    if dim < index.ndim < input.ndim and any(_exclusive_keys([input], ())):
        # A short index would give a dense tensordict, with the agents' dim as one of the entries'.
        rest = input.batch_size[index.ndim :]
        index = index.reshape(*index.shape, *[1] * len(rest)).expand(*index.shape, *rest)
    is_usual = how.get("out") is None and not how.get("sparse_grad") and index.ndim == input.ndim
    if not is_usual or dim == own or index.shape[own] != input.batch_size[own]:
        return _gather_shared(input, dim, index, **how)
    inner = input._inner(dim)[0]
    if blocks is None or not editing.named_alike(blocks):
        pairs = zip(input.tensordicts, index.unbind(own))
        return input._holding([member.gather(inner, part) for member, part in pairs])
    parts = input.kinds.split(index, own)
    return input._with([editing.gathered(b, inner, part) for b, part in zip(blocks, parts)])


def _plain_gather(*args: Any, **kwargs: Any) -> Any:
    return Plain.__torch_function__(torch.gather, (BlockStack,), args, kwargs)


class _BlockKeys(_LazyStackedTensorDictKeysView):
    """The plain class's view of keys, less the two places where it reads members itself."""

    def _entry_class(self, key: Any) -> Any:
        stack = self.tensordict
        return super()._entry_class(key) if stack.blocks is None else stack.entry_class(key)

    def __contains__(self, item: Any) -> Any:
        key, blocks = _unravel_key_to_tuple(item), self.tensordict.blocks
        if blocks is None or len(key) < 2 or not self.include_nested:
            return super().__contains__(item)  # type: ignore[no-untyped-call]
        if any(block.find(key) is None for block in blocks):
            return False
        return not self.leaves_only or self.is_leaf(self._entry_class(key))


def _printed_kinds(stack: BlockStack, blocks: Blocks) -> list[tuple[str, Any]]:
    """Each kind's members with the entries that one of them has, for tensordict's printer."""
    printed = []
    for members, block in zip(stack.kinds.members, blocks):
        noun = "member" if len(members) == 1 else "members"
        entries = td_utils._compact_body(_first_member(block))
        printed.append((f"{noun} {show_some(members, _MEMBERS_SHOWN)}", ("", entries)))
    return printed


def _first_member(block: Block) -> TensorDict:
    entries = {n: _first_member(v) if type(v) is Block else v[0] for n, v in block.items()}
    return tensordict_of(entries, block.shape, block.device)


def _printed_entry(parent: TensorDictBase, key: str) -> Any:
    """What a parent prints for an entry: a group in blocks by kind, and all else as ever."""
    stack = parent._get_str(key, None) if type(parent) is TensorDict else None
    if type(stack) is not BlockStack or stack.blocks is None:
        return _plain_printed_entry(parent, key)
    own_dims = stack.batch_size[parent.batch_dims :]
    title = type(stack).__name__
    if own_dims:
        title += f"[{','.join(map(str, own_dims))}]"
    return title, _printed_kinds(stack, stack.blocks)


def _tried(compute: Callable[[], Any]) -> Any:
    """`None` for what tensordict refuses. The plain class's hook then raises the error."""
    try:
        return compute()
    except (RuntimeError, ValueError, IndexError, KeyError, TypeError):
        return None


def _is_pointwise(fn: Any) -> bool:
    """Whether `fn` is one of tensordict's own that treat a block as they would each member."""
    return (
        getattr(fn, "__qualname__", None) in _POINTWISE
        and "convert_to_format" not in fn.__code__.co_freevars
        and all(_is_pointwise(inner) for inner in fn.__defaults__ or () if callable(inner))
    )


def _compact(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return tensor
    if tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


_POINTWISE = {
    "_DeviceOps._to.<locals>.to",
    "TensorDictBase.detach.<locals>.detach",
    "_like.<locals>._like_td.<locals>.like",
    "_full_like.<locals>.full_like",
}
_FUNCTIONS: dict[Any, Any] = {torch.cat: _cat, torch.stack: _stack, torch.gather: _gather}
_gather_shared = _dropping("gather() among the members, or with out=,", _plain_gather)
_roll_flattened = _dropping("roll() without dims", Plain.roll)
_CHECKED = frozenset({Tensor, TensorDict, BlockStack})
"""What a list in a block may hold and still skip tensordict's checks."""

# tensordict prints this name, and looks a consolidated tensordict's class up by it.
BlockStack.__name__ = Plain.__name__
_register_lazy_td_node(BlockStack)
# A parent's printer calls no hook on a lazy child, and would make its members.
_plain_printed_entry = td_utils._compact_entry
td_utils._compact_entry = _printed_entry
