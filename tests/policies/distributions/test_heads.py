import itertools
import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import distributions as reference
from torch.testing import assert_close

import marlspec as ms
from tests import strategies

Real, Bounded, Discrete = (
    ms.UnboundedContinuousTensorSpec,
    ms.BoundedTensorSpec,
    ms.DiscreteTensorSpec,
)
OPTIONS = {"dynamic": False, "non_tensor": False}
T, F = True, False


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@given(
    spec=strategies.leaves(**OPTIONS) | strategies.composites(depth=0, **OPTIONS),
    lead=strategies.batches,
    size=st.sampled_from([0.0, 1.0, 1e4]),
)
def test_samples_are_in_the_spec_and_all_stays_finite(spec, lead, size):
    try:
        width = ms.num_params(spec)
    except ms.SpecError as error:
        assert "integers to pick from" in str(error) or "UnboundedDiscrete" in str(error)
        assume(False)
    batch = (*lead, *spec.shape) if isinstance(spec, ms.CompositeSpec) else lead
    params = (torch.randn(*batch, width) * size).requires_grad_()
    head = ms.distribution(spec, params)
    for value, front in (head.sample((2,)), (2,)), (head.mode, ()):
        spec.assert_is_in(value)
        assert value.shape == (*front, *lead, *spec.shape)
        assert head.log_prob(value).shape == (*front, *batch)
    assert head.entropy().shape == batch
    total = head.log_prob(head.sample()).sum() + head.entropy().sum() + params.sum()
    total.backward()
    assert total.isfinite()
    assert params.grad.isfinite().all()


def test_closed_forms():
    p = torch.randn(4, 6)
    scale = torch.nn.functional.softplus(p[:, 3:]) / math.log(2)
    normal = reference.Independent(reference.Normal(p[:, :3], scale), 1)
    for spec, expected in [
        (Discrete(6), reference.Categorical(logits=p)),
        (ms.OneHotDiscreteTensorSpec(6), reference.OneHotCategorical(logits=p)),
        (
            Discrete(3, (2,)),
            reference.Independent(reference.Categorical(logits=p.view(4, 2, 3)), 1),
        ),
        (ms.BinaryDiscreteTensorSpec(6), reference.Independent(reference.Bernoulli(logits=p), 1)),
        (Real(3), normal),
        (Bounded(-torch.finfo().max, torch.finfo().max, 3), normal),
    ]:
        head, value = ms.distribution(spec, p), expected.sample((5,))
        assert_close(
            head.log_prob(value.to(spec.dtype)), expected.log_prob(value), atol=2e-3, rtol=2e-3
        )
        assert_close(head.entropy(), expected.entropy(), atol=2e-3, rtol=0)
        assert_close(head.mode.float(), expected.mode.float())


@pytest.mark.parametrize(
    ("spec", "mask", "legal"),
    [
        (Discrete(3), [T, F, T], [0, 2]),
        (Discrete(3), [F, F, F], [0, 1, 2]),
        (ms.MultiDiscreteTensorSpec([2, 3]), [F, F, F, T, T], [[0, 1], [0, 2], [1, 1], [1, 2]]),
        (ms.MultiOneHotDiscreteTensorSpec([1, 3]), [T, T, T, F], [[1, 1, 0, 0], [1, 0, 1, 0]]),
        (ms.BinaryDiscreteTensorSpec(2), [T, F], [[0, 0], [1, 0]]),
        (ms.BinaryDiscreteTensorSpec(2), [F, T, T, T], [[1, 0], [1, 1]]),
        (Discrete(2, (2,)), [[T, T], [F, T]], [[0, 1], [1, 1]]),
        (
            Bounded([-1, 4], [0, 5], dtype=torch.int8),
            None,
            list(itertools.product([-1, 0], [4, 5])),
        ),
    ],
)
def test_frequencies_match_log_prob_and_only_legal_values_occur(spec, mask, legal):
    params = torch.randn(ms.num_params(spec))
    head = ms.distribution(spec, params, None if mask is None else torch.tensor(mask))
    values, samples = torch.tensor(legal).to(spec.dtype), head.sample((20_000,))
    hits = (samples[:, None] == values).reshape(20_000, len(legal), -1).all(-1)
    probs = head.log_prob(values).exp()
    assert hits.any(-1).all()
    assert_close(probs.sum(), torch.tensor(1.0))
    assert_close(hits.float().mean(0), probs, atol=0.015, rtol=0)
    assert_close(head.entropy(), -(probs * probs.log()).sum())
    assert torch.equal(head.mode, values[probs.argmax()])


def test_a_masked_option_has_probability_zero_whatever_its_logit():
    params = torch.tensor([[-1e30, 1e30, -1e30]] * 2, requires_grad=True)
    head = ms.distribution(Discrete(3), params, torch.tensor([[T, F, F], [F, F, F]]))
    log_prob = head.log_prob(torch.tensor(1))
    (log_prob + head.entropy()).sum().backward()
    assert log_prob.exp().tolist() == [0, 1]
    assert log_prob.isfinite().all()
    assert params.grad.isfinite().all()
    assert head.sample().tolist() == [0, 1]


