"""The arguments of `from_pettingzoo`: names, groups, rosters and infos."""

import threading

import numpy as np
import pytest
import torch
from mpe2 import simple_tag_v4
from pettingzoo import AECEnv, ParallelEnv
from tensordict import LazyStackedTensorDict, TensorDict

from marlspec import (
    Apply,
    CompositeSpec,
    NonTensorSpec,
    Slots,
    SpecError,
    TransformedEnv,
    UnboundedContinuousTensorSpec,
    check_env_specs,
    from_pettingzoo,
)
from tests.adapters.pettingzoo.oracle import play_beside
from tests.adapters.pettingzoo.toys import BOTH_FORMS, Role, Together, box

# Names


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "form"),
    [
        (simple_tag_v4, ParallelEnv),
        ("mpe2.simple_tag_v4", ParallelEnv),
        ("mpe2.simple_tag_v4:env", AECEnv),
        ("mpe/simple_tag-v4", ParallelEnv),
        ("classic/rps-v2", ParallelEnv),
        pytest.param("classic/rps", ParallelEnv, marks=pytest.mark.newest),
        ("classic/tictactoe_v3", AECEnv),
        ("pettingzoo.classic.tictactoe_v3", AECEnv),
        ("pettingzoo.classic.rps_v2", ParallelEnv),
        pytest.param("magent2.environments.battle_v4", ParallelEnv, marks=pytest.mark.newest),
        ("tests.adapters.pettingzoo.toys:InTurns", AECEnv),
    ],
)
def test_a_name_gives_the_parallel_form_where_there_is_one(name, form):
    assert isinstance(from_pettingzoo(name).unwrapped, form)


@pytest.mark.parametrize(
    "name",
    [
        "mpe2.simple_v3",
        "mpe2.simple_v3:env",
        "mpe/simple-v3",
    ],
)
def test_arguments_reach_a_named_env(name):
    assert len(from_pettingzoo(name, max_cycles=2).rollout(9)) == 2


@pytest.mark.parametrize(
    "name",
    [
        "",
        "no_such",
        "mpe2.no_such_v1",
        "no_such:make",
        "json",
        "json:no_such",
        "classic/no-v1",
        "classic/rps-v0",
        "a b",
    ],
)
def test_an_unknown_name(name):
    with pytest.raises(SpecError, match=f"^unknown env '{name}'"):
        from_pettingzoo(name)


def test_what_is_no_env():
    with pytest.raises(TypeError, match=r"expected a PettingZoo env or a name .* found int"):
        from_pettingzoo(3)
    with pytest.raises(TypeError, match="to make a PettingZoo env, found dict"):
        from_pettingzoo("builtins:dict")
    with pytest.raises(TypeError, match=r"can't pass \['length'\] to an env that is already made"):
        from_pettingzoo(Together(), length=3)


def test_only_an_env_made_from_a_name_is_closed_after_a_refusal(monkeypatch):
    raw = Together()
    monkeypatch.setattr("tests.adapters.pettingzoo.toys.made", lambda: raw, raising=False)
    for env, closed in [(raw, 0), ("tests.adapters.pettingzoo.toys:made", 1)]:
        with pytest.raises(SpecError):
            from_pettingzoo(env, groups="none")
        assert raw.closed == closed


# Groups

IDS = ["scout_0", "tank_0", "scout_10", "tank-1"]


def team():
    return Together(Role(), Role(box(3)), Role(), Role(box(4)), ids=IDS)


