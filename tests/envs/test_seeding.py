"""No two random streams are one."""

import itertools

import pytest
import torch

import marlspec as ms
from tests.envs.toys import Clock, Secret, assert_same

STEPS = 60


class OwnGenerator(Secret):
    def _set_seed(self, seed):
        self.own = torch.Generator().manual_seed(seed)

    def draw(self):
        return torch.randint(10, (), generator=self.own)


class GlobalGenerator(Secret):
    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def draw(self):
        return torch.randint(10, ())


class Opponent(Secret):
    """The secret is a random action of an inner env, which gets the same seed."""

    def __init__(self):
        super().__init__()
        self.inner = Secret()

    def _set_seed(self, seed):
        self.inner.set_seed(seed)

    def draw(self):
        return self.inner.rand_action()["action"]


WRAPS = {
    "alone": lambda make: make(),
    "transformed": lambda make: ms.TransformedEnv(make(), ms.Transform()),
    "vector": lambda make: ms.SerialEnv(1, make),
}


def played(env, seed, policy=None):
    env.set_seed(seed)
    return env.rollout(STEPS, policy)


def assert_unrelated(streams):
    for a, b in itertools.combinations(streams, 2):
        assert (a.flatten() == b.flatten()).float().mean() < 0.35


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("make", [Secret, OwnGenerator, GlobalGenerator, Opponent])
def test_random_actions_do_not_know_the_secret(make, wrap):
    out = played(WRAPS[wrap](make), 0)
    assert_unrelated([out["action"], out["secret"]])
    assert_same(out["secret"].flatten(), played(make(), 0)["secret"])


def test_a_policy_on_the_global_generator_does_not_know_the_secret():
    env = Secret()
    torch.manual_seed(0)
    out = played(env, 0, lambda td: td.set("action", torch.randint(10, ())))
    assert_unrelated([out["action"], out["secret"]])


def test_primers_and_neighbouring_seeds_have_streams_of_their_own():
    def primed(env, key):
        spec = ms.DiscreteTensorSpec(10, env.batch_size)
        return ms.TransformedEnv(env, ms.TensorDictPrimer(**{key: spec}, random=True))

    def firsts(seed):
        env = primed(ms.SerialEnv(1, lambda: primed(Secret(), "inner")), "outer")
        env.set_seed(seed)
        resets = torch.stack([env.reset() for _ in range(STEPS)])
        return [resets[key] for key in ("secret", "inner", "outer")]

    assert_unrelated([*firsts(0), *firsts(1)])


def test_the_same_seed_and_actions_give_the_same_data_wherever_the_actions_come_from():
    out = played(Secret(), 3)
    actions = iter(out["action"])
    assert_same(played(Secret(), 3, lambda td: td.set("action", next(actions))), out)


def test_the_generator_may_be_seeded_or_replaced_by_hand():
    env, draws = Secret(), []
    for _ in range(2):
        env.generator.manual_seed(1)
        draws.append([env.rand_action()["action"] for _ in range(9)])
    env.generator = torch.Generator().manual_seed(1)
    assert draws[0] == draws[1] == [env.rand_action()["action"] for _ in range(9)]


def test_seeds_that_share_their_size_or_low_bits_give_other_streams():
    outs = [played(Secret(), seed) for seed in (5, -5, 2**32 + 5, 2**64 - 5)]
    assert_unrelated([out[key] for out in outs for key in ("action", "secret")])

    class Listening(Clock):
        def reset(self, seed=None, options=None):
            self.latest = seed
            return super().reset(seed, options)

    later = set()
    for seed in (5, -5):
        env = ms.from_pettingzoo(Listening())
        env.reset(seed=seed)
        env.reset()
        later.add(env.unwrapped.latest)
    assert len(later) == 2


@pytest.mark.parametrize(("n", "seed"), [(0, 2**64), (0, -(2**63) - 1), (2, 2**64 - 1)])
def test_a_seed_past_64_bits_is_refused_and_changes_nothing(n, seed):
    env = ms.SerialEnv(n, Secret) if n else Secret()
    expected = played(env, 0)
    env.set_seed(0)
    with pytest.raises(ValueError, match=f"expected a seed from .* found {seed}"):
        env.set_seed(seed)
    assert_same(env.rollout(STEPS), expected)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("make", [Secret, OwnGenerator, GlobalGenerator, Opponent])
def test_the_checks_seed_doesnt_stay_behind(make, wrap):
    def after_a_check(seed):
        env = WRAPS[wrap](make)
        if seed is not None:
            env.set_seed(seed)
        ms.check_env_specs(env, steps=1)
        return env.rollout(STEPS)["secret"]

    streams = [after_a_check(seed) for seed in (1, 2, None, None)]
    assert_unrelated(streams)
    assert torch.equal(after_a_check(1), streams[0])


def test_a_check_changes_no_run_of_an_adapted_env():
    checked, twin, *unseeded = (ms.from_pettingzoo("mpe2.simple_v3") for _ in range(4))
    checked.set_seed(1), twin.set_seed(1)
    for env in checked, *unseeded:
        ms.check_env_specs(env, steps=2)
    assert_same(checked.rollout(2), twin.rollout(2))
    assert not torch.equal(*(env.reset()["agents", "observation"] for env in unseeded))
