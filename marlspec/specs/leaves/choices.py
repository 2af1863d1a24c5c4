"""Several discrete choices laid side by side, as masks and one-hots have them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlspec.data.compiling import constant

_NOISE = 2**53


class _Grid(NamedTuple):
    """How the options of unequal choices lie in a table with a row for each choice."""

    starts: Tensor
    options: Tensor
    """The option in each cell."""
    is_blank: Tensor
    cells: Tensor
    """The flat position of each option."""


class Choices:
    """`len(sizes)` choices, each among its own number of options.

    Options lie along one dim of width `total`; picks are indices along a dim of `len(sizes)`.
    """

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes, self.total, self._widest = sizes, sum(sizes), max(sizes, default=1)
        self._is_even = self.total == self._widest * len(sizes)
        self._grids: dict[torch.device, _Grid] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Choices, (self.sizes,)

    def table(self, options: Tensor, fill: float) -> Tensor:
        """`(..., total)` as `(..., len(sizes), max(sizes))`, with `fill` where no option is."""
        if self._is_even:
            return torch.unflatten(options, -1, (len(self.sizes), self._widest))
        grid = self._grid(options.device)
        return options[..., grid.options].masked_fill(grid.is_blank, fill)

    def side_by_side(self, table: Tensor) -> Tensor:
        """The inverse of `table`."""
        cells = table.flatten(-2)
        return cells if self._is_even else cells[..., self._grid(table.device).cells]

    def one_hot(self, picks: Tensor) -> Tensor:
        """`(..., len(sizes))` indices as `(..., total)` bools."""
        hot = picks.new_zeros((*picks.shape[:-1], self.total), dtype=torch.bool)
        if len(self.sizes) > 1:
            picks = picks + self._grid(picks.device).starts
        return hot.scatter_(-1, picks.long(), True)

    def best(self, scores: Tensor) -> Tensor:
        """The index of the first highest score of each choice."""
        lowest = -math.inf if scores.is_floating_point() else torch.iinfo(scores.dtype).min
        return self.table(scores, lowest).argmax(-1)

    def draw(self, mask: Tensor, generator: torch.Generator | None) -> Tensor:
        """A uniform pick among the legal options; among all, for a choice with none legal."""
        # Integers, since float32 would have ties and not every device has float64.
        noise = torch.randint(_NOISE, mask.shape, device=mask.device, generator=generator)
        return self.best(noise.add_(mask, alpha=_NOISE))

    def has_legal(self, mask: Tensor) -> Tensor:
        """For each choice, whether `mask` leaves it an option."""
        return self.table(mask, False).any(-1)

    @constant
    def _grid(self, device: torch.device) -> _Grid:
        if device not in self._grids:
            with torch.inference_mode(False):
                sizes = torch.tensor(self.sizes, device="cpu")
                starts, steps = sizes.cumsum(0) - sizes, torch.arange(self._widest, device="cpu")
                real = steps < sizes[:, None]
                cells = real.flatten().nonzero().squeeze(-1)
                grid = starts, (starts[:, None] + steps) * real, ~real, cells
                self._grids[device] = _Grid(*[part.to(device) for part in grid])
        return self._grids[device]
