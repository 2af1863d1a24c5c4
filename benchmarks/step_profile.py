"""Where the time of `collection` goes: `python -m benchmarks.step_profile`.

It samples the stack on a timer, since a tracing profiler inflates many small Python calls.
"""

import signal
import time
from collections import Counter
from functools import partial
from types import FrameType

import torch
from rich.console import Console
from rich.table import Table

import marlspec as ms
from benchmarks import collection

# A sample goes to the innermost of these functions on the stack.
PARTS = {
    "ParallelDriver.step": "the raw envs",
    "ParallelDriver.reset": "the raw envs",
    "Module._wrapped_call_impl": "the networks",
    "_act": "the head",
    "TeamPolicy._on_step": "TeamPolicy",
    "ActionReader.read": "checking the actions",
    "Batch.actions": "to and from the envs' dicts",
    "Batch._record": "to and from the envs' dicts",
    "Buffer.columns": "making the columns",
    "Recording.add": "recording",
    "Recording.finish": "recording",
}
REST = "the loop and the rest"


def shares(run: collection.Collector, seconds: float = 4.0) -> Counter[str]:
    """How many samples fell into each part."""
    samples = Counter[str]()

    def sample(_: int, frame: FrameType | None) -> None:
        while frame is not None and frame.f_code.co_qualname not in PARTS:
            frame = frame.f_back
        samples[REST if frame is None else PARTS[frame.f_code.co_qualname]] += 1

    run()
    before = signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
    end = time.process_time() + seconds
    while time.process_time() < end:
        run()
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)
    return samples


def main() -> None:
    torch.set_num_threads(1)
    columns = []
    for _, make, count in collection.CASES:
        with ms.SerialEnv(count, partial(collection.adapted, make)) as env:
            columns.append(shares(collection.ours(env)))
    table = Table("share of a step", *(f"{name}, {count}" for name, _, count in collection.CASES))
    for part in dict.fromkeys([*PARTS.values(), REST]):
        table.add_row(part, *(f"{own[part] / own.total():.0%}" for own in columns))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
