import copy
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import assert_close

import marlspec as ms
from tests.adapters.dict_teams import InDicts
from tests.adapters.pettingzoo.toys import Role

pytestmark = pytest.mark.filterwarnings("error")

DIGIT = spaces.Discrete(9)
DIGITS = dict.fromkeys("abc", DIGIT)
END = {"__all__": True}


class Told(gymnasium.Env):
    """Starts with `a`, and gives these steps: observations, rewards, two flags and an info."""

    observation_spaces = action_spaces = DIGITS

    def __init__(self, *steps, first=({"a": 0}, {}), **attributes):
        self.steps, self.first = steps, first
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        self.movers = []
        return self.first

    def step(self, actions):
        self.movers.append("".join(actions))
        told = self.steps[len(self.movers) - 1]
        return (*told, *[{}] * (5 - len(told)))


def play(raw, **arguments):
    return ms.from_gymnasium(raw, **arguments).rollout(9)


def after(data, key):
    """For each step, the agents with this flag, as a string."""
    flags = data["next", "agents", key].reshape(len(data), -1)
    return ["".join(agent for agent, flag in zip("abc", row) if flag) for row in flags]


def test_turns_lives_and_rewards():
    raw = Told(
        ({"a": 1}, {"b": 2}, {"c": True}),
        ({"b": 2, "a": 2}, {"a": 1}),
        ({"b": 3}, {"a": 5}, {"a": True}),
        ({"a": 4, "b": 4}, {"a": 0}, {"a": True, "c": True}, END),
    )
    data = play(raw)
    assert raw.movers == ["a", "a", "ba", "b"]
    assert after(data, "present") == ["ab", "ab", "b", ""]
    assert after(data, "mask") == ["a", "ab", "b", ""]
    assert after(data, "observed") == ["a", "ab", "b", "b"]
    assert after(data, "terminated") == ["", "", "a", "a"]
    assert after(data, "truncated") == ["", "", "", "b"]
    rewards = data["next", "agents", "reward"][..., 0]
    assert rewards.T.tolist() == [[0, 1, 5, 0], [2, 0, 0, 0], [0, 0, 0, 0]]
    assert data["next", "truncated"].flatten().tolist() == [False, False, False, True]
    with pytest.warns(UserWarning, match="agent 'a', key 'observation'"):  # It leaves unobserved.
        ms.check_env_specs(ms.from_gymnasium(raw), steps=8)


def test_a_policy_and_advantages_follow_the_turns():
    raw = Told(({"b": 1},), ({"a": 2}, {"a": 8}), ({}, {"a": 4, "b": -4}, END))
    env = ms.from_gymnasium(raw)
    data = env.rollout(9, ms.TeamPolicy(env, {"agents": lambda rows: rows["observation"] + 1}))
    assert data["agents", "action"][data["agents", "mask"]].tolist() == [1, 2, 3]
    values = torch.zeros(3, 3)
    advantage, *_ = ms.gae(data, values, values, gamma=0.5, lmbda=1.0)
    assert advantage.tolist() == [[10, 0, 0], [0, -4, 0], [4, 0, 0]]


@pytest.mark.parametrize("reward", [3, np.float32([3]), {"__all__": 3}])
def test_one_reward_and_flag_for_all_who_are_there(reward):
    data = play(Told(({"b": 1}, reward, False, False), ({"a": 2}, reward, np.True_, False)))
    assert data["next", "agents", "reward"][..., 0].tolist() == [[3, 3, 0]] * 2
    assert after(data, "terminated") == ["", "ab"]


def test_a_reward_for_all_beside_the_agents_own_is_refused():
    with pytest.raises(ms.SpecError, match="no reward for '__all__'.*found 3: add it to the rew"):
        play(Told(({}, {"a": 1, "__all__": 3}, END)))


def test_one_who_has_finished_doesnt_come_back():
    raw = Told(({"b": 1}, {}, {"a": True}), ({"a": 2, "b": 2},), ({}, {}, {"b": True}))
    assert after(play(raw), "present") == ["b", "b", ""]
    assert raw.movers == ["a", "b", "b"]


