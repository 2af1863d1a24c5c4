"""Operations that tensordict does on the shared keys only, beside a loop over the members."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack

import marlspec as ms
from tests.data.teams import assert_same, in_blocks, parent_of, peek, rebuilt, team

pytestmark = pytest.mark.filterwarnings("error")
INDEX = torch.tensor([[2, 0], [1, 1]])
REORDERINGS = {
    "flip": lambda x: x.flip(1),
    "flip two": lambda x: torch.flip(x, (0, 1)),
    "roll": lambda x: x.roll(1, 1),
    "roll two": lambda x: torch.roll(x, (1, -1), (0, 1)),
    "roll in place": lambda x: x.roll(1, 1, inplace=True),
    "gather": lambda x: x.gather(1, INDEX),
    "gather fewer rows": lambda x: torch.gather(x, dim=1, index=INDEX[:1]),
}


@pytest.fixture(params=["blocks", "members"])
def data(request):
    """Five agents in 2 envs over 3 steps."""
    root = parent_of(team(lead=(2, 3)))
    root.names = [None, "time"]
    if request.param == "members":
        root["agents"].unbind(2)
    return root


@pytest.mark.parametrize("name", REORDERINGS)
@pytest.mark.parametrize("holder", ["stack", "parent"])
def test_a_reordering_keeps_every_key(data, name, holder):
    reorder, was_in_blocks = REORDERINGS[name], in_blocks(data)
    expected = lazy_stack([reorder(rebuilt(member)) for member in peek(data["agents"])], 2)
    found = reorder(data["agents"]) if holder == "stack" else reorder(data)["agents"]
    assert_same(found, expected)
    assert in_blocks(found) == in_blocks(data) == was_in_blocks


def test_a_parent_rolls_its_flattened_batch(data):
    expected = lazy_stack([member.roll(1) for member in peek(data["agents"])], 2)
    assert_same(data.roll(1)["agents"], expected)


def test_dims_behind_the_agents_and_an_index_for_each_agent():
    stack, index = team(shape=(3,)), torch.randint(3, (5, 4))
    members = peek(stack)
    assert_same(stack.flip(-1), lazy_stack([member.flip(0) for member in members]))
    expected = lazy_stack([member.gather(0, own) for member, own in zip(members, index)])
    assert_same(stack.gather(-1, index), expected)


def test_flip_and_roll_move_whole_members(data):
    stack = data["agents"]
    members = [rebuilt(member) for member in peek(stack)]
    flipped, rolled = stack.flip(2), stack.roll(1, -1)
    stack.zero_()
    assert_same(flipped, lazy_stack(members[::-1], 2))
    assert_same(rolled, lazy_stack([members[-1], *members[:-1]], 2))
    with pytest.raises(RuntimeError, match="unlike keys in place"):
        stack.roll(1, 2, inplace=True)


def test_wrong_dims_are_refused(data):
    for wrong in lambda x: x.flip(3), lambda x: x.flip((1, -2)), lambda x: x.roll((1, 1), 0):
        with pytest.raises((IndexError, RuntimeError), match="dim|Dim"):
            wrong(data["agents"])


@pytest.mark.parametrize(
    "densify",
    [
        lambda d: d.contiguous(),
        lambda d: d.to_tensordict(),
        lambda d: d["agents"].to_tensordict(),
        lambda d: d["agents"].gather(2, torch.zeros(2, 3, 1, dtype=torch.long)),
        lambda d: d["agents"].roll(1),
    ],
)
def test_what_drops_a_key_warns_once_at_the_callers_line(data, densify):
    data = data.exclude(("agents", "seen"), ("agents", "action"), ("agents", "info", "path"))
    keys = r"keys \('info', 'ammo'\), 'lidar', 'arm', .* ByKind"
    with pytest.warns(UserWarning, match=keys) as caught:
        result = densify(data)
    assert [warning.filename for warning in caught] == [__file__]
    assert type(result) is TensorDict
    assert "lidar" in peek(data["agents"])[1].keys()
    densify(data.exclude(("agents", "lidar"), ("agents", "arm"), ("agents", "info", "ammo")))


def test_a_rollout_that_is_lazy_in_time():
    env = ms.from_pettingzoo("tests.cli.toy_envs:Team", width=2)
    data = env.rollout(3, return_contiguous=False)
    assert_same(list(data.flip(0).unbind(0)), list(data.unbind(0))[::-1])
    with pytest.warns(UserWarning, match=r"\[b\]track"):
        data.contiguous()
