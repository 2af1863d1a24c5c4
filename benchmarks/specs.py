"""The spec verbs on a team of four kinds, beside TorchRL's: `python -m benchmarks.specs`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from tensordict import lazy_stack

import marlspec as ms
from benchmarks import teams
from benchmarks.timing import alternate, show_seconds

Calls = dict[str, Callable[[], object]]


class Row(NamedTuple):
    verb: str
    agents: int
    ours: float
    other: float
    """The seconds that TorchRL takes."""

    @property
    def ratio(self) -> float:
        return self.other / self.ours


def measure(sizes: Sequence[int] = teams.SIZES) -> list[Row]:
    """Seconds per call, ours and TorchRL's, for each verb and team size."""
    from torchrl.data import consolidate_spec

    rows = []
    for agents in sizes:
        team = teams.our_team(agents)
        made = team.rand()
        # TorchRL gets tensordict's own lazy stack, as its specs would make it.
        plain = lazy_stack([member.clone() for member in made.clone().unbind(0)])
        ours = _calls(team, made, plain, ms.consolidate_spec)
        theirs = _calls(teams.torchrl_team(agents), plain, plain, consolidate_spec)
        if not (ours["is_in"]() and theirs["is_in"]()):
            raise RuntimeError("the data is not in the specs, so is_in could stop early")
        for verb in ours:
            rounds = 5 if agents > 64 else 15
            rows.append(Row(verb, agents, *alternate(ours[verb], theirs[verb], rounds=rounds)))
    return rows


def _calls(team: Any, made: Any, plain: Any, consolidate: Callable[[Any], Any]) -> Calls:
    return {
        "rand": team.rand,
        "zero": team.zero,
        "is_in": partial(team.is_in, made),
        "rand, then making every member": lambda: team.rand().unbind(0),
        "is_in, on a plain lazy stack": partial(team.is_in, plain),
        "project": partial(team.project, made),
        "consolidate_spec": partial(consolidate, team),
    }


def main() -> list[Row]:
    rows = measure()
    table = Table("spec verb", *(f"{count:,} agents" for count in teams.SIZES))
    table.caption = "times as fast as TorchRL, and our time"
    for verb in dict.fromkeys(row.verb for row in rows):
        own = [row for row in rows if row.verb == verb]
        table.add_row(verb, *(f"{row.ratio:.1f} ({show_seconds(row.ours)})" for row in own))
    Console(width=120).print(table)
    return rows


if __name__ == "__main__":
    main()
