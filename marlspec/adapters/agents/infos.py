"""The entries of an agent's info dict as columns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from marlspec.adapters.agents.table import Slot
from marlspec.adapters.agents.value_writer import Target, ValueWriter, wider_info
from marlspec.data.arrays import NUMPY_DTYPES, TORCH_DTYPES, as_numbers, cast
from marlspec.data.errors import Code, Key, SpecError
from marlspec.data.values import MISSING, describe, snapshot
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.specs.leaves.non_tensor import NonTensorSpec
from marlspec.specs.leaves.ranges import UnboundedContinuousTensorSpec, UnboundedDiscreteTensorSpec
from marlspec.specs.mapping import SpecMapping, leaves_of

OTHER: Key = ("other",)


def flag_of(key: Key) -> Key:
    """The key of the bool that says whether an entry is there, as in Gymnasium's vectors."""
    return (*key[:-1], f"_{key[-1]}")


def is_flag(key: Key) -> bool:
    return key[-1].startswith("_")


def _with_flags(leaves: dict[Key, Leaf]) -> dict[Key, Leaf]:
    """One agent's entries, with a flag beside each."""
    flag = DiscreteTensorSpec(2, dtype=torch.bool)
    flags = {flag_of(key): flag for key in leaves if not is_flag(key)}
    if stray := [key for key in leaves if is_flag(key) and key not in flags]:
        raise SpecError(
            f"expected no name with a leading '_' in info, found {stray[0][-1]!r}: such names say "
            "whether an entry is there; with info=True, this one is kept in 'other'"
        )
    return leaves | flags


def info_specs(info: Any, first: Mapping[Any, Any], agents: list[Any]) -> list[Any]:
    """The info spec of each agent, or `None`s if infos are dropped."""
    if info is None or info is False:
        return [None] * len(agents)
    if isinstance(info, SpecMapping) and info.shape == (len(agents),):
        return [CompositeSpec(_with_flags(dict(leaves_of(own)))) for own in info.unbind(0)]
    if isinstance(info, Mapping) or (isinstance(info, CompositeSpec) and not info.shape):
        return [CompositeSpec(_with_flags(dict(leaves_of(CompositeSpec(info)))))] * len(agents)
    if info is not True:
        raise SpecError(
            f"expected None, True or one agent's composite spec as info, found {describe(info)}"
        )
    # Agents share their entries, so that those who join later have them and like agents stay alike.
    own = {agent: dict(_numbers(given, ())) for agent, given in first.items()}
    shared: dict[Key, Leaf] = {}
    for leaves in own.values():
        for key, leaf in leaves.items():
            if key not in shared or (
                leaf.shape == shared[key].shape and _precision(leaf) > _precision(shared[key])
            ):
                shared[key] = leaf
    for key in [key for key in shared if any(key[:n] in shared for n in range(1, len(key)))]:
        del shared[key]

    def spec(agent: Any) -> CompositeSpec:
        odd = {
            k: v
            for k, v in own.get(agent, {}).items()
            if k in shared and v.shape != shared[k].shape
        }
        return CompositeSpec(_with_flags(shared | odd) | {OTHER: NonTensorSpec(())})

    return [spec(agent) for agent in agents]


