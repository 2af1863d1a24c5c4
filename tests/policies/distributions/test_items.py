"""The heads over lists, each held to a loop with an ordinary head for each list or item."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

import marlspec as ms

Bounded, Discrete = ms.BoundedTensorSpec, ms.DiscreteTensorSpec
N = 6
LENGTHS = [[3, 0, 1, 6, 0], [[0, 2], [4, 4], [1, 0]], [0, 0], [], 3]
# The spec of a list, and that of its item.
ACTIONS = [
    (Discrete(3, (-1,)), Discrete(3)),
    (ms.MultiDiscreteTensorSpec([2, 4], (-1, 2)), ms.MultiDiscreteTensorSpec([2, 4])),
    (ms.OneHotDiscreteTensorSpec(3, (-1, 3)), ms.OneHotDiscreteTensorSpec(3)),
    (ms.BinaryDiscreteTensorSpec(2, (-1, 2)), ms.BinaryDiscreteTensorSpec(2)),
    (Bounded([0, -3], [1, math.inf], (-1, 2)), Bounded([0, -3], [1, math.inf])),
    (ms.UnboundedContinuousTensorSpec((-1,)), ms.UnboundedContinuousTensorSpec(())),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def params_for(lengths, *item):
    lengths = torch.tensor(lengths, dtype=torch.int64)
    values = torch.randn(int(lengths.sum()), *item, requires_grad=True)
    return ms.Ragged(values, lengths), values


def lists_in(lists):
    return lists.values().split(lists.lengths().flatten().tolist()) if lists.numel() else []


def assert_same(found, expected, values):
    """A result equals a loop's numbers, and so does the gradient of a weighted sum of them."""
    nothing = values.sum() * 0
    expected = torch.stack([nothing, *(nothing + x for x in expected)])[1:].view(found.shape)
    assert_close(found, expected)
    weights = torch.randn(found.shape)
    assert_close(
        *(torch.autograd.grad(x, values, weights, retain_graph=True) for x in (found, expected))
    )


def categorical(scores, legal):
    if not len(scores):
        return Categorical(torch.ones(1))
    legal = legal[: len(scores)]
    return Categorical(logits=scores.masked_fill(~legal, -1e9) if legal.any() else scores)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("masked", ["not", "by option", "all alike", "by item"])
def test_a_pick_is_a_categorical_for_each_list(lengths, masked):
    (params, values), (others, _) = params_for(lengths), params_for(lengths)
    legal = torch.rand(*params.shape, N) < (2 if masked == "not" else 0.5)
    mask = None if masked == "not" else legal
    if masked == "all alike":
        mask = torch.tensor([False, True, True, False, True, False])
        legal = mask.expand_as(legal)
    if masked == "by item":
        mask = params.with_values(legal[torch.arange(N) < params.lengths()[..., None]])
    head, other = (ms.distribution(Discrete(N), own, mask) for own in (params, others))
    loop, other_loop = (
        list(map(categorical, lists_in(own), legal.reshape(-1, N))) for own in (params, others)
    )
    action = head.sample()
    assert action.shape == params.shape and head.support.check(action).all()
    assert head.mode.flatten().tolist() == [int(one.mode) for one in loop]
    scores = [one.log_prob(pick) for one, pick in zip(loop, action.flatten())]
    assert all(score > -20 for score in scores)
    assert_same(head.log_prob(action), scores, values)
    assert_same(head.entropy(), [one.entropy() for one in loop], values)
    assert_same(kl_divergence(head, other), list(map(kl_divergence, loop, other_loop)), values)
    means = [one.probs @ torch.arange(len(one.probs)).float() for one in loop]
    assert_same(head.mean, means, values)
    squares = [one.probs @ torch.arange(len(one.probs)).float().square() for one in loop]
    assert_same(head.variance, [a - b**2 for a, b in zip(squares, means)], values)
    for probs, one in zip(lists_in(head.probs), loop):
        assert_close(probs, one.probs[: len(probs)])


def test_picks_are_drawn_by_their_probabilities():
    scores = ms.Ragged(torch.tensor([1.0, 2, 9, 5, 1, 3, 4]).log(), [4, 0, 3])
    head = ms.distribution(Discrete(4), scores, torch.tensor([True, True, False, True]))
    drawn = head.sample((4000,))
    shares = torch.nn.functional.one_hot(drawn).float().mean(0)
    expected = torch.tensor([[1, 2, 0, 5], [8, 0, 0, 0], [2, 6, 0, 0]]) / 8
    assert_close(shares, expected, atol=0.03, rtol=0)
    assert_close(head.log_prob(drawn).exp(), expected[torch.arange(3), drawn])


def test_a_pick_beyond_its_list_scores_like_a_masked_one():
    params, values = params_for([2, 0, 2, 2], 1)
    scores = ms.distribution(Discrete(N), params).log_prob(torch.tensor([2, 1, -1, 0.5]))
    scores.sum().backward()
    assert scores.isfinite().all() and not scores.exp().any() and not values.grad.any()


