"""Whole episodes, from an env of any batch size."""

import math
import operator
import warnings
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.padded_rows import padded_rows
from marlspec.data.recording import Recording
from marlspec.data.step_form import StepForm
from marlspec.data.steps import Columns, Step
from marlspec.data.values import MISSING, require_count
from marlspec.envs.loop import Loop, Plan, Policy
from marlspec.envs.schema import Schema

if TYPE_CHECKING:
    from marlspec.envs.base import EnvBase

MAX_STEPS = 10_000


def play_episodes(
    env: "EnvBase", n: int, policy: Policy | None, max_steps: int, options: dict[str, Any] | None
) -> TensorDictBase:
    """What `env.episodes` gives."""
    n = require_count("n", n)
    schema = env._schema
    loop = Loop(env, policy, Plan(max_steps, True, True, options))
    log, kept = _Log(schema, n, max_steps), _kept_form(schema.form, n)
    recording = Recording(kept, contiguous=True)
    for step in loop.steps(loop.start(), log.ends):
        recording.add(_first_envs(step.now, kept), _first_envs(step.after, kept))
        if log.is_complete:
            break
    if log.cut and max_steps == MAX_STEPS:
        warnings.warn(
            f"{log.cut} of {n} episodes didn't end and were truncated after {MAX_STEPS:,} steps: "
            "pass max_steps to choose the limit",
            stacklevel=3,
        )
    return padded_rows(recording.finish(), *log.rows())


def _kept_form(form: StepForm, n: int) -> StepForm:
    """That of the batch's first rows, which play all `n` episodes. Unlike envs are all kept."""
    if not form.batch_size or any(0 in holder.env_dims for holder in form.holders):
        return form
    rows, *others = form.batch_size
    needed = math.ceil(n / math.prod(others))
    return form.with_batch_size((needed, *others)) if needed < rows else form


def _first_envs(step: Step, kept: StepForm) -> Step:
    """A copy of the rows of a step that `kept` has room for."""
    if kept.batch_size == step.form.batch_size:
        return step
    rows, columns = kept.batch_size[0], Columns()
    for address, column in step.columns.items():
        if isinstance(column, Tensor):
            columns[address] = column[:, :rows].clone()
        else:
            columns[address] = [x if x is MISSING else x[:rows].clone() for x in column]
    return Step(columns, kept)


class _Log:
    """Where the wanted episodes lie. Episode `i` is the next one of env `i % envs`.

    So each env has its share from the start: the first to end anywhere would be the short ones.
    An env that has played its share goes on, and what it then does is thrown away.

    Attributes:
        cut: How many of the wanted episodes were truncated.
    """

    def __init__(self, schema: Schema, n: int, max_steps: int) -> None:
        self._schema, self._n, self._max_steps = schema, n, max_steps
        self._envs = schema.specs.shape.numel()
        self._starts = [0] * self._envs
        self._numbers = list(range(self._envs))
        self._spans: dict[int, tuple[int, int]] = {}
        self._time = self.cut = 0

    @property
    def is_complete(self) -> bool:
        return len(self._spans) == self._n

    def ends(self, after: Step) -> tuple[Step, Tensor | None]:
        """A step's result, truncated where it is due, and the envs whose episode ends with it."""
        self._time += 1
        finished = self._schema.finished(after)
        ended = [False] * self._envs if finished is None else finished.flatten().tolist()
        if self._time - min(self._starts) >= self._max_steps:
            lengths = (self._time - start for start in self._starts)
            cut = [length >= self._max_steps and not own for length, own in zip(lengths, ended)]
            self.cut += sum(own and i < self._n for own, i in zip(cut, self._numbers))
            envs = self._as_batch(cut)
            after = self._schema.ended(after, envs, "truncated")
            ended = list(map(operator.or_, ended, cut))
            finished = self._as_batch(ended)
        if finished is not None:
            self._note([env for env, own in enumerate(ended) if own])
        return after, finished

    def rows(self) -> tuple[Tensor, Tensor]:
        """For each episode and time, its step in the flattened run, and whether there is one."""
        starts, lengths = torch.tensor([self._spans[i] for i in range(self._n)], device="cpu").T
        envs = torch.arange(self._n, device="cpu") % self._envs
        times = torch.arange(int(lengths.max()), device="cpu")
        filled = times < lengths[:, None]
        return (envs * self._time + starts)[:, None] + times * filled, filled

    def _note(self, envs: list[int]) -> None:
        for env in envs:
            number, start = self._numbers[env], self._starts[env]
            if number < self._n:
                self._spans[number] = start, self._time - start
            self._numbers[env], self._starts[env] = number + self._envs, self._time

    def _as_batch(self, flags: list[bool]) -> Tensor:
        return torch.tensor(flags, device=self._schema.kinds[0].device).reshape(
            self._schema.specs.shape
        )
