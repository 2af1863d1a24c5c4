"""The head for everything with a finite set of options: indices, one-hots, bits and integers."""

import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from marlspec.data.errors import Place
from marlspec.data.shapes import Shape, leading
from marlspec.policies.distributions.base import Head, LeafPlan
from marlspec.specs.interface import free_ndim
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.choices import Choices
from marlspec.specs.leaves.discrete import BinaryDiscreteTensorSpec, OneHotLeaf
from marlspec.specs.leaves.interface import (
    choices_ndim,
    choices_of,
    interval_of,
    read_mask,
    takes_mask,
)
from marlspec.specs.leaves.ranges import RangeLeaf

# The log-probability of what can't happen. Its exp is 0, and sums and products stay finite.
IMPOSSIBLE = -1e9
NOT_FINITE = "expected finite params, found NaN or infinity"
_MOST_INTEGERS = 2**16


class ChoicePlan(LeafPlan):
    """The choices that one action of a leaf consists of.

    A *table* has a row for each choice, and a column for each option. An action of shape `()` is
    one choice, and its table has no dim for rows.

    Attributes:
        choices: All of them, side by side.
        rows: The shape of a table's rows.
        steps: The index of each column.
        exists: Which options each position of the batch has, as a table, if they differ.
        low: The value of each element's first option, unless all are 0.
        options: The shape of one action's mask.
    """

    def __init__(self, leaf: Leaf, batch_ndim: int, at: Place, device: torch.device) -> None:
        if batch_ndim > free_ndim(leaf):
            raise at.error(0, f"expected options behind the batch dims, found {leaf!r}")
        super().__init__(leaf, batch_ndim, at)
        self.is_one_hot = isinstance(leaf, OneHotLeaf)
        self.is_binary = isinstance(leaf, BinaryDiscreteTensorSpec)
        self.exists: Tensor | None = None
        self.low: Tensor | None = None
        if isinstance(leaf, RangeLeaf):
            self._count_integers(leaf, device)
        else:
            self.choices = Choices(choices_of(leaf).sizes * math.prod(self.event[:-1]))
        self.rows: Shape = (len(self.choices.sizes),) if self.event else ()
        self.steps = torch.arange(max(self.choices.sizes, default=1), device=device)
        self.width = len(self.choices.sizes) if self.is_binary else self.choices.total
        self.options: Shape = (self.choices.total,)
        if takes_mask(leaf) and (rows := len(self.event) - choices_ndim(leaf)) >= 0:
            self.options = (*self.event[:rows], choices_of(leaf).total)

    def head(self, params: Tensor, mask: Any) -> "MultiCategorical":
        if self.is_binary:
            logits = torch.stack([torch.zeros_like(params), params], -1)
        else:
            logits = self._table(params, -math.inf)
        if self.exists is not None:
            logits = logits.where(self.exists, -math.inf)
        if mask is not None:
            logits = self._masked(logits, mask)
        return MultiCategorical(self, logits.log_softmax(-1))

    def total(self, terms: Tensor) -> Tensor:
        """The sum over one action's choices, of a term for each row."""
        return terms.sum(-1) if self.rows else terms

    def value_of(self, picks: Tensor, batch: Shape) -> Tensor:
        """The values for an index into each row of a table with these batch dims."""
        values = self.choices.one_hot(picks) if self.is_one_hot else picks
        if len(self.event) > 1:
            values = values.reshape(*batch, *self.event)
        if self.low is not None:
            values = values + self.low
        return values if values.dtype is self.dtype else values.to(self.dtype)

    def picks_of(self, value: Tensor, batch: Shape) -> Tensor:
        """The inverse of `value_of`, as a table with a single column.

        What is no one-hot, or no whole number, gives -1.
        """
        if self.is_one_hot:
            table = self.choices.table(value.reshape(*batch, self.choices.total).float(), 0)
            top, picks = table.max(-1)
            picks = picks.where((top == 1) & (table.count_nonzero(-1) == 1), -1)
            return picks.unsqueeze(-1)
        picks = value.long()
        if self.low is not None:
            picks = picks - self.low
            # Bounds that differ along the batch may have added dims.
            batch = leading(picks.shape, len(self.event))
        if value.is_floating_point():
            picks = picks.where(value == value.round(), -1)
        # torch parses a shape that is passed by name in half the time.
        return picks.reshape(shape=(*batch, *self.rows, 1))

    def _table(self, options: Tensor, fill: float) -> Tensor:
        return self.choices.table(options, fill) if self.rows else options

    def _masked(self, logits: Tensor, mask: Any) -> Tensor:
        """The table with `-inf` for illegal options, except in a choice that has no legal one."""
        batch = leading(logits.shape, len(self.rows) + 1)
        shape = (*batch, *self.options)
        options = read_mask(self.leaf, mask, shape, self.at).to(logits.device)
        if len(self.options) > 1:
            options = options.expand(shape).reshape(*batch, self.choices.total)
        masked = logits.where(self._table(options, False), -math.inf)
        return logits.where(masked.amax(-1, keepdim=True).isneginf(), masked)

    def _count_integers(self, leaf: RangeLeaf, device: torch.device) -> None:
        low, high = interval_of(leaf).low.long(), interval_of(leaf).high.long()
        # A difference that overflows comes out negative.
        spans = high - low
        if not takes_mask(leaf) and ((spans < 0) | (spans >= _MOST_INTEGERS)).any():
            problem = f"expected at most {_MOST_INTEGERS} integers to pick from, found {leaf!r}"
            raise self.at.error(0, problem)
        self.low = low.to(device, copy=True) if low.any() else None
        self.high = high.to(device, copy=True)
        if spans.ndim <= len(self.event):
            self.choices = Choices(tuple((spans + 1).expand(self.event).flatten().tolist()))
            return
        counts = (spans + 1).expand(leaf.shape).reshape(*self.batch, math.prod(self.event))
        self.choices = Choices(tuple(counts.flatten(0, -2).amax(0).tolist()))
        steps = torch.arange(max(self.choices.sizes), device=device)
        counts = counts.to(device)
        self.exists = steps < (counts.unsqueeze(-1) if self.event else counts)


