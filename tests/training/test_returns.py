"""`episode_returns` against the sum of each life's rewards."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import marlspec as ms
from tests.adapters.pettingzoo.toys import Role, Together
from tests.training.arena import (
    Arena,
    cut,
    envs,
    has_no_members,
    holed,
    quickly,
    runs_of,
    tracks,
    with_lists,
)


def summed(env, steps):
    return ms.TransformedEnv(env, ms.RewardSum()).rollout(steps, break_when_any_done=False)


@quickly(max_examples=25)
@given(envs(), st.integers(1, 20), st.data())
def test_any_piece_of_any_rollout(env, steps, data):
    rollout = summed(env, steps)
    lives = [[life for track in own for life in track.lives()] for own in tracks(rollout)]
    for start, piece in cut(rollout, data):
        times = range(start, start + piece.shape[-1])
        expected = [[life.total for life in own if life.end in times] for own in lives]
        assert [own.tolist() for own in ms.episode_returns(piece)] == expected
        assert has_no_members(piece)


@quickly(max_examples=15)
@given(envs(), st.data())
def test_padding_cuts_a_row_into_rollouts_of_their_own(env, data):
    rollout = holed(summed(env, 14), data)
    runs = [ms.episode_returns(rollout[where].exclude("filled")) for where in runs_of(rollout)]
    expected = [torch.cat(own).tolist() for own in zip(*runs)]
    assert [own.tolist() for own in ms.episode_returns(rollout)] == expected


def test_whole_episodes_have_a_return_each():
    episodes = ms.TransformedEnv(Arena(batch=(2,), has=["reward"]), ms.RewardSum()).episodes(5)
    assert not episodes["filled"].all()
    expected = episodes["next", "agents", "reward"].sum((1, 3))
    assert torch.equal(torch.stack(ms.episode_returns(episodes), 1), expected)


def test_a_dead_agent_counts_once():
    raw = Together(Role(), Role(leaves=2), length=4, pay=lambda t, _: t)
    returns = ms.episode_returns(summed(ms.from_pettingzoo(raw), 7))
    assert [own.tolist() for own in returns] == [[10], [3, 3]]


def test_vector_rewards_keep_their_dims():
    rollout = summed(ms.from_pettingzoo(Together(length=2, pay=lambda t, _: t)), 4)
    key = "next", "agents", "episode_reward"
    rollout[key] = rollout[key] * torch.tensor([1, 2])
    assert ms.episode_returns(rollout)[0].tolist() == [[3, 6], [3, 6]]


def test_lists_and_sums_whose_size_differs_among_kinds():
    rollout = summed(Arena(), 20)
    expected, factors = ms.episode_returns(rollout), [torch.arange(1.0, n) for n in (3, 4, 3)]
    for agent, factor in zip(with_lists(rollout)["next", "agents"].unbind(1), factors):
        agent["episode_reward"] = agent["episode_reward"] * factor
    for found, own, factor in zip(ms.episode_returns(rollout), expected, factors, strict=True):
        assert len(own) and torch.equal(found, own[:, None] * factor)


def test_a_newcomer_gets_nothing_of_what_the_root_got_before_it_came():
    rollout = summed(Arena(has=["present"]), 30)
    comes = rollout["next", "agents", "present"] & ~rollout["agents", "present"]
    assert (comes.any(-1) & rollout["episode_reward"][:, 0].bool()).any()
    step_by_step = zip(*(ms.episode_returns(step) for step in rollout.split(1)))
    for found, (track,) in zip(step_by_step, tracks(rollout), strict=True):
        expected = [life.total for life in track.lives() if life.end is not None]
        assert torch.cat(found).tolist() == expected


@pytest.mark.parametrize("has", [["reward"], []])
def test_it_asks_for_reward_sum(has):
    with pytest.raises(KeyError, match=r"'episode_reward'.*RewardSum"):
        ms.episode_returns(Arena(has=has).rollout(2))
