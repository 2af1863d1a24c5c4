"""What needs no worker: `SerialEnv`, and the code that all engines share."""

import copy
import pickle
from functools import partial
from types import MappingProxyType

import numpy as np
import pytest
from gymnasium import spaces

import marlspec as ms
from marlspec.vector.serialization import SentBuffer, SentStep
from tests.adapters.pettingzoo.toys import BOTH_FORMS, Together
from tests.envs.toys import Clock, Counting, assert_same, clock
from tests.vector import crowds, engines
from tests.vector.engines import MAKERS, talking_clock


@pytest.mark.parametrize("name", MAKERS)
def test_a_serial_env_does_what_all_engines_do(name):
    env = ms.SerialEnv(3, lambda: engines.rigged(MAKERS[name]))
    engines.assert_gives_serial_data(env, name)
    engines.assert_fails_cleanly(env, "raise")


@pytest.mark.parametrize("form", BOTH_FORMS)
def test_lists_and_texts_are_the_raw_envs(form):
    with ms.SerialEnv(3, crowds.makers(form)) as env:
        crowds.assert_gives_the_raw_values(env, form)


def test_a_dynamic_column_is_sent_as_one_pool_however_many_envs_there_are():
    def arrays_in(message):
        found = []
        pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=found.append)
        return len(found)

    counts = []
    for n in 2, 5:
        with ms.SerialEnv(n, partial(crowds.crowd, Together, 0)) as env:
            batch = next(env.batches(n))
            buffer = SentBuffer.of(env._buffer, env._served.at_step, is_shared=True)
            step = SentStep.of(env._schema.form.with_batch_size((n, n)).split(batch))
        counts.append((arrays_in(buffer), arrays_in(step)))
    assert counts[0] == counts[1]
    assert counts[0][0] == 4  # Values and lengths, for the scouts and for the tank


def test_envs_whose_specs_differ_show_the_diff(tmp_path):
    engines.assert_specs_that_differ_show_the_diff(ms.SerialEnv, tmp_path)


@pytest.mark.parametrize("name", MAKERS)
def test_env_i_plays_like_a_single_env_seeded_seed_plus_i(name):
    with ms.SerialEnv(3, MAKERS[name]) as vector:
        assert vector.agent_spec() == MAKERS[name]().agent_spec()
        vector.set_seed(5)
        out = vector.rollout(12, break_when_any_done=False, return_contiguous=name != "busy")
    for i in range(3):
        env = MAKERS[name]()
        current = env.reset(seed=5 + i)
        for t in range(12):
            step = out[i, t]
            for agent, chosen in zip(current["agents"].unbind(0), step["agents"].unbind(0)):
                agent["action"] = chosen["action"]
            current["agents", "action"] = step["agents", "action"]
            assert_same(env.step(current), step)
            current = env.reset() if current["next", "done"] else env.step_mdp(current)


def test_options_states_and_renders_pass_through():
    with ms.SerialEnv(2, talking_clock) as env:
        assert env.reset(options={"x": 1})["agents", "info", "note"] == [["0 {'x': 1}"] * 2] * 2
        assert env.occupants == [{"agents": ["a_0", "a_1"]}] * 2

    class Stateless(Counting):
        def __init__(self):
            super().__init__()
            self.state_spec = {"pace": ms.UnboundedDiscreteTensorSpec(1)}

        def _step(self, tensordict):
            return super()._step(tensordict.copy().set("action", tensordict["pace"]))

        def render(self):
            return self.count.item()

    with ms.SerialEnv(2, Stateless) as env:
        current = env.reset(env.state_spec.encode({"pace": [[1], [2]]}))
        assert env.rand_step(current)["next", "count"].tolist() == [[1], [2]]
        assert env.render() == [1, 2]


