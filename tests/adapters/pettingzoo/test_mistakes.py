"""Slips that an env's author makes, and what they are told."""

import copy
import re
import warnings

import gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from mpe2 import simple_spread_v4
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper, MultiEpisodeEnv
from shimmy import OpenSpielCompatibilityV0

import marlspec as ms
from marlspec.envs.check.specs import audit_env
from tests.adapters.pettingzoo import mistakes
from tests.adapters.pettingzoo.oracle import play_beside
from tests.adapters.pettingzoo.toys import BOTH_FORMS, InTurns, Role, Together, box
from tests.envs.toys import Clock

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both_forms = pytest.mark.parametrize("toy", BOTH_FORMS)


def test_a_class_or_a_function_is_a_factory():
    assert len(ms.from_pettingzoo(Clock, limits=(4,)).rollout(9)) == 4


def test_a_file_name_is_not_a_module_name():
    with pytest.raises(ms.SpecError, match="without '.py'"):
        ms.from_pettingzoo("rescue.py")


def test_the_result_that_is_no_dict_is_named():
    class TeamReward(Clock):
        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, 1.0, *rest

    with pytest.raises(ms.SpecError, match="found float as item 1"):
        ms.from_pettingzoo(TeamReward()).rollout(1)


def test_the_check_finds_a_reward_for_nobody():
    class Typo(Clock):
        def step(self, actions):
            result = super().step(actions)
            result[1]["a0"] = 1.0
            return result

    with pytest.raises(ms.SpecError, match="expected no reward for 'a0'"):
        ms.check_env_specs(ms.from_pettingzoo(Typo()), steps=3)


def test_the_check_warns_of_an_agent_that_comes_back():
    class Revival(Clock):
        def step(self, actions):
            self.agents = list(self.possible_agents)
            result = super().step({"a_1": 0} | actions)
            if self.t == 1:
                result[2]["a_1"] = True
                self.agents.remove("a_1")
            return result

    with pytest.warns(UserWarning, match="step 2, agent 'a_1'.*came back"):
        ms.check_env_specs(ms.from_pettingzoo(Revival()), steps=3)


def run(env, steps=100, **arguments):
    """A seeded rollout, which gives no warning, and the texts of a check's."""
    env.set_seed(0)
    data = env.rollout(steps, **arguments)
    with warnings.catch_warnings(record=True, action="always") as caught:
        ms.check_env_specs(env, steps=len(data))
    return data, "\n".join(str(warning.message) for warning in caught)


def returns(data):
    return data["next", "agents", "reward"].sum(0).squeeze(-1).tolist()


# Rewards in turns


def rounds(*mixins):
    """Three rounds, each of which pays 1 and 2."""

    def pay(step, agent):
        return 0 if step % 2 else 1 + int(agent[-1])

    return mistakes.mixed(InTurns, *mixins)(pay=pay)


@pytest.mark.parametrize(
    ("slip", "expected", "sums"),
    [
        (mistakes.Cleared, [3, 6], "add up to 0, and last.. gives 6"),
        (mistakes.Tenfold, [30, 60], "add up to 6, and last.. gives 60"),
        (mistakes.PaidAgain, [3, 8], "add up to 6, and last.. gives 8"),
    ],
)
def test_last_is_the_truth_about_rewards(slip, expected, sums):
    env = ms.from_pettingzoo(rounds(slip))
    data, told = run(env)
    assert returns(data) == expected
    assert "but last() gives" in told and re.search(f"agent 'a_1', key 'reward'.*{sums}", told)


@pytest.mark.parametrize("unit", [np.float32(0.1), 1e-9, -np.inf, np.nan])
def test_rounding_and_odd_numbers_are_no_disagreement(unit):
    env = ms.from_pettingzoo(InTurns(pay=lambda step, _: unit * step))
    data = env.rollout(9)
    assert not any("last()" in line for line in audit_env(env, steps=6).warnings)
    assert returns(data) == pytest.approx([21 * unit] * 2, nan_ok=True, abs=0, rel=1e-6)


