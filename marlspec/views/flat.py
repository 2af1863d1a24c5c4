"""The view with one float vector per agent."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.specs.base import Rows, TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import describe, is_plain
from marlspec.specs.discrete import DiscreteTensorSpec, MultiDiscreteTensorSpec, OneHotLeaf
from marlspec.specs.errors import SpecError, Violation, error_for
from marlspec.specs.interval import Interval
from marlspec.specs.layout import Column, Layout
from marlspec.specs.mapping import leaves_of
from marlspec.specs.place import Audit, Place
from marlspec.specs.ranges import UnboundedContinuousTensorSpec
from marlspec.specs.shapes import Shape, leading, spliced
from marlspec.views.entries import shape_problem, stack_alike
from marlspec.views.team import Seats, fault, simplified, stacks_in


class Flat:
    """A composite's data as one float vector, or a stack's as one per member, padded with zeros.

    Leaves follow each other in the spec's order, with indices as one-hots. The spec's batch dims
    stay. Data needs every key of the spec and may have others, which are ignored. The dtype is
    torch's default, or float64 if a leaf has that; integers are as exact as that dtype is.

    Attributes:
        spec: The spec of the vectors.
        mask: True on real entries, in the shape of `spec`.

    Raises:
        SpecError: If the spec has a dynamic dim or non-tensor data.

    >>> spec = CompositeSpec(gear=DiscreteTensorSpec(3), speed=UnboundedContinuousTensorSpec(1))
    >>> Flat(spec)(spec.encode({"gear": 2, "speed": [0.5]})).tolist()
    [0.0, 0.0, 1.0, 0.5]
    """

    def __init__(self, spec: TensorSpec) -> None:
        team = _prepared(spec)
        self._layout = Layout(team)
        self._shape = tuple(team.shape)
        self._dim: int | None = getattr(team, "dim", None)
        self._batch = self._shape
        kinds = ((0,),)
        if self._dim is not None:
            self._batch, kinds = spliced(self._shape, self._dim, self._dim + 1), team.kinds
        self._seats = [Seats(kind) for kind in kinds]
        firsts = {kind[0]: i for i, kind in enumerate(kinds)}
        self._segments: list[_Segment] = []
        self._widths = [0] * len(kinds)
        for column in self._layout.columns:
            i = 0 if self._dim is None else firsts[column.rows[0][0]]
            self._segments.append(_Segment(column, len(self._batch), i, len(kinds[i])))
            self._widths[i] += self._segments[-1].width

        leaves = [column.leaf for column in self._layout.columns]
        floats = [leaf.dtype for leaf in leaves if leaf.dtype and leaf.dtype.is_floating_point]
        self._dtype = reduce(torch.promote_types, floats, torch.get_default_dtype())
        device = leaves[0].device if leaves else team.device
        shape = (*self._shape, max(self._widths))
        self.spec = UnboundedContinuousTensorSpec(shape, device, self._dtype)
        real = [
            torch.ones((*self._batch, len(kind), width), dtype=torch.bool, device=device)
            for kind, width in zip(kinds, self._widths)
        ]
        self.mask = self._assemble(real, 0)

    def __call__(self, data: TensorDictBase) -> Tensor:
        """The vectors of `data`, behind its leading dims."""
        lead = tuple(self._layout.spec._lead(data) or ())
        batch = (*lead, *self._batch)
        parts: list[list[Tensor]] = [[] for _ in self._seats]
        for segment, rows in zip(self._segments, self._layout.split(data, lead)):
            parts[segment.kind].append(segment.encode(rows, lead, self._dtype))
        device = next((own[0].device for own in parts if own), self.spec.device)
        blocks = [
            (own[0] if len(own) == 1 else torch.cat(own, -1))
            if own
            else torch.zeros((*batch, len(seats.members), 0), dtype=self._dtype, device=device)
            for own, seats in zip(parts, self._seats)
        ]
        return self._assemble(blocks, len(lead))

    def inverse(self, dense: Tensor) -> TensorDictBase:
        """The data of these vectors. Integers are rounded, and a choice is its highest entry."""
        lead = leading(dense.shape, self.spec.ndim) if is_plain(dense) else ()
        if not is_plain(dense) or dense.shape[len(lead) :] != self.spec.shape:
            expected = tuple(self.spec.shape)
            raise SpecError(f"expected a shape that ends in {expected}, found {describe(dense)}")
        table = (
            dense.unsqueeze(-2) if self._dim is None else dense.movedim(len(lead) + self._dim, -2)
        )
        batch = table.shape[:-2]
        pieces: list[Tensor] = []
        for i, (seats, width) in enumerate(zip(self._seats, self._widths)):
            block = seats.take(table, len(batch), (*batch, len(seats.members), width))
            widths = [segment.width for segment in self._segments if segment.kind == i]
            pieces.extend(block.split(widths, -1) if widths else ())
        columns = [segment.decode(piece, lead) for segment, piece in zip(self._segments, pieces)]
        data: TensorDictBase = self._layout.join(columns, lead)
        return self._layout.spec.zero(lead) if data is None else data

    def _assemble(self, blocks: list[Tensor], lead_ndim: int) -> Tensor:
        """Blocks of shape `(..., members, width)` as one tensor in the spec's layout."""
        if self._dim is None:
            return blocks[0].squeeze(-2)
        batch = blocks[0].shape[:-2]
        table = blocks[0].new_zeros((*batch, self._shape[self._dim], self.spec.shape[-1]))
        for seats, block in zip(self._seats, blocks):
            seats.put(table, len(batch), block)
        return table.movedim(-2, lead_ndim + self._dim)


