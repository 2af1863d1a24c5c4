"""Which callable serves which agents of an env."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from marlspec.data.errors import Code, Key, SpecError, show_id, show_key, show_some
from marlspec.data.kinds import Kinds, kinds_of
from marlspec.data.values import describe
from marlspec.envs.base import EnvBase
from marlspec.envs.findings import Finding
from marlspec.envs.interface import agent_names, schema_of
from marlspec.specs.interface import representatives_of
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.mapping import leaves_of

AgentPolicy: TypeAlias = Callable[[Any], Any]
"""From the rows of the agents that act to their action, or to a mapping of entries."""


class Squad(NamedTuple):
    """The agents of one kind that share a callable, or that act at random."""

    policy: AgentPolicy | None
    chosen: Tensor | None
    """A bool for each agent of the kind; `None` for all of them."""
    group: str
    position: int
    """That of its first agent, whom messages name."""
    agent: Hashable

    def error(self, key: Key, problem: str, code: Code) -> SpecError:
        finding = Finding((self.group, *key), problem, self.agent, (self.position,), code)
        return finding.error("the policy of ")


@dataclass(eq=False)
class ServedKind:
    """One kind of one group. Keys here are an agent's own, without the group."""

    number: int
    count: int
    squads: list[Squad]
    actions: dict[Key, Leaf]
    given: frozenset[Key]
    """What the env gives, such as observations and flags."""

    @cached_property
    def action_name(self) -> str | None:
        """The entry that "the action" is, if that is plain."""
        names = {key[0] for key in self.actions}
        return "action" if "action" in names else names.pop() if len(names) == 1 else None


class Group(NamedTuple):
    name: str
    sorting: Kinds
    kinds: list[ServedKind]


class Lineup:
    """The squads of each kind of each group, for the env's specs as they are now."""

    def __init__(self, env: EnvBase, policies: Mapping[Any, AgentPolicy | None]) -> None:
        self.schema = schema_of(env)
        for key in self.schema.keys["action"]:
            if key[0] not in env.groups:
                raise SpecError(f"key {show_key(key)}: expected an agent's action, found no group")
        names = agent_names(env)
        specs = {group: env.agent_spec(group) for group in names}
        kind_names = [f"kind_{i}" for spec in specs.values() for i in range(len(spec.kinds))]
        kind_names = kind_names if len(names) == 1 else []
        _check_keys(policies, names, kind_names)

        self.groups: list[Group] = []
        unserved: list[Hashable] = []
        for group, spec in specs.items():
            sorting, kinds = kinds_of(tuple(map(tuple, spec.kinds))), []
            given = self._keys_in(group, "observation", "state", "done")
            action_keys = self._keys_in(group, "action")
            for i, (members, model) in enumerate(zip(sorting.members, representatives_of(spec))):
                wider = [key for key in (*kind_names[i : i + 1], group) if key in policies]
                agents = [names[group][position] for position in members]
                if not wider and (left := [agent for agent in agents if agent not in policies]):
                    unserved += left
                    continue
                own = [policies[agent if agent in policies else wider[0]] for agent in agents]
                actions = {key: leaf for key, leaf in leaves_of(model) if key in action_keys}
                squads = _squads(own, group, members, agents)
                _check_actions(squads, actions)
                kinds.append(ServedKind(i, len(members), squads, actions, given))
            self.groups.append(Group(group, sorting, kinds))
        if unserved:
            raise KeyError(
                f"expected a policy for each agent, found none for {show_some(unserved)}: "
                "give a callable, or None for random actions"
            )
        self.policies = [s.policy for g in self.groups for kind in g.kinds for s in kind.squads]
        self.draws = any(policy is None for policy in self.policies)

    def _keys_in(self, group: str, *roles: str) -> frozenset[Key]:
        keys = (key for role in roles for key in self.schema.keys[role])
        return frozenset(key[1:] for key in keys if key[0] == group)


def _check_keys(
    policies: Mapping[Any, AgentPolicy | None], names: dict[str, list[Hashable]], kinds: list[str]
) -> None:
    agents = [agent for own in names.values() for agent in own]
    known = {*agents, *names, *kinds}
    for key, policy in policies.items():
        if key not in known:
            raise KeyError(
                f"expected an agent ({show_some(agents)}), a group ({show_some(list(names))})"
                + (f" or a kind ({show_some(kinds)})" if kinds else "")
                + f" as a key of policies, found {show_id(key)}"
            )
        if policy is not None and not callable(policy):
            raise TypeError(
                f"expected a callable or None as the policy of {show_id(key)}, "
                f"found {describe(policy)}"
            )


def _check_actions(squads: list[Squad], actions: dict[Key, Leaf]) -> None:
    for key, leaf in actions.items():
        for squad in squads:
            if leaf.is_dynamic and squad.policy is not None:
                problem = f"expected an action of a fixed shape, found {tuple(leaf.shape)}"
                raise squad.error(key, f"{problem}: only None can serve it", Code.SHAPE)


def _squads(
    policies: list[AgentPolicy | None], group: str, members: tuple[int, ...], agents: list[Hashable]
) -> list[Squad]:
    # Each reading of `net.act` makes a new method, which equals the others.
    labels = [policy if inspect.ismethod(policy) else id(policy) for policy in policies]
    squads = []
    for label in (distinct := dict.fromkeys(labels)):
        first = labels.index(label)
        with torch.inference_mode(False):
            chosen = torch.tensor([own == label for own in labels], device="cpu")
        only = chosen if len(distinct) > 1 else None
        squads.append(Squad(policies[first], only, group, members[first], agents[first]))
    return squads
