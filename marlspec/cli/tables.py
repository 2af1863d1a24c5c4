"""The tables of `inspect` and `rollout`."""

from collections.abc import Hashable, Sequence
from itertools import zip_longest

from rich import box
from rich.console import Console
from rich.table import Column, Table

from marlspec.cli.episode import Episode
from marlspec.cli.output import count, printable, say
from marlspec.data.arrays import to_array
from marlspec.data.errors import Key, show_dtype, show_key, show_some
from marlspec.envs.base import EnvBase
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.discrete import DiscreteTensorSpec, IndexLeaf, MultiDiscreteTensorSpec
from marlspec.specs.leaves.interface import interval_of
from marlspec.specs.leaves.ranges import BoundedTensorSpec
from marlspec.specs.mapping import leaves_of

# The adapter gives these to every agent alike, so they get one line and not a row per kind.
_COMMON = ("reward", "mask", "present", "observed", "occupant", "done", "terminated", "truncated")
_ENTRY_COLUMNS = ("key", "shape", "dtype", "values")
_AGENTS_SHOWN = 4


def show_specs(console: Console, env: EnvBase) -> None:
    """Prints a table of each group's kinds, and one of the entries that belong to no group."""
    common: dict[str, None] = {}
    for group, agents in env.groups.items():
        stack = env.agent_spec(group)
        kinds = [dict(leaves_of(stack[positions[0]])) for positions in stack.kinds]
        common |= {name: None for name in _COMMON if (name,) in kinds[0]}
        table = _table("kind", "agents", *_ENTRY_COLUMNS, "note")
        for number, (positions, leaves) in enumerate(zip(stack.kinds, kinds)):
            names = _some_names([agents[i] for i in positions])
            keys = [key for key in leaves if key[0] not in _COMMON]
            rows = [(*_cells(key, leaves[key]), _note(key, kinds)) for key in keys]
            for label, name, row in zip_longest([str(number)], names, rows):
                table.add_row(label, name, *row or ())
            table.add_section()
        summary = f"{count(len(agents), 'agent')} of {count(len(kinds), 'kind')}"
        say(console, summary, label=f"Group {group!r}", style="bold")
        console.print(table)
    say(console, f"Every agent also has: {', '.join(common)}")
    shared = list(leaves_of(env.observation_spec.exclude(*env.groups)))
    if shared:
        table = _table(*_ENTRY_COLUMNS)
        for key, leaf in shared:
            table.add_row(*_cells(key, leaf))
        console.print("Outside the groups", style="bold")
        console.print(table)


def show_returns(console: Console, episode: Episode) -> None:
    """Prints each agent's return, and how the episode ended."""
    table = _table("group", "agent", Column("return", justify="right", no_wrap=True))
    for group, agent, value in episode.returns:
        table.add_row(printable(group), printable(agent), f"{value:.3f}")
    console.print(table)
    steps = count(episode.length, "step")
    if episode.ending:
        say(console, f"The episode was {episode.ending} after {steps}.")
    else:
        say(console, f"Stopped after {steps}, before the episode's end.")


def _table(*columns: str | Column) -> Table:
    # A narrow terminal folds a long name, where the default would cut it short.
    folded = (Column(c, overflow="fold") if isinstance(c, str) else c for c in columns)
    return Table(*folded, box=box.ROUNDED, border_style="dim")


def _some_names(agents: Sequence[Hashable]) -> list[str]:
    if len(agents) <= _AGENTS_SHOWN:
        return list(map(printable, agents))
    return [*map(printable, agents[:2]), f"... {len(agents) - 3} more", printable(agents[-1])]


def _cells(key: Key, leaf: Leaf) -> tuple[str, str, str, str]:
    # Dots read best, as long as they can't be mistaken for part of a name.
    name = ".".join(key) if all(part and "." not in part for part in key) else show_key(key)
    dtype = "object" if leaf.dtype is None else show_dtype(leaf.dtype)
    return printable(name), str(tuple(leaf.shape)), dtype, _values(leaf)


def _values(leaf: Leaf) -> str:
    if isinstance(leaf, DiscreteTensorSpec):
        return f"one of {leaf.n}"
    if isinstance(leaf, MultiDiscreteTensorSpec):
        return f"one of each [{show_some(leaf.nvec.flatten().tolist())}]"
    if isinstance(leaf, IndexLeaf):
        return "0 or 1"
    if isinstance(leaf, BoundedTensorSpec):
        low, high = to_array(interval_of(leaf).low), to_array(interval_of(leaf).high)
        # Adding 0 shows bools as numbers.
        ends = (str(end + 0).removesuffix(".0") for end in (low.min(), high.max()))
        return f"{'within ' if low.ndim or high.ndim else ''}[{', '.join(ends)}]"
    return "any"


def _note(key: Key, kinds: list[dict[Key, Leaf]]) -> str:
    leaves = [kind[key] for kind in kinds if key in kind]
    marks = {
        "exclusive": len(leaves) < len(kinds),
        "ragged": len({leaf.shape for leaf in leaves}) > 1,
        "dynamic": any(leaf.is_dynamic for leaf in leaves),
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)
