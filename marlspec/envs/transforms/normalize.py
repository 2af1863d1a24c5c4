"""The transform that standardises observations."""

import math
import warnings

import torch
from torch import Tensor

from marlspec.data.errors import Key, SpecError
from marlspec.data.steps import Step
from marlspec.data.values import describe
from marlspec.envs.checkpoints import State
from marlspec.envs.kinds import Kind
from marlspec.envs.transforms.env import TransformedEnv
from marlspec.envs.transforms.leafwise import Blocks, Leafwise, Rows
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
            and `var`. Those of named kinds load into, or are followed by, any team whose kinds
            are among them and have the same shapes.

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

    def _takes(self, key: Key, leaf: Leaf) -> bool:
        return isinstance(leaf, _RANGES)

    def _leaf_spec(self, key: Key, leaf: Leaf, ndim: int) -> Leaf:
        if self.clip is None:
            return UnboundedContinuousTensorSpec(leaf.shape, leaf.device, torch.float32)
        return BoundedTensorSpec(-self.clip, self.clip, leaf.shape, leaf.device, torch.float32)

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        fresh, keys = Statistics(), {}
        for part, columns in self._parts.items():
            for i in columns:
                key, leaf, _ = self._before.columns[i]
                name, agents = self._owner(part.kind)
                keys[i] = (*key, name)
                fresh.add(keys[i], agents, self._row_shape(part.kind, i), leaf.device)
        shared = self.stats.serve(fresh)
        self._keys = {i: shared[key] for i, key in keys.items()}

    def _owner(self, kind: Kind) -> tuple[str, list[int] | None]:
        """The name of a kind's statistics, and its agents if only their positions tell it apart."""
        if kind.name is not None:
            return kind.name, None
        group = self._before.form.groups.get(kind.path[0]) if kind.path else None
        if group is not None and not group.is_lazy:
            return "kind_0", []  # One for the group, even if its agents differ in their bounds.
        return f"kind_{kind.number}", kind.positions

    def _changed(self, step: Step, parts: list[Rows], restarted: Tensor | None) -> Blocks:
        found = {i: self._flat(step, rows, i) for rows in parts for i in rows.blocks}
        moments = self.stats.moments
        for i, (values, real) in found.items():
            key = self._keys[i]
            moments[key] = moments[key].to(values.device)
            if not self.frozen:
                self.stats.count(key, Moments.of(values.detach(), real))
        return {
            i: self._standardised(*found[i], moments[self._keys[i]]).reshape(block.shape)
            for rows in parts
            for i, block in rows.blocks.items()
        }

    def _flat(self, step: Step, rows: Rows, column: int) -> tuple[Tensor, Tensor | None]:
        """A block as float64 rows, and which of them count."""
        kind, real = rows.part.kind, rows.real
        count, shape = math.prod(kind.rows), self._row_shape(kind, column)
        values = rows.blocks[column].reshape(count, *shape).double()
        if rows.part.is_reward:
            real = _earned(kind, step, values, real)
        return values, None if real is None else real.reshape(count, *[1] * len(shape))

    def _standardised(self, values: Tensor, real: Tensor | None, moments: Moments) -> Tensor:
        values = ((values - moments.mean) * (moments.var + _EPSILON).rsqrt_()).float()
        if self.clip is not None:
            values = values.clamp(-self.clip, self.clip)
        return values if real is None else values.where(real, 0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key!r}, clip={self.clip}, frozen={self.frozen})"


def _earned(kind: Kind, step: Step, rewards: Tensor, real: Tensor | None) -> Tensor | None:
    """`real`, less the rows of absent agents, whose reward of 0 only fills their place."""
    present, observed = kind.present(step), kind.observed(step)
    if present is None or observed is None:
        return real
    paid = rewards.reshape(*present.shape, -1).any(-1)
    earned = paid.logical_or(present).logical_or(observed)
    return earned if real is None else earned & real
