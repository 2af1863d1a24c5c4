"""The verbs of a dense composite on its values: tensordicts, or dicts that stand for them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensordict import TensorDict, TensorDictBase

from marlspec.data import shapes
from marlspec.data.errors import Code, Place
from marlspec.data.shapes import Shape
from marlspec.data.stacks import as_entries
from marlspec.data.teams import Values, by_name, entries_of, from_names, holders, members_of
from marlspec.data.values import (
    MISSING,
    MISSING_ENTRY,
    describe,
    is_lazy,
    is_node,
    lazy_stack,
    names_of,
)
from marlspec.specs.audit import Audit
from marlspec.specs.base import TensorSpec, on_present, unknown_key
from marlspec.specs.leaves.non_tensor import NonTensorSpec

if TYPE_CHECKING:
    from marlspec.specs.composite import CompositeSpec


def lead(spec: "CompositeSpec", x: Any) -> Shape | None:
    """The extra batch dims of `x`; if it declares none, those that all its entries have."""
    if is_node(x) and (x.batch_dims > spec.ndim or is_lazy(x)) and -1 not in spec._shape:
        return shapes.leading(x.batch_size, spec.ndim)
    table = entries_of(x)
    if table is None:
        return None
    leads = {entry._lead(table[name]) for name, entry in spec._entries.items() if name in table}
    leads.discard(None)
    if not leads:
        return None
    return leads.pop() if len(leads) == 1 else ()


def check(spec: "CompositeSpec", values: Values, at: Place, audit: Audit) -> None:
    if not spec._entries or type(values) is not TensorDict:
        members = members_of(values)
        if not spec._entries or set(map(type, members)) != {TensorDict}:
            kept = [i for i, x in enumerate(members) if _is_dense(spec, x, at.only([i]), audit)]
            values, at = [members[i] for i in kept], at.only(kept)
    table, count = by_name(values, at, spec._entries), len(values)
    for name, entry in spec._entries.items():
        own, place = table.get(name, []), at.child(name)
        present = holders(own)
        if len(present) < count:
            for i in sorted(set(range(count)).difference(present)):
                audit.add(place.violation(i, MISSING_ENTRY, Code.MISSING))
            own, place = [members_of(own)[i] for i in present], place.only(present)
        if present:
            entry._audit(own, place, audit)


def _is_dense(spec: "CompositeSpec", value: Any, at: Place, audit: Audit) -> bool:
    """Whether `value` can be checked key by key. Any other value is checked here and now."""
    if is_node(value) and not _batch_fits(spec, value, at):
        problem = f"expected batch size {(*at.lead, *spec._shape)}, found {tuple(value.batch_size)}"
        audit.add(at.violation(0, problem, Code.SHAPE))
    elif is_lazy(value):
        if value.stack_dim < len(at.lead):
            check(spec, list(value.tensordicts), _inside(at, value), audit)
        else:
            _form_for(spec, value, at)._audit([value], at, audit)
    elif entries_of(value) is None:
        audit.add(at.violation(0, f"expected a tensordict, found {describe(value)}", Code.TYPE))
    else:
        return True
    return False


def _batch_fits(spec: "CompositeSpec", value: Any, at: Place) -> bool:
    """Whether the batch size is right, where no entry's shape will tell."""
    expected = (*at.lead, *spec._shape)
    if is_lazy(value) and value.stack_dim >= len(expected):
        return False
    pairs = zip(value.batch_size, expected)
    return bool(spec._entries) or all(-1 in pair or pair[0] == pair[1] for pair in pairs)


def project(spec: "CompositeSpec", values: Values, at: Place) -> Values:
    if (stack := uneven_form(spec)) is not None:
        return stack._project(values, at)
    if isinstance(values, list) and any(map(is_lazy, values)):
        return [_project_lazy(spec, value, at.only([i])) for i, value in enumerate(values)]
    table = dict(by_name(values, at))
    for name, entry in spec._entries.items():
        own, place = table.get(name, [MISSING] * len(values)), at.child(name)
        if absent := set(range(len(values))).difference(holders(own)):
            raise place.error(min(absent), MISSING_ENTRY, Code.MISSING)
        result = entry._project(own, place)
        table[name] = as_entries(result) if entry._is_stack and type(result) is list else result
    if type(values) is TensorDict and values.shape[1:] == (*at.lead, *spec._shape):
        block = from_names(table, len(values), values.shape[1:], values.device)
        if type(block) is TensorDict and block.device == spec._device:
            block.names = names_of(values)
            return block
    results = []
    for value, entries in zip(members_of(values), _tables(table, len(values))):
        batch = _batch_size(spec, entries, at.lead)
        names = value.names if is_node(value) and value.batch_dims == len(batch) else None
        results.append(TensorDict(entries, batch, spec._device, names))
    return results


