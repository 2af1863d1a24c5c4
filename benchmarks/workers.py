"""Collecting on two workers, against `SerialEnv`: `python -m benchmarks.workers`.

Run it on an idle machine, as it times by the wall clock. Its Ray listens on loopback only.
"""

import os
import random
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from rich.console import Console
from rich.table import Table

import marlspec as ms
from benchmarks import collection
from benchmarks.collection import Collector, Maker, adapted
from benchmarks.timing import alternate

ENVS, WORKERS, ROUNDS = 32, 2, 5
PUFFER_SPINS = 0.6
"""The seconds for which PufferLib's workers keep a core busy after their last step."""


class Uneven(ParallelEnv):
    """A step works for 0.2 ms, and one in 32 for 10 ms."""

    metadata: ClassVar = {"name": "uneven"}
    possible_agents: ClassVar = ["a_0", "b_0"]
    seen: ClassVar = {"a_0": spaces.Box(0, 1, (4,)), "b_0": spaces.Box(0, 1, (12,))}
    moves, render_mode = spaces.Discrete(3), None

    def observation_space(self, agent: str) -> spaces.Space:
        return self.seen[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.moves

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        self.agents, self.steps = list(self.possible_agents), 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        if self.steps % 32 == 0:
            self.slow = random.SystemRandom().randrange(32)
        end = time.thread_time() + (0.01 if self.steps % 32 == self.slow else 0.0002)
        while time.thread_time() < end:
            pass
        self.steps += 1
        return self._observe(), *(dict.fromkeys(self.agents, x) for x in (1.0, False, False, {}))

    def _observe(self) -> dict[str, np.ndarray]:
        return {agent: np.zeros(space.shape, np.float32) for agent, space in self.seen.items()}


CASES: dict[str, Maker] = {"speaker-listener": collection.SPEAKER, "uneven steps": Uneven}


def gains(make: Maker) -> Iterator[tuple[str, float]]:
    """Each way's speed over that of `SerialEnv`, with which it takes turns."""
    maker = partial(adapted, make)
    engines = {"ParallelEnv": ms.ParallelEnv, "RayEnv on loopback": ms.RayEnv}
    with ms.SerialEnv(ENVS, maker) as serial:
        base = collection.ours(serial)
        for name, engine in engines.items():
            with engine(ENVS, maker, workers=WORKERS) as env:
                yield name, _gain(base, collection.ours(env))
                yield f"{name}, in_workers", _gain(base, collection.ours(env, in_workers=True))
        if collection.has_pufferlib():
            with ExitStack() as stack:
                how = {"num_workers": WORKERS, "overwork": True}
                vector = collection.puffer_vector(make, ENVS, "Multiprocessing", **how)
                theirs = collection.pufferlib(stack.enter_context(closing(vector)))
                yield "PufferLib's multiprocessing", _gain(base, theirs, PUFFER_SPINS)


def _gain(base: Collector, other: Collector, pause: float = 0) -> float:
    rest = partial(time.sleep, pause)
    first, second, _ = alternate(base, other, rest, rounds=ROUNDS, clock=time.perf_counter)
    return first / second


def prefetch_gain() -> float:
    """How much faster training is with `prefetch`, on one worker, if an update lasts a batch."""

    def train(collect: Collector, update: float) -> None:
        for _ in range(8):
            collect()
            end = time.thread_time() + update
            while time.thread_time() < end:
                pass

    make = partial(ms.ParallelEnv, ENVS // WORKERS, partial(adapted, collection.SPEAKER), workers=1)
    with make() as first, make() as second:
        waiting = collection.ours(first, in_workers=True)
        ahead = collection.ours(second, in_workers=True, prefetch=True)
        (update,) = alternate(waiting, rounds=3, clock=time.perf_counter)
        return _gain(partial(train, waiting, update), partial(train, ahead, update))


def episodes_cost() -> float:
    """The time of `episodes` over that of as many steps through `batches`."""
    with ms.SerialEnv(16, partial(adapted, collection.SPEAKER)) as env, torch.no_grad():
        policy = collection.team_policy(env)
        whole, cut = alternate(
            lambda: env.episodes(32, policy), lambda: next(env.batches(50, policy)), rounds=9
        )
    return whole / cut


def main() -> None:
    os.environ.pop("RAY_ADDRESS", None)
    console = Console(width=120)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        columns = [dict(gains(make)) for make in CASES.values()]
    table = Table(f"{ENVS} envs on {WORKERS} workers", *CASES, caption="times as fast as SerialEnv")
    for way in columns[0]:
        table.add_row(way, *(f"{column[way]:.2f}" for column in columns))
    console.print(table)
    table = Table("one worker, and an update as long as a batch", "times as fast as without")
    table.add_row("prefetch", f"{prefetch_gain():.2f}")
    console.print(table)
    console.print(f"episodes takes {episodes_cost():.2f} times as long as batches")


if __name__ == "__main__":
    main()
