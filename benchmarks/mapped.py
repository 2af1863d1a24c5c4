"""Minibatches from data on disk: `python -m benchmarks.mapped`. It needs Linux, and 3 GB."""

import multiprocessing
import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

import marlspec as ms
from benchmarks.teams import our_team
from benchmarks.timing import alternate, show_seconds

AGENTS = 64
ROWS = 256
"""The steps of a minibatch."""


class Cost(NamedTuple):
    added: int
    """Bytes of the process's own memory. Pages of the file, which the system can drop, aren't."""
    opening: float
    minibatch: float


def own_memory() -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"RssAnon:\s*(\d+) kB", status)[0]) * 1024


def cost_of(folder: str, mmap: bool) -> Cost:
    """Runs in a new process, which has no freed memory to use again."""
    torch.set_num_threads(1)
    load, before, start = ms.load, own_memory(), time.process_time()
    data, _ = load(folder, mmap=mmap)
    opened = time.process_time()
    minibatch = data[torch.randint(len(data), (ROWS,))]
    taken = time.process_time()
    assert len(minibatch) == ROWS
    return Cost(own_memory() - before, opened - start, taken - opened)


def measure_mapping(size: int = 10**9) -> dict[str, Cost]:
    """What it costs to open a save of `size` bytes and to take a first minibatch."""
    team = our_team(AGENTS)
    step_bytes = sum(x.nbytes for x in ms.ByKind(team)(team.zero()).values(True, True))
    with TemporaryDirectory() as folder:
        ms.save(folder, team.rand((size // step_bytes + 1,)))
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            return {
                "mmap=True": pool.apply(cost_of, (folder, True)),
                "read": pool.apply(cost_of, (folder, False)),
            }


def measure_storage() -> dict[str, list[float]]:
    """The seconds to write and to sample a minibatch, for each form that TorchRL's storage keeps.

    Writing includes making the form.
    """
    from torchrl.data import LazyMemmapStorage, ReplayBuffer

    team = our_team(AGENTS)
    data, view, whole = team.rand((ROWS,)), ms.ByKind(team), ms.consolidate_spec(team)
    with TemporaryDirectory() as first, TemporaryDirectory() as second:
        by_kind, consolidated = (
            ReplayBuffer(storage=LazyMemmapStorage(8 * ROWS, scratch_dir=folder), batch_size=ROWS)
            for folder in (first, second)
        )
        writes = alternate(
            lambda: by_kind.extend(view(data)),
            lambda: consolidated.extend(ms.consolidate_data(data, whole)),
        )
        return {"extend": writes, "sample": alternate(by_kind.sample, consolidated.sample)}


def main() -> None:
    table = Table("", title=f"{ROWS} steps of {AGENTS} agents from a save of 1 GB")
    for column in ("own memory added", "load", "minibatch"):
        table.add_column(column, justify="right")
    for name, cost in measure_mapping().items():
        times = show_seconds(cost.opening), show_seconds(cost.minibatch)
        table.add_row(name, f"{cost.added / 1e6:,.0f} MB", *times)
    Console().print(table)

    table = Table("", title="The same minibatch in TorchRL's LazyMemmapStorage, CPU time")
    for column in ("ByKind", "consolidated", "times as fast"):
        table.add_column(column, justify="right")
    for name, (by_kind, consolidated) in measure_storage().items():
        times = show_seconds(by_kind), show_seconds(consolidated)
        table.add_row(name, *times, f"{consolidated / by_kind:.1f}")
    Console().print(table)


if __name__ == "__main__":
    main()
