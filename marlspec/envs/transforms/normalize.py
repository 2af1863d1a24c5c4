"""The transform that standardises observations."""

import warnings

import torch
from torch import Tensor

from marlspec.data.errors import Key, SpecError
from marlspec.data.layout import Found
from marlspec.data.values import describe
from marlspec.envs.checkpoints import State
from marlspec.envs.transforms.env import TransformedEnv
from marlspec.envs.transforms.leafwise import Blocks, KindLeaves, Leafwise
from marlspec.envs.transforms.statistics import Moments, Statistics
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.ranges import (
    BoundedTensorSpec,
    UnboundedContinuousTensorSpec,
    UnboundedDiscreteTensorSpec,
)
from marlspec.specs.mapping import NestedKey

_EPSILON = 1e-8
_RANGES = BoundedTensorSpec, UnboundedContinuousTensorSpec, UnboundedDiscreteTensorSpec


class Normalize(Leafwise):
    """Standardises the bounded and unbounded leaves under `key` to float32. Other leaves stay.

    There is a running mean and variance for each kind and element. Each real observation counts
    once, before it is standardised, unless it is infinite or NaN. An unobserved agent shows zeros,
    and an absent one's reward of 0 stays 0.

    Args:
        key: An observation or a reward, in every group and at the root.
        clip: The greatest size of a result; `None` for no limit.
        stats: The `stats` of another `Normalize`, to share with it.
        frozen: Whether to leave the statistics as they are. It may be changed at any time.

    Attributes:
        stats: A mapping from a leaf's key, followed by its kind's name, to its `count`, `mean`
            and `var`.

    Raises:
        SpecError: When attached, if there is no such key, if a leaf to standardise has a dynamic
            shape, or if `stats` are about other leaves or kinds.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> normalize = Normalize()
    >>> _ = TransformedEnv(from_pettingzoo("mpe2.simple_v3"), normalize).rollout(9)
    >>> normalize.stats["agents", "observation", "kind_0"].count.tolist()
    [10.0, 10.0, 10.0, 10.0]
    >>> for_evaluation = Normalize(stats=normalize.stats, frozen=True)
    """

    def __init__(
        self,
        key: NestedKey = "observation",
        *,
        clip: float | None = 10.0,
        stats: Statistics | None = None,
        frozen: bool = False,
    ) -> None:
        if clip is not None and not clip > 0:
            raise ValueError(f"expected a clip above 0, or None, found {clip}")
        if stats is not None and not isinstance(stats, Statistics):
            raise TypeError(f"expected the stats of another Normalize, found {describe(stats)}")
        super().__init__(key)
        self.clip, self.frozen = clip, frozen
        self.stats = Statistics() if stats is None else stats
        self._borrowed = () if stats is None else (stats,)

    def state_dict(self) -> State:
        """A copy of the statistics."""
        return self.stats.state()

    def load_state_dict(self, state: State) -> None:
        """Replaces the statistics, for all who share them. A frozen follower leaves them alone."""
        if state and not self.stats:
            raise SpecError("expected this Normalize in a TransformedEnv before it loads a state")
        moments = self.stats.read(state)
        if not (self.frozen and self._borrowed):
            self.stats.moments = moments
        elif not all(all(map(torch.equal, self.stats[key], own)) for key, own in moments.items()):
            warnings.warn(
                "a frozen Normalize follows another's statistics, so those in the state aren't "
                "loaded: if you want them, load them into the one that it follows",
                stacklevel=2,
            )

    def _takes(self, leaf: Leaf) -> bool:
        return isinstance(leaf, _RANGES)

    def _leaf_spec(self, key: Key, leaf: Leaf, ndim: int) -> Leaf:
        if self.clip is None:
            return UnboundedContinuousTensorSpec(leaf.shape, leaf.device, torch.float32)
        return BoundedTensorSpec(-self.clip, self.clip, leaf.shape, leaf.device, torch.float32)

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        fresh, self._names = Statistics(), {}
        stacks = dict(self._layout.stacks())
        for kind in self._kinds:
            for i, (key, leaf, members) in kind.columns.items():
                form = stacks.get((), stacks.get(key[:1]))
                agents = [index[0] for index in members if index]
                number = 0 if form is None else form.kinds.members.index(tuple(agents))
                self._names[i] = (*key, f"kind_{number}")
                fresh.add(self._names[i], agents, kind.shape_of(i), leaf.device)
        self.stats.serve(fresh)

    def _changed(
        self, kind: KindLeaves, found: Found, real: Tensor | None, restarted: Tensor | None
    ) -> Blocks:
        count = kind.envs.numel()
        changed: Blocks = {}
        for i, block in kind.blocks(found):
            shape, moments = kind.shape_of(i), self.stats.moments[self._names[i]]
            if moments.mean.device != block.device:
                moments = Moments(*(value.to(block.device) for value in moments))
            rows = block.reshape(count, *shape).double()
            own = _earned(kind, found, rows, real) if kind.is_reward else real
            own = None if own is None else own.reshape(count, *[1] * len(shape))
            if not self.frozen:
                moments = self.stats.moments[self._names[i]] = moments.updated(rows.detach(), own)
            rows = ((rows - moments.mean) * (moments.var + _EPSILON).rsqrt_()).float()
            if self.clip is not None:
                rows = rows.clamp(-self.clip, self.clip)
            changed[i] = (rows if own is None else rows.where(own, 0)).reshape(block.shape)
        return changed

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key!r}, clip={self.clip}, frozen={self.frozen})"


def _earned(kind: KindLeaves, found: Found, rewards: Tensor, real: Tensor | None) -> Tensor | None:
    """`real`, less the rows of absent agents, whose reward of 0 only fills their place."""
    present, observed = kind.lives.present(found), kind.lives.observed(found)
    if present is None or observed is None:
        return real
    paid = rewards.reshape(*present.shape, -1).any(-1)
    earned = paid.logical_or(present).logical_or(observed)
    return earned if real is None else earned & real
