"""What keeps a lazy stack a group, and what becomes of it elsewhere in torch and tensordict."""

import copy
import io
import pickle

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack, set_printoptions
from torch.utils import _pytree
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from marlspec.data.group_stack import grouped
from tests.data.teams import assert_same, is_group, outcome, parent_of, rebuilt, team
from tests.strategies import DTYPES

ROWS, MASK = torch.tensor([1, 0, 1]), torch.tensor([[True, False, True], [False, True, True]])


@pytest.fixture(params=["stack", "parent"])
def holder(request):
    return request.param


@pytest.fixture(params=["bare", "cpu and named"])
def data(request, holder):
    """Five agents in 2 envs over 3 steps."""
    device = "cpu" if "cpu" in request.param else None
    root = parent_of(team(lead=(2, 3), device=device), device)
    if "named" in request.param:
        root.names = [None, "time"]
    return root if holder == "parent" else root["agents"]


def key(data, *names):
    return ("agents", *names) if "agents" in data.keys() else names


def group(data):
    return data.get("agents", data)


def ones(*size):
    return torch.ones(2, 3, 5, *size)


def inside(data, entries):
    return {"agents": entries} if "agents" in data.keys() else entries


def assigned(data, index, value):
    data[index] = value
    return data


OPERATIONS = {
    "get": lambda d: d[key(d, "reward")],
    "get nested": lambda d: d[key(d, "info", "deep", "fuel")],
    "get node": lambda d: d[key(d, "info")],
    "get uneven": lambda d: d.get(key(d, "seen"), as_list=True),
    "set": lambda d: d.set(key(d, "value"), ones(1)),
    "set nested": lambda d: d.set(key(d, "a", "b"), ones()),
    "set node": lambda d: d.set(key(d, "old"), d[key(d, "info")].clone()),
    "set dense node": lambda d: d.set(key(d, "a"), TensorDict(b=ones(), batch_size=(2, 3, 5))),
    "set_": lambda d: d.set_(key(d, "reward"), ones(1)),
    "update": lambda d: d.update(torch.zeros_like(d.select(key(d, "seen")))),
    "update dict": lambda d: d.update(inside(d, {"value": ones(1), "info": {"a": ones()}})),
    "update node": lambda d: d.update(inside(d, {"old": d[key(d, "info")].clone()})),
    "update in place": lambda d: d.update(torch.zeros_like(d), inplace=True),
    "del": lambda d: d.del_(key(d, "info", "ammo")),
    "pop": lambda d: d.pop(key(d, "reward")),
    "select": lambda d: d.select(key(d, "seen"), key(d, "info", "path")),
    "exclude": lambda d: d.exclude(key(d, "lidar"), key(d, "info", "path")),
    "in": lambda d: [key(d, "info", name) in d for name in ("path", "other")],
    "clone": lambda d: d.clone(),
    "clone group": lambda d: d.exclude("clock").clone(),
    "copy": lambda d: d.copy(),
    "to device": lambda d: d.to("cpu"),
    "to dtype": lambda d: d.to(torch.float64),
    "detach": lambda d: d.detach(),
    "names": lambda d: d.refine_names("env", "time", ...),
    "rename": lambda d: d.rename("a", "b", *[None] * (d.ndim - 2)),
    "index": lambda d: [d[0], d[:, 1:], d[ROWS], d[MASK], d[1, ROWS], d[None], d[:, -1]],
    "assign": lambda d: assigned(d, 0, d[1]),
    "assign rows": lambda d: assigned(d, (slice(None), ROWS[:2]), torch.zeros_like(d[:, :2])),
    "assign mask": lambda d: assigned(d, MASK, torch.zeros_like(d[MASK])),
    "permute": lambda d: [d.permute(1, 0, *range(2, d.ndim)), d.transpose(0, 1)],
    "expand": lambda d: d.expand(4, *d.shape),
    "squeeze": lambda d: [d.unsqueeze(1), d[:1].squeeze(0)],
    "unbind": lambda d: [*d.unbind(0), *d.unbind(1)],
    "split": lambda d: [*d.split(2, 1), *d.split([1, 1], 0), *d.chunk(2, 1)],
    "cat": lambda d: [torch.cat([d, d], 0), torch.cat([d, d[:, :1]], 1)],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_it_stays_a_group_and_gives_what_the_plain_class_does(data, name):
    plain = rebuilt(data)
    result = OPERATIONS[name](data)
    for made in [data, *(result if isinstance(result, list) else [result])]:
        assert is_group(made) or not isinstance(made, TensorDict | LazyStackedTensorDict)
    assert_same([result, data], [OPERATIONS[name](plain), plain])


@pytest.mark.parametrize(
    "flatten",
    [
        lambda d: d.reshape(-1, *d.shape[2:]),
        lambda d: d.flatten(0, 1),
        lambda d: d.reshape(3, 2, *d.shape[2:]).reshape(6, *d.shape[2:]),
        lambda d: d.flatten(0, 1).unflatten(0, (3, 2)).flatten(0, 1),
    ],
    ids=["reshape", "flatten", "twice", "unflatten"],
)
def test_a_reshape_keeps_each_member_in_one_piece(data, flatten):
    expected = [member.reshape(6) for member in rebuilt(group(data)).tensordicts]
    flat = flatten(data)
    assert is_group(flat) and is_group(data)
    assert_same(group(flat).tensordicts, expected)
    group(data).tensordicts  # noqa: B018
    assert_same(group(flatten(data)).tensordicts, expected)


def test_a_reshape_of_no_rows_keeps_uneven_and_exclusive_keys(data):
    flat = group(data[:0].flatten(0, 1))
    assert is_group(flat) and flat.shape == (0, 5)
    assert flat.tensordicts[1]["lidar"].shape == (0, 2)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64, torch.float8_e5m2], ids=str)
