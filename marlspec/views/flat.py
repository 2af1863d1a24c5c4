"""The view with one float vector per agent."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.errors import Place, SpecError, error_for, fault, locate
from marlspec.data.layout import Column
from marlspec.data.shapes import Shape, leading, spliced
from marlspec.data.teams import Values, members_of, stacked
from marlspec.data.values import MISSING, describe, form_problem, is_plain
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import as_stack, layout_of, lead_of, representatives_of
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.discrete import DiscreteTensorSpec, MultiDiscreteTensorSpec, OneHotLeaf
from marlspec.specs.leaves.interface import (
    choices_ndim,
    choices_of,
    from_picks,
    interval_of,
    nearest,
    require_inside,
)
from marlspec.specs.leaves.interval import Interval
from marlspec.specs.leaves.ranges import UnboundedContinuousTensorSpec
from marlspec.specs.mapping import leaves_of
from marlspec.views.dense import Positions
from marlspec.views.team import require_fixed_shapes, simplified, stacks_in


class Flat:
    """A composite's data as one float vector, or a stack's as one per member, padded with zeros.

    Leaves follow each other in the spec's order, with indices as one-hots. The spec's batch dims
    stay. A stack inside a composite is laid out kind by kind, without padding. Data needs every
    key of the spec and may have others, which are ignored.

    The dtype is torch's default, or float64 if a leaf has that. In float32, integers are exact up
    to `2**24`. In compiled code, an index outside its spec is a `RuntimeError` that names only the
    key.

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
        self._team, self._layout = team, layout_of(team)
        self._shape = tuple(team.shape)
        self._dim: int | None = getattr(team, "dim", None)
        self._batch = self._shape
        kinds = ((0,),)
        if self._dim is not None:
            self._batch, kinds = spliced(self._shape, self._dim, self._dim + 1), team.kinds
        self._kinds = [Positions(kind) for kind in kinds]
        firsts = {kind[0]: i for i, kind in enumerate(kinds)}
        self._segments: list[_Segment] = []
        self._widths = [0] * len(kinds)
        for column in self._layout.columns:
            i = 0 if self._dim is None else firsts[column.members[0][0]]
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
        lead = tuple(lead_of(self._team, data) or ())
        batch = (*lead, *self._batch)
        parts: list[list[Tensor]] = [[] for _ in self._kinds]
        found = self._layout.split(data, lead)
        for i, segment in enumerate(self._segments):
            parts[segment.kind].append(segment.encode(found.get(i), lead, self._dtype))
        device = next((own[0].device for own in parts if own), self.spec.device)
        blocks = [
            (own[0] if len(own) == 1 else torch.cat(own, -1))
            if own
            else torch.zeros((*batch, len(kind.members), 0), dtype=self._dtype, device=device)
            for own, kind in zip(parts, self._kinds)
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
        for i, (kind, width) in enumerate(zip(self._kinds, self._widths)):
            block = kind.take(table, len(batch), (*batch, len(kind.members), width))
            widths = [segment.width for segment in self._segments if segment.kind == i]
            pieces.extend(block.split(widths, -1) if widths else ())
        columns = {i: self._segments[i].decode(piece, lead) for i, piece in enumerate(pieces)}
        if self._team.device is not None:
            columns = {i: block.to(self._team.device) for i, block in columns.items()}
        data: TensorDictBase = self._layout.join(columns, lead)
        return data

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.spec.shape)})"

    def _assemble(self, blocks: list[Tensor], lead_ndim: int) -> Tensor:
        """Blocks of shape `(..., members, width)` as one tensor in the spec's layout."""
        if self._dim is None:
            return blocks[0].squeeze(-2).contiguous()
        batch = blocks[0].shape[:-2]
        table = blocks[0].new_zeros((*batch, self._shape[self._dim], self.spec.shape[-1]))
        for kind, block in zip(self._kinds, blocks):
            kind.put(table, len(batch), block)
        return table.movedim(-2, lead_ndim + self._dim)


def _is_index(leaf: object) -> bool:
    return isinstance(leaf, DiscreteTensorSpec | MultiDiscreteTensorSpec)


