"""The flags of a VMAS env's data. All agents stay until their env ends."""

from collections.abc import Mapping

import torch
from torch import Tensor

from marlspec.adapters.vmas.specs import TeamColumn
from marlspec.data.layout import Found
from marlspec.envs.schema import Schema

# A flag's value in an env that goes on, is terminated, is truncated, or is both.
_VALUES = {
    "terminated": (False, True, False, True),
    "truncated": (False, False, True, True),
    "done": (False, True, True, True),
    "mask": (True, False, False, False),
    "present": (True, False, False, False),
    "observed": (True, True, True, True),
}


class Flags:
    """Makes all columns of flags in one piece of memory, as a kernel for each would take long."""

    def __init__(
        self, served: Schema, columns: Mapping[int, TeamColumn], num_envs: int, device: torch.device
    ) -> None:
        self._forms: dict[int, tuple[tuple[int, ...], bool]] = {}
        """For each column, the shape of its tensor, and whether that lies in a lazy group."""
        values, envs = [], []
        for i, (key, leaf, members) in enumerate(served.columns):
            if (name := key[i in columns]) in _VALUES:
                shape = (len(members), num_envs, *leaf.shape)
                env = torch.arange(num_envs, device=device).reshape(-1, *[1] * leaf.ndim)
                envs.append(env.expand(shape).flatten())
                values.append(torch.full_like(envs[-1], list(_VALUES).index(name)))
                self._forms[i] = (shape, True) if members[0] else (shape[1:], False)
        self._table = torch.tensor(list(_VALUES.values()), device=device)
        self._sources = torch.cat(values) * num_envs + torch.cat(envs)
        """For each element, its place in a table of flags by envs."""
        self._sizes = [len(each) for each in envs]
        self._while_running = self._table[:, [0] * num_envs].take(self._sources)

    def columns(self, ends: Tensor) -> Found:
        """`ends` has two rows of bools: which envs are terminated, and which truncated."""
        if ends.any():
            whole = self._table[:, ends[0] + 2 * ends[1]].take(self._sources)
        else:
            whole = self._while_running.clone()
        parts = whole.unsafe_split_with_sizes(self._sizes)
        return {
            i: part.view(shape) if is_lazy else [part.view(shape)]
            for (i, (shape, is_lazy)), part in zip(self._forms.items(), parts)
        }
