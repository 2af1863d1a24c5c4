"""The head for real numbers: a normal, squashed into whichever bounds there are."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints, register_kl
from torch.nn.functional import softplus

from marlspec.data.errors import Place
from marlspec.data.shapes import Shape
from marlspec.policies.distributions.base import Head, LeafPlan
from marlspec.policies.distributions.squashes import Between, Beyond, Identity
from marlspec.specs.leaves.interface import interval_of
from marlspec.specs.leaves.ranges import RangeLeaf

_LEAST_SCALE = 1e-4
_LOG_ROOT_TAU = math.log(math.tau) / 2
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(64)
_DRAWS_KEPT = 16


class RealPlan(LeafPlan):
    """The range of each element of a leaf, and the map onto it.

    Attributes:
        varies: Which elements have unequal bounds, unless all do.
        squashes: The maps in use, each with the elements at which it replaces those before it.
    """

    def __init__(
        self, leaf: RangeLeaf, batch_ndim: int, at: Place, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(leaf, batch_ndim, at)
        self.width = 2 * math.prod(self.event)
        self.work = work = torch.promote_types(dtype, self.dtype)
        interval, largest = interval_of(leaf), torch.finfo(self.dtype).max
        low, high = (end.to(device, work, copy=True) for end in (interval.low, interval.high))
        self.low, self.high = low.clamp(min=-largest), high.clamp(max=largest)
        has_low, has_high = (has.to(device) for has in interval.real_bounds())
        varies = low < high
        self.varies = None if varies.all() else varies
        self.is_bounded = bool((has_low | has_high).any())

        between, beyond = has_low & has_high & varies, (has_low ^ has_high) & varies
        # Each map sees all elements, so those of other maps get bounds that keep it finite.
        edge, sign = low.where(has_low, high).where(beyond, 0), 2 * has_low.to(work) - 1
        squashes = [
            (Identity(), ~(between | beyond)),
            (Between(low.where(between, -1), high.where(between, 1), self.dtype), between),
            (Beyond(edge, sign, self.dtype), beyond),
        ]
        self.squashes = [(squash, where) for squash, where in squashes if where.any()]
        self.is_squashed = bool((between | beyond).any())
        self.nodes = low.new_tensor(_NODES.tolist())
        self.weights = low.new_tensor((_WEIGHTS / _WEIGHTS.sum()).tolist())

    def head(self, params: Tensor, mask: Any) -> "SquashedNormal":
        if mask is not None:
            problem = f"expected no mask, as a {type(self.leaf).__name__} has no options"
            raise self.at.error(0, problem)
        batch = params.shape[:-1]
        loc, raw = params.to(self.work).reshape(*batch, 2, *self.event).unbind(len(batch))
        scale = softplus(raw) * ((1 - _LEAST_SCALE) / math.log(2)) + _LEAST_SCALE
        return SquashedNormal(self, loc, scale)

    def each(self, apply: Callable[[Identity], Tensor]) -> Tensor:
        """For each element, what `apply` gives for its map."""
        result = apply(self.squashes[0][0])
        for squash, where in self.squashes[1:]:
            result = apply(squash).where(where, result)
        return result

    def value_of(self, u: Tensor) -> Tensor:
        values = self.each(lambda squash: squash.forward(u))
        return values.clamp(self.low, self.high).to(self.dtype)

    def total(self, terms: Tensor, outside: Tensor | None = None) -> Tensor:
        """The sum over one action's elements that vary; `-inf` if any is `outside`."""
        if self.varies is not None:
            terms = terms.where(self.varies, 0)
        if outside is not None:
            terms = terms.masked_fill(outside, -math.inf)
        return terms.sum(tuple(range(-len(self.event), 0))) if self.event else terms


class _Draw(NamedTuple):
    value: Tensor
    original: Tensor
    """A copy, which shows what was changed in place since."""
    noise: Tensor