def _is_index(leaf: object) -> bool:
    return isinstance(leaf, DiscreteTensorSpec | MultiDiscreteTensorSpec)


def _prepared(given: TensorSpec) -> Any:
    """The spec as a dense composite or one stack, in which each member has a single width."""
    spec = simplified(given)
    if isinstance(spec, CompositeSpec) and any(
        _is_index(leaf) and leaf.ndim - leaf._choices_ndim < spec.ndim
        for _, leaf in leaves_of(spec)
    ):
        spec = spec._as_stack(spec.ndim - 1)
    for model in [spec] if isinstance(spec, CompositeSpec) else spec._models():
        for key, stack in stacks_in(model):
            if stack.dim < model.ndim:
                problem = "expected members that differ along one batch dim, found two"
                raise fault(key, f"{problem}: build a view of the inner stack")
        for key, leaf in leaves_of(model):
            if leaf.dtype is None:
                problem = "expected tensors, found non-tensor data"
                raise fault(key, f"{problem}: leave it out with spec.exclude(key)")
            if _is_index(leaf) and leaf.ndim - leaf._choices_ndim < model.ndim:
                problem = "expected one nvec for the whole batch, found one that runs across it"
                raise fault(key, f"{problem}: build a view of one position")
    return spec


class _Segment:
    """The stretch of a kind's vectors that holds one column."""

    def __init__(self, column: Column, batch_ndim: int, kind: int, members: int) -> None:
        self.kind, self._members, self._batch_ndim = kind, members, batch_ndim
        self._column = column
        leaf: Any = column.leaf
        self._leaf = leaf
        self._encoded: Shape = tuple(self._leaf.shape[batch_ndim:])
        if _is_index(self._leaf):
            choices = leading(self._encoded, self._leaf._choices_ndim)
            self._encoded = (*choices, leaf._choices.total)
        self.width = len(column.rows) // members * math.prod(self._encoded)
        self._whole_dtype = Interval.between(-np.inf, np.inf, leaf.dtype)

    def encode(self, rows: Rows, lead: Shape, dtype: torch.dtype) -> Tensor:
        """The column's values as `(..., members, width)`."""
        key, leaf, places = self._column.key, self._leaf, self._column.rows
        shape, axis = (*lead, *leaf.shape), len(lead) + self._batch_ndim
        block = stack_alike(rows, axis)
        if not is_plain(block) or rows[0].shape != shape:
            problems = [(at, shape_problem(row, shape)) for at, row in zip(places, rows)]
            if violations := [Violation(key, at, why) for at, why in problems if why]:
                raise error_for(violations)
            block = torch.stack([row.to(dtype) for row in rows], axis)
        if _is_index(leaf):
            if not leaf._contains(block.double()).all():
                audit = Audit()
                leaf._audit_values(block.double().movedim(axis, 0), Place(key, lead, places), audit)
                audit.raise_any()
            picks = (*block.shape[: block.ndim - leaf._choices_ndim], len(leaf._choices.sizes))
            block = leaf._choices.one_hot(block.long().reshape(picks))
        return block.to(dtype).reshape(*shape[:axis], self._members, self.width)  # type: ignore[no-any-return]

    def decode(self, piece: Tensor, lead: Shape) -> Rows:
        """The inverse of `encode`."""
        leaf, axis = self._leaf, len(lead) + self._batch_ndim
        block = piece.reshape(*piece.shape[:axis], len(self._column.rows), *self._encoded)
        if _is_index(leaf):
            block = leaf._from_picks(leaf._choices.best(block))
        elif leaf.dtype.is_floating_point:
            block = block.to(leaf.dtype)
        elif isinstance(leaf, OneHotLeaf):
            # An unobserved agent's one-hots are all zeros, and stay so.
            block = (leaf._nearest(block).bool() & block.any(-1, keepdim=True)).to(leaf.dtype)
        else:
            block = self._whole_dtype.nearest(block)
        return block.unbind(axis)
