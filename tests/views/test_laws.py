"""What `ByKind` and `Padded` both promise."""

import pickle

import pytest
import torch
from hypothesis import given
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack

import marlspec as ms
from tests import strategies
from tests.views.teams import Real, agent, assert_same, flat_teams, leads, team

pytestmark = pytest.mark.parametrize("make", [ms.ByKind, ms.Padded])


@given(stack=flat_teams(non_tensor=False), lead=leads)
def test_round_trip_is_exact_and_dense_form_is_in_its_spec(make, stack, lead):
    view, data = make(stack), stack.rand(lead)
    view.spec.assert_is_in(view(data))
    assert not ms.contains_lazy_spec(view.spec)
    assert_same(view.inverse(view(data)), data)


@given(spec=strategies.composites(dynamic=False) | strategies.composite_stacks(dynamic=False))
def test_any_spec_is_refused_when_built_or_round_trips(make, spec):
    try:
        view = make(spec)
    except ms.SpecError:
        return
    data = spec.rand((2,))
    view.spec.assert_is_in(view(data))
    assert_same(view.inverse(view(data)), data)


@pytest.mark.parametrize("lead", [(), (2,), (2, 3)])
def test_non_tensor_data_stays_with_its_member(make, lead):
    talker = agent(2, 3, say=ms.NonTensorSpec(()))
    stack = torch.stack([talker, agent(3, 3), talker.clone()])
    view, data = make(stack), stack.rand(lead)
    for i in 0, 2:
        data.unbind(-1)[i]["say"] = NonTensorData({"from": i}, batch_size=lead)
    assert_same(view.inverse(view(data)), data)


def test_data_may_be_lazy_on_any_dim(make):
    stack = team()
    view, steps = make(stack), [stack.rand((2,)) for _ in range(3)]
    expected = view(torch.stack(steps, 1))
    assert_same(view(lazy_stack(steps, 1)), expected)
    assert_same(view(lazy_stack([step.unbind(0)[0] for step in steps])), expected[0])


def test_dense_data_for_a_lazy_spec_and_the_reverse(make):
    stack = torch.stack([agent(2, 3), agent(2, 5), agent(2, 3)])
    data = stack.rand((4,))
    assert_same(make(stack)(data.contiguous()), make(stack)(data))
    dense = agent(2, 5).expand(3)
    assert_same(make(dense)(data), make(dense)(data.contiguous()))


@pytest.mark.parametrize("members", [[agent(2, 3)] * 3, list(team())], ids=["dense", "lazy"])
@pytest.mark.parametrize("lead", [(), (3,), (4, 3)])
def test_update_writes_actions_and_new_nested_keys(make, members, lead):
    group = torch.stack(members)
    view = make(ms.LazyStackedCompositeSpec(*members))
    td = ms.CompositeSpec(agents=group.exclude("action")).rand(lead)
    new = group.select("action").rand(lead)
    new["stats", "log_prob"] = torch.randn(*lead, len(members))
    td["agents"].update(view.inverse(view(new)))
    assert_same(td["agents"].select("action", "stats"), new)
    group.assert_is_in(td["agents"])


def test_any_subset_of_the_keys(make):
    view, data = make(team()), team().select("radio").rand((2,))
    assert_same(view.inverse(view(data)), data)
    assert_same(view.inverse(view(data.empty())), team().empty().rand((2,)))


def test_keys_that_the_spec_lacks_travel(make):
    view, data = make(team()), team().rand((2,))
    for i, member in enumerate(data.unbind(1)):
        member["next", "value"] = torch.randn(2, 1)
        member["note"] = NonTensorStack(*[NonTensorData(f"{i} {t}") for t in range(2)])
    assert_same(view.inverse(view(data)), data)


@pytest.mark.parametrize("key", ["extra", ("stats", "extra")])
@pytest.mark.parametrize(
    ("value", "found"),
    [(None, "no entry"), (torch.zeros(2, 3), r"shape \(2, 3\)"), (torch.zeros(2).long(), "int64")],
)
def test_a_key_in_which_a_kind_disagrees_is_named(make, key, value, found):
    data = team().rand((2,))
    for i, member in enumerate(data.unbind(1)):
        if i != 3 or value is not None:
            member[key] = value if i == 3 else torch.zeros(2)
    with pytest.raises(ms.SpecError, match=f"member 3, key .*'extra'.*found .*{found}.*exclude"):
        make(team())(data)


def test_gradients_pass_both_ways(make):
    view, data = make(team()), team().select("observation").rand((2,))
    inputs = [member["observation"].requires_grad_() for member in data.unbind(1)]
    back = view.inverse(view(data))
    sum(i * member["observation"].sum() for i, member in enumerate(back.unbind(1))).backward()
    assert [x.grad.unique().tolist() for x in inputs] == [[i] for i in range(6)]


def test_names_of_leading_dims_are_kept(make):
    view, data = make(team()), team().rand((2, 3))
    data.names = [None, "time", None]
    assert view(data).names[:2] == [None, "time"]
    assert view.inverse(view(data)).names == [None, "time", None]


def test_no_steps_at_all(make):
    view, data = make(team()), team().rand((0,))
    assert_same(view.inverse(view(data)), data)


def test_a_view_is_independent_of_its_stack_and_pickles(make):
    stack = team()
    view, data = make(stack), stack.rand()
    stack[0]["observation"] = Real(9)
    view = pickle.loads(pickle.dumps(view))
    assert_same(view.inverse(view(data)), data)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            torch.zeros(7, 3),
            r"member 3, key 'observation': expected shape \(7, 2\), found \(7, 3\)",
        ),
        (
            torch.zeros(7, 2).double(),
            "member 3, key 'observation': expected float32 .* found float64",
        ),
        (None, "member 3, key 'observation': expected an entry"),
    ],
)
def test_a_misfit_is_named(make, value, message):
    data = team().rand((7,))
    member = data.unbind(1)[3]
    member.del_("observation") if value is None else member.set("observation", value)
    with pytest.raises(ms.SpecError, match=message):
        make(team())(data)


@pytest.mark.parametrize("data", [None, TensorDict(batch_size=[6, 2]), TensorDict()])
def test_data_of_another_team_is_refused(make, data):
    with pytest.raises(ms.SpecError, match=r"batch size ends in \(6,\)"):
        make(team())(data)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (torch.stack([agent(2, 3, squad=team()), agent(2, 3)]), "key 'squad'.*inner stack"),
        (agent(2, 3), "a dim of agents"),
        (team()["observation"], "stack.select"),
    ],
)
def test_what_a_view_cannot_hold_is_refused_with_the_way_out(make, spec, message):
    with pytest.raises(ms.SpecError, match=message):
        make(spec)
