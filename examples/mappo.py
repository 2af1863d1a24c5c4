"""MAPPO for any PettingZoo Parallel env with vector observations, however unlike its agents.

    python examples/mappo.py --env mpe2.simple_speaker_listener_v4 --steps 200000 --out runs/demo

Every network is sized from the env's specs. The output folder gets `curve.png`, `weights.pt`,
`specs.json` and `result.json`.
"""

import argparse
import json
import math
import sys
import time
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import nn

import marlspec as ms

ENGINES = {"serial": "SerialEnv", "parallel": "ParallelEnv", "ray": "RayEnv"}
BATCH_STEPS, EPOCHS, MINIBATCHES = 1000, 4, 2
LEARNING_RATE, MAX_GRAD_NORM, CLIP = 3e-3, 0.5, 0.2
GAMMA, LAMBDA, REWARD_SCALE = 0.95, 0.9, 0.1
ENTROPY_BONUS, VARIETY_BONUS, CLARITY_BONUS = 0.01, 0.6, 0.2
# Evaluation episode i has seed i, and training seeds start here.
FIRST_TRAINING_SEED = 1_000_000


def make_envs(name, engine, count):
    envs = getattr(ms, ENGINES[engine])(count, partial(ms.from_pettingzoo, name))
    return ms.TransformedEnv(envs, ms.Compose(ms.StepCounter(), ms.RewardSum()))


def following(envs, td):
    """The input of the step after `td`, with the finished envs restarted."""
    td = envs.step_mdp(td)
    return envs.reset(td.set("_reset", td["done"])) if td["done"].any() else td


def mlp(inputs, outputs, gain):
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, scale in zip(layers, [math.sqrt(2), math.sqrt(2), gain]):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


class Standardiser(nn.Module):
    """Scales each number by its running mean and variance, counting only real values."""

    def __init__(self, shape):
        super().__init__()
        self.register_buffer("count", torch.full(shape, 1e-4))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, x):
        return ((x - self.mean) / (self.variance + 1e-8).sqrt()).clamp(-10, 10)

    def observe(self, x, real=True):
        weight = torch.ones_like(x) * real
        total = self.count + weight.sum(0)
        mean = self.mean + (weight * (x - self.mean)).sum(0) / total
        old = self.count * (self.variance + (self.mean - mean) ** 2)
        self.variance = (old + (weight * (x - mean) ** 2).sum(0)) / total
        self.mean, self.count = mean, total


class Model(nn.Module):
    """The actors, and a critic that sees every agent's observation and the time."""

    def __init__(self, team, shared):
        super().__init__()
        self.flat = ms.Flat(team.select("observation"))
        self.view = ms.ByKind(team)
        self.kinds = dict(zip(self.view.spec.keys(), map(list, team.kinds)))
        self.actions = {kind: team[members[0]]["action"] for kind, members in self.kinds.items()}
        self.widths = {kind: int(self.flat.mask[m[0]].sum()) for kind, m in self.kinds.items()}
        self.sizes = {kind: ms.num_params(spec) for kind, spec in self.actions.items()}
        agents, width = self.flat.spec.shape
        self.scale, self.scale_time = Standardiser((agents, width)), Standardiser((1,))
        self.shared = shared
        if shared:
            self.actor = mlp(width + agents, max(self.sizes.values()), 0.01)
        else:
            self.actor = nn.ModuleDict(
                {kind: mlp(self.widths[kind], self.sizes[kind], 0.01) for kind in self.kinds}
            )
        self.critic = mlp(agents * width + 1, agents, 1.0)

    def features(self, td):
        """The standardised observations, of shape (..., agents, width)."""
        observed = td["agents", "observed"].unsqueeze(-1)
        return self.scale(self.flat(td["agents"]).float()) * observed

    def heads(self, features, dense):
        """A distribution for each kind, over the actions that `dense` allows."""
        if self.shared:
            who = torch.eye(features.shape[-2]).expand(*features.shape[:-1], -1)
            padded = self.actor(torch.cat([features, who], -1))
        heads = {}
        for kind, members in self.kinds.items():
            if self.shared:
                params = padded[..., members, : self.sizes[kind]]
            else:
                params = self.actor[kind](features[..., members, : self.widths[kind]])
            heads[kind] = ms.distribution(
                self.actions[kind], params, dense[kind].get("action_mask")
            )
        return heads

    def values(self, features, step):
        return self.critic(torch.cat([features.flatten(-2), self.scale_time(step.float())], -1))

    @torch.no_grad()
    def act(self, td, greedy=False):
        heads = self.heads(self.features(td), self.view(td["agents"]))
        dense = {kind: {"action": h.mode if greedy else h.sample()} for kind, h in heads.items()}
        td["agents"].update(self.view.inverse(dense))
        return td


