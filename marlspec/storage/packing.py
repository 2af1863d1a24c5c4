"""Data as a JSON layout beside one flat tensor for each dtype, and back.

Keys appear only in the layout, so any string can be one. A rollout that is lazy in time has a
great many small tensors, more than a safetensors header could list one by one. A lazy stack of
like members is laid out once per kind, and loads in blocks.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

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
from marlspec.data.block_stack import BlockStack, members_of, stack_dim_name
from marlspec.data.blocks import Block
from marlspec.data.errors import Index, Key, SpecError, Violation, error_for, show_dtype
from marlspec.data.kinds import Kinds, kinds_of
from marlspec.data.values import is_lazy, is_plain
from marlspec.storage import limits
from marlspec.storage.document import Node, inside
from marlspec.storage.per_kind import blocks_in, empty_entries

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
_ANYWHERE = (*_IN_KINDS, "non_tensor", "list", "block_stack", *_STACKS)

Elements = Tensor | list[Tensor]
"""A tensor, or like tensors that are stored as their stack."""


def pack(data: Any) -> tuple[str, dict[str, Tensor]]:
    """The layout of `data`, and copies of its elements by the name of their dtype."""
    packer = _Packer()
    tree = packer.layout(data, (), ())
    layout = json.dumps(tree, allow_nan=False, separators=(",", ":"), default=np.generic.item)
    pools = {_NAMES[dtype]: _pool(dtype, tensors) for dtype, tensors in packer.tensors.items()}
    # Changes in place can leave a tensordict in a state that its constructor refuses. That must
    # show now, before an earlier save is replaced by one that doesn't load.
    with inside("can't save data that tensordict can't build again"):
        unpack(Node.parse(layout), pools, lambda view: view)
    return layout, pools


def unpack(layout: Node, pools: dict[str, Tensor], finish: Callable[[Tensor], Tensor]) -> Any:
    """The inverse of `pack`, on the CPU. Each tensor is what `finish` makes of a pool's view."""
    return _Unpacker(pools, finish).build(layout, 1)


def pool_dtype(name: str) -> torch.dtype:
    """The dtype in which a file holds the part of this name."""
    dtype = _DTYPES.get(name, torch.uint8)
    return torch.uint8 if dtype in _AS_BYTES else dtype


