"""Timeline, moves and outcomes: who is there in each step of a rollout, and who acts."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad

from marlspec.data.block_stack import members_of, tensordict_of
from marlspec.data.blocks import Block
from marlspec.data.errors import Key, Place, SpecError
from marlspec.data.kinds import Kinds
from marlspec.data.values import describe, is_node, widened
from marlspec.training.agents import Agents, kinds_across, with_agent_dim


class Side:
    """The agents before or after a step, with what stands in for the entries that they lack.

    Each method gives one kind's values, with shape `(agents, *root.batch_size, ...)`.
    """

    def __init__(self, agents: Agents, root: TensorDictBase | Block) -> None:
        self.agents, self._root = agents, root

    @cached_property
    def root(self) -> TensorDictBase:
        """The entries outside the groups. A block of one becomes a tensordict only if needed."""
        return members_of(self._root)[0] if isinstance(self._root, Block) else self._root

    def acting(self, kind: int) -> Tensor:
        mask = self.agents.flag(kind, "mask")
        return self.present(kind) if mask is None else mask

    def present(self, kind: int) -> Tensor:
        present = self.agents.flag(kind, "present")
        return ~self.flag(kind, "done") if present is None else present

    def observed(self, kind: int) -> Tensor:
        observed = self.agents.flag(kind, "observed")
        return self._for_all(kind, _everywhere(self.root, True)) if observed is None else observed

    def flag(self, kind: int, name: str) -> Tensor:
        """A done flag: the agents' own, or else the root's."""
        own = self.agents.flag(kind, name)
        return self._for_all(kind, any_flag(self.root, name)) if own is None else own

    def get(self, kind: int, name: str) -> Tensor | None:
        """An entry: the agents' own, or else the root's."""
        own = self.agents.get(kind, (name,))
        if own is not None:
            return own
        shared = self.root.get(name, None)
        return self._for_all(kind, shared) if isinstance(shared, Tensor) else None

    def _for_all(self, kind: int, values: Tensor) -> Tensor:
        return values.expand(len(self.agents.kinds.members[kind]), *values.shape)


class Returns(NamedTuple):
    """Flags of shape `(agents, *envs, time)` that say which rewards and values a move gets."""

    valid: Tensor
    """At a move: its outcome is in the rollout, and is a termination or is observed."""
    goes_on: Tensor
    """At an outcome: it is observed and no termination, so its value counts."""
    chained: Tensor
    """At an outcome: the next step is a valid move of the same life."""


class Timeline:
    """A group's part in a rollout. Every tensor here has shape `(agents, *envs, time)`.

    Padding is in no life, and cuts a row as the end of a rollout does.

    Args:
        kinds: How to sort the agents, if there are as many. By default, as the data has them.

    Attributes:
        filled: The step isn't padding, without the agents' dim; `None` if the rollout doesn't say.
        was_to_act: The agent's mask is true in this step.
        acting: The same, and its env doesn't rest.
        born: A life begins in this step, or an episode does. The first step doesn't count as such.
        alive: The step is part of a life.
        moves: The agent acts, in a life.
        stops: After this step the agent is to move again, or is gone.
        ends: A life ends in this step.
    """

    def __init__(self, rollout: TensorDictBase, group: str, kinds: Kinds | None = None) -> None:
        require_steps(rollout)
        _require_group(rollout, group)
        following = following_of(rollout)
        before = with_agent_dim(rollout.get(group), rollout.ndim, (group,))
        after = following.get(group, None)
        if after is None:
            after = tensordict_of({}, before.batch_size, before.device)
        after = with_agent_dim(after, rollout.ndim, ("next", group))
        if kinds is None or kinds.count != before.batch_size[-1]:
            kinds = kinds_across(before, after)
        self.group, self.kinds = group, kinds
        self.before = Side(Agents(before, kinds, (group,)), rollout)
        self.after = Side(Agents(after, kinds, ("next", group)), following)

        self.filled = filled_steps(rollout)
        self.over = self._in_steps(env_flag(following, "done"))
        self.was_present = self._in_steps(self.of_all(self.before.present))
        self.is_present = self._in_steps(self.of_all(self.after.present))
        self.acting = self._in_steps(self.of_all(self.before.acting))
        self.was_to_act, self.to_act = self.acting, self.of_all(self.after.acting)
        if "_step" in rollout.keys():
            # An agent whose env rests is to move only once that goes on.
            resting = self._in_steps(~any_flag(rollout, "_step"))
            self.acting = self.acting & ~resting
            self.to_act = self.to_act & ~pad(resting[..., 1:], (0, 1), value=False)
        self.alive = self.was_present | self.is_present
        self.moves = self.acting & self.alive
        gone = self.over | ~self.is_present
        self.stops, self.ends = gone | self.to_act, gone & self.alive

    @cached_property
    def born(self) -> Tensor:
        born = self.is_present & ~self.was_present
        if self._new_occupant is not None:
            born |= self._new_occupant
        born[..., 1:] |= self.over[..., :-1]
        return born

    @cached_property
    def outcomes(self) -> Tensor:
        """For each step, the first from it on that stops; the last step if none does."""
        if all_true(self.stops):
            return self.times()
        return next_true(self.stops).clamp_(max=self.stops.shape[-1] - 1)

    def times(self) -> Tensor:
        """For each step, its own time."""
        return torch.arange(self.alive.shape[-1], device=self.alive.device).expand_as(self.alive)

    def returns(self) -> Returns:
        """How each move's return goes on."""
        terminated = self.of_all(lambda kind: self.after.flag(kind, "terminated"))
        known = self._in_steps(self.stops & (terminated | self.of_all(self.after.observed)))
        goes_on = known & ~terminated
        if not all_true(self.stops):
            # A move without an outcome gets the last step's answer, which is no.
            known = known.gather(-1, self.outcomes)
        valid = self.moves & known
        chained = goes_on & ~self.ends
        chained[..., :-1] &= valid[..., 1:]
        chained[..., -1] = False
        return Returns(valid, goes_on, chained)

    def of_all(self, of_kind: Callable[[int], Tensor]) -> Tensor:
        """All agents' values, from a function that gives one kind's."""
        parts = [of_kind(kind) for kind in range(len(self.kinds.members))]
        if len(parts) == 1:
            return parts[0]
        whole = parts[0].new_empty((self.kinds.count, *parts[0].shape[1:]))
        for index, part in zip(self.kinds.indices, parts):
            whole[index] = part
        return whole

    def reward(self, kind: int) -> Tensor:
        """One kind's rewards, with their own dims at the end."""
        reward = self.after.get(kind, "reward")
        if reward is None:
            keys = f"{('next', self.group, 'reward')} or ('next', 'reward')"
            raise KeyError(f"expected a rollout with a reward, under {keys}")
        if self.filled is None:
            return reward
        return reward.where(widened(self.filled[None], reward), 0)

    def is_late(self, reward: Tensor, agents: slice | Tensor) -> bool:
        """Whether any of these agents has a reward outside its lives."""
        alive = self.alive[agents]
        return not all_true(alive) and bool((reward.bool() & ~widened(alive, reward)).any())

    def require_free_slots(self) -> None:
        """Raises if a slot changes hands within a step, which would then be in two lives."""
        if self._new_occupant is None:
            return
        swaps = (self._new_occupant & self.was_present & self.is_present).nonzero()
        if len(swaps):
            agent, *_, time = swaps[0].tolist()
            raise Place((self.group, "occupant"), members=[(agent,)]).error(
                0,
                "expected an agent to leave before its slot is taken, "
                f"found a new occupant in step {time} while it was still present",
            )

    def warn_of_gaps(self) -> None:
        """Warns the caller of the caller if the last dim plainly isn't time, as after a flatten."""
        kinds = range(len(self.kinds.members))
        if self.before.root.names[-1] != "time" and any(map(self._has_gaps, kinds)):
            warnings.warn(
                "the last batch dim isn't named 'time', and along it a step's observations "
                "aren't those under 'next' in the step before: pass (*envs, time), unflattened",
                stacklevel=3,
            )

    def warn_of_late_rewards(self) -> None:
        """Warns the caller of the caller. The text doesn't vary, so Python shows it once."""
        warnings.warn(
            f"an agent of {self.group!r} got a reward after its life's end, or before its start, "
            "and that reward is in no move: have the env pay it by the step in which the agent "
            "leaves, or keep the agent present until then",
            stacklevel=3,
        )

    def _has_gaps(self, kind: int) -> bool:
        """Goes by one agent's observations, as all would take longer than the advantages do."""
        old = self.before.agents.first_tensor(kind, "observation")
        new = self.after.agents.first_tensor(kind, "observation")
        if old is None or new is None or old.shape != new.shape:
            return False
        old, new = (values[0].reshape(*self.over.shape, -1) for values in (old, new))
        old, new = old[..., 1:, :], new[..., :-1, :]
        differs = ((old != new) & (new == new)).any(-1) & ~self.over[..., :-1]
        if self.filled is not None:
            differs &= self.filled[..., 1:] & self.filled[..., :-1]
        return bool(differs.any())

    def _in_steps(self, flags: Tensor) -> Tensor:
        """The flags, but false in padding."""
        return flags if self.filled is None else flags & self.filled

    @cached_property
    def _new_occupant(self) -> Tensor | None:
        changes: dict[int, Tensor] = {}
        for kind in range(len(self.kinds.members)):
            old, new = (side.agents.get(kind, ("occupant",)) for side in (self.before, self.after))
            if old is not None and new is not None:
                changes[kind] = (old != new).reshape(len(old), *self.over.shape)
        if not changes:
            return None
        never = self.kinds.split(torch.zeros_like(self.alive), 0)
        return self._in_steps(self.of_all(lambda kind: changes.get(kind, never[kind])))


