"""One random episode, with each agent's return."""

from collections.abc import Hashable
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from marlspec import storage
from marlspec.envs.base import EnvBase
from marlspec.envs.rollout import Recording
from marlspec.specs.composite import CompositeSpec


class Episode:
    """Plays step by step, so that memory grows with the episode only if the data is kept.

    Attributes:
        length: The number of steps taken.
        ending: `"terminated"` or `"truncated"`, once the episode is over.
    """

    def __init__(self, env: EnvBase, *, keep_data: bool) -> None:
        self.length = 0
        self.ending: str | None = None
        self._env, self._keep_data = env, keep_data
        self._returns: dict[str, dict[Hashable, float]] = {}
        self._recording = Recording(0, contiguous=not env.specs.is_dynamic)

    @property
    def returns(self) -> list[tuple[str, Hashable, float]]:
        """The group, id and return of each agent that took part, in order of appearance."""
        return [(group, *item) for group, own in self._returns.items() for item in own.items()]

    def play(self, steps: int, seed: int) -> None:
        """Takes at most `steps` steps, with a progress bar if stderr is a terminal."""
        env, console = self._env, Console(stderr=True)
        current = env.reset(seed=seed)
        self._credit({group: [0.0] * len(places) for group, places in env.groups.items()})
        columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
        with Progress(
            *columns, console=console, transient=True, disable=not console.file.isatty()
        ) as bar:
            for _ in bar.track(range(steps), description="Steps"):
                step = env.rand_step(current)
                following = step["next"]
                self.length += 1
                self._credit(
                    {group: following[group, "reward"][:, 0].tolist() for group in env.groups}
                )
                if self._keep_data:
                    self._recording.add_input(step)
                    self._recording.add_result(following)
                if following["done"]:
                    self.ending = "terminated" if following["terminated"] else "truncated"
                    break
                current = env.step_mdp(step)

    def save(self, folder: Path) -> None:
        """Saves the data, laid out as by `env.rollout`, with the spec of one step."""
        data, env = self._recording.finish(), self._env
        shown = CompositeSpec().update(env.observation_spec).update(env.full_done_spec)
        following = shown.clone().update(env.full_reward_spec)
        storage.save(folder, data, shown.update(env.full_action_spec).set("next", following))

    def _credit(self, rewards: dict[str, list[float]]) -> None:
        """A slot's reward goes to whoever is in it now, which includes those just leaving."""
        for group, agents in self._env.occupants.items():
            returns = self._returns.setdefault(group, {})
            for agent, reward in zip(agents, rewards[group]):
                if agent is not None:
                    returns[agent] = returns.get(agent, 0.0) + reward
