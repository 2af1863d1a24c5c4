"""The transform, its composition, and the env that applies one."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from marlspec.data.errors import Key, SpecError, show_some
from marlspec.data.layout import Found, Layout
from marlspec.data.overlay import merge, overlay, where
from marlspec.data.recorder import copied
from marlspec.data.teams import in_kinds
from marlspec.data.values import describe, is_lazy
from marlspec.envs.base import EnvBase, overrides
from marlspec.envs.buffered import BufferEnv
from marlspec.envs.checkpoints import State, another_envs, deferred_load
from marlspec.envs.edits import declared, left_out, require_served
from marlspec.envs.findings import Finding
from marlspec.envs.flags import reset_mask, step_mask
from marlspec.envs.schema import ROLES, Schema
from marlspec.envs.transforms.stages import finer_kinds, lazy_dim
from marlspec.envs.transforms.states import loader, snapshot
from marlspec.envs.vector.base import VectorEnv
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import as_stack, fitted, is_composite
from marlspec.specs.leaves.base import Leaf

_SPEC_METHODS = {role: f"transform_{role}_spec" for role in ROLES if role != "state"}


class Transform:
    """Changes the specs and the data of an env together.

    A subclass overrides what it needs. Each spec method gets a copy, which it may change, and
    returns the new composite.

    Attributes:
        parent: The `TransformedEnv`. In a spec method, its specs are the ones so far.

    >>> from marlspec import from_pettingzoo
    >>> class Unrewarded(Transform):
    ...     def _step(self, tensordict, next_tensordict):
    ...         reward = next_tensordict["agents", "reward"]
    ...         return next_tensordict.set(("agents", "reward"), reward.zero_())
    >>> env = TransformedEnv(from_pettingzoo("mpe2.simple_v3"), Unrewarded())
    >>> env.rollout(2)["next", "agents", "reward"].flatten()
    tensor([0., 0.])
    """

    parent: Any = None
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

        The env tries a state first, and then loads the old one back, so this runs several times.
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

    def _needs_an_env(self) -> RuntimeError:
        return RuntimeError(f"{type(self).__name__} works as an env runs: use a TransformedEnv")

    def _attach(self, env: "TransformedEnv") -> None:
        self.parent = env
        self._change_specs(env, {role: env._specs[role] for role in _SPEC_METHODS})

    def _change_specs(self, env: "TransformedEnv", specs: dict[str, Any]) -> None:
        for role, before in specs.items():
            spec = getattr(self, _SPEC_METHODS[role])(before.clone())
            if spec is None:
                method = f"{type(self).__name__}.{_SPEC_METHODS[role]}"
                raise TypeError(f"expected {method} to return a spec")
            setattr(env, f"full_{role}_spec", spec)
        env._spread_laziness()
        self._stage = env._schema
        env._stages.append(self._stage)

    @property
    def _changes_input(self) -> bool:
        # Not `overrides`, which is too slow for what each step asks of each transform.
        return getattr(self._inv_call, "__func__", None) is not Transform._inv_call

    @property
    def _writes_in_place(self) -> bool:
        """Whether `_inv_call` may change the tensors that it gets, and so needs copies of them."""
        return self._changes_input

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Compose(Transform):
    """Several transforms, applied in order to results and in reverse to actions."""

    _changes: dict[str, tuple[Any, Any]] | None = None
    """While a subclass's spec methods run: each spec before and after the transforms inside."""

    def __init__(self, *transforms: Transform) -> None:
        self.transforms = [_checked(transform) for transform in transforms]

    def __len__(self) -> int:
        return len(self.transforms)

    def __getitem__(self, index: int) -> Transform:
        return self.transforms[index]

    def __iter__(self) -> Iterator[Transform]:
        return iter(self.transforms)

    def transform_observation_spec(self, spec: Any) -> Any:
        return self._changed_spec("observation", spec)

    def transform_action_spec(self, spec: Any) -> Any:
        return self._changed_spec("action", spec)

    def transform_reward_spec(self, spec: Any) -> Any:
        return self._changed_spec("reward", spec)

    def transform_done_spec(self, spec: Any) -> Any:
        return self._changed_spec("done", spec)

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

    def state_dict(self) -> State:
        """Each transform's state, by its position and the name of its class."""
        return {name: transform.state_dict() for name, transform in self._by_name().items()}

    def load_state_dict(self, state: State) -> None:
        """Gives each transform its state. If one refuses, none changes."""
        own = self._by_name()
        # A subclass's `state_dict` may have further entries.
        given = [name for name in state if str(name).partition(": ")[0].isdecimal()]
        if set(given) != own.keys():
            ours, theirs = (show_some(list(names), 20) or "none" for names in (own, given))
            raise SpecError(f"expected the transforms {ours}, found {theirs}")
        for load in [loader(transform, state[name]) for name, transform in own.items()]:
            load()

    def _cut_graph(self) -> None:
        for transform in self.transforms:
            transform._cut_graph()

    def _by_name(self) -> dict[str, Transform]:
        return {f"{i}: {type(each).__name__}": each for i, each in enumerate(self.transforms)}

    def _chain(self, method: str, value: Any, *given: Any) -> Any:
        for transform in self.transforms:
            value = _applied(transform, method, *given, value)
        return value

    def _attach(self, env: "TransformedEnv") -> None:
        self.parent = env
        before = {role: env._specs[role].clone() for role in _SPEC_METHODS}
        self.transforms = [_attached(transform, env) for transform in self.transforms]
        # Each transform must see all the specs of the one before, so they can't be attached from
        # within a subclass's spec methods. Those run afterwards, and `super()` has the results.
        self._changes = {role: (spec, env._specs[role].clone()) for role, spec in before.items()}
        own = [role for role, name in _SPEC_METHODS.items() if overrides(self, Compose, name)]
        self._change_specs(env, {role: before[role] for role in own})
        self._changes = None
        self._borrowed = [shared for transform in self for shared in transform._borrowed]

    def _changed_spec(self, role: str, spec: Any) -> Any:
        if self._changes is None:
            return self._chain(_SPEC_METHODS[role], spec)
        before, after = self._changes[role]
        if spec != before and after != before:
            raise TypeError(
                f"{type(self).__name__}.{_SPEC_METHODS[role]} changes the spec before super(): "
                "change it afterwards, or make that change a transform of its own"
            )
        return after.clone() if spec == before else spec

    @property
    def _changes_input(self) -> bool:
        for transform in self.transforms:
            if transform._changes_input:
                return True
        return getattr(self._inv_call, "__func__", None) is not Compose._inv_call

    @property
    def _writes_in_place(self) -> bool:
        inner = any(transform._writes_in_place for transform in self.transforms)
        return inner or overrides(self, Compose, "_inv_call")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.transforms))})"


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
        self._carried: list[Layout[Leaf]] = list(getattr(env, "_carried", ()))
        """The entries that primers carry from step to step."""
        self._lazy_groups: dict[str, int] = {}
        self._read_back: set[Key] = set(getattr(env, "_read_back", ()))
        """The keys that transforms read from a step's input, which later ones must not change."""
        self._rewritten: set[Key] = set()
        """The observations that the inner env gets back as it gave them, whatever is shown."""
        self._stages = [env._schema]
        self.transform = _attached(_checked(transform), self)
        self._inner_layout = env._schema.layout
        self._inner_columns = set(self._inner_layout.under(self._rewritten))
        self._inner_values: Found = {}
        self._inner_reads = _may_read_observations(env)
        self._finer_kinds = finer_kinds(self._stages)
        if any(name not in self.full_action_spec for name in env.groups):
            self._groups = None
        self._gives_all_flags = self._schema.keys["done"] == env._schema.keys["done"]
        self._served = self._built = self._schema
        self._leaves_out = False
        """Whether an edit has taken results from the specs since they were built."""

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

    def _own_state(self) -> State:
        own = {type(self.transform).__name__: snapshot(self.transform.state_dict())}
        return {"base_env": self.base_env.state_dict(), "transform": own}

    def _state_loader(self, state: State) -> Callable[[], None]:
        name, given = type(self.transform).__name__, state["transform"]
        if list(given) != [name]:
            raise another_envs(f"expected the transform {name!r}, found {show_some(list(given))}")
        load_inner = deferred_load(self.base_env, state["base_env"])
        try:
            load_own = loader(self.transform, given[name])
        except SpecError as error:
            raise another_envs(str(error)) from error

        def load() -> None:
            load_inner()
            load_own()

        return load

    def step_mdp(self, tensordict: TensorDictBase) -> TensorDictBase:
        current = super().step_mdp(tensordict)
        # A loop may change its own entries in place, which must not reach the step before.
        for layout in self._carried:
            current = merge(current, copied(layout.join(layout.split(current))))
        return current

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_env!r}, {self.transform!r})"

    def _reset(self, tensordict: Any = None) -> Any:
        chosen = reset_mask(tensordict, self.batch_size)
        is_edited = self._schema is not self._served and not overrides(
            self, TransformedEnv, "_reset", "reset"
        )
        if is_edited:
            gone = left_out(self._built, self._schema, self._read_back)
            self._inner_columns |= set(self._inner_layout.under(gone))
            self._leaves_out = bool(gone)
        inner = tensordict if chosen is None else self._restored(tensordict)
        fresh = self.base_env.reset(inner, options=self.reset_options)
        if tensordict is None:
            tensordict = CompositeSpec(shape=self.batch_size).zero()
        fresh = self._transformed("_reset", tensordict, fresh)
        if is_edited:
            require_served(self._served, self._schema, fresh)
            self._served = self._schema
        if chosen is not None and self._latest_data is not None and not chosen.all():
            # For an input that holds nothing but "_reset", the other envs' data comes from here.
            fresh = where(chosen, fresh, self._current())
        return fresh

    def _step(self, tensordict: Any) -> Any:
        if self._latest_data is not None and not self._schema.shown.issubset(tensordict.keys()):
            # An input of just actions goes on from the latest step, as an adapted env does.
            tensordict = overlay(self._current(), tensordict)
        if self.transform._changes_input:
            inner = tensordict.clone(recurse=self.transform._writes_in_place)
            inner = _applied(self.transform, "_inv_call", inner)
        else:
            # A root of its own, so that the transform doesn't find the inner "next" in its input.
            inner = tensordict.exclude("_reset")
        if self._inner_values and self._inner_reads:
            inner = self._restored(inner)
        moving = step_mask(tensordict, self.batch_size)
        result = self._transformed("_step", tensordict, self.base_env.step(inner).get("next"))
        return result if moving is None else where(moving, result, self._held())

    def _restored(self, data: TensorDictBase) -> TensorDictBase:
        """`data` with the inner env's own latest values under the rewritten keys."""
        if not self._inner_values:
            return data
        restored: TensorDictBase = overlay(data, self._inner_layout.join(self._inner_values))
        return restored

    def _transformed(self, method: str, tensordict: TensorDictBase, result: TensorDictBase) -> Any:
        if self._inner_columns:
            self._inner_values = self._inner_layout.split(result, wanted=self._inner_columns)
        if not self._finer_kinds:
            result = _applied(self.transform, method, tensordict, self._in_kinds(result))
        else:
            for name, (kinds, dim) in self._finer_kinds.items():
                if not is_lazy(result):
                    result.set(name, in_kinds(result.get(name), kinds, dim))
            result = self._in_kinds(_applied(self.transform, method, tensordict, result))
        return declared(self._schema, result) if self._leaves_out else result

    def _spread_laziness(self) -> None:
        """Makes a group that is lazy in one spec lazy in all."""
        for role in ROLES:
            spec = self._specs[role]
            for name, entry in spec.items() if isinstance(spec, CompositeSpec) else ():
                if is_composite(entry) and (dim := lazy_dim(entry)) is not None:
                    self._lazy_groups[name] = dim
        for role in ROLES:
            for name, dim in self._lazy_groups.items():
                entry = self._specs[role].get(name)
                if isinstance(entry, CompositeSpec):
                    dense = fitted(CompositeSpec(shape=self._group_shape(name)), entry, (name,))
                    self._specs[role].set(name, as_stack(dense, dim))

    def _group_shape(self, name: str) -> Any:
        entries = (self._specs[role].get(name) for role in ROLES)
        return max((entry.shape for entry in entries if entry is not None), key=len)

    def _occupants_of(self, env: tuple[int, ...]) -> Any:
        return self.groups if self._groups is None else self.base_env._occupants_of(env)

    def _cut_graph(self) -> None:
        self.base_env._cut_graph()
        self.transform._cut_graph()

    def _report_to(self, findings: list[Finding] | None) -> None:
        self.base_env._report_to(findings)


def _may_read_observations(env: EnvBase) -> bool:
    """False for an adapted env and for a vector of them, which take only actions from a step."""
    if not isinstance(env, BufferEnv) or env._steps_its_own_way():
        return True
    return isinstance(env, VectorEnv) and not env._adapted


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
        shared = {id(each): each for each in transform._borrowed}
        transform = deepcopy(transform, shared | {id(transform.parent): env})
    transform._attach(env)
    return transform


def _applied(transform: Transform, method: str, *arguments: Any) -> Any:
    result = getattr(transform, method)(*arguments)
    if result is None:
        raise TypeError(f"expected {type(transform).__name__}.{method} to return its result")
    return result
