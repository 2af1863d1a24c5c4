"""What a callable of a `TeamPolicy` returns, checked and listed by key."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import is_non_tensor
from torch import Tensor

from marlspec.data.errors import Code, Key, SpecError, show_dtype, show_key
from marlspec.data.ragged import Ragged, stack_lists
from marlspec.data.step_form import lists_of
from marlspec.data.teams import entries_of
from marlspec.data.values import describe, unwrap_objects, whole_shape
from marlspec.policies.mapping import Assignment, RowForm
from marlspec.policies.rows import Rows
from marlspec.specs.mapping import as_key, is_key

Output: TypeAlias = dict[Key, Any]
"""For each key a tensor or a `Ragged` with a row for each agent, or an array of objects."""


def read_output(result: Any, rows: Rows, served: Assignment) -> Output:
    """A copy of the entries to write. The callable got `rows`, and returned `result`."""
    count, name = rows.size, served.action_name
    if isinstance(result, Tensor) and name is not None and served.actions.keys() == {(name,)}:
        return {(name,): _action(result, served.actions[name,], count, (name,), served)}
    entries = entries_of(result)
    if name is not None and (entries is None or _is_the_action(entries, served, name)):
        entries = {name: result}
    if entries is None:
        keys = ", ".join(map(show_key, served.actions))
        problem = f"expected a mapping with the actions ({keys}), found {describe(result)}"
        raise served.error((), problem, Code.TYPE)

    output: Output = {}
    for key, value in _leaves(entries, (), served):
        if key in served.actions:
            output[key] = _action(value, served.actions[key], count, key, served)
        elif result is not rows.tensordict or not rows.came_with(key, value):
            output[key] = _with_rows(value, count, key, served)
    for key in served.actions:
        if key not in output:
            found = ", ".join(map(show_key, output)) or "nothing"
            raise served.error(key, f"expected an action, found only {found}", Code.MISSING)
    return output


def in_form(values: Tensor, form: RowForm, key: Key, served: Assignment) -> Tensor:
    """Rows of an entry in the form that it has had so far."""
    if -1 in form.shape:
        values = _lists(values, form, len(values), key, served)
    elif whole_shape(values)[1:] != form.shape:
        expected = f"expected shape {(len(values), *form.shape)}, as this entry has for its kind"
        problem = f"{expected}, found {tuple(whole_shape(values))}"
        if isinstance(values, Ragged):
            problem += ": return a Ragged from the first step on, also for no rows"
        raise served.error(key, problem, Code.SHAPE)
    if not torch.can_cast(values.dtype, form.dtype):
        expected = f"expected dtype {show_dtype(form.dtype)}, as this entry has for its kind"
        raise served.error(key, f"{expected}, found {show_dtype(values.dtype)}", Code.DTYPE)
    return values.to(form.device, form.dtype)


def _is_the_action(entries: Mapping[str, Any], served: Assignment, name: str) -> bool:
    """Whether a mapping holds the parts of a composite action, and not entries to write."""
    if name in entries:
        return False
    parts = {key[1] for key in served.actions if key[0] == name and len(key) > 1}
    return bool(parts) and set(entries) <= parts


def _leaves(
    entries: Mapping[Any, Any], above: Key, served: Assignment
) -> Iterator[tuple[Key, Any]]:
    for name, value in entries.items():
        if isinstance(name, str):
            key = (*above, name)
        elif is_key(name):
            key = above + as_key(name)
        else:
            raise served.error(above, f"expected keys of strings, found {name!r}", Code.TYPE)
        inner = None if isinstance(value, Tensor) or key in served.actions else entries_of(value)
        if inner is not None:
            yield from _leaves(inner, key, served)
        elif key == ("next",):
            raise served.error(key, f"expected a mapping, found {describe(value)}", Code.TYPE)
        else:
            yield key, value


def _action(value: Any, form: RowForm, count: int, key: Key, served: Assignment) -> Any:
    shape = (count, *form.shape)
    if form.dtype is None:
        if is_non_tensor(value):
            value = unwrap_objects(value, value.shape)
        elif isinstance(value, list):
            value = np.fromiter(value, object, len(value))
        if not isinstance(value, np.ndarray) or value.shape != shape:
            problem = f"expected a list of {count} actions, found {describe(value)}"
            raise served.error(key, problem, Code.SHAPE)
        return value
    if -1 in shape:
        action = _lists(value, form, count, key, served)
    else:
        action = _tensor(value, key, served)
        if (found := whole_shape(action)) != shape:
            if count or action.numel():
                problem = f"expected shape {shape}, a row for each agent that acts"
                raise served.error(key, f"{problem}, found {tuple(found)}", Code.SHAPE)
            action = form.zeros(0, action.device)
    if action.dtype is form.dtype:
        return action.clone()
    exact = not form.dtype.is_floating_point
    if action.dtype.is_complex or (exact and (action.to(form.dtype) != action).any()):
        expected = f"expected values that {show_dtype(form.dtype)} holds"
        problem = f"{expected}, found others of {show_dtype(action.dtype)}"
        raise served.error(key, problem, Code.DTYPE)
    return action.to(form.dtype)


def _with_rows(value: Any, count: int, key: Key, served: Assignment) -> Tensor:
    if isinstance(value, list) and any(isinstance(row, Tensor) and row.ndim for row in value):
        try:
            values: Tensor = stack_lists(_each_row(value, key, served), 0)
        except SpecError as error:
            raise served.error(key, str(error), Code.SHAPE) from None
    else:
        values = _tensor(value, key, served)
    shape = values.shape
    if not shape or shape[0] != count:
        problem = f"expected {count} rows, one for each agent that acts, found {describe(values)}"
        raise served.error(key, problem, Code.SHAPE)
    return values.clone()


def _lists(value: Any, form: RowForm, count: int, key: Key, served: Assignment) -> Tensor:
    """A `Ragged` of this form, from one, from a list of rows, or from lists of one length."""
    rows = _each_row(value, key, served) if isinstance(value, list) else _tensor(value, key, served)
    is_empty = not rows if isinstance(rows, list) else rows.shape[:1] == (0,)
    if is_empty and not count:
        return form.zeros(0, form.device)
    lists = None if is_empty else lists_of(rows, form.batch_ndim, form.shape[form.batch_ndim :])
    if isinstance(lists, Ragged) and whole_shape(lists) == (count, *form.shape):
        return lists
    found = describe(value)
    if isinstance(rows, list) and rows:
        found += f" with {', '.join(dict.fromkeys(map(describe, rows)))}"
    problem = f"expected {count} lists of shape {form.shape}, one for each agent that acts"
    raise served.error(key, f"{problem}, found {found}", Code.SHAPE)


def _each_row(rows: list[Any], key: Key, served: Assignment) -> list[Tensor]:
    """Tensors of one dtype. An empty one has no say in that, as `[]` reads as floats."""
    tensors = [_tensor(row, key, served) for row in rows]
    dtypes = [tensor.dtype for tensor in tensors if tensor.numel()]
    if not dtypes:
        return tensors
    dtype = reduce(torch.promote_types, dtypes)
    return [tensor.to(dtype) for tensor in tensors]


def _tensor(value: Any, key: Key, served: Assignment) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | np.ndarray):
        try:
            return torch.tensor(value)
        except (TypeError, ValueError, RuntimeError):
            pass
    raise served.error(key, f"expected a tensor, found {describe(value)}", Code.TYPE)
