"""A spec from a tree of JSON values: first measured, and only then built."""

from typing import Any, NamedTuple

import torch

from marlspec.specs.base import TensorSpec, as_device
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import is_composite, stack_of_kinds, with_entries
from marlspec.storage import limits
from marlspec.storage.document import Node
from marlspec.storage.leaf_json import LEAVES, count_bounds, read_leaf

_TYPES = ("composite", "stack", *LEAVES)


class Size(NamedTuple):
    members: int = 0
    entries: int = 0
    bounds: int = 0


_LIMITS = Size(limits.MEMBERS, limits.ENTRIES, limits.BOUNDS)


def measure(node: Node, depth: int = 1) -> Size:
    """Counts what the tree stands for, in time that grows only with its text.

    Raises:
        SpecError: At the innermost place that is past a limit.
    """
    kind = node["type"].choice(_TYPES)
    if kind in LEAVES:
        node["shape"].shape(-1)
        parts, size = [], Size(bounds=count_bounds(node))
    elif kind == "composite":
        node["shape"].shape(-1)
        parts = [(entry, 1) for entry in node["entries"].fields().values()]
        size = Size(entries=len(parts))
    else:
        kinds = list(node["kinds"].items())
        counts = [0] * len(kinds)
        for number, count in _runs(node):
            counts[number] += count
        parts, size = list(zip(kinds, counts)), Size(members=sum(counts))
    if kind not in LEAVES:
        node.require_depth(depth)
    _require_within_limits(size, node)
    for part, count in parts:
        if not count:
            raise part.error("no member is of this kind")
        inner = measure(part, depth + 1)
        size = Size(
            size.members + inner.members * count,
            size.entries + inner.entries * count,
            size.bounds + inner.bounds,
        )
        _require_within_limits(size, node)
    return size


def read_tree(node: Node, device: torch.device | None = None) -> TensorSpec:
    """The spec; with `device` in place of each device that the tree names, if one is given."""
    measure(node)
    return _Builder(device).build(node)  # type: ignore[no-any-return]


class _Builder:
    def __init__(self, device: torch.device | None) -> None:
        self._override = device
        # Leaves are immutable and dear to build, and many kinds have some in common.
        self._leaves: dict[str, TensorSpec] = {}

    def build(self, node: Node) -> Any:
        kind = node["type"].value
        if kind == "composite":
            return self._composite(node)
        if kind == "stack":
            return self._stack(node)
        with node.blamed():
            text = repr(node.value)
        if text not in self._leaves:
            self._leaves[text] = read_leaf(node, self._device(node["device"]))
        return self._leaves[text]

    def _composite(self, node: Node) -> CompositeSpec:
        node.only("type", "shape", "device", "entries")
        device = None if node["device"].value is None else self._device(node["device"])
        shape = node["shape"].shape(-1)
        entries = {}
        for name, child in node["entries"].fields().items():
            entry = entries[name] = self.build(child)
            if entry.shape[: len(shape)] != shape:
                found = tuple(entry.shape)
                raise child.error(
                    f"expected a shape that starts with {tuple(shape)}, found {found}"
                )
            if device is not None and entry.device != device:
                raise child.error(f"expected device {device} like its parent, found {entry.device}")
        return with_entries(CompositeSpec(shape=shape, device=device), entries)

    def _stack(self, node: Node) -> Any:
        node.only("type", "dim", "members", "kinds")
        kinds = list(node["kinds"].items())
        representatives = [self.build(kind) for kind in kinds]
        for kind, representative in zip(kinds, representatives):
            if is_composite(representative) != is_composite(representatives[0]):
                raise kind.error("expected only leaves or only composites in a stack, found both")
        dim = node["dim"].integer(0, min(representative.ndim for representative in representatives))
        positions: dict[int, list[int]] = {}
        start = 0
        for number, count in _runs(node):
            positions.setdefault(number, []).extend(range(start, start + count))
            start += count
        used = [representatives[number] for number in positions]
        with node.blamed():
            # The constructor would compare every member, to find the kinds that are known here.
            return stack_of_kinds(used, tuple(map(tuple, positions.values())), dim)

    def _device(self, node: Node) -> torch.device:
        if not isinstance(node.value, str):
            raise node.unexpected("the name of a device")
        try:
            return self._override or as_device(node.value)
        except Exception:  # Each of torch's backends has its own way to say that it is absent.
            raise node.unexpected("a device that this machine has") from None


def _runs(stack: Node) -> list[tuple[int, int]]:
    """The members, as the number of a kind and how many of it stand in a row."""
    last, members = len(stack["kinds"].value) - 1, stack["members"]
    if last < 0:
        raise stack["kinds"].unexpected("at least one kind")
    if isinstance(members.value, list):
        _require_within_limits(Size(members=len(members.value)), stack)
    runs = []
    for item in members.items():
        if not isinstance(item.value, list):
            runs.append((item.integer(0, last), 1))
        elif len(item.value) == 2:
            number, count = item.items()
            runs.append((number.integer(0, last), count.integer(1)))
        else:
            raise item.unexpected("the number of a kind, or that and a count")
    return runs


def _require_within_limits(size: Size, node: Node) -> None:
    for name, found, most in zip(Size._fields, size, _LIMITS):
        if found > most:
            raise node.error(f"{found:,} {name} in all, which is past the limit of {most:,}")
