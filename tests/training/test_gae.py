"""`gae` against a plain loop over each life, and against TorchRL's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack
from torchrl.objectives.value import GAE

import marlspec as ms
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box
from tests.training.arena import (
    EXTRAS,
    Arena,
    cut,
    envs,
    has_no_members,
    holed,
    quickly,
    runs_of,
    tracks,
    vector,
    with_few_flags,
    with_lists,
)


def plain_gae(rollout, values, next_values, gamma, lmbda):
    """The advantage of each valid move, by its env, step and agent."""
    values, next_values = (
        x.reshape(-1, *rollout["agents"].shape[-2:]).tolist() for x in (values, next_values)
    )
    found = {}
    for agent, own in enumerate(tracks(rollout)):
        for env, track in enumerate(own):
            for life in track.lives():
                later = 0
                for move in reversed(life.moves):
                    then = move.outcome
                    if then is None or not (track.terminated[then] or track.observed[then]):
                        later = 0
                        continue
                    rest = 0 if track.terminated[then] else next_values[env][then][agent]
                    error = move.reward + gamma * rest - values[env][move.time][agent]
                    later = found[env, move.time, agent] = error + gamma * lmbda * later
    return found


def assert_matches_the_loop(rollout, tail=(), held=None):
    shape = rollout["agents"].shape
    values, next_values = torch.randn(2, *shape, *tail, dtype=torch.float64)
    result = ms.gae(rollout if held is None else held, values, next_values, gamma=0.9, lmbda=0.7)
    assert {part.shape for part in result} == {values.shape}
    expected, valid = torch.zeros(2, shape[:-2].numel(), *shape[-2:], dtype=torch.float64)
    for place, advantage in plain_gae(rollout, values, next_values, 0.9, 0.7).items():
        expected[place], valid[place] = advantage, 1
    assert torch.equal(result.valid, valid.bool().reshape(values.shape))
    torch.testing.assert_close(result.advantage, expected.reshape(values.shape), equal_nan=True)
    expected = values + result.advantage
    torch.testing.assert_close(result.target, expected, rtol=0, atol=0, equal_nan=True)


@quickly(max_examples=25)
@given(envs(), st.integers(1, 20), st.sampled_from([(), (1,)]), st.data())
def test_any_piece_of_any_rollout(env, steps, tail, data):
    for _, piece in cut(env.rollout(steps, break_when_any_done=False), data):
        assert_matches_the_loop(piece, tail)
        assert has_no_members(piece)


@pytest.mark.parametrize("widths", [(1, 2, 1), (2, 2)])
def test_every_way_of_holding_a_rollout(widths):
    def run(**options):
        return Arena(widths, (2,)).rollout(9, break_when_any_done=False, **options)

    rollout, steps, members = run(), run(return_contiguous=False), run()
    members["agents"].unbind(-1)
    plain = run()
    for side in plain, plain["next"]:
        side["agents"] = lazy_stack(side["agents"].unbind(2), 2)
    for held in steps, members, plain, with_lists(run()):
        assert_matches_the_loop(rollout, held=held)
    assert all(map(has_no_members, steps.tensordicts))


def test_other_keys_may_differ_from_step_to_step():
    rollout = Arena().rollout(9, break_when_any_done=False)
    steps = [step.clone() for step in rollout.unbind(0)]
    for time, step in enumerate(steps):
        step[f"note_{time}"] = torch.zeros(time)
        step["next", "agents"][1]["seen"] = torch.zeros([1] * time)
    assert_matches_the_loop(rollout, held=lazy_stack(steps))


def test_flags_and_rewards_that_only_some_kinds_have():
    assert_matches_the_loop(with_few_flags(Arena().rollout(20, break_when_any_done=False)))


def test_it_equals_torchrl_where_everyone_always_acts():
    cut_off = Together(Role(), Role(box(3)), length=5)
    ending = Together(Role(leaves=7), Role(box(3), leaves=7), length=9)
    rollout = vector(*map(ms.from_pettingzoo, (cut_off, ending))).rollout(
        23, break_when_any_done=False
    )
    values, next_values = torch.randn(2, 2, 23, 2, 1)
    following = {name: rollout["next", "agents", name] for name in ("reward", "done", "terminated")}
    assert following["terminated"].any() and (following["done"] & ~following["terminated"]).any()
    dense = TensorDict(
        state_value=values, next=following | {"state_value": next_values}, batch_size=(2, 23)
    )
    GAE(gamma=0.99, lmbda=0.95, value_network=None)(dense)
    advantage, target, valid = ms.gae(rollout, values, next_values)
    assert valid.all()
    torch.testing.assert_close(advantage, dense["advantage"], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(target, dense["value_target"], atol=1e-4, rtol=1e-4)


def test_a_game_by_hand():
    env = ms.from_pettingzoo(InTurns(length=4, pay=lambda t, _: 10**t))
    values = torch.zeros(4, 2)
    target = ms.gae(env.rollout(4), values, values + 2, gamma=0.5, lmbda=1).target
    last = [11000 + 1, 10000 + 1]
    assert target.tolist() == [
        [110 + 1 + last[0] / 2, 0],
        [0, 1100 + 1 + last[1] / 2],
        [last[0], 0],
        [0, last[1]],
    ]


def test_estimates_that_are_not_used_may_be_anything():
    rollout = Arena().rollout(30, break_when_any_done=False)
    values, next_values = torch.randn(2, 30, 3, requires_grad=True)
    expected = ms.gae(rollout, values, next_values)
    values = values.where(rollout["agents", "mask"], torch.nan)
    next_values = next_values.where(rollout["next", "agents", "observed"], torch.inf)
    found = ms.gae(rollout, values, next_values)
    assert torch.equal(found.advantage, expected.advantage)
    assert not found.advantage.requires_grad and not found.target.requires_grad


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_stays_in_its_episode(bad):
    env = ms.from_pettingzoo(Together(Role(), length=2, pay=lambda *_: 1))
    values, next_values = torch.zeros(2, 6, 1)
    next_values[-1] = bad
    rollout = env.rollout(6, break_when_any_done=False)
    found = ms.gae(rollout, values, next_values, gamma=1, lmbda=1).advantage[:, 0]
    torch.testing.assert_close(found, torch.tensor([2, 1, 2, 1, bad, bad]), equal_nan=True)
    assert ms.gae(rollout, values, next_values, lmbda=0).advantage[:5, 0].tolist() == [1] * 5
    assert ms.gae(rollout, values, next_values, gamma=0).advantage[:, 0].tolist() == [1] * 6


@quickly(max_examples=15)
@given(envs(), st.sampled_from([torch.nan, torch.inf]), st.data())
def test_a_bad_reward_reaches_only_the_returns_that_hold_it(env, bad, data):
    rollout = env.rollout(16, break_when_any_done=False)
    key = ("next", "reward") if "reward" in env.reward_keys else ("next", "agents", "reward")
    times = torch.tensor(data.draw(st.lists(st.integers(0, 15), min_size=1, max_size=3)))
    rollout[key] = rollout[key].index_fill(rollout.ndim - 1, times, bad)
    assert_matches_the_loop(rollout)


@quickly(max_examples=15)
@given(envs(), st.data())
def test_padding_cuts_a_row_into_rollouts_of_their_own(env, data):
    rollout = holed(env.rollout(14, break_when_any_done=False), data)
    padding, estimates = ~rollout["filled"], torch.randn(2, *rollout["agents"].shape)
    estimates[:, padding] = torch.nan
    found = ms.gae(rollout, *estimates)
    assert not found.valid[padding].any() and not found.advantage[padding].any()
    for where in runs_of(rollout):
        expected = ms.gae(rollout[where].exclude("filled"), *(own[where] for own in estimates))
        torch.testing.assert_close([part[where] for part in found], list(expected))


@pytest.mark.parametrize("has", [EXTRAS, ["mask"], []])
def test_padding_is_no_gap_and_no_move(has):
    rows = ms.chunks(Arena(has=[*has, "reward"]).rollout(7, break_when_any_done=False), 5)
    valid = ms.gae(rows.rename_(None), *torch.zeros(2, 2, 5, 3)).valid
    assert valid.any() and not valid[1, 2:].any()


def test_an_envs_own_entry_named_filled_is_no_padding():
    rollout, values = Arena().rollout(9, break_when_any_done=False), torch.ones(9, 3)
    expected = ms.gae(rollout, values, values)
    for own in torch.zeros(9), torch.zeros(9, 4, dtype=torch.bool):
        torch.testing.assert_close(ms.gae(rollout.set("filled", own), values, values), expected)


def test_a_group_without_its_batch_dim_and_a_root_without_flags():
    done = torch.tensor([[0, 0], [1, 0], [0, 0]]).bool()[..., None]
    after = {"reward": torch.ones(3, 2, 1), "done": done, "terminated": done}
    rollout = TensorDict(agents={"action": torch.zeros(3, 2)}, next={"agents": after}, batch_size=3)
    values = torch.zeros(3, 2)
    # Any agent's flag ends the episode of an env without root flags.
    for held in rollout, lazy_stack(rollout.unbind(0)):
        assert ms.gae(held, values, values, gamma=1, lmbda=1).target.T.tolist() == [[2, 1, 1]] * 2
    steps = lazy_stack(rollout.set(("next", "reward"), torch.ones(3, 1)).unbind(0))
    found = ms.gae(steps.exclude(("next", "agents")), values, values, gamma=1, lmbda=1)
    assert found.target.T.tolist() == [[3, 2, 1]] * 2


@pytest.fixture(scope="module")
def rollout():
    return Arena(batch=(2,)).rollout(5, break_when_any_done=False)


@pytest.mark.parametrize(
    "wrong, message",
    [
        ({"values": torch.zeros(2, 3, 5)}, r"values of shape \(2, 5, 3\).*found.*\(2, 3, 5\)"),
        ({"values": torch.zeros(2, 5, 1)}, r"expected values of shape"),
        ({"next_values": torch.zeros(2, 5, 3, 2)}, r"expected next_values of shape"),
        ({"next_values": torch.zeros(2, 5, 3, 1)}, r"next_values of the values' shape"),
        ({"values": None}, "found None"),
        ({"values": torch.zeros(2, 5, 3).long()}, "a float dtype, found int64"),
        ({"gamma": 1.5}, r"gamma in \[0, 1\], found 1.5"),
        ({"lmbda": float("nan")}, "expected lmbda"),
    ],
)
def test_wrong_arguments(rollout, wrong, message):
    values = torch.zeros(2, 5, 3)
    with pytest.raises(ValueError, match=message):
        ms.gae(rollout, **{"values": values, "next_values": values} | wrong)


def test_wrong_rollouts(rollout):
    def refused(data, error, message, **options):
        with pytest.raises(error, match=message):
            ms.gae(data, torch.zeros(2, 5, 3), torch.zeros(2, 5, 3), **options)

    def changed(key, value):
        return rollout.clone().set(key, value)

    reward = "next", "agents", "reward"
    refused(changed(reward, torch.zeros(2, 5, 3, 2)), ms.SpecError, r"'reward'.*vector.*\(2,\)")
    refused(rollout.exclude(reward), KeyError, "with a reward")
    refused(rollout, KeyError, r"group 'red'.*one of \['agents'\]", group="red")
    refused(rollout.exclude("next"), KeyError, "'next'")
    refused(rollout.permute(1, 0), ms.SpecError, "time as the last batch dim")
    refused(rollout[0, 0], ValueError, "at least one step")
    refused([rollout], TypeError, "expected a rollout, found a list")
    refused(changed(("agents", "mask"), torch.ones(2, 5, 3, 4)), ms.SpecError, "'mask'.*one flag")
    swapped = changed(("next", "agents", "occupant"), torch.full((2, 5, 3), 9))
    refused(swapped, ms.SpecError, "leave before its slot is taken")
