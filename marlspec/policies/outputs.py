"""What a callable of a `TeamPolicy` returns, checked and listed by key."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor
from torch import Tensor

from marlspec.data.blocks import Block
from marlspec.data.errors import Code, Key, show_dtype, show_key
from marlspec.data.teams import entries_of
from marlspec.data.values import describe, unwrap_objects
from marlspec.policies.mapping import Squad
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.mapping import as_key, is_key
from marlspec.training import rows

Output: TypeAlias = dict[Key, Any]
"""For each key a tensor with a row for each agent, or an array for non-tensor actions."""


class RowForm(NamedTuple):
    """One row of an entry."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, values: Tensor) -> "RowForm":
        return cls(values.shape[1:], values.dtype, values.device)


def read_output(result: Any, given: TensorDictBase, table: rows.Table, squad: Squad) -> Output:
    """A copy of the entries to write. The callable got the rows of `table` as `given`."""
    count, name = len(table), squad.action_name
    if isinstance(result, Tensor) and name is not None and squad.actions.keys() == {(name,)}:
        return {(name,): _action(result, squad.actions[name,], count, (name,), squad)}
    entries = entries_of(result)
    if name is not None and (entries is None or _is_the_action(entries, squad, name)):
        entries = {name: result}
    if entries is None:
        keys = ", ".join(map(show_key, squad.actions))
        problem = f"expected a mapping with the actions ({keys}), found {describe(result)}"
        raise squad.error((), problem, Code.TYPE)

    output: Output = {}
    for key, value in _leaves(entries, (), squad):
        if key in squad.actions:
            output[key] = _action(value, squad.actions[key], count, key, squad)
        elif result is not given or not _came_in(key, value, table, squad):
            output[key] = _with_rows(value, count, key, squad)
    for key in squad.actions:
        if key not in output:
            found = ", ".join(map(show_key, output)) or "nothing"
            raise squad.error(key, f"expected an action, found only {found}", Code.MISSING)
    return output


def in_form(values: Tensor, form: RowForm, key: Key, squad: Squad) -> Tensor:
    """Rows of an entry in the form that it has had so far."""
    if values.shape[1:] != form.shape:
        expected = f"expected shape {(len(values), *form.shape)}, as this entry has for its kind"
        raise squad.error(key, f"{expected}, found {tuple(values.shape)}", Code.SHAPE)
    if not torch.can_cast(values.dtype, form.dtype):
        expected = f"expected dtype {show_dtype(form.dtype)}, as this entry has for its kind"
        raise squad.error(key, f"{expected}, found {show_dtype(values.dtype)}", Code.DTYPE)
    return values.to(form.device, form.dtype)


def _is_the_action(entries: Mapping[str, Any], squad: Squad, name: str) -> bool:
    """Whether a mapping holds the parts of a composite action, and not entries to write."""
    parts = {key[1] for key in squad.actions if key[0] == name and len(key) > 1}
    return bool(parts) and name not in entries and set(entries) <= parts


def _leaves(entries: Mapping[Any, Any], above: Key, squad: Squad) -> Iterator[tuple[Key, Any]]:
    for name, value in entries.items():
        if not is_key(name):
            raise squad.error(above, f"expected keys of strings, found {name!r}", Code.TYPE)
        key = above + as_key(name)
        inner = None if isinstance(value, Tensor) or key in squad.actions else entries_of(value)
        if inner is not None:
            yield from _leaves(inner, key, squad)
        elif key == ("next",):
            raise squad.error(key, f"expected a mapping, found {describe(value)}", Code.TYPE)
        else:
            yield key, value


def _came_in(key: Key, value: Any, table: rows.Table, squad: Squad) -> bool:
    """Whether a callable that returns its input has just left this entry there."""
    if isinstance(table, Block) and isinstance(value, Tensor):
        return value is table.find(key)
    return key in squad.given


def _action(value: Any, leaf: Leaf, count: int, key: Key, squad: Squad) -> Any:
    shape = (count, *leaf.shape)
    if leaf.dtype is None:
        if is_non_tensor(value):
            value = unwrap_objects(value, value.shape)
        elif isinstance(value, list):
            value = rows.objects(value)
        if not isinstance(value, np.ndarray) or value.shape != shape:
            problem = f"expected a list of {count} actions, found {describe(value)}"
            raise squad.error(key, problem, Code.SHAPE)
        return value
    action = _tensor(value, key, squad)
    if action.shape != shape:
        if count or action.numel():
            problem = f"expected shape {shape}, a row for each agent that acts"
            raise squad.error(key, f"{problem}, found {tuple(action.shape)}", Code.SHAPE)
        action = action.reshape(shape)
    if action.dtype is not leaf.dtype:
        exact = not leaf.dtype.is_floating_point
        if action.is_complex() or (exact and (action.to(leaf.dtype) != action).any()):
            expected = f"expected values that {show_dtype(leaf.dtype)} holds"
            problem = f"{expected}, found others of {show_dtype(action.dtype)}"
            raise squad.error(key, problem, Code.DTYPE)
        return action.to(leaf.dtype)
    return action.clone()


def _with_rows(value: Any, count: int, key: Key, squad: Squad) -> Tensor:
    values = _tensor(value, key, squad)
    if values.shape[:1] != (count,):
        problem = f"expected {count} rows, one for each agent that acts, found {describe(values)}"
        raise squad.error(key, problem, Code.SHAPE)
    return values.clone()


def _tensor(value: Any, key: Key, squad: Squad) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | np.ndarray):
        try:
            return torch.tensor(value)
        except (TypeError, ValueError, RuntimeError):
            pass
    raise squad.error(key, f"expected a tensor, found {describe(value)}", Code.TYPE)
