"""Which distribution a spec gets, and how a network's output is shared out among its leaves."""

from functools import lru_cache
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributions import Distribution

from marlspec.data.compiling import constant
from marlspec.data.errors import Key, Place, SpecError
from marlspec.data.values import describe, is_plain
from marlspec.policies.distributions.base import Plan
from marlspec.policies.distributions.categorical import ChoicePlan
from marlspec.policies.distributions.joint import JointPlan
from marlspec.policies.distributions.normal import RealPlan
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import entries_in, free_ndim, layout_of, representatives_of
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import takes_mask
from marlspec.specs.leaves.ranges import BoundedTensorSpec, UnboundedContinuousTensorSpec
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.specs.stacking import stack_specs

# A spec gets a new layout when it changes, so its plans can't outlive what they were made for.
_BY_LAYOUT: WeakKeyDictionary[object, dict[object, list[Plan]]] = WeakKeyDictionary()


def num_params(spec: TensorSpec) -> int:
    """How many numbers a network must output for `distribution`.

    That is one logit per option or bit, and a location and a scale per real number. A leaf is one
    action. The shape of a composite is a batch, so the count is for one of its positions.

    >>> from marlspec import DiscreteTensorSpec
    >>> num_params(CompositeSpec(gear=DiscreteTensorSpec(3), steer=BoundedTensorSpec(-1, 1, 2)))
    7
    """
    return _plans(spec, torch.device("cpu"), torch.float32)[0].width


def distribution(spec: TensorSpec, params: Tensor, mask: Any = None) -> Distribution:
    """The distribution over the values of `spec` that a network's output describes.

    Samples are in the spec. `log_prob` and `entropy` have the batch shape, `params.shape[:-1]`.

    Args:
        spec: A leaf, or a composite whose leaves are independent. For a composite, the batch shape
            ends in the spec's shape.
        params: Any finite numbers, `num_params(spec)` of them along the last dim: the leaves' in
            key order, and for real numbers all locations before all scales.
        mask: The legal options, as `spec.rand` takes them. The others have probability 0 and a
            finite `log_prob`. A choice with nothing legal counts as unmasked. Keys that the spec
            lacks are ignored, unless there are no others.

    Returns:
        A distribution with `sample`, `log_prob`, `entropy`, `mode`, `support` and `expand`, and a
        `kl_divergence` from others of the same spec. It has `rsample` for real numbers, `probs`
        and `logits` for options, and `mean` and `variance` unless real numbers have bounds.

    Raises:
        SpecError: For params or a mask of the wrong form, and for a spec that has no head: a stack
            of unlike members, a dynamic dim, non-tensor data or an unbounded integer.

    >>> from marlspec import DiscreteTensorSpec
    >>> legal = torch.tensor([True, False, True])
    >>> distribution(DiscreteTensorSpec(3), torch.tensor([1.0, 9.0, 2.0]), legal).mode
    tensor(2)
    """
    if not is_plain(params):
        raise SpecError(f"expected a vector of floats as params, found {describe(params)}")
    if not params.is_floating_point() or not params.ndim:
        found = f"{describe(params)} and dtype {params.dtype}"
        raise SpecError(f"expected a vector of floats as params, found {found}")
    if params.dtype not in (torch.float32, torch.float64):
        params = params.float()
    plans = _plans(spec, params.device, params.dtype)
    # A leaf doesn't know which of its dims are agents, but params with a row for each show it.
    shape = tuple(params.shape)
    for plan in plans:
        ending = (*plan.batch, plan.width)
        if shape[-len(ending) :] == ending:
            return plan.head(params, mask)
    expected = (*plans[0].batch, plans[0].width)
    raise SpecError(f"expected params whose shape ends in {expected}, found {shape}")


def _plans(spec: TensorSpec, device: torch.device, dtype: torch.dtype) -> list[Plan]:
    """A plan for each number of the spec's dims that may be batch dims, the least first."""
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, found {type(spec).__name__}")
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
) -> Plan:
    at = Place(key)
    if leaf.is_dynamic:
        raise at.error(0, f"expected a fixed shape, found the dynamic shape {tuple(leaf.shape)}")
    if isinstance(leaf, BoundedTensorSpec | UnboundedContinuousTensorSpec):
        if leaf.dtype is not None and leaf.dtype.is_floating_point:
            return RealPlan(leaf, batch_ndim, at, device, dtype)
    elif not takes_mask(leaf):
        raise at.error(0, f"expected real numbers or a finite set of options, found {leaf!r}")
    return ChoicePlan(leaf, batch_ndim, at, device)


def _dense(spec: TensorSpec, key: Key) -> Leaf | CompositeSpec:
    if isinstance(spec, LazyStackedTensorSpec) and len(spec.kinds) == 1:
        member = _dense(representatives_of(spec)[0], key)
        spec = stack_specs([member] * spec.shape[spec.dim], spec.dim)
    if isinstance(spec, Leaf | CompositeSpec):
        return spec
    problem = "found a stack of unlike members: take one member, or a view's spec"
    raise Place(key).error(0, f"expected a leaf or a dense composite, {problem}")
