"""What follows from steps that nobody writes in place, and from merging a reset's rows once."""

from itertools import islice

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn

import marlspec as ms
from benchmarks.idle import IdleEnv
from tests.adapters.pettingzoo.toys import Role, Together, box
from tests.envs.test_paths import Squad
from tests.envs.toys import Counting, assert_same, clock

Floats = ms.UnboundedContinuousTensorSpec


def vector(*limits):
    env = ms.SerialEnv(len(limits), lambda: clock(limits=limits))
    env.set_seed(0)
    return env


def test_no_gradient_passes_between_batches_through_a_partial_reset():
    env = ms.TransformedEnv(vector(3, 9), ms.TensorDictPrimer(h=Floats(2), default_value=1))
    net = nn.Linear(2, 2)

    def policy(td):
        return env.rand_action(td.set(("next", "h"), net(td["h"]).tanh()))

    for _, batch in zip(range(4), env.batches(3, policy)):
        net.zero_grad()
        batch["next", "h"].sum().backward()
        assert net.weight.grad.any()


def test_a_cut_ends_the_lives_so_that_resting_envs_have_one_return():
    raws = [Together(pay=lambda *_: 1.0) for _ in range(2)]
    envs = ms.SerialEnv(2, lambda: ms.from_pettingzoo(raws.pop()))
    env = ms.TransformedEnv(envs, ms.Compose(ms.RewardSum(), ms.StepCounter(3)))
    current, steps = env.reset(), []
    for _ in range(5):
        steps.append(env.rand_step(current.set("_step", ~current["done"])))
        current = env.step_mdp(steps[-1])
    assert [own.tolist() for own in ms.episode_returns(torch.stack(steps, 1))] == [[3, 3]] * 2
    cut = steps[2]["next", "agents"]
    assert cut["observed"].all() and not (cut["present"].any() or cut["mask"].any())


def test_batches_notice_another_wrapper_of_their_vector():
    envs = vector(50, 50)
    first, second = (ms.TransformedEnv(envs, ms.StepCounter()) for _ in range(2))
    batches = first.batches(4)
    next(batches), second.rollout(20)
    with pytest.raises(RuntimeError, match="between two batches"):
        next(batches)


class GroupOnly(ms.EnvBase):
    def __init__(self):
        super().__init__()
        flag = ms.DiscreteTensorSpec(2, (2, 1), dtype=torch.bool)
        for role, leaf in {"observation": Floats((2, 1)), "reward": Floats((2, 1))}.items():
            setattr(self, f"{role}_spec", {"agents": ms.CompositeSpec({role: leaf}, shape=2)})
        self.action_spec = {"agents": ms.CompositeSpec(action=Floats((2, 1)), shape=2)}
        self.done_spec = {"agents": ms.CompositeSpec(done=flag, shape=2)}

    def _reset(self, tensordict=None):
        return {"agents": {"observation": torch.zeros(2, 1)}}

    def _step(self, tensordict):
        return {"agents": {"observation": torch.zeros(2, 1), "reward": torch.ones(2, 1)}}

    def _set_seed(self, seed):
        pass


def test_sums_go_on_in_an_env_with_nothing_at_its_root():
    env = ms.TransformedEnv(GroupOnly(), ms.RewardSum())
    env.reset()
    steps = [env.step(env.rand_action()) for _ in range(4)]
    assert [step["next", "agents", "episode_reward"][0].item() for step in steps] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Counting([2, 3], (2,)),
        lambda: ms.SerialEnv(2, map(Counting, [2, 3]).__next__),
    ],
)
def test_a_transform_gets_the_inner_dtype_in_a_partial_reset(make):
    class Looked(ms.Transform):
        def transform_observation_spec(self, spec):
            return spec.set("count", Floats(spec["count"].shape))

        def _step(self, tensordict, result):
            return result.set("count", torch.tensor([0.5, 10.5, 20.5, 30.5])[result["count"]])

        _reset = _step

    run = ms.TransformedEnv(make(), Looked()).rollout(4, break_when_any_done=False)
    assert run["count"][..., 0].tolist() == [[0.5, 10.5, 0.5, 10.5], [0.5, 10.5, 20.5, 0.5]]


def test_a_callable_may_return_the_same_buffer_for_two_kinds():
    env, buffer = ms.from_pettingzoo(Together(Role(), Role(box(3)))), torch.zeros(1).long()

    def act(rows):
        return buffer.fill_(rows["observation"].shape[-1] - 1)

    run = env.rollout(2, ms.TeamPolicy(env, {"agents": act}))
    assert run["agents", "action"].tolist() == [[1, 2]] * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda flag: flag,
        lambda flag: flag.numpy().fill(True) or flag,
        lambda flag: flag.float(),
        lambda flag: flag.squeeze(-1),
    ],
    ids=["none", "through NumPy", "dtype", "shape"],
)
def test_a_flag_is_recorded_as_the_policy_left_it(change):
    env, left = ms.from_pettingzoo(Together(Role(), Role())), []

    def policy(data):
        left.append(change(data["agents", "truncated"]))
        return env.rand_action(data.set(("agents", "truncated"), left[-1]))

    rollout = env.rollout(3, policy)
    torch.testing.assert_close(rollout["agents", "truncated"], torch.stack(left))
    assert not rollout["next", "agents", "truncated"].any()


def test_each_step_of_a_constant_flag_has_memory_of_its_own():
    rollout = ms.from_pettingzoo("mpe2.simple_v3").rollout(3)
    rollout["done"][1] = True
    assert rollout["done"].flatten().tolist() == [False, True, False]
    assert not rollout["next", "done"].any()


