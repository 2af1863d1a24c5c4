"""`check_env_specs` finds each planted fault once, and nothing else."""

import re

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from marlspec import (
    BoundedTensorSpec,
    CompositeSpec,
    DiscreteTensorSpec,
    EnvBase,
    SerialEnv,
    SpecError,
    StepCounter,
    Transform,
    TransformedEnv,
    UnboundedContinuousTensorSpec,
    check_env_specs,
    from_pettingzoo,
)
from tests.adapters.pettingzoo.toys import BOTH_FORMS, Role, Together, box

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def faults(env, steps=5):
    with pytest.raises(SpecError) as caught:
        check_env_specs(env, steps=steps)
    lines = str(caught.value).splitlines()
    assert len(caught.value.violations) == len(lines)
    return lines


def assert_lines(lines, *patterns):
    assert len(lines) == len(patterns), lines
    for line, pattern in zip(lines, patterns):
        assert re.match(pattern, line), line


# Adapted envs


def from_step_3(change):
    """A hook that spoils the observations of `a_1`."""
    return lambda step, agent, value: change(value) if step >= 3 and agent == "a_1" else value


def floats(*values):
    return np.array(values, np.float32)


ONES = box(2, low=1)
RECORD = spaces.Dict(x=ONES, y=ONES)


@pytest.mark.parametrize("toy", BOTH_FORMS)
@pytest.mark.parametrize("dense", [True, False], ids=["dense", "lazy"])
@pytest.mark.parametrize(
    ("space", "change", "fault"),
    [
        (ONES, lambda x: x[:1], r"'observation': expected shape \(2,\), found \(1,\)"),
        (ONES, lambda x: floats(1, 11), r"'observation': expected .*\[1.*9.*found 11"),
        (ONES, lambda x: floats(np.nan, 1), "'observation': .*found nan"),
        (ONES, lambda x: None, "'observation': expected numbers .* found None"),
        (spaces.Discrete(3), lambda x: 3, "'observation': .*found 3"),
        (spaces.Box(1, 9, (1,), np.uint8), lambda x: [300], "'observation': .*uint8.*found 300"),
        (RECORD, lambda x: {"x": x["x"]}, r"\('observation', 'y'\): expected this key"),
        (RECORD, lambda x: x | {"z": 1}, r"\('observation', 'z'\): .*undeclared"),
        (RECORD, lambda x: 5, "'observation': expected a dict"),
        (spaces.Text(3), lambda x: "too long", "'observation': expected .*Text.*found 'too long'"),
        (spaces.Sequence(ONES, stack=True), lambda x: x[:, :1], r"'observation': .*\(-1, 2\)"),
    ],
)
def test_a_bad_observation(toy, dense, space, change, fault):
    raw = toy(Role(space if dense else box(5)), Role(space), see=from_step_3(change))
    assert_lines(faults(from_pettingzoo(raw)), rf"step 3, agent 'a_1', key {fault}.*\(\d times\)$")


@pytest.mark.parametrize(
    ("part", "value", "fault"),
    [
        (0, ..., "'observation': expected an observation for an agent who acts, found it missing"),
        (1, ..., "'reward': expected a reward, found it missing"),
        (1, np.nan, "'reward': .*found nan"),
        (1, [1, 2], r"'reward': expected one number, found shape \(2,\)"),
        (1, None, "'reward': expected one number, found None"),
        (2, ..., "'terminated': expected a flag, found it missing"),
        (4, {"action_mask": [1, 1]}, r"'action_mask': expected a mask of shape \(3,\)"),
        (4, {"action_mask": [1, 2, 1]}, "'action_mask': expected a mask of 0s and 1s, found 2"),
    ],
)
def test_a_bad_step(part, value, fault):
    def edit(step, *told):
        if step == 3:
            told[part].pop("a_1") if value is ... else told[part].update(a_1=value)

    raw = Together(Role(ONES), Role(ONES), masks="info", edit=edit, see=lambda *given: given[-1])
    assert_lines(faults(from_pettingzoo(raw)), f"step 3, agent 'a_1', key {fault}")


