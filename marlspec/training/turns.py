"""A turn-based rollout as each agent lived it."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from marlspec.data.values import describe, is_lazy, is_node, lazy_stack


def own_turns(rollout: Any, group: str = "agents") -> list[Any]:
    """Splits an unbatched rollout into a tensordict per agent, with a row for each of its moves.

    A row has the agent's observation, masks and action. Under `"next"` it has the reward gathered
    until the agent's next turn or its end, and its observation and flags then. Nothing is
    gathered across episodes, or across the occupants of a slot. Reward from before an agent's
    first move goes into that move's row. If the rollout stops before the agent's next turn, the
    last row's `"next"` is from the last step, where `"observed"` may be false.

    >>> from marlspec import from_pettingzoo
    >>> game = from_pettingzoo("classic/tictactoe-v3").rollout(4)
    >>> [len(turns) for turns in own_turns(game)]
    [2, 2]
    """
    if not is_node(rollout) or rollout.ndim != 1:
        raise ValueError(
            f"expected an unbatched rollout, found {describe(rollout)}: pass rollout[i] for env i"
        )
    if (group, "mask") not in rollout.keys(include_nested=True):
        raise KeyError(f"expected a rollout with the key {(group, 'mask')}, which says who moves")
    over = rollout["next", "done"].reshape(len(rollout), -1).any(-1)
    pairs = zip(rollout[group].unbind(1), rollout["next", group].unbind(1))
    return [_turns(before, after, over) for before, after in pairs]


def _turns(before: Any, after: Any, over: Tensor) -> Any:
    moves = before["mask"].nonzero()[:, 0]
    # A life is one agent's stay in one episode. Each step belongs to the life that it ends in.
    born = torch.cat([over.new_ones(1), over[:-1]])
    gone = over.clone()
    if "present" in after.keys():
        gone |= ~after["present"]
    if "occupant" in after.keys():
        born |= after["occupant"] != before["occupant"]
    life = born.cumsum(0)
    stops = gone | after["mask"]
    stops[-1] = True
    stop_times = stops.nonzero()[:, 0]
    following = _rows(after, stop_times[torch.searchsorted(stop_times, moves)])
    result = _rows(before, moves)
    reward = after["reward"]
    gathered = reward.new_zeros((len(moves), *reward.shape[1:]))
    if len(moves):
        times = torch.arange(len(reward), device=moves.device)
        latest = (torch.searchsorted(moves, times, right=True) - 1).clamp(min=0)
        coming = (latest + 1).clamp(max=len(moves) - 1)
        owner = torch.where(life[moves[latest]] == life, latest, coming)
        owned = life[moves[owner]] == life
        gathered.index_add_(0, owner[owned], reward[owned])
    return result.set("next", following.set("reward", gathered))


def _rows(data: Any, times: Tensor) -> Any:
    if not is_lazy(data):
        return data[times]
    if len(times):
        return lazy_stack([data.tensordicts[t].clone() for t in times.tolist()], 0)
    return TensorDict(data.tensordicts[0].unsqueeze(0)[:0], (0,))
