"""Which distribution a spec gets, and how a network's output is shared out among its leaves."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributions import Distribution

from marlspec.data.errors import Key, Place, SpecError, show_some
from marlspec.data.teams import entries_of
from marlspec.data.values import describe, is_plain
from marlspec.distributions.categorical import MultiCategorical
from marlspec.distributions.normal import SquashedNormal
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import free_ndim, representatives_of
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import takes_mask
from marlspec.specs.leaves.ranges import BoundedTensorSpec, UnboundedContinuousTensorSpec
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.specs.stacking import stack_specs


def num_params(spec: TensorSpec) -> int:
    """How many numbers a network must output for `distribution`.

    That is one logit per option or bit, and a location and a scale per real number. A leaf is one
    action. The shape of a composite is a batch, so the count is for one of its positions.

    >>> from marlspec import DiscreteTensorSpec
    >>> num_params(CompositeSpec(gear=DiscreteTensorSpec(3), steer=BoundedTensorSpec(-1, 1, 2)))
    7
    """
    spec = _dense(spec, ())
    return _count(spec, spec.ndim if isinstance(spec, CompositeSpec) else 0, ())


def distribution(spec: TensorSpec, params: Tensor, mask: Any = None) -> Distribution:
    """The distribution over the values of `spec` that a network's output describes.

    It has `sample`, `log_prob`, `entropy` and `mode`, and `rsample` if all leaves are real numbers.
    Samples are in the spec. `log_prob` and `entropy` have the batch shape, `params.shape[:-1]`.

    Args:
        spec: A leaf, or a composite whose leaves are independent. For a composite, the batch shape
            ends in the spec's shape.
        params: Any finite numbers, `num_params(spec)` of them along the last dim: the leaves' in
            key order, and for real numbers all locations before all scales.
        mask: The legal options, as `spec.rand` takes them. The others have probability 0 and a
            finite `log_prob`. A choice with nothing legal counts as unmasked. Keys that the spec
            lacks are ignored, unless there are no others.

    Raises:
        SpecError: For params or a mask of the wrong form, and for a spec that has no head: a stack
            of unlike members, a dynamic dim, non-tensor data or an unbounded integer.

    >>> from marlspec import DiscreteTensorSpec
    >>> legal = torch.tensor([True, False, True])
    >>> distribution(DiscreteTensorSpec(3), torch.tensor([1.0, 9.0, 2.0]), legal).mode
    tensor(2)
    """
    spec = _dense(spec, ())
    if not is_plain(params) or not params.is_floating_point() or not params.ndim:
        found = f"{describe(params)} and dtype {params.dtype}" if is_plain(params) else None
        raise SpecError(f"expected a vector of floats as params, found {found or describe(params)}")
    batch_ndim = _batch_ndim(spec, params)
    work = params.to(torch.promote_types(params.dtype, torch.float32))
    return _build(spec, batch_ndim, work, mask, ())


class Joint(Distribution):
    """Independent distributions by name, whose values make up a tensordict."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, spec: CompositeSpec, parts: dict[str, Any], zero: Tensor, ndim: int) -> None:
        self._spec, self._parts, self._zero = spec, parts, zero
        self._batch_size = (*zero.shape, *spec.shape[ndim:])
        self._inner_ndim = spec.ndim - ndim
        self.has_rsample = all(part.has_rsample for part in parts.values())
        super().__init__(zero.shape, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Any:
        return self._gathered(lambda part: part.sample(sample_shape), sample_shape)

    def rsample(self, sample_shape: Any = ()) -> Any:
        return self._gathered(lambda part: part.rsample(sample_shape), sample_shape)

    @property
    def mode(self) -> Any:
        return self._gathered(lambda part: part.mode, ())

    def log_prob(self, value: Any) -> Tensor:
        if not self._parts:
            return self._zero.expand(value.shape[: value.ndim - self._inner_ndim])
        return sum((part.log_prob(value[name]) for name, part in self._parts.items()), self._zero)

    def entropy(self) -> Tensor:
        return sum((part.entropy() for part in self._parts.values()), self._zero)

    def _gathered(self, read: Callable[[Any], Any], lead: Any) -> TensorDict:
        values = {name: read(part) for name, part in self._parts.items()}
        return TensorDict(values, (*lead, *self._batch_size), self._spec.device)


def _dense(spec: Any, key: Key) -> Leaf | CompositeSpec:
    if isinstance(spec, LazyStackedTensorSpec) and len(spec.kinds) == 1:
        spec = stack_specs(
            [_dense(representatives_of(spec)[0], key)] * spec.shape[spec.dim], spec.dim
        )
    if isinstance(spec, Leaf | CompositeSpec):
        return spec
    if isinstance(spec, LazyStackedTensorSpec):
        problem = "found a stack of unlike members: take one member, or a view's spec"
        raise Place(key).error(0, f"expected a leaf or a dense composite, {problem}")
    raise TypeError(f"expected a spec, found {type(spec).__name__}")


def _head(leaf: Leaf, key: Key) -> type[MultiCategorical] | type[SquashedNormal]:
    ranged = isinstance(leaf, BoundedTensorSpec | UnboundedContinuousTensorSpec)
    if leaf.is_dynamic:
        problem = f"expected a fixed shape, found the dynamic shape {tuple(leaf.shape)}"
        raise Place(key).error(0, problem)
    if ranged and leaf.dtype is not None and leaf.dtype.is_floating_point:
        return SquashedNormal
    if ranged or takes_mask(leaf):
        return MultiCategorical
    raise Place(key).error(0, f"expected real numbers or a finite set of options, found {leaf!r}")


def _count(spec: Any, batch_ndim: int, key: Key) -> int:
    spec = _dense(spec, key)
    if isinstance(spec, CompositeSpec):
        return sum(_count(entry, batch_ndim, (*key, name)) for name, entry in spec.items())
    return _head(spec, key).count(spec, batch_ndim, Place(key))


def _batch_ndim(spec: Leaf | CompositeSpec, params: Tensor) -> int:
    """How many of the spec's dims are the last batch dims of `params`."""
    *batch, width = params.shape
    least = spec.ndim if isinstance(spec, CompositeSpec) else 0
    # A leaf doesn't know which of its dims are agents, but params with a row for each show it.
    for ndim in range(least, free_ndim(spec) + 1):
        ending = tuple(batch[max(len(batch) - ndim, 0) :])
        if ending == spec.shape[:ndim] and width == _count(spec, ndim, ()):
            return ndim
    expected = (*spec.shape[:least], _count(spec, least, ()))
    raise SpecError(f"expected params whose shape ends in {expected}, found {tuple(params.shape)}")


def _build(spec: Any, batch_ndim: int, params: Tensor, mask: Any, key: Key) -> Distribution:
    spec, at = _dense(spec, key), Place(key)
    if isinstance(spec, Leaf):
        return _head(spec, key)(spec, batch_ndim, params, mask, at)
    masks = entries_of({} if mask is None else mask)
    if masks is None:
        raise at.error(0, f"expected a tensordict of masks, found {describe(mask)}")
    given = list(masks.keys())
    if given and not any(name in spec for name in given):
        known = show_some(list(spec.keys()))
        raise at.error(0, f"expected a mask for one of {known}, found {show_some(given)}")
    widths = [_count(entry, batch_ndim, (*key, name)) for name, entry in spec.items()]
    parts = {
        name: _build(entry, batch_ndim, share, masks.get(name, None), (*key, name))
        for (name, entry), share in zip(spec.items(), params.split(widths or [0], -1))
    }
    return Joint(spec, parts, params.new_zeros(params.shape[:-1]), batch_ndim)
