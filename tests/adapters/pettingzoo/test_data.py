"""What an adapted env's data holds: spaces, masks, lifetimes, turns, state and seeds."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import Space, spaces
from tensordict import LazyStackedTensorDict

from marlspec import SpecError, check_env_specs, from_pettingzoo
from tests.adapters.pettingzoo.oracle import play_beside
from tests.adapters.pettingzoo.toys import BOTH_FORMS, InTurns, Role, Together, box

both_forms = pytest.mark.parametrize("toy", BOTH_FORMS)


def column(data, key):
    """The values of a key over time, for each agent."""
    return [agent[key].flatten().tolist() for agent in data["agents"].unbind(1)]


@both_forms
def test_unlike_agents_keep_their_shapes_and_dtypes(toy):
    env = from_pettingzoo(toy(Role(box(2), box(2)), Role(box(3), spaces.Discrete(3))))
    step = env.rand_step(env.reset())
    for data, lead in [(step, ()), (env.rollout(4), (4,)), (env.rollout(4, env.rand_action), (4,))]:
        assert isinstance(data["agents"], LazyStackedTensorDict)
        agents = data["agents"].unbind(len(lead))
        assert [a["observation"].shape for a in agents] == [(*lead, 2), (*lead, 3)]
        actions = [(a["action"].shape, a["action"].dtype) for a in agents]
        assert actions == [((*lead, 2), torch.float32), (lead, torch.int64)]
    check_env_specs(env, steps=8)


@both_forms
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("odd", [spaces.Dict(x=spaces.Discrete(2)), spaces.Text(2)], ids=str)
def test_one_key_holds_a_tensor_for_one_agent_and_something_else_for_another(toy, order, odd):
    def make():
        return toy(*[Role(odd, odd), Role()][::order], masks="info")

    env = from_pettingzoo(make())
    play_beside(env, make())
    check_env_specs(env, steps=8)
    assert len(env.rollout(8, env.rand_action, break_when_any_done=False)) == 8


def test_the_layout():
    env = from_pettingzoo(Together(masks="info"))
    step = env.rand_step(env.reset())
    flags = dict.fromkeys(["done", "terminated", "truncated"], ((2, 1), torch.bool))
    shown = {"observation": ((2, 2), torch.float32), "action_mask": ((2, 3), torch.bool)} | flags
    shown |= dict.fromkeys(["mask", "present", "observed"], ((2,), torch.bool))
    before, after = (
        {key: (value.shape, value.dtype) for key, value in data["agents"].items()}
        for data in (step, step["next"])
    )
    assert before == shown | {"action": ((2,), torch.int64)}
    assert after == shown | {"reward": ((2, 1), torch.float32)}
    assert set(step["next"].keys()) == {"agents", *flags}


@pytest.mark.parametrize("masks", ["observation", "info"])
def test_masks_of_two_sizes_are_obeyed_for_1000_steps(masks):
    raw = Together(Role(does=spaces.Discrete(2)), Role(), length=1000, masks=masks)
    data = from_pettingzoo(raw).rollout(1000)
    for agent, size in zip(data["agents"].unbind(1), [2, 3]):
        assert agent["action_mask"].shape == (1000, size) and not agent["action_mask"].all()
        assert agent["action_mask"].gather(1, agent["action"][:, None]).all()


def test_an_agent_without_a_mask_may_do_anything():
    def tell(step, agent):
        return {"action_mask": [0, 1, 0]} if agent == "a_0" else {}

    masks = from_pettingzoo(Together(tell=tell)).reset()["agents", "action_mask"]
    assert masks.tolist() == [[False, True, False], [True, True, True]]


def test_a_mask_that_observe_puts_in_the_infos_is_fresh():
    class Late(InTurns):
        def observe(self, agent):
            self.infos[agent] = {"action_mask": np.arange(3) == self.time % 3}
            return super().observe(agent)

    raw = Late()
    from_pettingzoo(raw).rollout(6)
    assert [action for move in raw.received for action in move.values()] == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("joins", [1, 3])
def test_masks_that_the_first_reset_lacked_are_refused(joins):
    def tell(step, agent):
        return {"action_mask": [0, 1, 0]} if agent == "a_1" else {}

    with pytest.raises(SpecError, match="'a_1'.*a mask in the info, but the first reset gave none"):
        from_pettingzoo(Together(Role(), Role(joins=joins), tell=tell)).rollout(5)


def test_an_agent_joins_and_another_leaves():
    raw = Together(Role(leaves=3), Role(joins=2), length=4, pay=lambda step, _: step)
    data = from_pettingzoo(raw).rollout(9)
    after = data["next"]
    assert [list(actions) for actions in raw.received] == [
        ["a_0"],
        ["a_0"],
        ["a_0", "a_1"],
        ["a_1"],
    ]
    assert column(data, "mask") == column(data, "present") == [[1, 1, 1, 0], [0, 0, 1, 1]]
    assert column(after, "observed") == [[1, 1, 1, 0], [0, 1, 1, 1]]
    assert column(after, "terminated") == [[0, 0, 1, 1], [0, 0, 0, 0]]
    assert column(after, "done") == [[0, 0, 1, 1], [0, 0, 0, 1]]
    assert column(after, "reward") == [[1, 2, 3, 0], [0, 2, 3, 4]]
    assert after["done"].flatten().tolist() == after["truncated"].flatten().tolist() == [0, 0, 0, 1]
    assert not after["terminated"].any()


def test_actions_reach_the_env_in_its_own_order():
    raw = Together(Role(), Role(box(3)), Role())
    from_pettingzoo(raw, groups="kind").rollout(1)
    assert list(raw.received[0]) == ["a_0", "a_1", "a_2"]


@pytest.mark.parametrize("patient", [False, True])
def test_a_move_ends_another_agent(patient):
    def pay(step, agent):
        return -1 if (step, agent) == (1, "a_2") else 0

    raw = InTurns(Role(), Role(), Role(leaves=1), length=4, pay=pay, patient=patient)
    data = from_pettingzoo(raw).rollout(9)
    assert column(data, "mask") == [[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 0, 0]]
    assert column(data["next"], "reward")[2] == [-1, 0, 0, 0]
    assert column(data["next"], "terminated")[2] == [1, 1, 1, 1]
    assert column(data["next"], "present")[2] == [patient, 0, 0, 0]
    assert column(data["next"], "observed")[2] == [not patient, patient, 0, 0]


def test_observe_idle():
    assert column(from_pettingzoo(InTurns()).rollout(3), "observed") == [[1, 0, 1], [0, 1, 0]]
    shared = np.zeros(2, np.float32)

    def see(step, agent, _):
        shared[:] = step, int(agent[-1])
        return shared

    data = from_pettingzoo(InTurns(open_eyed=True, see=see), observe_idle=True).rollout(2)
    assert data["agents", "observed"].all()
    assert column(data, "observation") == [[0, 0, 1, 0], [0, 1, 1, 1]]


def test_a_finished_agent_that_keeps_the_turn_is_an_error_and_no_hang():
    class Stuck(InTurns):
        def step(self, action):
            if action is not None:
                super().step(action)

    with pytest.raises(SpecError, match="agent 'a_1' has finished, but keeps getting the turn"):
        from_pettingzoo(Stuck(Role(), Role(leaves=1))).rollout(3)


@both_forms
@pytest.mark.parametrize(
    "does",
    [
        spaces.Tuple([spaces.Discrete(3), box(2)]),
        spaces.Dict({1: spaces.Discrete(3, start=-1), 2: box()}),
        spaces.Discrete(3, dtype=np.uint8),
        spaces.Box(0, 1, (), bool),
        spaces.OneOf([spaces.Discrete(2), box(2)]),
        spaces.Graph(box(2), spaces.Discrete(3)),
        spaces.Sequence(box(2), stack=True),
        spaces.Text(4),
        spaces.Dict(),
    ],
    ids=lambda space: type(space).__name__,
)
@pytest.mark.filterwarnings("error")
def test_the_env_gets_values_that_its_spaces_contain(toy, does):
    raw = toy(Role(spaces.MultiBinary([2, 3]), does), Role(does, does))
    check_env_specs(from_pettingzoo(raw), steps=8)
    assert len(raw.received) >= 8  # The toy asserts `contains` for each.


class Colours(Space):
    def sample(self, mask=None, probability=None):
        return {"rgb": self.np_random.integers(256, size=3).tolist()}

    def contains(self, x):
        return isinstance(x, dict) and len(x["rgb"]) == 3


@both_forms
@pytest.mark.parametrize("space", [Colours(), spaces.Dict(x=box(1), say=spaces.Text(5))])
@pytest.mark.parametrize("other", [None, Role()], ids=["dense", "lazy"])
def test_objects_survive_as_observations_and_actions(toy, space, other):
    def make():
        return toy(Role(space, space), other or Role(space, space))

    env = from_pettingzoo(make())
    play_beside(env, make())
    check_env_specs(env, steps=3)


@pytest.mark.parametrize("other", [Role(spaces.Text(5), spaces.Text(5)), Role()])
def test_texts_stack_over_time(other):
    raw = Together(Role(spaces.Text(5), spaces.Text(5)), other, length=3)
    raw.hooks["see"] = lambda step, agent, value: f"at{step}" if agent == "a_0" else value
    data = from_pettingzoo(raw).rollout(3)
    assert list(data["next", "agents"][:, 0]["observation"]) == ["at1", "at2", "at3"]
    said = list(data["agents"][:, 0]["action"])
    assert said == [actions["a_0"] for actions in raw.received] and len(set(said)) == 3


BUFFER = np.zeros(2, np.float32)


def reused(step):
    BUFFER[:] = step
    return BUFFER


@pytest.mark.parametrize(
    "give",
    [
        reused,
        lambda step: np.full(2, step, np.float64),
        lambda step: [step, float(step)],
        lambda step: np.full(2, step, np.float32)[::-1],
        lambda step: torch.full((2,), step),
    ],
)
def test_data_has_the_dtype_of_the_spec_and_is_a_copy(give):
    env = from_pettingzoo(Together(see=lambda step, *_: give(step)))
    first = env.reset()
    data = env.rollout(3, env.rand_action)
    assert data["agents", "observation"].dtype is torch.float32
    assert column(data, "observation")[0] == [0, 0, 1, 1, 2, 2]
    assert not first["agents", "observation"].any()


def test_an_env_that_writes_into_its_action_changes_no_data():
    raw = Together(Role(does=box(2, low=1)))
    raw.hooks["edit"] = lambda *_: raw.received[-1]["a_0"].fill(0)
    env = from_pettingzoo(raw)
    assert env.rollout(3)["agents", "action"].all()
    assert env.rand_step()["agents", "action"].all()


def test_a_wrong_shape_at_step_40():
    def see(step, agent, value):
        return value[:1] if (step, agent) == (40, "a_1") else value

    env = from_pettingzoo(Together(length=50, see=see))
    message = r"^agent 'a_1', key 'observation': expected shape \(2,\), found \(1,\)$"
    with pytest.raises(SpecError, match=message):
        env.rollout(50)
    with pytest.raises(RuntimeError, match=r"call reset\(\)"):
        env.rand_step()
    assert len(env.rollout(39)) == 39


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_list_has_the_dtype_of_the_spec_and_is_a_copy(dtype):
    shared = np.zeros((3, 1), dtype)

    def see(step, agent, _):
        shared[:] = step + 10 * int(agent[-1])
        return shared[:step]

    role = Role(spaces.Sequence(box(1, high=99), stack=True))
    raw = InTurns(role, role, see=see, open_eyed=True)
    lists = next(from_pettingzoo(raw, observe_idle=True).batches(3))["agents", "observation"]
    assert lists.dtype is torch.float32
    assert lists.tolist() == [[[], []], [[[1]], [[11]]], [[[2], [2]], [[12], [12]]]]


@pytest.mark.parametrize("widths", [(2, 2), (2, 3)], ids=["alike", "ragged"])
def test_a_growing_observation(widths):
    roles = [Role(spaces.Sequence(box(width), stack=True)) for width in widths]
    raw = Together(*roles, see=lambda step, a, _: np.ones((step, widths[int(a[-1])]), np.float32))
    env = from_pettingzoo(raw)
    with pytest.raises(RuntimeError, match="Call rollout with return_contiguous=False"):
        env.rollout(3)
    assert not raw.received
    data = env.rollout(3, return_contiguous=False)
    assert isinstance(data[0]["agents"], LazyStackedTensorDict)
    shapes = [data[t]["agents"][1]["observation"].shape for t in range(3)]
    assert shapes == [(t, widths[1]) for t in range(3)]
    check_env_specs(env, steps=8)


@both_forms
def test_a_structured_state(toy):
    raw = toy()
    raw.state_space = spaces.Dict(time=spaces.Discrete(9, start=-1), note=spaces.Text(3))
    raw.state = lambda: {"time": raw.time, "note": f"t{raw.time}"}
    state = from_pettingzoo(raw, state=True).rollout(3)["next", "state"]
    assert state["time"].tolist() == [2, 3, 4] and list(state["note"]) == ["t1", "t2", "t3"]
    assert "state" not in from_pettingzoo(raw).reset().keys()


@pytest.mark.filterwarnings("ignore:.*'place'.*cast from float64")
@both_forms
def test_a_state_without_a_space_is_like_the_first(toy):
    raw = toy()
    with pytest.raises(SpecError, match=r"state=True needs a state\(\) method"):
        from_pettingzoo(raw, state=True)
    raw.state = lambda: {
        "map": np.full((2, 3), raw.time, np.uint8),
        "parts": (np.zeros(2), np.array([True, raw.time > 1])),
        "place": [raw.time, 0.5],
        "time": raw.time,
        "note": f"t{raw.time}",
    }
    env = from_pettingzoo(raw, state=True)
    state = env.rollout(2)["next", "state"]
    found = {key: (leaf.dtype, leaf[1].tolist()) for key, leaf in state.items(True, True)}
    assert found == {
        "map": (torch.uint8, [[2] * 3] * 2),
        ("parts", "0"): (torch.float64, [0, 0]),
        ("parts", "1"): (torch.bool, [True, True]),
        "place": (torch.float32, [2, 0.5]),
        "time": (torch.int64, 2),
    }
    assert list(state["note"]) == ["t1", "t2"]
    check_env_specs(env, steps=3)
    raw.state = lambda: np.zeros(raw.time + 1)
    with pytest.raises(SpecError, match=r"'state': expected shape \(1,\), found \(2,\)"):
        from_pettingzoo(raw, state=True).rollout(1)


@pytest.mark.parametrize("form", [np.int64, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("space", "expected"), [(box(1), 5), (spaces.MultiDiscrete([9], start=[2]), 3)]
)
def test_a_single_number_serves_for_shape_one(form, space, expected):
    env = from_pettingzoo(Together(Role(space), see=lambda *_: form(5)))
    assert env.rollout(2)["next", "agents", "observation"].tolist() == [[[expected]]] * 2


def test_an_agent_who_acts_unobserved_is_refused():
    def hide(time, observations, *_):
        del observations[f"a_{time % 2}"]

    with pytest.raises(SpecError, match="agent 'a_1', key 'observation'.*from_gymnasium"):
        from_pettingzoo(Together(edit=hide)).rollout(9)


@both_forms
def test_seeds_and_options_reach_the_env(toy):
    raw = toy()
    env = from_pettingzoo(raw)
    env.reset(options={"level": 2})
    assert raw.resets == [(None, None), (None, {"level": 2})]
    runs = []
    for _ in range(2):
        env.set_seed(7)
        env.rollout(14, break_when_any_done=False)
        runs.append([seed for seed, _ in raw.resets[-3:]])
    assert runs[0] == runs[1] and runs[0][0] == 7 and len({None, *runs[0]}) == 4


@both_forms
def test_steps_out_of_order(toy):
    raw = toy(length=2)
    with from_pettingzoo(raw) as env:
        assert env.unwrapped is raw
        with pytest.raises(RuntimeError, match=r"call reset\(\) before step"):
            env.rand_step()
        env.rollout(2)
        with pytest.raises(RuntimeError, match=r"the episode has ended: call reset\(\)"):
            env.rand_step()
        assert len(raw.received) == 2
        env.rand_step(env.reset())
    env.close()
    assert raw.closed == 1


@both_forms
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_plays_on_like_its_original(toy, duplicate):
    roles = Role(leaves=1), Role(spaces.Text(3)), Role(joins=3), Role(joins=3)
    env = from_pettingzoo(toy(*roles, masks="info"), roster=3)
    data = env.step_mdp(env.rand_step(env.reset(seed=0)))
    twins = env, duplicate(env)
    for arguments in {"auto_reset": False, "tensordict": data}, {}:
        a, b = (twin.rollout(9, **arguments) for twin in twins)
        assert a["next", "done"][-1] and (a == b).all()


def test_an_exception_of_the_env_comes_through():
    env = from_pettingzoo(Together(pay=lambda step, _: 1 / (2 - step)))
    with pytest.raises(ZeroDivisionError) as caught:
        env.rollout(3)
    assert caught.traceback[-1].name == "<lambda>"


def test_an_env_of_the_old_api_is_refused():
    class Old(Together):
        def step(self, actions):
            return super().step(actions)[:4]

    with pytest.raises(SpecError, match=r"step\(\) to return 5 dicts.*found a tuple of length 4"):
        from_pettingzoo(Old()).rollout(1)


@pytest.mark.parametrize("stack", [True, False])
def test_an_empty_array_is_a_list_of_no_items(stack):
    sees = spaces.Sequence(box(2, 3), stack=stack)
    raw = Together(Role(sees), Role(sees), see=lambda step, _, own: np.array([]) if step else own)
    batch = next(iter(from_pettingzoo(raw).batches(2)))
    assert batch["agents", "observation"].lengths().bool().tolist() == [[True] * 2, [False] * 2]
    assert batch["next", "agents", "observation"].values().shape == (0, 2, 3)
