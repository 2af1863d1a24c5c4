"""Which callable serves which agents of an env."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from marlspec.data.errors import Code, Key, SpecError, show_id, show_key, show_some
from marlspec.data.kinds import sorted_by
from marlspec.data.ragged import as_lists, dynamic_dims
from marlspec.data.shapes import Shape
from marlspec.data.values import describe, whole_shape
from marlspec.envs.agents import unique_names
from marlspec.envs.findings import Finding
from marlspec.envs.kinds import Kind
from marlspec.envs.schema import Schema

AgentPolicy: TypeAlias = Callable[[Any], Any]
"""From the rows of the agents that act to their action, or to a mapping of entries."""
Policies: TypeAlias = Mapping[Any, AgentPolicy | None]


class RowForm(NamedTuple):
    """One agent's row of an entry.

    Attributes:
        shape: It has -1 in the dynamic dims of a list.
        dtype: `None` for non-tensor actions.
        batch_ndim: How many dims of `shape` lie in front of a list.
    """

    shape: Shape
    dtype: Any
    device: torch.device
    batch_ndim: int = 0

    @classmethod
    def of(cls, values: Tensor) -> "RowForm":
        shape = tuple(whole_shape(values)[1:])
        return cls(shape, values.dtype, values.device, values.ndim - 1 if -1 in shape else 0)

    def holds(self, values: Tensor) -> bool:
        """Whether these are rows of just this form."""
        is_alike = values.dtype is self.dtype and values.device == self.device
        return is_alike and whole_shape(values)[1:] == self.shape

    def zeros(self, count: int, device: torch.device) -> Tensor:
        """So many rows of zeros, or of empty lists."""
        sizes = [max(size, 0) for size in self.shape]
        rows = torch.zeros(count, *sizes, dtype=self.dtype, device=device)
        if -1 not in self.shape:
            return rows
        return as_lists(rows, 1 + self.batch_ndim, dynamic_dims(self.shape[self.batch_ndim :]))


@dataclass(eq=False)
class Assignment:
    """A callable, or `None` for random actions, and the agents of one kind that it serves.

    Keys here are an agent's own, without the group.

    Attributes:
        members: Where its agents lie within the kind.
        position: That of its first agent, whom messages name.
    """

    policy: AgentPolicy | None
    kind: Kind
    members: Sequence[int]
    position: int
    agent: Hashable

    @cached_property
    def actions(self) -> dict[Key, RowForm]:
        schema, forms = self.kind.schema, {}
        for key, i in self.kind.columns.items():
            if i in schema.actions:
                leaf = schema.columns[i].leaf
                batch_ndim = schema.layout.batch_ndims[i] if leaf.is_dynamic else 0
                forms[key] = RowForm(tuple(leaf.shape), leaf.dtype, leaf.device, batch_ndim)
        return forms

    @cached_property
    def given(self) -> frozenset[Key]:
        """What the env gives the group, such as observations and flags."""
        schema = self.kind.schema
        keys = (schema.columns[i].key for i in schema.at_reset)
        return frozenset(key[1:] for key in keys if key[:1] == self.kind.path)

    @cached_property
    def action_name(self) -> str | None:
        """The entry that "the action" is, if that is plain."""
        names = {key[0] for key in self.actions}
        if "action" in names:
            return "action"
        return names.pop() if len(names) == 1 else None

    def error(self, key: Key, problem: str, code: Code) -> SpecError:
        finding = Finding((*self.kind.path, *key), problem, self.agent, (self.position,), code)
        return finding.error("the policy of ")


def assign(schema: Schema, policies: Policies) -> dict[Kind, list[Assignment]]:
    """Who is served by which callable, for each kind of agent in an unbatched schema.

    Raises:
        KeyError: If a key of `policies` is unknown, or an agent has no policy.
    """
    for key in schema.keys["action"]:
        if key[0] not in schema.groups or key[0] not in schema.form.groups:
            raise SpecError(f"key {show_key(key)}: expected an agent's action, found no group")
    ids = unique_names(schema.groups)
    kinds = [k for k in schema.kinds if k.group and k.positions and k.outer is schema.kinds[0]]
    kinds.sort(key=lambda kind: list(ids).index(kind.path[0]))
    names = {kind: kind.name for kind in kinds if kind.name is not None}
    if not names and len(ids) == 1:
        names = {kind: f"kind_{kind.number}" for kind in kinds}
    _check_keys(policies, ids, list(names.values()))

    assignments, unserved = {}, []
    for kind in kinds:
        wider = [key for key in (names.get(kind), kind.group) if key and key in policies]
        agents = [ids[kind.path[0]][position] for position in kind.positions]
        if not wider and (left := [agent for agent in agents if agent not in policies]):
            unserved += left
            continue
        own = [policies[agent if agent in policies else wider[0]] for agent in agents]
        assignments[kind] = _by_callable(kind, own, agents)
    if unserved:
        raise KeyError(
            f"expected a policy for each agent, found none for {show_some(unserved)}: "
            "give a callable, or None for random actions"
        )
    return assignments


def _check_keys(policies: Policies, ids: dict[str, list[Hashable]], kinds: list[str]) -> None:
    agents = [agent for own in ids.values() for agent in own]
    known = {*agents, *ids, *kinds}
    for key, policy in policies.items():
        if key not in known:
            raise KeyError(
                f"expected an agent ({show_some(agents)}), a group ({show_some(list(ids))})"
                + (f" or a kind ({show_some(kinds)})" if kinds else "")
                + f" as a key of policies, found {show_id(key)}"
            )
        if policy is not None and not callable(policy):
            raise TypeError(
                f"expected a callable or None as the policy of {show_id(key)}, "
                f"found {describe(policy)}"
            )


def _by_callable(
    kind: Kind, policies: list[AgentPolicy | None], ids: Sequence[Hashable]
) -> list[Assignment]:
    # Each reading of `net.act` makes a new method, which equals the others.
    labels = [policy if inspect.ismethod(policy) else id(policy) for policy in policies]
    assignments = []
    for members in sorted_by(labels).members:
        first = members[0]
        own = Assignment(policies[first], kind, members, kind.positions[first], ids[first])
        assignments.append(own)
    return assignments
