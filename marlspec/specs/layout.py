"""A spec as a flat list of columns, each of which holds one leaf for all members of a kind."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from marlspec.specs.base import Rows, TensorSpec
from marlspec.specs.data import MISSING
from marlspec.specs.errors import Index, Key
from marlspec.specs.leaf import Leaf
from marlspec.specs.place import Place
from marlspec.specs.shapes import Shape


class Column(NamedTuple):
    """One leaf under one key, for the members at `rows`."""

    key: Key
    leaf: Leaf
    rows: Sequence[Index]
    """The positions in the stacks on the way; a single `()` if there are none."""


class Layout:
    """Takes data apart into columns and puts it together again. It keeps a copy of the spec."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec.clone()
        gathered = self.spec._gather([MISSING], Place())
        self.columns = [Column(at.key, leaf, at.rows) for leaf, at, _ in gathered]

    def split(self, data: Any, lead: Shape = ()) -> list[Rows]:
        """For each column, the value of each of its rows, or `MISSING`."""
        return [rows for _, _, rows in self.spec._gather([data], Place(lead=lead))]

    def join(self, columns: Sequence[Rows | None], lead: Shape = ()) -> Any:
        """The inverse of `split`. A column given as `None` is left out."""
        remaining = iter(columns)
        return self.spec._value(lambda leaf, at: next(remaining), Place(lead=lead))
