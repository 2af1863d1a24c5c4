"""`own_turns` against a plain loop over the steps."""

import pytest
import torch
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from marlspec import SerialEnv, from_pettingzoo, own_turns
from tests.adapters.pettingzoo.toys import BOTH_FORMS, InTurns, Role, box
from tests.training.arena import roles


def plain_turns(rollout, position):
    """For each move with an outcome: its step, the step of that outcome, and its reward."""
    rows, last = [], None
    for time, step in enumerate(rollout.unbind(0)):
        before, after = step["agents"][position], step["next", "agents"][position]
        if before.get("occupant", 0) != after.get("occupant", 0):
            last = None
        if before["mask"]:
            rows.append(last := [time, None, 0])
        if last is not None and last[1] is None:
            last[2] += after["reward"].item()
            if after["mask"] or not after["present"] or step["next", "done"]:
                last[1] = time
        if step["next", "done"]:
            last = None
    return [row for row in rows if row[1] is not None]


def assert_matches_the_loop(rollout):
    for position, turns in enumerate(own_turns(rollout)):
        rows = plain_turns(rollout, position)
        assert turns.batch_size == (len(rows),)
        for row, (time, stop, reward) in enumerate(rows):
            turn = turns[row]
            assert (turn.exclude("next") == rollout[time]["agents"][position]).all()
            expected = rollout[stop]["next", "agents"][position].exclude("reward")
            assert (turn["next"].exclude("reward") == expected).all()
            assert turn["next", "reward"].tolist() == [reward]


@settings(max_examples=30, phases=[Phase.generate])
@given(st.sampled_from(BOTH_FORMS), st.lists(roles(), max_size=3), st.integers(1, 14), st.data())
def test_any_rollout(toy, others, steps, data):
    raw = toy(Role(box(1)), Role(box(2)), *others, patient=data.draw(st.booleans()))
    env = from_pettingzoo(raw, roster=data.draw(st.sampled_from([None, 4])))
    env.set_seed(0)
    contiguous = data.draw(st.booleans())
    assert_matches_the_loop(
        env.rollout(steps, break_when_any_done=False, return_contiguous=contiguous)
    )


@pytest.mark.parametrize("sees", [box(2), spaces.Text(3), spaces.Sequence(box(1))], ids=str)
@pytest.mark.parametrize("contiguous", [True, False])
def test_rewards_between_turns_and_an_agent_that_never_moves(sees, contiguous):
    raw = InTurns(Role(sees), Role(sees), Role(sees, leaves=1), length=4, pay=lambda t, _: 10**t)
    env = from_pettingzoo(raw)
    contiguous &= not env.observation_spec.is_dynamic
    rollout = env.rollout(8, break_when_any_done=False, return_contiguous=contiguous)
    first, second, third = own_turns(rollout)
    assert first["next", "reward"].flatten().tolist() == [110, 11000] * 2
    assert second["next", "reward"].flatten().tolist() == [1100, 10000] * 2
    assert second["next", "truncated"].flatten().tolist() == [False, True] * 2
    assert third.batch_size == (0,) and third["next", "reward"].shape == (0, 1)
    assert_matches_the_loop(rollout)


def test_the_occupants_of_a_slot_keep_their_own_rewards():
    raw = InTurns(Role(), Role(leaves=2), Role(joins=3), length=4, pay=lambda t, _: 10**t)
    turns = own_turns(from_pettingzoo(raw, roster=2).rollout(4))[1]
    assert turns["occupant"].tolist() == [1, 2]
    assert turns["next", "reward"].flatten().tolist() == [100, 10000]


def test_the_loser_of_a_real_game_gets_its_reward():
    env = from_pettingzoo("classic/connect_four-v3")
    env.set_seed(0)
    rollout = env.rollout(99)
    kept = rollout.clone()
    turns = own_turns(rollout)
    assert sorted(agent["next", "reward"][-1].item() for agent in turns) == [-1, 1]
    for agent in turns:
        assert agent["next", "observed"].all() and agent["next", "terminated"][-1]
        assert torch.equal(agent["next", "observation"][:-1], agent["observation"][1:])
    assert (rollout == kept).all()


def test_one_env_of_a_vector():
    with SerialEnv(2, lambda: from_pettingzoo(InTurns(Role(), Role(box(3))))) as env:
        rollout = env.rollout(9, break_when_any_done=False)
    assert_matches_the_loop(rollout[1])
    for both, *each in zip(own_turns(rollout), own_turns(rollout[0]), own_turns(rollout[1])):
        assert (both == torch.cat(each)).all()


def test_a_padded_row_of_episodes():
    env = SerialEnv(2, lambda: from_pettingzoo("classic/tictactoe-v3"))
    env.set_seed(0)
    games = env.episodes(6)
    assert not games["filled"].all()
    for game in games.unbind(0):
        first, second = own_turns(game)
        assert len(first) + len(second) == game["filled"].sum()
        assert first["next", "terminated"][-1] and second["next", "terminated"][-1]


def test_another_group():
    rollout = from_pettingzoo(InTurns(), groups="agent").rollout(3)
    assert [len(turns) for turns in own_turns(rollout, "a_0")] == [1]
    with pytest.raises(KeyError, match=r"\('agents', 'mask'\)"):
        own_turns(rollout)
