"""A policy and its transforms, playing without the env that they were trained in."""

from collections.abc import Hashable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch

from marlspec.data.errors import Code, SpecError
from marlspec.data.ragged import Ragged, items_of
from marlspec.data.steps import Step
from marlspec.data.values import describe
from marlspec.envs import stepping
from marlspec.envs.base import EnvBase
from marlspec.envs.buffered import BufferEnv, StandIn
from marlspec.envs.findings import Finding
from marlspec.envs.interface import schema_of
from marlspec.envs.loop import Policy, StepPolicy, actor
from marlspec.transforms import copies
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.statistics import WithStatistics
from marlspec.transforms.step_counter import StepCounter


def deploy(env: EnvBase, policy: Policy) -> "Deployed":
    """An object that plays by `policy` without the env, from raw observations to raw actions.

    It shares the policy and runs it without gradients. It has its own copy of the env's
    transforms, with their statistics as they are now, frozen. So frames, memories, masks and
    rescaling are as in training. Rewards are 0, and a `StepCounter` ends no episode.

    Args:
        env: From `from_pettingzoo` or `from_gymnasium`, alone or in a vector, under any
            transforms, open or closed.
        policy: A `TeamPolicy`, or a plain policy that takes the data of one unbatched env.

    Returns:
        The agent. `agent.reset()` starts an episode. `agent(observations, infos=None, *,
        acting=None)` takes raw observations by id, and gives raw actions by id for those `acting`:
        by default all that are observed; after a death, pass `raw.agents`. In a PettingZoo Parallel
        env, an agent who isn't acting counts as having left. In any other env, each agent's frames
        and memory are kept until `reset()`. `infos` are needed if `env` took masks or other entries
        from them.

    Raises:
        SpecError: For another env, slots, `state=True`, or transforms inside a vector.

    >>> from marlspec import TeamPolicy, from_pettingzoo
    >>> env = from_pettingzoo("mpe2.simple_v3")
    >>> agent = deploy(env, TeamPolicy(env, {"agents": lambda rows: [2] * len(rows)}))
    >>> observations, infos = env.unwrapped.reset()
    >>> agent(observations, infos)
    {'agent_0': 2}
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"expected a marlspec env, found {describe(env)}: see from_pettingzoo")
    if not callable(policy):
        raise TypeError(f"expected a callable as the policy, found {describe(policy)}")
    if not isinstance(env._innermost(), BufferEnv):
        raise SpecError(f"{BufferEnv._NO_STAND_IN}, found {type(env._innermost()).__name__}")
    return Deployed(copies.nested_envs(env), policy)


class Deployed:
    """What `deploy` returns.

    A step is taken in two halves: a call ends when the actions have passed the transforms, and the
    next one begins with what the raw env made of them.
    """

    def __init__(self, envs: list[Any], policy: Policy) -> None:
        base, first = envs[0], 0 if envs[0].batch_size else None
        self._stand_in: StandIn = base._stand_in_maker()()
        self._stand_in._take_specs(copies.part_of(base._specs, first))
        self._wrappers: list[TransformedEnv] = copies.unmade_wrappers(len(envs) - 1)
        new_envs = dict(zip(map(id, envs), [self._stand_in, *self._wrappers]))
        layers = deepcopy(copies.layers_of(envs[1:]), new_envs)
        self._env = copies.wrap(self._stand_in, self._wrappers, layers, first)
        for transform in (t for layer in layers for t in copies.each_transform(layer.transform)):
            if isinstance(transform, WithStatistics):
                transform.frozen = True
            elif isinstance(transform, StepCounter):
                transform.max_steps = None
        if isinstance(policy, StepPolicy):
            policy._require_fit(self._env)
            policy = policy._for_env(self._env)
        self._policy = policy
        self.reset()

    def reset(self) -> None:
        """Starts an episode: the next call has its first observations."""
        self._inputs: list[Step] | None = []
        """The running step's input for each env from the outermost; `None` after a failure."""

    @torch.no_grad()
    def __call__(
        self,
        observations: Mapping[Hashable, Any],
        infos: Mapping[Hashable, Any] | None = None,
        *,
        acting: Iterable[Hashable] | None = None,
    ) -> dict[Hashable, Any]:
        """The raw action of each agent who is `acting`.

        Raises:
            SpecError: For an unknown agent, missing infos, or a missing or misshapen observation.
                The call may then be made again. Also for a NaN that the transforms leave in the
                observation of an agent who acts, after which it takes a `reset()`.
        """
        if self._inputs is None:
            raise RuntimeError("the last call failed halfway: call reset()")
        inputs = self._inputs
        result = self._stand_in._see(observations, infos, acting, is_first=not inputs)
        self._inputs = None
        now = self._after(inputs, result) if inputs else stepping.start(self._env, None, None)
        self._refuse_nan(now)
        inputs = [actor(self._env, self._policy)(now)]
        for wrapper in reversed(self._wrappers):
            inputs[-1], inner = wrapper._inward(inputs[-1])
            inputs.append(inner)
        actions = self._stand_in._raw_actions(inputs[-1])
        self._inputs = inputs
        return actions

    def _refuse_nan(self, now: Step) -> None:
        """An `argmax` would turn it into an action that looks like any other."""
        schema = schema_of(self._env)
        for i in schema.playing("observation"):
            key, kind = schema.columns[i].key, schema.kind_of[i]
            values = schema.get(now, i) if kind.group and key[1] != "info" else None
            if values is None or not values.dtype.is_floating_point:
                continue
            if not (items_of(values) if isinstance(values, Ragged) else values).isnan().any():
                continue
            acting = kind.acting(now)
            for row, position in enumerate(kind.positions):
                if (acting is None or acting[row]) and values[row].isnan().any():
                    problem = "expected numbers, found NaN: replace it, and call reset()"
                    agent = schema.groups[key[0]][position]
                    raise Finding(key, problem, agent, (position,), Code.NAN).error()

    def _after(self, inputs: list[Step], result: Step) -> Step:
        """The second half of a step, and the input of the next."""
        result = stepping.with_written(self._stand_in, inputs[-1], result)
        for wrapper, now in zip(self._wrappers, reversed(inputs[:-1])):
            result = stepping.with_written(wrapper, now, wrapper._outward(now, result))
        return stepping.carry(self._env, inputs[0], result)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._env!r})"
