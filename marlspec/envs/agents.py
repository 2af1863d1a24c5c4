"""Telling the agents of all groups apart by name."""

from collections.abc import Hashable, Mapping, Sequence

from tensordict import TensorDictBase

from marlspec.data.errors import SpecError, show_some
from marlspec.data.values import describe, is_node

Groups = Mapping[str, Sequence[Hashable]]


def unique_names(groups: Groups) -> dict[str, list[Hashable]]:
    """Each group's ids; or, if any id comes twice, `"{group}_{id}"` for all."""
    ids = [agent for members in groups.values() for agent in members]
    if len(set(ids)) == len(ids):
        return {group: list(members) for group, members in groups.items()}
    return {group: [f"{group}_{agent}" for agent in members] for group, members in groups.items()}


def by_agent(groups: Groups, data: TensorDictBase) -> dict[Hashable, TensorDictBase]:
    """Each agent's part of the groups that `data` has."""
    if not is_node(data):
        raise TypeError(f"expected a tensordict, found {describe(data)}")
    teams = {group: team for group in groups if (team := data.get(group, None)) is not None}
    if not teams:
        known = show_some(list(groups), 20) or "none"
        raise KeyError(f"expected data with one of the env's groups, which are: {known}")
    names = unique_names(groups)
    found: dict[Hashable, TensorDictBase] = {}
    for group, team in teams.items():
        if not is_node(team) or team.batch_size[data.ndim :][:1] != (len(names[group]),):
            shape = (*data.batch_size, len(names[group]))
            raise SpecError(
                f"key {group!r}: expected a tensordict of batch size {shape}, "
                f"found {tuple(team.shape)}"
            )
        # A copy, so that the caller's group stays in its blocks.
        found.update(zip(names[group], team.copy().unbind(data.ndim)))
    return found
