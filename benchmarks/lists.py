"""Lists as `Ragged` leaves against the same data padded: `python -m benchmarks.lists`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from tensordict import TensorDictBase

import marlspec as ms
from benchmarks.batches import idle_rollout, saved_and_loaded
from benchmarks.timing import alternate, show_seconds

AGENTS, ENVS, STEPS = 8, 8, 64
ITEM, SHORT, LONG = 4, 8, 500
CASES = {f"0 to {SHORT} items": False, f"one in 100 has {LONG}": True}
FILE = "the file"


class Row(NamedTuple):
    """Seconds, or for the file, bytes."""

    work: str
    lists: float
    padded: float


def both_forms(has_long: bool) -> tuple[TensorDictBase, TensorDictBase]:
    """A rollout in which each agent also sees a list: as it is, and padded with a mask."""
    torch.manual_seed(0)
    lists = idle_rollout(AGENTS, ENVS, STEPS, "all")
    padded = lists.clone()
    for group in ("agents",), ("next", "agents"):
        lengths = torch.randint(SHORT + 1, (ENVS, STEPS, AGENTS))
        if has_long:
            lengths.view(-1)[::100] = LONG
        units = ms.Ragged(torch.randn(int(lengths.sum()), ITEM), lengths)
        lists[group]["units"] = units
        padded[group]["units"], padded[group]["is_unit"] = units.padded()
    return lists, padded


def measure(has_long: bool) -> list[Row]:
    forms = both_forms(has_long)
    values, rows = torch.zeros(ENVS, STEPS, AGENTS), torch.randperm(ENVS * STEPS)[: 2 * STEPS]

    def timed(name: str, work: Callable[[TensorDictBase], object]) -> Row:
        return Row(name, *alternate(*(partial(work, data) for data in forms)))

    def minibatch(data: TensorDictBase) -> object:
        # Indexing a `Ragged` touches no item, so take them out, as a network would.
        units = data.reshape(-1)[rows]["agents", "units"]
        return units.values() if isinstance(units, ms.Ragged) else units

    with TemporaryDirectory() as folder:
        return [
            timed("gae", lambda data: ms.gae(data, values, values)),
            timed("n_step", lambda data: ms.n_step(data, 3, gamma=0.99)),
            timed("a minibatch", minibatch),
            timed("save and load", partial(saved_and_loaded, Path(folder))),
            Row(FILE, *(_size_on_disk(Path(folder), data) for data in forms)),
        ]


def _size_on_disk(folder: Path, data: TensorDictBase) -> int:
    ms.save(folder, data)
    return sum(file.stat().st_size for file in folder.iterdir())


def _show_bytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"


def main() -> None:
    title = f"{AGENTS} agents in {ENVS} envs over {STEPS} steps, CPU time on one thread"
    table = Table("lists", "", "Ragged", "padded", "ratio", title=title)
    for case, has_long in CASES.items():
        for work, lists, padded in measure(has_long):
            show = _show_bytes if work == FILE else show_seconds
            table.add_row(case, work, show(lists), show(padded), f"{lists / padded:.2f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
