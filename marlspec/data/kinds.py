"""How the members of a stack are sorted into kinds."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from marlspec.data.arrays import take_rows
from marlspec.data.compiling import constant, lasting_tensors

T = TypeVar("T")
Partition = tuple[tuple[int, ...], ...]


def as_index(positions: Sequence[int]) -> slice | Tensor:
    """An index of these positions: a slice if they are evenly spaced, since that gives a view."""
    step = max(positions[1] - positions[0], 1) if len(positions) > 1 else 1
    if list(positions) == list(range(positions[0], positions[-1] + 1, step)):
        return slice(positions[0], positions[-1] + 1, step)
    with lasting_tensors():
        return torch.tensor(positions, device="cpu")


class Piece(NamedTuple):
    """Some members of one kind."""

    kind: int
    where: slice | Tensor | None
    """Where they lie within the kind; `None` if they are all of it."""


class Kinds:
    """The positions of each kind's members, in rising order. Get one from `kinds_of`."""

    def __init__(self, members: Partition) -> None:
        self.members = members
        self.count = sum(map(len, members))
        self.sizes = [torch.Size([len(kind)]) for kind in members]

    def __reduce__(self) -> tuple[Any, ...]:
        return kinds_of, (self.members,)

    @cached_property
    def indices(self) -> list[slice | Tensor]:
        return [as_index(kind) for kind in self.members]

    @cached_property
    def numbers(self) -> list[int]:
        """For each member, the number of its kind."""
        return self.by_member([i] * len(kind) for i, kind in enumerate(self.members))

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """For each member, the number of its kind and its position within that."""
        return self.by_member(
            [(kind, i) for i in range(len(members))] for kind, members in enumerate(self.members)
        )

    @cached_property
    def signature(self) -> bytes:
        """Equal exactly for equal kinds. Unlike a tuple, it is hashed only once."""
        return array("q", self.numbers).tobytes()

    @cached_property
    def paths(self) -> list[list[tuple[int]]]:
        """`members`, with each position as an index of its own."""
        return [[(i,) for i in kind] for kind in self.members]

    @cached_property
    def _order(self) -> list[int]:
        """Where each member comes if they are sorted by kind."""
        by_kind = list(chain.from_iterable(self.members))
        return sorted(range(self.count), key=by_kind.__getitem__)

    @cached_property
    def _order_index(self) -> Tensor | None:
        """The same as an index; `None` if the members are sorted already."""
        index = as_index(self._order)
        return index if isinstance(index, Tensor) else None

    def by_kind(self, members: Sequence[T]) -> list[list[T]]:
        return [[members[i] for i in kind] for kind in self.members]

    def by_member(self, parts: Iterable[Iterable[T]]) -> list[T]:
        """The inverse of `by_kind`."""
        return list(map(list(chain.from_iterable(parts)).__getitem__, self._order))

    def split(self, whole: Tensor, axis: int, to: int = 0) -> list[Tensor]:
        """Each kind's part of a tensor that has all members along `axis`, with them along `to`.

        The parts may be views.
        """
        if axis != to:
            whole = whole.movedim(axis, to)
        if len(self.members) == 1:
            return [whole]
        return [whole[index] for index in _indices(self, to)]

    def join(self, blocks: Sequence[Tensor], axis: int, source: int = 0) -> Tensor:
        """The inverse of `split`, as a new contiguous tensor."""
        whole, order = torch.cat(tuple(blocks), source), _member_order(self)
        if order is not None:
            whole = take_rows(whole, order) if source == 0 else whole[along(source, order)]
        return whole if axis == source else whole.movedim(source, axis).contiguous()


def along(dim: int, index: Any) -> tuple[Any, ...]:
    """An index of one dim, as one of all dims up to it."""
    return (slice(None),) * dim + (index,)


# `torch.compile` can't trace the first use of a cached property.
@constant
def _member_order(kinds: Kinds) -> Tensor | None:
    return kinds._order_index


@constant
@lru_cache(maxsize=1024)
def _indices(kinds: Kinds, dim: int) -> list[Any]:
    return [along(dim, index) for index in kinds.indices] if dim else kinds.indices


@lru_cache(maxsize=1024)
def kinds_of(members: Partition) -> Kinds:
    """One object for equal partitions, so that a hot path can compare them with `is`."""
    return Kinds(members)


def sorted_by(labels: Iterable[Hashable]) -> Kinds:
    """The kinds of members that have these labels, in order of first appearance."""
    found: dict[Hashable, list[int]] = {}
    for position, label in enumerate(labels):
        found.setdefault(label, []).append(position)
    return kinds_of(tuple(map(tuple, found.values())))


@lru_cache(maxsize=1024)
def one_kind(count: int) -> Kinds:
    """So many members that are all alike."""
    return kinds_of((tuple(range(count)),))


def joined_by(kinds: Kinds, labels: Iterable[Hashable]) -> Kinds:
    """The result of joining those of `kinds` that have equal labels."""
    numbers: dict[Hashable, int] = {}
    return _renumbered(kinds, tuple(numbers.setdefault(label, len(numbers)) for label in labels))


@lru_cache(maxsize=1024)
def _renumbered(kinds: Kinds, numbers: tuple[int, ...]) -> Kinds:
    return sorted_by(numbers[old] for old in kinds.numbers)


@lru_cache(maxsize=1024)
def crossed(first: Kinds, second: Kinds) -> Kinds:
    """The kinds of members that are alike in both."""
    return sorted_by(zip(first.numbers, second.numbers))


@constant
@lru_cache(maxsize=1024)
def overlap(source: Kinds, target: Kinds) -> list[tuple[list[Piece], Kinds]]:
    """For each kind of `target`: its pieces in `source`, and how these interleave within it."""
    result = []
    for own in target.by_kind(source.places):
        interleaving, pieces = sorted_by(kind for kind, _ in own), []
        for part in interleaving.by_kind(own):
            kind, positions = part[0][0], tuple(i for _, i in part)
            is_all = len(positions) == len(source.members[kind])
            pieces.append(Piece(kind, None if is_all else as_index(positions)))
        result.append((pieces, interleaving))
    return result
