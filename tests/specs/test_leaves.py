import math
import pickle

import numpy as np
import pytest
import torch

import marlspec as ms
from marlspec import BinaryDiscreteTensorSpec as Binary
from marlspec import BoundedTensorSpec as Bounded
from marlspec import DiscreteTensorSpec as Discrete
from marlspec import MultiDiscreteTensorSpec as MultiDiscrete
from marlspec import MultiOneHotDiscreteTensorSpec as MultiOneHot
from marlspec import OneHotDiscreteTensorSpec as OneHot
from marlspec import UnboundedContinuousTensorSpec as Unbounded
from marlspec import UnboundedDiscreteTensorSpec as Integers
from tests.strategies import FLOATS, INTEGERS

inf, nan, T, F = math.inf, math.nan, True, False


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("spec", "shape", "dtype"),
    [
        (Unbounded(), (1,), torch.float32),
        (Unbounded(3, "cpu", torch.float64), (3,), torch.float64),
        (Integers(), (1,), torch.int64),
        (Bounded(0, 1), (1,), torch.float32),
        (Bounded(np.zeros((2, 1)), torch.ones(3)), (2, 3), torch.float32),
        (Discrete(3), (), torch.int64),
        (OneHot(3), (3,), torch.bool),
        (MultiDiscrete([[2, 3], [4, 5]]), (2, 2), torch.int64),
        (MultiOneHot([2, 3]), (5,), torch.bool),
        (Binary(4), (4,), torch.int8),
        (ms.NonTensorSpec(), (1,), None),
    ],
)
def test_defaults(spec, shape, dtype):
    assert isinstance(spec, ms.TensorSpec)
    assert (spec.shape, spec.ndim, spec.dtype) == (shape, len(shape), dtype)
    assert spec.device == torch.device("cpu")


def test_defaults_follow_torch():
    torch.set_default_dtype(torch.float64)
    try:
        assert Unbounded().dtype is Bounded(0, 1).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        assert Bounded([0, 1], 2).device == MultiDiscrete([2]).device == torch.device("meta")
        assert ms.CompositeSpec().device is None


