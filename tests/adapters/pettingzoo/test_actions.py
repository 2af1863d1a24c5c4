"""Actions are checked before the env is stepped."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict, lazy_stack

from marlspec import Padded, SerialEnv, SpecError, from_pettingzoo
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box

INDEX, PAIR, BITS = spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)
MASKS = {"Discrete": [1, 0, 1], "MultiDiscrete": ([1, 1], [1, 0, 1]), "MultiBinary": [2, 0]}
MASKED = "expected an action that its action_mask allows, found 1"


@pytest.fixture(params=["dense", "lazy", "dense vector", "lazy vector"])
def adapt(request):
    """Gives an env of two agents with one action space, and its raw envs."""

    def adapt(does, toy=Together, mask=None, **second):
        def make():
            roles = Role(box(2), does), Role(box(2 + ("lazy" in request.param)), does, **second)
            raws.append(toy(*roles, tell=lambda *_: {"action_mask": mask} if mask else {}))
            return from_pettingzoo(raws[-1])

        raws = []
        env = SerialEnv(2, make) if "vector" in request.param else make()
        request.addfinalizer(env.close)
        return env, raws

    return adapt


def with_action(env, data, action):
    """A copy in which `a_1` of the last env takes `action`."""
    data, action = data.clone(), torch.as_tensor(action)
    actions = data["agents", "action"].to(action.dtype)
    actions[(-1,) * (len(env.batch_size) + 1)] = action
    return data.set(("agents", "action"), actions)


@pytest.mark.parametrize(
    ("does", "action", "problem"),
    [
        (INDEX, 3, r"expected .*\[0, 2\], found 3"),
        (INDEX, -1, "found -1"),
        (INDEX, 0.5, "found 0.5"),
        (INDEX, np.nan, "found nan"),
        (INDEX, 1, MASKED),
        (spaces.Discrete(3, dtype=np.uint8), 256, "found 256"),
        (PAIR, [2, 2], r"\[0, 1\], found 2 at \[0\]"),
        (PAIR, [1, 1], MASKED + r" at \[1\]"),
        (BITS, [2, 0], "found 2"),
        (BITS, [1, 1], MASKED + r" at \[1\]"),
        (box(2), [1, np.nan], r"expected a number, found nan at \[1\]"),
        (spaces.Box(0, 9, (2,), np.int32), [1, 10], "found 10"),
    ],
)
def test_a_bad_action_is_refused_and_can_be_retried(adapt, does, action, problem):
    env, raws = adapt(does, mask=MASKS.get(type(does).__name__))
    good = env.rand_action(env.reset(seed=0))
    where = "env 1, " * len(env.batch_size)
    with pytest.raises(
        SpecError, match=f"^{where}agent 'a_1', key 'action': .*{problem}"
    ) as caught:
        env.step(with_action(env, good, action))
    assert [(v.key, v.index) for v in caught.value.violations] == [(("agents", "action"), (1,))]
    assert not any(raw.received for raw in raws)
    env.step(good)
    assert all(len(raw.received) == 1 for raw in raws)


@pytest.mark.parametrize(("does", "wanted"), [(INDEX, r"\(\)"), (box(2), r"\(2,\)")])
def test_a_misshapen_or_missing_action(adapt, does, wanted):
    env, raws = adapt(does)
    data = env.reset()
    with pytest.raises(SpecError, match=r"agent 'a_0', key 'action': .*found it missing"):
        env.step(data)
    data["agents", "action"] = torch.zeros(*env.batch_size, 2, 1)
    with pytest.raises(SpecError, match=rf"agent 'a_0'.*expected shape {wanted}, found \(1,\)"):
        env.step(data)
    data["agents", "action"] = env.rand_action()["agents", "action"] * 1j
    with pytest.raises(SpecError, match=r"agent 'a_0'.*expected real numbers, found complex64"):
        env.step(data)
    data["agents", "action"] = "left"
    with pytest.raises(SpecError, match=r"agent 'a_0'.*expected a tensor"):
        env.step(data)
    assert not any(raw.received for raw in raws)


@pytest.mark.parametrize("action", [99, 1, np.nan])
@pytest.mark.parametrize("idle", [{"toy": InTurns}, {"joins": 3}])
def test_the_action_of_an_idle_agent_is_ignored(adapt, action, idle):
    env, raws = adapt(INDEX, mask=[1, 0, 1], **idle)
    env.step(with_action(env, env.rand_action(env.reset()), action))
    assert list(raws[-1].received[0]) == ["a_0"]


@pytest.mark.parametrize("width", [2, 3], ids=["dense", "lazy"])
@pytest.mark.parametrize(("does", "action"), [(INDEX, 2), (spaces.Text(2), "hi")])
def test_an_idle_agent_needs_no_action(width, does, action):
    raw = InTurns(Role(does=does), Role(box(width), does), Role(does=does))
    env = from_pettingzoo(raw)
    env.reset()
    data = TensorDict(agents=lazy_stack([TensorDict(action=action), TensorDict(), TensorDict()]))
    env.step(data)
    assert raw.received == [{"a_0": action}]
    with pytest.raises(SpecError, match=r"agent 'a_1'.*found it missing"):
        env.step(data)


def test_actions_for_too_many_agents():
    env = from_pettingzoo(Together())
    env.reset()
    with pytest.raises(SpecError, match=r"expected 2 members.*shape \(3,\) under 'action'"):
        env.step(TensorDict(agents={"action": [0, 0, 0]}))


def test_a_continuous_action_outside_its_bounds_is_passed_on(adapt):
    env, raws = adapt(box(2))
    raws[-1]._take = raws[-1].received.append
    action = torch.tensor([-5, np.inf], dtype=torch.float64, requires_grad=True)
    env.step(with_action(env, env.rand_action(env.reset()), action))
    passed = raws[-1].received[0]["a_1"]
    assert passed.tolist() == [-5, np.inf] and passed.dtype == np.float32


def test_a_mask_with_nothing_legal_is_ignored(adapt):
    env, raws = adapt(INDEX, mask=[0, 0, 0])
    env.step(with_action(env, env.rand_action(env.reset()), 2))
    assert raws[-1].received[0]["a_1"] == 2


def test_the_mask_is_the_envs_and_not_the_callers():
    env = from_pettingzoo(Together(tell=lambda *_: {"action_mask": [1, 0, 1]}))
    data = env.reset()
    data["agents", "action_mask"].fill_(True)
    with pytest.raises(SpecError, match=MASKED):
        env.step(data.set(("agents", "action"), torch.tensor([0, 1])))


def test_a_nested_action_is_named_by_its_whole_key():
    env = from_pettingzoo(Together(Role(does=spaces.Dict(go=INDEX, aim=box(1)))))
    data = env.rand_action(env.reset()).set(("agents", "action", "go"), torch.tensor([7]))
    with pytest.raises(SpecError, match=r"agent 'a_0', key \('action', 'go'\): .* found 7"):
        env.step(data)


@pytest.mark.parametrize("action", [[], [0], [2, 0, 2]])
def test_one_mask_serves_a_sequence_of_any_length(action):
    raw = Together(Role(does=spaces.Sequence(INDEX)), tell=lambda *_: {"action_mask": [1, 0, 1]})
    env = from_pettingzoo(raw)
    agents = (data := env.reset())["agents"]
    agents[0]["action"] = torch.tensor([*action, 1])
    with pytest.raises(SpecError, match=MASKED):
        env.step(data)
    agents[0]["action"] = torch.tensor(action, dtype=torch.int64)
    env.step(data)
    assert raw.received == [{"a_0": tuple(action)}]


def test_the_branches_that_a_one_of_does_not_choose_are_ignored():
    mask = {"action_mask": ([0, 1, 0], None)}
    raw = Together(Role(does=spaces.OneOf([INDEX, box(1)])), tell=lambda *_: mask)
    env = from_pettingzoo(raw)
    data = env.reset().update(env.full_action_spec.zero())
    with pytest.raises(SpecError, match=r"key \('action', '0'\).*action_mask allows, found 0"):
        env.step(data)
    env.step(data.set(("agents", "action", "index"), torch.tensor([1])))
    assert raw.received[0]["a_0"][0] == 1


def test_a_graph_with_a_loose_edge_is_refused():
    with from_pettingzoo(Together(Role(does=spaces.Graph(box(2), INDEX)))) as env:
        data = env.rand_action(env.reset())
        links = data["agents"][0]["action", "edge_links"]
        links += 5
        with pytest.raises(SpecError, match=r"agent 'a_0', key \('action', 'edge_links'\)"):
            env.step(data)
        links -= 5
        env.step(data)
        assert len(env.unwrapped.received) == 1


@pytest.mark.parametrize("width", [2, 3], ids=["dense", "lazy"])
def test_the_documented_way_to_write_actions(width):
    raw = Together(Role(does=box(2)), Role(does=box(width)))
    env = from_pettingzoo(raw)
    view, data = Padded(env.full_action_spec["agents"]), env.reset()
    data["agents"].update(view.inverse(view.spec.one()))
    env.step(data)
    assert [action.tolist() for action in raw.received[0].values()] == [[1, 1], [1] * width]
