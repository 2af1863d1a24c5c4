"""Running means and variances, for each kind and element."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlspec.data.errors import Key, SpecError, show_key, show_some
from marlspec.data.values import describe


class Moments(NamedTuple):
    """The statistics of one kind's leaf. Each is a float64 tensor in the shape of one value."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    var: Tensor

    def updated(self, rows: Tensor, real: Tensor | None) -> "Moments":
        """With the finite values of the real rows counted in, by Welford's method."""
        delta = rows - self.mean
        total = delta.sum(0)
        all_count = real is None and math.isfinite(total.sum())
        if all_count:
            count = divisor = self.count + len(rows)
        else:
            counted = delta.isfinite() if real is None else delta.isfinite() & real
            delta, count = delta.where(counted, 0), self.count + counted.sum(0)
            total, divisor = delta.sum(0), count.clamp(min=1)
        shift = total.div_(divisor)
        squares = (delta - shift).mul_(delta).sum(0).addcmul_(self.var, self.count)
        var = squares.div_(divisor).clamp_(min=0)
        return Moments(count, self.mean + shift, var if all_count else var.where(count > 0, 1))


class Statistics(Mapping[Key, Moments]):
    """The `count`, `mean` and `var` of each leaf, by its key followed by its kind's name.

    Until an element has had a value, its mean is 0 and its variance 1.
    """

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