def test_rows_of_every_dtype(dtype):
    values = torch.arange(15).view(3, 5).to(dtype)
    data = team(lead=(3,)).set("x", values).set("none", values[..., None][..., :0])
    for rows in (ROWS, ROWS.int(), -ROWS, ROWS[:0]):
        assert_same(data[rows], rebuilt(data)[rows])
    with pytest.raises(IndexError):
        data[ROWS + 2]


def test_like_members_expand_as_a_group():
    data = team((0, 0))
    wide = data.expand(3, 2)
    assert is_group(wide) and torch.equal(wide["seen"], data["seen"].expand(3, 2, 2))


def test_it_moves_to_another_device_as_a_group(data):
    moved = data.to("meta")
    assert is_group(moved) and is_group(data)
    assert moved[key(data, "info", "speed")].is_meta
    assert group(moved).tensordicts[1]["arm"].device == torch.device("meta")


def test_teams_that_are_sorted_into_other_kinds_are_paired_by_member():
    data, other = team(lead=(2,)), team(lead=(2,))
    finer = other.clone()
    finer.group.split_kinds([0, 1, 2, 3, 1])
    joined = torch.cat([data, finer])
    assert_same(joined, torch.cat([rebuilt(data), rebuilt(other)]))
    data[:] = finer
    assert is_group(joined) and is_group(data) and is_group(finer)
    assert_same(data, other)
    assert_same(data - finer, torch.zeros_like(other))


@pytest.mark.parametrize("holder", ["parent"])
@pytest.mark.parametrize("ndim", [1, 2])
def test_a_storage_keeps_it_as_a_group(data, ndim):
    rows = data.reshape(-1) if ndim == 1 else data
    storage, count = LazyTensorStorage(4 * data.numel(), ndim=ndim), len(rows)
    storage.set(range(count), torch.zeros_like(rows))
    storage.set(torch.arange(count, 2 * count), rows)
    stored = storage.get(torch.arange(count, 2 * count))
    assert is_group(stored) and is_group(rows)
    assert (stored == rows).all()


@pytest.mark.parametrize("holder", ["parent"])
def test_a_replay_buffer_gives_its_rows_back_as_a_group(data):
    rows = data.reshape(-1).set("clock", torch.arange(6))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(8), batch_size=16)
    buffer.extend(rows)
    buffer.extend(rows)
    buffer.add(rows[0])
    sample = buffer.sample()
    assert is_group(sample) and is_group(rows)
    assert (sample["agents"] == rows["agents"][sample["clock"]]).all()


@pytest.mark.parametrize("first", ["neither", "group", "node", "twin"])
def test_a_nested_node_shares_its_state(first):
    data = team()
    stacks = {"group": data, "node": data["info"], "twin": data.exclude("seen")}
    holder = team().set("info", data["info"])
    if first in stacks:
        stacks[first].unbind(0)
    stacks["node"]["a"] = torch.arange(5)
    data["info", "b"] = torch.arange(5) + 1
    del stacks["twin"]["info", "speed"]
    for info in (data["info"], stacks["node"], stacks["twin"]["info"], holder["info"]):
        assert (info[4]["a"], info[4]["b"]) == (4, 5) and "speed" not in info


