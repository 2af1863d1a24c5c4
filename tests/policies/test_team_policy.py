"""`TeamPolicy` against what each agent's callable gives for that agent alone."""

import copy

import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

import marlspec as ms
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box
from tests.training.arena import Arena, envs, quickly, tracks, vector


class Player:
    """Plays by its observation alone. Only odd ones have a memory, and all but 0 leave a mark."""

    def __init__(self, number):
        self.number, self.calls = number, []

    def entries(self, rows):
        seen = rows["observation"].sum(-1)
        action = ((seen * 100).long() + self.number) % 3
        if "action_mask" in rows.keys():
            action = rows["action_mask"].int().argmax(-1)
        found = {"action": action} | ({"mark": seen + self.number} if self.number else {})
        return found | ({("next", "hidden"): rows["hidden"] + 1} if self.number % 2 else {})

    def __call__(self, rows):
        assert type(rows) is TensorDict and rows.ndim == 1
        self.calls.append(len(rows))
        return self.entries(rows)


def constant(value):
    return lambda rows: torch.full(rows.batch_size, value)


def with_memory(env):
    count = len(env.groups["agents"])
    hidden = ms.CompositeSpec(hidden=ms.UnboundedContinuousTensorSpec((count, 2)), shape=(count,))
    return ms.TransformedEnv(env, ms.TensorDictPrimer(agents=hidden, each_life=False))


def toy(*roles, form=Together, **options):
    env = ms.from_pettingzoo(form(*roles), **options)
    env.set_seed(0)
    return env


@quickly(max_examples=20)
@given(envs(), st.integers(1, 8), st.data())
def test_any_mapping_in_any_env(env, steps, data):
    env, players = with_memory(env), [Player(number) for number in range(4)]
    ids, kinds = env.groups["agents"], ms.ByKind(env.agent_spec()).members
    anyone = st.sampled_from([*players, None])
    policies = data.draw(st.dictionaries(st.sampled_from([*ids, *kinds]), anyone))
    policies["agents"] = data.draw(anyone)
    rollout = env.rollout(steps, ms.TeamPolicy(env, policies), break_when_any_done=False)

    kind_of = {agent: name for name, members in kinds.items() for agent in members}
    chosen = [
        next(policies[key] for key in (agent, kind_of[i], "agents") if key in policies)
        for i, agent in enumerate(ids)
    ]
    is_marked = any(player and player.number for player in chosen)
    rows = dict.fromkeys(players, 0)
    for player, own in zip(chosen, tracks(rollout)):
        for track in own:
            before, moves = track.own["before"], torch.tensor(track.moves)
            expected = player.entries(before) if player else {"action": before["action"]}
            assert torch.equal(before["action"], expected["action"] * moves)
            assert ("mark" in before.keys()) == is_marked
            if is_marked:
                torch.testing.assert_close(before["mark"], expected.get("mark", 0.0) * moves)
            grown = moves[:, None] * (("next", "hidden") in expected)
            assert torch.equal(track.own["after"]["hidden"], before["hidden"] + grown)
            rows[player] = rows.get(player, 0) + int(moves.sum())
    for player in players:
        served = {kind_of[i] for i, own in enumerate(chosen) if own is player}
        assert len(player.calls) == steps * len(served) and sum(player.calls) == rows[player]


def test_a_fixed_opponent_in_a_dense_group_gets_its_way():
    env = toy(Role(), Role(), Role())
    env.rollout(6, ms.TeamPolicy(env, {"agents": None, "a_1": constant(2)}))
    received = env.unwrapped.received
    assert {int(step["a_1"]) for step in received} == {2}
    assert len({int(step["a_0"]) for step in received}) > 1


def test_none_draws_what_the_env_would():
    env = ms.from_pettingzoo(InTurns(Role(), Role(does=spaces.Discrete(5)), masks="info"))
    actions = []
    for policy in (None, ms.TeamPolicy(env, {"agents": None})):
        env.set_seed(3)
        rollout = env.rollout(6, policy)
        actions.append(rollout["agents", "action"][rollout["agents", "mask"]])
    assert torch.equal(*actions) and actions[0].any()


