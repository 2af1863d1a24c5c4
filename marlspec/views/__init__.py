"""Dense forms of a team's data, each with its inverse."""

from marlspec.views.by_kind import ByKind
from marlspec.views.flat import Flat
from marlspec.views.padded import Padded

__all__ = ["ByKind", "Flat", "Padded"]