def test_faults_of_several_kinds_in_one_key_are_each_told():
    bad = {0: floats(10, 1), 1: floats(12, 1), 2: floats(np.nan, 1), 3: floats(1)}
    raw = Together(Role(), ids=[("team", 7)], see=lambda step, _, value: bad.get(step, value))
    assert_lines(
        faults(TransformedEnv(from_pettingzoo(raw), StepCounter())),
        r"step 0 \(reset\), agent \('team', 7\), .*found 10.*\(2 times\)",
        "step 2, .*found nan",
        "step 3, .*expected shape",
    )


def test_a_fault_in_a_later_episode_names_the_slots_occupant():
    def see(step, agent, value):
        return value + 10 if agent == "a_2" and raw.seed else value

    raw = Together(Role(), Role(leaves=1), Role(joins=2), length=3, see=see)
    assert_lines(faults(from_pettingzoo(raw, roster=2), 6), "step 2 of episode 2, agent 'a_2', ")


def test_an_env_that_leaves_its_bounds_still_runs():
    env = from_pettingzoo(Together(see=from_step_3(lambda x: floats(1, 11))))
    faults(env)
    assert env.rollout(4)["agents", "observation"][3, 1].tolist() == [1, 11]


def test_the_adapter_refuses_again_after_a_check():
    env = from_pettingzoo(Together(see=from_step_3(lambda x: x[:1])))
    faults(env)
    with pytest.raises(SpecError, match="expected shape"):
        env.rollout(4)


def test_a_bad_state():
    raw = Together()
    raw.state_space, raw.state = RECORD, lambda: {"x": floats(1, 1)}
    lines = faults(from_pettingzoo(raw, state=True))
    assert_lines(lines, r"step 0 \(reset\), key \('state', 'y'\): expected this key")


def test_the_zeros_of_unobserved_agents_are_skipped():
    env = from_pettingzoo(Together(Role(ONES), Role(ONES, joins=2, leaves=4)))
    assert not env.observation_spec.is_in(env.reset())
    check_env_specs(env)


def without_flags(step, observations, rewards, terminations, *_):
    terminations.update(a_1=False)


@pytest.mark.parametrize(
    ("hooks", "warning"),
    [
        (
            {"see": from_step_3(lambda x: x.astype(float))},
            "'observation': cast from float64 to float32",
        ),
        ({"see": from_step_3(lambda x: 2.0)}, "'observation': (reshaped|cast)"),
        ({"edit": without_flags}, "'done': counted as terminated"),
        (
            {"tell": lambda step, agent: {"action_mask": [step < 3 or agent == "a_0"] * 3}},
            "'action_mask': nothing is legal for an agent who must act",
        ),
    ],
)
def test_what_the_adapter_puts_right_is_a_warning(hooks, warning):
    leaves = 3 if "edit" in hooks else 9
    with pytest.warns(UserWarning) as caught:
        check_env_specs(from_pettingzoo(Together(Role(), Role(box(1), leaves=leaves), **hooks)))
    patterns = [f"step 3, agent 'a_1', key {warning}"] * (1 + warning.count("|"))
    assert_lines([str(w.message) for w in caught], *patterns)


def test_a_finished_agent_that_stays_listed_is_a_warning():
    raw = Together(length=2, edit=lambda step, *_: raw.agents.extend(["a_1"] * (step == 2)))
    with pytest.warns(UserWarning, match="step 2, agent 'a_1', .* still in env.agents"):
        check_env_specs(from_pettingzoo(raw))


def test_an_agent_without_room_stops_the_check():
    env = from_pettingzoo(Together(Role(), Role(joins=2)), roster=1)
    assert_lines(faults(env), "step 2, the check can't go on: agent 'a_1' joined")


def test_an_exception_comes_through_with_what_was_found_before():
    raw = Together(see=from_step_3(lambda x: x + 10), pay=lambda step, _: 1 / (4 - step))
    with pytest.raises(ZeroDivisionError) as caught:
        check_env_specs(from_pettingzoo(raw))
    assert_lines(caught.value.__notes__, "found before this: step 3, agent 'a_1'")


def test_a_long_report_is_cut():
    raw = Together(*[Role()] * 25, see=lambda *_: floats(10, 10))
    with pytest.raises(SpecError, match=r"\n\.\.\. and 5 more$") as caught:
        check_env_specs(from_pettingzoo(raw), steps=1)
    assert len(caught.value.violations) == 25


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda x: x + 10, "step 3, agent 'a_1', key 'observation': .* in env 1"),
        (lambda x: x[:1], "step 3, agent 'a_1', key 'observation': expected shape.* in env 1"),
    ],
)
def test_a_vector_names_the_env(change, fault):
    raws = iter([Together(), Together(see=from_step_3(change))])
    with SerialEnv(2, lambda: from_pettingzoo(next(raws))) as env:
        assert_lines(faults(env), fault)


