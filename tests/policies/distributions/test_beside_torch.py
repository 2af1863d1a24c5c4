"""Heads beside torch's own distributions, in value and in gradient."""

import math
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import distributions as reference
from torch.distributions import kl_divergence
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor

import marlspec as ms

Real, Bounded, Discrete = (
    ms.UnboundedContinuousTensorSpec,
    ms.BoundedTensorSpec,
    ms.DiscreteTensorSpec,
)
T, F = True, False
MIXED = ms.CompositeSpec(gear=Discrete(3), arm={"turn": Bounded(-1, 1, 2), "grip": Discrete(2)})
SPECS = [
    Discrete(3),
    Discrete(3, (2,)),
    ms.MultiDiscreteTensorSpec([2, 3]),
    ms.OneHotDiscreteTensorSpec(3),
    ms.MultiOneHotDiscreteTensorSpec([2, 3]),
    ms.BinaryDiscreteTensorSpec(2),
    Bounded([-1, 4], [0, 6], dtype=torch.int8),
    Real(2),
    Bounded([0, 0, -math.inf, 5], [1, math.inf, math.inf, 5]),
    MIXED,
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(params):
    loc, raw = params.chunk(2, -1)
    return reference.Normal(loc, torch.nn.functional.softplus(raw) * 0.9999 / math.log(2) + 1e-4)


def squashed(params, low, high):
    tanh, softplus, affine = (
        partial(transform, cache_size=1)
        for transform in (
            reference.TanhTransform,
            reference.SoftplusTransform,
            reference.AffineTransform,
        )
    )
    if math.isfinite(low + high):
        maps = [tanh(), affine((low + high) / 2, (high - low) / 2)]
    elif math.isfinite(low):
        maps = [softplus(), affine(low, 1.0)]
    else:
        maps = [affine(0.0, -1.0), softplus(), affine(high, -1.0)] * math.isfinite(high)
    return reference.Independent(reference.TransformedDistribution(normal(params), maps), 1)


def scored(make, params):
    torch.manual_seed(1)
    params = params.clone().requires_grad_()
    head = make(params)
    value = head.rsample()
    log_prob = head.log_prob(value)
    return value.float(), log_prob, *torch.autograd.grad(log_prob.sum(), params)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("low", "high"), [(-1, 1), (0, 8), (2, math.inf), (-math.inf, -2), (-math.inf, math.inf)]
)
def test_the_score_of_a_draw_is_right_out_to_saturation(low, high, dtype):
    locs = torch.tensor([-200, -40, -10, -1, 0, 0.5, 4.5, 10, 40, 200])
    params = torch.cartesian_prod(locs, torch.tensor([-2.0, 0, 3]))
    value, *found = scored(partial(ms.distribution, Bounded(low, high, 1, dtype=dtype)), params)
    exact, *expected = scored(partial(squashed, low=low, high=high), params)
    assert_close(value.to(dtype), exact.to(dtype))
    assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_far_out_the_entropy_term_pulls_the_location_back():
    params = torch.tensor([[10.0, 0], [1e6, 0]])
    _, log_prob, gradient = scored(partial(ms.distribution, Bounded(-1, 1, 1)), params)
    assert_close(gradient[:, 0], torch.tensor([2.0, 2.0]))
    assert_close(log_prob, 2 * params[:, 0] - 2.8, atol=2, rtol=1e-6)


def test_earlier_draws_and_those_in_a_composite_are_scored_by_their_origin():
    spec = ms.CompositeSpec(arm={"turn": Bounded(-1, 1, 1)})
    head = ms.distribution(spec, torch.tensor([40.0, -9]))
    first, second = head.rsample(), head.rsample((3,))
    assert (head.log_prob(first) > 70).all()
    assert (head.log_prob(second) > 70).all()


def test_a_copy_of_a_draw_is_scored_as_the_draw_unless_it_is_detached():
    params = torch.tensor([[40.0, 0], [0.3, 0]], requires_grad=True)
    head = ms.distribution(Bounded(-1, 1, 1), params)
    value, _ = head.rsample(), head.rsample()

    def gradient(head, value):
        return torch.autograd.grad(head.log_prob(value).sum(), params, retain_graph=True)

    assert_close(head.log_prob(value.clone()), head.log_prob(value))
    assert_close(gradient(head, value.clone()), gradient(head, value))
    later = ms.distribution(Bounded(-1, 1, 1), params)
    assert_close(gradient(head, value.detach()), gradient(later, value.detach()))


