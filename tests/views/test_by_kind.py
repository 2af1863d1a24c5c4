import warnings

import pytest
import torch
from tensordict import TensorDict, lazy_stack

import marlspec as ms
from tests.views.teams import Real, agent, assert_same, team


def test_each_entry_is_the_stack_of_its_members():
    stack = team()
    data = stack.rand((4,))
    dense = ms.ByKind(stack)(data)
    assert list(dense.keys()) == ["kind_0", "kind_1", "kind_2"]
    for block, kind in zip(dense.values(), stack.kinds):
        assert_same(block, torch.stack([data[:, i] for i in kind], 1))


def test_one_key_may_hold_two_classes():
    stack = torch.stack([agent(2, 3), ms.CompositeSpec(action=Real(2))])
    view, data = ms.ByKind(stack), stack.rand((3,))
    assert view(data)["kind_0", "action"].dtype is torch.int64
    assert_same(view.inverse(view(data)), data)


def test_a_dense_composite_is_one_kind_along_its_last_dim():
    spec = agent(2, 3).expand(4, 5)
    view = ms.ByKind(spec)
    assert view.spec == ms.CompositeSpec(kind_0=spec, shape=(4,))


@pytest.mark.parametrize("wrap", [dict, TensorDict, lambda entries: TensorDict(entries, [3])])
def test_inverse_takes_dicts_short_batch_sizes_and_some_kinds(wrap):
    action = torch.arange(6).reshape(3, 2)
    data = ms.ByKind(team()).inverse(wrap({"kind_1": {"action": action, "log_prob": action / 2}}))
    assert data.batch_size == (3, 6)
    assert data[:, 5]["action"].tolist() == [1, 3, 5]
    assert data[:, 2]["log_prob"].tolist() == [0, 1, 2]
    assert data[:, 0].is_empty()


@pytest.mark.parametrize(
    ("dense", "message"),
    [
        ({"kind_3": {}}, "key 'kind_3': expected only the kinds 'kind_0', 'kind_1', 'kind_2'"),
        (
            {"kind_0": {"action": torch.zeros(2)}},
            r"'action'\): expected shape \(3,\), found \(2,\)",
        ),
        ({"kind_0": {"action": torch.zeros(3), "x": torch.zeros(2)}}, r"starts with \(3,\)"),
        (torch.zeros(3), "expected a tensordict or a dict"),
    ],
)
def test_inverse_refuses_misfits(dense, message):
    with pytest.raises(ms.SpecError, match=message):
        ms.ByKind(team()).inverse(dense)


def two_pairs():
    return torch.stack([agent(2, 3), agent(4, 5)] * 2)


@pytest.mark.parametrize("lead", [(), (1,), (3,), (3, 5)])
@pytest.mark.parametrize("tail", [(), (1,)])
def test_inverse_finds_the_leading_dims_of_dicts_without_a_key_of_the_spec(lead, tail):
    stack, values = two_pairs(), torch.randn(*lead, 4, *tail)
    kinds = (values.index_select(len(lead), torch.tensor(kind)) for kind in stack.kinds)
    with warnings.catch_warnings(action="error"):
        by_kind = ms.ByKind(stack).inverse({f"kind_{i}": {"v": v} for i, v in enumerate(kinds)})
        padded = ms.Padded(stack).inverse({"v": values})
    for data in by_kind, padded:
        assert data.batch_size == (*lead, 4) and data["v"].equal(values)


def test_inverse_warns_if_two_dims_could_be_the_agents():
    values = {"v": torch.zeros(2, 5, 2)}
    with pytest.warns(UserWarning, match=r"could be \(\) or \(2, 5\).*batch size"):
        ms.ByKind(two_pairs()).inverse({"kind_0": values, "kind_1": values})


@pytest.mark.parametrize(
    "make",
    [
        lambda stack: stack.one(),
        lambda stack: stack.one(3),
        lambda stack: stack.one(1),
        lambda stack: stack.one(3)[0],
        lambda stack: lazy_stack(list(stack.one().unbind(0))),
    ],
)
def test_a_write_in_place_reaches_all_kinds_or_none(make):
    stack = torch.stack([ms.CompositeSpec(x=Real(n), y=Real(1)) for n in (2, 3, 2)])
    data = make(stack)
    for kind in ms.ByKind(stack)(data).values():
        kind["y"].zero_()
    assert len(data["y"].unique()) == 1
