"""An env of ours behind PettingZoo's Parallel API."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from pettingzoo import ParallelEnv
from tensordict import TensorDict, TensorDictBase

from marlspec.adapters.agents.env import AdaptedEnv
from marlspec.adapters.pettingzoo.bridged_agent import BridgedAgent, read_flag
from marlspec.adapters.pettingzoo.converter import Converter, as_plain
from marlspec.data.errors import SpecError, show_id, show_some
from marlspec.data.overlay import merge
from marlspec.data.values import MISSING, describe, lazy_stack
from marlspec.envs.base import EnvBase
from marlspec.envs.findings import Finding
from marlspec.envs.interface import agent_names, finished, innermost, pin_specs, schema_of
from marlspec.specs.interface import keys_of


def to_pettingzoo(env: EnvBase) -> ParallelEnv:
    """An unbatched multi-agent env as a PettingZoo `ParallelEnv`, with its agents' own ids.

    An agent of an adapted env keeps the raw env's spaces, unless a transform changed their specs.
    Action masks are in `info["action_mask"]`, and also in the observation if the raw env has them
    there. In a turn-based env a step is one move, by `info["active_agent"]`.

    - If two groups share an id, all ids become `"{group}_{id}"`. An env with slots shows its
      occupants, and has no `possible_agents`.
    - If the env itself gives an agent other entries than `"observation"`, it sees a `Dict` of all,
      and likewise for actions. An agent with no entries sees the root's.
    - An unobserved agent gets the value of its space nearest 0. For real ones in a turn-based env,
      adapt it with `observe_idle=True`.
    - At the episode's end, an agent without a flag gets the root's, or is truncated.
    - An agent that has left is told nothing more, as PettingZoo requires, so a later reward isn't
      passed on. Your own env gets the action nearest 0 for it. In an env without `"present"`, it
      leaves at its first done flag and doesn't come back.
    - An illegal action for an adapted env is a `SpecError`, and the episode can go on.

    Raises:
        SpecError: The env is batched, has no agents, or has an action that belongs to none.

    >>> from marlspec import from_pettingzoo
    >>> env = to_pettingzoo(from_pettingzoo("mpe2.simple_speaker_listener_v4"))
    >>> {agent: env.action_space(agent) for agent in env.possible_agents}
    {'speaker_0': Discrete(3), 'listener_0': Discrete(5)}
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"expected a marlspec env, found {describe(env)}")
    if env.batch_size:
        raise SpecError(f"expected an unbatched env, found batch size {tuple(env.batch_size)}")
    if not env.groups:
        raise SpecError("expected an env with a group of agents, found none")
    for key in keys_of(env.full_action_spec):
        if key[0] not in env.groups:
            raise Finding(key, "expected an agent's action, found one outside the groups").error()
    pin_specs(env)
    return MarlspecParallelEnv(env)


