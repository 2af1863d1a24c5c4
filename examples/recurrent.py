"""A recurrent policy whose agents have memories of different widths.

    python examples/recurrent.py

`TensorDictPrimer` adds each agent's hidden state to the specs, zeroes it at a reset and carries it
from step to step. The policy reads it from the current step and writes the new one under "next".
Training is plain REINFORCE through whole episodes, to show the gradients' path and no more.
"""

import argparse

import torch
from torch import nn

import marlspec as ms

WIDTHS = {"speaker_0": 8, "listener_0": 32}


class Actor(nn.Module):
    """A GRU and a policy head, sized from an agent's spec."""

    def __init__(self, spec):
        super().__init__()
        (inputs,), (width,) = spec["observation"].shape, spec["hidden"].shape
        self.action = spec["action"]
        self.cell = nn.GRUCell(inputs, width)
        self.head = nn.Linear(width, ms.num_params(self.action))

    @torch.no_grad()
    def forward(self, rows):
        hidden = self.cell(rows["observation"], rows["hidden"])
        action = ms.distribution(self.action, self.head(hidden)).sample()
        return {"action": action, ("next", "hidden"): hidden}

    def log_probs(self, steps):
        """The stored states have no gradients, so the memory is replayed from the first one."""
        states = [steps["hidden"][0]]
        for observation in steps["observation"]:
            states.append(self.cell(observation, states[-1]))
        head = ms.distribution(self.action, self.head(torch.stack(states[1:])))
        return head.log_prob(steps["action"])


def make_env():
    env = ms.from_pettingzoo("mpe2.simple_speaker_listener_v4")
    memories = [
        ms.CompositeSpec(hidden=ms.UnboundedContinuousTensorSpec(WIDTHS[agent]))
        for agent in env.groups["agents"]
    ]
    return ms.TransformedEnv(env, ms.TensorDictPrimer(agents=torch.stack(memories)))


def main(episodes):
    torch.manual_seed(0)
    env = make_env()
    env.set_seed(0)
    actors = {agent: Actor(env.agent_spec()[i]) for i, agent in enumerate(env.groups["agents"])}
    policy = ms.TeamPolicy(env, actors)
    optimiser = torch.optim.Adam(policy.parameters(), 1e-3)

    for episode in range(episodes):
        rollout = env.rollout(25, policy)
        before, after, loss = env.by_agent(rollout), env.by_agent(rollout["next"]), 0
        for agent, actor in actors.items():
            reward = after[agent]["reward"].squeeze(-1)
            to_go = (reward - reward.mean()).flip(0).cumsum(0).flip(0)
            loss = loss - (actor.log_probs(before[agent]) * to_go).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        print(f"episode {episode}: return {reward.sum():.1f}")

    for agent, steps in before.items():
        print(f"{agent}: hidden states of shape {tuple(steps['hidden'].shape)}")
    env.close()
    return rollout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=5, help="at least 1")
    main(max(parser.parse_args().episodes, 1))
