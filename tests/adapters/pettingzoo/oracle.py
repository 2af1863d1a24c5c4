"""The loops that PettingZoo documents, run on a raw env beside its adapted twin."""

from collections import defaultdict
from copy import deepcopy

import numpy as np
import torch
from gymnasium import spaces


def parts_of(space):
    """The key in the env's value, our name and the space of each part."""
    pairs = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [(key, str(key), part) for key, part in pairs]


def raw_action(space, ours):
    match space:
        case spaces.Dict():
            return {key: raw_action(part, ours[name]) for key, name, part in parts_of(space)}
        case spaces.Tuple():
            return tuple(raw_action(part, ours[name]) for _, name, part in parts_of(space))
        case spaces.Sequence():
            return tuple(raw_action(space.feature_space, item) for item in ours)
        case spaces.Discrete():
            return int(ours) + int(space.start)
        case spaces.MultiDiscrete():
            return ours.numpy() + space.start
        case spaces.Box() | spaces.MultiBinary():
            return ours.numpy().copy()
    return ours


def assert_same(space, raw, ours):
    match space:
        case spaces.Dict() | spaces.Tuple():
            for key, name, part in parts_of(space):
                assert_same(part, raw[key], ours[name])
        case spaces.Sequence():
            assert len(ours) == len(raw)
            for item, our_item in zip(raw, ours):
                assert_same(space.feature_space, item, our_item)
        case spaces.Box() | spaces.MultiBinary() | spaces.Discrete() | spaces.MultiDiscrete():
            expected = np.asarray(raw) - space.start if hasattr(space, "start") else np.asarray(raw)
            assert ours.numpy().dtype == space.dtype
            assert np.array_equal(ours.numpy(), expected.astype(space.dtype))
        case _:
            assert ours == raw


def flat(mask):
    return [bit for part in mask for bit in flat(part)] if np.iterable(mask) else [bool(mask)]


def assert_same_mask(space, raw, agent, key=("action_mask",)):
    match space:
        case spaces.Dict() | spaces.Tuple():
            for raw_key, name, part in parts_of(space):
                assert_same_mask(part, raw[raw_key], agent, (*key, name))
        case spaces.Sequence():
            assert_same_mask(space.feature_space, raw[1], agent, key)
        case spaces.Discrete() | spaces.MultiDiscrete():
            assert agent[key].dtype is torch.bool
            assert agent[key].tolist() == flat(raw)
        case spaces.MultiBinary():
            assert np.array_equal(agent[key][..., 0::2], raw != 1)
            assert np.array_equal(agent[key][..., 1::2], raw != 0)


def assert_sees(raw, name, observation, info, agent):
    space, mask = raw.observation_space(name), info.get("action_mask")
    if isinstance(space, spaces.Dict) and set(space) == {"observation", "action_mask"}:
        space = space["observation"]
    if isinstance(observation, dict) and set(observation) == {"observation", "action_mask"}:
        observation, mask = observation["observation"], observation["action_mask"]
    assert agent["observed"]
    assert_same(space, observation, agent["observation"])
    if mask is not None:
        assert_same_mask(raw.action_space(name), mask, agent)


def assert_blank(value):
    if isinstance(value, torch.Tensor):
        assert not value.numpy().any()
    elif value is not None:
        for key in value.keys():
            assert_blank(value[key])


def assert_data(env, raw, data, seen, ends, acting):
    """`seen` has the observed agents' observations and infos, `ends` the finished ones' flags."""
    found, leavers = set(), []
    for group, occupants in env.occupants.items():
        for place, name, agent in zip(env.groups[group], occupants, data[group].unbind(0)):
            assert agent["mask"].item() == (name in acting)
            assert agent["present"].item() == (name in raw.agents)
            flags = agent["terminated"].item(), agent["truncated"].item()
            assert agent["done"].item() == any(flags)
            if name is not None or place in ends or not str(place).startswith("slot_"):
                assert flags == ends.get(place if name is None else name, (False, False))
            if name in seen:
                assert_sees(raw, name, *seen[name], agent)
            else:
                assert not agent["observed"]
                assert_blank(agent["observation"])
                assert_blank(agent.get("action_mask", None))
            found.add(name)
            leavers += [flags] * (name is not None and name not in raw.agents)
    assert found >= {*seen, *raw.agents}
    over = not raw.agents
    assert data["done"].item() == over
    assert data["terminated"].item() == (over and all(flags[0] for flags in leavers))
    assert data["truncated"].item() == (over and any(flags[1] for flags in leavers))


