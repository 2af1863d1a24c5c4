"""The transform that gives continuous actions the same bounds."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlspec.data.errors import Key, show_dtype
from marlspec.data.ragged import Ragged, element_shape, map_items, map_padded
from marlspec.data.steps import Step
from marlspec.data.teams import Values, holders, members_of
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import interval_of
from marlspec.specs.leaves.ranges import BoundedTensorSpec
from marlspec.transforms.base import StepTransform
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.leafwise import checked_column, map_leaves


def _bounded(leaf: BoundedTensorSpec) -> Tensor:
    """Which elements have both bounds."""
    has_low, has_high = interval_of(leaf).real_bounds()
    return has_low & has_high


class _Map(NamedTuple):
    """The way from `start` and `end` to a leaf's own bounds, in the elements that are `bounded`."""

    start: float
    end: float
    low: Tensor
    high: Tensor
    bounded: Tensor
    dtype: torch.dtype | None

    @classmethod
    def onto(cls, leaf: BoundedTensorSpec, start: float, end: float) -> "_Map":
        interval, bounded = interval_of(leaf), _bounded(leaf).to(leaf.device)
        # An infinite bound would spoil the gradients even where it isn't used.
        low = interval.low.to(leaf.device, torch.float64).where(bounded, 0)
        high = interval.high.to(leaf.device, torch.float64).where(bounded, 0)
        return cls(start, end, low, high, bounded, leaf.dtype)

    def back(self, actions: Tensor) -> Tensor:
        actions = actions.to(self.low)
        share = (actions - self.start) / (self.end - self.start)
        return self.low.lerp(self.high, share).where(self.bounded, actions).to(self.dtype)


class RescaleActions(StepTransform):
    """Gives float actions these bounds, and maps them back on their way in.

    An element that lacks a lower or an upper bound stays as it is, as do other actions. As for the
    policy heads, the greatest float32, or the greatest number of a narrower dtype, is no bound.
    An action with a dynamic dim is mapped item by item.

    The map is linear, so an action outside the new bounds reaches the env outside its own. A
    rollout holds the actions as the policy gave them.

    Args:
        low: The new lower bound.
        high: The new upper bound.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> inner = from_pettingzoo("mpe2.simple_v3", continuous_actions=True)
    >>> TransformedEnv(inner, RescaleActions()).action_spec["agents", "action"]
    BoundedTensorSpec(low=-1.0, high=1.0, shape=(1, 5), dtype=float32)
    """

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        if not -math.inf < low < high < math.inf:
            raise ValueError(f"expected finite bounds with low below high, found {low} and {high}")
        self.low, self.high = float(low), float(high)

    def transform_action_spec(self, spec: Any) -> Any:
        return map_leaves(spec, lambda key, leaf, _: self._rescaled(key, leaf))

    def _rescaled(self, key: Key, leaf: Leaf) -> Leaf:
        dtype = leaf.dtype
        if not isinstance(leaf, BoundedTensorSpec) or dtype is None or not dtype.is_floating_point:
            return leaf
        interval, bounded = interval_of(leaf), _bounded(leaf)
        if not bounded.any():
            return leaf
        low, high = self._ends(dtype)
        if not -math.inf < low < high < math.inf:
            raise self._refusal(key, f"in {show_dtype(dtype)} the bounds are {low} and {high}")
        lows, highs = interval.low.where(~bounded, low), interval.high.where(~bounded, high)
        return BoundedTensorSpec(lows, highs, leaf.shape, leaf.device, dtype)

    def _ends(self, dtype: torch.dtype | None) -> list[float]:
        """The new bounds as a dtype holds them, so that they map to the old ones exactly."""
        return torch.tensor([self.low, self.high], dtype=dtype, device="cpu").tolist()

    def _attach(self, env: TransformedEnv) -> None:
        env._spread_laziness()
        # The kinds as they are before, since agents that differ only in their bounds become alike.
        schema = env._schema
        self._maps: dict[int, _Map] = {}
        for i in schema.actions:
            key, leaf, _ = schema.columns[i]
            if isinstance(leaf, BoundedTensorSpec) and self._rescaled(key, leaf) is not leaf:
                self._maps[i] = _Map.onto(leaf, *self._ends(leaf.dtype))
        super()._attach(env)

    def _on_input(self, now: Step) -> Step:
        if not self._maps:
            return now
        schema = self._before
        now = schema.form.read(now)
        found = schema.values(now, self._maps)
        return schema.write(now, {i: self._mapped_back(i, values) for i, values in found.items()})

    def _mapped_back(self, i: int, values: Values) -> Values:
        column, given = self._before.columns[i], holders(values)
        ndim = self._before.layout.batch_ndims[i]
        if len(given) == len(values):
            return self._scaled(i, checked_column(values, column, ndim))
        # Agents who don't act need no action, and the env says so if another has none.
        each = list(members_of(values))
        if given:
            column = column._replace(members=[column.members[j] for j in given])
            actions = checked_column([each[j] for j in given], column, ndim)
            for j, action in zip(given, self._scaled(i, actions)):
                each[j] = action
        return each

    def _scaled(self, i: int, actions: Tensor) -> Tensor:
        mapping = self._maps[i]
        if not isinstance(actions, Ragged):
            return mapping.back(actions)
        varies_by_env = mapping.low.ndim > len(element_shape(actions))
        if varies_by_env:
            return map_padded(actions, mapping.back)
        return map_items(actions, mapping.back)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(low={self.low}, high={self.high})"
