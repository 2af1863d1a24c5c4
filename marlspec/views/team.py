"""A stack as a dense spec for each kind: the plan that the views start from."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from marlspec.data.errors import Key, SpecError, fault
from marlspec.data.kinds import kinds_of
from marlspec.data.over_time import densified
from marlspec.data.shapes import Shape, leading, spliced
from marlspec.data.teams import join_team, leaves_in, split_team
from marlspec.data.values import MISSING, describe, is_node, show_form
from marlspec.envs.agents import kind_names, require_alike
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import as_stack, map_parts, representatives_of, take
from marlspec.specs.mapping import SpecMapping, leaves_of
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.specs.stacking import stack_specs
from marlspec.views.dense import DenseForm, Leading


def simplified(spec: TensorSpec) -> Any:
    """A copy of a view's spec that is lazy only where members differ, and then at the top."""
    if not isinstance(spec, SpecMapping):
        raise SpecError(
            f"expected a composite or a stack of composites, found {type(spec).__name__}: "
            "use stack.select(key), not stack[key]"
        )
    if -1 in spec.shape:
        raise SpecError(f"expected fixed batch dims, found a dynamic one in {spec!r}")
    return _densest(spec)


def require_fixed_shapes(spec: TensorSpec) -> None:
    """Raises for a dynamic dim in a composite or a stack of them."""
    if not isinstance(spec, SpecMapping):
        return
    for key, leaf in leaves_of(spec):
        if leaf.is_dynamic:
            problem = f"expected a fixed shape, found the dynamic shape {tuple(leaf.shape)}"
            ways_out = "use ByKind, add PadSequences to the env, or pass spec.exclude(key)"
            raise fault(key, f"{problem}: {ways_out}")
    if spec.is_dynamic:
        raise SpecError(f"expected fixed batch dims, found a dynamic one in {spec!r}")


def _densest(spec: Any) -> Any:
    if isinstance(spec, LazyStackedTensorSpec):
        if len(spec.kinds) > 1:
            return map_parts(spec, _densest)
        return _repeated(_densest(representatives_of(spec)[0]), spec.shape[spec.dim], spec.dim)
    if not isinstance(spec, CompositeSpec):
        return spec
    spec = map_parts(spec, _densest)
    dims = [stack.dim for _, stack in stacks_in(spec) if stack.dim < spec.ndim]
    return _densest(as_stack(spec, dims[0])) if dims else spec


def _repeated(member: TensorSpec, count: int, dim: int) -> Any:
    """The spec of so many such members. `torch.stack` would keep dynamic ones apart."""
    if not member.is_dynamic:
        return stack_specs([member] * count, dim)
    return member.unsqueeze(dim).expand(spliced(tuple(member.shape), dim, dim, (count,))).clone()


def stacks_in(spec: TensorSpec, key: Key = ()) -> Iterator[tuple[Key, LazyStackedTensorSpec]]:
    """The outermost lazy stacks in a spec."""
    if isinstance(spec, LazyStackedTensorSpec):
        yield key, spec
    elif isinstance(spec, CompositeSpec):
        for name, entry in spec.items():
            yield from stacks_in(entry, (*key, name))


