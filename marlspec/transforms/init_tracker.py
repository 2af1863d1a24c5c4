"""The transform that marks where episodes and lives begin."""

from typing import Any

import torch
from torch import Tensor

from marlspec.data.errors import SpecError
from marlspec.data.steps import Step
from marlspec.envs.kinds import Kind
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import keys_of, merged
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.transforms.base import StepTransform, require_one_row_each
from marlspec.transforms.env import TransformedEnv


class InitTracker(StepTransform):
    """Adds `"is_init"`, a bool of shape `(1,)`, which tells a recurrent net to forget.

    At the root it is true in an episode's first step. For an agent it is true from its arrival up
    to and including its life's first move, so one who waits for its turn still sees it then. Each
    return of an agent, and each occupant of a slot, is a new life. For an absent agent it is false.

    Raises:
        SpecError: When attached, if a group has that name, or has more dims than envs and agents.
            Also if the env has an `"is_init"` of its own that says something else.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> game = TransformedEnv(from_pettingzoo("classic/tictactoe-v3"), InitTracker()).rollout(3)
    >>> game["is_init"][..., 0].tolist()
    [True, False, False]
    >>> game["agents", "is_init"][..., 0].tolist()
    [[True, True], [False, True], [False, False]]
    """

    def transform_observation_spec(self, spec: Any) -> Any:
        def flag(*shape: int) -> CompositeSpec:
            is_init = DiscreteTensorSpec(2, (*shape, 1), spec.device, torch.bool)
            return CompositeSpec(is_init=is_init, shape=shape)

        self._added = flag(*spec.shape)
        for name, ids in self.parent.groups.items():
            if name == "is_init":
                raise SpecError("InitTracker writes 'is_init', which is a group: rename the group")
            require_one_row_each(self, (name, "is_init"))
            self._added[name] = flag(*spec.shape, len(ids))
        return merged([spec, self._added])

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        self._keep_the_envs_own(self._added)
        env._read_back.update(keys_of(self._added))
        schema = self._stage
        self._never: dict[int, Tensor] = {}
        """Each column of the flag, all false."""
        for i in schema.layout.under(keys_of(self._added)):
            shape, device = (*schema.kind_of[i].rows, 1), schema.columns[i].leaf.device
            self._never[i] = torch.zeros(shape, dtype=torch.bool, device=device)

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        schema = self._stage
        fresh = schema.form.read(fresh)
        flags = {i: _if_present(~no, schema.kind_of[i], fresh) for i, no in self._never.items()}
        return schema.write(fresh, flags)

    def _on_step(self, now: Step, after: Step) -> Step:
        schema = self._stage
        now, after = schema.form.read(now), schema.form.read(after)
        return schema.write(after, {i: self._next_flags(i, now, after) for i in self._never})

    def _next_flags(self, column: int, now: Step, after: Step) -> Tensor:
        kind, never = self._stage.kind_of[column], self._never[column]
        flags, before = never, self._stage.get(now, column)
        if before is not None and before is not never:
            acting = kind.acting(now)
            if acting is not None and (waiting := before & acting.logical_not()[..., None]).any():
                flags = waiting
        if (born := kind.arrivals(now, after)) is not None:
            flags = flags | born[..., None]
        return never if flags is never else _if_present(flags, kind, after)


def _if_present(flags: Tensor, kind: Kind, step: Step) -> Tensor:
    present = kind.present(step)
    return flags if present is None else flags.logical_and(present[..., None])
