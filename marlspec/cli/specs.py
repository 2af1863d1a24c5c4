"""The tables that `inspect` shows for an env or a spec."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice, product, zip_longest
from typing import Any

import numpy as np
from rich.console import Console

from marlspec.cli.output import cause_of, count, key_name, printable, right, say, table
from marlspec.data.arrays import to_array
from marlspec.data.errors import Key, show_dtype, show_some
from marlspec.data.kinds import kinds_of
from marlspec.data.steps import Step
from marlspec.data.teams import members_of
from marlspec.envs.agents import KindNames, require_alike
from marlspec.envs.base import EnvBase
from marlspec.envs.flags import FLAGS
from marlspec.envs.interface import schema_of
from marlspec.envs.loop import Loop, Plan
from marlspec.envs.schema import ROLES, Schema
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import (
    as_stack,
    entries_in,
    free_ndim,
    is_composite,
    merged,
    representatives_of,
    take,
)
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.discrete import DiscreteTensorSpec, IndexLeaf, MultiDiscreteTensorSpec
from marlspec.specs.leaves.interface import interval_of
from marlspec.specs.leaves.ranges import BoundedTensorSpec
from marlspec.specs.mapping import leaves_of
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.storage import limits

# The adapters give these to every agent alike, so they get one line and not a row per kind.
_COMMON = ("reward", "mask", "present", "observed", "occupant", *FLAGS)
_ROLES = [
    ("input_spec" if role in ("state", "action") else "output_spec", f"full_{role}_spec")
    for role in ROLES
]
_ENTRY_COLUMNS = ("key", "shape", "dtype", "values")
_AGENTS_SHOWN = 4
_STEPS_PLAYED = 100


def is_an_envs(spec: TensorSpec) -> bool:
    """Whether it has the form of `env.specs`."""
    return isinstance(spec, CompositeSpec) and all(role in spec for role in _ROLES)


def one_env(spec: Any) -> Any:
    """The spec of the first env of a batch."""
    for _ in spec.shape:
        spec = take(spec, 0, 0)
    return spec


def show_specs(
    console: Console,
    spec: TensorSpec,
    ids: Mapping[str, Sequence[Hashable]] | None = None,
    names: KindNames | None = None,
) -> None:
    """Prints a table of each group's kinds, and one of the entries that belong to no group.

    Args:
        console: Where to.
        spec: An env's `specs`, or any other spec.
        ids: The agents of each group. By default they go by their positions.
        names: The named kinds of each group. By default kinds go by their specs, and by number.
    """
    whole: Any = spec
    if is_an_envs(spec):
        if spec.shape:
            say(console, f"{tuple(spec.shape)}; the shapes below are one env's", label="Batch size")
        whole = one_env(merged(whole[role] for role in _ROLES))
    teams, outside = _teams(whole, ids)
    # A dense group's size is one number in a file, and each agent is looked at here.
    if ids is None and (size := sum(map(_size, teams.values()))) > limits.MEMBERS:
        raise ValueError(f"{size:,} agents are past the limit of {limits.MEMBERS:,}: use --json")
    kinds = {
        group: _kinds(team, (names or {}).get(group), (ids or {}).get(group, ()))
        for group, team in teams.items()
    }
    everyone = [leaves for own in kinds.values() for _, leaves in own.values()]
    common = [name for name in _COMMON if everyone and all(_is_single(k, name) for k in everyone)]
    for group, own in kinds.items():
        size = sum(len(positions) for positions, _ in own.values())
        agents = range(size) if ids is None else ids[group]
        summary = f"{count(len(agents), 'agent')} of {count(len(own), 'kind')}"
        say(console, summary, label=f"Group {group!r}" if group else "Stack", style="bold")
        _show_kinds(console, own, agents, common)
    if common:
        say(console, f"Every agent also has: {', '.join(common)}")
    hidden = [(name,) for name in FLAGS if is_an_envs(spec)]
    if rows := dict.fromkeys(_cells(key, leaf) for key, leaf in outside if key not in hidden):
        listing = table(*_ENTRY_COLUMNS)
        for row in rows:
            listing.add_row(*row)
        if teams:
            console.print("Outside the groups", style="bold")
        console.print(listing)


Shapes = dict[Key, set[tuple[int, ...]]]
"""The sizes that each key's dynamic dims were seen to have."""


def lengths_in_play(env: EnvBase) -> Shapes | str:
    """What random play shows of the lists among the observations, or why the env can't play."""
    found: Shapes = {}
    if not env.observation_spec.is_dynamic:
        return found
    try:
        env.set_seed(0)
        schema, loop = schema_of(env), Loop(env, None, Plan(_STEPS_PLAYED, True, True, None))
        lists = [i for i in schema.playing("observation") if schema.columns[i].leaf.is_dynamic]
        for step in islice(loop.steps(loop.start()), _STEPS_PLAYED):
            for half, i in product((step.now, step.after), lists):
                sizes = found.setdefault(schema.columns[i].key, set())
                sizes.update(_dynamic_sizes(schema, half, i))
    except Exception as error:  # Its specs are worth showing all the more.
        return cause_of(error)
    return found


