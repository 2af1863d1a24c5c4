"""`chunks` and `n_step` on one lazy group, beside the same agents in a dense group per kind."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from tensordict import TensorDictBase

import marlspec as ms
from benchmarks.idle import IdleEnv
from benchmarks.timing import alternate, show_seconds

AGENTS, EPISODE = 256, 50
BATCHES = ((1, 16), (1, 128), (8, 128))
"""The envs and steps of a rollout."""
CALLS = {"chunks of 10": partial(ms.chunks, length=10), "n_step, n = 5": partial(ms.n_step, n=5)}


class Row(NamedTuple):
    """Seconds for one call."""

    call: str
    batch: str
    lazy: float
    dense: float


def rollout(groups: str, envs: int, steps: int) -> TensorDictBase:
    vector = ms.SerialEnv(envs, lambda: ms.from_pettingzoo(IdleEnv(AGENTS), groups=groups))
    with ms.TransformedEnv(vector, ms.StepCounter(EPISODE)) as env:
        return env.rollout(steps, break_when_any_done=False)


def measure() -> Iterator[Row]:
    for envs, steps in BATCHES:
        forms = [rollout(groups, envs, steps) for groups in ("all", "kind")]
        for name, call in CALLS.items():
            seconds = alternate(*(partial(call, form) for form in forms), rounds=7)
            yield Row(name, f"{envs} x {steps}", *seconds)


def main() -> list[Row]:
    rows = list(measure())
    table = Table(f"{AGENTS} agents", "steps", "one lazy group", "dense groups", "times as long")
    for call, batch, lazy, dense in rows:
        table.add_row(call, batch, show_seconds(lazy), show_seconds(dense), f"{lazy / dense:.2f}")
    Console(width=120).print(table)
    return rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