def _prepared(given: TensorSpec) -> Any:
    """The spec as a dense composite or one stack, in which each member has a single width."""
    require_fixed_shapes(given)
    spec = simplified(given)
    if isinstance(spec, CompositeSpec) and any(
        _is_index(leaf) and leaf.ndim - choices_ndim(leaf) < spec.ndim
        for _, leaf in leaves_of(spec)
    ):
        spec = as_stack(spec, spec.ndim - 1)
    for representative in [spec] if isinstance(spec, CompositeSpec) else representatives_of(spec):
        for key, stack in stacks_in(representative):
            if stack.dim < representative.ndim:
                problem = "expected members that differ along one batch dim, found two"
                raise fault(key, f"{problem}: build a view of the inner stack")
        for key, leaf in leaves_of(representative):
            if leaf.dtype is None:
                problem = "expected tensors, found non-tensor data"
                raise fault(key, f"{problem}: leave it out with spec.exclude(key)")
            if _is_index(leaf) and leaf.ndim - choices_ndim(leaf) < representative.ndim:
                problem = "expected one nvec for the whole batch, found one that runs across it"
                raise fault(key, f"{problem}: build a view of one position")
    return spec


class _Segment:
    """The stretch of a kind's vectors that holds one column."""

    def __init__(self, column: Column[Leaf], batch_ndim: int, kind: int, members: int) -> None:
        self.kind, self._members, self._batch_ndim = kind, members, batch_ndim
        self._column = column
        leaf: Any = column.leaf
        self._leaf = leaf
        self._encoded: Shape = tuple(self._leaf.shape[batch_ndim:])
        self._choices = choices_of(leaf) if _is_index(leaf) else None
        if self._choices is not None:
            self._encoded = (*leading(self._encoded, choices_ndim(leaf)), self._choices.total)
            self._last = interval_of(leaf).high.to(leaf.device, torch.int64)
            self._refusal = f"{locate(column.key)}: expected indices in the spec, found others"
        self.width = len(column.members) // members * math.prod(self._encoded)
        self._whole_dtype = Interval.between(-np.inf, np.inf, leaf.dtype)

    def encode(self, values: Values | None, lead: Shape, dtype: torch.dtype) -> Tensor:
        """The column's values as `(..., members, width)`."""
        leaf, at = self._leaf, self._column.at(lead)
        shape, axis = (*lead, *leaf.shape), len(lead) + self._batch_ndim
        values = [MISSING] * len(at.members) if values is None else values
        block = stacked(values)
        if block is None or block.shape[1:] != shape:
            problems = enumerate(form_problem(value, shape) for value in members_of(values))
            if violations := [at.violation(i, *problem) for i, problem in problems if problem]:
                raise error_for(violations)
            block = torch.stack([value.to(dtype) for value in members_of(values)])
        block = block.movedim(0, axis)
        if self._choices is not None:
            picks = (*block.shape[: block.ndim - choices_ndim(leaf)], len(self._choices.sizes))
            block = self._choices.one_hot(self._indices(block, axis, at).reshape(picks))
        return block.to(dtype).reshape(*shape[:axis], self._members, self.width)

    def decode(self, piece: Tensor, lead: Shape) -> Tensor:
        """The inverse of `encode`."""
        leaf, axis = self._leaf, len(lead) + self._batch_ndim
        block = piece.reshape(*piece.shape[:axis], len(self._column.members), *self._encoded)
        if self._choices is not None:
            block = from_picks(leaf, self._choices.best(block))
        elif leaf.dtype.is_floating_point:
            block = block.to(leaf.dtype)
        elif isinstance(leaf, OneHotLeaf):
            # An unobserved agent's one-hots are all zeros, and stay so.
            block = (nearest(leaf, block).bool() & block.any(-1, keepdim=True)).to(leaf.dtype)
        else:
            block = self._whole_dtype.nearest(block)
        return block.movedim(axis, 0).contiguous()

    def _indices(self, block: Tensor, axis: int, at: Place) -> Tensor:
        """Values of any dtype as int64. One outside the leaf would land in another's one-hot."""
        whole = block.long()
        inside = whole.clamp(min=0).minimum(self._last.to(block.device))
        given = block if block.is_floating_point() else whole
        if torch.compiler.is_compiling():
            # A graph can't branch on values.
            torch._assert_async((inside == given).all(), self._refusal)
        elif not inside.equal(given):
            require_inside(self._leaf, block.cpu().double().movedim(axis, 0), at)
        return inside