class MarlspecParallelEnv(ParallelEnv):  # type: ignore[misc]
    """What `to_pettingzoo` returns. An env with slots has no `possible_agents`."""

    def __init__(self, env: EnvBase) -> None:
        self._env, inner = env, innermost(env)
        adapter = inner if isinstance(inner, AdaptedEnv) else None
        raw = adapter and adapter.unwrapped
        self.metadata = {"name": type(inner).__name__, "render_modes": []}
        self.metadata |= getattr(raw, "metadata", {})
        self.render_mode = getattr(raw, "render_mode", None)
        self._turn_based = adapter is not None and adapter._turn_based
        self._has_open_slots = adapter is not None and adapter._table.has_open_slots

        self._shared = env.observation_spec.exclude(*env.groups, "state")
        self._has_root_infos = adapter is not None and "info" in self._shared
        self._bridged = [
            BridgedAgent(env, inner, group, position, name)
            for group, names in agent_names(env).items()
            for position, name in enumerate(names)
        ]
        if adapter is not None:
            order = {slot.name: i for i, slot in enumerate(adapter._table.slots)}
            self._bridged.sort(key=lambda bridged: order.get(bridged.name, 0))
        self._bridged_of = dict(self._in_slots())
        if not self._has_open_slots:
            self.possible_agents = list(self._bridged_of)
            self.observation_spaces = {a: self.observation_space(a) for a in self._bridged_of}
            self.action_spaces = {a: self.action_space(a) for a in self._bridged_of}

        self._state = None
        if "state" in env.observation_spec:
            spec = env.observation_spec["state"]
            kept = adapter is not None and adapter.observation_spec.get("state") == spec
            self._state = Converter(spec, getattr(raw, "state_space", None) if kept else None)
            self.state_space = self._state.space
        self.agents: list[Any] = []
        self._gone: set[Any] = set()
        self._data: Any = None
        self._running = False

    def observation_space(self, agent: Any) -> Space[Any]:
        return self._lookup(agent).observation_space

    def action_space(self, agent: Any) -> Space[Any]:
        return self._lookup(agent).action.space

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._data = self._env.reset(seed=seed, options=options)
        self.agents, self._gone = [], set()
        if self._has_open_slots:
            self._bridged_of = {}
        told = self._take(self._data)
        told = {agent: told[agent] for agent in self.agents}
        return self._observations(told), self._infos(told)

    def step(self, actions: Mapping[Any, Any]) -> Any:
        if not self._running:
            raise RuntimeError("no episode is running: call reset() before step()")
        stepped = self._env.step(merge(self._data.copy(), self._encoded(actions)))
        following, self._data = stepped["next"], self._env.step_mdp(stepped)
        told = self._take(following)
        rewards, terminations, truncations = {}, {}, {}
        for agent, own in told.items():
            rewards[agent] = self._bridged_of[agent].reward(own, following)
            terminated, truncated = read_flag(own, "terminated"), read_flag(own, "truncated")
            if not (terminated or truncated or agent in self.agents):
                terminated = self._running or read_flag(following, "terminated")
                truncated = not terminated or read_flag(following, "truncated")
            terminations[agent], truncations[agent] = terminated, truncated
        return self._observations(told), rewards, terminations, truncations, self._infos(told)

    def state(self) -> Any:
        if self._state is None:
            raise NotImplementedError("the env has no 'state': see from_pettingzoo(state=True)")
        if self._data is None:
            raise RuntimeError("no episode is running: call reset() before state()")
        return self._state.read(self._data.get("state"))

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._running = False
        self._env.close()

    def _lookup(self, agent: Any) -> BridgedAgent:
        if agent not in self._bridged_of:
            known = show_some(list(self._bridged_of), 20)
            raise KeyError(f"no agent {show_id(agent)}; the agents are: {known}")
        return self._bridged_of[agent]

    def _in_slots(self) -> list[tuple[Any, BridgedAgent]]:
        if not self._has_open_slots:
            return [(bridged.name, bridged) for bridged in self._bridged]
        occupants = self._env.occupants
        pairs = [(occupants[bridged.group][bridged.position], bridged) for bridged in self._bridged]
        return [(agent, bridged) for agent, bridged in pairs if agent is not None]

    def _take(self, data: TensorDictBase) -> dict[Any, TensorDictBase]:
        """Updates `agents`. Returns the data of those who are in the env or have just left it."""
        members = {group: data[group].unbind(0) for group in self._env.groups if group in data}
        self._running = finished(self._env, data) is None
        before, told, self.agents = set(self.agents), {}, []
        for agent, bridged in self._in_slots():
            team = members.get(bridged.group)
            own = TensorDict() if team is None else team[bridged.position]
            done = read_flag(own, "done")
            present = not done and read_flag(own, "present", agent not in self._gone)
            if present or agent in before or (done and agent not in self._gone):
                told[agent], self._bridged_of[agent] = own, bridged
                if present and self._running:
                    self.agents.append(agent)
                else:
                    self._gone.add(agent)
        self._acting = [agent for agent in self.agents if read_flag(told[agent], "mask", True)]
        return told

    def _observations(self, told: dict[Any, TensorDictBase]) -> dict[Any, Any]:
        return {a: self._bridged_of[a].observe(own, self._data) for a, own in told.items()}

    def _infos(self, told: dict[Any, TensorDictBase]) -> dict[Any, Any]:
        shared = as_plain(self._shared, self._data)
        common = shared.pop("info") if self._has_root_infos else {}
        if self._turn_based:
            shared["active_agent"] = next(iter(self._acting), None)
        return common | {a: shared | self._bridged_of[a].info(own) for a, own in told.items()}

    def _encoded(self, actions: Mapping[Any, Any]) -> TensorDictBase:
        if not isinstance(actions, Mapping):
            raise TypeError(f"expected a dict of actions by agent, found {describe(actions)}")
        groups: dict[str, Any] = {name: [None] * len(ids) for name, ids in self._env.groups.items()}
        for bridged in self._bridged:
            groups[bridged.group][bridged.position] = bridged.idle_action
        for agent in self._acting:
            bridged = self._bridged_of[agent]
            groups[bridged.group][bridged.position] = bridged.encode(
                actions.get(agent, MISSING), agent
            )
        stacks = {name: lazy_stack(groups[name], 0) for name in self._env.full_action_spec.keys()}
        # A copy in the env's own form: dense where its specs are, and with lists as a `Ragged`.
        return schema_of(self._env).form.split(TensorDict(stacks)).tensordict(copy=False)
