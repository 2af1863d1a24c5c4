"""Blocks: the values of like members side by side, with the members along the first dim."""

from collections.abc import Callable, Collection, ItemsView, Iterator, KeysView, Sequence
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.errors import Key
from marlspec.data.kinds import Kinds, Piece, overlap
from marlspec.data.shapes import Shape, spliced
from marlspec.data.values import MISSING, is_plain

Names = list[Any] | None
"""A name or `None` for each batch dim; `None` if no dim has a name."""


class Block:
    """The tensordicts of `count` members, as their `Values` by name.

    Attributes:
        shape: The batch size of one member. `device` and `names` are one member's too.
        members: The members' own tensordicts, once they are made. `entries` is empty from then on.
    """

    __slots__ = ("count", "device", "entries", "members", "names", "shape")

    def __init__(
        self,
        entries: dict[str, Any],
        count: int,
        shape: Shape,
        device: torch.device | None = None,
        names: Names = None,
    ) -> None:
        self.entries, self.count, self.shape = entries, count, shape
        self.device, self.names = device, names
        self.members: list[TensorDict] | None = None

    @classmethod
    def of(cls, dense: TensorDictBase, axis: int) -> "Block":
        """A view of a dense tensordict that has its members along `axis`."""
        entries: dict[str, Any] = {}
        for name, value in dense.items():
            if type(value) is Tensor and not value.is_nested:
                entries[name] = value.movedim(axis, 0) if axis else value
            elif type(value) is TensorDict:
                entries[name] = cls.of(value, axis)
            else:
                entries[name] = list(value.unbind(axis))
        batch, names = dense.batch_size, dense.names
        del names[axis]
        return cls(entries, batch[axis], spliced(batch, axis, axis + 1), dense.device, named(names))

    def __len__(self) -> int:
        return self.count

    def like(self, entries: dict[str, Any]) -> "Block":
        return Block(entries, self.count, self.shape, self.device, self.names)

    def is_whole(self) -> bool:
        """Whether it holds nothing but tensors, at any depth, and no member has been made."""
        for values in self.entries.values():
            if type(values) is not Tensor and not (type(values) is Block and values.is_whole()):
                return False
        return self.members is None

    def is_contiguous(self) -> bool:
        """Whether each tensor of a whole block is."""
        return all([values.is_contiguous() for values in self.entries.values()])  # noqa: C419

    def walk(self) -> Iterator["Block"]:
        """This block and all that are nested in it."""
        yield self
        for values in self.entries.values():
            if type(values) is Block:
                yield from values.walk()

    # As a tensordict has them, so that one function serves both

    def items(self) -> ItemsView[str, Any]:
        return self.entries.items()

    def keys(self) -> KeysView[str]:
        return self.entries.keys()

    def get(self, name: str, default: Any = None) -> Any:
        return self.entries.get(name, default)

    def __delitem__(self, name: str) -> None:
        del self.entries[name]

    def set(self, name: str, values: Any) -> None:
        """Holds a tensor or a whole block, on this block's device and with its dim names."""
        if self.device is not None and values.device != self.device:
            values = values.to(self.device)
        if type(values) is Block and self.names and self.names != values.names:
            values = values.copy()
            values.rename(self.names)
        self.entries[name] = values

    # These take whole blocks

    def map(self, change: Callable[[Tensor], Tensor]) -> "Block":
        return self.like(
            {n: v.map(change) if type(v) is Block else change(v) for n, v in self.entries.items()}
        )

    def copy(self) -> "Block":
        """New blocks that hold the same tensors."""
        return self.like({n: v.copy() if type(v) is Block else v for n, v in self.entries.items()})

    def to(self, device: torch.device) -> "Block":
        moved = self.map(lambda tensor: tensor.to(device))
        for block in moved.walk():
            block.device = device
        return moved

    def rename(self, names: Sequence[str | None]) -> None:
        """Names the first dims, here and in nested blocks."""
        for block in self.walk():
            block.names = named([*names, *(block.names or [None] * len(block.shape))[len(names) :]])

    def rebatch(self, shape: Shape, names: Sequence[str | None]) -> None:
        """Takes on a new batch size. A nested block keeps any further dims that it has."""
        ndim = len(self.shape)
        for block in self.walk():
            further = (block.names or [None] * len(block.shape))[ndim:]
            block.shape, block.names = (*shape, *block.shape[ndim:]), named([*names, *further])

    def find(self, key: Key) -> Any:
        """The values under a nested key, or `None`."""
        values: Any = self
        for name in key:
            values = values.entries.get(name) if type(values) is Block else None
        return values


