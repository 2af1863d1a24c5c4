import io
from pathlib import Path

import pytest
import torch

import marlspec as ms
from tests.envs import released
from tests.envs.toys import Counting, Secret, assert_same, clock


def speaker():
    return ms.from_pettingzoo("mpe2.simple_speaker_listener_v4", max_cycles=3)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def play(env):
    return env.rollout(7, break_when_any_done=False)


@pytest.mark.parametrize("steps_before", [0, 4])
@pytest.mark.parametrize("make", [Secret, speaker])
@pytest.mark.parametrize("in_vector", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(make, in_vector, steps_before):
    env, resumed = (ms.SerialEnv(2, make) if in_vector else make() for _ in range(2))
    env.set_seed(3)
    if steps_before:
        env.rollout(steps_before, break_when_any_done=False)
    state = env.state_dict()
    expected = play(env)
    resumed.set_seed(9)
    resumed.load_state_dict(through_a_file(state))
    assert_same(play(resumed), expected)
    env.load_state_dict(state)
    assert_same(play(env), expected)


def test_a_state_from_another_env_is_refused_and_changes_nothing():
    def vector(n=2):
        return ms.SerialEnv(n, clock)

    spoilt = vector().state_dict()
    spoilt["own"]["envs"][1]["generators"][1] = torch.zeros(3, dtype=torch.uint8)
    for make, state, error, text in [
        (clock, clock(width=4).state_dict(), ms.SpecError, r"'observation'.*\(3,\).*\(4,\)"),
        (clock, vector().state_dict(), ms.SpecError, "batch size"),
        (Secret, Counting().state_dict(), ms.SpecError, "another env's: key"),
        (Secret, torch.nn.Linear(1, 1).state_dict(), ms.SpecError, "found 'weight'"),
        (Secret, None, TypeError, "state_dict"),
        (vector, vector(3).state_dict(), ms.SpecError, r"batch size: expected \(2,\), found \(3,"),
        (vector, spoilt, ms.SpecError, "env 1: .*generators"),
    ]:
        env, untouched = make(), make()
        env.set_seed(0)
        untouched.set_seed(0)
        with pytest.raises(error, match=text):
            env.load_state_dict(state)
        assert_same(play(env), play(untouched))


def test_a_subclass_keeps_entries_of_its_own_in_a_vector():
    class Levelled(Counting):
        level = 0

        def raise_level(self):
            self.level += 1
            return self.level

        def state_dict(self):
            return super().state_dict() | {"level": self.level}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.level = state["level"]

    env, resumed = ms.SerialEnv(2, Levelled), ms.SerialEnv(2, Levelled)
    env.call("raise_level")
    resumed.load_state_dict(env.state_dict())
    assert resumed.call("raise_level") == [2, 2]


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version, own in released.ENVS.items() for name in own]
)
def test_a_released_state_loads(version, name):
    sample = torch.load(Path(__file__).with_name("samples") / f"states_{version}.pt")[name]
    env = released.ENVS[version][name]()
    env.load_state_dict(sample["state"])
    first = env.reset()["agents"].unbind(-1)[-1]["observation"]
    torch.testing.assert_close(first["features"] if name == "masked" else first, sample["first"])
    if "rewards" in sample:
        torch.testing.assert_close(env.rollout(8)["next", "agents", "reward"], sample["rewards"])
