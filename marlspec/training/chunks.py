"""A rollout cut along time into pieces of one length."""

import torch
from tensordict import TensorDictBase
from torch.nn.functional import pad

from marlspec.data.errors import SpecError, show_dtype
from marlspec.data.over_time import densified
from marlspec.data.padded_rows import padded_rows
from marlspec.data.values import describe, require_count
from marlspec.training.rollouts import filled_steps, groups_of, require_steps
from marlspec.training.timeline import Timeline


def chunks(rollout: TensorDictBase, length: int) -> TensorDictBase:
    """Cuts each env's steps into consecutive pieces of one length, for recurrent training.

    No chunk spans two envs, but one may span episodes: `InitTracker` marks where a memory starts
    anew. An env's last chunk is padded to the length. The bool entry `"filled"`, at the root and
    shaped like the batch, is false for padding, where all else is zero, an empty list, or `None`
    for non-tensor data. If the rollout has `"filled"` already, as `env.episodes` gives it, its
    padding stays padding, and a chunk that would hold nothing else is left out.

    Args:
        rollout: Any tensordict with batch size `(*envs, time)`. The last dim is time, named or
            not, and no entry is required. So add advantages first, and they are cut along.
            Steps that plainly don't follow each other, as after a flatten, get a warning.
        length: The steps in a chunk.

    Returns:
        A copy with batch size `(chunks, length)`, ordered by env and then by time, and with its
        last dim named `"time"`. Groups stay dense or lazy, with their uneven and exclusive keys.
        Gradients flow through it. An entry whose size changes from step to step is a `Ragged`.

    Raises:
        ValueError: If `length` is below 1, or the rollout has no batch dim or no step.
        SpecError: If another dim than the last is named `"time"`, or `"filled"` has another form.

    >>> from marlspec import from_pettingzoo
    >>> pieces = chunks(from_pettingzoo("mpe2.simple_push_v3").rollout(5), 3)
    >>> pieces["filled"].tolist()
    [[True, True, True], [True, True, False]]
    """
    length = require_count("length", length)
    require_steps(rollout)
    rollout = densified(rollout)
    if rollout.names[-1] != "time" and "next" in rollout.keys():
        for group in groups_of(rollout):
            Timeline(rollout, group).warn_of_gaps()
    filled = filled_steps(rollout)
    if filled is None:
        _refuse_other_filled(rollout)
        filled = torch.ones(rollout.batch_size, dtype=torch.bool, device=rollout.device)

    steps = rollout.batch_size[-1]
    filled = pad(filled.reshape(-1, steps), (0, -steps % length), value=False)
    times = torch.arange(filled.shape[1], device=filled.device).clamp(max=steps - 1)
    index = torch.arange(len(filled), device=filled.device)[:, None] * steps + times
    index, filled = index.reshape(-1, length), filled.reshape(-1, length)
    used = filled.any(1)
    if not used.any():
        raise ValueError("expected a rollout of at least one step, found only padding")
    return padded_rows(rollout, index[used], filled[used])


def _refuse_other_filled(rollout: TensorDictBase) -> None:
    found = rollout.get("filled", None)
    if found is None:
        return
    dtype = f" and dtype {show_dtype(found.dtype)}" if isinstance(found, torch.Tensor) else ""
    raise SpecError(
        f"key 'filled': expected bools of shape {tuple(rollout.batch_size)} that mark padding, "
        f"found {describe(found)}{dtype}: rename the entry if it means something else"
    )
