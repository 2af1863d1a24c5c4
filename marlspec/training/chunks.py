"""A rollout cut along time into pieces of one length."""

import torch
from tensordict import TensorDictBase
from torch.nn.functional import pad

from marlspec.data.over_time import densified
from marlspec.data.padded_rows import padded_rows
from marlspec.data.values import is_node, require_count
from marlspec.training.gaps import require_consecutive
from marlspec.training.rollouts import filled_steps, groups_of, require_steps
from marlspec.training.timeline import Timeline, root_timeline


def chunks(rollout: TensorDictBase, length: int) -> TensorDictBase:
    """Cuts each env's steps into consecutive pieces of one length, for recurrent training.

    No chunk spans two envs, but one may span episodes: `InitTracker` marks where a memory starts
    anew. An env's last chunk is padded to the length. The bool entry `"filled"`, at the root and
    shaped like the batch, is false for padding, where all else is zero, an empty list, or `None`
    for non-tensor data. If the rollout has `"filled"` already, as `env.episodes` gives it, its
    padding stays padding, and a chunk that would hold nothing else is left out.

    Args:
        rollout: Any tensordict with batch size `(*envs, time)`. The last dim is time, named or
            not, and no entry is required. Store advantages in it first, so that they are cut too.
        length: The steps in a chunk.

    Returns:
        A copy with batch size `(chunks, length)`, ordered by env and then by time, and with its
        last dim named `"time"`. Groups stay dense or lazy, with their uneven and exclusive keys.
        Gradients flow through it. An entry whose size changes from step to step is a `Ragged`.

    Raises:
        ValueError: If `length` is below 1, or the rollout has no batch dim or no step.
        SpecError: If the steps don't follow each other, as after a flatten, another dim than the
            last is named `"time"`, or the env has a `"filled"` of its own.

    >>> from marlspec import from_pettingzoo
    >>> pieces = chunks(from_pettingzoo("mpe2.simple_push_v3").rollout(5), 3)
    >>> pieces["filled"].tolist()
    [[True, True, True], [True, True, False]]
    """
    length = require_count("length", length)
    require_steps(rollout)
    rollout = densified(rollout)
    if is_node(following := rollout.get("next", None)):
        groups = [group for group in groups_of(rollout) if group in following.keys()]
        for timeline in [Timeline(rollout, group) for group in groups] or [root_timeline(rollout)]:
            require_consecutive(rollout, timeline)
    filled = filled_steps(rollout)
    if filled is None:
        filled = torch.ones(rollout.batch_size, dtype=torch.bool, device=rollout.device)
    else:
        rollout = rollout.exclude("filled")

    steps = rollout.batch_size[-1]
    filled = pad(filled.reshape(-1, steps), (0, -steps % length), value=False)
    times = torch.arange(filled.shape[1], device=filled.device).clamp(max=steps - 1)
    index = torch.arange(len(filled), device=filled.device)[:, None] * steps + times
    index, filled = index.reshape(-1, length), filled.reshape(-1, length)
    used = filled.any(1)
    if not used.any():
        raise ValueError("expected a rollout of at least one step, found only padding")
    return padded_rows(rollout, index[used], filled[used])
