"""MAPPO for any PettingZoo Parallel env or VMAS scenario with vector observations.

    python examples/mappo.py --env mpe2.simple_speaker_listener_v4 --steps 200000 --out runs/demo
    python examples/mappo.py --from vmas --env navigation --envs 200 --out runs/navigation

Every network is sized from the env's specs, however unlike its agents. The output folder gets
`curve.png`, `weights.pt`, `specs.json`, `result.json`, and `checkpoint.pt` for `--resume`.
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
BATCH_STEPS, MIN_HORIZON, EPOCHS, MINIBATCH = 1000, 25, 4, 500
LEARNING_RATE, MAX_GRAD_NORM, CLIP = 3e-3, 0.5, 0.2
GAMMA, LAMBDA, REWARD_SCALE = 0.95, 0.9, 0.1
ENTROPY_BONUS, VARIETY_BONUS, CLARITY_BONUS = 0.01, 2.0, 0.8
# Evaluation seeds start at 0, and training seeds start here.
FIRST_TRAINING_SEED = 1_000_000


def mlp(inputs, outputs, gain):
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, scale in zip(layers, [math.sqrt(2), math.sqrt(2), gain]):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


class Model(nn.Module):
    """An actor for each kind, or one for all, and a critic that sees every agent's observation."""

    def __init__(self, team, shared):
        super().__init__()
        self.view, self.central = ms.ByKind(team), ms.Flat(team.select("observation"))
        keys = ["agent_index", "observation"] if shared else ["observation"]
        self.flats, sizes = {}, {}
        for kind, spec in self.view.specs.items():
            self.flats[kind] = ms.Flat(ms.CompositeSpec({key: spec[key] for key in keys}))
            sizes[kind] = (*self.flats[kind].spec.shape, ms.num_params(spec["action"]))
        self.actors = nn.ModuleDict({kind: mlp(*size, 0.01) for kind, size in sizes.items()})
        if shared:
            self.actors.update(dict.fromkeys(sizes, mlp(*map(max, zip(*sizes.values())), 0.01)))
        self.critic = mlp(self.central.spec.shape.numel(), len(team), 1.0)
        self.statistics = {}  # Of the observations; saved with the weights, as extra state.

    def get_extra_state(self):
        return self.statistics

    def set_extra_state(self, state):
        self.statistics = state

    def wrap(self, env):
        """`env`, with its observations as they were at the end of training."""
        frozen = ms.Normalize(frozen=True)
        env = ms.TransformedEnv(env, ms.Compose(ms.AgentIndex(), frozen))
        frozen.load_state_dict(self.statistics)
        return env

    def head(self, kind, rows):
        actor, seen = self.actors[kind], self.flats[kind](rows).float()
        params = actor(nn.functional.pad(seen, (0, actor[0].in_features - seen.shape[-1])))
        action, mask = self.view.specs[kind]["action"], rows.get("action_mask")
        return ms.distribution(action, params[..., : ms.num_params(action)], mask)

    @torch.no_grad()
    def act(self, kind, rows, greedy):
        head = self.head(kind, rows)
        if greedy:
            return head.mode
        # Kept now, since with --prefetch the actor changes before it learns from this step.
        action = head.sample()
        return {"action": action, "log_prob": head.log_prob(action)}

    def policies(self, greedy):
        return {kind: partial(self.act, kind, greedy=greedy) for kind in self.actors}


def masked_mean(x, mask):
    """A mean for each agent, over the steps that count."""
    return (x * mask).sum(0) / mask.sum(0).clamp(min=1)


def exploration_bonus(head, spec, valid, speaks):
    """Each agent's entropy; for a speaker, using all its messages and being sure of each.

    A message is worthless until somebody listens, so an entropy bonus would keep it noise.
    """
    entropy = masked_mean(head.entropy(), valid)
    if not isinstance(spec, ms.DiscreteTensorSpec):
        return ENTROPY_BONUS * entropy
    # Unlike the entropy of the mean policy, this keeps its gradient when a message is out of use.
    variety = (masked_mean(head.probs, valid.unsqueeze(-1)) + 1e-8).log().mean(-1)
    speaking = VARIETY_BONUS * variety - CLARITY_BONUS * entropy
    return torch.where(speaks, speaking, ENTROPY_BONUS * entropy)


def learn(model, optimiser, data, speakers):
    """A few epochs of PPO on a rollout of batch size (envs, time)."""
    with torch.no_grad():
        seen = model.central(data["agents"]).flatten(2).float()
        after = model.central(data["next", "agents"]).flatten(2).float()
        values, next_values = model.critic(seen), model.critic(after)
        advantage, target, valid = ms.gae(data, values, next_values, gamma=GAMMA, lmbda=LAMBDA)
        advantage = (advantage - advantage[valid].mean()) / (advantage[valid].std(False) + 1e-8)
        data["agents"].update({"gain": advantage, "valid": valid})
        kinds, seen = model.view(data["agents"]).flatten(0, 1), seen.flatten(0, 1)
        target, valid = target.flatten(0, 1), valid.flatten(0, 1)

    for _ in range(EPOCHS):
        for steps in torch.randperm(len(seen)).chunk(math.ceil(len(seen) / MINIBATCH)):
            errors = model.critic(seen[steps]) - target[steps]
            loss = masked_mean(errors**2, valid[steps]).mean()
            for kind, rows in kinds[steps].items():
                head, gain, counts = model.head(kind, rows), rows["gain"], rows["valid"]
                # An idle agent's action is ignored, so its ratio must not count, or overflow.
                change = (head.log_prob(rows["action"]) - rows["log_prob"]) * counts
                ratio = change.clamp(max=20).exp()
                surrogate = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
                speaks = speakers[list(model.view.members[kind])]
                bonus = exploration_bonus(head, model.view.specs[kind]["action"], counts, speaks)
                loss = loss - (masked_mean(surrogate, counts) + bonus).mean()
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
            optimiser.step()


