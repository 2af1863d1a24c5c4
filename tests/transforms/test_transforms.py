import pytest
import torch
from gymnasium import spaces
from pettingzoo.test.example_envs import generated_agents_parallel_v0
from tensordict import LazyStackedTensorDict, TensorDict

import marlspec as ms
from tests.envs.toys import Clock, Counting, Scouts, assert_same, clock

Floats = ms.UnboundedContinuousTensorSpec


def hidden(*widths):
    return ms.LazyStackedCompositeSpec(*(ms.CompositeSpec(hidden=Floats(n)) for n in widths))


def dense_clock(**arguments):
    return clock(width=2, **arguments)


TEAMS = {
    "custom": Scouts,
    "dynamic": lambda: Scouts(dynamic=True),
    "lazy": lambda: clock(limits=(3,)),
    "dense": lambda: dense_clock(limits=(3,)),
    "lazy batch": lambda: ms.SerialEnv(3, lambda: clock(limits=(2, 3))),
    "dense batch": lambda: ms.SerialEnv(2, lambda: dense_clock(limits=(2, 3))),
    "dynamic batch": lambda: ms.SerialEnv(2, lambda: Scouts(dynamic=True)),
}
TRANSFORMS = {
    "sum": ms.RewardSum,
    "count": lambda: ms.StepCounter(2),
    "consolidate": ms.Consolidate,
    "root primer": lambda: ms.TensorDictPrimer(memory=Floats(4), random=True),
    "nested primer": lambda: ms.TensorDictPrimer({("agents", "memory"): Floats((2, 4))}),
    "stack primer": lambda: ms.TensorDictPrimer(agents=hidden(2, 5)),
    "bare stack primer": lambda: ms.TensorDictPrimer(hidden(2, 5), default_value=1),
    "ragged leaf primer": lambda: ms.TensorDictPrimer({("agents", "h"): hidden(2, 5)["hidden"]}),
    "preprocessing": lambda: ms.Compose(
        ms.Normalize(),
        ms.FrameStack(2),
        ms.Apply(lambda x: x.sum(2).long()),
        ms.Apply(lambda x: x.clamp(0, 1), "reward"),
        ms.AgentIndex(),
        ms.RescaleActions(),
    ),
    "all": lambda: ms.Compose(
        ms.RewardSum(), ms.TensorDictPrimer(hidden(1, 2)), ms.StepCounter(3), ms.Consolidate()
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("team", TEAMS)
def test_specs_and_data_change_together_and_the_inner_env_is_untouched(team, transform):
    inner = TEAMS[team]()
    before = inner.specs
    env = ms.TransformedEnv(inner, TRANSFORMS[transform]())
    ms.check_env_specs(env, steps=7)
    out = env.rollout(7, break_when_any_done=False, return_contiguous="dynamic" not in team)
    assert out.batch_size == (*inner.batch_size, 7)
    assert (inner.specs, env.groups) == (before, inner.groups)
    assert env.agent_spec().shape == (2,)


@pytest.mark.parametrize("team", ["custom", "lazy", "dense", "lazy batch", "dense batch"])
def test_a_primer_adds_to_a_nested_key(team):
    inner = TEAMS[team]()
    primers = ms.CompositeSpec(agents=ms.CompositeSpec(memory=Floats((2, 4)), shape=(2,)))
    spec = ms.TransformedEnv(inner, ms.TensorDictPrimer(primers)).observation_spec.clone()
    assert spec["agents", "memory"].shape == (*inner.batch_size, 2, 4)
    del spec["agents", "memory"]
    assert spec == inner.observation_spec


def test_a_primer_is_expanded_unless_its_composite_has_the_batch_size():
    for primers, shape in [
        (ms.CompositeSpec(m=Floats((2, 4))), (2, 2, 4)),
        (ms.CompositeSpec(m=Floats((2, 4)), shape=(2,)), (2, 4)),
    ]:
        env = ms.TransformedEnv(Counting(3, (2,)), ms.TensorDictPrimer(primers))
        assert env.reset()["m"].shape == shape


def test_a_stack_of_primers_makes_a_dense_group_lazy_throughout():
    env = ms.TransformedEnv(dense_clock(), ms.TensorDictPrimer(agents=hidden(2, 5)))
    specs = env.observation_spec, env.action_spec, env.reward_spec, env.done_spec
    assert all(isinstance(spec["agents"], ms.LazyStackedCompositeSpec) for spec in specs)
    out = env.rollout(3)
    assert isinstance(out["next", "agents"], LazyStackedTensorDict)
    assert out["agents"][:, 1]["hidden"].shape == (3, 5)


@pytest.mark.parametrize("inside", [False, True])
def test_a_primer_carries_what_the_policy_wrote_and_refills_only_restarted_rows(inside):
    def primed(env):
        return ms.TransformedEnv(env, ms.TensorDictPrimer(agents=hidden(2, 5), default_value=1))

    def make():
        return clock(limits=(2, 3))

    env = ms.SerialEnv(2, lambda: primed(make())) if inside else primed(ms.SerialEnv(2, make))

    def policy(td):
        td["next", "agents"] = td["agents"].select("hidden").apply(lambda h: h * 2)
        return env.rand_action(td)

    env.set_seed(0)
    out = env.rollout(4, policy, break_when_any_done=False)
    assert out["agents"][..., 1]["hidden"][..., 0].tolist() == [[1, 2, 1, 2], [1, 2, 4, 1]]
    assert out["next", "agents"][..., 0]["hidden"][..., 0].tolist() == [[2, 4, 2, 4], [2, 4, 8, 2]]


def test_primer_values():
    def first(**arguments):
        primer = ms.TensorDictPrimer(m=ms.BoundedTensorSpec(2, 9, 2), n=Floats(1), **arguments)
        env = ms.TransformedEnv(Counting(), primer)
        env.set_seed(0)
        return env.rollout(3)

    assert first()["m"].tolist() == [[2, 2]] * 3
    out = first(default_value={"m": 5, "n": lambda: torch.tensor([7.0])})
    assert (out["m"][2].tolist(), out["next", "n"][2].item()) == ([5, 5], 7)
    drawn = first(random=True)
    assert_same(drawn, first(random=True))
    assert drawn["m"][0, 0] != drawn["m"][0, 1] and (drawn["m"] == drawn["m"][0]).all()
    assert ms.TensorDictPrimer(m=Floats(2))(TensorDict(batch_size=[3]))["m"].shape == (3, 2)
    with pytest.raises(KeyError, match="'x'.*'m'"):
        first(default_value={"x": 1})
    with pytest.raises(ValueError, match="both"):
        first(default_value=1, random=True)


def test_a_primer_with_its_own_reset_key():
    primer = ms.TensorDictPrimer(m=Floats(1), reset_key="forget")
    given = TensorDict(m=torch.ones(2, 1), forget=torch.tensor([[True], [False]]), batch_size=[2])
    assert ms.TransformedEnv(Counting(3, (2,)), primer).reset(given)["m"].tolist() == [[0], [1]]


def test_reward_sum_restarts_with_each_episode():
    env = ms.TransformedEnv(Counting([2, 3], (2,)), ms.RewardSum())
    out = env.rollout(4, break_when_any_done=False)
    assert out["next", "episode_reward"][..., 0].tolist() == [[1, 3, 1, 3], [1, 3, 6, 1]]
    out = ms.TransformedEnv(Scouts(), ms.RewardSum()).rollout(9)
    assert out["next", "agents", "episode_reward"][-1].tolist() == [[4], [8]]


def test_reward_sum_restarts_with_each_occupant_of_a_slot():
    class OneKind(generated_agents_parallel_v0.parallel_env):
        def observation_space(self, agent):
            return spaces.Discrete(1)

        action_space = observation_space

    env = ms.TransformedEnv(ms.from_pettingzoo(OneKind(), roster=20), ms.RewardSum())
    env.set_seed(0)
    out = env.rollout(100)["next", "agents"]
    same = out["occupant"] == out["occupant"][-1]
    assert (out["reward"][..., 0] * ~same).sum() > 0
    assert torch.equal((out["reward"][..., 0] * same).sum(0), out["episode_reward"][-1, :, 0])


def test_step_counter_truncates_the_root_and_the_agents():
    env = ms.TransformedEnv(clock(), ms.StepCounter(2))
    out = env.rollout(3, break_when_any_done=False)
    assert out["step_count"].flatten().tolist() == [0, 1, 0]
    for key in ("done", "truncated"):
        assert out["next", key].flatten().tolist() == [False, True, False]
        assert out["next", "agents", key][..., 0].tolist() == [[0, 0], [1, 1], [0, 0]]
    assert not out["next", "terminated"].any()
    with pytest.raises(ValueError, match="max_steps"):
        ms.StepCounter(0)


def test_consolidate_adds_placeholders_and_drops_them_from_actions():
    inner = Scouts()
    inner.action_spec["agents"][0]["throttle"] = Floats(2)
    env = ms.TransformedEnv(inner, ms.Consolidate())
    assert ms.check_no_exclusive_keys(env.specs)
    second = env.rollout(2)["agents"][:, 1]
    assert (second["lidar"].shape, second["throttle"].shape) == ((2, 0, 0, 0), (2, 0))
    assert ["throttle" in agent.keys() for agent in inner.received["agents"]] == [True, False]


class Doubled(ms.Transform):
    """Shows a doubled count, and takes the action as a bool."""

    def transform_action_spec(self, spec):
        return spec.set("action", ms.BoundedTensorSpec(1, 1, 1, dtype=torch.bool))

    def _inv_call(self, tensordict):
        return tensordict.set("action", tensordict["action"].long())

    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("count", next_tensordict["count"] * 2)


def test_a_custom_transform_changes_actions_on_the_way_in_only():
    out = ms.TransformedEnv(Counting(), ms.Compose(Doubled(), ms.StepCounter())).rollout(9)
    assert out["action"].dtype is torch.bool
    assert out["next", "count"].flatten().tolist() == [2, 4, 6]


def test_one_transform_can_serve_two_envs():
    shared = ms.Compose(ms.RewardSum(), ms.TensorDictPrimer(m=Floats(1)))
    envs = [ms.TransformedEnv(inner, shared) for inner in (Counting(), Scouts())]
    for env in envs:
        ms.check_env_specs(env, steps=5)
    assert [env.transform[0].parent for env in envs] == envs


def test_bad_input():
    class Forgetful(ms.Transform):
        def _step(self, tensordict, next_tensordict):
            pass

    with pytest.raises(TypeError, match="Forgetful._step"):
        ms.TransformedEnv(Counting(), Forgetful()).rollout(1)
    with pytest.raises(RuntimeError, match="RewardSum.*TransformedEnv"):
        ms.RewardSum()(Counting().rollout(1))
    with pytest.raises(TypeError, match="Transform"):
        ms.TransformedEnv(Counting(), ms.RewardSum)
    with pytest.raises(TypeError, match="from_pettingzoo"):
        ms.TransformedEnv(Clock(), ms.RewardSum())
    with pytest.raises(ms.SpecError, match=r"^key 'agents'.*\(2,\).*\(3,\)"):
        ms.TransformedEnv(clock(), ms.TensorDictPrimer(agents=hidden(1, 2, 3)))
    with pytest.raises(ms.SpecError, match="group of 3 agents"):
        ms.TransformedEnv(clock(), ms.TensorDictPrimer(hidden(1, 2, 3)))


def test_a_transform_around_a_vector_may_reshape_an_observation():
    class Twice(ms.Transform):
        def transform_observation_spec(self, spec):
            return spec.set("count", spec["count"].expand(2, 2))

        def _step(self, tensordict, result):
            return result.set("count", result["count"][:, :1].expand(2, 2))

        _reset = _step

    env = ms.TransformedEnv(ms.SerialEnv(2, Counting), Twice())
    assert env.rollout(4, break_when_any_done=False)["count"][1, :, 1].tolist() == [0, 1, 2, 0]


def test_a_bare_reset_mask_keeps_the_counts_of_the_other_rows():
    env = ms.TransformedEnv(Counting(9, (2,)), ms.StepCounter())
    env.rollout(2)
    result = env.reset(TensorDict(_reset=torch.tensor([[True], [False]]), batch_size=[2]))
    assert result["step_count"].tolist() == result["count"].tolist() == [[0], [2]]


def test_default_values_may_be_nested_and_must_fit():
    def first(value):
        primers = {"team": {"pick": ms.DiscreteTensorSpec(9, 2)}}
        primer = ms.TensorDictPrimer(primers, default_value={"team": {"pick": value}})
        return ms.TransformedEnv(Counting(), primer).reset()["team", "pick"].tolist()

    assert (first(4), first([1, 2])) == ([4, 4], [1, 2])
    for value, found in [(1.5, "1.5"), (lambda: torch.ones(3), r"\(3,\)"), ("x", "str")]:
        with pytest.raises(ms.SpecError, match=f"'pick'.*found.*{found}"):
            first(value)


def test_a_call_method_that_would_never_run_is_refused():
    class Habit(ms.Transform):
        def _call(self, tensordict):
            return tensordict

    with pytest.raises(TypeError, match="Habit._call"):
        ms.TransformedEnv(Counting(), Habit())
