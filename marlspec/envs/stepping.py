"""Running any env on steps, and the one adapter between steps and user code.

A part of ours takes and gives steps. If a user has written the method instead, or has overridden
ours, it is called with a tensordict, and what it returns is read into a step.
"""

from collections.abc import Callable, MutableMapping
from copy import copy
from typing import TYPE_CHECKING, Any, TypeVar

from tensordict import TensorDict, TensorDictBase

from marlspec.data.steps import NEXT, Step, over, where
from marlspec.data.values import describe, is_node
from marlspec.envs.findings import lost_rewards
from marlspec.envs.flags import reset_mask
from marlspec.envs.sampling import random_actions

if TYPE_CHECKING:
    from marlspec.envs.base import EnvBase

Method = TypeVar("Method", bound=Callable[..., Any])

_BUILT_IN: set[object] = set()
_RESET = frozenset({("_reset",)})
_NOT_KEPT = _RESET | {("_step",), NEXT}


def built_in(method: Method) -> Method:
    """Marks a method on tensordicts that only wraps one on steps."""
    _BUILT_IN.add(method)
    return method


def is_built_in(owner: object, name: str) -> bool:
    """Whether neither a subclass nor the object itself has put another in place of our method."""
    method = getattr(owner, name)
    return getattr(method, "__func__", None) in _BUILT_IN and method.__self__ is owner


# The four verbs, as the loop and the wrappers call them


def start(env: "EnvBase", now: Step | None, options: Any) -> Step:
    """`env.reset`."""
    if is_built_in(env, "reset"):
        return plain_start(env, now, options)
    given = None if now is None else now.tensordict()
    # A subclass's `reset` need only take options if it is given some.
    fresh = env.reset(given) if options is None else env.reset(given, options=options)
    return env._schema.form.split(fresh)


def advance(env: "EnvBase", now: Step) -> Step:
    """What `env.step` puts under `"next"`."""
    if is_built_in(env, "step"):
        return plain_advance(env, now)
    return env._schema.form.split(env.step(now.tensordict()).get("next"))


def carry(env: "EnvBase", now: Step, after: Step) -> Step:
    """`env.step_mdp`."""
    if is_built_in(env, "step_mdp"):
        return plain_carry(env, now, after)
    following = env.step_mdp(now.tensordict().set("next", after.tensordict()))
    return env._schema.form.split(following)


def draw(env: "EnvBase", now: Step) -> Step:
    """What `env.rand_action` writes."""
    if is_built_in(env, "rand_action"):
        return random_actions(env._schema, now, env._samplers, env.generator)
    return env._schema.form.split(env.rand_action(now.tensordict()))


# The same as `EnvBase` does them


def plain_start(env: "EnvBase", now: Step | None, options: Any) -> Step:
    env.reset_options = own_options(options)
    if now is None:
        env._latest_data = fresh = _called(env, "_reset", None)
        return fresh
    chosen = reset_mask(now, env.batch_size)
    kept = now.without(_NOT_KEPT)
    if chosen is not None and not chosen.any():
        return kept
    fresh = _called(env, "_reset", now)
    if chosen is not None and not chosen.all():
        fresh = where(chosen, fresh, env._whole_input(kept))
    env._latest_data = result = over(kept, fresh, not_new=_RESET)
    return result


def plain_advance(env: "EnvBase", now: Step) -> Step:
    return with_written(env, now, _called(env, "_step", now))


def with_written(env: "EnvBase", now: Step, result: Step) -> Step:
    """An env's result over what a policy wrote under `"next"`, which is then its latest data."""
    env._latest_data = after = result if now.next is None else over(now.next, result)
    return after


def plain_carry(env: "EnvBase", now: Step, after: Step) -> Step:
    schema = env._schema
    return over(now, after, not_old=schema.spent, not_new=schema.rewards)


def current(env: "EnvBase") -> Step:
    """The input of the coming step, as the latest reset or step left it."""
    assert env._latest_data is not None
    return env._latest_data.without(env._schema.spent)


def held(env: "EnvBase") -> Step:
    """The result of a step for an env that rests: its latest data, and no reward."""
    return over(current(env), no_reward(env))


def no_reward(env: "EnvBase") -> Step:
    return env._schema.form.split(env.full_reward_spec.zero())


def own_options(options: Any) -> Any:
    """The options for one reset of one env: a copy, if the env could take entries out."""
    return copy(options) if isinstance(options, MutableMapping) else options


def _called(env: Any, method: str, now: Step | None) -> Step:
    """The result of `_reset` or `_step`."""
    if is_built_in(env, method):
        on_steps = env._on_step if method == "_step" else env._on_reset
        step: Step = env._inside(on_steps, now)
        return step
    return result_of(env, method, None if now is None else now.tensordict())


def result_of(env: "EnvBase", method: str, given: TensorDictBase | None) -> Step:
    """A copy of what a user's `_reset` or `_step` makes of a tensordict, with all done flags."""
    data = env._inside(getattr(env, method), given)
    if isinstance(data, dict):
        data = TensorDict(data, env.batch_size, env.device)
    if not is_node(data):
        raise TypeError(f"expected {method} to return a tensordict, found {describe(data)}")
    schema = env._schema
    result = schema.with_all_flags(schema.form.split(data))
    # Only here is a reward the env's own: a transform may put anything in an absent agent's place.
    if env._findings is not None and method == "_step" and env._latest_data is not None:
        env._findings += lost_rewards(env, env._latest_data, result)
    return result.without(frozenset({NEXT}))
