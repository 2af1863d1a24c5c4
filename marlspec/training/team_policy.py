"""One policy for an env, from a callable for each agent, kind or group."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from marlspec.data.block_stack import tensordict_of
from marlspec.data.blocks import Block, regroup
from marlspec.data.errors import Key, SpecError
from marlspec.data.overlay import merge
from marlspec.data.teams import dense_form, join_team
from marlspec.data.values import describe, is_lazy, is_node, payload, wrap_objects
from marlspec.envs.base import EnvBase
from marlspec.envs.interface import schema_of
from marlspec.envs.lives import widened
from marlspec.training import rows
from marlspec.training.agents import Agents, with_agent_dim
from marlspec.training.lineup import AgentPolicy, Group, Lineup, ServedKind, Squad
from marlspec.training.lives import Side
from marlspec.training.outputs import Output, RowForm, in_form, read_output

Forms = dict[Key, RowForm]


class TeamPolicy(nn.Module):
    """A policy that lets each agent act by a callable of its own, its kind's or its group's.

    A callable is called once for each kind that it serves, with a tensordict of batch size
    `(k,)`: a copy of the row of each of its agents that acts now, by env and then by agent. `k`
    may be 0. It returns the action, or a mapping of entries to write, such as `"action"`,
    `"log_prob"` and `("next", "hidden")`. Agents that get no value for an entry hold zeros there,
    except under `"next"` and in the env's own entries, where they keep what they had.

    Args:
        env: The env to act in. A copy of the policy shares it.
        policies: From an agent's id, a group's name or, in an env with one group, a kind's name
            (`"kind_0"`), to a callable, or to `None` for random legal actions. An id wins over a
            kind, and a kind over a group. If groups share an id, it is `"{group}_{id}"`.

    Attributes:
        networks: The modules among the callables, and those whose methods are, each once.

    Raises:
        KeyError: If a key is unknown, or an agent has no policy.

    >>> from marlspec import from_pettingzoo
    >>> env = from_pettingzoo("classic/tictactoe-v3")
    >>> def first_free(rows):
    ...     return rows["action_mask"].int().argmax(-1)
    >>> policy = TeamPolicy(env, {"player_1": first_free, "player_2": None})
    >>> env.rollout(1, policy)["agents", "action"]
    tensor([[0, 0]])
    """

    def __init__(self, env: EnvBase, policies: Mapping[Any, AgentPolicy | None]) -> None:
        super().__init__()
        if not isinstance(env, EnvBase):
            raise TypeError(f"expected an env, found {describe(env)}")
        if not isinstance(policies, Mapping | nn.ModuleDict):
            raise TypeError(
                f"expected a mapping such as {{'agents': policy}}, found {describe(policies)}"
            )
        self._shared, self._policies = _Shared(env), dict(policies.items())
        self._lineup = Lineup(env, self._policies)
        self._forms: dict[ServedKind, Forms] = {}
        # In the agents' order, so that a saved state doesn't depend on the order of the mapping.
        given = [*self._lineup.policies, *self._policies.values()]
        owners = [getattr(policy, "__self__", policy) for policy in given]
        self.networks = nn.ModuleList(
            {id(m): m for m in owners if isinstance(m, nn.Module)}.values()
        )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Writes the actions and other entries of all agents into `tensordict`, and returns it.

        Raises:
            SpecError: If a callable's output lacks an action or has a wrong shape. Nothing is
                written then.
        """
        if not is_node(tensordict):
            raise TypeError(f"expected a tensordict, found {describe(tensordict)}")
        env = self._shared.env
        if schema_of(env) is not self._lineup.schema:
            self._lineup, self._forms = Lineup(env, self._policies), {}
        lineup = self._lineup
        if lineup.draws and tensordict.batch_size != env.batch_size:
            raise SpecError(
                f"expected data of the env's batch size {tuple(env.batch_size)} to draw random "
                f"actions for, found {describe(tensordict)}"
            )

        steps: list[list[_Step]] = []
        for group in lineup.groups:
            side = Side(_agents(tensordict, group), tensordict)
            steps.append([_Step(side, kind, self._forms.get(kind, {})) for kind in group.kinds])

        # Nothing is refused from here on.
        self._forms.update((step.kind, step.forms) for own in steps for step in own)
        if lineup.draws and (drawn := env.rand_action(tensordict)) is not tensordict:
            tensordict = merge(tensordict, drawn)
        everywhere = _shared_forms([step for own in steps for step in own], following=False)
        now, then = {}, {}
        for group, own in zip(lineup.groups, steps):
            others = everywhere | _shared_forms(own, following=True)
            agents = _agents(tensordict, group) if lineup.draws else own[0].agents
            blocks = [step.block(others, agents) for step in own]
            lazy = group.name in lineup.schema.lazy_groups or is_lazy(tensordict.get(group.name))
            if any("next" in block.entries for block in blocks):
                following = [block.entries.pop("next", block.like({})) for block in blocks]
                then[group.name] = _team(following, group, lazy)
            now[group.name] = _team(blocks, group, lazy)
        form = tensordict.batch_size, tensordict.device
        if then:
            now["next"] = tensordict_of(then, *form)
        result: TensorDictBase = merge(tensordict, tensordict_of(now, *form))
        return result


