"""The returns of the lives that end in a rollout."""

import warnings

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad

from marlspec.data.values import widened
from marlspec.training.lives import Timeline, last_true


def episode_returns(rollout: TensorDictBase, group: str = "agents") -> list[Tensor]:
    """For each agent, the return of each of its lives that ended in this rollout.

    It reads `RewardSum`'s entry, so a life that began in an earlier rollout counts in full.
    Steps where the root's `"filled"` is false are padding, and no life ends in them.

    Where only the root has a reward, its sum can't tell when an agent arrived in an earlier
    rollout. That life's return then runs from the episode's start, and the call on the earlier
    rollout warns of it.

    Args:
        rollout: Steps with batch size `(*envs, time)`, from an env under `RewardSum`.
        group: The agents' group.

    Returns:
        A tensor of shape `(lives,)` for each agent, ordered by env and then by time. Vector
        rewards keep their dims behind that.

    Raises:
        KeyError: If the rollout lacks the group or `"episode_reward"`.

    >>> from marlspec import RewardSum, TransformedEnv, from_pettingzoo
    >>> env = TransformedEnv(from_pettingzoo("mpe2.simple_push_v3", max_cycles=4), RewardSum())
    >>> [len(own) for own in episode_returns(env.rollout(9, break_when_any_done=False))]
    [2, 2]
    """
    lives = Timeline(rollout, group)
    lives.require_free_slots()
    parts = []
    for kind, index in enumerate(lives.kinds.indices):
        ends = lives.ends[index]
        returns = _sums(lives, kind)[ends]
        if returns.shape[1:].numel() == 1:
            returns = returns.reshape(len(returns))
        parts.append(returns.unsafe_split_with_sizes(ends.flatten(1).sum(1).tolist()))
    return lives.kinds.by_member(parts)


def _sums(lives: Timeline, kind: int) -> Tensor:
    """After each step, what the kind's agents have got in their present lives."""
    sums = lives.after.agents.get(kind, ("episode_reward",))
    if sums is not None:
        return sums
    has_own_reward = lives.after.agents.get(kind, ("reward",)) is not None
    earlier, sums = (side.get(kind, "episode_reward") for side in (lives.before, lives.after))
    if has_own_reward or earlier is None or sums is None:
        raise KeyError(
            f"expected a rollout with the key {('next', lives.group, 'episode_reward')}: "
            "run the env as TransformedEnv(env, RewardSum())"
        )
    # The root's sum runs from the episode's start, which a life may have missed.
    index = lives.kinds.indices[kind]
    filled = torch.ones_like(lives.over) if lives.filled is None else lives.filled
    start = last_true(lives.born[index])
    missed = earlier.gather(start.ndim - 1, widened(start.clamp(min=0), sums).expand_as(sums))
    missed = missed.where(widened(start > last_true(~filled), sums), 0)
    is_last = ~pad(filled[..., 1:], (0, 1), value=False)
    if missed[(lives.alive & ~lives.ends)[index] & is_last].any():
        warnings.warn(
            f"an agent of {lives.group!r} arrived during an episode and outlives the rollout. It "
            "has no reward of its own, so the return that a later rollout gives for it will "
            "include what the team got before it came",
            stacklevel=3,
        )
    return sums - missed
