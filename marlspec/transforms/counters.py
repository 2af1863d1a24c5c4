"""Transforms that count: each agent's return, and the steps of an episode."""

import operator
from typing import Any

import torch
from torch import Tensor

from marlspec.data.errors import SpecError
from marlspec.data.steps import Step, over
from marlspec.data.values import widened
from marlspec.envs.flags import FLAGS
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import is_composite, map_parts, merged, with_entries
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.specs.leaves.interface import filled
from marlspec.specs.leaves.ranges import UnboundedContinuousTensorSpec, UnboundedDiscreteTensorSpec
from marlspec.transforms.base import StepTransform
from marlspec.transforms.clashes import report_clashes
from marlspec.transforms.env import TransformedEnv


class RewardSum(StepTransform):
    """Adds `episode_reward` beside each `reward`: its sum since the agent's life began.

    A reward under another name gets the same prefix. A sum starts afresh with each episode, when
    an agent comes back, and with each occupant of a slot, from the reward of the step of arrival.
    Until then a leaver's sum stays. Narrow floats are summed in float32, and integers in int64.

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
            total = schema.beside(reward, f"episode_{schema.columns[reward].key[-1]}")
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


class StepCounter(StepTransform):
    """Adds `step_count` at the root, and truncates an episode after `max_steps` steps.

    The cut sets `truncated` and `done` at the root, and for each agent that was still playing.
    As an env's own limit does, it clears `"present"` and `"mask"`, and leaves `"observed"`.
    """

    def __init__(self, max_steps: int | None = None) -> None:
        if max_steps is not None and operator.index(max_steps) < 1:
            raise ValueError(f"expected max_steps of at least 1, found {max_steps}")
        self.max_steps = max_steps

    def transform_observation_spec(self, spec: Any) -> Any:
        if self.parent is not None and "step_count" in self.parent.groups:
            raise SpecError("StepCounter writes 'step_count', which is a group: rename the group")
        self._count = UnboundedDiscreteTensorSpec((*spec.shape, 1), spec.device)
        return spec.set("step_count", self._count)

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        report_clashes(self, CompositeSpec(step_count=self._count))
        env._read_back.add(("step_count",))

    def transform_done_spec(self, spec: Any) -> Any:
        self._adds_root_flags = self.max_steps is not None and "done" not in spec
        if self._adds_root_flags:
            spec.set("done", DiscreteTensorSpec(2, (*spec.shape, 1), spec.device, torch.bool))
        return spec

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        zeros = self._count.zero()
        flags = dict.fromkeys(FLAGS, zeros.bool()) if self._adds_root_flags else {}
        return over(fresh, self._stage.form.at_root(flags | {"step_count": zeros}))

    def _on_step(self, now: Step, after: Step) -> Step:
        before = now.root("step_count")
        count = (self._count.zero() if before is None else before) + 1
        entries = {"step_count": count}
        if self._adds_root_flags:
            # The root flag takes over from the nested ones, so it must end what they ended.
            ended = self._before.any_flag(after, self._before.ends).unsqueeze(-1)
            entries |= {"done": ended, "terminated": ended, "truncated": torch.zeros_like(ended)}
        after = over(after, self._stage.form.at_root(entries))
        if self.max_steps is not None and (cut := count[..., 0] >= self.max_steps).any():
            return self._stage.ended(after, cut, "truncated")
        return after

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_steps={self.max_steps})"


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
