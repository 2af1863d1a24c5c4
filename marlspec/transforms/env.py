"""The env that applies a transform to another."""

from collections.abc import Collection
from typing import Any

from tensordict import TensorDictBase

from marlspec.data.errors import Key, SpecError, show_some
from marlspec.data.layout import Layout
from marlspec.data.overlay import merge
from marlspec.data.shapes import Shape
from marlspec.data.steps import Step, over, where
from marlspec.data.values import describe
from marlspec.envs import stepping
from marlspec.envs.base import EnvBase, StepEnv, overrides
from marlspec.envs.buffered import BufferEnv
from marlspec.envs.checkpoints import State, another_envs, snapshot
from marlspec.envs.edits import declared, left_out, require_served
from marlspec.envs.findings import Finding
from marlspec.envs.flags import reset_mask, step_mask
from marlspec.envs.schema import ROLES
from marlspec.envs.stepping import built_in, is_built_in
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import as_stack, fitted, is_composite
from marlspec.specs.leaves.base import Leaf
from marlspec.transforms.base import (
    Transform,
    attached,
    changed_input,
    changed_result,
    checked,
    load_into,
)


class TransformedEnv(StepEnv):
    """An env seen through a transform. The inner env's specs stay as they are.

    Attributes:
        base_env: The inner env.
        transform: The transform; a copy of it, if it already belonged to another env. The copy
            shares the statistics of a `Normalize` or a `ScaleRewards`.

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
        self.groups, self.kinds = env.groups, env.kinds
        self._carried: list[Layout[Leaf]] = list(getattr(env, "_carried", ()))
        """The entries that primers carry from step to step."""
        self._lazy_groups: dict[str, int] = {}
        self._read_back: set[Key] = set(getattr(env, "_read_back", ()))
        """The keys that transforms read from a step's input, which later ones must not change."""
        self._padded: set[Key] = set(getattr(env, "_padded", ()))
        """The keys whose lists a transform has padded."""
        self._rewritten: set[Key] = set()
        """The observations that the inner env gets back as it gave them, whatever is shown."""
        self.transform = attached(checked(transform), self)
        self._inner_schema = env._schema
        self._inner_reads = _may_read_observations(env)
        self._inner_result: Step | None = None
        """The inner env's latest result, if that env may need any of it back."""
        if any(name not in self.full_action_spec for name in env.groups):
            self._groups = self.kinds = None
        self._added_flags = frozenset(self._schema.keys["done"]) - set(env._schema.keys["done"])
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

    def _first_picture(self) -> tuple[Any, float | None]:
        if overrides(self, TransformedEnv, "render"):
            return super()._first_picture()
        return self.base_env._first_picture()

    def _set_seed(self, seed: int) -> None:
        self.base_env.set_seed(seed)

    def _own_state(self) -> State:
        own = {type(self.transform).__name__: snapshot(self.transform.state_dict())}
        return {"base_env": self.base_env.state_dict(), "transform": own}

    def _load_own(self, state: State) -> None:
        name, given = type(self.transform).__name__, state["transform"]
        if list(given) != [name]:
            raise another_envs(f"expected the transform {name!r}, found {show_some(list(given))}")
        self.base_env.load_state_dict(state["base_env"])
        try:
            load_into(self.transform, given[name])
        except SpecError as error:
            raise another_envs(str(error)) from error

    @built_in
    def step_mdp(self, tensordict: TensorDictBase) -> TensorDictBase:
        current = super().step_mdp(tensordict)
        # A loop may change its own entries in place, which must not reach the step before.
        for layout in self._carried:
            current = merge(current, layout.join(layout.split(current)).clone())
        return current

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_env!r}, {self.transform!r})"

    def _on_reset(self, now: Step | None) -> Step:
        is_own = is_built_in(self, "reset") and is_built_in(self, "_reset")
        is_edited = is_own and self._schema is not self._served
        if is_edited:
            gone = left_out(self._built, self._schema, self._read_back)
            self._rewritten |= gone
            self._leaves_out = bool(gone)
        # The inner env would hand back flags that it doesn't know, from the episode that ended.
        inner = None if now is None else self._inner_reset_input(now.without(self._added_flags))
        fresh = stepping.start(self.base_env, inner, self.reset_options)
        fresh = self._transformed("_reset", now or Step({}, self._schema.form), fresh)
        if is_edited:
            require_served(self._served, self._schema, fresh.tensordict())
            self._served = self._schema
        return fresh

    def _on_step(self, now: Step) -> Step:
        now, inner = self._inward(now)
        return self._outward(now, stepping.advance(self.base_env, inner))

    def _inward(self, now: Step) -> tuple[Step, Step]:
        """The first half of a step: its whole input, and what the inner env gets."""
        now = self._whole_input(self._schema.form.read(now))
        return now, self._restored(changed_input([self.transform], now), self._rewritten)

    def _outward(self, now: Step, inner_result: Step) -> Step:
        """The second half."""
        result = self._transformed("_step", now, inner_result)
        moving = step_mask(now, self.batch_size)
        return result if moving is None else where(moving, result, stepping.held(self))

    def _whole_input(self, now: Step) -> Step:
        """An input of just actions goes on from the latest step, as an adapted env does."""
        return now if self._latest_data is None else over(stepping.current(self), now)

    def _inner_reset_input(self, now: Step) -> Step:
        """In a partial reset, the envs that go on show the transform their own observations."""
        chosen = reset_mask(now, self.batch_size)
        if chosen is None:
            return now
        if chosen.all():
            return self._restored(now, self._rewritten)
        keys = self._inner_schema.keys
        shown = frozenset(keys["observation"]).difference(keys["state"])
        return self._restored(now, shown) if self._inner_reads else now.without(shown)

    def _restored(self, now: Step, keys: Collection[Key]) -> Step:
        """An input with the inner env's own latest values under these keys."""
        if self._inner_result is None or not keys:
            return now
        schema = self._inner_schema
        return schema.write(now, schema.values(self._inner_result, schema.layout.under(keys)))

    def _transformed(self, method: str, now: Step, result: Step) -> Step:
        if self._inner_reads and (self._rewritten or self.batch_size):
            self._inner_result = result
        schema = self._schema
        result = schema.form.read(changed_result([self.transform], method, now, result))
        if self._added_flags:
            result = schema.with_all_flags(result)
        return declared(schema, result) if self._leaves_out else result

    def _spread_laziness(self) -> None:
        """Makes a group that is lazy in one spec lazy in all."""
        for role in ROLES:
            spec = self._specs[role]
            if not isinstance(spec, CompositeSpec):
                continue
            for name, entry in spec.items():
                if is_composite(entry) and (dim := _lazy_dim(entry)) is not None:
                    self._lazy_groups[name] = dim
        for role in ROLES:
            for name, dim in self._lazy_groups.items():
                entry = self._specs[role].get(name)
                if isinstance(entry, CompositeSpec):
                    dense = fitted(CompositeSpec(shape=self._group_shape(name)), entry, (name,))
                    self._specs[role].set(name, as_stack(dense, dim))

    def _group_shape(self, name: str) -> Shape:
        entries = (self._specs[role].get(name) for role in ROLES)
        return tuple(max((entry.shape for entry in entries if entry is not None), key=len))

    def _occupants_of(self, env: tuple[int, ...]) -> Any:
        return self.groups if self._groups is None else self.base_env._occupants_of(env)

    def _innermost(self) -> EnvBase:
        return self.base_env._innermost()

    def _cut_graph(self) -> None:
        super()._cut_graph()
        self._inner_result = self._inner_result and self._inner_result.detached()
        self.base_env._cut_graph()
        self.transform._cut_graph()

    def _report_to(self, findings: list[Finding] | None) -> None:
        self.base_env._report_to(findings)


def _may_read_observations(env: EnvBase) -> bool:
    """False for an adapted env and for a vector of them, which take only actions from a step."""
    if not isinstance(env, BufferEnv) or env._steps_its_own_way():
        return True
    # A vector says whether all of its envs are adapted ones.
    return not getattr(env, "_adapted", True)


def _lazy_dim(spec: Any) -> int | None:
    """The batch dim along which a group is a stack, or holds one."""
    if not isinstance(spec, CompositeSpec):
        return getattr(spec, "stack_dim", None)
    dims = (_lazy_dim(entry) for entry in spec.values())
    return next((dim for dim in dims if dim is not None and dim < spec.ndim), None)
