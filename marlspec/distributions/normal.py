"""The head for real numbers: a normal, squashed into whichever bounds there are."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal
from torch.nn.functional import logsigmoid, softplus

from marlspec.data.errors import Place
from marlspec.distributions.events import batch_of
from marlspec.specs.leaves.interface import interval_of
from marlspec.specs.leaves.interval import Interval

_LEAST_SCALE = 1e-4
# Environments write float32's largest number to mean "no bound".
_FAR = torch.finfo(torch.float32).max
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(64)


class SquashedNormal(Distribution):
    """Independent normals, each mapped into its own range.

    The map is a tanh between two bounds, a softplus from one bound, and the identity without any.
    An element with equal bounds is constant, and adds nothing to `log_prob` or `entropy`. A scale
    parameter of 0 gives a standard deviation of 1, and `mode` is the image of the normal's mode.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(self, leaf: Any, batch_ndim: int, params: Tensor, mask: Any, at: Place) -> None:
        if mask is not None:
            raise at.error(0, f"expected no mask, as a {type(leaf).__name__} has no options")
        batch, event = params.shape[:-1], leaf.shape[batch_ndim:]
        super().__init__(batch, event, validate_args=False)
        self._dtype: torch.dtype = leaf.dtype
        params = params.to(torch.promote_types(params.dtype, leaf.dtype))
        loc, raw = params.reshape(*batch, 2, *event).unbind(len(batch))
        scale = softplus(raw) * ((1 - _LEAST_SCALE) / math.log(2)) + _LEAST_SCALE
        self._normal = Normal(loc, scale, validate_args=False)

        interval: Interval = interval_of(leaf)
        low, high = interval.low.to(params), interval.high.to(params)
        largest = torch.finfo(leaf.dtype).max
        self._ends = low.clamp(min=-largest), high.clamp(max=largest)
        has_low, has_high = low > -_FAR, high < _FAR
        self._varies = low < high
        self._between = has_low & has_high & self._varies
        self._beyond = (has_low ^ has_high) & self._varies
        # Each element is `origin + stretch * f(u)`, for its own `f`.
        edge = low.where(has_low, high.where(has_high, 0))
        self._origin: Tensor = (low / 2 + high / 2).where(self._between, edge)
        direction = 1 - 2 * (has_high & self._beyond).to(params.dtype)
        self._stretch: Tensor = (high / 2 - low / 2).where(self._between, direction)

    @staticmethod
    def count(leaf: Any, batch_ndim: int, at: Place) -> int:
        return 2 * math.prod(leaf.shape[batch_ndim:])

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self._squashed(self._normal.rsample(sample_shape))

    @property
    def mode(self) -> Tensor:
        return self._squashed(self._normal.loc)

    def log_prob(self, value: Tensor) -> Tensor:
        batch_of(value, self.event_shape)
        y = (value.to(self._origin.dtype) - self._origin) / self._stretch
        # A saturated sample lies on its bound, whose preimage is infinite.
        eps = torch.finfo(y.dtype).eps
        gap = y.clamp(min=eps)
        beyond = (gap + (-torch.expm1(-gap)).log()) * self._stretch.sign()
        u = y.clamp(eps - 1, 1 - eps).atanh().where(self._between, beyond.where(self._beyond, y))
        u = u.where(self._varies, 0)
        return self._total(self._normal.log_prob(u) - self._log_slope(u))

    def entropy(self) -> Tensor:
        """Exact without bounds; with them, by Gauss-Hermite quadrature."""
        loc, scale = self._normal.loc, self._normal.scale
        nodes, weights = loc.new_tensor(_NODES), loc.new_tensor(_WEIGHTS / _WEIGHTS.sum())
        slopes = self._log_slope(loc + scale * nodes.reshape(-1, *[1] * loc.ndim))
        return self._total(self._normal.entropy() + torch.tensordot(weights, slopes, 1))

    def _squashed(self, u: Tensor) -> Tensor:
        beyond = softplus(u * self._stretch.sign())
        y = u.tanh().where(self._between, beyond.where(self._beyond, u))
        return (self._origin + self._stretch * y).clamp(*self._ends).to(self._dtype)

    def _log_slope(self, u: Tensor) -> Tensor:
        between = self._stretch.abs().log() + math.log(4) + logsigmoid(2 * u) + logsigmoid(-2 * u)
        beyond = logsigmoid(u * self._stretch.sign())
        return between.where(self._between, beyond.where(self._beyond, 0))

    def _total(self, terms: Tensor) -> Tensor:
        batch = terms.shape[: terms.ndim - len(self.event_shape)]
        return terms.where(self._varies, 0).reshape(*batch, self.event_shape.numel()).sum(-1)