def test_rows_come_by_env_and_then_agent_and_are_copies():
    env, seen = Arena((2, 2), (3,)), []

    def spoil(rows):
        seen.append(rows["observation"].clone())
        rows["observation"].zero_()
        return [0] * len(rows)

    data = env.reset()
    expected = data["agents", "observation"][data["agents", "mask"]]
    assert ms.TeamPolicy(env, {"agents": spoil})(data) is data
    assert torch.equal(seen[0], expected) and data["agents", "observation"].all()


@quickly(max_examples=20)
@given(envs(), st.integers(2, 8))
def test_rows_are_the_same_from_columns_as_from_a_tensordict(env, steps):
    seen = []

    def spoil(rows):
        seen.append(rows.clone())
        action = Player(0).entries(rows)["action"]
        for values in rows.values(True, True):
            values.copy_(values == 0)
        return action

    policy, runs = ms.TeamPolicy(env, {"agents": spoil}), []
    for each in policy, lambda data: policy(data.set_non_tensor("note", "text")):
        env.set_seed(0)
        env.rollout(steps, each, break_when_any_done=False)
        runs.append(seen.copy())
        seen.clear()
    for first, second in zip(*runs, strict=True):
        assert set(first.keys(True, True)) == set(second.keys(True, True))
        assert (first == second).all()


def test_each_callable_gets_the_texts_of_its_own_agents():
    env, seen = toy(Role(), Role(), Role()), {}

    def reader(name):
        def act(rows):
            seen[name] = list(rows["note"])
            return constant(1)(rows)

        return act

    data = env.reset()
    data["agents", "note"] = ["x", "y", "z"]
    ms.TeamPolicy(env, {"agents": reader("others"), "a_1": reader("own")})(data)
    assert seen == {"others": ["x", "z"], "own": ["y"]}


def test_an_entry_of_some_agents_reaches_their_callable_or_is_named():
    env, seen = toy(Role(), Role(), Role(box(3))), []

    def act(rows):
        seen.append(rows.get("hint", torch.zeros(0)).tolist())
        return constant(1)(rows)

    data = env.reset()
    data["agents"][1]["hint"] = torch.tensor(7.0)
    ms.TeamPolicy(env, {"agents": act, "a_1": lambda rows: act(rows)})(data)
    assert seen == [[], [7], []]
    with pytest.raises(ms.SpecError, match=r"'a_0'.*'hint'.*found nothing and a tensor"):
        ms.TeamPolicy(env, {"agents": act})(data)


@pytest.mark.parametrize("form", [Together, InTurns])
@pytest.mark.parametrize("envs", [0, 2])
def test_lists_come_as_ragged_leaves_of_dense_rows(form, envs):
    role = Role(spaces.Sequence(box(2), stack=True))
    each = [toy(role, role, Role(), form=form) for _ in range(envs or 1)]
    env, seen = vector(*each) if envs else each[0], []

    def act(rows):
        assert type(rows) is TensorDict and type(rows["observation"]) is ms.Ragged
        seen.append(rows["observation"].tolist())
        return rows.set("action", rows["observation"].lengths() % 3)

    batch = next(iter(env.batches(5, ms.TeamPolicy(env, {"kind_0": act, "kind_1": None}))))
    agents = ms.ByKind(env)(batch["agents"])["kind_0"]
    for t, found in enumerate(seen):
        own = agents[..., t, :]
        assert found == own["observation"][own["mask"]].tolist()
    assert len(seen) == 5 and agents["observation"].lengths().any()
    assert agents["action"].equal(agents["observation"].lengths() % 3 * agents["mask"])


LISTER = Role(spaces.Sequence(box(2), stack=True), spaces.Sequence(spaces.Discrete(3), stack=True))
LIST_FORMS = {
    "ragged": lambda lists: lists,
    "tensors": list,
    "floats": lambda lists: lists.double(),
    "numbers": lambda lists: lists.tolist(),
}


