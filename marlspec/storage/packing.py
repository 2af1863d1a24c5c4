"""Data as a JSON layout beside one flat tensor for each dtype, and back.

Keys appear only in the layout, so any string can be one. And data can have a great many small
tensors, more than a safetensors header could list one by one.
"""

import json
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    UnbatchedTensor,
)
from torch import Tensor

from marlspec.data.arrays import NUMPY_DTYPES
from marlspec.data.errors import Index, Key, SpecError, fault, show_dtype
from marlspec.data.group import Entries, Group
from marlspec.data.group_stack import GroupStack
from marlspec.data.kinds import Kinds, kinds_of
from marlspec.data.ragged import Ragged, dynamic_dims, element_shape, items_of, packed, sizes_of
from marlspec.data.shapes import Shape, spliced
from marlspec.data.values import Names, is_lazy, is_plain, named, table_of
from marlspec.storage import limits
from marlspec.storage.document import Node, inside, show
from marlspec.storage.stacks import as_group, converted, group_of

VERSION = 3
"""Of the saves that are written."""

# safetensors lacks some of these, so all are stored as their bytes.
_AS_BYTES = (
    *(torch.complex32, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz),
    torch.float8_e8m0fnu,
)
_DTYPES = {show_dtype(dtype): dtype for dtype in (*NUMPY_DTYPES, *_AS_BYTES)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_STACKS = {"stack": LazyStackedTensorDict, "non_tensor_stack": NonTensorStack}
_IN_KINDS = ("tensor", "tensordict")
_ANYWHERE = (*_IN_KINDS, "ragged", "group", "non_tensor", "list", "block_stack", *_STACKS)
_MOST_ITEMS = 2**53 - 1
"""Up to here, sums of lengths are exact as floats, which unlike integers can't wrap around."""


def pack(data: Any) -> tuple[str, dict[str, Tensor]]:
    """The layout of `data`, and copies of its elements by the name of their dtype."""
    packer = _Packer()
    tree = {"version": VERSION, **packer.layout(data, (), ())}
    layout = json.dumps(tree, allow_nan=False, separators=(",", ":"), default=np.generic.item)
    pools = {_NAMES[dtype]: _pool(dtype, tensors) for dtype, tensors in packer.tensors.items()}
    # Changes in place can leave a tensordict in a state that its constructor refuses. That must
    # show now, before an earlier save is replaced by one that doesn't load.
    with inside("can't save data that tensordict can't build again"):
        unpack(Node.parse(layout), pools, copy=False)
    return layout, pools


def unpack(layout: Node, pools: dict[str, Tensor], *, copy: bool) -> Any:
    """The inverse of `pack`, on the CPU. Unless it is a `copy`, it is in the pools' memory."""
    return _Unpacker(pools, copy).build(layout, 1)


def tensor_over(memory: memoryview, dtype: torch.dtype) -> Tensor:
    """A flat tensor in this very memory."""
    if not memory:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype)


def pool_dtype(name: str) -> torch.dtype:
    """The dtype in which a file holds the part of this name."""
    dtype = _DTYPES.get(name, torch.uint8)
    return torch.uint8 if dtype in _AS_BYTES else dtype