def root_timeline(rollout: TensorDictBase) -> Timeline:
    """The root as one more agent, who moves in every step, and whose lives are the episodes."""
    following = following_of(rollout)
    ends = {name: env_flag(following, name) for name in ("done", "terminated")}
    present = torch.ones_like(ends["done"])[..., None]
    agent = tensordict_of({"present": present}, present.shape)
    before = {name: rollout.get(name) for name in ("filled", "_step") if name in rollout.keys()}
    after = {"root": agent, **ends}
    if "reward" in following.keys():
        after["reward"] = following.get("reward")
    before |= {"root": agent, "next": tensordict_of(after, rollout.batch_size)}
    return Timeline(tensordict_of(before, rollout.batch_size), "root")


def groups_of(rollout: TensorDictBase) -> list[str]:
    """The root entries with one batch dim more, or given as dicts, with rewards for each agent."""
    found = []
    for name in rollout.keys():
        # A tensor with a dynamic dim can't be read.
        if name == "next" or issubclass(rollout.entry_class(name), Tensor):
            continue
        node = rollout.get(name)
        if not is_node(node):
            continue
        is_paid = ("next", name, "reward") in rollout.keys(True) and "action" in node.keys()
        if is_paid or node.ndim == rollout.ndim + 1:
            found.append(name)
    return found


