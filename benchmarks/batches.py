"""Batches of one lazy group against dense groups by kind: `python -m benchmarks.batches`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from tensordict import TensorDict, TensorDictBase

import marlspec as ms
from benchmarks.idle import IdleEnv
from benchmarks.teams import our_team
from benchmarks.timing import alternate, show_seconds


class Row(NamedTuple):
    work: str
    one_group: float
    by_kind: float

    @property
    def ratio(self) -> float:
        return self.one_group / self.by_kind


def measure(agents: int = 256, envs: int = 8, steps: int = 32, crowd: int = 10_000) -> list[Row]:
    """The seconds that each piece of work takes on the same data in both forms."""
    batches = [idle_rollout(agents, envs, steps, groups) for groups in ("all", "kind")]
    rows = torch.randperm(envs * steps)[: envs * steps // 4]
    team = our_team(crowd)
    lazy = team.rand()
    crowds = [TensorDict(agents=lazy), TensorDict(dict(ms.ByKind(team)(lazy).items()))]

    def timed(
        name: str, work: Callable[[TensorDictBase], object], forms: list[TensorDictBase]
    ) -> Row:
        return Row(name, *alternate(*(partial(work, data) for data in forms)))

    with TemporaryDirectory() as folder:
        stored = partial(saved_and_loaded, Path(folder))
        return [
            timed("reshape(-1)[rows]", lambda data: data.reshape(-1)[rows], batches),
            timed("torch.cat", lambda data: torch.cat([data, data]), batches),
            timed("clone", lambda data: data.clone(), batches),
            timed("save and load", stored, batches),
            timed(f"save and load, one step of {crowd:,} agents", stored, crowds),
        ]


def idle_rollout(agents: int, envs: int, steps: int, groups: str) -> TensorDictBase:
    # Laid out as a vector's rollout is, without the time that building each env takes.
    with ms.from_pettingzoo(IdleEnv(agents), groups=groups) as env:
        return torch.cat([env.rollout(steps).unsqueeze(0)] * envs)


def saved_and_loaded(folder: Path, data: TensorDictBase) -> object:
    ms.save(folder, data)
    return ms.load(folder)


def main() -> None:
    table = Table("", title="256 agents in 8 envs over 32 steps, CPU time on one thread")
    for column in ("one group", 'groups="kind"', "times as long"):
        table.add_column(column, justify="right")
    for row in measure():
        times = show_seconds(row.one_group), show_seconds(row.by_kind)
        table.add_row(escape(row.work), *times, f"{row.ratio:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
