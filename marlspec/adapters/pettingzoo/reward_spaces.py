"""Whether an env's `reward_space` tells the shape of its rewards."""

from collections.abc import Callable
from inspect import getattr_static
from typing import Any

from marlspec.data.errors import SpecError
from marlspec.envs.base import EnvBase

_TRIAL_STEPS = 100


def has_reward_spaces(env: Any, adapted: Callable[[], EnvBase]) -> bool:
    """`adapted` gives the env as if it had them.

    A wrapper that weighs the rewards into one number may still pass on the inner env's spaces,
    so behind any wrapper but PettingZoo's own, a short run decides.
    """
    if not callable(getattr(env, "reward_space", None)):
        return False
    while type(env).__module__.startswith("pettingzoo.") and _is_passed_on(env):
        env = env.env
    if not _is_passed_on(env):
        return True
    try:
        adapted().rollout(_TRIAL_STEPS, return_contiguous=False)
    except SpecError as error:
        return not any(fault.key[-1:] == ("reward",) for fault in error.violations)
    return True


def _is_passed_on(env: Any) -> bool:
    return hasattr(env, "env") and getattr_static(env, "reward_space", None) is None
