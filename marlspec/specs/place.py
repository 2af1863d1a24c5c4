"""Where a verb is in a spec, and what it has found wrong."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from marlspec.specs.errors import Index, Key, SpecError, Violation, error_for
from marlspec.specs.shapes import Shape


class Place(NamedTuple):
    """A spot in a spec, reached for many values at once.

    Verbs walk a spec with a list of values, its *rows*. A stack hands all members of a kind to
    one of them as further rows, which is how the work is done per kind.
    """

    key: Key = ()
    lead: Shape = ()
    """The dims that the values have in front of the spec's shape."""
    rows: Sequence[Index] = ((),)
    """For each row, its positions in the stacks on the way."""

    def child(self, name: str) -> "Place":
        return Place((*self.key, name), self.lead, self.rows)

    def members(self, kind: Sequence[int]) -> "Place":
        return Place(self.key, self.lead, [(*row, i) for row in self.rows for i in kind])

    def only(self, rows: Iterable[int]) -> "Place":
        return Place(self.key, self.lead, [self.rows[row] for row in rows])

    def violation(self, row: int, problem: str) -> Violation:
        return Violation(self.key, self.rows[row], problem)

    def error(self, row: int, problem: str) -> SpecError:
        return error_for([self.violation(row, problem)])


class Audit:
    """Collects faults. Checks of values stay on their device until one reading at the end."""

    def __init__(self) -> None:
        self._found: list[Violation] = []
        self._verdicts: list[Tensor] = []
        self._explanations: list[Callable[[], Iterable[Violation]]] = []

    def add(self, violation: Violation) -> None:
        self._found.append(violation)

    def require(self, fine: Tensor, explain: Callable[[], Iterable[Violation]]) -> None:
        """Notes that all of `fine` must be true; `explain` is called only if it isn't."""
        self._verdicts.append(fine.all())
        self._explanations.append(explain)

    def passed(self) -> bool:
        return not self._found and all(self._read())

    def violations(self) -> list[Violation]:
        found = list(self._found)
        for fine, explain in zip(self._read(), self._explanations):
            if not fine:
                found.extend(explain())
        return sorted(found, key=lambda violation: violation.index)

    def raise_any(self) -> None:
        if not self.passed():
            raise error_for(self.violations())

    def _read(self) -> list[bool]:
        if not self._verdicts:
            return []
        device = self._verdicts[0].device
        return torch.stack([verdict.to(device) for verdict in self._verdicts]).tolist()
