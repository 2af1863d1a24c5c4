import pickle

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack

import marlspec as ms
from marlspec import BoundedTensorSpec as Bounded
from marlspec import CompositeSpec as Composite
from marlspec import DiscreteTensorSpec as Discrete
from marlspec import LazyStackedCompositeSpec as Team
from marlspec import LazyStackedTensorSpec as Stack
from marlspec import UnboundedContinuousTensorSpec as Unbounded
from tests.specs import oracle


def scout():
    return Composite(obs={"x": Bounded(0, 1, 2)}, action=Discrete(3), lidar=Unbounded(8))


def tank():
    return Composite(obs={"x": Bounded(0, 1, 3)}, action=Bounded(-1, 1, 2))


@pytest.fixture
def team():
    return torch.stack([scout(), tank(), scout()])


def test_torch_stack_is_dense_for_equal_specs_and_constructors_never_are():
    assert torch.stack([Unbounded(3)] * 2, dim=-1) == Unbounded((3, 2))
    assert torch.stack([scout(), scout()]) == scout().expand(2)
    assert type(Stack(Unbounded(3), Unbounded(3))) is Stack
    assert isinstance(Team(scout()), Stack)
    assert isinstance(Team(scout()).rand(), LazyStackedTensorDict)


def test_leaves_of_one_shape_give_one_tensor():
    stack = torch.stack([Bounded(0, 1, 3), Bounded(5, 6, 3)], 1)
    assert (stack.shape, stack.stack_dim, stack.dim) == ((3, 2), 1, 1)
    assert stack.project(torch.zeros(3, 2)).tolist() == [[0, 5]] * 3
    assert stack.rand(4).shape == stack.to_numpy(stack.rand(4)).shape == (4, 3, 2)
    assert [v.index for v in stack.violations(torch.zeros(3, 2))] == [(1,)]


def test_ragged_leaves_give_a_list():
    stack = torch.stack([Unbounded((5, 6)), Unbounded((5, 8))])
    assert (stack.shape, stack.is_dynamic) == ((2, 5, -1), False)
    for value in stack.rand(), stack.to_numpy(stack.zero()):
        assert type(value) is list
        assert [x.shape for x in value] == [(5, 6), (5, 8)]
    assert not stack.is_in(stack.rand()[::-1])
    with pytest.raises(ms.SpecError, match="varying size"):
        stack.flatten()


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([Unbounded(), Bounded(0, 1)], "member 1: expected class Unbounded.*found Bounded"),
        ([Unbounded(2), Unbounded((2, 2))], "expected rank 1 like member 0, found 2"),
        ([Unbounded(), Unbounded(dtype=torch.float64)], "dtype float32.*found float64"),
        ([Unbounded(), Unbounded(device="meta")], "device cpu.*found meta"),
        ([Composite(shape=2), Composite(shape=3)], r"shape \(2,\).*found \(3,\)"),
        ([Composite(device="meta"), Composite(device="cpu")], "device meta.*found cpu"),
        ([Composite(), Unbounded()], "member 1: expected a composite"),
    ],
)
def test_members_that_cannot_be_stacked(specs, message):
    with pytest.raises(ms.SpecError, match=message):
        torch.stack(specs)


def test_bad_arguments():
    with pytest.raises(ms.SpecError, match="at least one"):
        Team()
    with pytest.raises(TypeError, match="member 0: expected a spec, found list"):
        Team([scout()])
    with pytest.raises(IndexError, match="found 2"):
        Team(scout(), dim=2)


def test_indexing_along_the_stack_dim():
    members = [spec.expand(4) for spec in (scout(), tank(), scout())]
    team = Team(*members, dim=1)
    assert team[:, -1] is team[..., torch.tensor(2)] is members[2]
    mask = torch.tensor([False, True, True])
    for index in slice(1, None), [1, 2], torch.tensor([1, 2]), np.array([1, 2]), mask:
        part = team[:, index]
        assert part.shape == (4, 2)
        assert part[:, 0] is members[1] and part[:, 1] is members[2]
    assert team[:, :0].rand().batch_size == (4, 0)
    assert team[None, :, 1:, None].shape == (1, 4, 2, 1)
    for index in 0, (0, 1), slice(1, 3), torch.ones(4, 3, dtype=torch.bool):
        with pytest.raises(IndexError, match="only along its stack dim 1"):
            team[index]
    for index in 3, [0, 3], mask[:2]:
        with pytest.raises(IndexError):
            team[:, index]


