"""Collecting from real envs under a policy: ours and PufferLib's, against a loop by hand.

Every side samples actions from 64-unit networks, and keeps observations, actions, log-probs,
rewards and flags. Each is a function that gives a `Collector`, so that tables can mix them.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from magent2.environments import battle_v4
from mpe2 import simple_speaker_listener_v4
from pettingzoo.utils import BaseParallelWrapper
from rich.console import Console
from rich.table import Table
from torch import nn

import marlspec as ms
from benchmarks.timing import alternate, show_seconds

Maker = Callable[[], Any]
"""Makes one Parallel env of PettingZoo."""
Collector = Callable[[], object]
"""Collects the next `STEPS` steps from all of its envs."""

STEPS = 64
SPEAKER: Maker = simple_speaker_listener_v4.parallel_env
BATTLE: Maker = partial(battle_v4.parallel_env, map_size=20, max_cycles=50)
CASES = (
    ("speaker-listener", SPEAKER, 1),
    ("speaker-listener", SPEAKER, 16),
    ("speaker-listener", SPEAKER, 128),
    ("battle", BATTLE, 16),
)


class Row(NamedTuple):
    """Seconds for one step of all envs."""

    case: str
    envs: int
    by_hand: float
    ours: float
    pufferlib: float | None = None


def network(shape: tuple[int, ...], options: int) -> nn.Module:
    """From an observation to a score for each action."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), 64), nn.Tanh(), nn.Linear(64, int(options))
    )


# Ours


def adapted(make: Maker) -> ms.EnvBase:
    return ms.from_pettingzoo(make())


def team_policy(env: ms.EnvBase) -> ms.TeamPolicy:
    """A network for each kind, with a head from `distribution`."""
    actors = {}
    for kind, spec in ms.ByKind(env.agent_spec()).specs.items():
        net = network(spec["observation"].shape, spec["action"].n)
        actors[kind] = partial(_act, net, spec["action"])
    return ms.TeamPolicy(env, actors)


def _act(net: nn.Module, spec: ms.TensorSpec, rows: Any) -> dict[str, torch.Tensor]:
    head = ms.distribution(spec, net(rows["observation"]))
    action = head.sample()
    return {"action": action, "log_prob": head.log_prob(action)}


def ours(env: ms.EnvBase, **options: Any) -> Collector:
    """`env.batches` with these options. The caller closes the env."""
    env.set_seed(0)
    batches = env.batches(STEPS, team_policy(env), **options)

    @torch.no_grad()
    def run() -> object:
        return next(batches)

    return run


# By hand


class Actor:
    """A network for rows of like agents, and arrays that keep a batch of their steps."""

    def __init__(self, rows: tuple[int, ...], shape: tuple[int, ...], options: int) -> None:
        self.net, self.shape = network(shape, options), shape
        self.observations = np.zeros((STEPS, *rows, *shape), np.float32)
        self.actions = np.zeros((STEPS, *rows), np.int64)
        self.log_probs = np.zeros((STEPS, *rows), np.float32)
        self.rewards = np.zeros((STEPS, *rows), np.float32)
        self.ends = np.zeros((STEPS, *rows), bool)

    def act(self, step: int, observations: Any) -> np.ndarray:
        self.observations[step] = observations
        seen = torch.from_numpy(self.observations[step]).view(-1, *self.shape)
        scores = self.net(seen).log_softmax(-1)
        chosen = torch.multinomial(scores.exp(), 1)
        self.actions[step].flat = chosen.numpy()
        self.log_probs[step].flat = scores.gather(1, chosen).numpy()
        return self.actions[step]


