import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict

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
    by_kind = ms.ByKind(stack).inverse({f"kind_{i}": {"v": v} for i, v in enumerate(kinds)})
    padded = ms.Padded(stack).inverse({"v": values})
    for data in by_kind, padded:
        assert data.batch_size == (*lead, 4) and data["v"].equal(values)


def test_inverse_raises_if_two_dims_could_be_the_agents():
    values = {"v": torch.zeros(2, 5, 2)}
    with pytest.raises(ms.SpecError, match=r"could be \(\) or \(2, 5\).*batch size"):
        ms.ByKind(two_pairs()).inverse({"kind_0": values, "kind_1": values})
    with pytest.raises(ms.SpecError, match=r"could be \(\) or \(4,\).*batch size"):
        ms.Padded(two_pairs()).inverse({"v": torch.zeros(4, 4)})


@pytest.mark.parametrize("lead", [(), (1,), (3,)])
def test_evenly_spaced_kinds_are_views(lead):
    stack = torch.stack([ms.CompositeSpec(x=Real(n), y=Real(1)) for n in (2, 3, 2)])
    data = stack.one(lead)
    for kind in ms.ByKind(stack)(data).values():
        kind.zero_()
    assert_same(data, stack.zero(lead))


ROLES = {"scout": [0, 2], "guard": [1], "tank": [3]}


def squad():
    """Scouts and guards have equal specs."""
    return torch.stack([agent(2, 3), agent(2, 3), agent(2, 3), agent(4, 5)])


class Squad(ms.EnvBase):
    def __init__(self, spec, kinds=None, group="agents"):
        super().__init__(batch_size=())
        self.observation_spec = {group: spec.select("observation")}
        self.action_spec = {group: spec.select("action")}
        self.groups = {group: list("abcd")}
        self.kinds = kinds

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict=None):
        return self.observation_spec.rand()

    def _step(self, tensordict):
        return self.observation_spec.rand().set("reward", torch.zeros(1))


NAMES = {"scout": ["a", "c"], "guard": ["b"], "tank": ["d"]}
FORMS = {
    "unlike": (squad, True),
    "dense": (lambda: agent(2, 3).expand(4), False),
    "lazy and alike": (lambda: ms.LazyStackedCompositeSpec(*[agent(2, 3)] * 4), True),
}


@pytest.mark.parametrize("lead", [(), (3,), (2, 3)])
@pytest.mark.parametrize("form", FORMS)
def test_named_kinds_stay_apart_and_go_back_to_the_specs_form(form, lead):
    make, is_lazy = FORMS[form]
    spec = make()
    view, data = ms.ByKind(stack=spec, members=ROLES), spec.rand(lead)
    data["stats", "value"] = torch.randn(*lead, 4, 1)
    dense = view(data)
    assert view.members == ROLES and list(dense.keys()) == list(view.specs) == list(ROLES)
    view.spec.assert_is_in(dense)
    for name, members in ROLES.items():
        assert view.specs[name] == spec[members[0]]
        assert_same(dense[name], torch.stack([data[..., i] for i in members], len(lead)))
    back = view.inverse(dense)
    assert isinstance(back, LazyStackedTensorDict) == is_lazy
    assert_same(back, data)


def test_a_spec_alone_of_one_kind_goes_back_to_a_dense_group():
    spec = FORMS["lazy and alike"][0]()
    view = ms.ByKind(spec)
    assert type(view.inverse(view(spec.rand()))) is TensorDict


def test_named_kinds_and_their_members_are_in_the_teams_order():
    view = ms.ByKind(squad(), members={"tank": (3,), "guard": range(1, 2), "scout": [2, 0]})
    assert list(view.members.items()) == list(ROLES.items())


