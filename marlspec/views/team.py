"""A stack as a few dense blocks, one per kind: the plan that all views start from."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.blocks import Block, Values
from marlspec.data.errors import Key, Place, SpecError
from marlspec.data.kinds import as_index, kinds_of
from marlspec.data.shapes import Shape, leading
from marlspec.data.teams import dense_form, join_team, split_team
from marlspec.data.values import is_node
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import as_stack, map_parts, representatives_of
from marlspec.specs.mapping import SpecMapping, leaves_of
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.specs.stacking import stack_specs
from marlspec.views.template import Leading, Template, fault

# torch can't scatter these dtypes, so their bits travel as signed integers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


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
            return map_parts(spec, _densest)
        return stack_specs([_densest(representatives_of(spec)[0])] * spec.shape[spec.dim], spec.dim)
    if not isinstance(spec, CompositeSpec):
        return spec
    spec = map_parts(spec, _densest)
    dims = [stack.dim for _, stack in stacks_in(spec) if stack.dim < spec.ndim]
    return _densest(as_stack(spec, dims[0])) if dims else spec


def stacks_in(spec: Any, key: Key = ()) -> Iterator[tuple[Key, LazyStackedTensorSpec]]:
    """The outermost lazy stacks in a spec."""
    if isinstance(spec, LazyStackedTensorSpec):
        yield key, spec
    elif isinstance(spec, CompositeSpec):
        for name, entry in spec.items():
            yield from stacks_in(entry, (*key, name))


class Positions:
    """Where the members of one kind lie along the agent dim of a padded tensor."""

    def __init__(self, members: Sequence[int]) -> None:
        self.members, self._index = tuple(members), as_index(members)

    def take(self, whole: Tensor, axis: int, shape: Shape) -> Tensor:
        """This kind's part of the given shape, from the start of every other dim."""
        return whole[self._corner(axis, shape)]

    def put(self, whole: Tensor, axis: int, part: Tensor) -> None:
        """Writes `part` where `take` reads it."""
        signed = _SIGNED.get(whole.dtype)
        if signed is not None:
            whole, part = whole.view(signed), part.view(signed)
        whole[self._corner(axis, part.shape)] = part

    def _corner(self, axis: int, shape: Shape) -> tuple[Any, ...]:
        return tuple(self._index if i == axis else slice(size) for i, size in enumerate(shape))


class Kind(Positions):
    """The members of one kind, with the `spec` that has them side by side along the agent dim."""

    def __init__(self, members: Sequence[int], spec: Any, dim: int) -> None:
        for key, _ in stacks_in(spec):
            problem = "expected a dense spec, found a stack of unlike members inside the stack"
            raise fault(key, f"{problem}: build a view of the inner stack", (members[0],))
        super().__init__(members)
        self.spec: CompositeSpec = spec
        self.leaves, self.template = dict(leaves_of(spec)), Template(spec, dim)
        self.at = Place(members=[(member,) for member in members])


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
                for kind, model in zip(spec.kinds, representatives_of(spec))
            ]
        self._kinds = kinds_of(tuple(kind.members for kind in self.kinds))

    def split(self, data: TensorDictBase) -> tuple[list[Block], Leading]:
        """A checked block for each kind, of data that has this team's shape behind any dims."""
        batch = tuple(data.batch_size) if is_node(data) else None
        shape = leading(batch or (), len(self.shape))
        if batch is None or batch[len(shape) :] != self.shape:
            found = type(data).__name__ if batch is None else batch
            hint = ": for a batched env, build the view of agent_spec()" * (len(self.shape) > 1)
            raise SpecError(
                f"expected a tensordict whose batch size ends in {self.shape}, found {found}{hint}"
            )
        lead, parts = Leading.of(data, shape), split_team(data, self._kinds, len(shape) + self.dim)
        return [k.template.checked(part, lead, k.at) for k, part in zip(self.kinds, parts)], lead

    def holds_as_they_lie(self, data: Any) -> bool:
        """Whether `data` is in contiguous blocks of just these kinds, which `split` hands on."""
        blocks = getattr(data, "blocks", None)
        is_ours = blocks is not None and data.kinds is self._kinds
        return is_ours and all(map(Block.is_contiguous, blocks or ()))

    def join(self, blocks: Sequence[Block], lead: Leading) -> TensorDictBase:
        """The inverse of `split`: dense for one kind, and otherwise lazy."""
        axis = len(lead.shape) + self.dim
        if len(blocks) == 1:
            return dense_form(blocks[0], axis)
        return join_team([_contiguous(block) for block in blocks], self._kinds, axis)

    def joined(self, parts: Sequence[Any]) -> Values | None:
        """All members' values from each kind's; `None` unless all have them, and alike."""
        if all(type(part) is list for part in parts):
            return self._kinds.by_member(parts)
        forms = {isinstance(p, Tensor) and (p.shape[1:], p.dtype, p.device) for p in parts}
        if len(forms) > 1 or False in forms:
            return None
        return parts[0] if len(parts) == 1 else self._kinds.join(parts, 0)

    def __repr__(self) -> str:
        return (
            f"{self.shape[self.dim]} agents of {len(self.kinds)} kind{'s' * (len(self.kinds) > 1)}"
        )


def _contiguous(values: Any) -> Any:
    if type(values) is Block:
        return values.like({name: _contiguous(inner) for name, inner in values.items()})
    return values if type(values) is list else values.contiguous()
