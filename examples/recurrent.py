"""Recurrent PPO for unlike agents, on a task that can't be solved without memory.

    python examples/recurrent.py --seed 0
    python examples/recurrent.py --seed 0 --no-memory

While collecting, `TensorDictPrimer` carries each agent's hidden state from step to step, and zeroes
it for each new life. For learning, `chunks` cuts a batch into short sequences. Each is replayed
from its first stored state, and `InitTracker` marks where in it the memory has to be zeroed again.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import nn

import marlspec as ms

SPEAKER_LISTENER = "mpe2.simple_speaker_listener_v4"
WIDTHS = {"waiter": 32, "archer": 16, "speaker_0": 8, "listener_0": 32}
ENVS, HORIZON, CHUNK, EPOCHS, MINIBATCHES = 32, 32, 16, 4, 2
LEARNING_RATE, MAX_GRAD_NORM, CLIP = 5e-3, 0.5, 0.2
GAMMA, LAMBDA = 0.9, 0.5


class Errands(ParallelEnv):
    """Each agent sees its order in the first step only, and must carry it out when its bell rings.

    That is 2 to 8 steps later, and then the agent leaves. The waiter gets 1 for the right one of
    four dishes. The archer gets 1, less the distance from its aim to the target. Without memory,
    the best that they can expect is 0.25 and 0.5.
    """

    def __init__(self):
        self.metadata, self.possible_agents = {}, ["waiter", "archer"]
        self.sees = {"waiter": spaces.Box(0, 1, (5,)), "archer": spaces.Box(-1, 1, (2,))}
        self.does = {"waiter": spaces.Discrete(4), "archer": spaces.Box(-1, 1, (1,))}
        self.random = np.random.default_rng()

    def observation_space(self, agent):
        return self.sees[agent]

    def action_space(self, agent):
        return self.does[agent]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.dish, self.target = self.random.integers(4), self.random.uniform(-1, 1)
        self.bells = {agent: self.random.integers(2, 9) for agent in self.agents}
        orders = {"waiter": np.eye(5)[self.dish], "archer": [self.target, 0]}
        return {agent: np.float32(orders[agent]) for agent in self.agents}, {}

    def step(self, actions):
        done = {agent: self.time == self.bells[agent] for agent in actions}
        rewards = {a: self.pay(a, actions[a]) if done[a] else 0.0 for a in actions}
        self.agents, self.time = [agent for agent in actions if not done[agent]], self.time + 1
        seen = {agent: np.zeros(self.sees[agent].shape, np.float32) for agent in actions}
        for agent in actions:
            seen[agent][-1] = self.time == self.bells[agent]
        return seen, rewards, done, dict.fromkeys(done, False), {}

    def pay(self, agent, action):
        return float(action == self.dish if agent == "waiter" else 1 - abs(action[0] - self.target))


class Actor(nn.Module):
    """A GRU and a policy head, sized from an agent's spec."""

    def __init__(self, spec, memory=True):
        super().__init__()
        (inputs,), (width,) = spec["observation"].shape, spec["hidden"].shape
        self.action, self.memory = spec["action"], memory
        self.cell = nn.GRUCell(inputs, width)
        self.head = nn.Linear(width, ms.num_params(self.action))

    def think(self, observation, hidden):
        return self.cell(observation, hidden if self.memory else torch.zeros_like(hidden))

    @torch.no_grad()
    def forward(self, rows, greedy=False):
        """One step for the agents who move. The primer passes on what is written under "next"."""
        hidden = self.think(rows["observation"], rows["hidden"])
        head = ms.distribution(self.action, self.head(hidden))
        action = head.mode if greedy else head.sample()
        return {"action": action, "log_prob": head.log_prob(action), ("next", "hidden"): hidden}

    def log_probs(self, steps):
        """Those of an agent's actions, with gradients, in steps of batch size (chunks, time)."""
        never = torch.zeros(*steps.shape, 1, dtype=torch.bool)
        starts, moves = steps.get("is_init", never), steps.get("mask", ~never).view_as(never)
        observations, hidden, states = steps["observation"], steps["hidden"][..., 0, :], []
        for t in range(steps.shape[-1]):
            hidden = hidden.masked_fill(starts[..., t, :], 0)
            # As in the rollout, a memory changes only in its owner's moves.
            hidden = self.think(observations[..., t, :], hidden).where(moves[..., t, :], hidden)
            states.append(hidden)
        head = ms.distribution(self.action, self.head(torch.stack(states, -2)))
        return head.log_prob(steps["action"])


