"""The view with every key at its largest size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.errors import Code, Key, SpecError, fault, show_dtype
from marlspec.data.group import Entries, are_alike, joined, stacked_along
from marlspec.data.shapes import Shape, spliced
from marlspec.data.values import MISSING, MISSING_ENTRY, show_form, table_of
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.views.dense import LEAVE_OUT, DenseForm, leading_of_dense
from marlspec.views.padding import WAY_OUT, Padding
from marlspec.views.team import Team, require_fixed_shapes

Parts = Sequence[Any]
"""What each kind has under one key; `MISSING` for a kind that has nothing there."""


class Padded:
    """A team's data as one dense tensordict, with every key at its largest size.

    Data may have any leading dims and any subset of the keys. A key that the spec lacks is carried
    along. All members must hold it, in one shape and dtype.

    An env's own `"action_mask"` lines up with the padded action's options, and so with the
    attribute `action_mask`. For a multi-discrete action, the padding follows each element.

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
        require_fixed_shapes(stack)
        self._team = team = Team(stack)
        keys = dict.fromkeys(key for kind in team.forms for key in kind.leaves)
        self.spec = self._nested_composites(keys)
        self._paddings = {key: Padding(team, key, value) for key in keys}
        for key, action in list(self._paddings.items()):
            if "action" in key and (mask := _mask_key(key)) in keys:
                self._paddings[mask] = Padding(team, mask, value, action)
        for key, padding in self._paddings.items():
            self.spec[key] = padding.spec
        self._everyone = DenseForm(range(team.shape[team.dim]), self.spec, team.dim)
        self._empty_nodes = {
            form: {key for key, _ in _shapes_in(form.spec, ()) if key and not form.spec[key].keys()}
            for form in team.forms
        }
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
        """The dense form of `data`. Its leaves are views or copies, as those of `reshape` are.

        Raises:
            SpecError: If an entry doesn't fit its spec, or has none and differs among the members.
        """
        parts, lead = self._team.parts_of(data)
        return self._everyone.read(self._padded(parts, (), lead.shape), lead)

    def inverse(self, dense: TensorDictBase | Mapping[Any, Any]) -> TensorDictBase:
        """The team's data without the padding: lazy unless there is one kind."""
        dense = self._everyone.nested(dense)
        lead = leading_of_dense([(self._everyone, dense)])
        whole = self._everyone.read(dense, lead)
        forms = self._team.forms
        parts = [form.read(self._cropped(whole, form, (), lead.shape), lead) for form in forms]
        return self._team.join(parts, lead)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._team!r})"

    def _nested_composites(self, leaves: Mapping[Key, Any]) -> CompositeSpec:
        """The spec without leaves. A nested composite keeps the shape that its owners agree on."""
        team, dim = self._team, self._team.dim
        found: dict[Key, set[Shape]] = {}
        for kind in team.forms:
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

    def _padded(self, nodes: Parts, above: Key, lead: Shape) -> Entries:
        """The entries of all members, from each kind's tensordict under a key."""
        tables = [{} if node is MISSING else table_of(node) for node in nodes]
        entries: Entries = {}
        for name in {name: None for table in tables for name in table}:
            key, parts = (*above, name), [table.get(name, MISSING) for table in tables]
            if key in self._paddings:
                entries[name] = self._pad(key, parts, lead)
            elif all([part is MISSING or type(part) is TensorDict for part in parts]):  # noqa: C419
                entries[name] = self._padded(parts, key, lead)
            else:
                entries[name] = self._carried(key, parts, len(lead) + self._team.dim)
        return entries

    def _carried(self, key: Key, parts: Parts, axis: int) -> Any:
        """An entry that no spec has, for all members."""
        if are_alike(parts, axis):
            return joined(parts, self._team.kinds, axis, axis)
        firsts = [form.members[0] for form in self._team.forms]
        model = next(i for i, part in enumerate(parts) if part is not MISSING)
        other = next(i for i, part in enumerate(parts) if not are_alike([parts[model], part], axis))
        expected, found = show_form(parts[model], [axis]), show_form(parts[other], [axis])
        problem = f"expected {expected} like member {firsts[model]}, found {found}"
        raise fault(key, f"{problem}: use ByKind, or {LEAVE_OUT}", (firsts[other],))

    def _pad(self, key: Key, parts: Parts, lead: Shape) -> Any:
        if len(parts) == 1:
            return parts[0]
        padding, axis = self._paddings[key], len(lead) + self._team.dim
        owned = []
        for form, part in zip(self._team.forms, parts):
            if key in form.leaves and part is not MISSING:
                owned.append((form, part))
            elif key in form.leaves:
                raise fault(key, MISSING_ENTRY, form.members[:1], Code.MISSING)
            elif part is not MISSING:
                problem = "expected no entry where the padding goes, as its spec has none"
                raise fault(key, f"{problem}: use ByKind", form.members[:1], Code.UNDECLARED)
        first = owned[0][1]
        if padding.dtype is None:
            held = {i: x for form, part in owned for i, x in zip(form.members, part.unbind(axis))}
            nothing = NonTensorData(None, batch_size=spliced(first.shape, axis, axis + 1))
            values = [held[i] if i in held else nothing.clone() for i in self._everyone.members]
            return stacked_along(values, axis)
        dtype = padding.dtype if padding.widened else first.dtype
        whole = torch.full((*lead, *padding.shape), padding.fill, dtype=dtype, device=first.device)
        for form, part in owned:
            if part.dtype is not first.dtype:
                expected, found = show_dtype(first.dtype), show_dtype(part.dtype)
                problem = f"expected dtype {expected} like other members, found {found}"
                raise fault(key, problem, form.members[:1], Code.DTYPE)
            form.put(whole, axis, part.to(dtype))
        return padding.to_places(whole)

    def _cropped(self, whole: TensorDict, form: DenseForm, above: Key, lead: Shape) -> Entries:
        """One kind's part of the padded entries, without the padding."""
        entries: Entries = {}
        axis = len(lead) + self._team.dim
        for name, entry in table_of(whole).items():
            key = (*above, name)
            leaf = form.leaves.get(key)
            if type(entry) is TensorDict:
                inner = self._cropped(entry, form, key, lead)
                if inner or key in self._empty_nodes[form]:
                    entries[name] = inner
            elif leaf is None and key in self._paddings:
                continue
            elif not isinstance(entry, Tensor):
                members = entry.unbind(axis)
                entries[name] = stacked_along([members[i] for i in form.members], axis)
            elif leaf is None:
                entries[name] = form.take(entry, axis, entry.shape)
            else:
                padding = self._paddings[key]
                part = form.take(padding.from_places(entry), axis, (*lead, *leaf.shape))
                entries[name] = part.to(leaf.dtype) if padding.widened else part
        return entries


def _mask_key(action: Key) -> Key:
    at = action.index("action")
    return (*action[:at], "action_mask", *action[at + 1 :])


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
