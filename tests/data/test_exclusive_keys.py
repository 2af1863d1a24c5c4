"""No operation drops a key that only some agents have, and a write lands or raises."""

import pickle

import pytest
import torch
from tensordict import TensorDict, lazy_stack, pad
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer

import marlspec as ms
from tests.data.teams import assert_same, is_group, parent_of, rebuilt, team

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
INDEX = torch.tensor([[2, 0], [1, 1]])
REORDERINGS = {
    "flip": lambda x: x.flip(1),
    "flip two": lambda x: torch.flip(x, (0, 1)),
    "roll": lambda x: x.roll(1, 1),
    "roll two": lambda x: torch.roll(x, (1, -1), (0, 1)),
    "roll in place": lambda x: x.roll(1, 1, inplace=True),
    "gather": lambda x: x.gather(1, INDEX),
    "gather fewer rows": lambda x: torch.gather(x, dim=1, index=INDEX[:1]),
    "narrow": lambda x: x.narrow(1, -2, 2),
}


@pytest.fixture
def data():
    """Five agents in 2 envs over 3 steps."""
    root = parent_of(team(lead=(2, 3)))
    root.names = [None, "time"]
    return root


@pytest.fixture
def even(data):
    """The same, less the keys that all have in unlike forms."""
    return data.exclude(("agents", "seen"), ("agents", "action"), ("agents", "info", "path"))


@pytest.mark.parametrize("name", REORDERINGS)
@pytest.mark.parametrize("holder", ["stack", "parent"])
def test_a_reordering_keeps_every_key(data, name, holder):
    reorder = REORDERINGS[name]
    expected = lazy_stack([reorder(rebuilt(member)) for member in data["agents"].tensordicts], 2)
    found = reorder(data["agents"]) if holder == "stack" else reorder(data)["agents"]
    assert_same(found, expected)
    assert is_group(found)


def test_a_parent_rolls_its_flattened_batch(data):
    expected = lazy_stack([member.roll(1) for member in data["agents"].tensordicts], 2)
    assert_same(data.roll(1)["agents"], expected)


def test_dims_behind_the_agents_and_an_index_for_each_agent():
    stack, index = team(shape=(3,)), torch.randint(3, (5, 4))
    members = stack.tensordicts
    assert_same(stack.flip(-1), lazy_stack([member.flip(0) for member in members]))
    expected = lazy_stack([member.gather(0, own) for member, own in zip(members, index)])
    assert_same(stack.gather(-1, index), expected)


def test_flip_and_roll_move_whole_members(data):
    stack = data["agents"]
    members = [rebuilt(member) for member in stack.tensordicts]
    flipped, rolled = stack.flip(2), stack.roll(1, -1)
    stack.zero_()
    assert_same(flipped, lazy_stack(members[::-1], 2))
    assert_same(rolled, lazy_stack([members[-1], *members[:-1]], 2))
    assert_same(flipped.roll(1, 2, inplace=True), lazy_stack([members[0], *members[:0:-1]], 2))


def test_wrong_dims_are_refused(data):
    for wrong in lambda x: x.flip(3), lambda x: x.flip((1, -2)), lambda x: x.roll((1, 1), 0):
        with pytest.raises((IndexError, RuntimeError), match="dim|Dim"):
            wrong(data["agents"])


@pytest.mark.parametrize(
    "densify",
    [
        lambda d: d.contiguous(),
        lambda d: d.to_tensordict(),
        lambda d: d["agents"].mean(0),
        lambda d: d["agents"].max(0),
        lambda d: d["agents"].get("lidar", None),
        lambda d: pad(d["agents"], [0, 1]),
        lambda d: TensorDict(batch_size=[2, 3, 5]).update(d["agents"]).to_dict(),
        lambda d: d["agents"].gather(2, torch.zeros(2, 3, 1, dtype=torch.long)),
        lambda d: d["agents"].roll(1),
        lambda d: d["agents"][..., [1, 0]].contiguous(),
        lambda d: (d["agents"] * 2).contiguous(),
        lambda d: d["agents"].reshape(-1).contiguous(),
    ],
)
def test_what_cannot_keep_a_key_names_it_and_the_way_out(even, densify):
    with pytest.raises(ms.SpecError, match="'(ammo|lidar)' is exclusive to member.*ByKind"):
        densify(even)


