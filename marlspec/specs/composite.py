"""The spec of a tensordict."""

from collections.abc import Callable, Hashable, Iterator, Mapping, MutableSet, Sequence
from functools import reduce
from textwrap import indent
from typing import Any, Self

import torch

from marlspec.data import shapes
from marlspec.data.errors import Key, Place, SpecError, Violation, fault
from marlspec.data.kinds import Kinds, crossed, one_kind
from marlspec.data.layout import Node, Record
from marlspec.data.shapes import Shape, ShapeLike
from marlspec.data.teams import Values
from marlspec.specs import records
from marlspec.specs.audit import Audit
from marlspec.specs.base import Columns, Device, TensorSpec, as_device
from marlspec.specs.indexing import Selection
from marlspec.specs.mapping import SpecMapping, as_key


class CompositeSpec(SpecMapping):
    """An ordered mapping of specs, which describes a tensordict.

    Args:
        mapping: The entries. Keys are strings or tuples of them; a dict is a nested composite.
        shape: The batch size, which must lead the shape of each entry.
        device: If given, entries are moved there.
        **entries: More entries.

    >>> from marlspec import DiscreteTensorSpec
    >>> spec = CompositeSpec({("radio", "channel"): DiscreteTensorSpec(4)})
    >>> spec.zero()["radio", "channel"]
    tensor(0)
    """

    def __init__(
        self,
        mapping: "Mapping[Any, Any] | SpecMapping | None" = None,
        *,
        shape: ShapeLike | None = (),
        device: Device | None = None,
        **entries: TensorSpec | Mapping[Any, Any],
    ) -> None:
        self._entries: dict[str, Any] = {}
        self._shape = shapes.as_shape(() if shape is None else shape)
        self._device = None if device is None else as_device(device)
        self._fill({} if mapping is None else mapping, ())
        self._fill(entries, ())

    @property
    def shape(self) -> torch.Size:
        """The batch size. It can be set to any shape that leads each entry's."""
        return self._shape

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        self._require_unlocked()
        with self._transaction():
            self._shape = shapes.as_shape(shape)
            self._entries = {n: self._fitted(e, (n,)) for n, e in self._entries.items()}

    @property
    def device(self) -> torch.device | None:
        return self._device

    @property
    def is_dynamic(self) -> bool:
        entries = self._entries.values()
        return any(entry.is_dynamic for entry in entries) if entries else -1 in self._shape

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._entries)

    def __repr__(self) -> str:
        fields = [f"{name!r}: {entry!r}" for name, entry in self._entries.items()]
        if self._shape:
            fields.append(f"shape={tuple(self._shape)}")
        if self._device is not None:
            fields.append(f"device={self._device}")
        body = indent("".join(f"\n{field}," for field in fields), "    ")
        return f"CompositeSpec({body}\n)" if fields else "CompositeSpec()"

    # Entries

    def _parts(self) -> Sequence["CompositeSpec"]:
        return (self,)

    def _nodes(self) -> Iterator[SpecMapping]:
        yield self
        for entry in self._entries.values():
            if not entry._leaves_only:
                yield from entry._nodes()

    def _state(self) -> dict[str, Any]:
        return {"_entries": dict(self._entries), "_shape": self._shape}

    def _unshare(self, seen: MutableSet[int]) -> None:
        for name, entry in self._entries.items():
            if not entry._leaves_only:
                self._entries[name] = entry._unshared(seen)

    def _entry(self, path: Key) -> Any:
        entry: Any = self
        for depth, name in enumerate(path):
            if isinstance(entry, SpecMapping) and not isinstance(entry, CompositeSpec):
                return entry._entry(path[depth:])
            if not isinstance(entry, CompositeSpec) or name not in entry._entries:
                raise self._unknown(path)
            entry = entry._entries[name]
        return entry

    def _items_to_read(self) -> list[tuple[str, Any]]:
        return list(self._entries.items())

    def _fill(self, mapping: Any, above: Key) -> None:
        """Adds entries to a composite that is being built."""
        if not isinstance(mapping, Mapping | SpecMapping):
            raise TypeError(
                f"expected a mapping from keys to specs, found {type(mapping).__name__}"
            )
        if isinstance(mapping, SpecMapping):
            self._update(mapping, above)
            return
        for key, spec in mapping.items():
            name, *rest = as_key(key)
            if rest and name in self._entries:
                # The nested composite may be the caller's own, which must not gain the key.
                self._entries[name] = self._entries[name]._fork()
            self._set((name, *rest), spec, above)

    def _fitted(self, spec: Any, key: Key) -> Any:
        """`spec` as an entry of this composite: itself, unless its shape or device must change."""
        if not isinstance(spec, TensorSpec):
            if not isinstance(spec, Mapping):
                problem = f"expected a spec or a dict of specs, found {type(spec).__name__}"
                raise TypeError(str(Violation(key, (), problem)))
            nested = self._like({})
            nested._fill(spec, key)
            return nested
        shape = self._shape
        if spec.shape[: len(shape)] != shape:
            if not (isinstance(spec, CompositeSpec) and shape[: spec.ndim] == spec.shape):
                expected = f"expected a shape that starts with {tuple(shape)}"
                raise fault(key, f"{expected}, found {tuple(spec.shape)}")
            nested = spec._like({}, shape)
            nested._fill(spec._fork()._entries, key)
            spec = nested
        if self._device is not None and spec.device != self._device:
            return spec._to(self._device)
        return spec

    def _set(self, path: Key, spec: Any, above: Key) -> None:
        name, key = path[0], (*above, path[0])
        if len(path) == 1 or name not in self._entries:
            self._require_unlocked()
        if self._is_inside(spec):
            raise fault(key, "a composite can't hold itself")
        if len(path) == 1:
            self._entries[name] = self._fitted(spec, key)
            return
        nested = self._entries.get(name) or self._like({})
        if not isinstance(nested, SpecMapping):
            raise fault(key, f"expected a composite, found {nested!r}")
        nested._set(path[1:], spec, key)
        self._entries[name] = nested

    def _is_inside(self, other: Any) -> bool:
        if isinstance(other, TensorSpec):
            return isinstance(other, SpecMapping) and any(node is self for node in other._nodes())
        return isinstance(other, Mapping) and any(map(self._is_inside, other.values()))

    def _update(self, other: Any, above: Key) -> None:
        self._require_unlocked()
        if isinstance(other, SpecMapping):
            if len({frozenset(part._entries) for part in other._parts()}) > 1:
                raise SpecError("a dense composite can't take the exclusive keys of a stack")
        elif not isinstance(other, Mapping):
            raise TypeError(f"expected a composite or a dict, found {type(other).__name__}")
        items = other._items_to_read() if isinstance(other, SpecMapping) else list(other.items())
        for given, new in items:
            name, *rest = as_key(given)
            key, old = (*above, name), self._entries.get(name)
            new = {tuple(rest): new} if rest else new
            if isinstance(new, TensorSpec) and new._leaves_only:
                if isinstance(old, SpecMapping):
                    raise fault(key, "a leaf can't replace a composite")
                self._entries[name] = self._fitted(new, key)
            elif isinstance(old, SpecMapping):
                is_stack = isinstance(new, SpecMapping) and new._is_stack
                if is_stack and isinstance(old, CompositeSpec):
                    old = old._stacked_like(new, key)
                old._update(new, key)
                self._entries[name] = old
            else:
                self._entries[name] = self._fitted(new, key)._fork()

    def _delete(self, path: Key) -> None:
        if len(path) == 1:
            self._require_unlocked()
            self._entries.pop(path[0], None)
        elif isinstance(nested := self._entries.get(path[0]), SpecMapping):
            nested._delete(path[1:])

    def _selected(self, paths: list[Key]) -> Self:
        kept = {}
        for name, entry in self._entries.items():
            inner = [path[1:] for path in paths if path[0] == name]
            if () in inner:
                kept[name] = entry._fork()
            elif not entry._leaves_only and any(any(entry._holders(path)) for path in inner):
                kept[name] = entry._selected(inner)
        return self._like(kept)

    def _without(self, paths: list[Key]) -> Self:
        kept = {}
        for name, entry in self._entries.items():
            inner = [path[1:] for path in paths if path[0] == name]
            if () not in inner:
                kept[name] = entry if entry._leaves_only else entry._without(inner)
        return self._like(kept)

    # Copies and shapes

    def _like(self, entries: dict[str, Any], shape: Shape | None = None) -> Self:
        """A composite of entries that are known to fit."""
        spec = object.__new__(type(self))
        spec._entries, spec._device = entries, self._device
        spec._shape = self._shape if shape is None else torch.Size(shape)
        return spec

    def _each(self, change: Callable[[Any], Any], shape: Shape | None = None) -> Self:
        return self._like({name: change(entry) for name, entry in self._entries.items()}, shape)

    def _stacked_like(self, stack: Any, key: Key) -> Any:
        """This composite as a stack that can be merged with `stack`."""
        self._require_unlocked()
        return stack._holder()._fitted(self, key)._as_stack(stack.stack_dim)

    def _signature(self) -> Hashable:
        entries = frozenset([(name, entry._signature()) for name, entry in self._entries.items()])
        return self._shape, self._device, entries

    def _key_order(self) -> Hashable:
        return type(self), *[(name, entry._key_order()) for name, entry in self._entries.items()]

    def _fork(self) -> Self:
        return self._like({name: entry._fork() for name, entry in self._entries.items()})

    def _replica(self) -> Self:
        spec = self._like({name: entry._replica() for name, entry in self._entries.items()})
        spec._locked = self._locked
        return spec

    def _to(self, dest: torch.device | torch.dtype) -> Self:
        spec = self._each(lambda entry: entry._to(dest))
        if isinstance(dest, torch.device):
            spec._device = dest
        return spec

    def _expand(self, ndim: int, sizes: Shape) -> Self:
        shape = (*shapes.expanded(self._shape[:ndim], sizes), *self._shape[ndim:])
        return self._each(lambda entry: entry._expand(ndim, sizes), shape)

    def _regroup(self, start: int, stop: int, sizes: Shape) -> Self:
        shape = shapes.spliced(
            self._shape, start, stop, shapes.regrouped(self._shape[start:stop], sizes)
        )
        return self._each(lambda entry: entry._regroup(start, stop, sizes), shape)

    def _take(self, dim: int, selection: Selection) -> Self:
        kept = () if isinstance(selection, int) else (len(selection),)
        shape = shapes.spliced(self._shape, dim, dim + 1, kept)
        return self._each(lambda entry: entry._take(dim, selection), shape)

    def _alike_along(self, dim: int) -> Kinds:
        sortings = [entry._alike_along(dim) for entry in self._entries.values()]
        return reduce(crossed, sortings, one_kind(self._shape[dim]))

    # Values

    def _lead(self, x: Any) -> Shape | None:
        return records.lead(self, x)

    def _node(self, at: Place, columns: Columns) -> Node:
        if (stack := records.uneven_form(self)) is not None:
            return stack._node(at, columns)
        entries = {name: e._node(at.child(name), columns) for name, e in self._entries.items()}
        return Record(entries, at, self._shape, self._device)

    def _audit(self, values: Values, at: Place, audit: Audit) -> None:
        records.check(self, values, at, audit)

    def _project(self, values: Values, at: Place) -> Values:
        return records.project(self, values, at)

    def _encode(self, values: Values, at: Place) -> Values:
        return records.encode(self, values, at)

    def _to_numpy(self, values: Values, at: Place) -> list[Any]:
        return records.to_numpy(self, values, at)
