"""An env after each of PettingZoo's custom-env tutorials runs, and passes the check."""

import random

import pytest
from pettingzoo.utils import parallel_to_aec, wrappers

from marlspec import check_env_specs, from_pettingzoo
from tests.adapters.pettingzoo.oracle import play_beside
from tests.adapters.pettingzoo.tutorials import Chase, HandsInTurns, HandsTogether, MaskedChase

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def wrapped(env):
    return wrappers.OrderEnforcingWrapper(wrappers.AssertOutOfBoundsWrapper(env))


@pytest.mark.parametrize(
    "make",
    [
        HandsInTurns,
        HandsTogether,
        lambda: wrapped(HandsInTurns()),
        lambda: wrapped(parallel_to_aec(HandsTogether())),
    ],
)
def test_rock_paper_scissors(make):
    env, other = from_pettingzoo(make), from_pettingzoo(make)
    assert env.unwrapped.unwrapped.np_random_seed != other.unwrapped.unwrapped.np_random_seed
    assert other.rollout(99)["next", "truncated"][-1]
    assert play_beside(env, make())["truncated"]
    check_env_specs(env, steps=12)


@pytest.mark.parametrize("game", [Chase, MaskedChase])
def test_the_prisoner_and_the_guard(game):
    class SameDoor(game):
        def reset(self, seed=None, options=None):
            random.seed(seed)
            return super().reset(seed, options)

    assert play_beside(from_pettingzoo(SameDoor), SameDoor())["done"]
    env = from_pettingzoo(game)
    assert ("action_mask" in env.reset()["agents"].keys()) == (game is MaskedChase)
    random.seed(0)
    with pytest.warns(UserWarning, match="the env ignores its seed"):
        check_env_specs(env, steps=30)
