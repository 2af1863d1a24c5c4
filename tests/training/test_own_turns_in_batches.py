"""`OwnTurns` against a plain loop over each life."""

import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tensordict import lazy_stack

import marlspec as ms
from tests.adapters.pettingzoo.toys import InTurns, Role, box
from tests.training.arena import (
    Arena,
    cut,
    entries,
    envs,
    quickly,
    tracks,
    with_few_flags,
    with_lists,
)


def plain_rows(own, times):
    """The track, the move and the reward of each move whose outcome is in `times`."""
    return [
        (track, move, move.reward)
        for track in own
        for life in track.lives()
        for move in life.moves
        if move.outcome in times
    ]


@quickly(max_examples=25)
@given(envs(), st.integers(1, 20), st.data())
def test_any_rollout_cut_anywhere(env, steps, data):
    rollout, turns = env.rollout(steps, break_when_any_done=False), ms.OwnTurns()
    everyone = tracks(rollout)
    for start, piece in cut(rollout, data):
        piece = piece.clone()
        for found, own in zip(turns(piece), everyone, strict=True):
            rows = plain_rows(own, range(start, start + piece.shape[-1]))
            assert found.batch_size == (len(rows),)
            assert found["next", "reward"].tolist() == [[reward] for *_, reward in rows]
            ends = [[track.terminated[move.outcome]] for track, move, _ in rows]
            assert found["next", "terminated"].tolist() == ends
            for name in own[0].own["before"].keys():
                expected = [
                    track.own["before"][name][move.time].tolist() for track, move, _ in rows
                ]
                assert found[name].tolist() == expected
            for name in own[0].own["after"].exclude("reward").keys():
                expected = [t.own["after"][name][move.outcome].tolist() for t, move, _ in rows]
                assert found["next", name].tolist() == expected
        # What is kept is a copy.
        piece.zero_()


@pytest.mark.parametrize("widths", [(1, 2, 1), (2, 2)])
def test_lists_and_flags_that_only_some_kinds_have(widths):
    rollout = with_lists(Arena(widths, (2,)).rollout(12, break_when_any_done=False))
    if len(set(widths)) > 1:
        with_few_flags(rollout)
    turns, everyone = ms.OwnTurns(), tracks(rollout)
    for start, stop in (0, 1), (1, 2), (2, 7), (7, 12):
        for found, own in zip(turns(rollout[:, start:stop]), everyone, strict=True):
            assert isinstance(found["lists"], ms.Ragged)
            rows = plain_rows(own, range(start, stop))
            for row, (track, move, reward) in zip(found.unbind(0), rows, strict=True):
                assert entries(row.exclude("next")) == entries(track.own["before"][move.time])
                added = {"reward": [reward], "terminated": [track.terminated[move.outcome]]}
                assert entries(row["next"]) == entries(track.own["after"][move.outcome]) | added


def test_vector_rewards_whose_size_differs_among_kinds():
    rollout = Arena().rollout(12, break_when_any_done=False)
    expected, factors = ms.own_turns(rollout), [torch.arange(1.0, size) for size in (3, 4, 3)]
    for agent, factor in zip(rollout["next", "agents"].unbind(1), factors):
        agent["reward"] = agent["reward"] * factor
    for found, own, factor in zip(ms.own_turns(rollout), expected, factors, strict=True):
        assert torch.equal(found["next", "reward"], own["next", "reward"] * factor)


@pytest.mark.parametrize("widths", [(1, 2, 1), (2, 2)])
@pytest.mark.parametrize("junk", [7.0, torch.nan])
def test_all_pieces_agree_and_ignore_what_lies_in_an_absent_agents_place(widths, junk):
    rollout, key = (
        Arena(widths).rollout(40, break_when_any_done=False),
        ("next", "agents", "reward"),
    )
    alive = rollout["agents", "present"] | rollout["next", "agents", "present"]
    shaped = rollout.clone().set(key, rollout[key].where(alive[..., None], junk))
    zeros = torch.zeros(alive.shape)
    earned, _, valid = ms.gae(rollout, zeros, zeros, gamma=0)
    assert not alive.all() and earned.any()
    assert torch.equal(ms.gae(shaped, zeros, zeros, gamma=0).target, earned)
    ahead = ms.n_step(shaped, 1)[key][..., 0]
    assert torch.equal(ahead[valid], earned[valid]) and not ahead[~alive].any()
    for agent, rows in enumerate(ms.own_turns(shaped)):
        after = rows["next"][rows["next", "observed"] | rows["next", "terminated"][:, 0]]
        assert torch.equal(after["reward"][:, 0], earned[valid[:, agent], agent])


