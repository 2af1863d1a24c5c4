"""A group's lazy stack in pickles, in shared memory and in tensordict's own files."""

import json
from pathlib import Path
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict
from tensordict._reductions import _reduce_td
from torch import Tensor

from marlspec.data.group import Group
from marlspec.data.kinds import kinds_of

Plain: Any = LazyStackedTensorDict


class FileOperations(Plain):  # type: ignore[misc]
    """The part of `GroupStack` that leaves the process."""

    _members: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the plain class. A view would take its whole kind along, so it is copied."""
        plain: Any = self.as_plain()
        if not (self._is_shared or self._is_memmap):
            plain = plain._fast_apply(_compact, propagate_lock=True, filter_empty=False)
        return _reduce_td(plain)

    def _share_memory_(self) -> None:
        for tensordict in self._all_tensordicts():
            tensordict.share_memory_()
        self.lock_()

    def _memmap_(
        self, *, prefix: Any = None, inplace: bool = True, like: bool = False, **how: Any
    ) -> Any:
        """A copy on disk names the plain class, so that it loads without marlspec."""
        if prefix is not None and not (inplace or like):
            return self.as_plain()._memmap_(prefix=prefix, inplace=False, like=False, **how)
        group = self.group
        if prefix is not None:
            Path(prefix).mkdir(parents=True, exist_ok=True)
            about = {"_type": str(type(self)), "kinds": group.kinds.members, "dim": group.dim}
            Path(prefix, "meta.json").write_text(json.dumps(about))
        mapped = []
        for i, tensordict in enumerate(group.tensordicts):
            folder = prefix and str(Path(prefix, str(i)))
            mapped.append(tensordict._memmap_(prefix=folder, inplace=inplace, like=like, **how))
        if not inplace:
            return self.of(group.holding(mapped))
        self._members = None  # Those of before don't see the files.
        return self

    @classmethod
    def _load_memmap(cls, prefix: Any, metadata: Any, *, out: Any = None, **how: Any) -> Any:
        kinds = kinds_of(tuple(map(tuple, metadata["kinds"])))
        paths = (prefix / str(i) for i in range(len(kinds.members) + 1))
        shared, *parts = (TensorDict.load_memmap(path, **how) for path in paths)
        stack = cls.of(Group(kinds, metadata["dim"], shared, parts, [()] * len(parts)))
        return stack if out is None else out.update(stack)


def _compact(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return tensor
    if tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
