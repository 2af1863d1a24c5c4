"""The heads over lists: one that picks an item, and one that acts for each item.

Both work on all items side by side, so their cost follows the number of items.
"""

import math
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl
from torch.nn.functional import pad

from marlspec.data.errors import Place
from marlspec.data.ragged import Ragged, as_lists, packed
from marlspec.data.shapes import Shape
from marlspec.data.values import describe
from marlspec.policies.distributions.base import Head, LeafPlan
from marlspec.policies.distributions.categorical import (
    IMPOSSIBLE,
    NOT_FINITE,
    ChoicePlan,
    divergences,
)
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.specs.leaves.interface import read_mask

AnyHead = TypeVar("AnyHead", bound=Head)


class Lists:
    """Which items belong to which list. A tensor of items has them along its last dim.

    Attributes:
        lengths: In the batch shape.
        owners: For each item, its list's position in the flattened batch.
    """

    def __init__(self, lengths: Tensor, at: Place) -> None:
        self.lengths, self.at = lengths, at
        self.owners = torch.repeat_interleave(lengths.flatten())

    @cached_property
    def starts(self) -> Tensor:
        """Where each list's items start, in the batch shape."""
        return self.lengths.flatten().cumsum(0).view_as(self.lengths) - self.lengths

    @cached_property
    def places(self) -> Tensor:
        """Each item's index in its list."""
        return torch.arange(len(self.owners), device=self.owners.device) - self.spread(self.starts)

    def spread(self, each: Tensor) -> Tensor:
        """For each item, its list's entry in a tensor of the batch shape."""
        return each.take(self.owners)

    def sum(self, items: Tensor) -> Tensor:
        """Each list's sum. Dims in front of the items' stay in front."""
        lead = items.shape[:-1]
        sums = items.new_zeros((*lead, self.lengths.numel())).index_add(-1, self.owners, items)
        return sums.view((*lead, *self.lengths.shape))

    def reduce(self, items: Tensor, how: str) -> Tensor:
        """Each list's `"amax"` or `"amin"`, which is 0 if it is empty."""
        zeros = items.new_zeros(self.lengths.numel())
        reduced = zeros.scatter_reduce_(0, self.owners, items, how, include_self=False)
        return reduced.view_as(self.lengths)

    def holding(self, items: Tensor, lead: Shape = ()) -> Ragged:
        """These lists, once for each position of `lead`, with items as `(*lead, total, *item)`."""
        lengths = self.lengths.expand((*lead, *self.lengths.shape))
        return packed(items.flatten(0, len(lead)), (lengths,))

    def read(self, given: Ragged, name: str, lead: Shape = ()) -> Tensor:
        """The inverse of `holding`, for lists that must be as long as these."""
        lengths, shape = given.lengths(), (*lead, *self.lengths.shape)
        if lengths.shape != shape:
            problem = f"expected {name} of batch shape {shape}, found {tuple(lengths.shape)}"
            raise self.at.error(0, problem)
        if (differs := lengths != self.lengths).any():
            where = tuple(differs.nonzero()[0].tolist())
            expected, found = int(self.lengths.expand(shape)[where]), int(lengths[where])
            problem = f"expected {name} of length {expected}, as the params have, found {found}"
            raise self.at.error(0, f"{problem} at {list(where)}")
        items = given.values()
        return items.unflatten(0, (*lead, len(self.owners))) if lead else items

    def rows_of(self, shape: Shape) -> Tensor:
        """For each item, its list's flat position in a shape that broadcasts to the batch."""
        rows = torch.arange(math.prod(shape), device=self.owners.device)
        return self.spread(rows.view(shape).expand_as(self.lengths))


class PickPlan(LeafPlan):
    """An index into a list, from one score for each item."""

    width = 1

    def __init__(self, leaf: DiscreteTensorSpec, at: Place) -> None:
        super().__init__(leaf, 0, at)
        self.n = leaf.n

    def head(self, params: Tensor, mask: Any) -> "Pick":
        assert isinstance(params, Ragged)
        lists, scores = Lists(params.lengths(), self.at), params.values().squeeze(-1)
        if len(scores) > self.n and (longest := int(lists.lengths.max())) > self.n:
            problem = f"expected lists of at most {self.n} items, the spec's n"
            raise self.at.error(0, f"{problem}, found one of {longest}")
        if mask is not None:
            legal = self._legal(lists, mask) & (scores != -math.inf)
            has_legal = lists.spread(lists.sum(legal.long()) > 0)
            scores = scores.masked_fill(has_legal & ~legal, -math.inf)
        scores = scores - lists.spread(lists.reduce(scores.detach(), "amax"))
        log_probs = scores - lists.spread(lists.sum(scores.exp())).log()
        return Pick(self, lists, log_probs.clamp_min(IMPOSSIBLE))

    def _legal(self, lists: Lists, mask: Any) -> Tensor:
        """A bool for each item, from such lists, or from a mask of the spec's `n` options."""
        device = lists.owners.device
        if isinstance(mask, Ragged):
            legal = lists.read(mask.to(device), "a mask")  # type: ignore[arg-type]
            return read_mask(self.leaf, legal, lists.owners.shape, self.at)
        options = read_mask(self.leaf, mask, (*lists.lengths.shape, self.n), self.at).to(device)
        return options.take(lists.rows_of(options.shape[:-1]) * self.n + lists.places)


