"""One policy for an env, from a callable for each agent, kind or group."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from marlspec.data.errors import Code, Key, SpecError, show_id
from marlspec.data.ragged import Ragged
from marlspec.data.shapes import Shape
from marlspec.data.step_form import StepForm
from marlspec.data.steps import Address, Column, Columns, Step, over
from marlspec.data.values import describe, is_plain, unwrap_objects, wrap_objects
from marlspec.envs import stepping
from marlspec.envs.agents import unique_names
from marlspec.envs.base import EnvBase
from marlspec.envs.interface import schema_of
from marlspec.envs.kinds import Kind
from marlspec.envs.loop import StepPolicy
from marlspec.policies.mapping import AgentPolicy, Assignment, RowForm, assign
from marlspec.policies.outputs import Output, in_form, read_output
from marlspec.policies.rows import RowReader, columns_of

Forms = dict[Key, RowForm]


class _Entry(NamedTuple):
    """What a kind writes in each step under one of an agent's keys, and where that goes."""

    key: Key
    form: RowForm
    address: Address
    is_next: bool


class TeamPolicy(StepPolicy):
    """A policy that lets each agent act by a callable of its own, its kind's or its group's.

    A callable is called once for each kind that it serves, with a tensordict of batch size
    `(k,)`: a copy of the row of each of its agents that acts now, by env and then by agent. `k`
    may be 0. It returns the action, or a mapping of entries to write, such as `"action"`,
    `"log_prob"` and `("next", "hidden")`. Agents that get no value for an entry hold zeros there,
    except under `"next"` and in the env's own entries, where they keep what they had.

    - The rows are one dense tensordict. A leaf with a dynamic dim is a `Ragged`, and texts are
      non-tensor data.
    - An entry may be a `Ragged` or a list of tensors, and so may an action with a dynamic dim.
      Agents that get no value for it hold an empty list.
    - An action is cast to its spec's dtype. It may be a list, as for texts, or a mapping of a
      composite action's parts. A callable may also return its input, as a `TensorDictModule` does,
      and the entries that it has set are written.
    - Return the same entries when `k` is 0. An entry keeps its first shape and dtype within a kind,
      so that the rollout stacks. An output with a wrong shape, or without an action, is a
      `SpecError` that names the agent and the key, and nothing is written.
    - Gradients flow into the entries. Collect under `torch.no_grad()` if you don't need them.
    - The policy is an `nn.Module`, and `copy.deepcopy` copies its `networks`. It can't see a
      network that a plain function uses. Random actions come from `env.generator`.

    Args:
        env: The env to act in. A copy of the policy shares it.
        policies: From an agent's id, a kind's name or a group's name to a callable, or to `None`
            for random legal actions. An id wins over a kind, and a kind over a group. If groups
            share an id, it is `"{group}_{id}"`. Kinds without names are `"kind_0"` and so on, in
            an env with one group.

    Attributes:
        networks: The modules among the callables, and those whose methods are, each once. If the
            kinds have names it is a `ModuleDict` by the keys of `policies`, and else a sequence.
            With several networks, the `state_dict` uses the keys of `policies`, so it loads into a
            team whose agents are in another order.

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
        self._assign()
        self.networks = self._networks()

    def __getstate__(self) -> dict[str, Any]:
        """A copy assigns the callables again at its first step, as it may be in another env."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_schema": None, "_readers": {}, "_forms": {}, "_entries": {}}

    def _for_env(self, env: EnvBase) -> Self:
        twin = copy(self)
        twin._shared = _Shared(env)
        return twin

    def _require_fit(self, env: EnvBase) -> None:
        if env is self._shared.env:
            return
        advice = "make a TeamPolicy of the same callables for this env"
        mine, theirs = _named_kinds(self._shared.env), _named_kinds(env)
        if mine and theirs and mine != theirs:
            raise SpecError(
                f"expected the kinds that the policy was made for, at positions {mine}, found "
                f"{theirs}: {advice}"
            )
        places = _places(env)
        for agent, place in _places(self._shared.env).items():
            if agent in self._policies and places.get(agent) != place:
                found = f"it at {places[agent]}" if agent in places else "no such agent"
                raise SpecError(
                    f"agent {show_id(agent)}: expected it at the group and position that the "
                    f"policy was made for, {place}, found {found}: {advice}"
                )

    def _assign(self) -> None:
        """Finds each agent's callable, for the env's specs as they are now."""
        schema = schema_of(self._shared.env)
        assignments = assign(schema.unbatched, self._policies)
        self._readers = {kind: list(map(RowReader, own)) for kind, own in assignments.items()}
        self._schema = schema
        self._form = schema.unbatched.form.with_batch_size(schema.form.batch_size)
        if self._form.stacks == schema.form.stacks:
            self._form = schema.form
        self._forms: dict[Kind, Forms] = {kind: {} for kind in assignments}
        self._entries: dict[Kind, list[_Entry]] = {}
        self._draws = any(each.policy is None for own in assignments.values() for each in own)

    def _networks(self) -> nn.Module:
        names: dict[nn.Module, str] = {}
        holder = nn.ModuleDict() if self._schema.names else nn.Sequential()
        for key in sorted(self._policies, key=str):
            module = _module_of(self._policies[key])
            if module is not None and module not in names:
                name = str(key).replace(".", "_")
                # In a state of `_Networks`, a plain number is a position.
                if name.isdecimal() and not self._schema.names:
                    name += "_"
                while not name or name in names.values() or hasattr(holder, name):
                    name += "_"
                names[module] = name
        if self._schema.names:
            return nn.ModuleDict({name: module for module, name in names.items()})
        served = [reader.served.policy for own in self._readers.values() for reader in own]
        modules = map(_module_of, [*served, *self._policies.values()])
        return _Networks({names[module]: module for module in modules if module is not None})

    def _on_step(self, now: Step) -> Step:
        form = self._form_with(now.form.batch_size)
        now = form.read(now)
        outputs = [_KindOutputs(own, now, self._forms[kind]) for kind, own in self._readers.items()]

        # Nothing is refused from here on.
        drawn = form.read(stepping.draw(self._shared.env, now)) if self._draws else None
        forms = {own.kind: own.forms for own in outputs}
        if not self._entries or forms != self._forms:
            shared = _shared_forms(outputs)
            self._entries = {own.kind: own.entries(shared[own.kind.path]) for own in outputs}
            self._forms = forms
        current: Columns = {}
        following: Columns = {}
        for own in outputs:
            for entry in self._entries[own.kind]:
                columns = following if entry.is_next else current
                columns[entry.address] = own.column(entry, drawn)
        written = Step(current, form, Step(following, form) if following else None)
        return written if drawn is None else over(drawn, written)

    def _form_for(self, tensordict: TensorDictBase) -> StepForm:
        return self._form_with(tuple(tensordict.batch_size))

    def _form_with(self, batch_size: Shape) -> StepForm:
        """The form of the env's steps as its specs are now, with this batch size."""
        if schema_of(self._shared.env) is not self._schema:
            self._assign()
        if batch_size == self._form.batch_size:
            return self._form
        if self._draws:
            raise SpecError(
                f"expected data of the env's batch size {self._form.batch_size} to draw random "
                f"actions for, found batch size {batch_size}"
            )
        return self._form.with_batch_size(batch_size)


