"""Statistics cross the bridge to TorchRL, both ways, in a `state_dict`."""

import io
import warnings

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl import envs as rl
from torchrl.collectors import Collector

import marlspec as ms
from tests.transforms.worlds import Scripted


def normalized(env=None):
    return ms.TransformedEnv(env or Scripted((2, 3), ()), ms.Normalize())


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("make", [normalized, lambda: ms.SerialEnv(2, normalized)])
def test_an_exported_env_has_the_statistics_and_no_generators(make):
    env, twin = ms.to_torchrl(make()), ms.to_torchrl(make())
    env.rollout(4)
    stream = twin.source.generator.get_state()
    state = through_a_file(env.state_dict())
    twin.load_state_dict(state)
    assert torch.equal(twin.source.generator.get_state(), stream)
    for each in env, twin:
        each.set_seed(0)
    assert torch.equal(*(each.reset()["agents"][..., 1]["observation"] for each in (env, twin)))
    with pytest.raises(ms.SpecError, match="transformed envs"):
        ms.to_torchrl(normalized(make())).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:Nested TransformedEnvs", "ignore:The env passed to Collector")
@pytest.mark.parametrize("counted", [False, True])
def test_a_collectors_checkpoint_has_the_statistics(counted):
    class Actor(torch.nn.Linear):
        def forward(self, seen):
            return super().forward(seen).argmax(-1)

    def make():
        ours = normalized(ms.from_pettingzoo("mpe2.simple_v3"))
        env = ms.to_torchrl(ours)
        env = rl.TransformedEnv(env, rl.StepCounter(2)) if counted else env
        actor = TensorDictModule(Actor(4, 5), [("agents", "observation")], [("agents", "action")])
        return ours.transform, Collector(env, actor, frames_per_batch=4, total_frames=4)

    (trained, first), (fresh, second) = make(), make()
    assert next(iter(first))["next", "agents", "done"].any() == counted
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict())


def test_an_empty_state_loads_with_a_warning_if_there_are_statistics():
    with pytest.warns(UserWarning, match="nothing for the transforms inside to_torchrl"):
        ms.to_torchrl(normalized()).load_state_dict({})
    plain = ms.to_torchrl(ms.TransformedEnv(Scripted((2,), ()), ms.Compose(ms.RewardSum())))
    with warnings.catch_warnings(action="error"):
        assert not plain.state_dict()
        plain.load_state_dict({})


def test_torchrls_own_vector_keeps_each_envs_statistics():
    def make():
        return rl.SerialEnv(2, rl.EnvCreator(lambda: ms.to_torchrl(normalized(Scripted((2,), ())))))

    env, twin = make(), make()
    env.rollout(4, break_when_any_done=False)
    twin.load_state_dict(env.state_dict())
    for each in env, twin:
        each.set_seed(0)
    assert torch.equal(*(each.reset()["agents", "observation"] for each in (env, twin)))


def test_an_imported_env_has_the_state_of_torchrls_transforms():
    def make(loc):
        norm = rl.ObservationNorm(loc, 1.0, in_keys=["th"])
        return ms.from_torchrl(rl.TransformedEnv(rl.PendulumEnv(), norm))

    env, state = make(0.0), through_a_file(make(100.0).state_dict())
    with pytest.warns(UserWarning, match="nothing for the transforms inside from_torchrl"):
        env.load_state_dict(state | {"own": {}})
    assert env.reset()["th"] < 50
    env.load_state_dict(state)
    assert env.reset()["th"] > 50
    with pytest.raises(ms.SpecError, match="the TorchRL env refused"):
        env.load_state_dict(state | {"own": {"transform": {"other": torch.ones(1)}}})
