"""The returns of the lives that end in a rollout."""

from tensordict import TensorDictBase
from torch import Tensor

from marlspec.training.gaps import require_consecutive
from marlspec.training.rollouts import dense_steps
from marlspec.training.timeline import Timeline


def episode_returns(rollout: TensorDictBase, group: str = "agents") -> list[Tensor]:
    """For each agent, the return of each of its lives that ended in this rollout.

    It reads `RewardSum`'s entry, so a life that began in an earlier rollout counts in full. Of a
    reward at the root, a life gets what came while it lasted. Steps where the root's `"filled"` is
    false are padding, and no life ends in them.

    Args:
        rollout: Steps with batch size `(*envs, time)`, from an env under `RewardSum`.
        group: The agents' group.

    Returns:
        A tensor of shape `(lives,)` for each agent, ordered by env and then by time. Vector
        rewards keep their dims behind that.

    Raises:
        SpecError: If the steps don't follow each other, as after a flatten.
        KeyError: If the rollout lacks the group or `"episode_reward"`.

    >>> from marlspec import RewardSum, TransformedEnv, from_pettingzoo
    >>> env = TransformedEnv(from_pettingzoo("mpe2.simple_push_v3", max_cycles=4), RewardSum())
    >>> [len(own) for own in episode_returns(env.rollout(9, break_when_any_done=False))]
    [2, 2]
    """
    timeline = Timeline(dense_steps(rollout, group), group)
    timeline.require_free_slots()
    require_consecutive(timeline.before.root, timeline)
    kinds, found = timeline.after.tensors("episode_reward")
    parts = []
    for index, sums in zip(kinds.indices, found):
        if sums is None:
            raise KeyError(
                f"expected a rollout with the key {(*timeline.after.key, 'episode_reward')}: "
                "run the env as TransformedEnv(env, RewardSum())"
            )
        ends = timeline.ends[..., index].movedim(-1, 0)
        returns = sums.movedim(timeline.axis, 0)[ends]
        if returns.shape[1:].numel() == 1:
            returns = returns.reshape(len(returns))
        parts.append(returns.unsafe_split_with_sizes(ends.flatten(1).sum(1).tolist()))
    return kinds.by_member(parts)
