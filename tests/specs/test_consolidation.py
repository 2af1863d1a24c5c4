import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import lazy_stack

import marlspec as ms
from marlspec import BoundedTensorSpec as Bounded
from marlspec import CompositeSpec as Composite
from marlspec import DiscreteTensorSpec as Discrete
from marlspec import LazyStackedCompositeSpec as Team
from marlspec import UnboundedContinuousTensorSpec as Unbounded
from marlspec import check_no_exclusive_keys, consolidate_data, consolidate_spec
from tests import strategies
from tests.specs import oracle


def team_of(*entries, shape=()):
    """A member for each entry under the key "x", and a last one without it."""
    return Team(*(Composite(x=entry, shape=shape) for entry in entries), Composite(shape=shape))


@given(strategies.teams())
def test_consolidation_only_adds_placeholders(team):
    before = team.clone()
    result = consolidate_spec(team)
    assert team == before
    assert check_no_exclusive_keys(result)
    assert check_no_exclusive_keys(team) is (result == team)
    assert consolidate_spec(result) == result
    assert result.violations(result.rand()) == []
    old, new = (
        {(key, index): leaf for key, index, leaf, _ in oracle.leaves(spec, spec.zero())}
        for spec in (team, result)
    )
    assert {place: new[place] for place in old} == old
    assert {key for key, _ in new} == {key for key, _ in old}
    for key, index in new.keys() - old.keys():
        leaf, owner = new[key, index], next(leaf for (k, _), leaf in old.items() if k == key)
        assert (type(leaf), leaf.dtype, leaf.ndim) == (type(owner), owner.dtype, owner.ndim)
        assert 0 in leaf.shape or leaf.ndim == team.ndim - len(index)


@given(strategies.teams(), st.sampled_from([(), (2,)]), st.booleans())
def test_consolidated_data_is_the_same_data_in_the_consolidated_spec(team, lead, pass_result):
    data, result = team.rand(lead), consolidate_spec(team)
    filled = consolidate_data(data, result if pass_result else team)
    assert result.violations(filled) == []
    old, new = (
        {(key, index): x.tolist() for key, index, _, x in oracle.tensors(spec, value, len(lead))}
        for spec, value in ((team, data), (result, filled))
    )
    assert old.items() <= new.items()


@given(strategies.specs())
def test_any_spec_is_consolidated_or_refused_by_key(spec):
    try:
        result = consolidate_spec(spec)
    except ms.SpecError as error:
        assert "can't be consolidated: member" in str(error)
        return
    assert check_no_exclusive_keys(result)
    assert consolidate_spec(result) == result
    assert result.violations(consolidate_data(spec.rand(), result)) == []


@pytest.mark.parametrize(
    ("owners", "batch", "expected"),
    [
        ([Unbounded((5, 6)), Unbounded((5, 8))], (), Unbounded((5, 0))),
        ([Bounded(0, 1, (4, 20, 3))] * 2, (4,), Bounded(0, 1, (4, 0, 0))),
        ([Bounded([0, 1], [2, 3])], (), Bounded(0, 3, 0)),
        ([Discrete(3)], (), Discrete(3)),
        ([Discrete(3, 4)], (4,), Discrete(3, 4)),
        ([Unbounded((0, 3))], (), Unbounded((0, 0))),
        ([Unbounded((0, 3))], (0,), Unbounded((0, 0))),
        ([Unbounded((-1, 3))], (), Unbounded((0, 0))),
        ([ms.OneHotDiscreteTensorSpec(3)], (), ms.OneHotDiscreteTensorSpec(0, 0)),
        ([ms.BinaryDiscreteTensorSpec(3)], (), ms.BinaryDiscreteTensorSpec(0, 0)),
        ([ms.MultiDiscreteTensorSpec([2, 3])], (), ms.MultiDiscreteTensorSpec([])),
        ([ms.MultiOneHotDiscreteTensorSpec([2, 3])], (), ms.MultiOneHotDiscreteTensorSpec([])),
        ([ms.NonTensorSpec()], (), ms.NonTensorSpec(0)),
        ([Composite(y=Unbounded((2, 3)), shape=2)], (), Composite(y=Unbounded((2, 0)), shape=2)),
        (
            [torch.stack([Unbounded(2), Unbounded(3)])],
            (),
            ms.LazyStackedTensorSpec(Unbounded(0), Unbounded(0)),
        ),
    ],
)
def test_placeholders(owners, batch, expected):
    team = team_of(*owners, shape=batch)
    result = consolidate_spec(team)
    placeholder = result[-1]["x"]
    assert placeholder == expected
    assert placeholder.is_in(placeholder.rand(2))
    assert type(placeholder).__name__ in repr(result)
    assert consolidate_spec(result) == result
    assert result.violations(consolidate_data(team.rand(), result)) == []


