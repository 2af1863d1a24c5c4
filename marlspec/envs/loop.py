"""Running a policy in an env."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules import module as modules

from marlspec.data.overlay import merge
from marlspec.data.recording import Recording
from marlspec.data.step_form import StepForm
from marlspec.data.steps import NEXT, Step, blank_of, over, where
from marlspec.data.values import describe, is_node
from marlspec.envs import stepping
from marlspec.envs.flags import with_reset_mask
from marlspec.envs.stepping import built_in, is_built_in

if TYPE_CHECKING:
    from marlspec.envs.base import EnvBase

Policy = Callable[[Any], Any]
MOVED = (
    "the env was reset or stepped between two batches, which cut its episodes without an end in "
    "the data: evaluate in another env, or call batches again to start anew"
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class StepPolicy(nn.Module):
    """A policy of this package. It defines `_on_step`, which the loop calls with no tensordict."""

    @built_in
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Writes the actions and other entries of all agents into `tensordict`, and returns it.

        Raises:
            SpecError: If an output lacks an action or has a wrong shape. Nothing is written then.
        """
        if not is_node(tensordict):
            raise TypeError(f"expected a tensordict, found {describe(tensordict)}")
        written = self._on_step(self._form_for(tensordict).split(tensordict)).tensordict()
        result: TensorDictBase = merge(tensordict, written)
        return result

    def _on_step(self, now: Step) -> Step:
        """All that the policy writes."""
        raise NotImplementedError

    def _form_for(self, tensordict: TensorDictBase) -> StepForm:
        """The form of its env's steps, with the batch size of this data."""
        raise NotImplementedError

    def _for_env(self, env: "EnvBase") -> "StepPolicy":
        """A policy with the same networks, for another env of the same agents."""
        raise NotImplementedError

    def _require_fit(self, env: "EnvBase") -> None:
        """Raises if it would take the agents of `env` for others."""
        raise NotImplementedError

    def _runs_user_code(self) -> bool:
        """Whether a call does more than our `forward`: an override, a hook or a compiled form."""
        has_hooks = any(getattr(self, x) or getattr(modules, f"_global{x}") for x in _HOOKS)
        is_wrapped = type(self).__call__ is not nn.Module.__call__ or self._compiled_call_impl
        return bool(has_hooks or is_wrapped) or not is_built_in(self, "forward")


class Transition(NamedTuple):
    """One step of the loop.

    Attributes:
        now: Its input, with what the policy wrote.
        finished: The envs whose episode ended with it; `None` if none did.
    """

    now: Step
    after: Step
    finished: Tensor | None


Ends = Callable[[Step], tuple[Step, Tensor | None]]
"""From a step's result to the one that counts, and the envs that have finished by it."""


class Plan(NamedTuple):
    """How to collect.

    Attributes:
        steps: The most in one rollout.
        restart: Whether finished envs start again.
        contiguous: Whether the steps become one tensordict.
        options: Those of each reset.
    """

    steps: int
    restart: bool
    contiguous: bool
    options: dict[str, Any] | None