UNUSUAL = {
    "update through a tensor": lambda d: d.update({("reward", "x"): ones()}),
    "set_ of a missing key": lambda d: d.set_("new", torch.ones(7)),
    "set_ of an exclusive key": lambda d: d.set_("lidar", torch.ones(7)),
    "write to expanded": lambda d: d[:1].expand(2, 3, 5).update(d.clone(), inplace=True),
    "mask beside rows": lambda d: d.rename("a", "b", None)[MASK[:, 1], ROWS],
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_calls_end_as_in_the_plain_class(name):
    data = team(lead=(2, 3))
    plain = rebuilt(data)
    found, expected = outcome(UNUSUAL[name], data), outcome(UNUSUAL[name], plain)
    if isinstance(expected, type):
        assert issubclass(found, Exception)
    else:
        assert_same(found, expected)
    assert_same(data, plain)


def test_it_cannot_hold_itself():
    for write in (lambda d: d.set("me", d), lambda d: d.update({"me": d})):
        with pytest.raises(ValueError, match="me"):
            write(team())


def test_locks_reach_members_and_nodes_taken_earlier(data):
    info = data[key(data, "info")]
    data.lock_()
    for locked in (info, group(data), group(data).tensordicts[0]):
        with pytest.raises(RuntimeError, match="locked"):
            locked["new"] = torch.zeros(locked.shape)
    data.unlock_()
    info["new"] = ones()
    assert key(data, "info", "new") in data


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("size", [(), (2,)])
def test_members_keep_their_gradient_in_whatever_mode_they_are_made(mode, size):
    weight = torch.ones(5, *size, requires_grad=True)
    data = team().set("value", weight * 2)
    with mode():
        members = data.unbind(0)
    sum(i * member["value"].sum() for i, member in enumerate(members)).backward()
    assert weight.grad.reshape(5, -1)[:, 0].tolist() == [0, 2, 4, 6, 8]


class WithoutMarlspec(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("marlspec")
        return super().find_class(module, name)


@pytest.mark.parametrize("has_members", [False, True])
def test_it_pickles_as_the_plain_class_at_about_the_size_of_its_tensors(has_members):
    data = team((0, 1, 2, 1) * 64).select()
    data["camera"] = torch.rand(256, 2048)
    if has_members:
        data.unbind(0)
    pickled = pickle.dumps(parent_of(data))
    assert len(pickled) < 1.2 * 256 * 2048 * 4
    loaded = WithoutMarlspec(io.BytesIO(pickled)).load()["agents"]
    assert type(loaded) is LazyStackedTensorDict
    assert torch.equal(loaded["camera"], data["camera"])


def test_a_default_torch_load_needs_no_marlspec(data):
    torch.save(data, file := io.BytesIO())
    assert b"marlspec" not in file.getvalue()
    file.seek(0)
    assert_same(torch.load(file), data)


def test_a_deep_copy_is_apart(data):
    before, copied = rebuilt(data), copy.deepcopy(data)
    assert is_group(data) and is_group(copied)
    assert_same(copied, before)
    copied.zero_()
    assert_same(data, before)


@pytest.mark.parametrize("name", ["memmap", "memmap_", "save"])
def test_memmap_files_load_again(tmp_path, holder, name):
    data = team(lead=(2,)) if holder == "stack" else parent_of(team(lead=(2,)))
    before = rebuilt(data)
    assert (getattr(data, name)(tmp_path) == before).all()
    names_ours = any("marlspec" in file.read_text() for file in tmp_path.rglob("*.json"))
    assert names_ours == (name == "memmap_")
    assert (TensorDict.load_memmap(tmp_path) == before).all()
    assert data.is_memmap() == data.is_locked == (name == "memmap_")


def test_consolidate(data):
    before, packed = rebuilt(data), data.consolidate()
    assert packed.is_consolidated() and (packed == before).all()
    assert (WithoutMarlspec(io.BytesIO(pickle.dumps(packed))).load() == before).all()


def test_share_memory(data):
    before = rebuilt(data)
    assert data.share_memory_().is_shared() and (data == before).all()
    assert all(x.is_shared() for td in group(data).tensordicts for x in td.values(True, True))


def test_pytrees(holder):
    data = team((0, 0), (2,)) if holder == "stack" else parent_of(team((0, 0), (2,)))
    plain = rebuilt(data)
    assert_same(*(_pytree.tree_map(torch.neg, td) for td in (data, plain)))


@pytest.mark.parametrize("dim", [0, 1])
def test_vmap(dim):
    def scaled(td):
        return td.set("scaled", td["reward"] * 2 + td["info", "deep", "fuel"])

    data = team((0, 0, 0), (2,))
    plain = rebuilt(data)
    assert_same(*(torch.vmap(scaled, dim)(td) for td in (data, plain)))


def test_steps_stack_in_time(holder):
    steps = [team() if holder == "stack" else parent_of(team()) for _ in range(3)]
    plain = [rebuilt(step) for step in steps]
    assert_same(lazy_stack(steps), lazy_stack(plain))
    assert_same(torch.stack(steps), torch.stack(plain))


def test_it_prints_by_kind():
    scout = TensorDict(x=torch.zeros(5, 2), radio={"on": torch.zeros(5).bool()}, batch_size=[5])
    tank = TensorDict(x=torch.zeros(5, 3), batch_size=[5])
    stack = grouped(lazy_stack([scout, tank, scout], 1))
    assert repr(stack).splitlines() == [
        "LazyStackedTensorDict(batch_size=[5,3], stack_dim=1, fields={",
        "    members 0, 2: {radio: {on: bool[]}, x: f32[2]},",
        "    member 1: {x: f32[3]}})",
    ]


@pytest.mark.parametrize("compact", [False, True])
def test_a_parent_prints_too(data, compact):
    with set_printoptions(compact=compact):
        text = str(data)
    assert is_group(data)
    assert "lidar" in text and "reward" in text