def test_options_are_drawn_as_by_torch_also_under_vmap_and_never_from_nan():
    def draw(params):
        return ms.distribution(ms.DiscreteTensorSpec(5), params).sample()

    params, drawn = torch.randn(50, 5), []
    for each in draw, torch.vmap(draw, randomness="different"), lambda x: x.exp().multinomial(1):
        torch.manual_seed(0)
        drawn.append(each(params).flatten().tolist())
    assert drawn[0] == drawn[1] == drawn[2]
    params[7, 2] = math.nan
    with pytest.raises(RuntimeError, match="expected finite params"):
        draw(params)


def test_a_draw_that_was_changed_in_place_is_scored_as_it_is_now():
    head = ms.distribution(Bounded(-1, 1, 1), torch.tensor([[10.0, 0]] * 2))
    value = head.rsample()
    before = head.log_prob(value)
    value[0] = 0.5
    assert_close(head.log_prob(value), torch.stack([head.log_prob(value.clone())[0], before[1]]))


def test_a_stored_sample_gets_the_same_score_from_a_later_head():
    spec, params = Bounded(-1, 1, 1, dtype=torch.float16), torch.tensor([[4.5, -2], [10.0, 0]])
    head = ms.distribution(spec, params)
    value = head.sample()
    assert_close(head.log_prob(value), ms.distribution(spec, params).log_prob(value.clone()))
    assert head.log_prob(torch.ones(1).half())[0] == pytest.approx(8.4, abs=0.1)


@pytest.mark.parametrize(("low", "high"), [(-1, 3), (2, math.inf), (-math.inf, -2)])
def test_the_score_of_a_given_value_and_its_gradients(low, high):
    spec, params = Bounded(low, high, 2), torch.randn(4, 4, requires_grad=True)
    value = spec.rand(4).requires_grad_()
    found, expected = (
        head.log_prob(value)
        for head in (ms.distribution(spec, params), squashed(params, low, high))
    )
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(x.sum(), [params, value]) for x in (found, expected))
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("spec", "value", "score"),
    [
        (Bounded(-1, 1, 2), [0, 1e6], -math.inf),
        (Bounded(-1, 1, 2, dtype=torch.float16), [-1.01, 0], -math.inf),
        (Bounded(0, math.inf, 1), [-1e-9], -math.inf),
        (Bounded([0, 5], [1, 5]), [0.5, 4], -math.inf),
        (Discrete(3), 3, -1e9),
        (Discrete(3), 1.5, -1e9),
        (ms.MultiDiscreteTensorSpec([2, 3]), [2, 0], -1e9),
        (ms.OneHotDiscreteTensorSpec(3), [0, 0, 0], -1e9),
        (ms.MultiOneHotDiscreteTensorSpec([1, 2]), [1, 1, 1], -1e9),
    ],
)
def test_a_value_outside_the_spec_has_probability_zero(spec, value, score):
    params, value = torch.zeros(ms.num_params(spec), requires_grad=True), torch.tensor(value)
    head = ms.distribution(spec, params)
    assert head.log_prob(value).item() == pytest.approx(score)
    assert torch.autograd.grad(head.log_prob(value), params)[0].isfinite().all()
    assert not head.support.check(value)


@pytest.mark.parametrize("spec", [Bounded(-1, 1, 1), Bounded(0, math.inf, 1), Real(1)])
def test_nan_is_never_scored_as_a_number(spec):
    assert ms.distribution(spec, torch.zeros(2)).log_prob(torch.tensor([math.nan])).isnan()


@pytest.mark.parametrize(
    ("spec", "make", "moments"),
    [
        (Discrete(6), lambda p: reference.Categorical(logits=p), ()),
        (
            ms.OneHotDiscreteTensorSpec(6),
            lambda p: reference.OneHotCategorical(logits=p),
            ("mean", "variance", "probs", "logits"),
        ),
        (
            ms.BinaryDiscreteTensorSpec(6),
            lambda p: reference.Independent(reference.Bernoulli(logits=p), 1),
            ("mean", "variance", "stddev"),
        ),
        (Real(3), lambda p: reference.Independent(normal(p), 1), ("mean", "variance", "stddev")),
        (Bounded(-1, 3, 3), lambda p: reference.Independent(normal(p), 1), ()),
    ],
)
def test_moments_and_divergences(spec, make, moments):
    params = torch.randn(2, 4, 6, requires_grad=True)
    results = []
    for build in partial(ms.distribution, spec), make:
        p, q = build(params[0]), build(params[1])
        values = [kl_divergence(p, q), *(getattr(p, name) for name in moments)]
        total = sum(value.square().sum() for value in values)
        results.append([*values, *torch.autograd.grad(total, params)])
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("spec", SPECS[:7], ids=repr)
def test_the_moments_of_options_are_those_of_their_samples(spec):
    head = ms.distribution(spec, torch.randn(ms.num_params(spec)))
    samples = head.sample((20_000,)).float()
    assert_close(head.mean, samples.mean(0), atol=0.02, rtol=0)
    assert_close(head.variance, samples.var(0), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("spec", "mask", "probs"),
    [
        (Discrete(2, (2,)), [[T, T], [F, T]], [[0.5, 0.5], [0, 1]]),
        (ms.MultiDiscreteTensorSpec([1, 3]), [T, T, F, T], [1, 0.5, 0, 0.5]),
        (ms.BinaryDiscreteTensorSpec(2), [T, T, F, T], [0.5, 0.5, 0, 1]),
    ],
)
def test_probs_lie_as_the_mask_does(spec, mask, probs):
    spec, mask = ms.CompositeSpec(a=spec), {"a": torch.tensor(mask)}
    params = torch.zeros(3, ms.num_params(spec))
    head, free = ms.distribution(spec, params, mask), ms.distribution(spec, params)
    assert head.probs["a"].tolist() == [probs] * 3
    assert_close(head.logits["a"].exp(), head.probs["a"])
    assert kl_divergence(head, free).isfinite().all()
    assert kl_divergence(free, head).isinf().all()
    assert not kl_divergence(head, head).any()