class Pick(Head):
    """One item of each list, by its index. An empty list gives 0 for certain."""

    def __init__(self, plan: PickPlan, lists: Lists, log_probs: Tensor) -> None:
        super().__init__(lists.lengths.shape)
        self.plan, self.lists, self.log_probs = plan, lists, log_probs

    @property
    def logits(self) -> Ragged:
        """The log-probability of each item."""
        return self.lists.holding(self.log_probs)

    @property
    def probs(self) -> Ragged:
        """The probability of each item."""
        return self.lists.holding(self.log_probs.exp())

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.plan.n - 1)

    @property
    def mode(self) -> Tensor:
        return self._best(self.log_probs.detach())

    @property
    def mean(self) -> Tensor:
        return self.lists.sum(self.log_probs.exp() * self.lists.places)

    @property
    def variance(self) -> Tensor:
        offsets = self.lists.places - self.lists.spread(self.mean)
        return self.lists.sum(self.log_probs.exp() * offsets.square())

    def sample(self, sample_shape: Shape | list[int] = ()) -> Tensor:
        if sample_shape:
            return self.expand((*sample_shape, *self.batch_shape)).sample()
        # The highest sum with Gumbel noise is a draw. Finite noise never lifts a masked item.
        uniform = torch.rand_like(self.log_probs).clamp_min_(torch.finfo(torch.float32).tiny)
        return self._best(self.log_probs.detach() - uniform.log_().neg_().log_())

    def log_prob(self, value: Tensor) -> Tensor:
        self._batch_of(value)
        lengths = self.lists.lengths
        inside = value.long().minimum(lengths - 1).clamp_min(0)
        # An empty list starts at the next one's item, or behind the last.
        chosen = pad(self.log_probs, (0, 1)).take(self.lists.starts + inside)
        return chosen.masked_fill(lengths == 0, 0).masked_fill(inside != value, IMPOSSIBLE)

    def entropy(self) -> Tensor:
        return self.lists.sum(-self.log_probs.exp() * self.log_probs)

    def _expanded(self, batch_shape: Shape) -> Self:
        logits = _expand(self.logits, batch_shape)
        return type(self)(self.plan, Lists(logits.lengths(), self.plan.at), logits.values())

    def _best(self, scores: Tensor) -> Tensor:
        """The index of each list's first highest score."""
        lists = self.lists
        if math.isnan(scores.sum()):
            raise self.plan.at.error(0, NOT_FINITE)
        is_lower = scores < lists.spread(lists.reduce(scores, "amax"))
        first = lists.reduce(lists.places.masked_fill(is_lower, len(scores)), "amin")
        return first.to(self.plan.dtype)


@register_kl(Pick, Pick)  # type: ignore[untyped-decorator]
def _divergence_of_picks(p: Pick, q: Pick) -> Tensor:
    p.plan.require_same(q.plan)
    p, q = _broadcast(p, q)
    return p.lists.sum(divergences(p.log_probs, p.lists.read(q.logits, "a second head")))


class EachPlan(LeafPlan):
    """A list of actions, each from the params of one item."""

    def __init__(self, item: LeafPlan) -> None:
        super().__init__(item.leaf, 0, item.at)
        self.item, self.width = item, item.width

    def head(self, params: Tensor, mask: Any) -> "ForEach":
        assert isinstance(params, Ragged)
        lists = Lists(params.lengths(), self.at)
        if mask is not None and isinstance(self.item, ChoicePlan):
            mask = self._masks(lists, mask, self.item.options)
        return ForEach(self, lists, self.item.head(params.values(), mask))

    def _masks(self, lists: Lists, mask: Any, options: Shape) -> Tensor:
        """A mask for each item, from such lists, or from one for all items of a list."""
        device, batch = lists.owners.device, lists.lengths.shape
        if isinstance(mask, Ragged):
            return lists.read(mask.to(device), "a mask")  # type: ignore[arg-type]
        legal = read_mask(self.leaf, mask, (*batch, *options), self.at).to(device)
        return legal.expand(*batch, *options).reshape(batch.numel(), *options)[lists.owners]


