"""The lazy stack of composites: a team of unlike agents."""

from collections.abc import Callable, Iterator, Mapping, MutableSet, Sequence
from dataclasses import replace
from typing import Any, Self

from marlspec.data.errors import Key, SpecError, error_for, show_key, show_some
from marlspec.data.kinds import crossed
from marlspec.data.stacks import SplitError, StackForm, by_position
from marlspec.data.teams import Values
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
        super().__init__(*_on_one_device(specs), dim=dim)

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
        for member in self._held:
            yield from member._own_nodes()

    def _nodes(self) -> Iterator[SpecMapping]:
        yield self
        for member in self._held:
            yield from member._nodes()

    def _state(self) -> dict[str, Any]:
        return {"_held": list(self._held), "_alike": self._alike}

    def _unshare(self, seen: MutableSet[int]) -> None:
        self._held = [member._unshared(seen) for member in self._held]

    def _replica(self) -> Self:
        held = [member._replica() for member in self._held]
        stack = self._of(held, self._alike, self._dim, self._plan())
        stack._locked = self._locked
        return stack

    def _entry(self, path: Key) -> Any:
        if not any(self._holders(path)):
            raise self._unknown(path)
        if path not in self:
            owners = [i for i in range(self._count) if any(self._model(i)._holders(path))]
            raise KeyError(
                f"key {show_key(path)} is exclusive to members {show_some(owners)}: "
                "index a member first, or call consolidate_spec to give it to all"
            )
        entry = self._copy_of(path)
        if entry._leaves_only:
            return entry
        # The members' own composites, so that a change to the result reaches them.
        nested = LazyStackedCompositeSpec(*[m._entry(path) for m in self._members()], dim=self._dim)
        nested._borrowed = True
        return nested

    def _items_to_read(self) -> list[tuple[str, Any]]:
        return [(name, self._copy_of((name,))) for name in self.keys()]

    def _copy_of(self, path: Key) -> Any:
        """An entry that all members have, stacked. Only equal leaves become a dense spec."""
        variants = self._variants()
        models = [self._model(kind[0])._entry(path)._fork() for kind in variants.members]
        try:
            if models[0]._leaves_only:
                return LazyStackedTensorSpec._of(models, variants, self._dim)._dense_if_alike()
            return LazyStackedCompositeSpec._of(_on_one_device(models), variants, self._dim)
        except SpecError as error:
            raise SpecError(
                f"key {show_key(path)} can't be stacked ({error}): index a member first"
            ) from None

    def _holder(self) -> CompositeSpec:
        """An empty dense composite with this stack's shape."""
        return CompositeSpec(shape=self.shape)

    def _shares(self, entry: TensorSpec) -> dict[int, Any]:
        """For each spec that is held, its first position and a copy of its part of `entry`.

        A model whose members would get different parts is first split into several.
        """
        firsts: Sequence[int] = range(self._count)
        if self._alike is not None:
            alike = crossed(self._alike, entry._alike_along(self._dim))
            firsts = [kind[0] for kind in alike.members]
            if alike is not self._alike:
                self._held, self._alike = [self._model(i)._replica() for i in firsts], alike
        return {i: entry._take(self._dim, i) for i in firsts}

    def _hand_out(self, parts: dict[int, Any], give: Callable[[Any, Any], None]) -> None:
        """Calls `give` with what is held for each position, and its part."""
        # One object in two positions can't take two different parts.
        nodes = [id(node) for node in self._nodes()]
        if len(set(nodes)) < len(nodes) and any(part != parts[0] for part in parts.values()):
            if self._borrowed:
                raise SpecError(
                    "some members share one composite, so they can't differ: "
                    "set the entry on the whole stack, by its full key"
                )
            self._unshare(set())
        for i, part in parts.items():
            try:
                give(self._model(i), part)
            except SpecError as error:
                if not error.violations:
                    raise
                found = [replace(v, index=(i, *v.index)) for v in error.violations]
                raise error_for(found) from None
        self._cache = Cached()

    def _set(self, path: Key, spec: Any, above: Key) -> None:
        if len(path) == 1:
            self._require_unlocked()
        entry = self._holder()._fitted(spec, above + path)
        if isinstance(entry, LazyStackedCompositeSpec) and entry._dim == self._dim:
            # Like a dense composite, each member holds the very composite that it is given.
            self._members()
            parts = dict(enumerate(entry._members()))
        else:
            parts = self._shares(entry)
        self._hand_out(parts, lambda member, part: member._set(path, part, above))

    def _update(self, other: Any, above: Key) -> None:
        if isinstance(other, TensorSpec) and other._leaves_only:
            raise TypeError(f"expected a composite or a dict, found {type(other).__name__}")
        self._require_unlocked()
        parts = self._shares(self._holder()._fitted(other, above))
        self._hand_out(parts, lambda member, part: member._update(part, above))

    def _delete(self, path: Key) -> None:
        if len(path) == 1:
            self._require_unlocked()
        for member in self._held:
            member._delete(path)

    def _selected(self, paths: list[Key]) -> Self:
        return self._each(lambda member: member._selected(paths))

    def _without(self, paths: list[Key]) -> Self:
        return self._each(lambda member: member._without(paths))

    # Values

    def _make_form(self) -> StackForm:
        names = frozenset(name for part in self._parts() for name in part._entries)
        return StackForm(self._plan().kinds, self._dim, "tensordicts", names)

    def _split_raw(self, raw: Any) -> Sequence[Values]:
        form, count = self._form(), self._count
        if isinstance(raw, dict) and self._dim == 0:
            if (members := _transposed(raw, count)) is None:
                raise SplitError(f"expected {count} members, or a dict with {count} items per key")
            return form.kinds.by_kind(members)
        return form.split(raw, len(self._lead(raw) or ()) if is_node(raw) else 0)

    def _join_raw(self, members: list[Any], lead_ndim: int) -> Any:
        return members


def _on_one_device(specs: Sequence[Any]) -> list[Any]:
    """If some composites name one device and the others none, those name it too where they can."""
    devices = {spec.device for spec in specs if isinstance(spec, SpecMapping)}
    if None not in devices or len(devices) != 2:
        return list(specs)
    (device,) = devices - {None}
    return [_on(spec, device) for spec in specs]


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
