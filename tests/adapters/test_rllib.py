"""RLlib's own example envs. They import Ray, and never start it."""

import random
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

import marlspec as ms
from tests.adapters.dict_teams import play_beside
from tests.cli.running import run

pytestmark = [pytest.mark.rllib, pytest.mark.xdist_group("rllib")]

EXAMPLES = "ray.rllib.examples.envs.classes.multi_agent"
WITH_STATE = {"one_hot_state_encoding": True, "separate_state_space": True}
GAMES = {
    "tic-tac-toe": ("tic_tac_toe:TicTacToe", "config", {}),
    "rock-paper-scissors": ("rock_paper_scissors:RockPaperScissors", "config", {}),
    "guess-the-number": ("guess_the_number_game:GuessTheNumberGame", "config", {"max_steps": 6}),
    "two-step": ("two_step_game:TwoStepGame", "env_config", {}),
    "two-step with a state": ("two_step_game:TwoStepGame", "env_config", WITH_STATE),
}


def make(game):
    name, _, config = GAMES[game]
    return resolve_name(f"{EXAMPLES}.{name}")(config)


@pytest.fixture(autouse=True)
def without_a_cluster():
    import ray  # Not at the top, as other jobs collect this file to deselect it.

    random.seed(0)  # Tic-tac-toe draws its first player from here.
    yield
    assert not ray.is_initialized()


@pytest.mark.parametrize("game", GAMES)
def test_the_data_is_the_raw_loops(game):
    env, raw = ms.from_gymnasium(make(game)), make(game)
    assert env.groups == {"agents": raw.possible_agents or [0, 1]}
    spaces = SimpleNamespace(
        observation_space=raw.get_observation_space, action_space=raw.get_action_space
    )
    for seed in range(8):
        play_beside(env, raw, spaces, seed, partial(random.seed, seed))


@pytest.mark.parametrize("game", GAMES)
def test_the_command_line_check_passes(game):
    name, parameter, config = GAMES[game]
    words = f"{EXAMPLES}.{name}", "--arg", f"{parameter}={config}"
    assert "0 faults" in run("check", *words, "--from", "gymnasium", "--steps", 40).stdout


def test_a_policy_and_advantages_follow_the_turns_of_tic_tac_toe():
    env, asked = ms.from_gymnasium(make("tic-tac-toe")), []

    def first_free_cell(name, rows):
        asked.extend([name] * len(rows))
        return (rows["observation"] == 0).int().argmax(-1)

    players = env.groups["agents"]
    data = env.rollout(30, ms.TeamPolicy(env, {p: partial(first_free_cell, p) for p in players}))
    winner = players.index(asked[0])
    assert asked == [players[(winner + move) % 2] for move in range(7)]
    values = torch.zeros(7, 2)
    advantage, _, valid = ms.gae(data, values, values, gamma=0.5, lmbda=1.0)
    assert torch.equal(valid, data["agents", "mask"])
    assert advantage[:, winner].tolist() == [0.125, 0, 0.25, 0, 0.5, 0, 1]
    assert advantage[:, 1 - winner].tolist() == [0, -0.25, 0, -0.5, 0, -1, 0]


def test_the_one_move_that_picks_the_number_gets_all_later_rewards():
    env = ms.from_gymnasium(make("guess-the-number"))
    guesses = iter([[0, 2], [1, 0], [2, 1]])

    def pick(rows):
        return torch.tensor([0, 1]).expand(len(rows), 2)

    def guess(rows):
        return torch.tensor([next(guesses) for _ in range(len(rows))], dtype=int).reshape(-1, 2)

    data = env.rollout(9, ms.TeamPolicy(env, {0: pick, 1: guess}))
    values = torch.zeros(4, 2)
    advantage, _, valid = ms.gae(data, values, values, gamma=1.0, lmbda=1.0)
    assert valid.T.tolist() == [[True, False, False, False], [False, True, True, True]]
    assert advantage.T.tolist() == [[-98, 0, 0, 0], [0, 102, 101, 100]]


def test_one_tuple_space_for_all_is_no_team_of_its_parts():
    from gymnasium import spaces
    from ray.rllib.env import MultiAgentEnv

    class Pairs(MultiAgentEnv):
        observation_space = action_space = spaces.Tuple([spaces.Discrete(2)] * 2)
        _agent_ids = set("hgfedcba")

        def reset(self, *, seed=None, options=None):
            return {"c": (0, 1)}, {}

    assert ms.from_gymnasium(Pairs()).groups == {"agents": list("abcdefgh")}


def test_from_pettingzoo_points_the_way():
    with pytest.raises(ms.SpecError, match="use from_gymnasium"):
        ms.from_pettingzoo(make("tic-tac-toe"))
