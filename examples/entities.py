"""PPO with attention over lists of entities, for two kinds of agents.

    python examples/entities.py --seed 0
    python examples/entities.py --seed 0 --task zombies

An observation is a list of any length, so a batch of them is a `Ragged`. Layers for one entity run
on its `values()`, and attention on `padded()`. An agent that picks an entity gives `distribution` a
score for each. No weight depends on a list's length, so the networks also play on longer lists.
"""

import argparse
import time
from functools import partial

import numpy as np
import pettingzoo
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn

import marlspec as ms

ENVS, HORIZON, EPOCHS, MINIBATCHES = 16, 32, 3, 4
LEARNING_RATE, MAX_GRAD_NORM, CLIP = 3e-3, 0.5, 0.2
LAMBDA, ENTROPY_BONUS = 0.9, 0.01
WIDTH, HEADS = 32, 4
# The herd is new in each step, so an action there has no later effect.
GAMMA = {"herd": 0.0, "zombies": 0.95}
STEPS = {"herd": 20_000, "zombies": 60_000}
EPISODES = {"herd": 192, "zombies": 48}
PICKERS = {"vet"}
SHORT, LONG = 12, 100
COMPASS = np.float32([[1, 0], [0, 1], [-1, 0], [0, -1]])
TEST_SEED = 1_000_000


class Herd(pettingzoo.ParallelEnv):
    """In each of 10 steps there is a new herd of up to `most` animals, or none. One of them leads.

    An animal is `(leads, x, y, heading x, heading y)`. The vet picks one, and earns how far back it
    is along the leader's heading. The dog sees no headings. It runs in one of four directions, and
    earns how far the leader is that way. Picking a random animal or direction earns 0 on average.
    """

    def __init__(self, most=SHORT):
        self.metadata, self.possible_agents = {}, ["vet", "dog"]
        self.sees = {
            agent: spaces.Sequence(spaces.Box(-1, 1, (width,)), stack=True)
            for agent, width in {"vet": 5, "dog": 3}.items()
        }
        self.does = {"vet": spaces.Discrete(LONG), "dog": spaces.Discrete(len(COMPASS))}
        self.least = 0 if most == SHORT else most
        self.most, self.random = most, np.random.default_rng()

    def observation_space(self, agent):
        return self.sees[agent]

    def action_space(self, agent):
        return self.does[agent]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), {}

    def step(self, actions):
        rewards = dict.fromkeys(actions, 0.0)
        for agent, action in actions.items():
            if action < len(pay := payoffs(agent, self.seen[agent])):
                rewards[agent] = float(pay[action])
        self.time += 1
        over = dict.fromkeys(actions, self.time == 10)
        self.agents = [agent for agent in actions if not over[agent]]
        return self.observe(), rewards, over, dict.fromkeys(over, False), {}

    def observe(self):
        count = self.random.integers(self.least, self.most + 1)
        leads = self.random.permutation(count) == 0
        places = self.random.uniform(-1, 1, (count, 2))
        angles = self.random.uniform(0, 2 * np.pi, count)
        herd = np.float32(np.column_stack([leads, places, np.cos(angles), np.sin(angles)]))
        self.seen = {"vet": herd, "dog": herd[:, :3]}
        return self.seen


def payoffs(agent, herd):
    """What each of an agent's options earns. Without a herd, nothing does."""
    if not len(herd):
        return np.zeros(1)
    leader = herd[herd[:, 0].argmax()]
    return -herd[:, 1:3] @ leader[3:5] if agent == "vet" else COMPASS @ leader[1:3]


def scripted(agent, rows):
    """The best action in each row."""
    best = [payoffs(agent, herd.numpy()).argmax() for herd in rows["observation"]]
    return torch.tensor(best, dtype=torch.int64)


def zombies():
    name = "butterfly/knights_archers_zombies-v11"
    return pettingzoo.make("parallel", name, obs_method="vector-sequence")


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, outputs))


class Attention(nn.Module):
    """One vector for each list. Each head scores the items, and takes their weighted mean."""

    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(WIDTH, HEADS)

    def forward(self, lists):
        items, real = lists.padded()
        # With -inf an empty list would give NaN. This way it gives its padding, which is 0.
        weights = self.scores(items).masked_fill(~real[..., None], -1e9).softmax(1)
        return (weights[..., None] * items.unflatten(-1, (HEADS, -1))).sum(1).flatten(1)


