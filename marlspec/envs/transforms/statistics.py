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
        self._agents: dict[Key, list[int]] = {}

    def __getitem__(self, key: Key) -> Moments:
        return self.moments[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.moments)

    def __len__(self) -> int:
        return len(self.moments)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({show_some(list(self))})"

    def add(self, key: Key, agents: list[int], shape: torch.Size, device: torch.device) -> None:
        """Starts the statistics of a leaf. `agents` are the kind's positions in a lazy group."""
        zeros = torch.zeros(shape, dtype=torch.float64, device=device)
        self.moments[key], self._agents[key] = Moments(zeros, zeros.clone(), zeros + 1), agents

    def serve(self, fresh: "Statistics") -> None:
        """Takes on the leaves of `fresh`, or, if it has some already, requires the same."""
        if not self.moments:
            self.moments, self._agents = fresh.moments, fresh._agents
        fresh.read(self.state())

    def state(self) -> dict[str, Any]:
        return {
            show_key(key): {"agents": list(self._agents[key])}
            | {name: value.clone() for name, value in moments._asdict().items()}
            for key, moments in self.moments.items()
        }

    def read(self, state: Mapping[str, Any]) -> dict[Key, Moments]:
        """The moments in a `state`, which must be about the same leaves of the same kinds."""
        names = {show_key(key): key for key in self}
        if names.keys() != state.keys():
            expected, found = (", ".join(keys) or "nothing" for keys in (names, map(str, state)))
            raise SpecError(f"expected statistics of {expected}, found those of {found}")
        return {key: self._read_one(key, state[name]) for name, key in names.items()}

    def _read_one(self, key: Key, state: Any) -> Moments:
        own, where = self.moments[key].mean, f"statistics of {show_key(key)}"
        if not isinstance(state, Mapping) or state.keys() != {"agents", *Moments._fields}:
            raise SpecError(f"{where}: expected agents, count, mean and var, found {state!r}")
        values = [state[name] for name in Moments._fields]
        for value in values:
            if not isinstance(value, Tensor) or value.shape != own.shape:
                expected = f"expected shape {tuple(own.shape)}"
                raise SpecError(f"{where}: {expected}, found {describe(value)}")
        if state["agents"] != self._agents[key]:
            ours, theirs = (each or "all" for each in (self._agents[key], state["agents"]))
            raise SpecError(f"{where}: expected them for agents {ours}, found {theirs}")
        return Moments(*(value.detach().to(own, copy=True) for value in values))
