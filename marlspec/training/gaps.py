"""Checking that each step of a rollout starts where the one before it ended.

It compares every step, but only a sample of the envs, agents, leaves and numbers. The samples are
NumPy arrays, as operations on small tensors would take a good part of `gae`'s time.
"""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.arrays import to_array
from marlspec.data.errors import Key, SpecError, show_key
from marlspec.data.ragged import Ragged, first_items
from marlspec.data.values import table_of
from marlspec.training.rollouts import entry_of, is_in_one_form, names_in
from marlspec.training.timeline import Timeline

ENVS, BYTES = 2, 256
"""The most envs along a dim, and the most bytes of a leaf in a step, that are compared."""

Source = tuple[Key, int | None]
"""A leaf's key, and the agent whose values are compared; `None` at the root."""
Placed = tuple[Any, int | None]
"""An entry, and an agent's place in it; `None` at the root."""
Index = tuple[slice | int, ...]


class Ending(NamedTuple):
    """What the next rollout has to start with."""

    samples: dict[Source, np.ndarray]
    """Of the last step's `"next"`."""
    goes_on: Tensor
    """For each env, whether it matters."""


def require_consecutive(
    rollout: TensorDictBase, timeline: Timeline, earlier: Ending | None = None
) -> dict[Source, np.ndarray]:
    """Raises unless a sample of each step's entries is that under `"next"` in the step before.

    Args:
        rollout: It is dense in its steps.
        timeline: That of one of its groups, or of its root.
        earlier: The end of the rollout from which this one goes on.

    Returns:
        The samples for an `Ending`. They may be views of the rollout.
    """
    if "discount" in names_in(timeline.after.group) and "valid" in names_in(timeline.before.group):
        raise SpecError(
            f"key {show_key((*timeline.after.key, 'discount'))}: expected steps that follow each "
            "other, found the rows of n_step: pass the rollout that they were made from"
        )
    envs = tuple(slice(None, None, ceil(size / ENVS)) for size in rollout.batch_size[:-1])
    goes_on = ~to_array(timeline.episode_ends)[envs][..., :-1, 0]
    if timeline.filled is not None:
        filled = to_array(timeline.filled)[envs][..., 0]
        goes_on &= filled[..., :-1] & filled[..., 1:]
    last = {}
    for source, started, after in _samples(rollout, timeline, (*envs, slice(None))):
        last[source] = after[..., -1:, :]
        ended, linked = after[..., :-1, :], goes_on
        if earlier is not None and source in earlier.samples:
            ended = np.concatenate([earlier.samples[source], ended], -2)
            linked = np.concatenate([to_array(earlier.goes_on)[envs][..., None], linked], -1)
        else:
            started = started[..., 1:, :]
        differs = started != ended
        count = np.count_nonzero(differs)
        if count and count > np.count_nonzero(differs[~linked]):
            _raise_for_gap(rollout, timeline, envs, source, started, ended, linked)
        if source == (("step_count",), None) and rollout.names[-1] == "time":
            break  # That settles it, whatever a policy has done to the observations.
    return last


def _raise_for_gap(
    rollout: TensorDictBase,
    timeline: Timeline,
    envs: tuple[slice, ...],
    source: Source,
    started: np.ndarray,
    ended: np.ndarray,
    linked: np.ndarray,
) -> None:
    """Raises, unless NaNs, an agent that doesn't move, or a policy explain the differences."""
    key, agent = source
    first = rollout.batch_size[-1] - linked.shape[-1]
    if agent is not None:
        linked = linked & to_array(timeline.moves)[envs][..., first:, agent]
    gaps = linked & ((started != ended) & ~np.isnan(ended)).any(-1)
    if not gaps.any():
        return
    advice = "pass consecutive steps as (*envs, time), not flattened, shuffled or joined"
    if key != ("step_count",):
        # Zeros tell nothing, as scaling leaves them alone.
        follows = linked & ~gaps & np.nan_to_num(ended).any(-1)
        if rollout.names[-1] != "time":
            advice += ". If the policy rewrites this entry, name the last dim 'time'"
        elif follows.sum() >= gaps.sum():
            advice += ". If you change this entry, write to another key, or add a StepCounter"
        elif not _are_reordered(started[gaps], ended):
            return  # The policy has rewritten them.
    *places, time = np.argwhere(gaps)[0].tolist()
    env = ", ".join(str(place * chosen.step) for place, chosen in zip(places, envs))
    whose = "" if agent is None else f" of agent {agent}"
    step = f"step {time + first} of env {env}" if env else f"step {time + first}"
    raise SpecError(
        f"key {show_key(key)}{whose}: expected steps that follow each other, found that {step} "
        f"doesn't start with what the step before has under 'next': {advice}"
    )


