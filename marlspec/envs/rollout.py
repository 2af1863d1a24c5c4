"""Running a policy in an env."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensordict import LazyStackedTensorDict

from marlspec.envs.recorder import Recorder
from marlspec.specs.data import describe, is_node, merge

if TYPE_CHECKING:
    from marlspec.envs.base import EnvBase

Policy = Callable[[Any], Any]


def run(
    env: "EnvBase", current: Any, steps: int, policy: Policy, restart: bool, contiguous: bool
) -> Any:
    """Steps `env` from `current`, and stacks the steps along a new last batch dim."""
    axis = len(env.batch_size)
    # Each half of a step is copied at once, as an env may reuse its tensors.
    before, after = Recorder(axis), Recorder(axis, ("next",))
    copies = []
    for step in range(steps):
        current = _acted(policy, current)
        root = current.exclude("next") if "next" in current.keys() else current
        if contiguous:
            before.add(root, elsewhere=after)
        else:
            copies.append(root.clone())
        current = env.step(current)
        following = current.get("next")
        if contiguous:
            after.add(following)
        else:
            copies[-1].set("next", following.clone())
        finished = env._finished(following)
        if step == steps - 1 or (finished is not None and not restart):
            break
        current = env.step_mdp(current)
        if finished is not None:
            current = env.reset(current.set("_reset", finished.unsqueeze(-1)))
    if contiguous:
        return before.finish().set("next", after.finish())
    return LazyStackedTensorDict(*copies, stack_dim=axis, stack_dim_name="time")


def _acted(policy: Policy, current: Any) -> Any:
    result = policy(current)
    if result is current:
        return current
    if not is_node(result):
        raise TypeError(f"expected the policy to return a tensordict, found {describe(result)}")
    return merge(current, result.copy())
