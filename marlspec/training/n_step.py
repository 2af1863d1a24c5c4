"""Transitions that reach over several of an agent's moves, for off-policy learning."""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.errors import SpecError, show_key
from marlspec.data.kinds import Kinds
from marlspec.data.picking import at_own_times, at_times
from marlspec.data.values import describe, is_node, require_count, widened
from marlspec.training.lives import (
    Timeline,
    all_true,
    following_of,
    groups_of,
    last_true,
    require_share,
    require_steps,
    root_timeline,
)


def n_step(rollout: TensorDictBase, n: int, *, gamma: float = 0.99) -> TensorDictBase:
    """A copy in which each move's `"next"` is up to `n` moves of that agent ahead.

    A move that `gae` calls valid looks ahead over `k` moves: `n`, or as many valid ones in a row
    as its life and the rollout have. Its entries under `("next", group)` become those of the last
    one's outcome, and its reward the sum of theirs, discounted once per move. So each step stands
    alone, and may be flattened into a replay buffer. Its target is `reward + discount * value`.

    It adds `(group, "valid")`, shaped like `"mask"`, which is true for these moves: learn only
    from them. It adds `("next", group, "discount")`, shaped like the agents' `"done"`, which is
    `gamma ** k`, or 0 if the agent was then terminated or the step isn't valid. Without those
    models, the first is shaped like the group, and the second has a further 1.

    The other entries of a step that isn't valid stay. The root counts as one more agent, which
    moves in every step, so `"state"` and a shared reward follow, with `("next", "discount")`. A
    group without rewards of its own gains `("next", group, "reward")`: the root's, summed over
    each agent's moves. Padding, where the root's `"filled"` is false, is skipped, and cuts a row
    as its end does. A reward after a life's end is in no move, and gets a warning.

    Every root entry with one batch dim more than the rollout is a group. Dense and lazy groups
    keep their form, with ragged and exclusive keys. Only entries named `"reward"` are summed:
    vectors by component, and integers as floats. Gradients flow through. The result is no
    rollout, so give `gae` and `episode_returns` the original.

    Args:
        rollout: Steps with batch size `(*envs, time)`.
        n: The most moves to look ahead over. With 1, a move gets its own outcome.
        gamma: The discount from one move to the agent's next.

    Raises:
        ValueError: If `n` is below 1, `gamma` isn't in [0, 1], or there is no time dim or no step.
        SpecError: If there is a `"discount"` already, as after an earlier call.
        KeyError: If the rollout lacks `"next"` or a reward.

    >>> from marlspec import from_pettingzoo
    >>> rollout = from_pettingzoo("mpe2.simple_spread_v4").rollout(4)
    >>> rows = n_step(rollout, 3, gamma=0.5)
    >>> rows["next", "agents", "discount"][:, 0, 0].tolist()
    [0.125, 0.125, 0.25, 0.5]
    >>> torch.equal(rows["next", "agents", "observation"][0], rollout["agents", "observation"][3])
    True
    """
    n = require_count("n", n)
    require_share("gamma", gamma)
    require_steps(rollout)
    following = following_of(rollout)
    root, teams = root_timeline(rollout), [Timeline(rollout, group) for group in groups_of(rollout)]
    _check_entries(following, [root, *teams])
    groups = [lives.group for lives in teams]

    result: TensorDictBase = at_times(rollout.exclude("next", *groups), root.times()[0])
    after = _root_ahead(following.exclude(*groups), root, n, gamma)
    for lives in teams:
        lives.require_free_slots()
        lives.warn_of_gaps()
        if _has_late_reward(lives):
            lives.warn_of_late_rewards()
        own_before, own_after = _group_ahead(lives, n, gamma)
        result.set(lives.group, own_before)
        after.set(lives.group, own_after)
    result.set("next", after)
    if any(rollout.names):
        result.names = rollout.names
    return result


def _root_ahead(following: TensorDictBase, root: Timeline, n: int, gamma: float) -> Any:
    """What lies under `"next"` beside the groups."""
    ahead = _look_ahead(root, n, gamma)
    after = at_times(following, ahead.outcome[0])
    if _has_reward(root):
        after.set("reward", ahead.rewards[0][0])
    done, discount = following.get("done", None), ahead.discount[0]
    return after.set("discount", discount[..., None] if done is None else _like(discount, done))


def _group_ahead(lives: Timeline, n: int, gamma: float) -> tuple[Any, Any]:
    """The group before each step, and under `"next"`."""
    ahead, kinds = _look_ahead(lives, n, gamma), lives.kinds
    before = at_own_times(lives.before.agents.node, lives.times())
    after = at_own_times(lives.after.agents.node, ahead.outcome)
    for copy, side in (before, lives.before), (after, lives.after):
        if side.agents.node.names[-1]:
            copy.names = side.agents.node.names
    valid, discounts = [], []
    for kind, index in enumerate(kinds.indices):
        mask = lives.before.agents.get(kind, ("mask",))
        done = lives.after.agents.get(kind, ("done",))
        own_valid, discount = ahead.valid[index], ahead.discount[index]
        valid.append(own_valid if mask is None else _like(own_valid, mask))
        discounts.append(discount[..., None] if done is None else _like(discount, done))
    _set_by_kind(before, "valid", kinds, valid)
    _set_by_kind(after, "discount", kinds, discounts)
    if _has_reward(lives):
        _set_by_kind(after, "reward", kinds, ahead.rewards)
    return before, after