@pytest.mark.parametrize(("low", "high"), [(-1, 3), (2, math.inf), (-math.inf, -2)])
def test_a_squashed_density_matches_its_samples(low, high):
    head = ms.distribution(Bounded(low, high, (), dtype=torch.float64), torch.tensor([0.4, -0.3]))
    grid = torch.linspace(max(low, -12), min(high, 12), 20_001, dtype=torch.float64)[1:-1]
    log_density, samples = head.log_prob(grid), head.sample((20_000,))

    def mean(x):
        return torch.trapezoid(log_density.exp() * x, grid).item()

    assert mean(1) == pytest.approx(1, abs=1e-3)
    assert mean(grid) == pytest.approx(samples.mean().item(), abs=0.03)
    assert mean(-log_density) == pytest.approx(head.entropy().item(), abs=1e-3)
    assert mean(grid < head.mode) == pytest.approx(0.5, abs=1e-3)


def test_log_prob_on_the_bounds_is_finite_and_rsample_has_gradients():
    spec, params = Bounded([0, 0, 5], [1, math.inf, 5]), torch.zeros(6, requires_grad=True)
    head = ms.distribution(spec, params)
    assert head.log_prob(torch.tensor([[0.0, 0, 5], [1, 0, 5]])).isfinite().all()
    head.rsample().sum().backward()
    assert (params.grad != 0).tolist() == [T, T, F] * 2


def test_a_composite_is_the_product_of_its_leaves():
    spec = ms.CompositeSpec(gear=Discrete(3), arm={"turn": Bounded(-1, 1, 2), "grip": Discrete(2)})
    params, legal = torch.randn(5, 9), torch.tensor([F, T])
    head = ms.distribution(spec, params, {"arm": {"grip": legal}, "observation": legal})
    value = head.sample()
    shares = zip(spec.items(True, True), params.split([3, 4, 2], -1), [None, None, legal])
    parts = {key: ms.distribution(leaf, share, mask) for (key, leaf), share, mask in shares}
    assert_close(head.log_prob(value), sum(p.log_prob(value[key]) for key, p in parts.items()))
    assert_close(head.entropy(), sum(part.entropy() for part in parts.values()))


@pytest.mark.parametrize(
    "leaves",
    [
        (Discrete(2), Discrete(4)),
        (Bounded(0, 1, 1), Bounded(-3, 2, 2)),
        (Bounded(1, 2, 1, dtype=torch.int64), Bounded(-3, 2, 2, dtype=torch.int64)),
    ],
)
def test_one_head_for_a_padded_team_gives_each_agent_its_own_actions(leaves):
    stack = torch.stack([ms.CompositeSpec(action=leaf) for leaf in leaves])
    view = ms.Padded(stack)
    params = torch.zeros(50, 2, ms.num_params(view.spec))
    head = ms.distribution(view.spec, params, view.action_mask)
    stack.assert_is_in(view.inverse(head.sample()))
    own = [ms.distribution(leaf, torch.zeros(ms.num_params(leaf))).entropy() for leaf in leaves]
    assert_close(head.entropy()[0], torch.stack(own))
    as_leaf = ms.distribution(view.spec["action"], params, view.action_mask.get("action"))
    assert_close(as_leaf.entropy(), head.entropy())


@pytest.mark.parametrize(
    ("spec", "params", "mask", "message"),
    [
        (Discrete(3), torch.zeros(2, 4), None, r"ends in \(3,\), found \(2, 4\)"),
        (Discrete(3), torch.zeros(3).long(), None, "expected a vector of floats"),
        (Discrete(3), torch.zeros(3), torch.ones(2).bool(), r"mask of shape \(3,\), found \(2,\)"),
        (Discrete(3), torch.zeros(3), torch.ones(3), "mask of dtype bool"),
        (Real(1), torch.zeros(2), torch.ones(1).bool(), "expected no mask"),
        (ms.CompositeSpec(a=Discrete(2)), torch.zeros(2), {"b": None}, "one of 'a', found 'b'"),
        (ms.CompositeSpec(a=Real(-1)), torch.zeros(2), None, "key 'a'.*dynamic"),
        (ms.NonTensorSpec(), torch.zeros(2), None, "a finite set of options"),
        (torch.stack([Discrete(2), Discrete(3)]), torch.zeros(3), None, "a view's spec"),
    ],
)
def test_misuse_is_explained(spec, params, mask, message):
    with pytest.raises(ms.SpecError, match=message):
        ms.distribution(spec, params, mask)


@pytest.mark.parametrize("spec", [Real(2), ms.BinaryDiscreteTensorSpec(2)])
def test_log_prob_refuses_a_value_that_would_only_broadcast(spec):
    with pytest.raises(ms.SpecError, match=r"ends in \(2,\)"):
        ms.distribution(spec, torch.zeros(ms.num_params(spec))).log_prob(torch.zeros(3, 1))
