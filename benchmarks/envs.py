"""Random rollouts of real envs and vectors beside TorchRL's, and beside the raw env's own loop."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
from magent2.environments import battle_v4
from mpe2 import simple_speaker_listener_v4
from rich.console import Console
from rich.table import Table

import marlspec as ms
from benchmarks.timing import alternate, show_seconds

ENVS = 8


class Row(NamedTuple):
    """Seconds for one step of all agents, in all envs of a vector."""

    case: str
    agents: int
    ours: float
    theirs: float
    raw: float


def measure() -> list[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [*_real_envs(), *_vectors()]


def main() -> None:
    table = Table("case", "agents", "marlspec", "TorchRL", "raw loop", "times as fast")
    for case, agents, ours, theirs, raw in measure():
        times = map(show_seconds, (ours, theirs, raw))
        table.add_row(case, str(agents), *times, f"{theirs / ours:.1f}")
    Console(width=120).print(table)


def _torchrl(env: Any, **arguments: Any) -> Any:
    from torchrl.envs import PettingZooWrapper

    return PettingZooWrapper(env, **arguments)


def _torchrl_speaker_listener() -> Any:
    return _torchrl(simple_speaker_listener_v4.parallel_env())


def _raw_loop(envs: list[Any], steps: int) -> Callable[[], None]:
    """The limit: the envs alone, with actions drawn beforehand and nothing recorded."""
    rng = np.random.default_rng(0)
    agents = envs[0].possible_agents
    plans = [
        {a: int(rng.integers(envs[0].action_space(a).n)) for a in agents} for _ in range(steps)
    ]

    def run() -> None:
        for env in envs:
            env.reset()
            for plan in plans:
                env.step(plan)
                if not env.agents:
                    env.reset()

    return run


def _real_envs() -> Iterator[Row]:
    cases = (
        ("speaker-listener rollout", simple_speaker_listener_v4.parallel_env, {}, 25),
        ("battle rollout", lambda: battle_v4.parallel_env(map_size=28), {"use_mask": True}, 25),
    )
    for case, make, arguments, steps in cases:
        envs = ms.from_pettingzoo(make()), _torchrl(make(), **arguments)
        calls = [lambda env=env, steps=steps: env.rollout(steps) for env in envs]
        seconds = alternate(*calls, _raw_loop([make()], steps))
        yield Row(case, len(make().possible_agents), *(t / steps for t in seconds))


def _vectors() -> Iterator[Row]:
    import torchrl.envs

    steps, make = 50, simple_speaker_listener_v4.parallel_env
    with ExitStack() as stack:
        envs = [
            stack.enter_context(closing(env))
            for env in (
                ms.SerialEnv(ENVS, lambda: ms.from_pettingzoo(make())),
                ms.ParallelEnv(ENVS, lambda: ms.from_pettingzoo(make())),
                torchrl.envs.SerialEnv(ENVS, _torchrl_speaker_listener),
            )
        ]
        calls = [lambda env=env: env.rollout(steps, break_when_any_done=False) for env in envs]
        calls.append(_raw_loop([make() for _ in range(ENVS)], steps))
        seconds = alternate(*calls, clock=time.perf_counter)
    serial, parallel, theirs, raw = (t / steps for t in seconds)
    yield Row(f"SerialEnv, {ENVS} speaker-listeners", 2, serial, theirs, raw)
    yield Row(f"ParallelEnv, {ENVS} speaker-listeners", 2, parallel, theirs, raw)


if __name__ == "__main__":
    main()