def test_a_pick_takes_huge_scores_ties_a_minibatch_and_any_n():
    scores = ms.Ragged(torch.tensor([-1e30, -1e30, 7, 1e30, -math.inf]), [2, 3])
    head = ms.distribution(Discrete(2**30, dtype=torch.int32), scores[torch.tensor([1, 0, 1])])
    assert_close(head.mode, torch.tensor([1, 0, 1], dtype=torch.int32))
    assert_close(head.entropy(), torch.tensor([0, math.log(2), 0]))


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(("spec", "item"), ACTIONS)
def test_acting_for_each_item_is_a_head_for_each(lengths, spec, item):
    width = ms.num_params(item)
    assert ms.num_params(spec) == width
    (params, values), (others, _) = params_for(lengths, width), params_for(lengths, width)
    head, other = ms.distribution(spec, params), ms.distribution(spec, others)
    loop, other_loop = (
        [[ms.distribution(item, row) for row in rows] for rows in lists_in(own)]
        for own in (params, others)
    )
    action = head.sample()
    assert torch.equal(action.lengths(), params.lengths()) and head.support.check(action).all()
    assert all(spec.is_in(own) for own in lists_in(action))
    for found, ones in zip(lists_in(head.mode), loop):
        assert_close(list(found), [one.mode for one in ones])
    pairs = zip(loop, lists_in(action))
    scores = [sum(one.log_prob(x) for one, x in zip(ones, own)) for ones, own in pairs]
    assert_same(head.log_prob(action), scores, values)
    assert_same(head.entropy(), [sum(one.entropy() for one in ones) for ones in loop], values)
    divergences = [sum(map(kl_divergence, p, q)) for p, q in zip(loop, other_loop)]
    assert_same(kl_divergence(head, other), divergences, values)
    several = head.sample((2,))
    assert_close(head.log_prob(several), head.expand(several.shape).log_prob(several))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_saturated_draw_for_each_item_keeps_its_gradient(shape):
    values = torch.tensor([[40.0, 0]] * 3, requires_grad=True)
    head = ms.distribution(Bounded(-1, 1, (-1, 1)), ms.Ragged(values, [2, 0, 1]))
    assert head.has_rsample
    head.log_prob(head.rsample(shape).clone()).sum().backward()
    assert_close(values.grad[:, 0], torch.full((3,), 2.0 * math.prod(shape)))


def test_a_mask_holds_for_all_items_of_its_list_or_for_one():
    params, legal = params_for([2, 0, 1], 3)[0], torch.eye(3, dtype=torch.bool)
    for mask, expected in [
        (legal, [[0, 0], [], [2]]),
        (legal[1], [[1, 1], [], [1]]),
        (params.with_values(legal), [[0, 1], [], [2]]),
    ]:
        head = ms.distribution(Discrete(3, (-1,)), params, mask)
        assert head.sample().tolist() == expected
        assert not head.entropy().any()


def test_an_action_may_be_a_list_or_a_plain_tensor():
    head = ms.distribution(Discrete(3, (-1,)), params_for([2, 2], 3)[0])
    action = head.sample()
    for same in list(action), action.padded()[0]:
        assert_close(head.log_prob(same), head.log_prob(action))


def test_a_sequence_of_dicts_shares_out_each_items_params():
    item = spaces.Dict(gear=spaces.Discrete(3), steer=spaces.Box(-1, 1, (1,), np.float32))
    spec = ms.spec_from_space(spaces.Sequence(item, stack=True))
    params, values = params_for([2, 0, 1], ms.num_params(spec))
    head = ms.distribution(spec, params, {"gear": torch.tensor([False, True, True])})
    action = head.sample()
    assert spec.is_in(action) and action["gear"].values().all()
    gear = Categorical(logits=values[:, 1:3]).log_prob(action["gear"].values() - 1)
    steer = ms.distribution(Bounded(-1, 1, 1), values[:, 3:]).log_prob(action["steer"].values())
    assert_same(head.log_prob(action), [x.sum() for x in (gear + steer).split([2, 0, 1])], values)


def test_an_action_of_other_lengths_names_the_key_and_both_numbers():
    head = ms.distribution(ms.CompositeSpec(orders=Discrete(3, (-1,))), params_for([2, 1], 3)[0])
    with pytest.raises(ms.SpecError, match=r"key 'orders'.* length 2, .* found 1 at \[0\]"):
        head.log_prob({"orders": ms.Ragged(torch.zeros(3).long(), [1, 2])})


@pytest.mark.parametrize(
    ("spec", "item", "mask", "message"),
    [
        (ms.CompositeSpec(target=Discrete(2)), (1,), None, "key 'target'.* at most 2 .* one of 3"),
        (Discrete(4), (4,), None, r"shape \(1,\) for each item, found \(4,\)"),
        (Discrete(4), (), torch.ones(2, 3).bool(), r"mask of shape \(2, 4\), found \(2, 3\)"),
        (Discrete(4), (), ms.Ragged(torch.ones(4).bool(), [1, 3]), "length 3, .* found 1"),
        (Discrete(4, (2,)), (), None, "only its first dim dynamic"),
        (Bounded(0, 1, (-1, -1)), (2,), None, "only its first dim dynamic"),
        (Bounded(0, 1, (-1,)), (2,), torch.ones(2).bool(), "expected no mask"),
        (ms.CompositeSpec(a=Discrete(4), b=Discrete(2, (-1,))), (3,), None, "a head for each"),
    ],
)
def test_bad_input(spec, item, mask, message):
    with pytest.raises(ms.SpecError, match=message):
        ms.distribution(spec, params_for([3, 1], *item)[0], mask)


def test_no_item_is_picked_by_nan():
    head = ms.distribution(Discrete(2), ms.Ragged(torch.tensor([0, 1, math.nan]), [1, 2]))
    with pytest.raises(ms.SpecError, match="found NaN"):
        head.sample()
