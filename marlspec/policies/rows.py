"""What a callable of a `TeamPolicy` gets: the rows of the agents that act."""

import math
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from marlspec.data.arrays import take_rows
from marlspec.data.errors import Code, Key, Place, SpecError
from marlspec.data.group import Entries
from marlspec.data.over_time import Stacker
from marlspec.data.padded_rows import take_steps
from marlspec.data.ragged import Ragged, take_lists
from marlspec.data.shapes import Shape
from marlspec.data.step_form import StepForm
from marlspec.data.steps import Column, Objects, Step
from marlspec.data.teams import leaves_in
from marlspec.data.values import MISSING, describe, is_plain, table_of, tensordict_of
from marlspec.policies.mapping import Assignment

_FLAGS = (("mask",), ("present",), ("done",))
"""The first of these that an agent has says whether it acts. Else the root's `done` does."""


class Rows(NamedTuple):
    """The input of a callable, with its `entries` by key as they were handed over."""

    tensordict: TensorDict
    size: int
    entries: dict[Key, Any]

    def came_with(self, key: Key, value: Any) -> bool:
        """Whether a callable that returns its input has just left this leaf there."""
        given = self.entries.get(key, MISSING)
        return value is given or not (given is MISSING or isinstance(given, Tensor))


def columns_of(step: Step, holder: int) -> dict[Key, Column]:
    """The columns of a group's kind, by an agent's own keys. A stack within an agent is one."""
    form = step.form
    columns = {key[1:]: x for (key, number), x in step.columns.items() if number == holder}
    inner = [key for key, number in form.stacks if number == holder]
    if inner:
        agents = step.tensordict(copy=False).get(inner[0][0]).unbind(len(form.batch_size))
        own = [agents[member[-1]] for member in form.holders[holder].members]
        columns |= {key[1:]: [agent.get(key[1:], MISSING) for agent in own] for key in inner}
    return columns


