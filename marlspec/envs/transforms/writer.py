"""Writing a transform's results into the data of a step."""

from collections.abc import Collection, Mapping
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from marlspec.data.blocks import Block
from marlspec.data.errors import Key
from marlspec.data.layout import Layout
from marlspec.data.overlay import merge
from marlspec.specs.leaves.base import Leaf


class Writer:
    """`merge(data, layout.join(blocks))` for some columns, which builds no tensordict on the way.

    That would cost more than the work of most transforms.
    """

    def __init__(self, layout: Layout[Leaf], columns: Collection[int]) -> None:
        self._layout, self._forms = layout, dict(layout.stacks())
        self._places: dict[int, tuple[Key, int | None]] = {}
        """Each column's key, and the number of its kind if it is in a lazy group."""
        for i in columns:
            key, _, members = layout.columns[i]
            form = self._forms.get(key[:1])
            if not members[0]:
                self._places[i] = key, None
            elif form is not None and len(members[0]) == 1:
                self._places[i] = key, [kind[0] for kind in form.kinds.members].index(members[0][0])

    def write(self, data: Any, blocks: Mapping[int, Tensor]) -> Any:
        """Returns `data`, or a lazy form of it where the layout is lazy and it is not."""
        rest, groups = {}, {}
        for i, block in blocks.items():
            holder: Any = None
            if i in self._places and type(data) is TensorDict:
                key, kind = self._places[i]
                if kind is None:
                    holder = data.get(key[:-1], None) if key[1:] else data
                else:
                    if key[0] not in groups:
                        groups[key[0]] = self._blocks_of(data, key[0])
                    holder = groups[key[0]] and groups[key[0]][kind].find(key[1:-1])
            if type(holder) not in (TensorDict, Block):
                rest[i] = block
            else:
                holder.set(key[-1], block[0] if kind is None else block)
        return merge(data, self._layout.join(rest)) if rest else data

    def _blocks_of(self, data: TensorDict, name: str) -> Any:
        """A group's blocks, if they are those of the layout's kinds."""
        group, form = data.get(name, None), self._forms[name,]
        blocks = getattr(group, "blocks", None)
        return (
            blocks if blocks and (group.kinds, group.stack_dim) == (form.kinds, form.dim) else None
        )
