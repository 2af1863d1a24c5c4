"""Hypothesis strategies for specs.

Each takes `dynamic=False` to leave out -1 dims, and `non_tensor=False` to leave out NonTensorSpec.
`batch` fixes the leading dims. A new leaf class joins every suite through one line in `BUILDERS`.
"""

import math

import numpy as np
import torch
from hypothesis import strategies as st

import marlspec as ms

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8]
INTEGERS += [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]
KEYS = ["obs", "action", "a.b", "", "shape"]

counts = st.integers(1, 4)
batches = st.lists(st.integers(1, 3), max_size=2).map(tuple)


def _ends(dtype):
    if dtype is torch.bool:
        return [0, 1]
    if dtype.is_floating_point:
        largest = torch.finfo(dtype).max
        return [0.0, 1.0, -2.5, 9.0, math.inf, -math.inf, largest, -largest]
    info = torch.iinfo(dtype)
    return [0, 1, 9, info.max, info.min]


def _bounded(draw, shape, dtype):
    pairs = st.tuples(*[st.sampled_from(_ends(dtype))] * 2).map(sorted)
    pairs = pairs.filter(lambda pair: pair[0] != math.inf and pair[1] != -math.inf)
    varied = [abs(size) for size in shape[len(shape) - draw(st.integers(0, len(shape))) :]]
    pool = draw(st.lists(pairs, min_size=1, max_size=2))
    numbers = np.uint64 if dtype is torch.uint64 else None
    ends = np.resize(np.array(pool, dtype=numbers), (*varied, 2))
    return ms.BoundedTensorSpec(ends[..., 0], ends[..., 1], shape, dtype=dtype)


def _multi_discrete(draw, shape, dtype):
    nvec = np.array(draw(st.lists(counts, min_size=1, max_size=3)))
    if shape and shape[-1] > 0 and draw(st.booleans()):
        nvec = np.resize(nvec, (shape[-1], len(nvec)))
    return ms.MultiDiscreteTensorSpec(nvec, (*shape, nvec.shape[-1]), dtype=dtype)


def _multi_one_hot(draw, shape, dtype):
    nvec = draw(st.lists(counts, min_size=1, max_size=3))
    return ms.MultiOneHotDiscreteTensorSpec(nvec, (*shape, sum(nvec)), dtype=dtype)


def _wide(cls):
    return lambda draw, shape, dtype: cls(n := draw(counts), (*shape, n), dtype=dtype)


def _plain(cls):
    return lambda draw, shape, dtype: cls(shape, dtype=dtype)


def _discrete(draw, shape, dtype):
    n = draw(st.integers(1, 2) if dtype is torch.bool else counts)
    return ms.DiscreteTensorSpec(n, shape, dtype=dtype)


# For each class: how to build one from its dims other than the options' dim, and its dtypes.
BUILDERS = {
    ms.BoundedTensorSpec: (_bounded, DTYPES),
    ms.UnboundedContinuousTensorSpec: (_plain(ms.UnboundedContinuousTensorSpec), FLOATS),
    ms.UnboundedDiscreteTensorSpec: (_plain(ms.UnboundedDiscreteTensorSpec), INTEGERS + FLOATS),
    ms.DiscreteTensorSpec: (_discrete, INTEGERS + FLOATS + [torch.bool]),
    ms.MultiDiscreteTensorSpec: (_multi_discrete, INTEGERS + FLOATS),
    ms.BinaryDiscreteTensorSpec: (_wide(ms.BinaryDiscreteTensorSpec), DTYPES[::-1]),
    ms.OneHotDiscreteTensorSpec: (_wide(ms.OneHotDiscreteTensorSpec), DTYPES[::-1]),
    ms.MultiOneHotDiscreteTensorSpec: (_multi_one_hot, DTYPES[::-1]),
    ms.NonTensorSpec: (_plain(ms.NonTensorSpec), [None]),
}


@st.composite
def families(draw, *, dynamic=True, non_tensor=True):
    """A function from a batch shape to a strategy for leaves of one class, rank and dtype."""
    classes = [cls for cls in BUILDERS if non_tensor or cls is not ms.NonTensorSpec]
    build, dtypes = BUILDERS[draw(st.sampled_from(classes))]
    dtype, rank = draw(st.sampled_from(dtypes)), draw(st.integers(0, 2))
    sizes = st.sampled_from([2, 1, 3, 0, -1] if dynamic else [2, 1, 3, 0])

    @st.composite
    def family(draw, batch):
        return build(draw, (*batch, *(draw(sizes) for _ in range(rank))), dtype)

    return family


