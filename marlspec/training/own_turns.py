"""A rollout as each agent lived it, with a row for each of its moves."""

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.blocks import Block
from marlspec.data.errors import Key, SpecError
from marlspec.data.kinds import Kinds
from marlspec.data.values import widened
from marlspec.envs.flags import FLAGS
from marlspec.training import rows
from marlspec.training.lives import Timeline, filled_steps, last_true, next_true, require_steps
from marlspec.training.rows import Table

_START_ANEW = "pass consecutive rollouts of one env, as env.batches gives, or make a new OwnTurns"


def own_turns(rollout: TensorDictBase, group: str = "agents") -> list[TensorDictBase]:
    """Splits one rollout into a tensordict per agent, with a row for each of its moves.

    It is one call of a new `OwnTurns`, so a move whose outcome isn't in the rollout has no row.
    It also takes one row of `env.episodes` or `chunks`, whose padding it leaves out.

    Args:
        rollout: Steps with batch size `(*envs, time)`, or `(time,)` if there is padding.
        group: The agents' group.

    Returns:
        A tensordict of batch size `(moves,)` for each agent.

    Raises:
        SpecError: If there is padding in a batch, or elsewhere than at the end.
        KeyError: If it lacks the group or a reward.

    >>> from marlspec import from_pettingzoo
    >>> game = from_pettingzoo("classic/tictactoe-v3").rollout(4)
    >>> [len(turns) for turns in own_turns(game)]
    [2, 1]
    """
    return OwnTurns(group)(_without_padding(rollout))


