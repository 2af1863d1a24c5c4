"""The base classes of transforms, and how one is attached and called."""

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from marlspec.data.errors import Key, SpecError, show_dtype, show_key, show_some
from marlspec.data.steps import Step, where
from marlspec.envs.base import overrides
from marlspec.envs.checkpoints import State, snapshot
from marlspec.envs.flags import reset_mask, step_mask
from marlspec.envs.schema import ROLES, Schema
from marlspec.specs.base import TensorSpec
from marlspec.specs.interface import keys_of
from marlspec.specs.leaves.base import Leaf

if TYPE_CHECKING:
    from marlspec.transforms.env import TransformedEnv

_SPEC_METHODS = {role: f"transform_{role}_spec" for role in ROLES if role != "state"}


class Transform:
    """Changes the specs and the data of an env together.

    A subclass overrides what it needs. Each spec method gets a copy, which it may change, and
    returns the new composite. The built-in transforms can't be subclassed: `Compose` yours with
    them.

    The inner env's `_step` gets the outer tensordict, with observations as the transform has
    changed them, so undo in `_inv_call` what it must read. In a partial reset, the rows that go on
    hold the inner env's latest observations, and are restored afterwards.

    Attributes:
        parent: The `TransformedEnv`. In a spec method, it has the specs from before this transform.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> class Unrewarded(Transform):
    ...     def _step(self, tensordict, next_tensordict):
    ...         reward = next_tensordict["agents", "reward"]
    ...         return next_tensordict.set(("agents", "reward"), reward.zero_())
    >>> env = TransformedEnv(from_pettingzoo("mpe2.simple_v3"), Unrewarded())
    >>> env.rollout(2)["next", "agents", "reward"].flatten()
    tensor([0., 0.])
    """

    parent: Any = None
    _before: Schema
    """The env's specs as this transform finds them."""
    _stage: Schema
    """The env's specs as they are once this transform has changed them, before any later one."""
    _borrowed: Sequence[object] = ()
    """What a copy of this transform, made for another env, goes on sharing."""

    def transform_observation_spec(self, spec: Any) -> Any:
        """The observation spec as seen from outside."""
        return spec

    def transform_action_spec(self, spec: Any) -> Any:
        """The action spec as seen from outside."""
        return spec

    def transform_reward_spec(self, spec: Any) -> Any:
        """The reward spec as seen from outside."""
        return spec

    def transform_done_spec(self, spec: Any) -> Any:
        """The done spec as seen from outside."""
        return spec

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        """Changes the result of a reset. In a partial one, the other envs keep their data."""
        return tensordict_reset

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        """Changes the result of a step, given the step's input."""
        return next_tensordict

    def _inv_call(self, tensordict: Any) -> Any:
        """Changes a copy of the step's input, such as its actions, on the way in."""
        return tensordict

    def forward(self, tensordict: Any) -> Any:
        """Applies the transform to data, with no env."""
        return tensordict

    def __call__(self, tensordict: Any) -> Any:
        return self.forward(tensordict)

    def state_dict(self) -> State:
        """What must outlast an episode, such as statistics, for the env's `state_dict`.

        Give tensors, numbers and strings in dicts and lists, which a default `torch.load` takes.
        The env copies them. A transform that is also an `nn.Module` has that class's method.
        """
        return {}

    def load_state_dict(self, state: State) -> None:
        """Takes what `state_dict` gave, and raises if it doesn't fit.

        If this or another part of the env refuses, the env loads the old state back.
        """
        if state:
            raise SpecError(f"expected no state, found the entries {show_some(list(state))}")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("state_dict", "load_state_dict"):
            if issubclass(cls, nn.Module) and getattr(cls, name) is getattr(Transform, name):
                setattr(cls, name, getattr(nn.Module, name))

    def _cut_graph(self) -> None:
        """Detaches the tensors that are kept from step to step."""

    def _attach(self, env: "TransformedEnv") -> None:
        self.parent, self._before = env, env._schema
        specs = {role: env._specs[role] for role in _SPEC_METHODS}
        for role, before in specs.items():
            spec = getattr(self, _SPEC_METHODS[role])(before.clone())
            if spec is None:
                method = f"{type(self).__name__}.{_SPEC_METHODS[role]}"
                raise TypeError(f"expected {method} to return a spec")
            setattr(env, f"full_{role}_spec", spec)
        env._spread_laziness()
        self._stage = env._schema

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class StepTransform(Transform):
    """A transform of this package. It works on steps, where a user's works on tensordicts.

    A step may come in the kinds of another stage, and then each look at it is a copy. So a
    transform that looks more than once first reads it into its own form.
    """

    _given_too: Sequence[int] = ()
    """The columns that it adds although the env has them, as under the same transform twice."""

    def __init_subclass__(cls, **options: Any) -> None:
        if not cls.__module__.startswith("marlspec."):
            raise TypeError(
                f"{cls.__name__} can't subclass a built-in transform: subclass Transform, and "
                "Compose the two"
            )
        super().__init_subclass__(**options)

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        """`_reset`. In a partial one, the rows of the other envs are thrown away afterwards."""
        return fresh

    def _on_step(self, now: Step, after: Step) -> Step:
        """`_step`."""
        return after

    def _on_input(self, now: Step) -> Step:
        """`_inv_call`."""
        return now

    def _refusal(self, key: Key, problem: str) -> SpecError:
        return SpecError(f"{type(self).__name__} can't work on key {show_key(key)}: {problem}")

    def _require_fixed_shape(self, key: Key, leaf: Leaf, way_out: str = "") -> None:
        if leaf.is_dynamic:
            raise self._refusal(key, f"expected a fixed shape, found {tuple(leaf.shape)}{way_out}")

    def _keep_the_envs_own(self, added: TensorSpec) -> None:
        """Once attached: where the env has one of these entries, it must have the same values."""
        require_same_forms(self, added)
        own = {column.key for column in self._before.columns}
        self._given_too = self._stage.layout.under([key for key in keys_of(added) if key in own])

    def _require_same_values(self, given: Step, result: Step, envs: Tensor | None) -> None:
        """Raises unless the result has what the env gave in `_given_too`, in these envs."""
        schema = self._stage
        given = schema.step(schema.values(given, self._given_too))
        result = schema.step(schema.values(result, self._given_too))
        if envs is not None:
            result = where(envs, result, given)
        for i in self._given_too:
            own, new = schema.get(given, i), schema.get(result, i)
            if own is None or new is None:
                continue
            # Sums of floats may have been rounded in another way.
            tolerance = 1e-4 if new.is_floating_point() else 0
            differs = ~torch.isclose(own.double(), new.double(), tolerance, tolerance, True)
            if differs.any():
                ours, theirs = (x.expand_as(differs)[differs][0].item() for x in (new, own))
                raise _overwriting(self, schema.columns[i].key, str(ours), str(theirs))

    def forward(self, tensordict: Any) -> Any:
        raise RuntimeError(f"{type(self).__name__} works as an env runs: use a TransformedEnv")