class Team:
    """The kinds of a stack, or of a dense composite as one kind along its last dim.

    Args:
        given: The team's spec.
        members: The positions of each named kind. By default the specs tell the kinds apart.
        lazy: Whether `join` gives a lazy stack. By default it does if the specs differ, and for
            named kinds or dynamic dims also if `given` is a lazy stack.
        ids: What errors call the members, in place of their positions.

    Attributes:
        forms: That of each kind's data.
    """

    def __init__(
        self,
        given: TensorSpec,
        members: Mapping[str, Iterable[int]] | None = None,
        lazy: bool | None = None,
        ids: Sequence[Hashable] | None = None,
    ) -> None:
        spec = simplified(given)
        if not spec.ndim or 0 in spec.shape[-1:]:
            raise SpecError(
                f"expected a dim of agents, found a composite of shape {tuple(spec.shape)}: "
                "pass a group's spec, such as env.agent_spec()"
            )
        self.shape: Shape = tuple(spec.shape)
        self.device: torch.device | None = spec.device
        self.dim: int = getattr(spec, "dim", getattr(given, "dim", spec.ndim - 1))
        is_stack = not isinstance(spec, CompositeSpec)
        if members is not None:
            stack = spec if is_stack else as_stack(spec, self.dim)
            positions = _sorted_out(members, self.shape[self.dim])
            require_alike(positions, kinds_of(stack.kinds), ids or range(self.shape[self.dim]))
            self.forms = [self._form(stack, own) for own in positions.values()]
            self.names: list[str] = list(positions)
        else:
            if is_stack:
                self.forms = [self._form(spec, own) for own in spec.kinds]
            else:
                _require_dense(spec, 0)
                self.forms = [DenseForm(range(self.shape[self.dim]), spec, self.dim)]
            self.names = [f"kind_{i}" for i in range(len(self.forms))]
        if members is not None or spec.is_dynamic:
            is_stack = is_stack or isinstance(given, LazyStackedTensorSpec)
        self._is_lazy = is_stack if lazy is None else lazy
        self.kinds = kinds_of(tuple(form.members for form in self.forms))

    def parts_of(self, data: TensorDictBase) -> tuple[list[TensorDict], Leading]:
        """Each kind's checked part of data that has this team's shape behind any dims."""
        if not is_node(data):
            raise self._misfit(type(data).__name__)
        batch = tuple(data.batch_size)
        shape = leading(batch, len(self.shape))
        if batch[len(shape) :] != self.shape:
            raise self._misfit(batch)
        axis = len(shape) + self.dim
        data = densified(data, axis) if axis else data
        lead, parts = Leading.of(data, shape), split_team(data, self.kinds, axis, to=axis)
        return [form.of_part(part, lead) for form, part in zip(self.forms, parts)], lead

    def join(self, parts: Sequence[TensorDict], lead: Leading) -> TensorDictBase:
        """The inverse of `parts_of`, in the team's own form."""
        axis = len(lead.shape) + self.dim
        data = join_team(parts, self.kinds, axis, axis, lazy=self._is_lazy)
        if not self._is_lazy and type(data) is not TensorDict:
            self._require_same_entries(parts, axis)
        return data

    def __repr__(self) -> str:
        noun = "kind" if len(self.forms) == 1 else "kinds"
        return f"{self.shape[self.dim]} agents of {len(self.forms)} {noun}"

    def _form(self, stack: TensorSpec, members: Sequence[int]) -> DenseForm:
        spec = _repeated(take(stack, self.dim, members[0]), len(members), self.dim)
        _require_dense(spec, members[0])
        return DenseForm(members, spec, self.dim)

    def _require_same_entries(self, parts: Sequence[TensorDict], axis: int) -> None:
        """Raises unless the kinds' leaves fit into one dense tensordict."""
        first, *others = (dict(leaves_in(part)) for part in parts)
        for name, form, own in zip(self.names[1:], self.forms[1:], others):
            for key in first | own:
                expected, found = (show_form(x.get(key, MISSING), [axis]) for x in (first, own))
                if expected != found:
                    problem = f"expected {expected} like kind {self.names[0]!r}, found {found}"
                    raise fault((name, *key), f"{problem}: the group is dense", form.members[:1])

    def _misfit(self, found: object) -> SpecError:
        problem = f"expected a tensordict whose batch size ends in {self.shape}, found {found}"
        if len(self.shape) > 1:
            problem += ": for a batched env, build the view of agent_spec()"
        return SpecError(problem)


def _sorted_out(members: Mapping[str, Iterable[int]], count: int) -> dict[str, tuple[int, ...]]:
    """Each kind's positions in rising order, and the kinds in the order of their first ones."""
    if not isinstance(members, Mapping):
        raise SpecError(f"expected a dict from names to positions, found {describe(members)}")
    listed = {}
    for name, positions in members.items():
        if not isinstance(name, str):
            raise SpecError(f"expected a string as a kind's name, found {name!r}")
        try:
            listed[name] = [operator.index(position) for position in positions]
        except TypeError:
            problem = f"expected a list of positions, found {positions!r}"
            raise SpecError(f"kind {name!r}: {problem}") from None
    return kind_names(listed, {"agents": range(count)})["agents"]


def _require_dense(spec: TensorSpec, member: int) -> None:
    for key, _ in stacks_in(spec):
        problem = "expected a dense spec, found a stack of unlike members inside the stack"
        raise fault(key, f"{problem}: build a view of the inner stack", (member,))
