"""Like agents side by side in one tensordict: where they lie, and how their data is checked."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.arrays import SIGNED
from marlspec.data.errors import Code, Key, Place, SpecError, Violation, error_for, fault
from marlspec.data.group import Entries, form_of, stacked_along
from marlspec.data.kinds import as_index
from marlspec.data.layout import Record
from marlspec.data.over_time import densified
from marlspec.data.ragged import Ragged
from marlspec.data.shapes import Shape, fits, leading, spliced
from marlspec.data.step_form import lists_of
from marlspec.data.teams import Values, by_name, entries_of, leaves_in, members_of
from marlspec.data.values import (
    MISSING,
    Names,
    describe,
    form_problem,
    has_tensors,
    is_lazy,
    is_node,
    named,
    names_of,
    show_form,
    table_of,
    tensordict_of,
    whole_shape,
)
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import layout_of
from marlspec.specs.mapping import as_key

Dense: TypeAlias = TensorDictBase | Mapping[str, Any]
"""Entries that have the agents side by side, where the spec has them."""
LEAVE_OUT = "leave it out with data.exclude(key)"


class Leading(NamedTuple):
    """What a view keeps of its data: the dims in front of the spec's, and the device."""

    shape: Shape
    names: Names = None
    device: torch.device | None = None

    @staticmethod
    def of(data: Any, shape: Shape) -> "Leading":
        if not is_node(data):
            return Leading(shape)
        names = names_of(data) if shape else None
        return Leading(shape, names and named(names[: len(shape)]), data.device)

    def tensordict(self, entries: Entries, shape: Shape) -> TensorDict:
        """One of entries that fit it, with `shape` behind these dims."""
        names = self.names and [*self.names, *[None] * len(shape)]
        return tensordict_of(entries, (*self.shape, *shape), self.device, names)


class Positions:
    """Where the members of one kind lie along the agent dim of a padded tensor."""

    def __init__(self, members: Sequence[int]) -> None:
        self.members, self._index = tuple(members), as_index(members)

    def take(self, whole: Tensor, axis: int, shape: Shape) -> Tensor:
        """This kind's part of the given shape, from the start of every other dim."""
        return whole[self._corner(axis, shape)]

    def put(self, whole: Tensor, axis: int, part: Tensor) -> None:
        """Writes `part` where `take` reads it."""
        signed = SIGNED.get(whole.dtype)
        if signed is not None:
            whole, part = whole.view(signed), part.view(signed)
        whole[self._corner(axis, part.shape)] = part

    def _corner(self, axis: int, shape: Shape) -> tuple[slice | Tensor, ...]:
        return tuple(self._index if i == axis else slice(size) for i, size in enumerate(shape))