def checked(transform: Any) -> Transform:
    """Refuses what is no transform, or has a method that would never run."""
    if not isinstance(transform, Transform):
        hint = ": call it to make one" if isinstance(transform, type) else ""
        raise TypeError(f"expected a Transform, found {transform!r}{hint}")
    if hasattr(transform, "_call") and type(transform)._step is Transform._step:
        raise TypeError(
            f"{type(transform).__name__}._call would never run: define _step and _reset"
        )
    return transform


def attached(transform: Transform, env: "TransformedEnv") -> Transform:
    """Attaches the transform to `env`; a copy of it, if it already belongs to another."""
    if transform.parent is not None:
        shared = {id(each): each for each in transform._borrowed}
        transform = deepcopy(transform, shared | {id(transform.parent): env})
    transform._attach(env)
    return transform


def load_into(transform: Transform, state: State) -> None:
    """Gives a transform a copy of a state, and names the transform if it refuses."""
    try:
        transform.load_state_dict(snapshot(state))
    except Exception as error:
        problem = str(error) if isinstance(error, SpecError) else repr(error)
        raise SpecError(f"{type(transform).__name__}: {problem}") from error


def changed_result(transforms: Sequence[Transform], method: str, now: Step, result: Step) -> Step:
    """The result of a `"_reset"` or a `"_step"`, after that method of each transform."""
    given = None
    for transform in transforms:
        if isinstance(transform, StepTransform):
            on_steps = transform._on_step if method == "_step" else transform._on_reset
            earlier, result = result, on_steps(now, result)
            if transform._given_too:
                mask_of = step_mask if method == "_step" else reset_mask
                envs = mask_of(now, transform._stage.specs.shape)
                transform._require_same_values(earlier, result, envs)
        elif overrides(transform, Transform, method):
            given = now.tensordict() if given is None else given
            changed = applied(transform, method, given, result.tensordict())
            result = transform._stage.with_all_flags(transform._stage.form.split(changed))
    return result


