"""Lists of entities against padding them by hand: `python -m benchmarks.entities`.

Two kinds of agents each see a list and pick one item of it, by a small network that scores items.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pettingzoo
import torch
from gymnasium import spaces
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import marlspec as ms
from benchmarks.timing import alternate, show_seconds

ENVS, STEPS, EPISODE, MINIBATCHES = 16, 32, 20, 4
SHORT, LONG = 12, 500
TEAM = {"hunter": (3, 4), "medic": (2, 6)}
"""For each kind, its number of agents and the width of an item."""


class Picking(pettingzoo.ParallelEnv):
    """A list has 1 to 12 items, or one time in 100, `longest`. A pick pays its first number."""

    metadata = {"name": "picking"}  # noqa: RUF012

    def __init__(self, longest: int, is_padded: bool) -> None:
        self.longest, self.is_padded, self.rng = longest, is_padded, np.random.default_rng(0)
        self.widths = {
            f"{kind}_{i}": width for kind, (count, width) in TEAM.items() for i in range(count)
        }
        self.possible_agents = list(self.widths)

    def observation_space(self, agent: str) -> spaces.Space:
        item = spaces.Box(0, 1, (self.widths[agent],))
        return spaces.Dict(items=spaces.Sequence(item, stack=True))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(self.longest)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        self.agents, self.time = list(self.widths), 0
        return self._observe(), {}

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        self.time += 1
        rewards = {agent: float(self.lists[agent][pick, 0]) for agent, pick in actions.items()}
        is_over = self.time == EPISODE
        if is_over:
            self.agents = []
        flags = dict.fromkeys(rewards, False), dict.fromkeys(rewards, is_over)
        return self._observe(), rewards, *flags, {}

    def _observe(self) -> dict[str, Any]:
        self.lists, seen = {}, {}
        for agent, width in self.widths.items():
            is_long = self.rng.random() < 0.01
            length = self.longest if is_long else self.rng.integers(1, SHORT + 1)
            items = self.lists[agent] = self.rng.random((length, width), np.float32)
            seen[agent] = self._padded(items) if self.is_padded else {"items": items}
        return seen

    def _padded(self, items: np.ndarray) -> dict[str, np.ndarray]:
        padded = np.zeros((self.longest, items.shape[1]), np.float32)
        is_real = np.zeros(self.longest, bool)
        padded[: len(items)], is_real[: len(items)] = items, True
        return {"items": padded, "is_real": is_real}


def scorer(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 64), nn.Tanh(), nn.Linear(64, 1))


def surrogate(log_prob: Tensor, old: Tensor, reward: Tensor) -> Tensor:
    return ((log_prob - old).exp() * reward).mean()


class Ours:
    def __init__(self, longest: int) -> None:
        env = ms.SerialEnv(ENVS, lambda: ms.from_pettingzoo(Picking(longest, False), kinds="name"))
        self.nets = {kind: scorer(width) for kind, (_, width) in TEAM.items()}
        self.view, self.spec = ms.ByKind(env), ms.DiscreteTensorSpec(longest)
        policy = ms.TeamPolicy(env, {kind: partial(self.act, kind) for kind in TEAM})
        self.collect = partial(next, env.batches(STEPS, policy))

    def head(self, kind: str, rows: Any) -> Any:
        items = rows["observation", "items"]
        return ms.distribution(self.spec, items.with_values(self.nets[kind](items.values())))

    @torch.no_grad()
    def act(self, kind: str, rows: Any) -> dict[str, Tensor]:
        head = self.head(kind, rows)
        action = head.sample()
        return {"action": action, "log_prob": head.log_prob(action)}

    def learn(self) -> None:
        batch = self.collect()
        batch["agents", "advantage"] = batch["next", "agents", "reward"].squeeze(-1)
        for kind, data in self.view(batch["agents"]).items():
            data = data.reshape(-1)
            for chosen in torch.randperm(len(data)).chunk(MINIBATCHES):
                rows = data[chosen]
                log_prob = self.head(kind, rows).log_prob(rows["action"])
                surrogate(log_prob, rows["log_prob"], rows["advantage"]).backward()


class PaddedKind:
    """One kind's part of the loop by hand, which keeps each value once, in arrays made before."""

    def __init__(self, kind: str, longest: int) -> None:
        count, width = TEAM[kind]
        self.ids, self.net = [f"{kind}_{i}" for i in range(count)], scorer(width)
        rows = STEPS, ENVS * count
        self.items = np.zeros((*rows, longest, width), np.float32)
        self.is_real, self.actions = np.zeros((*rows, longest), bool), np.zeros(rows, np.int64)
        self.log_probs, self.rewards = np.zeros(rows, np.float32), np.zeros(rows, np.float32)

    def log_softmax(self, items: Tensor, is_real: Tensor) -> Tensor:
        return self.net(items).squeeze(-1).masked_fill(~is_real, -1e9).log_softmax(-1)

    @torch.no_grad()
    def act(self, step: int, seen: list[dict[str, Any]]) -> np.ndarray:
        rows = [own[agent] for own in seen for agent in self.ids]
        self.items[step] = [row["items"] for row in rows]
        self.is_real[step] = [row["is_real"] for row in rows]
        logits = self.log_softmax(*map(torch.from_numpy, (self.items[step], self.is_real[step])))
        picks = torch.multinomial(logits.exp(), 1)
        self.actions[step] = picks[:, 0].numpy()
        self.log_probs[step] = logits.gather(1, picks)[:, 0].numpy()
        return self.actions[step].reshape(ENVS, -1)

    def learn(self) -> None:
        arrays = self.items, self.is_real, self.actions, self.log_probs, self.rewards
        items, is_real, actions, old, rewards = (torch.from_numpy(x).flatten(0, 1) for x in arrays)
        for rows in torch.randperm(len(items)).chunk(MINIBATCHES):
            log_prob = self.log_softmax(items[rows], is_real[rows]).gather(1, actions[rows, None])
            surrogate(log_prob[:, 0], old[rows], rewards[rows]).backward()


