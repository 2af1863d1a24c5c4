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
    """A GRU and a policy head for one kind, sized from the spec of one of its agents."""

    def __init__(self, spec):
        super().__init__()
        (inputs,), (width,) = spec["observation"].shape, spec["hidden"].shape
        self.action = spec["action"]
        self.cell = nn.GRUCell(inputs, width)
        self.head = nn.Linear(width, ms.num_params(self.action))

    def forward(self, observation, hidden):
        hidden = self.cell(observation, hidden)
        return ms.distribution(self.action, self.head(hidden)), hidden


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
    team = env.agent_spec()
    view = ms.ByKind(team)
    actors = nn.ModuleDict(
        {name: Actor(team[kind[0]]) for name, kind in zip(view.spec.keys(), team.kinds)}
    )
    optimiser = torch.optim.Adam(actors.parameters(), 1e-3)

    @torch.no_grad()
    def policy(td):
        actions, memories = {}, {}
        for name, kind in view(td["agents"]).items():
            head, hidden = actors[name](kind["observation"], kind["hidden"])
            actions[name], memories[name] = {"action": head.sample()}, {"hidden": hidden}
        td["agents"].update(view.inverse(actions))
        td["next", "agents"] = view.inverse(memories)
        return td

    for episode in range(episodes):
        rollout = env.rollout(25, policy)
        rewards, loss = view(rollout["next", "agents"].select("reward")), 0
        for name, kind in view(rollout["agents"]).items():
            # The stored states have no gradients, so the memory is replayed from the first one.
            hidden, log_probs = kind["hidden"][0], []
            for step in kind.unbind(0):
                head, hidden = actors[name](step["observation"], hidden)
                log_probs.append(head.log_prob(step["action"]))
            reward = rewards[name, "reward"].squeeze(-1)
            to_go = (reward - reward.mean()).flip(0).cumsum(0).flip(0)
            loss = loss - (torch.stack(log_probs) * to_go).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        print(f"episode {episode}: return {reward.sum():.1f}")

    for agent, steps in zip(env.groups["agents"], rollout["agents"].unbind(-1)):
        print(f"{agent}: hidden states of shape {tuple(steps['hidden'].shape)}")
    env.close()
    return rollout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=5, help="at least 1")
    main(max(parser.parse_args().episodes, 1))
