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


Explain = Callable[[], Iterable[Violation]]


class Audit:
    """Collects faults. Checks of values on an accelerator are read together, at the end."""

    def __init__(self) -> None:
        self._failed: list[Explain] = []
        self._unread: list[tuple[Tensor, Explain]] = []

    def add(self, violation: Violation) -> None:
        self._failed.append(lambda: (violation,))

    def require(self, fine: Tensor, explain: Explain) -> None:
        """Notes that all of `fine` must be true; `explain` is called only if it isn't."""
        self._unread.append((fine.all(), explain))

    def require_equal(self, a: Tensor, b: Tensor, explain: Explain) -> None:
        """`require(a == b, explain)`, in one kernel where reading the answer costs no wait."""
        if not a.is_cpu:
            self.require(a == b, explain)
        elif not a.equal(b):
            self._failed.append(explain)

    def passed(self) -> bool:
        return not self._failures()

    def violations(self) -> list[Violation]:
        found = [violation for explain in self._failures() for violation in explain()]
        return sorted(found, key=lambda violation: violation.index)

    def raise_any(self) -> None:
        if not self.passed():
            raise error_for(self.violations())

    def _failures(self) -> list[Explain]:
        unread, self._unread = self._unread, []
        if unread:
            device = unread[0][0].device
            verdicts = torch.stack([fine.to(device) for fine, _ in unread]).tolist()
            self._failed += [explain for fine, (_, explain) in zip(verdicts, unread) if not fine]
        return self._failed


class FormAudit(Audit):
    """An audit of keys, shapes and dtypes, which lets any values pass."""

    def require(self, fine: Tensor, explain: Explain) -> None:
        pass

    def require_equal(self, a: Tensor, b: Tensor, explain: Explain) -> None:
        pass