def test_what_has_no_closed_form_or_no_meaning_is_refused():
    params = torch.zeros(2)
    head = ms.distribution(Bounded(-1, 1, 1), params)
    with pytest.raises(NotImplementedError, match="no mean in closed form"):
        _ = head.mean
    with pytest.raises(ms.SpecError, match="heads of one spec"):
        kl_divergence(head, ms.distribution(Bounded(0, 1, 1), params))
    with pytest.raises(ms.SpecError, match="heads of one spec"):
        kl_divergence(*(ms.distribution(ms.CompositeSpec({n: Real(1)}), params) for n in "ab"))
    with pytest.raises(ms.SpecError, match="can't expand"):
        head.expand((2,)).expand((3,))


@pytest.mark.parametrize("spec", SPECS, ids=range(len(SPECS)))
def test_expand_support_and_empty_batches(spec):
    params = torch.randn(1, ms.num_params(spec))
    head = ms.distribution(spec, params).expand((3, 2))
    whole = ms.distribution(spec, params.expand(3, 2, -1))
    value = head.sample((4,))
    assert head.batch_shape == (3, 2)
    assert head.support.check(value).tolist() == torch.ones(4, 3, 2).bool().tolist()
    assert_close(head.log_prob(value), whole.log_prob(value))
    assert_close(kl_divergence(head, whole), torch.zeros(3, 2))
    empty = ms.distribution(spec, params[:0])
    assert empty.log_prob(empty.sample()).shape == empty.entropy().shape == (0,)
    assert head.sample((0,)).shape[:3] == (0, 3, 2)


@pytest.mark.parametrize("spec", SPECS, ids=range(len(SPECS)))
def test_torchrls_actor_takes_the_mode_by_default(spec):
    is_leaf = not isinstance(spec, ms.CompositeSpec)
    actor = ProbabilisticActor(
        TensorDictModule(torch.nn.Identity(), ["observation"], ["params"]),
        in_keys=["params"],
        out_keys=["action"] if is_leaf else list(spec.keys(True, True)),
        distribution_class=partial(ms.distribution, spec),
    )
    params = torch.randn(5, ms.num_params(spec))
    data = actor(TensorDict(observation=params, batch_size=[5]))
    found = data["action"] if is_leaf else data.select(*spec.keys())
    assert (found == ms.distribution(spec, params).mode).all()


def test_a_head_follows_a_change_of_its_spec():
    spec = ms.CompositeSpec(a=Discrete(2), b={"c": Discrete(3)})
    assert ms.num_params(spec) == 5
    spec["b"]["c"] = Bounded(4, 5, 2)
    assert spec.is_in(ms.distribution(spec, torch.zeros(6)).sample())
    swapped = ms.CompositeSpec(b=spec["b"], a=spec["a"])
    assert ms.distribution(swapped, torch.tensor([0.0, 0, 0, 0, 0, 9])).mode["a"] == 1


def test_a_head_first_built_for_inference_still_trains():
    for spec in Bounded([-7, 0], [7, math.inf]), ms.MultiDiscreteTensorSpec([7, 1, 3]):
        params = torch.zeros(ms.num_params(spec), dtype=torch.float64, requires_grad=True)
        with torch.inference_mode():
            value = ms.distribution(spec, params).sample()
        head = ms.distribution(spec, params)
        (head.log_prob(value.clone()) + head.entropy()).backward()
        assert params.grad.any()