def test_one_who_says_that_it_is_back_is_refused():
    with pytest.raises(ms.SpecError, match="step 2.*agent 'a' to stay finished.*a new id"):
        play(Told(({"b": 1}, {}, {"a": True}), ({"a": 2}, {}, {"a": False})))


def test_a_step_may_be_nobodys():
    raw = Told(({}, {"a": 1}), ({}, {"a": 2}), ({"a": 3},), ({"a": 4}, {"a": 4}, END))
    data = play(raw)
    assert raw.movers == ["a", "", "", "a"]
    assert after(data, "present") == ["a", "a", "a", ""]
    values = torch.zeros(4, 3)
    assert ms.gae(data, values, values, gamma=1, lmbda=1)[0][:, 0].tolist() == [7, 0, 0, 4]


def test_what_says_nothing_brings_nobody_in():
    flags = {"z": False, "c": False}
    data = play(Told(({"a": 1}, {"a": None, "b": None, "z": None}, flags, flags), ({}, {}, END)))
    assert after(data, "present") == ["a", ""]
    assert not data["next", "agents", "reward"].any()


def test_the_episode_ends_when_all_who_came_have_finished():
    data = play(Told(({"b": 1},), ({}, {}, {"a": True, "b": True, "__all__": False})))
    assert data["next", "terminated"].flatten().tolist() == [False, True]


@pytest.mark.parametrize(
    ("flags", "movers"),
    [({"a": True}, ["ac", "ca", "c"]), ({"a": True, "__all__": 0}, ["ac", "c", "c"])],
)
def test_two_dicts_without_all_get_an_action_for_each_whom_they_observe(flags, movers):
    both = {"a": 0, "c": 0}
    steps = (both, {}, flags), ({"c": 2}, {}, flags), ({}, {}, {"c": True})
    raw = Told(*steps, first=(both, {}), **NO_DICTS, **BOTH_DICTS)
    assert not play(raw)["next", "agents", "mask"][:, 1].any()  # The agents are c and a.
    assert raw.movers == movers


NO_DICTS = {"observation_spaces": None, "action_spaces": None}
METHODS = NO_DICTS | dict.fromkeys(["get_observation_space", "get_action_space"], DIGITS.get)
BOTH_DICTS = dict.fromkeys(["observation_space", "action_space"], spaces.Dict(c=DIGIT, a=DIGIT))


