"""Our specs as TorchRL's and back, and our data in the form that TorchRL has."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl import data as rl

from marlspec.data.errors import Key, SpecError, fault, show_dtype
from marlspec.data.group_stack import GroupStack
from marlspec.data.ragged import Ragged
from marlspec.data.shapes import concrete
from marlspec.data.values import (
    describe,
    is_lazy,
    is_node,
    lazy_stack,
    names_of,
    table_of,
    tensordict_of,
)
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.composite_stack import LazyStackedCompositeSpec
from marlspec.specs.interface import is_composite, representatives_of
from marlspec.specs.leaves.discrete import (
    BinaryDiscreteTensorSpec,
    DiscreteTensorSpec,
    MultiDiscreteTensorSpec,
    MultiOneHotDiscreteTensorSpec,
    OneHotDiscreteTensorSpec,
)
from marlspec.specs.leaves.interface import arguments_of, interval_of
from marlspec.specs.leaves.non_tensor import NonTensorSpec
from marlspec.specs.leaves.ranges import (
    BoundedTensorSpec,
    UnboundedContinuousTensorSpec,
    UnboundedDiscreteTensorSpec,
)
from marlspec.specs.mapping import leaves_of
from marlspec.specs.stack import LazyStackedTensorSpec

_UNBOUNDED = UnboundedContinuousTensorSpec | UnboundedDiscreteTensorSpec


def exported(spec: Any, key: Key = (), bounded: frozenset[Key] = frozenset()) -> Any:
    """TorchRL's spec for ours, which lies under `key`.

    Under the keys `bounded` another member of a stack has bounds. TorchRL stacks only specs of
    one class, so an unbounded leaf gets its dtype's whole range there.
    """
    if isinstance(spec, LazyStackedTensorSpec):
        _require_alike(spec, key)
        bounded |= {k for k, leaf in _leaves(spec, key) if isinstance(leaf, BoundedTensorSpec)}
        members = [exported(member, key, bounded) for member in spec.unbind(spec.stack_dim)]
        stack = rl.Stacked if not is_composite(spec) else rl.StackedComposite
        return stack(*members, dim=spec.stack_dim)
    if key in bounded and isinstance(spec, _UNBOUNDED):
        ends = interval_of(spec).low, interval_of(spec).high
        spec = BoundedTensorSpec(*ends, spec.shape, spec.device, spec.dtype)
    if not isinstance(spec, CompositeSpec):
        return _exported_leaf(spec, key)
    composite = rl.Composite(shape=spec.shape, device=spec.device)
    for name, entry in spec.items():
        theirs = exported(entry, (*key, name), bounded)
        try:
            composite[name] = theirs
        except AttributeError:
            raise fault((*key, name), "TorchRL reserves this name: rename the key") from None
    return composite


def _exported_leaf(leaf: Any, key: Key) -> Any:
    common = {"shape": leaf.shape, "device": leaf.device, "dtype": leaf.dtype}
    match leaf:
        case NonTensorSpec():
            return rl.NonTensor(**common)
        case UnboundedContinuousTensorSpec() | UnboundedDiscreteTensorSpec():
            return rl.Unbounded(**common)
        case BinaryDiscreteTensorSpec():
            return rl.Binary(leaf.n, **common)
        case DiscreteTensorSpec():
            return rl.Categorical(leaf.n, **common)
        case BoundedTensorSpec():
            ends = (end.expand(concrete(leaf.shape)).clone() for end in arguments_of(leaf).values())
            return rl.Bounded(*ends, **common)
        case _ if 0 in leaf.shape[-1:]:
            # TorchRL's other classes can't sample a placeholder of no width.
            return rl.Binary(0, **common)
        case OneHotDiscreteTensorSpec():
            return rl.OneHot(leaf.n, **common)
        case MultiOneHotDiscreteTensorSpec():
            return rl.MultiOneHot(leaf.nvec.tolist(), **common)
        case MultiDiscreteTensorSpec() if not leaf.nvec.ndim:
            return rl.Categorical(int(leaf.nvec), **common)
        case MultiDiscreteTensorSpec():
            return rl.MultiCategorical(leaf.nvec, remove_singleton=False, **common)
    raise fault(key, f"expected one of marlspec's own specs, found {type(leaf).__name__}")


def _require_alike(stack: Any, key: Key) -> None:
    """TorchRL reads a key of a stack as one spec, and its data as one dtype."""
    forms: dict[Key, tuple[str, int]] = {}
    for (member, *_), representative in zip(stack.kinds, representatives_of(stack)):
        for inner, leaf in _leaves(representative, key):
            nodes = [(inner[:end], "a composite") for end in range(len(key), len(inner))]
            for name, form in [*nodes, (inner, _form(leaf))]:
                first, owner = forms.setdefault(name, (form, member))
                if first != form and owner != member:
                    raise fault(
                        name,
                        f"TorchRL can't stack {first} (member {owner}) with {form} (member "
                        f'{member}): give each kind its own group, with groups="kind"',
                    )


def _leaves(spec: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    """Like `leaves_of`, but it also goes into stacks of leaves."""
    for inner, leaf in leaves_of(spec, key):
        if isinstance(leaf, LazyStackedTensorSpec):
            for representative in representatives_of(leaf):
                yield from _leaves(representative, inner)
        else:
            yield inner, leaf


def _form(leaf: Any) -> str:
    is_box = isinstance(leaf, _UNBOUNDED | BoundedTensorSpec)
    dtype = "" if leaf.dtype is None else f" and dtype {show_dtype(leaf.dtype)}"
    return f"a {'box' if is_box else type(leaf).__name__} of rank {leaf.ndim}{dtype}"


def imported(spec: Any, key: Key = ()) -> TensorSpec:
    """Our spec for TorchRL's, which lies under `key`."""
    if not isinstance(spec, rl.TensorSpec):
        raise TypeError(f"expected a TorchRL spec or env, found {describe(spec)}")
    if isinstance(spec, rl.Stacked | rl.StackedComposite):
        members = [imported(member, key) for member in spec.unbind(spec.stack_dim)]
        stack = LazyStackedTensorSpec if not is_composite(members[0]) else LazyStackedCompositeSpec
        return stack(*members, dim=spec.stack_dim)
    if isinstance(spec, rl.Composite):
        entries = {
            name: imported(entry, (*key, name)) for name, entry in spec.items() if entry is not None
        }
        return CompositeSpec(entries, shape=spec.shape, device=spec.device)
    try:
        return _imported_leaf(spec)
    except (ValueError, RuntimeError) as error:
        raise fault(key, str(error)) from error


