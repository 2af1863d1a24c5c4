"""What the layers above may do with a leaf beyond its public verbs.

A *block* here is a tensor of a leaf's values with any dims in front.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from marlspec.data.errors import Place
from marlspec.data.shapes import Shape
from marlspec.data.teams import Values
from marlspec.specs.audit import Audit
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.leaves.choices import Choices
from marlspec.specs.leaves.interval import Interval
from marlspec.specs.leaves.non_tensor import NonTensorSpec
from marlspec.specs.leaves.ranges import RangeLeaf

AnyLeaf = TypeVar("AnyLeaf", bound=Leaf)

# What a leaf is


def arguments_of(leaf: Leaf) -> dict[str, Any]:
    """The constructor's arguments other than shape, device and dtype, in their smallest form."""
    return leaf._arguments()


def interval_of(leaf: RangeLeaf) -> Interval:
    return leaf._interval


def takes_mask(leaf: Leaf) -> bool:
    return leaf._choices is not None


def choices_of(leaf: Leaf) -> Choices:
    """The options of a leaf that takes a mask."""
    choices = leaf._choices
    assert choices is not None
    return choices


def choices_ndim(leaf: Leaf) -> int:
    """How many trailing dims of a value one row of a mask is about."""
    return leaf._choices_ndim


def raw_shape(leaf: Leaf) -> Shape:
    """The shape that `encode` takes and `to_numpy` gives."""
    return leaf._raw_shape


def placeholder(leaf: AnyLeaf, shape: Shape) -> AnyLeaf:
    """A leaf of the same class and dtype, for a shape that is usually empty."""
    return leaf._placeholder(shape)


def resized(leaf: AnyLeaf, shape: Shape) -> AnyLeaf:
    """The leaf with other sizes in dims along which it doesn't vary, such as dynamic ones."""
    return leaf._moved(shape, lambda parameter: parameter)


# Values for the members at a place


def filled(leaf: Leaf, at: Place, value: float) -> Values:
    return leaf._full(at, value)


def nearest_zero(leaf: Leaf, at: Place) -> Values:
    return leaf._project(leaf._full(at, 0), at)


def drawn(leaf: Leaf, at: Place, masks: Values | None, generator: torch.Generator | None) -> Values:
    """Random values that obey the masks. A mask with nothing legal is ignored."""
    return leaf._rand(at, None if masks is None else leaf._read_masks(masks, at, None), generator)


def encoded(leaf: Leaf, raw: Any, at: Place) -> Any:
    """One member's value from an object, or from an array of the whole shape."""
    if isinstance(leaf, NonTensorSpec):
        return leaf._wrap(raw, at.lead)
    return leaf._tensor(np.asarray(raw)[None], leaf.shape, leaf._dtype, at)[0]


def require_inside(leaf: Leaf, block: Tensor, at: Place) -> None:
    """Raises unless the values of the members' block, in any dtype, are in the leaf."""
    audit = Audit()
    leaf._audit_values(block, at, audit)
    audit.raise_any()


# Blocks


def nearest(leaf: Leaf, block: Tensor) -> Tensor:
    """The closest values in the leaf, from any dtype."""
    return leaf._nearest(block)


def from_picks(leaf: Leaf, picks: Tensor) -> Tensor:
    """The values that one index per choice stands for."""
    return leaf._from_picks(picks)


def read_mask(leaf: Leaf, mask: Any, shape: Shape, at: Place) -> Tensor:
    """A mask with one bool per option, which must broadcast to `shape`."""
    return leaf._read_mask(mask, shape, at)
