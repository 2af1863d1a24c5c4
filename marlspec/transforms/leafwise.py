"""The base of the transforms that rewrite the leaves under a key, a kind at a time."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from marlspec.data.errors import Key, show_some
from marlspec.data.layout import Column
from marlspec.data.ragged import Ragged, dynamic_dims, emptied, stack_lists
from marlspec.data.shapes import concrete
from marlspec.data.step_form import lists_of
from marlspec.data.steps import Step
from marlspec.data.teams import Values, members_of, stacked
from marlspec.data.values import form_problem, whole_shape, widened
from marlspec.envs.flags import reset_mask, step_mask
from marlspec.envs.kinds import Kind
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import map_parts, with_entries
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import nearest
from marlspec.specs.mapping import NestedKey, as_key
from marlspec.transforms.base import StepTransform
from marlspec.transforms.env import TransformedEnv

Tensors = dict[int, Tensor]
"""Columns by their numbers in a schema."""
RealFor = Literal["all", "alive", "present", "observed"]
"""Whose values are real: everyone's; as rewards are, those of agents who live in the step; the
observed agents'; or, as infos are, also those of agents who wait for their turn."""
_REAL_FOR: dict[str, RealFor] = {"agent_index": "all", "info": "present"}
_BOOKKEEPING = ("mask", "present", "observed", "occupant", "action_mask")


class Part(NamedTuple):
    """Those of a kind's leaves that are real for the same agents."""

    kind: Kind
    real_for: RealFor


class Rows(NamedTuple):
    """What a part holds in one step or reset.

    Attributes:
        columns: For a leaf with a dynamic dim a `Ragged`, with items only in the real rows.
        real: The rows that hold a new value; `None` if all do.
    """

    part: Part
    columns: Tensors
    real: Tensor | None


class Leafwise(StepTransform):
    """A subclass gives a leaf's new spec in `_leaf_spec`, and new columns in `_changed`.

    It works on the kinds as they are before it, since a new spec can make two kinds alike.
    """

    _roles: tuple[str, ...] = ("observation", "reward")

    def __init__(self, key: NestedKey) -> None:
        self.key = key
        self._path = as_key(key)
        self._ndims: dict[Key, int] = {}

    def _takes(self, key: Key, leaf: Leaf) -> bool:
        """Whether to change a leaf under the key. The others stay."""
        return True

    def _leaf_spec(self, key: Key, leaf: Leaf, ndim: int) -> Leaf:
        """The new spec of a leaf whose first `ndim` dims count envs and agents, or else lists."""
        raise NotImplementedError

    def _changed(self, step: Step, parts: list[Rows], restarted: Tensor | None) -> Tensors:
        """The new columns. `restarted` has the envs of a reset, and is `None` in a step."""
        raise NotImplementedError

    def _rewritten(self, step: Step, parts: list[Rows], restarted: Tensor | None) -> Step:
        """The step with its new columns."""
        return self._before.write(step, self._changed(step, parts, restarted))

    def transform_observation_spec(self, spec: Any) -> Any:
        return map_leaves(spec, self._new_leaf)

    def transform_reward_spec(self, spec: Any) -> Any:
        return map_leaves(spec, self._new_leaf) if "reward" in self._roles else spec

    def _new_leaf(self, key: Key, leaf: Leaf, stacks: int) -> Leaf:
        if key not in self._ndims or not self._takes(key, leaf):
            return leaf
        return self._leaf_spec(key, leaf, self._ndims[key] - stacks)

    def _attach(self, env: TransformedEnv) -> None:
        env._spread_laziness()
        schema = self._before = env._schema
        groups = {*schema.groups, *schema.form.groups}
        self._ndims = {}
        self._parts: dict[Part, list[int]] = {}
        for i in self._under_key(groups):
            key, leaf, members = schema.columns[i]
            if not self._takes(key, leaf):
                continue
            kind, in_group = schema.kind_of[i], key[0] in groups
            self._require_fit(env, schema.columns[i], in_group)
            if len(members[0]) > 1 or len(kind.path) > 1 or kind.path == key:
                raise self._refusal(key, "expected one leaf for each agent, found a stack of them")
            if kind.path and kind.outer is not None and not in_group:
                kind = kind.outer
            ndim = schema.layout.batch_ndims[i] if leaf.is_dynamic else len(kind.rows) - 1
            self._ndims[key] = ndim + 1 if members[0] else ndim
            real_for: RealFor = "all"
            if key in schema.rewards:
                real_for = "alive"
            elif in_group:
                real_for = _REAL_FOR.get(key[1], "observed")
            self._parts.setdefault(Part(kind, real_for), []).append(i)
            if real_for != "alive":
                env._rewritten.add(key)
        super()._attach(env)

    def _under_key(self, groups: set[str]) -> list[int]:
        path, schema = self._path, self._before
        keys = {i: schema.columns[i].key for i in schema.playing(*self._roles)}
        inside = {i: key[1:] if key[0] in groups else key for i, key in keys.items()}
        # The flag beside an info says whether it is there, and stays as it is.
        inside = {i: at for i, at in inside.items() if at[:1] != ("info",) or at[-1][:1] != "_"}
        found = [
            i
            for i in inside
            if inside[i][: len(path)] == path or (path[1:] and keys[i][: len(path)] == path)
        ]
        if not found:
            names = show_some(list(dict.fromkeys(key[0] for key in inside.values())), 20)
            expected = f"expected an {' or '.join(self._roles)} in a group or at the root"
            raise self._refusal(path, f"{expected}, found only {names or 'none'}")
        return found

    def _require_fit(self, env: TransformedEnv, column: Column[Leaf], in_group: bool) -> None:
        key, leaf, _ = column
        if leaf.dtype is None:
            raise self._refusal(key, f"expected tensors, found {leaf!r}")
        is_flag = key[1] in _BOOKKEEPING if in_group else key[0] == "action_mask"
        if is_flag or key in env._read_back or key in self._before.keys["state"]:
            raise self._refusal(key, "the next step reads it, so it must stay as it is")

    def _row_shape(self, kind: Kind, column: int) -> torch.Size:
        """The shape of one agent's value, or of one item of its list."""
        leaf = self._before.columns[column].leaf
        if leaf.is_dynamic:
            return item_shape(leaf.shape[self._before.layout.batch_ndims[column] :])
        return leaf.shape[len(kind.rows) - 1 :]

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        schema = self._before
        fresh, chosen = schema.form.read(fresh), reset_mask(now, schema.specs.shape)
        parts = [
            self._rows(part, now, fresh, chosen) for part in self._parts if part.real_for != "alive"
        ]
        if chosen is None:
            chosen = torch.ones(schema.specs.shape, dtype=torch.bool, device="cpu")
        return self._rewritten(fresh, parts, chosen)

    def _on_step(self, now: Step, after: Step) -> Step:
        schema = self._before
        after, moving = schema.form.read(after), step_mask(now, schema.specs.shape)
        parts = [self._rows(part, now, after, moving) for part in self._parts]
        return self._rewritten(after, parts, None)

    def _rows(self, part: Part, now: Step, step: Step, envs: Tensor | None) -> Rows:
        """A part's values in the result of `now`, in which only `envs` have new ones."""
        kind, schema = part.kind, self._before
        if part.real_for == "alive":
            real = kind.alive(now, step)
        else:
            real = None if part.real_for == "all" else kind.observed(step)
        if real is not None and part.real_for == "present":
            present = kind.present(step)
            real = None if present is None else real.logical_or(present)
        if envs is not None:
            new = kind.rows_of(envs)
            real = new if real is None else real & new
        columns = {}
        for i, values in schema.values(step, self._parts[part]).items():
            column = checked_column(values, schema.columns[i], schema.layout.batch_ndims[i])
            if real is not None and isinstance(column, Ragged):
                column = emptied(column, widened(~real, column))
            columns[i] = column
        return Rows(part, columns, real)