class InfoColumns:
    """Writes the infos of the agents of one kind.

    The column `OTHER` gets what the others don't hold, if `keeps_all`. That leaves out the action
    mask, if `has_masks`.
    """

    def __init__(
        self, targets: Sequence[Target], writer: ValueWriter, keeps_all: bool, has_masks: bool
    ) -> None:
        self._writer, self._has_masks = writer, has_masks
        self._targets = {target.key[1:]: target for target in targets}
        self._other = self._targets.pop(OTHER) if keeps_all else None
        self._entries = [
            (key, target, self._targets[flag_of(key)].array)
            for key, target in self._targets.items()
            if not is_flag(key)
        ]

    def take(self, slots: Sequence[Slot], infos: Mapping[Any, Any]) -> None:
        for target in self._targets.values():
            target.clear()
        for row, slot in enumerate(slots):
            info = infos.get(slot.agent)
            if info is not None and not isinstance(info, (dict, Mapping)):
                problem = f"expected a dict as an agent's info, found {describe(info)}"
                self._writer.refuse(slot, ("info",), problem, Code.TYPE)
            taken: set[Key] = {("action_mask",)} if self._has_masks else set()
            for key, target, is_there in self._entries:
                value = lookup(info, key)
                if value is not MISSING and self._write(target, row, slot, value):
                    is_there[row] = True
                    taken.add(key)
            if self._other is not None:
                self._other.array[row] = remainder(info, taken)

    def _write(self, target: Target, row: int, slot: Slot, value: Any) -> bool:
        """Writes an entry, unless it is for `OTHER`, as its column would change it."""
        if self._other is None:
            self._writer.store(target, [row], [value], [slot])
            return True
        numbers, dtype = as_numbers(value), target.array.dtype
        if numbers is None or numbers.shape != target.array.shape[1:]:
            return False
        result, changed = cast(numbers, dtype)
        if changed is not None and numbers.dtype.kind == "f":
            problem = f"expected values that {dtype} holds, as at the first reset, found {changed}"
            self._writer.refuse(
                slot, target.key, f"{problem}: {wider_info(target.key)}", Code.DTYPE
            )
        if changed is not None or _is_too_large(numbers, dtype):
            return False
        target.array[row] = result
        return True


def lookup(info: Any, key: Key) -> Any:
    for name in key:
        info = info.get(name, MISSING) if isinstance(info, (dict, Mapping)) else MISSING
    return info


def _is_too_large(numbers: np.ndarray, dtype: np.dtype[Any]) -> bool:
    """Whether floats lie where a narrower `dtype` skips integers, as float32 does past 2**24."""
    if not (numbers.dtype.kind == dtype.kind == "f" and numbers.itemsize > dtype.itemsize):
        return False
    sizes = np.abs(numbers)
    return bool(((sizes > 2.0 ** (np.finfo(dtype).nmant + 1)) & (sizes < np.inf)).any())


def copy_of(info: Any) -> Any:
    """A copy of each entry that can be copied."""
    return remainder(info, set()) if isinstance(info, Mapping) else info


def remainder(info: Any, taken: set[Key], above: Key = ()) -> dict[Any, Any]:
    """A copy of `info` without the entries that have columns of their own."""
    if not isinstance(info, Mapping):
        return {}
    rest = {}
    for name, value in info.items():
        key = (*above, name)
        if isinstance(value, Mapping) and any(other[: len(key)] == key != other for other in taken):
            if inner := remainder(value, taken, key):
                rest[name] = inner
        elif key not in taken:
            rest[name] = snapshot(value)
    return rest


def _numbers(info: Any, above: Key) -> Iterator[tuple[Key, Leaf]]:
    if not isinstance(info, Mapping):
        return
    for name, value in info.items():
        key = (*above, name)
        if not isinstance(name, str) or is_flag(key) or key in (OTHER, ("action_mask",)):
            continue
        if isinstance(value, Mapping):
            yield from _numbers(value, key)
        elif (array := as_numbers(value)) is not None and array.size:
            yield key, leaf_for(array, typed=hasattr(value, "dtype"))


def _precision(leaf: Leaf) -> int:
    """Floats rank above integers, and wide ones above narrow ones."""
    dtype = leaf.dtype
    return dtype.itemsize if dtype is not None and dtype.is_floating_point else 0


def leaf_for(array: np.ndarray, typed: bool) -> Leaf:
    """Python's floats aren't `typed`, and get torch's default dtype if they fit it."""
    dtype = TORCH_DTYPES.get(array.dtype, torch.float64)
    if dtype is torch.bool:
        return DiscreteTensorSpec(2, array.shape, dtype=dtype)
    if dtype.is_floating_point:
        default = torch.get_default_dtype()
        keeps_own = typed or _is_too_large(array, NUMPY_DTYPES[default])
        return UnboundedContinuousTensorSpec(array.shape, dtype=dtype if keeps_own else default)
    return UnboundedDiscreteTensorSpec(array.shape, dtype=dtype)
