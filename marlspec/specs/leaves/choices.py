"""Several discrete choices laid side by side, as masks and one-hots have them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Choices:
    """`len(sizes)` choices, each among its own number of options.

    Options lie along one dim of width `total`; picks are indices along a dim of `len(sizes)`.
    """

    sizes: tuple[int, ...]

    @cached_property
    def total(self) -> int:
        return sum(self.sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Choices, (self.sizes,)

    def table(self, options: Tensor, fill: float) -> Tensor:
        """`(..., total)` as `(..., len(sizes), max(sizes))`, with `fill` where no option is."""
        if len(set(self.sizes)) <= 1:
            return torch.unflatten(options, -1, (len(self.sizes), max(self.sizes, default=1)))
        sizes, starts = self._sizes_and_starts(options.device)
        steps = torch.arange(max(self.sizes), device=options.device)
        real = steps < sizes[:, None]
        return options[..., (starts[:, None] + steps) * real].masked_fill(~real, fill)

    def one_hot(self, picks: Tensor) -> Tensor:
        """`(..., len(sizes))` indices as `(..., total)` bools."""
        hot = picks.new_zeros((*picks.shape[:-1], self.total), dtype=torch.bool)
        if len(self.sizes) > 1:
            picks = picks + self._sizes_and_starts(picks.device)[1]
        return hot.scatter_(-1, picks.long(), True)

    def best(self, scores: Tensor) -> Tensor:
        """The index of the first highest score of each choice."""
        return self.table(scores, -torch.inf).argmax(-1)

    def draw(self, mask: Tensor, generator: torch.Generator | None) -> Tensor:
        """A uniform pick among the legal options; among all, for a choice with none legal."""
        noise = torch.rand(mask.shape, dtype=torch.float64, device=mask.device, generator=generator)
        return self.best(noise + mask * 2)

    def has_legal(self, mask: Tensor) -> Tensor:
        """For each choice, whether `mask` leaves it an option."""
        return self.table(mask, False).any(-1)

    def _sizes_and_starts(self, device: torch.device) -> tuple[Tensor, Tensor]:
        known = self._by_device
        if device not in known:
            with torch.inference_mode(False):
                sizes = torch.tensor(self.sizes, device=device)
                known[device] = sizes, sizes.cumsum(0) - sizes
        return known[device]

    @cached_property
    def _by_device(self) -> dict[torch.device, tuple[Tensor, Tensor]]:
        return {}
