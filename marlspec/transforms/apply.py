"""The transform that puts leaves through a function."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from marlspec.data.errors import Key, show_dtype
from marlspec.data.ragged import Dims, Ragged, dims_of, dynamic_dims, items_of, with_items
from marlspec.data.steps import Step
from marlspec.data.values import describe, widened
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.ranges import UnboundedContinuousTensorSpec, UnboundedDiscreteTensorSpec
from marlspec.specs.mapping import NestedKey
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.leafwise import Leafwise, Rows, Tensors, item_shape, legal_zeros


class Apply(Leafwise):
    """Puts every leaf under `key` through a function: a cast, a scale, a resize or a clip.

    The new spec is unbounded, with the shape and dtype of the result. An unobserved agent's
    observations stay zero, and an absent one's reward is zero.

    For a leaf with a dynamic dim, the rows are the items of all lists, as in `Ragged.values`.

    Args:
        fn: From one kind's leaf as `(rows, *shape)` to `(rows, *new_shape)`, row by row. It is
            tried on a few rows when the transform is attached.
        key: An observation or a reward, in every group and at the root.

    Raises:
        SpecError: When attached, if there is no such key, if a leaf under it isn't a tensor, or
            if `fn` fails or doesn't give a row for each row.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> env = TransformedEnv(from_pettingzoo("mpe2.simple_v3"), Apply(lambda x: x[:, :2].half()))
    >>> env.observation_spec["agents", "observation"]
    UnboundedContinuousTensorSpec(shape=(1, 2), dtype=float16)
    """

    def __init__(self, fn: Callable[[Tensor], Tensor], key: NestedKey = "observation") -> None:
        if not callable(fn):
            raise TypeError(f"expected a function, found {describe(fn)}")
        super().__init__(key)
        self.fn = fn
        self._forms: dict[tuple[Key, torch.Size, torch.dtype | None], Tensor] = {}
        """For a key, and a row's shape and dtype: a row of the result."""

    def _leaf_spec(self, key: Key, leaf: Leaf, ndim: int) -> Leaf:
        shape = item_shape(leaf.shape[ndim:])
        row = legal_zeros(leaf).reshape(leaf.shape[:ndim].numel(), *shape)[:1]
        results = []
        # Two sizes, so that neither passes for a dim of the leaf.
        for count in (2, 3):
            rows = row.expand(count, *shape).clone()
            try:
                result = self.fn(rows)
            except Exception as error:
                raise self._refusal(key, f"for {describe(rows)}, fn raised {error!r}") from error
            if not isinstance(result, Tensor) or result.shape[:1] != (count,):
                expected = f"for {describe(rows)}, expected fn to give a tensor of {count} rows"
                raise self._refusal(key, f"{expected}, found {describe(result)}")
            results.append(result[0].detach())
        self._require_like(key, results[0], result)
        self._forms[key, shape, leaf.dtype] = results[0]
        is_float = result.is_floating_point()
        cls = UnboundedContinuousTensorSpec if is_float else UnboundedDiscreteTensorSpec
        new_shape = list(result.shape[1:])
        for dim in _dims_after(dynamic_dims(leaf.shape[ndim:]), rows, result):
            new_shape.insert(dim, -1)
        return cls((*leaf.shape[:ndim], *new_shape), leaf.device, result.dtype)

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        columns = (i for own in self._parts.values() for i in own)
        self._stand_ins = {i: legal_zeros(self._before.columns[i].leaf) for i in columns}

    def _changed(self, step: Step, parts: list[Rows], restarted: Tensor | None) -> Tensors:
        return {i: self._applied(rows, i) for rows in parts for i in rows.columns}

    def _applied(self, rows: Rows, column: int) -> Tensor:
        kind, values, real = rows.part.kind, rows.columns[column], rows.real
        key, leaf, _ = self._before.columns[column]
        count, shape = math.prod(kind.rows), self._row_shape(kind, column)
        row = self._forms[key, shape, leaf.dtype]
        if isinstance(values, Ragged):
            return self._on_items(key, values, row)
        # `fn` gets a copy, with values of the spec in the rows that don't count.
        if real is None:
            values = values.clone()
        else:
            values = values.where(widened(real, values), self._stand_ins[column])
        result = self.fn(values.reshape(count, *shape))
        self._require_like(key, row, result, count)
        result = result.reshape(*kind.rows, *result.shape[1:])
        if real is None:
            return result.clone(memory_format=torch.contiguous_format)  # `fn` may reuse it.
        return result.where(widened(real, result), result.new_zeros(()))

    def _on_items(self, key: Key, lists: Ragged, row: Tensor) -> Ragged:
        items = items_of(lists)
        # Many functions fail on no rows, as `x.reshape(len(x), -1)` does.
        result = self.fn(items.clone()) if len(items) else row.new_empty(0, *row.shape)
        self._require_like(key, row, result, len(items))
        result = result.clone(memory_format=torch.contiguous_format)
        return with_items(lists, result, _dims_after(dims_of(lists), items, result))

    def _require_like(self, key: Key, row: Tensor, result: Tensor, count: int = 3) -> None:
        shape = (count, *row.shape)
        if not isinstance(result, Tensor) or (result.shape, result.dtype) != (shape, row.dtype):
            expected = f"expected fn to give shape {shape} and dtype {show_dtype(row.dtype)}"
            dtype = f" and dtype {show_dtype(result.dtype)}" if isinstance(result, Tensor) else ""
            raise self._refusal(key, f"{expected}, as at first, found {describe(result)}{dtype}")

    def __repr__(self) -> str:
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return f"{type(self).__name__}({name}, key={self.key!r})"


def _dims_after(dims: Dims, items: Tensor, result: Tensor) -> Dims:
    """Dynamic dims keep their places, or come first if the items have changed their rank."""
    return dims if result.ndim == items.ndim else tuple(range(len(dims)))
