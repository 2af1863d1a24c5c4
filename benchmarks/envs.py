"""Steps, rollouts and vectors beside TorchRL's, and beside the raw env's own loop."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch
from magent2.environments import battle_v4
from mpe2 import simple_speaker_listener_v4
from rich.console import Console
from rich.table import Table
from tensordict.nn import TensorDictModuleBase
from torch import nn

import marlspec as ms
from benchmarks.idle import IdleEnv
from benchmarks.timing import alternate, show_seconds

ENVS = 8


class Row(NamedTuple):
    """Seconds for one step of all agents, in all envs of a vector."""

    case: str
    agents: int
    ours: float
    theirs: float
    raw: float
    target: float | None = None


def measure() -> list[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [*_steps(), *_rollouts(), *_policies(), *_real_envs(), *_vectors()]


def show(rows: list[Row]) -> None:
    table = Table("case", "agents", "marlspec", "TorchRL", "raw loop", "ratio", "target")
    for case, agents, ours, theirs, raw, target in rows:
        verdict = (
            "" if target is None else f"{target:g}{'' if theirs / ours >= target else ' MISSED'}"
        )
        times = map(show_seconds, (ours, theirs, raw))
        table.add_row(case, str(agents), *times, f"{theirs / ours:.1f}", verdict)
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


def _row(case: str, agents: int, steps: int, calls: list[Any], target: float | None = None) -> Row:
    return Row(case, agents, *(t / steps for t in alternate(*calls, rounds=3)), target)


def _steps() -> Iterator[Row]:
    for count in (4, 64):
        calls = []
        for env in (ms.from_pettingzoo(IdleEnv(count)), _torchrl(IdleEnv(count))):
            actions = env.rand_action(env.reset())
            calls.append(lambda env=env, actions=actions: env.step(actions).pop("next"))
        raw = IdleEnv(count)
        yield _row("step, one group", count, 1, [*calls, lambda raw=raw: raw.step({})], 2)


def _rollouts() -> Iterator[Row]:
    targets = {"all": {4: 3, 64: 4, 1024: None}, "kind": {4: None, 64: 15, 1024: 60}}
    for count, steps in ((4, 100), (64, 100), (1024, 20)):
        envs = [ms.from_pettingzoo(IdleEnv(count), groups=groups) for groups in targets]
        envs.append(_torchrl(IdleEnv(count)))
        calls = [lambda env=env, steps=steps: env.rollout(steps) for env in envs]
        *ours, theirs, raw = alternate(*calls, _raw_loop([IdleEnv(count)], steps), rounds=3)
        for groups, label, seconds in zip(targets, ("one group", "by kind"), ours):
            times = (t / steps for t in (seconds, theirs, raw))
            yield Row(f"random rollout, {label}", count, *times, targets[groups][count])


class _Actors(TensorDictModuleBase):
    """A 64-unit network for each dense group, from its position to a greedy action."""

    def __init__(self, sizes: dict[str, tuple[int, int]]) -> None:
        super().__init__()
        self.in_keys = [(name, "observation", "position") for name in sizes]
        self.out_keys = [(name, "action") for name in sizes]
        self.nets = nn.ModuleList(
            nn.Sequential(nn.Linear(seen, 64), nn.Tanh(), nn.Linear(64, options))
            for seen, options in sizes.values()
        )

    @torch.no_grad()
    def forward(self, data: Any) -> Any:
        for net, seen, action in zip(self.nets, self.in_keys, self.out_keys):
            data[action] = net(data[seen]).argmax(-1)
        return data


def _policies() -> Iterator[Row]:
    steps = 50
    for count in (4, 64):
        raw = IdleEnv(count)
        sizes = [
            (raw.observation_space(agent)["position"].shape[0], int(raw.action_space(agent).n))
            for agent in raw.possible_agents[:4]
        ]
        by_kind = _Actors({f"kind_{i}": size for i, size in enumerate(sizes)})
        by_name = _Actors(dict(zip("abcd", sizes)))
        one, kinds = (ms.from_pettingzoo(IdleEnv(count), groups=g) for g in ("all", "kind"))
        view = ms.ByKind(one.agent_spec().select(("observation", "position"), "action"))

        def through_view(data: Any, view: Any = view, by_kind: Any = by_kind) -> Any:
            dense = by_kind(view(data["agents"].select(("observation", "position"))))
            actions = dense.select(*((kind, "action") for kind in dense.keys()))
            data["agents"].update(view.inverse(actions))
            return data

        pairs = (one, through_view), (kinds, by_kind), (_torchrl(IdleEnv(count)), by_name)
        calls = [lambda env=env, policy=policy: env.rollout(steps, policy) for env, policy in pairs]
        *ours, theirs, bare = alternate(*calls, _raw_loop([raw], steps), rounds=3)
        for label, seconds in zip(("one group", "by kind"), ours):
            yield Row(
                f"network policy, {label}", count, *(t / steps for t in (seconds, theirs, bare))
            )


def _real_envs() -> Iterator[Row]:
    cases = (
        ("speaker-listener rollout", simple_speaker_listener_v4.parallel_env, {}, 25),
        ("battle rollout", lambda: battle_v4.parallel_env(map_size=28), {"use_mask": True}, 25),
    )
    for case, make, arguments, steps in cases:
        envs = ms.from_pettingzoo(make()), _torchrl(make(), **arguments)
        calls = [lambda env=env, steps=steps: env.rollout(steps) for env in envs]
        yield _row(case, len(make().possible_agents), steps, [*calls, _raw_loop([make()], steps)])


def _vectors() -> Iterator[Row]:
    import torchrl.envs

    steps, make = 100, simple_speaker_listener_v4.parallel_env
    with ExitStack() as stack:
        envs = [
            stack.enter_context(closing(env))
            for env in (
                ms.SerialEnv(ENVS, lambda: ms.from_pettingzoo(make())),
                ms.ParallelEnv(ENVS, lambda: ms.from_pettingzoo(make())),
                torchrl.envs.SerialEnv(ENVS, _torchrl_speaker_listener),
                torchrl.envs.ParallelEnv(ENVS, _torchrl_speaker_listener, mp_start_method="spawn"),
            )
        ]
        calls = [lambda env=env: env.rollout(steps, break_when_any_done=False) for env in envs]
        calls.append(_raw_loop([make() for _ in range(ENVS)], steps))
        seconds = alternate(*calls, rounds=5, clock=time.perf_counter)
    serial, parallel, *theirs, raw = (t / steps for t in seconds)
    yield Row(f"SerialEnv, {ENVS} speaker-listeners", 2, serial, min(theirs), raw, 3)
    yield Row(f"ParallelEnv, {ENVS} speaker-listeners", 2, parallel, min(theirs), raw, 4.5)


if __name__ == "__main__":
    show(measure())