@pytest.mark.parametrize("sees", [spaces.Text(3), spaces.Sequence(box(1), stack=True)], ids=str)
@pytest.mark.parametrize("batched", [False, True])
def test_observations_that_are_no_plain_tensors(sees, batched):
    def make():
        return ms.from_pettingzoo(InTurns(Role(sees), Role(sees), length=4))

    def seen(rows):
        return [[repr(row[key]) for key in ("observation", ("next", "reward"))] for row in rows]

    env, turns = ms.SerialEnv(2, make) if batched else make(), ms.OwnTurns()
    env.set_seed(0)
    rollout = env.rollout(4, return_contiguous=not env.observation_spec.is_dynamic)
    assert [len(own) for own in turns(rollout[..., :1])] == [0, 0]
    whole = [ms.own_turns(each) for each in (rollout.unbind(0) if batched else [rollout])]
    for agent, found in enumerate(turns(rollout[..., 1:])):
        assert seen(found) == [row for each in whole for row in seen(each[agent])]


def test_gradients_reach_the_moves_of_this_rollout():
    rollout, turns = ms.from_pettingzoo(InTurns()).rollout(6), ms.OwnTurns()
    weight = torch.ones(6, 2, requires_grad=True)
    for piece in (slice(3), slice(3, 6)):
        own = turns(rollout[piece].set(("agents", "log_prob"), weight[piece].square()))[0]
        own["log_prob"].sum().backward()
    assert weight.grad[:, 0].tolist() == [2, 0, 0, 0, 2, 0]


def test_a_rollout_that_does_not_follow_is_refused_and_changes_nothing():
    env = ms.from_pettingzoo(InTurns(Role(), Role(box(3))))
    rollout, turns, undisturbed = env.rollout(6), ms.OwnTurns(), ms.OwnTurns()
    head, rest = rollout[:3], rollout[3:]
    turns(head), undisturbed(head)
    three = ms.from_pettingzoo(InTurns(Role(), Role(), Role())).rollout(2)
    action, reward = ("agents", "action"), ("next", "agents", "reward")
    for wrong, message in [
        (rest.unsqueeze(0), r"batch size \(\) as in the last rollout, found.*size \(1,\)"),
        (three, "expected 2 agents.*found 3 agents"),
        (rest.exclude(action), r"\('agents', 'action'\).*int64.*found no such entry"),
        (rest.clone().set(("agents", "new"), rest[action]), "'new'.*expected no such entry"),
        (rest.clone().set(action, rest[action].float()), "int64.*found.*float32"),
        (rest.clone().set(reward, torch.ones(3, 2, 2)), r"'reward'.*shape \(1,\).*shape \(2,\)"),
        (head, "goes on from the last one"),
    ]:
        with pytest.raises(ms.SpecError, match=message):
            turns(wrong)
    for found, expected in zip(turns(lazy_stack(rest.unbind(0))), undisturbed(rest)):
        assert len(found) == 2 and (found == expected).all()
    assert [len(own) for own in turns(rollout)] == [3, 3]


def test_padded_rows_are_refused():
    episodes = Arena(batch=(2,)).episodes(2)
    with pytest.raises(ms.SpecError, match="'filled': expected consecutive rollouts"):
        ms.OwnTurns()(episodes)


def test_own_turns_leaves_out_the_padding_at_the_end():
    rollout = Arena().rollout(7, break_when_any_done=False)
    (padded,) = ms.chunks(rollout, 10)
    found = [entries(own) for own in ms.own_turns(padded)]
    assert found == [entries(own) for own in ms.own_turns(rollout)]
    padded["filled"][2] = False
    with pytest.raises(ms.SpecError, match="only after the last step, found it in step 2"):
        ms.own_turns(padded)