class ForEach(Head):
    """An independent action for each item. A value is a `Ragged`, and so are `mean` and such."""

    def __init__(self, plan: EachPlan, lists: Lists, items: Head) -> None:
        """`items` is the head whose batch is all items."""
        super().__init__(lists.lengths.shape)
        self.plan, self.lists, self.items = plan, lists, items
        self.has_rsample = items.has_rsample

    @property
    def logits(self) -> Ragged:
        return self.lists.holding(self.items.logits)  # type: ignore[attr-defined]

    @property
    def probs(self) -> Ragged:
        return self.lists.holding(self.items.probs)  # type: ignore[attr-defined]

    @property
    def support(self) -> constraints.Constraint:
        return _EachItem(self.items.support, self.plan.at)

    @property
    def mode(self) -> Ragged:
        return self.lists.holding(self.items.mode)

    @property
    def mean(self) -> Ragged:
        return self.lists.holding(self.items.mean)

    @property
    def variance(self) -> Ragged:
        return self.lists.holding(self.items.variance)

    @property
    def stddev(self) -> Ragged:
        return self.lists.holding(self.items.stddev)

    def sample(self, sample_shape: Any = ()) -> Ragged:
        return self.lists.holding(self.items.sample(sample_shape), sample_shape)

    def rsample(self, sample_shape: Any = ()) -> Ragged:
        return self.lists.holding(self.items.rsample(sample_shape), sample_shape)

    def log_prob(self, value: Tensor | list[Tensor]) -> Tensor:
        actions = _as_ragged(value, len(self.plan.event), self.plan.at)
        lead = actions.shape[: max(actions.ndim - len(self.batch_shape), 0)]
        return self.lists.sum(self.items.log_prob(self.lists.read(actions, "an action", lead)))

    def entropy(self) -> Tensor:
        return self.lists.sum(self.items.entropy())

    def _expanded(self, batch_shape: Shape) -> Self:
        every = torch.arange(len(self.lists.owners), device=self.lists.owners.device)
        rows = _expand(self.lists.holding(every), batch_shape)
        lists = Lists(rows.lengths(), self.plan.at)
        return type(self)(self.plan, lists, self.items.rows(rows.values()))


@register_kl(ForEach, ForEach)  # type: ignore[untyped-decorator]
def _divergence_of_each(p: ForEach, q: ForEach) -> Tensor:
    p.plan.require_same(q.plan)
    p, q = _broadcast(p, q)
    p.lists.read(q.lists.holding(q.lists.owners), "a second head")
    return p.lists.sum(kl_divergence(p.items, q.items))


class _EachItem(constraints.Constraint):
    """Each item of a list meets a constraint."""

    def __init__(self, item: Any, at: Place) -> None:
        self._item, self._at, self.is_discrete = item, at, item.is_discrete

    def check(self, value: Tensor) -> Tensor:
        actions = _as_ragged(value, self._item.event_dim, self._at)
        items, lists = actions.values(), Lists(actions.lengths(), self._at)
        # torch's constraints raise for no values.
        if not len(items):
            return lists.lengths == 0
        return lists.sum(self._item.check(items).long()) == lists.lengths


def _as_ragged(value: Any, item_ndim: int, at: Place) -> Ragged:
    """Lists from a `Ragged`, a list of tensors, or a plain tensor with lists of one length."""
    if isinstance(value, list) and value:
        value = Ragged.from_list(value)
    if isinstance(value, Ragged):
        if value.values().ndim == item_ndim + 1:
            return value
    elif isinstance(value, Tensor) and value.ndim > item_ndim:
        return as_lists(value, value.ndim - item_ndim - 1)
    raise at.error(0, f"expected lists of items with {item_ndim} dims, found {describe(value)}")


def _expand(lists: Ragged, batch_shape: Shape) -> Ragged:
    # An operation that leaves no batch dim would give a plain tensor.
    return lists if lists.shape == batch_shape else lists.expand(batch_shape)  # type: ignore[return-value]


def _broadcast(p: AnyHead, q: AnyHead) -> tuple[AnyHead, AnyHead]:
    batch_shape = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
    return p.expand(batch_shape), q.expand(batch_shape)
