"""Works out how one key is padded: its dense spec, its dtype and its masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from marlspec.data.errors import Key, fault, show_dtype
from marlspec.data.shapes import Shape, spliced
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.discrete import (
    BinaryDiscreteTensorSpec,
    DiscreteTensorSpec,
    IndexLeaf,
    MultiDiscreteTensorSpec,
    OneHotDiscreteTensorSpec,
    OneHotLeaf,
)
from marlspec.specs.leaves.interface import choices_ndim, choices_of, interval_of, placeholder
from marlspec.specs.leaves.interval import limits
from marlspec.specs.leaves.ranges import BoundedTensorSpec, UnboundedDiscreteTensorSpec
from marlspec.views.dense import DenseForm
from marlspec.views.team import Team

WAY_OUT = "use ByKind or Flat, or leave it out with spec.exclude(key)"


class Padding:
    """One key of a team at its largest size.

    Args:
        action: For an env's `"action_mask"`, the padding of the action that it is about.

    Attributes:
        owners: The kinds that have the key, each with the spec of its members side by side.
        mask: True on real entries.
        fill: What the other entries hold.
        widened: Whether `spec` has another dtype than the owners, in order to hold `fill`.
    """

    def __init__(self, team: Team, key: Key, value: float, action: "Padding | None" = None) -> None:
        self.owners: list[tuple[DenseForm, Any]] = [
            (kind, kind.leaves[key]) for kind in team.forms if key in kind.leaves
        ]
        self._key, self._dim, self._first = key, team.dim, self.owners[0][1]
        self._require_alike()
        largest = tuple(map(max, zip(*(leaf.shape for _, leaf in self.owners))))
        self.shape: Shape = spliced(largest, team.dim, team.dim + 1, (team.shape[team.dim],))
        self._places: Tensor | None = None
        """Where each entry of the last dim belongs, if the padding isn't all at its end."""
        options = None if action is None or len(team.forms) == 1 else action.options_masked_by(self)
        if options is not None:
            self.shape = tuple(options.shape)
            if (options[..., 1:] > options[..., :-1]).any():
                self._places = options.logical_not().byte().argsort(dim=-1, stable=True)
        self.mask = self._spread([torch.tensor(True)] * len(self.owners), False)
        self.is_full = bool(self.mask.all())
        # Padding that read True would make absent options legal and absent agents present.
        self.fill = 0 if self._first.dtype is torch.bool or self.is_full else value
        self.dtype = self._choose_dtype()
        self.widened = self.dtype is not self._first.dtype
        self.spec: Leaf = self._first if len(team.forms) == 1 else self._make_spec()

    def options(self) -> Tensor | None:
        """Which options exist, laid out as a mask for `spec`; `None` if this is no choice."""
        if isinstance(self._first, OneHotDiscreteTensorSpec):
            return self.mask.clone()
        if not isinstance(self._first, DiscreteTensorSpec | MultiDiscreteTensorSpec):
            return None
        if self.dtype is torch.bool and "action" not in self._key:
            return None  # A flag, such as "done".
        counts, nvec = self._counts()
        sizes = nvec.flatten()
        choice = torch.repeat_interleave(sizes)
        option = torch.arange(len(choice), device=sizes.device) - (sizes.cumsum(0) - sizes)[choice]
        counts = counts.reshape(*self.shape[: counts.ndim - nvec.ndim], len(sizes))
        return option < counts[..., choice]

    def options_masked_by(self, masks: "Padding") -> Tensor | None:
        """`options`, if each owner of `masks` has there a flag for each option of this key."""
        options, actions = self.options(), dict(self.owners)
        if options is None or options.shape[:-1] != masks.shape[:-1]:
            return None
        for kind, mask in masks.owners:
            if kind not in actions or mask.shape[-1] != sum(choices_of(actions[kind]).sizes):
                return None
        return options

    def to_places(self, whole: Tensor) -> Tensor:
        """From data whose padding is all at the end, to the padded form."""
        if self._places is None:
            return whole
        return whole.scatter(-1, self._places.to(whole.device).expand_as(whole), whole)

    def from_places(self, whole: Tensor) -> Tensor:
        """The inverse of `to_places`."""
        if self._places is None:
            return whole
        return whole.gather(-1, self._places.to(whole.device).expand_as(whole))

    def _require_alike(self) -> None:
        def traits(leaf: Leaf) -> dict[str, Any]:
            member_shape = spliced(leaf.shape, self._dim, self._dim + 1)
            return {
                "class": type(leaf).__name__,
                "rank": len(member_shape),
                "dtype": show_dtype(leaf.dtype),
                "device": leaf.device,
                "shape": member_shape if leaf.dtype is None else None,
            }

        expected, like = traits(self._first), self.owners[0][0].members[0]
        for kind, leaf in self.owners[1:]:
            for name, found in traits(leaf).items():
                if found != expected[name]:
                    problem = f"expected {name} {expected[name]} like member {like}, found {found}"
                    raise fault(self._key, f"{problem}: {WAY_OUT}", kind.members[:1])

    def _choose_dtype(self) -> Any:
        own = self._first.dtype
        if own is None or _holds(own, self.fill):
            return own
        ends = [0.0]
        if not own.is_floating_point:
            bounds = [bound for _, leaf in self.owners for bound in _bounds(leaf)]
            ends = [end for bound in bounds for end in bound.flatten().tolist()]
        for dtype in (torch.float64,) if own.is_floating_point else (torch.int64, torch.float64):
            exact = all(abs(end) <= 2**53 for end in ends)
            if exact and _holds(dtype, self.fill):
                return dtype
        problem = f"expected a padding value that {show_dtype(own)} holds, found {self.fill}"
        raise fault(self._key, problem)

    def _make_spec(self) -> Any:
        first, shape, dtype, device = self._first, self.shape, self.dtype, self._first.device
        if isinstance(first, BinaryDiscreteTensorSpec | OneHotLeaf):
            if self.fill in (0, 1):
                return self._bits_spec()
        elif isinstance(first, IndexLeaf):
            if self._fill_is_index():
                nvec = self._counts()[1]
                if isinstance(first, DiscreteTensorSpec):
                    return DiscreteTensorSpec(int(nvec), shape, device, dtype)
                return MultiDiscreteTensorSpec(nvec, shape, device, dtype)
        elif not isinstance(first, BoundedTensorSpec):
            whole = self.fill % 1 == 0 or not isinstance(first, UnboundedDiscreteTensorSpec)
            if whole:
                return placeholder(first, shape).to(dtype or device)
        bounds = [[bound.to(dtype) for bound in _bounds(leaf)] for _, leaf in self.owners]
        low, high = (self._spread(ends, self.fill) for ends in zip(*bounds))
        if self.fill in (torch.inf, -torch.inf):
            # A range must hold a finite number.
            low, high = (
                low.masked_fill(low == torch.inf, 0),
                high.masked_fill(high == -torch.inf, 0),
            )
        return BoundedTensorSpec(low, high, shape, device, dtype)

    def _bits_spec(self) -> Leaf:
        """One-hots stay so if padding adds only options that are off; otherwise they are bits."""
        first, shape = self._first, self.shape
        if isinstance(first, OneHotDiscreteTensorSpec):
            if self.fill == 0 and shape[-1] and self.mask[..., 0].all():
                return OneHotDiscreteTensorSpec(shape[-1], shape, first.device, self.dtype)
        elif self.is_full and all(choices_of(leaf) == choices_of(first) for _, leaf in self.owners):
            return placeholder(first, shape)  # type: ignore[no-any-return]
        return BinaryDiscreteTensorSpec(shape[-1], shape, first.device, self.dtype)

    def _fill_is_index(self) -> bool:
        floating = self.dtype.is_floating_point
        most = 2 / torch.finfo(self.dtype).eps if floating else 2**62
        return bool(self.fill % 1 == 0 and 0 <= self.fill < most)

    def _counts(self) -> tuple[Tensor, Tensor]:
        """The number of options of each entry, 0 for padding; and the `nvec` that covers all."""
        counts = self._spread([interval_of(leaf).high.long() + 1 for _, leaf in self.owners], 0)
        needed = counts.masked_fill(~self.mask, int(self.fill) + 1 if self._fill_is_index() else 1)
        rank = max(choices_ndim(leaf) for _, leaf in self.owners)
        ending = self.shape[len(self.shape) - rank :]
        if not needed.numel():
            most = max(getattr(leaf, "n", 1) for _, leaf in self.owners)
            return counts, counts.new_full(ending, most)
        return counts, needed.reshape(-1, *ending).amax(0)

    def _spread(self, values: Sequence[Tensor], fill: float) -> Tensor:
        """Each owner's value over its part, and `fill` elsewhere."""
        whole = torch.full(self.shape, fill, dtype=values[0].dtype, device=self._first.device)
        for (kind, leaf), value in zip(self.owners, values):
            kind.put(whole, self._dim, value.to(whole.device).expand(leaf.shape))
        return self.to_places(whole)


def _bounds(leaf: Any) -> tuple[Tensor, Tensor]:
    if isinstance(leaf, OneHotLeaf):
        return torch.tensor(0), torch.tensor(1)
    return interval_of(leaf).low, interval_of(leaf).high


def _holds(dtype: torch.dtype, value: float) -> bool:
    least, greatest = limits(dtype)
    if dtype.is_floating_point:
        return bool(least <= value <= greatest or abs(value) == torch.inf)
    return bool(value % 1 == 0 and least <= value <= greatest)
