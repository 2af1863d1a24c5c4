"""Running the envs of a shard on their parts of the vector's buffer."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensordict import TensorDict, TensorDictBase

from marlspec.data.buffer import Buffer
from marlspec.data.errors import Code, SpecError
from marlspec.data.overlay import merge, overlay
from marlspec.data.values import MISSING_ENTRY
from marlspec.envs.base import EnvBase
from marlspec.envs.buffered import Runner
from marlspec.envs.check.expectation import Expectation
from marlspec.envs.findings import Finding
from marlspec.envs.schema import ROLES, Schema
from marlspec.specs.interface import merged


def runner_for(
    envs: Sequence[Any], schema: Schema, buffer: Buffer, written: Buffer, adapted: bool
) -> Runner:
    """Adapted envs work right in the vector's memory, so no tensordict is made for them."""
    if adapted:
        together: Runner = envs[0]._runner_for(envs, schema, buffer)
        return together
    parts = zip(envs, buffer.parts, written.parts)
    return OneByOne([TensorDictRunner(env, schema, own, extra) for env, own, extra in parts])


class OneByOne:
    """A `Runner` from one for each env."""

    def __init__(self, runners: Sequence["TensorDictRunner"]) -> None:
        self._runners = runners
        self.at = 0

    def report_to(self, i: int, findings: list[Finding] | None) -> None:
        self._runners[i].report_to(findings)

    def reset(self, envs: Sequence[int], options: Any, given: Sequence[int]) -> None:
        for self.at in envs:
            self._runners[self.at].reset(options, given)

    def step(self, envs: Sequence[int], given: Sequence[int], written: Sequence[int]) -> None:
        for self.at in envs:
            self._runners[self.at].step(given, written)


class TensorDictRunner:
    """Any other env. Its current tensordict stays here, with any entries that no spec has."""

    def __init__(self, env: EnvBase, schema: Schema, buffer: Buffer, written: Buffer) -> None:
        self._env, self._schema, self._buffer, self._written = env, schema, buffer, written
        self._current: TensorDictBase = TensorDict()
        self._findings: list[Finding] | None = None

    def report_to(self, findings: list[Finding] | None) -> None:
        self._findings = findings
        self._env._report_to(findings)
        if findings is not None:
            self._at_reset = Expectation(self._env, "observation", "done")
            self._at_step = Expectation(self._env, "observation", "done", "reward")
            whole = merged(self._schema.specs[role] for role in ROLES)
            self._stand_in = whole.project(whole.zero())

    def reset(self, options: Any, given: Sequence[int]) -> None:
        states = self._buffer.read(given) if given else None
        self._current = self._env.reset(states, options=options)
        if self._findings is not None:
            self._note(self._findings, self._at_reset.findings(self._current))
        self._publish(self._current, self._schema.at_reset)

    def step(self, given: Sequence[int], written: Sequence[int]) -> None:
        current = merge(self._current, self._buffer.read(given))
        if written:
            current.set("next", self._written.read(written))
        stepped = self._env.step(current)
        self._current = self._env.step_mdp(stepped)
        following = stepped.get("next")
        if self._findings is not None:
            self._note(self._findings, self._at_step.findings(following))
        if self._schema.states:
            following = overlay(self._current, following)
        self._publish(following, self._schema.at_step)

    def _note(self, findings: list[Finding], found: list[Finding]) -> None:
        """Keeps the faults that the buffer hides. The check sees wrong values for itself."""
        findings += [finding for finding in found if finding.code not in (Code.VALUE, Code.NAN)]

    def _publish(self, data: TensorDictBase, columns: Sequence[int]) -> None:
        if self._findings is not None:
            # What doesn't fit has been noted, and the check goes on with a value in the spec.
            self._buffer.write(self._stand_in, set(columns).difference(self._schema.states))
            with suppress(SpecError):
                self._buffer.write(data, (), columns)
            return
        absent = set(columns).difference(self._buffer.write(data, columns), self._schema.states)
        if absent:
            raise self._schema.columns[min(absent)].at().error(0, MISSING_ENTRY, Code.MISSING)
