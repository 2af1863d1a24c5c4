"""Sorting agents into groups and named kinds."""

import inspect
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from marlspec.data.errors import SpecError, show_id, show_some
from marlspec.data.kinds import kinds_of
from marlspec.data.values import MISSING
from marlspec.envs.agents import kind_names, require_alike
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import signature_of

_ROOT_KEYS = ("next", "done", "terminated", "truncated", "state", "reward", "action", "_reset")


Listing = dict[str, list[Hashable]]
Rule = str | Mapping[str, Sequence[Hashable]]

NOT_GIVEN: Any = MISSING
"""The default of `kinds` and the like, as a factory with that parameter gets even a `None`."""


def sort_agents(
    groups: Rule, kinds: Rule | None, specs: Mapping[Hashable, CompositeSpec]
) -> tuple[Listing, Listing | None]:
    """An env's `groups` and `kinds`, from an adapter's arguments and each agent's whole spec."""
    if kinds is None:
        return assign(groups, specs), None
    named = _named_kinds(kinds, specs)
    grouped = assign(named if groups == "kind" else groups, specs)
    for group, names in kind_names(named, grouped).items():
        by_spec: dict[Hashable, list[int]] = {}
        for position, agent in enumerate(grouped[group]):
            by_spec.setdefault(signature_of(specs[agent]), []).append(position)
        require_alike(names, kinds_of(tuple(map(tuple, by_spec.values()))), grouped[group])
    return grouped, named


def route_kinds(
    kinds: Any, makers: Iterable[Any], arguments: dict[str, Any]
) -> tuple[Rule | None, dict[str, Any]]:
    """The adapter's `kinds`, and the env's arguments: only one of the two gets the value."""
    if kinds is NOT_GIVEN:
        return None, arguments
    if is_for_the_env("kinds", makers, could_be_ours=kinds is None or _is_a_rule(kinds)):
        return None, {**arguments, "kinds": kinds}
    return kinds, arguments


def is_for_the_env(name: str, makers: Iterable[Any], *, could_be_ours: bool) -> bool:
    """Whether an argument that the adapter also knows is the env's.

    `makers` are the callables that the arguments pass through, outermost first. It is theirs if
    one has such a parameter, or if all take any keyword and the value can't be the adapter's.
    """
    parameters = [parameters_of(maker) for maker in makers]
    is_open = bool(parameters) and all(
        any(each.kind is each.VAR_KEYWORD for each in own.values()) for own in parameters
    )
    return any(name in own for own in parameters) or (is_open and not could_be_ours)


def parameters_of(maker: Any) -> Mapping[str, inspect.Parameter]:
    """A callable's parameters by name; none if it doesn't tell."""
    try:
        return inspect.signature(maker).parameters
    except (TypeError, ValueError):
        return {}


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
    if not (found := kind_names(listed, {"agents": agents})):
        raise SpecError(f"expected kinds of the agents {show_some(agents, 10)}, found {listed!r}")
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
