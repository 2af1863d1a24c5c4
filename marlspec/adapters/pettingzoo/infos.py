"""The entries of an agent's info dict as columns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from marlspec.data.arrays import TORCH_DTYPES, as_numbers, cast
from marlspec.data.errors import Key, SpecError
from marlspec.data.values import MISSING, describe, snapshot
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.specs.leaves.non_tensor import NonTensorSpec
from marlspec.specs.leaves.ranges import UnboundedContinuousTensorSpec, UnboundedDiscreteTensorSpec
from marlspec.specs.mapping import SpecMapping

OTHER: Key = ("other",)


def info_specs(info: Any, first: Mapping[Any, Any], agents: list[Any]) -> list[Any]:
    """The info spec of each agent, or `None`s if infos are dropped."""
    if info is None or info is False:
        return [None] * len(agents)
    if isinstance(info, SpecMapping) and info.shape == (len(agents),):
        return list(info.unbind(0))
    if isinstance(info, Mapping) or (isinstance(info, CompositeSpec) and not info.shape):
        return [CompositeSpec(info)] * len(agents)
    if info is not True:
        raise SpecError(
            f"expected None, True or one agent's composite spec as info, found {describe(info)}"
        )
    # Agents share their entries, so that those who join later have them and like agents stay alike.
    own = {agent: dict(_numbers(given, ())) for agent, given in first.items()}
    shared: dict[Key, Any] = {}
    for leaves in own.values():
        for key, leaf in leaves.items():
            if key not in shared or (
                leaf.shape == shared[key].shape and leaf.dtype.is_floating_point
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
        return CompositeSpec(shared | odd | {OTHER: NonTensorSpec(())})

    return [spec(agent) for agent in agents]


def lookup(info: Any, key: Key) -> Any:
    for name in key:
        info = info.get(name, MISSING) if isinstance(info, Mapping) else MISSING
    return info


def held_exactly(value: Any, array: np.ndarray) -> bool:
    """Whether a row of `array` can take `value` without changing it."""
    numbers = None if value is MISSING else as_numbers(value)
    if numbers is None or numbers.shape != array.shape[1:]:
        return False
    return cast(numbers, array.dtype)[1] is None


def remainder(info: Any, taken: set[Key], above: Key = ()) -> dict[Any, Any]:
    """A copy of `info` without the entries that have columns of their own."""
    rest = {}
    for name, value in info.items() if isinstance(info, Mapping) else ():
        key = (*above, name)
        if isinstance(value, Mapping) and any(other[: len(key)] == key != other for other in taken):
            if inner := remainder(value, taken, key):
                rest[name] = inner
        elif key not in taken:
            rest[name] = snapshot(value)
    return rest


def _numbers(info: Any, above: Key) -> Iterator[tuple[Key, Any]]:
    for name, value in info.items() if isinstance(info, Mapping) else ():
        key = (*above, name)
        if not isinstance(name, str) or key in (OTHER, ("action_mask",)):
            continue
        if isinstance(value, Mapping):
            yield from _numbers(value, key)
        elif (array := as_numbers(value)) is not None and array.size:
            yield key, _leaf_for(array, typed=hasattr(value, "dtype"))


def _leaf_for(array: np.ndarray, typed: bool) -> Any:
    """Python's floats aren't `typed`, and get torch's default dtype."""
    dtype = TORCH_DTYPES.get(array.dtype, torch.float64)
    if dtype is torch.bool:
        return DiscreteTensorSpec(2, array.shape, dtype=dtype)
    if dtype.is_floating_point:
        return UnboundedContinuousTensorSpec(array.shape, dtype=dtype if typed else None)
    return UnboundedDiscreteTensorSpec(array.shape, dtype=dtype)
