"""Heads under `torch.compile(fullgraph=True)`, from specs that no eager call has seen."""

import math

import pytest
import torch
from tensordict import TensorDict
from torch.distributions import kl_divergence
from torch.testing import assert_close

import marlspec as ms

Bounded, Discrete = ms.BoundedTensorSpec, ms.DiscreteTensorSpec


def compiled(function, backend="eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def as_dict(value):
    return value.to_dict() if isinstance(value, TensorDict) else value


def test_every_sort_of_leaf_in_one_composite():
    spec = ms.CompositeSpec(
        index=Discrete(11),
        multi=ms.MultiDiscreteTensorSpec([2, 11]),
        nested={"hot": ms.MultiOneHotDiscreteTensorSpec([3, 11]), "box": Bounded(-11, 2, 2)},
        bits=ms.BinaryDiscreteTensorSpec(11),
        integers=Bounded(9, 11, 1, dtype=torch.int8),
        mixed=Bounded([0, 0, -math.inf, 11], [1, math.inf, math.inf, 11]),
    )
    mask = TensorDict(multi=torch.rand(5, 13) < 0.5, bits=torch.rand(5, 11) < 0.5, batch_size=[5])

    def act(params, mask):
        head = ms.distribution(spec, params, mask)
        action = head.sample()
        return action, head.mode, head.log_prob(action), head.entropy()

    params, results = torch.randn(5, 64), []
    for function in compiled(act), act:
        torch.manual_seed(0)
        results.append(list(map(as_dict, function(params, mask))))
    assert_close(*results)


def test_a_saturated_draw_keeps_its_gradient():
    spec = Bounded(-12, 12, 1)

    def loss(params):
        head, prior = ms.distribution(spec, params), ms.distribution(spec, params.detach())
        return (head.log_prob(head.rsample()) + kl_divergence(head, prior)).sum()

    params = torch.tensor([[40.0, 0]], requires_grad=True)
    compiled(loss, "aot_eager")(params).backward()
    assert params.grad[0, 0].item() == pytest.approx(2)


def test_other_specs_changed_specs_and_other_batch_sizes():
    first = ms.LazyStackedCompositeSpec(*[ms.CompositeSpec(a=Bounded(0, 2, 1)) for _ in range(2)])
    second = ms.CompositeSpec(a=Bounded(0, 4, (2, 1)), shape=(2,))
    mode = compiled(lambda spec, params: ms.distribution(spec, params).mode["a"])
    assert mode(first, torch.zeros(3, 2, 2)).tolist() == [[[1], [1]]] * 3
    assert mode(second, torch.zeros(4, 2, 2)).tolist() == [[[2], [2]]] * 4
    second["a"] = Bounded(0, 6, (2, 1))
    assert mode(second, torch.zeros(5, 2, 2)).tolist() == [[[3], [3]]] * 5


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, given):
        return self.function(given)


@pytest.mark.parametrize(("strict", "n"), [(False, 13), (True, 14)])
def test_export_with_any_batch_size_and_eager_calls_after_it(strict, n):
    spec = ms.CompositeSpec(
        index=Discrete(n),
        multi=ms.MultiDiscreteTensorSpec([2, n]),
        nested={"hot": ms.MultiOneHotDiscreteTensorSpec([3, n]), "box": Bounded(-n, 2, 2)},
        bits=ms.BinaryDiscreteTensorSpec(n),
        integers=Bounded(n - 2, n, 1, dtype=torch.int8),
        mixed=Bounded([0, 0, -math.inf, n], [1, math.inf, math.inf, n]),
    )

    def act(params):
        head = ms.distribution(spec, params, {"multi": params[:, : n + 2] > 0})
        return head.mode.to_dict(), head.log_prob(head.mode), head.entropy()

    params, sizes = torch.randn(5, 4 * n + 20), [{0: torch.export.Dim("batch")}]
    program = torch.export.export(Module(act), (params[:3],), dynamic_shapes=sizes, strict=strict)
    assert_close(program.module()(params), act(params))
