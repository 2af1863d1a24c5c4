"""What holds for every spec. For stacks, the oracle is the loop over members."""

import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import marlspec as ms
from tests import strategies
from tests.specs import oracle

leads = st.sampled_from([(), (2,), (1, 3), (0,)])
seeds = st.integers(0, 99)

FAMILIES = {
    "leaf": strategies.batches.flatmap(strategies.leaves),
    "composite": strategies.composites(),
    "leaf_stack": strategies.leaf_stacks(),
    "composite_stack": strategies.composite_stacks(),
}


def law(**arguments):
    """Runs a test on each family of specs."""

    def decorate(test):
        @pytest.mark.parametrize("family", FAMILIES)
        @settings(max_examples=settings().max_examples // 2)
        @given(data=st.data())
        def run(family, data):
            spec = data.draw(FAMILIES[family], label="spec")
            test(spec, **{name: data.draw(s, label=name) for name, s in arguments.items()})

        return run

    return decorate


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@law(lead=leads, seed=seeds)
def test_samples_are_finite_and_in_the_spec(spec, lead, seed):
    value = spec.rand(lead, generator=seeded(seed))
    assert spec.violations(value) == []
    assert spec.is_in(value) is True
    for _, _, leaf, x in oracle.tensors(spec, value, len(lead)):
        assert x.shape == (*lead, *map(abs, leaf.shape))
        assert x.dtype is leaf.dtype
        assert x.double().isfinite().all()
        assert oracle.holds(leaf, x)
    assert oracle.same(spec, value, spec.rand(lead, generator=seeded(seed)), len(lead))


@law(lead=leads, fill=st.sampled_from([0, 1]))
def test_filled_values_have_the_form_of_the_spec_and_do_not_overlap(spec, lead, fill):
    value = spec.one(lead) if fill else spec.zero(lead)
    spec.type_check(value)
    for _, _, leaf, x in oracle.tensors(spec, value, len(lead)):
        assert (x.shape, x.dtype) == ((*lead, *map(abs, leaf.shape)), leaf.dtype)
        assert set(oracle.numbers(x).flat) <= {fill}
        x.fill_(1 - fill)


@law(lead=leads, seed=seeds)
def test_checks_blame_the_leaves_that_the_loop_blames(spec, lead, seed):
    value = oracle.spoil(spec, spec.zero(lead), random.Random(seed), len(lead))
    found = oracle.tensors(spec, value, len(lead))
    faulty = sorted((key, index) for key, index, leaf, x in found if not oracle.holds(leaf, x))
    violations = spec.violations(value)
    assert sorted((v.key, v.index) for v in violations) == faulty
    assert spec.is_in(value) is (not faulty)
    assert all(len(str(v).splitlines()) == 1 and "found" in str(v) for v in violations)
    if faulty:
        with pytest.raises(ms.SpecError) as caught:
            spec.assert_is_in(value)
        assert caught.value.violations == violations


JUNK = [None, 3, "text", [], [None], {}, {"obs": None}, np.zeros(2), torch.zeros(()), object()]
JUNK += [torch.zeros(2, 2).to_sparse(), torch.zeros(2, dtype=torch.complex64)]


@law(other=st.sampled_from(JUNK) | strategies.specs().map(lambda spec: spec.zero()))
def test_checks_never_raise_and_never_disagree(spec, other):
    assert spec.is_in(other) is (spec.violations(other) == [])


@law(lead=leads, seed=seeds)
def test_project_is_idempotent_and_agrees_with_the_loop(spec, lead, seed):
    n = len(lead)
    value, before = (oracle.spoil(spec, spec.zero(lead), random.Random(seed), n) for _ in "ab")
    result = spec.project(value)
    assert spec.violations(result) == []
    assert oracle.same(spec, spec.project(result), result, n)
    for (_, _, leaf, x), (*_, old), (*_, new) in zip(
        *(oracle.tensors(spec, each, n) for each in (value, before, result)), strict=True
    ):
        assert oracle.same(leaf, new, x if oracle.holds(leaf, x) else leaf.project(x))
        new.fill_(1)
        assert str(x.tolist()) == str(old.tolist())


@law(lead=st.sampled_from([(), (2,), (1, 3)]), seed=seeds)
def test_encode_undoes_to_numpy(spec, lead, seed):
    value = spec.rand(lead, generator=seeded(seed))
    result = spec.encode(spec.to_numpy(value))
    assert spec.violations(result) == []
    found = oracle.tensors(spec, value, len(lead))
    if found:
        assert oracle.same(spec, result, value, len(lead))


@law()
def test_copies_are_equal_and_work(spec):
    spec.rand()
    for twin in spec.clone(), copy.deepcopy(spec), pickle.loads(pickle.dumps(spec)):
        assert type(twin) is type(spec)
        assert twin is not spec
        assert twin == spec
        assert oracle.same(spec, twin.rand(generator=seeded(0)), spec.rand(generator=seeded(0)))
    assert repr(spec.clone()) == repr(spec)
    assert spec != spec.unsqueeze(0)


@law()
def test_to_reaches_every_leaf(spec):
    moved = spec.to("meta")
    assert all(leaf.device.type == "meta" for _, _, leaf, _ in oracle.leaves(moved, spec.zero()))
    doubled = spec.to(torch.float64)
    assert all(x.dtype is torch.float64 for *_, x in oracle.tensors(doubled, doubled.rand()))


@law()
def test_is_dynamic_looks_at_every_leaf(spec):
    found = oracle.leaves(spec, spec.zero())
    assert spec.is_dynamic is any(-1 in leaf.shape for _, _, leaf, _ in found)


@law(lead=st.sampled_from([(1,), (2,), (2, 3)]))
def test_expand_holds_what_rand_gives_with_leading_dims(spec, lead):
    expanded = spec.expand(*lead, *spec.shape)
    assert expanded.shape == (*lead, *spec.shape)
    assert expanded.violations(spec.rand(lead)) == []
    assert spec.violations(expanded.rand()) == []
    for _ in lead:
        expanded = expanded.unbind(0)[-1]
    assert expanded == spec


def batch_ndim(spec):
    """How many leading dims have a fixed size and hold no options."""
    return next((i for i, n in enumerate(spec.shape[: spec._free_ndim]) if n < 0), spec._free_ndim)


def cells(spec, ndim):
    """The spec at each position of the first `ndim` dims, in row-major order."""
    return [c for part in spec.unbind(0) for c in cells(part, ndim - 1)] if ndim else [spec]


@law(choice=seeds)
def test_shape_verbs_keep_the_spec_at_each_position(spec, choice):
    ndim = batch_ndim(spec)
    assume(0 not in spec.shape[:ndim])
    before, dim = cells(spec, ndim), choice % (ndim + 1)
    batch, rest = spec.shape[:ndim], spec.shape[ndim:]
    wider = spec.unsqueeze(dim)
    assert wider.squeeze(dim).shape == spec.shape
    results = [(wider, (*batch[:dim], 1, *batch[dim:])), (wider.squeeze(dim), batch)]
    if ndim:
        flat = spec.flatten(0, ndim - 1)
        results += [(flat, (math.prod(batch),)), (flat.unflatten(0, batch), batch)]
        if -1 not in rest:
            results.append((spec.reshape(*batch[::-1], *rest), batch[::-1]))
    for result, shape in results:
        assert result.shape == (*shape, *rest)
        assert cells(result, len(shape)) == before
        assert result.violations(result.rand()) == []


INDICES = [0, -1, slice(1, None), slice(0, 0), [0, 0], torch.tensor([0]), None, (..., None)]
INDICES += [(slice(None), 0), ([0, 0], [0, 0]), (0, None, [0]), torch.tensor([[0], [0]])]


@given(
    st.sampled_from([(2,), (2, 3), (3, 1, 2)]).flatmap(
        lambda batch: st.tuples(
            st.just(batch), strategies.leaves(batch) | strategies.composites(batch, depth=0)
        )
    ),
    st.sampled_from(INDICES),
)
def test_a_dense_spec_is_indexed_like_a_tensor(drawn, index):
    batch, spec = drawn
    items = index if isinstance(index, tuple) else (index,)
    assume(sum(item is not None for item in items) <= len(batch))
    assume(all(item is not ... for item in items) or spec.ndim == len(batch))
    positions = torch.arange(math.prod(batch)).reshape(batch)[index]
    before = cells(spec, len(batch))
    assert spec[index].shape == (*positions.shape, *spec.shape[len(batch) :])
    assert cells(spec[index], positions.ndim) == [before[i] for i in positions.flatten()]


@given(strategies.stacks())
def test_kinds_are_the_equal_members_in_order(stack):
    members = oracle.members(stack)
    expected = dict.fromkeys(tuple(j for j, b in enumerate(members) if a == b) for a in members)
    assert stack.kinds == tuple(expected)
    front = (slice(None),) * stack.stack_dim
    assert all(stack[(*front, i)] is member for i, member in enumerate(members))


@given(strategies.specs(), st.integers(1, 3), seeds)
def test_torch_stack_of_equal_specs_is_an_expansion(spec, count, choice):
    dim = choice % (batch_ndim(spec) + 1)
    result = torch.stack([spec.clone() for _ in range(count)], dim)
    assert type(result) is type(spec)
    assert list(result.unbind(dim)) == [spec] * count


@given(strategies.leaves(), leads, seeds)
def test_masks_are_obeyed(leaf, lead, seed):
    assume(hasattr(leaf, "n") or hasattr(leaf, "nvec"))
    allowed = leaf.rand(lead, generator=seeded(seed))
    if isinstance(leaf, ms.BinaryDiscreteTensorSpec):
        mask = torch.stack([~allowed.bool(), allowed.bool()], -1).flatten(-2)
    else:
        mask = leaf.to_one_hot(allowed) if hasattr(leaf, "to_one_hot") else allowed.bool()
    assert oracle.same(leaf, leaf.rand(lead, mask=mask), allowed)