class _Shared:
    """Holds the env, which a deep copy of the policy must not copy."""

    def __init__(self, env: EnvBase) -> None:
        self.env = env

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class _Step:
    """One kind in one step: it calls the callables, and checks what they return.

    Rows are numbered by agent and then by env, as they lie in a block.

    Attributes:
        forms: The form of each entry, other than actions, that its callables have ever written.
    """

    def __init__(self, side: Side, kind: ServedKind, forms: Forms) -> None:
        self.kind, self.forms = kind, forms
        self.agents, self._device = side.agents, side.root.device
        self._envs = math.prod(side.agents.lead)
        self._outputs: list[tuple[Tensor, Output, Squad]] = []
        self._random: Tensor | None = None
        acting = side.acting(kind.number)
        self._device_of_rows = acting.device
        table = None
        for squad in kind.squads:
            index = self._rows_of(squad, acting)
            if squad.policy is None:
                self._random = index
                continue
            table = side.agents.table(kind.number) if table is None else table
            own = rows.taken(table, index)
            given = rows.as_tensordict(own, table)
            output = read_output(squad.policy(given), given, own, kind, squad)
            self._outputs.append((index, output, squad))
        if any(len(output) > len(kind.actions) for _, output, _ in self._outputs):
            self._settle_forms()

    def block(self, others: Forms, agents: Agents) -> Block:
        """All that the kind's agents get.

        Args:
            others: Entries that other kinds write.
            agents: The group as it is now, with any random actions.
        """
        kind, self.agents = self.kind, agents
        block = Block({}, kind.count, self.agents.lead, self._device)
        for key, leaf in kind.actions.items():
            if not leaf.is_dynamic:
                _put(block, key, self._action(key))
        for key, form in (others | self.forms).items():
            if key not in self.forms and not self._has_room_for(key):
                continue
            if (values := self._whole(key)) is not None:
                _put(block, key, values)
                continue
            values = self._had(key)
            if values is None:
                size = (kind.count * self._envs, *form.shape)
                values = torch.zeros(size, dtype=form.dtype, device=form.device)
            _put(block, key, self._written(values, key))
        return block

    def _rows_of(self, squad: Squad, acting: Tensor) -> Tensor:
        if squad.chosen is not None:
            acting = acting & widened(squad.chosen.to(acting.device), acting)
        if acting.ndim == 1:
            return acting.nonzero(as_tuple=True)[0]
        env, agent = acting.flatten(1).T.nonzero(as_tuple=True)
        return env.add(agent, alpha=self._envs)

    def _settle_forms(self) -> None:
        """Brings each entry to one form: the one it has had, or else that of its first rows."""
        self.forms = forms = dict(self.forms)
        # An output without rows counts only if nothing else tells the form.
        for index, output, squad in sorted(self._outputs, key=lambda found: not len(found[0])):
            for key in [key for key in output if key not in self.kind.actions]:
                had = self._had(key)
                if had is not None:
                    forms[key] = RowForm.of(had)
                elif key not in forms:
                    forms[key] = self._widest(key, RowForm.of(output[key]))
                if len(index):
                    output[key] = in_form(output[key], forms[key], key, squad)
        for _, output, _ in self._outputs:
            for key in [key for key, values in output.items() if not len(values)]:
                if key not in self.kind.actions:
                    del output[key]

    def _widest(self, key: Key, form: RowForm) -> RowForm:
        for index, output, _ in self._outputs:
            if key in output and len(index):
                form = form._replace(dtype=torch.promote_types(form.dtype, output[key].dtype))
        return form

    def _had(self, key: Key) -> Tensor | None:
        """The rows that agents without a new value keep."""
        if key[0] != "next" and key not in self.kind.given:
            return None
        had = self.agents.get(self.kind.number, key[key[0] == "next" :])
        return None if had is None else had.flatten(0, len(self.agents.lead))

    def _has_room_for(self, key: Key) -> bool:
        """Whether another kind's entry leaves this kind's own keys alone."""
        own = (*self.forms, *self.kind.actions, *self.kind.given)
        return not any(key[: len(other)] == other[: len(key)] for other in own)

    def _action(self, key: Key) -> Any:
        leaf, count = self.kind.actions[key], self.kind.count
        size = (count * self._envs, *leaf.shape)
        if leaf.dtype is None:
            return self._objects(key, np.full(size, None))
        device = leaf.device or self._device_of_rows
        if (whole := self._whole(key)) is not None:
            return whole.to(device)
        actions = torch.zeros(size, dtype=leaf.dtype, device=device)
        if (random := self._random) is not None:
            everyone = self.agents.get(self.kind.number, key)
            assert everyone is not None
            actions[random] = everyone.reshape(size)[random].to(leaf.dtype)
        return self._written(actions, key)

    def _objects(self, key: Key, actions: np.ndarray) -> list[Any]:
        """Each agent's non-tensor actions."""
        if self._random is not None:
            own = rows.taken(self.agents.table(self.kind.number), self._random)
            if isinstance(own, Block):
                actions[self._random.numpy(force=True)] = own.find(key)
            else:
                actions[self._random.tolist()] = rows.objects([payload(r.get(key)) for r in own])
        for index, output, _ in self._outputs:
            actions[index.numpy(force=True)] = output[key]
        actions = actions.reshape(self.kind.count, *self.agents.lead, *actions.shape[1:])
        return [wrap_objects(actions[i, ...]) for i in range(len(actions))]

    def _whole(self, key: Key) -> Tensor | None:
        """The block, if a callable's rows are just that: all agents of an env without a batch."""
        if self._outputs and not self.agents.lead:
            values: Tensor | None = self._outputs[0][1].get(key)
            if values is not None and values.shape[0] == self.kind.count:
                return values.contiguous()
        return None

    def _written(self, values: Tensor, key: Key) -> Tensor:
        """A block of `values`, with the callables' rows in their places."""
        for index, output, _ in self._outputs:
            if key in output:
                values = values.index_put((index,), output[key].to(values.device))
        lead = self.agents.lead
        return values.unflatten(0, (self.kind.count, *lead)) if lead else values


