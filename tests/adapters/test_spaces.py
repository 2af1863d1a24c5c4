import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import Space
from gymnasium import spaces as gym
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st

import marlspec as ms
from marlspec.adapters.pettingzoo.converter import space_mask
from marlspec.adapters.spaces import Misfit, codec_for, space_from_spec, spec_from_space

# Gymnasium warns of the NumPy scalars in its own batches of a Box of shape ().
pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x")
laws = settings(max_examples=150, derandomize=True, deadline=None, database=None)
B2 = gym.Box(0, 9, (2,))
D3 = gym.Discrete(3)


class Colour(Space):
    def __init__(self, names=("red", "blue")):
        super().__init__()
        self.names = names

    def sample(self, mask=None, probability=None):
        return self.names[self.np_random.integers(len(self.names))]

    def contains(self, x):
        return x in self.names


def shapes(least):
    return st.lists(st.integers(least, 3), max_size=2).map(tuple)


@st.composite
def boxes(draw):
    dtype = draw(st.sampled_from(["float16", "float32", "float64", "int8", "int64", "uint16", "?"]))
    ends = {"?": [(0, 1)], "uint16": [(2, 9)]}.get(
        dtype, [(-np.inf, np.inf), (1, np.inf), (-np.inf, -1), (-3, 5), (2, 2)]
    )
    return gym.Box(*draw(st.sampled_from(ends)), draw(shapes(0)), np.dtype(dtype))


@st.composite
def indices(draw):
    dtype = draw(st.sampled_from(["int8", "int32", "int64", "uint8"]))
    start = draw(st.sampled_from([0, 100] if dtype == "uint8" else [0, 5, -100]))
    shape = draw(shapes(1))
    if not shape:
        return gym.Discrete(draw(st.integers(1, 5)), start=start, dtype=dtype)
    nvec = np.arange(np.prod(shape)).reshape(shape) % 3 + 1
    return gym.MultiDiscrete(nvec, dtype, start=(nvec % 2) * start)


def containers(inner):
    some = st.lists(inner, min_size=1, max_size=3)
    keys = st.sampled_from(["a", "b.c", "", "shape", 7, (1, 2)])
    return st.one_of(
        st.dictionaries(keys, inner, max_size=3).map(lambda d: gym.Dict(list(d.items()))),
        some.map(gym.Tuple),
        some.map(gym.OneOf),
        inner.map(gym.Sequence),
    )


bits = shapes(1).map(lambda shape: gym.MultiBinary([*shape, 2]))
arrays = boxes() | indices() | bits
# Gymnasium can't batch every space, so graphs and stacked sequences get these items.
items = st.one_of(
    st.sampled_from([B2, gym.Discrete(3, start=-1), gym.MultiBinary(2), gym.OneOf([B2, D3])]),
    st.just(gym.Dict(a=B2, b=gym.Tuple([gym.Discrete(2, start=4), gym.MultiDiscrete([2, 3])]))),
)
plain_items = st.sampled_from([B2, D3])
any_space = st.recursive(
    st.one_of(
        arrays,
        st.sampled_from([gym.Text(4), Colour()]),
        st.builds(gym.Sequence, items, stack=st.just(True)),
        st.builds(gym.Graph, plain_items, st.none() | plain_items),
    ),
    containers,
    max_leaves=4,
)


def through_leaves(codec, value):
    """What an adapter does between `split` and `join`, with a check of each leaf."""
    parts = codec.split(value)
    assert len(parts) == len(codec.leaves)
    for i, (_, leaf) in enumerate(codec.leaves):
        if leaf.dtype is not None:
            tensor = leaf.encode(parts[i])
            assert tensor.ndim == leaf.ndim
            leaf.assert_is_in(tensor)
            parts[i] = leaf.to_numpy(tensor)
    return parts


def random_parts(codec, masks=None):
    generator = torch.Generator().manual_seed(0)
    parts = []
    for i, (_, leaf) in enumerate(codec.leaves):
        if i in codec.samplers:
            parts.append(pickle.loads(pickle.dumps(codec.samplers[i]))(i))
        else:
            mask = masks[i] if masks else None
            parts.append(leaf.to_numpy(leaf.rand(mask=mask, generator=generator)))
    return parts


@laws
@given(any_space, st.integers(0, 99))
def test_values_survive_the_round_trip(space, seed):
    space.seed(seed)
    value, codec = space.sample(), codec_for(space)
    back = codec.join(through_leaves(codec, value))
    assert space.contains(back)
    assert data_equivalence(through_leaves(codec, back), through_leaves(codec, value), exact=True)
    if not isinstance(space, gym.Box):
        assert type(back) is type(value)


