"""Codecs for the spaces that are made of named or numbered spaces."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from marlspec.adapters.spaces.codec import Codec, Masks, Misfit, Sampler, neutral_part, under
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import Code, show_some
from marlspec.specs.composite import CompositeSpec


@dataclass(frozen=True)
class FieldsCodec(Codec):
    """A composite with an entry for each of `names`, whose parts follow one another."""

    names: tuple[str, ...]
    fields: tuple[Codec, ...]

    @cached_property
    def spec(self) -> CompositeSpec:
        return CompositeSpec({name: field.spec for name, field in zip(self.names, self.fields)})

    @property
    def samplers(self) -> dict[int, Sampler]:
        return {
            span.start + position: sampler
            for field, span in zip(self.fields, self._spans)
            for position, sampler in field.samplers.items()
        }

    @cached_property
    def _spans(self) -> list[slice]:
        ends = accumulate((len(field.leaves) for field in self.fields), initial=0)
        return [slice(start, stop) for start, stop in pairwise(ends)]

    def _split_fields(self, split: Callable[[Codec, Any], list[Any]], values: Any) -> list[Any]:
        parts = []
        for name, field, value in zip(self.names, self.fields, values):
            try:
                parts += split(field, value)
            except Misfit as misfit:
                raise misfit.under(name) from None
        return parts

    def _join_fields(self, join: Callable[[Codec, Any], Any], parts: Sequence[Any]) -> list[Any]:
        values = []
        for name, field, span in zip(self.names, self.fields, self._spans):
            try:
                values.append(join(field, parts[span]))
            except Misfit as misfit:
                raise misfit.under(name) from None
        return values

    def _field_masks(self, masks: Any) -> Masks:
        return self._split_fields(lambda field, mask: field.mask_parts(mask), masks)


@dataclass(frozen=True)
class ProductCodec(FieldsCodec):
    """A space whose values, batches and masks all hold one item per field."""

    @abstractmethod
    def _unpack(self, value: Any) -> Sequence[Any]: ...

    @abstractmethod
    def _pack(self, items: list[Any]) -> Any: ...

    def split(self, value: Any) -> list[Any]:
        return self._split_fields(lambda field, item: field.split(item), self._unpack(value))

    def join(self, parts: Sequence[Any]) -> Any:
        return self._pack(self._join_fields(lambda field, own: field.join(own), parts))

    def split_batch(self, batch: Any) -> list[Any]:
        return self._split_fields(lambda field, item: field.split_batch(item), self._unpack(batch))

    def join_batch(self, parts: Sequence[Any]) -> Any:
        return self._pack(self._join_fields(lambda field, own: field.join_batch(own), parts))

    def _nested_masks(self, mask: Any) -> Masks:
        return self._field_masks(self._unpack(mask))

    def shared_mask_parts(self, mask: Any) -> Masks:
        try:
            return super().shared_mask_parts(mask)
        except Misfit:
            masks = self._unpack(mask)
        return self._split_fields(lambda field, own: field.shared_mask_parts(own), masks)


@dataclass(frozen=True)
class DictCodec(ProductCodec):
    """A `Dict`. Its own `keys` need not be strings; `key_types` tells 1 from `np.int64(1)`."""

    keys: tuple[Hashable, ...]
    key_types: tuple[type, ...]

    def _unpack(self, value: Any) -> Sequence[Any]:
        if not isinstance(value, Mapping):
            raise Misfit((), f"expected a dict, found {type(value).__name__}")
        for key, name in zip(self.keys, self.names):
            if key not in value:
                found = show_some(list(value)) or "none"
                raise Misfit((name,), f"expected this key, found the keys: {found}", Code.MISSING)
        if len(value) != len(self.keys):
            extra = next(key for key in value if key not in self.keys)
            declared = show_some(self.keys) or "none"
            raise Misfit(
                (str(extra),),
                f"found an undeclared key; the space has: {declared}",
                Code.UNDECLARED,
            )
        return [value[key] for key in self.keys]

    def split_columns(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        # Plain dicts of the right length that have every key need no look at each.
        count = len(values)
        are_dicts = list(map(type, values)).count(dict) == count
        if not (are_dicts and self.keys and sum(map(len, values)) == count * len(self.keys)):
            return super().split_columns(values)
        try:
            items: list[Sequence[Any]] = [list(map(get, values)) for get in self._getters]
        except KeyError:
            return super().split_columns(values)
        if self._is_flat:
            return items
        return self._split_fields(lambda field, own: field.split_columns(own), items)

    @cached_property
    def _is_flat(self) -> bool:
        return all(field.is_one_part for field in self.fields)

    @cached_property
    def _getters(self) -> list[Callable[[Any], Any]]:
        return list(map(itemgetter, self.keys))

    def _pack(self, items: list[Any]) -> Any:
        return dict(zip(self.keys, items))


@dataclass(frozen=True)
class TupleCodec(ProductCodec):
    """A `Tuple`."""

    def _unpack(self, value: Any) -> Sequence[Any]:
        return items_of(value, len(self.fields))

    def _pack(self, items: list[Any]) -> Any:
        return tuple(items)


@dataclass(frozen=True)
class OneOfCodec(FieldsCodec):
    """A `OneOf`. The first field is the index, and the rest are the branches."""

    def split(self, value: Any) -> list[Any]:
        index, chosen = items_of(value, 2)
        field = self._chosen(index)
        parts = [field - 1, *self._unchosen]
        with under(self.names[field]):
            parts[self._spans[field]] = self.fields[field].split(chosen)
        return parts

    def join(self, parts: Sequence[Any]) -> Any:
        field = self._chosen(parts[0])
        with under(self.names[field]):
            return np.int64(field - 1), self.fields[field].join(parts[self._spans[field]])

    def _nested_masks(self, mask: Any) -> Masks:
        return self._field_masks([None, *items_of(mask, len(self.fields) - 1)])

    def _chosen(self, index: Any) -> int:
        number, last = as_numbers(index), len(self.fields) - 2
        if number is None or number.ndim or number.item() not in range(last + 1):
            raise Misfit(
                ("index",), f"expected an integer in [0, {last}], found {index!r}", Code.VALUE
            )
        return int(number) + 1

    @cached_property
    def _unchosen(self) -> list[Any]:
        return [neutral_part(leaf) for _, leaf in self.leaves[1:]]


def items_of(value: Any, count: int) -> Sequence[Any]:
    """`value`, which must be a tuple, a list or an array of `count` items."""
    if not isinstance(value, tuple | list | np.ndarray) or getattr(value, "ndim", 1) == 0:
        raise Misfit((), f"expected a tuple of {count} items, found {type(value).__name__}")
    if len(value) != count:
        raise Misfit((), f"expected a tuple of {count} items, found {len(value)}", Code.SHAPE)
    return tuple(value)
