"""A user's edits to the specs of an env whose data comes from elsewhere."""

from collections.abc import Collection, Sequence

import torch
from tensordict import TensorDictBase

from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, Index, Key, SpecError, Violation, error_for
from marlspec.data.layout import Found
from marlspec.data.shapes import concrete
from marlspec.data.steps import Step
from marlspec.envs.schema import Schema
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import layout_of, merged, violations_of
from marlspec.specs.leaves.interface import filled, nearest

_RESULTS = ("observation", "reward", "done")


class Edits:
    """Specs that differ from those that the raw env serves, in ways that it can still serve.

    Bounds may change, except that integer actions can only get fewer. Results may be left out.

    Raises:
        SpecError: For any other edit.
    """

    def __init__(self, served: CompositeSpec, edited: Schema) -> None:
        self._schema, self._actions = edited, edited.specs["action"]
        roles = (*_RESULTS, "action")
        example = merged(served[role] for role in roles).zero()
        found = merged(edited.specs[role] for role in roles).violations(example)
        faults = [fault for fault in found if fault.code not in (Code.VALUE, Code.NAN)]
        columns = layout_of(self._actions).columns
        floats = {key for key, leaf, _ in columns if leaf.dtype and leaf.dtype.is_floating_point}
        if not faults:
            outside = map(served["action"].violations, self.extreme_actions())
            faults = [fault for own in outside for fault in own if fault.key not in floats]
        if faults:
            raise _refusal(faults)

    def declared(self, step: Step) -> Step:
        return declared(self._schema, step)

    def action_limits(self, like: Buffer, actions: Sequence[int]) -> list[Buffer]:
        """Buffers with each agent's least and greatest action."""
        limits = [Buffer(like.layout, like.lead) for _ in range(2)]
        for buffer, end in zip(limits, self.extreme_actions()):
            buffer.write(end, actions)
        return limits

    def extreme_actions(self) -> list[TensorDictBase]:
        """The least and the greatest actions."""
        return [self._actions_nearest(-torch.inf), self._actions_nearest(torch.inf)]

    def _actions_nearest(self, end: float) -> TensorDictBase:
        layout = layout_of(self._actions)
        columns: Found = {}
        for i, column in enumerate(layout.columns):
            leaf, at = column.leaf, column.at()
            if leaf.dtype is None:
                columns[i] = filled(leaf, at, 0)
            else:
                far = torch.full((len(at.members), *concrete(leaf.shape)), end, device=leaf.device)
                columns[i] = nearest(leaf, far)
        actions: TensorDictBase = layout.join(columns)
        return actions


def declared(schema: Schema, step: Step) -> Step:
    """Just the entries that the specs have, in their kinds."""
    return schema.step(schema.values(step, range(len(schema.columns))))


def left_out(before: Schema, edited: Schema, needed: Collection[Key]) -> set[Key]:
    """The keys of the results that an edit took from any agent, which may not be `needed` ones."""

    def places(schema: Schema) -> set[tuple[Key, Index]]:
        columns = (schema.columns[i] for i in schema.playing(*_RESULTS))
        return {(column.key, member) for column in columns for member in column.members}

    gone = places(before) - places(edited)
    problem = "expected this key, since a transform reads it in the next step"
    if faults := [Violation(*place, problem, Code.MISSING) for place in gone if place[0] in needed]:
        raise _refusal(sorted(faults, key=str))
    return {key for key, _ in gone}


def require_served(before: Schema, edited: Schema, first: TensorDictBase) -> None:
    """Raises if an edit gave the observations a form that those of a reset don't have."""
    old, new = (violations_of(schema.specs["observation"], first) for schema in (before, edited))
    if faults := [v for v in new if v.code not in (Code.VALUE, Code.NAN) and v not in old]:
        raise _refusal(faults)


def _refusal(faults: list[Violation]) -> SpecError:
    lines = "the env can't serve its edited specs; a Transform can change its data too:\n"
    return SpecError(f"{lines}{error_for(faults)}", faults)
