"""Checking actions in torch, a kind at a time, before VMAS sees any of them."""

from collections.abc import Hashable

import torch
from torch import Tensor

from marlspec.adapters.vmas.specs import finding
from marlspec.data.errors import Code, SpecError
from marlspec.data.steps import Step
from marlspec.data.teams import Values, members_of, stacked
from marlspec.data.values import MISSING
from marlspec.envs.actions import action_problem
from marlspec.envs.edits import Edits
from marlspec.envs.schema import Schema
from marlspec.specs.leaves.interface import choices_of, interval_of


class Actions:
    """Takes the agents' actions out of a step. They stay in torch, with their gradients.

    Args:
        served: The schema of the raw env.
        clamps: Whether VMAS clamps float actions. If not, it refuses those outside its bounds.
        edits: A user's changes to the specs, if there are any.
    """

    def __init__(self, served: Schema, clamps: bool, edits: Edits | None) -> None:
        self._served, self._clamps = served, clamps
        self._limits: dict[int, list[Tensor]] = {}
        for i in served.actions:
            leaf = served.columns[i].leaf
            interval = interval_of(leaf)  # type: ignore[arg-type]
            self._limits[i] = [end.to(leaf.device) for end in (interval.low, interval.high)]
        if edits is not None:
            self._narrow(edits)

    def read(self, now: Step, latest: Step) -> dict[Hashable, Tensor]:
        """Each agent's actions by its name, as `(envs, n)`. `latest` has the env's masks."""
        served = self._served
        found = served.values(now, served.actions)
        by_name: dict[Hashable, Tensor] = {}
        for i in served.actions:
            actions, (key, leaf, _) = self._column(i, found.get(i)), served.columns[i]
            is_usual = actions.dtype is leaf.dtype and actions.device == leaf.device
            if not (is_usual and torch.equal(actions.clamp(*self._limits[i]), actions)):
                actions = actions.to(leaf.device)
                self._check_range(i, actions, *self._limits[i])
                actions = actions.to(leaf.dtype)
            if i in served.mask_of and (mask := served.get(latest, served.mask_of[i])) is not None:
                self._check_mask(i, actions, mask)
            names = (served.groups[key[0]][position] for position in served.kind_of[i].positions)
            rows = actions if actions.ndim > 2 else actions.unsqueeze(-1)
            by_name.update(zip(names, rows.unbind()))
        return by_name

    def _narrow(self, edits: Edits) -> None:
        served = self._served
        ends = [
            served.values(served.form.split(end), served.actions) for end in edits.extreme_actions()
        ]
        for i, (least, most) in self._limits.items():
            low, high = (self._column(i, end[i]).to(least) for end in ends)
            wider = (low < least) | (high > most)
            if wider.any() and not self._clamps:
                problem = (
                    "the env can't serve its edited specs, as VMAS refuses actions outside its "
                    "own bounds: pass clamp_actions=True, or use RescaleActions"
                )
                raise finding(served, i, int(wider.nonzero()[0, 0]), problem, Code.VALUE).error()
            self._limits[i] = [low, high]

    def _column(self, column: int, given: Values | None) -> Tensor:
        """A column's values as one tensor of its shape."""
        _, leaf, members = self._served.columns[column]
        actions = None if given is None else stacked(given)
        if actions is not None and actions.shape[1:] == leaf.shape and not actions.is_complex():
            return actions
        each = [MISSING] * len(members) if given is None else members_of(given)
        for row, value in enumerate(each):
            if problem := action_problem(value, tuple(leaf.shape[:1]), tuple(leaf.shape[1:])):
                raise finding(self._served, column, row, *problem).error()
        return torch.stack([value.to(leaf.device) for value in each])

    def _check_range(self, column: int, actions: Tensor, low: Tensor, high: Tensor) -> None:
        dtype = self._served.columns[column].leaf.dtype
        assert dtype is not None
        is_float, values = dtype.is_floating_point, actions.detach()
        # A float is judged as VMAS will get it; an integer before a cast can change it.
        values = values.to(dtype) if is_float else values
        is_free = is_float and self._clamps
        fine = ~values.isnan() if is_free else (values >= low) & (values <= high)
        if values.is_floating_point() and not is_float:
            fine &= values == values.floor()
        if fine.all():
            return
        at = tuple((~fine).nonzero()[0].tolist())
        least, most = (end.expand(values.shape)[at].item() for end in (low, high))
        if is_float and values[at].isnan():
            raise self._refusal(column, values, at, "a number", Code.NAN)
        if is_float:
            expected, way_out = f"a value in [{least:g}, {most:g}]", " (or pass clamp_actions=True)"
            raise self._refusal(column, values, at, expected, Code.VALUE, way_out)
        raise self._refusal(column, values, at, f"an integer in [{least}, {most}]", Code.VALUE)

    def _check_mask(self, column: int, actions: Tensor, mask: Tensor) -> None:
        """A choice with nothing legal isn't held to its mask."""
        table = choices_of(self._served.columns[column].leaf).table(mask, False)
        allowed = table.gather(-1, actions.reshape(*table.shape[:-1], 1)).squeeze(-1)
        illegal = (~allowed & table.any(-1)).reshape(actions.shape)
        if illegal.any():
            at = tuple(illegal.nonzero()[0].tolist())
            expected = "an action that its action_mask allows"
            raise self._refusal(column, actions, at, expected, Code.MASK)

    def _refusal(
        self,
        column: int,
        actions: Tensor,
        at: tuple[int, ...],
        expected: str,
        code: Code,
        way_out: str = "",
    ) -> SpecError:
        row, env, *inner = at
        problem = (
            f"expected {expected}, found {actions[at].item()}{f' at {inner}' if inner else ''}"
        )
        return finding(self._served, column, row, problem + way_out, code).error(f"env {env}, ")
