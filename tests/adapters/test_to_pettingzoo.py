import warnings
from copy import deepcopy
from functools import partial

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo.test import parallel_api_test, parallel_seed_test
from pettingzoo.utils import parallel_to_aec
from supersuit import (
    concat_vec_envs_v1,
    frame_stack_v1,
    pad_action_space_v0,
    pad_observations_v0,
    pettingzoo_env_to_vec_env_v1,
)
from tensordict import TensorDict

import marlspec as ms

BOX = spaces.Box(1, 9, (2,))
SPEAKER = "mpe2.simple_speaker_listener_v4"


class Scripted(pettingzoo.ParallelEnv):
    """Each agent is there from the first to the last step of its life. It checks its actions."""

    metadata = {"name": "scripted"}
    render_mode = None

    def __init__(self, lives, observation=BOX, action=None, masks=None, listed=True):
        self.lives, self.masks = lives, masks
        self.spaces = (
            deepcopy(observation),
            spaces.Discrete(3) if action is None else deepcopy(action),
        )
        if listed:
            self.possible_agents = list(lives)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.spaces[0].seed(seed)
        self.time, self.options = 0, options
        self.agents = [agent for agent, (first, _) in self.lives.items() if first == 0]
        return self.look(self.agents)

    def look(self, agents):
        info = {} if self.masks is None else {"action_mask": self.masks}
        return {a: self.spaces[0].sample() for a in agents}, {a: dict(info) for a in agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(action in self.spaces[1] for action in actions.values())
        self.time, self.actions = self.time + 1, actions
        told = [a for a, (first, last) in self.lives.items() if first <= self.time <= last]
        ended = {agent: self.lives[agent][1] == self.time for agent in told}
        self.agents = [agent for agent in told if not ended[agent]]
        observations, infos = self.look(told)
        rewards = {agent: float(self.time) for agent in told}
        return observations, rewards, ended, dict.fromkeys(told, False), infos


class Custom(ms.EnvBase):
    """A ragged team. Agent 0 is flagged at step 2 only, and the episode is cut off at step 4."""

    def __init__(self, flags="both", exclusive=False, masked=False, batch_size=()):
        super().__init__(batch_size)
        self.flags, self.masked = flags, masked
        flag = ms.DiscreteTensorSpec(2, 1, dtype=torch.bool)
        seen = [{"observation": ms.BoundedTensorSpec(0, 1, n)} for n in (2, 3)]
        if exclusive:
            seen[1]["lidar"] = ms.UnboundedContinuousTensorSpec(4)
        for entries, n in zip(seen, (3, 4)) if masked else ():
            entries["action_mask"] = ms.BinaryDiscreteTensorSpec(n, dtype=torch.bool)
        self.observation_spec = self.team(*seen)
        self.action_spec = self.team(*({"action": ms.DiscreteTensorSpec(n)} for n in (3, 4)))
        if flags != "root":
            self.reward_spec = self.team(*[{"reward": ms.UnboundedContinuousTensorSpec()}] * 2)
            done = self.team(*[{"done": flag}] * 2)
            self.done_spec = done.update(self.full_done_spec) if flags == "both" else done

    def team(self, *members):
        stack = ms.LazyStackedCompositeSpec(*map(ms.CompositeSpec, members))
        return ms.CompositeSpec(agents=stack).expand(self.batch_size)

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict=None):
        self.time = 0
        return self.look()

    def look(self):
        data = self.observation_spec.rand(generator=self.generator)
        for agent in data["agents"].unbind(-1) if self.masked else ():
            agent["action_mask"][..., 0], agent["action_mask"][..., 1] = False, True
        return data

    def _step(self, tensordict):
        self.time += 1
        self.actions = tensordict["agents", "action"]
        data = self.look().update(self.full_reward_spec.one()).update(self.full_done_spec.zero())
        if self.flags != "root" and self.time == 2:
            first = data["agents"].unbind(-1)[0]
            first["done"][...] = first["terminated"][...] = True
        if self.flags != "agents" and self.time == 4:
            data["done"][...] = data["truncated"][...] = True
        return data


