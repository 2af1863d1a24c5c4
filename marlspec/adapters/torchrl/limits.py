"""Passing on to the agents an episode's end that is set on TorchRL's side of the bridge.

TorchRL's limits set only the flags of its done spec. The agents' flags can't be among those, since
a death would then start a new trajectory.
"""

import sys
from traceback import walk_stack
from typing import Any, Self

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.blocks import stacked
from marlspec.data.layout import Found
from marlspec.data.overlay import merge
from marlspec.envs.flags import FLAGS
from marlspec.envs.schema import Schema


def agent_flags(schema: Schema) -> list[int]:
    """The columns of done flags that aren't the root's."""
    keys = {i: schema.columns[i].key for i in schema.dones}
    return [i for i, key in keys.items() if len(key) > 1 and key[-1] in FLAGS]


def is_truncated_from_outside(env: object) -> bool:
    """Whether the running step is for another's `rollout` with `set_truncated`.

    That of a collector or of an env around `env` marks its stacked data, and tells no env. So all
    there is to go by are the callers' arguments.
    """
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name == "rollout" and frame.f_locals.get("self") is not env:
            names = frame.f_locals
            if names.get("set_truncated") or getattr(names.get("self"), "set_truncated", 0) is True:
                return True
    return False


class Ends:
    """The flags of a step's result as the env gave them.

    Attributes:
        known: The root's `done`, as far as the agents have heard of it.
    """

    def __init__(self, schema: Schema, original: TensorDictBase) -> None:
        self._schema, self._original = schema, original
        self.known: Tensor = original.get("done")

    def watched(self) -> TensorDictBase:
        """A copy of the result, whose agents get any root flag that is set in it later."""
        data: Any = self._original.copy()
        if type(data) is TensorDict:
            data.__class__, data._ends = _Watched, self
        return data  # type: ignore[no-any-return]

    def pass_on(self, data: TensorDictBase) -> None:
        """Gives those who still play each root flag that `data` has gained."""
        gained = {
            name: flag.logical_and(self._original.get(name).logical_not())
            for name in FLAGS
            if (flag := data.get(name, None)) is not None
        }
        if not any(flag.any() for flag in gained.values()):
            return
        layout, flags = self._schema.layout, Found()
        before, now = layout.split(self._original), layout.split(data, wanted=self._schema.dones)
        for i in agent_flags(self._schema):
            *path, name = layout.columns[i].key
            beside = [layout.beside(i, (*path, other)) for other in (name, "done", "present")]
            own, done, present = (stacked(before[j]) if j in before else None for j in beside)
            if i in now and name in gained and own is not None and done is not None:
                cut = gained[name].reshape(1, *data.batch_size, *[1] * (own.ndim - 1 - data.ndim))
                cut = cut & done.logical_not()
                cut = cut if present is None else cut & present.reshape(done.shape)
                flags[i] = own.masked_fill(cut, True)
        merge(data, layout.join(flags))
        self.known = data.get("done", self.known).clone()


class _Watched(TensorDict):
    """TorchRL calls no method of an env after the transforms around it, so the data must notice."""

    _ends: Ends

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """tensordict makes copies and stacks in the class of the original. They are plain data."""
        return TensorDict(*args, **kwargs)

    def set(self, key: Any, item: Any, *args: Any, **kwargs: Any) -> Self:
        super().set(key, item, *args, **kwargs)
        if (key[0] if isinstance(key, tuple) and len(key) == 1 else key) in FLAGS:
            self._ends.pass_on(self)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return TensorDict, (dict(self.items()), self.batch_size, self.device)
