"""The transform that removes exclusive keys."""

from typing import Any

from marlspec.data.blocks import Block
from marlspec.data.kinds import kinds_of, overlap
from marlspec.data.steps import Step
from marlspec.data.values import MISSING, is_lazy, is_node
from marlspec.specs.consolidation import consolidate_data, consolidate_spec, fill_placeholders
from marlspec.specs.interface import merged
from marlspec.transforms.base import StepTransform


class Consolidate(StepTransform):
    """Gives every agent every key, as `consolidate_spec` does.

    Placeholder actions are dropped before they reach the inner env.
    """

    def __init__(self) -> None:
        self._results: list[Any] = []
        self._actions: Any = None
        self._all_results: Any = None

    def transform_observation_spec(self, spec: Any) -> Any:
        self._results, self._all_results = [], None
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

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        return self._on_step(now, fresh)

    def _on_step(self, now: Step, after: Step) -> Step:
        # Placeholders can make kinds alike, so there are no columns to keep.
        if self._all_results is None:
            self._all_results = merged(self._results)
        return Step.of(fill_placeholders(after.tensordict(), self._all_results, ()))

    def _on_input(self, now: Step) -> Step:
        if self._actions is None:
            return now
        data = now.tensordict()
        _drop_placeholders(data, *self._actions)
        return Step.of(data)


def _drop_placeholders(data: Any, real: Any, full: Any) -> None:
    if is_lazy(data):
        dim = data.stack_dim
        reals, fulls = real.unbind(dim), full.unbind(dim)
        # A scalar placeholder can make an agent of one kind with those who have the real action.
        own = kinds_of(getattr(real, "kinds", (tuple(range(len(reals))),)))
        blocks = getattr(data, "blocks", None)
        if blocks and all(len(pieces) == 1 for pieces, _ in overlap(own, data.kinds)):
            parts = zip(blocks, (kind[0] for kind in data.kinds.members))
        else:
            parts = zip(data.tensordicts, range(len(reals)))
        for part, i in parts:
            _drop_placeholders(part, reals[i], fulls[i])
        return
    for name in full.keys():
        value = data.get(name, MISSING)
        if value is not MISSING and name not in real and not hasattr(real, "stack_dim"):
            del data[name]
        elif is_node(value) or type(value) is Block:
            _drop_placeholders(value, real[name], full[name])