LIVES = {"a": (0, 2), "b": (0, 5), "c": (3, 5)}
ODD = spaces.Dict({1: spaces.Discrete(3, start=-1), 2: spaces.Tuple([BOX, spaces.Text(4)])})
ODD_SPACES = [
    ODD,
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [0, -2]]),
    spaces.MultiBinary([2, 3]),
    spaces.Box(0, 1, ()),
    spaces.Text(5),
    spaces.Sequence(BOX),
    spaces.OneOf([BOX, spaces.Discrete(2)]),
    spaces.Graph(BOX, spaces.Discrete(3)),
]


def scripted(*args, groups="all", roster=None, **kwargs):
    return ms.from_pettingzoo(Scripted(*args, **kwargs), groups=groups, roster=roster)


def transformed(name, *transforms):
    return ms.TransformedEnv(ms.from_pettingzoo(name), ms.Compose(*transforms))


UNMASKED = {
    "ragged": partial(ms.from_pettingzoo, SPEAKER),
    "continuous": partial(ms.from_pettingzoo, SPEAKER, continuous_actions=True),
    "by kind": partial(ms.from_pettingzoo, "mpe2.simple_tag_v4", groups="kind", state=True),
    "deaths and births": partial(scripted, LIVES),
    "odd ids": partial(scripted, {0: (0, 2), ("x", 1): (0, 3)}, groups="agent"),
    "odd spaces": partial(scripted, LIVES, ODD, ODD),
    "transformed": lambda: transformed(SPEAKER, ms.RewardSum(), ms.StepCounter(4)),
    "consolidated": lambda: ms.TransformedEnv(Custom(exclusive=True), ms.Consolidate()),
    "exclusive": partial(Custom, exclusive=True),
    **{f"{flags} flags": partial(Custom, flags) for flags in ("both", "root", "agents")},
}
# parallel_seed_test ignores masks, so it would make illegal moves in these.
MASKED = {
    "tictactoe": partial(ms.from_pettingzoo, "pettingzoo.classic.tictactoe_v3"),
    "poker": partial(ms.from_pettingzoo, "pettingzoo.classic.leduc_holdem_v4"),
    "info masks": partial(scripted, LIVES, masks=np.array([0, 1, 1], np.int8)),
    "custom masks": partial(Custom, masked=True),
}
ENVS = UNMASKED | MASKED


def random_actions(env, infos):
    return {a: env.action_space(a).sample(infos[a].get("action_mask")) for a in env.agents}


def play(env, seed=0):
    """The results of each step of an episode, with every observation checked against its space."""
    observations, infos = env.reset(seed=seed)
    for agent in getattr(env, "possible_agents", env.agents):
        env.action_space(agent).seed(seed)
    steps = []
    while True:
        assert all(value in env.observation_space(a) for a, value in observations.items())
        if not env.agents:
            return steps
        steps.append(env.step(random_actions(env, infos)))
        observations, *_, infos = steps[-1]


# PettingZoo's older tests sample without the masks that are in infos.
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.newest] * (n == "info masks")) for n in ENVS]
)
def test_api_check(name):
    env = ms.to_pettingzoo(ENVS[name]())
    assert isinstance(env, pettingzoo.ParallelEnv)
    with warnings.catch_warnings(action="error", category=UserWarning):
        parallel_api_test(env, num_cycles=30)
    assert play(env)


@pytest.mark.parametrize("name", UNMASKED)
def test_seed_check(name):
    parallel_seed_test(lambda: ms.to_pettingzoo(UNMASKED[name]()), num_cycles=10)


@pytest.mark.parametrize("name", MASKED)
def test_masked_envs_repeat(name):
    first, second = (play(ms.to_pettingzoo(MASKED[name]()), seed=3) for _ in range(2))
    assert data_equivalence(first, second, exact=True)


