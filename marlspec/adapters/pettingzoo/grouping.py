"""Sorting agents into groups."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from marlspec.data.errors import SpecError, show_id
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import signature_of

_ROOT_KEYS = ("next", "done", "terminated", "truncated", "state", "reward", "action", "_reset")


def assign(groups: Any, specs: Mapping[Hashable, CompositeSpec]) -> dict[str, list[Hashable]]:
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
                known = ", ".join(map(show_id, list(specs)[:10])) + ", ..." * (len(specs) > 10)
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
