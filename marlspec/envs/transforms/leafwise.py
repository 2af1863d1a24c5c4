"""The base of the transforms that rewrite the leaves under a key, a kind at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Values, stacked
from marlspec.data.errors import Code, Key, SpecError, show_key, show_some
from marlspec.data.layout import Column, Found
from marlspec.data.values import MISSING, describe
from marlspec.envs.flags import reset_mask, step_mask
from marlspec.envs.lives import Lives
from marlspec.envs.schema import Schema
from marlspec.envs.transforms.base import RunningTransform
from marlspec.envs.transforms.env import TransformedEnv
from marlspec.envs.transforms.writer import Writer
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import map_parts, with_entries
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.mapping import NestedKey, as_key

Blocks = dict[int, Tensor]
"""Blocks by the number of their column."""
RealFor = Literal["all", "present", "observed"]
_REAL_FOR: dict[str, RealFor] = {"agent_index": "all", "info": "present"}
_BOOKKEEPING = ("mask", "present", "observed", "occupant", "action_mask")


@dataclass(eq=False)
class KindLeaves:
    """Some leaves of one kind, or of the root, whose blocks all start with the dims `rows`.

    Attributes:
        columns: The leaves, by their number in the layout.
        envs: For each row, the flat index of its env in the batch.
        real_for: Whose values are real: everyone's, as rewards are, the observed agents', or, as
            infos are, also those of agents who wait for their turn.
    """

    lives: Lives
    envs: Tensor
    real_for: RealFor
    is_reward: bool
    columns: dict[int, Column[Leaf]] = field(default_factory=dict)

    def shape_of(self, column: int) -> torch.Size:
        """The shape of one row."""
        return self.columns[column].leaf.shape[self.envs.ndim - 1 :]

    def blocks(self, found: Found) -> Iterator[tuple[int, Tensor]]:
        """The values that were found, by column."""
        for i, column in self.columns.items():
            if i in found:
                yield i, checked_block(found[i], column)

    def rows_of(self, envs: Tensor | None) -> Tensor | None:
        """A mask of envs as one of rows."""
        return None if envs is None else envs.to(self.envs.device).flatten()[self.envs]

    def real(self, found: Found, changed: Tensor | None) -> Tensor | None:
        """The rows that hold a new value, out of the `changed` ones. `None` stands for all."""
        observed = None if self.real_for == "all" else self.lives.observed(found)
        if observed is not None and self.real_for == "present":
            present = self.lives.present(found)
            observed = None if present is None else observed.logical_or(present)
        if observed is None or changed is None:
            return changed if observed is None else observed
        return observed & changed


class Leafwise(RunningTransform):
    """A subclass gives a leaf's new spec in `_leaf_spec`, and new blocks in `_changed`.

    It works on the kinds as they are before it, since a new spec can make two kinds alike.
    """

    _roles: tuple[str, ...] = ("observation", "reward")

    def __init__(self, key: NestedKey) -> None:
        self.key = key
        self._path = as_key(key)
        self._ndims: dict[Key, int] = {}

    def _takes(self, leaf: Leaf) -> bool:
        """Whether to change a leaf under the key. The others stay."""
        return True

    def _leaf_spec(self, key: Key, leaf: Leaf, ndim: int) -> Leaf:
        """The new spec of a leaf whose first `ndim` dims count envs and agents."""
        raise NotImplementedError

    def _changed(
        self, kind: KindLeaves, found: Found, real: Tensor | None, restarted: Tensor | None
    ) -> Blocks:
        """A kind's new blocks.

        Args:
            real: The rows that hold a new value; `None` if all do.
            restarted: The rows of a reset; `None` in a step.
        """
        raise NotImplementedError

    def transform_observation_spec(self, spec: Any) -> Any:
        return map_leaves(spec, self._new_leaf)

    def transform_reward_spec(self, spec: Any) -> Any:
        return map_leaves(spec, self._new_leaf)

    def _new_leaf(self, key: Key, leaf: Leaf, stacks: int) -> Leaf:
        if key not in self._ndims or not self._takes(leaf):
            return leaf
        return self._leaf_spec(key, leaf, self._ndims[key] - stacks)

    def _attach(self, env: TransformedEnv) -> None:
        env._spread_laziness()
        schema, self._ndims = env._schema, {}
        groups = {*env.groups, *schema.lazy_groups}
        kinds: dict[Any, KindLeaves] = {}
        for i in self._under_key(schema, groups):
            key, leaf, members = column = schema.columns[i]
            if not self._takes(leaf):
                continue
            shape = env._group_shape(key[0]) if key[0] in groups else env.batch_size
            envs = _envs_of(schema, column, shape)
            self._require_fit(env, column, key[0] in groups)
            if envs is None:
                raise self._refusal(key, f"expected one leaf for each row of shape {tuple(shape)}")
            self._ndims[key] = len(shape)
            is_reward = key in schema.keys["reward"]
            real_for: RealFor = "all"
            if key[0] in groups and not is_reward:
                real_for = _REAL_FOR.get(key[1], "observed")
            new = KindLeaves(Lives(schema, i), envs, real_for, is_reward)
            place = key[0], members[0], real_for, is_reward
            kinds.setdefault(place, new).columns[i] = column
        self._layout, self._kinds = schema.layout, list(kinds.values())
        self._at_reset = [kind for kind in self._kinds if not kind.is_reward]
        self._wanted = {i for k in self._kinds for i in (*k.columns, *k.lives.columns)}
        self._writer = Writer(schema.layout, [i for kind in self._kinds for i in kind.columns])
        super()._attach(env)
        env._rewritten |= {c.key for kind in self._at_reset for c in kind.columns.values()}

    def _under_key(self, schema: Schema, groups: set[str]) -> list[int]:
        path, columns = self._path, schema.playing(*self._roles)
        keys = {i: schema.columns[i].key for i in columns}
        inside = {i: key[1:] if key[0] in groups else key for i, key in keys.items()}
        found = [
            i
            for i in columns
            if inside[i][: len(path)] == path or (path[1:] and keys[i][: len(path)] == path)
        ]
        if not found:
            names = show_some(list(dict.fromkeys(key[0] for key in inside.values())), 20)
            expected = f"expected an {' or '.join(self._roles)} in a group or at the root"
            raise self._refusal(path, f"{expected}, found only {names or 'none'}")
        return found

    def _require_fit(self, env: TransformedEnv, column: Column[Leaf], in_group: bool) -> None:
        key, leaf, _ = column
        if leaf.dtype is None or leaf.is_dynamic:
            raise self._refusal(key, f"expected tensors of a fixed shape, found {leaf!r}")
        is_flag = key[1] in _BOOKKEEPING if in_group else key[0] == "action_mask"
        if is_flag or key in env._read_back or key in env._schema.keys["state"]:
            raise self._refusal(key, "the next step reads it, so it must stay as it is")

    def _refusal(self, key: Key, problem: str) -> SpecError:
        return SpecError(f"{type(self).__name__} can't work on key {show_key(key)}: {problem}")

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> Any:
        chosen = reset_mask(tensordict, self.parent.batch_size)
        found = self._layout.split(tensordict_reset, wanted=self._wanted)
        changed: Blocks = {}
        for kind in self._at_reset:
            rows = kind.rows_of(chosen)
            restarted = torch.ones_like(kind.envs, dtype=torch.bool) if rows is None else rows
            changed |= self._changed(kind, found, kind.real(found, rows), restarted)
        return self._writer.write(tensordict_reset, changed)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> Any:
        moving = step_mask(tensordict, self.parent.batch_size)
        found = self._layout.split(next_tensordict, wanted=self._wanted)
        changed: Blocks = {}
        for kind in self._kinds:
            changed |= self._changed(kind, found, kind.real(found, kind.rows_of(moving)), None)
        return self._writer.write(next_tensordict, changed)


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


def checked_block(values: Values, column: Column[Leaf]) -> Tensor:
    """A column's values as one tensor. Any other shape is refused, as it might broadcast."""
    block, shape = stacked(values), tuple(column.leaf.shape)
    if block is not None and block.shape[1:] == shape:
        return block
    each = members_of(values)
    i = next((i for i, x in enumerate(each) if not isinstance(x, Tensor) or x.shape != shape), None)
    if i is None:
        return torch.stack([value.to(column.leaf.device, column.leaf.dtype) for value in each])
    found = "it missing" if each[i] is MISSING else describe(each[i])
    raise column.at().error(i, f"expected a tensor of shape {shape}, found {found}", Code.SHAPE)


def _envs_of(schema: Schema, column: Column[Leaf], shape: torch.Size) -> Tensor | None:
    """The env of each row of a column's block; `None` if it has no row for each of `shape`."""
    key, leaf, members = column
    batch = schema.specs.shape
    envs = torch.arange(batch.numel(), device=leaf.device)
    envs = envs.reshape((*batch, *[1] * (len(shape) - len(batch)))).expand(shape)
    forms = dict(schema.layout.stacks())
    form = forms.get((), forms.get(key[:1]))
    if len(members[0]) != (form is not None) or (form is not None and form.dim >= len(shape)):
        return None
    envs = envs[None] if form is None else envs.movedim(form.dim, 0)[[i for (i,) in members]]
    return envs if leaf.shape[: envs.ndim - 1] == envs.shape[1:] else None
