"""`episodes` against one rollout after another in each env alone."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import marlspec as ms
from marlspec.data.recording import Recording
from tests.envs.test_paths import by_what_it_sees, squad, squads
from tests.envs.toys import Counting, Scouts, assert_same, clock
from tests.vector.engines import talking_clock


def counted(env):
    return ms.TransformedEnv(env, ms.Compose(ms.RewardSum(), ms.FrameStack(2)))


def leaves(data):
    for value in data.tensordicts if hasattr(data, "tensordicts") else data.values():
        yield from [value] if torch.is_tensor(value) else leaves(value)


@settings(max_examples=20)
@given(squads(), st.integers(1, 3), st.integers(1, 7))
def test_each_env_gives_its_share_of_whole_episodes(arguments, envs, n):
    def make(i):
        return squad(**arguments | {"lives": [life + i for life in arguments["lives"]]})

    def policy(env):
        return ms.TeamPolicy(env, dict.fromkeys(env.groups, by_what_it_sees))

    numbers = iter(range(envs))
    vector = counted(ms.SerialEnv(envs, lambda: make(next(numbers))))
    alone = [counted(make(i)) for i in range(envs)]
    for seed, env in [(0, vector), *enumerate(alone)]:
        env.set_seed(seed)
    found = vector.episodes(n, policy(vector))
    expected = [alone[i % envs].rollout(99, policy(alone[i % envs])) for i in range(n)]
    assert found.batch_size == (n, max(map(len, expected))) and found.names == [None, "time"]
    for row, episode in zip(found, expected):
        length = len(episode)
        assert row["filled"].tolist() == [True] * length + [False] * (len(row) - length)
        assert_same(row[:length].exclude("filled"), episode)
        if length < len(row):
            assert not any(leaf.any() for leaf in leaves(row[length:]))


def test_a_batched_env_of_ones_own_with_two_batch_dims():
    found = Counting([[1, 2], [3, 4]], (2, 2)).episodes(6)
    assert found["filled"].sum(1).tolist() == [1, 2, 3, 4, 1, 2]
    assert found["next", "reward"].sum((1, 2)).tolist() == [1, 3, 6, 10, 1, 3]


def test_only_the_envs_that_play_a_wanted_episode_are_recorded(monkeypatch):
    def spying(recording, now, after):
        recorded.update(column.untyped_storage().nbytes() for column in after.columns.values())
        add(recording, now, after)

    recorded, add = set(), Recording.add
    monkeypatch.setattr(Recording, "add", spying)
    found = Counting(torch.arange(1, 41).reshape(20, 2), (20, 2)).episodes(3)
    assert found["filled"].sum(1).tolist() == [1, 2, 3]
    assert max(recorded) == 4 * torch.int64.itemsize


def test_an_episode_is_truncated_at_the_limit():
    env = ms.TransformedEnv(ms.SerialEnv(2, lambda: clock(limits=(2, 50))), ms.RewardSum())
    env.set_seed(0)
    with warnings.catch_warnings(action="error"):
        found = env.episodes(4, max_steps=3)
    assert found["filled"].sum(1).tolist() == [2, 3, 2, 3]
    last = found[1::2, -1]["next"]
    assert last["truncated"].all() and last["agents", "done"].all() and not last["terminated"].any()
    assert found["agents"][3, :, 0]["observation"][:, 0].tolist() == [0, 1, 2]


def test_the_default_limit_warns():
    with pytest.warns(UserWarning, match="1 of 1 episodes.*10,000.*max_steps"):
        assert Counting(10**6).episodes(1).batch_size == (1, 10_000)


def test_non_tensor_padding_is_none():
    env = ms.SerialEnv(2, talking_clock)
    env.set_seed(0)
    found = env.episodes(2, options={"a": 1})["agents"][..., 0]["info", "note"]
    assert found == [["0 {'a': 1}", "1 None", None], ["0 {'a': 1}", "1 None", "2 None"]]


def test_dynamic_specs():
    limits = iter([1, 3])
    found = ms.SerialEnv(2, lambda: Scouts(dynamic=True, limit=next(limits))).episodes(3)
    assert found["filled"].sum(1).tolist() == [1, 3, 1] and found.names == [None, "time"]
    assert [step["agents"][0]["lidar"].shape[1] for step in found[1]] == [1, 2, 3]
    assert not found[0][2]["next", "agents", "reward"].any()


@pytest.mark.parametrize("arguments", [{"n": 0}, {"n": 1, "max_steps": 0}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match="at least 1, found 0"):
        Counting().episodes(**arguments)
