"""The lazy stack of composites: a team of unlike agents."""

from collections.abc import Callable, Iterator, Mapping, MutableSet, Sequence
from typing import Any, Self

from tensordict import is_non_tensor, is_tensor_collection

from marlspec.specs.base import Rows, TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import describe, entries_of, is_lazy, is_node, is_plain, lazy_stack
from marlspec.specs.errors import Key, SpecError, Violation, error_for, show_key, show_some
from marlspec.specs.mapping import Cached, SpecMapping, is_key
from marlspec.specs.stack import LazyStackedTensorSpec


class LazyStackedCompositeSpec(SpecMapping, LazyStackedTensorSpec):
    """Composites side by side along `dim`, without padding.

    The members share only their shape and device. A key may be exclusive to some of them, and may
    hold a different spec in each. Values are `LazyStackedTensorDict`s, and `stack[i]` is member
    `i` itself.

    >>> from marlspec import BoundedTensorSpec, DiscreteTensorSpec
    >>> scout = CompositeSpec(action=DiscreteTensorSpec(5), lidar=BoundedTensorSpec(0, 9, 16))
    >>> tank = CompositeSpec(action=BoundedTensorSpec(-1, 1, 2))
    >>> team = LazyStackedCompositeSpec(scout, tank, scout.clone())
    >>> team.kinds, list(team.keys()), team.is_in(team.rand())
    (((0, 2), (1,)), ['action'], True)
    """

    def __getitem__(self, key: Any) -> Any:
        if is_key(key):
            return super().__getitem__(key)
        return LazyStackedTensorSpec.__getitem__(self, key)

    def _traits(self, member: Any) -> dict[str, Any]:
        return {"shape": tuple(member.shape), "device": member.device}

    # Entries

    def _parts(self) -> Sequence[CompositeSpec]:
        return [part for model in self._models() for part in model._parts()]

    def _own_nodes(self) -> Iterator[SpecMapping]:
        yield self
        for member in self._members:
            yield from member._own_nodes()

    def _nodes(self) -> Iterator[SpecMapping]:
        yield self
        for member in self._members:
            yield from member._nodes()

    def _state(self) -> dict[str, Any]:
        return {"_members": list(self._members)}

    def _unshare(self, seen: MutableSet[int]) -> None:
        self._members = [member._unshared(seen) for member in self._members]

    def _entry(self, path: Key) -> Any:
        from marlspec.specs.stacking import stack_specs

        if not any(self._holders(path)):
            raise self._unknown(path)
        if path not in self:
            owners = [i for i, member in enumerate(self._members) if any(member._holders(path))]
            raise KeyError(
                f"key {show_key(path)} is exclusive to members {show_some(owners)}: "
                "index a member first, or call consolidate_spec to give it to all"
            )
        entries = [member._entry(path) for member in self._members]
        try:
            if entries[0]._leaves_only:
                return stack_specs(entries, self._dim)
            # Always lazy, so that a change to the result reaches the members.
            nested = LazyStackedCompositeSpec(*entries, dim=self._dim)
        except SpecError as error:
            raise SpecError(
                f"key {show_key(path)} can't be stacked ({error}): index a member first"
            ) from None
        nested._borrowed = True
        return nested

    def _holder(self) -> CompositeSpec:
        """An empty dense composite with this stack's shape."""
        return CompositeSpec(shape=self.shape)

    def _hand_out(self, spec: Any, key: Key, give: Callable[[Any, Any], None]) -> None:
        """Calls `give` with each member and its part of `spec`."""
        self._require_unlocked()
        parts = self._holder()._fitted(spec, key).unbind(self._dim)
        # One object in two positions can't take two different parts.
        nodes = [id(node) for node in self._nodes()]
        if len(set(nodes)) < len(nodes) and any(part != parts[0] for part in parts):
            if self._borrowed:
                raise SpecError(
                    "some members share one composite, so they can't differ: "
                    "set the entry on the whole stack, by its full key"
                )
            self._unshare(set())
        for i, (member, part) in enumerate(zip(self._members, parts)):
            try:
                give(member, part)
            except SpecError as error:
                if not error.violations:
                    raise
                found = [Violation(v.key, (i, *v.index), v.problem) for v in error.violations]
                raise error_for(found) from None
        self._cache = Cached()

    def _set(self, path: Key, spec: Any, above: Key) -> None:
        self._hand_out(spec, above + path, lambda member, part: member._set(path, part, above))

    def _update(self, other: Any, above: Key) -> None:
        if isinstance(other, TensorSpec) and other._leaves_only:
            raise TypeError(f"expected a composite or a dict, found {type(other).__name__}")
        self._hand_out(other, above, lambda member, part: member._update(part, above))

    def _delete(self, path: Key) -> None:
        self._require_unlocked()
        for member in self._members:
            member._delete(path)

    def _selected(self, paths: list[Key]) -> Self:
        return self._each(lambda member: member._selected(paths))

    def _without(self, paths: list[Key]) -> Self:
        return self._each(lambda member: member._without(paths))

    # Values

    def _split(self, value: Any, lead_ndim: int) -> Rows | str:
        count, axis = len(self._members), lead_ndim + self._dim
        parts: Rows | None = None
        if is_lazy(value) and value.stack_dim == axis:
            parts = value.tensordicts
        elif is_node(value) and value.batch_dims > axis:
            parts = _unbound(value, count, axis)
        elif isinstance(value, list | tuple):
            parts = value
        elif isinstance(value, dict) or (is_node(value) and not is_lazy(value)):
            parts = self._split_entries(value, count, axis)
        if parts is None or len(parts) != count:
            return f"expected {count} members along dim {axis}, found {describe(value)}"
        return parts

    def _split_entries(self, value: Any, count: int, axis: int) -> Rows | None:
        """Splits a dict, or a tensordict without the stack dim, as `td["a", "b"] = x` makes one."""
        parts: list[dict[str, Any]] = [{} for _ in range(count)]
        for name, entry in value.items():
            shares = _unbound(entry, count, axis)
            if shares is None and any(name in part._entries for part in self._parts()):
                return None
            for part, share in zip(parts, shares or ()):
                part[name] = share
        return parts

    def _join(self, parts: Rows, lead_ndim: int) -> Any:
        return lazy_stack(parts, lead_ndim + self._dim)

    def _split_raw(self, raw: Any) -> Rows | str:
        if isinstance(raw, dict) and self._dim == 0:
            count = len(self._members)
            parts = _transposed(raw, count)
            return parts or f"expected {count} members, or a dict with {count} items per key"
        return self._split(raw, len(self._lead(raw) or ()) if is_node(raw) else 0)

    def _join_raw(self, parts: Rows, lead_ndim: int) -> Any:
        return list(parts)


def _unbound(value: Any, count: int, axis: int) -> Rows | None:
    """Each member's share of a tensor or of nested entries, or `None` if a size is off."""
    if (is_plain(value) or is_tensor_collection(value)) and len(value.shape) > axis:
        return value.unbind(axis) if value.shape[axis] == count else None
    if is_non_tensor(value):
        return [value] * count
    if is_lazy(value) or (entries := entries_of(value)) is None:
        return None
    return _by_position({name: _unbound(e, count, axis) for name, e in entries.items()}, count)


def _transposed(raw: Any, count: int) -> list[Any] | None:
    """A dict of sequences as a sequence of dicts, or `None` if a length is off."""
    if not isinstance(raw, Mapping):
        sized = isinstance(raw, list | tuple) or getattr(raw, "ndim", 0) > 0
        return list(raw) if sized and len(raw) == count else None
    return _by_position({name: _transposed(value, count) for name, value in raw.items()}, count)


def _by_position(columns: dict[Any, Any], count: int) -> list[Any] | None:
    if any(column is None for column in columns.values()):
        return None
    return [{name: column[i] for name, column in columns.items()} for i in range(count)]
