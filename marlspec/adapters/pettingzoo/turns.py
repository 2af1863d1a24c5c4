"""The driver of PettingZoo's AEC API, which runs the loop of `agent_iter` and `last()`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pettingzoo import AECEnv, ParallelEnv

from marlspec.adapters.agents.drivers import (
    EVERYONE,
    RawStep,
    Remark,
    agents_at_reset,
    flags_for_all,
)
from marlspec.adapters.agents.infos import copy_of
from marlspec.adapters.pettingzoo.turn_rewards import TurnRewards
from marlspec.data.errors import Code, SpecError, show_id
from marlspec.data.values import MISSING, snapshot


def is_turn_based(env: Any) -> bool:
    """Whether an env has the AEC API. It needn't have either base class."""
    return not isinstance(env, ParallelEnv) and callable(getattr(env, "last", None))


@dataclass
class _Told:
    """What the env has said since the latest move, by agent."""

    infos: dict[Any, Any]
    terminations: dict[Any, Any]
    truncations: dict[Any, Any]
    observations: dict[Any, Any] = field(default_factory=dict)
    left: dict[Any, None] = field(default_factory=dict)
    mover: Any = MISSING

    @property
    def ends_for_all(self) -> bool:
        return bool(self.terminations.get(EVERYONE) or self.truncations.get(EVERYONE))

    def note(
        self, agent: Any, observation: Any, info: Any, terminated: Any, truncated: Any
    ) -> None:
        self.observations[agent], self.infos[agent] = observation, info
        self.terminations[agent], self.truncations[agent] = terminated, truncated


