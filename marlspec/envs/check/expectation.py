"""Comparing one result of an env with its specs, agent by agent."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.errors import Code, Index, Place, SpecError, Violation
from marlspec.data.teams import members_of
from marlspec.data.values import MISSING
from marlspec.envs.base import EnvBase
from marlspec.envs.findings import Finding, about_agent
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import (
    as_stack,
    entries_in,
    layout_of,
    merged,
    take,
    violations_of,
    with_entries,
)


class Expectation:
    """The data that an env should give at a reset, or at a step."""

    def __init__(self, env: EnvBase, *roles: str) -> None:
        self._env = env
        self._required = merged(env._specs[role] for role in roles)
        self._allowed = merged(env._specs[role] for role in (*roles, "state"))
        self._by_env: dict[Index, tuple[TensorSpec, TensorSpec]] = {}

    def findings(self, data: TensorDictBase, restarted: Tensor | None = None) -> list[Finding]:
        """After a partial reset, only the `restarted` envs count, and keys may be left over."""
        undeclared = restarted is None
        if not self._violations(data, self._required, self._allowed, undeclared):
            return list(_broken_graphs(self._env, data))
        found = []
        for index in np.ndindex(*self._env.batch_size):
            if restarted is not None and not restarted[index]:
                continue
            part = data[index] if index else data
            for violation in self._violations(part, *self._specs_of(index), undeclared):
                if not self._is_excused(violation, part):
                    found.append(self._named(violation, index).in_env(index))
        return found or list(_broken_graphs(self._env, data))

    def _violations(
        self, data: TensorDictBase, required: TensorSpec, allowed: TensorSpec, undeclared: bool
    ) -> list[Violation]:
        strays: list[Place] = []
        # Whatever keeps the data from being split is a violation already.
        with suppress(SpecError):
            layout_of(allowed).split(data, wanted=None if undeclared else (), strays=strays)
        problem = "undeclared: no spec has this key"
        places = [(at, i) for at in strays if undeclared for i in range(len(at.members))]
        return violations_of(required, data) + [
            at.violation(i, problem, Code.UNDECLARED) for at, i in places
        ]

    def _specs_of(self, index: Index) -> tuple[TensorSpec, TensorSpec]:
        """One env's specs, with lazy groups, so that violations say which agent they are about."""
        if index not in self._by_env:
            pair = [self._required, self._allowed]
            for position in index:
                pair = [take(spec, 0, position) for spec in pair]
            pair = [_with_lazy_groups(spec, self._env.groups) for spec in pair]
            self._by_env[index] = pair[0], pair[1]
        return self._by_env[index]

    def _is_excused(self, violation: Violation, data: TensorDictBase) -> bool:
        """Whether it is about the zeros that an unobserved agent holds."""
        key, index = violation.key, violation.index
        if not index or key[1:2] not in (("observation",), ("info",)):
            return False
        observed = data[key[0]].select("observed", strict=False)[index[0]].get("observed", None)
        about_form = violation.code in (Code.SHAPE, Code.DTYPE)
        return observed is not None and not observed.any() and not about_form

    def _named(self, violation: Violation, env: Index) -> Finding:
        key, index = violation.key, violation.index
        in_group = key and index and key[0] in self._env.groups
        agent = self._env._agent_at(key[0], index[0], env) if in_group else MISSING
        return Finding(key, violation.problem, agent, index, violation.code)


def _broken_graphs(env: EnvBase, data: TensorDictBase) -> Iterator[Finding]:
    """The links that don't fit their graph's nodes and edges, in data that fits its specs."""
    schema = env._schema
    for i in schema.playing("observation"):
        kind, (key, leaf, _) = schema.kind_of[i], schema.columns[i]
        if key[-1] != "edge_links" or leaf.shape != (*env.batch_size, -1, 2):
            continue
        nodes, edges = schema.beside(i, "nodes"), schema.beside(i, "edges")
        if nodes is None or edges is None:
            continue
        columns = nodes, edges, i
        values = schema.values(schema.form.split(data), columns)
        for row, graph in enumerate(zip(*(members_of(values[j]) for j in columns))):
            for where in np.ndindex(*env.batch_size):
                if problem := _graph_problem(*(part[where] if where else part for part in graph)):
                    yield about_agent(env, kind, row, where, key, problem)


def _graph_problem(nodes: Tensor, edges: Tensor, links: Tensor) -> str | None:
    if len(links) != len(edges):
        return f"expected as many links as edges, {len(edges)}, found {len(links)}"
    strays = links[(links < 0) | (links >= len(nodes))]
    if len(strays):
        return f"expected links among the {len(nodes)} nodes, found one to node {int(strays[0])}"
    return None


def _with_lazy_groups(spec: Any, groups: Collection[str]) -> Any:
    if not isinstance(spec, CompositeSpec):
        return spec
    entries = dict(entries_in(spec))
    for name, entry in entries.items():
        if name in groups and isinstance(entry, CompositeSpec) and entry.ndim:
            entries[name] = as_stack(entry, 0)
    return with_entries(spec, entries)
