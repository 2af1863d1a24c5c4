"""`TeamPolicy` beside a policy written by hand, and `gae` beside TorchRL's `GAE`."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from tensordict import TensorDict
from torch import Tensor, nn

import marlspec as ms
from benchmarks.idle import IdleEnv
from benchmarks.policies import STEPS, networks, through_by_kind
from benchmarks.teams import SIZES
from benchmarks.timing import alternate, show_seconds

AGENTS = 64
BATCHES = ((1, 128), (1, 1024), (16, 128))
"""The envs and steps of a rollout for `gae`."""


class Row(NamedTuple):
    """Seconds for one call."""

    case: str
    ours: float
    theirs: float


def greedy(net: nn.Module) -> Callable[[Any], Tensor]:
    return lambda rows: net(rows["observation", "position"]).argmax(-1)


def policies() -> Iterator[Row]:
    nets = networks()
    for count in SIZES:
        env, steps = ms.from_pettingzoo(IdleEnv(count)), STEPS[count]
        team = ms.TeamPolicy(env, {f"kind_{i}": greedy(net) for i, net in enumerate(nets)})
        both = team, through_by_kind(env, nets)
        with torch.no_grad():
            seconds = alternate(*(lambda p=p, e=env, n=steps: e.rollout(n, p) for p in both))
        yield Row(f"a step of {count:,} agents", *(total / steps for total in seconds))


def advantages() -> Iterator[Row]:
    for envs, steps in BATCHES:
        yield Row(f"{envs} x {steps:,} steps of {AGENTS} agents", *_advantages(envs, steps))


def _advantages(envs: int, steps: int) -> tuple[float, float]:
    """Ours reads a lazy group. TorchRL gets dense tensors, and the faster of its two loops."""
    from torchrl.objectives.value import GAE

    torch.manual_seed(0)
    short = ms.from_pettingzoo(IdleEnv(AGENTS))
    episodes = ms.TransformedEnv(short, ms.StepCounter(50)).rollout(
        steps, break_when_any_done=False
    )
    rollout = episodes[torch.arange(steps).expand(envs, steps)]
    rollout.names = [None, "time"]
    rollout["next", "agents", "reward"] = torch.randn(envs, steps, AGENTS, 1)
    values, next_values = torch.randn(2, envs, steps, AGENTS, 1)
    following = {name: rollout["next", "agents", name] for name in ("reward", "done", "terminated")}
    dense = TensorDict(
        state_value=values, next={**following, "state_value": next_values}, batch_size=(envs, steps)
    )
    theirs = [
        GAE(gamma=0.99, lmbda=0.95, value_network=None, vectorized=way) for way in (True, False)
    ]
    expected = theirs[0](dense.copy())["advantage"]
    found = ms.gae(rollout, values, next_values).advantage
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    calls = [lambda estimator=estimator: estimator(dense.copy()) for estimator in theirs]
    ours, *others = alternate(lambda: ms.gae(rollout, values, next_values), *calls)
    return ours, min(others)


def main() -> list[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        acting, estimating = list(policies()), list(advantages())
    by_hand = Table("rollout of an idle env", "TeamPolicy", "ByKind by hand", "times as long")
    for case, ours, theirs in acting:
        by_hand.add_row(case, show_seconds(ours), show_seconds(theirs), f"{ours / theirs:.2f}")
    torchrl = Table("advantages", "gae", "TorchRL's GAE", "times as fast")
    for case, ours, theirs in estimating:
        torchrl.add_row(case, show_seconds(ours), show_seconds(theirs), f"{theirs / ours:.1f}")
    Console(width=120).print(by_hand, torchrl)
    return acting + estimating


if __name__ == "__main__":
    main()
