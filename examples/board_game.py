"""Learns tic-tac-toe against a random player, with turns, action masks and `own_turns`."""

from collections import Counter, defaultdict

import torch

from marlspec import from_pettingzoo, own_turns

GAMES = 300

env = from_pettingzoo("classic/tictactoe-v3")
env.set_seed(0)

# For each board as the mover sees it, the mean result of each move.
values = defaultdict(lambda: torch.zeros(9))
visits = defaultdict(lambda: torch.zeros(9))


def board(observation):
    return tuple(observation.flatten().tolist())


def policy(learners, exploration=0.0):
    """The players in `learners` make their best known move; the others move at random."""

    def act(data):
        players = env.rand_action(data)["agents"]
        mover = int(players["mask"].nonzero())
        if mover in learners and torch.rand((), generator=env.generator) >= exploration:
            scores = values[board(players["observation"][mover])]
            legal = players["action_mask"][mover]
            # Only the mover's action counts, so the other player's can be anything.
            players["action"] = scores.masked_fill(~legal, -torch.inf).argmax().expand(2)
        return data

    return act


def learn(game):
    # The loser's -1 arrives in the winner's move. own_turns puts it on the loser's last move.
    for turns in own_turns(game):
        result = turns["next", "reward"].sum()
        for observation, move in zip(turns["observation"], turns["action"]):
            seen = board(observation)
            visits[seen][move] += 1
            values[seen][move] += (result - values[seen][move]) / visits[seen][move]


def results(learners, games=50):
    """How the first player fares."""
    names = {1: "won", 0: "drew", -1: "lost"}
    rewards = (env.rollout(9, policy(learners))["next", "agents", "reward"] for _ in range(games))
    tally = Counter(int(reward[:, 0].sum()) for reward in rewards)
    return ", ".join(f"{name} {tally[result]}" for result, name in names.items())


print("random against random: ", results(learners=[]))
for _ in range(GAMES):
    learn(env.rollout(9, policy(learners=[0], exploration=0.2)))
print("learner against random:", results(learners=[0]))
