"""`n_step` against a plain loop over each life."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack

import marlspec as ms
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box
from tests.training.arena import (
    Arena,
    cut,
    entries,
    envs,
    has_no_members,
    holed,
    odd_rollout,
    quickly,
    runs_of,
    tracks,
    with_few_flags,
    with_lists,
)

GAMMA = 0.5


def plain_group(rollout, n):
    """For each agent of one env, its entries before and after each step."""
    for (track,) in tracks(rollout):
        before, after = ([entries(row) for row in own.unbind(0)] for own in track.own.values())
        paid = [
            x if was or stays else 0 for x, was, stays in zip(track.reward, track.was, track.stays)
        ]
        ahead = [own | {"reward": [reward], "discount": [0]} for own, reward in zip(after, paid)]
        for row in before:
            row["valid"] = False
        for life in track.lives():
            for i, first in enumerate(life.moves):
                moves = []
                for move in life.moves[i : i + n]:
                    then = move.outcome
                    if then is None or not (track.terminated[then] or track.observed[then]):
                        break
                    moves.append(move)
                if moves:
                    then = moves[-1].outcome
                    before[first.time]["valid"] = True
                    ahead[first.time] = after[then] | {
                        "reward": [sum(GAMMA**k * move.reward for k, move in enumerate(moves))],
                        "discount": [0 if track.terminated[then] else GAMMA ** len(moves)],
                    }
        yield before, ahead


def plain_root(rollout, n):
    after = [entries(row) for row in rollout["next"].exclude("agents").unbind(0)]
    for time in range(len(after)):
        rows = []
        for row in after[time : time + n]:
            rows.append(row)
            if row["done"][0]:
                break
        found = row | {"discount": [0 if row["terminated"][0] else GAMMA ** len(rows)]}
        if "reward" in row:
            found["reward"] = [sum(GAMMA**k * own["reward"][0] for k, own in enumerate(rows))]
        yield found


def assert_matches_the_loop(rollout, n, held=None):
    result = ms.n_step(rollout if held is None else held, n, gamma=GAMMA)
    assert result.shape == rollout.shape and result.names == rollout.names
    for where in runs_of(rollout):
        run, found = rollout[where].clone(), result[where].clone()
        for step, source in zip(*(x.exclude("agents", "next").unbind(0) for x in (found, run))):
            assert entries(step) == entries(source)
        root = found["next"].exclude("agents").unbind(0)
        assert list(map(entries, root)) == list(plain_root(run, n))
        for agent, expected in enumerate(plain_group(run, n)):
            for side, rows in zip((found, found["next"]), expected):
                assert [entries(row[agent]) for row in side["agents"].unbind(0)] == rows
    return result


@quickly(max_examples=20)
@given(envs(), st.integers(1, 14), st.integers(1, 7), st.data())
def test_any_piece_of_any_rollout(env, steps, n, data):
    for _, piece in cut(env.rollout(steps, break_when_any_done=False), data):
        result = assert_matches_the_loop(piece, n)
        assert has_no_members(piece) and has_no_members(result)
        assert type(result["agents"]) is type(piece["agents"])
        values = torch.zeros(piece["agents"].shape)
        assert torch.equal(result["agents", "valid"], ms.gae(piece, values, values).valid)


@quickly(max_examples=12)
@given(envs(), st.integers(1, 4), st.data())
def test_padding_cuts_a_row_and_stays_as_it_is(env, n, data):
    rollout = holed(env.rollout(12, break_when_any_done=False), data)
    result, padding = assert_matches_the_loop(rollout, n), ~rollout["filled"]
    for key in ("agents", "valid"), ("next", "agents", "discount"), ("next", "discount"):
        assert not result[key][padding].any()
    assert not result["next", "agents", "reward"][padding].any()


@pytest.mark.parametrize("widths", [(1, 2, 1), (2, 2)])
def test_every_way_of_holding_a_rollout(widths):
    def run(**options):
        env = Arena(widths, (2,))
        env.set_seed(0)
        return env.rollout(7, break_when_any_done=False, **options)

    members = run()
    for side in members, members["next"]:
        side["agents"].unbind(-1)
    plain = run()
    for side in plain, plain["next"]:
        side["agents"] = lazy_stack(side["agents"].unbind(2), 2)
    for held in run(return_contiguous=False), members, plain, run().lock_():
        assert_matches_the_loop(run(), 3, held)


def test_shapes_that_change_over_time():
    rollout = Arena().rollout(7, break_when_any_done=False, return_contiguous=False)
    for size, step in enumerate(rollout.unbind(0)):
        for side in step, step["next"]:
            side["state"] = torch.ones(size)
            side["agents"][1]["seen"] = torch.ones(size)
    assert_matches_the_loop(rollout, 3)


@pytest.mark.parametrize("widths", [(1, 2, 1), (2, 2)])
def test_lists(widths):
    rollout = with_lists(Arena(widths, (2,)).rollout(9, break_when_any_done=False))
    result, before = assert_matches_the_loop(rollout, 3), entries(rollout)
    for side in result, result["next"]:
        for own in side["agents", "lists"].flatten():
            own.zero_()
    assert entries(rollout) == before


def test_flags_and_rewards_that_only_some_kinds_have():
    assert_matches_the_loop(with_few_flags(Arena().rollout(20, break_when_any_done=False)), 3)


def test_exclusive_keys_texts_and_a_state():
    assert_matches_the_loop(odd_rollout(), 3)


def test_whole_episodes_and_their_chunks():
    episodes = Arena(batch=(2,)).episodes(3)
    assert not episodes["filled"].all()
    for rows in episodes, ms.chunks(episodes, 3):
        assert_matches_the_loop(rows, 2)


def test_a_game_by_hand():
    rollout = ms.from_pettingzoo(InTurns(length=4, pay=lambda t, _: 10**t)).rollout(4)
    after = ms.n_step(rollout, 1000, gamma=0.5)["next", "agents"]
    moves = rollout["agents", "mask"]
    assert after["reward"][moves][:, 0].tolist() == [110 + 5500, 1100 + 5000, 11000, 10000]
    assert after["discount"][moves][:, 0].tolist() == [0.25, 0.25, 0.5, 0.5]


def test_every_group_looks_ahead_on_its_own():
    def run(groups):
        raw = Together(Role(box(1)), Role(box(2), leaves=3), length=6, pay=lambda t, _: t)
        env = ms.from_pettingzoo(raw, groups=groups)
        after = env.by_agent(ms.n_step(env.rollout(6), 2, gamma=GAMMA)["next"]).values()
        return [entries(own.select("reward", "discount", "done")) for own in after]

    assert run("kind") == run("all")
    assert run("kind")[1]["discount"] == [[0.25], [0], [0], [0], [0], [0]]


def test_it_is_a_copy():
    rollout = odd_rollout()
    before = entries(rollout.clone())
    ms.n_step(rollout, 2).zero_()
    assert entries(rollout) == before


def test_rewards_of_any_shape_and_dtype():
    rollout = Arena().rollout(12, break_when_any_done=False)
    expected = ms.n_step(rollout, 3, gamma=GAMMA)["next", "agents", "reward"]
    factors = torch.tensor([1, 2]), torch.tensor([3.0]).double(), torch.tensor([1, 4])
    for agent, factor in zip(rollout["next", "agents"].unbind(1), factors):
        agent["reward"] = agent["reward"].long() * factor
    found = ms.n_step(rollout, 3, gamma=GAMMA)["next", "agents"].unbind(1)
    for i, factor in enumerate(factors):
        torch.testing.assert_close(found[i]["reward"], expected[:, i] * factor)


def test_gradients_reach_each_reward_with_its_weight():
    rollout = ms.from_pettingzoo(Together(length=4)).rollout(4)
    reward = torch.ones(4, 2, 1, requires_grad=True)
    rollout["next", "agents", "reward"] = reward
    ms.n_step(rollout, 3, gamma=GAMMA)["next", "agents", "reward"][0, 0].backward()
    assert reward.grad[..., 0].T.tolist() == [[1, 0.5, 0.25, 0], [0] * 4]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("has", [["present", "mask", "observed", "reward", "flags"], ["mask"]])
def test_a_bad_reward_reaches_only_the_sums_that_hold_it(bad, has):
    rollout = Arena(has=has).rollout(24, break_when_any_done=False)
    key = ("next", "agents", "reward") if "reward" in has else ("next", "reward")

    def sums(value):
        rollout[key] = rollout[key].index_fill(0, torch.arange(0, 24, 5), value)
        after = ms.n_step(rollout, 4)["next"]
        return torch.cat(
            [after["agents", "reward"][..., 0], after.get("reward", torch.ones(24, 0))], 1
        )

    low, high = sums(0), sums(1)
    assert 0 < (low == high).sum() < low.numel()
    torch.testing.assert_close(sums(bad), low.where(low == high, bad), equal_nan=True)


def test_a_group_without_its_batch_dim_and_a_root_without_flags():
    done = torch.tensor([[0, 0], [1, 0], [0, 0]]).bool()[..., None]
    after = {"reward": torch.ones(3, 2, 1), "done": done, "terminated": done}
    rollout = TensorDict(agents={"action": torch.zeros(3, 2)}, next={"agents": after}, batch_size=3)
    after = ms.n_step(rollout, 3, gamma=GAMMA)["next"]
    assert after["agents", "reward"][..., 0].T.tolist() == [[1.5, 1, 1]] * 2
    assert after["discount"].tolist() == [[0], [0], [0.5]]


def test_bad_input():
    rollout = Arena(batch=(2,)).rollout(5, break_when_any_done=False)

    def refused(data, error, message, n=2, **options):
        with pytest.raises(error, match=message):
            ms.n_step(data, n, **options)

    refused(rollout, ValueError, "expected n of at least 1, found 0", n=0)
    refused(rollout, TypeError, "expected an int as n, found float", n=2.0)
    refused(rollout, ValueError, r"gamma in \[0, 1\], found 2", gamma=2)
    refused(rollout[0, 0], ValueError, r"time as its last batch dim, found .* batch size \(\)")
    refused(rollout[:, :0], ValueError, "at least one step")
    refused(rollout.permute(1, 0), ms.SpecError, "time as the last batch dim")
    refused(rollout.exclude("next"), KeyError, "'next'")
    refused(rollout.exclude(("next", "agents", "reward")), KeyError, "with a reward")
    parts = rollout.clone().set(("next", "reward", "cost"), torch.zeros(2, 5, 1))
    refused(parts, ms.SpecError, "'reward'.*expected a tensor")
    twice = ms.n_step(rollout, 2)
    refused(twice, ms.SpecError, "'discount'.*call n_step once")
    refused(twice.exclude(("next", "discount")), ms.SpecError, "'agents', 'discount'.*once")
    own = rollout.clone()
    own["agents"][..., 1]["valid"] = torch.ones(2, 5, 3)
    refused(own, ms.SpecError, r"\('agents', 'valid'\).*rename the entry")
