"""Who is present, who is observed and who arrives, from one step to the next."""

from typing import NamedTuple

import torch
from torch import Tensor

from marlspec.data.blocks import stacked
from marlspec.data.layout import Found
from marlspec.envs.schema import Schema
from marlspec.specs.interface import is_composite


class Presence(NamedTuple):
    """The agents of a kind at one moment. `None` stands for what the env doesn't say."""

    present: Tensor | None = None
    occupant: Tensor | None = None


class Lives:
    """Reads the flags of the agents that a column is about, from what a layout's `split` found.

    A flag comes with the dims of the column's block that count agents and envs, and no others.
    Outside a group there are none, as a life there is the episode.
    """

    def __init__(self, schema: Schema, column: int) -> None:
        key, leaf, members = schema.columns[column]
        entries = [
            spec[key[0]] for spec in schema.specs.values() if len(key) > 1 and key[0] in spec
        ]
        ndim = max((entry.ndim for entry in entries if is_composite(entry)), default=0)
        rows = leaf.shape[: max(ndim - len(members[0]), 0)]
        self._with_dim: set[int] = set()

        def flag(name: str) -> int | None:
            found = schema.layout.beside(column, (key[0], name))
            form = None if found is None else schema.columns[found].leaf
            if found is None or form is None or form.dtype is None:
                return None
            if form.shape == (*rows, 1):
                self._with_dim.add(found)
            return found if form.shape in (rows, (*rows, 1)) else None

        self._present, self._occupant = flag("present"), flag("occupant")
        self._done = flag("done") if self._present is None else None
        self._observed = flag("observed")
        said = self._present, self._done, self._occupant, self._observed
        self.columns = {i for i in said if i is not None}

    def presence(self, found: Found) -> Presence:
        return Presence(self.present(found), self._read(found, self._occupant))

    def present(self, found: Found) -> Tensor | None:
        """Without `"present"`, an agent is there while it isn't done."""
        if self._done is None:
            return self._read(found, self._present)
        done = self._read(found, self._done)
        return None if done is None else done.logical_not()

    def observed(self, found: Found) -> Tensor | None:
        """Whose observation is real; `None` if everyone's is."""
        observed = self._read(found, self._observed)
        return None if observed is None or observed.all() else observed.bool()

    def arrivals(self, before: Presence, after: Found) -> Tensor | None:
        """Who starts a life in a step, by coming back or as a new occupant; `None` for nobody."""
        arrived, (was_present, was) = None, before
        if was_present is not None and not was_present.all():
            present = self.present(after)
            arrived = None if present is None else present.logical_and(was_present.logical_not())
        now = None if was is None else self._read(after, self._occupant)
        if was is not None and now is not None and not torch.equal(was, now):
            arrived = was != now if arrived is None else arrived | (was != now)
        return arrived

    def _read(self, found: Found, column: int | None) -> Tensor | None:
        if column not in found:
            return None
        block = stacked(found[column])
        return block[..., 0] if block is not None and column in self._with_dim else block


def widened(flags: Tensor, like: Tensor) -> Tensor:
    """Flags with a dim of size 1 for each further dim of `like`."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))
