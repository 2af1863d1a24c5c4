"""A stack as a few dense blocks, one per kind: the plan that all views start from."""

from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import MISSING, is_node, is_plain, lazy_stack
from marlspec.specs.errors import Index, Key, SpecError, Violation, error_for, show_dtype
from marlspec.specs.mapping import SpecMapping, leaves_of
from marlspec.specs.shapes import Shape, leading, spliced
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.specs.stacking import stack_specs
from marlspec.views.entries import Entries, Form, Frame, Table, shape_problem, stack_alike

# torch can't gather or scatter these dtypes, so their bits travel as signed integers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def fault(key: Key, problem: str, index: Index = ()) -> SpecError:
    return error_for([Violation(key, index, problem)])


def simplified(spec: Any) -> Any:
    """A copy of a view's spec that is lazy only where members differ, and then at the top."""
    if not isinstance(spec, SpecMapping):
        raise SpecError(
            f"expected a composite or a stack of composites, found {type(spec).__name__}: "
            "use stack.select(key), not stack[key]"
        )
    for key, leaf in leaves_of(spec):
        if leaf.is_dynamic:
            problem = f"expected a fixed shape, found the dynamic shape {tuple(leaf.shape)}"
            raise fault(key, f"{problem}: leave it out with spec.exclude(key)")
    if spec.is_dynamic:
        raise SpecError(f"expected fixed batch dims, found a dynamic one in {spec!r}")
    return _densest(spec)


def _densest(spec: Any) -> Any:
    if isinstance(spec, LazyStackedTensorSpec):
        if len(spec.kinds) > 1:
            return spec._each(_densest)
        return stack_specs([_densest(spec._members[0])] * len(spec._members), spec.dim)
    if not isinstance(spec, CompositeSpec):
        return spec
    spec = spec._each(_densest)
    dims = [stack.dim for _, stack in stacks_in(spec) if stack.dim < spec.ndim]
    return _densest(spec._as_stack(dims[0])) if dims else spec


def stacks_in(spec: Any, key: Key = ()) -> Iterator[tuple[Key, LazyStackedTensorSpec]]:
    """The outermost lazy stacks in a spec."""
    if isinstance(spec, LazyStackedTensorSpec):
        yield key, spec
    elif isinstance(spec, CompositeSpec):
        for name, entry in spec.items():
            yield from stacks_in(entry, (*key, name))


class Seats:
    """The positions of one kind along the agent dim."""

    def __init__(self, members: Sequence[int]) -> None:
        self.members = tuple(members)
        step = members[1] - members[0] if len(members) > 1 else 1
        self._index: Any = slice(members[0], members[-1] + 1, step)
        if self.members != tuple(range(members[0], members[-1] + 1, step)):
            self._index = torch.tensor(members)

    def take(self, whole: Tensor, axis: int, shape: Shape) -> Tensor:
        """This kind's block of the given shape, from the start of every other dim."""
        signed = _SIGNED.get(whole.dtype)
        if signed is not None:
            return self.take(whole.view(signed), axis, shape).view(whole.dtype)
        return whole[self._corner(axis, shape)]

    def put(self, whole: Tensor, axis: int, block: Tensor) -> None:
        """Writes `block` where `take` reads it."""
        signed = _SIGNED.get(whole.dtype)
        if signed is not None:
            whole, block = whole.view(signed), block.view(signed)
        whole[self._corner(axis, block.shape)] = block

    def _corner(self, axis: int, shape: Shape) -> tuple[Any, ...]:
        return tuple(self._index if i == axis else slice(size) for i, size in enumerate(shape))


