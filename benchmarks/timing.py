"""Timing several callables against each other in one process."""

import time
from collections.abc import Callable
from statistics import median

import torch


def alternate(
    *calls: Callable[[], object],
    rounds: int = 15,
    round_seconds: float = 0.02,
    clock: Callable[[], float] = time.process_time,
) -> list[float]:
    """The seconds that one call of each takes on one torch thread, as the median of its rounds.

    The callables take turns, so that a busy spell of the machine hits all of them. Each is called
    once beforehand, untimed, and within a round as often as fits into `round_seconds`. The default
    clock counts this process's CPU time; pass `time.perf_counter` if other processes do the work.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for call in calls:
            call()
        timings = [[_mean(call, round_seconds, clock) for call in calls] for _ in range(rounds)]
    finally:
        torch.set_num_threads(threads)
    return [median(column) for column in zip(*timings)]


def show_seconds(seconds: float) -> str:
    """A duration in the unit that suits it."""
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _mean(call: Callable[[], object], seconds: float, clock: Callable[[], float]) -> float:
    count, elapsed, start = 0, 0.0, clock()
    while elapsed <= seconds:
        call()
        count, elapsed = count + 1, clock() - start
    return elapsed / count
