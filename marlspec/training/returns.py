"""The returns of the lives that end in a rollout."""

import warnings

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.values import MISSING, is_plain, widened
from marlspec.training.rollouts import entry_of, flags_and_rewards
from marlspec.training.timeline import TIME, Timeline, in_next_step, last_true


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
    timeline = Timeline(flags_and_rewards(rollout, group), group)
    timeline.require_free_slots()
    kinds, found = timeline.after.tensors("episode_reward")
    parts = []
    for members, index, sums in zip(kinds.members, kinds.indices, found):
        if sums is None:
            sums = _sums_from_root(timeline, members, index)
        ends = timeline.ends[..., index].movedim(-1, 0)
        returns = sums.movedim(timeline.axis, 0)[ends]
        if returns.shape[1:].numel() == 1:
            returns = returns.reshape(len(returns))
        parts.append(returns.unsafe_split_with_sizes(ends.flatten(1).sum(1).tolist()))
    return kinds.by_member(parts)


def _sums_from_root(timeline: Timeline, agents: tuple[int, ...], index: slice | Tensor) -> Tensor:
    """After each step, what the root has got during the present lives of one kind's agents."""
    before, after = timeline.before, timeline.after
    has_own_reward = entry_of(after.group, "reward", agents[0])[0] is not MISSING
    earlier, sums = before.root.get("episode_reward", None), after.root.get("episode_reward", None)
    if has_own_reward or not is_plain(earlier) or not is_plain(sums):
        raise KeyError(
            f"expected a rollout with the key {(*after.key, 'episode_reward')}: "
            "run the env as TransformedEnv(env, RewardSum())"
        )
    earlier, sums = before.for_all(earlier, len(agents)), after.for_all(sums, len(agents))
    # The root's sum runs from the episode's start, which a life may have missed.
    filled = torch.ones_like(timeline.episode_ends) if timeline.filled is None else timeline.filled
    start = last_true(timeline.born[..., index], TIME)
    missed = earlier.gather(timeline.axis - 1, widened(start.clamp(min=0), sums).expand_as(sums))
    missed = missed.where(widened(start > last_true(~filled, TIME), sums), 0)
    outlives = timeline.alive & ~timeline.ends & ~in_next_step(filled)
    if missed[outlives[..., index]].any():
        warnings.warn(
            f"an agent of {timeline.group!r} arrived during an episode and outlives the rollout. "
            "It has no reward of its own, so the return that a later rollout gives for it will "
            "include what the team got before it came",
            stacklevel=3,
        )
    return sums - missed
