"""A PettingZoo env that does no work, so that timing it times the wrapper alone."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from benchmarks.teams import CAMERA, KINDS, LIDAR, VELOCITY, Kind


class IdleEnv(ParallelEnv):
    """The four-kind team, which sees the same thing at every step and never finishes.

    An agent's name starts with its kind, so TorchRL's default groups are the four kinds.
    """

    metadata = {"name": "idle"}  # noqa: RUF012

    def __init__(self, count: int) -> None:
        names = "abcd"
        kinds = {f"{names[i % 4]}_{i // 4}": KINDS[i % 4] for i in range(count)}
        self.possible_agents = list(kinds)
        self.observation_spaces = {agent: _senses(kind) for agent, kind in kinds.items()}
        self.action_spaces = {agent: spaces.Discrete(kind.actions) for agent, kind in kinds.items()}
        self._seen = {agent: space.sample() for agent, space in self.observation_spaces.items()}
        self._infos: dict[str, Any] = {agent: {} for agent in kinds}
        self._rewards, self._flags = dict.fromkeys(kinds, 0.0), dict.fromkeys(kinds, False)

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        self.agents = list(self.possible_agents)
        return dict(self._seen), dict(self._infos)

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        told = self._seen, self._rewards, self._flags, self._flags, self._infos
        return tuple(dict(part) for part in told)


def _senses(kind: Kind) -> spaces.Dict:
    senses = {
        "position": spaces.Box(-1, 1, (kind.position,)),
        "velocity": spaces.Box(-np.inf, np.inf, (VELOCITY,)),
    }
    if kind.lidar:
        senses["lidar"] = spaces.Box(0, 10, LIDAR)
    if kind.camera:
        senses["camera"] = spaces.Box(0, 255, CAMERA, np.uint8)
    return spaces.Dict(senses)
