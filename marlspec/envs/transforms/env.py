"""The env that applies a transform to another."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase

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
from marlspec.envs.schema import ROLES
from marlspec.envs.transforms.base import Transform, applied, attached, checked
from marlspec.envs.transforms.stages import finer_kinds, lazy_dim
from marlspec.envs.transforms.states import loader, snapshot
from marlspec.envs.vector.base import VectorEnv
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import as_stack, fitted, is_composite
from marlspec.specs.leaves.base import Leaf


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
        self.transform = attached(checked(transform), self)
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
            inner = applied(self.transform, "_inv_call", inner)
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
            result = applied(self.transform, method, tensordict, self._in_kinds(result))
        else:
            for name, (kinds, dim) in self._finer_kinds.items():
                if not is_lazy(result):
                    result.set(name, in_kinds(result.get(name), kinds, dim))
            result = self._in_kinds(applied(self.transform, method, tensordict, result))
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
