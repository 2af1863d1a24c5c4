"""Lazy stacks of specs, which do their work once per kind."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from textwrap import indent
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from marlspec.data import shapes
from marlspec.data.arrays import is_object_array
from marlspec.data.errors import Code, Place, SpecError, plural, show_dtype, show_some
from marlspec.data.kinds import Kinds, Partition, crossed, joined_by, sorted_by
from marlspec.data.layout import Node, Stack
from marlspec.data.shapes import Shape
from marlspec.data.stacks import SplitError, StackForm, pooled, split_all
from marlspec.data.teams import Values, members_of
from marlspec.data.values import whole_shape
from marlspec.specs import indexing
from marlspec.specs.audit import Audit
from marlspec.specs.base import Columns, TensorSpec
from marlspec.specs.cache import Cached
from marlspec.specs.indexing import Selection


@dataclass
class _Arrangement:
    kinds: Kinds
    shape: torch.Size
    form: StackForm | None = None
    variants: Kinds | None = None


class LazyStackedTensorSpec(TensorSpec):
    """Leaf specs side by side along `dim`, without padding.

    The members share class, rank, dtype and device, and may differ in sizes and bounds. A value is
    one tensor if their shapes agree, and otherwise a list with a tensor per member.

    >>> from marlspec import BoundedTensorSpec
    >>> stack = LazyStackedTensorSpec(BoundedTensorSpec(0, 1, 2), BoundedTensorSpec(0, 1, 3))
    >>> stack.shape, stack.zero()
    (torch.Size([2, -1]), [tensor([0., 0.]), tensor([0., 0., 0.])])
    """

    _is_stack = True
    _borrowed = False
    """Whether the members are another spec's, as in a slice."""

    _held: list[Any]
    """The members, or until someone asks for those, *models* that each stand for several."""
    _alike: Kinds | None = None
    """The positions that each model stands for; `None` once the members are held."""

    def __init__(self, *specs: TensorSpec, dim: int = 0) -> None:
        if not specs:
            raise SpecError("expected at least one spec to stack, found none")
        for i, spec in enumerate(specs):
            if not isinstance(spec, TensorSpec):
                raise TypeError(f"member {i}: expected a spec, found {type(spec).__name__}")
        self._held = list(specs)
        self._dim = shapes.as_dim(dim, specs[0].ndim + 1)
        self._cache: Cached[_Arrangement] = Cached()
        self._plan()

    @property
    def stack_dim(self) -> int:
        """The dim along which the members lie."""
        return self._dim

    @property
    def dim(self) -> int:
        """The same as `stack_dim`."""
        return self._dim

    @property
    def kinds(self) -> Partition:
        """The positions of equal members, in order of first appearance. Always up to date."""
        return self._plan().kinds.members

    @property
    def shape(self) -> torch.Size:
        return self._plan().shape

    @property
    def ndim(self) -> int:
        # Without the plan, so that a loop that changes each member doesn't plan anew each time.
        return self._held[0].ndim + 1  # type: ignore[no-any-return]

    @property
    def dtype(self) -> Any:
        return self._held[0].dtype

    @property
    def device(self) -> torch.device | None:
        return self._held[0].device  # type: ignore[no-any-return]

    @property
    def is_dynamic(self) -> bool:
        return any(representative.is_dynamic for representative in self._representatives())

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        if shapes.as_dim(dim, self.ndim) == self._dim:
            return tuple(self._members())
        return super().unbind(dim)

    def __getitem__(self, index: Any) -> Any:
        items = indexing.index_items(index, self.ndim)
        used = [item for item in items if item is not None]
        if all(getattr(item, "ndim", 1) == 1 for item in used):
            selection = indexing.select(used.pop(self._dim), self._count)
            if all(map(indexing.is_everything, used)):
                return _with_new_dims(self._chosen(selection), items)
            if isinstance(selection, int) and self._model(selection)._is_stack:
                return _with_new_dims(self._members()[selection][tuple(used)], items)
        raise IndexError(
            f"a lazy stack can be indexed only along its stack dim {self._dim}, "
            f"as in stack[{':, ' * self._dim}i]; found {index!r}"
        )

    def __repr__(self) -> str:
        lines = [f"shape={tuple(self.shape)}, stack_dim={self._dim},"]
        for kind, representative in zip(self.kinds, self._representatives()):
            noun = plural("member", len(kind))
            lines.append(f"{noun} {show_some(kind, 4)}: {representative!r},")
        body = indent("\n".join(lines), "    ")
        return f"{type(self).__name__}(\n{body}\n)"

    # Members and models

    @classmethod
    def _of(
        cls, held: list[Any], alike: Kinds | None, dim: int, plan: _Arrangement | None = None
    ) -> Self:
        """A stack that holds these specs. Nobody else may hold a model that can be changed."""
        stack = object.__new__(cls)
        stack._held, stack._alike, stack._dim, stack._cache = held, alike, dim, Cached()
        stack._cache.put(plan or stack._make_plan())
        return stack

    @property
    def _count(self) -> int:
        return len(self._held) if self._alike is None else self._alike.count

    def _model(self, position: int) -> Any:
        """What is held for a position: a spec to read, which may stand for other members too."""
        return self._held[position if self._alike is None else self._alike.numbers[position]]

    def _members(self) -> list[Any]:
        """The members themselves. They are held from now on, since the caller may change them."""
        if self._alike is not None:
            self._held = [self._held[number]._replica() for number in self._alike.numbers]
            self._alike = None
        return self._held

    def _chosen(self, selection: Selection) -> Any:
        """One member itself, or a stack of some."""
        if isinstance(selection, int):
            return self._members()[selection]
        if not selection:
            return self._take(self._dim, selection)
        members = self._members()
        part = type(self)(*[members[i] for i in selection], dim=self._dim)
        part._borrowed = True
        return part

    # Kinds

    def _representatives(self) -> list[Any]:
        """A spec for each kind, which does the work for all of its members."""
        return [self._model(kind[0]) for kind in self.kinds]

    def _sorted_by(self, label: Callable[[Any], Hashable]) -> Kinds:
        labels = map(label, self._held)
        return sorted_by(labels) if self._alike is None else joined_by(self._alike, labels)

    def _variants(self) -> Kinds:
        """The kinds, split further where equal members list their keys in different orders."""
        plan = self._plan()
        if plan.variants is None:
            plan.variants = crossed(plan.kinds, self._sorted_by(lambda spec: spec._key_order()))
        return plan.variants

    def _plan(self) -> _Arrangement:
        return self._cache.get(self._make_plan)

    def _make_plan(self) -> _Arrangement:
        """Sorts the members into kinds, and checks that these can stand side by side."""
        kinds = self._sorted_by(lambda spec: spec._signature())
        firsts = {kind[0]: self._model(kind[0]) for kind in kinds.members}
        for i, spec in firsts.items():
            if spec._leaves_only != self._leaves_only:
                sort = "a leaf" if self._leaves_only else "a composite"
                raise SpecError(f"member {i}: expected {sort}, found {type(spec).__name__}")
        expected = self._traits(firsts[0])
        for i, spec in firsts.items():
            for name, value in self._traits(spec).items():
                if value != expected[name]:
                    raise SpecError(
                        f"member {i}: expected {name} {expected[name]} like member 0, found {value}"
                    )
        shape = shapes.common((spec.shape for spec in firsts.values()), -1)
        shape = shapes.spliced(shape, self._dim, self._dim, (kinds.count,))
        return _Arrangement(kinds, torch.Size(shape))

    def _traits(self, member: Any) -> dict[str, Any]:
        """What all members must share."""
        return {
            "class": type(first_leaf(member)).__name__,
            "rank": member.ndim,
            "dtype": show_dtype(member.dtype),
            "device": member.device,
        }

    def _of_kinds(self, representatives: Sequence[Any], dim: int) -> Self:
        """A stack with these members in place of each kind's."""
        return self._of([spec._fork() for spec in representatives], self._plan().kinds, dim)

    def _each(self, change: Callable[[Any], Any], dim: int | None = None) -> Self:
        representatives = [change(representative) for representative in self._representatives()]
        return self._of_kinds(representatives, self._dim if dim is None else dim)

    def _dense_if_alike(self) -> Any:
        """One dense spec if all members are equal, and otherwise this stack."""
        first, dim = self._model(0), self._dim
        if len(self.kinds) > 1 or dim > first._free_ndim:
            return self
        return first.unsqueeze(dim).expand(shapes.spliced(first.shape, dim, dim, (self._count,)))

    # Copies and shapes

    def _signature(self) -> Hashable:
        signatures = [representative._signature() for representative in self._representatives()]
        return self._dim, self._plan().kinds.signature, tuple(signatures)

    def _key_order(self) -> Hashable:
        variants = self._variants()
        orders = [self._model(kind[0])._key_order() for kind in variants.members]
        return type(self), variants.signature, *orders

    def _fork(self) -> Self:
        variants = self._variants()
        models = [self._model(kind[0])._fork() for kind in variants.members]
        return self._of(models, variants, self._dim, self._plan())

    def _to(self, dest: torch.device | torch.dtype) -> Self:
        return self._each(lambda member: member._to(dest))

    @property
    def _free_ndim(self) -> int:
        free: int = self._held[0]._free_ndim
        return free + 1 if self._dim <= free else free

    def _expand(self, ndim: int, sizes: Shape) -> Self:
        new = shapes.expanded(self.shape[:ndim], sizes)
        dim = self._dim + len(sizes) - ndim
        if self._dim >= ndim:
            return self._each(lambda member: member._expand(ndim, sizes), dim)
        inner = shapes.spliced(sizes, dim, dim + 1)
        stack = self._each(lambda member: member._expand(ndim - 1, inner), dim)
        if new[dim] == self._count:
            return stack
        return stack._take(dim, [0] * new[dim])  # type: ignore[no-any-return]

    def _regroup(self, start: int, stop: int, sizes: Shape) -> Any:
        dim = self._dim
        if stop <= dim:
            new_dim = dim + len(sizes) - (stop - start)
            return self._each(lambda member: member._regroup(start, stop, sizes), new_dim)
        if start > dim:
            return self._each(lambda member: member._regroup(start - 1, stop - 1, sizes))
        old = self.shape[start:stop]
        sizes = shapes.regrouped(old, sizes)
        before = math.prod(old[: dim - start])
        for i, size in enumerate(sizes):
            if size == self._count and math.prod(sizes[:i]) == before:
                inner = shapes.spliced(sizes, i, i + 1)
                return self._each(lambda m: m._regroup(start, stop - 1, inner), start + i)  # noqa: B023
        if 0 in old:
            return self._model(0).unsqueeze(dim)._regroup(start, stop, sizes)
        if -1 in old:
            raise SpecError(f"can't join the stack dim with a dim of varying size in {tuple(old)}")
        # The stack dim is split, or joined with another: each position becomes a member.
        cells: list[Any] = [self]
        for size in old:
            cells = [cell._take(start, i) for cell in cells for i in range(size)]
        for size in reversed(sizes):
            cells = [
                type(self)(*cells[i : i + size], dim=start) for i in range(0, len(cells), size)
            ]
        return cells[0]

    def _take(self, dim: int, selection: Selection) -> Any:
        if dim != self._dim:
            inner = dim - 1 if dim > self._dim else dim
            drops_earlier_dim = dim < self._dim and isinstance(selection, int)
            new_dim = self._dim - 1 if drops_earlier_dim else self._dim
            return self._each(lambda member: member._take(inner, selection), new_dim)
        if isinstance(selection, int):
            return self._model(selection)._fork()
        if not selection:
            return self._model(0).unsqueeze(dim)._take(dim, [])
        numbers = self._variants().numbers
        alike = sorted_by(numbers[i] for i in selection)
        models = [self._model(selection[kind[0]])._fork() for kind in alike.members]
        return self._of(models, alike, dim)

    def _alike_along(self, dim: int) -> Kinds:
        if dim == self._dim:
            return self._variants()
        inner = dim - 1 if dim > self._dim else dim
        sortings: list[Kinds] = [spec._alike_along(inner) for spec in self._representatives()]
        return reduce(crossed, sortings)

    # Values, taken apart into those of the members and put together again

    @property
    def _uneven_dim(self) -> int | None:
        if not self._leaves_only:
            return None
        representatives = self._representatives()
        uneven = len({representative.shape for representative in representatives}) > 1
        nested = any(representative._uneven_dim is not None for representative in representatives)
        return self._dim if uneven or nested else None

    def _form(self) -> StackForm:
        plan = self._plan()
        plan.form = plan.form or self._make_form()
        return plan.form

    def _make_form(self) -> StackForm:
        kinds = self._plan().kinds
        if self.dtype is None:
            return StackForm(kinds, self._dim, "objects")
        return StackForm(kinds, self._dim, "tensors" if self._uneven_dim is None else "uneven")

    def _split_raw(self, raw: Any) -> Sequence[Values]:
        form = self._form()
        if isinstance(raw, np.ndarray | Tensor) and self.dtype is not None:
            leaf = first_leaf(self)
            axis = raw.ndim - self.ndim + leaf.ndim - len(leaf._raw_shape) + self._dim
            if 0 <= axis < raw.ndim and raw.shape[axis] == self._count:
                front: Any = (slice(None),) * axis
                return form.kinds.by_kind([raw[(*front, i)] for i in range(self._count)])
            raise SplitError(f"expected shape {tuple(self.shape)}, found {tuple(raw.shape)}")
        return form.split(raw, len(self._lead(raw) or ()))

    def _join_raw(self, members: list[Any], lead_ndim: int) -> Any:
        forms = {part.shape if isinstance(part, np.ndarray) else None for part in members}
        dense = self._uneven_dim is None and len(forms) == 1 and None not in forms
        if dense and self.dtype is not None and self._dim < self._free_ndim:
            return np.stack(members, lead_ndim + self._dim)
        return members

    def _lead(self, x: Any) -> Shape | None:
        if isinstance(x, list | tuple):
            return self._model(0)._lead(x[0]) if x else None
        shape = getattr(x, "shape", None) if not isinstance(x, Tensor) else None
        if isinstance(x, Tensor) and not x.is_nested:
            shape = whole_shape(x)
        return shapes.leading(shape, self.ndim) if isinstance(shape, tuple) else None

    def _node(self, at: Place, columns: Columns) -> Node:
        pairs = zip(self._representatives(), self._form().places(at))
        return Stack(self._form(), [spec._node(place, columns) for spec, place in pairs], at)

    def _audit(self, values: Values, at: Place, audit: Audit) -> None:
        form, splits, kept = self._form(), [], []
        for i, value in enumerate(members_of(values)):
            try:
                splits.append(form.split(value, len(at.lead)))
            except SplitError as error:
                audit.add(at.violation(i, str(error), Code.SHAPE))
            else:
                kept.append(i)
        places = form.places(at if len(kept) == len(values) else at.only(kept))
        for spec, part, place in zip(self._representatives(), pooled(splits), places):
            spec._audit(part, place, audit)

    def _converted(
        self, step: str, parts: Sequence[Values], at: Place
    ) -> Iterable[Sequence[Values]]:
        """For each value that was split into `parts`, what a step makes of each kind's part."""
        form = self._form()
        kinds = zip(self._representatives(), parts, form.places(at))
        return form.unpooled([getattr(spec, step)(part, place) for spec, part, place in kinds])

    def _project(self, values: Values, at: Place) -> Values:
        form, lead_ndim = self._form(), len(at.lead)
        results = self._converted("_project", form.split_each(values, at, lead_ndim), at)
        return [form.join(parts, lead_ndim) for parts in results]

    def _to_numpy(self, values: Values, at: Place) -> list[Any]:
        form, lead_ndim = self._form(), len(at.lead)
        results = self._converted("_to_numpy", form.split_each(values, at, lead_ndim), at)
        by_member = [form.kinds.by_member(map(members_of, parts)) for parts in results]
        return [self._join_raw(members, lead_ndim) for members in by_member]

    def _encode(self, values: Values, at: Place) -> Values:
        form, results = self._form(), []
        raws = [list(raw) if is_object_array(raw) else raw for raw in members_of(values)]
        encoded = self._converted("_encode", split_all(raws, at, self._split_raw), at)
        for outer, parts in enumerate(encoded):
            members = form.kinds.by_member(map(members_of, parts))
            leads = [self._model(i)._encoded_lead(member) for i, member in enumerate(members)]
            agreed = min((lead for lead in leads if lead is not None), key=len, default=())
            for i, lead in enumerate(leads):
                if lead is None and agreed and not self._leaves_only:
                    members[i] = members[i].expand(*agreed, *members[i].shape)
                elif lead not in (None, agreed):
                    problem = f"expected leading dims {agreed} like other members, found {lead}"
                    raise at.only([outer]).inside([i]).error(0, problem, Code.SHAPE)
            results.append(form.join(form.kinds.by_kind(members), len(agreed)))
        return results


def _with_new_dims(spec: Any, items: list[Any]) -> Any:
    """The result of an index, with a dim for each `None` among its items."""
    for dim, item in enumerate(item for item in items if not isinstance(item, int)):
        if item is None:
            spec = spec.unsqueeze(dim)
    return spec


def first_leaf(spec: Any) -> Any:
    """A leaf itself, or the first one in a stack of leaves."""
    return first_leaf(spec._model(0)) if isinstance(spec, LazyStackedTensorSpec) else spec
