from copy import deepcopy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from tensordict import TensorDict

import marlspec as ms
from marlspec.data.group_stack import GroupStack
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box
from tests.envs.toys import Counting, Scouts, assert_same, clock
from tests.transforms.worlds import Floats, Returning, Scripted

OBSERVATION = "agents", "observation"


def toy(*roles, form=Together, info=None, **arguments):
    return ms.from_pettingzoo(form(*roles, **arguments), info=info)


def under(env, *transforms):
    return ms.TransformedEnv(env, ms.Compose(*transforms))


def seeded_rollout(env, steps=8, policy=None):
    env.set_seed(0)
    return env.rollout(steps, policy, break_when_any_done=False)


class Replay(gymnasium.Env):
    """Gives the observations of a rollout of one agent again."""

    def __init__(self, data):
        self.observation_space, self.action_space = box(3), spaces.Discrete(1)
        self.data, self.t = data, 0

    def reset(self, seed=None, options=None):
        return self.data[OBSERVATION][self.t, 0].numpy(), {}

    def step(self, action):
        after, self.t = self.data["next"][self.t], self.t + 1
        return after[OBSERVATION][0].numpy(), 0.0, bool(after["done"]), False, {}


def gymnasiums_normalizer(env):
    wrapped = wrappers.NormalizeObservation(env)
    # Its statistics start from a small share of a standard normal, and are float32.
    wrapped.obs_rms = wrappers.utils.RunningMeanStd(1e-30, (3,), np.float64)
    return wrapped


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: ms.FrameStack(4), lambda env: wrappers.FrameStackObservation(env, 4)),
        (ms.Normalize, gymnasiums_normalizer),
    ],
)
def test_one_agent_sees_what_gymnasiums_wrapper_shows(ours, theirs):
    data = seeded_rollout(under(toy(Role(box(3))), ours()), 15)
    wrapped, over = theirs(Replay(seeded_rollout(toy(Role(box(3))), 15))), True
    for step in data:
        if over:
            np.testing.assert_allclose(step[OBSERVATION][0], wrapped.reset()[0], atol=1e-5)
        seen, _, over, *_ = wrapped.step(0)
        np.testing.assert_allclose(step["next"][OBSERVATION][0], seen, atol=1e-5)


