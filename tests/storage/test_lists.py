"""`Ragged` leaves in a save, and steps that lie apart."""

import re

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack

from marlspec import Ragged, SpecError, load, save
from marlspec.data.ragged import stack_lists
from tests.data.teams import is_group, parent_of, team, with_lists
from tests.storage.test_saves import FILE, assert_round_trip, rewrite, step


def lists():
    return Ragged(torch.arange(12.0).view(6, 2), [[1, 0], [3, 2]])


def grids():
    return stack_lists([torch.rand(n, 2, 3 - n) for n in range(4)], 0, (0, 2))


def test_lists_of_any_form_round_trip(tmp_path):
    columns = stack_lists([torch.rand(2, n) for n in range(3)], 0, (1,))
    nothing = Ragged(torch.zeros(0, 2, dtype=torch.int64), [0, 0])
    views = [lists().t(), lists()[:0], lists().expand(3, 2, 2)]
    assert_round_trip(tmp_path, [lists(), grids(), columns, nothing, *views])
    assert is_group(assert_round_trip(tmp_path, parent_of(with_lists(team(lead=(3,))))))


def test_a_save_holds_only_its_own_items_and_is_smaller_than_padding(tmp_path):
    many = Ragged(torch.rand(1999, 4), [1000, *[1] * 999])
    sizes = []
    for data in many[1:3], many, list(many.padded(fill=0)):
        save(tmp_path, data)
        sizes.append((tmp_path / FILE).stat().st_size)
    assert sizes[0] < 1000 and sizes[1] < 1999 * 16 + 1000 * 8 + 1000 < sizes[2]


def test_a_mapped_minibatch_reads_its_items_from_the_file(tmp_path):
    data = team(lead=(2,))
    data["units"] = Ragged(torch.arange(1000.0, 1020), torch.full((2, 5), 2))
    save(tmp_path, parent_of(data))
    minibatch = load(tmp_path, mmap=True)[0][torch.tensor([1])]
    start = (tmp_path / FILE).read_bytes().index(torch.tensor([1010.0]).numpy().tobytes())
    with (tmp_path / FILE).open("r+b") as file:
        file.seek(start)
        file.write(torch.tensor([-1.0]).numpy().tobytes())
    assert minibatch["agents", "units"][0, 0].tolist() == [-1, 1011]


@pytest.mark.parametrize("batch", [(), (2,)])
def test_steps_that_lie_apart_load_joined(tmp_path, batch):
    steps = [step(t, batch) for t in range(3)]
    save(tmp_path, lazy_stack(steps, len(batch), stack_dim_name="time"))
    data = load(tmp_path)[0]
    assert type(data) is TensorDict and data.names[-1] == "time" and is_group(data)
    assert data["agents"][..., 0]["seen"].lengths().reshape(-1, 3)[0].tolist() == [0, 1, 2]
    for found, expected in zip(data.unbind(-1), steps, strict=True):
        for mine, theirs in zip(found["agents"].unbind(-1), expected["agents"].unbind(-1)):
            assert mine.keys() == theirs.keys()
            assert mine["seen"].tolist() == theirs["seen"].tolist()
    texts = data["agents"][..., 0].get("say").tolist()
    assert (texts[0] if batch else texts) == ["t0", "t1", "t2"]


@pytest.mark.parametrize(
    "other",
    [{"y": torch.ones(2)}, {"x": torch.ones(2, 1)}, {"x": torch.tensor([1, 2])}, {"x": "a"}],
)
def test_unlike_steps_stay_apart(tmp_path, other):
    steps = [TensorDict(x=torch.ones(2)), TensorDict(other)]
    loaded = assert_round_trip(tmp_path, lazy_stack(steps, stack_dim_name="time"))
    assert type(loaded) is LazyStackedTensorDict


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1, 0, 3, 3], "expected lengths that add up to 6 items, found 7"),
        ([1, 0, 3, 1], "expected lengths that add up to 6 items, found 5"),
        ([8, 0, -2, 0], "expected lengths of at least 0, found -2"),
        ([2**62, 2**62, 2**62, 2**62 + 6], "expected lengths that add up to 6 items"),
        ([3, 3], "the file has too few int64 elements for shape (2, 2)"),
    ],
)
def test_wrong_lengths_are_refused(tmp_path, lengths, message, mmap):
    save(tmp_path, TensorDict(x=lists()))
    rewrite(tmp_path, "-", "-", int64=torch.tensor(lengths))
    with pytest.raises(SpecError, match=re.escape(f"entries.x: {message}")):
        load(tmp_path, mmap=mmap)


def test_sizes_whose_product_wraps_around_are_refused(tmp_path):
    save(tmp_path, grids()[:1])
    rewrite(tmp_path, "-", "-", int64=torch.tensor([2**32, 2**32]))
    with pytest.raises(SpecError, match="expected lengths that add up to 0 items"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"items":6', '"items":-6', "items: expected an integer from 0"),
        ("[-1,2]", "[3,2]", "element: expected a shape with a dynamic dim"),
        ("[-1,2]", "[-2,2]", "element[0]: expected an integer from -1"),
        ("[-1,2]", f"[-1,{10**15}]", "top level: the file has too few float32 elements"),
        ("[2,2]", f"[2,{10**15}]", "top level: the file has too few int64 elements"),
    ],
)
def test_errors_give_the_place_and_the_cause(tmp_path, old, new, message):
    save(tmp_path, lists())
    rewrite(tmp_path, old, new)
    with pytest.raises(SpecError, match=re.escape(f"layout.json: {message}")):
        load(tmp_path)
