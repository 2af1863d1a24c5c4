"""The shapes that a view expects of its agents' entries, and the checking of blocks by them."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Block, Values, named
from marlspec.data.errors import (
    Code,
    Index,
    Key,
    Place,
    SpecError,
    Violation,
    error_for,
    show_dtype,
)
from marlspec.data.shapes import Shape, leading, spliced
from marlspec.data.teams import by_name, entries_of, gathered
from marlspec.data.values import describe, form_problem, is_lazy, is_node, is_plain
from marlspec.specs.composite import CompositeSpec


def fault(key: Key, problem: str, index: Index = (), code: str = Code.OTHER) -> SpecError:
    return error_for([Violation(key, index, problem, code)])


class Leading(NamedTuple):
    """What a view keeps as it is: the dims in front of the spec's, their names, and the device."""

    shape: Shape
    names: list[str | None] | None = None
    device: torch.device | None = None

    @classmethod
    def of(cls, data: Any, shape: Shape) -> "Leading":
        if not is_node(data):
            return cls(shape)
        # Asking a lazy stack of members would compare the names of them all.
        while is_lazy(data) and data.stack_dim >= len(shape) and not getattr(data, "blocks", None):
            data = data.tensordicts[0]
        return cls(shape, named(data.names[: len(shape)]) if shape else None, data.device)

    def names_for(self, ndim: int) -> list[str | None] | None:
        return self.names and [*self.names, *[None] * (ndim - len(self.names))]

    def block(self, entries: dict[str, Any], count: int, shape: Shape) -> Block:
        batch = (*self.shape, *shape)
        return Block(entries, count, batch, self.device, self.names and self.names_for(len(batch)))


class Template:
    """A dense composite that has `count` agents along `dim`, as the shapes of one agent's entries.

    Attributes:
        leaves: The shape of each leaf; `None` for non-tensor data.
    """

    def __init__(self, spec: CompositeSpec, dim: int) -> None:
        self.dim, self.count = dim, spec.shape[dim]
        self.shape = spliced(spec.shape, dim, dim + 1)
        self.leaves: dict[str, Shape | None] = {}
        self.nested: dict[str, Template] = {}
        for name, entry in spec.items():
            if isinstance(entry, CompositeSpec):
                self.nested[name] = Template(entry, dim)
            else:
                self.leaves[name] = entry.dtype and spliced(entry.shape, dim, dim + 1)
        self.is_empty = spec.is_empty()
        self._latest: tuple[Shape | None, dict[str, Shape | None]] = None, {}

    def inside(self, name: str) -> "Template":
        """The template of a nested entry. One that the spec lacks expects nothing."""
        if name in self.nested:
            return self.nested[name]
        blank = object.__new__(Template)
        vars(blank).update(vars(self), leaves={}, nested={}, is_empty=False, _latest=(None, {}))
        return blank

    def checked(self, values: Values, lead: Leading, at: Place) -> Block:
        """The agents' data as a block in which each entry that the spec has is one tensor."""
        entries, leaves = {}, self._block_shapes(lead.shape)
        for name, own in by_name(values, at).items():
            own = gathered(own) if type(own) is list else own
            if name in leaves:
                shape = leaves[name]
                if shape is not None and not (isinstance(own, Tensor) and own.shape == shape):
                    raise error_for(list(_misfits(own, shape[1:], at.child(name))))
            elif type(own) is Block or name in self.nested:
                inner = self.inside(name)
                own = inner.checked(own, lead, at.child(name))
                if not (own.entries or inner.is_empty):
                    continue
            entries[name] = own
        return lead.block(entries, self.count, self.shape)

    def leads(self, dense: Any) -> list[Shape]:
        """What the dims of `dense` in front of the spec's may be, shortest first.

        A key of the spec tells, or else the batch size, which may omit the last dims. In a dict of
        other keys, all that can be seen is where the shapes have room for the agents.
        """
        batch, shape = tuple(getattr(dense, "batch_size", ())), self._with_agents(self.shape)
        for value, expected in self._tensors(dense):
            lead = leading(value.shape, len(expected))
            if value.shape[len(lead) :] == expected or not batch:
                return [lead]
        lead = leading(batch, len(shape))
        if batch:
            return [lead if batch[len(lead) :] == shape else batch]
        shapes = [tuple(value.shape) for value in _leaves(dense)] or [shape]
        leads = (shapes[0][:i] for i in range(len(shapes[0])))
        return [x for x in leads if all(own[: len(x + shape)] == x + shape for own in shapes)]

    def read(self, dense: Any, lead: Leading, above: Key = ()) -> Block:
        """A dense form as a block. Each entry that the spec lacks must have a part per agent."""
        entries: dict[str, Any] = {}
        axis = len(lead.shape) + self.dim
        for name, value in (entries_of(dense) or {}).items():
            shape = self.leaves.get(name)
            if shape is not None:
                if problem := form_problem(value, lead.shape + self._with_agents(shape)):
                    raise fault((*above, name), problem[0], code=problem[1])
            elif is_node(value):
                inner = self.inside(name)
                nested = inner.read(value, lead, (*above, name))
                entries |= {name: nested} if nested.entries or inner.is_empty else {}
                continue
            else:
                batch, found = (
                    lead.shape + self._with_agents(self.shape),
                    getattr(value, "shape", None),
                )
                if found is None or found[: len(batch)] != batch:
                    found = type(value).__name__ if found is None else tuple(found)
                    problem_text = f"expected a shape that starts with {batch}, found {found}"
                    raise fault((*above, name), problem_text, code=Code.SHAPE)
            if not is_plain(value):
                entries[name] = list(value.unbind(axis))
                continue
            value = value if lead.device is None else value.to(lead.device)
            entries[name] = value.movedim(axis, 0) if axis else value
        return lead.block(entries, self.count, self.shape)

    def _block_shapes(self, lead: Shape) -> dict[str, Shape | None]:
        """The shape of each leaf's block. The latest are kept, since `lead` seldom changes."""
        if self._latest[0] != lead:
            front = (self.count, *lead)
            self._latest = (
                lead,
                {n: None if s is None else front + s for n, s in self.leaves.items()},
            )
        return self._latest[1]

    def _with_agents(self, shape: Shape) -> Shape:
        return spliced(shape, self.dim, self.dim, (self.count,))

    def _tensors(self, dense: Any) -> Iterator[tuple[Tensor, Shape]]:
        for name, value in (entries_of(dense) or {}).items():
            if isinstance(value, Tensor) and (shape := self.leaves.get(name)) is not None:
                yield value, self._with_agents(shape)
            elif name in self.nested:
                yield from self.nested[name]._tensors(value)


