"""Sorting agents into groups and named kinds."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from marlspec.data.errors import SpecError, show_id, show_some
from marlspec.data.kinds import sorted_by
from marlspec.envs.agents import kind_names, require_alike
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import signature_of

_ROOT_KEYS = ("next", "done", "terminated", "truncated", "state", "reward", "action", "_reset")


Listing = dict[str, list[Hashable]]
Rule = str | Mapping[str, Sequence[Hashable]]


def sort_agents(
    groups: Rule, kinds: Rule | None, specs: Mapping[Hashable, CompositeSpec]
) -> tuple[Listing, Listing | None]:
    """An env's `groups` and `kinds`, from an adapter's arguments and each agent's whole spec."""
    if kinds is None:
        return assign(groups, specs), None
    named = _named_kinds(kinds, specs)
    grouped = assign(named if groups == "kind" else groups, specs)
    for group, names in kind_names(named, grouped).items():
        by_spec = sorted_by(signature_of(specs[agent]) for agent in grouped[group])
        require_alike(names, by_spec, grouped[group])
    return grouped, named


def _is_a_rule(kinds: object) -> bool:
    if not isinstance(kinds, Mapping):
        return isinstance(kinds, str) and kinds == "name"
    return all(
        isinstance(name, str) and isinstance(ids, Iterable) and not isinstance(ids, str)
        for name, ids in kinds.items()
    )


def _named_kinds(kinds: Rule, specs: Mapping[Hashable, CompositeSpec]) -> Listing:
    """The ids of each kind. Kinds and ids are in the order of `specs`."""
    if not _is_a_rule(kinds):
        raise SpecError(f"expected kinds of 'name' or a dict from name to ids, found {kinds!r}")
    agents = list(specs)
    if isinstance(kinds, str):
        named: Listing = {}
        for agent, name in _derived(kinds, specs).items():
            named.setdefault(name, []).append(agent)
        return named
    listed = {name: list(ids) for name, ids in kinds.items()}
    found = kind_names(listed, {"agents": agents})
    return {name: [agents[i] for i in positions] for name, positions in found["agents"].items()}


def assign(groups: Rule, specs: Mapping[Hashable, CompositeSpec]) -> Listing:
    """The ids of each group, in the order of `specs`, which has each agent's whole spec."""
    if isinstance(groups, Mapping):
        names = _listed(groups, specs)
        result: dict[str, list[Hashable]] = {name: [] for name in groups}
    else:
        names, result = _derived(groups, specs), {}
    for agent in specs:
        result.setdefault(names[agent], []).append(agent)
    for name, ids in result.items():
        if not isinstance(name, str) or name in _ROOT_KEYS:
            raise SpecError(
                f"can't name a group {name!r}: expected a string other than the root keys "
                + ", ".join(_ROOT_KEYS)
            )
        if not ids:
            raise SpecError(f"group {name!r} has no agents")
    return result


def _derived(rule: Any, specs: Mapping[Hashable, CompositeSpec]) -> dict[Hashable, str]:
    if rule == "all":
        return dict.fromkeys(specs, "agents")
    if rule == "kind":
        kinds: dict[Hashable, str] = {}
        return {
            a: kinds.setdefault(signature_of(s), f"kind_{len(kinds)}") for a, s in specs.items()
        }
    if rule == "name":
        return {agent: re.sub(r"[_\- ]?\d+$", "", str(agent)) or "agents" for agent in specs}
    if rule == "agent":
        name, count = Counter(map(str, specs)).most_common(1)[0]
        if count > 1:
            raise SpecError(f"{count} agents would share the group {name!r}: pass groups as a dict")
        return {agent: str(agent) for agent in specs}
    raise SpecError(f"expected groups of 'all', 'kind', 'name', 'agent' or a dict, found {rule!r}")


def _listed(groups: Mapping[Any, Any], specs: Mapping[Hashable, Any]) -> dict[Hashable, str]:
    names: dict[Hashable, str] = {}
    for name, ids in groups.items():
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise SpecError(f"group {name!r}: expected a list of ids, found {ids!r}")
        for agent in ids:
            if agent not in specs:
                known = show_some(list(specs), 10)
                raise SpecError(
                    f"group {name!r}: no agent {show_id(agent)}; the agents are {known}"
                )
            if names.get(agent) == name:
                raise SpecError(f"agent {show_id(agent)} is listed twice in group {name!r}")
            if agent in names:
                raise SpecError(
                    f"agent {show_id(agent)} is in two groups: {names[agent]!r} and {name!r}"
                )
            names[agent] = name
    for agent in specs:
        if agent not in names:
            raise SpecError(f"agent {show_id(agent)} is in no group")
    return names