class _Packer:
    def __init__(self) -> None:
        self.tensors: dict[torch.dtype, list[Elements]] = {}
        self._empty_entries = 0

    def layout(self, value: Any, key: Key, index: Index) -> dict[str, Any]:
        if isinstance(value, Tensor):
            return self._tensor(value, value, key, index)
        if type(value) is NonTensorData:
            if problem := _not_json(value.data, ()):
                raise _refusal(key, index, problem)
            return {"type": "non_tensor", **_batch(value), "value": value.data}
        _require_depth(key, index)
        if is_lazy(value) and (found := blocks_in(value)) is not None:
            return self._per_kind(value, *found, key, index)
        if isinstance(value, LazyStackedTensorDict) and value.tensordicts:
            members = self._members(value.tensordicts, key, index)
            # Indexing can leave non-tensor data in a plain lazy stack, so the class doesn't tell.
            objects = all(member["type"].startswith("non_tensor") for member in members)
            return _stack("non_tensor_stack" if objects else "stack", value, members)
        if isinstance(value, NonTensorStack):  # It has no members, and so no values.
            return {"type": "non_tensor", **_batch(value), "value": None}
        if isinstance(value, TensorDictBase):
            entries = {name: self.layout(v, (*key, name), index) for name, v in value.items()}
            return {"type": "tensordict", **_batch(value), "entries": entries}
        if type(value) is list:
            return {"type": "list", "members": self._members(value, key, index)}
        name = type(value).__name__
        raise _refusal(key, index, f"a {name}: expected a tensordict, a tensor or a list of them")

    def _members(self, members: list[Any], key: Key, index: Index) -> list[Any]:
        return [self.layout(member, key, (*index, i)) for i, member in enumerate(members)]

    def _per_kind(
        self, stack: Any, kinds: Kinds, blocks: Sequence[Block], key: Key, index: Index
    ) -> dict[str, Any]:
        empty = self._empty_entries + sum(map(empty_entries, blocks))
        if empty > limits.ENTRIES:  # Written out, they take room in the file and need no limit.
            in_blocks = getattr(stack, "blocks", None) is not None
            members = kinds.by_member(map(members_of, blocks)) if in_blocks else stack.tensordicts
            return _stack("stack", stack, self._members(members, key, index))
        self._empty_entries = empty
        numbers = torch.empty(kinds.count, dtype=torch.int32, device="cpu")
        for number, positions in enumerate(kinds.indices):
            numbers[positions] = number
        self.tensors.setdefault(numbers.dtype, []).append(numbers)
        forms = [self._kind(b, key, (*index, kind[0])) for b, kind in zip(blocks, kinds.members)]
        return _stack("block_stack", stack, kinds.count) | {"kinds": forms}

    def _kind(self, values: Any, key: Key, index: Index) -> dict[str, Any]:
        """The layout of one member, for the elements of all."""
        if type(values) is not Block:
            return self._tensor(values[0], values, key, index)
        _require_depth(key, index)
        entries = {name: self._kind(v, (*key, name), index) for name, v in values.items()}
        return {"type": "tensordict", **_batch(values), "entries": entries}

    def _tensor(self, tensor: Tensor, elements: Elements, key: Key, index: Index) -> dict[str, Any]:
        if not is_plain(tensor) or isinstance(tensor, UnbatchedTensor):
            raise _refusal(key, index, "a sparse, nested, unbatched or meta tensor")
        if tensor.dtype not in _NAMES:
            raise _refusal(key, index, f"a tensor of dtype {show_dtype(tensor.dtype)}")
        if tensor.ndim > limits.DIMS:
            raise _refusal(key, index, f"a tensor of more than {limits.DIMS} dims")
        self.tensors.setdefault(tensor.dtype, []).append(elements)
        return {"type": "tensor", "dtype": _NAMES[tensor.dtype], "shape": tensor.shape}


def _batch(data: Any) -> dict[str, Any]:
    device = None if data.device is None else str(data.device)
    return {
        "batch_size": data.shape,
        "names": data.names or [None] * len(data.shape),
        "device": device,
    }


def _stack(kind: str, stack: Any, members: list[Any] | int) -> dict[str, Any]:
    return {"type": kind, "dim": stack.stack_dim, "name": stack_dim_name(stack), "members": members}


def _require_depth(key: Key, index: Index) -> None:
    if len(key) + len(index) >= limits.DEPTH:
        raise _refusal(key, index, f"data nested deeper than {limits.DEPTH} levels")


@torch.no_grad()
def _pool(dtype: torch.dtype, parts: list[Elements]) -> Tensor:
    sizes = [len(x) * x[0].numel() if isinstance(x, list) else x.numel() for x in parts]
    pool = torch.empty(sum(sizes), dtype=dtype, device="cpu")
    for room, part in zip(pool.split(sizes), parts):
        tensor = torch.stack(part) if isinstance(part, list) else part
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
    return error_for([Violation(key, index, f"can't save {what}")])


