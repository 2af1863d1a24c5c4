"""The transform that standardises observations."""

import math

import torch
from torch import Tensor

from marlspec.data.errors import Key, show_key
from marlspec.data.ragged import Ragged, items_of, with_items
from marlspec.data.steps import Step
from marlspec.envs.checkpoints import State
from marlspec.envs.kinds import Kind
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.ranges import (
    BoundedTensorSpec,
    UnboundedContinuousTensorSpec,
    UnboundedDiscreteTensorSpec,
)
from marlspec.specs.mapping import NestedKey
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.leafwise import Rows, Tensors
from marlspec.transforms.statistics import Moments, Statistics, WithStatistics

_RANGES = BoundedTensorSpec, UnboundedContinuousTensorSpec, UnboundedDiscreteTensorSpec


class Normalize(WithStatistics):
    """Standardises the bounded and unbounded leaves under `key` to float32. Other leaves stay.

    There is a running mean and variance for each kind and element. Each real observation counts
    once, before it is standardised, unless it is infinite or NaN. An unobserved agent shows zeros,
    and an absent one's reward is 0. An `"action_mask"` somewhere under `key` stays too,
    as do a graph's `"edge_links"`.

    For a leaf with a dynamic dim, the statistics are for each element of an item, over all real
    items. So the order of a list doesn't matter.

    The result is `(x - mean) / sqrt(var + 1e-8)`, within `clip`, and the statistics are float64.
    On rewards, this erases a bonus for staying alive, which `ScaleRewards` keeps.

    Args:
        key: An observation or a reward, in every group and at the root.
        clip: The greatest size of a result; `None` for no limit.
        stats: The `stats` of another `Normalize`, to share with it.
        frozen: Whether to leave the statistics as they are. It may be changed at any time.
            Using them frozen before they have had any value is a `SpecError`.

    Attributes:
        stats: A mapping from a leaf's key, followed by its kind's name, to its `count`, `mean`
            and `var`. If the kinds have names, another team can load or share these statistics, as
            long as each of its kinds is among them, with the same shapes.

    Raises:
        SpecError: When attached, if there is no such key, or if `stats` are about other leaves
            or kinds.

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
        super().__init__(key, clip, stats, frozen)

    def load_state_dict(self, state: State) -> None:
        """Replaces the shared statistics. With `frozen` and `stats=`, they must match."""
        # The first release also standardised masks.
        masks = {name for name in state if "'action_mask'" in str(name)}
        unused = masks - set(map(show_key, self.stats))
        super().load_state_dict({name: own for name, own in state.items() if name not in unused})

    def _takes(self, key: Key, leaf: Leaf) -> bool:
        is_mask = "action_mask" in key and "action_mask" not in self._path
        return isinstance(leaf, _RANGES) and not is_mask and key[-1] != "edge_links"

    def _leaf_spec(self, key: Key, leaf: Leaf, ndim: int) -> Leaf:
        return self._clipped_spec(leaf, torch.float32)

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        fresh, keys = Statistics(), {}
        for part, columns in self._parts.items():
            for i in columns:
                key, leaf, _ = self._before.columns[i]
                if key in env._padded:
                    raise self._refusal(key, "it would count the padding: put PadSequences last")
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

    def _changed(self, step: Step, parts: list[Rows], restarted: Tensor | None) -> Tensors:
        found = {i: self._flat(rows, i) for rows in parts for i in rows.columns}
        for i, (values, real) in found.items():
            self._count(self._keys[i], values, real)
        changed: Tensors = {}
        for rows in parts:
            for i, given in rows.columns.items():
                values = self._standardised(*found[i], self.stats[self._keys[i]])
                if isinstance(given, Ragged):
                    changed[i] = with_items(given, values)
                else:
                    changed[i] = values.reshape(given.shape)
        return changed

    def _flat(self, rows: Rows, column: int) -> tuple[Tensor, Tensor | None]:
        """A column as float64 rows, and which of them count."""
        kind, given, real = rows.part.kind, rows.columns[column], rows.real
        if isinstance(given, Ragged):
            return items_of(given).double(), None
        count, shape = math.prod(kind.rows), self._row_shape(kind, column)
        values = given.reshape(count, *shape).double()
        return values, None if real is None else real.reshape(count, *[1] * len(shape))

    def _standardised(self, values: Tensor, real: Tensor | None, moments: Moments) -> Tensor:
        values = self._clipped(((values - moments.mean) * moments.scale()).float())
        return values if real is None else values.where(real, 0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key!r}, clip={self.clip}, frozen={self.frozen})"
