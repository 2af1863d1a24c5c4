"""Which distribution a spec gets, and how a network's output is shared out among its leaves."""

from functools import lru_cache
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributions import Distribution

from marlspec.data.compiling import constant
from marlspec.data.errors import Key, Place, SpecError
from marlspec.data.ragged import Ragged
from marlspec.data.values import describe, is_plain
from marlspec.policies.distributions.base import LeafPlan, Plan
from marlspec.policies.distributions.categorical import ChoicePlan
from marlspec.policies.distributions.items import EachPlan, PickPlan
from marlspec.policies.distributions.joint import JointPlan
from marlspec.policies.distributions.normal import RealPlan
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import entries_in, free_ndim, layout_of, representatives_of, take
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.specs.leaves.interface import takes_mask
from marlspec.specs.leaves.ranges import BoundedTensorSpec, UnboundedContinuousTensorSpec
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.specs.stacking import stack_specs

# A spec gets a new layout when it changes, so its plans can't outlive what they were made for.
_BY_LAYOUT: WeakKeyDictionary[object, dict[object, list[Plan]]] = WeakKeyDictionary()


def num_params(spec: TensorSpec) -> int:
    """How many numbers a network must output for `distribution`.

    That is one logit per option or bit, and a location and a scale per real number. A leaf is one
    action. The shape of a composite is a batch, so the count is for one of its positions. If the
    first dim is dynamic, the count is for one item.

    >>> from marlspec import DiscreteTensorSpec
    >>> num_params(CompositeSpec(gear=DiscreteTensorSpec(3), steer=BoundedTensorSpec(-1, 1, 2)))
    7
    """
    _require_spec(spec)
    device, dtype = torch.device("cpu"), torch.float32
    if any(leaf.is_dynamic for leaf in _leaves(spec)):
        return _list_plan(spec, (), device, dtype).width
    return _plans(spec, device, dtype)[0].width


def distribution(spec: TensorSpec, params: Tensor, mask: Any = None) -> Distribution:
    """The distribution over the values of `spec` that a network's output describes.

    Samples are in the spec. `log_prob` and `entropy` have the batch shape, `params.shape[:-1]`.

    `Ragged` params hold numbers for each item of a list, and their own shape is the batch shape:

    - For a `DiscreteTensorSpec` of shape `()`, the head **picks an item** by its index, from one
      score for each. The spec's `n` is the most that a list may hold. An empty list gives 0.
    - For a spec whose first dim is dynamic, it **acts for each item**, from `num_params(spec)`
      numbers for each. A sample is a `Ragged` of the same lengths, and `log_prob` and `entropy`
      are sums over a list.

    Args:
        spec: A leaf, or a composite whose leaves are independent. For a composite, the batch shape
            ends in the spec's shape.
        params: Any finite numbers, `num_params(spec)` of them along the last dim: the leaves' in
            key order, and for real numbers all locations before all scales.
        mask: The legal options, as `spec.rand` takes them. The others have probability 0 and a
            finite `log_prob`. A choice with nothing legal counts as unmasked. Keys that the spec
            lacks are ignored, unless there are no others. With `Ragged` params it may also be a
            `Ragged` of the same lengths, with each item's own mask.

    Returns:
        A distribution with `sample`, `log_prob`, `entropy`, `mode`, `support` and `expand`, and a
        `kl_divergence` from others of the same spec. It has `rsample` for real numbers, `probs`
        and `logits` for options, and `mean` and `variance` unless real numbers have bounds.

    Raises:
        SpecError: For params or a mask of the wrong form, and for a spec that has no head: a stack
            of unlike members, a dynamic dim that isn't the first, non-tensor data or an unbounded
            integer. Also for a list longer than `n`.

    >>> from marlspec import DiscreteTensorSpec
    >>> legal = torch.tensor([True, False, True])
    >>> distribution(DiscreteTensorSpec(3), torch.tensor([1.0, 9.0, 2.0]), legal).mode
    tensor(2)
    >>> scores = Ragged(torch.tensor([1.0, 9.0, 2.0, 3.0, 4.0]), [2, 0, 3])
    >>> distribution(DiscreteTensorSpec(100), scores).mode
    tensor([1, 0, 2])
    """
    _require_spec(spec)
    if isinstance(params, Ragged):
        return _over_lists(spec, params, mask)
    params = _floats(params)
    plans = _plans(spec, params.device, params.dtype)
    # A leaf doesn't know which of its dims are agents, but params with a row for each show it.
    shape = tuple(params.shape)
    for plan in plans:
        ending = (*plan.batch, plan.width)
        if shape[-len(ending) :] == ending:
            return plan.head(params, mask)
    expected = (*plans[0].batch, plans[0].width)
    raise SpecError(f"expected params whose shape ends in {expected}, found {shape}")


def _over_lists(spec: TensorSpec, params: Ragged, mask: Any) -> Distribution:
    items = _floats(params.values())
    plan = _list_plan(spec, (), items.device, items.dtype)
    if items.ndim == 1 and plan.width == 1:
        items = items.unsqueeze(-1)
    if items.shape[1:] != (plan.width,):
        found = tuple(items.shape[1:])
        raise SpecError(f"expected params of shape ({plan.width},) for each item, found {found}")
    return plan.head(params.with_values(items), mask)


def _require_spec(spec: object) -> None:
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, found {type(spec).__name__}")