def agents_in(env, data):
    return {
        name: agent
        for group, occupants in env.occupants.items()
        for name, agent in zip(occupants, data[group].unbind(0))
        if name is not None
    }


class Returns(defaultdict):
    def __init__(self):
        super().__init__(float)

    def add(self, rewards):
        for name, reward in rewards.items():
            self[name] = self[name] + np.asarray(reward, np.float64)


class ParallelTwin:
    """The loop `while env.agents`."""

    def __init__(self, raw, seed, options):
        self.raw, self.ends, self.returns = raw, {}, Returns()
        self.note(*raw.reset(seed=seed, options=options), raw.agents)

    def note(self, observations, infos, here):
        self.seen = {a: (observations[a], infos.get(a, {})) for a in observations if a in here}
        self.acting = list(self.raw.agents)

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = self.raw.step(actions)
        ended = [a for a in terminations if a not in self.raw.agents and a not in self.ends]
        here = [*self.raw.agents, *ended]
        self.returns.add({name: reward for name, reward in rewards.items() if name in here})
        self.ends |= {name: (bool(terminations[name]), bool(truncations[name])) for name in ended}
        self.note(observations, infos, here)


class TurnTwin:
    """The loop `for agent in env.agent_iter()`, in which everything comes from `last()`."""

    def __init__(self, raw, seed, options):
        self.raw, self.ends, self.returns = raw, {}, Returns()
        raw.reset(seed=seed, options=options)
        self.turns = iter(raw.agent_iter())
        self.settle()

    def settle(self):
        raw, self.seen, self.acting = self.raw, {}, []
        for name in iter(lambda: next(self.turns, None), None):
            observation, reward, terminated, truncated, info = raw.last()
            self.seen[name] = deepcopy((observation, info))
            self.returns.add({name: reward})
            if not (terminated or truncated):
                self.acting = [name]
                break
            self.ends[name] = bool(terminated), bool(truncated)
            raw.step(None)
        for name in raw.agents:
            self.ends[name] = bool(raw.terminations[name]), bool(raw.truncations[name])
            if name not in self.acting:
                self.seen.pop(name, None)  # It has finished and come back.

    def step(self, actions):
        self.raw.step(actions[self.acting[0]])
        self.settle()


def play_beside(env, raw, seed=0, steps=1000, options=None):
    """Compares an episode value by value, and returns the last data. `options` are the twin's."""
    twin = (TurnTwin if hasattr(raw, "last") else ParallelTwin)(raw, seed, options)
    data, returns = env.reset(seed=seed), Returns()
    assert_data(env, raw, data, twin.seen, twin.ends, twin.acting)
    for _ in range(steps):
        agents = agents_in(env, env.rand_action(data))
        twin.step({a: raw_action(raw.action_space(a), agents[a]["action"]) for a in twin.acting})
        following = env.step(data)["next"]
        assert_data(env, raw, following, twin.seen, twin.ends, twin.acting)
        returns.add({a: td["reward"].numpy() for a, td in agents_in(env, following).items()})
        # A waiting agent hasn't been told all that it has earned.
        for name in {*returns, *twin.returns} - ({*raw.agents} - {*twin.acting}):
            assert np.allclose(returns[name], twin.returns[name], rtol=1e-5, atol=1e-4), name
        data = env.step_mdp(data)
        if not raw.agents:
            break
    return data