def _agents(data: TensorDictBase, group: Group) -> Agents:
    shape, key = (*data.batch_size, group.sorting.count), (group.name,)
    node = data.get(group.name, None)
    # An env may show everything at the root, and have only actions in its group.
    node = tensordict_of({}, shape) if node is None else with_agent_dim(node, data.ndim, key)
    if node.batch_size != shape:
        raise SpecError(f"key {group.name!r}: expected batch size {shape}, found {describe(node)}")
    return Agents(node, group.sorting, key)


def _shared_forms(steps: list[_Step], *, following: bool) -> Forms:
    """The entries that any of these kinds writes under `"next"`, or else outside it."""
    found: Forms = {}
    for step in steps:
        for key, form in step.forms.items():
            if (key[0] == "next") is following and key not in step.kind.given:
                found.setdefault(key, form)
    return found


def _put(block: Block, key: Key, values: Any) -> None:
    for name in key[:-1]:
        block = block.entries.setdefault(name, block.like({}))
    if isinstance(values, Tensor):
        block.set(key[-1], values)
    else:
        block.entries[key[-1]] = values


def _team(blocks: list[Block], group: Group, lazy: bool) -> TensorDictBase:
    """The kinds as one group: dense if the data is, and their entries are alike."""
    axis = len(blocks[0].shape)
    if not lazy:
        (whole,) = regroup(blocks, group.sorting, group.sorting.as_one)
        if isinstance(whole, Block) and (len(blocks) == 1 or whole.is_whole()):
            return dense_form(whole, axis)
    return join_team(blocks, group.sorting, axis)