@pytest.mark.newest
@given(st.builds(gym.Graph, items, st.none() | items))
def test_graphs_of_any_items_obey_the_same_laws(space):
    test_values_survive_the_round_trip.hypothesis.inner_test(space, 0)
    test_random_parts_make_a_value_of_the_space.hypothesis.inner_test(space)
    test_a_spec_survives_the_round_trip.hypothesis.inner_test(space)


@laws
@given(any_space)
def test_random_parts_make_a_value_of_the_space(space):
    codec = codec_for(space)
    assert space.contains(codec.join(random_parts(codec)))


@laws
@given(any_space)
def test_codecs_of_equal_spaces_are_equal(space):
    codec, twin = codec_for(space), codec_for(pickle.loads(pickle.dumps(space)))
    assert codec == twin == copy.deepcopy(codec)
    assert hash(codec) == hash(twin)


@laws
@given(any_space)
def test_a_spec_survives_the_round_trip(space):
    spec = spec_from_space(space)
    assert spec_from_space(space_from_spec(spec)) == spec


@pytest.mark.parametrize(
    "space",
    [
        gym.Box(np.float32([0, -np.inf]), np.float32([1, 5])),
        gym.Box(-np.inf, np.inf, (), np.int32),
        gym.Discrete(4, dtype="int16"),
        gym.MultiDiscrete([[2, 3], [4, 5]]),
        gym.MultiBinary(3),
        gym.MultiBinary([2, 3]),
        gym.Dict(z=B2, a=gym.Tuple([D3, B2])),
        gym.OneOf([D3, B2]),
        gym.Sequence(B2, stack=True),
        gym.Graph(B2, D3),
        gym.Graph(B2, None),
    ],
    ids=repr,
)
def test_a_space_survives_the_round_trip(space):
    assert space_from_spec(spec_from_space(space)) == space


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (D3, gym.Discrete(3, start=1)),
        (gym.Dict({1: B2}), gym.Dict({"1": B2})),
        (gym.Dict({1: B2}), gym.Dict({np.int64(1): B2})),
        (gym.Dict({"0": B2}), gym.Tuple([B2])),
        (gym.Sequence(B2), gym.Sequence(B2, stack=True)),
        (gym.Text(3), gym.Text(4)),
        (Colour(), Colour(("green",))),
    ],
)
def test_spaces_of_one_spec_that_convert_differently_have_different_codecs(one, other):
    assert spec_from_space(one) == spec_from_space(other)
    assert codec_for(one) != codec_for(other)


def test_forms():
    assert spec_from_space(gym.Box(-np.inf, np.inf, (2,))) == ms.UnboundedContinuousTensorSpec(2)
    assert spec_from_space(gym.Box(0, np.inf, (2,))) == ms.BoundedTensorSpec(0, np.inf, 2)
    assert spec_from_space(gym.Sequence(B2)) == ms.BoundedTensorSpec(0, 9, (-1, 2))
    for space in (gym.Text(3), Colour(), gym.Sequence(gym.Sequence(B2))):
        assert spec_from_space(space) == ms.NonTensorSpec(())
    assert list(spec_from_space(gym.Graph(B2, D3))) == ["nodes", "edges", "edge_links"]
    assert [codec_for(s).is_plain for s in (B2, D3, gym.Discrete(3, start=1))] == [1, 1, 0]


def test_offsets_are_removed_without_wrapping():
    codec = codec_for(gym.Discrete(100, start=100, dtype="uint8"))
    assert codec.split(np.uint8(103)) == [3]
    assert codec.split(np.uint8(0)) == [-100]
    assert codec.join([np.uint8(3)]) == 103


def test_unchosen_branches_hold_the_value_nearest_zero():
    codec = codec_for(gym.OneOf([gym.Box(2, 9, (1,)), D3, gym.Sequence(B2), gym.Text(2)]))
    index, box, chosen, sequence, text = codec.split((1, 2))
    assert (index, box.tolist(), chosen, sequence.shape, text) == (1, [2], 2, (0, 2), None)


def test_empty_sequences_and_graphs_without_edges():
    codec = codec_for(gym.Sequence(gym.Dict(a=B2)))
    assert codec.split(())[0].shape == (0, 2)
    assert codec.join(codec.split(())) == ()
    codec = codec_for(gym.Graph(B2, D3))
    parts = codec.split(gym.GraphInstance(np.ones((1, 2), "f"), None, None))
    assert [part.shape for part in parts] == [(1, 2), (0,), (0, 2)]
    assert codec.join(parts)[1:] == (None, None)