def test_tiny_rewards_that_are_cleared_are_not_taken_for_rounding():
    data, told = run(
        ms.from_pettingzoo(mistakes.mixed(InTurns, mistakes.Cleared)(pay=lambda *_: 1e-9))
    )
    assert told and returns(data) == pytest.approx([6e-9] * 2, abs=0, rel=1e-6)


def test_a_reward_that_a_none_step_declares_is_no_disagreement():
    class Inheritance(InTurns):
        def step(self, action):
            super().step(action)
            if action is None:
                self.rewards = dict.fromkeys(self.agents, 5)
                self._accumulate_rewards()

    data, told = run(ms.from_pettingzoo(Inheritance(length=2, pay=lambda *_: 1)))
    assert (returns(data), told) == ([2, 7], "")


def test_an_env_without_the_table_that_last_reads_goes_by_its_rewards():
    class Bare(InTurns):
        def last(self, observe=True):
            return self._sums

        def step(self, action):
            self._cumulative_rewards = dict.fromkeys(self.agents, 0)
            super().step(action)
            del self._cumulative_rewards

        def reset(self, seed=None, options=None):
            super().reset(seed, options)
            del self._cumulative_rewards

    data, told = run(ms.from_pettingzoo(Bare(pay=lambda *_: 1)))
    assert returns(data) == [6, 6] and "last() raised" in told


def test_an_agent_that_gets_no_last_turn_keeps_its_reward():
    class Abrupt(InTurns):
        def step(self, action):
            super().step(action)
            self.agents = [] if self.time == 2 else self.agents

    data, told = run(ms.from_pettingzoo(Abrupt(length=2, pay=lambda *_: 1)))
    assert returns(data) == [2, 2] and "no further turn" in told


def test_a_reward_after_the_last_turn_is_refused():
    class Pension(InTurns):
        def step(self, action):
            super().step(action)
            self.rewards["a_1"] = 3 * (self.time == 3)

        def _accumulate_rewards(self):
            pass

    with pytest.raises(ms.SpecError, match="'a_1', who has left, found 3.0: keep the agent pres"):
        run(ms.from_pettingzoo(Pension(Role(), Role(leaves=1), pay=lambda *_: 0)))


def test_openspiel_pays_the_loser_twice():
    def make():
        return OpenSpielCompatibilityV0(game_name="tic_tac_toe")

    def first_free(data):
        return data.set(("agents", "action"), data["agents", "action_mask"].int().argmax(-1))

    data, told = run(ms.from_pettingzoo(make()), policy=first_free)
    assert returns(data) == [1, -2]
    assert re.search("add up to -?1 between two turns, but last.. gives -?2", told)


# The end of an episode


def test_an_episode_lasts_as_long_as_agent_iter():
    data, told = run(ms.from_pettingzoo(MultiEpisodeEnv(simple_spread_v4.env(max_cycles=5), 3)))
    assert data["next", "done"].flatten().tolist() == [False] * 44 + [True]
    assert "came back at once" in told


def test_an_agent_iter_of_its_own_is_obeyed_and_can_be_copied():
    class Brief(InTurns):
        def agent_iter(self):
            yield from super().agent_iter(3)

    env = ms.from_pettingzoo(Brief(pay=lambda *_: 0))
    for each in (env, copy.deepcopy(env)):
        assert each.rollout(9)["next", "truncated"].flatten().tolist() == [False, False, True]


@both_forms
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_all_ends_the_episode(toy, flag):
    raw = mistakes.mixed(toy, mistakes.EndsForAll)(length=3, pay=lambda *_: 0)
    raw.hooks["all_flag"] = flag
    data, told = run(ms.from_pettingzoo(raw))
    last, other = data["next"][-1], {"terminated", "truncated"}.difference([flag]).pop()
    assert len(data) == 3 and "flag" not in told
    assert last[flag] and last["agents", flag].all() and not last["agents", other].any()


def test_all_may_be_the_only_key():
    def edit(step, observations, rewards, terminations, truncations, infos):
        terminations.clear(), truncations.clear()
        terminations["__all__"] = step == 2

    env = ms.from_pettingzoo(Together(edit=edit))
    assert len(env.rollout(9)) == 2
    ms.check_env_specs(env, steps=5)


# What the data has no place for


def from_step_3(part, **entries):
    return {"edit": lambda step, *told: step >= 3 and told[part].update(entries)}


