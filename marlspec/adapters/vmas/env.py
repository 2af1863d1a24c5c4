"""A VMAS env behind the `EnvBase` API."""

from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from marlspec.adapters.agents.grouping import Rule
from marlspec.adapters.vmas import specs
from marlspec.adapters.vmas.actions import Actions
from marlspec.adapters.vmas.results import Results, WorldStep
from marlspec.adapters.vmas.stream import Stream
from marlspec.data.steps import Step, where
from marlspec.envs import stepping
from marlspec.envs.base import StepEnv
from marlspec.envs.edits import Edits
from marlspec.envs.flags import reset_mask, step_mask
from marlspec.envs.schema import Schema
from marlspec.envs.seeding import derived
from marlspec.specs.composite import CompositeSpec

_LEFT_ALONE = (type, ModuleType, FunctionType, nn.Module)


class VmasEnv(StepEnv):
    """What `from_vmas` returns.

    Attributes:
        unwrapped: The VMAS env.
        render_mode: `"rgb_array"` or `"human"`.
    """

    def __init__(
        self,
        raw: Any,
        groups: Rule,
        kinds: Rule | None,
        info: Any,
        device: torch.device | None,
        render_mode: str,
    ) -> None:
        super().__init__((raw.num_envs,), device)
        self.unwrapped, self.render_mode = raw, render_mode
        self._wants_infos = info is not None and info is not False
        self._stream = Stream(derived(self.generator.initial_seed(), "vmas"), raw.device)
        slots = specs.slots_of(raw)
        self._names = [slot.name for slot in slots]
        first_infos: list[Any] = [{}] * len(slots)
        if info is True:
            with Stream(0, raw.device).in_use():
                (first_infos,) = raw.get_from_scenario(False, False, True, False)
        self.groups, self.kinds, roles = specs.lay_out(
            slots, groups, kinds, info, first_infos, raw.num_envs
        )
        unbatched = CompositeSpec(roles, device=device)
        for role, spec in unbatched.expand(self.batch_size).items():
            self._specs.set(role, spec)
        self._served = self._schema
        self._results = Results(self._served, slots, info is True)
        self._edits_seen: tuple[Schema, Edits | None, Actions] | None = None
        self._given = Step({}, self._served.form)
        """The latest result as the scenario gave it, whatever edits leave out."""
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

    def _on_reset(self, now: Step | None) -> Step:
        self._require_own_scenario()
        edits, _ = self._edits()
        raw, chosen = self.unwrapped, reset_mask(now, self.batch_size)
        if self.reset_options:
            raise ValueError(
                f"expected no options, as VMAS's reset takes none, found {self.reset_options!r}: "
                "set them on the scenario, env.unwrapped.scenario"
            )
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

    def _on_step(self, now: Step) -> Step:
        if self._ends is None:
            raise RuntimeError("no episode is running: call reset() before step()")
        self._require_own_scenario()
        before, moving = self._ends, step_mask(now, self.batch_size)
        _require_steppable(before.any(0), moving)
        edits, reader = self._edits()
        by_name = reader.read(now, self._given)
        actions = [by_name[name] for name in self._names]
        self._has_graph |= self.unwrapped.grad_enabled and any(
            each.requires_grad for each in actions
        )
        # If the scenario raises, its world is left in the middle of a step.
        self._ends = None
        with self._stream.in_use():
            observations, rewards, terminated, truncated, infos = self.unwrapped.step(actions)
        ends = torch.stack([terminated.flatten(), truncated.flatten()]).bool()
        if moving is not None:
            # The worlds of finished envs have moved too, which nobody sees before they restart.
            ends = ends.where(moving.to(ends.device), before)
        result = self._result(WorldStep(observations, rewards, ends, infos), edits)
        return result if moving is None else where(moving, result, stepping.held(self))

    def _result(self, world: WorldStep, edits: Edits | None) -> Step:
        self._given, self._ends = self._results.step(world), world.ends
        return self._given if edits is None else edits.declared(self._given)

    def _require_own_scenario(self) -> None:
        """A scenario object holds one world, that of the latest env which was made from it."""
        if self.unwrapped.scenario.world is not self.unwrapped.world:
            raise RuntimeError(
                "this env's scenario object has since been given to another env, and would "
                "compute its rewards from that one's world: give each env a new scenario object"
            )

    def _cut_graph(self) -> None:
        super()._cut_graph()
        self._given = self._given.detached()
        if self._has_graph:
            self._has_graph = False
            _detach_state(self.unwrapped.scenario)

    def _edits(self) -> tuple[Edits | None, Actions]:
        """How the specs differ from the scenario's, if they do, and the reader of actions."""
        schema, raw = self._schema, self.unwrapped
        if self._edits_seen is None or schema is not self._edits_seen[0]:
            served = self._served.specs
            is_edited = schema.specs != served and not self._steps_its_own_way()
            edits = Edits(served, schema) if is_edited else None
            reader = Actions(self._served, raw.clamp_action, edits)
            self._edits_seen = schema, edits, reader
        return self._edits_seen[1:]

    # Randomness

    def _set_seed(self, seed: int) -> None:
        self._stream = Stream(seed, self.unwrapped.device)

    def _own_state(self) -> dict[str, Any]:
        return {"stream": self._stream.state()}

    def _load_own(self, state: Mapping[str, Any]) -> None:
        self._stream = Stream.of(state["stream"], self.unwrapped.device)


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


def _detach_state(scenario: object) -> None:
    """Replaces each computed tensor that the scenario holds, at any depth, with a detached copy.

    VMAS's `zero_grad` covers only the bodies, and scenarios keep more, such as earlier distances.
    Parameters stay as they are.
    """
    # The originals are kept, so that no id comes twice.
    copies: dict[int, tuple[Tensor, Tensor]] = {}
    seen: set[int] = set()
    pending: list[Any] = [scenario]
    for holder in pending:
        if id(holder) in seen or isinstance(holder, _LEFT_ALONE):
            continue
        seen.add(id(holder))
        if isinstance(holder, tuple):
            pending.extend(holder)
            continue
        table: Any = holder if isinstance(holder, list | dict) else getattr(holder, "__dict__", {})
        for name, value in list(enumerate(table) if isinstance(table, list) else table.items()):
            if not isinstance(value, Tensor):
                pending.append(value)
            elif value.grad_fn is not None:
                # A copy, as the next step writes into tensors that the old graph may still need.
                table[name] = copies.setdefault(id(value), (value, value.detach().clone()))[1]
