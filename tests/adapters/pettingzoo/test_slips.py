"""Slips that an env's author makes, and what they are told."""

import pytest

import marlspec as ms
from tests.envs.toys import Clock


def test_a_class_or_a_function_is_a_factory():
    assert len(ms.from_pettingzoo(Clock, limits=(4,)).rollout(9)) == 4


def test_a_file_name_is_not_a_module_name():
    with pytest.raises(ms.SpecError, match="without '.py'"):
        ms.from_pettingzoo("rescue.py")


def test_a_reset_without_agents_is_refused():
    raw = Clock()
    env = ms.from_pettingzoo(raw)
    raw.possible_agents = []
    with pytest.raises(ms.SpecError, match="env.agents empty"):
        env.reset()


def test_the_result_that_is_no_dict_is_named():
    class TeamReward(Clock):
        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, 1.0, *rest

    with pytest.raises(ms.SpecError, match="found float as item 1"):
        ms.from_pettingzoo(TeamReward()).rollout(1)


def test_the_check_warns_of_a_reward_for_nobody():
    class Typo(Clock):
        def step(self, actions):
            result = super().step(actions)
            result[1]["a0"] = 1.0
            return result

    with pytest.warns(UserWarning, match="dropped a reward for 'a0'"):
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