def _dynamic_sizes(schema: Schema, step: Step, column: int) -> Iterator[tuple[int, ...]]:
    """Those of each agent in each env, if it is observed: else it has an empty list."""
    kind, shape = schema.kind_of[column], schema.columns[column].leaf.shape
    observed, ndim = kind.flag(step, "observed"), len(kind.rows) - 1
    lists = members_of(schema.values(step, [column])[column])
    for row, *env in np.ndindex(*kind.rows):
        if observed is None or observed[row, *env]:
            own = lists[row][tuple(env)] if env else lists[row]
            yield tuple(size for size, given in zip(own.shape, shape[ndim:]) if given == -1)


def show_lengths(console: Console, lengths: Shapes | str) -> None:
    """Prints what `lengths_in_play` gave."""
    if isinstance(lengths, str):
        say(console, f"No lengths of lists, as random play failed: {lengths}")
        return
    listing = table("key", right("lengths"))
    for key, seen in lengths.items():
        listing.add_row(key_name(key), " x ".join(f"{min(x)}..{max(x)}" for x in zip(*seen)))
    console.print(f"Lists in {_STEPS_PLAYED} random steps", style="bold")
    console.print(listing)


_Kind = tuple[Sequence[int], dict[Key, Leaf]]
"""The positions of some like agents, and the leaves of one."""


def _teams(
    spec: Any, ids: Mapping[str, Sequence[Hashable]] | None
) -> tuple[dict[str, Any], list[tuple[Key, Leaf]]]:
    """The specs that have agents along their last dim, by name, and all other leaves."""
    if isinstance(spec, LazyStackedTensorSpec):
        return {"": spec}, []
    teams = {
        name: entry
        for name, entry in (entries_in(spec) if isinstance(spec, CompositeSpec) else {}).items()
        if is_composite(entry) and entry.ndim == spec.ndim + 1 == free_ndim(entry)
        if entry.shape[-1] > 0 and (ids is None or name in ids)
    }
    return teams, [(key, leaf) for key, leaf in leaves_of(spec) if not key or key[0] not in teams]


def _size(team: Any) -> int:
    return int(team.shape[team.dim if isinstance(team, LazyStackedTensorSpec) else -1])


def _kinds(
    team: Any, names: Mapping[str, Sequence[int]] | None, ids: Sequence[Hashable]
) -> dict[str, _Kind]:
    """A team's kinds by name, or else by number."""
    if not isinstance(team, LazyStackedTensorSpec):
        team = as_stack(team, team.ndim - 1)
    by_spec = kinds_of(tuple(map(tuple, team.kinds)))
    leaves = [dict(leaves_of(member)) for member in representatives_of(team)]
    if names is None:
        names = {str(number): positions for number, positions in enumerate(by_spec.members)}
    require_alike(names, by_spec, ids)
    return {name: (own, leaves[by_spec.numbers[own[0]]]) for name, own in names.items()}


def _is_single(leaves: dict[Key, Leaf], name: str) -> bool:
    return (name,) in leaves and leaves[name,].shape in ((), (1,))


def _show_kinds(
    console: Console, kinds: dict[str, _Kind], agents: Sequence[Hashable], common: list[str]
) -> None:
    listing = table("kind", "agents", *_ENTRY_COLUMNS, "note")
    each = [leaves for _, leaves in kinds.values()]
    for kind, (positions, leaves) in kinds.items():
        names = _some_names([agents[i] for i in positions])
        keys = [key for key in leaves if not key or key[0] not in common]
        rows = [(*_cells(key, leaves[key]), _note(key, each)) for key in keys]
        for label, name, row in zip_longest([printable(kind)], names, rows):
            listing.add_row(label, name, *row or ())
        listing.add_section()
    console.print(listing)


def _some_names(agents: Sequence[Hashable]) -> list[str]:
    if len(agents) <= _AGENTS_SHOWN:
        return list(map(printable, agents))
    return [*map(printable, agents[:2]), f"... {len(agents) - 3} more", printable(agents[-1])]


def _cells(key: Key, leaf: Leaf) -> tuple[str, str, str, str]:
    dtype = "object" if leaf.dtype is None else show_dtype(leaf.dtype)
    return key_name(key), str(tuple(leaf.shape)), dtype, _values(leaf)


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
        "uneven": len({leaf.shape for leaf in leaves}) > 1,
        "dynamic": any(leaf.is_dynamic for leaf in leaves),
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)