def test_parameters_read_back_and_cannot_be_changed():
    low = torch.tensor([0.0, 1.0])
    box, multi = Bounded(low, 2), MultiDiscrete([2, 3])
    for tensor in low, box.low, box.space.low, multi.nvec:
        tensor.fill_(9)
    assert (box.low.tolist(), box.space.high.tolist()) == ([0, 1], [2, 2])
    assert multi.nvec.tolist() == MultiOneHot([2, 3]).nvec.tolist() == [2, 3]
    assert Discrete(3).space.n == OneHot(3).space.n == Binary(3).n == 3
    for owner, name in (box, "low"), (box, "shape"), (box.space, "low"), (Discrete(3), "n"):
        with pytest.raises(AttributeError):
            setattr(owner, name, 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Bounded(1, 0), "expected low <= high.*found low 1.0 and high 0.0"),
        (lambda: Bounded(0.2, 0.8, dtype=torch.int64), "low <= high"),
        (lambda: Bounded(inf, inf), "finite float32"),
        (lambda: Bounded(nan, 1), "expected numbers for low"),
        (lambda: Bounded(0, "1"), "expected numbers for high"),
        (lambda: Bounded(0, 256, dtype=torch.uint8), r"in \[0, 255\].*found 256"),
        (lambda: Bounded(0, 1e9, dtype=torch.float16), "range of float16"),
        (lambda: Bounded([0, 0], [1, 1, 1]), "bounds of one shape"),
        (lambda: Bounded([0, 0], 1, (3,)), r"broadcast to shape \(3,\), found \(2,\)"),
        (lambda: Discrete(0), "at least 1, found 0"),
        (lambda: Discrete(2.5), "integer for n"),
        (lambda: Discrete(257, dtype=torch.uint8), "at most 256 options for uint8"),
        (lambda: Discrete(258, dtype=torch.bfloat16), "at most 257 options"),
        (lambda: MultiDiscrete([2, 200], dtype=torch.int8), "at most 128"),
        (lambda: MultiDiscrete([2, 0]), "at least 1 for nvec"),
        (lambda: MultiDiscrete([2, 3], (3,)), r"ends in \(2,\)"),
        (lambda: MultiOneHot([[2, 3]]), "flat nvec"),
        (lambda: OneHot(3, (2, 4)), r"ends in \(3,\), found \(2, 4\)"),
        (lambda: OneHot(0), "at least 1"),
        (lambda: Binary(0), "at least 1"),
        (lambda: Unbounded((-2,)), "at least 0, or -1"),
        (lambda: Unbounded((1.5,)), "made of integers"),
        (lambda: Unbounded(dtype=np.float32), "torch dtype"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(ms.SpecError, match=message):
        build()


@pytest.mark.parametrize("dtype", FLOATS)
def test_samples_are_finite_and_varied_for_extreme_bounds(dtype):
    top = torch.finfo(dtype).max
    pairs = [(-inf, inf), (0, inf), (-inf, 0), (-top, top), (0, top), (top / 2, inf), (0, 1)]
    for spec in [Bounded(*pair, dtype=dtype) for pair in [*pairs, zip(*pairs)]]:
        x = spec.rand(200)
        assert spec.is_in(x)
        assert x.isfinite().all()
        assert all(len(set(column.tolist())) > 20 for column in x.T)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_both_ends_of_an_integer_range_are_reached(dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    for low in least, most - 2:
        x = Bounded(low, low + 2, (), dtype=dtype).rand(100)
        assert set(x.tolist()) == {low, low + 1, low + 2}
    low, high = (torch.tensor(ends, dtype=dtype) for ends in ([least, most - 1], [least + 1, most]))
    columns = zip(*Bounded(low, high, dtype=dtype).rand(100).tolist())
    assert list(map(set, columns)) == [{least, least + 1}, {most - 1, most}]
    for whole in Bounded(least, most, (), dtype=dtype), Integers((), dtype=dtype):
        values = whole.rand(100).tolist()
        assert min(values) < least + (most - least) // 4 < most - (most - least) // 4 < max(values)


def test_an_index_may_fill_its_dtype():
    spec = Discrete(256, dtype=torch.uint8)
    x = spec.rand(5000)
    assert spec.is_in(x)
    assert set(x.tolist()) == set(range(256))


@pytest.mark.parametrize(
    ("spec", "mask", "legal"),
    [
        (Discrete(3), [T, F, T], [0, 2]),
        (OneHot(3), [F, T, T], [[F, F, T], [F, T, F]]),
        (MultiDiscrete([2, 3]), [F, T, T, F, T], [[1, 0], [1, 2]]),
        (MultiDiscrete([[2], [3]]), [F, T, T, F, T], [[[1], [0]], [[1], [2]]]),
        (MultiOneHot([1, 3]), [T, T, F, T], [[T, F, F, T], [T, T, F, F]]),
        (Binary(2), [F, T], [[0, 0], [0, 1]]),
        (Binary(2), [F, T, T, T], [[1, 0], [1, 1]]),
    ],
)
def test_a_mask_leaves_just_the_legal_values(spec, mask, legal):
    x = spec.rand(100, mask=torch.tensor(mask))
    assert x.unique(dim=0).tolist() == legal
    assert len(spec.rand(100).unique(dim=0)) > len(legal)


@pytest.mark.parametrize(
    ("spec", "mask", "message"),
    [
        (Discrete(2, (2,)), [[T, F], [F, F]], "found a row with none"),
        (MultiDiscrete([2, 2]), [T, T, F, F], "found a row with none"),
        (Discrete(3), [T, F], r"shape \(3,\), found \(2,\)"),
        (Discrete(2), [1, 0], "dtype bool, found int64"),
        (Bounded(0, 1), [T], "expected no mask"),
    ],
)
def test_bad_masks_are_refused(spec, mask, message):
    with pytest.raises(ms.SpecError, match=message):
        spec.rand(mask=torch.tensor(mask))


def test_a_generator_leaves_the_global_one_alone():
    state, generator = torch.get_rng_state(), torch.Generator()
    for spec in Bounded([0, -inf], inf), Discrete(3), MultiDiscrete([2, 3]), OneHot(3), Binary(2):
        spec.rand(generator=generator)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("spec", "x", "problem"),
    [
        (Unbounded(2), None, "expected a tensor, found None"),
        (Unbounded(2), torch.zeros(3), "expected shape (2,), found (3,)"),
        (Unbounded(2), torch.zeros(()), "expected shape (2,), found ()"),
        (Unbounded(2), torch.zeros(2).double(), "expected dtype float32, found float64"),
        (Unbounded(2), torch.tensor([0, nan]), "expected a number, found nan at [1]"),
        (
            Bounded(0, [1, 2]),
            torch.tensor([[0.0, 3], [5, 0]]),
            "expected a value in [0.0, 2.0], found 3.0 at [0, 1] and 1 more",
        ),
        (Discrete(3), torch.tensor(3), "expected an integer in [0, 2], found 3"),
        (Binary(1), torch.tensor([2]).char(), "expected an integer in [0, 1], found 2 at [0]"),
        (OneHot(2), torch.tensor([T, T]), "expected a one-hot, found [True, True]"),
        (Integers((), dtype=torch.float32), torch.tensor(0.5), "expected an integer, found 0.5"),
    ],
)
def test_violations_say_what_was_expected_and_found(spec, x, problem):
    assert spec.is_in(x) is False
    assert spec.violations(x) == [ms.Violation((), (), problem)]


def test_type_check_ignores_values_only():
    Discrete(3).type_check(torch.tensor(7))
    with pytest.raises(ms.SpecError, match="expected dtype int64, found float32"):
        Discrete(3).type_check(torch.tensor(1.0))


@pytest.mark.parametrize(
    ("spec", "x", "nearest"),
    [
        (Unbounded(2), [nan, 1.0], [0, 1]),
        (Bounded([1, -3, -1], [2, -2, 1]), [nan] * 3, [1, -2, 0]),
        (Bounded(0, 255, 4, dtype=torch.uint8), [-1.0, 300.0, 1.6, nan], [0, 255, 2, 0]),
        (Bounded(0, 255, 2, dtype=torch.uint8), [-1, 256], [0, 255]),
        (Bounded(0, 1, 2), [T, F], [1, 0]),
        (Unbounded(1, dtype=torch.float16), [1e9], [65504]),
        (Integers(2), [inf, -1e30], [2**63 - 1, -(2**63)]),
        (MultiDiscrete([2, 5]), [9, 9], [1, 4]),
        (Binary(3), [0.4, 0.6, -3], [0, 1, 0]),
        (OneHot(3), [F, F, F], [T, F, F]),
        (OneHot(3), [-2.0, -0.5, -1.0], [F, T, F]),
        (MultiOneHot([2, 3]), [-inf, -inf, nan, 3.0, 1.0], [T, F, F, T, F]),
    ],
)
def test_project_gives_the_nearest_value(spec, x, nearest):
    result = spec.project(torch.tensor(x))
    assert (result.tolist(), result.dtype) == (nearest, spec.dtype)


def test_encode_copies_and_casts():
    for raw in np.zeros((4, 2), np.float32), np.zeros((4, 2))[::-1], torch.zeros(4, 2):
        x = Unbounded(2).encode(raw)
        raw += 1
        assert (x.tolist(), x.dtype) == ([[0, 0]] * 4, torch.float32)
    assert Discrete(3).encode(2.0).tolist() == 2
    assert OneHot(3).encode([0, 2]).tolist() == [[T, F, F], [F, F, T]]
    assert MultiOneHot([2, 2]).encode([1, 0]).tolist() == [F, T, T, F]


@pytest.mark.parametrize(
    ("spec", "raw", "message"),
    [
        (Unbounded(2), [1, 2, 3], r"expected shape \(2,\), found \(3,\)"),
        (Unbounded(2), "ab", "expected numbers"),
        (Unbounded(2), [[1, 2], [3]], "expected numbers of one shape"),
        (Discrete(3), 1.5, "int64 holds, found 1.5"),
        (Discrete(3), nan, "found nan"),
        (Discrete(3, dtype=torch.uint8), -1, "uint8 holds, found -1"),
        (Unbounded(()), 2**24 + 1, "float32 holds, found 16777217"),
        (Unbounded((), dtype=torch.bfloat16), 257, "bfloat16 holds, found 257"),
        (OneHot(3), 3, r"index in \[0, 2\], found 3"),
    ],
)
def test_encode_refuses_what_it_would_change(spec, raw, message):
    with pytest.raises(ms.SpecError, match=message):
        spec.encode(raw)


def test_large_integers_in_a_mixed_list_keep_their_digits():
    assert Integers(2, dtype=torch.uint64).encode([1, 2**63 + 1]).tolist() == [1, 2**63 + 1]
    assert Integers(2).encode([-1.0, 2**60 + 1]).tolist() == [-1, 2**60 + 1]
    assert Bounded([0, 2**63 + 1], inf, dtype=torch.uint64).low.tolist() == [0, 2**63 + 1]
    assert Unbounded(2).encode([0.5, 2.0**60]).tolist() == [0.5, 2**60]


def test_to_numpy():
    assert OneHot(3).to_numpy(torch.tensor([F, F, T])) == 2
    assert OneHot(0, (2, 0)).to_numpy(torch.zeros(2, 0).bool()).shape == (2, 0)
    assert Unbounded(dtype=torch.bfloat16).to_numpy(torch.ones(1).bfloat16()).dtype == np.float32
    x = torch.zeros(1, requires_grad=True)
    Unbounded().to_numpy(x)[0] = 1
    assert x.item() == 0


@pytest.mark.parametrize("spec", [Discrete(3, (2,)), MultiDiscrete([2, 3], (4, 2))])
def test_indices_and_one_hots_convert_both_ways(spec):
    x, hot = spec.rand(5), spec.to_one_hot_spec()
    assert hot.is_in(spec.to_one_hot(x))
    assert torch.equal(hot.to_categorical(spec.to_one_hot(x)), x)
    assert hot.to_categorical_spec() == spec
    with pytest.raises(ms.SpecError, match="expected an integer"):
        spec.to_one_hot(x + 3)


def test_dynamic_and_zero_dims():
    spec = Unbounded((3, -1, 2))
    assert [spec.is_in(torch.zeros(3, n, 2)) for n in (0, 1, 7)] == [True] * 3
    assert not spec.is_in(torch.zeros(2, 7, 2))
    assert spec.encode(np.zeros((3, 7, 2))).shape == (3, 7, 2)
    assert Unbounded((-1, 2)).encode([]).shape == (0, 2)
    for leaf, shape in [
        (OneHot(4, (-1, 4)), (1, 4)),
        (MultiDiscrete([2, 3], (-1, 2)), (1, 2)),
        (MultiDiscrete([2, 3], (0, 2)), (0, 2)),
    ]:
        assert leaf.rand().shape == leaf.zero().shape == leaf.one().shape == shape
        assert leaf.clone().shape == leaf.shape


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        ((2, 3), (-1,), (6,)),
        ((2, 3, 4), (-1, 4), (6, 4)),
        ((3, -1, 2), (-1, 2), (-1, 2)),
        ((2, 3, -1), (6, -1), (6, -1)),
        ((0, 3), (0, 5), (0, 5)),
        ((), (1, 1), (1, 1)),
    ],
)
def test_reshape(old, new, result):
    assert Unbounded(old).reshape(new) == Unbounded(old).reshape(*new) == Unbounded(result)