@st.composite
def leaves(draw, batch=(), **options):
    """A leaf of any class and dtype."""
    return draw(draw(families(**options))(batch))


@st.composite
def composites(draw, batch=None, depth=1, **options):
    """A dense composite. With `depth`, it may hold composites and stacks of them."""
    batch = draw(batches) if batch is None else batch
    entries = {}
    for key in draw(st.lists(st.sampled_from(KEYS), max_size=3, unique=True)):
        forms = [leaves(batch, **options)] * 2
        if depth:
            forms.append(composites(batch, depth - 1, **options))
            forms.append(composite_stacks((*batch, 2), depth - 1, **options))
        entries[key] = draw(draw(st.sampled_from(forms)))
    return ms.CompositeSpec(entries, shape=batch)


def _members(draw, models, count):
    """Separate objects, some of which are equal."""
    pool = draw(st.lists(models, min_size=min(count, 2), max_size=min(count, 3)))
    shift = draw(st.integers(0, 1))
    return [pool[(i + shift) % len(pool)].clone() for i in range(count)]


@st.composite
def leaf_stacks(draw, **options):
    """A stack of leaves, or of stacks of them, on any dim; ragged or not."""
    batch = draw(batches)
    models, ndim = draw(families(**options))(batch), len(batch)

    @st.composite
    def stacked(draw, models, dim, count):
        return ms.LazyStackedTensorSpec(*_members(draw, models, count), dim=dim)

    for added in range(draw(st.sampled_from([1, 1, 2]))):
        models = stacked(models, draw(st.integers(0, ndim + added)), draw(counts))
    return draw(models)


@st.composite
def composite_stacks(draw, batch=None, depth=1, **options):
    """A stack of composites, or of stacks of them, on any dim.

    Keys are shared, ragged, exclusive, or hold different classes in different members.
    """
    if batch is None:
        batch = (draw(counts), *draw(batches))
        batch = tuple(draw(st.permutations(batch)))
    dim = draw(st.integers(0, len(batch) - 1))
    inner = batch[:dim] + batch[dim + 1 :]
    if inner and depth and draw(st.integers(0, 2)) == 2:
        models = composite_stacks(inner, depth - 1, **options)
    elif draw(st.booleans()):
        models = composites(inner, depth, **options)
    else:
        models = _relatives(inner, draw(_outlines(depth, options)))
    return ms.LazyStackedCompositeSpec(*_members(draw, models, batch[dim]), dim=dim)


def _outlines(depth, options):
    """The family of each key, so that members agree on class, rank and dtype."""
    entries = families(**options)
    if depth:
        entries = st.one_of(entries, entries, _outlines(depth - 1, options))
    return st.dictionaries(st.sampled_from(KEYS), entries, min_size=1, max_size=3)


@st.composite
def _relatives(draw, batch, outline):
    entries = {
        key: draw(_relatives(batch, family) if isinstance(family, dict) else family(batch))
        for key, family in outline.items()
        if draw(st.integers(0, 2)) < 2
    }
    return ms.CompositeSpec(entries, shape=batch)


@st.composite
def teams(draw, **options):
    """A stack of composites, or of stacks of them, that can be consolidated."""
    batch = draw(batches)
    models, ndim = _relatives(batch, draw(_outlines(1, options))), len(batch)

    @st.composite
    def stacked(draw, models, dim, count):
        return ms.LazyStackedCompositeSpec(*_members(draw, models, count), dim=dim)

    for added in range(draw(st.sampled_from([1, 1, 2]))):
        models = stacked(models, draw(st.integers(0, ndim + added)), draw(counts))
    return draw(models)


def stacks(**options):
    """Any lazy stack."""
    return st.one_of(composite_stacks(**options), leaf_stacks(**options))


def specs(**options):
    """Any spec."""
    any_leaf = batches.flatmap(lambda batch: leaves(batch, **options))
    return st.one_of(any_leaf, composites(**options), stacks(**options))