class Critic(nn.Module):
    """Judges a step by what the agent sees and by its stored memory, so it needs no replay."""

    def __init__(self, spec):
        super().__init__()
        inputs = spec["observation"].shape[0] + spec["hidden"].shape[0]
        self.net = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, steps):
        return self.net(torch.cat([steps["observation"], steps["hidden"]], -1)).squeeze(-1)


def make_env(task=SPEAKER_LISTENER, envs=None):
    """One env of a task, or a vector of `envs`. Each agent has a memory of its own width."""
    make = partial(ms.from_pettingzoo, task)
    env = make() if envs is None else ms.SerialEnv(envs, make)
    memories = [
        ms.CompositeSpec(hidden=ms.UnboundedContinuousTensorSpec(WIDTHS.get(agent, 32)))
        for agent in env.groups["agents"]
    ]
    primer = ms.TensorDictPrimer(agents=torch.stack(memories))
    return ms.TransformedEnv(env, ms.Compose(ms.InitTracker(), primer))


@torch.no_grad()
def with_advantages(env, critics, batch):
    """The agents' part of a batch, with what PPO needs. It is done before time is cut up."""

    def values(data):
        return torch.stack([critics[a](steps) for a, steps in env.by_agent(data).items()], -1)

    advantage, target, valid = ms.gae(
        batch, values(batch), values(batch["next"]), gamma=GAMMA, lmbda=LAMBDA
    )
    gain = (advantage - advantage[valid].mean()) / advantage[valid].std()
    batch["agents"].update({"gain": gain, "target": target, "valid": valid})
    return batch.select("agents")


def loss_of(actor, critic, steps):
    """PPO's loss for one agent. "valid" is false where it is absent, and in a chunk's padding."""
    valid = steps["valid"]
    ratio, gain = (actor.log_probs(steps) - steps["log_prob"])[valid].exp(), steps["gain"][valid]
    surrogate = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
    errors = (critic(steps) - steps["target"])[valid]
    return (errors.square() - surrogate).sum() / valid.sum().clamp(min=1)


def train(env, episodes, memory=True):
    """An actor for each agent, trained until at least `episodes` episodes have ended."""
    specs = dict(zip(env.groups["agents"], env.agent_spec().unbind(0)))
    actors = {agent: Actor(spec, memory) for agent, spec in specs.items()}
    critics = {agent: Critic(spec) for agent, spec in specs.items()}
    nets = nn.ModuleList([*actors.values(), *critics.values()])
    optimiser, ended = torch.optim.Adam(nets.parameters(), LEARNING_RATE), 0
    for batch in env.batches(HORIZON, ms.TeamPolicy(env, actors)):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - ended / episodes)
        chunks = ms.chunks(with_advantages(env, critics, batch), CHUNK)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(chunks)).chunk(MINIBATCHES):
                agents = env.by_agent(chunks[rows])
                loss = sum(loss_of(actors[a], critics[a], steps) for a, steps in agents.items())
                optimiser.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(nets.parameters(), MAX_GRAD_NORM)
                optimiser.step()
        ended += int(batch["next", "done"].sum())
        if ended >= episodes:
            break
    return actors


def evaluate(env, actors, episodes):
    """Each agent's mean return in greedy play. The padding after a short episode pays 0."""
    policy = ms.TeamPolicy(env, {a: partial(actor, greedy=True) for a, actor in actors.items()})
    agents = env.by_agent(env.episodes(episodes, policy)["next"])
    return {agent: steps["reward"].sum().item() / episodes for agent, steps in agents.items()}


def main(episodes, task=SPEAKER_LISTENER, seed=0, memory=True):
    """Trains, prints the returns, and gives one episode of the trained team."""
    torch.manual_seed(seed)
    with make_env(task, ENVS) as env:
        env.set_seed(seed * ENVS)
        actors = train(env, episodes, memory)
        for agent, mean in evaluate(env, actors, min(episodes, 2000)).items():
            print(f"{agent}: return {mean:.3f}")
    with make_env(task) as env:
        env.set_seed(seed)
        return env.rollout(1000, ms.TeamPolicy(env, actors))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--episodes", type=int, default=6000, help="episodes to train for, rounded up to a batch")
    add("--seed", type=int, default=0, help="of the networks, the actions and the envs")
    add("--no-memory", action="store_true", help="zero the hidden state before each step")
    add("--env", help=f"a PettingZoo env to play in place of Errands, such as {SPEAKER_LISTENER}")
    args = parser.parse_args()
    torch.set_num_threads(1)
    main(max(args.episodes, 1), args.env or Errands, args.seed, not args.no_memory)
    print(f"{time.process_time():.0f} s of CPU time")
