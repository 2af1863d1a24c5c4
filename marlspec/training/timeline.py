"""Lives, moves and outcomes: who is there in each step of a rollout, and who acts."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad

from marlspec.data.errors import Key, fault
from marlspec.data.group import joined
from marlspec.data.group_stack import GroupStack
from marlspec.data.kinds import Kinds, one_kind
from marlspec.data.values import MISSING, describe, is_plain, table_of, tensordict_of, widened
from marlspec.training.rollouts import (
    agent_error,
    any_flag,
    as_group,
    entry_of,
    env_flag,
    everywhere,
    filled_steps,
    following_of,
    names_in,
)

TIME = -2
"""The dim of time in a tensor of shape `(*envs, time, agents)`."""


class Snapshot(NamedTuple):
    """A group and the root around it, before each step or after it."""

    root: TensorDictBase
    group: TensorDictBase
    key: Key
    """Where the group lies in the rollout."""

    def tensors(self, name: str) -> tuple[Kinds, list[Tensor | None]]:
        """Each kind's tensor under a key, or `None`. Agents that share one count as one kind."""
        node = self.group
        if type(node) is GroupStack and name not in table_of(node.group.shared):
            kinds, entries = node.group.kinds, node.group.by_kind(name)
        else:
            kinds, entries = one_kind(node.batch_size[-1]), [entry_of(node, name, 0)[0]]
        for members, entry in zip(kinds.members, entries):
            if entry is not MISSING and not is_plain(entry):
                problem = f"expected a tensor of a fixed shape, found {describe(entry)}"
                raise agent_error((*self.key, name), members[0], problem)
        return kinds, [None if entry is MISSING else entry for entry in entries]

    def flag(self, name: str, default: Callable[[], Tensor]) -> Tensor:
        """One bool for each agent and step. Agents without the key get theirs from `default`."""
        return self._scalars(name, default, torch.bool)

    def occupants(self) -> Tensor:
        """The number of each slot's occupant in each step; -1 for an agent without a slot."""
        no_slots = self.for_all(everywhere(self.root, -1))
        return self._scalars("occupant", lambda: no_slots, torch.int64)

    def done_flag(self, name: str) -> Tensor:
        """The agents' own, or else the root's."""
        return self.flag(name, lambda: self.for_all(any_flag(self.root, (name,))))

    def present(self) -> Tensor:
        return self.flag("present", lambda: ~self.done_flag("done"))

    def acting(self) -> Tensor:
        return self.flag("mask", self.present)

    def observed(self) -> Tensor:
        return self.flag("observed", lambda: self.for_all(everywhere(self.root, True)))

    def for_all(self, values: Tensor, agents: int | None = None) -> Tensor:
        """The root's values as those of each of so many agents, by default all."""
        axis, agents = self.root.ndim, agents or self.group.batch_size[-1]
        return values.unsqueeze(axis).expand(*values.shape[:axis], agents, *values.shape[axis:])

    def _scalars(self, name: str, default: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
        kinds, found = self.tensors(name)
        if all(own is None for own in found):
            return default()
        shape, axis = self.group.batch_size, self.root.ndim
        parts = []
        for kind, own in enumerate(found):
            if own is None:
                own = default()[..., kinds.indices[kind]]
            elif (further := own.shape[len(shape) :]).numel() != 1:
                noun = "flag" if dtype is torch.bool else "number"
                problem = f"expected one {noun} for each agent, found shape {tuple(further)}"
                raise agent_error((*self.key, name), kinds.members[kind][0], problem)
            elif further:
                own = own.reshape(own.shape[: len(shape)])
            parts.append(own.to(dtype))
        return joined(parts, kinds, axis, axis)  # type: ignore[no-any-return]


class ReturnFlags(NamedTuple):
    """Flags of shape `(*envs, time, agents)` that say which rewards and values a move gets."""

    valid: Tensor
    """At a move: its outcome is in the rollout, and is a termination or is observed."""
    bootstraps: Tensor
    """At an outcome: it is observed and no termination, so its value counts."""
    chained: Tensor
    """At an outcome: the next step is a valid move of the same life."""


class Timeline:
    """A group's part in a rollout that is dense in its steps.

    Every flag here has shape `(*envs, time, agents)`, or a 1 in place of the agents. Padding is in
    no life, and cuts a row as the end of a rollout does.

    Attributes:
        filled: The step isn't padding; `None` if the rollout doesn't say.
        episode_ends: The env's episode ends in this step.
        was_to_act: The agent's mask is true in this step.
        to_act: It is true after this step, and the env doesn't rest in the next.
        alive: The step is part of a life.
        moves: The agent acts, in a life, and its env doesn't rest.
        stops: After this step the agent is to move again, or is gone.
        ends: A life ends in this step.
    """

    def __init__(self, rollout: TensorDictBase, group: str) -> None:
        following = following_of(rollout)
        before = as_group(rollout.get(group), rollout.ndim, (group,))
        after = following.get(group, None)
        if after is None or (after.ndim == rollout.ndim and after.is_empty()):
            after = tensordict_of({}, before.batch_size, before.device)
        after = as_group(after, rollout.ndim, ("next", group))
        self.group, self.axis = group, rollout.ndim
        self.before = Snapshot(rollout, before, (group,))
        self.after = Snapshot(following, after, ("next", group))

        filled = filled_steps(rollout)
        self.filled = None if filled is None else filled[..., None]
        self.episode_ends = self._unless_padding(env_flag(following, "done")[..., None])
        self.was_present = self._unless_padding(self.before.present())
        self.is_present = self._unless_padding(self.after.present())
        self.was_to_act = self._unless_padding(self.before.acting())
        self.to_act = self.after.acting()
        self.alive = self.was_present | self.is_present
        self.moves = self.was_to_act & self.alive
        if "_step" in rollout.keys():
            # An agent whose env rests is to move only once that goes on.
            resting = self._unless_padding(~any_flag(rollout, ("_step",))[..., None])
            self.moves = self.moves & ~resting
            self.to_act = self.to_act & ~in_next_step(resting)
        gone = self.episode_ends | ~self.is_present
        self.stops, self.ends = gone | self.to_act, gone & self.alive

    @cached_property
    def outcomes(self) -> Tensor:
        """For each step, the first from it on that stops; the last step if none does."""
        if all_true(self.stops):
            return self.times()
        return next_true(self.stops, TIME).clamp_(max=self.stops.shape[TIME] - 1)

    def times(self) -> Tensor:
        """For each step, its own time."""
        times = torch.arange(self.alive.shape[TIME], device=self.alive.device)
        return times[:, None].expand_as(self.alive)

    def return_flags(self) -> ReturnFlags:
        """How each move's return goes on."""
        terminated = self.after.done_flag("terminated")
        known = self._unless_padding(self.stops & (terminated | self.after.observed()))
        bootstraps = known & ~terminated
        if not all_true(self.stops):
            # A move without an outcome gets the last step's answer, which is no.
            known = known.gather(TIME, self.outcomes)
        valid = self.moves & known
        return ReturnFlags(valid, bootstraps, bootstraps & ~self.ends & in_next_step(valid))

    def join(self, parts: list[Tensor], kinds: Kinds) -> Tensor:
        """All agents' values, from each kind's."""
        return joined(parts, kinds, self.axis, self.axis)  # type: ignore[no-any-return]

    # Rewards

    def rewards(self) -> tuple[Kinds, list[Tensor]]:
        """The kinds among which rewards differ in form, and `reward` for each."""
        kinds, found = self.after.tensors("reward")
        return kinds, [self.reward(own, index) for own, index in zip(found, kinds.indices)]

    def reward(self, own: Tensor | None, agents: slice | Tensor) -> Tensor:
        """The rewards of some agents: their `own`, or else the root's. Outside a life it is 0."""
        alive = self.alive[..., agents]
        if own is None:
            shared = self.after.root.get("reward", None)
            if not is_plain(shared):
                keys = f"{('next', self.group, 'reward')} or ('next', 'reward')"
                raise KeyError(f"expected a rollout with a reward, under {keys}")
            own = self.after.for_all(shared, alive.shape[-1])
        return own if all_true(alive) else own.where(widened(alive, own), own.new_zeros(()))

    # Faults in the data

    def require_free_slots(self) -> None:
        """Raises if a slot changes hands within a step, which would then be in two lives."""
        if not all("occupant" in names_in(side.group) for side in (self.before, self.after)):
            return
        old, new = self.before.occupants(), self.after.occupants()
        changes_hands = (old != new) & (old != -1) & (new != -1)
        swaps = (changes_hands & self.was_present & self.is_present).nonzero()
        if len(swaps):
            *_, time, agent = swaps[0].tolist()
            problem = (
                "expected an agent to leave before its slot is taken, "
                f"found a new occupant in step {time} while it was still present"
            )
            raise fault((self.group, "occupant"), problem, (agent,))

    def _unless_padding(self, flags: Tensor) -> Tensor:
        return flags if self.filled is None else flags & self.filled


def root_timeline(rollout: TensorDictBase) -> Timeline:
    """The root as one more agent, who moves in every step, and whose lives are the episodes."""
    following = following_of(rollout)
    ends = {name: env_flag(following, name) for name in ("done", "terminated")}
    present = torch.ones_like(ends["done"])[..., None]
    agent = tensordict_of({"present": present}, present.shape)
    marks = {"filled": filled_steps(rollout), "_step": rollout.get("_step", None)}
    before = {name: mark for name, mark in marks.items() if mark is not None}
    after = {"root": agent, **ends}
    if "reward" in following.keys():
        after["reward"] = following.get("reward")
    before |= {"root": agent, "next": tensordict_of(after, rollout.batch_size)}
    return Timeline(tensordict_of(before, rollout.batch_size), "root")


def sum_by_move(reward: Tensor, moves: Tensor, outcomes: Tensor, dim: int) -> Tensor:
    """At each move, the sum of the rewards from there to its outcome. Time is `dim`, from 0."""
    latest = last_true(moves, dim).clamp(min=0)
    in_move = widened(outcomes.gather(dim, latest) == outcomes, reward)
    owners = widened(latest, reward).expand_as(reward)
    return torch.zeros_like(reward).scatter_add(dim, owners, reward.masked_fill(~in_move, 0))


def all_true(flags: Tensor) -> bool:
    # Several times as fast as `flags.all()`.
    return bool(flags.view(torch.uint8).amin())


def in_next_step(flags: Tensor) -> Tensor:
    """For each step, the flags of the one after it; false for the last."""
    return pad(flags[..., 1:, :], (0, 0, 0, 1), value=False)


def next_true(flags: Tensor, dim: int) -> Tensor:
    """For each step, the first from it on with a true flag; the number of steps if none has."""
    return flags.shape[dim] - 1 - last_true(flags.flip(dim), dim).flip(dim)


def last_true(flags: Tensor, dim: int) -> Tensor:
    """For each step along `dim`, the latest up to it with a true flag; -1 if none has."""
    flags = flags.movedim(dim, -1)
    times = torch.arange(1, flags.shape[-1] + 1, device=flags.device)
    return (flags * times).movedim(-1, dim).cummax(dim).values - 1
