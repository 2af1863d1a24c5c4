"""The head for a composite: independent heads by name."""

from collections.abc import Callable
from typing import Any, Self

from tensordict import TensorDict
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl

from marlspec.data.errors import Place, show_some
from marlspec.data.ragged import Ragged
from marlspec.data.shapes import Shape
from marlspec.data.teams import entries_of
from marlspec.data.values import describe
from marlspec.policies.distributions.base import Head, Plan
from marlspec.specs.composite import CompositeSpec


class JointPlan(Plan):
    """How a composite's params and masks are shared out among its entries."""

    def __init__(
        self, spec: CompositeSpec, batch_ndim: int, at: Place, parts: dict[str, Plan]
    ) -> None:
        super().__init__(spec.shape, batch_ndim, at)
        self.parts, self.device = parts, spec.device
        self._widths = [part.width for part in parts.values()]
        self.width = sum(self._widths)

    def head(self, params: Tensor, mask: Any) -> "Joint":
        masks = {} if mask is None else entries_of(mask)
        if masks is None:
            raise self.at.error(0, f"expected a tensordict of masks, found {describe(mask)}")
        if masks and not any(name in masks for name in self.parts):
            known, given = show_some(list(self.parts)), show_some(list(masks))
            raise self.at.error(0, f"expected a mask for one of {known}, found {given}")
        numbers = params.values() if isinstance(params, Ragged) else params
        shares = numbers.split_with_sizes(self._widths, -1) if self.parts else ()
        batch = params.shape[:-1]
        if isinstance(params, Ragged):
            shares, batch = tuple(map(params.with_values, shares)), params.shape
        parts = {
            name: part.head(share, masks.get(name))
            for (name, part), share in zip(self.parts.items(), shares)
        }
        return Joint(self, parts, numbers.new_zeros(batch))


class Joint(Head):
    """Independent heads by name, whose values make up a tensordict. So do `mean` and the like."""

    def __init__(self, plan: JointPlan, parts: dict[str, Head], zero: Tensor) -> None:
        super().__init__(zero.shape)
        self.plan, self.parts, self.zero = plan, parts, zero
        self.has_rsample = all(part.has_rsample for part in parts.values())

    @property
    def support(self) -> constraints.Constraint:
        return _Each(self)

    @property
    def mode(self) -> Any:
        return self._gathered(lambda part: part.mode)

    @property
    def mean(self) -> Any:
        return self._gathered(lambda part: part.mean)

    @property
    def variance(self) -> Any:
        return self._gathered(lambda part: part.variance)

    @property
    def stddev(self) -> Any:
        return self._gathered(lambda part: part.stddev)

    @property
    def probs(self) -> TensorDict:
        return self._gathered(lambda part: part.probs)

    @property
    def logits(self) -> TensorDict:
        return self._gathered(lambda part: part.logits)

    def sample(self, sample_shape: Any = ()) -> Any:
        return self._gathered(lambda part: part.sample(sample_shape), sample_shape)

    def rsample(self, sample_shape: Any = ()) -> Any:
        return self._gathered(lambda part: part.rsample(sample_shape), sample_shape)

    def log_prob(self, value: Any) -> Tensor:
        if not self.parts:
            return self.zero.expand(value.shape[: value.ndim - len(self.plan.event)])
        return sum([part.log_prob(value[name]) for name, part in self.parts.items()], self.zero)

    def entropy(self) -> Tensor:
        return sum([part.entropy() for part in self.parts.values()], self.zero)

    def _expanded(self, batch_shape: Shape) -> Self:
        parts = {name: part.expand(batch_shape) for name, part in self.parts.items()}
        return type(self)(self.plan, parts, self.zero.expand(batch_shape))

    def _gathered(self, read: Callable[[Any], Any], lead: Shape = ()) -> TensorDict:
        values = {name: read(part) for name, part in self.parts.items()}
        return TensorDict(values, (*lead, *self.batch_shape, *self.plan.event), self.plan.device)


@register_kl(Joint, Joint)  # type: ignore[untyped-decorator]
def _divergence(p: Joint, q: Joint) -> Tensor:
    sorts = [{name: type(part) for name, part in head.parts.items()} for head in (p, q)]
    if sorts[0] != sorts[1]:
        first, second = ({name: sort.__name__ for name, sort in own.items()} for own in sorts)
        raise p.plan.at.error(0, f"expected heads of one spec, found {first} and {second}")
    each = [kl_divergence(part, q.parts[name]) for name, part in p.parts.items()]
    return sum(each, p.zero + q.zero)


class _Each(constraints.Constraint):
    """Each entry of a tensordict is in the support of its own head."""

    def __init__(self, head: Joint) -> None:
        self._supports: dict[str, Any] = {name: part.support for name, part in head.parts.items()}
        self._all = head.zero == 0
        self.is_discrete = all(support.is_discrete for support in self._supports.values())

    def check(self, value: Any) -> Tensor:
        fine = self._all
        for name, support in self._supports.items():
            fine = fine & support.check(value[name])
        return fine
