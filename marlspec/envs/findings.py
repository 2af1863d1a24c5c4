"""What a check finds in an env, told by agent id."""

from dataclasses import dataclass, replace
from typing import Any

from marlspec.data.errors import Code, Index, Key, SpecError, Violation, locate, show_id
from marlspec.data.values import MISSING


@dataclass(frozen=True)
class Finding:
    """A violation, with the id of the agent that it is about, if any."""

    key: Key
    """The whole key, from the root of the data."""
    problem: str
    agent: Any = MISSING
    position: Index = ()
    code: str = Code.OTHER
    is_fault: bool = True

    @property
    def violation(self) -> Violation:
        return Violation(self.key, self.position, self.problem, self.code)

    def in_env(self, index: tuple[int, ...]) -> "Finding":
        """The same finding, about one env of a batch."""
        where = f" in env {index[0] if len(index) == 1 else index}" if index else ""
        return replace(self, problem=self.problem + where)

    def error(self, prefix: str = "") -> SpecError:
        return SpecError(f"{prefix}{self}", [self.violation])

    def __str__(self) -> str:
        if self.agent is MISSING:
            return str(self.violation)
        where = filter(None, (f"agent {show_id(self.agent)}", locate(self.key[1:])))
        return f"{', '.join(where)}: {self.problem}"


class EnvFailure(RuntimeError):
    """An env of a vector raised. The text has its index, its message and its traceback.

    Attributes:
        spec_problem: The text without the traceback, if the env raised a `SpecError`.
    """

    def __init__(self, message: str, spec_problem: str | None = None) -> None:
        super().__init__(message)
        self.spec_problem = spec_problem
