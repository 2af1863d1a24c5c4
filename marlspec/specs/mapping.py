"""The mapping API that a composite and a stack of composites share."""

from abc import abstractmethod
from collections.abc import Iterator, KeysView, Mapping, MutableSet, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from marlspec.data import shapes
from marlspec.data.errors import Key, Place, SpecError, show_key, show_some
from marlspec.data.teams import entries_of
from marlspec.data.values import MISSING
from marlspec.specs.audit import FormAudit
from marlspec.specs.base import TensorSpec
from marlspec.specs.cache import note_change

if TYPE_CHECKING:
    from marlspec.specs.composite import CompositeSpec

NestedKey = str | tuple[Any, ...]


def is_key(key: Any) -> bool:
    return isinstance(key, str) or (isinstance(key, tuple) and bool(key) and all(map(is_key, key)))


def as_key(key: Any) -> Key:
    """A string or a nested tuple of strings, as a flat tuple."""
    if isinstance(key, str):
        return (str(key),)
    if not is_key(key):
        raise KeyError(f"expected a string or a tuple of strings as a key, found {key!r}")
    return tuple(name for part in key for name in as_key(part))


def short_key(key: Key) -> NestedKey:
    """A key as tensordict lists it: a string at the root, else a tuple."""
    return key[0] if len(key) == 1 else key


class _Keys(KeysView[Any]):
    """Keys among which `("a",)` is found as `"a"` is."""

    _mapping: dict[NestedKey, None]

    def __contains__(self, key: object) -> bool:
        return is_key(key) and short_key(as_key(key)) in self._mapping

    def __repr__(self) -> str:
        return repr(self._mapping.keys())


