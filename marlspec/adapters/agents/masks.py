"""The action masks of the agents of one kind."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marlspec.adapters.agents.infos import lookup
from marlspec.adapters.agents.table import Slot
from marlspec.adapters.agents.value_writer import Target, ValueWriter
from marlspec.adapters.spaces import Misfit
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
                    parts = self._preferred(slot, self._parts(slot, seen), parts)
            if is_wrapped:
                values[i] = self._unwrapped(slot, observation)
            self._write(row, slot, parts)

    def _parts(self, slot: Slot, mask: Any) -> Any:
        codec = slot.codecs.action
        try:
            parts = codec.mask_parts(mask)
        except Misfit as misfit:
            self._writer.refuse(slot, (*_MASK, *misfit.key), misfit.problem, misfit.code)
            return None
        if not codec.is_plain:
            for key, what in codec.unheeded(mask):
                self._writer.warn(slot, (*_MASK, *key), f"ignored {what}", Code.UNDECLARED)
        return parts

    def _preferred(self, slot: Slot, seen: Any, told: Any) -> Any:
        if seen and told and not all(map(np.array_equal, seen, told)):
            problem = "ignored the mask in the infos, which differs from the observation's"
            self._writer.warn(slot, _MASK, problem, Code.VALUE)
        return seen

    def _write(self, row: int, slot: Slot, parts: Any) -> None:
        for i, (key, _) in enumerate(slot.codecs.action.leaves):
            target, part = self._targets.get(key), parts and parts[i]
            if target is None:
                continue
            target.array[row] = True if part is None else part
            if part is not None and slot.acts and not self._leaves_a_choice(key, part):
                problem = "ignored a mask with nothing legal for an agent who must act"
                self._writer.warn(slot, target.key, problem, Code.MASK)

    def _leaves_a_choice(self, key: Key, mask: np.ndarray) -> bool:
        starts = self._starts[key]
        if len(starts) == mask.ndim == 1:
            return bool(np.count_nonzero(mask))
        return not mask.size or bool(np.logical_or.reduceat(mask, starts, -1).all())

    def _unwrapped(self, slot: Slot, observation: Any) -> Any:
        inner = self._entry(slot, observation, "observation")
        if inner is not MISSING and observation.keys() != {"observation", *_MASK}:
            for extra in observation.keys() - {"observation", *_MASK}:
                key, problem = ("observation", str(extra)), "undeclared: no space has this key"
                self._writer.warn(slot, key, problem, Code.UNDECLARED, is_fault=True)
        return inner

    def _entry(self, slot: Slot, observation: Any, name: str) -> Any:
        value = lookup(observation, (name,))
        if value is MISSING:
            problem = f"expected a dict with this key, found it missing in {describe(observation)}"
            self._writer.refuse(slot, (name,), problem, Code.MISSING)
        return value


def warn_of_ignored_mask(writer: ValueWriter, slot: Slot, source: str) -> None:
    """Tells of a mask for an agent who has no columns for one."""
    if slot.codecs.takes_masks:
        problem = f"undeclared: ignored the masks in the {source}, as the first reset gave none"
    else:
        problem = f"ignored the masks in the {source}, as the action has no options to mask"
    writer.warn(slot, _MASK, problem, Code.UNDECLARED, is_fault=slot.codecs.takes_masks)
