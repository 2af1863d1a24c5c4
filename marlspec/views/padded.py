"""The view with every key at its largest size."""

# Or the annotations of the nested functions would be worked out in every call.
from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.blocks import Block, Values
from marlspec.data.errors import Code, Key, SpecError, show_dtype
from marlspec.data.layout import Leading, Record
from marlspec.data.shapes import Shape, spliced
from marlspec.data.teams import dense_form, members_of
from marlspec.data.values import MISSING_ENTRY
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.views.kind import Kind, fault
from marlspec.views.padding import WAY_OUT, Padding
from marlspec.views.team import Team, as_nested, leading_of_dense

Parts = Sequence[Any]
"""What each kind has under one key; `None` for a kind that has nothing there."""


class Padded:
    """A team's data as one dense tensordict, with every key at its largest size.

    Data may have any leading dims and any subset of the keys. A key that the spec lacks is carried
    along if all members hold it in one shape and dtype, and otherwise left out.

    An env's own `"action_mask"` is padded like any other key. That lines up with the attribute
    `action_mask` for a single index, but not for multi-discrete actions of different sizes: use
    `ByKind` for those.

    Args:
        stack: A stack of composites. A dense composite is one kind along its last dim.
        value: What fills the end of each dim, and the keys that a member lacks. Bools are always
            padded with False, so a padded mask allows nothing new. An index spec that can't hold
            `value` becomes a bounded one, and a dtype that can't becomes int64 or float64.
            `inverse` restores both.

    Attributes:
        spec: The spec of the dense form. Bounds stay each member's own, and a padded element is
            fixed at `value`.
        mask: For each key, True on real entries.
        action_mask: For each index or one-hot key but bool flags, which options each member has,
            in the form that `distribution` takes as its mask. A member that lacks the key, or an
            element of a multi-discrete one, has no option there.

    Raises:
        SpecError: For a dynamic dim, a key with two classes, ranks or dtypes, non-tensor data of
            two shapes, or a stack of unlike members inside a member.

    >>> from marlspec import DiscreteTensorSpec, UnboundedContinuousTensorSpec as Real
    >>> scout = CompositeSpec(observation=Real(1), action=DiscreteTensorSpec(3))
    >>> tank = CompositeSpec(observation=Real(2), action=DiscreteTensorSpec(2))
    >>> team = torch.stack([scout, tank])
    >>> view = Padded(team)
    >>> view(team.one())["observation"].tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    >>> view.action_mask["action"].tolist()
    [[True, True, True], [True, True, False]]
    """

    def __init__(self, stack: TensorSpec, value: float = 0) -> None:
        if not isinstance(value, int | float | np.number) or np.isnan(float(value)):
            raise SpecError(f"expected a number other than NaN to pad with, found {value!r}")
        self._team = team = Team(stack)
        keys = dict.fromkeys(key for kind in team.kinds for key in kind.leaves)
        self.spec = self._nested_composites(keys)
        self._paddings = {key: Padding(team, key, value) for key in keys}
        for key, padding in self._paddings.items():
            self.spec[key] = padding.spec
        self._everyone = Kind(range(team.shape[team.dim]), self.spec, team.dim)
        self.mask = _holding(self.spec, {key: p.mask for key, p in self._paddings.items()})
        options = {key: padding.options() for key, padding in self._paddings.items()}
        # Options may run across batch dims, so these nest without the composites' own.
        per_agent = {
            key: mask
            for key, mask in options.items()
            if mask is not None and mask.shape[:-1][: len(team.shape)] == team.shape
        }
        self.action_mask = _holding(self.spec.empty(), per_agent)

    def __call__(self, data: TensorDictBase) -> TensorDict:
        """The dense form of `data`, with which it may share memory."""
        blocks, lead = self._team.split(data)

        def pad(record: Record, name: str, parts: Parts) -> Values | Mapping[str, Parts] | None:
            key = (*record.at.key, name)
            if key in self._paddings:
                return self._pad(key, parts, lead.shape)
            if Block in map(type, parts):
                return _side_by_side(parts)
            return self._team.joined(parts)

        padded = self._everyone.map(_side_by_side(blocks), pad, lead)
        return dense_form(padded, len(lead.shape) + self._team.dim)

    def inverse(self, dense: TensorDictBase | Mapping[Any, Any]) -> TensorDictBase:
        """The team's data without the padding: lazy unless there is one kind."""
        dense = as_nested(dense)
        lead = leading_of_dense([(self._everyone, dense)])
        whole = self._everyone.read(dense, lead)
        return self._team.join([self._cropped(whole, k, lead) for k in self._team.kinds], lead)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._team!r})"

    def _nested_composites(self, leaves: Mapping[Key, Any]) -> CompositeSpec:
        """The spec without leaves. A nested composite keeps the shape that its owners agree on."""
        team, dim = self._team, self._team.dim
        found: dict[Key, set[Shape]] = {}
        for kind in team.kinds:
            for key, shape in _shapes_in(kind.spec, ()):
                if key in leaves:
                    problem = f"expected a leaf like other members, found a composite: {WAY_OUT}"
                    raise fault(key, problem, kind.members[:1])
                found.setdefault(key, set()).add(spliced(shape, dim, dim + 1, (team.shape[dim],)))
        nodes: dict[Key, CompositeSpec] = {}
        for key, shapes in found.items():
            shape = shapes.pop() if len(shapes) == 1 else nodes[key[:-1]].shape
            nodes[key] = CompositeSpec(shape=shape, device=team.device)
            if key:
                nodes[key[:-1]][key[-1]] = nodes[key]
        return nodes[()]

    def _pad(self, key: Key, parts: Parts, lead: Shape) -> Values | None:
        padding, axis = self._paddings[key], len(lead) + self._team.dim
        owned = [(kind, part) for kind, part in zip(self._team.kinds, parts) if key in kind.leaves]
        first = next((part for _, part in owned if part is not None), None)
        if first is None or len(parts) == 1:
            return first
        for kind, part in owned:
            if part is None:
                raise fault(key, MISSING_ENTRY, kind.members[:1], Code.MISSING)
            if padding.dtype is not None and part.dtype is not first.dtype:
                expected, found = show_dtype(first.dtype), show_dtype(part.dtype)
                problem = f"expected dtype {expected} like other members, found {found}"
                raise fault(key, problem, kind.members[:1], Code.DTYPE)
        if padding.dtype is None:
            held = {i: x for kind, part in owned for i, x in zip(kind.members, members_of(part))}
            nothing = NonTensorData(None, batch_size=members_of(first)[0].shape)
            return [held[i] if i in held else nothing.clone() for i in self._everyone.members]
        dtype = padding.dtype if padding.widened else first.dtype
        whole = torch.full((*lead, *padding.shape), padding.fill, dtype=dtype, device=first.device)
        whole = whole.movedim(axis, 0)
        for kind, part in owned:
            kind.put(whole, 0, part.to(dtype))
        return whole

    def _cropped(self, whole: Block, kind: Kind, lead: Leading) -> Block:
        """One kind's part of the padded block, without the padding."""

        def crop(record: Record, name: str, values: Values) -> Values | Mapping[str, Values] | None:
            if isinstance(values, Block):
                return values.entries
            key = (*record.at.key, name)
            if key in self._paddings and key not in kind.leaves:
                return None
            if isinstance(values, list):
                return [values[i] for i in kind.members]
            node = record.entries.get(name)
            shape = kind.shapes.get(node) if isinstance(node, int) else None
            if shape is None:
                return kind.take(values, 0, values.shape)
            part = kind.take(values, 0, (0, *lead.shape, *shape))
            return part.to(kind.leaves[key].dtype) if self._paddings[key].widened else part

        return kind.map(whole.entries, crop, lead)


def _side_by_side(parts: Parts) -> dict[str, Parts]:
    """The entries of those parts that are blocks."""
    tables = [part.entries if type(part) is Block else {} for part in parts]
    names = dict.fromkeys(name for table in tables for name in table)
    return {name: [table.get(name) for table in tables] for name in names}


def _shapes_in(spec: CompositeSpec, key: Key) -> Iterator[tuple[Key, Shape]]:
    """The shape of each composite, outermost first."""
    yield key, tuple(spec.shape)
    for name, entry in spec.items():
        if isinstance(entry, CompositeSpec):
            yield from _shapes_in(entry, (*key, name))


def _holding(spec: CompositeSpec, masks: dict[Key, Tensor]) -> TensorDict:
    """A tensordict of masks, whose nested ones have the shapes that they have in `spec`."""
    shapes, data = dict(_shapes_in(spec, ())), TensorDict({}, spec.shape, spec.device)
    for key, mask in masks.items():
        for path in (key[:depth] for depth in range(1, len(key))):
            if path in shapes and data.get(path, None) is None:
                data.set(path, TensorDict({}, shapes[path], spec.device))
        data.set(key, mask)
    return data
