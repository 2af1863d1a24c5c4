"""What the check finds by running an env again, and that wrappers don't change its findings."""

import random
import re
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marlspec as ms
from marlspec.envs.check.specs import audit_env
from tests.adapters.pettingzoo.mistakes import Tenfold, mixed
from tests.adapters.pettingzoo.toys import BOTH_FORMS, InTurns, Role, Together, box
from tests.envs.toys import Counting, Scouts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def noisy(step, agent, value):
    if (step, agent) != (3, "a_1"):
        return value
    return str(random.getrandbits(60)) if isinstance(value, str) else value * np.random.rand()


@pytest.mark.parametrize("toy", BOTH_FORMS)
@pytest.mark.parametrize(
    "sees", [(box(2), box(2)), (box(3), box(2)), (spaces.Text(30),) * 2], ids=str
)
def test_an_env_that_ignores_its_seed_gets_a_warning(toy, sees):
    env = ms.from_pettingzoo(toy(*map(Role, sees), see=noisy))
    with pytest.warns(UserWarning, match="^step 3, agent 'a_1', key 'observation': .*its seed"):
        ms.check_env_specs(env, steps=4)


def test_a_list_that_ignores_the_seed_is_named_with_its_env():
    sees = spaces.Sequence(box(2), stack=True)
    raws = iter([Together(Role(sees), Role(sees)), Together(Role(sees), Role(sees), see=noisy)])
    env = ms.SerialEnv(2, lambda: ms.from_pettingzoo(next(raws)))
    with pytest.warns(UserWarning, match="^step 3, agent 'a_1', key 'observation': .*seed.*env 1"):
        ms.check_env_specs(env, steps=4)


def test_the_time_in_infos_and_running_statistics_are_no_sign_of_that():
    raw = Together(tell=lambda *_: {"took": random.random()})
    env = ms.TransformedEnv(ms.from_pettingzoo(raw, info=True), ms.Normalize())
    ms.check_env_specs(env, steps=4)


class RestartsAll(Counting):
    def _reset(self, tensordict=None):
        return super()._reset(None)


class RestartsNone(Counting):
    def _reset(self, tensordict=None):
        if tensordict is None or tensordict["_reset"].all():
            return super()._reset(None)
        return {"count": torch.zeros_like(self.count)}


@pytest.mark.parametrize(
    ("env", "problem"),
    [(RestartsAll, "started again.* in env 1"), (RestartsNone, "went on.* in env 0")],
)
def test_ignoring_reset_is_a_fault_where_envs_end_apart(env, problem):
    pattern = f"^after a partial reset, key 'count': the env ignores '_reset': it {problem}"
    with pytest.raises(ms.SpecError, match=pattern):
        ms.check_env_specs(env([6, 9], (2,)), steps=12)
    with pytest.warns(UserWarning, match=pattern):
        ms.check_env_specs(env(6, (2,)), steps=12)


class Walkers(Counting):
    """They share the global generator, so a reset of one shifts the draws of the others."""

    def __init__(self, obeys):
        super().__init__([6, 9], (2,))
        self.obeys = obeys
        self.observation_spec["noise"] = ms.UnboundedContinuousTensorSpec((2, 1))

    def _reset(self, tensordict=None):
        return super()._reset(tensordict if self.obeys else None).set("noise", torch.rand(2, 1))

    def _step(self, tensordict):
        return super()._step(tensordict).set("noise", torch.rand(2, 1))


@pytest.mark.parametrize("obeys", [True, False])
def test_shared_randomness_neither_hides_nor_fakes_that(obeys):
    report = audit_env(Walkers(obeys), steps=12)
    assert ["ignores '_reset'" in line for line in report.faults] == [True] * (not obeys)
    assert ["ignores its seed" in line for line in report.warnings] == [True]


def test_the_global_generators_are_left_as_they_were():
    env = Counting([6, 9], (2,))
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    ms.check_env_specs(env, steps=8)
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert before == after


def test_a_batch_that_only_restarts_as_a_whole_gets_a_warning():
    class Lockstep(Counting):
        def _reset(self, tensordict=None):
            assert tensordict is None or tensordict["_reset"].all(), "all or none"
            return super()._reset(None)

    with pytest.warns(UserWarning, match="can't restart a part of its batch: .*all or none"):
        ms.check_env_specs(Lockstep(5, (2,)), steps=8)


class Careless(Scouts):
    def _step(self, tensordict):
        result = super()._step(tensordict).set("extra", torch.ones(1))
        result["agents"][0]["observation"] = torch.full((2,), torch.nan)
        result["agents"][1]["observation"] = torch.zeros(3, dtype=torch.float64)
        del result["agents", "reward"]
        return result


SLIPS = {
    "shape": lambda: Together(see=lambda step, _, x: x[:1] if step == 2 else x),
    "cast and range": lambda: Together(see=lambda _, __, x: np.float64(x) + 10),
    "stranger": lambda: Together(edit=lambda _, seen, paid, *__: paid.update(ghost=1)),
    "sums": lambda: mixed(InTurns, Tenfold)(length=3, pay=lambda *_: 1),
    "seed": lambda: Together(see=noisy),
    "custom": Careless,
}


@pytest.mark.parametrize("slip", SLIPS)
def test_the_findings_are_the_same_alone_transformed_and_in_a_vector(slip):
    def alone():
        made = SLIPS[slip]()
        return made if isinstance(made, ms.EnvBase) else ms.from_pettingzoo(made)

    def transformed():
        return ms.TransformedEnv(alone(), ms.Transform())

    def findings(env):
        with env, warnings.catch_warnings(action="error"):
            report = audit_env(env, steps=3)
        both = report.faults, report.warnings
        return [sorted(re.sub(" in env 0", "", line) for line in lines) for lines in both]

    expected = findings(alone())
    assert any(expected)
    for env in (transformed(), ms.SerialEnv(1, alone), ms.SerialEnv(1, transformed)):
        assert findings(env) == expected
