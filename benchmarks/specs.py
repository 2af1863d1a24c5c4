"""The spec verbs on a team of four kinds, beside TorchRL's: `python -m benchmarks.specs`."""

import gc
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Column, Table
from tensordict import lazy_stack

import marlspec as ms
from benchmarks import teams
from benchmarks.timing import alternate, show_seconds

# The least that TorchRL's time divided by ours should be, by verb and number of agents.
TARGETS = {
    "rand": {4: 2, 64: 10, 1024: 15},
    "zero": {4: 1.2, 64: 5, 1024: 6},
    "is_in": {4: 2.5, 64: 15, 1024: 20},
    "project": {4: 1.5, 64: 8, 1024: 8},
    "clone": {4: 10, 64: 20, 1024: 20},
    "expand": {4: 10, 64: 20, 1024: 20},
    "consolidate_spec": {4: 5, 64: 20, 1024: 20},
}

Calls = dict[str, Callable[[], object]]


class Row(NamedTuple):
    verb: str
    agents: int
    ours: float
    other: float
    """The seconds that TorchRL takes; in `measure_limit`, the bare kernels."""
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.other / self.ours


def measure(sizes: Sequence[int] = teams.SIZES) -> list[Row]:
    """Seconds per call, ours and TorchRL's, for each verb and team size."""
    from torchrl.data import consolidate_spec

    rows = []
    for agents in sizes:
        data = _scattered(agents)
        ours = _calls(teams.our_team(agents), data, ms.consolidate_spec)
        theirs = _calls(teams.torchrl_team(agents), data, consolidate_spec)
        if not (ours["is_in"]() and theirs["is_in"]()):
            raise RuntimeError("the data is not in the specs, so is_in could stop early")
        for verb, targets in TARGETS.items():
            seconds = alternate(ours[verb], theirs[verb], rounds=5)
            rows.append(Row(verb, agents, *seconds, targets.get(agents)))
    return sorted(rows, key=lambda row: list(TARGETS).index(row.verb))


def measure_limit(sizes: Sequence[int] = teams.SIZES) -> list[Row]:
    """Our seconds beside those of the bare kernels on one dense tensor per kind and key."""
    rows = []
    for agents in sizes:
        team = teams.our_team(agents)
        ours = _calls(team, _scattered(agents), ms.consolidate_spec)
        for verb, bare in _bare_calls(team).items():
            rows.append(Row(verb, agents, *alternate(ours[verb], bare, rounds=5)))
    return sorted(rows, key=lambda row: list(TARGETS).index(row.verb))


def measure_cold(sizes: Sequence[int] = teams.SIZES) -> list[Row]:
    """The first `rand` of a new stack: with stacking alone, and with building each agent too."""
    rows = []
    for agents in sizes:
        builders = teams.our_agents, teams.torchrl_agents
        rounds = [[_cold(build, agents) for build in builders] for _ in range(5)]
        for i, verb in enumerate(("stack, first rand", "build, stack, first rand")):
            best = (min(times[i] for times in library) for library in zip(*rounds))
            rows.append(Row(verb, agents, *best))
    return rows


def _cold(build: Callable[[int], list[Any]], agents: int) -> tuple[float, float]:
    gc.collect()
    start = time.process_time()
    members = build(agents)
    built = time.process_time()
    torch.stack(members).rand()
    end = time.process_time()
    return end - built, end - start


def _scattered(agents: int) -> Any:
    """A value for the team in which no two agents share a storage."""
    return lazy_stack([agent.rand() for agent in teams.our_agents(agents)])


def _calls(team: Any, data: Any, consolidate: Callable[[Any], Any]) -> Calls:
    # A copy that leaves the bounds, so that projecting has work to do for both libraries.
    outside = data.apply(lambda x: x * 3 if x.is_floating_point() else x.clone())
    return {
        "rand": team.rand,
        "zero": team.zero,
        "is_in": partial(team.is_in, data),
        "project": partial(team.project, outside),
        "clone": team.clone,
        "expand": partial(team.expand, 8, *team.shape),
        "consolidate_spec": partial(consolidate, team),
    }


def _bare_calls(team: Any) -> Calls:
    columns = []
    for kind in team.kinds:
        for leaf in team[kind[0]].values():
            if isinstance(leaf, ms.BoundedTensorSpec):
                ends = leaf.low.min().item(), leaf.high.max().item()
            else:
                ends = (0, leaf.n - 1) if isinstance(leaf, ms.DiscreteTensorSpec) else None
            columns.append((leaf.rand(len(kind)), ends))

    def draw(x: torch.Tensor, ends: Any) -> torch.Tensor:
        if ends is None:
            return torch.randn_like(x)
        new = torch.empty_like(x)
        return new.uniform_(*ends) if x.is_floating_point() else new.random_(ends[0], ends[1] + 1)

    return {
        "rand": lambda: [draw(x, ends) for x, ends in columns],
        "zero": lambda: [torch.zeros_like(x) for x, _ in columns],
        "is_in": lambda: all(torch.equal(x.clamp(*ends) if ends else x, x) for x, ends in columns),
        "project": lambda: [x.clamp(*ends) if ends else x.nan_to_num() for x, ends in columns],
    }


def _table(title: str, *columns: str) -> Table:
    table = Table(Column(no_wrap=True), title=title)
    for column in ("agents", "marlspec", *columns):
        table.add_column(column, justify="right")
    return table


def _cells(row: Row) -> tuple[str, ...]:
    return row.verb, f"{row.agents:,}", show_seconds(row.ours), show_seconds(row.other)


def main() -> list[Row]:
    """Prints the three tables, and returns the rows of the first."""
    torch.set_num_threads(1)
    rows = measure()
    verbs = _table("Spec verbs, CPU time on one thread", "TorchRL", "times as fast", "target")
    for row in rows:
        missed = row.target is not None and row.ratio < row.target
        verbs.add_row(*_cells(row), f"{row.ratio:.1f}", f"{'missed: ' * missed}{row.target}")
    limit = _table("Distance to the limit", "bare kernels", "times as slow")
    for row in measure_limit():
        limit.add_row(*_cells(row), f"{1 / row.ratio:.1f}")
    cold = _table("Cold start", "TorchRL", "times as fast")
    for row in measure_cold():
        cold.add_row(*_cells(row), f"{row.ratio:.1f}")
    Console().print(verbs, limit, cold)
    return rows


if __name__ == "__main__":
    main()