@pytest.mark.parametrize(
    ("groups", "expected", "lazy"),
    [
        ("all", {"agents": IDS}, ["agents"]),
        ("kind", {"kind_0": IDS[::2], "kind_1": ["tank_0"], "kind_2": ["tank-1"]}, []),
        ("name", {"scout": IDS[::2], "tank": IDS[1::2]}, ["tank"]),
        ("agent", {name: [name] for name in IDS}, []),
        ({"b": IDS[:0:-1], "a": IDS[:1]}, {"b": IDS[1:], "a": IDS[:1]}, ["b"]),
    ],
)
def test_groups(groups, expected, lazy):
    env = from_pettingzoo(team(), groups=groups)
    assert list(env.groups.items()) == list(expected.items())
    play_beside(env, team())
    data = env.rollout(2)
    specs = env.observation_spec, env.full_action_spec, env.full_reward_spec, env.full_done_spec
    for name in expected:
        assert {isinstance(spec[name], CompositeSpec) for spec in specs} == {name not in lazy}
        form = LazyStackedTensorDict if name in lazy else TensorDict
        assert isinstance(data[name], form) and isinstance(data["next", name], form)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": IDS, "b": IDS[:1]}, "agent 'scout_0' is in two groups: 'a' and 'b'"),
        ({"a": IDS + IDS[:1]}, "agent 'scout_0' is listed twice in group 'a'"),
        ({"a": IDS[1:]}, "agent 'scout_0' is in no group"),
        ({"a": [*IDS, "ghost"]}, "no agent 'ghost'; the agents are 'scout_0', "),
        ({"a": IDS, "b": []}, "group 'b' has no agents"),
        ({"a": "scout_0"}, "expected a list of ids"),
        ({"a": 3}, "expected a list of ids"),
        *(({name: IDS}, f"can't name a group {name!r}") for name in ["next", "done", "state", 3]),
        ("type", "expected groups of 'all', 'kind', 'name', 'agent' or a dict, found 'type'"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(SpecError, match=message):
        from_pettingzoo(team(), groups=groups)


def test_groups_from_odd_ids():
    assert from_pettingzoo(Together(ids=[0, 1]), groups="name").groups == {"agents": [0, 1]}
    assert from_pettingzoo(Together(ids=[0, 1]), groups="agent").groups == {"0": [0], "1": [1]}
    with pytest.raises(SpecError, match="2 agents would share the group '1'"):
        from_pettingzoo(Together(ids=[1, "1"]), groups="agent")
    with pytest.raises(SpecError, match="can't name a group 'state'"):
        from_pettingzoo(Together(ids=["state_0", "state_1"]), groups="name")


# Rosters


def relay(toy=Together, joins=2):
    """`a_1` leaves in step 1, and `a_2` joins later."""
    return toy(Role(), Role(leaves=1), Role(joins=joins), length=3, listed=False)


def slots(count):
    return Slots(count, Role().sees, Role().does)


@pytest.mark.parametrize("toy", BOTH_FORMS)
@pytest.mark.parametrize("roster", [2, np.int64(2), [slots(2)], [slots(1), slots(1)]])
def test_a_newcomer_takes_a_free_slot_whose_flags_start_afresh(toy, roster):
    env = from_pettingzoo(relay(toy), roster=roster)
    assert env.groups == {"agents": ["slot_0", "slot_1"]}
    for _ in range(2):
        data, history = env.reset(), []
        for _ in range(3):
            slot = data["agents"][1]
            history.append((env.occupants["agents"][1], int(slot["occupant"]), bool(slot["done"])))
            data = env.step_mdp(env.rand_step(data))
        assert history == [("a_1", 1, False), ("a_1", 1, True), ("a_2", 2, False)]


def test_a_free_slot_has_no_occupant():
    env = from_pettingzoo(relay(joins=3), roster=3)
    data = env.rollout(2)
    assert env.occupants == {"agents": ["a_0", None, None]}
    assert data["next", "agents", "occupant"][-1].tolist() == [1, 1, 0]


def test_a_roster_of_ids():
    env = from_pettingzoo(relay(), roster=["a_2", "a_1", "a_0"])
    assert env.groups == {"agents": ["a_2", "a_1", "a_0"]}
    play_beside(env, relay())


@pytest.mark.parametrize(
    ("raw", "roster", "message"),
    [
        (relay(joins=1), 2, "agent 'a_2' joined, but all 2 slots of its kind are taken: give"),
        (relay(), ["a_0", "a_1"], "agent 'a_2' joined, but has no slot: add it to"),
        (
            Together(Role(), Role(box(5), joins=1)),
            9,
            r"agent 'a_1' joined.* add Slots\(count, Box\(0.0, 9.0, \(5,\), float32\), Discrete",
        ),
    ],
)
def test_no_room(raw, roster, message):
    env = from_pettingzoo(raw, roster=roster)
    with pytest.raises(SpecError, match=message):
        env.rollout(3)


@pytest.mark.parametrize(
    ("roster", "error", "message"),
    [
        (None, SpecError, "the env has no possible_agents: pass roster="),
        (0, SpecError, "at least 1 slot, found 0"),
        ([], SpecError, "only ids or only Slots"),
        (["a_0", slots(1)], SpecError, "only ids or only Slots"),
        (["a_0", "a_0"], SpecError, "agent 'a_0' is listed twice"),
        (["a_0", "ghost"], SpecError, "the env has no spaces for agent 'ghost'"),
        ("a_0", TypeError, "expected ids, Slots or a number"),
        (True, TypeError, "expected ids, Slots or a number"),
    ],
)
def test_bad_rosters(roster, error, message):
    with pytest.raises(error, match=message):
        from_pettingzoo(relay(), roster=roster)


def test_the_kinds_of_a_numbered_roster_follow_the_first_seed():
    class Seeded(Together):
        def reset(self, seed=None, options=None):
            self.roles = {"a": Role(box(seed + 1))}
            return super().reset(seed, options)

    env = from_pettingzoo(Seeded(listed=False), roster=1)
    assert env.observation_spec["agents", "observation"].shape == (1, 1)
    assert env.reset(seed=4)["agents", "observation"].shape == (1, 5)
    assert env.observation_spec["agents", "observation"].shape == (1, 5)
    with pytest.raises(SpecError, match="no slot for its kind"):
        env.reset(seed=2)


def test_unseeded_envs_with_a_numbered_roster_play_episodes_of_their_own():
    raws = [relay(), relay()]
    for raw in raws:
        env = from_pettingzoo(raw, roster=2)
        env.reset(), env.reset()
    seeds = [seed for raw in raws for seed, _ in raw.resets[1:]]
    assert len({None, 0, *seeds}) == 6


def test_an_unseeded_env_that_draws_its_kinds_first_plays_the_episode_of_its_slots():
    class Drawing(Together):
        def reset(self, seed=None, options=None):
            self.roles = {"a": Role(box(3 if seed else 1))}
            return super().reset(seed, options)

    env = from_pettingzoo(Drawing(listed=False), roster=1)
    assert env.reset()["agents", "observation"].shape == (1, 1)
    with pytest.raises(SpecError, match="no slot for its kind"):
        env.reset()


# Infos


def infos_of(tell, info=True, toy=Together):
    """The infos of `a_0` at the reset and in two steps."""
    env = from_pettingzoo(toy(tell=lambda step, _: tell(step)), info=info)
    check_env_specs(env, steps=3)
    return env.rollout(3)["agents"][:, 0]["info"]


def test_infos_are_dropped_by_default():
    env = from_pettingzoo(Together(tell=lambda *_: {"score": 1}))
    assert "info" not in env.reset()["agents"].keys()


@pytest.mark.parametrize("toy", BOTH_FORMS)
def test_infos_that_the_reset_lacks_are_kept(toy):
    told = {"won": False, "role": "scout"}
    assert list(infos_of(lambda step: told if step else {}, toy=toy)["other"]) == [{}, told, told]


def test_numbers_become_tensors():
    def tell(step):
        numbers = {"id": 2**53 + 1, "hit": True, "at": np.full(2, 0.1), "fuel": {"left": 0.5}}
        return {} if step == 1 else numbers | {3: 4, "other": 5}

    infos = infos_of(tell)
    assert infos["id"].tolist() == [2**53 + 1, 0, 2**53 + 1]
    assert infos["at"].tolist() == [[0.1, 0.1], [0, 0], [0.1, 0.1]]
    assert infos["_id"].tolist() == infos["fuel", "_left"].tolist() == [True, False, True]
    assert infos["hit"].dtype is torch.bool and infos["fuel", "left"].dtype is torch.float32
    assert list(infos["other"]) == [{3: 4, "other": 5}, {}, {3: 4, "other": 5}]


def test_a_value_that_its_tensor_cannot_hold_goes_to_other():
    infos = infos_of(lambda step: {"score": [1, [1, 2], "none"][step % 3]})
    assert infos["score"].tolist() == [1, 0, 0]
    assert infos["_score"].tolist() == [True, False, False]
    assert list(infos["other"]) == [{}, {"score": [1, 2]}, {"score": "none"}]


@pytest.mark.parametrize("toy", BOTH_FORMS)
def test_other_infos_are_copies_where_they_can_be(toy):
    trail, lock = ["start"], threading.Lock()

    def tell(step, _):
        trail[0] = f"at {step}"
        return {"trail": trail, "lock": lock}

    data = from_pettingzoo(toy(length=2, tell=tell), info=True).rollout(2)
    expected = [{"trail": [f"at {step}"], "lock": lock} for step in (1, 2)]
    assert list(data["next", "agents"][:, 0]["info", "other"]) == expected


def test_infos_of_unlike_shapes_make_a_group_lazy():
    raw = Together(tell=lambda _, agent: {"path": np.ones(1 + int(agent[-1]))})
    agents = from_pettingzoo(raw, info=True).reset()["agents"]
    assert [agent["info", "path"].shape for agent in agents.unbind(0)] == [(1,), (2,)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(), (2,)], ids=["one agent's", "the team's"])
