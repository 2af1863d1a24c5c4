"""A stack as a few dense blocks, one per kind: the plan that all views start from."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import BlockStack
from marlspec.data.blocks import Block, Values, named, regroup
from marlspec.data.errors import Key, SpecError, show_dtype
from marlspec.data.kinds import kinds_of
from marlspec.data.layout import Leading
from marlspec.data.shapes import Shape, leading
from marlspec.data.teams import dense_form, join_team, split_team
from marlspec.data.values import describe, is_lazy, is_node
from marlspec.envs.agents import kind_names, require_alike
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import as_stack, map_parts, representatives_of, take
from marlspec.specs.mapping import SpecMapping, leaves_of
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.specs.stacking import stack_specs
from marlspec.views.kind import Dense, Kind, fault

Form = tuple[Shape, torch.dtype | None, torch.device | None]
"""What one member has under a key. Non-tensor data has only a shape."""


def simplified(spec: TensorSpec) -> Any:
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
            return map_parts(spec, _densest)
        return stack_specs([_densest(representatives_of(spec)[0])] * spec.shape[spec.dim], spec.dim)
    if not isinstance(spec, CompositeSpec):
        return spec
    spec = map_parts(spec, _densest)
    dims = [stack.dim for _, stack in stacks_in(spec) if stack.dim < spec.ndim]
    return _densest(as_stack(spec, dims[0])) if dims else spec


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
            named kinds also if `given` is a lazy stack.
        ids: What errors call the members, in place of their positions.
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
            self.kinds = [self._kind(stack, own) for own in positions.values()]
            self.names: list[str] = list(positions)
            is_stack = is_stack or isinstance(given, LazyStackedTensorSpec)
        else:
            if is_stack:
                self.kinds = [self._kind(spec, own) for own in spec.kinds]
            else:
                _require_dense(spec, 0)
                self.kinds = [Kind(range(self.shape[self.dim]), spec, self.dim)]
            self.names = [f"kind_{i}" for i in range(len(self.kinds))]
        self._is_lazy = is_stack if lazy is None else lazy
        self._kinds = kinds_of(tuple(kind.members for kind in self.kinds))

    def split(self, data: TensorDictBase) -> tuple[list[Block], Leading]:
        """A checked block for each kind, of data that has this team's shape behind any dims."""
        if not is_node(data):
            raise self._misfit(type(data).__name__)
        batch = tuple(data.batch_size)
        shape = leading(batch, len(self.shape))
        if batch[len(shape) :] != self.shape:
            raise self._misfit(batch)
        lead = leading_of(data, shape)
        parts = split_team(data, self._kinds, len(shape) + self.dim)
        return [kind.checked(part, lead) for kind, part in zip(self.kinds, parts)], lead

    def holds_as_they_lie(self, data: TensorDictBase) -> bool:
        """Whether `data` is in contiguous blocks of just these kinds, which `split` hands on."""
        if type(data) is not BlockStack or data.kinds is not self._kinds:
            return False
        blocks = data.blocks
        return blocks is not None and all(map(Block.is_contiguous, blocks))

    def join(self, blocks: Sequence[Block], lead: Leading) -> TensorDictBase:
        """The inverse of `split`, in the team's own form. It takes the blocks over."""
        axis = len(lead.shape) + self.dim
        if self._is_lazy:
            return join_team([_contiguous(block) for block in blocks], self._kinds, axis)
        if len(blocks) == 1:
            return dense_form(blocks[0], axis)
        self._require_same_entries(blocks)
        (whole,) = regroup(blocks, self._kinds, self._kinds.as_one)
        return dense_form(cast(Block, whole), axis)

    def joined(self, parts: Sequence[Any]) -> Values | None:
        """All members' values from each kind's; `None` unless all have them, and alike."""
        if all(type(part) is list for part in parts):
            return self._kinds.by_member(parts)
        forms = {isinstance(p, Tensor) and (p.shape[1:], p.dtype, p.device) for p in parts}
        if len(forms) > 1 or False in forms:
            return None
        return parts[0] if len(parts) == 1 else self._kinds.join(parts, 0)

    def __repr__(self) -> str:
        noun = "kind" if len(self.kinds) == 1 else "kinds"
        return f"{self.shape[self.dim]} agents of {len(self.kinds)} {noun}"

    def _kind(self, stack: TensorSpec, members: Sequence[int]) -> Kind:
        spec = stack_specs([take(stack, self.dim, members[0])] * len(members), self.dim)
        _require_dense(spec, members[0])
        return Kind(members, spec, self.dim)

    def _require_same_entries(self, blocks: Sequence[Block]) -> None:
        """Raises unless the kinds' blocks fit into one dense tensordict."""
        first, *others = (dict(_forms(block, ())) for block in blocks)
        for name, kind, own in zip(self.names[1:], self.kinds[1:], others):
            if own == first:
                continue
            key = next(key for key in first | own if first.get(key) != own.get(key))
            expected, found = _show_form(first.get(key)), _show_form(own.get(key))
            problem = f"expected {expected} like kind {self.names[0]!r}, found {found}"
            raise fault((name, *key), f"{problem}: the group is dense", kind.members[:1])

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


