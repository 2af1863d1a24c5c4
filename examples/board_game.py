"""Learns tic-tac-toe against a random player, with turns, action masks and `own_turns`."""

from collections import Counter, defaultdict

import torch

from marlspec import TeamPolicy, from_pettingzoo, own_turns

GAMES = 300

env = from_pettingzoo("classic/tictactoe-v3")
env.set_seed(0)
torch.manual_seed(0)

# For each board as the mover sees it, the mean result of each move.
values = defaultdict(lambda: torch.zeros(9))
visits = defaultdict(lambda: torch.zeros(9))


def board(observation):
    return tuple(observation.flatten().tolist())


def learner(exploration):
    """Makes the best known move, but for a share of random ones. It is given the movers' rows."""

    def act(movers):
        moves = torch.zeros(len(movers), dtype=torch.int64)
        for i, mover in enumerate(movers):
            explores = torch.rand(()) < exploration
            scores = torch.rand(9) if explores else values[board(mover["observation"])]
            moves[i] = scores.masked_fill(~mover["action_mask"], -torch.inf).argmax()
        return moves

    return act


def against_random(player):
    return TeamPolicy(env, {"player_1": player, "player_2": None})


def learn(game):
    # The loser's -1 arrives in the winner's move. own_turns puts it on the loser's last move.
    for turns in own_turns(game):
        result = turns["next", "reward"].sum()
        for observation, move in zip(turns["observation"], turns["action"]):
            seen = board(observation)
            visits[seen][move] += 1
            values[seen][move] += (result - values[seen][move]) / visits[seen][move]


def results(policy, games=50):
    """How the first player fares."""
    names = {1: "won", 0: "drew", -1: "lost"}
    rewards = (env.rollout(9, policy)["next", "agents", "reward"] for _ in range(games))
    tally = Counter(int(reward[:, 0].sum()) for reward in rewards)
    return ", ".join(f"{name} {tally[result]}" for result, name in names.items())


print("random against random: ", results(against_random(None)))
exploring = against_random(learner(exploration=0.2))
for _ in range(GAMES):
    learn(env.rollout(9, exploring))
print("learner against random:", results(against_random(learner(exploration=0))))