Values: TypeAlias = Tensor | Block | list[Any]
"""A value for each of some members.

Like tensors are one tensor, and like tensordicts one `Block`. Anything else is a list, with
`MISSING` for a member that has no value.
"""


def named(names: Sequence[str | None]) -> Names:
    return None if names.count(None) == len(names) else list(names)


def stacked(values: Values) -> Tensor | None:
    """The values as one tensor; `None` unless they are tensors of one shape, dtype and device."""
    if not isinstance(values, list):
        return None if isinstance(values, Block) else values
    first = values[0]
    if not is_plain(first):
        return None
    if len(values) == 1:
        return first.unsqueeze(0)
    dtype = first.dtype
    for value in values:
        if not isinstance(value, Tensor) or value.dtype is not dtype:
            return None
    try:
        return torch.stack(values)
    except RuntimeError:
        return None


def unstacked(block: Tensor) -> Sequence[Tensor]:
    """Each member's part of a tensor, in the same memory.

    Views from `unbind` share a version counter, so a write to one would break `backward` through
    the others. These each have their own.
    """
    shape = block.shape
    if shape[0] == 1:
        return (block[0],)
    if len(shape) > 1 and block.is_contiguous():
        return block.flatten(0, 1).unsafe_split_with_sizes([shape[1]] * shape[0])
    if block.requires_grad:
        return [part[0] for part in block.unsafe_split(1)]
    return [part.data for part in block.unbind()]


def regroup(
    blocks: Sequence[Block], source: Kinds, target: Kinds, names: Collection[str] | None = None
) -> Sequence[Values]:
    """The blocks of one sorting into kinds, as those of another; only `names`, if given.

    An entry whose members aren't alike within a new kind becomes a list.
    """
    if source is target:
        return blocks
    if names is not None:
        blocks = [b.like({n: v for n, v in b.items() if n in names}) for b in blocks]
    return [
        _joined([_part(blocks[piece.kind], piece) for piece in pieces], interleaving)
        for pieces, interleaving in overlap(source, target)
    ]


def _part(values: Any, piece: Piece) -> Any:
    if piece.where is None:
        return values
    if type(values) is list:
        return [values[i] for i in piece.positions]
    if type(values) is not Block:
        return values[piece.where]
    part = values.like({name: _part(inner, piece) for name, inner in values.items()})
    part.count = len(piece.positions)
    return part


def _joined(parts: list[Any], kinds: Kinds) -> Any:
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(isinstance(p, Tensor) for p in parts):
        # Not as a set, since the sizes that `torch.export` leaves open have no hash.
        forms = [(p.shape[1:], p.dtype, p.device) for p in parts]
        if all(form == forms[0] for form in forms):
            return kinds.join(parts, 0)
    elif all(
        type(p) is Block and (p.shape, p.device) == (first.shape, first.device) for p in parts
    ):
        entries = {
            name: _joined([p.get(name, [MISSING] * p.count) for p in parts], kinds)
            for name in dict.fromkeys(name for p in parts for name in p.entries)
        }
        return Block(entries, kinds.count, first.shape, first.device, first.names)
    return kinds.by_member(map(_listed, parts))


def _listed(values: Any) -> Sequence[Any]:
    if type(values) is not Block:
        return values if type(values) is list else unstacked(values)
    columns = {name: _listed(inner) for name, inner in values.items()}
    tables = (
        {name: column[i] for name, column in columns.items() if column[i] is not MISSING}
        for i in range(values.count)
    )
    return [TensorDict(table, values.shape, values.device, values.names) for table in tables]