def late_wrapping(step, agent, value):
    return {"observation": value, "action_mask": [1, 0, 0]} if step >= 3 else value


def masks_for(does, mask):
    return {"roles": [Role(does=does)], "tell": lambda *_: {"action_mask": mask}}


def adapted(hooks):
    hooks = dict(hooks)
    info, roles = hooks.pop("info", None), hooks.pop("roles", ())
    return ms.from_pettingzoo(Together(*roles, **hooks), info=info)


def seeing(space, value, **hooks):
    return {"roles": [Role(space)], "see": lambda *_: value} | hooks


WRAPPED = {"observation": np.zeros(2, np.float32), "action_mask": np.int8([1, 0, 0])}
TALK = spaces.Tuple([spaces.Discrete(2), spaces.Text(2)])
BYTE, LIST = spaces.Box(0, 255, (1,), np.uint8), spaces.Sequence(box(1), stack=True)


@pytest.mark.parametrize(
    ("hooks", "problem"),
    [
        (from_step_3(4, a_1={"action_mask": [1, 0, 0]}), "'a_1'.*a mask in the info, but"),
        ({"see": late_wrapping}, "a mask in the observation, but the first reset gave none"),
        (masks_for(spaces.Sequence(spaces.Discrete(2)), (3, None)), "None as the length"),
        (masks_for(TALK, (None, (1, None))), "None as the mask for Text"),
        (
            seeing(
                box(2), WRAPPED, masks="observation", tell=lambda *_: {"action_mask": [0, 1, 1]}
            ),
            "both allow, found none",
        ),
        (seeing(box(2), WRAPPED | {"goal": 1}, masks="observation"), "'goal'.*undeclared"),
        (seeing(BYTE, np.array([300])), "'a_0'.*values that uint8 holds, found 300"),
        (seeing(BYTE, [0.9]), "values that uint8 holds, found 0.9"),
        (seeing(spaces.MultiBinary(1), np.array([np.nan])), "values that int8 holds, found nan"),
        (seeing(box(1), np.array([1e300])), r"values that float32 holds, found 1e\+300"),
        (seeing(LIST, np.array([[1e300]])), r"values that float32 holds, found 1e\+300"),
        (seeing(LIST, np.ones((2, 3), np.float32)), r"shape \(-1, 1\), found \(2, 3\)"),
        (seeing(box(2), np.array([1, 2], object)), "found an array of dtype object"),
        (from_step_3(1, team=1.0), "no reward for 'team', who is not in the env, found 1.0"),
        (from_step_3(4, a_0="hit") | {"info": True}, "'a_0'.*a dict as an agent's info, found str"),
        (
            {"tell": lambda step, _: {"car": {"speed": 1.5 * step if step else 0}}, "info": True},
            r"int64 holds.*found 1.5: pass info=.\('car', 'speed'\): spec",
        ),
    ],
)
def test_what_would_be_lost_is_refused(hooks, problem):
    with pytest.raises(ms.SpecError, match=problem):
        adapted(hooks).rollout(5, return_contiguous=False)


@pytest.mark.parametrize(
    ("hooks", "warning"),
    [
        (masks_for(box(2), [1, 0]) | {"see": lambda *told: told[-1]}, "no options to mask"),
        (masks_for(spaces.Discrete(2), [0, 0]), "nothing is legal"),
        (from_step_3(0, common=np.ones(2)), "'observation': left out what is under 'common'"),
        (from_step_3(2, env=True), "'done': left out what is under 'env'"),
    ],
)
def test_only_the_check_tells_of_what_pettingzoos_loop_ignores_too(hooks, warning):
    assert warning in run(adapted(hooks))[1]


@pytest.mark.parametrize("roster", [None, 2])
@pytest.mark.parametrize("reward", [1, np.float32([-1]), np.nan])
def test_a_reward_for_one_who_has_left_is_refused(roster, reward):
    def paying(amount):
        raw = Together(Role(), Role(leaves=1), **from_step_3(1, a_1=amount))
        return ms.from_pettingzoo(raw, roster=roster)

    assert len(paying(0).rollout(9)) == 6
    with pytest.raises(ms.SpecError, match="'a_1', who has left.*keep the agent present"):
        paying(reward).rollout(9)


