"""The head for everything with a finite set of options: indices, one-hots, bits and integers."""

import math
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution

from marlspec.data.errors import Place
from marlspec.distributions.events import batch_of
from marlspec.specs.interface import free_ndim
from marlspec.specs.leaves.choices import Choices
from marlspec.specs.leaves.discrete import BinaryDiscreteTensorSpec, OneHotLeaf
from marlspec.specs.leaves.interface import (
    choices_ndim,
    choices_of,
    interval_of,
    read_mask,
    takes_mask,
)

# The log-probability of what can't happen. Its exp is 0, and sums and products stay finite.
_IMPOSSIBLE = -1e9
_MOST_INTEGERS = 2**16


class _Plan(NamedTuple):
    choices: Choices
    """All choices of one action, side by side."""
    exists: Tensor | None
    """Which options each position of the batch has, if they differ."""


class MultiCategorical(Distribution):
    """Independent choices with one logit per option. A bit has one logit, as in a Bernoulli."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, leaf: Any, batch_ndim: int, params: Tensor, mask: Any, at: Place) -> None:
        super().__init__(params.shape[:-1], leaf.shape[batch_ndim:], validate_args=False)
        self._leaf = leaf
        self._choices, exists = _plan(leaf, batch_ndim, at)
        if isinstance(leaf, BinaryDiscreteTensorSpec):
            params = torch.stack([torch.zeros_like(params), params], -1).flatten(-2)
        logits = self._choices.table(params, -torch.inf)
        if exists is not None:
            logits = logits.where(self._choices.table(exists.to(params.device), False), -torch.inf)
        if mask is not None:
            legal = self._choices.table(self._read(mask, at).to(params.device), False)
            legal = legal & (logits > -torch.inf)
            logits = logits.where(legal | ~legal.any(-1, keepdim=True), -torch.inf)
        self._log_probs = logits.log_softmax(-1).clamp(min=_IMPOSSIBLE)

    @staticmethod
    def count(leaf: Any, batch_ndim: int, at: Place) -> int:
        choices = _plan(leaf, batch_ndim, at).choices
        return len(choices.sizes) if isinstance(leaf, BinaryDiscreteTensorSpec) else choices.total

    def sample(self, sample_shape: Any = ()) -> Tensor:
        draw = Categorical(logits=self._log_probs.detach(), validate_args=False)
        return self._value(draw.sample(sample_shape))

    @property
    def mode(self) -> Tensor:
        return self._value(self._log_probs.argmax(-1))

    def log_prob(self, value: Tensor) -> Tensor:
        batch = batch_of(value, self.event_shape)
        if isinstance(self._leaf, OneHotLeaf):
            picks = self._choices.best(value.reshape(*batch, self._choices.total).float())
        else:
            picks = (value.long() - self._low(value)).reshape(*batch, len(self._choices.sizes))
        picks = picks.expand(torch.broadcast_shapes(picks.shape, self._log_probs.shape[:-1]))
        table = self._log_probs.expand(*picks.shape, -1)
        inside = picks.clamp(0, table.shape[-1] - 1)
        chosen = table.gather(-1, inside.unsqueeze(-1)).squeeze(-1)
        return chosen.where(inside == picks, _IMPOSSIBLE).sum(-1)

    def entropy(self) -> Tensor:
        return -(self._log_probs.exp() * self._log_probs).sum((-2, -1))

    def _low(self, like: Tensor) -> Tensor:
        return interval_of(self._leaf).low.to(like.device, torch.int64)

    def _value(self, picks: Tensor) -> Tensor:
        shape = (*picks.shape[:-1], *self.event_shape)
        if isinstance(self._leaf, OneHotLeaf):
            return self._choices.one_hot(picks).reshape(shape).to(self._leaf.dtype)
        return (picks.reshape(shape) + self._low(picks)).to(self._leaf.dtype)

    def _read(self, mask: Any, at: Place) -> Tensor:
        """A mask as the leaf takes it, with all options of an action along one dim."""
        leaf, total = self._leaf, self._choices.total
        rows, width = self.event_shape[:0], total
        if takes_mask(leaf) and choices_ndim(leaf) <= len(self.event_shape):
            rows = self.event_shape[: len(self.event_shape) - choices_ndim(leaf)]
            width = choices_of(leaf).total
        shape = (*self.batch_shape, *rows, width)
        options: Tensor = read_mask(leaf, mask, shape, at)
        return options.expand(shape).reshape(*self.batch_shape, total)


def _plan(leaf: Any, batch_ndim: int, at: Place) -> _Plan:
    if batch_ndim > free_ndim(leaf):
        raise at.error(0, f"expected options behind the batch dims, found {leaf!r}")
    plan = _cached_plan(leaf, batch_ndim)
    if plan is None:
        raise at.error(
            0, f"expected at most {_MOST_INTEGERS} integers to pick from, found {leaf!r}"
        )
    return plan


@lru_cache(maxsize=1024)
@torch.inference_mode(False)
def _cached_plan(leaf: Any, batch_ndim: int) -> _Plan | None:
    batch, event = leaf.shape[:batch_ndim], leaf.shape[batch_ndim:]
    if isinstance(leaf, OneHotLeaf):
        return _Plan(Choices(choices_of(leaf).sizes * math.prod(event[:-1])), None)
    # A difference that overflows comes out negative.
    spans = interval_of(leaf).high.long() - interval_of(leaf).low.long()
    if not takes_mask(leaf) and ((spans < 0) | (spans >= _MOST_INTEGERS)).any():
        return None
    if spans.ndim <= len(event):
        return _Plan(Choices(tuple((spans + 1).expand(event).flatten().tolist())), None)
    counts = (spans + 1).expand(leaf.shape).reshape(*batch, event.numel())
    sizes = counts.flatten(0, -2).amax(0).tolist()
    exists = [torch.arange(size) < counts[..., i, None] for i, size in enumerate(sizes)]
    return _Plan(Choices(tuple(sizes)), torch.cat(exists, -1))