@pytest.mark.parametrize(
    ("attributes", "agents"),
    [
        ({"possible_agents": ["c", "a"]}, "ca"),
        ({"possible_agents": [], "_agent_ids": {"a"}}, "abc"),
        (NO_DICTS | BOTH_DICTS, "ca"),
        (METHODS | {"_agent_ids": set("cba")}, "abc"),
        (METHODS | {"agents": ["b", "a"]}, "ba"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.Wrapper])
def test_where_agents_and_spaces_are_found(attributes, agents, wrap):
    env = ms.from_gymnasium(wrap(Told(**attributes)))
    assert env.groups == {"agents": list(agents)}
    assert env.full_action_spec["agents", "action"].n == 9


def test_a_wrappers_own_spaces_count():
    raw = gymnasium.Wrapper(Told())
    raw.action_space = spaces.Dict(dict.fromkeys("abc", spaces.Discrete(2)))
    assert ms.from_gymnasium(raw).full_action_spec["agents", "action"].n == 2


def test_a_wrapper_that_makes_tuples_of_dicts_is_a_team_of_tuples():
    class InTuples(gymnasium.Wrapper):
        observation_space = action_space = spaces.Tuple([DIGIT])

        def reset(self, **arguments):
            return tuple(self.env.reset()[0].values()), {}

    raw = InTuples(Told(**METHODS, possible_agents=["a"]))
    assert ms.from_gymnasium(raw).groups == {"agents": ["agent_0"]}


def test_it_needs_no_base_class_and_no_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    raw = Told(({}, {"a": 1}, END))
    duck = SimpleNamespace(
        observation_spaces=DIGITS, action_spaces=DIGITS, reset=raw.reset, step=raw.step
    )
    with ms.from_gymnasium(duck) as env:
        assert after(env.rollout(9), "terminated") == ["a"]


def test_an_id_with_a_time_limit(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Told-v0", Told, kwargs={"steps": [({"b": 1},)] * 9})
    spec.entry_point = lambda steps: Told(*steps)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    env = ms.from_gymnasium("Told-v0", max_episode_steps=2)
    assert after(env.rollout(9), "truncated") == ["", "ab"]


def test_infos_and_masks_by_agent_or_for_all():
    only = np.eye(9, dtype=np.int8)
    raw = Told(
        ({"b": 1}, {}, {}, {}, {"time": 1, "action_mask": {"b": only[4]}}),
        ({"a": 2}, {}, {}, {}, {"b": {"time": 7}, "action_mask": only[5]}),
        ({}, {}, END),
        first=({"a": 0}, {"a": {"time": 0, "action_mask": only[3]}}),
    )
    data = play(raw, info=True)
    assert data["agents", "action"][data["agents", "mask"]].tolist() == [3, 4, 5]
    assert data["agents", "info", "time"].tolist() == [[0, 0, 0], [1, 1, 1], [0, 7, 0]]
    env = ms.from_gymnasium(raw)
    agent = ms.deploy(env, ms.TeamPolicy(env, {"agents": None}))
    calls = [raw.first, *((step[0], step[4]) for step in raw.steps[:2])]
    assert [agent(*call) for call in calls] == [{"a": 3}, {"b": 4}, {"a": 5}]


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (({"z": 1},), "observations for the agents.*'a', 'b', 'c'.*found one for agent 'z'"),
        (({"a": 1}, {"z": 1}), "rewards for the agents.*agent 'z'"),
        (({"a": 1}, {}, {"z": True}), "terminated flags for the agents.*agent 'z'"),
        (({"a": 1}, {}, {}, {7: True}), "truncated flags for the agents.*agent 7"),
        (((1, 2),), "a dict of observations by agent"),
        (({"a": 1}, [1, 2, 3]), r"one reward for all, or a dict.*shape \(3,\)"),
        (({"a": 1}, {}, None), "one terminated flag for all.*None"),
        (({"a": 1}, {}, {}, {}, None), "a dict as the info"),
    ],
)
def test_a_step_that_doesnt_fit_is_refused(step, problem):
    with pytest.raises(ms.SpecError, match=f"in step 2 of the episode: expected {problem}"):
        play(Told(({"b": 1},), step))


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"first": ({}, {})}, r"an observation for an agent who acts first.*reset\(\)"),
        ({"first": ({"z": 0}, {})}, r"reset\(\): expected observations.*agent 'z'"),
        ({"possible_agents": ["a", "z"]}, "no spaces for agent 'z'"),
        ({"action_spaces": {"a": DIGIT}}, "no spaces for agent 'b'"),
        (METHODS | {"_agent_ids": {"a", "z"}}, "no spaces for agent 'z'"),
        (NO_DICTS, "If it speaks in dicts by agent, give it the dicts observation_spaces"),
    ],
)
def test_an_env_that_doesnt_fit_is_refused(arguments, problem):
    with pytest.raises(ms.SpecError, match=problem):
        ms.from_gymnasium(Told(**arguments))


def test_it_runs_in_a_vector_as_alone_and_as_its_copy():
    def make():
        return ms.from_gymnasium(InDicts(Role(leaves=3), Role(), Role(joins=2), terse=True))

    def run(env, seed):
        env.set_seed(seed)
        ones = env.full_action_spec.one()
        return env.rollout(15, lambda data: data.update(ones), break_when_any_done=False)

    with ms.SerialEnv(2, make) as vector:
        assert_close(run(vector, 0)[1], run(copy.deepcopy(make()), 1))