def test_a_stack_of_stacks_is_indexed_outermost_first(team):
    league = Team(team, team[[1, 1, 0]])
    assert league[1][2] is league[1, 2] is team[0]
    with pytest.raises(IndexError, match="stack dim 0"):
        league[:, 0]
    x = league.zero()
    x[1][2]["action"] += 9
    assert str(*league.violations(x)).startswith("member (1, 2), key 'action': expected")


def test_keys_and_entries(team):
    assert list(team) == [scout(), tank(), scout()]
    assert list(team.keys(True, True)) == [("obs", "x"), "action"]
    assert team["obs", "x"].shape == (3, -1)
    assert type(team[[0, 2]]["obs"]) is Team
    assert team[[0, 2]]["lidar"] == Unbounded((2, 8))
    assert "lidar" not in team and team.get("lidar") is None
    with pytest.raises(KeyError, match="'lidar' is exclusive to members 0, 2.*consolidate_spec"):
        team["lidar"]
    with pytest.raises(ms.SpecError, match="key 'action' can't be stacked.*member 1.*class"):
        team["action"]


def test_changes_reach_every_member_that_has_the_key(team):
    team["h"] = torch.stack([Unbounded(n) for n in (1, 2, 3)])
    assert [member["h"].shape for member in team] == [(1,), (2,), (3,)]
    assert [list(member) for member in team.select("lidar")] == [["lidar"], [], ["lidar"]]
    without = team.exclude("lidar")
    del team["lidar"]
    assert team == without and "lidar" not in team[2]


def test_a_change_that_fails_at_a_later_member_is_undone(team):
    team[2].lock_()
    before = team.clone()
    for change in [
        lambda: team.set("h", Unbounded(3)),
        lambda: team.update({"obs": {"h": Unbounded(3)}}),
        lambda: team.__delitem__("action"),
    ]:
        with pytest.raises(RuntimeError, match="locked"):
            change()
        assert team == before


def test_members_that_share_a_composite_can_be_given_different_entries():
    ragged, shared = torch.stack([Unbounded(1), Unbounded(2)]), scout()
    for team in Team(shared, shared), Team(Composite(obs=shared), Composite(obs=shared)):
        with pytest.raises(ms.SpecError, match="share one composite"):
            team["obs"]["h"] = ragged
        team["obs"]["same"] = Unbounded((2, 5))
        team["obs", "h"] = ragged
        assert team["obs", "h"] == ragged
        assert team["obs", "same"] == Unbounded((2, 5))


@pytest.mark.parametrize(
    "change",
    [
        lambda member: member.set("new", Unbounded()),
        lambda member: member["obs"].set("x", Bounded(5, 6, 2)),
        lambda member: member["obs"].update({"y": Unbounded()}),
        lambda member: member["obs"].__delitem__("x"),
        lambda member: setattr(member["obs"], "shape", (2,)),
    ],
)
def test_nothing_cached_outlives_a_change_of_a_member(team, change):
    league = Team(team, team.clone())
    assert league.is_in(league.rand()) and team.kinds == ((0, 2), (1,))
    copy = pickle.loads(pickle.dumps(team))
    for stack in team, copy:
        change(stack[2])
        assert stack.kinds == ((0,), (1,), (2,))
        assert stack[2].violations(stack.rand()[2]) == []
    assert league.kinds == ((0,), (1,))
    change(team[0])
    assert team.kinds == ((0, 2), (1,))


def test_changing_each_member_in_turn_plans_once(monkeypatch):
    team, plans, plan = Team(*(scout() for _ in range(20))), [], Team._make_plan
    monkeypatch.setattr(Team, "_make_plan", lambda self: plans.append(1) or plan(self))
    for i in range(20):
        team[i]["id"] = Discrete(i + 1)
    assert (len(team.kinds), len(plans)) == (20, 1)