class SpecMapping(TensorSpec):
    """A spec with named entries."""

    _leaves_only = False
    _locked = False

    @property
    def dtype(self) -> None:
        return None

    def type_check(self, x: Any, key: Any = None) -> None:
        if key is None or entries_of(x) is not None:
            TensorSpec.type_check(self if key is None else self.select(key), x)
            return
        entry, audit = self[key], FormAudit()
        entry._audit([x], Place(as_key(key), entry._lead(x) or ()), audit)
        audit.raise_any()

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> KeysView[Any]:
        """The keys, in order. A stack lists those that all of its members have."""
        found = _shared_keys(self._parts(), (), include_nested, leaves_only)
        return _Keys(dict.fromkeys(map(short_key, found)))

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        """The entry for each of `keys`."""
        return [self[key] for key in self.keys(include_nested, leaves_only)]

    def items(
        self, include_nested: bool = False, leaves_only: bool = False
    ) -> list[tuple[Any, Any]]:
        """Each of `keys` with its entry."""
        return [(key, self[key]) for key in self.keys(include_nested, leaves_only)]

    def get(self, key: NestedKey, default: Any = None) -> Any:
        """The entry, or `default` if it is missing, or missing from a member of a stack."""
        return self[key] if as_key(key) in self else default

    def set(self, key: NestedKey, spec: TensorSpec | Mapping[Any, Any]) -> Self:
        """Adds or replaces an entry, whose shape must start with this spec's.

        Nested composites are made as needed. A stack splits the entry among its members. On an
        error nothing is changed.
        """
        with self._transaction():
            self._set(as_key(key), spec, ())
        return self

    def update(self, other: "SpecMapping | Mapping[Any, Any]") -> Self:
        """Adds copies of the entries of `other`, merging nested ones.

        A nested dense composite that is merged with a stack becomes a stack. On an error nothing
        is changed.
        """
        with self._transaction():
            self._update(other, ())
        return self

    def setdefault(self, key: NestedKey, spec: TensorSpec | Mapping[Any, Any]) -> Any:
        """The entry, which is first set to `spec` if it is missing.

        Raises:
            KeyError: If only some members of a stack have the key.
        """
        if not any(self._holders(as_key(key))):
            self.set(key, spec)
        return self[key]

    def pop(self, key: NestedKey, default: Any = MISSING) -> Any:
        """Removes an entry and returns it; or returns `default`, if given, for a missing key.

        Raises:
            KeyError: If the key is missing and there is no default. Also, default or not, if only
                some members of a stack have it: `del` removes such a key.

        >>> from marlspec import CompositeSpec, DiscreteTensorSpec
        >>> spec = CompositeSpec(gear=DiscreteTensorSpec(3))
        >>> spec.pop("gear").n, spec.pop("gear", None)
        (3, None)
        """
        if default is not MISSING and not any(self._holders(as_key(key))):
            return default
        entry = self._entry(as_key(key))
        del self[key]
        # A stack's nested entry was only lent by the members, who no longer hold it.
        return entry._fork() if getattr(entry, "_borrowed", False) else entry

    def popitem(self) -> tuple[str, Any]:
        """Removes the last of `keys`, and returns it with its entry."""
        names = list(self.keys())
        if not names:
            raise KeyError("expected a key to pop, found none")
        return names[-1], self.pop(names[-1])

    def clear(self) -> None:
        """Removes all entries, exclusive ones too."""
        self._require_unlocked()
        with self._transaction():
            for name in {name for part in self._parts() for name in part._entries}:
                self._delete((name,))

    def select(self, *keys: NestedKey, strict: bool = True) -> Self:
        """A copy with only these keys. Members of a stack keep those that they have.

        If `strict`, a key that nobody has is a `KeyError`.
        """
        paths = [as_key(key) for key in keys]
        for path in paths:
            if strict and not any(self._holders(path)):
                raise self._unknown(path)
        return self._selected(paths)

    def exclude(self, *keys: NestedKey) -> Self:
        """A copy without these keys."""
        return self._without([as_key(key) for key in keys])

    def empty(self) -> Self:
        """A copy without entries."""
        return self._selected([])

    def is_empty(self) -> bool:
        """Whether there are no entries, in any member."""
        return not any(part._entries for part in self._parts())

    @property
    def locked(self) -> bool:
        """Whether changes are refused."""
        return self._locked

    def lock_(self, recurse: bool = False) -> Self:
        """Refuses changes through this spec; with `recurse`, through nested composites too."""
        return self._set_lock(True, recurse)

    def unlock_(self, recurse: bool = False) -> Self:
        """Undoes `lock_`."""
        return self._set_lock(False, recurse)

    def __getitem__(self, key: Any) -> Any:
        return self._entry(as_key(key)) if is_key(key) else super().__getitem__(key)

    def __setitem__(self, key: NestedKey, spec: TensorSpec | Mapping[Any, Any]) -> None:
        self.set(key, spec)

    def __delitem__(self, key: NestedKey) -> None:
        path = as_key(key)
        if not any(self._holders(path)):
            raise self._unknown(path)
        with self._transaction():
            self._delete(path)

    def __contains__(self, key: object) -> bool:
        return is_key(key) and all(self._holders(as_key(key)))

    def __len__(self) -> int:
        return super().__len__() if self.shape else 0

    # Shared steps

    def _holders(self, path: Key) -> Iterator[bool]:
        """For each kind of dense composite on the way, whether it has the key."""
        for part in self._parts():
            entry = part._entries.get(path[0])
            if len(path) > 1 and isinstance(entry, SpecMapping):
                yield from entry._holders(path[1:])
            else:
                yield entry is not None and len(path) == 1

    def _as_stack(self, dim: int) -> Any:
        """A new lazy stack whose members are the positions of a dim."""
        from marlspec.specs.composite_stack import LazyStackedCompositeSpec

        dim = shapes.as_dim(dim, self.ndim)
        if self._fixed_size(dim) == 0:
            raise SpecError("expected at least one spec to stack, found none")
        alike = self._alike_along(dim)
        models = [self._take(dim, kind[0]) for kind in alike.members]
        return LazyStackedCompositeSpec._of(models, alike, dim)

    def _unknown(self, path: Key) -> KeyError:
        known = list(self.keys(include_nested=len(path) > 1))
        return KeyError(f"no key {show_key(path)}; the keys are: {show_some(known, 20) or 'none'}")

    def _require_unlocked(self) -> None:
        if self._locked:
            raise RuntimeError("can't change a locked spec: change a clone(), or call unlock_()")

    def _set_lock(self, locked: bool, recurse: bool) -> Self:
        for node in self._nodes() if recurse else self._own_nodes():
            node._locked = locked
        return self

    def _own_nodes(self) -> Iterator["SpecMapping"]:
        """This spec and, for a stack, what it holds."""
        yield self

    def _unshared(self, seen: MutableSet[int]) -> Self:
        """This spec, or a copy if it was `seen`, such that no composite comes twice."""
        if id(self) in seen:
            return self._replica()
        seen.add(id(self))
        self._unshare(seen)
        return self

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Puts everything inside this spec back as it was if the body fails."""
        saved = [(node, node._state()) for node in self._nodes()]
        try:
            yield
        except BaseException:
            for node, state in saved:
                node.__dict__.update(state)
            raise
        finally:
            note_change()

    # What a composite and a stack each define. `above` is the key of `self`, for messages.
    # None of these calls `note_change`, so that building a new spec outdates no cache.

    @abstractmethod
    def _parts(self) -> Sequence["CompositeSpec"]:
        """One dense composite for each kind that this spec is made of."""

    @abstractmethod
    def _nodes(self) -> Iterator["SpecMapping"]:
        """Every composite and stack of composites inside, and this one."""

    @abstractmethod
    def _state(self) -> dict[str, Any]:
        """Copies of the attributes that a change may touch."""

    @abstractmethod
    def _unshare(self, seen: MutableSet[int]) -> None:
        """Calls `_unshared` on each composite that this one holds directly."""

    @abstractmethod
    def _entry(self, path: Key) -> Any: ...

    @abstractmethod
    def _items_to_read(self) -> list[tuple[str, Any]]:
        """`items()` for a caller that changes none of them, so they may be copies."""

    @abstractmethod
    def _set(self, path: Key, spec: Any, above: Key) -> None: ...

    @abstractmethod
    def _update(self, other: Any, above: Key) -> None: ...

    @abstractmethod
    def _delete(self, path: Key) -> None:
        """Removes the entry wherever it is present."""

    @abstractmethod
    def _selected(self, paths: list[Key]) -> Self: ...

    @abstractmethod
    def _without(self, paths: list[Key]) -> Self: ...


def leaves_of(spec: TensorSpec, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each leaf of each kind with its key, exclusive ones too. A key can come several times."""
    if not isinstance(spec, SpecMapping):
        yield key, spec
        return
    for part in spec._parts():
        for name, entry in part._entries.items():
            yield from leaves_of(entry, (*key, name))


def _shared_keys(
    parts: Sequence["CompositeSpec"], above: Key, nested: bool, leaves_only: bool
) -> Iterator[Key]:
    for name in parts[0]._entries:
        entries = [part._entries.get(name) for part in parts]
        if any(entry is None for entry in entries):
            continue
        nodes = [entry for entry in entries if isinstance(entry, SpecMapping)]
        is_node = len(nodes) == len(entries)
        if not (is_node and leaves_only):
            yield (*above, name)
        if is_node and nested:
            inner = [part for node in nodes for part in node._parts()]
            yield from _shared_keys(inner, (*above, name), nested, leaves_only)