class DenseForm(Positions):
    """The data of some members, by the `spec` that has them side by side along `dim`.

    Attributes:
        leaves: The leaves of `spec`, by key.
    """

    def __init__(self, members: Sequence[int], spec: CompositeSpec, dim: int) -> None:
        super().__init__(members)
        layout = layout_of(spec)
        self.spec, self._root, self._dim = spec, cast(Record, layout.root), dim
        self.leaves = {column.key: column.leaf for column in layout.columns}
        self._shapes: dict[object, Shape] = {}
        """The shape of each tensor, by the number of its column."""
        self._lists: dict[Key, Shape] = {}
        """The shape of one list, for each tensor with a dynamic dim."""
        for number, (key, leaf, _) in enumerate(layout.columns):
            if leaf.dtype is not None:
                self._shapes[number] = shape = tuple(leaf.shape)
                if leaf.is_dynamic:
                    self._lists[key] = shape[layout.batch_ndims[number] :]

    # From a team's data

    def of_part(self, part: Values, lead: Leading) -> TensorDict:
        """The checked tensordict of what `split_team` gives for these members."""
        if isinstance(part, list):
            entries = self._side_by_side([densified(member) for member in part], (), lead)
            return self._checked(entries, self._root, lead, None)
        return self._checked(part, self._root, lead, None)

    def _side_by_side(self, members: Values, above: Key, lead: Leading) -> Entries:
        """The entries of the members' own tensordicts."""
        entries: Entries = {}
        axis, places = len(lead.shape) + self._dim, [(member,) for member in self.members]
        for name, found in by_name(members, Place(above, (), places)).items():
            key, values = (*above, name), list(members_of(found))
            if key not in self.leaves and all(x is MISSING or is_node(x) for x in values):
                entries[name] = self._side_by_side(values, key, lead)
                continue
            leaf, shape = self.leaves.get(key), None
            if leaf is not None and leaf.dtype is not None:
                shape = spliced((*lead.shape, *leaf.shape), axis, axis + 1)
            if shape is not None and key in self._lists:
                lists = lists_of(values, len(shape) - len(self._lists[key]), self._lists[key])
                if isinstance(lists, Ragged):
                    entries[name] = lists.movedim(0, axis)
                    continue
            if violations := list(_misfits(values, shape, Place(key, (), places))):
                raise error_for(violations)
            entries[name] = stacked_along(values, axis)
        return entries

    # From a dense form

    def nested(self, dense: Dense) -> Dense:
        """A user's data as a dense tensordict, unless it is a dict of just tensors by name."""
        if is_node(dense):
            return densified(cast(TensorDictBase, dense)) if is_lazy(dense) else dense
        if not isinstance(dense, Mapping):
            raise SpecError(f"expected a tensordict, found {describe(dense)}")
        for name, value in dense.items():
            if type(name) is not str or type(value) is not Tensor:
                return TensorDict(self._with_lists(dense, ()))
        return dense

    def _with_lists(self, dense: Mapping[Any, Any], above: Key) -> Entries:
        """A dict in which Python lists under the keys with a dynamic dim are `Ragged`s."""
        entries = dict(dense)
        for name, value in dense.items() if self._lists else ():
            key = above + as_key(name)
            if type(value) is dict:
                entries[name] = self._with_lists(value, key)
            elif isinstance(value, list) and key in self._lists and has_tensors(value):
                entries[name] = _ragged(value, self._lists[key], key)
        return entries

    def read(self, dense: Dense, lead: Leading, above: Key = ()) -> TensorDict:
        """The checked tensordict of a `nested` form, which lies under the key `above`."""
        return self._checked(dense, self._root, lead, above)

    def leads(self, dense: Dense) -> list[Shape]:
        """What the dims of `dense` in front of the spec's may be, shortest first.

        A key of the spec tells, or else the batch size, which may omit the last dims. In a dict of
        other keys, all that can be seen is where the shapes have room for the members.
        """
        batch = tuple(getattr(dense, "batch_size", ()))
        shapes = []
        for key, tensor in leaves_in(dense):
            if not isinstance(tensor, Tensor):
                continue
            leaf = self.leaves.get(key)
            if leaf is not None and leaf.dtype is not None:
                shape = whole_shape(tensor)
                lead = leading(shape, leaf.ndim)
                if not batch or fits(shape[len(lead) :], leaf.shape):
                    return [lead]
            shapes.append(tuple(tensor.shape))
        own = tuple(self.spec.shape)
        if batch:
            lead = leading(batch, len(own))
            return [lead if batch[len(lead) :] == own else batch]
        if not shapes:
            return [()]
        starts = [shapes[0][:ndim] for ndim in range(len(shapes[0]))]
        return [x for x in starts if all(shape[: len(x + own)] == x + own for shape in shapes)]

    # From either

    def _checked(self, given: Any, record: Record, lead: Leading, above: Key | None) -> TensorDict:
        """A tensordict or a dict as a tensordict that fits `record`, which may be the same one.

        `above` is the key that it lies under, or `None` if it comes from a team's data.
        """
        front, nodes, shapes = lead.shape, record.entries, self._shapes
        is_tensordict = type(given) is TensorDict
        entries = table_of(given) if is_tensordict else entries_of(given) or {}
        changed: Entries = {}
        for name, value in entries.items():
            node = nodes.get(name)
            if type(value) is Tensor and node in shapes and value.shape == front + shapes[node]:
                continue
            if type(value) is TensorDict and type(node) is Record:
                fitted = self._checked(value, node, lead, above)
            else:
                fitted = self._fitted(value, record, name, lead, above)
            if fitted is not value:
                changed[name] = fitted
        is_whole = is_tensordict and not changed and given.device == lead.device
        if is_whole and given.batch_size == (*front, *record.fixed_shape):
            return cast(TensorDict, given)
        changed = {**entries, **changed}
        if lead.device is not None:
            changed = {name: value.to(lead.device) for name, value in changed.items()}
        return lead.tensordict(changed, record.fixed_shape)

    def _fitted(
        self, value: Any, record: Record, name: str, lead: Leading, above: Key | None
    ) -> Any:
        """An entry that isn't yet known to fit, in a form that does."""
        key, node = (*record.at.key, name), record.entries.get(name)
        batch, shape = (*lead.shape, *record.fixed_shape), self._shapes.get(node)
        if shape is not None:
            shape = lead.shape + shape
            if key in self._lists and isinstance(value, Tensor):
                lists = lists_of(value, len(batch) - 1, self._lists[key])
                value = lists if isinstance(lists, Ragged) else value
            problem = form_problem(value, shape)
        elif type(value) is dict or is_node(value):
            if is_lazy(value):
                value = densified(value)
            if not isinstance(node, Record):
                shape = getattr(value, "batch_size", ())
                own = shape[len(lead.shape) :] if shape[: len(batch)] == batch else None
                node = Record({}, record.at.child(name), own or record.fixed_shape, None)
            return self._checked(value, node, lead, above)
        elif isinstance(node, Record):
            problem = f"expected a tensordict or a dict, found {describe(value)}", Code.TYPE
        else:
            problem = _start_problem(value, batch)
        if problem is None:
            return value
        if above is not None:
            raise fault((*above, *key), problem[0], code=problem[1])
        if shape is not None:
            axis = len(lead.shape) + self._dim
            problem = form_problem(value.unbind(axis)[0], spliced(shape, axis, axis + 1)) or problem
        raise error_for([Violation(key, (member,), *problem) for member in self.members])