def test_building_other_specs_outdates_no_plan(team):
    kinds = team.kinds
    built = Composite(
        {"agents": team, ("agents", "id"): torch.stack([Discrete(n) for n in (1, 2, 3)])}
    )
    assert built["agents"].kinds == ((0,), (1,), (2,))
    ms.consolidate_spec(built.clone().expand(2).select("agents"))
    assert team.kinds is kinds


def test_a_member_of_a_copy_can_be_changed_alone():
    shared = scout()
    team, one = Team(shared, shared, shared), Team(shared)
    for copy in team.clone(), team.expand(3), one.expand(3), team.cpu(), ms.consolidate_spec(team):
        copy[0]["obs"]["y"] = Unbounded()
        assert copy.kinds == ((0,), (1, 2))
    wide = team.expand(2, 3)
    wide[:, 0]["obs"]["y"] = Unbounded(2)
    assert wide.kinds == ((0,), (1, 2))
    assert shared == scout()


def test_violations_name_members_and_errors_count_the_rest():
    team = Team(*[scout()] * 8)
    x = team.zero()
    x[1]["obs", "x"] = torch.zeros(5)
    x[6]["lidar"] = torch.zeros(8).double()
    assert list(map(str, team.violations(x))) == [
        "member 1, key ('obs', 'x'): expected shape (2,), found (5,)",
        "member 6, key 'lidar': expected dtype float32, found float64",
    ]
    with pytest.raises(ms.SpecError, match=r"(?s)member 0, key 'action'.*\.\.\. and 5 more$"):
        team.assert_is_in(x.exclude("action"))
    assert "expected 8 members along dim 0" in str(*team.violations(x[:7]))


def test_data_may_be_dense_or_lazy_on_any_dim(team):
    steps = [team.rand() for _ in range(4)]
    for x in torch.stack(steps), lazy_stack(steps):
        assert team.is_in(x) and team.expand(4, 3).is_in(x)
        assert oracle.same(team, team.project(x), torch.stack(steps), lead=1)
    assert Team(scout(), scout()).is_in(scout().rand(2))
    assert scout().expand(2).is_in(Team(scout(), scout()).rand())


def test_members_of_a_kind_may_differ_in_a_dynamic_dim():
    team = Team(*[Composite(x=Bounded(0, 1, -1))] * 2)
    x = team.encode([{"x": []}, {"x": [0.5, 2.0]}])
    assert [v.index for v in team.violations(x)] == [(1,)]
    assert [part["x"].tolist() for part in team.to_numpy(team.project(x))] == [[], [0.5, 1]]


def test_no_dtype_is_promoted():
    team = Team(Composite(x=Unbounded(())), Composite(x=ms.UnboundedDiscreteTensorSpec(())))
    x = team.project(team.encode([{"x": 0.5}, {"x": 2**60 + 1}]))
    assert [part["x"].item() for part in team.to_numpy(x)] == [0.5, 2**60 + 1]


def test_encode_names_the_member(team):
    raw = team.to_numpy(team.rand())
    with pytest.raises(ms.SpecError, match="expected 3 members.*found a list of length 2"):
        team.encode(raw[:2])
    raw[2]["obs"]["x"] = [0.0] * 4
    with pytest.raises(ms.SpecError, match=r"member 2, key \('obs', 'x'\).*\(2,\), found \(4,\)"):
        team.encode(raw)
    raw[2] = {"sonar": 0}
    with pytest.raises(KeyError, match="member 2, key 'sonar': unknown; the keys are: 'obs'"):
        team.encode(raw)


def test_members_without_tensors_take_the_leading_dims_of_the_others():
    team = Team(Team(Composite()), Team(Composite(x=Unbounded())))
    assert team.encode(team.to_numpy(team.rand(5))).batch_size == (5, 2, 1)


