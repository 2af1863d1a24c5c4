"""The transform that brings rewards to a steady size."""

import torch
from torch import Tensor

from marlspec.data.errors import Key
from marlspec.data.steps import Step
from marlspec.data.values import widened
from marlspec.envs.flags import reset_mask, step_mask
from marlspec.envs.kinds import Kind
from marlspec.specs.leaves.base import Leaf
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.leafwise import Tensors
from marlspec.transforms.statistics import Statistics, WithStatistics


class ScaleRewards(WithStatistics):
    """Divides rewards by the running deviation of their discounted sums over each life.

    A group has one scale, for all its kinds and all elements of a reward, so their rewards keep
    their proportions. The root's reward has its own, as has a reward under another name. Nothing
    is subtracted, so no sign changes. An absent agent's reward is 0. The result is float32, or
    float64 if the reward was.

    An agent's sum is discounted once for each of its moves, as `gae` does it, and starts afresh
    with each life. It counts in each step of the life, before that step's reward is scaled, unless
    it is infinite or NaN. Until two sums have differed the deviation is taken as 1e-4, so the very
    first rewards of a run are as a rule `clip`. For the env's own returns, put `RewardSum` first.

    Args:
        gamma: The discount, as your trainer has it.
        clip: The greatest size of a result; `None` for no limit.
        stats: The `stats` of another `ScaleRewards`, to share with it.
        frozen: Whether to leave the statistics as they are. It may be changed at any time.
            Using them frozen before they have had any value is a `SpecError`.

    Attributes:
        stats: A mapping from a reward's key to the `count`, `mean` and `var` of its sums. Any team
            whose rewards have those keys can load or share them.

    Raises:
        SpecError: When attached, if there is no reward, if one has a dynamic shape, or if `stats`
            are about other keys.

    >>> from marlspec import Compose, RewardSum, TransformedEnv, from_pettingzoo
    >>> scale = ScaleRewards()
    >>> env = TransformedEnv(from_pettingzoo("mpe2.simple_spread_v4"), Compose(RewardSum(), scale))
    >>> _ = env.rollout(10)
    >>> scale.stats["agents", "reward"].count.item()
    30.0
    """

    _roles = ("reward",)

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        clip: float | None = 10.0,
        stats: Statistics | None = None,
        frozen: bool = False,
    ) -> None:
        if not 0 <= gamma <= 1:
            raise ValueError(f"expected a gamma from 0 to 1, found {gamma}")
        super().__init__("reward", clip, stats, frozen)
        self.gamma = gamma

    def _under_key(self, groups: set[str]) -> list[int]:
        rewards = self._before.playing("reward")
        if not rewards:
            raise self._refusal(self._path, "expected a reward, found none")
        return rewards

    def _leaf_spec(self, key: Key, leaf: Leaf, ndim: int) -> Leaf:
        return self._clipped_spec(leaf, _result_dtype(leaf))

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        fresh = Statistics()
        self._sums: Tensors = {}
        """The discounted sums so far, by the column of their reward."""
        for part, columns in self._parts.items():
            for i in columns:
                key, leaf, _ = self._before.columns[i]
                self._require_fixed_shape(key, leaf)
                fresh.add(key, [], torch.Size(), leaf.device)
                shape = (*part.kind.rows, *self._row_shape(part.kind, i))
                self._sums[i] = torch.zeros(shape, dtype=torch.float64, device=leaf.device)
        self.stats.serve(fresh)

    def _on_reset(self, now: Step, fresh: Step) -> Step:
        chosen = reset_mask(now, self._before.specs.shape)
        for part, columns in self._parts.items():
            for i in columns:
                sums = self._sums[i]
                if chosen is None:
                    self._sums[i] = torch.zeros_like(sums)
                else:
                    self._sums[i] = sums.masked_fill(widened(part.kind.rows_of(chosen), sums), 0)
        return fresh

    def _on_step(self, now: Step, after: Step) -> Step:
        schema = self._before
        now, after = schema.form.read(now), schema.form.read(after)
        moving = step_mask(now, schema.specs.shape)
        rewards: Tensors = {}
        for part in self._parts:
            _, earned, real = self._rows(part, now, after, moving)
            if real is not None:
                earned = {i: x.where(widened(real, x), x.new_zeros(())) for i, x in earned.items()}
            self._add_to_sums(part.kind, earned, now, after, real)
            rewards |= earned
        # All kinds are counted first, so that they get the same scale.
        return schema.write(after, {i: self._scaled(i, own) for i, own in rewards.items()})

    def _add_to_sums(
        self, kind: Kind, rewards: Tensors, now: Step, after: Step, real: Tensor | None
    ) -> None:
        """Takes one kind's sums a step further, in the `real` rows, and counts them."""
        acting, born = kind.acting(now), kind.arrivals(now, after)
        for i, reward in rewards.items():
            old = self._sums[i]
            sums = old * self.gamma
            if acting is not None:
                sums = sums.where(widened(acting.bool(), old), old)
            if born is not None:
                sums = sums.masked_fill(widened(born, old), 0)
            sums = sums + reward.detach().reshape(old.shape)
            self._sums[i] = sums if real is None else sums.where(widened(real, old), old)
            counted = None if real is None else widened(real, old).expand(old.shape).flatten()
            self._count(self._before.columns[i].key, sums.flatten(), counted)

    def _scaled(self, column: int, rewards: Tensor) -> Tensor:
        key, leaf, _ = self._before.columns[column]
        return self._clipped((rewards.double() * self.stats[key].scale()).to(_result_dtype(leaf)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.gamma}, clip={self.clip}, frozen={self.frozen})"


def _result_dtype(leaf: Leaf) -> torch.dtype:
    return torch.float64 if leaf.dtype is torch.float64 else torch.float32
