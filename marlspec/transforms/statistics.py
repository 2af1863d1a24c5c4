"""Running means and variances, and the base of the transforms that keep them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlspec.data.errors import Key, SpecError, show_key, show_some
from marlspec.data.values import describe
from marlspec.envs.checkpoints import State
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.ranges import BoundedTensorSpec, UnboundedContinuousTensorSpec
from marlspec.specs.mapping import NestedKey
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.leafwise import Leafwise

_EPSILON = 1e-8


class Moments(NamedTuple):
    """The statistics of one kind's leaf. Each is a float64 tensor in the shape of one value."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    var: Tensor

    @classmethod
    def of(cls, rows: Tensor, real: Tensor | None = None) -> "Moments":
        """Those of the finite values in the real rows, which are float64."""
        mean = rows.mean(0)
        if real is None and math.isfinite(mean.sum()):
            return cls(torch.full_like(mean, len(rows)), mean, (rows - mean).square_().mean(0))
        counted = rows.isfinite() if real is None else rows.isfinite() & real
        count = counted.sum(0, dtype=rows.dtype)
        divisor = count.clamp(min=1)
        mean = rows.where(counted, 0).sum(0) / divisor
        var = (rows - mean).where(counted, 0).square_().sum(0) / divisor
        return cls(count, mean, var.where(count > 0, 1))

    def pooled(self, other: "Moments") -> "Moments":
        """Those of both sets of values together, by Chan's formula."""
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / count.clamp(min=1)
        var = self.var.lerp(other.var, share).addcmul_(gap * share, gap * (1 - share))
        return Moments(count, self.mean.lerp(other.mean, share), var)

    def scale(self) -> Tensor:
        """One over the deviation, kept finite."""
        return (self.var + _EPSILON).rsqrt_()

    def to(self, device: torch.device) -> "Moments":
        if self.mean.device == device:
            return self
        return Moments(*(value.to(device) for value in self))


class Statistics(Mapping[Key, Moments]):
    """The `count`, `mean` and `var` of each leaf, by its key and as a rule its kind's name.

    Until an element has had a value, its mean is 0 and its variance 1.
    """

    _tally: dict[Key, Moments] | None = None

    def __init__(self) -> None:
        self.moments: dict[Key, Moments] = {}
        self._agents: dict[Key, list[int] | None] = {}

    def __getitem__(self, key: Key) -> Moments:
        return self.moments[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.moments)

    def __len__(self) -> int:
        return len(self.moments)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({show_some(list(self))})"

    def add(
        self, key: Key, agents: list[int] | None, shape: torch.Size, device: torch.device
    ) -> None:
        """Starts the statistics of a leaf.

        `agents` are the positions of a numbered kind in a lazy group, and `None` for a named kind.
        """
        zeros = torch.zeros(shape, dtype=torch.float64, device=device)
        self.moments[key], self._agents[key] = Moments(zeros, zeros.clone(), zeros + 1), agents

    def count(self, key: Key, new: Moments) -> None:
        """Counts further values of a leaf in. Its statistics move to their device."""
        self.moments[key] = self.moments[key].to(new.mean.device).pooled(new)
        if self._tally is not None:
            old = self._tally.get(key)
            self._tally[key] = new if old is None else old.to(new.mean.device).pooled(new)

    def start_tally(self) -> None:
        """From now on, also keeps apart what is counted. An earlier tally is dropped."""
        self._tally = {}

    def tally(self) -> dict[Key, Moments]:
        """The moments of just what was counted since `start_tally`, for the keys that had any."""
        if self._tally is None:
            raise RuntimeError("expected a call of start_tally() before tally()")
        return dict(self._tally)

    def add_tally(self, tally: Mapping[Key, Moments]) -> None:
        """Counts in what a copy of these statistics has counted."""
        for key, new in tally.items():
            self.count(key, new.to(self.moments[key].mean.device))

    def serve(self, fresh: "Statistics") -> dict[Key, Key]:
        """Takes on the leaves of `fresh`, or, if it has some already, requires that they fit.

        Returns:
            For each key of `fresh`, the one here.
        """
        if not self.moments:
            self.moments, self._agents = fresh.moments, fresh._agents
        state, keys = self.state(), {show_key(key): key for key in self}
        fresh.read(state)
        return {key: keys[name] for key, name in fresh._sources(state).items()}

    def state(self) -> dict[str, Any]:
        return {
            show_key(key): self._label(key)
            | {name: value.clone() for name, value in moments._asdict().items()}
            for key, moments in self.moments.items()
        }

    def read(self, state: Mapping[str, Any]) -> dict[Key, Moments]:
        """The moments in a `state`, which must be about these leaves of these kinds.

        It may have further named kinds.
        """
        return {key: self._read_one(key, state[name]) for key, name in self._sources(state).items()}

    def _label(self, key: Key) -> dict[str, Any]:
        """Whom a leaf's statistics are about. A named kind may be in any group."""
        agents = self._agents[key]
        return {"kind": list(key[1:])} if agents is None else {"agents": list(agents)}

    def _sources(self, state: Mapping[str, Any]) -> dict[Key, str]:
        """The entry of `state` for each key."""
        named = {
            tuple(entry["kind"]): name
            for name, entry in state.items()
            if isinstance(entry, Mapping) and "kind" in entry
        }
        sources = {
            key: named.get(key[1:], show_key(key)) if agents is None else show_key(key)
            for key, agents in self._agents.items()
        }
        needed = set(sources.values())
        if not state.keys() - named.values() <= needed <= state.keys():
            expected = ", ".join(map(show_key, self)) or "nothing"
            found = ", ".join(map(str, state)) or "nothing"
            raise SpecError(f"expected statistics of {expected}, found those of {found}")
        return sources

    def _read_one(self, key: Key, state: Any) -> Moments:
        own, where = self.moments[key].mean, f"statistics of {show_key(key)}"
        ((label, ours),) = self._label(key).items()
        if not isinstance(state, Mapping) or state.keys() != {label, *Moments._fields}:
            raise SpecError(f"{where}: expected {label}, count, mean and var, found {state!r}")
        values = [state[name] for name in Moments._fields]
        for value in values:
            if not isinstance(value, Tensor) or value.shape != own.shape:
                expected = f"expected shape {tuple(own.shape)}"
                raise SpecError(f"{where}: {expected}, found {describe(value)}")
        if state[label] != ours:
            expected, found = ours or "all", state[label] or "all"
            raise SpecError(
                f"{where}: expected them for agents {expected}, found {found}: "
                "to move statistics between teams, name their kinds"
            )
        return Moments(*(value.detach().to(own, copy=True) for value in values))


