"""The verbs of a dense composite on its values: tensordicts, or dicts that stand for them."""

from typing import TYPE_CHECKING, Any

from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict

from marlspec.specs import shapes
from marlspec.specs.base import Gathered, Maker, Rows, on_present
from marlspec.specs.data import MISSING, describe, entries_of, is_lazy, is_node, lazy_stack
from marlspec.specs.errors import show_some
from marlspec.specs.non_tensor import NonTensorSpec
from marlspec.specs.place import Audit, Place
from marlspec.specs.shapes import Shape

if TYPE_CHECKING:
    from marlspec.specs.composite import CompositeSpec


_MISSING_ENTRY = "expected an entry, found it missing"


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
    tables: list[dict[str, Any]] = [{} for _ in at.rows]
    for name, entry in spec._entries.items():
        rows = entry._build(make, at.child(name))
        if rows is not None:
            _store(tables, name, entry, rows)
    if spec._entries and not tables[0]:
        return None
    return _tensordicts(spec, tables, _batch_size(spec, {}, at.lead))


def gather(spec: "CompositeSpec", rows: Rows, at: Place, strict: bool) -> Gathered:
    if (stack := _ragged_form(spec)) is not None:
        yield from stack._gather(rows, at, strict=strict)
        return
    tables = _tables([{} if row is MISSING else row for row in rows], at)
    if strict:
        _require_known(spec, tables, at)
    for name, entry in spec._entries.items():
        yield from entry._gather(_column(tables, name, entry), at.child(name), strict=strict)


def check(spec: "CompositeSpec", rows: Rows, at: Place, audit: Audit) -> None:
    if set(map(type, rows)) != {TensorDict} or not spec._entries:
        kept = [i for i, row in enumerate(rows) if _is_dense(spec, row, at.only([i]), audit)]
        rows, at = [rows[i] for i in kept], at.only(kept)
    tables = [dict(row.items()) for row in rows]
    for name, entry in spec._entries.items():
        column, place = _column(tables, name, entry), at.child(name)
        if absent := [i for i, value in enumerate(column) if value is MISSING]:
            for i in absent:
                audit.add(place.violation(i, _MISSING_ENTRY))
            present = [i for i, value in enumerate(column) if value is not MISSING]
            column, place = [column[i] for i in present], place.only(present)
        if column:
            entry._audit(column, place, audit)


def _is_dense(spec: "CompositeSpec", row: Any, at: Place, audit: Audit) -> bool:
    """Whether `row` can be checked key by key. Any other value is checked here and now."""
    if is_node(row) and not _batch_fits(spec, row, at):
        problem = f"expected batch size {(*at.lead, *spec._shape)}, found {tuple(row.batch_size)}"
        audit.add(at.violation(0, problem))
    elif is_lazy(row):
        if row.stack_dim < len(at.lead):
            check(spec, row.tensordicts, _inside(at, row), audit)
        else:
            _form_for(spec, row, at)._audit([row], at, audit)
    elif entries_of(row) is None:
        audit.add(at.violation(0, f"expected a tensordict, found {describe(row)}"))
    else:
        return True
    return False


def _batch_fits(spec: "CompositeSpec", row: Any, at: Place) -> bool:
    """Whether the batch size is right, where no entry's shape will tell."""
    expected = (*at.lead, *spec._shape)
    if is_lazy(row) and row.stack_dim >= len(expected):
        return False
    pairs = zip(row.batch_size, expected)
    return bool(spec._entries) or all(-1 in pair or pair[0] == pair[1] for pair in pairs)


def project(spec: "CompositeSpec", rows: Rows, at: Place) -> Rows:
    if (stack := _ragged_form(spec)) is not None:
        return stack._project(rows, at)  # type: ignore[no-any-return]
    if LazyStackedTensorDict in map(type, rows):
        return [_project_lazy(spec, row, at.only([i])) for i, row in enumerate(rows)]
    tables = _tables(rows, at)
    for name, entry in spec._entries.items():
        column, place = _column(tables, name, entry), at.child(name)
        if absent := [i for i, value in enumerate(column) if value is MISSING]:
            raise place.error(absent[0], _MISSING_ENTRY)
        _store(tables, name, entry, entry._project(column, place))
    if not at.lead and -1 not in spec._shape:
        return _tensordicts(spec, tables, spec._shape)
    results = []
    for row, table in zip(rows, tables):
        batch = _batch_size(spec, table, at.lead)
        names = row.names if is_node(row) and row.batch_dims == len(batch) else None
        results.append(TensorDict(table, batch, spec._device, names))
    return results


