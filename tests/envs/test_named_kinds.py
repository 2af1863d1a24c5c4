"""Kinds that have names keep them, and what was learnt for them, from team to team."""

import pytest
import torch
from torch import nn

import marlspec as ms
from tests.envs.test_paths import Squad
from tests.envs.toys import Scouts, assert_same


def team(*names, widths=None):
    """Agent `i` sees about `10 * i`."""
    widths = [(widths or {}).get(name, 2) for name in names]
    env = ms.from_pettingzoo(Squad(widths, [9] * len(names)))
    env.kinds = {}
    for agent, name in zip(env.groups["agents"], names):
        env.kinds.setdefault(name, []).append(agent)
    env.set_seed(0)
    return env


WAYS = {
    "alone": lambda make: make(),
    "vector": lambda make: ms.SerialEnv(2, make),
    "made alike": lambda make: ms.TransformedEnv(make(), ms.Apply(lambda x: x[:, :2])),
    "inside": lambda make: ms.SerialEnv(2, lambda: ms.TransformedEnv(make(), ms.RewardSum())),
}


@pytest.mark.parametrize("widths", [None, {"knight": 3}])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_each_kind_has_its_own_callable_whatever_its_specs(way, widths):
    env, calls = way(lambda: team("archer", "knight", "archer", widths=widths)), []
    assert env.kinds == {"archer": ["a_0", "a_2"], "knight": ["a_1"]}

    def always(action):
        return lambda rows: calls.append(len(rows)) or torch.full((len(rows),), action)

    run = env.rollout(1, ms.TeamPolicy(env, {"archer": always(1), "knight": always(2)}))
    assert run["agents", "action"].reshape(-1, 3)[0].tolist() == [1, 2, 1]
    env.rollout(1, ms.TeamPolicy(env, {"agents": always(0)}))
    assert calls == [2 * env.batch_size.numel(), env.batch_size.numel()] * 2
    assert list(ms.ByKind(env)(run["agents"]).keys()) == ["archer", "knight"]
    with pytest.raises(KeyError, match="'archer', 'knight'.*found 'kind_0'"):
        ms.TeamPolicy(env, {"kind_0": None, "agents": None})


@pytest.mark.parametrize("widths", [None, {"mage": 3}])
def test_names_change_neither_data_nor_random_actions(widths):
    named, plain = (team("archer", "knight", "archer", "mage", widths=widths) for _ in range(2))
    plain.kinds = None
    assert named.specs == plain.specs
    assert_same(named.rollout(5), plain.rollout(5))


def test_statistics_move_by_name():
    small = ms.TransformedEnv(team("archer", "knight", "mage"), ms.Normalize())
    small.rollout(5)
    stats = small.transform.stats
    means = {name: stats["agents", "observation", name].mean for name in small.kinds}
    assert means["archer"].max() < 5 < means["knight"].min()

    def large(normalize):
        return ms.TransformedEnv(team("knight", "archer", "knight", "archer"), normalize)

    loaded, following = large(ms.Normalize(frozen=True)), large(ms.Normalize(stats=stats))
    loaded.transform.load_state_dict(small.transform.state_dict())
    following.transform.frozen = True
    assert loaded.transform.stats["agents", "observation", "knight"].mean.equal(means["knight"])
    first = loaded.reset()["agents", "observation"]
    assert first.equal(following.reset()["agents", "observation"])
    assert (first[0] < -1).all() and (first[1] > 1).all()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: team("archer", "healer"), "expected statistics of.*'healer'"),
        (lambda: team("archer", widths={"archer": 3}), r"'archer'.*expected shape \(3,\)"),
    ],
)
def test_statistics_of_other_kinds_are_refused(other, message):
    stats = ms.TransformedEnv(team("archer", "knight"), ms.Normalize()).transform.stats
    with pytest.raises(ms.SpecError, match=message):
        ms.TransformedEnv(other(), ms.Normalize(stats=stats))


class Net(nn.Linear):
    def act(self, rows):
        return self(rows["observation"]).argmax(-1)


def test_a_policy_moves_by_name():
    def policy(*names):
        return ms.TeamPolicy(team(*names), {name: Net(2, 5).act for name in names})

    small, large = policy("archer", "train"), policy("train", "train", "archer")
    large.load_state_dict(small.state_dict())
    assert large.networks["archer"].weight.equal(small.networks["archer"].weight)
    with pytest.raises(RuntimeError, match="mage"):
        policy("archer", "mage").load_state_dict(small.state_dict())


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"all": [0, 1]}, "kind 'all': expected agents with equal specs.*1.*0"),
        ({"a": [0]}, "found 1 in none"),
        ({"a": [0], "b": [0, 1]}, "agent 0: expected one kind.*'a' and 'b'"),
        ({"a": [0], "b": [7]}, "kind 'b': no agent 7"),
        ({"fruit": ["apple"]}, "kind 'fruit': no agent 'apple'"),
        (3, "expected env.kinds to be None or a dict.*found 3: .*another name"),
    ],
)
def test_kinds_that_do_not_fit_are_refused(kinds, message):
    env = Scouts()
    env.kinds = kinds
    with pytest.raises(ms.SpecError, match=message):
        env.reset()


def test_a_policy_is_refused_in_a_team_with_other_kinds_at_its_positions():
    def team(adversaries, good):
        sizes = {"num_adversaries": adversaries, "num_good": good}
        env = ms.from_pettingzoo("mpe2.simple_tag_v4", kinds="name", **sizes)
        return ms.TransformedEnv(env, ms.Apply(lambda seen: seen[:, :8]))

    policy = ms.TeamPolicy(team(3, 1), {"agents": None})
    assert len(team(3, 1).rollout(2, policy)) == 2
    for use in team(2, 2).rollout, lambda _, policy: ms.deploy(team(2, 2), policy):
        with pytest.raises(ms.SpecError, match=r"'agent': \[3\].*'agent': \[2, 3\]"):
            use(2, policy)
