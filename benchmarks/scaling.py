"""How the time and peak memory of a rollout under a policy grow, and whether memory leaks.

Each case runs in a new process, whose resident memory Linux reports.
"""

import ctypes
import gc
import multiprocessing
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table

import marlspec as ms
from benchmarks.idle import IdleEnv
from benchmarks.policies import networks, through_by_kind
from benchmarks.timing import show_seconds


class Cost(NamedTuple):
    seconds: float
    peak: int
    """The most bytes resident during the rollout, above those before it."""
    tensors: int


def rollout_cost(agents: int, steps: int) -> Cost:
    torch.set_num_threads(1)
    env = ms.from_pettingzoo(IdleEnv(agents))
    policy = through_by_kind(env, networks())
    env.rollout(2, policy)
    before = _settled_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    times = []
    for _ in range(2):
        start = time.process_time()
        result = env.rollout(steps, policy)
        times.append(time.process_time() - start)
        if len(times) == 1:
            peak, tensors = _memory("VmHWM") - before, _bytes(result)
        del result
    return Cost(min(times), peak, tensors)


def growth(steps: int) -> int:
    """The resident bytes gained over `steps` steps of one env, taken 1,000 to a rollout."""
    torch.set_num_threads(1)
    env = ms.from_pettingzoo(IdleEnv(4))
    for _ in range(3):
        env.rollout(1000)
    before = _settled_memory()
    for _ in range(steps // 1000):
        env.rollout(1000)
    return _settled_memory() - before


def main() -> None:
    table = Table("rollout", "time", "time grows", "peak grows", "peak / tensors")
    pairs = {
        "1,024 to 10,240 agents, 100 steps": ((1024, 100), (10240, 100)),
        "400 to 4,000 steps, 64 agents": ((64, 400), (64, 4000)),
    }
    for label, sizes in pairs.items():
        small, large = (_in_new_process(rollout_cost, *size) for size in sizes)
        table.add_row(
            label,
            f"{show_seconds(small.seconds)} to {show_seconds(large.seconds)}",
            f"{large.seconds / small.seconds:.1f}",
            f"{large.peak / small.peak:.1f}",
            " and ".join(f"{cost.peak / cost.tensors:.2f}" for cost in (small, large)),
        )
    Console(width=140).print(table)
    print(f"Memory gained over 20,000 steps: {_in_new_process(growth, 20_000) / 1024:.0f} KiB")


def _in_new_process(function: Any, *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def _bytes(data: Any) -> int:
    if isinstance(data, torch.Tensor):
        return data.nbytes
    return sum(map(_bytes, getattr(data, "tensordicts", None) or data.values()))


def _settled_memory() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _memory("VmRSS")


def _memory(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


if __name__ == "__main__":
    main()