class Network(nn.Module):
    """A kind's actor and critic. It reads each entity twice: alone, then in view of the others."""

    def __init__(self, spec, picks):
        super().__init__()
        self.action, self.picks = spec["action"], picks
        self.alone, self.in_view = mlp(spec["observation"].shape[-1], WIDTH), mlp(WIDTH, WIDTH)
        self.first, self.second, self.gate = Attention(), Attention(), nn.Linear(WIDTH, WIDTH)
        self.actor = nn.Linear(WIDTH, 1 if picks else ms.num_params(self.action))
        self.critic = mlp(WIDTH, 1)

    def forward(self, rows):
        """The distribution of the action, and the value, for each row's list."""
        seen = rows["observation"]
        items = self.alone(seen.values().float())
        context = self.first(seen.with_values(items))
        gates = self.gate(context).repeat_interleave(seen.lengths(), 0)
        items = self.in_view(items * (1 + gates))
        summary = context + self.second(seen.with_values(items))
        params = seen.with_values(self.actor(items)) if self.picks else self.actor(summary)
        return ms.distribution(self.action, params), self.critic(summary).squeeze(-1)

    @torch.no_grad()
    def explore(self, rows):
        head, value = self(rows)
        action = head.sample()
        return {"action": action, "log_prob": head.log_prob(action), "value": value}

    @torch.no_grad()
    def best(self, rows):
        return self(rows)[0].mode


@torch.no_grad()
def moves_of(networks, view, batch, gamma):
    """Each kind's moves in a batch, as flat rows with what PPO needs."""
    next_values = {}
    for kind, rows in view(batch["next", "agents"]).items():
        _, values = networks[kind](rows.reshape(-1))
        next_values[kind] = TensorDict(value=values.view(rows.shape), batch_size=rows.shape)
    agents = batch["agents"]
    advantage, target, valid = ms.gae(
        batch, agents["value"], view.inverse(next_values)["value"], gamma=gamma, lmbda=LAMBDA
    )
    gain = (advantage - advantage[valid].mean()) / advantage[valid].std()
    agents.update({"gain": gain, "target": target, "valid": valid})
    return {kind: rows[rows["valid"]] for kind, rows in view(agents).items()}


def learn(network, optimiser, moves):
    """A few epochs of PPO. Taking a minibatch copies no entity until the network asks for them."""
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(moves)).chunk(MINIBATCHES):
            batch = moves[rows]
            head, value = network(batch)
            ratio, gain = (head.log_prob(batch["action"]) - batch["log_prob"]).exp(), batch["gain"]
            surrogate = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
            loss = (value - batch["target"]) ** 2 - surrogate - ENTROPY_BONUS * head.entropy()
            optimiser.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), MAX_GRAD_NORM)
            optimiser.step()


def make_envs(task):
    return ms.SerialEnv(ENVS, lambda: ms.from_pettingzoo(task(), kinds="name"))


def train(envs, steps, gamma):
    """A network for each kind, trained for at least `steps` env steps."""
    view = ms.ByKind(envs)
    networks = {kind: Network(spec, kind in PICKERS) for kind, spec in view.specs.items()}
    optimisers = {kind: torch.optim.Adam(own.parameters()) for kind, own in networks.items()}
    policy, taken = ms.TeamPolicy(envs, {kind: own.explore for kind, own in networks.items()}), 0
    for batch in envs.batches(HORIZON, policy):
        for kind, moves in moves_of(networks, view, batch, gamma).items():
            optimisers[kind].param_groups[0]["lr"] = LEARNING_RATE * (1 - taken / steps)
            learn(networks[kind], optimisers[kind], moves)
        taken += batch.numel()
        if taken >= steps:
            break
    return networks


def evaluate(envs, policies, episodes):
    """Each kind's return in each episode, summed over its agents. The seeds are not training's."""
    envs.set_seed(TEST_SEED)
    played = envs.episodes(episodes, ms.TeamPolicy(envs, policies))
    kinds = ms.ByKind(envs)(played["next", "agents"])
    return {kind: rows["reward"].flatten(1).sum(1) for kind, rows in kinds.items()}


def report(title, task, players, episodes):
    """Prints each player's mean returns, with their standard errors."""
    with make_envs(task) as envs:
        for name, policies in players.items():
            returns = evaluate(envs, policies, episodes)
            returns["team"] = sum(returns.values())
            shown = [
                f"{kind} {own.mean():.2f} +- {own.std() / episodes**0.5:.2f}"
                for kind, own in returns.items()
            ]
            print(f"{title}, {name}: {', '.join(shown)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--task", choices=list(STEPS), default="herd", help="zombies needs pettingzoo[butterfly]")
    add("--steps", type=int, help=f"env steps to train for; by default {STEPS}")
    add("--episodes", type=int, help=f"episodes of each evaluation; by default {EPISODES}")
    add("--seed", type=int, default=0, help="of the networks, the actions and the training envs")
    args = parser.parse_args()
    steps, episodes = args.steps or STEPS[args.task], args.episodes or EPISODES[args.task]
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    with make_envs(Herd if args.task == "herd" else zombies) as envs:
        envs.set_seed(args.seed * ENVS)
        networks = train(envs, steps, GAMMA[args.task])
    players = {"greedy": {kind: network.best for kind, network in networks.items()}}
    if args.task == "herd":
        players["scripted"] = {kind: partial(scripted, kind) for kind in networks}
        report(f"up to {SHORT} animals", Herd, players, episodes)
        report(f"{LONG} animals", partial(Herd, LONG), players, episodes)
    else:
        players["sampled"] = {kind: network.explore for kind, network in networks.items()}
        players["random"] = dict.fromkeys(networks)
        report("zombies", zombies, players, episodes)
    print(f"{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