class TurnDriver:
    """One agent moves in each step. The `None` steps of finished agents are made here."""

    def __init__(self, env: Any, observe_idle: bool) -> None:
        self._env, self._observe_idle = env, observe_idle
        self._present: list[Any] = []
        self._gone: set[Any] = set()
        self._turns: Iterator[Any] | None = None
        self._remarks: list[Remark] = []
        self._rewards = TurnRewards()

    def __getstate__(self) -> dict[str, Any]:
        # An env's `agent_iter` may be a generator, which can't be copied.
        return self.__dict__ | {"_turns": None}

    def reset(self, seed: int | None, options: Any) -> RawStep:
        self._env.reset(seed=seed, options=options)
        self._present, self._gone, self._turns, self._remarks = [], set(), None, []
        self._rewards = TurnRewards()
        if not agents_at_reset(self._env):
            return RawStep({}, {}, {}, {}, {}, (), ())
        # What an agent holds at the start has no step of its own, so it stays due for the first.
        self._rewards.pay(self._held())
        return self._raw_step(self._next_move(), {})._replace(is_first=True)

    def step(self, actions: dict[Any, Any]) -> RawStep:
        (action,) = actions.values()
        self._env.step(action)
        self._rewards.pay(self._env.rewards)
        return self._raw_step(self._next_move(), self._rewards.take_rewards())

    def _raw_step(self, told: _Told, rewards: dict[Any, Any]) -> RawStep:
        remarks, self._remarks = self._remarks + self._rewards.take_remarks(), []
        acting = [] if told.mover is MISSING else [told.mover]
        tables = told.observations, told.infos, rewards, told.terminations, told.truncations
        left = list(told.left)
        if left:
            remarks += self._rewards.unequal_sums(left)
        return RawStep(*tables, self._present, acting, left, remarks=remarks)

    def _next_move(self) -> _Told:
        """Goes on to the next turn of a live agent, and works out who is still there."""
        env, gone = self._env, self._gone
        told = _Told(dict(env.infos), dict(env.terminations), dict(env.truncations))
        self._see_out(told)
        present = [agent for agent in env.agents if agent not in gone]
        if told.left:
            self._catch_up(told, present)
        if self._observe_idle:
            self._observe_others(told, present)
        if told.mover is MISSING or told.ends_for_all:
            self._end(told, present)
        elif present != self._present:
            self._write_off(told, self._present, present)
        self._present = [] if told.mover is MISSING else present
        return told

    def _see_out(self, told: _Told) -> None:
        """Makes the `None` steps of finished agents until it is a live one's turn.

        A finished agent leaves when its turn comes, since an env need not let it be observed
        before that.
        """
        env, gone, idle_steps = self._env, self._gone, 0
        while (agent := self._next_turn()) is not MISSING:
            observation, reward, terminated, truncated, info = self._last(agent)
            self._rewards.settle(agent, reward)
            if not (terminated or truncated):
                told.note(agent, observation, info, False, False)
                told.mover = agent
                gone.discard(agent)
                return
            if agent not in gone:
                told.note(agent, snapshot(observation), copy_of(info), terminated, truncated)
            if agent not in gone and agent not in told.left:
                told.left[agent], idle_steps = None, 0
            elif (idle_steps := idle_steps + 1) > len(env.agents) + len(told.left):
                raise SpecError(f"agent {show_id(agent)} has finished, but keeps getting the turn")
            gone.add(agent)
            env.step(None)
            self._rewards.pay_unless_stale(env.rewards, gone)

    def _catch_up(self, told: _Told, present: list[Any]) -> None:
        """Reads what `None` steps have changed. A wrapper may start the game again in the last."""
        env = self._env
        for agent in present:
            came_back = told.left.pop(agent, MISSING) is not MISSING
            if came_back:
                problem = "ignored its end and final observation, as it came back at once"
                self._remarks.append(Remark(agent, ("done",), problem, Code.VALUE))
            if agent != told.mover:
                told.observations.pop(agent, None)
                told.terminations[agent] = env.terminations.get(agent)
                told.truncations[agent] = env.truncations.get(agent)
                told.infos[agent] = env.infos.get(agent)

    def _observe_others(self, told: _Told, present: list[Any]) -> None:
        # An env may give all observations in one array, and put a mask into the infos in `observe`.
        if told.mover is not MISSING:
            told.observations[told.mover] = snapshot(told.observations[told.mover])
        for agent in present:
            if agent != told.mover:
                told.observations[agent] = snapshot(self._env.observe(agent))
                told.infos[agent] = self._env.infos.get(agent)

    def _end(self, told: _Told, present: list[Any]) -> None:
        """Ends the episode, for those who are still listed too."""
        if not told.ends_for_all:
            told.truncations[EVERYONE] = True  # Only `agent_iter` has stopped.
        flags = flags_for_all(present, told.terminations, told.truncations)
        told.terminations, told.truncations = flags
        if told.mover is not MISSING:
            told.left[told.mover], told.mover = None, MISSING
        self._write_off(told, self._present + present, [])

    def _write_off(self, told: _Told, before: list[Any], present: list[Any]) -> None:
        """Lets those leave who are no longer there, and have had no last turn."""
        staying = set(present)
        for agent in before:
            if agent not in staying and agent not in told.left:
                told.left[agent] = None
                self._rewards.write_off(agent, self._held().get(agent))

    def _next_turn(self) -> Any:
        """Whose turn it is, or `MISSING` at the end."""
        env, gone = self._env, self._gone
        if gone and (agents := env.agents):
            ended = env.terminations, env.truncations
            gone -= {a for a in gone.intersection(agents) if not any(d.get(a) for d in ended)}
            # For an env that keeps finished agents listed, `agent_iter` would never stop.
            if gone.issuperset(agents):
                return MISSING
        if self._turns is None:
            has_own = hasattr(env, "agent_iter")
            self._turns = iter(env.agent_iter() if has_own else AECEnv.agent_iter(env))
        return next(self._turns, MISSING)

    def _last(self, agent: Any) -> Any:
        env = self._env
        try:
            return env.last()
        except (AttributeError, KeyError) as error:
            # PettingZoo's own `last()` needs tables that an env can do without in other loops.
            if agent in self._held() and agent in env.infos:
                raise
            problem = f"went by env.rewards, as last() raised {error!r}"
        self._remarks.append(Remark(agent, ("reward",), problem, Code.TYPE))
        flags = env.terminations[agent], env.truncations[agent]
        return env.observe(agent), self._rewards.paid(agent), *flags, env.infos.get(agent)

    def _held(self) -> Any:
        """What the env has gathered for each agent since its last turn, if it says."""
        return getattr(self._env, "_cumulative_rewards", {})
