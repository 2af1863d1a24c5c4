"""One random episode, with each agent's return."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor

from marlspec import storage
from marlspec.cli.output import SHARED, Earner, cause_of, count, return_cells, right, say, table
from marlspec.cli.specs import one_env
from marlspec.data.arrays import to_array
from marlspec.data.errors import Key
from marlspec.data.recording import Recording
from marlspec.data.steps import Step
from marlspec.data.teams import members_of
from marlspec.data.values import widened
from marlspec.envs.base import EnvBase
from marlspec.envs.interface import schema_of
from marlspec.envs.loop import Loop, Plan
from marlspec.envs.video import Video
from marlspec.specs.interface import merged


class Film(Video):
    """The video of `record_video`, in the words of the command line."""

    asker = "--video"

    def cause_of(self, error: Exception) -> str:
        return cause_of(error)

    def cant_render(self, cause: str) -> str:
        return f"{super().cant_render(cause)}; or leave out --video"

    def save(self, console: Console) -> None:
        self.finish()
        say(console, f"Filmed {count(self.frames, 'frame')} to {self.path}")


class Episode:
    """Plays step by step, so that memory grows with the episode only if the data is kept.

    A batch stops when the first of its envs ends, as in `env.rollout`.
    """

    def __init__(self, env: EnvBase, *, keep_data: bool) -> None:
        self._length, self._envs = 0, env.batch_size.numel()
        self._ending: str | None = None
        self._env, self._keep_data = env, keep_data
        self._sums: dict[Earner, dict[int, np.ndarray]] = {}
        self._recording = Recording(schema_of(env).form, contiguous=True)

    def play(self, steps: int, seed: int, video: Video | None) -> None:
        """Takes at most `steps` steps, and films the env after the reset and after each step."""
        env, form = self._env, schema_of(self._env).form
        loop = Loop(env, None, Plan(steps, restart=False, contiguous=True, options=None))
        now = form.split(env.reset(seed=seed))
        if video is not None:
            video.film(env)
        self._credit(now, form.split(env.full_reward_spec.zero()))
        with _counted(steps) as numbers:
            # Not `loop.run`, which keeps every step.
            for _, step in zip(numbers, loop.steps(now)):
                if self._keep_data:
                    self._recording.add(step.now, step.after)
                self._length += 1
                self._credit(step.now, step.after)
                if video is not None:
                    video.film(env)
                if step.finished is not None:
                    self._end(step.after, int(step.finished.flatten().nonzero()[0]))
                    break

    def show(self, console: Console) -> None:
        """Prints each agent's return, and how the episode ended."""
        groups, listing = [*self._env.groups, ""], table("group", "agent", right("return"))
        for earner in sorted(self._sums, key=lambda earner: groups.index(earner[0])):
            listing.add_row(*return_cells(earner, np.mean(list(self._sums[earner].values()), 0)))
        console.print(listing)
        steps = count(self._length, "step")
        if self._ending:
            say(console, f"The episode {self._ending} after {steps}.")
        else:
            say(console, f"Stopped after {steps}, before the episode's end.")
        if self._envs > 1:
            say(console, f"The returns are means over {self._envs} envs.")

    def save(self, folder: Path, console: Console) -> None:
        """Saves the data, laid out as by `env.batches`, with the spec of one step of one env."""
        env = self._env
        shown = [env.observation_spec, env.full_done_spec]
        spec = merged([*shown, env.state_spec, env.full_action_spec])
        spec.set("next", merged([*shown, env.full_reward_spec]))
        storage.save(folder, self._recording.finish(), one_env(spec))
        say(console, f"Saved to {folder}")

    def _end(self, after: Step, env: int) -> None:
        schema = schema_of(self._env)
        keys = [(*schema.columns[i].key[:-1], "terminated") for i in schema.ends]
        terminated = schema.any_flag(after, schema.layout.under(keys)).flatten()[env]
        where = f"in env {env} " * (self._envs > 1)
        self._ending = f"{where}was {'terminated' if terminated else 'truncated'}"

    def _credit(self, before: Step, after: Step) -> None:
        """A reward goes to whoever is in its place or just leaving it, or else to the place."""
        occupants: Any = self._env.occupants
        each_env = occupants if isinstance(occupants, list) else [occupants] * self._envs
        rewards = sorted(self._rewards(before, after), key=lambda found: found[1])
        for group, position, key, reward in rewards:
            for env, value in enumerate(to_array(reward).astype(float).reshape(self._envs, -1)):
                agent = each_env[env][group][position] if group else SHARED
                if agent is None and value.any():
                    agent = self._env.groups[group][position]
                if agent is not None:
                    sums = self._sums.setdefault((group, agent, key), {})
                    sums[env] = sums.get(env, 0.0) + value

    def _rewards(self, before: Step, after: Step) -> Iterator[tuple[str, int, Key, Tensor]]:
        """The group, position, key and values of each reward; no group for a shared one."""
        schema = schema_of(self._env)
        for i, values in schema.values(after, schema.playing("reward")).items():
            key, kind = schema.columns[i].key, schema.kind_of[i]
            alive = kind.alive(before, after)
            for row, value in enumerate(members_of(values)):
                if not isinstance(value, Tensor):
                    continue
                if alive is not None:
                    value = value.masked_fill(widened(~alive[row], value), 0)
                if kind.group and kind.positions:
                    yield kind.group, kind.positions[row], key[1:], value
                else:
                    yield "", 0, key, value


@contextmanager
def _counted(steps: int) -> Iterator[Iterable[int]]:
    """`range(steps)`, with a progress bar if stderr is a terminal."""
    console = Console(stderr=True)
    # Not `disable=`, with which older versions of rich still print an empty line.
    if not console.file.isatty():
        yield range(steps)
        return
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        yield bar.track(range(steps), description="Steps")
