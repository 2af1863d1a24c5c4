"""The transform that removes exclusive keys."""

from typing import Any

from marlspec.data.steps import Columns, Step
from marlspec.specs.consolidation import consolidate_data, consolidate_spec
from marlspec.specs.interface import merged
from marlspec.specs.leaves.interface import nearest_zero
from marlspec.transforms.base import StepTransform
from marlspec.transforms.env import TransformedEnv


class Consolidate(StepTransform):
    """Gives every agent every key, as `consolidate_spec` does.

    Placeholder actions are dropped before they reach the inner env.
    """

    def __init__(self) -> None:
        self._results: list[Any] = []

    def transform_observation_spec(self, spec: Any) -> Any:
        self._results = []
        return self._consolidated(spec)

    def transform_reward_spec(self, spec: Any) -> Any:
        return self._consolidated(spec)

    def transform_done_spec(self, spec: Any) -> Any:
        return self._consolidated(spec)

    def transform_action_spec(self, spec: Any) -> Any:
        return consolidate_spec(spec)

    def forward(self, tensordict: Any) -> Any:
        if not self._results:
            raise RuntimeError(
                "Consolidate needs an env's specs: without one, use consolidate_data"
            )
        return consolidate_data(tensordict, merged(self._results))

    def _consolidated(self, spec: Any) -> Any:
        self._results.append(consolidate_spec(spec))
        return self._results[-1]

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        stage = self._stage
        self._at_reset = self._placeholders(stage.at_reset)
        self._at_step = self._placeholders(stage.at_step)
        self._not_actions = frozenset(self._placeholders(stage.actions))

    def _placeholders(self, columns: list[int]) -> Columns:
        """What the inner env lacks of these columns, in its kinds: placeholders can merge kinds."""
        stage, form = self._stage, self._before.form
        zeros = {i: nearest_zero(stage.columns[i].leaf, stage.columns[i].at()) for i in columns}
        whole = form.read(stage.step(zeros)).columns
        return {address: column for address, column in whole.items() if address not in form.leaves}

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        fresh = self._before.form.read(fresh)
        return fresh._replace(columns=fresh.columns | self._at_reset)

    def _on_step(self, now: Step, after: Step) -> Step:
        after = self._before.form.read(after)
        return after._replace(columns=after.columns | self._at_step)

    def _on_input(self, now: Step) -> Step:
        if not self._not_actions:
            return now
        now = self._before.form.read(now)
        real = {at: column for at, column in now.columns.items() if at not in self._not_actions}
        return now._replace(columns=real)