def _project_lazy(spec: "CompositeSpec", value: Any, at: Place) -> Any:
    if not is_lazy(value):
        return members_of(project(spec, [value], at))[0]
    if value.stack_dim >= len(at.lead):
        return _form_for(spec, value, at)._project([value], at)[0]
    steps = members_of(project(spec, list(value.tensordicts), _inside(at, value)))
    result = lazy_stack(steps, value.stack_dim)
    result.names = value.names
    return result


def encode(spec: "CompositeSpec", values: Values, at: Place) -> Values:
    if (stack := uneven_form(spec)) is not None:
        return stack._encode(values, at)
    given = by_name(values, at)
    for name in given:
        if name not in spec._entries:
            raise unknown_key(at.child(name), holders(given[name])[0], list(spec._entries))
    encoded = {
        name: on_present(entry._encode, given[name], at.child(name))
        for name, entry in spec._entries.items()
        if name in given
    }
    results = []
    for i, table in enumerate(_tables(encoded, len(values))):
        found = _agreed_lead(spec, table, at.only([i]))
        for name, value in table.items():
            entry = spec._entries[name]
            if isinstance(entry, NonTensorSpec):
                value = entry._wrap(members_of(given[name])[i], found)
            elif is_node(value) and entry._encoded_lead(value) is None:
                value = value.expand(*found, *value.batch_size) if found else value
            table[name] = as_entries([value])[0]
        results.append(TensorDict(table, _batch_size(spec, table, found), spec._device))
    return results


def to_numpy(spec: "CompositeSpec", values: Values, at: Place) -> list[Any]:
    if (stack := uneven_form(spec)) is not None:
        return stack._to_numpy(values, at)
    if spec.is_dynamic and isinstance(values, list) and any(map(is_lazy, values)):
        return [_lazy_to_numpy(spec, value, at.only([i])) for i, value in enumerate(values)]
    given = by_name(values, at, spec._entries)
    arrays = {
        name: on_present(entry._to_numpy, given[name], at.child(name))
        for name, entry in spec._entries.items()
        if name in given
    }
    return _tables(arrays, len(values))


def _lazy_to_numpy(spec: "CompositeSpec", value: Any, at: Place) -> Any:
    if not is_lazy(value):
        return to_numpy(spec, [value], at)[0]
    if value.stack_dim >= len(at.lead):
        return _form_for(spec, value, at)._to_numpy([value], at)[0]
    return to_numpy(spec, list(value.tensordicts), _inside(at, value))


def uneven_form(spec: "CompositeSpec") -> TensorSpec | None:
    """The composite as a stack, if it has an uneven leaf that no dense tensordict could hold."""
    if not spec._shape:
        return None
    for entry in spec._entries.values():
        dim = entry._uneven_dim
        if dim is not None and dim < len(spec._shape):
            stack: TensorSpec = spec._as_stack(dim)
            return stack
    return None


def _form_for(spec: "CompositeSpec", lazy: TensorDictBase, at: Place) -> TensorSpec:
    """The composite as a stack, to meet data that is lazy along one of its dims."""
    dim = lazy.stack_dim - len(at.lead)
    if dim >= spec.ndim:
        expected, found = (*at.lead, *spec._shape), tuple(lazy.batch_size)
        raise at.error(0, f"expected batch size {expected}, found {found}")
    if spec._shape[dim] == -1:
        spec = spec._expand(dim + 1, (*spec._shape[:dim], lazy.batch_size[lazy.stack_dim]))
    stack: TensorSpec = spec._as_stack(dim)
    return stack


def _inside(at: Place, lazy: TensorDictBase) -> Place:
    """The place of the members of data that is lazy along a leading dim."""
    rest = shapes.spliced(at.lead, lazy.stack_dim, lazy.stack_dim + 1)
    return Place(at.key, rest, [at.members[0]] * len(lazy.tensordicts))


def _tables(entries: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """The inverse of `by_name`: a dict for each member."""
    listed: dict[str, Sequence[Any]] = {name: members_of(own) for name, own in entries.items()}
    return [{n: own[i] for n, own in listed.items() if own[i] is not MISSING} for i in range(count)]


def _agreed_lead(spec: "CompositeSpec", table: dict[str, Any], at: Place) -> Shape:
    leads = {name: spec._entries[name]._encoded_lead(value) for name, value in table.items()}
    known = {name: dims for name, dims in leads.items() if dims is not None}
    agreed: Shape = min(known.values(), key=len, default=())
    for name, dims in known.items():
        if dims != agreed:
            shape = tuple(spec._entries[name].shape)
            raise at.child(name).error(0, f"expected shape {agreed + shape}, found {dims + shape}")
    return agreed


def _batch_size(spec: "CompositeSpec", table: dict[str, Any], lead: Shape) -> Shape:
    batch = (*lead, *spec._shape) if lead else spec._shape
    if -1 in batch and table:
        # A `Ragged` has fewer dims than the batch, since it holds the dynamic one itself.
        return min((tuple(entry.shape[: len(batch)]) for entry in table.values()), key=len)
    return shapes.concrete(batch)