def env_flag(root: TensorDictBase, name: str) -> Tensor:
    """The root's flag. An env without a `"done"` there starts again at any other."""
    flag = any_flag(root, name)
    if "done" not in root.keys():
        for key in root.keys(True, True):
            if isinstance(key, tuple) and key[-1] == name:
                flag = flag | any_flag(root, key)
    return flag


def any_flag(root: TensorDictBase, key: str | Key) -> Tensor:
    """For each env and step, whether any flag under this key is set."""
    flag = root.get(key, None)
    if flag is None:
        return _everywhere(root, False)
    further = flag.shape[root.ndim :].numel()
    flag = flag.bool().reshape(*root.batch_size, further)
    return flag[..., 0] if further == 1 else flag.any(-1)  # type: ignore[no-any-return]


def _everywhere(root: TensorDictBase, value: bool) -> Tensor:
    device = root.device or root.get("done", root).device
    return torch.full(root.batch_size, value, device=device)


def all_true(flags: Tensor) -> bool:
    # Several times as fast as `flags.all()`.
    return bool(flags.view(torch.uint8).amin())


def next_true(flags: Tensor) -> Tensor:
    """For each step, the first from it on with a true flag; the number of steps if none has."""
    return flags.shape[-1] - 1 - last_true(flags.flip(-1)).flip(-1)


def last_true(flags: Tensor) -> Tensor:
    """For each step, the latest up to it with a true flag; -1 if none has."""
    times = torch.arange(1, flags.shape[-1] + 1, device=flags.device)
    return (flags * times).cummax(-1).values - 1


def filled_steps(rollout: TensorDictBase) -> Tensor | None:
    """Which steps aren't padding. A `"filled"` of another form is the env's own entry."""
    filled = rollout.get("filled", None)
    if isinstance(filled, Tensor) and filled.dtype is torch.bool and filled.shape == rollout.shape:
        return filled
    return None


def require_share(name: str, factor: float) -> None:
    """Raises unless it can be a discount."""
    if not 0 <= factor <= 1:
        raise ValueError(f"expected {name} in [0, 1], found {factor}")


def require_steps(rollout: TensorDictBase) -> None:
    """Raises unless it is a tensordict with steps along its last batch dim."""
    if not is_node(rollout):
        raise TypeError(f"expected a rollout, found {describe(rollout)}")
    if not rollout.ndim:
        raise ValueError(
            f"expected a rollout of at least one step, with time as its last batch dim, "
            f"found {describe(rollout)}"
        )
    if min(rollout.batch_size) < 1:
        raise ValueError(f"expected a rollout of at least one step, found {describe(rollout)}")
    if "time" in rollout.names[:-1]:
        raise SpecError(f"expected time as the last batch dim, found the dims {rollout.names}")


def _require_group(rollout: TensorDictBase, group: str) -> None:
    if not is_node(rollout.get(group, None)):
        groups = [name for name in rollout.keys() if is_node(rollout.get(name)) and name != "next"]
        raise KeyError(
            f"expected a rollout with the group {group!r}, and keys such as {(group, 'mask')}; "
            f"pass group= one of {groups}"
        )


def following_of(rollout: TensorDictBase) -> TensorDictBase:
    """The `"next"` entry, which a rollout must have."""
    following: TensorDictBase | None = rollout.get("next", None)
    if following is None:
        raise KeyError("expected a rollout with the key 'next'")
    return following