@pytest.mark.parametrize(("key", "found"), [("seen", r"\(2,\) and .*\(3,\)"), ("action", "int64")])
def test_an_uneven_key_is_named_with_its_forms(data, key, found):
    with pytest.raises(ms.SpecError, match=f"'{key}' is uneven.*{found}.*ByKind"):
        data["agents", key]


def test_keys_lists_what_any_agent_has(data):
    assert {"lidar", ("arm", "grip"), ("info", "ammo")} <= set(data["agents"].keys(True, True))
    assert_same(data.select(*data.keys(True, True)), data)
    assert list(data["agents", "arm"][..., 0].keys()) == []
    with pytest.raises(RuntimeError, match="locked"):
        data["agents", "arm"]["new"] = torch.ones(2, 3, 5)


@pytest.mark.parametrize("sort", ["memmap", "consolidated"])
def test_torchrls_storages_give_every_key_back(data, sort, tmp_path):
    rows = data.reshape(-1)
    if sort == "memmap":
        storage = LazyMemmapStorage(12, scratch_dir=tmp_path)
    else:
        storage = LazyTensorStorage(12, consolidated=True)
    buffer = ReplayBuffer(storage=storage)
    buffer.extend(torch.zeros_like(rows))
    buffer.extend(rows)
    assert (buffer[torch.arange(6, 12)]["agents"] == rows["agents"]).all()


def test_a_write_to_consolidated_data_reaches_its_storage(data):
    packed = data.consolidate()
    packed["agents"][..., 1]["lidar"].fill_(7)
    assert (pickle.loads(pickle.dumps(packed))["agents"][..., 1]["lidar"] == 7).all()


@pytest.mark.parametrize(
    "part",
    [
        lambda d: d["agents"],
        lambda d: d[:, 1:]["agents"],
        lambda d: d.reshape(-1)["agents"],
        lambda d: d["agents"][..., 1:],
        lambda d: d["agents"].unbind(2) and d["agents"],
    ],
)
@pytest.mark.parametrize("key", ["reward", ("info", "deep", "fuel")])
def test_a_write_into_a_leaf_lands(data, part, key):
    member = data["agents"][..., 4]
    part(data)[key].fill_(7)
    assert data["agents"][key][-1, -1, -1] == member[key][-1, -1] == 7


def test_a_look_at_an_agent_leaves_nothing_behind(data):
    stack = data["agents"]
    reward, kinds = stack["reward"], stack.group.kinds
    stack[..., 0]["seen"].sum()
    assert stack["reward"] is reward and stack.group.kinds is kinds
    assert not stack._members.held


def test_what_is_set_in_each_agent_becomes_one_leaf(data):
    stack = data["agents"]
    kinds = stack.group.kinds
    for i, member in enumerate(stack.unbind(2)):
        member["value"] = torch.full((2, 3), i)
    stack["value"].add_(1)
    assert stack[..., 3]["value"].unique() == 4 and stack.group.kinds is kinds


def test_a_list_that_is_set_in_one_agent_stays_a_list():
    stack = team().set("units", ms.Ragged(torch.ones(5, 2), [1] * 5))
    stack[1]["units"] = torch.zeros(3, 2)
    assert stack["units"].lengths().tolist() == [1, 3, 1, 1, 1]


def test_a_write_in_place_has_its_gradient():
    stack, weight = team(lead=(4,)), torch.tensor(2.0, requires_grad=True)
    twin, expected = stack.copy(), stack[:, 0]["reward"].sum()
    stack[:, 0]["reward"].mul_(weight)
    twin["reward"].sum().backward()
    torch.testing.assert_close(weight.grad, expected)


def test_a_rollout_that_is_lazy_in_time_prints_and_drops_nothing():
    steps = lazy_stack([parent_of(team()) for _ in range(3)])
    assert "clock" in repr(steps)
    with pytest.raises(RuntimeError):
        steps.contiguous()
