"""The lazy stack of composites: a team of unlike agents."""

from collections.abc import Callable, Iterator, Mapping, MutableSet, Sequence
from dataclasses import replace
from typing import Any, Self

from marlspec.data.errors import Key, SpecError, error_for, show_key, show_some
from marlspec.data.stacks import Split, StackForm, by_position
from marlspec.data.values import is_node
from marlspec.specs.base import TensorSpec
from marlspec.specs.cache import Cached
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.mapping import SpecMapping, is_key, leaves_of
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

    def __init__(self, *specs: TensorSpec, dim: int = 0) -> None:
        devices = {spec.device for spec in specs if isinstance(spec, SpecMapping)}
        if None in devices and len(devices) == 2:
            (device,) = devices - {None}
            specs = tuple(_on(spec, device) for spec in specs)
        super().__init__(*specs, dim=dim)

    def __getitem__(self, key: Any) -> Any:
        if is_key(key):
            return super().__getitem__(key)
        return LazyStackedTensorSpec.__getitem__(self, key)

    def _traits(self, member: Any) -> dict[str, Any]:
        return {"shape": tuple(member.shape), "device": member.device}

    # Entries

    def _parts(self) -> Sequence[CompositeSpec]:
        return [
            part for representative in self._representatives() for part in representative._parts()
        ]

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
                found = [replace(v, index=(i, *v.index)) for v in error.violations]
                raise error_for(found) from None
        self._cache = Cached()

    def _set(self, path: Key, spec: Any, above: Key) -> None:
        if len(path) == 1:
            self._require_unlocked()
        self._hand_out(spec, above + path, lambda member, part: member._set(path, part, above))

    def _update(self, other: Any, above: Key) -> None:
        if isinstance(other, TensorSpec) and other._leaves_only:
            raise TypeError(f"expected a composite or a dict, found {type(other).__name__}")
        self._require_unlocked()
        self._hand_out(other, above, lambda member, part: member._update(part, above))

    def _delete(self, path: Key) -> None:
        if len(path) == 1:
            self._require_unlocked()
        for member in self._members:
            member._delete(path)

    def _selected(self, paths: list[Key]) -> Self:
        return self._each(lambda member: member._selected(paths))

    def _without(self, paths: list[Key]) -> Self:
        return self._each(lambda member: member._without(paths))

    # Values

    def _make_form(self) -> StackForm:
        names = frozenset(name for part in self._parts() for name in part._entries)
        return StackForm(self._plan().kinds, self._dim, "tensordicts", names)

    def _split_raw(self, raw: Any) -> Split:
        form, count = self._form(), len(self._members)
        if isinstance(raw, dict) and self._dim == 0:
            if (members := _transposed(raw, count)) is None:
                return f"expected {count} members, or a dict with {count} items per key"
            return form.kinds.by_kind(members)
        return form.split(raw, len(self._lead(raw) or ()) if is_node(raw) else 0)

    def _join_raw(self, members: list[Any], lead_ndim: int) -> Any:
        return members


def _on(spec: Any, device: Any) -> Any:
    """A composite that names no device, as one that names the device where its leaves are."""
    if isinstance(spec, SpecMapping) and spec.device is None:
        return spec._to(device) if all(x.device == device for _, x in leaves_of(spec)) else spec
    return spec


def _transposed(raw: Any, count: int) -> list[Any] | None:
    """A dict of sequences as a sequence of dicts, or `None` if a length is off."""
    if not isinstance(raw, Mapping):
        sized = isinstance(raw, list | tuple) or getattr(raw, "ndim", 0) > 0
        return list(raw) if sized and len(raw) == count else None
    return by_position({name: _transposed(value, count) for name, value in raw.items()}, count)
