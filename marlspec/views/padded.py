"""The view with every key at its largest size."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from torch import Tensor

from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import MISSING, is_plain
from marlspec.specs.errors import Key, SpecError, show_dtype
from marlspec.specs.shapes import Shape, spliced
from marlspec.views.entries import Entries, Form, Frame, Table, shape_problem, stack_alike
from marlspec.views.padding import WAY_OUT, Padding
from marlspec.views.team import Team, fault, require_batch


class Padded:
    """A team's data as one dense tensordict, with every key at its largest size.

    Data may have any leading dims and any subset of the keys. A key that the spec lacks is carried
    along if all members hold it in one shape and dtype.

    Args:
        stack: A stack of composites. A dense composite is one kind along its last dim.
        value: What fills the end of each dim, and the keys that a member lacks. Bools are always
            padded with False. A key whose dtype can't hold `value` gets a wider one.

    Attributes:
        spec: The spec of the dense form, padding included.
        mask: For each key, True on real entries.
        action_mask: For each index or one-hot key but bool flags, which options each member has,
            in the form that `distribution` takes as its mask.

    Raises:
        SpecError: For a dynamic dim, or a key with two classes, ranks or dtypes.

    >>> from marlspec import DiscreteTensorSpec, UnboundedContinuousTensorSpec as Real
    >>> scout = CompositeSpec(observation=Real(1), action=DiscreteTensorSpec(3))
    >>> tank = CompositeSpec(observation=Real(2), action=DiscreteTensorSpec(2))
    >>> team = torch.stack([scout, tank])
    >>> view = Padded(team)
    >>> view(team.one())["observation"].tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    >>> view.action_mask["action"].tolist()
    [[True, True, True], [True, True, False]]
    """

    def __init__(self, stack: TensorSpec, value: float = 0) -> None:
        if not isinstance(value, int | float | np.number) or np.isnan(float(value)):
            raise SpecError(f"expected a number other than NaN to pad with, found {value!r}")
        self._team = team = Team(stack)
        keys = dict.fromkeys(key for kind in team.kinds for key in kind.form.leaves)
        self.spec = self._nested_composites(keys)
        self._paddings = {key: Padding(team, key, value) for key in keys}
        for key, padding in self._paddings.items():
            self.spec[key] = padding.spec
        self._form, frame = Form(self.spec), Frame((), device=team.device)
        self.mask = self._form.build({key: p.mask for key, p in self._paddings.items()}, frame)
        options = {key: padding.options() for key, padding in self._paddings.items()}
        # Options may run across batch dims, so these nest without the composites' own.
        per_agent = {
            key: mask
            for key, mask in options.items()
            if mask is not None and mask.shape[:-1][: len(team.shape)] == team.shape
        }
        self.action_mask = Form(self.spec.empty()).build(per_agent, frame)

    def __call__(self, data: TensorDictBase) -> TensorDict:
        """The dense form of `data`, with which it may share memory."""
        entries, frame = self._team.read(data)
        axis, table = len(frame.lead) + self._team.dim, {}
        for key, value in entries.leaves.items():
            if key in self._paddings:
                value = self._pad(key, value, frame.lead)
            elif isinstance(value, list):
                value = stack_alike(value, axis)
            if value is not None:
                table[key] = value
        return self._form.build(table, frame, entries.nodes)

    def inverse(self, dense: TensorDictBase | Mapping[Any, Any]) -> TensorDictBase:
        """The team's data without the padding: lazy unless there is one kind."""
        entries, team = Entries(dense), self._team
        frame = Frame.of(dense, self._form.lead_of(dense, entries.leaves))
        blocks: list[Table] = [{} for _ in team.kinds]
        for key, value in entries.leaves.items():
            padding = self._paddings.get(key)
            cropped = padding is not None and padding.dtype is not None
            if padding and cropped and (why := shape_problem(value, (*frame.lead, *padding.shape))):
                raise fault(key, why)
            require_batch(key, value, (*frame.lead, *team.shape))
            for kind, table in zip(team.kinds, blocks):
                leaf = kind.form.leaves.get(key)
                if padding and leaf is None:
                    continue
                if padding and leaf and cropped:
                    shape = (*frame.lead, *leaf.shape)
                    block = kind.seats.take(value, len(frame.lead) + team.dim, shape)
                    table[key] = block.to(leaf.dtype) if padding.widened else block
                else:
                    table[key] = kind.block(key, value, frame.lead)
        data: TensorDictBase = team.join(blocks, frame, [entries.nodes] * len(blocks))
        return data

    def _nested_composites(self, leaves: Mapping[Key, Any]) -> CompositeSpec:
        """The spec without leaves. A nested composite keeps the shape that its owners agree on."""
        team, dim = self._team, self._team.dim
        found: dict[Key, set[Shape]] = {}
        for kind in team.kinds:
            for key, shape in kind.form.shapes.items():
                if key in leaves:
                    problem = f"expected a leaf like other members, found a composite: {WAY_OUT}"
                    raise fault(key, problem, kind.seats.members[:1])
                found.setdefault(key, set()).add(spliced(shape, dim, dim + 1, (team.shape[dim],)))
        nodes: dict[Key, CompositeSpec] = {}
        for key, shapes in found.items():
            shape = shapes.pop() if len(shapes) == 1 else nodes[key[:-1]].shape
            nodes[key] = CompositeSpec(shape=shape, device=team.device)
            if key:
                nodes[key[:-1]][key[-1]] = nodes[key]
        return nodes[()]

    def _pad(self, key: Key, value: Any, lead: Shape) -> Any:
        padding, axis = self._paddings[key], len(lead) + self._team.dim
        shape = (*lead, *padding.shape)
        if padding.is_full and not isinstance(value, list) and value.shape == shape:
            return value
        if padding.is_full and isinstance(value, list):
            whole = stack_alike(value, axis)
            if whole is not None and whole.shape == shape:
                return whole
        blocks = [kind.block(key, value, lead) for kind, _ in padding.owners]
        if all(block is None for block in blocks):
            return None
        first = next(block for block in blocks if block is not None)
        for (kind, _), block in zip(padding.owners, blocks):
            if block is None:
                raise fault(key, str(shape_problem(MISSING, shape)), kind.seats.members[:1])
            if is_plain(block) and block.dtype is not first.dtype:
                expected, found = show_dtype(first.dtype), show_dtype(block.dtype)
                problem = f"expected dtype {expected} like other members, found {found}"
                raise fault(key, problem, kind.seats.members[:1])
        if not isinstance(first, Tensor):
            return _pad_objects(padding, blocks, axis, shape[axis])
        dtype = padding.dtype if padding.widened else first.dtype
        whole = torch.full(shape, padding.fill, dtype=dtype, device=first.device)
        for (kind, _), block in zip(padding.owners, blocks):
            kind.seats.put(whole, axis, block.to(dtype))
        return whole


def _pad_objects(padding: Padding, blocks: list[Any], axis: int, count: int) -> Any:
    """Non-tensor data for all members, with `None` for those that lack the key."""
    rows = {
        member: row
        for (kind, _), block in zip(padding.owners, blocks)
        for member, row in zip(kind.seats.members, block.unbind(axis))
    }
    shape = spliced(blocks[0].shape, axis, axis + 1)
    return stack_alike(
        [rows[i] if i in rows else NonTensorData(None, batch_size=shape) for i in range(count)],
        axis,
    )
