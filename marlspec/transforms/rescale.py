"""The transform that gives continuous actions the same bounds."""

import math
from typing import Any

import torch
from torch import Tensor

from marlspec.data.errors import Key, SpecError, show_dtype, show_key
from marlspec.data.steps import Step
from marlspec.data.teams import Values, holders, members_of
from marlspec.envs.schema import checked_block
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.interface import interval_of
from marlspec.specs.leaves.ranges import BoundedTensorSpec
from marlspec.transforms.base import StepTransform
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.leafwise import map_leaves


class RescaleActions(StepTransform):
    """Gives float actions with finite bounds these bounds, and maps them back on their way in.

    Other actions stay, as does a whole action if one of its elements lacks a bound. As for the
    policy heads, the greatest float32, or the greatest number of a narrower dtype, is no bound.

    The map is linear, so an action outside the new bounds reaches the env outside its own. A
    rollout holds the actions as the policy gave them.

    Args:
        low: The new lower bound.
        high: The new upper bound.

    Raises:
        SpecError: When attached, if such an action has a dynamic shape.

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
        if not all(has.all() for has in interval_of(leaf).real_bounds()):
            return leaf
        refusal = f"{type(self).__name__} can't work on key {show_key(key)}"
        if leaf.is_dynamic:
            raise SpecError(f"{refusal}: expected a fixed shape, found {tuple(leaf.shape)}")
        low, high = self._ends(dtype)
        if not -math.inf < low < high < math.inf:
            raise SpecError(f"{refusal}: in {show_dtype(dtype)} the bounds are {low} and {high}")
        return BoundedTensorSpec(low, high, leaf.shape, leaf.device, dtype)

    def _ends(self, dtype: torch.dtype | None) -> list[float]:
        """The new bounds as a dtype holds them, so that they map to the old ones exactly."""
        return torch.tensor([self.low, self.high], dtype=dtype, device="cpu").tolist()

    def _attach(self, env: TransformedEnv) -> None:
        env._spread_laziness()
        # The kinds as they are before, since agents that differ only in their bounds become alike.
        schema = env._schema
        self._maps: dict[int, tuple[list[float], Tensor, Tensor]] = {}
        for i in schema.actions:
            key, leaf, _ = schema.columns[i]
            if isinstance(leaf, BoundedTensorSpec) and self._rescaled(key, leaf) is not leaf:
                self._maps[i] = self._ends(leaf.dtype), leaf.low.double(), leaf.high.double()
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
        if len(given) < len(values):
            # Agents who don't act need no action, and the env says so if another has none.
            each = list(members_of(values))
            column = column._replace(members=[column.members[j] for j in given])
            if given:
                block = self._scaled(i, checked_block([each[j] for j in given], column))
                for j, action in zip(given, block):
                    each[j] = action
            return each
        return self._scaled(i, checked_block(values, column))

    def _scaled(self, i: int, block: Tensor) -> Tensor:
        (start, end), low, high = self._maps[i]
        share = (block.to(low) - start) / (end - start)
        return low.lerp(high, share).to(self._before.columns[i].leaf.dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(low={self.low}, high={self.high})"
