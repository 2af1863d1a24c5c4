import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import assert_close

import marlspec as ms

FORAGING = "lbforaging:Foraging-5x5-2p-1f-v3"


class Pair(gymnasium.Env):
    """Two unlike agents. `changes` replaces results of `step`, by their names, with functions."""

    observation_space = spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (2,))])
    action_space = spaces.Tuple([spaces.Discrete(3, start=4), spaces.Discrete(2)])

    def __init__(self, **changes):
        self.changes, self.actions, self.closed = changes, [], False

    def reset(self, seed=None, options=None):
        self.time = 0
        results = self._results()
        return results["observation"], results["info"]

    def step(self, action):
        assert action in self.action_space
        self.actions.append(action)
        self.time += 1
        return tuple(self._results().values())

    def render(self, mode="human"):
        return mode

    def close(self):
        self.closed = True

    def _results(self):
        t = self.time
        results = {"observation": (t, np.full(2, t, "float32")), "reward": [1, 2.5]}
        results |= {"terminated": t == 3, "truncated": False, "info": {}}
        return results | {name: change(t) for name, change in self.changes.items()}


@pytest.mark.filterwarnings("ignore:.*keeps state across reset")
@pytest.mark.parametrize(
    ("name", "arguments", "groups"),
    [
        (FORAGING, {}, "all"),
        ("lbforaging:Foraging-2s-8x8-3p-2f-coop-v3", {"penalty": 0.1}, "agent"),
        ("rware:rware-tiny-2ag-v2", {"max_steps": 20}, "all"),
        ("rware:rware-tiny-2ag-v2", {"max_episode_steps": 5, "msg_bits": 2}, "kind"),
    ],
)
def test_real_envs_give_the_raw_values(name, arguments, groups):
    env = ms.from_gymnasium(name, groups=groups, **arguments)
    raw = gymnasium.make(name, disable_env_checker=True, **arguments)
    # lbforaging places its players around where they last stood, so this stands for the probe.
    raw.reset(seed=0)
    env.set_seed(1)
    data = env.rollout(100)
    observations, _ = raw.reset(seed=1)
    for step in data:
        before, after = env.by_agent(step), env.by_agent(step["next"])
        assert list(before) == [f"agent_{i}" for i in range(len(observations))]
        np.testing.assert_array_equal([own["observation"] for own in before.values()], observations)
        actions = tuple(own["action"].tolist() for own in before.values())
        observations, rewards, terminated, truncated, _ = raw.step(actions)
        np.testing.assert_array_equal([own["observation"] for own in after.values()], observations)
        assert [own["reward"].item() for own in after.values()] == np.float32(rewards).tolist()
        for own in (step["next"], *after.values()):
            assert (own["terminated"].item(), own["truncated"].item()) == (terminated, truncated)
    assert terminated or truncated
    assert isinstance(env.unwrapped, gymnasium.Env)
    ms.check_env_specs(env, steps=25)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [(3, [3, 3]), (np.array([3.0]), [3, 3]), ((1, 2), [1, 2]), (torch.tensor([[1], [2]]), [1, 2])],
)
def test_rewards_for_each_or_for_all(reward, expected):
    data = ms.from_gymnasium(Pair(reward=lambda t: reward)).rollout(9)
    assert data["next", "agents", "reward"][..., 0].tolist() == [expected] * 3


def test_an_agent_with_its_own_flag_leaves_alone():
    flags = {"terminated": lambda t: [t >= 1, False], "truncated": lambda t: t == 3}
    with pytest.raises(ms.SpecError, match="no reward for 'agent_0', who has left"):
        ms.from_gymnasium(Pair(**flags)).rollout(9)
    raw = Pair(**flags, reward=lambda t: 5)
    env = ms.from_gymnasium(raw)
    data = env.rollout(9, lambda data: data.update(env.full_action_spec.one()))
    assert raw.actions == [(5, 1), (4, 1), (4, 1)]
    assert data["agents", "mask"].tolist() == [[True, True], [False, True], [False, True]]
    following = data["next"]
    assert following["agents", "observed"][:, 0].tolist() == [True, False, False]
    assert following["agents", "reward"][..., 0].tolist() == [[5, 5], [0, 5], [0, 5]]
    assert following["agents", "truncated"][-1].flatten().tolist() == [False, True]
    assert following["truncated"].flatten().tolist() == [False, False, True]
    ms.check_env_specs(env, steps=5)


def test_each_agent_gets_the_info_and_its_part_of_the_masks():
    masks = np.int8([0, 0, 1]), np.int8([1, 0])
    raw = Pair(info=lambda t: {"time": t, "agent_1": {"own": 7}, "action_mask": masks})
    data = ms.from_gymnasium(raw, info=True).rollout(9)
    assert raw.actions == [(6, 0)] * 3
    assert data["next", "agents", "info", "time"].tolist() == [[1, 1], [2, 2], [3, 3]]
    assert data["agents", "info", "own"][0].tolist() == [0, 7]
    env = ms.from_gymnasium(raw)
    agent = ms.deploy(env, ms.TeamPolicy(env, {"agents": None}))
    observations, info = raw.reset()
    by_id = dict(zip(env.groups["agents"], observations))
    assert [agent(by_id, info) for _ in range(3)] == [{"agent_0": 6, "agent_1": 0}] * 3
    listed = ms.from_gymnasium(Pair(info=lambda t: [{"x": 1}, {"x": 2}]), info=True)
    assert listed.reset()["agents", "info", "x"].tolist() == [1, 2]


