"""Generalised advantage estimates along each agent's own moves."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.errors import SpecError, show_dtype
from marlspec.data.values import describe
from marlspec.training.gaps import require_consecutive
from marlspec.training.rollouts import agent_error, dense_steps, require_share
from marlspec.training.timeline import TIME, Timeline, all_true


class Advantages(NamedTuple):
    """What `gae` gives. Each tensor has the shape of the values."""

    advantage: Tensor
    target: Tensor
    valid: Tensor


def gae(
    rollout: TensorDictBase,
    values: Tensor,
    next_values: Tensor,
    *,
    gamma: float = 0.99,
    lmbda: float = 0.95,
    group: str = "agents",
) -> Advantages:
    """Advantages and value targets for each move, discounted once per move of that agent.

    A move's reward is what the agent gets from that step to its outcome: the first step after
    which it is to move again, or in which its life ends. There the return goes on from
    `next_values`, or from 0 if the agent was terminated. The chain of advantages stays within
    the life and the rollout. A reward before a life's first move or after its end is in no move.
    A NaN or an infinity reaches only the moves whose returns hold it. Where everyone always acts,
    the result is that of TorchRL's `GAE`.

    Steps where the root's `"filled"` is false, as `chunks` and `env.episodes` pad them, are
    skipped: no move there is valid, and the step before them is like a rollout's last.

    Args:
        rollout: Steps with batch size `(*envs, time)`.
        values: The critic's estimates before each step, as `(*envs, time, agents)` or with a last
            dim of 1. Only those at moves are used.
        next_values: Its estimates after each step. Only those at outcomes are used.
        gamma: The discount from one move to the agent's next.
        lmbda: The weight of later advantages, from 0 for one move to 1 for whole returns.
        group: The agents' group.

    Returns:
        A named tuple `(advantage, target, valid)`, shaped like `values` and without gradients.
        `valid` is true for a move whose outcome is in the rollout, and is a termination or is
        `"observed"`. Elsewhere `advantage` is 0 and `target` is `values`.

    Raises:
        SpecError: If the steps don't follow each other, as after a flatten, the values have
            another shape, or the rewards are vectors.
        KeyError: If the rollout lacks the group or a reward.

    >>> from marlspec import from_pettingzoo
    >>> env = from_pettingzoo("classic/tictactoe-v3")
    >>> game = env.rollout(9)
    >>> values = torch.zeros(len(game), 2)
    >>> advantage, target, valid = gae(game, values, values, gamma=1.0, lmbda=1.0)
    >>> torch.equal(valid, game["agents", "mask"])
    True
    >>> bool(target[0, 0] == game["next", "agents", "reward"][-1, 0])
    True
    """
    require_share("gamma", gamma)
    require_share("lmbda", lmbda)
    timeline = Timeline(dense_steps(rollout, group), group)
    timeline.require_free_slots()
    require_consecutive(timeline.before.root, timeline)
    shape = tuple(timeline.alive.shape)
    _check_values(values, next_values, shape)
    dtype = torch.promote_types(values.dtype, torch.float32)
    reward = _scalar_rewards(timeline, dtype)

    valid, bootstraps, chained = timeline.return_flags()
    now, later = (x.detach().reshape(shape).to(reward.device) for x in (values, next_values))

    # The steps of a move add up to its TD error, and only its outcome discounts what follows.
    error = reward - _only(now, valid)
    if gamma:
        error.add_(_only(later, bootstraps), alpha=gamma)
    weight = _ones(~timeline.stops, dtype).add_(_ones(chained, dtype), alpha=gamma * lmbda)
    # A finite sum of squares rules out an overflow too, and is quick to get.
    is_finite = bool(error.flatten().dot(error.flatten()).isfinite())
    add = Tensor.addcmul_ if is_finite else _add_unless_cut
    _add_what_follows(error.movedim(TIME, 0), weight.movedim(TIME, 0), add)

    def as_values(found: Tensor, dtype: torch.dtype) -> Tensor:
        return found.contiguous().to(values.device, dtype).reshape(values.shape)

    advantage = as_values(_only(error, valid), values.dtype)
    return Advantages(advantage, values.detach() + advantage, as_values(valid, torch.bool))


def _add_what_follows(sums: Tensor, weights: Tensor, add: Callable[..., Tensor]) -> None:
    """`sums[t] += weights[t] * sums[t + 1]`, from the last `t` on. It uses `weights` up.

    Each round joins the steps in pairs, so a thousand steps take ten rounds. `add` does what
    `addcmul_` does.
    """
    steps = len(sums)
    if steps > 1:
        first, second = slice(0, steps - 1, 2), slice(1, steps, 2)
        own = weights[first]
        add(sums[first], own, sums[second])
        own.mul_(weights[second])
        _add_what_follows(sums[::2], weights[::2], add)
        second = slice(1, steps - 1, 2)
        add(sums[second], weights[second], sums[2::2])


def _add_unless_cut(sums: Tensor, weights: Tensor, later: Tensor) -> Tensor:
    """A slower `addcmul_`, in which a weight of 0 stops a NaN or an infinity too."""
    return sums.addcmul_(weights, later.where(weights != 0, 0))


def _only(values: Tensor, flags: Tensor) -> Tensor:
    """Zeros where `flags` is false, also for a NaN, which a product would keep."""
    return values if all_true(flags) else values.where(flags, 0)


def _ones(flags: Tensor, dtype: torch.dtype) -> Tensor:
    # Bytes become floats several times as fast as bools do.
    return flags.view(torch.uint8).to(dtype)


def _check_values(values: Tensor, next_values: Tensor, shape: tuple[int, ...]) -> None:
    for name, given in {"values": values, "next_values": next_values}.items():
        if not isinstance(given, Tensor) or given.shape not in (shape, (*shape, 1)):
            raise SpecError(
                f"expected {name} of shape {shape} or {(*shape, 1)}, which is "
                f"(*envs, time, agents), found {describe(given)}"
            )
        if not given.is_floating_point():
            raise SpecError(f"expected {name} of a float dtype, found {show_dtype(given.dtype)}")
    if next_values.shape != values.shape:
        raise SpecError(
            f"expected next_values of the values' shape {tuple(values.shape)}, "
            f"found {describe(next_values)}"
        )


def _scalar_rewards(timeline: Timeline, dtype: torch.dtype) -> Tensor:
    """All agents' rewards, as `(*envs, time, agents)`."""
    ndim, scalars = timeline.alive.ndim, []
    kinds, rewards = timeline.rewards()
    for members, reward in zip(kinds.members, rewards):
        if reward.shape[ndim:].numel() != 1:
            raise agent_error(
                (*timeline.after.key, "reward"),
                members[0],
                f"expected one reward in each step, found a vector of shape "
                f"{tuple(reward.shape[ndim:])}: replace it with a weighted sum first",
            )
        scalars.append(reward.detach().reshape(reward.shape[:ndim]).to(dtype))
    return timeline.join(scalars, kinds)