def _imported_leaf(leaf: Any) -> TensorSpec:
    common = {"shape": leaf.shape, "device": leaf.device, "dtype": leaf.dtype}
    # Subclasses come before their bases.
    match leaf:
        case rl.NonTensor():
            return NonTensorSpec(**common)
        case rl.Unbounded() if leaf.dtype.is_floating_point:
            return UnboundedContinuousTensorSpec(**common)
        case rl.Unbounded():
            return UnboundedDiscreteTensorSpec(**common)
        case rl.Bounded():
            return BoundedTensorSpec(leaf.low, leaf.high, **common)
        case rl.Binary() if not leaf.shape:
            return DiscreteTensorSpec(2, **common)
        case rl.Binary():
            return BinaryDiscreteTensorSpec(leaf.shape[-1], **common)
        case rl.MultiCategorical():
            return MultiDiscreteTensorSpec(_unbatched(leaf.nvec), **common)
        case rl.Categorical():
            return DiscreteTensorSpec(int(leaf.n), **common)
        case rl.MultiOneHot():
            return MultiOneHotDiscreteTensorSpec(leaf.nvec, **common)
        case rl.OneHot():
            return OneHotDiscreteTensorSpec(int(leaf.n), **common)
    raise SpecError(f"marlspec has no spec like TorchRL's {type(leaf).__name__}")


def _unbatched(nvec: Tensor) -> Tensor:
    """TorchRL repeats `nvec` over the whole shape, and ours covers only the last dims."""
    while nvec.ndim > 1 and len(nvec) and torch.equal(nvec, nvec[:1].expand_as(nvec)):
        nvec = nvec[0]
    return nvec


def exported_data(data: Any) -> Any:
    """New tensordicts of the same memory, in tensordict's own classes.

    TorchRL reads each key that a stack lists, and ours lists exclusive keys too. It has lists as
    plain tensors, so envs and agents that hold any lie apart in lazy stacks.
    """
    if not is_node(data):
        return data
    if data.ndim and _has_lists(data):
        return lazy_stack([exported_data(part) for part in data.unbind(0)], 0)
    if is_lazy(data):
        return lazy_stack([exported_data(member) for member in data.tensordicts], data.stack_dim)
    entries = {name: exported_data(entry) for name, entry in data.items()}
    return tensordict_of(entries, data.batch_size, data.device, names_of(data))


def _has_lists(value: Any) -> bool:
    if type(value) is TensorDict:
        return any(map(_has_lists, table_of(value).values()))
    if type(value) is GroupStack:
        return any(map(_has_lists, value.group.tensordicts))
    return isinstance(value, Ragged)
