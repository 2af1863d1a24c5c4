"""The public envs, each stepped beside a raw twin and then checked."""

from importlib import import_module

import pettingzoo
import pytest
import torch
from mpe2.all_modules import mpe_environments

from marlspec import SerialEnv, SpecError, check_env_specs, from_pettingzoo
from tests.adapters.pettingzoo.oracle import play_beside

pytestmark = [
    pytest.mark.newest,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*WARN"),
]

MPE = sorted(module.__name__ for module in mpe_environments.values())
SIMULTANEOUS = {
    "classic/rps-v2": {"max_cycles": 5},
    "butterfly/knights_archers_zombies-v11": {"max_cycles": 30},
    "butterfly/pistonball-v6": {"n_pistons": 4, "max_cycles": 4},
    "butterfly/cooperative_pong-v6": {"max_cycles": 5},
    "sisl/multiwalker-v10": {"max_cycles": 20},
    "sisl/pursuit-v6": {"n_pursuers": 3, "n_evaders": 5, "max_cycles": 8},
}
POKERS = ["classic/leduc_holdem-v4", "classic/texas_holdem-v4", "classic/texas_holdem_no_limit-v6"]
GAMES = {
    "classic/chess-v6": {},
    "classic/connect_four-v3": {},
    "classic/go-v6": {"board_size": 5},
    "classic/hanabi-v5": {},
    "classic/tictactoe-v3": {},
} | {name: {} for name in POKERS}
MAGENT = {"adversarial_pursuit_v4": 10, "battle_v4": 12}
GENERATED = [
    "env_v0",
    "env_action_mask_info_v0",
    "env_action_mask_obs_v0",
    "env_cust_agentid_v0",
    "parallel_v0",
    "parallel_cust_agentid_v0",
]
GENERATED_FORMS = [(name, "raw_env") for name in GENERATED]
GENERATED_FORMS += [(name, "parallel_env") for name in GENERATED if name.startswith("parallel")]


def compare_and_check(make, steps=1000, check_steps=12):
    with from_pettingzoo(make()) as env:
        last = play_beside(env, make(), seed=3, steps=steps)
        check_env_specs(env, steps=check_steps)
    return last


def test_all_34_are_here():
    assert [len(MPE), len(SIMULTANEOUS | GAMES), len(MAGENT), len(GENERATED)] == [12, 14, 2, 6]


@pytest.mark.parametrize("continuous", [False, True], ids=["discrete", "continuous"])
@pytest.mark.parametrize("form", ["parallel_env", "env"])
@pytest.mark.parametrize("name", MPE)
def test_mpe(name, form, continuous):
    make = getattr(import_module(name), form)
    last = compare_and_check(lambda: make(max_cycles=3, continuous_actions=continuous), 99, 8)
    assert last["truncated"] and not last["terminated"]


@pytest.mark.parametrize("form", ["parallel", "aec"])
@pytest.mark.parametrize("name", SIMULTANEOUS)
def test_simultaneous(name, form):
    assert compare_and_check(lambda: pettingzoo.make(form, name, **SIMULTANEOUS[name]))["done"]


@pytest.mark.parametrize("name", GAMES)
def test_games(name):
    last = compare_and_check(lambda: pettingzoo.make("aec", name, **GAMES[name]), steps=80)
    assert last["done"] or name == "classic/chess-v6"


@pytest.mark.parametrize("form", ["parallel_env", "env"])
@pytest.mark.parametrize("name", MAGENT)
def test_magent(name, form):
    make = getattr(import_module(f"magent2.environments.{name}"), form)
    assert compare_and_check(lambda: make(map_size=MAGENT[name], max_cycles=6))["done"]


def generated(name, form):
    module = import_module(f"pettingzoo.test.example_envs.generated_agents_{name}")
    return getattr(module, form)()


@pytest.mark.parametrize(("name", "form"), GENERATED_FORMS)
def test_generated_agents(name, form):
    env = from_pettingzoo(generated(name, form), roster=8)
    check_env_specs(env, steps=8)
    last = play_beside(env, generated(name, form), steps=40 if form == "raw_env" else 8)
    assert last["agents", "occupant"].sum() > 5  # It starts with five.


@pytest.mark.parametrize(("name", "form"), GENERATED_FORMS)
def test_generated_agents_of_a_new_kind_are_a_clear_error(name, form):
    env = from_pettingzoo(generated(name, form), roster=25)
    env.set_seed(1)
    with pytest.raises(SpecError, match=r"agent .*type\d.* joined.* add Slots\(count, .*Box"):
        env.rollout(1000)


@pytest.mark.parametrize("name", POKERS)
def test_pokers_pass_the_check_for_ten_seeds(name):
    env = from_pettingzoo(name)
    for seed in range(10):
        check_env_specs(env, steps=8, seed=seed)


def test_two_games_in_a_vector_never_move_illegally():
    with SerialEnv(2, lambda: from_pettingzoo("classic/tictactoe-v3")) as env:
        env.set_seed(0)
        data = env.rollout(60, env.rand_action, break_when_any_done=False)
        check_env_specs(env, steps=30)
    done, agents = data["next", "done"], data["agents"]
    assert (done[0] != done[1]).any()
    assert agents["action_mask"].gather(-1, agents["action"][..., None])[agents["mask"]].all()
    assert (agents["mask"].sum(-1) == 1).all()


@pytest.mark.parametrize("form", ["parallel", "aec"])
def test_walkers_play_on_after_a_fall(form):
    def make():
        return pettingzoo.make(
            form, "sisl/multiwalker-v10", terminate_on_fall=False, max_cycles=150
        )

    env = from_pettingzoo(make())
    env.set_seed(0)
    after = env.rollout(500)["next"]
    assert (after["agents", "terminated"].any(1) & ~after["done"]).any()
    play_beside(env, make(), seed=0)


@pytest.mark.parametrize("form", ["parallel", "aec"])
def test_zombies_with_a_dynamic_observation(form):
    def make():
        name = "butterfly/knights_archers_zombies-v11"
        return pettingzoo.make(form, name, obs_method="vector-sequence", max_cycles=25)

    assert compare_and_check(make)["done"]
    env = from_pettingzoo(make())
    with pytest.raises(RuntimeError, match="The environment specs are dynamic"):
        env.rollout(3)
    steps = env.rollout(40, return_contiguous=False).unbind(0)
    assert len({len(step["agents"][0]["observation"]) for step in steps}) > 1


@pytest.mark.parametrize("name", ["mpe2.simple_world_comm_v3", "classic/leduc_holdem-v4"])
def test_a_seed_repeats_a_rollout_whatever_the_global_generator_does(name):
    env, runs = from_pettingzoo(name), []
    for seed, policy in [(7, None), (7, None), (7, env.rand_action), (8, None)]:
        torch.manual_seed(len(runs))
        env.set_seed(seed)
        runs.append(env.rollout(30, policy, break_when_any_done=False))
    assert [bool((run == runs[0]).all()) for run in runs] == [True, True, True, False]


def test_state():
    raw = import_module("mpe2.simple_tag_v4").parallel_env()
    env = from_pettingzoo(raw, state=True)
    assert env.reset(seed=0)["state"].tolist() == raw.state().tolist()
    assert env.rand_step()["next", "state"].tolist() == raw.state().tolist()
    check_env_specs(env, steps=3)
    with pytest.raises(SpecError, match="state=True needs a state.. method.*rps_v2 has none"):
        from_pettingzoo("classic/rps-v2", state=True)