@pytest.mark.parametrize("space", ODD_SPACES, ids=lambda space: type(space).__name__)
def test_the_raw_envs_spaces_and_values_are_kept(space):
    raw, inner = (Scripted(LIVES, space, space) for _ in range(2))
    env = ms.to_pettingzoo(ms.TransformedEnv(ms.from_pettingzoo(inner), ms.RewardSum()))
    assert env.observation_space("c") is inner.spaces[0]
    assert env.action_space("c") is inner.spaces[1]
    np.testing.assert_equal(env.reset(seed=1)[0], raw.reset(seed=1)[0])
    while raw.agents:
        actions = {agent: env.action_space(agent).sample() for agent in raw.agents}
        np.testing.assert_equal(env.step(actions)[:4], raw.step(actions)[:4])
        np.testing.assert_equal(inner.actions, actions)
        assert env.agents == raw.agents


def test_agents_keep_their_order_across_groups():
    env = ms.to_pettingzoo(scripted(LIVES, groups={"x": ["b"], "y": ["a", "c"]}))
    assert env.possible_agents == ["a", "b", "c"]


def test_a_turn_based_game_matches_the_raw_one():
    raw = ms.from_pettingzoo("pettingzoo.classic.tictactoe_v3").unwrapped
    env = ms.to_pettingzoo(ms.from_pettingzoo("pettingzoo.classic.tictactoe_v3"))
    raw.reset(seed=0)
    observations, infos = env.reset(seed=0)
    for move in (0, 3, 1, 4, 2):
        agent = raw.agent_selection
        assert {info["active_agent"] for info in infos.values()} == {agent}
        assert data_equivalence(observations[agent], raw.observe(agent), exact=True)
        raw.step(move)
        observations, rewards, terminations, _, infos = env.step({agent: move})
    assert rewards == {"player_1": 1, "player_2": -1}
    assert all(terminations.values())
    assert not env.agents


def test_slots_show_their_occupants():
    lives = {"a": (0, 1), "b": (0, 6), "c": (3, 4), "d": (6, 6)}
    env = ms.to_pettingzoo(scripted(lives, listed=False, roster=2))
    assert not hasattr(env, "possible_agents")
    assert ["".join(step[1]) for step in play(env)] == ["ab", "b", "cb", "cb", "b", "db"]
    with pytest.warns(UserWarning, match="possible_agents|No agents present"):
        parallel_api_test(ms.to_pettingzoo(scripted(LIVES, listed=False, roster=2)))


def bits(*values):
    return np.array(values, np.int8)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(3, start=5), bits(0, 1, 0)),
        (spaces.MultiDiscrete([2, 3]), (bits(0, 1), bits(1, 0, 1))),
        (spaces.MultiBinary(3), bits(0, 1, 2)),
        (spaces.Tuple([spaces.Discrete(2), BOX]), (bits(0, 1), None)),
        (spaces.Dict({1: spaces.Discrete(2), 2: BOX}), {1: bits(1, 0), 2: None}),
    ],
)
def test_masks_have_the_form_that_their_space_takes(space, mask):
    env = ms.to_pettingzoo(scripted(LIVES, action=space, masks=mask))
    assert data_equivalence(env.reset()[1]["a"], {"action_mask": mask}, exact=True)
    assert len(play(env)) == 5


@pytest.mark.parametrize(
    ("flags", "ends"),
    [
        ("both", [(2, 0, "terminated"), (4, 1, "truncated")]),
        ("root", [(4, 0, "truncated"), (4, 1, "truncated")]),
        ("agents", [(2, 0, "terminated"), (2, 1, "truncated")]),
    ],
)
def test_how_the_agents_of_a_custom_env_end(flags, ends):
    steps = play(ms.to_pettingzoo(Custom(flags)))
    found = [
        (time, agent, name)
        for time, step in enumerate(steps, 1)
        for agent in step[1]
        for name, told in (("terminated", step[2]), ("truncated", step[3]))
        if told[agent]
    ]
    assert found == ends
    assert steps[0][1] == {0: 1.0, 1: 1.0}


def test_exclusive_keys_are_observed_and_actions_reach_their_agents():
    inner = Custom(exclusive=True)
    env = ms.to_pettingzoo(inner)
    assert env.observation_space(0) == spaces.Box(0, 1, (2,))
    assert list(env.observation_space(1)) == ["observation", "lidar"]
    env.reset()
    env.step({1: 3, 0: np.int64(2)})
    assert inner.actions.tolist() == [2, 3]


