"""Groups in a save, and the plain lazy stacks that become one."""

import re

import pytest
import torch
from safetensors.torch import load_file
from tensordict import TensorDict, lazy_stack

from marlspec import SpecError, load, save
from marlspec.storage import limits
from tests.data.teams import is_group, parent_of, rebuilt, team
from tests.storage.test_saves import FILE, assert_round_trip, rewrite


def layout_in(folder):
    return load_file(folder / FILE)["layout.json"].numpy().tobytes().decode()


def with_kinds(folder, numbers):
    """Puts members of these kinds in place of the two that were saved."""
    new = torch.tensor(numbers, dtype=torch.int32)
    rewrite(folder, '"batch_size":[2]', f'"batch_size":[{len(numbers)}]', int32=new)


@pytest.mark.parametrize("state", ["group", "members", "plain"])
@pytest.mark.parametrize(("shape", "dim"), [((), 0), ((2,), 0), ((2,), 1)])
def test_a_team_loads_as_a_group_and_stays_as_it_is(tmp_path, state, shape, dim):
    data = parent_of(team(lead=(3,), shape=shape, dim=dim, device="cpu"))
    data.refine_names("time", ...)
    if state == "members":
        data["agents"].unbind(dim + 1)
    data = rebuilt(data) if state == "plain" else data
    loaded = assert_round_trip(tmp_path, data)
    assert is_group(loaded) and is_group(data) == (state != "plain")
    assert loaded["agents"].group.kinds.members == ((0, 2), (1, 4), (3,))


def test_views_of_a_group_are_saved_as_their_values(tmp_path):
    data = team(lead=(3, 2))
    for view in (data.permute(2, 1, 0), data[::2], data[:0], data.expand(2, 3, 2, 5)):
        assert is_group(assert_round_trip(tmp_path, view))


def test_members_that_differ_in_anything_that_is_kept_are_of_other_kinds(tmp_path):
    def member(order="ab", dtype=torch.float32, name=None, inner=(2,), device=None):
        entries = {"a": torch.rand(2).to(dtype), "b": TensorDict(batch_size=inner, device=device)}
        return TensorDict({key: entries[key] for key in order}, [2], names=[name])

    changes = [{"order": "ba"}, {"dtype": int}, {"inner": (2, 3)}, {"device": "cpu"}]
    data = lazy_stack([member(), *(member(**c) for c in changes), member()], stack_dim_name="agent")
    kinds = assert_round_trip(tmp_path, data).group.kinds
    assert kinds.members == ((0, 5), *((i,) for i in range(1, 5)))
    assert not is_group(assert_round_trip(tmp_path, lazy_stack([member(), member(name="t")])))


def test_texts_and_stacks_inside_members_are_kept(tmp_path):
    data = team(lead=(2,))
    data[:, 1]["say"] = "hello"
    data[:, 3]["crew"] = team(lead=(2,))
    assert is_group(assert_round_trip(tmp_path, data))
    assert_round_trip(tmp_path, lazy_stack([team(), team(order=(1, 1, 0, 0, 2))]))


@pytest.mark.parametrize("mmap", [False, True])
def test_a_write_lands_in_a_loaded_group(tmp_path, mmap):
    save(tmp_path, parent_of(team(lead=(3,))))
    data = load(tmp_path, mmap=mmap)[0]
    data[:2]["agents", "info", "speed"].fill_(7)
    assert (data["agents"][:, 3]["info", "speed"] == 7).tolist() == [True, True, False]


def test_teams_inside_a_stack_in_time_load_as_groups(tmp_path):
    steps = [parent_of(team()) for _ in range(3)]
    loaded = assert_round_trip(tmp_path, lazy_stack(steps))
    assert all(map(is_group, [*steps, *loaded.tensordicts]))


def test_loaded_members_do_not_overlap(tmp_path):
    member = TensorDict(x=torch.ones(2))
    loaded = assert_round_trip(tmp_path, lazy_stack([member, member]))
    loaded[0]["x"].zero_()
    assert loaded["x"].tolist() == [[0, 0], [1, 1]]


def test_the_layout_does_not_grow_with_the_members(tmp_path):
    sizes = []
    for count in (1, 250):
        save(tmp_path, many(count))
        sizes.append(len(layout_in(tmp_path)))
    assert sizes[1] - sizes[0] == 3 * len("00")  # In the batch size and in two shapes.


def many(count):
    return lazy_stack([TensorDict(x=torch.zeros(1)), TensorDict(y=torch.zeros(0))] * count)


def test_a_refusal_names_the_first_member_of_the_kind(tmp_path):
    data = team().exclude("reward", "seen", "info", "action").to("meta")
    with pytest.raises(SpecError, match="member 1, key 'lidar': can't save .* meta tensor"):
        save(tmp_path, data)
    assert is_group(data)


def test_the_limits_on_dims_and_depth_are_those_of_a_member(tmp_path):
    def nested(depth):
        return lazy_stack([TensorDict({("a",) * depth: torch.ones([1] * limits.DIMS)})] * 2)

    assert_round_trip(tmp_path, nested(limits.DEPTH - 1))
    with pytest.raises(SpecError, match="member 0, .* nested deeper"):
        save(tmp_path, nested(limits.DEPTH))


def test_loading_makes_no_entries_for_each_member(tmp_path):
    save(tmp_path, many(1).update({str(i): torch.zeros(2, 0) for i in range(50)}))
    rewrite(tmp_path, '"shape":[2,0]', '"shape":[100000,0]')
    rewrite(tmp_path, '"shape":[1,0]', '"shape":[99999,0]')
    with_kinds(tmp_path, [0] + [1] * 99_999)
    data = load(tmp_path)[0]
    assert data._members is None and data["49"].shape == (100_000, 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"batch_size":[2]', f'"batch_size":[{10**9}]', "kinds: the file has too few int32"),
        ('"batch_size":[2]', '"batch_size":[0]', "dim: batch size (0,) has no agents along dim 0"),
        ('"batch_size":[2]', '"batch_size":[-1]', "shared.batch_size[0]: expected an integer"),
        ('"batch_size":[2]', '"batch_size":[1]', "kinds: expected members of each of the 2 kinds"),
        ('"dim":0', '"dim":1', "dim: batch size (2,) has no agents along dim 1"),
        ("[1,1]", "[1,2]", "kinds[0].entries.x: the file has too few float32 elements"),
        ("[1,0]", "[2,0]", "kinds[1]: batch dimension mismatch"),
        ('"tensordict"', '"tensor"', "shared.type: expected one of tensordict"),
        ('["x"]', '[["x"]]', "kinds[0].order[0]: expected a string"),
        (
            '"entries":{}',
            '"entries":{"y":{"type":"tensor","dtype":"float32","shape":[2,0]}}',
            'kinds[1].entries: the key "y" is shared too',
        ),
    ],
)
def test_errors_give_the_place_and_the_cause(tmp_path, old, new, message):
    save(tmp_path, many(1))
    rewrite(tmp_path, old, new)
    with pytest.raises(SpecError, match=re.escape(f"layout.json: {message}")):
        load(tmp_path)


@pytest.mark.parametrize("numbers", [[0, 0], [0, -1], [0, 2], [0, 1, 2**31 - 1]])
def test_each_member_is_of_a_known_kind_and_each_kind_has_one(tmp_path, numbers):
    save(tmp_path, many(1))
    with_kinds(tmp_path, numbers)
    with pytest.raises(SpecError, match="kinds: expected members of each of the 2 kinds"):
        load(tmp_path)
