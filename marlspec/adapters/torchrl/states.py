"""The transforms' share of an env's `state_dict`, which is what TorchRL's envs keep in theirs."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torchrl import envs as rl

from marlspec.envs.base import EnvBase
from marlspec.envs.checkpoints import another_envs


def keeping_states(bridged: Any) -> Any:
    """An env of the bridge, under `MarlspecStates` if its transforms have a state."""
    if is_empty(_transform_states(bridged.source)):
        return bridged
    return rl.TransformedEnv(bridged, MarlspecStates(bridged.source))


class MarlspecStates(rl.Transform):  # type: ignore[misc]
    """Changes no data, and has the states of our transforms as its own.

    TorchRL's collectors and transformed envs save their transforms' states, and not the env's.
    The generators stay out: it loads one env's state into each of its workers, which must differ.
    """

    def __init__(self, source: EnvBase) -> None:
        super().__init__()
        self._source = source

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}transforms"] = _transform_states(self._source)

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        given = state.pop(f"{prefix}transforms", None)
        if given is None:
            warn_of_missing_states("to_torchrl(env)")
        else:
            _load_transform_states(self._source, given)
        super()._load_from_state_dict(state, prefix, *arguments)


def _transform_states(env: EnvBase) -> list[Any]:
    """The state of each transform in and inside an env."""
    return [holder["transform"] for holder in _holders(env.state_dict())]


def _load_transform_states(env: EnvBase, states: list[Any]) -> None:
    """Takes what `_transform_states` gave, and leaves the env's generators and seeds."""
    whole = env.state_dict()
    holders = list(_holders(whole))
    if len(states) != len(holders):
        raise another_envs(f"expected {len(holders)} transformed envs, found {len(states)}")
    for holder, state in zip(holders, states):
        holder["transform"] = state
    env.load_state_dict(whole)


def is_empty(state: Any) -> bool:
    """Whether there is nothing but dicts and lists."""
    if isinstance(state, Mapping):
        return all(map(is_empty, state.values()))
    return isinstance(state, list) and all(map(is_empty, state))


def warn_of_missing_states(source: str) -> None:
    """For a state of an earlier release, which must open although it has none."""
    warnings.warn(
        f"the state has nothing for the transforms inside {source}, so they stay as they are, "
        "with any statistics: take the state from that env's own state_dict()",
        stacklevel=3,
    )


def _holders(state: Any) -> Iterator[dict[str, Any]]:
    """Each dict in a state that has a transform's."""
    if isinstance(state, dict):
        if "transform" in state:
            yield state
        state = [value for name, value in state.items() if name != "transform"]
    if isinstance(state, list):
        for value in state:
            yield from _holders(value)