def advantages(rewards, values, next_values, ended):
    """Generalised advantage estimates, over dims (envs, time, agents)."""
    result, later = torch.zeros_like(values), 0
    for t in reversed(range(values.shape[1])):
        going = ~ended[:, t]
        error = rewards[:, t] + GAMMA * going * next_values[:, t] - values[:, t]
        result[:, t] = later = error + GAMMA * LAMBDA * going * later
    return result


def masked_mean(x, mask, dim=None):
    return (x * mask).sum(dim) / mask.sum(dim).clamp(min=1)


def exploration_bonus(head, spec, acting, speaks):
    """Each agent's entropy; for a speaker, using all its messages and being sure of each.

    A message is worthless until somebody listens, so an entropy bonus would keep it noise.
    """
    entropy = masked_mean(head.entropy(), acting, 0)
    if not isinstance(spec, ms.DiscreteTensorSpec) or not speaks.any():
        return ENTROPY_BONUS * entropy
    probs = head.log_prob(torch.arange(spec.n).reshape(-1, 1, 1)).exp()
    usual = masked_mean(probs, acting.expand_as(probs), 1)
    # Unlike the entropy of `usual`, this keeps its gradient when a message falls out of use.
    variety = (usual + 1e-8).log().mean(0)
    speaking = VARIETY_BONUS * variety - CLARITY_BONUS * entropy
    return torch.where(speaks, speaking, ENTROPY_BONUS * entropy)


def learn(model, optimiser, data, speakers):
    """A few epochs of PPO on a rollout of batch size (envs, time)."""
    after = data["next"]
    with torch.no_grad():
        features = model.features(data)
        values = model.values(features, data["step_count"])
        next_values = model.values(model.features(after), after["step_count"])
        # The critic knows the time, so a time limit ends the return as a termination does.
        ended = after["agents", "done"].squeeze(-1) | after["done"]
        rewards = after["agents", "reward"].squeeze(-1) * REWARD_SCALE
        advantage = advantages(rewards, values, next_values, ended).flatten(0, 1)
        targets = advantage + values.flatten(0, 1)

        features, step = features.flatten(0, 1), data["step_count"].flatten(0, 1)
        acting, present = (data["agents", key].flatten(0, 1) for key in ("mask", "present"))
        advantage = advantage - masked_mean(advantage, acting)
        advantage = advantage / (masked_mean(advantage**2, acting).sqrt() + 1e-8)
        dense = model.view(data["agents"]).flatten(0, 1)
        for kind, head in model.heads(features, dense).items():
            dense[kind, "log_prob"] = head.log_prob(dense[kind, "action"])

    for _ in range(EPOCHS):
        for rows in torch.randperm(len(dense)).chunk(MINIBATCHES):
            batch = dense[rows]
            errors = model.values(features[rows], step[rows]) - targets[rows]
            loss = masked_mean(errors**2, present[rows])
            for kind, head in model.heads(features[rows], batch).items():
                members = model.kinds[kind]
                acts, gain = acting[rows][:, members], advantage[rows][:, members]
                change = head.log_prob(batch[kind, "action"]) - batch[kind, "log_prob"]
                # An idle agent's action is ignored, so its ratio must not count, or overflow.
                ratio = (change * acts).clamp(max=20).exp()
                surrogate = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
                bonus = exploration_bonus(head, model.actions[kind], acts, speakers[members])
                loss = loss - masked_mean(surrogate, acts) - bonus.mean()
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
            optimiser.step()

    observed = data["agents", "observed"].flatten(0, 1).unsqueeze(-1)
    model.scale.observe(model.flat(data["agents"]).float().flatten(0, 1), observed)
    model.scale_time.observe(step.float())


