"""The transform that gives lists a fixed length."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from marlspec.data.arrays import to_array
from marlspec.data.errors import Code, Key, SpecError, show_id, show_key, show_some
from marlspec.data.ragged import Ragged, dynamic_dims, map_items, sizes_of
from marlspec.data.steps import Step
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import map_parts
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.discrete import BinaryDiscreteTensorSpec
from marlspec.specs.leaves.interface import interval_of, resized
from marlspec.specs.leaves.ranges import BoundedTensorSpec
from marlspec.specs.mapping import NestedKey, as_key
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.leafwise import Leafwise, Rows, legal_zeros, mask_name


class PadSequences(Leafwise):
    """Gives each leaf with a dynamic dim under `key` a fixed size, and a mask beside it.

    It is the way to whatever needs fixed shapes: `FrameStack`, `Padded`, `Flat`, tensor storages
    and export. The mask is a bool `"<name>_mask"`, true at the real items, with a dim for each
    dynamic one. The padding is 0, for which bounds are widened; in a one-hot it is the first
    option. Other leaves stay.

    Put `Normalize` and `Apply` before it, so that they see only real items.

    Args:
        length: The size of each dynamic dim: a number, or a dict of numbers by the leaf's key. The
            end of a key will do, such as `"units"` for `("agents", "observation", "units")`.
        key: An observation, in every group and at the root.

    Raises:
        SpecError: When attached, if there is no such key, if a dict doesn't name just the dynamic
            leaves, or if a mask's name is taken. As the env runs, if a list is longer than
            `length`. Nothing is cut.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> name = "butterfly/knights_archers_zombies-v11"
    >>> env = TransformedEnv(from_pettingzoo(name, obs_method="vector-sequence"), PadSequences(30))
    >>> agents = env.reset()["agents"]
    >>> agents["observation"].shape[:2], agents["observation_mask"].sum(-1)
    (torch.Size([4, 30]), tensor([5, 5, 5, 5]))
    """

    _roles = ("observation",)

    def __init__(
        self, length: int | Mapping[NestedKey, int], key: NestedKey = "observation"
    ) -> None:
        super().__init__(key)
        self.length = length
        self._lengths: dict[Key, int]
        """By the end of a key. The empty one ends any."""
        if isinstance(length, Mapping):
            self._lengths = {as_key(end): operator.index(own) for end, own in length.items()}
        else:
            self._lengths = {(): operator.index(length)}
        if any(own < 1 for own in self._lengths.values()):
            raise ValueError(f"expected a length of at least 1, found {length}")

    def _takes(self, key: Key, leaf: Leaf) -> bool:
        return leaf.is_dynamic and leaf.dtype is not None

    def _length_of(self, key: Key) -> int:
        for start in range(len(key) + 1):
            if key[start:] in self._lengths:
                return self._lengths[key[start:]]
        raise self._refusal(key, f"expected a length for it, found only {self.length}")

    def transform_observation_spec(self, spec: Any) -> Any:
        return self._padded_spec(spec, (), 0)

    def _padded_spec(self, spec: Any, key: Key, stacks: int) -> Any:
        """A composite, or a stack of them, with its lists padded and their masks beside them."""
        if not any(own[: len(key)] == key for own in self._ndims):
            return spec
        if not isinstance(spec, CompositeSpec):
            return map_parts(spec, lambda part: self._padded_spec(part, key, stacks + 1))
        entries = {}
        for name, entry in spec.items():
            inner = (*key, name)
            if not isinstance(entry, Leaf):
                entries[name] = self._padded_spec(entry, inner, stacks)
            elif inner not in self._ndims or not self._takes(inner, entry):
                entries[name] = entry
            elif mask_name(inner) in spec:
                raise self._refusal(inner, f"the env has a {mask_name(inner)!r} of its own")
            else:
                length, ndim = self._length_of(inner), self._ndims[inner] - stacks
                entries[name] = _padded_leaf(entry, length)
                entries[mask_name(inner)] = _mask_leaf(entry, length, ndim)
        # In the data, the tensordict of a list of dicts has no dim for the list.
        shape = spec.shape[: spec.shape.index(-1)] if -1 in spec.shape else spec.shape
        return CompositeSpec(entries, shape=shape, device=spec.device)

    def _attach(self, env: TransformedEnv) -> None:
        super()._attach(env)
        env._padded.update(self._ndims)
        for end in self._lengths:
            if end and not any(key[-len(end) :] == end for key in self._ndims):
                found = show_some(list(self._ndims)) or "none"
                raise self._refusal(end, f"expected one of the keys with a dynamic dim: {found}")
        self._fillers: dict[int, Tensor] = {}
        """The padding of the columns whose spec doesn't allow 0."""
        for columns in self._parts.values():
            for i in columns:
                key, leaf, _ = self._before.columns[i]
                if (filler := legal_zeros(_padded_leaf(leaf, self._length_of(key)))).any():
                    self._fillers[i] = filler

    def _rewritten(self, step: Step, parts: list[Rows], restarted: Tensor | None) -> Step:
        columns = dict(step.columns)
        for rows in parts:
            for i, lists in rows.columns.items():
                assert isinstance(lists, Ragged)
                key, holder = self._before.addresses[i]
                mask_key = (*key[:-1], mask_name(key))
                columns[key, holder], columns[mask_key, holder] = self._padded(i, lists)
        return step._replace(columns=columns)

    def _padded(self, column: int, lists: Ragged) -> tuple[Tensor, Tensor]:
        length = self._length_of(self._before.columns[column].key)
        try:
            padded, mask = lists.padded(length)
        except SpecError:
            raise self._too_long(column, lists, length) from None
        if column in self._fillers:
            is_real, _ = map_items(lists, torch.ones_like).padded(length)
            padded = padded.where(is_real.bool(), self._fillers[column])
        return padded, mask

    def _too_long(self, column: int, lists: Ragged, length: int) -> SpecError:
        longest = torch.stack(sizes_of(lists), -1).flatten(1).amax(1)
        member, kind = int(longest.argmax()), self._before.kind_of[column]
        problem = (
            f"expected a list of at most {length} items, found {int(longest[member])}: "
            "give PadSequences a greater length"
        )
        violation = self._before.columns[column].at().violation(member, problem, Code.SHAPE)
        if kind.group is None or not kind.positions:
            return SpecError(str(violation), [violation])
        agent = show_id(self._before.groups[kind.group][kind.positions[member]])
        return SpecError(f"agent {agent}, key {show_key(violation.key)}: {problem}", [violation])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.length}, key={self.key!r})"


def _padded_leaf(leaf: Leaf, length: int) -> Leaf:
    shape = tuple(length if size == -1 else size for size in leaf.shape)
    if not isinstance(leaf, BoundedTensorSpec):
        return resized(leaf, shape)
    interval = interval_of(leaf)
    low, high = to_array(interval.low).clip(max=0), to_array(interval.high).clip(min=0)
    return BoundedTensorSpec(low, high, shape, leaf.device, leaf.dtype)


def _mask_leaf(leaf: Leaf, length: int, ndim: int) -> Leaf:
    shape = (*leaf.shape[:ndim], *(length for _ in dynamic_dims(leaf.shape)))
    return BinaryDiscreteTensorSpec(length, shape, leaf.device, torch.bool)