def test_a_spec_names_the_infos_wanted(shape):
    spec = CompositeSpec(score=UnboundedContinuousTensorSpec(1), tags=NonTensorSpec()).expand(shape)
    infos = infos_of(lambda step: {"score": 0.5, "tags": ["a", "b"], "x": 1} if step else {}, spec)
    assert set(infos.keys()) == {"score", "tags", "_score", "_tags"}
    assert infos["_score"].tolist() == infos["_tags"].tolist() == [False, True, True]
    assert infos["score"].tolist() == [[0], [0.5], [0.5]]
    assert infos.get("tags").tolist() == [[None], [["a", "b"]], [["a", "b"]]]


def test_a_transform_of_all_infos_leaves_their_flags():
    raw = Together(tell=lambda step, _: {"score": 2.0} if step else {})
    env = from_pettingzoo(raw, info={"score": UnboundedContinuousTensorSpec(())})
    infos = TransformedEnv(env, Apply(lambda x: x * 3, "info")).rollout(2)["agents", "info"][:, 0]
    assert infos["score"].tolist() == [0, 6]
    assert infos["_score"].dtype is torch.bool and infos["_score"].tolist() == [False, True]


def test_bad_infos():
    raw = Together(tell=lambda *_: {"score": [1, 2]})
    with pytest.raises(SpecError, match=r"'a_0', key \('info', 'score'\): expected shape \(1,\)"):
        from_pettingzoo(raw, info=CompositeSpec(score=UnboundedContinuousTensorSpec(1))).reset()
    with pytest.raises(SpecError, match="expected None, True or one agent's composite spec"):
        from_pettingzoo(raw, info=["score"])
    with pytest.raises(SpecError, match="no name with a leading '_' in info, found '_score'"):
        from_pettingzoo(raw, info={"_score": UnboundedContinuousTensorSpec(2)})