def leading_of_dense(parts: Sequence[tuple[DenseForm, Dense]]) -> Leading:
    """That of some data, each of which comes with its form. It raises if in doubt."""
    first, dense = parts[0]
    found = first.leads(dense)
    if len(found) > 1:
        others = [form.leads(other) for form, other in parts[1:]]
        found = [lead for lead in found if all(lead in leads for leads in others)] or found
    if len(found) > 1:
        raise SpecError(
            f"the dims in front of the agents' could be {' or '.join(map(str, found))}: "
            "pass tensordicts with their batch size, not dicts"
        )
    return Leading.of(dense, found[0] if found else ())


def _ragged(items: list[Any], shape: Shape, key: Key) -> Ragged:
    """Nested Python lists of tensors, with a level for each batch dim that these lack."""
    items = [_ragged(item, shape, key) if isinstance(item, list) else item for item in items]
    ndim = max(len(whole_shape(item)) for item in items if isinstance(item, Tensor)) - len(shape)
    lists = lists_of(items, max(ndim, 0), shape)
    if not isinstance(lists, Ragged):
        found = ", ".join(dict.fromkeys(map(describe, items)))
        problem = f"expected tensors of one dtype that end in shape {shape}, found {found}"
        raise fault(key, problem, code=Code.SHAPE)
    return lists


def _start_problem(value: object, batch: Shape) -> tuple[str, Code] | None:
    """What keeps `value` from having a shape that starts with `batch`."""
    shape = getattr(value, "shape", None)
    if shape is not None and shape[: len(batch)] == batch:
        return None
    found = type(value).__name__ if shape is None else tuple(shape)
    return f"expected a shape that starts with {batch}, found {found}", Code.SHAPE


def _misfits(values: Sequence[Any], shape: Shape | None, at: Place) -> Iterator[Violation]:
    """What keeps the members' values from lying side by side. Their spec may have a `shape`."""
    problems = {} if shape is None else dict(enumerate(form_problem(x, shape) for x in values))
    if any(problems.values()):
        yield from (at.violation(i, *problem) for i, problem in problems.items() if problem)
        return
    first = next(i for i, value in enumerate(values) if value is not MISSING)
    for i, value in enumerate(values):
        if i != first and form_of(value) != form_of(values[first]):
            expected = f"expected {show_form(values[first])} like member {at.members[first][0]}"
            problem = f"{expected}, found {show_form(value)}"
            if shape is None:
                yield at.violation(i, f"{problem}: {LEAVE_OUT}", Code.OTHER)
            else:
                yield at.violation(i, problem, Code.DTYPE)
