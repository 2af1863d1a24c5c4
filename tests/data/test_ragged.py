"""`Ragged`, held to a plain list of tensors."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import marlspec as ms
from marlspec.data.ragged import stack_lists

ELEMENTS = [(-1,), (-1, 2), (3, -1), (2, -1, 2), (-1, -1), (-1, 2, -1)]
MASK = torch.tensor([[True, False, True], [False, False, True]])
MOVES = [
    lambda x: x[1],
    lambda x: x[:, 1:],
    lambda x: x[..., None],
    lambda x: x[torch.tensor([1, 1, 0])],
    lambda x: x[[0, 1], [2, 0]],
    lambda x: x[MASK],
    lambda x: x[:0],
    lambda x: x.reshape(3, 2),
    lambda x: x.T.reshape(-1) if type(x) is torch.Tensor else x.t().view(-1),
    lambda x: x.flatten().unflatten(0, (3, 2)),
    lambda x: x.permute(1, 0).contiguous(),
    lambda x: x.unsqueeze(0).expand(2, 2, 3),
    lambda x: x.flip(1).roll(1, 0),
    lambda x: x.gather(1, torch.tensor([[2, 2], [0, 1]])),
    lambda x: torch.index_select(x, 1, torch.tensor([2, 0])),
    lambda x: x.repeat(2, 1).narrow(0, 1, 2),
    lambda x: x.unbind(1)[2],
    lambda x: x.split([1, 2], 1)[1],
    lambda x: torch.cat([x, x[:, :1]], 1),
    lambda x: torch.cat([x[1:], x]),
    lambda x: torch.stack([x, x.flip(0)], -1),
    lambda x: torch.where(MASK, x, x.flip(1)),
    lambda x: x.where(MASK[:1], x.flip(0)),
    lambda x: x.flip(0).clone().detach(),
    lambda x: pickle.loads(pickle.dumps(x[:, 1:])),
    lambda x: copy.deepcopy(x.flip(1)),
]


@st.composite
def lists(draw, elements=ELEMENTS):
    """Six tensors, and the same as a `Ragged` of shape (2, 3)."""
    element = draw(st.sampled_from(elements))
    sizes = st.tuples(*(st.integers(0, 3) if size == -1 else st.just(size) for size in element))
    tensors = [torch.rand(draw(sizes)) for _ in range(6)]
    dims = tuple(dim for dim, size in enumerate(element) if size == -1)
    return tensors, stack_lists(tensors, 0, dims).reshape(2, 3)


def assert_holds(ragged, positions, tensors):
    assert type(ragged) is ms.Ragged and ragged.shape == positions.shape
    for index in np.ndindex(*positions.shape):
        assert type(ragged[index]) is torch.Tensor
        assert torch.equal(ragged[index], tensors[positions[index]])


@given(lists(), st.sampled_from(MOVES))
def test_a_move_takes_each_list_where_it_takes_its_position(drawn, move):
    tensors, ragged = drawn
    moved, positions = move(ragged), move(torch.arange(6).reshape(2, 3))
    assert_holds(moved, positions, tensors)
    padded, mask = moved.padded(fill=-1)
    for index in np.ndindex(*positions.shape):
        own = tensors[positions[index]]
        assert torch.equal(padded[index][tuple(map(slice, own.shape))], own)
        assert (padded[index] >= 0).sum() == own.numel()
        assert bool(mask[index].any()) == bool(own.numel())


@given(lists([(-1,), (-1, 2)]), st.sampled_from(MOVES))
def test_the_items_are_in_the_order_of_the_flattened_batch(drawn, move):
    tensors, ragged = drawn
    moved, positions = move(ragged), move(torch.arange(6).reshape(2, 3))
    own = [tensors[i] for i in positions.flatten()]
    lengths = [len(tensor) for tensor in own]
    assert torch.equal(moved.values(), torch.cat([tensors[0][:0], *own]))
    assert moved.lengths().shape == moved.shape and moved.lengths().flatten().tolist() == lengths
    assert moved.offsets().tolist() == np.cumsum([0, *lengths]).tolist()
    assert_holds(moved.with_values(moved.values() + 1), positions, [x + 1 for x in tensors])
    assert torch.equal(ms.Ragged.from_padded(*moved.padded()), moved)
    assert torch.equal(ms.Ragged(moved.values(), moved.lengths()), moved)


@given(lists(), st.integers(0, 5))
def test_two_compare_list_by_list(drawn, changed):
    tensors, ragged = drawn
    other = ragged.clone()
    other[divmod(changed, 3)].add_(1)
    expected = [i != changed or not tensors[i].numel() for i in range(6)]
    assert (ragged == other).flatten().tolist() == expected
    assert (ragged != other).flatten().tolist() == [not same for same in expected]


def three():
    return ms.Ragged.from_list([torch.ones(2, 2), torch.zeros(0, 2), torch.full((1, 2), 3.0)])


def test_gradients_flow_to_the_items():
    items = torch.rand(3, 2, requires_grad=True)
    picked = three().with_values(items * 2)[torch.tensor([2, 2, 1])]
    assert picked.requires_grad and not picked.detach().requires_grad
    (picked.padded()[0].sum() + torch.cat([picked, picked]).values().sum()).backward()
    assert items.grad.tolist() == [[0, 0], [0, 0], [12, 12]]


def test_a_copy_holds_only_its_own_items():
    ragged = ms.Ragged(torch.rand(100_001, 2), [1, 100_000])[:1]
    assert len(pickle.dumps(ragged)) < 2000
    assert ragged.clone().values().untyped_storage().nbytes() == 8
    torch.save(TensorDict(x=ragged, batch_size=[1]), file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file)["x"], ragged)


def test_it_converts_and_prints():
    assert three().to(torch.int8).values().dtype is torch.int8
    assert three().to("meta").device.type == "meta"
    assert three().tolist() == [[[1, 1], [1, 1]], [], [[3, 3]]]
    assert f"{three()}" == "Ragged(shape=(3,), lengths=0..2, item=(2,), dtype=float32)"
    assert three()[1:2].padded()[1].tolist() == [[False]]
    assert torch.cat([three(), torch.ones(2, 4, 2)]).lengths().tolist() == [2, 0, 1, 4, 4]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: 2 * x,
        lambda x: x.sum(),
        lambda x: x.zero_(),
        lambda x: x.__setitem__(0, x[2]),
        lambda x: x.numpy(),
        lambda x: x == 0,
        lambda x: torch.nn.Linear(3, 1)(x),
    ],
)
def test_arithmetic_and_writes_name_the_way_out(use):
    with pytest.raises(RuntimeError, match=r"values\(\) or on padded\(\)"):
        use(three())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: three().padded(1), "at most 1 items, found one of 2"),
        (lambda: three().with_values(torch.ones(4)), r"3 values.*\(4,\)"),
        (lambda: ms.Ragged(torch.ones(4), [1, 2]), "3 values.*found 4"),
        (lambda: ms.Ragged(torch.ones(1), [2, -1]), "at least 0"),
        (lambda: ms.Ragged(torch.ones(1), [1.0]), "integer"),
        (lambda: ms.Ragged.from_list([torch.ones(1, 2), torch.ones(1, 3)]), r"\(2,\).*\(3,\)"),
        (lambda: ms.Ragged.from_padded(torch.ones(2, 3), torch.ones(2, 3)), "bool mask"),
        (lambda: stack_lists([torch.ones(1, 2)], 0, (0, 1)).values(), "one dynamic dim, found 2"),
    ],
)
def test_bad_input_is_refused(use, message):
    with pytest.raises(ms.SpecError, match=message):
        use()


@pytest.mark.parametrize("move", MOVES[:8] + MOVES[9:14] + MOVES[15:21])
def test_it_moves_with_its_tensordict(move):
    tensors = [torch.rand(n, 2) for n in (1, 0, 3, 2, 2, 4)]
    positions = torch.arange(6).reshape(2, 3)
    data = TensorDict(at=positions, x=ms.Ragged.from_list(tensors).reshape(2, 3), batch_size=[2, 3])
    moved = move(data)
    assert_holds(moved["x"], moved["at"], tensors)


@pytest.mark.parametrize("high", [2.0, torch.tensor([2.0, 3.0]).reshape(2, 1, 1)])
def test_a_spec_checks_and_projects_the_items(high):
    leaf = ms.BoundedTensorSpec(1, high, (2, -1, 2))
    spec = ms.CompositeSpec(x=leaf, shape=(2,))
    inside = TensorDict(x=ms.Ragged(torch.full((3, 2), 1.5), [3, 0]), batch_size=[2])
    outside = TensorDict(x=ms.Ragged(torch.tensor([[1, 1], [1, 9.0]]), [0, 2]), batch_size=[2])
    assert spec.is_in(inside) and spec.is_in(torch.stack([inside] * 4))
    (violation,) = spec.violations(outside)
    assert "found 9.0 at [1, 1, 1]" in violation.problem
    assert spec.project(outside)["x"].tolist() == [[], [[1, 1], [1, leaf.high.max()]]]
    assert [own.shape for own in spec.to_numpy(inside)["x"]] == [(3, 2), (0, 2)]
    assert torch.equal(spec.encode({"x": inside["x"].double()})["x"], inside["x"])
    assert not ms.BoundedTensorSpec(1, 2, (2, 3, 2)).is_in(inside["x"])