def test_bounds_move_with_the_shape():
    low = -torch.arange(6.0).reshape(2, 3)
    spec = Bounded(low, 1)
    for change in [
        lambda x: x.reshape(3, 2),
        lambda x: x.flatten().unflatten(0, (3, 2)),
        lambda x: x.expand(4, 2, 3)[1:, :, [2, 0]],
        lambda x: x[torch.tensor([[T, F, T], [F, T, F]])],
        lambda x: x.unsqueeze(1).squeeze(),
        lambda x: x.unbind(1)[2],
    ]:
        assert change(spec) == Bounded(change(low), 1)
    assert MultiDiscrete([[2, 3], [4, 5]])[:, 1] == MultiDiscrete([3, 5])
    assert MultiDiscrete([3]).unsqueeze(1).squeeze(1) == MultiDiscrete([3])


def test_an_empty_selection_is_a_working_spec():
    spec = Bounded([-3, -2], -1, dtype=torch.int64)[:0]
    assert spec.to(torch.int32).rand().shape == (0,)


def test_bounds_are_not_copied_per_batch_element():
    spec = Bounded([0, 1], 2).expand(10**9, 2)
    assert spec.low.shape == (10**9, 2)
    assert len(pickle.dumps(spec)) < 2000


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda s: s.expand(3, 4), ms.SpecError, r"can't expand shape \(2, 4\) to \(3, 4\)"),
        (lambda s: s.reshape(3, 4), ms.SpecError, "can't reshape"),
        (lambda s: s.flatten(), ms.SpecError, "holds its options"),
        (lambda s: s[:, 0], IndexError, "holds its options"),
        (lambda s: s[2], IndexError, "index 2 is out of range for a dim of size 2"),
        (lambda s: s[0, 0, 0], IndexError, "too many indices"),
        (lambda s: s[0.5], IndexError, "expected ints, slices"),
        (lambda s: s.unsqueeze(5), IndexError, r"dim in \[-3, 2\], found 5"),
    ],
)
def test_bad_shape_changes_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        change(OneHot(4, (2, 4)))


