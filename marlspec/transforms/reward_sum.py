"""The transform that sums each agent's rewards."""

from typing import Any

import torch
from torch import Tensor

from marlspec.data.steps import Step
from marlspec.data.values import widened
from marlspec.envs.schema import Schema
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import is_composite, keys_of, map_parts, merged, with_entries
from marlspec.specs.leaves.interface import filled
from marlspec.specs.leaves.ranges import UnboundedContinuousTensorSpec
from marlspec.transforms.base import StepTransform
from marlspec.transforms.env import TransformedEnv


class RewardSum(StepTransform):
    """Adds `episode_reward` beside each `reward`: its sum since the agent's life began.

    A reward under another name gets the same prefix. A sum starts afresh with each episode, when
    an agent comes back, and with each occupant of a slot, from the reward of the step of arrival.
    Until then a leaver's sum stays, whatever lies in the place of its reward. Narrow floats are
    summed in float32, and integers in int64.

    The root's `"reward"` goes to those who are present: an agent with no `"reward"` of its own gets
    an `"episode_reward"` with what the root got during its life.

    Raises:
        SpecError: When attached, if a reward has a dynamic shape. Also if the env has another
            entry in the place of a sum, which may show only as it runs.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> after = TransformedEnv(from_pettingzoo("mpe2.simple_v3"), RewardSum()).rollout(5)["next"]
    >>> torch.allclose(after["agents", "episode_reward"], after["agents", "reward"].cumsum(0))
    True
    """

    def transform_observation_spec(self, spec: Any) -> Any:
        env = self.parent
        shares = _shares_spec(env, spec.shape)
        self._added = merged([shares, _sums_spec(env.full_reward_spec)])
        return merged([spec, self._added])

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        self._keep_the_envs_own(self._added)
        schema = self._stage
        self._rewards: dict[int, int] = {}
        """For the column of each sum, that of its reward."""
        for reward in schema.playing("reward"):
            key, leaf, _ = schema.columns[reward]
            self._require_fixed_shape(key, leaf)
            total = schema.beside(reward, f"episode_{key[-1]}")
            if total is not None:
                self._rewards[total] = reward
        for total in schema.layout.under(keys_of(self._added)):
            if total not in self._rewards and (shared := _root_reward(schema)) is not None:
                self._rewards[total] = shared
        env._read_back.update(schema.columns[total].key for total in self._rewards)

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        columns = {i: self._stage.columns[i] for i in self._rewards}
        zeros = {i: filled(column.leaf, column.at(), 0) for i, column in columns.items()}
        return self._stage.write(fresh, zeros)

    def _on_step(self, now: Step, after: Step) -> Step:
        schema = self._stage
        now, after = schema.form.read(now), schema.form.read(after)
        sums: dict[int, Tensor] = {}
        for total, reward in self._rewards.items():
            earned, so_far = schema.get(after, reward), schema.get(now, total)
            if earned is None:
                continue
            kind, leaf = schema.kind_of[total], schema.columns[total].leaf
            earned = earned.to(leaf.dtype)
            if schema.kind_of[reward] is not kind:
                earned = earned.expand(kind.rows[0], *earned.shape[1:])
            if (alive := kind.alive(now, after)) is not None:
                earned = earned.where(widened(alive, earned), 0)
            if so_far is None:
                so_far = torch.zeros_like(earned)
            elif (born := kind.arrivals(now, after)) is not None:
                so_far = so_far.masked_fill(widened(born, so_far), 0)
            sums[total] = so_far + earned
        return schema.write(after, sums)


def _root_reward(schema: Schema) -> int | None:
    column = schema.kinds[0].columns.get(("reward",))
    return column if ("reward",) in schema.rewards else None


def _shares_spec(env: TransformedEnv, batch: torch.Size) -> CompositeSpec:
    """Each agent's sum of the root's reward, in the groups where some have none of their own."""
    schema, shares = env._schema, CompositeSpec(shape=batch, device=env.device)
    if (shared := _root_reward(schema)) is None:
        return shares
    leaf = schema.columns[shared].leaf
    for name, ids in env.groups.items():
        shape = (*batch, len(ids))
        kinds = [kind for kind in schema.kinds if kind.path == (name,)]
        if any(("reward",) not in kind.columns and kind.rows[1:] == batch for kind in kinds):
            each = (*shape, *leaf.shape[len(batch) :])
            sums = UnboundedContinuousTensorSpec(each, leaf.device, _sum_dtype(leaf.dtype))
            shares[name] = CompositeSpec(episode_reward=sums, shape=shape)
    return shares


def _sums_spec(spec: Any) -> Any:
    if isinstance(spec, CompositeSpec):
        entries = {
            name if is_composite(entry) else f"episode_{name}": _sums_spec(entry)
            for name, entry in spec.items()
        }
        return with_entries(spec, entries)
    if hasattr(spec, "stack_dim"):
        return map_parts(spec, _sums_spec)
    return UnboundedContinuousTensorSpec(spec.shape, spec.device, _sum_dtype(spec.dtype))


def _sum_dtype(dtype: torch.dtype | None) -> torch.dtype:
    if dtype is torch.float64:
        return dtype
    return torch.float32 if dtype is None or dtype.is_floating_point else torch.int64