# Custom envs


class Team(EnvBase):
    """A scout and a tank. From step 2 on, `spoil` changes the step's data."""

    def __init__(self, spoil=None, tank_size=3, batch_size=()):
        super().__init__(batch_size)
        self.spoil, self.time = spoil, 0
        self.groups = {"agents": ["scout", "tank"]}
        sight = [CompositeSpec(sight=BoundedTensorSpec(0, 9, size)) for size in (2, tank_size)]
        moves = CompositeSpec(action=DiscreteTensorSpec(2)).expand(*batch_size, 2)
        team = torch.stack([spec.expand(batch_size) for spec in sight], len(batch_size))
        self.observation_spec = {"agents": team}
        self.action_spec = {"agents": moves}

    def _reset(self, tensordict=None):
        self.time = 0
        return self.observation_spec.zero()

    def _step(self, tensordict):
        self.time += 1
        data = self.observation_spec.zero().update(self.full_reward_spec.zero())
        data["done"] = torch.zeros(*self.batch_size, 1, dtype=torch.bool)
        data["done"].view(-1)[0] = self.time == 4
        if self.time >= 2 and self.spoil:
            self.spoil(data)
        return data

    def _set_seed(self, seed):
        pass


def tank(data):
    return data["agents"].unbind(data.ndim)[1]


def see(change):
    return lambda data: tank(data).set("sight", change(tank(data)["sight"]))


batches = pytest.mark.parametrize("batch_size", [(), (2,), (1, 2)], ids=str)


@batches
@pytest.mark.parametrize("tank_size", [2, 3, -1], ids=["dense", "lazy", "dynamic"])
def test_a_sound_env_passes(batch_size, tank_size):
    check_env_specs(Team(None, tank_size, batch_size), steps=10)


@batches
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (
            see(lambda x: x[..., :1]),
            r"agent 'tank', key 'sight': expected shape \(3,\), found \(1,",
        ),
        (see(torch.Tensor.double), "agent 'tank', key 'sight': .*dtype float32, found float64"),
        (see(lambda x: x - 1), "agent 'tank', key 'sight': .*found -1"),
        (lambda data: tank(data).del_("sight"), "agent 'tank', key 'sight': .*found it missing"),
        (lambda data: tank(data).set("x", data["done"]), "agent 'tank', key 'x': undeclared"),
        (lambda data: data.set("x", data["done"]), "key 'x': undeclared"),
        (lambda data: data.del_("reward"), "key 'reward': .*found it missing"),
        (lambda data: data.del_("agents"), "key 'agents': .*(missing|nothing)"),
        (lambda data: data.set("reward", data["reward"][..., 0]), "key 'reward': expected shape"),
        (lambda data: data.set("done", data["done"].int()), "key 'done': expected dtype bool"),
    ],
)
def test_a_fault_of_a_custom_env(batch_size, spoil, fault):
    assert_lines(faults(Team(spoil, 3, batch_size), steps=10), f"step 2, {fault}")


@batches
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (see(lambda x: x[..., None]), r"expected shape \(-1,\), found \(.*1\)"),
        (see(torch.Tensor.double), ".*dtype float32, found float64"),
        (see(lambda x: torch.cat([x, x - 1], -1)), ".*found -1"),
        (lambda data: tank(data).del_("sight"), ".*found it missing"),
    ],
)
def test_a_fault_in_a_custom_envs_list(batch_size, spoil, fault):
    lines = faults(Team(spoil, -1, batch_size), steps=4)
    assert_lines(lines, f"step 2, agent 'tank', key 'sight': {fault}")


@batches
def test_a_value_in_a_dense_group_names_its_agent_and_env(batch_size):
    def spoil(data):
        data["agents", "sight"].view(-1)[-1] = 10

    where = {(): "", (2,): " in env 1", (1, 2): r" in env \(0, 1\)"}[batch_size]
    fault = rf"step 2, agent 'tank', key 'sight': .*found 10.*{where} \(\d times\)"
    assert_lines(faults(Team(spoil, 2, batch_size), steps=6), fault)


