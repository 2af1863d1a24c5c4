"""A VMAS env behind the `EnvBase` API."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.adapters.vmas import specs
from marlspec.adapters.vmas.actions import Actions
from marlspec.adapters.vmas.flags import Flags
from marlspec.adapters.vmas.graphs import detach_state
from marlspec.adapters.vmas.results import Results, WorldStep
from marlspec.adapters.vmas.stream import Stream
from marlspec.data.blocks import stacked
from marlspec.data.layout import Found
from marlspec.data.overlay import where
from marlspec.envs.base import EnvBase, overrides
from marlspec.envs.edits import Edits
from marlspec.envs.flags import reset_mask, step_mask
from marlspec.envs.schema import Schema
from marlspec.envs.seeding import derived
from marlspec.specs.composite import CompositeSpec


class VmasEnv(EnvBase):
    """What `from_vmas` returns.

    Attributes:
        unwrapped: The VMAS env.
        render_mode: `"rgb_array"` or `"human"`.
    """

    _gives_all_flags = True

    def __init__(
        self,
        raw: Any,
        groups: Any,
        kinds: Any,
        info: Any,
        device: torch.device | None,
        render_mode: str,
    ) -> None:
        super().__init__((raw.num_envs,), device)
        self.unwrapped, self.render_mode = raw, render_mode
        self._wants_infos = info is not None and info is not False
        self._stream = Stream(derived(self.generator.initial_seed(), "vmas"), raw.device)
        seats = specs.seats_of(raw)
        self._names = [seat.name for seat in seats]
        first_infos: list[Any] = [{}] * len(seats)
        if info is True:
            with Stream(0, raw.device).in_use():
                (first_infos,) = raw.get_from_scenario(False, False, True, False)
        grouped, self.kinds, roles = specs.lay_out(
            seats, groups, kinds, info, first_infos, raw.num_envs
        )
        self.groups = {group: [seat.name for seat in own] for group, own in grouped.items()}
        unbatched = CompositeSpec(roles, device=device)
        for role, spec in unbatched.expand(self.batch_size).items():
            self._specs.set(role, spec)
        self._served = Schema(unbatched)
        self._columns = specs.team_columns(self._served, grouped)
        flags = Flags(self._served, self._columns, raw.num_envs, raw.device)
        self._results = Results(self._served, self._columns, seats, flags, info is True)
        self._edits_seen: tuple[Schema, Edits | None, Actions] | None = None
        self._masks: Found = {}
        self._has_graph = False
        self._ends: Tensor | None = None
        """The latest `WorldStep.ends`; `None` while no episode is running."""

    def render(self, env_index: int = 0) -> Any:
        """Draws one env of the batch, as an array unless `render_mode` is `"human"`."""
        with Stream(0, self.unwrapped.device).in_use():
            return self.unwrapped.render(self.render_mode, env_index)

    def close(self) -> None:
        self._ends = None
        if self.unwrapped.viewer is not None:
            self.unwrapped.viewer.close()
            self.unwrapped.viewer = None

    # Running

    def _reset(self, tensordict: Any = None) -> TensorDictBase:
        self._require_own_scenario()
        edits, _ = self._edits()
        raw, chosen = self.unwrapped, reset_mask(tensordict, self.batch_size)
        if self.reset_options:
            warnings.warn("ignored the reset's options, as VMAS takes none", stacklevel=3)
        ends, self._ends = self._ends, None
        with self._stream.in_use():
            if chosen is None or chosen.all():
                self._cut_graph()
                raw.reset(return_observations=False)
                ends = torch.zeros(2, raw.num_envs, dtype=torch.bool, device=raw.device)
            elif ends is None:
                raise RuntimeError(
                    "can't reset part of a batch before all of it: call reset() first"
                )
            else:
                for index in chosen.nonzero()[:, 0].tolist():
                    raw.reset_at(index, return_observations=False)
                ends = ends & ~chosen.to(ends.device)
            observations, *infos = raw.get_from_scenario(True, False, self._wants_infos, False)
        return self._result(WorldStep(observations, None, ends, infos[0] if infos else ()), edits)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._ends is None:
            raise RuntimeError("no episode is running: call reset() before step()")
        self._require_own_scenario()
        before, moving = self._ends, step_mask(tensordict, self.batch_size)
        _require_steppable(before.any(0), moving)
        edits, reader = self._edits()
        by_name = reader.read(tensordict, self._masks)
        actions = [by_name[name] for name in self._names]
        self._has_graph |= self.unwrapped.grad_enabled and any(
            each.requires_grad for each in actions
        )
        # If the scenario raises, its world is left in the middle of a step.
        self._ends = None
        with self._stream.in_use():
            observations, rewards, terminated, truncated, infos = self.unwrapped.step(actions)
        ends = torch.stack([terminated.flatten(), truncated.flatten()]).bool()
        if moving is None:
            return self._result(WorldStep(observations, rewards, ends, infos), edits)
        # The worlds of finished envs have moved too, which nobody sees before they start again.
        ends = ends.where(moving.to(ends.device), before)
        result = self._result(WorldStep(observations, rewards, ends, infos), edits)
        held: TensorDictBase = where(moving, result, self._held())
        return held

    def _result(self, step: WorldStep, edits: Edits | None) -> TensorDictBase:
        columns = self._results.columns(step)
        # A copy of the masks, as a policy may write into those that it is given.
        masks = {i: stacked(columns[i]) for i in self._served.mask_of.values()}
        self._masks = {i: mask.clone() for i, mask in masks.items() if mask is not None}
        self._ends = step.ends
        data: TensorDictBase = self._served.layout.join(columns, self.batch_size)
        return data if edits is None else edits.declared(data)

    def _require_own_scenario(self) -> None:
        """A scenario object holds one world, that of the latest env which was made from it."""
        if self.unwrapped.scenario.world is not self.unwrapped.world:
            raise RuntimeError(
                "this env's scenario object has since been given to another env, and would "
                "compute its rewards from that one's world: give each env a new scenario object"
            )

    def _cut_graph(self) -> None:
        if self._has_graph:
            self._has_graph = False
            detach_state(self.unwrapped.scenario)

    def _edits(self) -> tuple[Edits | None, Actions]:
        """How the specs differ from the scenario's, if they do, and the reader of actions."""
        schema, raw = self._schema, self.unwrapped
        if self._edits_seen is None or schema is not self._edits_seen[0]:
            served = self._served.specs.expand(self.batch_size)
            # A subclass that steps in its own way answers for its own specs.
            own_way = overrides(self, VmasEnv, "reset", "step", "_reset", "_step")
            edits = None if own_way or schema.specs == served else Edits(served, schema)
            reader = Actions(self._served, self._columns, raw.num_envs, raw.clamp_action, edits)
            self._edits_seen = schema, edits, reader
        return self._edits_seen[1:]

    # Randomness

    def _set_seed(self, seed: int) -> None:
        self._stream = Stream(seed, self.unwrapped.device)

    def _own_state(self) -> dict[str, Any]:
        return {"stream": self._stream.state()}

    def _state_loader(self, state: Mapping[str, Any]) -> Callable[[], None]:
        stream = Stream.of(state["stream"], self.unwrapped.device)
        return lambda: setattr(self, "_stream", stream)


def _require_steppable(ended: Tensor, moving: Tensor | None) -> None:
    """VMAS moves all its worlds at once, so just those envs can rest that have finished."""
    wrong = ended if moving is None else ended == moving.to(ended.device)
    if not wrong.any():
        return
    index = int(wrong.nonzero()[0])
    if ended[index]:
        raise RuntimeError(
            f"the episode in env {index} has ended: call reset() before the next step"
        )
    raise NotImplementedError(
        f"key '_step': env {index} is to rest within its episode, but VMAS moves all its envs"
    )
