"""Lazy stacks that are saved as a block per kind."""

import re

import pytest
import torch
from safetensors.torch import load_file
from tensordict import TensorDict, lazy_stack

from marlspec import SpecError, load, save
from marlspec.storage import limits
from tests.data.teams import in_blocks, parent_of, rebuilt, team
from tests.storage.test_saves import FILE, assert_round_trip, rewrite


def layout_in(folder):
    return load_file(folder / FILE)["layout.json"].numpy().tobytes().decode()


def with_members(folder, count, numbers):
    """Puts members of these kinds in place of the `count` that were saved."""
    new = torch.tensor(numbers, dtype=torch.int32)
    rewrite(folder, f'"members":{count}', f'"members":{len(numbers)}', int32=new)


@pytest.mark.parametrize("state", ["blocks", "members", "plain"])
@pytest.mark.parametrize(("shape", "dim"), [((), 0), ((2,), 0), ((2,), 1)])
def test_a_team_loads_in_blocks_and_stays_as_it_is(tmp_path, state, shape, dim):
    data = parent_of(team(lead=(3,), shape=shape, dim=dim, device="cpu"))
    data.refine_names("time", ...)
    if state == "members":
        data["agents"].unbind(dim + 1)
    data = rebuilt(data) if state == "plain" else data
    loaded = assert_round_trip(tmp_path, data)
    assert in_blocks(loaded) and in_blocks(data) == (state == "blocks")
    assert loaded["agents"].kinds.members == ((0, 2), (1, 4), (3,))


def test_views_of_blocks_are_saved_as_their_values(tmp_path):
    data = team(lead=(3, 2))
    for view in (data.permute(2, 1, 0), data[::2], data[:0], data.expand(2, 3, 2, 5)):
        assert in_blocks(assert_round_trip(tmp_path, view))


def test_members_that_differ_in_anything_that_is_kept_are_of_other_kinds(tmp_path):
    def member(order="ab", dtype=torch.float32, name=None, inner=(2,), device=None):
        entries = {"a": torch.rand(2).to(dtype), "b": TensorDict(batch_size=inner, device=device)}
        return TensorDict({key: entries[key] for key in order}, [2], names=[name])

    changes = [{"order": "ba"}, {"dtype": int}, {"name": "t"}, {"inner": (2, 3)}, {"device": "cpu"}]
    data = lazy_stack([member(), *(member(**c) for c in changes), member()], stack_dim_name="agent")
    assert assert_round_trip(tmp_path, data).kinds.members == ((0, 6), *((i,) for i in range(1, 6)))


def test_teams_inside_a_stack_in_time_load_in_blocks(tmp_path):
    steps = [parent_of(team()) for _ in range(3)]
    loaded = assert_round_trip(tmp_path, lazy_stack(steps))
    assert all(map(in_blocks, [*steps, *loaded.tensordicts]))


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
    assert sizes[1] - sizes[0] == len("500") - len("2")


def many(count):
    return lazy_stack([TensorDict(x=torch.zeros(1)), TensorDict(y=torch.zeros(0))] * count)


def test_a_refusal_names_the_first_member_of_the_kind(tmp_path):
    data = team().exclude("reward", "seen", "info", "action").to("meta")
    with pytest.raises(SpecError, match="member 1, key 'lidar': can't save .* meta tensor"):
        save(tmp_path, data)
    assert in_blocks(data)


def test_the_limits_on_dims_and_depth_are_those_of_a_member(tmp_path):
    def nested(depth):
        return lazy_stack([TensorDict({("a",) * depth: torch.ones([1] * limits.DIMS)})] * 2)

    assert in_blocks(assert_round_trip(tmp_path, nested(limits.DEPTH - 1)))
    with pytest.raises(SpecError, match="member 0, .* nested deeper"):
        save(tmp_path, nested(limits.DEPTH))


def test_a_few_bytes_cannot_stand_for_a_great_many_entries(tmp_path):
    save(tmp_path, lazy_stack([TensorDict({str(i): torch.zeros(0) for i in range(501)})]))
    with_members(tmp_path, 1, [0] * 10_000)
    with pytest.raises(SpecError, match="past the limit of 5,000,000 entries without elements"):
        load(tmp_path)


def test_stacks_past_that_limit_are_written_member_by_member(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES", 12)
    teams = [team().set(("hollow", "x"), torch.zeros(5, 0)) for _ in range(2)]
    loaded = assert_round_trip(tmp_path, [*teams, rebuilt(teams[0])])
    assert list(map(in_blocks, loaded)) == [True, False, False] and all(map(in_blocks, teams))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"members":2', f'"members":{10**9}', "members: the file has too few int32 elements"),
        ('"members":2', '"members":0', "members: expected an integer from 1"),
        ('"members":2', '"members":1', "members: expected members of each of the 2 kinds"),
        ('"shape":[1]', '"shape":[2]', "kinds[0].entries.x: the file has too few float32 elements"),
        ('"dim":0', '"dim":1', "dim: expected an integer from 0 to 0"),
        ('"name":null', '"name":3', "name: expected a name or null"),
        ('"tensordict"', '"tensor"', "kinds[0].type: expected one of tensordict"),
        (
            '"tensor"',
            '"block_stack"',
            "kinds[0].entries.x.type: expected one of tensor, tensordict",
        ),
        ('[],"names":[]', '[-1],"names":[null]', "kinds[0].batch_size[0]: expected an integer"),
        ('[],"names":[]', '[4],"names":[null]', "kinds[0]: batch dimension mismatch"),
        ('null,"entries":{"x"', '"cpu","entries":{"x"', "kinds: expected kinds of one batch size"),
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
    with_members(tmp_path, 2, numbers)
    with pytest.raises(SpecError, match="members: expected members of each of the 2 kinds"):
        load(tmp_path)
