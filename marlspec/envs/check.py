"""Checking that an env's data is what its specs say."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from marlspec.envs.base import EnvBase
from marlspec.envs.findings import Finding
from marlspec.envs.schema import merged
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import MISSING, entries_of, is_lazy, is_node
from marlspec.specs.errors import SpecError, Violation, show_lines
from marlspec.specs.place import Audit, Place

_FAULTS_SHOWN = 20


@dataclass
class Report:
    """What a check found: a line for each kind of fault of each agent and key."""

    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)


def check_env_specs(
    env: EnvBase, return_contiguous: bool | None = None, *, steps: int = 100, seed: int = 0
) -> None:
    """Takes random steps, over several episodes if need be, and checks all data against the specs.

    What an adapter quietly puts right, such as float64 for a float32 space, gives a warning.

    Args:
        env: The env, which is seeded and reset.
        return_contiguous: Whether a rollout must also stack over time. By default it must, unless
            the specs are dynamic.
        steps: How many steps to take.
        seed: The env's seed.

    Raises:
        SpecError: With each undeclared or missing key and each wrong shape, dtype or value once,
            by its first step, the agent's id and the key.
    """
    report = audit_env(env, steps=steps, seed=seed)
    for line in report.warnings:
        warnings.warn(line, stacklevel=2)
    if report.faults:
        raise SpecError(show_lines(report.faults, _FAULTS_SHOWN), report.violations)
    contiguous = not env._schema.is_dynamic if return_contiguous is None else return_contiguous
    env.set_seed(seed)
    env.rollout(min(steps, 3), return_contiguous=contiguous)


def audit_env(env: EnvBase, steps: int = 100, seed: int = 0) -> Report:
    """What `check_env_specs` finds, as a value."""
    if not isinstance(env, EnvBase):
        raise TypeError(f"expected a marlspec env, found {type(env).__name__}: see from_pettingzoo")
    if steps < 1:
        raise ValueError(f"expected steps of at least 1, found {steps}")
    env.set_seed(seed)
    log = _Log()
    env._report_to(log.pending)
    try:
        _explore(env, steps, log)
    except Exception as error:
        # From the envs of a vector, which may be in other processes, only the text arrives.
        cause = str(error).partition("\n\n")[0]
        if not (isinstance(error, SpecError) or re.match(r"env \d+ raised SpecError: ", cause)):
            log.add([])
            report = log.report()
            for line in (report.faults + report.warnings)[:_FAULTS_SHOWN]:
                error.add_note(f"found before this: {line}")
            raise
        log.add([Finding((), f"the check can't go on: {cause}")])
    finally:
        env._report_to(None)
    return log.report()


def _explore(env: EnvBase, steps: int, log: "_Log") -> None:
    at_reset = _Expectation(env, "observation", "done")
    at_step = _Expectation(env, "observation", "done", "reward")
    for name, ids in env.groups.items():
        if name in env.full_action_spec and (count := len(env.agent_spec(name))) != len(ids):
            raise SpecError(f"group {name!r}: expected {count} ids in env.groups, found {len(ids)}")
    current = env.reset()
    log.add(at_reset.findings(current))
    for remaining in reversed(range(steps)):
        log.step += 1
        current = env.rand_step(current)
        findings = at_step.findings(current["next"])
        log.add(findings or _endless(current["next"]))
        if not remaining or any(map(_hides_the_end, findings)):
            return
        finished = env._finished(current["next"])
        current = env.step_mdp(current)
        if finished is not None and not env.batch_size:
            log.episode, log.step = log.episode + 1, 0
            current = env.reset()
            log.add(at_reset.findings(current))
        elif finished is not None:
            current = env.reset(current.set("_reset", finished.unsqueeze(-1)))
            log.add(at_reset.findings(current, restarted=finished))


def _endless(data: Any) -> list[Finding]:
    """A warning for each root flag that is set without `done`, and so ends nothing."""
    done, problem = data.get("done", None), "set while 'done' is not, so the episode goes on"
    flags = {} if done is None else {n: data.get(n, None) for n in ("terminated", "truncated")}
    return [
        Finding((name,), problem, is_fault=False)
        for name, flag in flags.items()
        if flag is not None and flag.logical_and(done.logical_not()).any()
    ]


def _hides_the_end(finding: Finding) -> bool:
    return finding.key[-1:] == ("done",) and _sort_of(finding.problem) == "expected a tensor"


class _Log:
    """Keeps the first finding of each sort, and counts the later ones."""

    def __init__(self) -> None:
        self.episode, self.step = 1, 0
        self.pending: list[Finding] = []
        """Where an adapter puts what it finds."""
        self._first: dict[Any, tuple[str, Finding]] = {}
        self._counts: Counter[Any] = Counter()

    def add(self, findings: list[Finding]) -> None:
        when = f"step {self.step}" + " (reset)" * (self.step == 0)
        when += f" of episode {self.episode}" * (self.episode > 1)
        for finding in self.pending + findings:
            # Without an id, only the position tells the members of a stack apart.
            who = finding.position if finding.agent is MISSING else finding.agent
            sort = who, finding.key, _sort_of(finding.problem)
            self._first.setdefault(sort, (when, finding))
            self._counts[sort] += 1
        self.pending.clear()

    def report(self) -> Report:
        report = Report()
        for sort, (when, finding) in self._first.items():
            count = self._counts[sort]
            line = f"{when}, {finding}" + f" ({count} times)" * (count > 1)
            if finding.is_fault:
                report.faults.append(line)
                report.violations.append(finding.violation)
            else:
                report.warnings.append(line)
        return report


def _sort_of(problem: str) -> str:
    """A problem without its particulars: `expected shape`, `expected a value`, and so on."""
    if "found nan" in problem:
        return "nan"
    words = problem.split()
    return " ".join(words[: 3 if words[1:2] in (["a"], ["an"]) else 2]).rstrip(",")


class _Expectation:
    """The data that an env should give at a reset, or at a step."""

    def __init__(self, env: EnvBase, *roles: str) -> None:
        self._env = env
        self._required = merged(env._specs[role] for role in roles)
        self._allowed = merged(env._specs[role] for role in (*roles, "state"))
        self._by_env: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def findings(self, data: Any, restarted: Tensor | None = None) -> list[Finding]:
        """After a partial reset, only the `restarted` envs count, and keys may be left over."""
        undeclared = restarted is None
        if not self._violations(data, self._required, self._allowed, undeclared):
            return []
        found = []
        for index in np.ndindex(*self._env.batch_size):
            if restarted is not None and not restarted[index]:
                continue
            part = data[index] if index else data
            for violation in self._violations(part, *self._specs_of(index), undeclared):
                if not self._is_excused(violation, part):
                    finding = self._named(violation, index)
                    where = f" in env {index[0] if len(index) == 1 else index}" if index else ""
                    found.append(replace(finding, problem=finding.problem + where))
        return found

    def _violations(
        self, data: Any, required: Any, allowed: Any, undeclared: bool
    ) -> list[Violation]:
        audit = Audit()
        required._audit([data], Place(), audit)
        extra = _undeclared(allowed, data, Place()) if undeclared else ()
        return [*audit.violations(), *extra]

    def _specs_of(self, index: tuple[int, ...]) -> tuple[Any, Any]:
        """One env's specs, with lazy groups, so that violations say which agent they are about."""
        if index not in self._by_env:
            pair = [self._required.clone(), self._allowed.clone()]
            for position in index:
                pair = [spec._take(0, position) for spec in pair]
            for spec in pair:
                for name in self._env.groups:
                    if isinstance(group := spec.get(name), CompositeSpec) and group.ndim:
                        spec._entries[name] = group._as_stack(0)
            self._by_env[index] = pair[0], pair[1]
        return self._by_env[index]

    def _is_excused(self, violation: Violation, data: Any) -> bool:
        """Whether it is about the zeros that an unobserved agent holds."""
        key, index = violation.key, violation.index
        if not index or key[1:2] not in (("observation",), ("info",)):
            return False
        observed = data[key[0]].unbind(0)[index[0]].get("observed", None)
        about_form = _sort_of(violation.problem) in ("expected shape", "expected dtype")
        return observed is not None and not observed.any() and not about_form

    def _named(self, violation: Violation, env: tuple[int, ...]) -> Finding:
        key, index = violation.key, violation.index
        if not (key and index and key[0] in self._env.groups):
            return Finding(key, violation.problem, position=index)
        return Finding(key, violation.problem, self._env._agent_at(key[0], index[0], env), index)


def _undeclared(spec: Any, data: Any, at: Place) -> Iterator[Violation]:
    if spec._leaves_only or not is_node(data):
        return
    dim = getattr(spec, "stack_dim", data.stack_dim if is_lazy(data) else None)
    if dim is not None:
        if data.batch_size[dim : dim + 1] == spec.shape[dim : dim + 1] != ():
            for i, pair in enumerate(zip(spec.unbind(dim), data.unbind(dim))):
                yield from _undeclared(*pair, at.members([i]))
        return
    for name, value in entries_of(data).items():
        if name in spec._entries:
            yield from _undeclared(spec._entries[name], value, at.child(name))
        else:
            yield at.child(name).violation(0, "undeclared: no spec has this key")