def _forms(block: Block, above: Key) -> Iterator[tuple[Key, Form]]:
    for name, values in block.items():
        if isinstance(values, Block):
            yield from _forms(values, (*above, name))
        elif isinstance(values, Tensor):
            yield (*above, name), (tuple(values.shape[1:]), values.dtype, values.device)
        else:
            yield (*above, name), (tuple(values[0].shape), None, None)


def _show_form(form: Form | None) -> str:
    if form is None:
        return "no entry"
    shape, dtype, device = form
    if dtype is None:
        return f"non-tensor data of shape {shape}"
    return f"{show_dtype(dtype)} of shape {shape} on {device}"


def _require_dense(spec: TensorSpec, member: int) -> None:
    for key, _ in stacks_in(spec):
        problem = "expected a dense spec, found a stack of unlike members inside the stack"
        raise fault(key, f"{problem}: build a view of the inner stack", (member,))


def _contiguous(block: Block) -> Block:
    """Makes the tensors of a new block contiguous, in place."""
    for name, values in block.entries.items():
        if isinstance(values, Tensor):
            block.entries[name] = values.contiguous()
        elif type(values) is Block:
            _contiguous(values)
    return block


def leading_of(data: Any, shape: Shape) -> Leading:
    """What a view keeps of data that has the dims `shape` in front of the spec's."""
    if not is_node(data):
        return Leading(shape)
    # Asking a lazy stack of members would compare the names of them all.
    while is_lazy(data) and data.stack_dim >= len(shape) and not getattr(data, "blocks", None):
        data = data.tensordicts[0]
    names = named(data.names[: len(shape)]) if shape else None
    return Leading(shape, names, data.device)


def leading_of_dense(parts: Sequence[tuple[Kind, Dense]]) -> Leading:
    """The same for dense forms, each of which comes with its kind. It raises if in doubt."""
    first, dense = parts[0]
    found = first.leads(dense)
    if len(found) > 1:
        others = [kind.leads(other) for kind, other in parts[1:]]
        found = [lead for lead in found if all(lead in leads for leads in others)] or found
    if len(found) > 1:
        raise SpecError(
            f"the dims in front of the agents' could be {' or '.join(map(str, found))}: "
            "pass tensordicts with their batch size, not dicts"
        )
    return leading_of(dense, found[0] if found else ())


def as_nested(dense: Dense) -> Dense:
    """A dense form as a tensordict, unless it is a dict of just tensors by name."""
    if is_node(dense):
        return dense
    if not isinstance(dense, Mapping):
        raise SpecError(f"expected a tensordict, found {describe(dense)}")
    for name, value in dense.items():
        if type(name) is not str or type(value) is not Tensor:
            return TensorDict(dict(dense))
    return dense
