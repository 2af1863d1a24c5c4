"""`kinds=` of the adapters."""

import pytest

import marlspec as ms
from tests.adapters.pettingzoo.toys import Role, Together, box
from tests.cli.running import rows, run

IDS = ["red_0", "blue_0", "red_1", "big_0"]
KINDS = {"red": ["red_0", "red_1"], "blue": ["blue_0"], "big": ["big_0"]}


def team():
    return Together(Role(), Role(), Role(), Role(box(3)), ids=IDS)


@pytest.mark.parametrize("kinds", ["name", {k: v[::-1] for k, v in reversed(KINDS.items())}])
def test_kinds_come_in_the_order_of_their_first_agents(kinds):
    assert list(ms.from_pettingzoo(team, kinds=kinds).kinds.items()) == list(KINDS.items())
    assert ms.from_pettingzoo(team(), kinds=kinds, groups="kind").groups == KINDS
    assert ms.from_pettingzoo(team()).kinds is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kinds": {"all": IDS}}, "kind 'all'.*'big_0' unlike"),
        ({"kinds": {"red": IDS[:1]}}, "'blue_0'.* in none"),
        ({"kinds": {"red": ["nobody"]}}, "kind 'red': no agent 'nobody'"),
        ({"kinds": "name", "groups": "agent"}, "kind 'red': expected agents of one group"),
        ({"kinds": "names"}, "expected kinds of 'name' or a dict"),
    ],
)
def test_bad_kinds(arguments, message):
    with pytest.raises(ms.SpecError, match=message):
        ms.from_pettingzoo(team, **arguments)


def test_kinds_is_the_adapters_even_if_the_factory_has_such_a_parameter():
    def named(kinds=3):
        assert kinds == 3
        return team()

    assert ms.from_pettingzoo(named, kinds="name").kinds == KINDS


def test_gymnasium():
    env = ms.from_gymnasium("lbforaging:Foraging-8x8-2p-1f-v3", kinds="name")
    assert env.kinds == {"agent": ["agent_0", "agent_1"]}


def test_inspect_keeps_like_kinds_apart():
    kinds = {"x": ["agent_0"], "y": ["agent_1", "agent_2"]}
    table = rows(run("inspect", "mpe2.simple_spread_v4", "--arg", f"kinds={kinds}").stdout)
    assert [row[:2] for row in table[1:] if row[0]] == [["x", "agent_0"], ["y", "agent_1"]]


def test_vmas():
    env = ms.from_vmas("simple_speaker_listener", 2, kinds="name", groups="kind")
    assert env.kinds == env.groups == {"speaker": ["speaker_0"], "listener": ["listener_0"]}
