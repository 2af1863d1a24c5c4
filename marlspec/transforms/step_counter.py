"""The transform that counts the steps of an episode."""

import operator
from typing import Any

import torch

from marlspec.data.errors import SpecError
from marlspec.data.steps import Step, over
from marlspec.envs.flags import FLAGS
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.specs.leaves.ranges import UnboundedDiscreteTensorSpec
from marlspec.transforms.base import StepTransform
from marlspec.transforms.env import TransformedEnv


class StepCounter(StepTransform):
    """Adds `step_count` at the root, and truncates an episode after `max_steps` steps.

    The cut sets `truncated` and `done` at the root, and for each agent that was still playing.
    As an env's own limit does, it clears `"present"` and `"mask"`, and leaves `"observed"`.

    Raises:
        SpecError: If the env has a `"step_count"` of its own that is anything but this count.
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
        self._keep_the_envs_own(CompositeSpec(step_count=self._count))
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
