"""One group of a step or a rollout, read a kind at a time, however it is stored."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import BlockStack
from marlspec.data.blocks import Block, Values
from marlspec.data.errors import Code, Key, Place, SpecError, show_key
from marlspec.data.kinds import Kinds, sorted_by
from marlspec.data.picking import singles
from marlspec.data.teams import gathered, holders, kinds_in, split_team
from marlspec.data.values import MISSING, describe, is_lazy
from marlspec.training import rows


class Agents:
    """A tensordict of batch size `(*lead, agents)`. Reading it makes no members of it.

    It holds the node's blocks, so it is of no use once something else has made the members.

    Args:
        node: The tensordict; or if it holds only tensors, just a block for each kind.
        key: Where it lies in the data, for messages.
    """

    def __init__(self, node: Any, kinds: Kinds, key: Key) -> None:
        self.kinds, self.key = kinds, key
        self.node = node
        self._slices: list[Agents] = []
        self._parts: Sequence[Values] = ()
        self._tables: dict[int, rows.Table] = {}
        if type(node) is list:
            self.lead, self._parts = tuple(node[0].shape), node
            return
        self.lead = tuple(node.batch_size[:-1])
        if _is_in_slices(node):
            self._slices = [Agents(part, kinds, key) for part in node.tensordicts]
        else:
            self._parts = split_team(node, kinds, len(self.lead))

    def get(self, kind: int, key: Key) -> Tensor | None:
        """A kind's values as `(agents, *lead, ...)`, or `None` if it has no such entry."""
        found: Values
        if self._slices:
            each = [part.get(kind, key) for part in self._slices]
            found = [MISSING if value is None else value for value in each]
        elif isinstance(part := self._parts[kind], Block):
            found = part.find(key)
        else:
            found = [member.get(key, MISSING) for member in part]
        if found is None or type(found) is Tensor:
            return found
        if not holders(found):
            return None
        whole = gathered(found)
        if not isinstance(whole, Tensor):
            raise self.error(kind, key, "expected tensors of one shape and dtype, found others")
        return whole.movedim(0, self.node.stack_dim + 1) if self._slices else whole

    def first_tensor(self, kind: int, name: str) -> Tensor | None:
        """A kind's entry, or the first leaf under it, where that can be had without members."""
        part = self._parts[kind] if self._parts else None
        found = part.get(name) if isinstance(part, Block) else None
        while isinstance(found, Block):
            found = next((found.entries[inner] for inner in sorted(found.entries)), None)
        return found if isinstance(found, Tensor) and found.numel() else None

    def flag(self, kind: int, name: str) -> Tensor | None:
        """`get` for one bool per agent, without further dims."""
        found = self.get(kind, (name,))
        if found is None:
            return None
        ndim = len(self.lead) + 1
        if found.ndim > ndim:
            if (own := found.shape[ndim:]).numel() != 1:
                problem = f"expected one flag for each agent, found shape {tuple(own)}"
                raise self.error(kind, (name,), problem)
            found = found.squeeze(-1) if len(own) == 1 else found.reshape(found.shape[:ndim])
        return found if found.dtype is torch.bool else found.bool()

    def table(self, kind: int) -> rows.Table:
        """All of a kind's entries, with a row for each agent and position in `lead`."""
        if not self._slices:
            table = rows.table_of(self._parts[kind], len(self.lead))
            if table is not None:
                return table
        return self._by_position[list(self.kinds.members[kind])].reshape(-1)

    def picked(self, kind: int, picker: rows.Picker) -> tuple[rows.Table, TensorDictBase]:
        """A copy of some rows of `table`, and the same as a tensordict."""
        if type(self.node) is list:
            own = picker.taken(self.node[kind], len(self.lead))
            return own, rows.as_tensordict(own, own)
        if kind not in self._tables:  # Each of its agents may have a picker of its own.
            self._tables[kind] = self.table(kind)
        table = self._tables[kind]
        some = rows.taken(table, picker.index)
        return some, rows.as_tensordict(some, table)

    @cached_property
    def _by_position(self) -> np.ndarray:
        return np.moveaxis(singles(self.node.copy(), self.node.ndim), -1, 0)

    def error(self, kind: int, key: Key, problem: str) -> SpecError:
        """An error about an entry of the kind's first agent."""
        at = Place((*self.key, *key), members=[self.kinds.members[kind][:1]])
        return at.error(0, problem, Code.SHAPE)


def with_agent_dim(node: Any, ndim: int, key: Key) -> Any:
    """A group with `ndim` batch dims and then the agents', which a group given as a dict lacks."""
    if node.ndim == ndim + 1:
        return node
    if node.ndim == ndim and is_lazy(node):
        parts = (with_agent_dim(part, ndim - 1, key) for part in node.tensordicts)
        return BlockStack(*parts, stack_dim=node.stack_dim)
    counts = {leaf.shape[ndim : ndim + 1] for leaf in node.values(True, True)}
    if node.ndim != ndim or len(counts) != 1 or () in counts:
        raise SpecError(
            f"key {show_key(key)}: expected a group, which has one batch dim more than the data, "
            f"found {describe(node)}"
        )
    node = node.copy()
    node.batch_size = (*node.batch_size, *counts.pop())
    return node


def kinds_across(*nodes: TensorDictBase) -> Kinds:
    """The kinds of agents that are alike in each of these groups."""
    found = list(dict.fromkeys(map(_kinds, nodes)))
    if len(found) == 1:
        return found[0]
    return sorted_by(zip(*(kinds.numbers for kinds in found)))


def _kinds(node: Any) -> Kinds:
    if _is_in_slices(node):
        return _kinds(node.tensordicts[0])
    return kinds_in(node) if is_lazy(node) else sorted_by([0] * node.batch_size[-1])


def _is_in_slices(node: Any) -> bool:
    """Whether it is a lazy stack of steps or of envs, as dynamic specs need."""
    return is_lazy(node) and bool(node.stack_dim < node.ndim - 1)