def train(model, envs, args, progress):
    """Returns the steps taken, and the curve: (steps so far, mean return of finished episodes)."""
    optimiser = torch.optim.Adam(model.parameters(), LEARNING_RATE, eps=1e-5)
    speakers = torch.tensor([str(id).startswith(args.speakers) for id in envs.groups["agents"]])
    parts, path = {"model": model, "optimiser": optimiser, "envs": envs}, args.out / "checkpoint.pt"
    steps, curve = 0, []
    envs.set_seed(FIRST_TRAINING_SEED + args.seed * args.envs)
    if args.resume:
        saved = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["random"])
        steps, curve = saved["steps"], saved["curve"]

    task = progress.add_task("training", total=args.steps, completed=steps)
    horizon = max(MIN_HORIZON, math.ceil(min(BATCH_STEPS, args.steps) / args.envs))
    policy = ms.TeamPolicy(envs, model.policies(greedy=False))
    batches = envs.batches(horizon, policy, in_workers=args.in_workers, prefetch=args.prefetch)
    while steps < args.steps:
        data = next(batches)[:, : math.ceil((args.steps - steps) / args.envs)]
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - steps / args.steps)
        learn(model, optimiser, data, speakers)
        steps += data.numel()
        if len(returns := torch.cat(ms.episode_returns(data))):
            curve.append((steps, returns.mean().item()))
            progress.update(task, description=f"training, return {curve[-1][1]:.1f}")
        progress.update(task, completed=steps)
        saved = {name: part.state_dict() for name, part in parts.items()}
        saved.update(random=torch.get_rng_state(), steps=steps, curve=curve)
        # Renamed into place, so that an interruption leaves a whole checkpoint.
        torch.save(saved, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
    return steps, curve


def evaluate(envs, policies, episodes):
    """An agent's mean return, in the same episodes each time."""
    envs.set_seed(0)
    games = envs.episodes(episodes, ms.TeamPolicy(envs, policies))
    return games["next", "agents", "reward"].sum(1).mean().item()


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
    add("--from", choices=["pettingzoo", "vmas"], default="pettingzoo", help="the simulator")
    add("--env", default="mpe2.simple_speaker_listener_v4", help="as the adapter takes it")
    add("--steps", type=int, default=200_000, help="env steps to train for, in all")
    add("--seed", type=int, default=0, help="of the networks, the actions and the envs")
    add("--out", type=Path, default=Path("runs/mappo"), help="folder for the results")
    add("--engine", choices=ENGINES, default="serial", help="where PettingZoo envs run")
    add("--in-workers", action="store_true", help="run the policy where the envs run")
    add("--prefetch", action="store_true", help="collect the next batch during each update")
    add("--envs", type=int, default=20, help="envs to collect from")
    add("--episodes", type=int, default=200, help="episodes of each evaluation")
    add("--shared", action="store_true", help="one padded actor for all agents, not one per kind")
    add("--speakers", default="speaker", help="agents whose id starts so get the speaker's bonus")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    args = parser.parse_args()
    if min(args.steps, args.envs, args.episodes) < 1 or args.seed < 0:
        parser.error("--steps, --envs and --episodes must be at least 1, and --seed at least 0")
    if args.resume and not (args.out / "checkpoint.pt").exists():
        parser.error(f"--resume found no checkpoint.pt in {args.out}")
    if vars(args)["from"] == "vmas" and args.engine != "serial":
        parser.error("VMAS runs all its envs in this process, so it takes no --engine")
    return args


def main():
    args = parse_args()
    sys.path.append(str(Path.cwd()))  # For an env of one's own, as the command line does.
    args.out.mkdir(parents=True, exist_ok=True)
    # The networks are too small for more threads to help.
    torch.set_num_threads(1)
    started = time.perf_counter()
    if vars(args)["from"] == "vmas":
        vector = ms.from_vmas(args.env, args.envs, max_steps=100)
    else:
        vector = getattr(ms, ENGINES[args.engine])(args.envs, partial(ms.from_pettingzoo, args.env))
    with vector, Progress() as progress:
        normalize, scale = ms.Normalize(), ms.Apply(lambda reward: reward * REWARD_SCALE, "reward")
        transforms = ms.Compose(ms.AgentIndex(), normalize, ms.RewardSum(), scale)
        envs = ms.TransformedEnv(vector, transforms)
        # Seeded once the envs exist, so that every engine gives the same run.
        torch.manual_seed(args.seed)
        model = Model(envs.agent_spec(), args.shared)
        steps, curve = train(model, envs, args, progress)
        model.statistics = normalize.state_dict()
        torch.save(model.state_dict(), args.out / "weights.pt")
        (args.out / "specs.json").write_text(envs.agent_spec().to_json(), encoding="utf-8")

        envs, greedy = model.wrap(vector), model.policies(greedy=True)
        teams = {"return": greedy, "return_scrambled": {**greedy, envs.groups["agents"][0]: None}}
        result = {**vars(args), "out": str(args.out), "steps": steps}
        for name, policies in progress.track(teams.items(), description="evaluating"):
            result[name] = evaluate(envs, policies, args.episodes)
    result.update(
        seconds=time.perf_counter() - started, cpu_seconds=time.process_time(), curve=curve
    )
    (args.out / "result.json").write_text(json.dumps(result, indent=1), encoding="utf-8")
    plot(result, args.out / "curve.png")
    print(f"return {result['return']:.2f}, scrambled {result['return_scrambled']:.2f}: {args.out}")


if __name__ == "__main__":
    main()
