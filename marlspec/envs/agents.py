"""The names of an env's agents, and of their kinds."""

from collections.abc import Hashable, Mapping, Sequence

from tensordict import TensorDictBase

from marlspec.data.errors import SpecError, show_id, show_some
from marlspec.data.group_stack import GroupStack
from marlspec.data.kinds import Kinds
from marlspec.data.values import describe, is_node

Groups = Mapping[str, Sequence[Hashable]]
KindNames = dict[str, dict[str, tuple[int, ...]]]
"""For each group, the positions of each named kind's agents, in the order of their first ones."""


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
        if type(team) is GroupStack:
            members = team.unbind(data.ndim)
        else:
            # An entry that is set in one of these couldn't reach the data.
            members = [member.lock_() for member in team.copy().unbind(data.ndim)]
        found.update(zip(names[group], members))
    return found


def kind_names(kinds: object, groups: Groups) -> KindNames:
    """What an env's `kinds` says. It is empty if that is `None`.

    Raises:
        SpecError: Unless `kinds` is a dict from names to lists of ids, each agent is of one kind,
            and each kind lies in one group.
    """
    if kinds is None:
        return {}
    if not isinstance(kinds, Mapping) or not all(map(_is_a_listing, kinds.items())):
        raise SpecError(
            f"expected env.kinds to be None or a dict from names to lists of ids, found {kinds!r}: "
            "give an attribute of your own another name"
        )
    places = {
        agent: (group, position)
        for group, ids in unique_names(groups).items()
        for position, agent in enumerate(ids)
    }
    if not kinds:
        raise SpecError("expected at least one kind, found an empty dict")
    kind_of: dict[Hashable, str] = {}
    for name, ids in kinds.items():
        for agent in ids:
            if agent not in places:
                known = show_some(list(places), 10)
                raise SpecError(f"kind {name!r}: no agent {show_id(agent)}; the agents are {known}")
            if agent in kind_of:
                both = f"{kind_of[agent]!r} and {name!r}"
                raise SpecError(f"agent {show_id(agent)}: expected one kind, found it in {both}")
            kind_of[agent] = name
        homes = list(dict.fromkeys(places[agent][0] for agent in ids))
        if len(homes) != 1:
            raise SpecError(
                f"kind {name!r}: expected agents of one group, found {show_some(ids) or 'none'}"
                + (f" in the groups {show_some(homes)}" if homes else "")
            )
    if unnamed := [agent for agent in places if agent not in kind_of]:
        raise SpecError(
            f"expected each agent in one of the kinds {show_some(list(kinds))}, "
            f"found {show_some(unnamed)} in none"
        )
    found: dict[str, dict[str, list[int]]] = {group: {} for group in groups}
    for agent, (group, position) in places.items():
        found[group].setdefault(kind_of[agent], []).append(position)
    return {
        group: {name: tuple(positions) for name, positions in own.items()}
        for group, own in found.items()
    }


def require_alike(
    names: Mapping[str, Sequence[int]], by_spec: Kinds, ids: Sequence[Hashable]
) -> None:
    """Raises unless the agents of each of a group's named kinds have equal specs."""
    for name, (first, *others) in names.items():
        if unlike := [ids[i] for i in others if by_spec.numbers[i] != by_spec.numbers[first]]:
            raise SpecError(
                f"kind {name!r}: expected agents with equal specs, found those of "
                f"{show_some(unlike)} unlike those of {show_id(ids[first])}"
            )


def _is_a_listing(item: tuple[object, object]) -> bool:
    name, ids = item
    if not (isinstance(name, str) and isinstance(ids, list | tuple)):
        return False
    return all(isinstance(agent, Hashable) for agent in ids)