def changed_input(transforms: Sequence[Transform], now: Step) -> Step:
    """The input of a step on its way in, after `_inv_call` of each transform from the last."""
    for transform in reversed(transforms):
        if isinstance(transform, StepTransform):
            now = transform._on_input(now)
        elif overrides(transform, Transform, "_inv_call"):
            now = transform._before.form.split(applied(transform, "_inv_call", now.tensordict()))
    return now


def applied(transform: Transform, method: str, *arguments: Any) -> Any:
    """Calls one of a transform's methods, which must not forget to return its result."""
    result = getattr(transform, method)(*arguments)
    if result is None:
        raise TypeError(f"expected {type(transform).__name__}.{method} to return its result")
    return result


# Adding entries for which the env may have no free place


def require_same_forms(transform: Transform, added: TensorSpec) -> None:
    """Raises if a transform, once attached, has put an entry in place of one with another form."""
    name = type(transform).__name__
    old, new = _forms(transform._before), _forms(transform._stage)
    for key in keys_of(added):
        leaf = next((key[:n] for n in range(1, len(key)) if key[:n] in old), None)
        if leaf is not None:
            raise SpecError(
                f"{name} writes {show_key(key)}, but {show_key(leaf)} is a leaf of the env: "
                "choose another key"
            )
        nested = any(len(other) > len(key) and other[: len(key)] == key for other in old)
        if nested or not old.get(key, set()) <= new[key]:
            was = "nested entries" if nested else " and ".join(sorted(old[key]))
            raise _overwriting(transform, key, " and ".join(sorted(new[key])), was)


def _overwriting(transform: Transform, key: Key, ours: str, theirs: str) -> SpecError:
    return SpecError(
        f"{type(transform).__name__} would write {show_key(key)} as {ours}, in place of the env's "
        f"own {theirs}: rename that entry, or leave the transform out"
    )


def require_one_row_each(transform: Transform, key: Key) -> None:
    """Refuses an entry for each agent in a group that has other dims than envs and agents."""
    env, group = transform.parent, key[0]
    expected, found = (*env.batch_size, len(env.groups[group])), env._group_shape(group)
    if found != expected:
        raise SpecError(
            f"{type(transform).__name__} writes {show_key(key)}: "
            f"expected a group of shape {expected}, found {found}"
        )


def _forms(schema: Schema) -> dict[Key, set[str]]:
    """Each key's dtypes and shapes, with the stack dims, so that dense and lazy ones compare."""
    forms: dict[Key, set[str]] = {}
    stacks = dict(schema.layout.stacks())
    for key, leaf, _ in schema.columns:
        shape = list(leaf.shape)
        for form in (stacks[key[:n]] for n in range(len(key)) if key[:n] in stacks):
            shape.insert(form.dim, form.kinds.count)
        dtype = "objects" if leaf.dtype is None else show_dtype(leaf.dtype)
        forms.setdefault(key, set()).add(f"{dtype} {tuple(shape)}")
    return forms