def test_two_masks_both_hold():
    seen = WRAPPED | {"action_mask": np.int8([1, 1, 0])}
    hooks = seeing(box(2), seen, masks="observation", tell=lambda *_: {"action_mask": [0, 1, 1]})
    data = adapted(hooks).rollout(3)["agents"]
    assert data["action_mask"].tolist() == [[[False, True, False]]] * 3
    assert (data["action"] == 1).all()


@pytest.mark.parametrize("shape", [(3, 4), 12])
def test_a_mask_over_combinations_stays_in_the_observation(shape):
    sees = spaces.Dict(observation=box(2), action_mask=spaces.MultiBinary(shape))
    env = ms.from_pettingzoo(Together(Role(sees, spaces.MultiDiscrete([3, 4]))))
    agents = env.rollout(2)["agents"]
    assert "action_mask" not in agents.keys()
    assert agents["observation", "action_mask"].shape[2:] == sees["action_mask"].shape


@both_forms
@pytest.mark.parametrize(
    ("later", "key"),
    [(Role(does=spaces.Discrete(3, start=-1)), "action"), (Role(box(2, high=5)), "observation")],
)
def test_the_check_finds_a_space_that_changes_at_a_reset(toy, later, key):
    class Levels(toy):
        def reset(self, seed=None, options=None):
            if self.received:
                self.roles["a_1"] = later
            return super().reset(seed, options)

        def _take(self, actions):
            self.received.append(actions)
            self.time += 1

    with pytest.raises(ms.SpecError, match=f"'a_1', key '{key}': expected the space of the first"):
        ms.check_env_specs(ms.from_pettingzoo(Levels(length=2)), steps=4)


def test_infos_that_were_not_asked_for_are_not_told_of():
    assert run(ms.from_pettingzoo(Together(**from_step_3(4, common=np.ones(2)))))[1] == ""


# Infos


@both_forms
def test_infos_that_are_no_agents_are_kept_at_the_root(toy):
    env = ms.from_pettingzoo(mistakes.mixed(toy, mistakes.CommonInfos)(length=2), info=True)
    assert list(env.rollout(2)["next", "info"]) == [{"common": {"time": t}} for t in (1, 2)]
    ms.check_env_specs(env, steps=3)
    assert ms.to_pettingzoo(env).reset()[1]["common"] == {"time": 0}
    with ms.SerialEnv(2, lambda: ms.from_pettingzoo(type(env.unwrapped)(), info=True)) as vector:
        assert list(vector.reset()["info"]) == [{"common": {"time": 0}}] * 2


def test_infos_that_are_no_agents_may_come_late():
    data = adapted(from_step_3(4, common={"won": True}) | {"info": True}).rollout(3)
    assert list(data["next", "info"]) == [{}, {}, {"common": {"won": True}}]


def test_a_missing_info_is_missing_again_through_to_pettingzoo():
    told = {"health": 0, "car": {"speed": 0.0}, "_health": "own"}
    raw = Together(tell=lambda step, _: {} if step else told)
    env = ms.to_pettingzoo(ms.from_pettingzoo(raw, info=True))
    assert env.reset()[1]["a_0"] == told
    assert env.step(dict.fromkeys(env.agents, 0))[4]["a_0"] == {}


def test_large_floats_in_infos_stay_exact():
    def tell(step, agent):
        return {"time": 1766000000.25 + step if agent == "a_0" else 0.5, "gold": 0.5 + step * 2**24}

    info = ms.from_pettingzoo(Together(tell=tell), info=True).rollout(2)["agents", "info"][:, 0]
    assert info["time"].tolist() == [1766000000.25, 1766000001.25]
    assert info["gold"].dtype is torch.float32 and info["gold"].tolist() == [0.5, 0]
    assert list(info["other"]) == [{}, {"gold": 2**24 + 0.5}]
    assert info["_gold"].tolist() == [True, False]


# Resets


