"""The transform, its composition, and the env that applies one."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from marlspec.envs.base import EnvBase
from marlspec.envs.findings import Finding
from marlspec.envs.schema import ROLES
from marlspec.envs.transitions import reset_rows, where
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import describe, is_lazy, is_node, lazy_stack


class Transform:
    """Changes the specs and the data of an env together.

    A subclass overrides what it needs. Each spec method gets a copy, which it may change, and
    returns the new composite.

    Attributes:
        parent: The `TransformedEnv`. In a spec method, its specs are the ones so far.
    """

    parent: Any = None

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
        """Changes the result of a reset. In a partial one, the env keeps the other rows."""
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

    def _attach(self, env: "TransformedEnv") -> None:
        self.parent = env
        for role in ("observation", "action", "reward", "done"):
            method = f"transform_{role}_spec"
            spec = getattr(self, method)(env._specs[role].clone())
            if spec is None:
                raise TypeError(f"expected {type(self).__name__}.{method} to return a spec")
            setattr(env, f"full_{role}_spec", spec)
        env._spread_laziness()

    @property
    def _changes_input(self) -> bool:
        return type(self)._inv_call is not Transform._inv_call


class Compose(Transform):
    """Several transforms, applied in order to results and in reverse to actions."""

    def __init__(self, *transforms: Transform) -> None:
        self.transforms = [_checked(transform) for transform in transforms]

    def __len__(self) -> int:
        return len(self.transforms)

    def __getitem__(self, index: int) -> Transform:
        return self.transforms[index]

    def __iter__(self) -> Iterator[Transform]:
        return iter(self.transforms)

    def transform_observation_spec(self, spec: Any) -> Any:
        return self._chain("transform_observation_spec", spec)

    def transform_action_spec(self, spec: Any) -> Any:
        return self._chain("transform_action_spec", spec)

    def transform_reward_spec(self, spec: Any) -> Any:
        return self._chain("transform_reward_spec", spec)

    def transform_done_spec(self, spec: Any) -> Any:
        return self._chain("transform_done_spec", spec)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._chain("_reset", tensordict_reset, tensordict)

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        return self._chain("_step", next_tensordict, tensordict)

    def forward(self, tensordict: Any) -> Any:
        return self._chain("forward", tensordict)

    def _inv_call(self, tensordict: Any) -> Any:
        for transform in reversed(self.transforms):
            tensordict = _applied(transform, "_inv_call", tensordict)
        return tensordict

    def _chain(self, method: str, value: Any, *given: Any) -> Any:
        for transform in self.transforms:
            value = _applied(transform, method, *given, value)
        return value

    def _attach(self, env: "TransformedEnv") -> None:
        self.parent = env
        self.transforms = [_attached(transform, env) for transform in self.transforms]

    @property
    def _changes_input(self) -> bool:
        return any(transform._changes_input for transform in self.transforms)


class TransformedEnv(EnvBase):
    """An env seen through a transform. The inner env's specs stay as they are.

    Attributes:
        base_env: The inner env.
        transform: The transform; a copy of it, if it already belonged to another env.

    >>> from marlspec import StepCounter, from_pettingzoo
    >>> env = TransformedEnv(from_pettingzoo("mpe2.simple_v3"), StepCounter(max_steps=3))
    >>> env.rollout(10)["next", "step_count"].flatten()
    tensor([1, 2, 3])
    """

    def __init__(self, env: EnvBase, transform: Transform) -> None:
        if not isinstance(env, EnvBase):
            raise TypeError(f"expected a marlspec env, found {describe(env)}: see from_pettingzoo")
        super().__init__(env.batch_size, env.device)
        env._pin_specs()
        self.base_env, self.generator = env, env.generator
        self._specs, self._samplers = env._specs.clone(), env._samplers
        self.groups = env.groups
        self._latest: Any = None
        self._lazy_groups: dict[str, int] = {}
        self.transform = _attached(_checked(transform), self)
        if any(name not in self.full_action_spec for name in env.groups):
            self._groups = None
        self._gives_all_flags = self._schema.keys["done"] == env._schema.keys["done"]

    @property
    def unwrapped(self) -> Any:
        """The innermost env: for an adapted one, the raw env."""
        return getattr(self.base_env, "unwrapped", self.base_env)

    @property
    def occupants(self) -> dict[str, list[Any]]:
        return super().occupants if self._groups is None else self.base_env.occupants

    def render(self) -> Any:
        return self.base_env.render()

    def close(self) -> None:
        self.base_env.close()

    def _set_seed(self, seed: int) -> None:
        self.base_env.set_seed(seed)

    def _reset(self, tensordict: Any = None) -> Any:
        fresh = self._as_declared(self.base_env.reset(tensordict, options=self.reset_options))
        if tensordict is None:
            tensordict = CompositeSpec(shape=self.batch_size).zero()
        fresh = _applied(self.transform, "_reset", tensordict, fresh)
        rows = reset_rows(tensordict, self.batch_size)
        if rows is not None and self._latest is not None and not rows.all():
            # For an input that holds nothing but "_reset", the other rows come from here.
            fresh = where(rows, fresh, self._latest)
        self._latest = fresh
        return fresh

    def _step(self, tensordict: Any) -> Any:
        inner = tensordict
        if self.transform._changes_input:
            inner = _applied(self.transform, "_inv_call", tensordict.clone())
        following = self._as_declared(self.base_env._following(inner))
        self._latest = _applied(self.transform, "_step", tensordict, following)
        return self._latest

    def _spread_laziness(self) -> None:
        """Makes a group that is lazy in one spec lazy in all."""
        for role in ROLES:
            spec = self._specs[role]
            for name, entry in spec.items() if isinstance(spec, CompositeSpec) else ():
                if not entry._leaves_only and (dim := _lazy_dim(entry)) is not None:
                    self._lazy_groups[name] = dim
        for role in ROLES:
            for name, dim in self._lazy_groups.items():
                entry = self._specs[role].get(name)
                if isinstance(entry, CompositeSpec):
                    dense = CompositeSpec(shape=self._group_shape(name))._fitted(entry, (name,))
                    self._specs[role].set(name, dense._as_stack(dim))

    def _group_shape(self, name: str) -> Any:
        entries = (self._specs[role].get(name) for role in ROLES)
        return max((entry.shape for entry in entries if entry is not None), key=len)

    def _as_declared(self, data: Any) -> Any:
        """`data` with its dense groups made lazy where this env's specs are."""
        for name, dim in () if is_lazy(data) else self._lazy_groups.items():
            group = data.get(name, None)
            if is_node(group) and not is_lazy(group) and group.ndim > dim:
                data.set(name, lazy_stack(group.unbind(dim), dim))
        return data

    def _occupants_of(self, env: tuple[int, ...]) -> Any:
        return self.groups if self._groups is None else self.base_env._occupants_of(env)

    def _last_masks(self) -> Any:
        return self.base_env._last_masks()

    def _report_to(self, findings: list[Finding] | None) -> None:
        self.base_env._report_to(findings)


def _lazy_dim(spec: Any) -> int | None:
    """The batch dim along which a group is a stack, or holds one."""
    if not isinstance(spec, CompositeSpec):
        return getattr(spec, "stack_dim", None)
    dims = (_lazy_dim(entry) for entry in spec.values())
    return next((dim for dim in dims if dim is not None and dim < spec.ndim), None)


def _checked(transform: Any) -> Transform:
    if not isinstance(transform, Transform):
        raise TypeError(f"expected a Transform, found {transform!r}")
    if hasattr(transform, "_call") and type(transform)._step is Transform._step:
        raise TypeError(
            f"{type(transform).__name__}._call would never run: define _step and _reset"
        )
    return transform


def _attached(transform: Transform, env: TransformedEnv) -> Transform:
    if transform.parent is not None:
        transform = deepcopy(transform, {id(transform.parent): env})
    transform._attach(env)
    return transform


def _applied(transform: Transform, method: str, *arguments: Any) -> Any:
    result = getattr(transform, method)(*arguments)
    if result is None:
        raise TypeError(f"expected {type(transform).__name__}.{method} to return its result")
    return result