class _Packer:
    def __init__(self) -> None:
        self.tensors: dict[torch.dtype, list[Tensor]] = {}

    def layout(self, value: Any, key: Key, index: Index) -> dict[str, Any]:
        if isinstance(value, Ragged):
            return self._ragged(value, key, index)
        if isinstance(value, Tensor):
            return self._tensor(value, key, index)
        if type(value) is NonTensorData:
            if problem := _not_json(value.data, ()):
                raise _refusal(key, index, problem)
            return {"type": "non_tensor", **_batch(value), "value": value.data}
        _require_depth(key, index)
        if is_lazy(value):
            value = converted(value)
        if type(value) is GroupStack:
            return self._group(value.group, key, index)
        if isinstance(value, LazyStackedTensorDict) and value.tensordicts:
            members = self._members(value.tensordicts, key, index)
            # Indexing can leave non-tensor data in a plain lazy stack, so the class doesn't tell.
            objects = all(member["type"].startswith("non_tensor") for member in members)
            return {
                "type": "non_tensor_stack" if objects else "stack",
                "dim": value.stack_dim,
                "name": value._td_dim_name,
                "members": members,
            }
        if isinstance(value, NonTensorStack):  # It has no members, and so no values.
            return {"type": "non_tensor", **_batch(value), "value": None}
        if isinstance(value, TensorDictBase):
            entries = self._entries(value, key, index)
            return {"type": "tensordict", **_batch(value), "entries": entries}
        if type(value) is list:
            return {"type": "list", "members": self._members(value, key, index)}
        name = type(value).__name__
        raise _refusal(key, index, f"a {name}: expected a tensordict, a tensor or a list of them")

    def _members(self, members: list[Any], key: Key, index: Index) -> list[Any]:
        return [self.layout(member, key, (*index, i)) for i, member in enumerate(members)]

    def _entries(self, data: TensorDictBase, key: Key, index: Index) -> dict[str, Any]:
        return {name: self.layout(entry, (*key, name), index) for name, entry in data.items()}

    def _group(self, group: Group, key: Key, index: Index) -> dict[str, Any]:
        shared = self.layout(group.shared, key, index)
        numbers = torch.from_numpy(np.array(group.kinds.numbers, np.int32))
        self._tensor(numbers, key, index)
        kinds = [
            {"order": group.names(i), "entries": self._entries(part, key, (*index, members[0]))}
            for i, (part, members) in enumerate(zip(group.parts, group.kinds.members))
        ]
        return {"type": "group", "dim": group.dim, "shared": shared, "kinds": kinds}

    def _ragged(self, lists: Ragged, key: Key, index: Index) -> dict[str, Any]:
        for sizes in sizes_of(lists):
            self._tensor(sizes, key, index)
        items = self._tensor(items_of(lists), key, index)
        return {
            "type": "ragged",
            "dtype": items["dtype"],
            "shape": lists.shape,
            "element": element_shape(lists),
            "items": items["shape"][0],
        }

    def _tensor(self, tensor: Tensor, key: Key, index: Index) -> dict[str, Any]:
        if not is_plain(tensor) or isinstance(tensor, UnbatchedTensor):
            raise _refusal(key, index, "a sparse, nested, unbatched or meta tensor")
        if tensor.dtype not in _NAMES:
            raise _refusal(key, index, f"a tensor of dtype {show_dtype(tensor.dtype)}")
        if tensor.ndim > limits.DIMS:
            raise _refusal(key, index, f"a tensor of more than {limits.DIMS} dims")
        self.tensors.setdefault(tensor.dtype, []).append(tensor)
        return {"type": "tensor", "dtype": _NAMES[tensor.dtype], "shape": tensor.shape}


def _batch(data: Any) -> dict[str, Any]:
    device = None if data.device is None else str(data.device)
    return {
        "batch_size": data.shape,
        "names": data.names or [None] * len(data.shape),
        "device": device,
    }


def _require_depth(key: Key, index: Index) -> None:
    if len(key) + len(index) >= limits.DEPTH:
        raise _refusal(key, index, f"data nested deeper than {limits.DEPTH} levels")


@torch.no_grad()
def _pool(dtype: torch.dtype, tensors: list[Tensor]) -> Tensor:
    sizes = [tensor.numel() for tensor in tensors]
    pool = torch.empty(sum(sizes), dtype=dtype, device="cpu")
    for room, tensor in zip(pool.split(sizes), tensors):
        room.view(tensor.shape).copy_(tensor)
    return pool.view(torch.uint8) if pool.dtype in _AS_BYTES else pool


def _not_json(value: Any, path: tuple[str | int, ...]) -> str | None:
    """The first part of `value` that wouldn't come back from JSON equal and of the same type.

    A NumPy number, which infos are full of, counts as the Python number that equals it.
    """
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    kind = type(value)
    if kind in (list, dict):
        if len(path) >= limits.DEPTH:
            return f"a value nested deeper than {limits.DEPTH} levels"
        for step, item in enumerate(value) if kind is list else value.items():
            if kind is dict and type(step) is not str:
                return _lost(f"the dict key {step!r}", path)
            if problem := _not_json(item, (*path, step)):
                return problem
        return None
    if kind is float:
        return None if math.isfinite(value) else _lost(f"the float {value}", path)
    if kind is int:
        return None if value.bit_length() <= 2048 else _lost("an integer of over 2048 bits", path)
    if value is None or kind in (str, bool):
        return None
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    return _lost(f"a value of type {name}", path)


