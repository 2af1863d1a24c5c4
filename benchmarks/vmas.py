"""Rollouts of 256 VMAS envs with a network for each kind: ours, a raw loop, and TorchRL's.

Run it as `python -m benchmarks.vmas [--device cuda]`.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import vmas
from rich.console import Console
from rich.table import Column, Table
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

import marlspec as ms
from benchmarks.timing import alternate, show_seconds

ENVS, STEPS = 256, 50
SCENARIOS = ("navigation", "simple_tag", "simple_speaker_listener")


class Row(NamedTuple):
    """Seconds for one step of all envs."""

    scenario: str
    ours: float
    raw: float
    theirs: float


def network(agent: ms.CompositeSpec) -> nn.Module:
    """Two 64-unit layers. Actions in (0, 1) are within bounds for moving and for speaking."""
    (inputs,), (outputs,) = agent["observation"].shape, agent["action"].shape
    hidden = [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs), nn.Sigmoid())


def our_rollout(env: ms.EnvBase, nets: list[nn.Module]) -> Callable[[], Any]:
    """One group for all agents: dense if they are alike, else lazy and seen through `ByKind`."""
    view = ms.ByKind(env.agent_spec())
    by_name = dict(zip(view.spec.keys(), nets))

    def alike(data: Any) -> Any:
        return data.set(("agents", "action"), nets[0](data["agents", "observation"]))

    def unlike(data: Any) -> Any:
        kinds = view(data["agents"]).items()
        chosen = {name: {"action": by_name[name](kind["observation"])} for name, kind in kinds}
        data["agents"].update(view.inverse(chosen))
        return data

    policy = alike if len(nets) == 1 else unlike
    return lambda: env.rollout(STEPS, policy, break_when_any_done=False)


def raw_loop(env: Any, kinds: Any, nets: list[nn.Module]) -> Callable[[], Any]:
    """The limit: it checks nothing, and keeps each observation, action, reward and flag once."""

    def run() -> Any:
        seen, kept = env.reset(), []
        for _ in range(STEPS):
            inputs = [torch.stack([seen[i] for i in kind], 1) for kind in kinds]
            outputs = [net(block) for net, block in zip(nets, inputs)]
            actions = {
                i: a for kind, block in zip(kinds, outputs) for i, a in zip(kind, block.unbind(1))
            }
            seen, rewards, done, _ = env.step([actions[i] for i in range(len(actions))])
            kept.append([*inputs, *outputs, torch.stack(rewards, 1), done])
            for index in done.nonzero()[:, 0].tolist():
                seen = env.reset_at(index)
        return [torch.stack(column, 1) for column in zip(*kept)]

    return run


def their_rollout(env: Any, nets: list[nn.Module]) -> Callable[[], Any]:
    """A dense group for each kind, which is TorchRL's fastest form."""
    policy = TensorDictSequential(
        *(
            TensorDictModule(net, [(group, "observation")], [(group, "action")])
            for group, net in zip(env.group_map, nets)
        )
    )
    return lambda: env.rollout(STEPS, policy, break_when_any_done=False)


@torch.no_grad()
def measure(scenario: str, device: str = "cpu") -> Row:
    from torchrl.envs import VmasEnv

    ours = ms.from_vmas(scenario, ENVS, device=device)
    team, names = ours.agent_spec(), ours.groups["agents"]
    nets = [network(team[kind[0]]).to(device) for kind in team.kinds]
    groups = {f"kind{n}": [names[i] for i in kind] for n, kind in enumerate(team.kinds)}
    runs = [
        our_rollout(ours, nets),
        raw_loop(vmas.make_env(scenario, ENVS, device), team.kinds, nets),
        their_rollout(VmasEnv(scenario, num_envs=ENVS, device=device, group_map=groups), nets),
    ]
    wait = torch.get_device_module(device).synchronize
    clock = time.process_time if device == "cpu" else time.perf_counter
    calls = [lambda run=run: (run(), wait()) for run in runs]
    return Row(scenario, *(t / STEPS for t in alternate(*calls, clock=clock)))


def main(device: str = "cpu") -> None:
    columns = (Column("scenario", no_wrap=True), "ours", "raw", "TorchRL", "/ raw", "/ TorchRL")
    table = Table(*columns, title=f"A step of {ENVS} VMAS envs on {device}, with networks")
    for scenario in SCENARIOS:
        _, *times = row = measure(scenario, device)
        ratios = (f"{row.ours / other:.2f}" for other in (row.raw, row.theirs))
        table.add_row(scenario, *map(show_seconds, times), *ratios)
    Console().print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
