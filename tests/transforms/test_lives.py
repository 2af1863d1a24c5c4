"""`InitTracker` and `ScaleRewards` beyond the loops: roots, groups, resting envs and states."""

from functools import partial

import numpy as np
import pytest
import torch

import marlspec as ms
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box
from tests.envs.toys import Counting, assert_same
from tests.transforms.worlds import Returning, Scripted


def tracked(env, *arguments, **options):
    return ms.TransformedEnv(
        env, ms.Compose(ms.InitTracker(), ms.ScaleRewards(*arguments, **options))
    )


def played(env, steps=12):
    env.set_seed(5)
    return env.rollout(steps, break_when_any_done=False)


@pytest.mark.parametrize(
    "make",
    [Counting, lambda: Scripted((2, 3), ("observed",), (3,)), lambda: Scripted((2, 2), (), (2, 2))],
)
def test_the_root_is_init_in_the_first_step_of_each_episode(make):
    env = tracked(make())
    data = played(env)
    ends = data["next", "done"][..., 0]
    assert ends.any() and not data["next", "is_init"].any()
    assert torch.equal(data["is_init"][..., 0], torch.nn.functional.pad(ends, (1, -1), value=True))
    ms.check_env_specs(env)


def test_flags_that_the_inner_env_lacks_do_not_outlast_a_restart():
    def vector():
        return ms.SerialEnv(2, lambda: Scripted((1, 1), ("done",)))

    raw, found = played(vector())["agents"], played(tracked(vector()))["agents"]
    assert torch.equal(found["done"], raw["done"])
    assert torch.equal(found["terminated"], raw["done"])


def test_the_roots_reward_is_summed_over_episodes():
    raw = played(Counting())["next"]
    total, sums = 0, []
    for reward, done in zip(raw["reward"].flatten().tolist(), raw["done"]):
        sums.append(0.9 * total + reward)
        total = 0 if done else sums[-1]
    found = played(tracked(Counting(), 0.9))["next", "reward"]
    assert found[-1].item() == pytest.approx(raw["reward"][-1].item() / np.std(sums))
    assert found[0].item() == 10


def test_each_group_has_one_scale_and_no_sign_changes():
    def make():
        pay = {"a_0": -1.0, "a_1": 3.0, "a_2": 500.0}
        raw = Together(Role(), Role(box(5)), Role(), pay=lambda time, agent: pay[agent])
        return ms.from_pettingzoo(raw, groups={"few": ["a_0", "a_1"], "rich": ["a_2"]})

    env = tracked(make(), clip=None)
    after = played(env)["next"]
    few, rich = after["few", "reward"][..., 0], after["rich", "reward"]
    assert list(env.transform[1].stats) == [("few", "reward"), ("rich", "reward")]
    assert (few[:, 0] < 0).all() and rich.isfinite().all()
    torch.testing.assert_close(few[:, 1], -3 * few[:, 0])
    assert 0.1 < rich[-1].item() < 10


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_sum_that_is_not_finite_ends_with_its_life(bad):
    def pay(time, agent):
        return bad if (time, agent) == (1, "a_1") else 1

    env = tracked(ms.from_pettingzoo(Returning(Role(), Role(leaves=2), pay=pay)))
    rewards = played(env, 6)["next", "agents", "reward"]
    assert rewards[1:].isfinite().all()
    # Six steps of the first agent, and the three of the other's second life.
    assert env.transform[1].stats["agents", "reward"].count == 9


@pytest.mark.parametrize("form", [Together, InTurns])
def test_a_resting_env_keeps_its_flags_and_sums(form):
    def play(rests):
        def make():
            return ms.from_pettingzoo(form(Role(), Role(box(5)), pay=lambda time, _: time + 1))

        env = tracked(ms.SerialEnv(2, make), 0.5)
        env.set_seed(0)
        now, flags = env.reset(), [[], []]
        for moving in rests:
            now["_step"] = torch.tensor(moving)[:, None]
            now = env.step_mdp(env.step(env.rand_action(now)))
            for own, row, has_moved in zip(flags, now["agents", "is_init"].tolist(), moving):
                own += [row] * has_moved
        return flags, dict(env.transform[1].stats)

    flags, stats = play([[True, False]] * 2 + [[False, True]] * 2)
    expected_flags, expected_stats = play([[True, True]] * 2)
    assert flags == expected_flags
    torch.testing.assert_close(stats, expected_stats)