def for_each_item(rows, form="ragged"):
    seen = rows["observation"]
    action = seen.with_values((seen.values().sum(1) * 100).long() % 3)
    result = {"action": LIST_FORMS[form](action), "twice": seen.with_values(seen.values() * 2)}
    seen.values().zero_()
    return result


def assert_acted_for_each_item(agent):
    for step in agent.reshape(-1):
        seen = step["observation"][: None if step["mask"] else 0]
        assert step["action"].equal((seen.sum(1) * 100).long() % 3)
        assert step["twice"].equal(seen * 2)
    assert agent["action"].values().any()


@pytest.mark.parametrize("form", [Together, InTurns])
@pytest.mark.parametrize("envs", [0, 2])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("returned", LIST_FORMS)
def test_lists_as_actions_and_entries(form, envs, mixed, returned):
    each = [toy(LISTER, LISTER, Role(), form=form) for _ in range(envs or 1)]
    env = vector(*each) if envs else each[0]
    policies = {"kind_0": lambda rows: for_each_item(rows, returned), "kind_1": None}
    policy = ms.TeamPolicy(env, policies | ({"a_1": None} if mixed else {}))
    agents = env.by_agent(next(iter(env.batches(5, policy))))
    assert_acted_for_each_item(agents["a_0"])
    if mixed:
        assert agents["a_1"]["action"].lengths().equal(agents["a_1"]["mask"].long())
        assert not agents["a_1"]["twice"].lengths().any()
    else:
        assert_acted_for_each_item(agents["a_1"])
    assert not agents["a_2"]["twice"].lengths().any()
    for agent in "a_0", "a_1":
        own = agents[agent][-1] if envs else agents[agent]
        got = [step[agent].tolist() for step in each[-1].unwrapped.received if agent in step]
        assert got and got == own["action"][own["mask"]].tolist()[: len(got)]


def test_lists_come_back_from_the_workers():
    def make():
        return toy(LISTER, LISTER, Role(), form=InTurns)

    with ms.ParallelEnv(2, make, workers=1) as env:
        policy = ms.TeamPolicy(env, {"a_0": for_each_item, "agents": None})
        batch = next(iter(env.batches(5, policy, in_workers=True)))
        assert_acted_for_each_item(env.by_agent(batch)["a_0"])


def test_a_list_of_tensors_is_a_memory_with_gradients_in_an_env_without_lists():
    env, gain = toy(form=InTurns), torch.tensor(1.0, requires_grad=True)

    def act(rows):
        seen = rows["history"] if "history" in rows.keys() else torch.zeros(len(rows), 0)
        history = [torch.cat([own, gain[None]]) for own in seen]
        return {"action": constant(0)(rows), ("next", "history"): history}

    history = env.rollout(4, ms.TeamPolicy(env, {"agents": act}))["next", "agents", "history"]
    assert history.lengths().T.tolist() == [[1, 1, 2, 2], [0, 1, 1, 2]]
    history.values().sum().backward()
    assert gain.grad == 10


@pytest.mark.parametrize(
    "action, message",
    [
        ([[0]], r"'a_0'.*expected 2 lists of shape \(-1,\).*a list of length 1"),
        ([], "expected 2 lists"),
        (torch.tensor(0), "expected 2 lists"),
        (torch.zeros(2), r"expected 2 lists.*shape \(2,\)"),
        (ms.Ragged(torch.zeros(3, 1), [1, 2]), r"found a Ragged of shape \(2, -1, 1\)"),
        ([[0], [0.5]], "values that int64 holds"),
        ([[0, 1], [2, 0, 3]], r"'a_1', key 'action'.*\[0, 2\], found 3 at \[2\]"),
        ({"action": [[], []], "x": [torch.ones(1, 2), torch.ones(1, 3)]}, r"'x'.*\(2,\).*\(3,\)"),
    ],
)
def test_wrong_lists_are_refused(action, message):
    env = toy(LISTER, LISTER)
    with pytest.raises(ms.SpecError, match=message):
        next(iter(env.batches(1, ms.TeamPolicy(env, {"agents": lambda _: action}))))