def _floats(params: Tensor) -> Tensor:
    """The params in float32 or float64."""
    if not is_plain(params):
        raise SpecError(f"expected a vector of floats as params, found {describe(params)}")
    if not params.is_floating_point() or not params.ndim:
        found = f"{describe(params)} and dtype {params.dtype}"
        raise SpecError(f"expected a vector of floats as params, found {found}")
    return params if params.dtype in (torch.float32, torch.float64) else params.float()


def _plans(spec: TensorSpec, device: torch.device, dtype: torch.dtype) -> list[Plan]:
    """A plan for each number of the spec's dims that may be batch dims, the least first."""
    watched = _leaves(spec) if torch.compiler.is_dynamo_compiling() else ()
    return _kept_plans(spec, device, dtype, *watched)


def _leaves(spec: TensorSpec) -> list[Leaf]:
    if isinstance(spec, CompositeSpec):
        return [leaf for entry in entries_in(spec).values() for leaf in _leaves(entry)]
    if isinstance(spec, LazyStackedTensorSpec):
        return [leaf for member in spec.unbind(spec.dim) for leaf in _leaves(member)]
    return [cast(Leaf, spec)]


@constant
def _kept_plans(
    spec: TensorSpec, device: torch.device, dtype: torch.dtype, *watched: Leaf
) -> list[Plan]:
    """Being given the leaves makes compiled code notice when one is replaced."""
    if isinstance(spec, Leaf):
        return _leaf_plans(spec, device, dtype)
    layout = layout_of(spec)
    known = _BY_LAYOUT.get(layout) or _BY_LAYOUT.setdefault(layout, {})
    if (device, dtype) not in known:
        dense = _dense(spec, ())
        if isinstance(dense, Leaf):
            known[device, dtype] = _leaf_plans(dense, device, dtype)
        else:
            known[device, dtype] = [_plan(dense, dense.ndim, (), device, dtype)]
    return known[device, dtype]


@lru_cache(maxsize=1024)
def _leaf_plans(leaf: Leaf, device: torch.device, dtype: torch.dtype) -> list[Plan]:
    return [_leaf_plan(leaf, ndim, (), device, dtype) for ndim in range(free_ndim(leaf) + 1)]


def _plan(
    spec: TensorSpec, batch_ndim: int, key: Key, device: torch.device, dtype: torch.dtype
) -> Plan:
    spec = _dense(spec, key)
    if isinstance(spec, Leaf):
        return _leaf_plan(spec, batch_ndim, key, device, dtype)
    parts = {
        name: _plan(entry, batch_ndim, (*key, name), device, dtype)
        for name, entry in entries_in(spec).items()
    }
    return JointPlan(spec, batch_ndim, Place(key), parts)


@lru_cache(maxsize=1024)
@torch.inference_mode(False)
def _leaf_plan(
    leaf: Leaf, batch_ndim: int, key: Key, device: torch.device, dtype: torch.dtype
) -> LeafPlan:
    at = Place(key)
    if leaf.is_dynamic:
        problem = f"expected Ragged params for the dynamic shape {tuple(leaf.shape)}"
        raise at.error(0, f"{problem}, found a plain tensor: use with_values() of the lists")
    if isinstance(leaf, BoundedTensorSpec | UnboundedContinuousTensorSpec):
        if leaf.dtype is not None and leaf.dtype.is_floating_point:
            return RealPlan(leaf, batch_ndim, at, device, dtype)
    elif not takes_mask(leaf):
        raise at.error(0, f"expected real numbers or a finite set of options, found {leaf!r}")
    return ChoicePlan(leaf, batch_ndim, at, device)


def _list_plan(spec: TensorSpec, key: Key, device: torch.device, dtype: torch.dtype) -> Plan:
    """The plan for `Ragged` params."""
    spec, at = _dense(spec, key), Place(key)
    if isinstance(spec, Leaf):
        return _leaf_list_plan(spec, key, device, dtype)
    if spec.ndim:
        raise at.error(0, f"expected one agent's spec for lists, found shape {tuple(spec.shape)}")
    if len({leaf.is_dynamic for leaf in _leaves(spec)}) > 1:
        problem = "expected all leaves to have a dynamic dim, or none, found both sorts"
        raise at.error(0, f"{problem}: make a head for each, and add up their log_probs")
    parts = {
        name: _list_plan(entry, (*key, name), device, dtype)
        for name, entry in entries_in(spec).items()
    }
    return JointPlan(spec, 0, at, parts)


@lru_cache(maxsize=1024)
def _leaf_list_plan(leaf: Leaf, key: Key, device: torch.device, dtype: torch.dtype) -> Plan:
    if isinstance(leaf, DiscreteTensorSpec) and not leaf.ndim:
        return PickPlan(leaf, Place(key))
    if leaf.shape[:1] == (-1,) and -1 not in leaf.shape[1:]:
        return EachPlan(_leaf_plan(take(leaf, 0, 0), 0, key, device, dtype))
    expected = "a DiscreteTensorSpec of shape (), or a spec with only its first dim dynamic"
    raise Place(key).error(0, f"expected {expected}, for params for each item, found {leaf!r}")


def _dense(spec: TensorSpec, key: Key) -> Leaf | CompositeSpec:
    if isinstance(spec, LazyStackedTensorSpec) and len(spec.kinds) == 1:
        member = _dense(representatives_of(spec)[0], key)
        spec = stack_specs([member] * spec.shape[spec.dim], spec.dim)
    if isinstance(spec, Leaf | CompositeSpec):
        return spec
    problem = "found a stack of unlike members: take one member, or a view's spec"
    raise Place(key).error(0, f"expected a leaf or a dense composite, {problem}")
