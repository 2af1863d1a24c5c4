"""A stack holds a spec for each kind until someone asks for its members."""

import pickle

import pytest
import torch

import marlspec as ms
from marlspec import BoundedTensorSpec as Bounded
from marlspec import CompositeSpec as Composite
from marlspec import DiscreteTensorSpec as Discrete
from marlspec import LazyStackedCompositeSpec as Team
from marlspec.specs import interface
from marlspec.specs.leaves.base import Leaf


def agent(size):
    return Composite(obs={"x": Bounded(0, 1, size)}, action=Discrete(3))


def team_of(count):
    """Two kinds in turn, without members."""
    return Team(*(agent(2 + i % 2) for i in range(count))).clone()


def thirds(count):
    """A team of three kinds in turn, with other keys than `team_of`."""
    return Team(*(Composite(obs={"y": Discrete(2 + i % 3)}) for i in range(count))).clone()


def dense(count):
    return Composite(obs={"z": Bounded(0, 1, 2)}, flag=Discrete(2)).expand(count)


def uneven(count):
    """A dense composite whose bounds differ by position, in three ways."""
    high = 1.0 + torch.arange(count) % 3
    return Composite(reach=Bounded(0, high[:, None], (count, 2)), shape=count)


def grouped(spec):
    return Composite(agents=spec)


OPERATIONS = {
    "clone": lambda team, other, n: team.clone(),
    "equal": lambda team, other, n: team == team.clone(),
    "select": lambda team, other, n: team.select(("obs", "x")),
    "exclude": lambda team, other, n: team.exclude("action"),
    "expand": lambda team, other, n: team.expand(5, n),
    "expand one member": lambda team, other, n: Team(agent(2)).expand(n),
    "take a member": lambda team, other, n: interface.take(team, 0, n - 1),
    "take a row": lambda team, other, n: interface.take(team.expand(5, n), 0, 1),
    "map_parts": lambda team, other, n: interface.map_parts(team, lambda kind: kind.empty()),
    "merge other kinds": lambda team, other, n: interface.merged([grouped(team), grouped(other)]),
    "merge dense into lazy": lambda team, other, n: interface.merged([team, dense(n)]),
    "merge lazy into dense": lambda team, other, n: interface.merged([dense(n), team]),
    "merge nested": lambda team, other, n: interface.merged([grouped(dense(n)), grouped(team)]),
    "set": lambda team, other, n: team.set(("obs", "reach"), uneven(n)["reach"]),
    "set ragged": lambda team, other, n: team.set("y", other["obs", "y"]),
    "update": lambda team, other, n: team.update(other),
    "update dense": lambda team, other, n: dense(n).update(team),
    "delete": lambda team, other, n: team.__delitem__("action"),
    "lock": lambda team, other, n: team.lock_(recurse=True),
    "layout": lambda team, other, n: interface.layout_of(team),
    "as_stack": lambda team, other, n: interface.as_stack(dense(n), 0),
    "as_stack uneven": lambda team, other, n: interface.as_stack(uneven(n), 0),
    "as_stack lazy": lambda team, other, n: interface.as_stack(team, 0),
    "stack_of_kinds": lambda team, other, n: interface.stack_of_kinds(
        [agent(2), agent(3)], team.kinds, 0
    ),
    "json": lambda team, other, n: ms.from_json(team.to_json()),
}


@pytest.fixture
def work(monkeypatch):
    """Gets an item for each spec that is copied, and each composite that is compared."""
    calls = []

    def count(cls, name):
        method = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *a, **k: calls.append(name) or method(*a, **k))

    count(Composite, "_like")
    count(Composite, "_signature")
    count(Leaf, "_with")
    return calls


@pytest.mark.parametrize("name", OPERATIONS)
def test_work_does_not_grow_with_the_members(name, work):
    def cost(count):
        team, other = team_of(count), thirds(count)
        work.clear()
        OPERATIONS[name](team, other, count)
        Composite().set("unrelated", Discrete(2))
        assert team.kinds and other.kinds
        return len(work)

    assert cost(120) == cost(12) > 0


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "layout"])
def test_results_are_those_of_a_stack_with_members(name):
    def outcome(with_members):
        team, other = team_of(12), thirds(12)
        if with_members:
            team, other = Team(*team), Team(*other)
        return OPERATIONS[name](team, other, 12), list(team), list(other)

    assert outcome(False) == outcome(True)


@pytest.mark.parametrize(
    "spec",
    [
        uneven(6),
        uneven(6).expand(2, 6),
        Composite(n=ms.MultiDiscreteTensorSpec([[2, 3], [4, 5], [2, 3]]), shape=3),
        Composite(reach=uneven(6)["reach"], team=team_of(6), shape=6),
        Team(uneven(6), dense(6), uneven(6), dim=1),
    ],
)
def test_as_stack_splits_where_positions_differ(spec):
    for dim in range(spec.ndim):
        assert interface.as_stack(spec, dim) == Team(*spec.clone().unbind(dim), dim=dim)


def test_an_edit_through_a_member_holds_for_that_member_alone():
    team = team_of(4)
    copy = team.clone()
    assert team[2] is team[2]
    team[2]["obs", "extra"] = Discrete(2)
    assert team.kinds == ((0,), (1, 3), (2,))
    assert copy == team_of(4)


def test_an_edit_through_a_nested_stack_reaches_the_members():
    team = team_of(4)
    team["obs"][1]["extra"] = Discrete(2)
    assert [("obs", "extra") in member for member in team] == [False, True, False, False]


def test_members_hold_the_composites_of_a_stack_that_is_set():
    team, given = team_of(6), thirds(6)
    team["more"] = given
    assert team[4]["more"] is given[4]


def test_members_that_are_made_later_keep_their_locks():
    shallow, deep = team_of(4).lock_(), team_of(4).lock_(recurse=True)
    assert (shallow[2].locked, shallow[2]["obs"].locked) == (True, False)
    assert (deep[2].locked, deep[2]["obs"].locked) == (True, True)
    assert not deep.clone()[2].locked


def test_a_refused_change_undoes_the_split_of_kinds():
    team = Team(agent(2), Composite(obs=Discrete(2)), agent(2)).clone()
    before = team.clone()
    with pytest.raises(ms.SpecError, match="member 1, key 'obs'"):
        team["obs", "reach"] = uneven(3)["reach"]
    assert list(team) == list(before)


def test_equal_members_keep_their_own_order_of_keys():
    a, b = Discrete(2), Discrete(3)
    team = Team(Composite(a=a, b=b), Composite(b=b, a=a)).clone()
    team["c"] = a.expand(2)
    assert team.kinds == ((0, 1),)
    assert [list(member) for member in team.clone()] == [["a", "b", "c"], ["b", "a", "c"]]


def test_a_stack_without_members_pickles():
    loaded = pickle.loads(pickle.dumps(team_of(4)))
    assert list(loaded) == list(team_of(4))
    assert loaded[0] is not loaded[2]
