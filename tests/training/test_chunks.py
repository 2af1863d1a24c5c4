"""`chunks` against a plain loop over each env's steps."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack, tensorclass

import marlspec as ms
from tests.training.arena import (
    Arena,
    entries,
    envs,
    flag,
    has_no_members,
    holed,
    odd_rollout,
    quickly,
    with_lists,
)


def blank(value):
    if isinstance(value, dict):
        return {name: [] if "lists" in name else blank(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [blank(inner) for inner in value]
    return None if isinstance(value, str) else 0


def plain_chunks(rollout, length):
    for env in product(*map(range, rollout.shape[:-1])):
        steps = [{"filled": True} | entries(step) for step in rollout[env].unbind(0)]
        steps = [step if step["filled"] else blank(step) for step in steps]
        steps += [blank(steps[-1])] * length
        for start in range(0, rollout.shape[-1], length):
            if any(step["filled"] for step in steps[start : start + length]):
                yield steps[start : start + length]


def assert_matches_the_loop(rollout, length):
    found = ms.chunks(rollout, length)
    expected = list(plain_chunks(rollout, length))
    assert found.shape == found["filled"].shape == (len(expected), length)
    assert found.names == [None, "time"] and found["filled"].dtype is torch.bool
    assert [[entries(step) for step in row.unbind(0)] for row in found.unbind(0)] == expected
    return found


@quickly(max_examples=20)
@given(envs(), st.integers(1, 9), st.integers(1, 6), st.booleans(), st.data())
def test_any_rollout(env, steps, length, has_padding, data):
    rollout = env.rollout(steps + 6 * has_padding, break_when_any_done=False)
    found = assert_matches_the_loop(holed(rollout, data) if has_padding else rollout, length)
    assert has_no_members(rollout) and has_no_members(found)
    assert type(found["agents"]) is type(rollout["agents"])


@pytest.mark.parametrize("widths", [(1, 2, 1), (2, 2)])
def test_steps_that_lie_apart(widths):
    rollout = Arena(widths, (2,)).rollout(5, break_when_any_done=False, return_contiguous=False)
    assert_matches_the_loop(assert_matches_the_loop(rollout, 3), 2)


def test_shapes_that_change_over_time():
    steps = lazy_stack([TensorDict(lists=torch.ones(size)) for size in (1, 3, 2)])
    assert_matches_the_loop(steps, 2)


@pytest.mark.parametrize("widths", [(1, 2, 1), (2, 2)])
def test_lists_are_empty_in_padding(widths):
    rollout = with_lists(Arena(widths, (2,)).rollout(5, break_when_any_done=False))
    found = ms.chunks(rollout, 3)
    filled, lists = found["filled"], found["agents", "lists"]
    assert not lists.lengths()[~filled].any() and not found["lists"].lengths()[~filled].any()
    assert torch.equal(lists.values(), rollout["agents", "lists"].values())
    for step, source in zip(found[filled].exclude("filled"), rollout.reshape(-1), strict=True):
        assert entries(step) == entries(source)


def test_exclusive_keys_and_texts():
    assert_matches_the_loop(odd_rollout(), 3)


def test_episodes_lose_the_chunks_that_would_be_all_padding():
    episodes = Arena(batch=(2,)).episodes(4)
    found = assert_matches_the_loop(episodes, 2)
    assert len(found) == ((episodes["filled"].sum(1) + 1) // 2).sum() < episodes.numel() // 2


def test_it_is_a_copy_through_which_gradients_flow():
    values = torch.tensor([1, 2, torch.nan], requires_grad=True)
    data = TensorDict(value=values, count=torch.arange(3), batch_size=3)
    found = ms.chunks(data, 2)
    assert found["value"][1, 1] == 0
    found["value"].sum().backward()
    assert values.grad.tolist() == [1, 1, 1]
    ms.chunks(data, 3)["count"].zero_()
    assert data["count"].tolist() == [0, 1, 2] and "filled" not in data.keys()


@pytest.mark.parametrize("widths", [(1, 2, 1), (2, 2)])
def test_the_agents_dim_keeps_its_name_also_in_n_step(widths):
    rollout = Arena(widths, (2,)).rollout(5, break_when_any_done=False)
    for side in rollout, rollout["next"]:
        side["agents"].names = names = [None, "time", "agent"]
    for found in ms.chunks(rollout, 2), ms.n_step(rollout, 2):
        assert found["agents"].names == found["next", "agents"].names == names
        assert has_no_members(found)


def test_a_tensorclass_among_the_entries():
    @tensorclass
    class Pose:
        angle: torch.Tensor

    found = ms.chunks(TensorDict(pose=Pose(torch.ones(3), batch_size=[3]), batch_size=3), 2)
    assert found["pose"].angle.tolist() == [[1, 1], [1, 0]]


def test_bad_input():
    rollout = Arena(batch=(2,)).rollout(5, break_when_any_done=False)

    def refused(data, error, message, length=2):
        with pytest.raises(error, match=message):
            ms.chunks(data, length)

    refused(rollout, ValueError, "expected length of at least 1, found 0", length=0)
    refused(rollout, TypeError, "expected an int as length, found bool", length=True)
    refused(rollout[0, 0], ValueError, r"time as its last batch dim, found .* batch size \(\)")
    refused(rollout[:, :0], ValueError, "at least one step")
    refused([rollout], TypeError, "expected a rollout, found a list")
    refused(rollout.permute(1, 0), ms.SpecError, "time as the last batch dim")
    other = r"'filled': expected no entry of the env's own.*\(2, 5\)"
    refused(rollout.set("filled", torch.ones(2, 5)), ms.SpecError, other)
    refused(rollout.set("filled", torch.zeros(2, 5).bool()), ValueError, "only padding")


@pytest.mark.parametrize(
    "own", [ms.UnboundedContinuousTensorSpec(1), flag()], ids=["float", "bool"]
)
def test_an_envs_own_entry_named_filled_is_not_overwritten(own):
    class Tank(Arena):
        def _shown(self, last_seen):
            return super()._shown(last_seen).set("filled", own.one())

    env = Tank()
    env.observation_spec = env.observation_spec.clone().set("filled", own)
    for call in lambda: env.episodes(2), lambda: ms.chunks(env.rollout(4), 2):
        with pytest.raises(ms.SpecError, match="'filled'.*rename the entry"):
            call()