class TwoDenseGroups(ms.EnvBase):
    """All see the root's board. The agents have two actions each, and no key called "action"."""

    def __init__(self):
        super().__init__()
        self.observation_spec = {"board": ms.OneHotDiscreteTensorSpec(4)}
        team = ms.CompositeSpec(
            move=ms.OneHotDiscreteTensorSpec(3), aim=ms.BoundedTensorSpec(0, 1, 2)
        ).expand(2)
        self.action_spec = {"red": team, "blue": team}

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict=None):
        return self.observation_spec.encode({"board": 2})

    def _step(self, tensordict):
        assert self.full_action_spec.is_in(tensordict)
        self.moves = tensordict["blue", "move"].long().argmax(-1).tolist()
        return self._reset().update({"reward": torch.ones(1), "done": torch.tensor([True])})


def test_shared_ids_root_observations_and_several_actions():
    inner = TwoDenseGroups()
    env = ms.to_pettingzoo(inner)
    parallel_api_test(env)
    assert env.possible_agents == ["red_0", "red_1", "blue_0", "blue_1"]
    assert env.reset()[0]["red_1"] == {"board": 2}
    actions = {agent: {"move": i % 3, "aim": [0, 1]} for i, agent in enumerate(env.agents)}
    assert all(env.step(actions)[2].values())
    assert inner.moves == [2, 0]


def test_what_transforms_add_is_in_the_infos():
    primer = ms.TensorDictPrimer({("agents", "hidden"): ms.UnboundedContinuousTensorSpec((2, 4))})
    env = ms.to_pettingzoo(transformed(SPEAKER, ms.RewardSum(), ms.StepCounter(3), primer))
    steps = play(env)
    info = steps[-1][4]["speaker_0"]
    assert set(info) == {"step_count", "episode_reward", "hidden"}
    assert info["episode_reward"] == pytest.approx(sum(step[1]["speaker_0"] for step in steps))
    assert len(steps) == 3
    assert all(steps[-1][3].values())
    assert not any(steps[-1][2].values())


class OneHotActionsAndDoubles(ms.Transform):
    def transform_action_spec(self, spec):
        return spec.set(("agents", "action"), spec["agents", "action"].to_one_hot_spec())

    def transform_observation_spec(self, spec):
        return spec.set(("agents", "observation"), ms.BoundedTensorSpec(2, 18, (3, 2)))

    def _inv_call(self, td):
        return td.set(("agents", "action"), td["agents", "action"].long().argmax(-1))

    def _step(self, td, following):
        return following.set(("agents", "observation"), following["agents", "observation"] * 2)

    _reset = _step


def test_changed_specs_give_new_spaces():
    inner = scripted(LIVES, action=spaces.Discrete(3, start=5))
    env = ms.to_pettingzoo(ms.TransformedEnv(inner, OneHotActionsAndDoubles()))
    assert env.observation_space("a") == spaces.Box(2, 18, (2,))
    assert env.action_space("a") == spaces.Discrete(3)
    assert len(play(env)) == 5
    env.reset()
    env.step({"a": 0, "b": 2})
    assert inner.unwrapped.actions == {"a": 5, "b": 7}


def test_infos_options_and_state_pass_through():
    class Talkative(Scripted):
        state_space = spaces.Discrete(9, start=1)

        def state(self):
            return self.time + 1

        def look(self, agents):
            info = {"time": self.time, "more": {"role": "scout", "x": 0.5}}
            return super().look(agents)[0], dict.fromkeys(agents, info)

    raw = Talkative(LIVES)
    env = ms.to_pettingzoo(ms.from_pettingzoo(raw, info=True, state=True))
    _, infos = env.reset(options={"level": 2})
    assert infos["a"] == {"time": 0, "more": {"role": "scout", "x": 0.5}}
    assert (raw.options, env.state(), env.state_space) == ({"level": 2}, 1, raw.state_space)


