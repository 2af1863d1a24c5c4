"""Apple's GPUs have no float64, so it must not be made on the way unless a spec has it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import marlspec as ms


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) is not torch.float64, function
        return result


@pytest.mark.parametrize(
    ("leaf", "options"),
    [
        (ms.DiscreteTensorSpec(3), 3),
        (ms.MultiDiscreteTensorSpec([2, 3], dtype=torch.int32), 5),
        (ms.OneHotDiscreteTensorSpec(3), 3),
        (ms.MultiOneHotDiscreteTensorSpec([2, 3], dtype=torch.float32), 5),
        (ms.BinaryDiscreteTensorSpec(2), 4),
        (ms.BoundedTensorSpec(0, 5, 2, dtype=torch.int16), None),
        (ms.BoundedTensorSpec(0, [1, torch.inf], dtype=torch.float16), None),
    ],
)
def test_verbs_views_and_heads(leaf, options):
    spec = ms.CompositeSpec(x=leaf)
    flat, mask = ms.Flat(spec), options and {"x": torch.ones(options, dtype=torch.bool)}
    with NoFloat64():
        value = spec.rand(4, mask=mask)
        assert spec.is_in(spec.rand(4))
        assert (spec.project(value.float()) == value).all()
        assert (flat.inverse(flat(value)) == value).all()
        head = ms.distribution(spec, torch.zeros(ms.num_params(spec)), mask)
        assert (head.log_prob(head.sample()) + head.entropy()).isfinite()
        for name in "to_one_hot", "to_categorical":
            if hasattr(leaf, name):
                getattr(leaf, name)(value["x"].half())


def test_scores_that_float32_cant_tell_apart_still_pick_their_largest():
    one_hot = ms.MultiOneHotDiscreteTensorSpec([2, 1])
    for scores in (
        torch.tensor([2**62, 2**62 + 1, -5]),
        torch.tensor([1, 1 + 1e-12, 0], dtype=float),
    ):
        assert one_hot.project(scores).tolist() == [False, True, True]
