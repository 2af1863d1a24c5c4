"""Checking actions in torch, a kind at a time, before VMAS sees any of them."""

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.adapters.vmas.specs import TeamColumn
from marlspec.data.block_stack import members_of
from marlspec.data.blocks import Values, stacked
from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, SpecError, show_dtype
from marlspec.data.values import MISSING, describe, is_lazy, is_plain
from marlspec.envs.edits import Edits
from marlspec.envs.schema import Schema
from marlspec.specs.leaves.interface import choices_of, interval_of


class Actions:
    """Takes the agents' actions out of a tensordict. A block here is `(agents, envs, ...)`.

    Args:
        served: The unbatched schema of the raw env.
        columns: Its columns that lie in groups.
        num_envs: The batch size.
        clamps: Whether VMAS clamps float actions. If not, it refuses those outside its bounds.
        edits: A user's changes to the specs, if there are any.
    """

    def __init__(
        self,
        served: Schema,
        columns: Mapping[int, TeamColumn],
        num_envs: int,
        clamps: bool,
        edits: Edits | None,
    ) -> None:
        self._served, self._lead, self._clamps = served, (num_envs,), clamps
        self._columns = {i: columns[i] for i in served.actions}
        self._limits: dict[int, list[Tensor]] = {}
        for i, column in self._columns.items():
            interval = interval_of(column.leaf)  # type: ignore[arg-type]
            self._limits[i] = [end.to(column.leaf.device) for end in (interval.low, interval.high)]
        if edits is not None:
            self._narrow(edits)

    def read(self, data: TensorDictBase, masks: Mapping[int, Values]) -> dict[object, Tensor]:
        """Each agent's actions by its name, as `(envs, n)`. `masks` are the env's latest."""
        found = self._served.layout.split(data, self._lead, self._columns)
        actions: dict[object, Tensor] = {}
        for i, column in self._columns.items():
            block, leaf = self._block(column, found.get(i), data), column.leaf
            is_usual = block.dtype is leaf.dtype and block.device == leaf.device
            if not (is_usual and torch.equal(block.clamp(*self._limits[i]), block)):
                block = block.to(leaf.device)
                self._check_range(column, block, *self._limits[i])
                block = block.to(leaf.dtype)
            if i in self._served.mask_of:
                _check_mask(column, block, self._block(column, masks[self._served.mask_of[i]]))
            rows = (block if block.ndim > 2 else block.unsqueeze(-1)).unbind()
            actions.update(zip((seat.name for seat in column.seats), rows))
        return actions

    def _narrow(self, edits: Edits) -> None:
        layout = self._served.layout
        buffers = edits.action_limits(Buffer(layout, self._lead), self._served.actions)
        ends = [layout.split(buffer.read(self._columns), self._lead) for buffer in buffers]
        for i, column in self._columns.items():
            low, high = (self._block(column, end[i]) for end in ends)
            wider = (low < self._limits[i][0]) | (high > self._limits[i][1])
            if wider.any() and not self._clamps:
                problem = (
                    "the env can't serve its edited specs, as VMAS refuses actions outside its "
                    "own bounds: pass clamp_actions=True, or use RescaleActions"
                )
                raise column.finding(int(wider.nonzero()[0, 0]), problem, Code.VALUE).error()
            self._limits[i] = [low, high]

    def _block(
        self, column: TeamColumn, given: Values | None, data: TensorDictBase | None = None
    ) -> Tensor:
        """A column's values, agents first. Those that come from a user's `data` are checked."""
        count, own = len(column.seats), (*self._lead, *column.leaf.shape)
        block = None if given is None else stacked(given)
        if block is not None and column.is_dense:
            block = block[0].transpose(0, 1) if block.ndim > 2 else None
        if data is None or (block is not None and block.shape == (count, *own) and _real(block)):
            assert block is not None
            return block
        each = [MISSING] * count if given is None else members_of(given)
        if column.is_dense and is_lazy(group := data.get(column.key[0], None)):
            # A primer can make the data of a dense group lazy.
            each = [agent.get(column.key[1:], MISSING) for agent in group.unbind(1)]
        elif column.is_dense:
            own = (*self._lead, count, *column.leaf.shape)
        for row, value in enumerate(each):
            if value is MISSING:
                problem, code = "expected an action, found it missing", Code.MISSING
            elif not is_plain(value):
                problem, code = f"expected a tensor, found {describe(value)}", Code.TYPE
            elif not _real(value):
                problem, code = (
                    f"expected real numbers, found {show_dtype(value.dtype)}",
                    Code.DTYPE,
                )
            elif value.shape != own:
                problem = f"expected shape {own} with the batch dims, found {tuple(value.shape)}"
                code = Code.SHAPE
            else:
                continue
            raise column.finding(row, problem, code).error()
        return torch.stack([value.to(column.leaf.device) for value in each])

    def _check_range(self, column: TeamColumn, block: Tensor, low: Tensor, high: Tensor) -> None:
        assert column.leaf.dtype is not None
        is_float, values = column.leaf.dtype.is_floating_point, block.detach()
        # A float is judged as VMAS will get it; an integer before a cast can change it.
        values = values.to(column.leaf.dtype) if is_float else values
        is_free = is_float and self._clamps
        fine = ~values.isnan() if is_free else (values >= low) & (values <= high)
        if values.is_floating_point() and not is_float:
            fine &= values == values.floor()
        if fine.all():
            return
        at = tuple((~fine).nonzero()[0].tolist())
        least, most = (end.expand(values.shape)[at].item() for end in (low, high))
        if is_float and values[at].isnan():
            raise _refusal(column, values, at, "a number", Code.NAN)
        if is_float:
            expected, way_out = f"a value in [{least:g}, {most:g}]", " (or pass clamp_actions=True)"
            raise _refusal(column, values, at, expected, Code.VALUE, way_out)
        raise _refusal(column, values, at, f"an integer in [{least}, {most}]", Code.VALUE)


def _real(value: Tensor) -> bool:
    return not value.is_complex()


def _check_mask(column: TeamColumn, block: Tensor, mask: Tensor) -> None:
    """A choice with nothing legal isn't held to its mask."""
    table = choices_of(column.leaf).table(mask, False)
    allowed = table.gather(-1, block.reshape(*table.shape[:-1], 1)).squeeze(-1)
    illegal = (~allowed & table.any(-1)).reshape(block.shape)
    if illegal.any():
        at = tuple(illegal.nonzero()[0].tolist())
        raise _refusal(column, block, at, "an action that its action_mask allows", Code.MASK)


def _refusal(
    column: TeamColumn,
    block: Tensor,
    at: tuple[int, ...],
    expected: str,
    code: Code,
    way_out: str = "",
) -> SpecError:
    row, env, *inner = at
    problem = f"expected {expected}, found {block[at].item()}{f' at {inner}' if inner else ''}"
    return column.finding(row, problem + way_out, code).error(f"env {env}, ")