def test_each_member_obeys_its_own_mask():
    team = Team(*(Composite(action=Discrete(n), x=Unbounded()) for n in (2, 3, 2)))
    masks = [[False, True], [False, False, True], [True, False]]
    mask = lazy_stack([TensorDict(action=torch.tensor(row)) for row in masks])
    assert team.rand(mask=mask)["action"].tolist() == [1, 2, 0]
    assert team.rand(9, mask=mask.expand(9, 3))["action"].tolist() == [[1, 2, 0]] * 9
    mask[2]["action"].fill_(False)
    with pytest.raises(ms.SpecError, match="member 2, key 'action'.*found a row with none"):
        team.rand(mask=mask)


@pytest.mark.parametrize("lead", [(), (2,), (3,), (2, 2)])
def test_a_mask_has_all_leading_dims_or_none(lead):
    leaves, team = Stack(Discrete(2), Discrete(2)), Team(*[Composite(a=Discrete(2))] * 2)
    mask = torch.tensor([[False, True], [False, True]])
    for legal in mask, mask.expand(*lead, 2, 2):
        assert leaves.rand(lead, mask=legal).all()
        for form in {"a": legal}, TensorDict(a=legal, batch_size=legal.shape[:-1]):
            assert team.rand(lead, mask=form)["a"].all()


def test_data_need_not_declare_the_stack_dim():
    spec = Composite(agents=Team(*(Composite(n={"a": Discrete(n)}) for n in (2, 3))))
    x = TensorDict({("agents", "n", "a"): torch.tensor([2, 2]), ("agents", "extra"): 0})
    assert [v.index for v in spec.violations(x)] == [(0,)]
    assert spec.project(x)["agents", "n", "a"].tolist() == [1, 2]
    x["agents", "n", "a"] = torch.tensor([0, 0, 0])
    assert "expected 2 members" in str(*spec.violations(x))


def test_encode_takes_an_array_of_objects(team):
    x = team.rand()
    assert oracle.same(team, team.encode(np.array(team.to_numpy(x), dtype=object)), x)


def test_draws_are_independent(team):
    x = team.rand(2000, generator=torch.Generator().manual_seed(0))
    columns = torch.stack([x[:, i]["obs", "x"][:, 0] for i in range(3)])
    assert (torch.corrcoef(columns) - torch.eye(3)).abs().max() < 0.1


MAKERS = {
    "zero": lambda team: team.zero(),
    "one": lambda team: team.one(),
    "rand": lambda team: team.rand(),
    "project": lambda team: team.project(team.rand()),
    "encode": lambda team: team.encode(team.to_numpy(team.rand())),
}


@pytest.mark.parametrize("shape", [(), (2,), (2, 2)])
@pytest.mark.parametrize("verb", MAKERS)
def test_a_write_to_one_agent_reaches_the_team_with_its_gradient(verb, shape):
    data = MAKERS[verb](Team(*[Composite(x=Unbounded(shape))] * 2))
    first, second = (member["x"] for member in data.unbind(0))
    weight, before = torch.ones(shape, requires_grad=True), second.clone()
    first.add_(1)
    first.copy_(weight * 2)
    data["x"].sum().backward()
    assert torch.equal(second, before) and (weight.grad == 2).all()


def test_project_passes_gradients():
    team, x = Team(*[Composite(x=Bounded(0, 1, ()))] * 2), torch.tensor([0.5, 2.0])
    team.project(TensorDict(x=x.requires_grad_(), batch_size=2))["x"].sum().backward()
    assert x.grad.tolist() == [1, 0]


def test_a_stack_first_used_in_inference_mode_still_trains(team):
    with torch.inference_mode():
        assert team.is_in(team.project(team.rand()))
    x = team.rand()
    leaf = x[0]["obs", "x"].requires_grad_()
    team.project(x)[0]["obs", "x"].sum().backward()
    assert leaf.grad.tolist() == [1, 1]


def test_repr_grows_with_kinds_not_agents():
    few, many = (repr(torch.stack([scout(), tank()] * n)) for n in (1, 500))
    assert len(many.splitlines()) == len(few.splitlines())
    assert len(many) < len(few) + 100