class MultiCategorical(Head):
    """Independent choices with one logit per option. A bit has one logit, as in a Bernoulli."""

    def __init__(self, plan: ChoicePlan, table: Tensor) -> None:
        """`table` has the log-probabilities, with `-inf` for what can't happen."""
        super().__init__(table.shape[: -1 - len(plan.rows)], plan.event)
        self.plan, self.table = plan, table

    @property
    def log_probs(self) -> Tensor:
        """The table in finite numbers, which a probability of 0 can multiply."""
        return self.table.clamp_min(IMPOSSIBLE)

    @property
    def logits(self) -> Tensor:
        """The log-probability of each option, side by side as in a mask."""
        options = self.log_probs
        if self.plan.rows:
            options = self.plan.choices.side_by_side(options)
        return options.reshape((*self.batch_shape, *self.plan.options))

    @property
    def probs(self) -> Tensor:
        """The probability of each option, side by side as in a mask."""
        return self.logits.exp()

    @property
    def support(self) -> constraints.Constraint:
        plan = self.plan
        if plan.is_one_hot:
            return _OneHots(plan)
        whole = constraints.integer_interval(0 if plan.low is None else plan.low, plan.high)
        return constraints.independent(whole, len(plan.event))

    @property
    def mode(self) -> Tensor:
        return self.plan.value_of(self.table.argmax(-1), self.batch_shape)

    @property
    def mean(self) -> Tensor:
        if self.plan.is_one_hot:
            return self._per_element(self.probs)
        mean = self._per_element((self.table.exp() * self.plan.steps).sum(-1))
        return mean if self.plan.low is None else mean + self.plan.low

    @property
    def variance(self) -> Tensor:
        if self.plan.is_one_hot:
            return self.mean * (1 - self.mean)
        probs, steps = self.table.exp(), self.plan.steps
        offsets = steps - (probs * steps).sum(-1, keepdim=True)
        return self._per_element((probs * offsets.square()).sum(-1))

    def sample(self, sample_shape: Shape | list[int] = ()) -> Tensor:
        probs, batch = self.table.exp(), (*sample_shape, *self._batch_shape)
        if sample_shape:
            count = math.prod(sample_shape)
            picks = probs.reshape(-1, probs.shape[-1]).multinomial(max(count, 1), replacement=True)
            return self.plan.value_of(picks.T[:count].reshape(*batch, *self.plan.rows), batch)
        # As in torch's own checks: this neither waits for a GPU, nor breaks `compile` or `vmap`.
        torch._assert_async(probs.eq(probs)._is_all_true(), NOT_FINITE)
        # This is how `multinomial` makes one draw, after checks that take most of its time.
        picks = probs.div(torch.empty_like(probs).exponential_()).argmax(-1)
        return self.plan.value_of(picks, batch)

    def log_prob(self, value: Tensor) -> Tensor:
        batch, table = self._batch_of(value), self.table
        picks = self.plan.picks_of(value, batch)
        if batch != self._batch_shape:
            picks = torch.broadcast_tensors(picks, table[..., :1])[0]
            table = table.expand(*picks.shape[:-1], -1)
        inside = picks.clamp(0, table.shape[-1] - 1)
        # In place, since `gather` needs no result for its gradient.
        chosen = table.gather(-1, inside).masked_fill_(inside.ne(picks), IMPOSSIBLE)
        return self.plan.total(chosen.clamp_min(IMPOSSIBLE).squeeze(-1))

    def entropy(self) -> Tensor:
        log_probs = self.log_probs
        return -self.plan.total((log_probs.exp() * log_probs).sum(-1))

    def rows(self, index: Tensor) -> Self:
        return type(self)(self.plan, self.table[index])

    def _expanded(self, batch_shape: Shape) -> Self:
        return type(self)(self.plan, self.table.expand(*batch_shape, *self.plan.rows, -1))

    def _per_element(self, values: Tensor) -> Tensor:
        return values.reshape((*self.batch_shape, *self.event_shape))


@register_kl(MultiCategorical, MultiCategorical)  # type: ignore[untyped-decorator]
def _divergence(p: MultiCategorical, q: MultiCategorical) -> Tensor:
    p.plan.require_same(q.plan)
    return p.plan.total(divergences(p.log_probs, q.log_probs).sum(-1))


def divergences(p: Tensor, q: Tensor) -> Tensor:
    """Each option's term in the KL divergence, from two heads' log-probabilities."""
    ruled_out = (q <= IMPOSSIBLE) & (p > IMPOSSIBLE)
    return (p.exp() * (p - q)).masked_fill(ruled_out, math.inf)


class _OneHots(constraints.Constraint):
    is_discrete = True

    def __init__(self, plan: ChoicePlan) -> None:
        self._plan, self.event_dim = plan, len(plan.event)

    def check(self, value: Tensor) -> Tensor:
        picks = self._plan.picks_of(value, value.shape[: value.ndim - self.event_dim])
        return (picks >= 0).squeeze(-1).all(-1)
