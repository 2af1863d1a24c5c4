"""What the commands' tables share."""

from collections.abc import Hashable

import numpy as np
from rich import box
from rich.table import Column, Table

from marlspec.cli.output import printable
from marlspec.data.errors import Key, show_key

SHARED = "(shared)"
"""Stands for the agent of a reward that lies outside the groups."""
Earner = tuple[str, Hashable, Key]
"""A group, an agent, and the key of a reward within the agent's data."""


def table(*columns: str | Column) -> Table:
    # A narrow terminal folds a long name, where the default would cut it short.
    folded = (Column(c, overflow="fold") if isinstance(c, str) else c for c in columns)
    return Table(*folded, box=box.ROUNDED, border_style="dim")


def right(header: str) -> Column:
    """A column of numbers."""
    return Column(header, justify="right", no_wrap=True)


def key_name(key: Key) -> str:
    # Dots read best, as long as they can't be mistaken for part of a name.
    plain = all(part and "." not in part for part in key)
    return printable(".".join(key) if plain else show_key(key))


def return_cells(earner: Earner, total: np.ndarray | None) -> tuple[str, str, str]:
    """The group, the agent and its return, which has a number for each element of the reward."""
    group, agent, key = earner
    name = printable(agent) + f" ({key_name(key)})" * (key != ("reward",))
    return printable(group), name, "" if total is None else ", ".join(f"{x:.3f}" for x in total)
