import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import marlspec as ms
from tests.views.teams import Real, agent, assert_same, flat_teams, team


def pair(first, second):
    return ms.LazyStackedCompositeSpec(
        *[ms.CompositeSpec({} if leaf is None else {"x": leaf}) for leaf in (first, second)]
    )


@given(
    stack=flat_teams(non_tensor=False), value=st.sampled_from([0, 1, -1, 7, 300, 0.5, -torch.inf])
)
def test_real_entries_are_the_members_and_the_rest_is_the_value(stack, value):
    try:
        view = ms.Padded(stack, value)
    except ms.SpecError as error:
        assert value not in (0, 1, 7)
        assert "padding value" in str(error)
        return
    data = stack.rand()
    dense = view(data)
    view.spec.assert_is_in(dense)
    assert_same(view.inverse(dense), data)
    for key, whole in dense.items(True, True):
        masks, rows = view.mask[key].unbind(stack.dim), whole.unbind(stack.dim)
        for member, mask, row in zip(data.unbind(stack.dim), masks, rows):
            cells = list(zip(row.flatten().tolist(), mask.flatten().tolist()))
            own = member.get(key, torch.zeros(0)).flatten().tolist()
            assert [x for x, real in cells if real] == own
            fill = False if row.dtype is torch.bool else value
            assert all(x == fill for x, real in cells if not real)


def test_bounds_stay_each_members_own():
    spec = ms.Padded(pair(ms.BoundedTensorSpec(1, 2, 1), ms.BoundedTensorSpec(3, 4, 2)), -1).spec
    assert spec["x"].low.tolist() == [[1, -1], [3, 3]]
    assert spec["x"].high.tolist() == [[2, -1], [4, 4]]


def test_a_dtype_is_widened_only_to_hold_the_value():
    stack = pair(ms.BoundedTensorSpec(0, 255, 1, dtype=torch.uint8), None)
    assert ms.Padded(stack, 255).spec["x"].dtype is torch.uint8
    assert ms.Padded(stack, -1)(stack.one())["x"].tolist() == [[1], [-1]]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (ms.DiscreteTensorSpec(2), ms.DiscreteTensorSpec(3), [[1, 1, 0], [1, 1, 1]]),
        (ms.DiscreteTensorSpec(2), None, [[1, 1], [0, 0]]),
        (ms.OneHotDiscreteTensorSpec(3), ms.OneHotDiscreteTensorSpec(1), [[1, 1, 1], [1, 0, 0]]),
        (
            ms.MultiDiscreteTensorSpec([2, 2]),
            ms.MultiDiscreteTensorSpec([3]),
            [[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]],
        ),
    ],
)
def test_action_mask_says_which_options_exist(first, second, expected):
    view = ms.Padded(pair(first, second))
    assert view.action_mask["x"].int().tolist() == expected
    assert type(view.spec["x"]) is type(first)


def test_actions_drawn_under_the_action_mask_are_in_the_stack():
    view = ms.Padded(team())
    dense = view.spec.rand((200,), mask=view.action_mask.expand(200, 6))
    team().assert_is_in(view.inverse(dense))


def test_flags_get_no_action_mask():
    done = ms.DiscreteTensorSpec(2, (1,), dtype=torch.bool)
    view = ms.Padded(torch.stack([agent(2, 3, done=done), agent(2, 4, done=done)]))
    assert list(view.action_mask.keys()) == ["action"]


def test_inverse_takes_a_dict():
    data = ms.Padded(team()).inverse({"observation": torch.arange(24.0).reshape(6, 4)})
    assert data[4]["observation"].tolist() == [16, 17, 18]


@pytest.mark.parametrize(
    ("second", "found"),
    [
        (ms.DiscreteTensorSpec(2, (2,)), "DiscreteTensorSpec"),
        (Real((2, 2)), "2"),
        (Real(2, dtype=torch.float64), "float64"),
        ({"y": Real(2)}, "a composite"),
    ],
)
def test_a_key_of_two_sorts_is_refused(second, found):
    with pytest.raises(ms.SpecError, match=f"member 1, key 'x'.*found {found}: use ByKind"):
        ms.Padded(pair(Real(2), second))


@pytest.mark.parametrize("value", [float("nan"), "0", None])
def test_the_value_is_a_number(value):
    with pytest.raises(ms.SpecError, match="a number other than NaN"):
        ms.Padded(team(), value)


def test_a_key_that_a_whole_kind_lacks_is_not_passed_off_as_padding():
    stack = torch.stack([agent(2, 3), agent(3, 3)])
    data = stack.rand()
    del data[1]["observation"]
    with pytest.raises(ms.SpecError, match="member 1, key 'observation': expected an entry"):
        ms.Padded(stack)(data)


@pytest.mark.parametrize("key", ["extra", ("radio", "level")])
def test_an_entry_of_one_kind_that_its_spec_lacks_is_named(key):
    data = team().rand()
    data[4][key] = torch.zeros(3)
    with pytest.raises(ms.SpecError, match=r"key .*'(extra|level)'.*use ByKind"):
        ms.Padded(team())(data)
    assert ms.ByKind(team())(data)["kind_2"][key].shape == (1, 3)


def test_a_dynamic_dim_is_refused():
    with pytest.raises(ms.SpecError, match=r"key 'observation'.*dynamic.*ByKind.*exclude"):
        ms.Padded(torch.stack([agent(2, 3), agent((-1, 2), 3)]))


def test_inverse_refuses_a_wrong_width():
    view = ms.Padded(team())
    dense = view.spec.zero((2,)).select().set("observation", torch.zeros(2, 6, 5))
    with pytest.raises(ms.SpecError, match=r"expected shape \(2, 6, 4\), found \(2, 6, 5\)"):
        view.inverse(dense)


def test_options_may_lie_along_the_agents_dim():
    spec = ms.CompositeSpec(leader=ms.OneHotDiscreteTensorSpec(3), shape=(3,))
    view, data = ms.Padded(spec), spec.rand((2,))
    assert_same(view.inverse(view(data)), data)


@pytest.mark.parametrize("nvecs", [([2, 3], [3, 3]), ([2, 3], [3, 2]), ([1], [2, 1, 2], [1])])
@pytest.mark.parametrize("value", [0, 4])
def test_an_envs_mask_lines_up_with_the_padded_options(nvecs, value):
    def agent(nvec):
        mask = ms.BinaryDiscreteTensorSpec(sum(nvec), dtype=torch.bool)
        return ms.CompositeSpec(action=ms.MultiDiscreteTensorSpec(nvec), action_mask=mask)

    team = torch.stack([agent(nvec) for nvec in nvecs])
    view, data = ms.Padded(team, value), team.rand((8,))
    dense = view(data)
    elements = dense["action_mask"].split(view.spec["action"].nvec.reshape(-1).tolist(), -1)
    for i, nvec in enumerate(nvecs):
        own = data[:, i]["action_mask"]
        for padded, real in zip(elements, own.split(nvec, -1)):
            assert padded[:, i, : real.shape[1]].equal(real)
        assert dense["action_mask"][:, i].sum() == own.sum()
        assert view.inverse(dense)[:, i]["action_mask"].equal(own)
    assert view.mask["action_mask"].equal(view.action_mask["action"]) and view.spec.is_in(dense)
