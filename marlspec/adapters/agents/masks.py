"""The action masks of the agents of one kind."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marlspec.adapters.agents.infos import lookup
from marlspec.adapters.agents.table import Slot
from marlspec.adapters.agents.value_writer import Target, ValueWriter
from marlspec.adapters.spaces import Misfit
from marlspec.adapters.spaces.codec import Masks
from marlspec.data.errors import Code, Key
from marlspec.data.values import MISSING, describe
from marlspec.specs.leaves.interface import choices_of

_MASK: Key = ("action_mask",)


class MaskColumns:
    """Takes masks from observations and infos, and writes them."""

    def __init__(self, targets: Mapping[Key, Target], writer: ValueWriter) -> None:
        self._writer = writer
        self._targets = {key[1:]: t for key, t in targets.items() if key[:1] == _MASK}
        self._starts = {}
        """For each leaf, where the options of each of its choices begin."""
        for key in self._targets:
            sizes = np.array(choices_of(targets["action", *key].leaf).sizes, np.int64)
            self._starts[key] = sizes.cumsum() - sizes

    def take(
        self,
        rows: Sequence[int],
        slots: Sequence[Slot],
        values: list[Any],
        infos: Mapping[Any, Any],
    ) -> None:
        """Writes the masks of `slots`, and unwraps their observations, `values`, in place."""
        for i, (row, slot) in enumerate(zip(rows, slots)):
            codecs, observation = slot.codecs, values[i]
            mask = lookup(infos, (slot.agent, *_MASK))
            parts = None if mask is MISSING or mask is None else self._parts(slot, mask)
            is_wrapped = codecs.wraps(observation)
            if is_wrapped or codecs.sees_mask:
                seen = self._entry(slot, observation, "action_mask")
                if seen is not MISSING and seen is not None:
                    parts = self._both(slot, self._parts(slot, seen), parts)
            if is_wrapped:
                values[i] = self._unwrapped(slot, observation)
            self._write(row, slot, parts)

    def _parts(self, slot: Slot, mask: Any) -> Masks | None:
        try:
            return slot.codecs.action.mask_parts(mask)
        except Misfit as misfit:
            self._writer.refuse(slot, (*_MASK, *misfit.key), misfit.problem, misfit.code)
            return None

    def _both(self, slot: Slot, seen: Masks | None, told: Masks | None) -> Masks | None:
        """What the mask in the observation and the one in the info both allow."""
        if seen is None or told is None:
            return seen or told
        parts: Masks = []
        for (key, _), first, second in zip(slot.codecs.action.leaves, seen, told):
            if first is None or second is None:
                parts.append(second if first is None else first)
                continue
            parts.append(both := first & second)
            if not slot.acts or self._leaves_a_choice(key, both):
                continue
            if self._leaves_a_choice(key, first) and self._leaves_a_choice(key, second):
                problem = (
                    "expected an action that the masks in the observation and in the info "
                    "both allow, found none: make them agree, or give only one"
                )
                self._writer.refuse(slot, (*_MASK, *key), problem, Code.MASK)
        return parts

    def _write(self, row: int, slot: Slot, parts: Masks | None) -> None:
        for i, (key, _) in enumerate(slot.codecs.action.leaves):
            target, part = self._targets.get(key), parts[i] if parts else None
            if target is None:
                continue
            target.array[row] = True if part is None else part
            is_checked = self._writer.findings is not None and slot.acts
            if is_checked and part is not None and not self._leaves_a_choice(key, part):
                problem = "nothing is legal for an agent who must act, so any action is taken"
                self._writer.note(slot, target.key, problem, Code.MASK, is_fault=False)

    def _leaves_a_choice(self, key: Key, mask: np.ndarray) -> bool:
        starts = self._starts[key]
        if len(starts) == mask.ndim == 1:
            return bool(np.count_nonzero(mask))
        return not mask.size or bool(np.logical_or.reduceat(mask, starts, -1).all())

    def _unwrapped(self, slot: Slot, observation: Any) -> Any:
        inner = self._entry(slot, observation, "observation")
        if inner is not MISSING and observation.keys() != {"observation", *_MASK}:
            for extra in observation.keys() - {"observation", *_MASK}:
                problem = "undeclared: add this key to the observation space, or leave it out"
                self._writer.refuse(slot, ("observation", str(extra)), problem, Code.UNDECLARED)
        return inner

    def _entry(self, slot: Slot, observation: Any, name: str) -> Any:
        value = lookup(observation, (name,))
        if value is MISSING:
            problem = f"expected a dict with this key, found it missing in {describe(observation)}"
            self._writer.refuse(slot, (name,), problem, Code.MISSING)
        return value


def refuse_undeclared_mask(writer: ValueWriter, slot: Slot, source: str) -> None:
    """Refuses a mask for an agent who has no columns for one."""
    cure = "the first reset gave none: give some agent an 'action_mask' there; None will do"
    if not slot.codecs.takes_masks:
        cure = "the action has no options to mask: declare it in the observation space"
    writer.refuse(
        slot, _MASK, f"undeclared: found a mask in the {source}, but {cure}", Code.UNDECLARED
    )
