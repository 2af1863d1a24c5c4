"""The transform that tells each agent its place in its group."""

from typing import Any

import torch

from marlspec.data.errors import SpecError, show_key
from marlspec.data.steps import Step, over
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import merged
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.transforms.base import StepTransform, require_one_row_each
from marlspec.transforms.env import TransformedEnv


class AgentIndex(StepTransform):
    """Adds `"agent_index"` to each group: a discrete observation with the agent's position.

    It holds for unobserved agents too, and leaves the kinds as they are. `Flat` makes it a
    one-hot, by which agents that share a network can tell themselves apart.

    Raises:
        SpecError: When attached, if the env has no group, or has that key already.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> env = TransformedEnv(from_pettingzoo("mpe2.simple_spread_v4"), AgentIndex())
    >>> env.reset()["agents", "agent_index"]
    tensor([0, 1, 2])
    """

    def transform_observation_spec(self, spec: Any) -> Any:
        env, groups = self.parent, {}
        if not env.groups:
            raise SpecError("AgentIndex writes 'agent_index' in each group, and the env has none")
        for name, ids in env.groups.items():
            key, shape = (name, "agent_index"), (*env.batch_size, len(ids))
            if any(column.key[:2] == key for column in env._schema.columns):
                raise SpecError(f"AgentIndex writes {show_key(key)}, which the env has already")
            require_one_row_each(self, key)
            index = DiscreteTensorSpec(len(ids), shape, spec.device)
            groups[name] = CompositeSpec(agent_index=index, shape=shape)
        return merged([spec, CompositeSpec(groups, shape=spec.shape)])

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        whole = CompositeSpec(shape=env.batch_size).zero()
        for name, ids in env.groups.items():
            shape = (*env.batch_size, len(ids))
            indices = torch.arange(len(ids), device=env._home).expand(shape)
            whole.set(name, CompositeSpec(shape=shape).zero().set("agent_index", indices))
        self._indices = self._stage.form.split(whole)

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        return over(fresh, self._indices)

    def _on_step(self, now: Step, after: Step) -> Step:
        return over(after, self._indices)