def test_equality_is_by_value():
    assert Bounded(0, 1, 2) == Bounded([0, -0.0], np.ones(2))
    assert hash(Bounded(0, 1, 2)) == hash(Bounded([0, 0], 1))
    unlike = [Bounded(0, 1, 2), Bounded(0, [1, 2]), Bounded(0, 1, 3), Bounded(-inf, inf, 2)]
    unlike += [Unbounded(2), Unbounded(2, "meta"), Unbounded(2, dtype=torch.float64), 2]
    unlike += [OneHot(2), MultiOneHot([2]), MultiOneHot([1, 1]), Discrete(2, 2), Discrete(3, 2)]
    assert [unlike.count(spec) for spec in unlike] == [1] * len(unlike)


def test_repr_is_short():
    assert repr(Discrete(3)) == "DiscreteTensorSpec(n=3, shape=(), dtype=int64)"
    assert len(repr(Bounded(0, torch.arange(1000)))) < 120


def test_non_tensor_data_is_any_object():
    spec, thing = ms.NonTensorSpec(()), {"role": ["scout"]}
    assert spec.is_in(thing)
    assert spec.to_numpy(spec.encode(thing)) == thing
    pair = ms.CompositeSpec(say=ms.NonTensorSpec(2), shape=2)
    assert pair.encode({"say": ["hi", "bye"]})[1]["say"] == "bye"


def test_a_spec_error_is_both_errors_and_pickles():
    error = pickle.loads(pickle.dumps(ms.SpecError("no", [ms.Violation(("a",), (1,), "bad")])))
    assert isinstance(error, ValueError) and isinstance(error, RuntimeError)
    assert (str(error), str(error.violations[0])) == ("no", "member 1, key 'a': bad")