@pytest.mark.parametrize(
    ("space", "value", "key", "problem"),
    [
        (gym.Dict(a=gym.Dict(b=D3)), {"a": {"c": 0}}, ("a", "b"), "found the keys: 'c'"),
        (gym.Dict(a=D3), {"a": 0, 5: 0}, ("5",), "undeclared"),
        (gym.Dict(a=D3), None, (), "expected a dict, found NoneType"),
        (gym.Tuple([D3, D3]), (0,), (), "expected a tuple of 2 items, found 1"),
        (gym.OneOf([D3]), (1, 0), ("index",), r"in \[0, 0\], found 1"),
        (gym.Sequence(B2), 3, (), "found int"),
        (gym.Sequence(gym.Dict(a=B2)), ({"a": [0, 0]}, {"a": [0]}), ("a",), r"shape \(2,\)"),
        (gym.Graph(B2, D3), ([[0, 0]], [1], None), (), "only one"),
        (gym.Graph(B2, None), ([[0, 0]], [1], [[0, 0]]), ("edges",), "no edge space"),
    ],
)
def test_a_wrong_structure_is_a_misfit(space, value, key, problem):
    with pytest.raises(Misfit, match=problem) as caught:
        codec_for(space).split(value)
    assert caught.value.key == key


@pytest.mark.parametrize(
    ("space", "parts", "problem"),
    [
        (gym.Sequence(gym.Tuple([D3, D3])), [[0], [0, 1]], "key '1': expected 1 items"),
        (gym.Graph(D3, D3), [[0], [0], [[0, 1]]], "expected nodes below 1, found 1"),
        (gym.Graph(D3, D3), [[0], [0, 0], [[0, 0]]], "expected 2 links, found 1"),
    ],
)
def test_parts_that_contradict_each_other_are_a_misfit(space, parts, problem):
    with pytest.raises(Misfit, match=problem):
        codec_for(space).join(list(map(np.array, parts)))


def i8(*values):
    return np.array(values, np.int8)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (gym.Discrete(3, start=5), i8(0, 0, 1)),
        (gym.MultiDiscrete([2, 3]), (i8(0, 1), i8(0, 1, 0))),
        (gym.MultiDiscrete([[2], [2]]), ((i8(0, 1),), (i8(1, 0),))),
        (gym.MultiBinary([2, 2]), np.int8([[0, 1], [1, 1]])),
        (gym.Dict({1: D3, 2: gym.Box(1, 1, (1,))}), {1: i8(0, 1, 0), 2: None}),
        (gym.Tuple([D3, gym.MultiBinary(2)]), (i8(0, 1, 0), i8(1, 0))),
        (gym.OneOf([D3]), (i8(0, 0, 1),)),
    ],
)
def test_a_mask_that_leaves_one_value_gives_the_same_as_in_gymnasium(space, mask):
    codec = codec_for(space)
    masks = codec.mask_parts(mask)
    value = codec.join(random_parts(codec, masks))
    assert data_equivalence(value, space.sample(mask), exact=True)
    assert all(m is None or m.shape == shape for m, shape in zip(masks, codec.mask_shapes))


def test_a_sequences_mask_is_its_items_and_has_no_length():
    space, legal = gym.Sequence(D3), i8(0, 0, 1)
    codec = codec_for(space)
    value = codec.join(random_parts(codec, codec.mask_parts((None, legal))))
    assert data_equivalence(value, space.sample((1, legal)), exact=True)
    with pytest.raises(Misfit, match="expected None as the length in a mask, found 1"):
        codec.mask_parts((1, legal))


def test_flat_masks_and_free_bits():
    masks = codec_for(gym.Tuple([D3, B2, gym.Discrete(2)])).mask_parts([1, 0, 1, 0, 1])
    assert data_equivalence(masks, [np.bool([1, 0, 1]), None, np.bool([0, 1])])
    assert codec_for(gym.MultiBinary(3)).mask_parts(i8(0, 1, 2))[0].tolist() == [1, 0, 0, 1, 1, 1]
    assert codec_for(D3).mask_parts(None) == [None]


