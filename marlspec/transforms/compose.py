"""Several transforms as one."""

from collections.abc import Iterator
from typing import Any

from marlspec.data.errors import SpecError, show_some
from marlspec.data.steps import Step
from marlspec.envs.checkpoints import State, load_or_undo, snapshot
from marlspec.transforms.base import (
    StepTransform,
    Transform,
    applied,
    attached,
    changed_input,
    changed_result,
    checked,
    load_into,
)
from marlspec.transforms.env import TransformedEnv


class Compose(StepTransform):
    """Several transforms, applied in order to results and in reverse to actions."""

    def __init__(self, *transforms: Transform) -> None:
        self.transforms = [checked(transform) for transform in transforms]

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

    def forward(self, tensordict: Any) -> Any:
        return self._chain("forward", tensordict)

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        return changed_result(self.transforms, "_reset", now, fresh)

    def _on_step(self, now: Step, after: Step) -> Step:
        return changed_result(self.transforms, "_step", now, after)

    def _on_input(self, now: Step) -> Step:
        return changed_input(self.transforms, now)

    def state_dict(self) -> State:
        """Each transform's state, by its position and the name of its class."""
        return {name: transform.state_dict() for name, transform in self._by_name().items()}

    def load_state_dict(self, state: State) -> None:
        """Gives each transform its state. If one refuses, none changes."""
        own = self._by_name()
        # A stored state may have further entries, from a subclass.
        given = [name for name in state if str(name).partition(": ")[0].isdecimal()]
        if set(given) != own.keys():
            ours, theirs = (show_some(list(names), 20) or "none" for names in (own, given))
            raise SpecError(f"expected the transforms {ours}, found {theirs}")

        def load(states: State) -> None:
            for name, transform in own.items():
                load_into(transform, states[name])

        load_or_undo(load, state, snapshot(self.state_dict()))

    def _cut_graph(self) -> None:
        for transform in self.transforms:
            transform._cut_graph()

    def _by_name(self) -> dict[str, Transform]:
        return {f"{i}: {type(each).__name__}": each for i, each in enumerate(self.transforms)}

    def _chain(self, method: str, value: Any) -> Any:
        for transform in self.transforms:
            value = applied(transform, method, value)
        return value

    def _attach(self, env: TransformedEnv) -> None:
        self.parent = env
        self.transforms = [attached(transform, env) for transform in self.transforms]
        self._borrowed = [shared for transform in self for shared in transform._borrowed]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.transforms))})"
