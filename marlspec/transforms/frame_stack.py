"""The transform that shows each agent its latest observations."""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from marlspec.data.errors import Key
from marlspec.data.steps import Step
from marlspec.data.values import widened
from marlspec.envs.kinds import Presence
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.mapping import NestedKey
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.leafwise import Leafwise, Rows, Tensors, mask_name


@dataclass
class _History:
    """What is kept of one kind. No tensor here is changed in place."""

    frames: dict[int, Tensor]
    presence: Presence
    waiting: Tensor | None
    """The rows whose life has had no observation yet; `None` if there are none."""


class FrameStack(Leafwise):
    """Gives every leaf under `key` a new first dim, with the agent's last `k` real observations.

    The oldest comes first, and a life starts with `k` copies of its first observation. An
    unobserved agent shows zeros, and its frames wait for it. A leaf's bool `"<name>_mask"`, as
    `PadSequences` adds it, gets frames with the leaf.

    Args:
        k: The number of frames.
        key: An observation, in every group and at the root.

    Raises:
        SpecError: When attached, if there is no such key, or if a leaf under it isn't a tensor of
            a fixed shape.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> env = TransformedEnv(from_pettingzoo("mpe2.simple_speaker_listener_v4"), FrameStack(4))
    >>> [tuple(agent["observation"].shape) for agent in env.reset()["agents"]]
    [(4, 3), (4, 11)]
    """

    _roles = ("observation",)

    def __init__(self, k: int, key: NestedKey = "observation") -> None:
        if operator.index(k) < 1:
            raise ValueError(f"expected k of at least 1, found {k}")
        super().__init__(key)
        self.k = operator.index(k)

    def _under_key(self, groups: set[str]) -> list[int]:
        schema, columns = self._before, super()._under_key(groups)
        masks = (schema.beside(i, mask_name(schema.columns[i].key)) for i in columns)
        flags = [i for i in masks if i is not None and schema.columns[i].leaf.dtype is torch.bool]
        return sorted({*columns, *flags})

    def _leaf_spec(self, key: Key, leaf: Leaf, ndim: int) -> Leaf:
        self._require_fixed_shape(key, leaf, ": put PadSequences before it")
        frames: Leaf = leaf.unsqueeze(ndim).expand(*leaf.shape[:ndim], self.k, *leaf.shape[ndim:])
        return frames

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        self._histories = {}
        for part in self._parts:
            everyone = torch.ones(part.kind.rows, dtype=torch.bool, device=part.kind.device)
            self._histories[part] = _History({}, Presence(), everyone)

    def _changed(self, step: Step, parts: list[Rows], restarted: Tensor | None) -> Tensors:
        shown: Tensors = {}
        for rows in parts:
            own = None if restarted is None else rows.part.kind.rows_of(restarted)
            shown |= self._stacked(step, rows, own)
        return shown

    def _stacked(self, step: Step, rows: Rows, restarted: Tensor | None) -> Tensors:
        kind, real, past = rows.part.kind, rows.real, self._histories[rows.part]
        now, dim = kind.presence(step), len(kind.rows)
        born = past.presence.arrivals(now) if restarted is None else restarted
        if past.waiting is not None:
            born = past.waiting if born is None else born | past.waiting
        # After a reset of all envs nothing is kept of the past, not even its autograd graph.
        whole = restarted is not None and bool(restarted.all())
        shown: Tensors = {}
        for i, latest in rows.columns.items():
            new, old = latest.unsqueeze(dim), None if whole else past.frames.get(i)
            if old is None:
                old = new.expand(*latest.shape[:dim], self.k, *latest.shape[dim:])
            frames = torch.cat([old.narrow(dim, 1, self.k - 1), new], dim)
            if born is not None:
                frames = new.where(widened(born, new), frames)
            if real is None:
                past.frames[i] = shown[i] = frames
            else:
                is_real = widened(real, frames)
                past.frames[i] = frames.where(is_real, old)
                shown[i] = frames.where(is_real, frames.new_zeros(()))
        waiting = None if born is None or real is None else born & ~real
        past.waiting = waiting if waiting is not None and waiting.any() else None
        past.presence = Presence(*(_kept(*pair, restarted) for pair in zip(now, past.presence)))
        return shown

    def _cut_graph(self) -> None:
        for past in self._histories.values():
            past.frames = {i: frames.detach() for i, frames in past.frames.items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.k}, key={self.key!r})"


def _kept(new: Tensor | None, old: Tensor | None, restarted: Tensor | None) -> Tensor | None:
    """`new`, except that in a reset the envs that go on keep `old`."""
    if new is None or old is None or restarted is None:
        return new
    return new.where(restarted, old)
