"""The envs of a vector are filled together, and each still gives what it gives alone."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marlspec as ms
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box


def vector_of(*raws):
    waiting = iter(raws)
    return ms.SerialEnv(len(raws), lambda: ms.from_pettingzoo(next(waiting)))


class Sharing(Together):
    """All instances answer in the same dicts and arrays."""

    seen = {"a_0": np.zeros(2, np.float32), "a_1": np.zeros(2, np.float32)}
    paid = {}

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        for agent, array in self.seen.items():
            array[:] = observations[agent]
        self.paid.update(rewards)
        return self.seen, self.paid, *rest


def test_envs_may_share_their_arrays_and_dicts():
    steps = []
    for form in Together, Sharing:
        env = vector_of(form(), form(), form())
        steps.append(env.rand_step(env.reset(seed=0))["next", "agents"])
    assert (steps[0] == steps[1]).all()
    assert len(steps[1]["observation"].unique(dim=0)) == 3


def test_envs_of_a_vector_may_differ_in_all_but_their_specs():
    def raws():
        shifted = Role(does=spaces.Discrete(3, start=5))
        return (
            Together(Role(leaves=2), Role(box(3)), Role()),
            InTurns(Role(), Role(box(3)), Role(), pay=lambda t, _: np.array([t])),
            Together(shifted, Role(box(3), leaves=2), Role(joins=2)),
        )

    vector = vector_of(*raws())
    vector.set_seed(0)
    out = vector.rollout(9, break_when_any_done=False)
    for i, raw in enumerate(raws()):
        env = ms.from_pettingzoo(raw)
        current = env.reset(seed=i)
        for step in out[i].unbind(0):
            current["agents", "action"] = step["agents", "action"]
            assert (env.step(current)["next"] == step["next"]).all()
            current = env.reset() if current["next", "done"] else env.step_mdp(current)


@pytest.mark.parametrize("leaves", [1, 9])
def test_a_value_that_would_broadcast_is_refused_by_env_agent_and_key(leaves):
    def see(time, agent, value):
        return value[:1] if (time, agent) == (2, "a_2") else value

    roles = Role(leaves=leaves), Role(), Role()
    env = vector_of(Together(*roles), Together(*roles, see=see), Together(*roles))
    with pytest.raises(RuntimeError, match=r"env 1 .*agent 'a_2', key 'observation': expected sh"):
        env.rollout(3)


def test_an_env_between_two_others_may_rest():
    raws = Together(), Together(), Together()
    env = vector_of(*raws)
    step = env.rand_step(env.reset(seed=0).set("_step", torch.tensor([True, False, True])))
    assert [len(raw.received) for raw in raws] == [1, 0, 1]
    assert list(raws[2].received[0].values()) == step["agents", "action"][2].tolist()
    paid = [raws[2]._reward(agent) for agent in raws[2].agents]
    assert step["next", "agents", "reward"][2].flatten().tolist() == paid
