"""Transitions that reach over several of an agent's moves, for off-policy learning."""

from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.errors import SpecError, show_key
from marlspec.data.group_stack import GroupStack
from marlspec.data.kinds import Kinds, one_kind
from marlspec.data.over_time import densified
from marlspec.data.padded_rows import take_steps
from marlspec.data.ragged import Ragged
from marlspec.data.values import (
    describe,
    is_lazy,
    is_plain,
    require_count,
    table_of,
    tensordict_like,
    widened,
)
from marlspec.training.gaps import require_consecutive
from marlspec.training.rollouts import (
    as_group,
    following_of,
    groups_of,
    names_in,
    require_share,
    require_steps,
)
from marlspec.training.timeline import (
    TIME,
    Snapshot,
    Timeline,
    all_true,
    root_timeline,
    sum_by_move,
)


def n_step(rollout: TensorDictBase, n: int, *, gamma: float = 0.99) -> TensorDictBase:
    """A copy in which each move's `"next"` is up to `n` moves of that agent ahead.

    A move that `gae` calls valid looks ahead over `k` moves: `n`, or as many valid ones in a row
    as its life and the rollout have. Its entries under `("next", group)` become those of the last
    one's outcome, and its reward the sum of theirs, discounted once per move. So each step stands
    alone, and may be flattened into a replay buffer. Its target is `reward + discount * value`.

    It adds `(group, "valid")`, shaped like `"mask"`, which is true for these moves: learn only
    from them. It adds `("next", group, "discount")`, shaped like the agents' `"done"`, which is
    `gamma ** k`, or 0 if the agent was then terminated or the step isn't valid. In an env without
    `"mask"`, `"valid"` has the group's batch size. If the agents have no `"done"`, `"discount"` has
    that size and a last dim of 1.

    The other entries of a step that isn't valid stay, but an absent agent's reward is 0. The root
    counts as one more agent, which moves in every step, so `"state"` and a shared reward follow,
    with `("next", "discount")`. A group without rewards of its own gains `("next", group,
    "reward")`: the root's, summed over each agent's moves. Padding, where the root's `"filled"` is
    false, is skipped, and no move looks ahead past it. A reward before a life's first move is in no
    move.

    Every root entry with one batch dim more than the rollout is a group. Dense and lazy groups
    keep their form, with uneven and exclusive keys, and an entry whose size changes from step to
    step is a `Ragged`. Only entries named `"reward"` are summed: vectors by component, and
    integers as floats. Gradients flow through. The result is no rollout, so `gae`, `chunks` and
    their like refuse it.

    Args:
        rollout: Steps with batch size `(*envs, time)`.
        n: The most moves to look ahead over. With 1, a move gets its own outcome.
        gamma: The discount from one move to the agent's next.

    Raises:
        ValueError: If `n` is below 1, `gamma` isn't in [0, 1], or there is no time dim or no step.
        SpecError: If the steps don't follow each other, as after a flatten, or there is a
            `"discount"` or a `"valid"` already, as after an earlier call.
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
    rollout = densified(rollout)
    following, groups = following_of(rollout), groups_of(rollout)
    root, timelines = root_timeline(rollout), [Timeline(rollout, group) for group in groups]
    _check_entries(following, [root, *timelines])
    for timeline in timelines or [root]:
        timeline.require_free_slots()
        require_consecutive(rollout, timeline)

    result: TensorDictBase = rollout.exclude("next", *groups).clone()
    after = _root_ahead(following.exclude(*groups), root, n, gamma)
    for timeline in timelines:
        own_before, own_after = _group_ahead(timeline, n, gamma)
        result.set(timeline.group, own_before)
        after.set(timeline.group, own_after)
    result.set("next", after)
    if any(rollout.names):
        result.names = rollout.names
    return result


def _root_ahead(following: TensorDictBase, root: Timeline, n: int, gamma: float) -> TensorDictBase:
    """What lies under `"next"` beside the groups."""
    ahead = _look_ahead(root, n, gamma)
    after: TensorDictBase = take_steps(following, ahead.steps[..., 0], root.axis)
    if _has_reward(root):
        after.set("reward", ahead.rewards[0].squeeze(root.axis))
    done, discount = following.get("done", None), ahead.discount[..., 0]
    after.set("discount", discount[..., None] if done is None else _like(discount, done))
    return after


def _group_ahead(timeline: Timeline, n: int, gamma: float) -> tuple[TensorDictBase, TensorDictBase]:
    """The group before each step, and under `"next"`."""
    ahead = _look_ahead(timeline, n, gamma)
    before = timeline.before.group.clone()
    after = _take_by_agent(timeline.after.group, ahead.steps)
    _set_by_kind(before, "valid", _shaped_like(timeline.before, "mask", ahead.valid))
    _set_by_kind(after, "discount", _shaped_like(timeline.after, "done", ahead.discount[..., None]))
    if _has_reward(timeline):
        _set_by_kind(after, "reward", ahead.rewards)
    return before, after


class _Ahead(NamedTuple):
    """What each step of a timeline gets. The tensors start with `(*envs, time, agents)`."""

    valid: Tensor
    steps: Tensor
    """The step whose `"next"` it takes, as a position in the flattened rollout."""
    discount: Tensor
    rewards: list[Tensor]
    """One for each kind among which they differ in form."""


class _Window(NamedTuple):
    """For each step and agent of one kind, flattened: some moves in a row that start there.

    One more window at the end is empty, and follows those that no move follows.
    """

    moves: Tensor
    """How many."""
    steps: Tensor
    """How many steps they span, up to the last one's outcome."""
    reward: Tensor
    """The discounted sum of their rewards."""
    following: Tensor
    """The position of the window that starts with the life's next valid move."""

    @staticmethod
    def of_one_move(valid: Tensor, steps: Tensor, reward: Tensor, chained: Tensor) -> "_Window":
        """From tensors that start with `(*envs, time, agents)`."""
        count, agents = valid.numel(), valid.shape[-1]
        positions = torch.arange(count, device=valid.device).reshape(valid.shape)
        following = positions.add(steps, alpha=agents).where(chained, count)

        def with_empty(values: Tensor, last: int) -> Tensor:
            flat = values.flatten(0, valid.ndim - 1)
            return torch.cat([flat, flat.new_full((1, *flat.shape[1:]), last)])

        return _Window(
            with_empty(valid.int(), 0),
            with_empty(steps.int(), 0),
            with_empty(reward, 0),
            with_empty(following, count),
        )

    def then(self, other: "_Window", powers: Tensor) -> "_Window":
        """Each window with that of `other` which follows it."""
        later = _Window(*(values.index_select(0, self.following) for values in other))
        weight, reward = widened(powers.index_select(0, self.moves), self.reward), later.reward
        if not powers[-1]:
            reward = reward.where(weight != 0, 0)  # A product would let a NaN through.
        return _Window(
            self.moves + later.moves,
            self.steps + later.steps,
            self.reward + weight * reward,
            later.following,
        )

    def repeated(self, n: int, powers: Tensor) -> "_Window":
        """Up to `n` windows in a row. They double, so a thousand take twenty rounds at most."""
        if n == 1:
            return self
        half = self.repeated(n // 2, powers)
        both = half.then(half, powers)
        return both.then(self, powers) if n % 2 else both


def _look_ahead(timeline: Timeline, n: int, gamma: float) -> _Ahead:
    valid, bootstraps, chained = timeline.return_flags()
    length, times = valid.shape[TIME], timeline.times()
    n, outcome = min(n, length), timeline.outcomes.where(valid, times)
    steps, chained = outcome - times + 1, valid & chained.gather(TIME, outcome)
    kinds, payments = _rewards_or_zeros(timeline)
    spans, discounts, rewards = [], [], []
    for index, paid in zip(kinds.indices, payments):
        dtype = torch.promote_types(paid.dtype, torch.float32)
        powers = torch.tensor([gamma**k for k in range(n + 1)], dtype=dtype, device=paid.device)
        is_valid, of_moves = valid[..., index], _rewards_of_moves(timeline, index, paid.to(dtype))
        # Single values are picked several times as fast without a dim of their own.
        of_moves = of_moves.reshape(*is_valid.shape, -1).squeeze(-1)
        one = _Window.of_one_move(is_valid, steps[..., index], of_moves, chained[..., index])
        window = one.repeated(n, powers)
        spans.append(window.steps[:-1].reshape(is_valid.shape))
        discounts.append(powers.index_select(0, window.moves[:-1]).reshape(is_valid.shape))
        reward = window.reward[:-1].reshape(paid.shape).where(widened(is_valid, paid), paid)
        rewards.append(reward.to(paid.dtype) if paid.is_floating_point() else reward)
    outcome = times + (timeline.join(spans, kinds) - 1)
    discount = timeline.join(discounts, kinds).where(valid & bootstraps.gather(TIME, outcome), 0)
    envs = valid.shape[:TIME]
    first_steps = torch.arange(envs.numel(), device=valid.device).reshape(*envs, 1, 1) * length
    return _Ahead(valid, first_steps + outcome, discount, rewards)


def _rewards_or_zeros(timeline: Timeline) -> tuple[Kinds, list[Tensor]]:
    """A group without any reward still looks ahead."""
    if _has_reward(timeline):
        return timeline.rewards()
    return one_kind(timeline.alive.shape[-1]), [torch.zeros_like(timeline.alive)]


def _rewards_of_moves(timeline: Timeline, agents: slice | Tensor, reward: Tensor) -> Tensor:
    """At each move of these agents, the sum of the rewards from there to its outcome."""
    if all_true(timeline.stops[..., agents]):
        return reward
    moves, outcomes = timeline.moves[..., agents], timeline.outcomes[..., agents]
    return sum_by_move(reward, moves, outcomes, timeline.axis - 1)


def _take_by_agent(node: TensorDictBase, steps: Tensor) -> TensorDictBase:
    """A copy of a group, in which each agent has the entries of its own `steps`.

    `steps` has the group's shape, and holds positions in the flattened rollout.
    """
    axis, count = steps.ndim - 1, steps.shape[-1]
    if type(node) is GroupStack:
        group = node.group
        shared = _take_by_agent(group.shared, steps)
        parts = [
            _take_by_agent(part, steps[..., index]) if table_of(part) else tensordict_like(part, {})
            for part, index in zip(group.parts, group.kinds.indices)
        ]
        return GroupStack.of(group.holding([shared, *parts]))
    if not table_of(node):
        return node.clone()
    rows = torch.arange(count, device=steps.device).add(steps, alpha=count)
    entries = {}
    for name, entry in table_of(node).items():
        if isinstance(entry, Ragged):
            # All items are copied in one piece, and then only the lists' starts and lengths move.
            entries[name] = entry.clone().flatten(0, axis)[rows.to(entry.device)]
        elif type(entry) is TensorDict:
            entries[name] = _take_by_agent(entry, steps)
        elif is_lazy(entry) and entry.stack_dim == axis:
            entries[name] = _take_by_agent(as_group(entry, axis, (name,)), steps)
        else:
            entries[name] = take_steps(entry, rows, axis + 1)
    return tensordict_like(node, entries)


def _shaped_like(snapshot: Snapshot, name: str, values: Tensor) -> list[Tensor]:
    """Each kind's values, with the further dims of its entry under a key, if it has one."""
    kinds, models = snapshot.tensors(name)
    if all(model is None for model in models):
        return [values]
    parts = kinds.split(values, snapshot.root.ndim, snapshot.root.ndim)
    return [part if model is None else _like(part, model) for part, model in zip(parts, models)]


def _like(values: Tensor, model: Tensor) -> Tensor:
    """The values, whose further dims have size 1, with those of `model`."""
    sizes = values.shape[: model.ndim]
    return widened(values.reshape(sizes), model).expand_as(model).contiguous()


def _set_by_kind(group: TensorDictBase, name: str, parts: list[Tensor]) -> None:
    """Sets one tensor for all agents, or one for each of the group's kinds."""
    if len(parts) == 1:
        group.set(name, parts[0])
    else:
        group.group.divide(name, parts)


def _has_reward(timeline: Timeline) -> bool:
    return "reward" in timeline.after.root.keys() or "reward" in timeline.after.group.keys()


def _check_entries(following: TensorDictBase, timelines: list[Timeline]) -> None:
    reward = following.get("reward", None)
    if reward is not None and not is_plain(reward):
        raise SpecError(
            f"key {show_key(('next', 'reward'))}: expected a tensor, found {describe(reward)}"
        )
    if not any(map(_has_reward, timelines)):
        raise KeyError("expected a rollout with a reward, under ('next', 'reward') or in a group")
    problem = "expected no such entry, found one: call n_step once, or rename the entry"
    if "discount" in following.keys():
        raise SpecError(f"key {show_key(('next', 'discount'))}: {problem}")
    for timeline in timelines:
        for side, name in (timeline.after, "discount"), (timeline.before, "valid"):
            if name in names_in(side.group):
                raise SpecError(f"key {show_key((*side.key, name))}: {problem}")
