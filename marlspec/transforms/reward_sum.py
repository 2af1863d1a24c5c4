"""The transform that sums each agent's rewards."""

from typing import Any

import torch
from torch import Tensor

from marlspec.data.steps import Step
from marlspec.data.values import widened
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import is_composite, map_parts, merged, with_entries
from marlspec.specs.leaves.interface import filled
from marlspec.specs.leaves.ranges import UnboundedContinuousTensorSpec
from marlspec.transforms.base import StepTransform, report_clashes
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.leafwise import require_fixed_shape


class RewardSum(StepTransform):
    """Adds `episode_reward` beside each `reward`: its sum since the agent's life began.

    A reward under another name gets the same prefix. A sum starts afresh with each episode, when
    an agent comes back, and with each occupant of a slot, from the reward of the step of arrival.
    Until then a leaver's sum stays. Narrow floats are summed in float32, and integers in int64.

    Raises:
        SpecError: When attached, if a reward has a dynamic shape.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> after = TransformedEnv(from_pettingzoo("mpe2.simple_v3"), RewardSum()).rollout(5)["next"]
    >>> torch.allclose(after["agents", "episode_reward"], after["agents", "reward"].cumsum(0))
    True
    """

    def transform_observation_spec(self, spec: Any) -> Any:
        return merged([spec, _sums_spec(self.parent.full_reward_spec)])

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        report_clashes(self, _sums_spec(env.full_reward_spec))
        schema = self._stage
        self._totals: dict[int, int] = {}
        """The column of each reward's sum."""
        for reward in schema.playing("reward"):
            require_fixed_shape(self, schema.columns[reward])
            key = schema.columns[reward].key
            total = schema.beside(reward, f"episode_{key[-1]}")
            if total is not None:
                self._totals[reward] = total
                env._read_back.add(schema.columns[total].key)

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        columns = {i: self._stage.columns[i] for i in self._totals.values()}
        zeros = {i: filled(column.leaf, column.at(), 0) for i, column in columns.items()}
        return self._stage.write(fresh, zeros)

    def _on_step(self, now: Step, after: Step) -> Step:
        schema = self._stage
        now, after = schema.form.read(now), schema.form.read(after)
        sums: dict[int, Tensor] = {}
        for reward, total in self._totals.items():
            earned, so_far = schema.get(after, reward), schema.get(now, total)
            if earned is None:
                continue
            earned = earned.to(_sum_dtype(earned.dtype))
            if so_far is None:
                so_far = torch.zeros_like(earned)
            elif (born := schema.kind_of[reward].arrivals(now, after)) is not None:
                so_far = so_far.masked_fill(widened(born, so_far), 0)
            sums[total] = so_far + earned
        return schema.write(after, sums)


def _sums_spec(spec: Any) -> Any:
    if isinstance(spec, CompositeSpec):
        return with_entries(
            spec,
            {
                f"episode_{name}" if not is_composite(entry) else name: _sums_spec(entry)
                for name, entry in spec.items()
            },
        )
    if hasattr(spec, "stack_dim"):
        return map_parts(spec, _sums_spec)
    return UnboundedContinuousTensorSpec(spec.shape, spec.device, _sum_dtype(spec.dtype))


def _sum_dtype(dtype: torch.dtype | None) -> torch.dtype:
    if dtype is torch.float64:
        return dtype
    return torch.float32 if dtype is None or dtype.is_floating_point else torch.int64
