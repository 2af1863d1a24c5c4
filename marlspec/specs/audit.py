"""Collecting what a check finds wrong."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from marlspec.data.errors import Violation, error_for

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