def test_under_supersuit_and_pettingzoos_own_wrappers():
    env = ms.to_pettingzoo(ms.from_pettingzoo(SPEAKER))
    pettingzoo.test.api_test(parallel_to_aec(env), num_cycles=30)
    padded = pad_action_space_v0(pad_observations_v0(env))
    parallel_api_test(frame_stack_v1(padded, 2), num_cycles=30)
    assert pettingzoo_env_to_vec_env_v1(padded).reset(seed=0)[0].shape == (2, 11)


def test_supersuit_can_copy_the_env():
    env = ms.to_pettingzoo(ms.from_pettingzoo("mpe2.simple_spread_v4"))
    vector = concat_vec_envs_v1(pettingzoo_env_to_vec_env_v1(env), 2)
    vector.reset(seed=0)
    env.reset(seed=1)
    expected = env.step(dict.fromkeys(env.agents, 1))[0]
    np.testing.assert_equal(vector.step(np.ones(6, int))[0][3:], np.stack(list(expected.values())))


def test_there_and_back_gives_the_same_env():
    once = ms.from_pettingzoo(SPEAKER)
    twice = ms.from_pettingzoo(ms.to_pettingzoo(ms.from_pettingzoo(SPEAKER)))
    assert twice.specs == once.specs
    for env in once, twice:
        env.set_seed(0)
    assert (twice.rollout(30) == once.rollout(30)).all()


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ({"a": 1}, "agent 'b', key 'action': expected an action, found it missing"),
        ({"a": 1, "b": [1, 1]}, r"agent 'b', key 'action': expected shape \(\), found \(2,\)"),
        ({"a": 1, "b": "up"}, "agent 'b', key 'action': expected"),
        ({"a": 7, "b": 1}, "agent 'a', key 'action': expected .* found 7"),
        ({"a": 0, "b": 1}, "agent 'a', key 'action': expected an action that its action_mask"),
    ],
)
def test_a_bad_action_is_refused_and_the_episode_goes_on(actions, message):
    env = ms.to_pettingzoo(MASKED["info masks"]())
    env.reset()
    with pytest.raises(ms.SpecError, match=message):
        env.step(actions)
    assert env.step({"a": 1, "b": 2})[1] == {"a": 1.0, "b": 1.0}


def test_refusals():
    with pytest.raises(ms.SpecError, match=r"unbatched env, found batch size \(2,\)"):
        ms.to_pettingzoo(Custom(batch_size=(2,)))
    with pytest.raises(TypeError, match="expected a marlspec env"):
        ms.to_pettingzoo(Scripted(LIVES))
    inner = Custom()
    env = ms.to_pettingzoo(inner)
    with pytest.raises(RuntimeError, match="call reset"):
        env.step({})
    with pytest.raises(KeyError, match="no agent 'x'; the agents are: 0, 1"):
        env.action_space("x")
    inner.full_action_spec["lever"] = ms.DiscreteTensorSpec(2)
    with pytest.raises(ms.SpecError, match=r"'lever'.*outside the groups"):
        ms.to_pettingzoo(inner)


def test_an_own_envs_lists_go_out_and_come_in():
    class Echo(ms.EnvBase):
        def __init__(self):
            super().__init__()
            lists = ms.BoundedTensorSpec(0, 9, (2, -1, 1))
            self.observation_spec = {"team": ms.CompositeSpec(observation=lists, shape=(2,))}
            self.action_spec = {"team": ms.CompositeSpec(action=lists, shape=(2,))}

        def _reset(self, tensordict=None):
            return self.observation_spec.zero()

        def _step(self, tensordict):
            data = self.full_reward_spec.zero()
            return data.set(
                "team", TensorDict(observation=tensordict["team", "action"], batch_size=2)
            )

        def _set_seed(self, seed):
            pass

    env = ms.to_pettingzoo(Echo())
    env.reset()
    seen, *_ = env.step({0: np.float32([[1], [2]]), 1: np.array([])})
    assert seen[0].tolist() == [[1], [2]]
    assert seen[1].shape == (0, 1)