class Kind:
    """The members of one kind, whose *block* has them side by side along the agent dim."""

    def __init__(self, members: Sequence[int], spec: Any, dim: int) -> None:
        for key, _ in stacks_in(spec):
            problem = "expected a dense spec, found a stack of unlike members inside the stack"
            raise fault(key, f"{problem}: build a view of the inner stack", (members[0],))
        self.seats, self.spec, self.form, self._dim = Seats(members), spec, Form(spec), dim

    @cached_property
    def member_form(self) -> Form:
        return Form(self.spec._take(self._dim, 0))

    def check(self, key: Key, block: Any, lead: Shape, above: Key = ()) -> None:
        """Raises unless `block` has the shape that the spec gives `key`, if it has that key."""
        leaf = self.form.leaves.get(key)
        if leaf is not None and leaf.dtype is not None:
            problem = shape_problem(block, (*lead, *leaf.shape))
            if problem:
                raise fault((*above, *key), problem)

    def block(self, key: Key, value: Any, lead: Shape) -> Any:
        """This kind's part of a leaf of `Entries`; `None` if it has none, or none that stacks."""
        axis, members = len(lead) + self._dim, self.seats.members
        if type(value) is not list and is_plain(value):
            if value.shape[axis] != len(members):
                shape = spliced(value.shape, axis, axis + 1, (len(members),))
                value = self.seats.take(value, axis, shape)
            self.check(key, value, lead)
            return value
        column = value if isinstance(value, list) else value.unbind(axis)
        rows = [column[i] for i in members]
        if rows[0] is MISSING and all(row is MISSING for row in rows):
            return None
        block, leaf = stack_alike(rows, axis), self.form.leaves.get(key)
        if leaf is None:
            return block
        if block is None or (leaf.dtype is not None and block.shape != (*lead, *leaf.shape)):
            shape = (*lead, *spliced(leaf.shape, self._dim, self._dim + 1))
            raise error_for(list(_misfits(key, members, rows, shape)))
        return block


def _misfits(key: Key, members: Index, rows: Sequence[Any], shape: Shape) -> Iterator[Violation]:
    def form(row: Tensor) -> str:
        return f"{show_dtype(row.dtype)} on {row.device}"

    for member, row in zip(members, rows):
        problem = shape_problem(row, shape)
        if not problem and is_plain(rows[0]) and form(row) != form(rows[0]):
            problem = f"expected {form(rows[0])} like member {members[0]}, found {form(row)}"
        if problem:
            yield Violation(key, (member,), problem)


class Team:
    """The kinds of a stack, or of a dense composite as one kind along its last dim."""

    def __init__(self, given: Any) -> None:
        spec = simplified(given)
        if not spec.ndim or 0 in spec.shape[-1:]:
            raise SpecError(
                f"expected a dim of agents, found a composite of shape {tuple(spec.shape)}: "
                "pass a group's spec, such as env.agent_spec()"
            )
        self.shape: Shape = tuple(spec.shape)
        self.device: torch.device | None = spec.device
        self.dim: int = getattr(spec, "dim", getattr(given, "dim", spec.ndim - 1))
        if isinstance(spec, CompositeSpec):
            self.kinds = [Kind(range(self.shape[self.dim]), spec, self.dim)]
        else:
            self.kinds = [
                Kind(kind, stack_specs([model] * len(kind), self.dim), self.dim)
                for kind, model in zip(spec.kinds, spec._models())
            ]

    def read(self, data: Any) -> tuple[Entries, Frame]:
        """Takes apart data that has this team's shape behind any leading dims."""
        lead = leading(getattr(data, "batch_size", ()), len(self.shape))
        if not is_node(data) or data.batch_size[len(lead) :] != self.shape:
            found = tuple(data.batch_size) if is_node(data) else type(data).__name__
            raise SpecError(
                f"expected a tensordict whose batch size ends in {self.shape}, found {found}"
            )
        return Entries(data, len(lead) + self.dim), Frame.of(data, lead)

    def join(self, blocks: Sequence[Table], frame: Frame, nodes: Sequence[Container[Key]]) -> Any:
        """The team's data from each kind's blocks: dense for one kind, and otherwise lazy."""
        if len(self.kinds) == 1:
            return self.kinds[0].form.build(blocks[0], frame, nodes[0])
        axis = len(frame.lead) + self.dim
        members: list[Any] = [None] * self.shape[self.dim]
        for kind, table, seen in zip(self.kinds, blocks, nodes):
            columns = [block.unbind(axis) for block in table.values()]
            for i, *row in zip(kind.seats.members, *columns):
                members[i] = kind.member_form.build(dict(zip(table, row)), frame, seen)
        return lazy_stack(members, axis)


def require_batch(key: Key, value: Any, batch: Shape) -> None:
    """Raises unless an entry that the spec lacks has one part per agent."""
    shape = getattr(value, "shape", None)
    if shape is None or shape[: len(batch)] != batch:
        found = type(value).__name__ if shape is None else tuple(shape)
        raise fault(key, f"expected a shape that starts with {batch}, found {found}")
