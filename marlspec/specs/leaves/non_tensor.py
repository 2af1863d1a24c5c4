"""The leaf for values that aren't tensors."""

from typing import Any, NoReturn, Self

import numpy as np
import torch
from tensordict import NonTensorData, is_non_tensor
from torch import Tensor

from marlspec.data import shapes
from marlspec.data.errors import Code, Place
from marlspec.data.shapes import Shape, ShapeLike
from marlspec.data.teams import Values, members_of
from marlspec.data.values import payload, wrap_objects
from marlspec.specs.audit import Audit
from marlspec.specs.base import Device
from marlspec.specs.leaves.base import Leaf


class NonTensorSpec(Leaf):
    """Any Python object, held as tensordict's non-tensor data. Its samples hold `None`."""

    def __init__(
        self,
        shape: ShapeLike | None = (1,),
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(1 if shape is None else shape, device, torch.bool)
        self._dtype = None

    def _to(self, dest: torch.device | torch.dtype) -> Self:
        return super()._to(dest) if isinstance(dest, torch.device) else self

    def _full(self, at: Place, value: float) -> Values:
        count, *shape = self._block_shape(at)
        return [NonTensorData(None, batch_size=shape) for _ in range(count)]

    def _rand(self, at: Place, masks: Tensor | None, generator: torch.Generator | None) -> Values:
        return self._full(at, 0)

    def _lead(self, x: Any) -> Shape | None:
        return shapes.leading(x.batch_size, self.ndim) or None if is_non_tensor(x) else None

    def _audit(self, values: Values, at: Place, audit: Audit) -> None:
        if not self._overrides("is_in", at):
            return
        for i, value in enumerate(members_of(values)):
            if not self.is_in(payload(value)):
                problem = (
                    f"expected a value that {type(self).__name__}.is_in accepts, found another"
                )
                audit.add(at.violation(i, problem, Code.VALUE))

    def _project(self, values: Values, at: Place) -> Values:
        return values

    def _to_numpy(self, values: Values, at: Place) -> list[Any]:
        return list(map(payload, members_of(values)))

    def _encode(self, values: Values, at: Place) -> Values:
        return [self._wrap(raw, ()) for raw in members_of(values)]

    def _wrap(self, raw: Any, lead: Shape) -> Any:
        """Nested lists of the whole shape give an object per position; all else is one object."""
        if is_non_tensor(raw):
            return raw.clone()
        shape = (*lead, *shapes.concrete(self._shape))
        for ndim in range(len(shape), 0, -1):
            items = [raw]
            for size in shape[:ndim]:
                if not all(isinstance(item, list) and len(item) == size for item in items):
                    break
                items = [inner for item in items for inner in item]
            else:
                if len(items) > 1:
                    objects = np.fromiter(items, dtype=object, count=len(items))
                    objects = objects.reshape(shape[:ndim] + (1,) * (len(shape) - ndim))
                    return wrap_objects(np.broadcast_to(objects, shape))
        return NonTensorData(raw, batch_size=shape)

    def _no_tensor(self, *_: Any) -> NoReturn:
        raise TypeError("a NonTensorSpec holds no tensors")

    _sample = _nearest = _expected = _no_tensor  # type: ignore[assignment]
