"""The view with one dense tensordict per kind."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDict, TensorDictBase

from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import describe, entries_of, is_node
from marlspec.specs.errors import SpecError, show_some
from marlspec.views.entries import Entries, Frame
from marlspec.views.team import Team, fault, require_batch


class ByKind:
    """A team's data as one dense entry per kind, without padding.

    The entries are `"kind_0"`, `"kind_1"`, ... in the order of `stack.kinds`. Data may have any
    leading dims and any subset of the keys. A key that the spec lacks is carried along for each
    kind whose members all hold it in one shape and dtype.

    Args:
        stack: A stack of composites. A dense composite is one kind along its last dim.

    Attributes:
        spec: The spec of the dense form.

    Raises:
        SpecError: If the spec has a dynamic dim, or a stack of unlike members inside a member.

    >>> import torch
    >>> from marlspec import UnboundedContinuousTensorSpec as Real
    >>> scout, tank = CompositeSpec(observation=Real(3)), CompositeSpec(observation=Real(5))
    >>> team = torch.stack([scout, tank, scout])
    >>> ByKind(team)(team.rand((10,)))["kind_0", "observation"].shape
    torch.Size([10, 2, 3])
    """

    def __init__(self, stack: TensorSpec) -> None:
        self._team = team = Team(stack)
        self._kinds = {f"kind_{i}": kind for i, kind in enumerate(team.kinds)}
        self._shape = team.shape[: team.dim]
        entries = {name: kind.spec.clone() for name, kind in self._kinds.items()}
        self.spec = CompositeSpec(entries, shape=self._shape, device=team.device)

    def __call__(self, data: TensorDictBase) -> TensorDict:
        """The dense form of `data`, with which it may share memory."""
        entries, frame = self._team.read(data)
        dense = {}
        for name, kind in self._kinds.items():
            blocks = {
                key: block
                for key, value in entries.leaves.items()
                if (block := kind.block(key, value, frame.lead)) is not None
            }
            dense[name] = kind.form.build(blocks, frame, entries.nodes)
        return frame.holding(dense, self._shape)

    def inverse(self, dense: TensorDictBase | Mapping[str, Any]) -> TensorDictBase:
        """The team's data from a tensordict or a dict of kinds: lazy unless there is one kind.

        The members of a kind that `dense` lacks get no entries.
        """
        if entries_of(dense) is None:
            raise SpecError(f"expected a tensordict or a dict of kinds, found {describe(dense)}")
        parts = {name: dense[name] for name in dense.keys()}
        for name in parts.keys() - self._kinds.keys():
            raise fault((str(name),), f"expected only the kinds {show_some(list(self._kinds))}")
        read = {name: Entries(parts.get(name, {})) for name in self._kinds}
        frame = self._frame(dense, parts, read)
        for name, kind in self._kinds.items():
            for key, block in read[name].leaves.items():
                kind.check(key, block, frame.lead, (name,))
                require_batch((name, *key), block, (*frame.lead, *kind.spec.shape))
        tables = [entries.leaves for entries in read.values()]
        data: TensorDictBase = self._team.join(tables, frame, [e.nodes for e in read.values()])
        return data

    def _frame(self, dense: Any, parts: dict[str, Any], read: dict[str, Entries]) -> Frame:
        for name, part in parts.items():
            if read[name].leaves:
                return Frame.of(part, self._kinds[name].form.lead_of(part, read[name].leaves))
        batch = tuple(dense.batch_size) if is_node(dense) else ()
        return Frame.of(dense, batch[: len(batch) - len(self._shape)])