class RowReader:
    """Takes the rows of the agents that one callable serves, step after step.

    Most entries are flags, which stay the same tensors for many steps. So it keeps their rows, and
    who acts.
    """

    def __init__(self, served: Assignment) -> None:
        self.served, self.holder = served, served.kind.holder
        form = served.kind.schema.form
        self._nodes = {key[1:]: x for (key, i), x in form.nodes.items() if i == self.holder}
        self._empty_nodes = [key[1:] for key, i in form._empty_nodes if i == self.holder]
        self._index_for: tuple[Column | None, Shape, bool] | None = None
        self._index = torch.empty(0)
        self._is_whole_column = False
        """Whether all rows are taken, in the order in which a column has them."""
        self._is_served: Tensor | None = None
        self._flags: dict[Key, tuple[Tensor, Tensor]] = {}

    def acting(self, columns: dict[Key, Column], step: Step) -> Tensor:
        """Finds those who act, by env and then agent, as positions in a flattened column."""
        for key in _FLAGS:
            if (flag := columns.get(key)) is not None:
                break
        else:
            flag = step.columns.get((("done",), 0))
        # An index from inference mode would break a later `backward`.
        mode, latest = (step.form.batch_size, torch.is_inference_mode_enabled()), self._index_for
        if latest is None or latest[0] is not flag or latest[1:] != mode:
            acts = self._acts(flag, key if key in columns else None, math.prod(mode[0]))
            env, agent = acts.T.nonzero(as_tuple=True)
            self._index, self._flags = env.add(agent, alpha=acts.shape[1]), {}
            self._index_for = (flag, *mode)
            self._is_whole_column = 1 in acts.shape and len(env) == acts.numel()
        return self._index

    def _acts(self, flag: Column | None, key: Key | None, envs: int) -> Tensor:
        """A bool of shape `(agents, envs)`, from the agents' flag under `key` or the root's."""
        agents, members = self.served.kind.rows[0], self.served.members
        if key is not None:
            if not is_plain(flag) or flag.numel() != agents * envs:
                problem = f"expected one flag for each agent, found {describe(flag)}"
                raise self.served.error(key, problem, Code.SHAPE)
            acts = flag.reshape(agents, envs)
            acts = acts.logical_not() if key == ("done",) else acts
        elif is_plain(flag) and envs:
            acts = flag.reshape(envs, -1).any(1).logical_not().expand(agents, envs)
        else:
            acts = torch.ones(agents, envs, dtype=torch.bool, device=self.served.kind.device)
        if len(members) == agents:
            return acts
        if self._is_served is None or self._is_served.device != acts.device:
            own = [[agent in members] for agent in range(agents)]
            self._is_served = torch.tensor(own, device=acts.device)
        return acts.logical_and(self._is_served)

    def rows(self, columns: dict[Key, Column], form: StepForm) -> Rows:
        """A copy of the rows of those whom `acting` has found."""
        index, ndim = self._index, len(form.batch_size)
        entries: dict[Key, Any] = {}
        nested: dict[Key, Any] = {}
        for key, column in columns.items():
            kept = self._flags.get(key)
            if kept is not None and kept[0] is column:
                entries[key] = kept[1].clone()
            elif isinstance(column, Tensor):
                entries[key] = rows = self._taken(column, ndim)
                if column.dtype is torch.bool:
                    self._flags[key] = column, rows.clone()
            elif (whole := self._stacked(column, key, ndim)) is not None:
                entries[key] = take_steps(whole, index, ndim + 1)
                nested.update(leaves_in(entries[key], key))
        size = index.shape[0]
        return Rows(self._tensordict(entries, size, form.device), size, entries | nested)

    def _taken(self, column: Tensor, ndim: int) -> Tensor:
        """A copy of the rows of a column that has `ndim` dims of envs."""
        if type(column) is Ragged:
            return take_lists(column, self._index, ndim + 1)
        rows = column.flatten(0, ndim)
        if self._is_whole_column and rows.is_contiguous():
            return rows.clone()
        return take_rows(rows, self._index)

    def _stacked(self, column: Objects, key: Key, ndim: int) -> Any:
        """The agents' entries as one; `None` if those that are served have none."""
        own = {agent: column[agent] for agent in self.served.members}
        first = own[self.served.members[0]]
        if all(entry is MISSING for entry in own.values()):
            return None
        try:
            # The rows of the others are never taken.
            entries = [own.get(agent, first) for agent in range(len(column))]
            return Stacker(0, "").stack(entries, Place(), ndim)
        except SpecError:
            found = " and ".join(dict.fromkeys(map(describe, own.values())))
            problem = f"expected one shape and dtype in all agents that it serves, found {found}"
            advice = "give it a spec, leave it out, or give those agents callables of their own"
            raise self.served.error(key, f"{problem}: {advice}", Code.SHAPE) from None

    def _tensordict(
        self, entries: dict[Key, Any], size: int, device: torch.device | None
    ) -> TensorDict:
        root: Entries = {}
        tables: dict[Key, tuple[Entries, Shape]] = {(): (root, (size, *self._nodes.get((), ())))}
        for key in self._empty_nodes:
            self._table(tables, key, device)
        for key, entry in entries.items():
            table = root if len(key) == 1 else self._table(tables, key[:-1], device)[0]
            table[key[-1]] = entry
        return tensordict_of(root, tables[()][1], device)

    def _table(
        self, tables: dict[Key, tuple[Entries, Shape]], key: Key, device: torch.device | None
    ) -> tuple[Entries, Shape]:
        """The entries and the batch size of a nested tensordict, which is made if need be."""
        if key not in tables:
            outer, shape = self._table(tables, key[:-1], device)
            if key in self._nodes:
                shape = (shape[0], *self._nodes[key])
            outer[key[-1]] = node = tensordict_of({}, shape, device)
            tables[key] = table_of(node), shape
        return tables[key]
