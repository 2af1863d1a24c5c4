"""The transforms' share of an env's `state_dict`, which is what TorchRL's envs keep in theirs."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from marlspec.envs.base import EnvBase
from marlspec.envs.checkpoints import another_envs


def transform_states(env: EnvBase) -> list[Any]:
    """The state of each transform in and inside an env."""
    return [holder["transform"] for holder in _holders(env.state_dict())]


def load_transform_states(env: EnvBase, states: list[Any]) -> None:
    """Takes what `transform_states` gave, and leaves the env's generators and seeds."""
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
