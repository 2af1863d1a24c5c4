"""Teams and comparisons that the tests of all views share."""

import torch
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, is_non_tensor

import marlspec as ms
from tests import strategies

Real = ms.UnboundedContinuousTensorSpec
leads = st.sampled_from([(), (2,), (1, 3), (2, 2)])


def agent(width, options, **more):
    return ms.CompositeSpec(observation=Real(width), action=ms.DiscreteTensorSpec(options), **more)


def team():
    """Three kinds at uneven positions, with a ragged, a shared and an exclusive nested key."""
    scout, tank = agent(2, 3), agent(4, 5, radio={"level": ms.BoundedTensorSpec(1, 2, 3)})
    return torch.stack([spec.clone() for spec in (scout, scout, tank, scout, agent(3, 3), tank)])


@st.composite
def flat_teams(draw, **options):
    """One stack, on any dim, whose members agree on each key's class, rank and dtype."""
    stack = draw(strategies.teams(dynamic=False, **options))
    while hasattr(inner := stack.unbind(stack.dim)[0], "kinds"):
        stack = inner
    return stack


def assert_same(found, expected):
    """Equal keys, batch sizes, shapes, dtypes and values, however each side is stored."""
    lazy = [
        x
        for x in (found, expected)
        if isinstance(x, LazyStackedTensorDict) and not is_non_tensor(x)
    ]
    if is_non_tensor(expected):
        assert found.shape == expected.shape
        assert found.tolist() == expected.tolist()
    elif isinstance(expected, torch.Tensor):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert found.tolist() == expected.tolist()
    elif lazy:
        assert found.batch_size == expected.batch_size
        for pair in zip(found.unbind(lazy[0].stack_dim), expected.unbind(lazy[0].stack_dim)):
            assert_same(*pair)
    else:
        assert (set(found.keys()), found.batch_size) == (set(expected.keys()), expected.batch_size)
        for key in expected.keys():
            assert_same(found.get(key), expected.get(key))