class ByHand:
    """A loop over padded envs that checks nothing."""

    def __init__(self, longest: int) -> None:
        self.envs = [Picking(longest, True) for _ in range(ENVS)]
        self.kinds = [PaddedKind(kind, longest) for kind in TEAM]
        self.seen = [env.reset()[0] for env in self.envs]

    def collect(self) -> None:
        for step in range(STEPS):
            picks = np.concatenate([kind.act(step, self.seen) for kind in self.kinds], 1).tolist()
            rewards = []
            for i, env in enumerate(self.envs):
                seen, own, *_ = env.step(dict(zip(env.possible_agents, picks[i])))
                self.seen[i] = seen if env.agents else env.reset()[0]
                rewards.append(own)
            for kind in self.kinds:
                kind.rewards[step] = [own[agent] for own in rewards for agent in kind.ids]

    def learn(self) -> None:
        self.collect()
        for kind in self.kinds:
            kind.learn()


def zombies(method: str) -> Callable[[], object]:
    name = "butterfly/knights_archers_zombies-v11"
    env = ms.SerialEnv(4, lambda: ms.from_pettingzoo(name, obs_method=method))
    env.set_seed(0)
    return partial(next, env.batches(STEPS))


def measure() -> Iterator[tuple[str, str, float, float]]:
    """The work, the other side, and the seconds of both."""
    hand = "a loop that pads by hand"
    times = alternate(Ours(SHORT).collect, ByHand(SHORT).collect)
    yield f"collecting, lists of 1 to {SHORT}", hand, *times
    times = alternate(Ours(LONG).learn, ByHand(LONG).learn, rounds=5)
    yield f"collecting and an epoch, one list in 100 has {LONG}", hand, *times
    times = alternate(zombies("vector-sequence"), zombies("vector-masked"), rounds=7)
    yield "knights_archers_zombies as sequences", "its padded form", *times


def main() -> None:
    title = f"Batches of {STEPS} steps, CPU time on one thread"
    table = Table("work", "beside", "ours", "theirs", "ratio", title=title)
    for work, other, ours, theirs in measure():
        table.add_row(work, other, show_seconds(ours), show_seconds(theirs), f"{ours / theirs:.2f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
