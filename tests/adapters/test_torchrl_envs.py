import pickle
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl import envs as rl
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, ReplayBuffer
from torchrl.objectives.value.functional import generalized_advantage_estimate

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
    "uneven": speaker,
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
    "dynamic actions": partial(scripted, LIVES, action=spaces.Sequence(BOX, stack=True)),
    "text actions": partial(scripted, LIVES, action=spaces.Text(4)),
    "batched custom": partial(Custom, masked=True, batch_size=(2,)),
    "tictactoe": tictactoe,
    "batched masks": partial(ms.SerialEnv, 2, tictactoe),
    "batched uneven": partial(ms.SerialEnv, 2, partial(counted, SPEAKER)),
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


@pytest.mark.parametrize("name", ["uneven", "by kind", "batched masks", "batched uneven"])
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

    env = rl.TransformedEnv(rl.SerialEnv(2, make), rl.InitTracker())
    rl.check_env_specs(env)
    assert env.rollout(30).shape == (2, 25)
    masked = rl.TransformedEnv(ms.to_torchrl(tictactoe()), rl.InitTracker())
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


# Limits set on TorchRL's side


def living(lives=None, **kwargs):
    return ms.to_torchrl(scripted(lives or {"a": (0, 9), "b": (0, 9)}, **kwargs))


def limited(*transforms, **kwargs):
    return rl.TransformedEnv(living(**kwargs), rl.Compose(*transforms))


def collected(env, **kwargs):
    collector = Collector(env, None, frames_per_batch=6, total_frames=6, **kwargs)
    return next(iter(collector))


def restarting(env):
    return env.rollout(6, break_when_any_done=False)


def stop_at_three():
    return rl.transforms.TerminateTransform(lambda td: td["agents", "reward"][0] == 3)


def counting(max_steps=None):
    env = scripted({"a": (0, 9), "b": (0, 9)})
    return ms.to_torchrl(ms.TransformedEnv(env, ms.StepCounter(max_steps)))


def in_a_vector(make, transform):
    return rl.TransformedEnv(rl.SerialEnv(2, make), transform)


def by_hand(env):
    current = env.reset()
    for _ in range(3):
        current = env.step_mdp(env.rand_step(current))
    env.reset()