def train(model, envs, speakers, args, progress):
    """Returns the steps taken, and the curve: (steps so far, mean return of finished episodes)."""
    optimiser = torch.optim.Adam(model.parameters(), LEARNING_RATE, eps=1e-5)
    task = progress.add_task("training", total=args.steps)
    td = envs.reset(seed=FIRST_TRAINING_SEED + args.seed * args.envs)
    steps, curve = 0, []
    while steps < args.steps:
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - steps / args.steps)
        horizon = math.ceil(min(BATCH_STEPS, args.steps - steps) / args.envs)
        data = envs.rollout(
            horizon, model.act, break_when_any_done=False, auto_reset=False, tensordict=td
        )
        td = following(envs, data[:, -1])
        learn(model, optimiser, data, speakers)
        steps += data.numel()
        returns = data["next", "agents", "episode_reward"][data["next", "done"].squeeze(-1)]
        if len(returns):
            curve.append((steps, returns.mean().item()))
            progress.update(task, description=f"training, return {curve[-1][1]:.1f}")
        progress.update(task, completed=steps)
    return steps, curve


def evaluate(model, envs, episodes, scramble):
    """An agent's mean return in greedy play. With `scramble`, the first agent acts at random."""
    (count,), returns = envs.batch_size, []
    for first in range(0, episodes, count):
        td = envs.reset(seed=first)
        total, playing = torch.zeros(count), torch.ones(count, dtype=torch.bool)
        while playing.any():
            td = model.act(td, greedy=True)
            if scramble:
                dense = model.view(td["agents"].select("action")).clone()
                random = model.view(envs.rand_action(td.clone())["agents"])
                dense["kind_0", "action"][:, 0] = random["kind_0", "action"][:, 0]
                td["agents"].update(model.view.inverse(dense))
            td = envs.step(td)
            total += playing * td["next", "agents", "reward"].mean((1, 2))
            playing &= ~td["next", "done"].squeeze(-1)
            td = following(envs, td)
        returns.append(total)
    return torch.cat(returns)[:episodes].mean().item()


def plot(result, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([x for x, _ in result["curve"]], [y for _, y in result["curve"]], label="training")
    axes.axhline(result["return"], color="C2", label="greedy, at the end")
    axes.axhline(result["return_scrambled"], color="C3", ls="--", label="first agent scrambled")
    axes.set(xlabel="env steps", ylabel="mean episode return of an agent")
    axes.set_title(result["env"], parse_math=False)
    axes.legend()
    figure.savefig(path, dpi=120)


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--env", default="mpe2.simple_speaker_listener_v4", help="as from_pettingzoo takes it")
    add("--steps", type=int, default=200_000, help="env steps to train for")
    add("--seed", type=int, default=0, help="of the networks, the actions and the envs")
    add("--out", type=Path, default=Path("runs/mappo"), help="folder for the results")
    add("--engine", choices=ENGINES, default="serial", help="where the envs run")
    add("--envs", type=int, default=20, help="envs to collect from")
    add("--episodes", type=int, default=200, help="episodes of each evaluation")
    add("--shared", action="store_true", help="one padded actor for all agents, not one per kind")
    add("--speakers", default="speaker", help="agents whose id starts so get the speaker's bonus")
    args = parser.parse_args()
    if min(args.steps, args.envs, args.episodes) < 1 or args.seed < 0:
        parser.error("--steps, --envs and --episodes must be at least 1, and --seed at least 0")
    return args


def main():
    args = parse_args()
    sys.path.append(str(Path.cwd()))  # For an env of one's own, as the command line does.
    args.out.mkdir(parents=True, exist_ok=True)
    # The networks are too small for more threads to help.
    torch.set_num_threads(1)
    started = time.perf_counter()
    with make_envs(args.env, args.engine, args.envs) as envs, Progress() as progress:
        # Seeded once the envs exist, so that every engine gives the same run.
        torch.manual_seed(args.seed)
        model = Model(envs.agent_spec(), args.shared)
        speakers = torch.tensor([str(id).startswith(args.speakers) for id in envs.groups["agents"]])
        steps, curve = train(model, envs, speakers, args, progress)
        torch.save(model.state_dict(), args.out / "weights.pt")
        (args.out / "specs.json").write_text(envs.agent_spec().to_json(), encoding="utf-8")

        result = {**vars(args), "out": str(args.out), "steps": steps}
        evaluations = {"return": False, "return_scrambled": True}
        for name, scramble in progress.track(evaluations.items(), description="evaluating"):
            result[name] = evaluate(model, envs, args.episodes, scramble)
    result.update(
        seconds=time.perf_counter() - started, cpu_seconds=time.process_time(), curve=curve
    )
    (args.out / "result.json").write_text(json.dumps(result, indent=1), encoding="utf-8")
    plot(result, args.out / "curve.png")
    print(f"return {result['return']:.2f}, scrambled {result['return_scrambled']:.2f}: {args.out}")


if __name__ == "__main__":
    main()
