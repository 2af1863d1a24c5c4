"""PPO on connect four, by playing against itself in many envs.

    python examples/self_play.py --seed 0 --out runs/self-play

One network plays both seats. Random players only measure it, and it never learns from those games.
The output folder gets `curve.png`, `weights.pt` and `result.json`.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import nn
from torch.nn.functional import pad

import marlspec as ms

HORIZON, EPOCHS, MINIBATCHES = 32, 3, 8
LEARNING_RATE, MAX_GRAD_NORM, CLIP = 2e-3, 0.5, 0.2
GAMMA, LAMBDA, ENTROPY_BONUS = 0.9, 0.7, 0.05
WIDTH, CURVE_POINTS = 96, 8


class Player(nn.Module):
    """Judges each column by the 7 by 7 cells around the place where a piece would land.

    The columns share their weights, so a line that is learnt in one place is known in all.
    """

    def __init__(self, action):
        super().__init__()
        self.action = action
        self.body = nn.Sequential(
            nn.Linear(3 * 7 * 7, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
        )
        self.actor, self.critic = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)

    def forward(self, rows):
        """The distribution of the move, and the value, for each row's board."""
        board = rows["observation"].float()  # (rows, 6, 7, 2): the mover's pieces, the other's
        # A third plane of ones tells an empty cell from one beyond the edge.
        cells = pad(pad(board, (0, 1), value=1), (0, 0, 3, 3, 3, 3))
        windows = cells.unfold(1, 7, 1).unfold(2, 7, 1)
        landing = (5 - board.sum((1, 3))).clamp(min=0).long()
        seen = windows[torch.arange(len(board))[:, None], landing, torch.arange(7)]
        columns = self.body(seen.flatten(2))
        head = ms.distribution(self.action, self.actor(columns).squeeze(-1), rows["action_mask"])
        return head, self.critic(columns.amax(1)).squeeze(-1)

    @torch.no_grad()
    def explore(self, rows):
        head, value = self(rows)
        action = head.sample()
        return {"action": action, "log_prob": head.log_prob(action), "value": value}

    @torch.no_grad()
    def best(self, rows):
        return self(rows)[0].mode


def learn(player, optimiser, data):
    """A few epochs of PPO on the moves of both seats, from a rollout of batch size (envs, time)."""
    players, after = data["agents"], data["next", "agents"]
    with torch.no_grad():
        next_values = torch.zeros(after.shape)
        next_values[after["mask"]] = player(after[after["mask"]])[1]
    # The loser's -1 comes in the winner's move. gae follows each player from turn to turn.
    advantage, target, valid = ms.gae(
        data, players["value"], next_values, gamma=GAMMA, lmbda=LAMBDA
    )
    moves, advantage = players[valid], advantage[valid]
    moves.update({"gain": (advantage - advantage.mean()) / advantage.std(), "goal": target[valid]})
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(moves)).chunk(MINIBATCHES):
            batch = moves[rows]
            head, value = player(batch)
            ratio, gain = (head.log_prob(batch["action"]) - batch["log_prob"]).exp(), batch["gain"]
            surrogate = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
            loss = (value - batch["goal"]) ** 2 - surrogate - ENTROPY_BONUS * head.entropy()
            optimiser.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(player.parameters(), MAX_GRAD_NORM)
            optimiser.step()


def win_rates(player, envs, games):
    """The shares of `games` games won against random play, as the first and the second player."""
    rates = []
    for seat, agent in enumerate(envs.groups["agents"]):
        played = envs.episodes(games, ms.TeamPolicy(envs, {"agents": None, agent: player.best}))
        returns = played["next", "agents", "reward"][..., seat, 0].sum(1)
        rates.append(int((returns > 0).sum()) / games)
    return rates


def train(player, envs, arena, args, progress):
    """Returns the steps taken, and the curve: (steps so far, win rate against random play)."""

    def quick_rate():
        return sum(win_rates(player, arena, max(args.games // 10, 1))) / 2

    optimiser = torch.optim.Adam(player.parameters(), LEARNING_RATE, eps=1e-5)
    task = progress.add_task("training", total=args.steps)
    steps, curve = 0, [(0, quick_rate())]
    for data in envs.batches(HORIZON, ms.TeamPolicy(envs, {"agents": player.explore})):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - steps / args.steps)
        learn(player, optimiser, data)
        steps += data.numel()
        if steps >= args.steps * len(curve) / CURVE_POINTS:
            curve.append((steps, quick_rate()))
        progress.update(task, completed=steps, description=f"training, wins {curve[-1][1]:.0%}")
        if steps >= args.steps:
            break
    return steps, curve


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--steps", type=int, default=128_000, help="moves to train for, rounded up to a batch")
    add("--seed", type=int, default=0, help="of the network, its moves and the random player's")
    add("--out", type=Path, default=Path("runs/self-play"), help="folder for the results")
    add("--envs", type=int, default=100, help="games to play at once")
    add("--games", type=int, default=1000, help="games against random play, half from each seat")
    args = parser.parse_args()
    if min(args.steps, args.envs, args.games) < 1 or args.games % 2 or args.seed < 0:
        parser.error("--steps, --envs and --games must be above 0, --games even, --seed at least 0")
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    started = time.perf_counter()

    make_env = partial(ms.from_pettingzoo, "classic/connect_four-v3")
    envs, arena = ms.SerialEnv(args.envs, make_env), ms.SerialEnv(args.envs, make_env)
    with envs, arena, Progress() as progress:
        torch.manual_seed(args.seed)
        arena.set_seed(args.seed * args.envs)
        player = Player(envs.agent_spec()[0]["action"])
        steps, curve = train(player, envs, arena, args, progress)
        first, second = win_rates(player, arena, args.games // 2)

    result = {"seed": args.seed, "steps": steps, "win_rate": (first + second) / 2}
    result.update(win_rate_first=first, win_rate_second=second, curve=curve)
    result.update(seconds=time.perf_counter() - started, cpu_seconds=time.process_time())
    (args.out / "result.json").write_text(json.dumps(result, indent=1), encoding="utf-8")
    torch.save(player.state_dict(), args.out / "weights.pt")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "moves", "ylabel": "wins against random play"})
    axes.plot(*zip(*curve), marker="o")
    figure.savefig(args.out / "curve.png", dpi=120)
    print(f"won {first:.1%} as the first player and {second:.1%} as the second: {args.out}")


if __name__ == "__main__":
    main()