def _project_lazy(spec: "CompositeSpec", row: Any, at: Place) -> Any:
    if not is_lazy(row):
        return project(spec, [row], at)[0]
    if row.stack_dim >= len(at.lead):
        return _form_for(spec, row, at)._project([row], at)[0]
    result = lazy_stack(project(spec, row.tensordicts, _inside(at, row)), row.stack_dim)
    result.names = row.names
    return result


def encode(spec: "CompositeSpec", rows: Rows, at: Place) -> Rows:
    if (stack := _ragged_form(spec)) is not None:
        return stack._encode(rows, at)  # type: ignore[no-any-return]
    tables = _tables(rows, at)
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
            elif is_node(value) and entry._encoded_lead(value) is None:
                value = value.expand(*found, *value.batch_size) if found else value
            _store([table], name, entry, [value])
        results.append(TensorDict(table, _batch_size(spec, table, found), spec._device))
    return results


def to_numpy(spec: "CompositeSpec", rows: Rows, at: Place) -> Rows:
    if (stack := _ragged_form(spec)) is not None:
        return stack._to_numpy(rows, at)  # type: ignore[no-any-return]
    if spec.is_dynamic and any(map(is_lazy, rows)):
        return [_lazy_to_numpy(spec, row, at.only([i])) for i, row in enumerate(rows)]
    tables = _tables(rows, at)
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
    if row.stack_dim >= len(at.lead):
        return _form_for(spec, row, at)._to_numpy([row], at)[0]
    return to_numpy(spec, row.tensordicts, _inside(at, row))


def _ragged_form(spec: "CompositeSpec") -> Any:
    """The composite as a stack, if it has a ragged leaf that no dense tensordict could hold."""
    for entry in spec._entries.values() if spec._shape else ():
        dim = entry._ragged_dim
        if dim is not None and dim < len(spec._shape):
            return spec._as_stack(dim)
    return None


def _form_for(spec: "CompositeSpec", lazy: Any, at: Place) -> Any:
    """The composite as a stack, to meet data that is lazy along one of its dims."""
    dim = lazy.stack_dim - len(at.lead)
    if dim >= spec.ndim:
        expected, found = (*at.lead, *spec._shape), tuple(lazy.batch_size)
        raise at.error(0, f"expected batch size {expected}, found {found}")
    if spec._shape[dim] == -1:
        spec = spec._expand(dim + 1, (*spec._shape[:dim], len(lazy.tensordicts)))
    return spec._as_stack(dim)


def _inside(at: Place, lazy: Any) -> Place:
    """The place of the members of data that is lazy along a leading dim."""
    rest = shapes.spliced(at.lead, lazy.stack_dim, lazy.stack_dim + 1)
    return Place(at.key, rest, [at.rows[0]] * len(lazy.tensordicts))


def _tables(rows: Rows, at: Place) -> list[Any]:
    """The entries of each row, by name."""
    tables = [dict(row.items()) if type(row) is TensorDict else entries_of(row) for row in rows]
    if None in tables:
        i = tables.index(None)
        raise at.error(i, f"expected a tensordict or a dict, found {describe(rows[i])}")
    return tables


def _column(tables: Rows, name: str, entry: Any) -> list[Any]:
    column = [table.get(name, MISSING) for table in tables]
    if not entry._is_stack or entry.dtype is None:
        return column
    return [value.data if isinstance(value, NonTensorData) else value for value in column]


def _store(tables: Rows, name: str, entry: Any, column: Rows) -> None:
    """The inverse of `_column`."""
    if entry._is_stack:
        # A ragged leaf beyond the batch dims is a list, which a tensordict holds as one object.
        column = [NonTensorData(value) if type(value) is list else value for value in column]
    for table, value in zip(tables, column):
        table[name] = value


def _tensordicts(spec: "CompositeSpec", tables: Rows, batch: Shape) -> Rows:
    device = spec._device
    if device is None:
        return [TensorDict(table, batch) for table in tables]
    # Saying `non_blocking` spares tensordict a look for transfers, of which there are none.
    return [TensorDict(table, batch, device, non_blocking=False) for table in tables]


def _require_known(spec: "CompositeSpec", tables: Rows, at: Place) -> None:
    for i, table in enumerate(tables):
        for name in table.keys():
            if name not in spec._entries:
                known = show_some(list(spec._entries), 20) or "none"
                raise KeyError(str(at.child(name).violation(i, f"unknown; the keys are: {known}")))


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
        return tuple(next(iter(table.values())).shape[: len(batch)])
    return shapes.concrete(batch)
