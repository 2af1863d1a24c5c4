"""Keeping the flags of a step's result as they are until the next step has read them."""

from collections.abc import Collection
from typing import Any

from marlspec.data.blocks import stacked
from marlspec.data.layout import Layout
from marlspec.envs.base import EnvBase
from marlspec.envs.buffered import BufferEnv
from marlspec.envs.transforms.writer import Writer
from marlspec.specs.leaves.base import Leaf


class FlagGuard:
    """Copies the columns `flags` of a result, if the env that gave it may write into them again.

    A custom env may. One that works on a buffer hands out copies.
    """

    def __init__(self, env: EnvBase, layout: Layout[Leaf], flags: Collection[int]) -> None:
        self._layout, self._flags = layout, () if isinstance(env, BufferEnv) else flags
        self._writer = Writer(layout, self._flags)

    def __call__(self, data: Any) -> Any:
        if not self._flags:
            return data
        found = self._layout.split(data, wanted=self._flags).items()
        copies = {i: flags.clone() for i, values in found if (flags := stacked(values)) is not None}
        return self._writer.write(data, copies)