def test_gradients_reach_a_reward_but_not_its_scale():
    gain = torch.ones((), requires_grad=True)
    env = tracked(ms.TransformedEnv(Counting(), ms.Apply(lambda r: r * gain, "reward")), clip=None)
    batches = env.batches(4)
    for _ in range(2):
        total = next(batches)["next", "reward"].sum()
        torch.testing.assert_close(torch.autograd.grad(total, gain)[0], total)


def test_a_scale_is_saved_and_followed_by_any_team():
    def team(*widths, **options):
        return tracked(Scripted(widths, ("present",)), **options)

    env, twin = team(2, 3), team(2, 3)
    played(env)
    twin.load_state_dict(env.state_dict())
    assert_same(played(twin), played(env))
    stats = env.transform[1].stats
    before = stats["agents", "reward"]
    found = played(team(1, 1, 1, stats=stats, frozen=True))["next", "agents", "reward"]
    raw = played(Scripted((1, 1, 1), ("present",)))["next", "agents", "reward"]
    torch.testing.assert_close(found, raw / before.var.sqrt().item())
    assert stats["agents", "reward"] is before


@pytest.mark.parametrize("make", [ms.Normalize, ms.ScaleRewards])
def test_statistics_that_are_frozen_while_empty_are_refused(make):
    def team(transform):
        return ms.TransformedEnv(Scripted((2, 3), ()), transform)

    trained, loaded = team(make()), team(make(frozen=True))
    follower = team(make(stats=trained.transform.stats, frozen=True))
    for env in loaded, follower:
        with pytest.raises(ms.SpecError, match=f"frozen {make.__name__} has no stat.*agents"):
            played(env)
    played(trained)
    loaded.load_state_dict(trained.state_dict())
    assert_same(played(loaded), played(follower))


@pytest.mark.parametrize("make", [ms.Normalize, ms.ScaleRewards])
def test_a_transform_in_several_envs_has_one_set_of_statistics(make):
    def team():
        return ms.TransformedEnv(Scripted((2, 2), ()), shared)

    shared = ms.Compose(make())
    first, vector = team(), ms.SerialEnv(2, team)
    played(first)
    (alone,) = shared[0].stats.values()
    played(vector)
    (together,) = shared[0].stats.values()
    assert (together.count > 2 * alone.count).all()
    judge = team()
    judge.transform[0].frozen = True
    played(judge)
    assert judge.transform[0].stats is shared[0].stats
    assert next(iter(shared[0].stats.values())) is together


def test_the_callers_statistics_do_not_go_into_a_worker():
    normalize = ms.Normalize()
    ms.TransformedEnv(Scripted((2, 2), ()), normalize)
    for transform in normalize, ms.Normalize(stats=normalize.stats, frozen=True):
        make = partial(ms.TransformedEnv, Scripted((2, 2), ()), transform)
        with pytest.raises(TypeError, match="statistics.*around the vector"):
            ms.ParallelEnv(1, make, workers=1)


def test_bad_input():
    for options in {"gamma": 1.5}, {"gamma": torch.nan}, {"clip": 0}:
        with pytest.raises(ValueError, match=next(iter(options))):
            ms.ScaleRewards(**options)
    with pytest.raises(TypeError, match="stats of another ScaleRewards"):
        ms.ScaleRewards(stats={})
    stats = ms.TransformedEnv(Scripted((2,), ()), ms.Normalize("reward")).transform.stats
    with pytest.raises(ms.SpecError, match=r"expected statistics of \('agents', 'reward'\)"):
        tracked(Scripted((2,), ()), stats=stats)
    with pytest.raises(ms.SpecError, match="'is_init', which is a group"):
        tracked(ms.from_pettingzoo(Together(), groups={"is_init": ["a_0", "a_1"]}))
    with pytest.raises(ms.SpecError, match="is_init.*the next step reads it"):
        ms.TransformedEnv(tracked(Counting()), ms.FrameStack(2, "is_init"))