def _lost(what: str, path: tuple[str | int, ...]) -> str:
    where = " at " + "".join(f"[{step!r}]" for step in path) if path else ""
    return f"{what}{where}, as JSON doesn't hold it exactly: convert it, or exclude the key"


def _refusal(key: Key, index: Index, what: str) -> SpecError:
    return fault(key, f"can't save {what}", index)


class _Agents(NamedTuple):
    """Those of one kind in a `block_stack` of version 2, which has the layout of just one."""

    number: int
    dim: int


class _Unpacker:
    def __init__(self, pools: dict[str, Tensor], copy: bool) -> None:
        self._pools, self._copy = pools, copy
        self._used = dict.fromkeys(pools, 0)

    def build(self, node: Node, depth: int) -> Any:
        kind = node["type"].choice(_ANYWHERE)
        if kind == "tensor":
            return self._tensor(node, node["dtype"].choice(_DTYPES), node["shape"].shape(0))
        if kind == "ragged":
            return self._ragged(node)
        if kind == "non_tensor":
            value, batch = node["value"].value, _read_batch(node)
            with node.blamed():
                return NonTensorData(value, **batch)
        node.require_depth(depth)
        if kind == "tensordict":
            return _tensordict(node, self._entries(node, depth), **_read_batch(node))
        if kind == "group":
            return self._group(node, depth)
        if kind == "block_stack":
            return self._block_stack(node, depth)
        members = [self.build(member, depth + 1) for member in node["members"].items()]
        if kind == "list":
            return members
        dim, name = node["dim"].integer(0, limits.DIMS), _dim_name(node["name"])
        if not members or any(isinstance(member, Tensor | list) for member in members):
            raise node["members"].unexpected("one or more tensordicts")
        with node.blamed():
            stack = _STACKS[kind](*members, stack_dim=dim, stack_dim_name=name)
            # Versions 1 and 2 have groups in this form too.
            return as_group(stack) if self._copy else stack

    def _entries(self, node: Node, depth: int) -> Entries:
        return {name: self.build(x, depth + 1) for name, x in node["entries"].fields().items()}

    def _ragged(self, node: Node) -> Ragged:
        shape, element = node["shape"].shape(0), node["element"].shape(-1)
        total, dims = node["items"].integer(0, _MOST_ITEMS), dynamic_dims(element)
        if not dims:
            raise node["element"].error("expected a shape with a dynamic dim of -1")
        sizes = [self._tensor(node, "int64", shape) for _ in dims]
        counts = torch.ones((), dtype=torch.float64, device="cpu")
        for own in sizes:
            if own.numel() and (least := int(own.min())) < 0:
                raise node.error(f"expected lengths of at least 0, found {least}")
            counts = counts * own
        if (found := float(counts.sum())) != total:
            raise node.error(f"expected lengths that add up to {total} items, found {found:.0f}")
        item = [size for size in element if size != -1]
        items = self._tensor(node, node["dtype"].choice(_DTYPES), (total, *item))
        return packed(items, sizes, dims)

    def _group(self, node: Node, depth: int) -> GroupStack:
        node["shared"]["type"].choice(("tensordict",))
        shape = node["shared"]["batch_size"].shape(0)
        dim = node["dim"].integer(0, limits.DIMS)
        if dim >= len(shape) or not shape[dim]:
            raise node["dim"].error(f"batch size {tuple(shape)} has no agents along dim {dim}")
        shared, forms = self.build(node["shared"], depth), list(node["kinds"].items())
        kinds = self._kinds(node["kinds"], shape[dim], len(forms))
        rest, orders = [], []
        for form, members in zip(forms, kinds.members):
            entries = self._entries(form, depth)
            for name in entries:
                if name in table_of(shared):
                    raise form["entries"].error(f"the key {show(name)} is shared too")
            own = spliced(shape, dim, dim + 1, (len(members),))
            rest.append(entries and table_of(_tensordict(form, entries, own)))
            orders.append(tuple(name.text() for name in form["order"].items()))
        return GroupStack.of(Group.of(kinds, dim, shared, rest, orders))

    def _block_stack(self, node: Node, depth: int) -> LazyStackedTensorDict:
        forms, parts = list(node["kinds"].items()), []
        kinds = self._kinds(node["members"], node["members"].integer(1), len(forms))
        for form, members in zip(forms, kinds.members):
            form["type"].choice(("tensordict",))
            dim = node["dim"].integer(0, len(form["batch_size"].shape(0)))
            parts.append(self._block(form, depth + 1, _Agents(len(members), dim)))
        if len({(spliced(part.shape, dim, dim + 1), part.device) for part in parts}) > 1:
            raise node["kinds"].error("expected kinds of one batch size and device")
        name = _dim_name(node["name"])
        with node.blamed():
            if len({tuple(part.names) for part in parts}) > 1:  # A group has one list of names.
                agents = kinds.by_member(part.unbind(dim) for part in parts)
                return LazyStackedTensorDict(*agents, stack_dim=dim, stack_dim_name=name)
            stack = group_of(parts, kinds, dim)
            stack._td_dim_name = name
            return stack

    def _block(self, node: Node, depth: int, agents: _Agents) -> Any:
        """An entry of all agents of a kind, which the file has one after another."""
        number, dim = agents
        if node["type"].choice(_IN_KINDS) == "tensor":
            shape = (number, *node["shape"].shape(0))
            block = self._tensor(node, node["dtype"].choice(_DTYPES), shape)
            with node.blamed():
                return block.movedim(0, dim)
        node.require_depth(depth)
        fields, batch = node["entries"].fields(), _read_batch(node)
        entries = {name: self._block(x, depth + 1, agents) for name, x in fields.items()}
        batch["batch_size"] = spliced(node["batch_size"].shape(0), dim, dim, (number,))
        if batch["names"]:
            batch["names"].insert(dim, None)
        return _tensordict(node, entries, **batch)

    def _kinds(self, node: Node, members: int, count: int) -> Kinds:
        """Each member's kind takes room in the file, which bounds the number of members."""
        numbers = self._tensor(node, "int32", (members,)).numpy()
        is_known = numbers.min() >= 0 and numbers.max() < count
        if not is_known or not (sizes := np.bincount(numbers, minlength=count)).all():
            raise node.error(f"expected members of each of the {count} kinds, and of no other")
        parts = np.split(numbers.argsort(kind="stable"), sizes.cumsum()[:-1])
        return kinds_of(tuple(tuple(part.tolist()) for part in parts))

    def _tensor(self, node: Node, name: str, shape: Shape) -> Tensor:
        dtype, pool = _DTYPES[name], self._pools.get(name)
        stored = pool_dtype(name)
        if pool is None or pool.dtype is not stored or pool.ndim != 1:
            raise node.error(f"the file has no flat tensor of {name} elements")
        start = self._used[name]
        stop = start + math.prod(shape) * dtype.itemsize // stored.itemsize
        if stop > pool.numel():
            raise node.error(f"the file has too few {name} elements for shape {tuple(shape)}")
        self._used[name] = stop
        with node.blamed():
            view = pool[start:stop].view(dtype).view(shape)
            return view.clone() if self._copy else _apart(view)


