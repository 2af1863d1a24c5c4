import copy

import pytest
import torch
from tensordict import TensorDict

import marlspec as ms
from tests.envs.toys import Clock, Counting, Scouts, assert_same, clock

FLAG = ms.DiscreteTensorSpec(2, (1,), dtype=torch.bool)


def test_a_leaf_reads_back_only_if_it_is_alone_at_the_root():
    env = Counting()
    assert env.action_spec == env.full_action_spec["action"]
    assert env.reward_spec == ms.UnboundedContinuousTensorSpec(1)
    assert (env.action_keys, env.reward_keys) == (["action"], ["reward"])
    assert Scouts().action_spec == Scouts().full_action_spec
    assert Scouts().action_keys == [("agents", "action")]


def test_done_flags_are_completed_in_specs_at_every_level():
    env = Counting()
    env.done_spec = {"terminated": FLAG, "team": {"done": FLAG}}
    names = ("done", "terminated", "truncated")
    assert set(env.done_keys) == {*names, *(("team", name) for name in names)}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (False, False, False)),
        ({"done": True}, (True, True, False)),
        ({"terminated": True}, (True, True, False)),
        ({"truncated": True}, (True, False, True)),
        ({"done": True, "truncated": True}, (True, False, True)),
        ({"done": True, "terminated": False}, (True, False, True)),
    ],
)
def test_done_flags_are_completed_in_data(given, expected):
    env = Counting()
    env._step = lambda td: TensorDict({name: torch.tensor([v]) for name, v in given.items()})
    result = env.rand_step(env.reset())["next"]
    assert tuple(result[name].item() for name in ("done", "terminated", "truncated")) == expected


def test_specs_is_a_locked_copy_and_the_parts_stay_live():
    env = Counting()
    assert env.specs["output_spec", "full_observation_spec"] == env.observation_spec
    assert set(env.specs["input_spec"].keys()) == {"full_action_spec", "full_state_spec"}
    with pytest.raises(RuntimeError, match="locked"):
        env.specs["output_spec"]["full_observation_spec"]["x"] = FLAG
    env.full_observation_spec = {"flag": FLAG}
    assert list(env.observation_spec.keys()) == ["flag"]
    env.rand_action()
    env.full_action_spec["extra"] = FLAG
    assert set(env.rand_action().keys()) == {"action", "extra"}


def test_a_spec_of_the_wrong_batch_size_is_refused_and_the_old_one_stays():
    env = Counting(batch_size=(2,))
    before = env.action_spec
    with pytest.raises(ms.SpecError, match=r"'action'.*\(2,\).*\(3,\)"):
        env.action_spec = ms.DiscreteTensorSpec(4, (3,))
    with pytest.raises(TypeError, match="composite"):
        env.observation_spec = before
    assert env.action_spec == before


def test_groups_default_to_entries_with_an_agent_dim():
    assert Counting().groups == {}
    env = Scouts()
    assert env.groups == env.occupants == {"agents": [0, 1]}
    team = env.agent_spec()
    assert set(team[0].keys()) == {"observation", "lidar", "action_mask", "action", "reward"}
    assert team[1]["action"].n == 3
    with pytest.raises(KeyError, match="'scouts'.*'agents'"):
        env.agent_spec("scouts")


def test_step_mdp_moves_next_to_the_root_and_shares_no_container():
    env = Scouts()
    stepped = env.rand_step(env.reset().set("memory", torch.ones(1)))
    before = stepped.clone()
    current = env.step_mdp(stepped)
    assert set(current.keys()) == {"agents", "memory", "done", "terminated", "truncated"}
    assert set(current["agents"][0].keys()) == {"observation", "lidar", "action_mask"}
    assert current["agents"][1]["observation"].tolist() == [1, 1, 1]
    env.rand_step(current)
    assert_same(stepped, before)
    with pytest.raises(KeyError, match="call step first"):
        env.step_mdp(env.reset())


def test_fake_tensordict_has_the_form_of_a_step():
    env = clock()
    assert_same(env.fake_tensordict(), env.rand_step(env.reset()).apply(torch.zeros_like))


def test_random_actions_obey_masks_of_two_sizes():
    agents = Scouts(limit=50).rollout(50)["agents"]
    for i, n in enumerate((2, 3)):
        assert agents[:, i]["action"].tolist() == [t % n for t in range(50)]


def test_a_partial_reset_keeps_the_other_rows():
    env = Counting(9, (3,))
    current = env.step_mdp(env.rand_step(env.reset())).clone()
    current["count"] += 10
    result = env.reset(current.set("_reset", torch.tensor([[False], [True], [False]])))
    assert result["count"].flatten().tolist() == [11, 0, 11]
    assert "_reset" not in result.keys()
    with pytest.raises(ms.SpecError, match=r"_reset.*\(3, 1\)"):
        Counting(9, (3,)).reset(TensorDict(_reset=torch.ones(3, 2, dtype=torch.bool)))
    with pytest.raises(ms.SpecError, match=r"_reset.*\(3,\), found \(2,\)"):
        Counting(9, (3,)).reset(TensorDict(_reset=torch.ones(2, dtype=torch.bool)))