def test_gradients_flow_through_entries_and_memory():
    env, gain = with_memory(toy(form=InTurns)), torch.tensor(1.0, requires_grad=True)

    def act(rows):
        hidden = rows["hidden"] + gain
        return {"action": constant(0)(rows), "log_prob": hidden[:, 0], "next": {"hidden": hidden}}

    rollout = env.rollout(6, ms.TeamPolicy(env, {"a_0": act, "a_1": None}))
    assert rollout["agents", "log_prob"].T.tolist() == [[1, 0, 2, 0, 3, 0], [0] * 6]
    rollout["agents", "log_prob"].sum().backward()
    assert gain.grad == 6


@pytest.mark.parametrize("widths", [(1, 2, 1), (2, 2)])
def test_a_memory_without_a_primer(widths):
    def act(rows):
        count = rows.get("count", torch.zeros(len(rows)))
        return {"action": constant(0)(rows), ("next", "count"): count + 1}

    env = Arena(widths, (2,))
    rollout = env.rollout(5, ms.TeamPolicy(env, {0: act, "agents": None}))
    moves = rollout["agents", "mask"] & (torch.arange(len(widths)) == 0)
    assert moves.any() and torch.equal(rollout["next", "agents", "count"], moves.float().cumsum(1))


def test_entries_keep_their_form_when_nobody_acts():
    def lazy(rows):
        if not len(rows):
            return torch.tensor([])
        return {"action": torch.ones(1), "odds": torch.ones(1, 3, dtype=torch.float64)}

    def other(rows):
        return {"action": constant(2)(rows), "odds": torch.full((len(rows), 3), 2)}

    env = toy(Role(), Role(), Role(box(3)), form=InTurns)
    rollout = env.rollout(4, ms.TeamPolicy(env, {"a_0": lazy, "a_1": other, "a_2": constant(1)}))
    odds, actions = rollout["agents", "odds"], rollout["agents", "action"]
    assert odds.dtype is torch.float64 and actions.dtype is torch.int64
    assert odds[..., 0].tolist() == [[1, 0, 0], [0, 2, 0], [0, 0, 0], [1, 0, 0]]
    assert actions.tolist() == [[1, 0, 0], [0, 2, 0], [0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("returned", [lambda rows: rows, TensorDict.clone])
def test_a_callable_that_returns_its_input_leaves_the_others_alone(returned):
    env = ms.from_pettingzoo(InTurns(open_eyed=True), observe_idle=True)
    module = TensorDictModule(lambda x: (x[:, 0] * 0, x[:, 1]), ["observation"], ["action", "mark"])
    rollout = env.rollout(4, ms.TeamPolicy(env, {"agents": lambda rows: returned(module(rows))}))
    agents = rollout["agents"]
    assert agents["present"].all() and agents["observation"].all()
    assert torch.equal(agents["mark"], agents["observation"][..., 1] * agents["mask"])


def test_several_groups():
    env = toy(Role(), Role(box(3)), groups={"red": ["a_0"], "blue": ["a_1"]})
    rollout = env.rollout(2, ms.TeamPolicy(env, {"red": Player(2), "a_1": constant(1)}))
    assert rollout["red", "mark"].all() and not rollout["blue", "mark"].any()
    assert rollout["blue", "action"].tolist() == [[1], [1]]
    with pytest.raises(KeyError, match="found 'kind_0'"):
        ms.TeamPolicy(env, {"kind_0": None})


class Bare(ms.EnvBase):
    """Two groups with the same ids and nothing but actions. One has bounds that differ."""

    def __init__(self):
        super().__init__()
        self.observation_spec = {"state": ms.UnboundedContinuousTensorSpec(1)}
        bounded = ms.BoundedTensorSpec(torch.zeros(2), torch.tensor([1.0, 5.0]), (2,))
        self.action_spec = {
            "red": ms.CompositeSpec(action=bounded, shape=(2,)),
            "blue": ms.CompositeSpec(move=ms.DiscreteTensorSpec(4, (2,)), shape=(2,)),
        }

    def _reset(self, tensordict=None):
        return {"state": torch.zeros(1)}

    def _step(self, tensordict):
        return {"state": torch.zeros(1), "reward": torch.ones(1)}

    def _set_seed(self, seed):
        pass


def test_groups_that_share_ids_and_hold_only_actions():
    env = Bare()
    policies = {"red": constant(1), "red_1": constant(4), "blue": constant(3)}
    rollout = env.rollout(2, ms.TeamPolicy(env, policies))
    assert type(rollout["red"]) is TensorDict and rollout["red", "action"].tolist() == [[1, 4]] * 2
    assert rollout["blue", "move"].tolist() == [[3, 3]] * 2
    values = torch.zeros(2, 2)
    assert ms.gae(rollout, values, values, gamma=1, lmbda=1, group="red").target[0].sum() == 4
    with pytest.raises(KeyError, match=r"'red_0'.*found 0"):
        ms.TeamPolicy(env, policies | {0: None})
    env.full_action_spec["pause"] = ms.DiscreteTensorSpec(2)
    with pytest.raises(ms.SpecError, match=r"'pause'.*no group"):
        ms.TeamPolicy(env, policies)


class Crew(Bare):
    """Each of two agents sees its unlike arms, and a list of things."""

    def __init__(self):
        ms.EnvBase.__init__(self)
        real = ms.UnboundedContinuousTensorSpec
        arms = torch.stack([ms.CompositeSpec(joints=real(n)) for n in (1, 2)])
        agent = ms.CompositeSpec(arms=arms, things=ms.CompositeSpec(size=real((-1,)), shape=(-1,)))
        self.observation_spec = {"agents": torch.stack([agent, agent])}
        self.action_spec = {"agents": ms.CompositeSpec(action=ms.DiscreteTensorSpec(2)).expand(2)}

    def _reset(self, tensordict=None):
        return self.observation_spec.rand()


def test_rows_hold_a_stack_or_a_list_of_composites_within_an_agent():
    env, seen = Crew(), []

    def act(rows):
        seen.append(rows)
        return rows.set("action", constant(1)(rows))

    data = env.reset()
    ms.TeamPolicy(env, {"agents": lambda rows: constant(0)(rows), 1: act})(data)
    (rows,), own = seen, data["agents"][1]
    assert type(rows) is TensorDict and data["agents", "action"].tolist() == [0, 1]
    assert rows["arms"][0, 1]["joints"].equal(own["arms"][1]["joints"])
    assert rows["things", "size"].tolist() == [own["things", "size"].tolist()]


@pytest.mark.parametrize("wrap", [lambda action: action, lambda action: {"action": action}])
def test_composite_actions(wrap):
    def act(rows):
        return wrap({"go": constant(2)(rows), "aim": torch.ones(len(rows), 2)})

    role = Role(does=spaces.Dict(go=spaces.Discrete(3), aim=box(2)))
    env = toy(role, role, form=InTurns)
    env.rollout(2, ms.TeamPolicy(env, {"a_0": act, "a_1": None}))
    assert env.unwrapped.received[0]["a_0"]["go"] == 2
    with pytest.raises(ms.SpecError, match=r"\('action', 'aim'\): expected an action"):
        ms.TeamPolicy(env, {"agents": lambda rows: wrap({"go": constant(2)(rows)})})(env.reset())


@pytest.mark.parametrize("batched", [False, True])
def test_texts_and_sequences(batched):
    talker = Role(spaces.Text(3), spaces.Text(3))
    counter = Role(spaces.Sequence(box(1), stack=True))
    lister = Role(does=spaces.Sequence(spaces.Discrete(2)))
    for roles in [(talker, talker, Role()), (talker, talker, counter, lister)]:
        raws = [InTurns(*roles) for _ in range(1 + batched)]
        env = vector(*map(ms.from_pettingzoo, raws)) if batched else ms.from_pettingzoo(raws[0])
        policies = {
            "agents": None,
            "a_0": lambda rows: [row["observation"] for row in rows],
            "a_2": lambda rows: [len(row["observation"]) % 3 for row in rows],
        }
        policy = ms.TeamPolicy(env, policies)
        rollout = env.rollout(4, policy, return_contiguous=len(roles) == 3)
        steps = [step["agents"] for step in (rollout[1] if batched else rollout)]
        assert raws[-1].received[0] == {"a_0": steps[0][0]["observation"]}
        assert raws[-1].received[2] == {"a_2": len(steps[2][2]["observation"]) % 3}


class Net(nn.Linear):
    def act(self, rows):
        return self(rows["observation"]).argmax(-1)


def test_modules_are_held_once_and_a_copy_shares_the_env():
    env, shared, own = toy(Role(), Role(), Role()), Net(2, 3), Net(2, 3)
    calls = []
    shared.register_forward_hook(lambda _, given, __: calls.append(len(given[0])))
    policy = ms.TeamPolicy(env, {"a_2": own.act, "a_0": shared.act, "a_1": shared.act})
    assert list(policy.networks) == [shared, own] and len(policy.state_dict()) == 4
    policy(env.reset())
    assert calls == [2]

    policy = ms.TeamPolicy(env, {"agents": own.act, "a_1": None})
    earlier, actions = copy.deepcopy(policy), []
    for each in (policy, earlier):
        env.set_seed(1)
        actions.append(env.rollout(6, each)["agents", "action"])
        own.bias.data[(actions[0][0, 0] + 1) % 3] += 1000
    assert torch.equal(*actions)


@pytest.mark.parametrize("ids", [["cat", "dog"], [1, 0]])
def test_a_state_goes_by_id_and_a_stored_one_by_position(ids):
    def policy(order):
        nets = {agent: Net(2, 3) for agent in order}
        env = ms.from_pettingzoo(Together(ids=order))
        return nets, nn.ModuleDict({"team": ms.TeamPolicy(env, nets)})

    (saved, first), (loaded, second) = policy(ids), policy(ids[::-1])
    second.load_state_dict(first.state_dict())
    assert all(loaded[agent].weight.equal(saved[agent].weight) for agent in ids)
    stored = {
        "team.networks.0.weight": torch.zeros(3, 2),
        "team.networks.0.bias": torch.zeros(3),
        "team.networks.1.weight": torch.ones(3, 2),
        "team.networks.1.bias": torch.ones(3),
    }
    first.load_state_dict(stored)
    assert [saved[agent].bias.sum() for agent in ids] == [0, 3]
    assert "team.networks.0.bias" in stored and first["team"].networks[1] is saved[ids[1]]


def test_a_lone_network_loads_under_any_key():
    first, second = (
        ms.TeamPolicy(toy(), {"agents": None, key: Net(2, 3)}) for key in ("a_0", "a_1")
    )
    second.load_state_dict(first.state_dict())
    assert second.networks[0].weight.equal(first.networks[0].weight)


@pytest.mark.parametrize(
    "ids, found", [(["dog", "cat"], r"it at \('agents', 1\)"), (["owl", "dog"], "no such agent")]
)
def test_a_policy_by_id_drives_no_other_agent(ids, found):
    def team(ids):
        return ms.from_pettingzoo(Together(ids=ids))

    policy = ms.TeamPolicy(team(["cat", "dog"]), {"cat": constant(1), "agents": constant(2)})
    with pytest.raises(ms.SpecError, match=f"agent 'cat'.*found {found}"):
        team(ids).rollout(1, policy)
    assert team(["cat", "owl"]).rollout(1, policy)["agents", "action"].tolist() == [[1, 2]]


@pytest.mark.parametrize("form", [Together, InTurns])
@pytest.mark.parametrize("envs", [0, 2])
def test_each_item_of_a_list_obeys_the_mask(form, envs):
    raws = [form(LISTER, LISTER, masks="info") for _ in range(envs or 1)]
    env = vector(*map(ms.from_pettingzoo, raws)) if envs else ms.from_pettingzoo(raws[0])

    def playing(pick):
        def act(rows):
            return [[mask.argmax(), pick(mask)] for mask in rows["action_mask"].int()]

        env.set_seed(0)
        return next(iter(env.batches(6, ms.TeamPolicy(env, {"agents": act}))))

    assert playing(torch.argmax)["agents", "action"].values().any()
    with pytest.raises(ms.SpecError, match=r"action_mask allows, found \d at \[1\]"):
        playing(torch.argmin)


@pytest.mark.parametrize(
    "policies, error, message",
    [
        ({"agents": None, "a_7": None}, KeyError, "'a_0', 'a_1'.*'agents'.*'kind_1'.*found 'a_7'"),
        ({"kind_0": None}, KeyError, "found none for 'a_1'"),
        ({"agents": 3}, TypeError, "callable or None as the policy of 'agents', found int"),
        (constant(0), TypeError, "expected a mapping"),
    ],
)
def test_wrong_mappings(policies, error, message):
    with pytest.raises(error, match=message):
        ms.TeamPolicy(toy(Role(), Role(box(3))), policies)


ACTION = {"action": torch.zeros(1, dtype=torch.int64)}


@pytest.mark.parametrize(
    "output, message",
    [
        (torch.zeros(1, 1), r"'action': expected shape \(1,\).*found \(1, 1\)"),
        (torch.tensor(0), r"expected shape \(1,\).*found \(\)"),
        (torch.zeros(2), r"found \(2,\)"),
        (torch.tensor([0.5]), "values that int64 holds"),
        (ms.Ragged(torch.zeros(1), [1]), r"expected shape \(1,\).*found \(1, -1\)"),
        (None, "expected a tensor, found None"),
        ((torch.zeros(1), torch.zeros(1)), "found a tuple"),
        ({"log_prob": torch.zeros(1)}, "'action': expected an action, found only 'log_prob'"),
        (ACTION | {"log_prob": torch.tensor(0.0)}, "'log_prob': expected 1 rows"),
        (ACTION | {"log_prob": "low"}, "'log_prob': expected a tensor, found str"),
        (ACTION | {"mark": torch.zeros(1, 2)}, r"'mark': expected shape \(1,\)"),
        (ACTION | {("next", "hidden"): torch.zeros(1, 3)}, r"expected shape \(1, 2\).*\(1, 3\)"),
        (ACTION | {"next": torch.zeros(1)}, "'next': expected a mapping"),
        (ACTION | {0: torch.zeros(1)}, "keys of strings, found 0"),
    ],
)
def test_a_wrong_output_is_refused_and_changes_nothing(output, message):
    env = with_memory(toy(Role(), Role(), Role()))
    policy = ms.TeamPolicy(env, {"a_0": None, "a_1": Player(1), "a_2": lambda _: output})
    data = env.reset()
    keys, state = set(data.keys(True)), env.generator.get_state()
    with pytest.raises(ms.SpecError, match=f"^the policy of agent 'a_2'.*{message}"):
        policy(data)
    assert set(data.keys(True)) == keys and torch.equal(env.generator.get_state(), state)


def test_data_of_another_env():
    policy = ms.TeamPolicy(toy(), {"agents": None})
    with pytest.raises(ms.SpecError, match=r"'agents': expected 2 members.*found.*\(3,\)"):
        policy(toy(Role(), Role(), Role()).reset())
    with pytest.raises(ms.SpecError, match="the env's batch size"):
        policy(toy().reset().expand(4))