def _are_reordered(started: np.ndarray, ended: np.ndarray) -> bool:
    """Whether most steps start with what another ends with, which a rewrite wouldn't give.

    Observations that recur anyway, as those of a few states do, tell nothing.
    """
    starts = {row.tobytes() for row in started}
    ends = {row.tobytes() for row in ended.reshape(-1, ended.shape[-1])}
    return len(starts) > max(0.9 * len(started), 3) and 2 * len(starts & ends) > len(starts)


def _samples(
    rollout: TensorDictBase, timeline: Timeline, steps: Index
) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
    """Some numbers from before and after these steps, as `(*envs, time, numbers)`.

    They are of the step count, the first agent's first leaf, and the last agent's last leaf.
    """
    root, group = table_of(rollout), timeline.group
    before, after = timeline.before.group, timeline.after.group
    is_observed = "observation" in names_in(before)
    for name in ["step_count"] if is_observed else ["step_count", "observation", "state"]:
        if name in root:
            sides = _inner(rollout, None, name), _inner(root["next"], None, name)
            if found := _first_leaf(*sides, (name,), steps, reverse=False):
                yield (found[0], None), found[1], found[2]
    if is_observed:
        for agent, reverse in (0, False), (before.batch_size[-1] - 1, True):
            sides = entry_of(before, "observation", agent), entry_of(after, "observation", agent)
            if found := _first_leaf(*sides, (group, "observation"), steps, reverse):
                yield (found[0], agent), found[1], found[2]


def _first_leaf(
    before: Placed, after: Placed, key: Key, steps: Index, reverse: bool
) -> tuple[Key, np.ndarray, np.ndarray] | None:
    """The key and the samples of the first leaf, by name, that has one form on both sides."""
    old, new = before[0], after[0]
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        started, ended = _sample(*before, steps), _sample(*after, steps)
        if started.size and started.shape == ended.shape and old.dtype is new.dtype:
            return key, started, ended
    elif is_in_one_form(old, len(steps)) and is_in_one_form(new, len(steps)):
        for name in sorted(names_in(old), reverse=reverse):
            sides = _inner(*before, name), _inner(*after, name)
            if found := _first_leaf(*sides, (*key, name), steps, reverse):
                return found
    return None


def _inner(node: TensorDictBase, place: int | None, name: str) -> Placed:
    return (table_of(node).get(name), None) if place is None else entry_of(node, name, place)


def _sample(leaf: Tensor, place: int | None, steps: Index) -> np.ndarray:
    """A run of a leaf's numbers in each of these steps. A list gives its length and first item."""
    index = steps if place is None else (*steps, place)
    if isinstance(leaf, Ragged):
        counts, items = first_items(leaf, index)
        return np.concatenate([_run(counts, len(steps)), _run(items, len(steps))], -1)
    if leaf.is_cpu:
        return np.asarray(_run(to_array(leaf)[index], len(steps)))
    return to_array(_run(leaf[index], len(steps)))


def _run(values: Any, ndim: int) -> Any:
    """The numbers from a little behind the middle, as the edges of stacked frames seldom change."""
    flat = values.reshape(*values.shape[:ndim], -1)
    count = BYTES // flat.itemsize
    start = max(flat.shape[-1] - count, 0) * 5 // 8
    return flat[..., start : start + count]
