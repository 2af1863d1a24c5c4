import pickle
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl import envs as rl
from torchrl.collectors import Collector

import marlspec as ms
from tests.adapters.test_to_pettingzoo import BOX, LIVES, SPEAKER, Custom, Scripted, scripted


class Unlike(Scripted):
    def __init__(self, **of_a):
        super().__init__(LIVES)
        self.of_a = of_a

    def observation_space(self, agent):
        return self.of_a.get("observation", BOX) if agent == "a" else BOX

    def action_space(self, agent):
        return self.of_a.get("action", self.spaces[1]) if agent == "a" else self.spaces[1]


def counted(name):
    return ms.TransformedEnv(
        ms.from_pettingzoo(name), ms.Compose(ms.RewardSum(), ms.StepCounter(3))
    )


speaker = partial(ms.from_pettingzoo, SPEAKER)
tictactoe = partial(ms.from_pettingzoo, "classic/tictactoe-v3")
ENVS = {
    "ragged": speaker,
    "by kind": partial(speaker, groups="kind", state=True),
    "continuous": partial(speaker, continuous_actions=True),
    "transformed": partial(counted, SPEAKER),
    "deaths": partial(scripted, LIVES),
    "bounded beside unbounded": lambda: ms.from_pettingzoo(
        Unlike(observation=spaces.Box(-np.inf, np.inf, (2,)))
    ),
    "half-bounded actions": partial(scripted, LIVES, action=spaces.Box(0, np.inf, (2,))),
    "text": partial(scripted, LIVES, spaces.Dict(x=BOX, say=spaces.Text(4))),
    "dynamic": partial(scripted, LIVES, spaces.Sequence(BOX, stack=True), groups="agent"),
    "text actions": partial(scripted, LIVES, action=spaces.Text(4)),
    "batched custom": partial(Custom, masked=True, batch_size=(2,)),
    "tictactoe": tictactoe,
    "batched masks": partial(ms.SerialEnv, 2, tictactoe),
    "batched ragged": partial(ms.SerialEnv, 2, partial(counted, SPEAKER)),
    "batched by kind": partial(ms.SerialEnv, 3, partial(speaker, groups="kind")),
    "custom masks": partial(Custom, masked=True),
    "exclusive": partial(Custom, exclusive=True),
    "consolidated": lambda: ms.TransformedEnv(Custom(exclusive=True), ms.Consolidate()),
    "root flags": partial(Custom, "root"),
    "agent flags": partial(Custom, "agents"),
}


def collect(env, frames, policy=None):
    collector = Collector(env, policy, frames_per_batch=frames, total_frames=2 * frames)
    batches = [batch.clone() for batch in collector]
    collector.shutdown()
    return batches


@pytest.mark.parametrize("name", ENVS)
def test_torchrls_check(name):
    env = ms.to_torchrl(ENVS[name]())
    assert isinstance(env, rl.EnvBase)
    rl.check_env_specs(env)


@pytest.mark.parametrize("name", ENVS)
def test_the_collector_has_one_trajectory_per_episode(name):
    """With no policy, too: an adapted env raises at any illegal action."""
    batch, _ = collect(ms.to_torchrl(ENVS[name]()), 30)
    ids, done = batch["collector", "traj_ids"], batch["next", "done"].squeeze(-1)
    assert torch.equal(ids[..., 1:] != ids[..., :-1], done[..., :-1])


def test_a_death_is_in_the_data_but_ends_nothing():
    env = ms.to_torchrl(scripted(LIVES))
    batch, _ = collect(env, 10, env.rand_action)
    assert batch["collector", "traj_ids"].tolist() == [0] * 5 + [1] * 5
    assert batch["next", "agents", "done"][:, 0, 0].tolist() == [False, *[True] * 4] * 2
    assert batch["agents", "done"][:, 0, 0].tolist() == [False, False, True, True, True] * 2


@pytest.mark.parametrize("name", ["ragged", "by kind", "batched masks", "batched ragged"])
def test_rollouts_equal_ours(name):
    ours, theirs = ENVS[name](), ms.to_torchrl(ENVS[name]())
    for env in ours, theirs:
        env.set_seed(5)
    expected, found = (env.rollout(30, break_when_any_done=False) for env in (ours, theirs))
    for time in range(30):
        assert (expected[..., time] == found[..., time]).all()


def test_under_torchrls_own_transforms_and_vector_env():
    def make():
        return ms.to_torchrl(speaker(groups="kind"))

    env = rl.TransformedEnv(rl.SerialEnv(2, make), rl.StepCounter(4))
    rl.check_env_specs(env)
    assert env.rollout(10).shape == (2, 4)
    masked = rl.TransformedEnv(ms.to_torchrl(tictactoe()), rl.StepCounter())
    assert masked.rollout(40, break_when_any_done=False)["next", "done"].any()


def test_a_box_beside_a_discrete_needs_groups_by_kind():
    with pytest.raises(ms.SpecError, match=r"'agents', 'action'.*groups=\"kind\""):
        ms.to_torchrl(ms.from_pettingzoo(Unlike(action=BOX)))
    env = ms.to_torchrl(ms.from_pettingzoo(Unlike(action=BOX), groups="kind"))
    assert env.group_map == {"kind_0": ["a"], "kind_1": ["b", "c"]}


def test_the_action_spec_draws_legal_actions_and_pickles_without_the_env():
    env = ms.to_torchrl(Custom(masked=True))
    env.reset()
    assert all(env.full_action_spec.clone().rand()["agents", "action"].all() for _ in range(30))
    copy = pickle.loads(pickle.dumps(env.full_action_spec))
    assert ms.from_torchrl(copy) == env.source.full_action_spec


def test_closing_reaches_our_env():
    closed = []
    inner = Custom()
    inner.close = lambda: closed.append(True)
    ms.to_torchrl(inner).close()
    assert closed