class SquashedNormal(Head):
    """Independent normals, each mapped into its own range.

    The map is a tanh between two bounds, a softplus from one bound, and the identity without any.
    An element with equal bounds is constant, and adds nothing to `log_prob` or `entropy`. A scale
    parameter of 0 gives a standard deviation of 1, and `mode` is the image of the normal's mode.

    A saturated value no longer tells where it came from, so the head remembers that for the latest
    results of `rsample`, and for copies of them that keep their gradient. It doesn't for those of
    `sample`: they are scored again by a later head, and a ratio of the two scores must be 1 for
    equal params.
    """

    has_rsample = True

    def __init__(self, plan: RealPlan, loc: Tensor, scale: Tensor) -> None:
        super().__init__(loc.shape[: loc.ndim - len(plan.event)], plan.event)
        self.plan, self.normal = plan, (loc, scale)
        self._draws: list[_Draw] = []

    @property
    def support(self) -> constraints.Constraint:
        plan = self.plan
        each = constraints.interval(plan.low, plan.high) if plan.is_bounded else constraints.real
        return constraints.independent(each, len(plan.event))

    @property
    def mode(self) -> Tensor:
        return self.plan.value_of(self.normal[0])

    @property
    def mean(self) -> Tensor:
        self._require_closed_form("mean")
        return self.mode

    @property
    def variance(self) -> Tensor:
        self._require_closed_form("variance")
        variance = self.normal[1].square()
        return variance if self.plan.varies is None else variance.where(self.plan.varies, 0)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        loc, scale = self.normal
        return self.plan.value_of(loc.detach() + scale.detach() * self._noise(sample_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        (loc, scale), noise = self.normal, self._noise(sample_shape)
        value = self.plan.value_of(loc + scale * noise)
        self._draws = [_Draw(value, value.detach().clone(), noise), *self._draws[: _DRAWS_KEPT - 1]]
        return value

    def log_prob(self, value: Tensor) -> Tensor:
        self._batch_of(value)
        plan, (loc, scale) = self.plan, self.normal
        given = value.to(plan.work)
        inside = given.clamp(plan.low, plan.high)
        u = plan.each(lambda squash: squash.inverse(inside))
        noise = (u - loc) / scale
        for drawn, applies in self._noises_behind(value):
            u = (loc + scale * drawn).where(applies, u)
            noise = drawn.where(applies, noise)
        terms = noise.square() / -2 - scale.log() - _LOG_ROOT_TAU
        if plan.is_squashed:
            terms = terms - plan.each(lambda squash: squash.log_slope(u))
        return plan.total(terms, outside=(given < plan.low) | (given > plan.high))

    def entropy(self) -> Tensor:
        """Exact without bounds; with them, by Gauss-Hermite quadrature."""
        plan, (loc, scale) = self.plan, self.normal
        terms = scale.log() + (0.5 + _LOG_ROOT_TAU)
        if plan.is_squashed:
            u = loc + scale * plan.nodes.reshape(-1, *[1] * loc.ndim)
            slopes = plan.each(lambda squash: squash.log_slope(u))
            terms = terms + torch.tensordot(plan.weights, slopes, 1)
        return plan.total(terms)

    def rows(self, index: Tensor) -> Self:
        loc, scale = self.normal
        return type(self)(self.plan, loc[index], scale[index])

    def _expanded(self, batch_shape: Shape) -> Self:
        (loc, scale), shape = self.normal, (*batch_shape, *self.event_shape)
        return type(self)(self.plan, loc.expand(shape), scale.expand(shape))

    def _noise(self, sample_shape: Shape) -> Tensor:
        loc = self.normal[0]
        return torch.randn((*sample_shape, *loc.shape), dtype=loc.dtype, device=loc.device)

    def _noises_behind(self, value: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The noise of each draw that `value` may be, and where it is that draw."""
        for draw in self._draws:
            if draw.value is value:
                return [(draw.noise, value == draw.original)]
        # A detached copy is a constant, and the gradient must not follow it back to the params.
        if not self._draws or value.grad_fn is None:
            return []
        alike = [draw for draw in reversed(self._draws) if draw.value.shape == value.shape]
        return [(draw.noise, (value == draw.original).all()) for draw in alike]

    def _require_closed_form(self, name: str) -> None:
        if self.plan.is_squashed:
            raise NotImplementedError(
                f"a normal that is squashed into bounds has no {name} in closed form: "
                "use mode, or estimate it from samples"
            )


@register_kl(SquashedNormal, SquashedNormal)  # type: ignore[untyped-decorator]
def _divergence(p: SquashedNormal, q: SquashedNormal) -> Tensor:
    """That of the normals, as one invertible map of both changes nothing."""
    p.plan.require_same(q.plan)
    (p_loc, p_scale), (q_loc, q_scale) = p.normal, q.normal
    ratio, shift = p_scale / q_scale, (p_loc - q_loc) / q_scale
    return p.plan.total((ratio.square() + shift.square() - 1) / 2 - ratio.log())
