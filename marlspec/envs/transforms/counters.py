"""Transforms that count: each agent's return, and the steps of an episode."""

import operator
from typing import Any

import torch
from torch import Tensor

from marlspec.envs.schema import FLAGS, keys_of, merged
from marlspec.envs.transforms.base import Transform
from marlspec.specs.base import Rows
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import is_lazy, is_node, merge, rows_of, stacked
from marlspec.specs.discrete import DiscreteTensorSpec
from marlspec.specs.layout import Layout
from marlspec.specs.ranges import UnboundedContinuousTensorSpec, UnboundedDiscreteTensorSpec


class _Counter(Transform):
    def forward(self, tensordict: Any) -> Any:
        raise RuntimeError(f"{type(self).__name__} counts as an env runs: use a TransformedEnv")


class RewardSum(_Counter):
    """Adds `episode_reward` beside each `reward`: its sum since the episode began.

    A reward under another name gets the same prefix. A slot's sum starts afresh with each
    occupant.
    """

    def transform_observation_spec(self, spec: Any) -> Any:
        rewards = self.parent.full_reward_spec
        self._sums = _sums_spec(rewards)
        occupants = [key for key in keys_of(spec) if key[1:] == ("occupant",)]
        self._layout = Layout(merged([self._sums, rewards, spec.select(*occupants)]))
        numbers = {(c.key, c.rows[0]): i for i, c in enumerate(self._layout.columns)}
        reward_keys = set(keys_of(rewards))
        self._columns = [
            (
                i,
                numbers[(*key[:-1], f"episode_{key[-1]}"), rows[0]],
                numbers.get(((key[0], "occupant"), rows[0])),
            )
            for i, (key, _, rows) in enumerate(self._layout.columns)
            if key in reward_keys
        ]
        return merged([spec, self._sums])

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return merge(tensordict_reset, self._sums.zero())

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        before, after = self._layout.split(tensordict), self._layout.split(next_tensordict)
        columns: list[Rows | None] = [None] * len(before)
        for reward, total, occupant in self._columns:
            earned = stacked(after[reward])
            if earned is None:
                continue
            so_far = _block(before[total], earned)
            if occupant is not None and (now := stacked(after[occupant])) is not None:
                same = _block(before[occupant], now) == now
                so_far = so_far * same.reshape(same.shape + (1,) * (earned.ndim - same.ndim))
            columns[total] = rows_of(so_far + earned)
        sums = self._layout.join(columns)
        return next_tensordict if sums is None else merge(next_tensordict, sums)


class StepCounter(_Counter):
    """Adds `step_count` at the root, and truncates an episode after `max_steps` steps.

    The cut sets `truncated` and `done` at the root, and for each agent that was still playing.
    """

    def __init__(self, max_steps: int | None = None) -> None:
        if max_steps is not None and operator.index(max_steps) < 1:
            raise ValueError(f"expected max_steps of at least 1, found {max_steps}")
        self.max_steps = max_steps

    def transform_observation_spec(self, spec: Any) -> Any:
        self._count = UnboundedDiscreteTensorSpec((*spec.shape, 1), spec.device)
        return spec.set("step_count", self._count)

    def transform_done_spec(self, spec: Any) -> Any:
        self._adds_root_flags = self.max_steps is not None and "done" not in spec
        if self._adds_root_flags:
            # The root flag takes over from the nested ones, so it must end what they ended.
            self._inner_ends = self.parent.base_env._finished
            spec.set("done", DiscreteTensorSpec(2, (*spec.shape, 1), spec.device, torch.bool))
        return spec

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        if self._adds_root_flags:
            for name in FLAGS:
                tensordict_reset.set(name, self._count.zero().bool())
        return tensordict_reset.set("step_count", self._count.zero())

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        before = tensordict.get("step_count", None)
        count = (self._count.zero() if before is None else before) + 1
        if self._adds_root_flags:
            ended = self._inner_ends(next_tensordict.exclude("done"))
            ended = torch.zeros_like(count).bool() if ended is None else ended.unsqueeze(-1)
            flags = {
                "done": ended,
                "terminated": ended.clone(),
                "truncated": torch.zeros_like(ended),
            }
            next_tensordict.update(flags)
        if self.max_steps is not None and (cut := count[..., 0] >= self.max_steps).any():
            _truncate(next_tensordict, cut, is_root=True)
        return next_tensordict.set("step_count", count)


def _sums_spec(spec: Any) -> Any:
    if isinstance(spec, CompositeSpec):
        return spec._like(
            {
                f"episode_{name}" if entry._leaves_only else name: _sums_spec(entry)
                for name, entry in spec.items()
            }
        )
    if hasattr(spec, "stack_dim"):
        return spec._each(_sums_spec)
    return UnboundedContinuousTensorSpec(spec.shape, spec.device, spec.dtype)


def _block(rows: Rows, like: Tensor) -> Tensor:
    """The rows as one tensor; zeros if the step's input lacks them."""
    block = stacked(rows)
    return torch.zeros_like(like) if block is None else block


def _truncate(data: Any, cut: Tensor, is_root: bool) -> None:
    if is_lazy(data):
        dim, members = data.stack_dim, data.tensordicts
        for member, part in zip(
            members, cut.unbind(dim) if dim < cut.ndim else [cut] * len(members)
        ):
            _truncate(member, part, is_root)
        return
    for value in data.values():
        if is_node(value):
            _truncate(value, cut, is_root=False)
    done, truncated = data.get("done", None), data.get("truncated", None)
    if done is not None and truncated is not None:
        cut = cut.reshape(cut.shape + (1,) * (done.ndim - cut.ndim))
        if not is_root:
            cut = cut & done.logical_not()
            if (present := data.get("present", None)) is not None:
                cut = cut & present.reshape(done.shape)
        data.update({"done": done | cut, "truncated": truncated | cut})