@pytest.mark.parametrize(
    ("space", "mask", "problem"),
    [
        (D3, i8(1, 1), r"shape \(3,\), found \(2,\)"),
        (D3, i8(1, 2, 0), "0s and 1s, found 2"),
        (D3, "yes", "found str"),
        (gym.MultiBinary(2), i8(1, 3), "found 3"),
        (gym.MultiDiscrete([2, 3]), (i8(1, 1, 1), i8(1, 1)), r"sizes \[2, 3\], found \[3, 2\]"),
        (gym.Dict(a=D3), {"a": i8(1)}, "key 'a'"),
    ],
)
def test_a_malformed_mask_is_a_misfit(space, mask, problem):
    with pytest.raises(Misfit, match=problem):
        codec_for(space).mask_parts(mask)


@pytest.mark.parametrize(
    "spec",
    [
        ms.UnboundedContinuousTensorSpec((2, 3), dtype=torch.bfloat16),
        ms.UnboundedDiscreteTensorSpec(2, dtype=torch.uint8),
        ms.BoundedTensorSpec(0, [1, 2], (-1, 2)),
        ms.DiscreteTensorSpec(256, dtype=torch.uint8),
        ms.DiscreteTensorSpec(3, (2, 2)),
        ms.OneHotDiscreteTensorSpec(3),
        ms.OneHotDiscreteTensorSpec(0, (0,)),
        ms.MultiOneHotDiscreteTensorSpec([2, 3], (4, 5)),
        ms.MultiDiscreteTensorSpec([2, 3], (-1, 2)),
        ms.BinaryDiscreteTensorSpec(2, dtype=torch.bool),
        ms.BinaryDiscreteTensorSpec(0, (0,)),
        ms.NonTensorSpec(),
        ms.CompositeSpec(a=ms.DiscreteTensorSpec(2, (-1,)), shape=(-1,)),
        ms.LazyStackedCompositeSpec(
            ms.CompositeSpec(a=ms.DiscreteTensorSpec(2)), ms.CompositeSpec()
        ),
    ],
    ids=lambda spec: type(spec).__name__,
)
def test_the_space_of_a_spec_contains_its_values(spec):
    assert space_from_spec(spec).contains(spec.to_numpy(spec.rand()))


def test_refusals():
    with pytest.raises(ms.SpecError, match="differ as strings, found 1 and '1'"):
        spec_from_space(gym.Dict({1: B2, "1": B2}))
    with pytest.raises(ms.SpecError, match=r"key 'a': no Gymnasium space fits.*\(3, -1\)"):
        space_from_spec(ms.CompositeSpec(a=ms.UnboundedContinuousTensorSpec((3, -1))))
    with pytest.raises(TypeError, match="expected a Gymnasium space, found int"):
        spec_from_space(3)
    with pytest.raises(TypeError, match="expected a spec, found Box"):
        space_from_spec(B2)


@pytest.mark.parametrize(("low", "high"), [(0, np.inf), (-np.inf, 5), (-np.inf, np.inf), (-3, 3)])
def test_an_integer_box_with_an_open_end_still_samples_after_the_round_trip(low, high):
    space = gym.Box(low, high, (3,), np.int64, seed=0)
    back = space_from_spec(spec_from_space(space))
    back.seed(0)
    assert back == space and back.sample().tolist() == space.sample().tolist()


@pytest.mark.parametrize("per_edge", [False, True])
def test_a_graph_mask_in_the_form_that_sample_takes(per_edge):
    space, edge = gym.Graph(D3, gym.Discrete(2)), i8(1, 0)
    mask = (i8(0, 1, 1),) * 10, (edge,) * 4 if per_edge else edge
    graph = space.sample(mask, num_edges=4 if per_edge else None)
    codec = codec_for(space)
    nodes, edges, _ = codec.mask_parts(mask)
    assert nodes.tolist() == [False, True, True] and edges.tolist() == [True, False]
    assert nodes[graph.nodes].all()
    assert space.sample(space_mask(space, {"nodes": nodes, "edges": edges})).nodes.all()


def test_masks_that_differ_by_node_are_refused():
    codec, mask = codec_for(gym.Graph(D3, None)), ((i8(0, 1, 1), i8(1, 1, 0)), None)
    with pytest.raises(ValueError, match="'nodes'.*one mask for all items"):
        codec.mask_parts(mask)


@pytest.mark.newest
def test_a_graph_of_records_survives_the_round_trip_and_takes_masks():
    space = gym.Graph(gym.Dict(x=B2, y=D3), D3)
    assert space_from_spec(spec_from_space(space)) == space
    mask = {"x": None, "y": (i8(0, 0, 1),) * 10}, None
    assert (space.sample(mask).nodes["y"] == 2).all()
    assert codec_for(space).mask_parts(mask)[1].tolist() == [False, False, True]
