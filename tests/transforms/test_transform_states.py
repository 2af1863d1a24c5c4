import io

import pytest
import torch
from torch import nn

import marlspec as ms
from tests.adapters.pettingzoo.toys import Role, box
from tests.envs.toys import Counting, assert_same
from tests.transforms.worlds import Floats, Returning


class Decay(ms.Transform):
    """Scales the rewards by a factor that it changes in place."""

    def __init__(self, size=1):
        self.factor = torch.ones(size)

    def _step(self, tensordict, result):
        return result.set(
            ("agents", "reward"), result["agents", "reward"] * self.factor.mul_(0.9)[0]
        )

    def state_dict(self):
        return {"factor": self.factor}

    def load_state_dict(self, state):
        self.factor.zero_().add_(state["factor"])


def team(*widths):
    return ms.from_pettingzoo(
        Returning(*(Role(box(width), leaves=2 * width - 1) for width in widths or (2, 3, 2)))
    )


def prepared(env, *more):
    primer = ms.TensorDictPrimer(noise=Floats(1), random=True)
    return ms.TransformedEnv(env, ms.Compose(ms.Normalize(), ms.FrameStack(2), primer, *more))


def saved(env):
    file = io.BytesIO()
    torch.save(env.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


def rollout(env):
    return env.rollout(9, break_when_any_done=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: prepared(team(), Decay()),
        lambda: ms.SerialEnv(2, lambda: prepared(team(), Decay())),
        lambda: ms.TransformedEnv(prepared(ms.SerialEnv(2, team)), Decay()),
    ],
    ids=["alone", "inside", "around"],
)
def test_a_resumed_run_equals_one_that_resets_at_the_checkpoint(make):
    env, twin = make(), make()
    env.set_seed(0)
    rollout(env)
    state, kept = saved(env), env.state_dict()
    expected = rollout(env)
    for each in (state, kept, kept):
        twin.load_state_dict(each)
        assert_same(rollout(twin), expected)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: prepared(team()), "expected the transforms.*'3: Decay', found"),
        (lambda: prepared(team(), Decay(2)), "Decay: RuntimeError"),
        (lambda: prepared(team(2, 2, 3), Decay()), r"for agents \[0, 2\], found \[0, 1\]"),
        (lambda: prepared(team(2, 4, 2), Decay()), "'observation'"),
        (
            lambda: ms.TransformedEnv(prepared(team()), Decay()),
            "transform 'Compose', found 'Decay'",
        ),
    ],
)
def test_another_envs_state_is_refused_and_changes_nothing(other, message):
    env, twin, stranger = prepared(team(), Decay()), prepared(team(), Decay()), other()
    for each, seed in ((env, 0), (twin, 0), (stranger, 1)):
        each.set_seed(seed)
        rollout(each)
    with pytest.raises(ms.SpecError, match=f"another env's.*{message}"):
        env.load_state_dict(stranger.state_dict())
    assert_same(rollout(env), rollout(twin))


def test_statistics_move_from_a_vector_to_one_env_and_reach_its_followers():
    trained, loaded = ms.Normalize(), ms.Normalize(frozen=True)
    rollout(ms.TransformedEnv(ms.SerialEnv(2, team), trained))
    normalizers = loaded, *(ms.Normalize(stats=n.stats, frozen=True) for n in (loaded, trained))
    envs = [ms.TransformedEnv(team(), normalize) for normalize in normalizers]
    loaded.load_state_dict(trained.state_dict())
    *results, expected = (env.reset(seed=0) for env in envs)
    for result in results:
        assert_same(result, expected)


def test_a_transform_that_is_a_module_keeps_the_modules_methods():
    class Learned(ms.Transform, nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(1, 1)

    env, twin = (ms.TransformedEnv(Counting(), Learned()) for _ in range(2))
    twin.load_state_dict(saved(env))
    assert twin.transform.net.weight == env.transform.net.weight
    assert list(nn.Sequential(env.transform).state_dict()) == ["0.net.weight", "0.net.bias"]