def _apart(view: Tensor) -> Tensor:
    """A part of a pool in the same memory, but with a storage of its own.

    Otherwise to pickle or deep-copy one entry would take all the others along.
    """
    raw = view.reshape(-1).view(torch.uint8)
    if raw.data_ptr() % view.itemsize:  # Complex numbers are stored as bytes, so at any address.
        raw = raw.clone()
    return tensor_over(raw.numpy().data, view.dtype).view(view.shape)


def _dim_name(node: Node) -> str | None:
    if not isinstance(node.value, str | None):
        raise node.unexpected("a name or null")
    return node.value


def _read_batch(node: Node) -> dict[str, Any]:
    batch_size = node["batch_size"].shape(-1)
    names = [name.value for name in node["names"].items()]
    if len(names) != len(batch_size) or not all(isinstance(name, str | None) for name in names):
        raise node["names"].unexpected(f"a name or null for each of {len(batch_size)} dims")
    device = None if node["device"].value is None else "cpu"
    return {"batch_size": batch_size, "names": named(names), "device": device}


def _tensordict(
    node: Node, entries: Entries, batch_size: Shape, names: Names = None, device: Any = None
) -> TensorDict:
    with node.blamed():
        if names or not batch_size or all(isinstance(x, Tensor) for x in entries.values()):
            return TensorDict(entries, batch_size, device=device, names=names)
        # Given its batch size at once, a tensordict without dim names would take those of an entry.
        data = TensorDict(entries, device=device)
        data.batch_size = torch.Size(batch_size)
        return data
