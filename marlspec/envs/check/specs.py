"""Checking that an env's data is what its specs say."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from marlspec.data.errors import Code, SpecError, Violation, show_lines
from marlspec.data.values import MISSING
from marlspec.envs import checkpoints
from marlspec.envs.base import EnvBase
from marlspec.envs.check.expectation import Expectation
from marlspec.envs.check.replays import Clock, Replay, keeping_global_generators, play
from marlspec.envs.findings import EnvFailure, Finding
from marlspec.envs.seeding import derived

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

    Each sort of fault is reported once for each agent and key, at its first step, with a count.
    Step 0 is the reset. In a batch a finding also names its env; apart from that, an empty
    `Transform` or a vector around the env changes no finding. The zeros of an unobserved agent are
    no fault, though a plain `is_in` counts them. A graph's links must fit its nodes and edges, and
    an env must pay nothing to an agent who isn't present.

    What an adapter puts right or ignores, such as float64 for a float32 space, gives a warning.
    So do `env.rewards` that disagree with `last()`: both sums are reported, for the first turn at
    which they differ and for the episode.

    If the data is sound, the env is run again:

    - The same seed must give exactly the same data, infos aside, over the first 64 MB. If not, a
      warning names the first step, agent and key that differ. That is no fault, since an env that
      draws from the global `random`, or keeps state across `reset`, still runs.
    - A batched env gets three partial resets: of no env, of the first, and of all. It is a fault if
      an env restarts without being asked to, or the first doesn't when asked. It is only a warning
      if the envs were always seen to end together, or if the env raises in a partial reset.

    A `SpecError` that leaves no way to go on, such as a newcomer without a slot, is the last line
    of the report. Any other exception comes through, with the earlier findings as its notes.

    Args:
        env: The env, which is reset, so its running episode is lost. Its transforms' statistics
            stay as they were.
        return_contiguous: Whether a rollout must also stack over time. By default it must, unless
            the specs are dynamic.
        steps: How many steps to take.
        seed: The seed of the check's own runs. What the env does afterwards follows the seed that
            it had before, if any.

    Raises:
        SpecError: If there are faults. The message shows 20, and `violations` has them all.

    >>> from marlspec import from_pettingzoo
    >>> check_env_specs(from_pettingzoo("mpe2.simple_v3"), steps=5)
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"expected a marlspec env, found {type(env).__name__}: see from_pettingzoo")
    if steps < 1:
        raise ValueError(f"expected steps of at least 1, found {steps}")
    with _leaving_no_trace(env):
        report = audit_env(env, steps=steps, seed=seed)
        for line in report.warnings:
            warnings.warn(line, stacklevel=2)
        if report.faults:
            raise SpecError(show_lines(report.faults, _FAULTS_SHOWN), report.violations)
        contiguous = not env._schema.is_dynamic if return_contiguous is None else return_contiguous
        env.set_seed(seed)
        env.rollout(min(steps, 3), return_contiguous=contiguous)


@contextmanager
def _leaving_no_trace(env: EnvBase) -> Iterator[None]:
    """Afterwards undoes the check's seed, and what its runs taught the transforms."""
    before = checkpoints.state_of(env)
    with keeping_global_generators():
        try:
            yield
        finally:
            # A simulator's own generator can't be put back, so it gets a seed that follows from
            # where the env's was. A reset hands that over. If a faulty env raises in it, or a
            # vector has closed, the check's own error is the one to tell of.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                env.set_seed(derived(0, before["generators"][0].tolist()) % 2**31)
                env.reset()
            with suppress(RuntimeError):
                # With a number as its roster, an env has taken its kinds from the check's seed.
                checkpoints.load(env, before | {"outline": checkpoints.state_of(env)["outline"]})


def audit_env(env: EnvBase, steps: int = 100, seed: int = 0) -> Report:
    """What `check_env_specs` finds, as a value. The env stays as these runs leave it."""
    env.set_seed(seed)
    log = _Log()
    env._report_to(log.pending)
    try:
        _explore(env, steps, seed, log)
    except Exception as error:
        cause = str(error) if isinstance(error, SpecError) else None
        cause = error.spec_problem if isinstance(error, EnvFailure) else cause
        if cause is None:
            log.add([])
            report = log.report()
            for line in (report.faults + report.warnings)[:_FAULTS_SHOWN]:
                error.add_note(f"found before this: {line}")
            raise
        log.add([Finding((), f"the check can't go on: {cause}")])
    finally:
        env._report_to(None)
    return log.report()


def _explore(env: EnvBase, steps: int, seed: int, log: "_Log") -> None:
    at_reset = Expectation(env, "observation", "done")
    at_step = Expectation(env, "observation", "done", "reward")
    for name, ids in env.groups.items():
        if name in env.full_action_spec and (count := _size_of(env, name)) != len(ids):
            raise SpecError(f"group {name!r}: expected {count} ids in env.groups, found {len(ids)}")
    replay, ends_apart = Replay(env, seed), False
    for result in play(env, steps, log.clock):
        if result.is_reset:
            findings = at_reset.findings(result.data, result.restarted)
            ends_apart |= result.restarted is not None and not result.restarted.all()
        else:
            findings = at_step.findings(result.data)
        log.add(findings)
        if any(map(_hides_the_end, findings)):
            return
        if not log.has_faults:
            replay.keep(result)
    if not log.has_faults:
        # The runs that follow would only find the same again.
        env._report_to([])
        if unrepeatable := replay.unrepeatable(steps, log.clock):
            log.add([unrepeatable])
        if ignored := replay.ignored_reset(steps, is_needed=ends_apart):
            log.add([ignored], "after a partial reset")


def _size_of(env: EnvBase, group: str) -> int:
    shape = env.full_action_spec[group].shape[len(env.batch_size) :]
    return shape[0] if shape else len(env.agent_spec(group))


def _hides_the_end(finding: Finding) -> bool:
    return finding.key[-1:] == ("done",) and finding.code == Code.TYPE


class _Log:
    """Keeps the first finding of each sort, and counts the later ones."""

    def __init__(self) -> None:
        self.clock, self.has_faults = Clock(), False
        self.pending: list[Finding] = []
        """Where the env puts what only it can find."""
        self._first: dict[Any, tuple[str, Finding]] = {}
        self._counts: Counter[Any] = Counter()

    def add(self, findings: list[Finding], when: str = "") -> None:
        when = when or str(self.clock)
        for finding in self.pending + findings:
            # Without an id, only the position tells the members of a stack apart.
            who = finding.position if finding.agent is MISSING else finding.agent
            sort = who, finding.key, finding.code, finding.is_fault
            self._first.setdefault(sort, (when, finding))
            self._counts[sort] += 1
            self.has_faults |= finding.is_fault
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
