import pytest
import torch
from hypothesis import given

from marlspec import BoundedTensorSpec as Box
from marlspec import (
    CompositeSpec,
    LazyStackedCompositeSpec,
    LazyStackedTensorSpec,
    MultiDiscreteTensorSpec,
    diff,
)
from marlspec import DiscreteTensorSpec as Index
from marlspec.storage.compare import EnvSide, diff_envs
from tests import strategies


def team(*counts):
    return LazyStackedCompositeSpec(*(CompositeSpec(action=Index(n)) for n in counts))


def test_another_order_of_keys_is_named_at_any_depth():
    a, b = (CompositeSpec(dict.fromkeys(names, Index(2))) for names in ("wxy", "wyx"))
    line = "order of keys 'x', 'y' != 'y', 'x'"
    assert a == b and diff(a, b) == [line]
    assert diff(CompositeSpec(seen=a), CompositeSpec(seen=b)) == [f"key 'seen': {line}"]
    other = CompositeSpec(z=Index(3))
    assert diff(*(LazyStackedCompositeSpec(other, x) for x in (a, b))) == [f"member 1: {line}"]


@pytest.mark.parametrize(
    ("a", "b", "line"),
    [
        (Box(0, 1, 2), Box(0, 2, 3), "shape (2,) != (3,); high 1.0 != 2.0"),
        (Box(0, 1), Box(0, 1, dtype=torch.int8), "dtype float32 != int8"),
        (Index(2), Index(2, device="meta"), "device cpu != meta"),
        (Box(0, 1, 50), Box(0, [1] * 48 + [2, 3]), "high 1.0 != 2.0 at [48] and 1 more"),
        (
            MultiDiscreteTensorSpec([2], (1, 1)),
            MultiDiscreteTensorSpec([[2]]),
            "nvec [2] != [2] in shape (1, 1)",
        ),
        (Index(2), CompositeSpec(), f"{Index(2)!r} != CompositeSpec(shape=())"),
        (CompositeSpec(shape=2), CompositeSpec(shape=3), "shape (2,) != (3,)"),
        (team(2, 3), team(2, 4), "member 1, key 'action': n 3 != 4"),
        (team(2, 3), team(2, 3, 3), "number of members 2 != 3"),
        (team(2, 3, 2), team(5, 3, 5), "members 0, 2, key 'action': n 2 != 5"),
        (
            torch.stack([team(2, 3), team(2, 4)]),
            torch.stack([team(2, 3), team(5, 4)]),
            "member (1, 0), key 'action': n 2 != 5",
        ),
    ],
)
def test_one_difference_is_one_line(a, b, line):
    assert diff(a, b) == [line]


def test_keys_that_one_side_lacks():
    a, b = CompositeSpec({("x", "old"): Index(2)}), CompositeSpec({("x", "new\n"): Index(2)})
    assert diff(a, b) == [
        f"key ('x', 'old'): only in the first: {Index(2)!r}",
        f"key ('x', 'new\\n'): only in the second: {Index(2)!r}",
    ]


def test_a_dense_spec_is_compared_member_by_member_with_a_stack():
    form, member = diff(Index(2, (2,)), LazyStackedTensorSpec(Index(2), Index(3)))
    assert form.endswith("!= LazyStackedTensorSpec(shape=(2,), stack_dim=0)")
    assert member == "member 1: n 2 != 3"


def test_lines_grow_with_kinds_not_agents():
    assert diff(team(*[2] * 1000), team(*[3] * 1000)) == [
        "members 0, 1, 2, 3, 4, 5, ... (1000 in all), key 'action': n 2 != 3"
    ]


def test_only_specs_are_compared():
    with pytest.raises(TypeError, match="expected two specs, found dict"):
        diff(Index(2), {})


@given(strategies.specs(), strategies.specs())
def test_there_are_lines_exactly_for_unequal_specs(a, b):
    assert diff(a, a.clone()) == []
    for other in (b, a.to(torch.float64), a.unsqueeze(0)):
        lines = diff(a, other)
        assert any("order of keys" not in line for line in lines) == (a != other)
        assert len(lines) == len(diff(other, a))
        assert all(line and not line.endswith(": ") and "\n" not in line for line in lines)


def env_side(spec, ids=None):
    specs = CompositeSpec({("input_spec", "full_action_spec", "team"): spec})
    return EnvSide(specs, ids and {"team": ids})


def dense(n, count):
    return CompositeSpec(action=Index(n)).expand(count)


@pytest.mark.parametrize(
    ("a", "b", "who"),
    [
        (env_side(team(2, 3), ["a", 7]), env_side(team(2, 4), ["a", 7]), "agent 7"),
        (env_side(team(2, 3)), env_side(team(2, 4), ["a", "b"]), "agent 'b'"),
        (env_side(team(2, 3), ["a", "b"]), env_side(team(2, 4), ["a", "c"]), "agent 'b'/'c'"),
        (env_side(dense(3, 2), ["a", "b"]), env_side(dense(4, 2)), "agents 'a', 'b'"),
        (env_side(team(2, 3)), env_side(team(2, 4)), "member 1"),
    ],
)
def test_the_agents_of_envs_are_named_by_id(a, b, who):
    key = ("input_spec", "full_action_spec", "team", "action")
    assert diff_envs(a, b) == [f"{who}, key {key}: n 3 != 4"]


def test_an_agent_that_one_env_lacks_is_named():
    (line,) = diff_envs(env_side(dense(2, 1), ["a"]), env_side(dense(2, 2), ["a", "b"]))
    assert line.endswith("number of members 1 != 2; only the second has the place of agent 'b'")


def test_ids_alone_make_no_difference():
    assert diff_envs(env_side(team(2), ["a"]), env_side(team(2), ["b"])) == []
