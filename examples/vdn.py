"""VDN, off-policy, from n-step rows in TorchRL's replay buffer.

    python examples/vdn.py --seed 0 --out runs/vdn

In VMAS's `balance`, three agents carry a ball on a beam to its goal. Each kind of agent has a
Q-network, and the team's value is the sum of its agents'. The output folder gets `curve.png`,
`weights.pt`, `statistics.pt` and `result.json`. It needs the `torchrl`, `vmas` and `plot` extras.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer

import marlspec as ms

EPISODE, ENVS, BATCH, AHEAD = 100, 400, 20, 5
UPDATES, MINIBATCH, CAPACITY = 50, 256, 200_000
LEARNING_RATE, TARGET_RATE, GAMMA, REWARD_SCALE = 2e-3, 0.03, 0.97, 0.1
LAST_EPSILON, EXPLORING_SHARE, GAIN_SCALE = 0.05, 0.3, 0.3
LEARNED_FROM = [("agents", name) for name in ("observation", "action", "valid")]
LEARNED_FROM += [("next", "agents", name) for name in ("observation", "reward", "discount")]
# The evaluation has seed 0, and training seeds start here.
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


def scripted(rows):
    """The baseline: stay under the beam, and push up unless ahead of it or above the goal."""
    seen = rows["observation"]
    ball_x, beam_x, beam_y, over_goal = seen[:, 4], seen[:, 6], seen[:, 7], seen[:, 9] > 0
    # The end that the ball is near goes higher, which rolls it to the middle.
    ahead = beam_y + 0.03 > 0.01 + beam_x * (beam_x - ball_x)
    astray = beam_x - (beam_x / 0.385).round() * 0.385
    sideways = 1 * (astray > 0.015) + 2 * (astray < -0.015)
    return 3 * sideways + 2 * ~(ahead | over_goal)


def td_loss(networks, targets, view, batch):
    """The squared error of the team's value, against an n-step double Q-learning target."""
    now, after = view(batch["agents"]), view(batch["next", "agents"])
    value, later = 0, 0
    for kind, network in networks.items():
        rows, then = now[kind], after[kind]
        value += (network.value(rows, rows["action"]) * rows["valid"]).sum(-1)
        # The discount is 0 after a fall or at the goal, but not at the time limit.
        later += (targets[kind].value(then, network.best(then)) * then["discount"][..., 0]).sum(-1)
    reward = batch["next", "agents", "reward"].mean((1, 2)) * REWARD_SCALE
    return nn.functional.mse_loss(value, reward + later)


def train(networks, view, envs, total, progress):
    """Returns the steps made, and the mean return of the episodes that ended in each batch."""
    targets = copy.deepcopy(networks).requires_grad_(False)
    optimiser = torch.optim.Adam(networks.parameters(), LEARNING_RATE, fused=True)
    buffer = ReplayBuffer(storage=LazyTensorStorage(CAPACITY), batch_size=MINIBATCH)
    task, steps, curve = progress.add_task("training", total=total), 0, []
    for data in envs.batches(BATCH, ms.TeamPolicy(envs, dict(networks))):
        rows = ms.n_step(data, AHEAD, gamma=GAMMA)
        buffer.extend(rows.select(*LEARNED_FROM).reshape(-1))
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
        if len(returns := torch.cat(ms.episode_returns(data))):
            curve.append((steps, returns.mean().item()))
        progress.update(task, completed=steps)
        if steps >= total:
            break
    return steps, curve


def make_envs(count):
    return ms.from_vmas(
        "balance", count, max_steps=EPISODE, continuous_actions=False, grad_enabled=False
    )


def evaluate(envs, policies):
    """An agent's mean return over an episode of each env, the same ones in every call."""
    envs.set_seed(0)
    episodes = envs.episodes(envs.batch_size[0], ms.TeamPolicy(envs, policies))
    return episodes["next", "agents", "reward"].sum(1).mean().item()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--steps", type=int, default=600_000, help="env steps to train for, rounded up to a batch")
    add("--seed", type=int, default=0, help="of the networks, the actions and the envs")
    add("--out", type=Path, default=Path("runs/vdn"), help="folder for the results")
    add("--episodes", type=int, default=200, help="episodes of the evaluation")
    args = parser.parse_args()
    if min(args.steps, args.episodes) < 1 or args.seed < 0:
        parser.error("--steps and --episodes must be at least 1, and --seed at least 0")
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    started = time.perf_counter()

    normalize = ms.Normalize()
    envs = ms.TransformedEnv(make_envs(ENVS), ms.Compose(normalize, ms.RewardSum()))
    torch.manual_seed(args.seed)
    envs.set_seed(FIRST_TRAINING_SEED + args.seed)
    view = ms.ByKind(envs.agent_spec())
    networks = nn.ModuleDict({kind: QNetwork(spec) for kind, spec in view.specs.items()})
    with Progress() as progress:
        steps, curve = train(networks, view, envs, args.steps, progress)

    baseline = evaluate(make_envs(args.episodes), {"agents": scripted})
    frozen = ms.Normalize(stats=normalize.stats, frozen=True)
    greedy = {kind: network.best for kind, network in networks.items()}
    score = evaluate(ms.TransformedEnv(make_envs(args.episodes), frozen), greedy)

    result = {"seed": args.seed, "steps": steps, "return": score, "return_scripted": baseline}
    result.update(
        curve=curve, seconds=time.perf_counter() - started, cpu_seconds=time.process_time()
    )
    (args.out / "result.json").write_text(json.dumps(result, indent=1), encoding="utf-8")
    torch.save(networks.state_dict(), args.out / "weights.pt")
    torch.save(normalize.state_dict(), args.out / "statistics.pt")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "env steps", "ylabel": "an agent's mean return"})
    axes.plot(*zip(*curve))
    figure.savefig(args.out / "curve.png", dpi=120)
    print(f"return {score:.2f}, scripted {baseline:.2f}: {args.out}")


if __name__ == "__main__":
    main()
