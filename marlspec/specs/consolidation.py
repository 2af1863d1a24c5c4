"""Giving every member of a stack every key, with zero-shaped placeholders."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from tensordict import TensorDictBase

from marlspec.data import shapes
from marlspec.data.errors import Key, SpecError, show_dtype, show_key
from marlspec.data.layout import Found
from marlspec.data.overlay import filled_in
from marlspec.data.shapes import Shape
from marlspec.data.teams import holders
from marlspec.data.values import describe, is_lazy, is_node, lazy_stack
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.composite_stack import LazyStackedCompositeSpec
from marlspec.specs.interface import (
    composites_in,
    entries_in,
    is_composite,
    layout_of,
    lead_of,
    map_parts,
    representatives_of,
    with_entries,
    with_kinds,
)
from marlspec.specs.leaves.interface import nearest_zero, placeholder
from marlspec.specs.mapping import SpecMapping
from marlspec.specs.stack import LazyStackedTensorSpec, first_leaf

Spec = TypeVar("Spec", bound=TensorSpec)


class _Owned(NamedTuple):
    """An entry, with the member that has it and the number of batch dims around it."""

    member: int
    entry: Any
    batch_ndim: int


def consolidate_spec(
    spec: Spec, recurse_through_entries: bool = True, recurse_through_stack: bool = True
) -> Spec:
    """A copy of `spec` in which no key is exclusive to some members of a stack.

    A member that lacks a key gets a placeholder with the class, dtype and rank of the *owners*,
    the members that have it. Placeholders are full specs: they sample, validate and print. A
    second call changes nothing. The placeholder depends on what the owners have:

    - Leaves whose shapes differ: 0 in the dims that differ. `(5, 6)` and `(5, 8)` give `(5, 0)`.
    - Leaves of one shape: the member's own dims, then 0s. `(4, 20, 3)` in members of shape `(4,)`
      gives `(4, 0, 0)`. A one-hot or binary placeholder holds only the empty tensor.
    - Scalars, such as a discrete action, have no dim to make 0. The placeholder is a real scalar
      like the first owner's, which `consolidate_data` fills with the value nearest 0. Nothing in
      the data tells it from a real entry, so give the key a dim of size 1 if you need to know.
    - Composites: an empty composite of that shape, filled by these rules.
    - Lazy stacks of leaves: a lazy stack of placeholders.

    Args:
        spec: Any spec. It is left as it is.
        recurse_through_entries: Whether to go into a stack's own nested entries.
        recurse_through_stack: Whether to first consolidate each member, which may be or hold a
            stack.

    Raises:
        SpecError: If the owners of an exclusive key differ in class, rank or dtype, or some have a
            composite and others a leaf. Leaves under a key that all members have may differ.

    >>> from marlspec import UnboundedContinuousTensorSpec
    >>> scout = CompositeSpec(lidar=UnboundedContinuousTensorSpec((20, 3)))
    >>> consolidate_spec(LazyStackedCompositeSpec(scout, CompositeSpec()))[1]["lidar"].shape
    torch.Size([0, 0])
    """

    def consolidated(inner: Any) -> Any:
        return consolidate_spec(inner, recurse_through_entries, recurse_through_stack)

    if isinstance(spec, CompositeSpec):
        return map_parts(spec, lambda entry: consolidated(entry) if is_composite(entry) else entry)
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, found {type(spec).__name__}")
    if not isinstance(spec, LazyStackedCompositeSpec):
        return spec.clone()
    representatives = representatives_of(spec)
    if recurse_through_stack:
        representatives = [consolidated(representative) for representative in representatives]
    members = [kind[0] for kind in spec.kinds]
    return with_kinds(
        spec, _shared(representatives, members, (), recurse_through_entries), spec.stack_dim
    )


def consolidate_data(data: Any, spec: TensorSpec) -> Any:
    """`data` with the values of the placeholders added, so that the consolidated `spec` holds it.

    `spec` may be consolidated or not. The result shares its tensors with `data`, which is left as
    it is.
    """
    if not is_composite(spec):
        return data
    lead = lead_of(spec, data) or ()
    if not is_node(data):
        raise SpecError(f"expected a tensordict, found {describe(data)}")
    if is_lazy(data) and data.stack_dim < len(lead):
        result = lazy_stack([consolidate_data(td, spec) for td in data.tensordicts], data.stack_dim)
        result.names = data.names
        return result
    return _with_placeholders(data.copy(), consolidate_spec(spec), lead)


def _with_placeholders(data: TensorDictBase, spec: TensorSpec, lead: Shape) -> TensorDictBase:
    """Adds to `data`, in place, what the placeholders of a consolidated spec stand for."""
    layout = layout_of(spec)
    found = layout.split(data, lead)
    given = {layout.columns[i].key for i in found}
    additions: Found = {}
    for i, column in enumerate(layout.columns):
        key, leaf, members = column
        missing = key in given and len(holders(found.get(i, []))) < len(members)
        # A placeholder without elements, or without a dim to make 0. Real entries stay missing.
        if missing and (0 in leaf.shape or _is_scalar(spec, key, leaf)):
            additions[i] = nearest_zero(leaf, column.at(lead))
    return filled_in(data, layout.join(additions, lead))


def check_no_exclusive_keys(spec: TensorSpec, recurse: bool = True) -> bool:
    """Whether all members of a stack have the same keys; with `recurse`, at every level."""
    return not isinstance(spec, SpecMapping) or _have_same_keys(composites_in(spec), recurse)


def contains_lazy_spec(spec: TensorSpec) -> bool:
    """Whether `spec` is or holds a lazy stack."""
    if isinstance(spec, CompositeSpec):
        return any(map(contains_lazy_spec, spec.values()))
    return isinstance(spec, LazyStackedTensorSpec)


def _have_same_keys(parts: Sequence[CompositeSpec], recurse: bool) -> bool:
    if len({frozenset(entries_in(part)) for part in parts}) > 1:
        return False
    if not recurse:
        return True
    for name in entries_in(parts[0]):
        nodes = [entry for part in parts if is_composite(entry := entries_in(part)[name])]
        inner = [part for node in nodes for part in composites_in(node)]
        if nodes and (len(nodes) < len(parts) or not _have_same_keys(inner, recurse)):
            return False
    return True


def _is_scalar(spec: Any, key: Key, leaf: Any) -> bool:
    """Whether `leaf` has no dim beyond those of the composite that holds it."""
    parts = composites_in(spec)
    if len(key) == 1:
        return any(key[0] in entries_in(part) and part.ndim >= leaf.ndim for part in parts)
    nested = (entries_in(part).get(key[0]) for part in parts)
    return any(isinstance(node, SpecMapping) and _is_scalar(node, key[1:], leaf) for node in nested)


def _shared(nodes: list[Any], members: list[int], above: Key, deep: bool) -> list[Any]:
    """`nodes`, composites or stacks that stand side by side, each with the keys of all."""
    parts = [(member, part) for member, node in zip(members, nodes) for part in composites_in(node)]
    tables = [dict(entries_in(part)) for _, part in parts]
    for name in dict.fromkeys(name for node in nodes for name in node.keys()):
        key = (*above, name)
        owned = [_Owned(m, entries_in(p)[name], p.ndim) for m, p in parts if name in entries_in(p)]
        nested = [is_composite(owner.entry) for owner in owned]
        if len(owned) < len(parts) or (deep and any(nested)):
            _require_alike(owned, key)
        placeholders: dict[Shape, Any] = {}
        for (_, part), table in zip(parts, tables):
            if name not in table:
                if part.shape not in placeholders:
                    placeholders[part.shape] = _placeholder(owned, part.shape, key)
                table[name] = placeholders[part.shape]
        if deep and all(nested):
            inner = _shared([table[name] for table in tables], [m for m, _ in parts], key, deep)
            for table, entry in zip(tables, inner):
                table[name] = entry
    filled = iter([with_entries(part, table) for (_, part), table in zip(parts, tables)])

    def rebuilt(node: Any) -> Any:
        return next(filled) if isinstance(node, CompositeSpec) else map_parts(node, rebuilt)

    return [rebuilt(node) for node in nodes]


def _require_alike(owned: list[_Owned], key: Key) -> None:
    def form(owner: _Owned) -> str:
        entry, rank = owner.entry, owner.entry.ndim - owner.batch_ndim
        if is_composite(entry):
            return "a composite"
        return f"a {type(first_leaf(entry)).__name__} of rank {rank} and {show_dtype(entry.dtype)}"

    first, expected = owned[0], form(owned[0])
    for other in owned[1:]:
        if form(other) != expected:
            raise SpecError(
                f"key {show_key(key)} can't be consolidated: member {first.member} has "
                f"{expected}, but member {other.member} has {form(other)}"
            )


def _placeholder(owned: list[_Owned], batch: Shape, key: Key) -> Any:
    """What stands for the owners' entry in a composite of shape `batch`."""
    first = owned[0].entry
    tails = [tuple(owner.entry.shape[owner.batch_ndim :]) for owner in owned]
    if is_composite(first):
        return CompositeSpec(shape=(*batch, *shapes.common(tails, 0)), device=first.device)
    stacks = [owner.entry for owner in owned if isinstance(owner.entry, LazyStackedTensorSpec)]
    if stacks and all(owner.batch_ndim == len(batch) for owner in owned):
        dim = stacks[0].stack_dim
        if len({owner.entry.shape[dim] for owner in owned}) == 1:
            inner = shapes.spliced(batch, dim, dim + 1) if dim < len(batch) else batch
            columns = zip(*(owner.entry.unbind(dim) for owner in owned))
            parts = [
                _placeholder([_Owned(0, entry, len(inner)) for entry in column], inner, key)
                for column in columns
            ]
            return LazyStackedTensorSpec(*parts, dim=dim)
    alike = len(set(tails)) == 1
    tail = (0,) * len(tails[0]) if alike or stacks else shapes.common(tails, 0)
    return placeholder(first_leaf(first), (*batch, *tail))
