"""Rollouts with a network for each kind: ours in one group, TorchRL's, and a loop by hand."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from tensordict.nn import TensorDictModuleBase
from torch import nn

import marlspec as ms
from benchmarks.idle import IdleEnv
from benchmarks.teams import KINDS, SIZES
from benchmarks.timing import alternate, show_seconds

STEPS = {4: 100, 64: 40, 1024: 20}
NETWORK, BY_HAND = "a network per kind", "the same networks in a NumPy loop by hand"
LOOP = "the same networks in a loop over env.step, which keeps nothing"
RANDOM = "random actions, against our own networks"


class Row(NamedTuple):
    """Seconds for one step of all agents."""

    case: str
    agents: int
    ours: float
    theirs: float
    """TorchRL's, except in the row of random actions."""


def networks() -> nn.ModuleList:
    """A 64-unit network for each kind, from its position to a score for each action."""
    return nn.ModuleList(
        nn.Sequential(nn.Linear(kind.position, 64), nn.Tanh(), nn.Linear(64, kind.actions))
        for kind in KINDS
    )


def through_by_kind(env: ms.EnvBase, nets: nn.ModuleList) -> Callable[[Any], Any]:
    """A greedy policy for a team in one group, written as the manual writes one."""
    view = ms.ByKind(env.agent_spec())
    by_name = dict(zip(view.spec.keys(), nets))

    @torch.no_grad()
    def policy(data: Any) -> Any:
        chosen = {
            name: {"action": by_name[name](kind["observation", "position"]).argmax(-1)}
            for name, kind in view(data["agents"]).items()
        }
        data["agents"].update(view.inverse(chosen))
        return data

    return policy


class ByGroup(TensorDictModuleBase):
    """The same policy for a dense group of each kind."""

    def __init__(self, groups: list[str], nets: nn.ModuleList) -> None:
        super().__init__()
        self.in_keys = [(name, "observation", "position") for name in groups]
        self.out_keys = [(name, "action") for name in groups]
        self.nets = nets

    @torch.no_grad()
    def forward(self, data: Any) -> Any:
        for net, seen, action in zip(self.nets, self.in_keys, self.out_keys):
            data[action] = net(data[seen]).argmax(-1)
        return data


def by_hand(count: int, nets: nn.ModuleList, steps: int) -> Callable[[], Any]:
    """The limit: NumPy code for this one env, which checks nothing and keeps each value once."""
    env = IdleEnv(count)
    kinds = [env.possible_agents[i :: len(KINDS)] for i in range(len(KINDS))]

    @torch.no_grad()
    def run() -> Any:
        seen, _ = env.reset()
        kept: dict[Any, list[np.ndarray]] = {}
        for _ in range(steps):
            actions = {}
            for i, (agents, net) in enumerate(zip(kinds, nets)):
                own = [seen[agent] for agent in agents]
                arrays = {key: np.array([each[key] for each in own]) for key in own[0]}
                arrays["action"] = net(torch.from_numpy(arrays["position"])).argmax(-1).numpy()
                actions.update(zip(agents, arrays["action"].tolist()))
                for key, array in arrays.items():
                    kept.setdefault((i, key), []).append(array)
            seen, *results, _ = env.step(actions)
            for i, by_agent in enumerate(results):
                kept.setdefault(i, []).append(np.array(list(by_agent.values())))
        return {key: np.stack(arrays) for key, arrays in kept.items()}

    return run


def step_loop(env: Any, policy: Callable[[Any], Any], steps: int) -> Callable[[], None]:
    """A user's own loop, on our env or on TorchRL's."""

    def run() -> None:
        data = env.reset()
        for _ in range(steps):
            data = env.step_mdp(env.step(policy(data)))

    return run


def measure() -> Iterator[Row]:
    from torchrl import envs as rl

    nets = networks()
    for count in SIZES:
        steps = STEPS[count]
        ours, theirs = ms.from_pettingzoo(IdleEnv(count)), rl.PettingZooWrapper(IdleEnv(count))
        counted = ms.TransformedEnv(
            ms.from_pettingzoo(IdleEnv(count)), ms.Compose(ms.StepCounter(), ms.RewardSum())
        )
        sums = rl.RewardSum(theirs.reward_keys, reset_keys=["_reset"] * len(KINDS))
        counted_theirs = rl.TransformedEnv(
            rl.PettingZooWrapper(IdleEnv(count)), rl.Compose(rl.StepCounter(), sums)
        )
        by_group = ByGroup(list(theirs.group_map), nets)
        runs = [
            (ours, through_by_kind(ours, nets)),
            (theirs, by_group),
            (counted, through_by_kind(counted, nets)),
            (counted_theirs, by_group),
            (ours, None),
        ]
        calls = [lambda env=env, act=act, n=steps: env.rollout(n, act) for env, act in runs]
        loops = [step_loop(env, act, steps) for env, act in runs[:2]]
        seconds = alternate(
            *calls, by_hand(count, nets, steps), *loops, rounds=5 if count > 64 else 15
        )
        each = [total / steps for total in seconds]
        yield Row(NETWORK, count, *each[0:2])
        yield Row("the same under StepCounter and RewardSum", count, *each[2:4])
        yield Row(LOOP, count, *each[6:8])
        yield Row(BY_HAND, count, each[5], each[1])
        yield Row(RANDOM, count, each[4], each[0])


def main() -> list[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = list(measure())
    table = Table("rollout of an idle env", *(f"{count:,} agents" for count in SIZES))
    table.caption = "times as fast as TorchRL, and the time of a step"
    for case in dict.fromkeys(row.case for row in rows):
        own = [row for row in rows if row.case == case]
        table.add_row(case, *(f"{r.theirs / r.ours:.1f} ({show_seconds(r.ours)})" for r in own))
    Console(width=120).print(table)
    return rows


if __name__ == "__main__":
    main()