LIMITS = {
    "counter around a vector": lambda: restarting(in_a_vector(living, rl.StepCounter(3))),
    "a second counter": lambda: restarting(in_a_vector(counting, rl.StepCounter(3))),
    "counter by hand": lambda: by_hand(limited(rl.StepCounter(3))),
    "counter without flags": lambda: limited(
        rl.ExcludeTransform(("agents", "done")), rl.StepCounter(3)
    ).rollout(9),
    "terminate by hand": lambda: by_hand(limited(stop_at_three())),
    "set_truncated": lambda: collected(living(), set_truncated=True),
    "add_truncated_keys": lambda: limited(rl.InitTracker()).add_truncated_keys(),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_that_would_miss_the_agents_is_refused(name):
    with pytest.raises(RuntimeError, match="agents' own done flags.*marlspec.StepCounter"):
        LIMITS[name]()


@pytest.mark.parametrize(
    "run",
    [
        lambda: living().rollout(3, set_truncated=True),
        lambda: collected(limited(rl.InitTracker()), set_truncated=True),
        lambda: limited(rl.InitTracker()).rollout(3, set_truncated=True),
        lambda: limited(rl.StepCounter()).rollout(3, set_truncated=True),
        lambda: rl.SerialEnv(2, living).rollout(3, set_truncated=True),
    ],
)
def test_torchrl_itself_refuses_set_truncated(run):
    with pytest.raises(RuntimeError, match="no truncated key"):
        run()


@pytest.mark.parametrize(
    "run",
    [
        lambda: restarting(counting(3)),
        lambda: collected(limited(rl.StepCounter(3))),
        lambda: collected(living(), max_frames_per_traj=3),
        lambda: limited(rl.StepCounter(3)).rollout(7, break_when_any_done=False)[:6],
        lambda: collected(rl.TransformedEnv(counting(3), rl.InitTracker())),
        lambda: restarting(in_a_vector(partial(counting, 3), rl.InitTracker()))[0],
    ],
)
def test_a_limit_ends_the_agents_returns(run):
    data = run()
    flags = data["next", "agents"]
    zero = torch.zeros(6, 2, 1)
    _, target = generalized_advantage_estimate(
        1.0, 1.0, zero, zero, zero + 1, flags["done"], flags["terminated"], time_dim=0
    )
    assert target[..., 0].T.tolist() == [[3, 2, 1, 3, 2, 1]] * 2
    assert torch.equal(flags["truncated"], flags["done"])
    assert data["next", "truncated"].flatten().tolist() == [False, False, True] * 2
    assert not data["truncated"].any()


@pytest.mark.parametrize("sees", [BOX, spaces.Sequence(BOX, stack=True)], ids=["dense", "lists"])
def test_a_limit_around_the_bridge_ends_only_those_who_still_play(sees):
    lives = iter([{"a": (0, 1), "b": (0, 9)}, {"a": (0, 2), "b": (0, 2)}])
    env = ms.to_torchrl(ms.SerialEnv(2, lambda: scripted(next(lives), sees)))
    steps = collected(rl.TransformedEnv(env, rl.StepCounter(3)))
    last = steps[:, 2]["next", "agents"]
    assert last["done"].flatten().tolist() == [True, True, False, False]
    assert last["truncated"].flatten().tolist() == [False, True, False, False]


def test_a_transforms_termination_reaches_the_agents():
    env = limited(rl.ExcludeTransform(("agents", "mask")), stop_at_three())
    flags = env.rollout(9)["next", "agents"]
    assert flags["terminated"][..., 0].T.tolist() == [[False, False, True]] * 2
    assert torch.equal(flags["done"], flags["terminated"])
    assert not flags["truncated"].any()


@pytest.mark.parametrize("make", [living, lambda: rl.SerialEnv(1, living)])
def test_a_counter_without_a_limit_just_counts(make):
    data = restarting(rl.TransformedEnv(make(), rl.StepCounter()))
    assert data["next", "step_count"].flatten().tolist() == [1, 2, 3, 4, 5, 6]


def test_lists_go_to_torchrl_as_plain_tensors_and_come_back_ragged():
    make = partial(ms.SerialEnv, 2, partial(scripted, LIVES, spaces.Sequence(BOX, stack=True)))
    ours, theirs, back = make(), ms.to_torchrl(make()), ms.from_torchrl(ms.to_torchrl(make()))
    for env in ours, theirs, back:
        env.set_seed(0)
    key = "next", "agents", "observation"
    expected, found = (next(iter(env.batches(7)))[key] for env in (ours, back))
    assert isinstance(found, ms.Ragged)
    assert found.tolist() == expected.tolist()
    seen = theirs.rollout(2)[1, 1]["next", "agents"][1]["observation"]
    assert type(seen) is torch.Tensor
    assert torch.equal(seen, expected[1, 1, 1])


def test_an_env_with_only_root_flags_takes_torchrls_limits():
    env = rl.TransformedEnv(ms.to_torchrl(Custom("root")), rl.StepCounter(1))
    assert restarting(env)["next", "truncated"].all()
    assert ms.to_torchrl(Custom("root")).rollout(1, set_truncated=True)["next", "truncated"].all()


# Partial steps and devices


def test_break_when_all_done_gives_what_torchrls_own_vector_does():
    lives = [{"a": (0, 1), "b": (0, n)} for n in (2, 5, 3)]
    makers = [partial(scripted, own, masks=np.int8([0, 1, 0])) for own in lives]
    each = iter(makers)
    ours = ms.to_torchrl(ms.SerialEnv(3, lambda: next(each)()))
    theirs = rl.SerialEnv(3, [lambda make=make: ms.to_torchrl(make()) for make in makers])

    def policy(tensordict):
        return tensordict.set(("agents", "action"), torch.ones(3, 2, dtype=torch.int64))

    for _ in range(2):
        found, expected = (
            env.rollout(9, policy, break_when_any_done=False, break_when_all_done=True)["next"]
            for env in (ours, theirs)
        )
        assert found.shape == (3, 5)
        for key in "done", ("agents", "reward"), ("agents", "done"), ("agents", "present"):
            assert torch.equal(found[key], expected[key])
        assert (found["agents", "observation"][0, 1:] == found["agents", "observation"][0, 1]).all()


def test_a_step_entry_pauses_an_env_as_in_torchrls_own_vector():
    make = partial(counted, "mpe2.simple_spread_v4")
    found = []
    for env in ms.to_torchrl(ms.SerialEnv(2, make)), rl.SerialEnv(2, lambda: ms.to_torchrl(make())):
        data, counts = env.reset(), []
        for moving in [True, False], [False, False], [True, True]:
            step = env.step(env.rand_action(data).set("_step", torch.tensor(moving)))
            counts.append(step["next", "step_count"].flatten().tolist())
            data = env.step_mdp(step)
        found.append(counts)
    assert found[0] == found[1] == [[1, 0], [1, 0], [2, 1]]


def test_to_moves_the_data():
    env = ms.to_torchrl(speaker(groups="kind")).to("cpu")
    data = env.reset()
    assert env.source.device is None
    assert data.device == env.rand_step(data)["next"].device == torch.device("cpu")
    # TorchRL's own `reset` reads values, which the only other device at hand doesn't have.
    env = env.to("meta")
    for made in env._reset(), env.rand_action():
        assert all(value.is_meta for value in made.values(True, True))


def test_a_key_that_one_agent_has_comes_back_whole_from_a_memmap_storage(tmp_path):
    ours = ms.TransformedEnv(Custom(exclusive=True), ms.Consolidate())
    for env in ours, ms.to_torchrl(Custom(exclusive=True)):
        data = env.rollout(3)
        storage = LazyMemmapStorage(3, scratch_dir=tmp_path / type(env).__name__)
        ReplayBuffer(storage=storage).extend(data)
        lidar = data["agents"][:, 1]["lidar"]
        assert lidar.all()
        assert torch.equal(storage[:]["agents"][:, 1]["lidar"], lidar)