class Loop:
    """The one loop, behind all ways to collect."""

    def __init__(self, env: "EnvBase", policy: Policy | None, plan: Plan) -> None:
        if operator.index(plan.steps) < 1:
            raise ValueError(f"expected steps or max_steps of at least 1, found {plan.steps}")
        if policy is not None and not callable(policy):
            raise TypeError(f"expected a callable as the policy, found {describe(policy)}")
        if isinstance(policy, StepPolicy):
            policy._require_fit(env)
        self._env, self.policy, self.plan = env, policy, plan

    def start(self, tensordict: TensorDictBase | None = None) -> Step:
        """The input of the first step after a reset."""
        given = None if tensordict is None else self._env._schema.form.split(tensordict)
        return stepping.start(self._env, given, self.plan.options)

    def resume(self, tensordict: TensorDictBase | None) -> Step:
        """The input of a step, given such an input or the whole step before."""
        if tensordict is None:
            raise ValueError("with auto_reset=False, pass the tensordict to go on from")
        schema = self._env._schema
        given = schema.form.split(tensordict)
        if schema.is_a_result(given.next):
            now = schema.form.split(self._env.step_mdp(tensordict))
        else:
            now = given.without(frozenset({NEXT}))
        return self._restarted(now, schema.finished(now) if self.plan.restart else None, given.next)

    def following(self, last: Transition) -> Step:
        """The input of the step after `last`. The envs that it has finished start again."""
        now = stepping.carry(self._env, last.now, last.after)
        return self._restarted(now, last.finished, last.now.next)

    def steps(self, now: Step, ends: Ends | None = None) -> Iterator[Transition]:
        """The steps from `now` on, without end. An env restarts when the next step is asked for."""
        env, schema, act = self._env, self._env._schema, actor(self._env, self.policy)
        while True:
            now = schema.form.read(act(now))
            after = schema.form.read(stepping.advance(env, now))
            after, finished = (after, schema.finished(after)) if ends is None else ends(after)
            last = Transition(now, after, finished)
            yield last
            now = self.following(last)

    def run(
        self, now: Step, on_step: Callable[[Step], None] | None = None
    ) -> tuple[Recording, Transition]:
        """One rollout from `now` on, and its last step. `on_step` is given each step's result."""
        form = self._env._schema.form
        recording = Recording(
            form, self.plan.contiguous, self.plan.steps if self.plan.restart else None
        )
        for step in islice(self.steps(now), self.plan.steps):
            recording.add(step.now, step.after)
            if on_step is not None:
                on_step(step.after)
            if step.finished is not None and not self.plan.restart:
                break
        return recording, step

    def batches(self) -> Iterator[Recording]:
        """Consecutive rollouts, between which no gradient passes."""
        env, now = self._env, self.start()
        while True:
            recording, last = self.run(now)
            now = stepping.carry(env, last.now, last.after).detached()
            env._cut_graph()
            latest = env._innermost()._latest_data
            yield recording
            if env._innermost()._latest_data is latest:
                now = self._restarted(now, last.finished, last.now.next)
            elif last.finished is not None and last.finished.all():
                now = self.start()
            else:
                raise RuntimeError(MOVED)

    def rollouts(self) -> Iterator[TensorDictBase]:
        """`batches` as tensordicts."""
        yield from map(Recording.finish, self.batches())

    def _restarted(self, now: Step, finished: Tensor | None, written: Step | None) -> Step:
        """`now` after a reset of the finished envs. The policy put `written` under "next"."""
        if finished is None:
            return now
        if written is not None:
            # What no spec has is carried from step to step, and no reset would clear it.
            memories = written.keys() - {column.key for column in self._env._schema.columns}
            blank = {at: blank_of(x) for at, x in now.columns.items() if at[0] in memories}
            now = over(now, where(finished, Step(blank, now.form), now))
        return stepping.start(self._env, with_reset_mask(now, finished), self.plan.options)


def actor(env: "EnvBase", policy: Policy | None) -> Callable[[Step], Step]:
    """Any policy, or `None` for random actions, as a function that adds its entries to a step."""
    if policy is None and is_built_in(env, "rand_action"):
        return partial(_with_entries, partial(stepping.draw, env))
    if isinstance(policy, StepPolicy) and not policy._runs_user_code():
        return partial(_with_entries, policy._on_step)
    return partial(_through_user_code, env.rand_action if policy is None else policy)


def _with_entries(write: Callable[[Step], Step], now: Step) -> Step:
    return over(now, write(now))


def _through_user_code(policy: Policy, now: Step) -> Step:
    given = now.tensordict()
    result = policy(given)
    if result is given:
        return now.form.split(given)
    if not is_node(result):
        raise TypeError(f"expected the policy to return a tensordict, found {describe(result)}")
    return now.form.split(merge(given, result.copy()))
