"""A kind of agent in an env: its columns, its rows in them, and the lives of its agents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from marlspec.data.errors import Index, Key
from marlspec.data.layout import Node, Record, Stack
from marlspec.data.shapes import Shape, spliced
from marlspec.data.steps import Step

if TYPE_CHECKING:
    from marlspec.envs.schema import Schema


class Presence(NamedTuple):
    """The agents of a kind at one moment. `None` stands for what the env doesn't say."""

    present: Tensor | None = None
    occupant: Tensor | None = None

    def arrivals(self, after: "Presence") -> Tensor | None:
        """Who starts a life by `after`, by coming back or as a new occupant; `None` for nobody."""
        arrived = None
        if self.present is not None and after.present is not None and not self.present.all():
            arrived = after.present.logical_and(self.present.logical_not())
        if self.occupant is None or after.occupant is None:
            return arrived
        if torch.equal(self.occupant, after.occupant):
            return arrived
        replaced = self.occupant != after.occupant
        return replaced if arrived is None else arrived | replaced


@dataclass(eq=False)
class Kind:
    """Agents with equal specs in one group. The root, and any other entry of it, is a kind of one.

    Attributes:
        path: Where its agents' tensordicts are: `(group,)`, or `()` for the root.
        members: Each agent's positions in the stacks on the way; a single `()` outside all.
        rows: The dims that each of its columns starts with: as a rule `(agents, *envs)`.
        number: Its place among the kinds of its group.
        name: What the env's `kinds` calls it.
        outer: The kind that holds it.
        env_dim: The dim of the batch that its members are positions of, if they are envs.
        columns: The number of each of its columns, by the key within one agent.
    """

    schema: "Schema" = field(repr=False)
    path: Key
    members: Sequence[Index]
    rows: Shape
    number: int = 0
    name: str | None = None
    outer: "Kind | None" = field(default=None, repr=False)
    env_dim: int | None = None
    columns: dict[Key, int] = field(default_factory=dict)

    @property
    def group(self) -> str | None:
        """The group that it lies in."""
        return self.path[0] if self.path and self.path[0] in self.schema.groups else None

    @cached_property
    def positions(self) -> list[int]:
        """Those of its agents in their group."""
        return [member[-1] for member in self.members if member]

    @property
    def holder(self) -> int:
        """Its number in the addresses of a step's columns, if it is a kind of a group."""
        return self.schema.form.groups[self.path[0]].numbers[self.number]

    @cached_property
    def device(self) -> torch.device | None:
        """That of its tensors."""
        leaves = (self.schema.columns[i].leaf for i in self.columns.values())
        return next((leaf.device for leaf in leaves if leaf.dtype is not None), None)

    def rows_of(self, envs: Tensor) -> Tensor:
        """A bool for each env of the batch, as one for each row."""
        if self.env_dim is None:
            flags = envs[None]
        else:
            flags = envs.movedim(self.env_dim, 0)[[member[0] for member in self.members]]
        flags = flags.reshape(flags.shape + (1,) * (len(self.rows) - flags.ndim))
        return flags.to(self.device).expand(self.rows)

    def flag_column(self, name: str) -> int | None:
        """The column with one value of this name for each row. The root has none."""
        column = self.columns.get((name,)) if self.path else None
        if column is None:
            return None
        leaf, shape = self.schema.columns[column].leaf, self.rows[1:]
        return column if leaf.dtype is not None and leaf.shape in (shape, (*shape, 1)) else None

    def flag(self, step: Step, name: str) -> Tensor | None:
        """The values of `flag_column`, in the shape of the rows."""
        column = self.flag_column(name)
        values = None if column is None else self.schema.get(step, column)
        return None if values is None else values.reshape(self.rows)

    def present(self, step: Step) -> Tensor | None:
        """Without `"present"`, an agent is there while it isn't done."""
        if self._life_flag == "present":
            return self.flag(step, "present")
        done = self.flag(step, "done")
        return None if done is None else done.logical_not()

    def acting(self, step: Step) -> Tensor | None:
        """Who is to move: without `"mask"`, whoever is present. `None` stands for everyone."""
        mask = self.flag(step, "mask")
        return self.present(step) if mask is None else mask

    def presence(self, step: Step) -> Presence:
        return Presence(self.present(step), self.flag(step, "occupant"))

    def observed(self, step: Step) -> Tensor | None:
        """Whose observation is real; `None` if everyone's is."""
        observed = self.flag(step, "observed")
        return None if observed is None or observed.all() else observed.bool()

    def alive(self, now: Step, after: Step) -> Tensor | None:
        """For whom a step is part of a life; `None` if it is for everyone."""
        was_present = self.present(now)
        if was_present is None or was_present.all():
            return None
        is_present = self.present(after)
        return None if is_present is None else was_present.logical_or(is_present)

    def arrivals(self, now: Step, after: Step) -> Tensor | None:
        """Who starts a life in a step; `None` for nobody."""
        if self._stays(now, after, "occupant") and self._stays(now, after, self._life_flag):
            return None
        return self.presence(now).arrivals(self.presence(after))

    @cached_property
    def _life_flag(self) -> str:
        return "done" if self.flag_column("present") is None else "present"

    def _stays(self, now: Step, after: Step, name: str) -> bool:
        """Whether a flag is still the same tensor, or isn't there at all."""
        column = self.columns.get((name,))
        return column is None or self.schema.get(now, column) is self.schema.get(after, column)


def kinds_in(schema: "Schema", names: Mapping[str, Sequence[str]]) -> list[Kind]:
    """The kinds of a schema's layout, the root first. `names` has those of each group's kinds."""
    batch = tuple(schema.specs.shape)
    kinds = [Kind(schema, (), ((),), (1, *batch))]

    def visit(node: Node, kind: Kind) -> None:
        if isinstance(node, int):
            kind.columns[schema.columns[node].key[len(kind.path) :]] = node
        elif isinstance(node, Stack):
            visit_stack(node, kind)
        else:
            if len(node.at.key) == 1 and not kind.path:
                rows = (len(kind.members), *node.shape)
                kind = replace(kind, path=node.at.key, rows=rows, outer=kind, columns={})
                kinds.append(kind)
            for inner in node.entries.values():
                visit(inner, kind)

    def visit_stack(stack: Stack, outer: Kind) -> None:
        path, dim = stack.at.key, stack.form.dim
        is_over_envs = outer is kinds[0] and dim < len(batch)
        env_dim = dim if is_over_envs else outer.env_dim
        own_names = names.get(path[0], ()) if len(path) == 1 else ()
        for number, (part, place) in enumerate(zip(stack.parts, stack.form.places(stack.at))):
            shape = spliced(batch, dim, dim + 1) if is_over_envs else outer.rows[1:]
            rows = (len(place.members), *(part.shape if isinstance(part, Record) else shape))
            name = own_names[number] if own_names else None
            kinds.append(Kind(schema, path, place.members, rows, number, name, outer, env_dim))
            visit(part, kinds[-1])

    visit(schema.layout.root, kinds[0])
    return kinds
