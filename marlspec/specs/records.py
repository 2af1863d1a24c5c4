"""The verbs of a dense composite on its values: tensordicts, or dicts that stand for them."""

from typing import TYPE_CHECKING, Any

import torch
from tensordict import NonTensorData, TensorDict

from marlspec.specs import shapes
from marlspec.specs.base import Gathered, Maker, Rows, on_present
from marlspec.specs.data import MISSING, describe, entries_of, is_lazy, is_node, lazy_stack
from marlspec.specs.errors import show_some
from marlspec.specs.non_tensor import NonTensorSpec
from marlspec.specs.place import Audit, Place
from marlspec.specs.shapes import Shape

if TYPE_CHECKING:
    from marlspec.specs.composite import CompositeSpec


def lead(spec: "CompositeSpec", x: Any) -> Shape | None:
    """The extra batch dims of `x`; if it declares none, those that all its entries have."""
    if is_node(x) and (x.batch_dims > spec.ndim or is_lazy(x)):
        return shapes.leading(x.batch_size, spec.ndim)
    table = entries_of(x)
    if table is None:
        return None
    leads = {entry._lead(table[name]) for name, entry in spec._entries.items() if name in table}
    leads.discard(None)
    return leads.pop() if len(leads) == 1 else () if leads else None


def build(spec: "CompositeSpec", make: Maker, at: Place) -> Rows | None:
    if (stack := _ragged_form(spec)) is not None:
        return stack._build(make, at)  # type: ignore[no-any-return]
    names, columns = [], []
    for name, entry in spec._entries.items():
        rows = entry._build(make, at.child(name))
        if rows is not None:
            names.append(name)
            columns.append([_storable(row) for row in rows] if type(rows[0]) is list else rows)
    if spec._entries and not names:
        return None
    batch, device = torch.Size((*at.lead, *shapes.concrete(spec._shape))), spec._device
    if not names:
        return [TensorDict({}, batch, device) for _ in at.rows]
    # Saying `non_blocking` spares tensordict a look for transfers, of which there are none.
    return [TensorDict(dict(zip(names, row)), batch, device, None, False) for row in zip(*columns)]


def gather(spec: "CompositeSpec", rows: Rows, at: Place, strict: bool) -> Gathered:
    if (stack := _ragged_form(spec)) is not None:
        yield from stack._gather(rows, at, strict=strict)
        return
    tables = [{} if row is MISSING else _table(row, at, i) for i, row in enumerate(rows)]
    if strict:
        _require_known(spec, tables, at)
    for name, entry in spec._entries.items():
        yield from entry._gather(_column(tables, name, entry), at.child(name), strict=strict)


def check(spec: "CompositeSpec", rows: Rows, at: Place, audit: Audit) -> None:
    tables, kept = [], []
    for i, row in enumerate(rows):
        if type(row) is not TensorDict and (problem := _check_odd(spec, row, at.only([i]), audit)):
            if problem is not True:
                audit.add(at.violation(i, problem))
            continue
        tables.append(dict(row.items()))
        kept.append(i)
    at = at if len(kept) == len(rows) else at.only(kept)
    for name, entry in spec._entries.items():
        column, place = _column(tables, name, entry), at.child(name)
        present = [i for i, value in enumerate(column) if value is not MISSING]
        if len(present) < len(column):
            for i in set(range(len(column))).difference(present):
                audit.add(place.violation(i, "expected an entry, found it missing"))
            column, place = [column[i] for i in present], place.only(present)
        if column:
            entry._audit(column, place, audit)


def _check_odd(spec: "CompositeSpec", row: Any, at: Place, audit: Audit) -> str | bool:
    """For a value that isn't a dense tensordict: its problem, or whether it is dealt with."""
    if not is_lazy(row):
        return entries_of(row) is None and f"expected a tensordict, found {describe(row)}"
    dim = row.stack_dim - len(at.lead)
    if dim < 0:
        check(spec, row.tensordicts, _inside(at, row), audit)
    elif dim >= spec.ndim:
        return f"expected batch size {(*at.lead, *spec._shape)}, found {tuple(row.batch_size)}"
    else:
        _form_for(spec, row, dim)._audit([row], at, audit)
    return True


def project(spec: "CompositeSpec", rows: Rows, at: Place) -> Rows:
    if (stack := _ragged_form(spec)) is not None:
        return stack._project(rows, at)  # type: ignore[no-any-return]
    if any(map(is_lazy, rows)):
        return [_project_lazy(spec, row, at.only([i])) for i, row in enumerate(rows)]
    tables = [_table(row, at, i) for i, row in enumerate(rows)]
    for name, entry in spec._entries.items():
        column = _column(tables, name, entry)
        for i, value in enumerate(column):
            if value is MISSING:
                raise at.child(name).error(i, "expected an entry, found it missing")
        for table, value in zip(tables, entry._project(column, at.child(name))):
            table[name] = _storable(value)
    results = []
    for row, table in zip(rows, tables):
        batch = _batch_size(spec, table, at.lead)
        names = row.names if at.lead and is_node(row) and row.batch_dims == len(batch) else None
        results.append(TensorDict(table, batch, spec._device, names))
    return results