def lead_of(parts: Sequence[tuple[Template, Any]]) -> Shape:
    """The dims in front of the spec's in dense forms, each of which comes with its template."""
    (template, dense), *others = parts
    found = own = template.leads(dense)
    if len(own) > 1:
        each = [template.leads(dense) for template, dense in others]
        found = [lead for lead in own if all(lead in leads for leads in each)] or own
    if any(math.prod(lead) != math.prod(found[0]) for lead in found):
        warnings.warn(
            f"the dims in front of the agents' could be {' or '.join(map(str, found))}, and are "
            f"taken as {found[0]}: pass tensordicts with their batch size, not dicts",
            stacklevel=4,
        )
    return found[0] if found else ()


def _leaves(dense: Any) -> Iterator[Tensor]:
    for value in (entries_of(dense) or {}).values():
        yield from [value] if isinstance(value, Tensor) else _leaves(value)


def as_nested(dense: Any) -> Any:
    """A dense form as a tensordict, unless it is a dict of just tensors by name."""
    if is_node(dense):
        return dense
    if not isinstance(dense, Mapping):
        raise SpecError(f"expected a tensordict, found {describe(dense)}")
    for name, value in dense.items():
        if type(name) is not str or type(value) is not Tensor:
            return TensorDict(dict(dense))
    return dense


def _misfits(values: Values, shape: Shape, at: Place) -> Iterator[Violation]:
    def form(value: Tensor) -> str:
        return f"{show_dtype(value.dtype)} on {value.device}"

    first = (members := members_of(values))[0]
    for i, value in enumerate(members):
        if problem := form_problem(value, shape):
            yield at.violation(i, *problem)
        elif is_plain(first) and form(value) != form(first):
            like = f"like member {at.members[0][0]}"
            yield at.violation(i, f"expected {form(first)} {like}, found {form(value)}", Code.DTYPE)
