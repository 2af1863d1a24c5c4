"""What a check finds in an env, told by agent id."""

from dataclasses import dataclass
from typing import Any

from marlspec.specs.data import MISSING
from marlspec.specs.errors import Index, Key, SpecError, Violation, locate


@dataclass(frozen=True)
class Finding:
    """A violation, with the id of the agent that it is about, if any."""

    key: Key
    """The whole key, from the root of the data."""
    problem: str
    agent: Any = MISSING
    position: Index = ()
    is_fault: bool = True

    @property
    def violation(self) -> Violation:
        return Violation(self.key, self.position, self.problem)

    def error(self, prefix: str = "") -> SpecError:
        return SpecError(f"{prefix}{self}", [self.violation])

    def __str__(self) -> str:
        if self.agent is MISSING:
            return str(self.violation)
        where = filter(None, (f"agent {show_id(self.agent)}", locate(self.key[1:])))
        return f"{', '.join(where)}: {self.problem}"


def show_id(agent: Any) -> str:
    """An id as its author would type it, without NumPy's wrappers."""

    def plain(part: Any) -> Any:
        if type(part) is tuple:
            return tuple(map(plain, part))
        return part.item() if type(part).__module__ == "numpy" else part

    return repr(plain(agent))
