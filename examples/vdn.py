"""VDN, off-policy, on a team of unlike agents, from TorchRL's replay buffer.

    python examples/vdn.py --seed 0 --out runs/vdn

Each kind has a Q-network, and the team's value is the sum of its agents'. The buffer takes the
steps as they are, with nothing padded. The output folder gets `curve.png`, `weights.pt` and
`result.json`. It needs the `torchrl`, `mpe` and `plot` extras.
"""

import argparse
import copy
import json
import time
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer

import marlspec as ms

NAME, EPISODE = "mpe2.simple_speaker_listener_v4", 25
ENVS, UPDATES, MINIBATCH, CAPACITY = 20, 25, 256, 50_000
LEARNING_RATE, TARGET_RATE, GAMMA, REWARD_SCALE = 5e-3, 0.1, 0.85, 0.3
LAST_EPSILON, EXPLORING_SHARE, GAIN_SCALE = 0.1, 0.3, 0.3
# Evaluation episode i has seed i, and training seeds start here.
FIRST_TRAINING_SEED = 1_000_000


class QNetwork(nn.Module):
    """The values of one kind's actions, and a policy that takes the best but for `epsilon`."""

    def __init__(self, spec):
        super().__init__()
        (inputs,), self.action, self.epsilon = spec["observation"].shape, spec["action"], 1.0
        layers = [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
        self.net = nn.Sequential(*layers, nn.Linear(64, 1 + self.action.n))

    def values(self, rows):
        """A dueling head: the actions differ by little, beside what the states do."""
        state, gains = self.net(rows["observation"]).tensor_split([1], -1)
        return state + GAIN_SCALE * (gains - gains.mean(-1, keepdim=True))

    def value(self, rows, action):
        return self.values(rows).gather(-1, action.unsqueeze(-1)).squeeze(-1)

    @torch.no_grad()
    def best(self, rows):
        return ms.distribution(self.action, self.values(rows), rows.get("action_mask")).mode

    def forward(self, rows):
        random = self.action.rand(rows.shape, mask=rows.get("action_mask"))
        return torch.where(torch.rand(rows.shape) < self.epsilon, random, self.best(rows))


def td_loss(networks, targets, view, batch):
    """The squared error of the team's value, against a double Q-learning target."""
    now, after = view(batch["agents"]), view(batch["next", "agents"])
    value, later = 0, 0
    for kind, network in networks.items():
        rows, then = now[kind], after[kind]
        value += (network.value(rows, rows["action"]) * rows["mask"]).sum(-1)
        # A time limit doesn't end the return; only a termination does.
        going = then["observed"] & ~then["terminated"].squeeze(-1)
        later += (targets[kind].value(then, network.best(then)) * going).sum(-1)
    reward = batch["next", "agents", "reward"].mean((1, 2)) * REWARD_SCALE
    return nn.functional.mse_loss(value, reward + GAMMA * later)


def train(networks, view, envs, total, progress):
    """Returns the curve: (steps so far, mean return of the episodes that ended in a batch)."""
    targets = copy.deepcopy(networks).requires_grad_(False)
    optimiser = torch.optim.Adam(networks.parameters(), LEARNING_RATE, fused=True)
    buffer = ReplayBuffer(storage=LazyTensorStorage(CAPACITY), batch_size=MINIBATCH)
    task, steps, curve = progress.add_task("training", total=total), 0, []
    for data in envs.batches(EPISODE, ms.TeamPolicy(envs, dict(networks))):
        buffer.extend(data.reshape(-1))
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - steps / total)
        for _ in range(UPDATES):
            optimiser.zero_grad()
            td_loss(networks, targets, view, buffer.sample()).backward()
            optimiser.step()
            for target, source in zip(targets.parameters(), networks.parameters()):
                target.lerp_(source.detach(), TARGET_RATE)
        steps += data.numel()
        for network in networks.values():
            network.epsilon = max(LAST_EPSILON, 1 - steps / (EXPLORING_SHARE * total))
        curve.append((steps, torch.cat(ms.episode_returns(data)).mean().item()))
        progress.update(task, completed=steps, description=f"training, return {curve[-1][1]:.1f}")
        if steps >= total:
            break
    return curve


def evaluate(networks, envs, episodes):
    """An agent's mean return in greedy play."""
    policy = ms.TeamPolicy(envs, {kind: network.best for kind, network in networks.items()})
    returns = []
    for first in range(0, episodes, ENVS):
        envs.set_seed(first)
        returns.append(torch.stack(ms.episode_returns(envs.rollout(EPISODE, policy)), 1))
    return torch.cat(returns)[:episodes].mean().item()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--steps", type=int, default=40_000, help="env steps to train for, rounded up to a batch")
    add("--seed", type=int, default=0, help="of the networks, the actions and the envs")
    add("--out", type=Path, default=Path("runs/vdn"), help="folder for the results")
    add("--episodes", type=int, default=200, help="episodes of the evaluation")
    args = parser.parse_args()
    if min(args.steps, args.episodes) < 1 or args.seed < 0:
        parser.error("--steps and --episodes must be at least 1, and --seed at least 0")
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    started = time.perf_counter()

    vector = ms.SerialEnv(ENVS, partial(ms.from_pettingzoo, NAME, max_cycles=EPISODE))
    with ms.TransformedEnv(vector, ms.RewardSum()) as envs, Progress() as progress:
        torch.manual_seed(args.seed)
        envs.set_seed(FIRST_TRAINING_SEED + args.seed * ENVS)
        view = ms.ByKind(envs.agent_spec())
        networks = nn.ModuleDict({kind: QNetwork(spec) for kind, spec in view.specs.items()})
        curve = train(networks, view, envs, args.steps, progress)
        score = evaluate(networks, envs, args.episodes)

    result = {"seed": args.seed, "steps": curve[-1][0], "return": score, "curve": curve}
    result.update(seconds=time.perf_counter() - started, cpu_seconds=time.process_time())
    (args.out / "result.json").write_text(json.dumps(result, indent=1), encoding="utf-8")
    torch.save(networks.state_dict(), args.out / "weights.pt")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "env steps", "ylabel": "an agent's mean return"})
    axes.plot(*zip(*curve))
    figure.savefig(args.out / "curve.png", dpi=120)
    print(f"return {score:.2f}: {args.out}")


if __name__ == "__main__":
    main()