def _project_lazy(spec: "CompositeSpec", row: Any, at: Place) -> Any:
    if not is_lazy(row):
        return project(spec, [row], at)[0]
    dim = row.stack_dim - len(at.lead)
    if dim >= 0:
        return _form_for(spec, row, dim)._project([row], at)[0]
    result = lazy_stack(project(spec, row.tensordicts, _inside(at, row)), row.stack_dim)
    result.names = row.names
    return result


def encode(spec: "CompositeSpec", rows: Rows, at: Place) -> Rows:
    if (stack := _ragged_form(spec)) is not None:
        return stack._encode(rows, at)  # type: ignore[no-any-return]
    tables = [_table(row, at, i) for i, row in enumerate(rows)]
    _require_known(spec, tables, at)
    columns = {
        name: on_present(entry._encode, _column(tables, name, entry), at.child(name))
        for name, entry in spec._entries.items()
    }
    results = []
    for i, raw in enumerate(tables):
        table = {name: column[i] for name, column in columns.items() if column[i] is not MISSING}
        found = _agreed_lead(spec, table, at.only([i]))
        for name, value in table.items():
            entry = spec._entries[name]
            if isinstance(entry, NonTensorSpec):
                value = entry._wrap(raw.get(name, None), found)
            elif is_node(value) and entry._lead(value) is None:
                value = value.expand(*found, *value.batch_size) if found else value
            table[name] = _storable(value)
        results.append(TensorDict(table, _batch_size(spec, table, found), spec._device))
    return results


def to_numpy(spec: "CompositeSpec", rows: Rows, at: Place) -> Rows:
    if (stack := _ragged_form(spec)) is not None:
        return stack._to_numpy(rows, at)  # type: ignore[no-any-return]
    if spec.is_dynamic and any(map(is_lazy, rows)):
        return [_lazy_to_numpy(spec, row, at.only([i])) for i, row in enumerate(rows)]
    tables = [_table(row, at, i) for i, row in enumerate(rows)]
    results: list[dict[str, Any]] = [{} for _ in rows]
    for name, entry in spec._entries.items():
        column = on_present(entry._to_numpy, _column(tables, name, entry), at.child(name))
        for result, value in zip(results, column):
            if value is not MISSING:
                result[name] = value
    return results


def _lazy_to_numpy(spec: "CompositeSpec", row: Any, at: Place) -> Any:
    if not is_lazy(row):
        return to_numpy(spec, [row], at)[0]
    dim = row.stack_dim - len(at.lead)
    if dim >= 0:
        return _form_for(spec, row, dim)._to_numpy([row], at)[0]
    return to_numpy(spec, row.tensordicts, _inside(at, row))


def _ragged_form(spec: "CompositeSpec") -> Any:
    """The composite as a stack, if it has a ragged leaf that no dense tensordict could hold."""
    for entry in spec._entries.values() if spec._shape else ():
        dim = getattr(entry, "_ragged_dim", None)
        if dim is not None and dim < len(spec._shape):
            return spec._as_stack(dim)
    return None


def _form_for(spec: "CompositeSpec", lazy: Any, dim: int) -> Any:
    """The composite as a stack, to meet data that is lazy along one of its dims."""
    if spec._shape[dim] == -1:
        spec = spec._expand(dim + 1, (*spec._shape[:dim], len(lazy.tensordicts)))
    return spec._as_stack(dim)


def _inside(at: Place, lazy: Any) -> Place:
    """The place of the members of data that is lazy along a leading dim."""
    rest = shapes.spliced(at.lead, lazy.stack_dim, lazy.stack_dim + 1)
    return Place(at.key, rest, [at.rows[0]] * len(lazy.tensordicts))


def _table(row: Any, at: Place, i: int) -> Any:
    table = dict(row.items()) if type(row) is TensorDict else entries_of(row)
    if table is None:
        raise at.error(i, f"expected a tensordict or a dict, found {describe(row)}")
    return table


def _column(tables: Rows, name: str, entry: Any) -> list[Any]:
    column = [table.get(name, MISSING) for table in tables]
    if getattr(entry, "_ragged_dim", None) is None:
        return column
    return [value.data if isinstance(value, NonTensorData) else value for value in column]


def _storable(value: Any) -> Any:
    """A ragged leaf beyond the batch dims is a list, which a tensordict holds as one object."""
    return NonTensorData(value) if type(value) is list else value


def _require_known(spec: "CompositeSpec", tables: Rows, at: Place) -> None:
    for i, table in enumerate(tables):
        for name in table.keys():
            if name not in spec._entries:
                known = show_some(list(spec._entries), 20) or "none"
                raise KeyError(str(at.child(name).violation(i, f"unknown; the keys are: {known}")))


def _agreed_lead(spec: "CompositeSpec", table: dict[str, Any], at: Place) -> Shape:
    leads = {name: spec._entries[name]._lead(value) for name, value in table.items()}
    known = {name: dims for name, dims in leads.items() if dims is not None}
    agreed: Shape = min(known.values(), key=len, default=())
    for name, dims in known.items():
        if dims != agreed:
            shape = tuple(spec._entries[name].shape)
            raise at.child(name).error(0, f"expected shape {agreed + shape}, found {dims + shape}")
    return agreed


def _batch_size(spec: "CompositeSpec", table: dict[str, Any], lead: Shape) -> Shape:
    batch = (*lead, *spec._shape)
    if -1 in batch and table:
        return tuple(next(iter(table.values())).shape[: len(batch)])
    return shapes.concrete(batch)