def test_seeding_reaches_the_env_and_ignores_the_global_generator():
    env = Counting()
    assert env.set_seed(3) is None
    env.reset(seed=4, options={"level": 2})
    assert (env.seeds, env.reset_options) == ([3, 4], {"level": 2})
    env, runs = ms.from_pettingzoo("mpe2.simple_speaker_listener_v4", max_cycles=5), []
    for global_seed in (0, 1):
        torch.manual_seed(global_seed)
        env.set_seed(7)
        runs.append(env.rollout(20, break_when_any_done=False))
    assert_same(*runs)


@pytest.mark.parametrize("make", [Scouts, clock])
def test_a_deep_copy_plays_on_by_itself(make):
    env = make()
    current = env.reset(seed=0)
    twin = copy.deepcopy(env)
    runs = [each.rollout(3, auto_reset=False, tensordict=current) for each in (env, twin)]
    assert_same(*runs)


def test_with_closes():
    closed = []
    with Counting() as env:
        env.close = lambda: closed.append(True)
    assert closed == [True]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_an_adapted_env_rolls_out_on_cuda():
    env = ms.from_pettingzoo("classic/tictactoe-v3", device="cuda")
    for policy in (None, env.rand_action):
        assert env.rollout(5, policy)["agents", "observation"].is_cuda


def test_the_check_finds_too_few_ids():
    env = Scouts()
    env.groups = {"agents": ["alone"]}
    with pytest.raises(ms.SpecError, match="expected 2 ids in env.groups, found 1"):
        ms.check_env_specs(env)


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_either_flag_ends_an_episode_whatever_done_says(flag):
    class Forgetful(Counting):
        def _step(self, tensordict):
            result = super()._step(tensordict)
            ended = result.pop("terminated")
            return result.update(self.full_done_spec.zero()).set(flag, ended)

    after = Forgetful([2, 3], (2,)).rollout(4, break_when_any_done=False)["next"]
    assert after["count"][..., 0].tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]
    assert torch.equal(after["done"], after[flag])

    class Impatient(ms.Transform):
        def _step(self, tensordict, next_tensordict):
            return next_tensordict.set(flag, next_tensordict["count"] == 2)

    assert len(ms.TransformedEnv(Counting(9), Impatient()).rollout(5)) == 2


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize("groups", ["all", "kind"])
def test_by_agent_gives_each_agents_own_data(groups, contiguous):
    env = ms.SerialEnv(2, lambda: ms.from_pettingzoo(Clock(), groups=groups))
    out = env.rollout(4, return_contiguous=contiguous)
    found = env.by_agent(out["next"])
    assert list(found) == ["a_0", "a_1"]
    for width, own in zip((2, 3), found.values()):
        assert_same(own["observation"], torch.arange(1.0, 5)[:, None].expand(2, 4, width))
    with pytest.raises(KeyError, match="one of the env's groups"):
        env.by_agent(out.select("done"))


def test_by_agent_tells_apart_groups_that_share_ids():
    env = Scouts()
    out = env.rollout(2)
    env.groups = {"agents": [0, 1], "others": [0]}
    assert list(env.by_agent(out)) == ["agents_0", "agents_1"]
    env.groups = {"agents": [0, 1, 2]}
    with pytest.raises(ms.SpecError, match=r"'agents'.*\(2, 3\), found \(2, 2\)"):
        env.by_agent(out)


@pytest.mark.parametrize("name", ["mpe2.simple_spread_v4", "mpe2.simple_speaker_listener_v4"])
def test_a_write_to_an_agent_lands_or_is_refused(name):
    env = ms.from_pettingzoo(name)
    out = env.rollout(2)
    first = next(iter(env.by_agent(out).values()))
    first["action"].fill_(7)
    assert out["agents", "action"][:, 0].tolist() == [7, 7]
    if type(out["agents"]) is TensorDict:
        with pytest.raises(RuntimeError, match="locked"):
            first["action"] = torch.tensor([1, 2])
    else:
        first["action"] = torch.tensor([1, 2])
        assert out["agents", "action"][:, 0].tolist() == [1, 2]


def devices_in(data):
    return {value.device.type for value in data.flatten_keys().values()}


@pytest.mark.parametrize("device", ["meta", *["cuda"] * torch.cuda.is_available()])
def test_an_env_without_a_device_follows_its_leaves(device):
    class Elsewhere(Counting):
        def __init__(self):
            super().__init__()
            self.observation_spec = self.observation_spec.to(device)
            self.action_spec = self.action_spec.to(device)

        def _reset(self, tensordict=None):
            return self.observation_spec.zero()

    env = Elsewhere()
    assert devices_in(env.fake_tensordict()) == devices_in(env.reset()) == {device}
    assert devices_in(env.rand_action()) == {device}
    assert env.generator.device.type == device.replace("meta", "cpu")


def test_an_adapted_env_follows_the_default_device():
    def make():
        return ms.from_pettingzoo("classic/tictactoe-v3")

    with torch.device("meta"):
        envs = make(), ms.SerialEnv(2, make), ms.TransformedEnv(make(), ms.StepCounter())
    for env in envs:
        assert devices_in(env.fake_tensordict()) == devices_in(env.reset()) == {"meta"}
