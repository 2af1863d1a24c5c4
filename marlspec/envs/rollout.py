"""Running a policy in an env."""

import operator
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import BlockStack
from marlspec.data.overlay import merge, overlay
from marlspec.data.recorder import Recorder, copied
from marlspec.data.values import describe, is_node

if TYPE_CHECKING:
    from marlspec.envs.base import EnvBase

Policy = Callable[[Any], Any]


class Recording:
    """The steps of a run. Each half of a step is copied at once, as an env may reuse its tensors.

    Args:
        axis: The dim that time will be.
        contiguous: Whether each agent's entries become single tensors. Else the steps stay apart.
    """

    def __init__(self, axis: int, contiguous: bool) -> None:
        self._axis, self._contiguous = axis, contiguous
        self._before, self._after = Recorder(axis), Recorder(axis, ("next",))
        self._steps: list[TensorDictBase] = []

    def add_input(self, current: TensorDictBase) -> None:
        if self._contiguous:
            self._before.add(current, elsewhere=self._after)
        else:
            self._steps.append(copied(current.exclude("next")))

    def add_result(self, following: TensorDictBase) -> None:
        if self._contiguous:
            self._after.add(following)
        else:
            self._steps[-1].set("next", copied(following))

    def finish(self) -> TensorDictBase:
        if not self._contiguous:
            return BlockStack(*self._steps, stack_dim=self._axis, stack_dim_name="time")
        data = self._before.finish().set("next", self._after.finish())
        data.names = [*[None] * self._axis, "time"]
        return data


class Loop:
    """The loop behind `rollout` and `batches`. With `restart`, finished envs start again."""

    def __init__(
        self,
        env: "EnvBase",
        steps: int,
        policy: Policy | None,
        restart: bool,
        contiguous: bool,
        options: dict[str, Any] | None,
    ) -> None:
        if operator.index(steps) < 1:
            raise ValueError(f"expected steps or max_steps of at least 1, found {steps}")
        if policy is not None and not callable(policy):
            raise TypeError(f"expected a callable as the policy, found {describe(policy)}")
        if contiguous and env._schema.is_dynamic:
            raise RuntimeError(
                "The environment specs are dynamic. Call rollout with return_contiguous=False."
            )
        self._env, self._steps, self._restart, self._contiguous = env, steps, restart, contiguous
        self._policy = env.rand_action if policy is None else policy
        # A subclass's `reset` need only take options if it is given some.
        self.reset = env.reset if options is None else partial(env.reset, options=options)

    def run(self, current: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """The steps from `current` on, stacked along a new last batch dim; and the last of them."""
        env, policy, last = self._env, self._policy, self._steps - 1
        recording = Recording(len(env.batch_size), self._contiguous)
        for step in range(self._steps):
            current = _acted(policy, current)
            recording.add_input(current)
            current = env.step(current)
            following = current.get("next")
            recording.add_result(following)
            finished = env._finished(following)
            if step == last or (finished is not None and not self._restart):
                break
            current = self._restarted(env.step_mdp(current), finished)
        return recording.finish(), current

    def resume(self, tensordict: TensorDictBase | None) -> TensorDictBase:
        """The input of a step, given such an input or the whole step before."""
        if tensordict is None:
            raise ValueError("with auto_reset=False, pass the tensordict to go on from")
        env = self._env
        if env._schema.is_a_step(tensordict.get("next", None)):
            current = env.step_mdp(tensordict)
        else:
            current = overlay(tensordict, None, {"next": True})
        return self._restarted(current, env._finished(current) if self._restart else None)

    def batches(self) -> Iterator[TensorDictBase]:
        env, current = self._env, self.reset(None)
        while True:
            batch, last = self.run(current)
            latest, finished = env._latest_data, env._finished(last.get("next"))
            # Else each batch's graph would reach into all those before it.
            current = env.step_mdp(last).detach()
            env._cut_graph()
            yield batch
            if env._latest_data is latest:
                current = self._restarted(current, finished)
            else:
                message = "the env was reset or stepped between two batches; going on from there"
                warnings.warn(message, stacklevel=2)
                current = self.resume(env._current())

    def _restarted(self, current: TensorDictBase, finished: Tensor | None) -> TensorDictBase:
        if finished is None:
            return current
        return self.reset(current.set("_reset", finished.unsqueeze(-1)))


def _acted(policy: Policy, current: Any) -> Any:
    result = policy(current)
    if result is current:
        return current
    if not is_node(result):
        raise TypeError(f"expected the policy to return a tensordict, found {describe(result)}")
    return merge(current, result.copy())