def test_call_reaches_the_raw_env_under_transforms_and_wrappers():
    def make():
        adapted = ms.from_pettingzoo("mpe2.simple_v3")
        adapted.unwrapped.unwrapped.greet = lambda word, name: f"{word} {name}"
        return ms.TransformedEnv(adapted, ms.StepCounter())

    with ms.TransformedEnv(ms.SerialEnv(2, make), ms.RewardSum()) as env:
        assert env.base_env.call("greet", "hello", name="you") == ["hello you"] * 2
        with pytest.raises(RuntimeError, match="env 0 raised TypeError"):
            env.base_env.call("greet")
        with pytest.raises(AttributeError, match="no method 'agents'"):
            env.base_env.call("agents")


def test_all_envs_are_closed_although_one_raises():
    closed = []

    class Stubborn(Counting):
        def close(self):
            closed.append(self)
            raise OSError("stuck")

    with pytest.raises(OSError, match="stuck"):
        ms.SerialEnv(3, Stubborn).close()
    assert len(closed) == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("wrap", ["alone", "transformed", "vector"])
@pytest.mark.parametrize("name", ["mpe2.simple_v3", "classic/connect_four-v3"])
def test_a_copy_of_a_public_env_asks_for_a_reset(name, wrap, duplicate):
    make = partial(ms.from_pettingzoo, name)
    env = ms.SerialEnv(2, make) if wrap == "vector" else make()
    env = ms.TransformedEnv(env, ms.StepCounter()) if wrap == "transformed" else env
    current = env.rand_action(env.reset(seed=0))
    twin = duplicate(env)
    with pytest.raises(RuntimeError, match=r"call reset\(\)"):
        twin.step(current.clone())
    env.step(current)
    assert_same(twin.rollout(4), env.rollout(4))


def test_bad_input():
    raw = Clock()
    for arguments, error, text in [
        ((2, lambda: ms.from_pettingzoo(raw)), RuntimeError, "env 1.*the same again"),
        ((0, clock), ValueError, "at least 1 env"),
        ((2, clock()), TypeError, "function"),
        ((2, Clock), RuntimeError, "env 0.*from_pettingzoo"),
        ((2, lambda: Counting(3, (2,))), RuntimeError, "unbatched"),
    ]:
        with pytest.raises(error, match=text):
            ms.SerialEnv(*arguments)
    with pytest.raises(ValueError, match="timeout"):
        ms.ParallelEnv(2, clock, timeout=0)
    with ms.SerialEnv(2, Counting) as env, pytest.raises(ms.SpecError, match="expected actions"):
        env.step(env.reset())


def test_one_mask_serves_all_items_of_a_sequence_action():
    class Spelling(Clock):
        def action_space(self, agent):
            return spaces.Sequence(spaces.Discrete(3))

        def step(self, actions):
            assert actions == {"a_0": (2,), "a_1": (2,)}
            return super().step(dict.fromkeys(actions, 0))

        def _infos(self, options=None):
            return {a: {"action_mask": np.array([0, 0, 1], np.int8)} for a in self.agents}

    with ms.SerialEnv(2, lambda: ms.from_pettingzoo(Spelling())) as env:
        assert env.rollout(9, return_contiguous=False).batch_size == (2, 9)


@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: ms.TransformedEnv(env, ms.Compose())]
)
def test_each_reset_of_each_env_gets_options_of_its_own(wrap):
    class Taking(Together):
        def reset(self, seed=None, options=None):
            self.length = (options or {}).pop("length", 9)
            return super().reset(seed, options)

    env = ms.SerialEnv(2, lambda: wrap(ms.from_pettingzoo(Taking())))
    data = env.rollout(4, break_when_any_done=False, options={"length": 2})
    assert data["next", "done"][..., 0].tolist() == [[False, True, False, True]] * 2


def test_read_only_options_reach_the_env():
    options = MappingProxyType({"level": 2})
    env = ms.from_pettingzoo(Together(), reset_options=options)
    env.reset(options=options)
    assert [given for _, given in env.unwrapped.resets] == [{"level": 2}] * 2