def by_hand(make: Maker, count: int) -> Collector:
    """The limit: a loop that checks nothing, and keeps each value once, in arrays made before."""
    envs = [make() for _ in range(count)]
    seen = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    kinds: dict[tuple[Any, int], list[str]] = {}
    for agent in envs[0].possible_agents:
        kind = envs[0].observation_space(agent).shape, envs[0].action_space(agent).n
        kinds.setdefault(kind, []).append(agent)
    order = [agent for agents in kinds.values() for agent in agents]
    team = [
        (agents, Actor((count, len(agents)), shape, options), np.zeros(shape, np.float32))
        for (shape, options), agents in kinds.items()
    ]

    @torch.no_grad()
    def run() -> None:
        for step in range(STEPS):
            chosen = [
                actor.act(step, [[own.get(agent, blank) for agent in agents] for own in seen])
                for agents, actor, blank in team
            ]
            rows = np.concatenate(chosen, 1).tolist()
            results = [env.step(dict(zip(order, row))) for env, row in zip(envs, rows)]
            seen[:] = [own[0] if env.agents else env.reset()[0] for env, own in zip(envs, results)]
            for agents, actor, _ in team:
                actor.rewards[step] = [
                    [rewards.get(agent, 0) for agent in agents] for _, rewards, *_ in results
                ]
                actor.ends[step] = [
                    [terminated.get(agent, True) or truncated[agent] for agent in agents]
                    for _, _, terminated, truncated, _ in results
                ]

    return run


# PufferLib


class Padded(BaseParallelWrapper):
    """Equal spaces for agents with flat observations. An action that one lacks wraps around."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._options = {agent: int(env.action_space(agent).n) for agent in env.possible_agents}
        self._width = max(env.observation_space(agent).shape[0] for agent in env.possible_agents)
        self._seen = spaces.Box(-np.inf, np.inf, (self._width,))
        self._moves = spaces.Discrete(max(self._options.values()))

    def observation_space(self, agent: str) -> spaces.Space:
        return self._seen

    def action_space(self, agent: str) -> spaces.Space:
        return self._moves

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        seen, infos = self.env.reset(seed=seed, options=options)
        return self._padded(seen), infos

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        legal = {agent: int(action) % self._options[agent] for agent, action in actions.items()}
        seen, *rest = self.env.step(legal)
        return self._padded(seen), *rest

    def _padded(self, seen: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        padded = {}
        for agent, observation in seen.items():
            padded[agent] = np.zeros(self._width, np.float32)
            padded[agent][: len(observation)] = observation
        return padded


def has_pufferlib() -> bool:
    return find_spec("pufferlib") is not None


def puffer_vector(make: Maker, count: int, backend: str = "Serial", **options: Any) -> Any:
    """One of PufferLib's vectors. The caller closes it."""
    from pufferlib import vector

    creator = partial(_puffer_env, make)
    return vector.make(creator, backend=getattr(vector, backend), num_envs=count, **options)


def _puffer_env(make: Maker, buf: Any = None, seed: int = 0) -> Any:
    from pufferlib.emulation import PettingZooPufferEnv

    env = make()
    first, *others = [(env.observation_space(a), env.action_space(a)) for a in env.possible_agents]
    if any(other != first for other in others):
        env = Padded(env)
    return PettingZooPufferEnv(env=env, buf=buf, seed=seed)


def pufferlib(vector: Any) -> Collector:
    """It does less: it has one network, keeps no next observation, and a restart is a step."""
    seen, _ = vector.reset(seed=0)
    actor = Actor((len(seen),), seen.shape[1:], vector.single_action_space.n)

    @torch.no_grad()
    def run() -> None:
        nonlocal seen
        for step in range(STEPS):
            seen, rewards, terminated, truncated, _ = vector.step(actor.act(step, seen))
            actor.rewards[step], actor.ends[step] = rewards, terminated | truncated

    return run


# The table


def measure() -> Iterator[Row]:
    for case, make, count in CASES:
        with ExitStack() as stack:
            env = stack.enter_context(ms.SerialEnv(count, partial(adapted, make)))
            sides = [by_hand(make, count), ours(env)]
            if has_pufferlib():
                sides.append(pufferlib(stack.enter_context(closing(puffer_vector(make, count)))))
            seconds = alternate(*sides, rounds=5 if count > 16 else 11)
        yield Row(case, count, *(total / STEPS for total in seconds))


def main() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = list(measure())
    table = Table("collecting under a policy", *(f"{row.envs} x {row.case}" for row in rows))
    table.caption = "times as long as the loop by hand"
    table.add_row("marlspec", *(f"{row.ours / row.by_hand:.2f}" for row in rows))
    if has_pufferlib():
        table.add_row("PufferLib", *(f"{row.pufferlib / row.by_hand:.2f}" for row in rows))
    else:
        table.caption += "; PufferLib is left out, as it isn't installed (`make bench` adds it)"
    table.add_row("a step by hand takes", *(show_seconds(row.by_hand) for row in rows))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