def test_a_policy_that_keeps_its_input_and_writes_into_it_later_spoils_nothing():
    env, kept = vector(3, 9), []

    def policy(td):
        for old in kept:
            old.zero_()
        kept.append(td)
        return td.update(env.full_action_spec.one())

    expected = vector(3, 9).rollout(
        5, lambda td: td.update(env.full_action_spec.one()), break_when_any_done=False
    )
    assert_same(env.rollout(5, policy, break_when_any_done=False), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_callable_may_answer_on_another_device():
    def act(rows):
        ones = torch.ones(len(rows), device="cuda")
        return {"action": ones.long(), "log_prob": ones}

    env = ms.from_pettingzoo("classic/rps-v2")
    run = env.rollout(4, ms.TeamPolicy(env, {"agents": act}))
    assert [own["log_prob"].tolist() for own in ms.own_turns(run)] == [[1] * 4] * 2


def test_the_check_leaves_statistics_as_they_were():
    normalize = ms.Normalize()
    env = ms.TransformedEnv(clock(), normalize)
    env.rollout(3)
    before = normalize.state_dict()
    ms.check_env_specs(env, steps=5)
    torch.testing.assert_close(normalize.state_dict(), before)


def test_transforms_make_no_spec_for_each_agent(monkeypatch):
    def specs_made(agents):
        env, made = ms.from_pettingzoo(IdleEnv(agents)), []
        like = ms.CompositeSpec._like
        with monkeypatch.context() as patch:
            patch.setattr(ms.CompositeSpec, "_like", lambda *a: made.append(None) or like(*a))
            ms.TransformedEnv(env, ms.Compose(ms.RewardSum(), ms.StepCounter(), ms.Normalize()))
        return len(made)

    assert 0 < specs_made(400) == specs_made(40)


@pytest.mark.parametrize("widths", [(9000, 9000), (9000, 2)])
def test_large_columns_are_recorded_as_small_ones_are(widths):
    env = ms.SerialEnv(2, lambda: ms.from_pettingzoo(Squad(widths, (99, 99))))
    runs = []
    for stop_early in True, False:
        env.set_seed(0)
        runs.append(env.rollout(70, break_when_any_done=stop_early))
    assert_same(*runs)


def test_built_in_parts_make_no_tensordict_of_a_step(monkeypatch):
    chain = ms.Compose(ms.RewardSum(), ms.StepCounter(), ms.FrameStack(2), ms.Normalize())
    env = ms.TransformedEnv(vector(50, 50), chain)
    monkeypatch.setattr("marlspec.data.values.is_compiling", lambda: True)  # Takes no short cut.
    made, new = [], TensorDict._new_unsafe
    monkeypatch.setattr(
        TensorDict, "_new_unsafe", staticmethod(lambda *a, **k: made.append(None) or new(*a, **k))
    )
    counts = []
    for steps in 2, 12:
        made.clear(), env.rollout(steps)
        counts.append(len(made))
    assert 0 < counts[0] == counts[1]


def test_data_that_belies_its_specs_is_recorded_as_it_is():
    class Sloppy(Counting):
        def _reset(self, tensordict=None):
            return self._with_more(super()._reset())

        def _step(self, tensordict):
            return self._with_more(super()._step(tensordict))

        def _with_more(self, data):
            wide = TensorDict(x=torch.ones(3, 2), batch_size=[3])
            return data.update({"count": data["count"].float().expand(2), "wide": wide})

    run = ms.TransformedEnv(Sloppy(), ms.StepCounter()).rollout(9)
    assert run["next", "count"].tolist() == [[1, 1], [2, 2], [3, 3]]
    assert run["wide"].batch_size == run["next", "wide"].batch_size == (3, 3)


def test_a_text_and_a_tensor_under_one_key_pass_through_transforms():
    raw = Together(Role(spaces.Text(3)), Role(box(2)))
    env = ms.TransformedEnv(ms.from_pettingzoo(raw), ms.Compose(ms.Normalize(), ms.RewardSum()))
    env.set_seed(0)
    talker, seer = env.rollout(3)["next", "agents"].unbind(1)
    assert all(isinstance(text, str) for text in talker["observation"])
    assert torch.allclose(seer["observation"][0].abs(), torch.ones(2), atol=0.01)


@pytest.mark.parametrize("team", [False, True])
def test_a_memory_without_a_primer_ends_with_its_episode(team):
    def count(rows):
        hidden = rows.get("hidden", torch.zeros(len(rows), 1))
        return {"action": [0] * len(rows), ("next", "hidden"): hidden + 1}

    env = vector(2, 3)
    policy = ms.TeamPolicy(env, {"agents": count})
    batches = env.batches(2, policy if team else lambda td: policy(td))
    found = torch.cat([batch["next", "agents", "hidden"] for batch in islice(batches, 3)], 1)
    assert found[..., 0, 0].tolist() == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]


def test_memories_of_any_sort_end_with_an_episode_that_a_rollout_goes_on_from():
    def remember(data):
        data["next", "sum"], data["next", "note"] = torch.ones(1), "seen"
        return env.rand_action(data)

    env = Counting(2)
    last = env.rollout(2, remember)[-1]
    arguments = {"break_when_any_done": False, "auto_reset": False, "tensordict": last}
    first = env.rollout(1, remember, **arguments)[0]
    assert (first["sum"].item(), first["note"]) == (0, None)
