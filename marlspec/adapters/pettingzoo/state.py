"""The space of an env's `state()`."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space, spaces

from marlspec.adapters.pettingzoo.infos import leaf_for
from marlspec.adapters.spaces import space_from_spec
from marlspec.adapters.spaces.to_space import AnyObject
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import SpecError


def state_space_of(env: Any) -> Any:
    """The `state_space` of an env that has been reset, or else one for states like its first."""
    if (declared := getattr(env, "state_space", None)) is not None:
        return declared
    problem = f"state=True needs a state() method that gives the state, and {env} has none"
    try:
        first = env.state()
    # Behind a wrapper, a `state` that is missing or is no method shows only in the call.
    except (NotImplementedError, AttributeError, TypeError) as error:
        detail = f" that works: {error}" if str(error) else ""
        raise SpecError(problem + detail) from error
    if first is None:
        raise SpecError(f"{problem}: it returned None after the env's reset()")
    return _space_like(first)


def _space_like(value: Any) -> Space[Any]:
    """A space with the value's structure, shapes and dtypes, and no bounds."""
    if isinstance(value, Mapping):
        return spaces.Dict([(key, _space_like(part)) for key, part in value.items()])
    array = as_numbers(value)
    has_arrays = isinstance(value, tuple) and any(getattr(part, "ndim", 0) for part in value)
    if array is not None and not has_arrays:
        if array.dtype == bool:
            return spaces.Box(0, 1, array.shape, bool)
        return space_from_spec(leaf_for(array, typed=hasattr(value, "dtype")))
    if isinstance(value, tuple | list):
        return spaces.Tuple(map(_space_like, value))
    return AnyObject()
