"""`ByKind` on leaves with a dynamic dim."""

import numpy as np
import pettingzoo
import pytest
import torch
from hypothesis import given
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack

import marlspec as ms
from tests import strategies
from tests.views.teams import Real, agent, assert_same

SCOUT, TANK = agent((-1, 2), 3), agent((-1, 3), 4)
TEAM = torch.stack([SCOUT, TANK, SCOUT])


def seen(step, member):
    width = 3 if member == 1 else 2
    return torch.full(((step + 2 * member) % 4, width), 10.0 * step + member)


def moment(step):
    return lazy_stack([TensorDict(observation=seen(step, member)) for member in range(3)])


def assert_holds_the_lists(dense, steps):
    for name, members in {"kind_0": [0, 2], "kind_1": [1]}.items():
        lists = dense[name, "observation"]
        assert type(dense[name]) is TensorDict and type(lists) is ms.Ragged
        assert lists.tolist() == [[seen(t, i).tolist() for i in members] for t in steps]


def test_there_and_back_from_steps_that_lie_apart():
    view = ms.ByKind(TEAM)
    dense = view(lazy_stack([moment(t) for t in range(4)]))
    assert_holds_the_lists(dense, range(4))
    assert view.specs == {"kind_0": SCOUT, "kind_1": TANK}
    view.spec.assert_is_in(dense.update(view(TEAM.select("action").zero(4))))
    back = view.inverse(dense)
    assert isinstance(back, LazyStackedTensorDict)
    assert all(back[t, i]["observation"].equal(seen(t, i)) for t in range(4) for i in range(3))
    assert_holds_the_lists(view(back[torch.tensor([3, 1])]), [3, 1])


def test_one_step_and_lists_of_one_length():
    view = ms.ByKind(TEAM)
    assert_holds_the_lists(view(moment(1)).unsqueeze(0), [1])
    lists = view(TEAM.one(5))["kind_0", "observation"]
    assert lists.lengths().tolist() == [[1, 1]] * 5 and lists.values().equal(torch.ones(10, 2))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda lists: {"observation": lists},
        lambda lists: {"observation": ms.Ragged.from_list([*lists[0], *lists[1]]).reshape(2, 2)},
        lambda lists: lazy_stack(
            [lazy_stack([TensorDict(observation=x) for x in step]) for step in lists]
        ),
    ],
    ids=["lists", "Ragged", "lazy stack"],
)
def test_inverse_takes_lists_in_any_form(wrap):
    view = ms.ByKind(TEAM)
    tanks = {"observation": torch.ones(2, 1, 5, 3)}
    scouts = wrap([[seen(t, 0), seen(t, 2)] for t in range(2)])
    back = view.inverse({"kind_0": scouts, "kind_1": tanks})
    assert all(back[t, i]["observation"].equal(seen(t, i)) for t in range(2) for i in (0, 2))
    assert back[:, 1]["observation"].lengths().tolist() == [5, 5]


def test_gradients_pass_both_ways():
    view, items = ms.ByKind(TEAM), torch.ones(3, 2, requires_grad=True)
    data = view.inverse({"kind_0": {"observation": ms.Ragged(items, [1, 2])}})
    view(data)["kind_0", "observation"][1].sum().backward()
    assert items.grad.tolist() == [[0, 0], [1, 1], [1, 1]]


def test_items_of_another_shape_are_named():
    view, data = ms.ByKind(TEAM), moment(1)
    data[2]["observation"] = torch.zeros(2, 5)
    with pytest.raises(ms.SpecError, match=r"member 2, key 'observation'.*\(-1, 2\).*\(2, 5\)"):
        view(data)
    for wrong in [torch.zeros(1, 2), torch.zeros(2, 5)], ms.Ragged(torch.zeros(3, 5), [1, 2]):
        with pytest.raises(ms.SpecError, match=r"'observation'.*-1, 2\)"):
            view.inverse({"kind_0": {"observation": wrong}})


def test_a_list_of_composites():
    item = ms.CompositeSpec(place=Real((-1, 2)), size=Real((-1,)), shape=(-1,))
    team = torch.stack([ms.CompositeSpec(seen=item)] * 2)
    members = [{"seen": {"place": torch.ones(n, 2), "size": torch.ones(n)}} for n in (3, 0)]
    view = ms.ByKind(team)
    dense = view(lazy_stack([TensorDict(member) for member in members]))
    assert dense["kind_0", "seen"].batch_size == (2,)
    assert dense["kind_0", "seen", "size"].lengths().tolist() == [3, 0]
    assert view.inverse(dense)[0]["seen", "place"].equal(torch.ones(3, 2))


@given(stack=strategies.teams(non_tensor=False))
def test_any_team_is_refused_when_built_or_goes_there_and_back(stack):
    try:
        view = ms.ByKind(stack)
    except ms.SpecError as error:
        assert "inner stack" in str(error)
        return
    dense = view(stack.rand((2,)))
    view.spec.assert_is_in(dense)
    stack.assert_is_in(view.inverse(dense))
    assert_same(view(view.inverse(dense)), dense)


@pytest.mark.newest
def test_a_real_env_from_batches_to_a_mapped_minibatch(tmp_path):
    def raw_env():
        name = "butterfly/knights_archers_zombies-v11"
        return pettingzoo.make("parallel", name, obs_method="vector-sequence", spawn_delay=2)

    env, steps = ms.from_pettingzoo(raw_env()), 20
    env.set_seed(0)
    view, ids = ms.ByKind(env), env.groups["agents"]
    batch = next(iter(env.batches(steps)))

    raw, expected = raw_env(), []
    observations, _ = raw.reset(seed=0)
    for actions in batch["agents", "action"].tolist():
        expected.append([np.asarray(observations.get(agent, []), np.float32) for agent in ids])
        observations, *_ = raw.step({a: x for a, x in zip(ids, actions) if a in raw.agents})
    assert len({len(lists) for step in expected for lists in step}) > 2

    order = torch.randperm(steps, generator=torch.Generator().manual_seed(0))[:12]
    ms.save(tmp_path / "minibatch", view(batch["agents"])[order])
    loaded, _ = ms.load(tmp_path / "minibatch", mmap=True)
    back = view.inverse(loaded)
    for name, members in view.members.items():
        lists = loaded[name, "observation"]
        assert type(lists) is ms.Ragged
        for row, step in enumerate(order.tolist()):
            for i, member in enumerate(members):
                assert lists[row, i].float().tolist() == expected[step][member].tolist()
                assert back[row, member]["observation"].equal(lists[row, i])
