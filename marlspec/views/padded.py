"""The view with every key at its largest size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Block, Values
from marlspec.data.errors import Code, Key, SpecError, show_dtype
from marlspec.data.shapes import Shape, spliced
from marlspec.data.teams import dense_form
from marlspec.data.values import MISSING_ENTRY
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.views.padding import WAY_OUT, Padding
from marlspec.views.team import Kind, Team
from marlspec.views.template import Leading, Template, as_nested, fault, lead_of


class Padded:
    """A team's data as one dense tensordict, with every key at its largest size.

    Data may have any leading dims and any subset of the keys. A key that the spec lacks is carried
    along if all members hold it in one shape and dtype.

    Args:
        stack: A stack of composites. A dense composite is one kind along its last dim.
        value: What fills the end of each dim, and the keys that a member lacks. Bools are always
            padded with False. A key whose dtype can't hold `value` gets a wider one.

    Attributes:
        spec: The spec of the dense form, padding included.
        mask: For each key, True on real entries.
        action_mask: For each index or one-hot key but bool flags, which options each member has,
            in the form that `distribution` takes as its mask.

    Raises:
        SpecError: For a dynamic dim, or a key with two classes, ranks or dtypes.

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
        self._template = Template(self.spec, team.dim)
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
        padded = self._padded(blocks, self._template, lead, ())
        return dense_form(padded, len(lead.shape) + self._team.dim)

    def inverse(self, dense: TensorDictBase | Mapping[Any, Any]) -> TensorDictBase:
        """The team's data without the padding: lazy unless there is one kind."""
        dense = as_nested(dense)
        lead = Leading.of(dense, lead_of([(self._template, dense)]))
        whole = self._template.read(dense, lead)
        blocks = [self._cropped(whole, kind, kind.template, lead, ()) for kind in self._team.kinds]
        return self._team.join(blocks, lead)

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

    def _padded(
        self, blocks: Sequence[Any], template: Template, lead: Leading, above: Key
    ) -> Block:
        """All kinds' blocks as one. A kind that has nothing here has `None`."""
        entries: dict[str, Any] = {}
        for name in dict.fromkeys(name for block in blocks if block for name in block.entries):
            key, parts = (*above, name), [block and block.get(name) for block in blocks]
            if key in self._paddings:
                entries[name] = self._pad(key, parts, lead.shape)
            elif Block in map(type, parts):
                inner, nested = (
                    template.inside(name),
                    [p if type(p) is Block else None for p in parts],
                )
                block = self._padded(nested, inner, lead, key)
                entries[name] = block if block.entries or inner.is_empty else None
            else:
                entries[name] = self._team.joined(parts)
        kept = {name: values for name, values in entries.items() if values is not None}
        return lead.block(kept, template.count, template.shape)

    def _pad(self, key: Key, parts: Sequence[Any], lead: Shape) -> Values | None:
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
            return [held[i] if i in held else nothing.clone() for i in range(self._template.count)]
        dtype = padding.dtype if padding.widened else first.dtype
        whole = torch.full((*lead, *padding.shape), padding.fill, dtype=dtype, device=first.device)
        whole = whole.movedim(axis, 0)
        for kind, part in owned:
            kind.put(whole, 0, part.to(dtype))
        return whole

    def _cropped(self, whole: Block, kind: Kind, own: Template, lead: Leading, above: Key) -> Block:
        entries: dict[str, Any] = {}
        for name, values in whole.items():
            padding = self._paddings.get(key := (*above, name))
            if type(values) is Block:
                inner = own.inside(name)
                block = self._cropped(values, kind, inner, lead, key)
                entries |= {name: block} if block.entries or inner.is_empty else {}
            elif padding is not None and name not in own.leaves:
                continue
            elif type(values) is list:
                entries[name] = [values[i] for i in kind.members]
            elif padding is None or (shape := own.leaves[name]) is None:
                entries[name] = kind.take(values, 0, values.shape)
            else:
                part = kind.take(values, 0, (0, *lead.shape, *shape))
                entries[name] = part.to(kind.leaves[key].dtype) if padding.widened else part
        return lead.block(entries, own.count, own.shape)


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