@both_forms
def test_reset_options_serve_every_reset_without_its_own(toy):
    needy = mistakes.mixed(toy, mistakes.NeedsOptions)
    with pytest.raises(TypeError, match="pass reset_options="):
        ms.from_pettingzoo(needy())
    raw = needy(length=2)
    env = ms.from_pettingzoo(raw, reset_options={"level": 1})
    env.rollout(3, break_when_any_done=False)
    env.rollout(3, break_when_any_done=False, options={"level": 2})
    env.reset()
    assert raw.levels == [1, 1, 1, 2, 2, 1]
    with ms.SerialEnv(2, lambda: ms.from_pettingzoo(needy, reset_options={"level": 1})) as vector:
        ms.check_env_specs(vector, steps=8)


@both_forms
def test_an_env_that_needs_a_seed_gets_a_new_one_each_time(toy):
    raws = [mistakes.mixed(toy, mistakes.NeedsSeed)() for _ in range(2)]
    for raw in raws:
        ms.from_pettingzoo(raw).reset()
    assert len({seed for raw in raws for seed, _ in raw.resets}) == 4


# Forms


@both_forms
@pytest.mark.parametrize("roster", [None, 2])
def test_vector_rewards(toy, roster):
    make = mistakes.mixed(toy, mistakes.VectorRewards)
    env = ms.from_pettingzoo(make(), roster=roster)
    assert env.full_reward_spec["agents", "reward"].shape == (2, 2)
    play_beside(env, make())
    ms.check_env_specs(env, steps=3)


def test_a_reward_of_another_shape_than_its_space_is_refused():
    raw = Together(pay=lambda *_: 1)
    raw.reward_space = lambda agent: box(2)
    with pytest.raises(ms.SpecError, match=r"'a_0'.*shape \(2,\) as in reward_space, found shape"):
        ms.from_pettingzoo(raw).rollout(1)


def test_a_wrapper_that_weighs_the_rewards_must_declare_their_space():
    class Weighing(BaseParallelWrapper):
        def step(self, actions):
            seen, rewards, *rest = self.env.step(actions)
            return seen, {agent: np.dot(own, (1, 10)) for agent, own in rewards.items()}, *rest

    def rewards(env):
        return ms.from_pettingzoo(env).rollout(2)["next", "agents", "reward"][:, 0].tolist()

    raw = Together(pay=lambda time, _: np.float32([time, 1]))
    raw.reward_space = lambda agent: box(2)
    assert rewards(BaseParallelWrapper(raw)) == [[1, 1], [2, 1]]
    weighing = Weighing(raw)
    with pytest.raises(ms.SpecError, match="a wrapper .* must define its own reward_space"):
        rewards(weighing)
    weighing.reward_space = lambda agent: box(1)
    assert rewards(weighing) == [[11], [12]]


def spaceless(**attributes):
    toy = type("Toy", (ParallelEnv,), {"reset": Clock.reset, "step": Clock.step} | attributes)()
    vars(toy).update(vars(Clock()), possible_agents=["a_0"], _observe=dict, _infos=lambda _: {})
    return toy


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({}, ms.SpecError, r"no observation_space for agent 'a_0': define observation_space\(self"),
        ({"observation_space": box(2)}, ms.SpecError, "expected a method as .* found Box: define"),
        (
            dict.fromkeys(["observation_space", "action_space"], lambda *_: gym.spaces.Discrete(2)),
            TypeError,
            "found Discrete of the old gym package: import spaces from gymnasium",
        ),
    ],
)
def test_missing_and_old_spaces_are_named(attributes, error, message):
    with pytest.raises(error, match=message), warnings.catch_warnings(action="ignore"):
        ms.from_pettingzoo(spaceless(**attributes))


@both_forms
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda raw: raw.agents.clear(), "empty: reset.. must list there the agents who start"),
        (lambda raw: delattr(raw, "agents"), "found none: set self.agents = "),
        (lambda raw: vars(raw).update(agents=(same := []), possible_agents=same), "copy of"),
    ],
)
def test_a_reset_without_agents_names_its_cause(toy, spoil, message):
    class Empty(toy):
        def reset(self, seed=None, options=None):
            result = super().reset(seed, options)
            spoil(self)
            return result

    with pytest.raises(ms.SpecError, match=message):
        ms.from_pettingzoo(Empty()).reset()