def test_probing_leaves_the_envs_generator_alone():
    raw = gymnasium.make(FORAGING, disable_env_checker=True)
    raw.np_random = np.random.default_rng(7)
    ms.from_gymnasium(raw)
    assert raw.np_random.random() == np.random.default_rng(7).random()


class Hoarder(Pair):
    """Keeps the generator of its first reset."""

    def reset(self, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        rng = vars(self).setdefault("rng", self.np_random)
        self.changes["reward"] = lambda t: rng.random()
        return super().reset()


def test_an_env_that_keeps_its_first_generator_differs_unless_it_is_seeded():
    def rewards(seed):
        env = ms.from_gymnasium(Hoarder())
        if seed is not None:
            env.set_seed(seed)
        return env.rollout(3)["next", "agents", "reward"][:, 0, 0].tolist()

    assert rewards(None) != rewards(None)
    raw = Hoarder()
    raw.reset(seed=5)
    assert rewards(5) == pytest.approx([raw.step((4, 0))[1] for _ in range(3)])


@pytest.mark.parametrize(
    ("name", "arguments", "steps", "flag"),
    [
        (FORAGING, {}, 50, "terminated"),
        (FORAGING, {"max_episode_steps": 49}, 49, "truncated"),
        ("rware:rware-tiny-2ag-v2", {"max_steps": 4}, 4, "terminated"),
        ("rware:rware-tiny-2ag-v2", {"max_steps": None, "max_episode_steps": 4}, 4, "truncated"),
    ],
)
def test_the_flags_at_a_step_limit_are_as_the_manual_says(name, arguments, steps, flag):
    env = ms.from_gymnasium(name, **arguments)
    data = env.rollout(99, lambda data: data.update(env.full_action_spec.zero()))
    assert len(data) == steps
    assert [key for key in ("terminated", "truncated") if data["next", key][-1]] == [flag]


@pytest.mark.parametrize("space", [None, spaces.Box(0, 3, (2,), np.float64)])
def test_state(space):
    raw = Pair()
    with pytest.raises(ms.SpecError, match=r"needs a state\(\) method.*Pair has none"):
        ms.from_gymnasium(raw, state=True)
    with pytest.raises(TypeError, match="True or False as state, found 'level 1'"):
        ms.from_gymnasium(raw, state="level 1")
    raw.state, raw.state_space = lambda: np.full(2, raw.time, np.float64), space
    env = ms.from_gymnasium(gymnasium.Wrapper(raw), state=True)
    assert env.rollout(9)["next", "state"].tolist() == [[1, 1], [2, 2], [3, 3]]
    assert env.observation_spec["state"].is_in(torch.full((2,), 4.0).double()) == (space is None)


def test_it_runs_in_a_vector_as_alone():
    env = ms.from_gymnasium(Pair())
    with ms.SerialEnv(2, lambda: ms.from_gymnasium(Pair())) as vector:
        both = vector.rollout(4, lambda td: td.update(vector.full_action_spec.one()))
        assert vector.call("render", "ansi") == ["ansi"] * 2
    assert_close(both[1], env.rollout(4, lambda td: td.update(env.full_action_spec.one())))


def test_the_raw_env_is_rendered_and_closed():
    raw = Pair()
    with ms.from_gymnasium(raw) as env:
        assert env.unwrapped is raw
        assert env.render() == "human"
        raw.render_mode = "rgb_array"
        assert env.render() == "rgb_array"
    assert raw.closed


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"reward": lambda t: [1, 2, 3]}, r"one reward for all, or one for each of 2.*\(3,\)"),
        ({"terminated": lambda t: None}, "one flag for all.*None"),
        ({"observation": lambda t: (0,)}, "an observation for each of 2 agents, found 1"),
        ({"observation": lambda t: (0, np.zeros(3))}, r"agent 'agent_1'.*shape \(2,\)"),
        ({"sixth": lambda t: 0}, r"step\(\) to return 5 values.*found 6"),
    ],
)
def test_results_that_dont_fit_are_refused(changes, problem):
    with pytest.raises(ms.SpecError, match=problem):
        ms.from_gymnasium(Pair(**changes)).rollout(2)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: "CartPole-v1", ms.SpecError, "Box observations and Discrete.*single-agent"),
        (lambda: "Blackjack-v1", ms.SpecError, "single-agent"),
        (lambda: "Nowhere-v0", ms.SpecError, "unknown Gymnasium id 'Nowhere-v0'.*'package:id'"),
        (lambda: "gymnasium:Env", ms.SpecError, "behind the colon is read as an id"),
        (lambda: Pair, TypeError, "found the class Pair: call it"),
        (lambda: "no_package:Env-v0", ImportError, "no module 'no_package': install it"),
        (lambda: gymnasium.make_vec("CartPole-v1"), TypeError, "SerialEnv"),
        (lambda: ms.from_pettingzoo("mpe2.simple_v3").unwrapped, TypeError, "from_pettingzoo"),
    ],
)
def test_what_is_no_team_is_refused(make, error, text):
    with pytest.raises(error, match=text):
        ms.from_gymnasium(make())


def test_arguments_for_a_made_env_are_refused():
    with pytest.raises(TypeError, match="already made"):
        ms.from_gymnasium(Pair(), size=3)
