import pytest
import torch
from hypothesis import given
from tensordict import lazy_stack

import marlspec as ms
from tests import strategies
from tests.views.teams import Real, agent, assert_same, leads, team

OPTIONS = {"dynamic": False, "non_tensor": False}


@given(spec=strategies.composites(**OPTIONS) | strategies.composite_stacks(**OPTIONS), lead=leads)
def test_round_trip(spec, lead):
    try:
        view = ms.Flat(spec)
    except ms.SpecError as error:
        assert "batch" in str(error)
        return
    data = view.inverse(view(spec.rand(lead)))  # Rounds integers that the float can't hold.
    dense = view(data)
    view.spec.assert_is_in(dense)
    assert dense.shape == (*lead, *spec.shape, view.mask.shape[-1])
    assert not dense.masked_fill(view.mask, 0).any()
    spec.type_check(data)
    assert_same(view.inverse(dense), data)


def test_each_member_is_its_leaves_side_by_side():
    view, data = ms.Flat(team()), team().rand((3,))
    dense = view(data)
    for i, (spec, member) in enumerate(zip(team(), data.unbind(1))):
        parts = [member["observation"], spec["action"].to_one_hot(member["action"])]
        expected = torch.cat([*parts, member.get(("radio", "level"), torch.zeros(3, 0))], -1)
        assert torch.equal(dense[:, i, view.mask[i]], expected)
    assert_same(view.inverse(dense), data)
    assert torch.equal(view(lazy_stack(data.unbind(0))), dense)


def test_every_class_is_exact_also_for_an_unobserved_agents_zeros():
    spec = ms.CompositeSpec(
        grid=ms.MultiDiscreteTensorSpec([[2, 3], [4, 1]]),
        bits=ms.BinaryDiscreteTensorSpec(3),
        hots=ms.MultiOneHotDiscreteTensorSpec([2, 3]),
        count=ms.BoundedTensorSpec(5, 2**40, (), dtype=torch.int64),
        fine=Real(2, dtype=torch.float64),
    )
    view = ms.Flat(spec)
    assert view.spec == Real(10 + 3 + 5 + 1 + 2, dtype=torch.float64)
    for data in spec.rand((9,)), spec.zero():
        assert_same(view.inverse(view(data)), data)


def test_a_composite_around_a_stack_is_one_vector_without_padding():
    spec = ms.CompositeSpec(agents=team().select("observation"), state=Real(3)).expand(2)
    view, data = ms.Flat(spec), spec.rand((5,))
    assert view(data).shape == (5, 2, 2 + 2 + 4 + 2 + 3 + 4 + 3)
    assert_same(view.inverse(view(data)), data)


def test_dense_groups_and_other_keys():
    members = [agent(2, 3)] * 4
    data = torch.stack(members).rand((5,))
    view = ms.Flat(ms.LazyStackedCompositeSpec(*members).select("observation"))
    assert torch.equal(view(data), data["observation"])
    assert not data.update(view.inverse(torch.zeros(5, 4, 2)))["observation"].any()


def test_scores_become_their_best_choice():
    spec = ms.CompositeSpec(a=ms.DiscreteTensorSpec(3), b=ms.OneHotDiscreteTensorSpec(2))
    data = ms.Flat(spec).inverse(torch.tensor([-3.0, -1.0, -2.0, 0.3, 0.4]))
    assert (data["a"].item(), data["b"].tolist()) == (1, [False, True])


def test_gradients_pass_both_ways():
    view = ms.Flat(team().select("observation"))
    dense = torch.randn(2, 6, 4, requires_grad=True)
    view(view.inverse(dense)).sum().backward()
    assert torch.equal(dense.grad, view.mask.float().expand(2, 6, 4))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("action", None, "member 3, key 'action': expected an entry"),
        ("action", torch.tensor(3), r"member 3, key 'action': expected an integer in \[0, 2\]"),
        ("observation", torch.zeros(3), r"member 3, key 'observation': expected shape \(2,\)"),
    ],
)
def test_a_misfit_is_named(key, value, message):
    data = team().rand()
    data[3].del_(key) if value is None else data[3].set(key, value)
    with pytest.raises(ms.SpecError, match=message):
        ms.Flat(team())(data)


@pytest.mark.parametrize("leaf", [Real(-1), ms.NonTensorSpec()])
def test_what_has_no_width_is_refused(leaf):
    with pytest.raises(ms.SpecError, match="key 'x'.*exclude"):
        ms.Flat(ms.CompositeSpec(x=leaf))


def test_inverse_refuses_a_wrong_width():
    with pytest.raises(ms.SpecError, match=r"ends in \(6, 12\), found .*\(6, 11\)"):
        ms.Flat(team()).inverse(torch.zeros(6, 11))