def test_a_done_that_is_no_tensor_ends_the_check():
    lines = faults(Team(lambda data: data.set("done", "no")))
    assert re.fullmatch(r"step 2, key 'done': expected a tensor, found \w+", lines[0])


def test_a_key_that_only_a_later_reset_lacks():
    class Forgetful(Team):
        def _reset(self, tensordict=None):
            return TensorDict() if self.time else super()._reset()

    assert_lines(faults(Forgetful()), r"step 0 \(reset\) of episode 2, key 'agents'")


def test_dynamic_specs_cannot_be_contiguous():
    with pytest.raises(RuntimeError, match="The environment specs are dynamic"):
        check_env_specs(Team(tank_size=-1), return_contiguous=True, steps=2)


def test_bad_arguments():
    with pytest.raises(TypeError, match="found Together: see from_pettingzoo"):
        check_env_specs(Together())
    with pytest.raises(ValueError, match="expected steps of at least 1, found 0"):
        check_env_specs(Team(), steps=0)


# What no spec can say


@pytest.mark.parametrize("envs", [0, 2])
@pytest.mark.parametrize(
    ("edges", "links", "problem"),
    [
        (1, [[0, 2]], None),
        (1, [[0, 3]], "expected links among the 3 nodes, found one to node 3"),
        (2, [[0, 1]], "expected as many links as edges, 2, found 1"),
    ],
)
def test_a_graphs_links_must_fit_its_nodes_and_edges(envs, edges, links, problem):
    def see(step, agent, value):
        nodes = np.ones((3, 2), np.float32)
        if step < 3 or agent != "a_1":
            return spaces.GraphInstance(nodes[: step % 3 + 1], None, None)
        return spaces.GraphInstance(nodes, np.ones((edges, 2), np.float32), np.int32(links))

    def make():
        role = Role(spaces.Graph(ONES, ONES))
        return from_pettingzoo(Together(role, role, see=see))

    env = SerialEnv(envs, make) if envs else make()
    if problem is None:
        check_env_specs(env, steps=3)
    else:
        assert_lines(faults(env, 3), f"step 3, agent 'a_1', key .*edge_links.*: {problem}")


class Widow(EnvBase):
    """The second agent leaves in step 2, and is paid `pension` from then on."""

    def __init__(self, flag, pension):
        super().__init__()
        self.flag, self.pension = flag, pension
        flags = DiscreteTensorSpec(2, (2, 1), dtype=torch.bool)

        def team(**entries):
            return {"agents": CompositeSpec(entries, shape=(2,))}

        self.action_spec = team(action=DiscreteTensorSpec(2, (2,)))
        self.reward_spec = team(reward=UnboundedContinuousTensorSpec((2, 1)))
        if flag == "present":
            self.observation_spec = team(present=flags)
        else:
            self.done_spec = {"done": flags[0], **team(done=flags)}

    def _reset(self, tensordict=None):
        self.time = 0
        return self.see()

    def _step(self, tensordict):
        self.time += 1
        rewards = torch.tensor([[1.0], [self.pension if self.time > 2 else 1.0]])
        return self.see().set(("agents", "reward"), rewards)

    def _set_seed(self, seed):
        pass

    def see(self):
        gone = torch.tensor([[False], [self.time >= 2]])
        flags = ~gone if self.flag == "present" else gone
        return TensorDict(agents=TensorDict({self.flag: flags}, batch_size=[2]))


@pytest.mark.parametrize("flag", ["present", "done"])
@pytest.mark.parametrize(
    "wrap", [lambda make: make(), lambda make: SerialEnv(1, make)], ids=["alone", "vector"]
)
def test_an_env_pays_nobody_who_has_left_but_a_transform_may(flag, wrap):
    paying = wrap(lambda: TransformedEnv(Widow(flag, 5.0), Transform()))
    expected = r"step 3, agent 1, key 'reward': expected 0 .*\[5.0\]: keep the agent present"
    assert_lines(faults(paying), expected)

    class Charge(Transform):
        def _step(self, tensordict, next_tensordict):
            next_tensordict["agents", "reward"] -= 1
            return next_tensordict

    check_env_specs(wrap(lambda: TransformedEnv(Widow(flag, 0.0), Charge())), steps=5)
