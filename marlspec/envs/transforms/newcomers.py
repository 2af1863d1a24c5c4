"""Finding and replacing the entries of agents who start a new life within an episode."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from marlspec.data.blocks import stacked
from marlspec.data.errors import Key
from marlspec.data.layout import Found
from marlspec.envs.lives import Lives, widened
from marlspec.envs.schema import Schema
from marlspec.envs.transforms.writer import Writer

Born = dict[int, Tensor]
"""For each column, the rows of the agents who have just arrived."""


class Newcomers:
    """Works on the tensors of a fixed shape that agents have under `keys`.

    Attributes:
        flags: The columns that tell who arrives.
    """

    def __init__(self, schema: Schema, keys: Collection[Key]) -> None:
        self._layout = layout = schema.layout
        leaves = {i: layout.columns[i].leaf for i in layout.under(keys)}
        lives = {i: Lives(schema, i) for i, x in leaves.items() if x.dtype and not x.is_dynamic}
        self._lives = {i: own for i, own in lives.items() if own.columns}
        self.flags = {flag for own in self._lives.values() for flag in own.columns}
        self._writer = Writer(layout, self._lives)

    def born(self, before: Any, after: Any) -> Born:
        """Who arrives in a step, given its input and its result."""
        if not self._lives:
            return {}
        old, new = (self._layout.split(data, wanted=self.flags) for data in (before, after))
        found = {i: own.arrivals(own.presence(old), new) for i, own in self._lives.items()}
        return {i: rows for i, rows in found.items() if rows is not None and rows.any()}

    def inherited(self, data: Any, born: Born, fresh: Any) -> list[Key]:
        """The keys under which a newcomer has other values than in `fresh`."""
        old = _blocks(self._layout.split(data, wanted=born))
        pairs = self._mixed(data, born, fresh).items()
        return [self._layout.columns[i].key for i, block in pairs if not block.equal(old[i])]

    def filled(self, data: Any, born: Born, fresh: Any) -> Any:
        """`data`, in which the newcomers have their values of `fresh`."""
        return self._writer.write(data, self._mixed(data, born, fresh))

    def _mixed(self, data: Any, born: Born, fresh: Any) -> dict[int, Tensor]:
        old, new = (_blocks(self._layout.split(each, wanted=born)) for each in (data, fresh))
        return {i: new[i].where(widened(born[i], block), block) for i, block in old.items()}


def _blocks(found: Found) -> dict[int, Tensor]:
    return {i: block for i, values in found.items() if (block := stacked(values)) is not None}
