"""What a check finds in an env, told by agent id."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from marlspec.data.errors import Code, Index, Key, SpecError, Violation, locate, show_id
from marlspec.data.steps import Step
from marlspec.data.values import MISSING

if TYPE_CHECKING:
    from marlspec.envs.base import EnvBase
    from marlspec.envs.kinds import Kind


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


def about_agent(
    env: "EnvBase", kind: "Kind", row: int, where: Index, key: Key, problem: str
) -> Finding:
    """A fault in one row of a kind's column, in the env `where` of the batch."""
    if kind.group is None or not kind.positions:
        return Finding(key, problem).in_env(where)
    position = kind.positions[row]
    agent = env._agent_at(kind.group, position, where)
    return Finding(key, problem, agent, (position,)).in_env(where)


def lost_rewards(env: "EnvBase", before: Step, after: Step) -> Iterator[Finding]:
    """The rewards of a step for agents who are absent on both sides of it, and so in no life."""
    schema = env._schema
    for i in schema.playing("reward"):
        kind, rewards = schema.kind_of[i], schema.get(after, i)
        if not kind.group or kind.env_dim is not None or rewards is None:
            continue
        try:
            alive = kind.alive(before, after)
            paid = rewards.reshape(*kind.rows, -1).ne(0).any(-1)
        except RuntimeError:  # A wrong shape is a fault of its own.
            continue
        if alive is None:
            continue
        for row, *where in (paid & ~alive).nonzero().tolist():
            problem = (
                f"expected 0 for an agent who isn't present, found {rewards[row, *where].tolist()}"
                ": keep the agent present until it is paid"
            )
            yield about_agent(env, kind, row, tuple(where), schema.columns[i].key, problem)


class EnvFailure(RuntimeError):
    """An env of a vector raised. The text has its index, its message and its traceback.

    Attributes:
        spec_problem: The text without the traceback, if the env raised a `SpecError`.
    """

    def __init__(self, message: str, spec_problem: str | None = None) -> None:
        super().__init__(message)
        self.spec_problem = spec_problem