class _Ahead(NamedTuple):
    """What each step of a timeline gets. The tensors start with `(agents, *envs, time)`."""

    valid: Tensor
    outcome: Tensor
    """The step whose `"next"` it takes."""
    discount: Tensor
    rewards: list[Tensor]
    """One for each kind."""


class _Stretch(NamedTuple):
    """For each valid move of one kind, a stretch of moves in a row that starts with it."""

    moves: Tensor
    """How many."""
    outcome: Tensor
    """The step of the last one's outcome."""
    chained: Tensor
    """Whether a further valid move of the life comes in the step after that."""
    reward: Tensor
    """The discounted sum of their rewards."""

    def then(self, other: "_Stretch", powers: Tensor) -> "_Stretch":
        """Each stretch with that of `other` which follows it, if one does."""
        start = (self.outcome + 1).where(self.chained, self.outcome)
        later = _Stretch(*(_at(values, start) for values in other))
        weight = widened(powers.take(self.moves), self.reward)
        # A weight of 0 would let a NaN through.
        counts = widened(self.chained, weight) & (weight != 0)
        return _Stretch(
            self.moves + later.moves * self.chained,
            later.outcome.where(self.chained, self.outcome),
            self.chained & later.chained,
            self.reward + weight * later.reward.where(counts, 0),
        )

    def repeated(self, n: int, powers: Tensor) -> "_Stretch":
        """Up to `n` stretches in a row. They double, so a thousand take twenty rounds at most."""
        if n == 1:
            return self
        half = self.repeated(n // 2, powers)
        both = half.then(half, powers)
        return both.then(self, powers) if n % 2 else both


def _look_ahead(lives: Timeline, n: int, gamma: float) -> _Ahead:
    valid, goes_on, chained = lives.returns()
    n, outcome = min(n, valid.shape[-1]), lives.outcomes.where(valid, lives.times())
    chained = valid & chained.gather(-1, outcome)
    stretches, discounts, rewards = [], [], []
    for kind, index in enumerate(lives.kinds.indices):
        paid = lives.reward(kind) if _has_reward(lives) else torch.zeros_like(valid[index])
        dtype = torch.promote_types(paid.dtype, torch.float32)
        powers = torch.tensor([gamma**k for k in range(n + 1)], dtype=dtype, device=paid.device)
        of_moves = _of_moves(lives, index, paid.to(dtype))
        one = _Stretch(valid[index].long(), outcome[index], chained[index], of_moves)
        stretches.append(stretch := one.repeated(n, powers))
        discounts.append(powers.take(stretch.moves))
        reward = stretch.reward.where(widened(valid[index], paid), paid)
        rewards.append(reward.to(paid.dtype) if paid.is_floating_point() else reward)
    outcome = lives.of_all(lambda kind: stretches[kind].outcome)
    discount = lives.of_all(discounts.__getitem__).where(valid & goes_on.gather(-1, outcome), 0)
    return _Ahead(valid, outcome, discount, rewards)


def _of_moves(lives: Timeline, agents: slice | Tensor, reward: Tensor) -> Tensor:
    """At each move of these agents, the sum of the rewards from there to its outcome."""
    if all_true(lives.stops[agents]):
        return reward
    outcomes, latest = lives.outcomes[agents], last_true(lives.moves[agents]).clamp(min=0)
    in_move = widened(outcomes.gather(-1, latest) == outcomes, reward)
    owners = widened(latest, reward).expand_as(reward)
    return torch.zeros_like(reward).scatter_add(latest.ndim - 1, owners, reward.where(in_move, 0))


def _at(values: Tensor, times: Tensor) -> Tensor:
    return values.gather(times.ndim - 1, widened(times, values).expand_as(values))


def _like(values: Tensor, model: Tensor) -> Tensor:
    """A copy with the further dims of `model`."""
    return widened(values, model).expand_as(model).contiguous()


def _set_by_kind(group: Any, name: str, kinds: Kinds, parts: list[Tensor]) -> None:
    if len({(part.shape[1:], part.dtype) for part in parts}) == 1:
        group.set(name, kinds.join(parts, group.ndim - 1))
        return
    for agent, values in zip(group.unbind(-1), kinds.by_member(parts)):
        agent.set(name, values)


def _has_reward(lives: Timeline) -> bool:
    kinds = range(len(lives.kinds.members))
    return any(lives.after.get(kind, "reward") is not None for kind in kinds)


def _has_late_reward(lives: Timeline) -> bool:
    """The root's reward doesn't count, as the root's own sum has all of it."""
    for kind, index in enumerate(lives.kinds.indices):
        is_own = lives.after.agents.get(kind, ("reward",)) is not None
        if is_own and lives.is_late(lives.reward(kind), index):
            return True
    return False


def _check_entries(following: TensorDictBase, timelines: list[Timeline]) -> None:
    if is_node(reward := following.get("reward", None)):
        raise SpecError(
            f"key {show_key(('next', 'reward'))}: expected a tensor, found {describe(reward)}"
        )
    if not any(map(_has_reward, timelines)):
        raise KeyError("expected a rollout with a reward, under ('next', 'reward') or in a group")
    problem = "expected no such entry, found one: call n_step once, or rename the env's entry"
    if "discount" in following.keys():
        raise SpecError(f"key {show_key(('next', 'discount'))}: {problem}")
    for lives in timelines:
        for kind in range(len(lives.kinds.members)):
            if lives.after.agents.get(kind, ("discount",)) is not None:
                raise lives.after.agents.error(kind, ("discount",), problem)