def test_no_step_or_restart_makes_members(monkeypatch):
    def make():
        moves = [box(2, high=high) for high in (1, 2)]
        roles = [Role(box(2 + i % 2), moves[i // 2 % 2], i % 2, 2 + i % 2) for i in range(8)]
        return toy(Role(does=moves[0]), *roles, form=Returning)

    def transforms():
        yield from (ms.RescaleActions(), ms.Normalize(), ms.FrameStack(2), ms.AgentIndex())
        yield from (ms.Apply(lambda x: x.sum(2)), ms.StepCounter(5), ms.RewardSum())

    envs = [under(inner, *transforms()) for inner in (make(), ms.SerialEnv(2, make))]
    envs.append(under(under(ms.SerialEnv(2, make), ms.FrameStack(2)), *transforms()))
    monkeypatch.setattr(GroupStack, "tensordicts", property(lambda _: pytest.fail("members")))
    for env in envs:
        assert seeded_rollout(env, 12)["next", "done"].any()


class Stateless(ms.EnvBase):
    """It reads where it is from its input."""

    def __init__(self):
        super().__init__()
        self.observation_spec = {"observation": ms.UnboundedDiscreteTensorSpec(1)}
        self.action_spec = ms.DiscreteTensorSpec(2)

    def _reset(self, tensordict=None):
        return {"observation": torch.tensor([2**40])}

    def _step(self, tensordict):
        seen = tensordict["observation"] + 1
        return {"observation": seen, "reward": torch.ones(1), "done": seen == 2**40 + self.limit}

    def _set_seed(self, seed):
        self.limit = 2 + seed


@pytest.mark.parametrize("inside", [False, True])
def test_an_env_that_reads_its_observations_gets_its_own(inside):
    def wrapped(env):
        return under(env, ms.Apply(lambda x: (x - 2**40).float()))

    env = ms.SerialEnv(2, lambda: wrapped(Stateless())) if inside else ms.SerialEnv(2, Stateless)
    data = seeded_rollout(env if inside else wrapped(env), 5)
    assert data["next", "observation"][..., 0].tolist() == [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2]]


def test_the_root_has_frames_and_statistics_of_its_own_in_a_batch_of_two_dims():
    normalize = ms.Normalize("count")
    inner = Counting([[2, 3], [9, 9]], (2, 2))
    data = seeded_rollout(under(inner, ms.FrameStack(2, "count")), 4)
    assert data["count"][0, :, :, :, 0].tolist() == [
        [[0, 0], [0, 1], [0, 0], [0, 1]],
        [[0, 0], [0, 1], [1, 2], [0, 0]],
    ]
    seeded_rollout(under(inner, normalize), 4)
    seen = torch.tensor([0, 1, 2, 0, 1, 2, 0, 1, 2, 3, 0, 1, *range(5), *range(5)]).double()
    expected = torch.tensor([22, seen.mean(), seen.var(False)])
    assert torch.allclose(torch.cat(normalize.stats["count", "kind_0"]), expected)


def test_a_bare_reset_mask_leaves_the_frames_of_the_other_envs():
    env = under(Counting(9, (2,)), ms.FrameStack(3, "count"))
    env.rollout(2)
    env.reset(TensorDict(_reset=torch.tensor([[True], [False]]), batch_size=[2]))
    assert env.rand_step()["next", "count"][..., 0].tolist() == [[0, 0, 1], [1, 2, 3]]


def test_a_full_key_names_one_group():
    inner = ms.from_pettingzoo(Together(Role(box(2)), Role(box(3))), groups="kind")
    first = under(inner, ms.FrameStack(4, ("kind_1", "observation"))).reset()
    assert [first[name, "observation"].shape for name in inner.groups] == [(1, 2), (1, 4, 3)]


def test_every_sort_of_leaf_is_stacked_and_only_ranges_are_standardised():
    parts = {"a": spaces.Discrete(3), "b": spaces.MultiDiscrete([2, 5]), "c": spaces.MultiBinary(2)}
    sees = spaces.Dict(parts | {"d": spaces.Box(0, np.array([1, 200]), dtype=np.uint8)})
    raw = seeded_rollout(toy(Role(sees)))[OBSERVATION]
    env = under(toy(Role(sees)), ms.Normalize(), ms.FrameStack(2))
    ms.check_env_specs(env, steps=7)
    newest = seeded_rollout(env)[OBSERVATION].apply(lambda x: x[:, :, -1])
    assert_same(newest.exclude("d"), raw.exclude("d"))
    assert newest["d"].dtype is torch.float32


def test_infos_are_real_for_agents_who_wait_for_their_turn():
    inner = toy(form=InTurns, info=True, tell=lambda time, agent: {"time": time + 1})
    data = under(inner, ms.Apply(lambda x: x * 2, ("info", "time"))).rollout(2)
    assert data["agents", "info", "time"].tolist() == [[2, 2], [4, 4]]


def test_flat_makes_a_one_hot_of_the_index_and_the_kinds_stay():
    inner = toy(Role(box(2)), Role(box(3)), Role(box(2)), form=InTurns)
    env = under(inner, ms.AgentIndex())
    flat = ms.Flat(env.agent_spec().select("agent_index"))
    assert torch.equal(flat(env.reset()["agents"]), torch.eye(3))
    assert env.agent_spec().kinds == inner.agent_spec().kinds
    shifted = under(env, ms.Apply(lambda x: x + 1, "agent_index"))
    assert shifted.reset()["agents", "agent_index"].tolist() == [1, 2, 3]


def test_statistics_are_exact_far_from_zero_and_skip_what_is_not_finite():
    values = [[1e9, 1], [1e9 + 2, np.inf], [1e9 + 4, 3]]
    sees = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    normalize = ms.Normalize(clip=5)
    inner = toy(Role(sees), see=lambda time, *_: np.array(values[time]))
    seen = under(inner, normalize).rollout(2)["next"][OBSERVATION][:, 0]
    count, mean, var = normalize.stats[(*OBSERVATION, "kind_0")]
    assert (count.tolist(), mean.tolist()) == ([3, 2], [1e9 + 2, 2])
    assert var.tolist() == pytest.approx([8 / 3, 1])
    assert seen.flatten().tolist() == pytest.approx([1, 5, 1.5**0.5, 1])


def test_a_frozen_follower_sees_the_statistics_live_and_leaves_them():
    leader = ms.Normalize(clip=None)
    follower = ms.Normalize(clip=None, stats=leader.stats, frozen=True)
    # In a vector, each env gets a copy of the transform.
    judges = under(clock(), follower), ms.SerialEnv(2, lambda: under(clock(), follower))
    training = under(ms.SerialEnv(3, clock), leader)
    training.rollout(4)
    for judge in judges:
        assert torch.allclose(judge.reset()["agents"][..., 1]["observation"], -torch.tensor(2**0.5))
    assert leader.stats[(*OBSERVATION, "kind_1")].count.tolist() == [15] * 3
    deepcopy(under(Scouts(), own := ms.Normalize())).reset()
    assert not own.stats[(*OBSERVATION, "kind_0")].count.any()


def test_gradients_pass_and_inference_mode_leaves_no_trace():
    scale = torch.tensor(2.0, requires_grad=True)
    transforms = ms.Apply(lambda x: x * scale), ms.Normalize(), ms.FrameStack(2)
    env = under(Scripted((2, 2), ("present", "observed"), (2,)), *transforms)
    with torch.inference_mode():
        seeded_rollout(env)
    for _ in range(2):
        seeded_rollout(env)[OBSERVATION].sum().backward()
    assert scale.grad.isfinite() and scale.grad != 0


def rescaled(form=Together):
    does = [
        spaces.Box(np.float32([0.1, -7]), np.float32([0.3, 1e6])),
        spaces.Discrete(3),
        box(2, low=2, high=4),
        box(1, high=np.inf),
        spaces.Box(0, 9, (1,), np.int64),
    ]
    raw = form(*(Role(does=space) for space in does), masks="info")
    return raw, under(ms.from_pettingzoo(raw), ms.RescaleActions(-0.1, 0.7))


@pytest.mark.parametrize("form", [Together, InTurns])
def test_random_actions_are_mapped_back_and_obey_the_masks(form):
    raw, env = rescaled(form)
    specs = [[agent["action"] for agent in each.agent_spec()] for each in (env, env.base_env)]
    assert specs[0][0] == specs[0][2] == ms.BoundedTensorSpec(-0.1, 0.7, 2)
    assert [new == old for new, old in zip(*specs)] == [False, True, False, True, True]
    agents = seeded_rollout(env, 12)["agents"].unbind(1)
    for t, received in enumerate(raw.received):
        for name, action in received.items():
            given, space = agents[int(name[-1])]["action"][t].numpy(), raw.action_space(name)
            if name in ("a_0", "a_2"):
                given = space.low + (given + 0.1) / 0.8 * (space.high - space.low)
            np.testing.assert_allclose(action, given, rtol=1e-4)


def test_the_ends_map_exactly_and_only_the_mover_needs_an_action():
    raw, env = rescaled(InTurns)
    data = env.reset()
    data["agents"][0]["action"] = torch.zeros(1)
    with pytest.raises(ms.SpecError, match=r"key \('agents', 'action'\).*\(2,\).*\(1,\)"):
        env.step(data)
    data["agents"][0]["action"] = torch.tensor([0.7, -0.1])
    env.step(data)
    assert raw.received[0]["a_0"].tolist() == [np.float32(0.3), -7]
    assert data["agents"][0]["action"].tolist() == pytest.approx([0.7, -0.1])


@pytest.mark.parametrize("inside", [False, True])
def test_agents_that_differ_only_in_their_bounds_keep_their_own(inside):
    raws = []

    def make():
        raws.append(Together(*(Role(does=box(1, high=high)) for high in (2, 8, 2))))
        return ms.from_pettingzoo(raws[-1])

    env = ms.SerialEnv(2, lambda: under(make(), ms.RescaleActions()) if inside else make())
    env = env if inside else under(env, ms.RescaleActions())
    env.step(env.reset().set(("agents", "action"), torch.tensor([[[0.0]] * 3, [[1.0]] * 3])))
    assert [[a.item() for a in raw.received[0].values()] for raw in raws] == [[1, 4, 1], [2, 8, 2]]


def text():
    return toy(Role(spaces.Text(3)))


def with_state():
    env = Counting()
    env.state_spec = {"count": env.observation_spec["count"]}
    return env


@pytest.mark.parametrize(
    ("make", "transforms", "message"),
    [
        (clock, [ms.Normalize("obs")], "Normalize.*'obs'.*found only 'observation'"),
        (clock, [ms.Normalize("agents")], "Normalize.*'agents'"),
        (clock, [ms.FrameStack(2, "reward")], "FrameStack.*'reward'.*an observation"),
        (clock, [ms.Apply(torch.abs, "action")], "Apply.*'action'"),
        (clock, [ms.FrameStack(2, "present")], "'present'.*next step reads it"),
        (clock, [ms.StepCounter(), ms.Normalize("step_count")], "'step_count'.*reads it"),
        (clock, [ms.RewardSum(), ms.Normalize("episode_reward")], "'episode_reward'.*reads it"),
        (clock, [ms.TensorDictPrimer(h=Floats(1)), ms.Normalize("h")], "'h'.*reads it"),
        (with_state, [ms.Normalize("count")], "'count'.*reads it"),
        (text, [ms.FrameStack(2)], "'observation'.*tensors.*NonTensor"),
        (text, [ms.Apply(torch.abs)], "'observation'.*expected tensors"),
        (lambda: Scouts(dynamic=True), [ms.FrameStack(2, "lidar")], "'lidar'.*-1.*PadSequences"),
        (clock, [ms.Apply(lambda x: x.sum(0))], "'observation'.*3 rows"),
        (clock, [ms.Apply(lambda x: x.numpy())], "'observation'.*tensor of 2 rows"),
        (clock, [ms.Apply(lambda x: x[:, 2])], "'observation'.*IndexError"),
        (clock, [ms.Apply(lambda x: x @ x.T)], r"'observation'.*shape \(3, 2\)"),
        (Counting, [ms.AgentIndex()], "'agent_index'.*has none"),
        (clock, [ms.AgentIndex(), ms.AgentIndex()], "'agent_index'.*already"),
    ],
)
def test_what_a_transform_cannot_work_on_is_refused_when_it_is_attached(make, transforms, message):
    with pytest.raises(ms.SpecError, match=message):
        under(make(), *transforms)


def test_bad_input():
    for make in [
        lambda: ms.FrameStack(0),
        lambda: ms.Normalize(clip=0),
        lambda: ms.RescaleActions(1, 1),
        lambda: ms.RescaleActions(0, np.inf),
    ]:
        with pytest.raises(ValueError, match="expected.*found"):
            make()
    for make in (lambda: ms.Apply("abs"), lambda: ms.Normalize(stats=ms.Normalize())):
        with pytest.raises(TypeError, match="expected.*found"):
            make()
    stats = under(clock(), ms.Normalize()).transform[0].stats
    with pytest.raises(ms.SpecError, match=r"'kind_1'.*shape \(4,\).*\(3,\)"):
        under(clock(width=4), ms.Normalize(stats=stats))
    with pytest.raises(ms.SpecError, match="'count'.*float32.*int64"):
        under(Counting(), ms.Apply(lambda x: x if x.any() else x.float(), "count")).rollout(2)
    with pytest.raises(RuntimeError, match="Normalize.*TransformedEnv"):
        ms.Normalize()(clock().reset())


def test_an_absent_agent_has_no_reward_to_normalise():
    normalize = ms.Normalize("reward")
    env = toy(Role(), Role(joins=2, leaves=4), pay=lambda time, agent: time)
    after = ms.TransformedEnv(env, normalize).rollout(6)["next", "agents"]
    assert after["observed"][:, 1].tolist() == [False, True, True, True, False, False]
    assert (after["reward"][~after["observed"]] == 0).all()
    count, mean, _ = normalize.stats["agents", "reward", "kind_0"]
    assert count == 9 and mean.item() == pytest.approx((21 + 9) / 9)


def test_a_frozen_follower_never_loads_statistics_over_those_it_follows():
    normalize = ms.Normalize()
    trained = ms.TransformedEnv(toy(), normalize)
    judge = ms.TransformedEnv(toy(), ms.Normalize(stats=normalize.stats, frozen=True))
    early = judge.state_dict()
    trained.rollout(3)
    judge.load_state_dict(judge.state_dict())
    with pytest.raises(ms.SpecError, match="follows another's statistics"):
        judge.load_state_dict(early)
    assert (normalize.stats["agents", "observation", "kind_0"].count == 8).all()
    with pytest.raises(ms.SpecError, match="in a TransformedEnv before it loads"):
        ms.Normalize().load_state_dict(normalize.state_dict())


@pytest.mark.parametrize(
    ("dtype", "greatest"),
    [
        (np.float32, np.float32),
        (np.float64, np.float32),
        (np.float64, np.float64),
        (np.float16, np.float16),
    ],
)
@pytest.mark.parametrize("sides", [(-1, 1), (0, 1), (-1, 0)])
def test_the_greatest_float_is_no_bound_to_rescale_by(dtype, greatest, sides):
    low, high = (np.full(1, side * np.finfo(greatest).max, dtype) for side in sides)
    inner = toy(Role(does=spaces.Box(low, high, dtype=dtype)))
    spec = under(inner, ms.RescaleActions()).action_spec["agents", "action"]
    assert spec == inner.action_spec["agents", "action"]
    assert ms.distribution(spec, torch.tensor([[0.5, 0.0]])).mode.abs() < 1


@pytest.mark.parametrize(
    "mask", [spaces.Box(1, 1, (3,)), spaces.Dict(move=spaces.Box(1, 1, (3,), np.int8))]
)
def test_a_mask_under_the_observation_is_not_standardised(mask):
    sees = spaces.Dict(seen=spaces.Dict(action_mask=mask), features=box(2))
    raw, found = (seeded_rollout(under(toy(Role(sees)), *own)) for own in ([], [ms.Normalize()]))
    assert_same(found[*OBSERVATION, "seen"], raw[*OBSERVATION, "seen"])
    assert not torch.equal(found[*OBSERVATION, "features"], raw[*OBSERVATION, "features"])
