"""The transform that standardises observations."""

import torch
from torch import Tensor

from marlspec.data.errors import Key
from marlspec.data.layout import Found
from marlspec.data.values import describe
from marlspec.envs.checkpoints import State
from marlspec.envs.transforms.base import TransformedEnv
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
    once, before it is standardised, unless it is infinite or NaN. An unobserved agent shows zeros.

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
        """Replaces the statistics, for all who share them."""
        self.stats.moments = self.stats.read(state)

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
            own = None if real is None else real.reshape(count, *[1] * len(shape))
            if not self.frozen:
                moments = self.stats.moments[self._names[i]] = moments.updated(rows.detach(), own)
            rows = ((rows - moments.mean) * (moments.var + _EPSILON).rsqrt_()).float()
            if self.clip is not None:
                rows = rows.clamp(-self.clip, self.clip)
            changed[i] = (rows if own is None else rows.where(own, 0)).reshape(block.shape)
        return changed

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key!r}, clip={self.clip}, frozen={self.frozen})"
