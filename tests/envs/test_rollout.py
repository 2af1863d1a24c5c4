import pytest
import torch
from tensordict import TensorDict

import marlspec as ms
from tests.envs.toys import Clock, Counting, Scouts, assert_same, clock


def test_a_rollout_is_dense_in_time_and_lazy_in_agents():
    out = Scouts().rollout(10)
    assert (out.batch_size, out.names, out["agents"].stack_dim) == ((4,), ["time"], 1)
    first, second = out["next", "agents"].unbind(1)
    assert (first["lidar"].shape, second["observation"].shape) == ((4, 3, 1, 2), (4, 3))
    assert second["observation"][:, 0].tolist() == [1, 2, 3, 4]
    assert out["next", "truncated"].flatten().tolist() == [False, False, False, True]


@pytest.mark.parametrize("contiguous", [True, False])
def test_restarts_keep_final_observations_although_the_env_reuses_its_tensor(contiguous):
    env = Counting([2, 3], (2,))
    out = env.rollout(4, break_when_any_done=False, return_contiguous=contiguous)
    assert out.names == [None, "time"]
    assert out["count"][..., 0].tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]
    assert out["next", "count"][..., 0].tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]
    assert env.rollout(9).batch_size == (2, 2)


@pytest.mark.parametrize("steps", [1, 64, 65, 200])
@pytest.mark.parametrize(
    "make",
    [
        lambda: ms.from_pettingzoo(Clock(limits=(7,)), info=True),
        lambda: ms.from_pettingzoo("classic/tictactoe-v3"),
        lambda: ms.from_pettingzoo(Clock(limits=(5,)), groups="kind"),
    ],
)
def test_the_random_rollout_equals_a_loop_by_hand(make, steps):
    env = make()
    current, by_hand = env.reset(seed=3), []
    for _ in range(steps):
        by_hand.append(env.rand_step(current))
        current = env.reset() if current["next", "done"] else env.step_mdp(current)
    outs = []
    for policy in (None, env.rand_action):
        env.set_seed(3)
        outs.append(env.rollout(steps, policy, break_when_any_done=False))
    assert_same(*outs)
    for t in {0, steps // 2, steps - 1}:
        assert_same(outs[0][t], by_hand[t])


def test_a_policy_may_return_a_new_tensordict_with_entries_of_its_own():
    weight = torch.ones(1, requires_grad=True)

    def policy(td):
        return TensorDict(
            action=torch.ones(1, dtype=torch.int64), value=td["count"].clone() * weight
        )

    out = Counting().rollout(5, policy)
    out["value"].sum().backward()
    assert weight.grad.item() == 0 + 1 + 2
    assert not out["next", "reward"].requires_grad


def test_a_rollout_goes_on_where_another_ended():
    env = clock(limits=(4,))
    out, seen = env.rollout(2), []
    for _ in range(2):
        last = env.step_mdp(out[-1])
        out = env.rollout(2, break_when_any_done=False, auto_reset=False, tensordict=last)
        seen += out["agents"][:, 0]["observation"][:, 0].tolist()
    assert seen == [2, 3, 0, 1]


def test_without_a_root_done_any_nested_one_ends_the_episode():
    class Nested(Counting):
        def _step(self, tensordict):
            result = super()._step(tensordict)
            return result.set(("team", "done"), result.pop("terminated"))

    env = Nested()
    env.done_spec = {"team": {"done": ms.DiscreteTensorSpec(2, (1,), dtype=torch.bool)}}
    assert len(env.rollout(9)) == 3
    assert len(ms.TransformedEnv(env, ms.StepCounter(5)).rollout(9)) == 3
    assert len(ms.TransformedEnv(env, ms.StepCounter(2)).rollout(9)) == 2


def test_dynamic_specs_need_a_lazy_rollout():
    env = Scouts(dynamic=True)
    message = (
        "^The environment specs are dynamic. Call rollout with return_contig.*=False. .*batches"
    )
    with pytest.raises(RuntimeError, match=message):
        env.rollout(3)
    assert not hasattr(env, "t")
    out = env.rollout(3, return_contiguous=False)
    assert [step["next", "agents"][0]["lidar"].shape[1] for step in out.unbind(0)] == [2, 3, 4]
    assert env.observation_spec.is_in(out)
    ms.check_env_specs(env, steps=9)


def test_batches_and_episodes_of_dynamic_specs_have_ragged_leaves():
    env = Scouts(dynamic=True)
    steps = env.rollout(3, return_contiguous=False)
    for out in next(env.batches(3)), env.episodes(1, max_steps=3)[0]:
        lidar = out["next", "agents"][:, 0]["lidar"]
        assert type(lidar) is ms.Ragged and lidar.lengths().tolist() == [2, 3, 4]
        for own, step in zip(lidar, steps):
            assert own.shape == step["next", "agents"][0]["lidar"].shape
        assert env.observation_spec.is_in(out)


def test_what_cannot_be_stacked_is_named():
    env = Scouts()
    env.dynamic = True
    with pytest.raises(
        ms.SpecError, match=r"member 0.*'lidar'.*\(3, 1, 2\).*\(3, 2, 2\).* in step 2"
    ):
        env.rollout(3)

    def forgetful(td):
        return env.rand_action(td.set("late", torch.zeros(1)) if env.t else td)

    env = Scouts()
    with pytest.raises(ms.SpecError, match="'late': missing in the first step"):
        env.rollout(3, forgetful)


def test_bad_arguments():
    with pytest.raises(ValueError, match="max_steps"):
        Counting().rollout(0)
    with pytest.raises(ValueError, match="auto_reset=False"):
        Counting().rollout(1, auto_reset=False)
    with pytest.raises(TypeError, match="policy.*None"):
        Counting().rollout(1, lambda td: None)


@pytest.mark.parametrize("steps", [1, 3, 4])
@pytest.mark.parametrize("in_vector", [False, True])
def test_batches_joined_equal_one_long_rollout(steps, in_vector):
    def policy(td):
        return env.rand_action(td).set("age", td.get("age", torch.zeros(td.shape)) + 1)

    def make():
        return ms.from_pettingzoo("mpe2.simple_speaker_listener_v4", max_cycles=3)

    env = ms.TransformedEnv(ms.SerialEnv(2, make) if in_vector else make(), ms.RewardSum())
    env.set_seed(0)
    whole = env.rollout(12, policy, break_when_any_done=False)
    env.set_seed(0)
    for start, batch in zip(range(0, 12, steps), env.batches(steps, policy)):
        assert_same(batch, whole[..., start : start + steps])
        batch.zero_()


def test_each_batch_has_a_graph_of_its_own():
    env, weight = Counting(99), torch.ones(1, requires_grad=True)
    batches = env.batches(
        2, lambda td: env.rand_action(td).set("h", td.get("h", torch.ones(1)) * weight)
    )
    for _ in range(2):
        next(batches)["h"].sum().backward()
    assert weight.grad.item() == 2 * (1 + 2)


@pytest.mark.parametrize(
    "meddle", [lambda e: e.reset(), lambda e: e.rand_step(), lambda e: e.episodes(1, max_steps=2)]
)
def test_batches_refuse_to_go_on_after_an_episode_was_cut(meddle):
    env = clock()
    batches = env.batches(3)
    next(batches), meddle(env)
    with pytest.raises(RuntimeError, match="between two batches.*evaluate in another env"):
        next(batches)


def test_an_env_may_be_used_between_batches_that_end_with_their_episodes():
    env = Counting(3)
    batches = env.batches(3)
    next(batches), env.rollout(2)
    assert next(batches)["count"].flatten().tolist() == [0, 1, 2]


def test_options_serve_every_reset():
    class Listening(Counting):
        def _reset(self, tensordict=None):
            heard.append(self.reset_options)
            return super()._reset(tensordict)

    env, heard, options = ms.SerialEnv(1, lambda: Listening(2)), [], {"level": 2}
    given = {"break_when_any_done": False, "options": options}
    last = env.rollout(4, **given)[..., -1]
    env.rollout(1, auto_reset=False, tensordict=last, **given)
    next(env.batches(3, options=options))
    assert heard == [options] * 5


def test_batches_refuses_bad_arguments_at_once():
    with pytest.raises(ValueError, match="at least 1"):
        Counting().batches(0)
    with pytest.raises(TypeError, match="callable"):
        Counting().batches(1, {})