def test_a_one_hot_placeholder_holds_only_the_empty_tensor():
    placeholder = consolidate_spec(team_of(ms.OneHotDiscreteTensorSpec(1)))[-1]["x"]
    assert placeholder.is_in(torch.zeros(0, dtype=torch.bool))
    assert not placeholder.is_in(torch.ones(1, dtype=torch.bool))


@pytest.mark.parametrize(
    "other", [Bounded(0, 1), Unbounded((1, 1)), Unbounded(dtype=torch.float64), Composite()]
)
def test_unlike_owners_are_refused(other):
    team = team_of({"y": Unbounded()}, {"y": Unbounded()}, {"y": other})
    with pytest.raises(ms.SpecError, match=r"key \('x', 'y'\).*member 0 has.*but member 2 has"):
        consolidate_spec(team)


def test_a_key_that_all_have_needs_no_common_class():
    team = Team(Composite(x=Discrete(2)), Composite(x=Unbounded()))
    assert consolidate_spec(team) == team
    team[0]["x"] = {}
    with pytest.raises(ms.SpecError, match="key 'x'.*member 0 has a composite"):
        consolidate_spec(team)


def test_without_recursion_through_entries():
    team = Team(Composite(n={"a": Unbounded()}, b=Unbounded()), Composite(n={}))
    result = consolidate_spec(team, recurse_through_entries=False)
    assert list(result[1].keys(True)) == ["n", "b"]
    assert check_no_exclusive_keys(result, recurse=False)
    assert not check_no_exclusive_keys(result)


@pytest.mark.parametrize("wrap", [lambda team: team, lambda team: Composite(squad=team)])
def test_members_that_are_or_hold_stacks_are_consolidated_first(wrap):
    league = Team(wrap(team_of(Unbounded())), wrap(team_of(Unbounded())))
    assert consolidate_spec(league, recurse_through_stack=False) == league
    assert check_no_exclusive_keys(consolidate_spec(league, recurse_through_entries=False))


def test_keys_are_shared_across_a_stack_of_stacks():
    league = Team(team_of(Unbounded(2)), Team(Composite(), Composite(y=Unbounded(3))))
    result = consolidate_spec(league)
    shapes = [(len(agent["x"]), len(agent["y"])) for team in result for agent in team]
    assert shapes == [(2, 0), (0, 0), (0, 0), (0, 3)]


def test_contains_lazy_spec():
    ragged = torch.stack([Unbounded(1), Unbounded(2)])
    specs = [Unbounded(), Composite(n={}), ragged, Team(Composite()), Composite(n={"x": ragged})]
    assert list(map(ms.contains_lazy_spec, specs)) == [False, False, True, True, True]


@pytest.mark.parametrize("stack", [torch.stack, lazy_stack])
def test_consolidate_data_on_a_rollout_leaves_it_alone(stack):
    spec = Composite(agents=team_of({"y": Unbounded(2)}, {"z": Bounded(3, 4, ())}))
    data = stack([spec.rand() for _ in range(4)])
    data.names = ["time"]
    filled = consolidate_data(data, spec)
    assert consolidate_spec(spec).violations(filled) == []
    assert filled.names == ["time"]
    assert filled["agents"][:, 2]["x", "z"].tolist() == [3] * 4
    assert list(data[0]["agents"][2].keys()) == []
    assert list(data[0]["agents"][0]["x"].keys()) == ["y"]


def test_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="expected a spec, found list"):
        consolidate_spec([Composite()])
    with pytest.raises(ms.SpecError, match="expected a tensordict, found None"):
        consolidate_data(None, team_of(Unbounded()))


def test_consolidate_data_does_not_invent_real_entries():
    team = team_of(Unbounded(2), Unbounded(2))
    data = team.rand()
    del data[0]["x"]
    assert [v.index for v in consolidate_spec(team).violations(consolidate_data(data, team))] == [
        (0,)
    ]