class _Unpacker:
    def __init__(self, pools: dict[str, Tensor], finish: Callable[[Tensor], Tensor]) -> None:
        self._pools, self._finish = pools, finish
        self._used = dict.fromkeys(pools, 0)
        self._empty_entries = 0

    def build(self, node: Node, depth: int, lead: tuple[int, ...] = ()) -> Any:
        """Within a kind, `lead` is the number of its members, which are built as one."""
        kind = node["type"].choice(_IN_KINDS if lead else _ANYWHERE)
        if kind == "tensor":
            name, shape = node["dtype"].choice(_DTYPES), node["shape"].shape(0)
            return self._tensor(node, name, (*lead, *shape))
        if kind == "non_tensor":
            value, batch = node["value"].value, _read_batch(node)
            with node.blamed():
                return NonTensorData(value, **batch)
        node.require_depth(depth)
        if kind == "tensordict":
            fields = node["entries"].fields()
            entries = {name: self.build(entry, depth + 1, lead) for name, entry in fields.items()}
            batch = _read_batch(node, lead)
            with node.blamed():
                return _tensordict(entries, **batch)
        if kind == "block_stack":
            return self._block_stack(node, depth)
        members = [self.build(member, depth + 1) for member in node["members"].items()]
        if kind == "list":
            return members
        dim, name = node["dim"].integer(0, limits.DIMS), node["name"].value
        if not members or any(isinstance(member, Tensor | list) for member in members):
            raise node["members"].unexpected("one or more tensordicts")
        with node.blamed():
            return _STACKS[kind](*members, stack_dim=dim, stack_dim_name=name)

    def _block_stack(self, node: Node, depth: int) -> BlockStack:
        forms, blocks = list(node["kinds"].items()), []
        kinds = self._kinds(node["members"], len(forms))
        for form, own in zip(forms, kinds.members):
            form["type"].choice(("tensordict",))
            blocks.append(Block.of(self.build(form, depth + 1, (len(own),)), 0))
        if len({(block.shape, block.device) for block in blocks}) > 1:
            raise node["kinds"].error("expected kinds of one batch size and device")
        self._empty_entries += sum(map(empty_entries, blocks))
        if self._empty_entries > limits.ENTRIES:
            raise node.error(f"past the limit of {limits.ENTRIES:,} entries without elements")
        dim, name = node["dim"].integer(0, len(blocks[0].shape)), node["name"].value
        if not isinstance(name, str | None):
            raise node["name"].unexpected("a name or null")
        return BlockStack.of(kinds, blocks, dim, name)

    def _kinds(self, node: Node, count: int) -> Kinds:
        """Each member's kind takes room in the file, which bounds the number of members."""
        numbers = self._tensor(node, "int32", (node.integer(1),)).numpy()
        is_known = numbers.min() >= 0 and numbers.max() < count
        if not is_known or not (sizes := np.bincount(numbers, minlength=count)).all():
            raise node.error(f"expected members of each of the {count} kinds, and of no other")
        parts = np.split(numbers.argsort(kind="stable"), sizes.cumsum()[:-1])
        return kinds_of(tuple(tuple(part.tolist()) for part in parts))

    def _tensor(self, node: Node, name: str, shape: tuple[int, ...]) -> Tensor:
        dtype, pool = _DTYPES[name], self._pools.get(name)
        stored = pool_dtype(name)
        if pool is None or pool.dtype is not stored or pool.ndim != 1:
            raise node.error(f"the file has no flat tensor of {name} elements")
        start = self._used[name]
        stop = start + math.prod(shape) * dtype.itemsize // stored.itemsize
        if stop > pool.numel():
            raise node.error(f"the file has too few {name} elements for shape {shape}")
        self._used[name] = stop
        with node.blamed():
            return self._finish(pool[start:stop].view(dtype).view(shape))


def _read_batch(node: Node, lead: tuple[int, ...] = ()) -> dict[str, Any]:
    batch_size = node["batch_size"].shape(0 if lead else -1)
    names = [name.value for name in node["names"].items()]
    if len(names) != len(batch_size) or not all(isinstance(name, str | None) for name in names):
        raise node["names"].unexpected(f"a name or null for each of {len(batch_size)} dims")
    return {
        "batch_size": torch.Size((*lead, *batch_size)),
        "names": [None] * len(lead) + names if any(name is not None for name in names) else None,
        "device": None if node["device"].value is None else "cpu",
    }


def _tensordict(entries: dict[str, Any], batch_size: Any, names: Any, device: Any) -> TensorDict:
    if names or not batch_size or all(isinstance(entry, Tensor) for entry in entries.values()):
        return TensorDict(entries, batch_size, device=device, names=names)
    # Given its batch size at once, a tensordict without dim names would take those of an entry.
    data = TensorDict(entries, device=device)
    data.batch_size = batch_size
    return data
