"""The transform that removes exclusive keys."""

from typing import Any

from marlspec.consolidation import consolidate_data, consolidate_spec, fill_placeholders
from marlspec.envs.schema import merged
from marlspec.envs.transforms.base import Transform
from marlspec.specs.data import MISSING, is_lazy, is_node
from marlspec.specs.layout import Layout


class Consolidate(Transform):
    """Gives every agent every key, as `consolidate_spec` does.

    Placeholder actions are dropped before they reach the inner env.
    """

    def __init__(self) -> None:
        self._results: list[Any] = []
        self._actions: Any = None
        self._layout: Layout | None = None

    def transform_observation_spec(self, spec: Any) -> Any:
        self._results, self._layout = [], None
        return self._consolidated(spec)

    def transform_reward_spec(self, spec: Any) -> Any:
        return self._consolidated(spec)

    def transform_done_spec(self, spec: Any) -> Any:
        return self._consolidated(spec)

    def transform_action_spec(self, spec: Any) -> Any:
        full = consolidate_spec(spec)
        self._actions = None if full == spec else (spec, full)
        return full

    def forward(self, tensordict: Any) -> Any:
        if not self._results:
            raise RuntimeError(
                "Consolidate needs an env's specs: without one, use consolidate_data"
            )
        return consolidate_data(tensordict, merged(self._results))

    def _consolidated(self, spec: Any) -> Any:
        self._results.append(consolidate_spec(spec))
        return self._results[-1]

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._step(tensordict, tensordict_reset)

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        if self._layout is None:
            self._layout = Layout(merged(self._results))
        return fill_placeholders(next_tensordict, self._layout, ())

    def _inv_call(self, tensordict: Any) -> Any:
        if self._actions is not None:
            _drop_placeholders(tensordict, *self._actions)
        return tensordict

    @property
    def _changes_input(self) -> bool:
        return self._actions is not None


def _drop_placeholders(data: Any, real: Any, full: Any) -> None:
    if is_lazy(data):
        dim = data.stack_dim
        for parts in zip(data.tensordicts, real.unbind(dim), full.unbind(dim)):
            _drop_placeholders(*parts)
        return
    for name in full.keys():
        value = data.get(name, MISSING)
        if value is not MISSING and name not in real and not hasattr(real, "stack_dim"):
            del data[name]
        elif is_node(value):
            _drop_placeholders(value, real[name], full[name])
