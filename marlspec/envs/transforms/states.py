"""Loading a transform's state, so that one that doesn't fit changes nothing."""

from collections.abc import Callable
from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any

from torch import Tensor

from marlspec.data.errors import SpecError
from marlspec.envs.checkpoints import State

if TYPE_CHECKING:
    from marlspec.envs.transforms.base import Transform


def loader(transform: "Transform", state: State) -> Callable[[], None]:
    """Tries a state on a transform, leaves that as it was, and returns what loads the state."""
    before = snapshot(transform.state_dict())
    try:
        transform.load_state_dict(snapshot(state))
    except Exception as error:
        problem = str(error) if isinstance(error, SpecError) else repr(error)
        raise SpecError(f"{type(transform).__name__}: {problem}") from error
    finally:
        transform.load_state_dict(before)
    return lambda: transform.load_state_dict(snapshot(state))


def snapshot(state: Any) -> Any:
    """A deep copy without autograd graphs, which `deepcopy` refuses."""
    if isinstance(state, Tensor):
        return state.detach().clone()
    if type(state) in (list, tuple):
        return type(state)(map(snapshot, state))
    if not isinstance(state, dict):
        return deepcopy(state)
    result = copy(state)  # It keeps the versions that a module's state has as an attribute.
    for name, value in state.items():
        result[name] = snapshot(value)
    return result
