"""Maps from all real numbers onto a range, element by element."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus


class Identity:
    """For an element without bounds. The other maps have the same methods."""

    def forward(self, u: Tensor) -> Tensor:
        return u

    def inverse(self, value: Tensor) -> Tensor:
        """It is finite on the bounds too, and beyond them."""
        return value

    def log_slope(self, u: Tensor) -> Tensor:
        return torch.zeros_like(u)


class Between(Identity):
    """A tanh between two bounds, for values of `dtype`."""

    def __init__(self, low: Tensor, high: Tensor, dtype: torch.dtype) -> None:
        # In halves, since the distance between the bounds may overflow.
        self._low, self._high = low / 2, high / 2
        self._middle, self._radius = self._low + self._high, self._high - self._low
        self._log_peak = self._radius.log() + math.log(4)
        self._least = [_least_gap(end, self._radius, dtype) / 2 for end in (low, high)]

    def forward(self, u: Tensor) -> Tensor:
        return torch.addcmul(self._middle, self._radius, u.tanh())

    def inverse(self, value: Tensor) -> Tensor:
        half = value / 2
        above, below = half - self._low, self._high - half
        above, below = (
            self._least[0].where(above <= 0, above),
            self._least[1].where(below <= 0, below),
        )
        return (above.log() - below.log()) / 2

    def log_slope(self, u: Tensor) -> Tensor:
        twice = 2 * u
        return self._log_peak + 2 * logsigmoid(twice) - twice


class Beyond(Identity):
    """A softplus from one bound: upwards where `sign` is 1, and downwards where it is -1."""

    def __init__(self, bound: Tensor, sign: Tensor, dtype: torch.dtype) -> None:
        self._bound, self._sign = bound, sign
        self._least = _least_gap(bound, torch.ones_like(bound), dtype)

    def forward(self, u: Tensor) -> Tensor:
        return torch.addcmul(self._bound, self._sign, softplus(u * self._sign))

    def inverse(self, value: Tensor) -> Tensor:
        gap = (value - self._bound) * self._sign
        gap = self._least.where(gap <= 0, gap)
        return (gap + (-torch.expm1(-gap)).log()) * self._sign

    def log_slope(self, u: Tensor) -> Tensor:
        return logsigmoid(u * self._sign)


def _least_gap(bound: Tensor, reach: Tensor, dtype: torch.dtype) -> Tensor:
    """How far inside a value on `bound` counts as lying: about as far as rounding moves one."""
    rounding = torch.maximum(
        bound.abs() * torch.finfo(dtype).eps, reach * torch.finfo(bound.dtype).eps
    )
    return (rounding / 4).clamp(min=torch.finfo(bound.dtype).tiny).minimum(reach)