def _named_kinds(env: EnvBase) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for kind in schema_of(env).unbatched.kinds:
        if kind.name is not None:
            found.setdefault(kind.name, []).extend(kind.positions)
    return found


def _places(env: EnvBase) -> dict[Hashable, tuple[str, int]]:
    """Each agent's group, and its position there."""
    groups = unique_names(schema_of(env).groups)
    return {agent: (group, i) for group, ids in groups.items() for i, agent in enumerate(ids)}


def _module_of(policy: AgentPolicy | None) -> nn.Module | None:
    owner = getattr(policy, "__self__", policy)
    return owner if isinstance(owner, nn.Module) else None


class _Networks(nn.Sequential):
    """Modules in the agents' order. A state has them by name, but for one that is alone."""

    def __init__(self, by_name: Mapping[str, nn.Module]) -> None:
        if len(by_name) == 1:
            super().__init__(*by_name.values())
        else:
            super().__init__(OrderedDict(by_name))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A stored state may have them by position."""
        for position, name in enumerate(self._modules):
            start = f"{prefix}{position}."
            for key in [key for key in state if key.startswith(start)]:
                state[f"{prefix}{name}.{key.removeprefix(start)}"] = state.pop(key)
        super()._load_from_state_dict(state, prefix, *rest)


class _Shared:
    """Holds the env, which a deep copy of the policy must not copy."""

    def __init__(self, env: EnvBase) -> None:
        self.env = env

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class _KindOutputs:
    """One kind in one step: it calls the callables, and checks what they return.

    Keys are an agent's own. Rows are numbered by agent and then by env, as they lie in a column.

    Attributes:
        forms: The form of each entry, other than actions, that its callables have ever written.
    """

    def __init__(self, readers: list[RowReader], now: Step, forms: Forms) -> None:
        self._first = first = readers[0].served
        self.kind, self.holder, self.forms = first.kind, readers[0].holder, forms
        self.actions, self.given = first.actions, first.given
        self._columns, self._device = columns_of(now, self.holder), now.form.device
        self._shape = (self.kind.rows[0], *now.form.batch_size)
        self._count = math.prod(self._shape)
        self._outputs: list[tuple[Tensor, Output, Assignment]] = []
        self._random: Tensor | None = None
        for reader in readers:
            index, served = reader.acting(self._columns, now), reader.served
            if served.policy is None:
                self._random = index
                continue
            rows = reader.rows(self._columns, now.form)
            output = read_output(served.policy(rows.tensordict), rows, served)
            self._outputs.append((index, output, served))
        if not self._has_known_forms():
            self._settle_forms()

    def entries(self, others: Forms) -> list[_Entry]:
        """All that the kind's agents get, given the entries that other kinds write."""
        forms = dict(self.actions)
        for key, form in (others | self.forms).items():
            if key in self.forms or self._has_room_for(key):
                forms[key] = form
        entries = []
        for key, form in forms.items():
            is_next = key[0] == "next"
            address = self.kind.path + (key[1:] if is_next else key), self.holder
            entries.append(_Entry(key, form, address, is_next))
        return entries

    def _has_known_forms(self) -> bool:
        for _, output, _ in self._outputs:
            for key, values in output.items():
                if key not in self.actions:
                    form = self.forms.get(key)
                    if form is None or not form.holds(values):
                        return False
        return True

    def _settle_forms(self) -> None:
        """Brings each entry to one form: the one it has had, or else that of its first rows."""
        self.forms = forms = dict(self.forms)
        # An output without rows counts only if nothing else tells the form.
        for index, output, served in sorted(self._outputs, key=lambda found: not len(found[0])):
            for key in [key for key in output if key not in self.actions]:
                had = self._had(key)
                if had is not None:
                    forms[key] = RowForm.of(had)
                elif key not in forms:
                    forms[key] = self._widest(key, RowForm.of(output[key]))
                if len(index):
                    output[key] = in_form(output[key], forms[key], key, served)

    def _widest(self, key: Key, form: RowForm) -> RowForm:
        for index, output, _ in self._outputs:
            if key in output and len(index):
                form = form._replace(dtype=torch.promote_types(form.dtype, output[key].dtype))
        return form

    def _had(self, key: Key) -> Tensor | None:
        """The rows that agents without a new value keep."""
        if key[0] != "next" and key not in self.given:
            return None
        had = self._columns.get(key[1:] if key[0] == "next" else key)
        if had is None:
            return None
        if not (is_plain(had) or isinstance(had, Ragged)):
            problem = "expected an entry that is a Ragged, or a tensor of one shape in all agents"
            raise self._first.error(key, f"{problem}, since no other can be written", Code.SHAPE)
        return had.flatten(0, len(self._shape) - 1)

    def _has_room_for(self, key: Key) -> bool:
        """Whether another kind's entry leaves this kind's own keys alone."""
        own = (*self.forms, *self.actions, *self.given)
        return not any(key[: len(other)] == other[: len(key)] for other in own)

    def column(self, entry: _Entry, drawn: Step | None) -> Column:
        """The callables' rows in their places, among kept ones, zeros, or actions from `drawn`."""
        key, form, address, _ = entry
        if form.dtype is None:
            return self._objects(key, form.shape, drawn)
        device = self._device or form.device
        new: list[tuple[Tensor, Tensor]] = []
        for index, output, _ in self._outputs:
            if key in output and index.numel() == self._count:
                rows = output[key]
                return self._as_column(rows if rows.device == device else rows.to(device))
            if key in output and index.numel():
                new.append((index, output[key]))
        if drawn is not None and self._random is not None and key in self.actions:
            everyone = drawn.columns[address]
            assert isinstance(everyone, Tensor)
            if self._random.numel() == self._count:
                return everyone
            random = everyone.flatten(0, len(self._shape) - 1)[self._random.to(everyone.device)]
            new.append((self._random, random))
        values = self._had(key)
        if values is None:
            values = form.zeros(self._count, device)
        for index, own in new:
            values = _with_rows(
                values, index.to(values.device), own.to(values.device, values.dtype)
            )
        return values.reshape(*self._shape, *values.shape[1:])

    def _as_column(self, values: Tensor) -> Tensor:
        """The rows of all agents, which come by env and then by agent, as a column."""
        agents, *envs = self._shape
        if not envs:
            return values
        if agents == len(envs) == 1:
            return values.unsqueeze(0)
        return values.reshape(*envs, agents, *values.shape[1:]).movedim(len(envs), 0)

    def _objects(self, key: Key, shape: Shape, drawn: Step | None) -> list[Any]:
        """Each agent's non-tensor actions."""
        actions = np.full((self._count, *shape), None)
        if drawn is not None and self._random is not None:
            each = drawn.columns[self.kind.path + key, self.holder]
            everyone = np.stack([unwrap_objects(own, (*self._shape[1:], *shape)) for own in each])
            random = self._random.numpy(force=True)
            actions[random] = everyone.reshape(actions.shape)[random]
        for index, output, _ in self._outputs:
            actions[index.numpy(force=True)] = output[key]
        actions = actions.reshape(*self._shape, *shape)
        return [wrap_objects(actions[i, ...]) for i in range(len(actions))]


def _with_rows(values: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """A copy of `values` that has `rows` at `index`."""
    if not isinstance(values, Ragged):
        return values.index_put((index,), rows)
    places = torch.arange(len(values) + len(rows), device=index.device)
    old, new = places.split([len(values), len(rows)])
    return torch.cat([values, rows])[old.index_put((index,), new)]


def _shared_forms(outputs: list[_KindOutputs]) -> dict[Key, Forms]:
    """For each group: what any of its kinds writes under `"next"`, and any kind outside that."""
    everywhere: Forms = {}
    by_group: dict[Key, Forms] = {own.kind.path: {} for own in outputs}
    for own in outputs:
        for key, form in own.forms.items():
            if key[0] == "next":
                by_group[own.kind.path].setdefault(key, form)
            elif key not in own.given:
                everywhere.setdefault(key, form)
    return {group: everywhere | own for group, own in by_group.items()}