class WithStatistics(Leafwise):
    """A transform that rescales leaves by running statistics, which others may share or follow.

    Once attached, a subclass passes the leaves that it needs to `stats.serve`.
    """

    def __init__(
        self, key: NestedKey, clip: float | None, stats: Statistics | None, frozen: bool
    ) -> None:
        if clip is not None and not clip > 0:
            raise ValueError(f"expected a clip above 0, or None, found {clip}")
        if stats is not None and not isinstance(stats, Statistics):
            expected = f"expected the stats of another {type(self).__name__}"
            raise TypeError(f"{expected}, found {describe(stats)}")
        super().__init__(key)
        self.clip, self.frozen = clip, frozen
        self.stats = Statistics() if stats is None else stats
        self._borrowed = (self.stats,)
        self._follows = stats is not None
        """Whether the statistics began as another's."""

    def _attach(self, env: TransformedEnv) -> None:
        # Only a copy for a further env has a parent by now.
        self._follows = self._follows or self.parent is not None
        super()._attach(env)

    def state_dict(self) -> State:
        """A copy of the statistics."""
        return self.stats.state()

    def load_state_dict(self, state: State) -> None:
        """Replaces the shared statistics. With `frozen` and `stats=`, they must match."""
        name = type(self).__name__
        if state and not self.stats:
            raise SpecError(f"expected this {name} in a TransformedEnv before it loads a state")
        moments = self.stats.read(state)
        if not (self.frozen and self._follows):
            self.stats.moments = moments
        elif not all(all(map(torch.equal, self.stats[key], own)) for key, own in moments.items()):
            raise SpecError(
                f"this frozen {name} follows another's statistics, and the state has different "
                "ones: load the one that it follows first, or make it without stats="
            )

    def _count(self, key: Key, rows: Tensor, real: Tensor | None) -> None:
        """Counts the real ones of these float64 rows in, unless the statistics are frozen."""
        if not self.frozen:
            self.stats.count(key, Moments.of(rows.detach(), real))
            return
        moments = self.stats.moments[key] = self.stats[key].to(rows.device)
        if moments.count.any():
            return
        # Zeros stay zeros, as the rewards of a deployed policy do.
        if (rows if real is None else rows.where(real, 0)).any():
            raise SpecError(
                f"a frozen {type(self).__name__} has no statistics of {show_key(key)}: give it "
                "stats= from the one that you trained with, or load a state first"
            )

    def _clipped(self, values: Tensor) -> Tensor:
        return values if self.clip is None else values.clamp(-self.clip, self.clip)

    def _clipped_spec(self, leaf: Leaf, dtype: torch.dtype) -> Leaf:
        if self.clip is None:
            return UnboundedContinuousTensorSpec(leaf.shape, leaf.device, dtype)
        return BoundedTensorSpec(-self.clip, self.clip, leaf.shape, leaf.device, dtype)