def checked_column(values: Values, column: Column[Leaf], ndim: int) -> Tensor:
    """A column as one tensor or `Ragged`. Another shape is refused, as it might broadcast.

    A member's value has `ndim` batch dims.
    """
    leaf = column.leaf
    whole = lists_of(values, ndim, leaf.shape[ndim:]) if leaf.is_dynamic else stacked(values)
    if isinstance(whole, Tensor) and whole_shape(whole)[1:] == leaf.shape:
        return whole
    each = members_of(values)
    for i, value in enumerate(each):
        if problem := form_problem(value, leaf.shape):
            raise column.at().error(i, *problem)
    each = [value.to(leaf.device, leaf.dtype) for value in each]
    if leaf.is_dynamic:
        return stack_lists(each, ndim, dynamic_dims(leaf.shape[ndim:]))
    return torch.stack(each)


def item_shape(shape: torch.Size) -> torch.Size:
    """A shape less its dynamic dims."""
    return torch.Size(size for size in shape if size != -1)


def mask_name(key: Key) -> str:
    """The name of the entry that says which items of a padded leaf are real."""
    return f"{key[-1]}_mask"


def legal_zeros(leaf: Leaf) -> Tensor:
    """The leaf's value nearest 0, with size 1 in its dynamic dims."""
    return nearest(leaf, torch.zeros(concrete(leaf.shape), dtype=leaf.dtype, device=leaf.device))


def map_leaves(
    spec: Any, change: Callable[[Key, Leaf, int], Leaf], key: Key = (), stacks: int = 0
) -> Any:
    """A spec with each kind's leaves changed. `change` also gets the number of stacks above."""
    if isinstance(spec, Leaf):
        return change(key, spec, stacks)
    if isinstance(spec, CompositeSpec):
        entries = {name: map_leaves(e, change, (*key, name), stacks) for name, e in spec.items()}
        return with_entries(spec, entries)
    return map_parts(spec, lambda part: map_leaves(part, change, key, stacks + 1))
