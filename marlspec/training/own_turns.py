"""A rollout as each agent lived it, with a row for each of its moves."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor

from marlspec.data.arrays import take_rows
from marlspec.data.errors import Key, SpecError
from marlspec.data.group_stack import finest_kinds
from marlspec.data.kinds import Kinds, crossed
from marlspec.data.over_time import densified
from marlspec.data.padded_rows import take_steps
from marlspec.data.teams import split_team
from marlspec.data.values import (
    is_lazy,
    is_plain,
    show_form,
    table_of,
    tensordict_of,
    unwrap_objects,
    wrap_objects,
)
from marlspec.envs.flags import FLAGS
from marlspec.training.gaps import Ending, Source, require_consecutive
from marlspec.training.rollouts import (
    agent_error,
    filled_steps,
    require_group,
    require_steps,
)
from marlspec.training.timeline import Snapshot, Timeline, next_true, sum_by_move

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
    gets until then. A reward before a life's first move or after its end is in no row.

    Each call gives a flat tensordict for each agent, by env and then by time. It may have no rows,
    which TorchRL's replay buffers refuse, so test `if len(rows)`. A row has the agent's entries at
    its move. Under `"next"` it has the move's reward, and the entries at the outcome.

    Pass consecutive rollouts, batched or not, as `env.batches` gives them, and make a new
    `OwnTurns` after a reset. A rollout with other envs, agents or entries than the last is a
    `SpecError`, and the kept moves stay. So is one whose steps don't follow each other, or one that
    doesn't go on from the last while a move is being kept.

    Args:
        group: The agents' group.

    >>> from marlspec import from_pettingzoo
    >>> game, turns = from_pettingzoo("classic/tictactoe-v3").rollout(4), OwnTurns()
    >>> [len(own) for own in turns(game[:1])], [len(own) for own in turns(game[1:])]
    ([0, 0], [2, 1])
    """

    def __init__(self, group: str = "agents") -> None:
        self.group = group
        self._last: _LastRollout | None = None

    def __call__(self, rollout: TensorDictBase) -> list[TensorDictBase]:
        """The moves whose outcome is in this rollout.

        Args:
            rollout: Steps with batch size `(*envs, time)`, which go on from those of the last call.

        Returns:
            A tensordict of batch size `(moves,)` for each agent, ordered by env and then by time.

        Raises:
            SpecError: If the rollout has other envs, agents or entries than the last one, or
                plainly doesn't go on from it. The padded rows of `chunks` and `env.episodes` are
                refused too. The kept moves stay as they are.
            KeyError: If it lacks the group or a reward.
        """
        require_group(rollout, self.group)
        rollout = densified(rollout)
        timeline, last = Timeline(rollout, self.group), self._last
        if timeline.filled is not None:
            raise SpecError(
                "key 'filled': expected consecutive rollouts, as env.batches gives, found padded "
                "rows, which go on from no others: use n_step, or own_turns on each row"
            )
        timeline.require_free_slots()
        if last is not None:
            last.require_same_agents(timeline)
        kinds = _like_agents(timeline) if last is None else last.kinds
        steps = _steps_by_kind(timeline, kinds)
        forms = [own.forms(timeline) for own in steps]
        if last is not None:
            last.require_same_entries(forms)
            last.require_followed_by(timeline)
        earlier = None if last is None else Ending(last.samples, last.waits())
        samples = require_consecutive(rollout, timeline, earlier)

        parts, kept = [], []
        for kind, own in enumerate(steps):
            rows, still_open = _close_moves(timeline, own, last.kept[kind] if last else None)
            parts.append(rows)
            kept.append(still_open)
        present, to_act = timeline.is_present[..., -1, :], timeline.to_act[..., -1, :]
        self._last = _LastRollout(
            kinds, forms, kept, present.clone(), to_act.clone(), deepcopy(samples)
        )
        return kinds.by_member(parts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(group={self.group!r})"


class _KindSteps(NamedTuple):
    """One kind's part of a rollout, with batch size `(*envs, time, agents)`."""

    agents: slice | Tensor
    before: TensorDictBase
    after: TensorDictBase
    reward: Tensor

    def forms(self, timeline: Timeline) -> dict[Key, str]:
        """What a row holds, by its key in the rollout."""
        ndim, before, after = self.before.ndim, timeline.before.key, timeline.after.key
        return {
            **dict(_forms(self.before, before, ndim)),
            **dict(_forms(self.reward, (*after, "reward"), ndim)),
            **dict(_forms(self.after, after, ndim)),
        }


class _OpenMoves(NamedTuple):
    """What one kind takes along into the next rollout. A *track* is one agent in one env."""

    is_open: Tensor
    """For each track, whether it has a move without an outcome yet."""
    rows: TensorDictBase | None
    """The agent's entries at each of those moves; `None` if there are none."""
    reward: Tensor
    """For each track, what that move has got so far."""


class _LastRollout(NamedTuple):
    """What the next rollout has to go on from."""

    kinds: Kinds
    forms: list[dict[Key, str]]
    kept: list[_OpenMoves]
    present: Tensor
    """After the last step, as `(*envs, agents)`."""
    to_act: Tensor
    samples: dict[Source, np.ndarray]

    def waits(self) -> Tensor:
        """The envs with an open move. In the others, a new start in between does no harm."""
        is_open = torch.cat([kept.is_open for kept in self.kept])
        return is_open.reshape(-1, *self.present.shape[:-1]).any(0)

    def require_same_agents(self, timeline: Timeline) -> None:
        shapes = self.present.shape, timeline.alive[..., 0, :].shape
        if shapes[0] != shapes[1]:
            was, now = (f"{x[-1]} agents in envs of batch size {tuple(x[:-1])}" for x in shapes)
            raise SpecError(_differs(was, now))

    def require_same_entries(self, forms: list[dict[Key, str]]) -> None:
        for members, old, new in zip(self.kinds.members, self.forms, forms):
            for key in old | new:
                was, now = old.get(key, "no such entry"), new.get(key, "no such entry")
                if was != now:
                    raise agent_error(key, members[0], _differs(was, now))

    def require_followed_by(self, timeline: Timeline) -> None:
        envs = self.present.shape[:-1]
        changed = self.present != timeline.was_present[..., 0, :]
        changed |= self.to_act != timeline.was_to_act[..., 0, :]
        broken = changed.any(-1) & self.waits()
        if broken.any():
            env = f" in env {', '.join(map(str, broken.nonzero()[0].tolist()))}" if envs else ""
            raise SpecError(
                "expected a rollout that goes on from the last one, found other agents present "
                f"or to move{env}: {_START_ANEW}"
            )


def _differs(was: str, now: str) -> str:
    return f"expected {was} as in the last rollout, found {now}: {_START_ANEW}"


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


def _like_agents(timeline: Timeline) -> Kinds:
    """The kinds of agents whose entries are all alike, before and after a step."""
    before, after = timeline.before.group, timeline.after.group
    return crossed(finest_kinds(before, timeline.axis), finest_kinds(after, timeline.axis))


def _steps_by_kind(timeline: Timeline, kinds: Kinds) -> list[_KindSteps]:
    timeline.after.tensors("reward")  # It raises for a reward that is no plain tensor.
    parts = zip(kinds.indices, _split(timeline.before, kinds), _split(timeline.after, kinds))
    return [
        _KindSteps(index, before, after, timeline.reward(after.get("reward", None), index))
        for index, before, after in parts
    ]


def _split(snapshot: Snapshot, kinds: Kinds) -> list[TensorDictBase]:
    axis = snapshot.root.ndim
    parts: list[Any] = split_team(snapshot.group, kinds, axis, to=axis)
    for kind, members in enumerate(kinds.members):
        if isinstance(parts[kind], list):
            if len(members) > 1:
                problem = _differs(f"like entries in the agents {list(members)}", "unlike ones")
                raise agent_error(snapshot.key, members[0], problem)
            parts[kind] = parts[kind][0].unsqueeze(axis)
    return parts


def _close_moves(
    timeline: Timeline, own: _KindSteps, kept: _OpenMoves | None
) -> tuple[list[TensorDictBase], _OpenMoves]:
    """For each agent of a kind, the moves whose outcome is in this rollout; and what stays open.

    Tensors here have shape `(tracks, time)`, with the tracks ordered by agent and then by env.
    """
    axis, shape = timeline.axis, own.before.batch_size
    ndim, steps, agents = len(shape), shape[-2], shape[-1]

    def by_track(values: Tensor) -> Tensor:
        return values.movedim(axis, 0).flatten(0, axis - 1)

    moves, stops = (by_track(flags[..., own.agents]) for flags in (timeline.moves, timeline.stops))
    positions = by_track(torch.arange(shape.numel(), device=moves.device).reshape(shape))
    reward = by_track(own.reward)

    never = moves.new_zeros(len(moves))
    if kept is None:
        kept = _OpenMoves(never, None, torch.zeros_like(reward[:, 0]))

    # The moves' entries are in `source`: the kept ones in its first rows, the others at `new_rows`.
    source, new_rows = own.before, positions[moves]
    kept_rows = torch.arange(int(kept.is_open.sum()), device=moves.device)
    if kept.rows is not None:
        new = take_steps(source, new_rows, ndim)
        source = TensorDict.cat([kept.rows, new]) if len(new) else kept.rows
        new_rows = len(kept_rows) + torch.arange(len(new), device=moves.device)

    # What was kept becomes one more step, in front of the others.
    moves, reward = _in_front(kept.is_open, moves), _in_front(kept.reward, reward)
    next_stop = next_true(_in_front(never, stops), 1)
    earned = sum_by_move(reward, moves, next_stop, 1)

    # From here on there is a value for each move, ordered by track and then by time.
    track, time = moves.nonzero(as_tuple=True)
    is_kept, row = time == 0, torch.empty_like(time)
    row.masked_scatter_(is_kept, kept_rows)
    row.masked_scatter_(~is_kept, new_rows)
    outcome, move_reward = next_stop[track, time] - 1, earned[track, time]
    closed, unclosed = (outcome < steps).nonzero()[:, 0], (outcome == steps).nonzero()[:, 0]

    outcomes = positions.take(take_rows(track * steps + outcome, closed))
    following = take_steps(own.after, outcomes, ndim)
    following.set("reward", take_rows(move_reward, closed))
    for name in FLAGS:
        of_root = timeline.after.root.get(name, None)
        if name not in following.keys() and is_plain(of_root):
            following.set(name, take_steps(of_root, outcomes // agents, axis))
    rows = take_steps(source, take_rows(row, closed), source.ndim).set("next", following)
    counts = torch.bincount(take_rows(track, closed), minlength=len(moves))

    open_tracks, carried = track[unclosed], torch.zeros_like(kept.reward)
    carried[open_tracks] = move_reward[unclosed].detach()
    open_rows = None
    if len(open_tracks):
        with torch.no_grad():
            open_rows = take_steps(source, row[unclosed], source.ndim)
    still_open = _OpenMoves(never.index_fill(0, open_tracks, True), open_rows, carried)
    return list(_cut_rows(rows, counts.reshape(agents, -1).sum(1).tolist())), still_open


def _in_front(first: Tensor, steps: Tensor) -> Tensor:
    return torch.cat([first.unsqueeze(1), steps], 1)


def _cut_rows(entry: Any, counts: list[int]) -> Sequence[Any]:
    """`split`, but also into empty parts, and with a version of its own for autograd in each."""
    if is_plain(entry):
        return entry.unsafe_split_with_sizes(counts)
    if type(entry) is TensorDict:
        columns = {name: _cut_rows(inner, counts) for name, inner in table_of(entry).items()}
        further, device = entry.batch_size[1:], entry.device
        return [
            tensordict_of({name: own[i] for name, own in columns.items()}, (n, *further), device)
            for i, n in enumerate(counts)
        ]
    runs = [slice(end - count, end) for count, end in zip(counts, accumulate(counts))]
    if is_non_tensor(entry):
        objects = unwrap_objects(entry, entry.shape)
        return [wrap_objects(objects[run]) for run in runs]
    return [entry[run] for run in runs]


def _forms(entry: Any, key: Key, ndim: int) -> Iterator[tuple[Key, str]]:
    """What an entry with `ndim` batch dims holds under each key, in words."""
    if isinstance(entry, Tensor):
        yield key, show_form(entry, range(ndim))
    elif type(entry) is TensorDict:
        yield key, "a tensordict"
        for name, inner in table_of(entry).items():
            yield from _forms(inner, (*key, name), ndim)
    else:
        yield key, "a lazy stack" if is_lazy(entry) else "non-tensor data"
