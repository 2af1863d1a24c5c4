"""Running a policy in an env."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase

from marlspec.data.block_stack import BlockStack
from marlspec.data.overlay import merge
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


def run(
    env: "EnvBase", current: Any, steps: int, policy: Policy, restart: bool, contiguous: bool
) -> TensorDictBase:
    """Steps `env` from `current`, and stacks the steps along a new last batch dim."""
    recording = Recording(len(env.batch_size), contiguous)
    for step in range(steps):
        current = _acted(policy, current)
        recording.add_input(current)
        current = env.step(current)
        following = current.get("next")
        recording.add_result(following)
        finished = env._finished(following)
        if step == steps - 1 or (finished is not None and not restart):
            break
        current = env.step_mdp(current)
        if finished is not None:
            current = env.reset(current.set("_reset", finished.unsqueeze(-1)))
    return recording.finish()


def _acted(policy: Policy, current: Any) -> Any:
    result = policy(current)
    if result is current:
        return current
    if not is_node(result):
        raise TypeError(f"expected the policy to return a tensordict, found {describe(result)}")
    return merge(current, result.copy())
