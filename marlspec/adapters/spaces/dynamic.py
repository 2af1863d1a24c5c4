"""Codecs for the spaces whose values vary in length."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from marlspec.adapters.spaces.codec import Codec, Masks, Misfit, Sampler, empty
from marlspec.adapters.spaces.records import FieldsCodec, items_of
from marlspec.data.errors import Code
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec


@dataclass(frozen=True)
class SequenceCodec(Codec):
    """A `Sequence` of static tensor items: each leaf gets a dynamic dim in front."""

    item: Codec
    stacked: bool

    @cached_property
    def spec(self) -> TensorSpec:
        return _lengthened(self.item.spec)

    @cached_property
    def is_one_part(self) -> bool:
        return self.stacked and self.item.is_plain

    def split(self, value: Any) -> list[Any]:
        return self.item.split_batch(value) if self.stacked else self.item.split_each(value)

    def join(self, parts: Sequence[Any]) -> Any:
        for (key, _), part in zip(self.leaves, parts):
            if len(part) != len(parts[0]):
                problem = f"expected {len(parts[0])} items like the rest of the sequence"
                raise Misfit(key, f"{problem}, found {len(part)}")
        return self.item.join_batch(parts) if self.stacked else self.item.join_each(parts)

    def _nested_masks(self, mask: Any) -> Masks:
        length, item_mask = items_of(mask, 2)
        if length is not None:
            problem = f"expected None as the length in a mask, found {length}"
            raise Misfit((), f"{problem}: put the length into the observation", Code.MASK)
        return self.item.shared_mask_parts(item_mask)

    def _flat_masks(self, array: np.ndarray) -> Masks:
        return self.item.mask_parts(array)


@dataclass(frozen=True)
class GraphCodec(FieldsCodec):
    """A `Graph`, as stacked sequences: nodes, and edges and their links if it has an edge space."""

    @property
    def samplers(self) -> dict[int, Sampler]:
        return {len(self.leaves) - 1: _loop_link} if self._has_edges else {}

    @property
    def _has_edges(self) -> bool:
        return len(self.fields) > 1

    def split(self, value: Any) -> list[Any]:
        nodes, edges, links = items_of(value, 3)
        if (edges is None) != (links is None):
            raise Misfit((), "expected both edges and edge_links or neither, found only one")
        if edges is not None and not self._has_edges:
            raise Misfit(("edges",), "expected None, as there is no edge space, found edges")
        given = [nodes] if edges is None else [nodes, edges, links]
        parts = self._split_fields(lambda field, item: field.split(item), given)
        return parts + [empty(leaf, (0, *leaf.shape[1:])) for _, leaf in self.leaves[len(parts) :]]

    def join(self, parts: Sequence[Any]) -> Any:
        nodes, *rest = self._join_fields(lambda field, own: field.join(own), parts)
        if not self._has_edges:
            return GraphInstance(nodes, None, None)
        edges, links = rest
        node_count, edge_count = len(parts[0]), len(parts[self._spans[1].start])
        if len(links) != edge_count:
            raise Misfit(("edge_links",), f"expected {edge_count} links, found {len(links)}")
        if not edge_count:
            return GraphInstance(nodes, None, None)
        if links.max() >= node_count:
            raise Misfit(("edge_links",), f"expected nodes below {node_count}, found {links.max()}")
        return GraphInstance(nodes, edges, links)

    def _nested_masks(self, mask: Any) -> Masks:
        return self._field_masks(_as_sequence_masks(mask))


def _as_sequence_masks(mask: Any) -> list[Any]:
    """A graph's `(node mask, edge mask)` as the masks of its fields."""
    return [(None, item) for item in (*items_of(mask, 2), None)]


def _lengthened(spec: TensorSpec) -> TensorSpec:
    if isinstance(spec, CompositeSpec):
        return CompositeSpec({name: _lengthened(entry) for name, entry in spec.items()})
    return spec.expand(-1, *spec.shape)


def _loop_link(seed: int) -> np.ndarray:
    """`rand` gives one node and one edge, so the edge can only join that node to itself."""
    return np.zeros((1, 2), np.int32)