class OwnTurns:
    """Splits consecutive rollouts into each agent's moves, and loses none at the cuts.

    A move is given out by the call whose rollout has its outcome, and is kept until then, without
    gradients. Its outcome is the agent's next turn or its end, and its reward is all that the agent
    gets until then. Reward from before a life's first move goes into that move's row. A reward
    after a life's end is in no row, and gets one warning.

    Each call gives a flat tensordict for each agent, by env and then by time. It may have no rows,
    which TorchRL's replay buffers refuse, so test `if len(rows)`. A row has the agent's entries at
    its move. Under `"next"` it has the move's reward, and the entries at the outcome.

    Pass consecutive rollouts, batched or not, as `env.batches` gives them, and make a new
    `OwnTurns` after a reset. A rollout with other envs, agents or entries than the last is a
    `SpecError`, and the kept moves stay. So is one that starts with other agents present or to move
    while a move is open.

    Args:
        group: The agents' group.

    >>> from marlspec import from_pettingzoo
    >>> game, turns = from_pettingzoo("classic/tictactoe-v3").rollout(4), OwnTurns()
    >>> [len(own) for own in turns(game[:1])], [len(own) for own in turns(game[1:])]
    ([0, 0], [2, 1])
    """

    def __init__(self, group: str = "agents") -> None:
        self.group = group
        self._last: _Cut | None = None
        self._has_warned = False

    def __call__(self, rollout: TensorDictBase) -> list[TensorDictBase]:
        """The moves whose outcome is in this rollout.

        Args:
            rollout: Steps with batch size `(*envs, time)`, which go on from those of the last call.

        Returns:
            A tensordict of batch size `(moves,)` for each agent, ordered by env and then by time.

        Raises:
            SpecError: If the rollout has other envs, agents or entries than the last one, or
                plainly doesn't go on from it, or has `"filled"`, as the rows of `chunks` and
                `env.episodes` don't go on from any. The kept moves stay as they are.
            KeyError: If it lacks the group or a reward.
        """
        last = self._last
        lives = Timeline(rollout, self.group, last and last.kinds)
        if lives.filled is not None:
            raise SpecError(
                "key 'filled': expected consecutive rollouts, as env.batches gives, found padded "
                "rows, which go on from no others: use n_step, or own_turns on each row"
            )
        lives.require_free_slots()
        lives.warn_of_gaps()
        kinds = range(len(lives.kinds.members))
        tables = [(lives.before.agents.table(i), lives.after.agents.table(i)) for i in kinds]
        rewards = [lives.reward(kind) for kind in kinds]
        forms = [_forms(lives, *tables[kind], rewards[kind]) for kind in kinds]
        if last is not None:
            last.require_followed_by(lives, forms)

        parts, kept, is_late = [], [], False
        for kind, index in enumerate(lives.kinds.indices):
            alive = widened(lives.alive[index], rewards[kind])
            is_late = is_late or lives.is_late(rewards[kind], index)
            reward = rewards[kind].masked_fill(~alive, 0)
            found, still_open = _closed(
                lives, kind, tables[kind][0], reward, last and last.kept[kind]
            )
            parts.append(found.by_agent(lives, kind, *tables[kind]))
            kept.append(still_open)
        if is_late and not self._has_warned:
            lives.warn_of_late_rewards()
            self._has_warned = True
        standing = torch.stack([lives.is_present[..., -1], lives.to_act[..., -1]])
        self._last = _Cut(lives.kinds, forms, kept, standing)
        return lives.kinds.by_member(parts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(group={self.group!r})"


class _Moves(NamedTuple):
    """Moves of one kind, sorted by agent."""

    before: Table
    outcomes: Tensor
    """For each, the row of its outcome among all the kind's steps."""
    reward: Tensor
    counts: list[int]

    def by_agent(
        self, lives: Timeline, kind: int, before: Table, after: Table
    ) -> list[TensorDictBase]:
        """Each agent's rows. `before` and `after` are the kind's steps."""
        added = {"reward": self.reward}
        for name in FLAGS:
            is_own = lives.after.agents.get(kind, (name,)) is not None
            if not is_own and (flag := lives.after.get(kind, name)) is not None:
                added[name] = flag.flatten(0, lives.alive.ndim - 1)[self.outcomes]
        following = rows.taken(after, self.outcomes)
        if isinstance(following, Block):
            following.entries.update(added)
        else:
            for name, values in added.items():
                for row, value in zip(following, values):
                    row.set(name, value)
        results = rows.by_agent(self.before, self.counts, before)
        for result, then in zip(results, rows.by_agent(following, self.counts, after)):
            if not isinstance(following, Block) and not len(then):
                then.update({name: values[:0] for name, values in added.items()})
            result.set("next", then)
        return results


class _OpenMoves(NamedTuple):
    """What one kind takes along into the next rollout, for each agent and env."""

    is_open: Tensor
    """Whether it has a move without an outcome yet."""
    before: Table
    """The rows of those moves."""
    reward: Tensor
    """What that move has got so far, or what the agent has got before its first move."""


class _Cut(NamedTuple):
    """How the latest rollout ended."""

    kinds: Kinds
    forms: list[dict[Key, str]]
    kept: list[_OpenMoves]
    standing: Tensor
    """Whether each agent of each env was present, and was to move."""

    def require_followed_by(self, lives: Timeline, forms: list[dict[Key, str]]) -> None:
        standing = torch.stack([lives.was_present[..., 0], lives.was_to_act[..., 0]])
        if standing.shape != self.standing.shape:
            was, now = (
                f"{x.shape[1]} agents in envs of batch size {tuple(x.shape[2:])}"
                for x in (self.standing, standing)
            )
            raise SpecError(f"expected {was} as in the last rollout, found {now}: {_START_ANEW}")
        for kind, (old, new) in enumerate(zip(self.forms, forms)):
            for key in old | new:
                if old.get(key) != new.get(key):
                    was, now = (form.get(key, "no such entry") for form in (old, new))
                    problem = f"expected {was} as in the last rollout, found {now}: {_START_ANEW}"
                    side = lives.after if key[0] == "next" else lives.before
                    raise side.agents.error(kind, key[len(side.agents.key) :], problem)
        # Where nothing was kept, an env that started again in between does no harm.
        waits = [
            own.is_open | own.reward.reshape(*own.is_open.shape, -1).bool().any(-1)
            for own in self.kept
        ]
        broken = (standing != self.standing).any(0).any(0) & torch.cat(waits).any(0)
        if broken.any():
            env = f" in env {', '.join(map(str, broken.nonzero()[0].tolist()))}" * bool(broken.ndim)
            raise SpecError(
                "expected a rollout that goes on from the last one, found other agents present "
                f"or to move{env}: {_START_ANEW}"
            )


def _without_padding(rollout: TensorDictBase) -> TensorDictBase:
    """The steps of one padded row. Anything else is returned as it is."""
    require_steps(rollout)
    filled = filled_steps(rollout)
    if filled is None or rollout.ndim > 1:
        return rollout
    steps = int(filled.sum())
    if not filled[:steps].all():
        raise SpecError(
            "key 'filled': expected padding only after the last step, "
            f"found it in step {int((~filled).nonzero()[0])}"
        )
    steps_only: TensorDictBase = rollout[:steps].exclude("filled")
    return steps_only


def _closed(
    lives: Timeline, kind: int, before: Table, reward: Tensor, kept: _OpenMoves | None
) -> tuple[_Moves, _OpenMoves]:
    """One kind's moves that have their outcome in this rollout, and what is left open."""
    index, ndim = lives.kinds.indices[kind], lives.alive.ndim
    moves = lives.moves[index]
    cells, steps = moves.shape[:-1], moves.shape[-1]
    made = rows.taken(before, moves.flatten().nonzero()[:, 0])
    no, reward = moves.new_zeros(cells.numel(), 1), reward.flatten(0, ndim - 2)
    was_open, so_far = no, torch.zeros_like(reward[:, :1])
    if kept is not None:
        was_open, so_far = kept.is_open.reshape(no.shape), kept.reward.reshape(so_far.shape)
        made = rows.joined(kept.before, made)

    # What was kept becomes one more step, in front of the others.
    moves, born, stops = (
        torch.cat([first, flags[index].flatten(0, -2)], 1)
        for first, flags in ((was_open, lives.moves), (no, lives.born), (no, lives.stops))
    )
    earned = _gathered(torch.cat([so_far, reward], 1), _owners(moves, born))
    cell, time = moves.nonzero(as_tuple=True)
    is_new = time > 0
    row = torch.where(is_new, is_new.cumsum(0) + was_open.sum(), (~is_new).cumsum(0)) - 1
    outcome, of_move = next_true(stops)[cell, time] - 1, earned[cell, time]
    closed = outcome < steps

    counts = torch.bincount(cell[closed] // cells[1:].numel(), minlength=cells[0]).tolist()
    outcomes = (cell * steps + outcome)[closed]
    found = _Moves(rows.taken(made, row[closed]), outcomes, of_move[closed], counts)

    is_open, early = no[:, 0].index_fill(0, cell[~closed], True), earned[:, steps + 1].detach()
    stays = (lives.alive[index][..., -1] & ~lives.ends[index][..., -1]).flatten()
    carried = early.masked_fill(~widened(stays, early), 0)
    carried[cell[~closed]] = of_move[~closed].detach()
    waiting = rows.detached(rows.taken(made, row[~closed]))
    return found, _OpenMoves(is_open.reshape(cells), waiting, carried.unflatten(0, cells))


def _owners(moves: Tensor, born: Tensor) -> Tensor:
    """For each step, the time of the move that gets its reward: the life's latest, or its first.

    If that first move may still come, it is the number of steps; if it never came, one more.
    """
    steps = moves.shape[-1]
    latest, coming = last_true(moves), next_true(moves)
    later_life = next_true(torch.cat([born[..., 1:], torch.ones_like(born[..., :1])], -1)) + 1
    coming = coming.where((coming < later_life) | (later_life == steps), steps + 1)
    return latest.where(latest >= last_true(born).clamp(min=0), coming)


def _gathered(reward: Tensor, owners: Tensor) -> Tensor:
    """The sum of the rewards, which have time as dim 1, that each value of `owners` gets."""
    sums = reward.new_zeros(len(reward), reward.shape[1] + 2, *reward.shape[2:])
    return sums.scatter_add(1, widened(owners, reward).expand_as(reward), reward)


def _forms(lives: Timeline, before: Table, after: Table, reward: Tensor) -> dict[Key, str]:
    """What a row of one kind holds, by its key in the rollout."""
    rewards = Block({"reward": reward.flatten(0, lives.alive.ndim - 1)}, 0, ())
    tables = (lives.before, before), (lives.after, rewards), (lives.after, after)
    return dict(pair for side, table in tables for pair in rows.forms(table, side.agents.key))
