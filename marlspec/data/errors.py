"""Faults in data, and the error that reports them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

Key = tuple[str, ...]
Index = tuple[int, ...]

_LINES_SHOWN = 5


class Code(StrEnum):
    """The sort of a fault, for programs to go by. Its text is for people."""

    MISSING = "missing"
    UNDECLARED = "undeclared"
    TYPE = "type"
    SHAPE = "shape"
    DTYPE = "dtype"
    VALUE = "value"
    NAN = "nan"
    MASK = "mask"
    OTHER = "other"


@dataclass(frozen=True)
class Violation:
    """One way in which a value falls outside a spec.

    Attributes:
        key: The names on the way to the entry; `()` for the value itself.
        index: The positions in the stacks on the way; `()` if there are none.
        problem: What was expected and what was found.
        code: The sort of fault: `"missing"`, `"undeclared"`, `"type"`, `"shape"`, `"dtype"`,
            `"value"`, `"nan"`, `"mask"` or `"other"`. It plays no part in `==`.
    """

    key: Key
    index: Index
    problem: str
    code: str = field(default=Code.OTHER, compare=False, repr=False)

    def __str__(self) -> str:
        where = locate(self.key, self.index)
        return f"{where}: {self.problem}" if where else self.problem


class SpecError(ValueError, RuntimeError):
    """A spec can't be built as asked, or data doesn't fit it.

    Attributes:
        violations: Every fault behind the message, where the error is about data.
    """

    def __init__(self, message: str = "", violations: Iterable[Violation] = ()) -> None:
        super().__init__(message)
        self.violations = list(violations)


class Place(NamedTuple):
    """A spot in some data, reached for many members at once."""

    key: Key = ()
    lead: tuple[int, ...] = ()
    """The dims that the values have in front of the spec's shape."""
    members: Sequence[Index] = ((),)
    """For each member, its positions in the stacks on the way."""

    def child(self, name: str) -> "Place":
        return Place((*self.key, name), self.lead, self.members)

    def inside(self, kind: Sequence[int]) -> "Place":
        """The place of these positions, in a stack that each member here holds."""
        return Place(self.key, self.lead, [(*outer, i) for outer in self.members for i in kind])

    def only(self, members: Iterable[int]) -> "Place":
        return Place(self.key, self.lead, [self.members[i] for i in members])

    def violation(self, member: int, problem: str, code: str = Code.OTHER) -> Violation:
        return Violation(self.key, self.members[member], problem, code)

    def error(self, member: int, problem: str, code: str = Code.OTHER) -> SpecError:
        return error_for([self.violation(member, problem, code)])


def error_for(violations: Sequence[Violation]) -> SpecError:
    """An error that shows the first few violations and counts the rest."""
    return SpecError(show_lines(violations, _LINES_SHOWN), violations)


def fault(key: Key, problem: str, index: Index = (), code: str = Code.OTHER) -> SpecError:
    """The error for a single violation."""
    return error_for([Violation(key, index, problem, code)])


def show_lines(items: Sequence[object], most: int) -> str:
    """The first few items, a line each, and a count of the rest."""
    lines = [str(item) for item in items[:most]]
    if len(items) > most:
        lines.append(f"... and {len(items) - most} more")
    return "\n".join(lines)


def locate(key: Key, index: Index = ()) -> str:
    """Says where an entry is, such as `member 1, key 'observation'`."""
    parts = []
    if index:
        parts.append(f"member {index[0] if len(index) == 1 else index}")
    if key:
        parts.append(f"key {show_key(key)}")
    return ", ".join(parts)


def show_key(key: Key) -> str:
    """A key as a user would type it."""
    return repr(key[0] if len(key) == 1 else key)


def show_some(items: Sequence[object], most: int = 6) -> str:
    """The first few items, and how many there are."""
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown}, ... ({len(items)} in all)"


def plural(noun: str, count: int) -> str:
    """A regular noun as it goes with so many things."""
    return f"{noun}s" if count > 1 else noun


def show_dtype(dtype: object) -> str:
    """A dtype without its library's prefix."""
    return str(dtype).removeprefix("torch.")


def show_id(agent: object) -> str:
    """An id as its author would type it, without NumPy's wrappers."""

    def plain(part: Any) -> object:
        if type(part) is tuple:
            return tuple(map(plain, part))
        return part.item() if type(part).__module__ == "numpy" else part

    return repr(plain(agent))