@pytest.mark.parametrize("kinds", [NAMES, None], ids=["named", "numbered"])
@pytest.mark.parametrize("form", FORMS)
def test_a_policy_on_the_view_of_an_env(form, kinds):
    make, is_lazy = FORMS[form]
    env = Squad(make(), kinds, "red")
    view = ms.ByKind(env, group="red")
    assert view.members == (ROLES if kinds else ms.ByKind(make()).members)

    def policy(td):
        chosen = {
            name: {"action": torch.full(kind.batch_size, i)}
            for i, (name, kind) in enumerate(view(td["red"]).items())
        }
        actions = view.inverse(chosen)
        assert isinstance(actions, LazyStackedTensorDict) == is_lazy
        td["red"].update(actions)
        return td

    actions = env.rollout(2, policy)["red", "action"]
    for i, members in enumerate(view.members.values()):
        assert (actions[:, members] == i).all()


def test_a_dense_group_whose_agents_differ_in_bounds_stays_dense():
    high = torch.tensor([[1.0], [2.0], [1.0], [2.0]])
    spec = agent(2, 3).expand(4).clone()
    spec["action"] = ms.BoundedTensorSpec(0, high, (4, 1))
    view, data = ms.ByKind(Squad(spec)), spec.rand((3,))
    assert view.members == {"kind_0": [0, 2], "kind_1": [1, 3]}
    back = view.inverse(view(data))
    assert type(back) is TensorDict
    assert_same(back, data)


def test_non_tensor_data_goes_back_into_a_dense_group():
    spec = agent(2, 3, say=ms.NonTensorSpec(())).expand(4)
    view, data = ms.ByKind(spec, members=ROLES), spec.rand()
    data["say"] = list("abcd")
    assert view(data)["scout", "say"] == ["a", "c"]
    assert view.inverse(view(data))["say"] == list("abcd")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"scout": [0, 1], "tank": [2, 3]}, "kind 'tank': .*equal specs.* of 3 unlike those of 2"),
        ({"scout": [0, 1, 2]}, "found 3 in none"),
        ({"scout": [0, 1, 2], "tank": [2, 3]}, "agent 2: .* in 'scout' and 'tank'"),
        ({"scout": [0, 1, 2], "tank": [3, 4]}, "kind 'tank': no agent 4"),
        ({**ROLES, "ghost": []}, "kind 'ghost': .*found none"),
        ({"scout": [7]}, "kind 'scout': no agent 7"),
        ({}, "at least one kind, found an empty dict"),
        ({"scout": ["a"]}, "kind 'scout': expected a list of positions"),
        ({0: [0, 1, 2, 3]}, "a string as a kind's name"),
        ([[0, 1, 2], [3]], "a dict from names to positions"),
    ],
)
def test_members_that_are_no_sorting_into_kinds_are_refused(members, message):
    with pytest.raises(ms.SpecError, match=message):
        ms.ByKind(squad(), members=members)


def test_the_errors_for_an_env_name_its_agents_and_groups():
    with pytest.raises(ms.SpecError, match=r"kind 'all': .* of 'd' unlike those of 'a'"):
        ms.ByKind(Squad(squad(), {"all": list("abcd")}))
    with pytest.raises(KeyError, match="no group 'blue'"):
        ms.ByKind(Squad(squad()), "blue")
    with pytest.raises(TypeError, match="a group only with an env"):
        ms.ByKind(squad(), ROLES)


@pytest.mark.parametrize(
    ("tank", "found"),
    [
        ({}, "no entry"),
        ({"value": torch.zeros(1, 2)}, r"float32 of shape \(2,\)"),
        ({"value": torch.zeros(1).double()}, "float64"),
    ],
)
def test_a_dense_group_loses_no_entry_silently(tank, found):
    view = ms.ByKind(agent(2, 3).expand(4), members=ROLES)
    dense = {"scout": {"value": torch.zeros(2)}, "guard": {"value": torch.zeros(1)}, "tank": tank}
    with pytest.raises(ms.SpecError, match=rf"'tank', 'value'\): .* kind 'scout', found {found}"):
        view.inverse(dense)


def test_entries_keep_the_order_that_the_data_has():
    data = squad().rand().select("action", "observation")
    assert list(ms.ByKind(squad())(data)["kind_0"].keys()) == ["action", "observation"]
