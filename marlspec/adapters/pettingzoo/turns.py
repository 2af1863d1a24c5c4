"""The driver of PettingZoo's AEC API, which runs the loop of `agent_iter` and `last()`."""

from collections.abc import Iterator
from typing import Any

from pettingzoo import AECEnv, ParallelEnv

from marlspec.adapters.pettingzoo.drivers import (
    EVERYONE,
    RawStep,
    Remark,
    agents_at_reset,
    flags_for_all,
)
from marlspec.adapters.pettingzoo.infos import copy_of
from marlspec.adapters.pettingzoo.ledger import Ledger
from marlspec.data.errors import Code, SpecError, show_id
from marlspec.data.values import MISSING, snapshot


def is_turn_based(env: Any) -> bool:
    """Whether an env has the AEC API. It needn't have either base class."""
    return not isinstance(env, ParallelEnv) and callable(getattr(env, "last", None))


class TurnDriver:
    """One agent moves in each step. The `None` steps of finished agents are made here."""

    def __init__(self, env: Any, observe_idle: bool) -> None:
        self._env, self._observe_idle = env, observe_idle
        self._present: list[Any] = []
        self._gone: set[Any] = set()
        self._turns: Iterator[Any] | None = None
        self._remarks: list[Remark] = []
        self.ledger = Ledger()

    def __getstate__(self) -> dict[str, Any]:
        # An env's `agent_iter` may be a generator, which can't be copied.
        return self.__dict__ | {"_turns": None}

    def reset(self, seed: int | None, options: Any) -> RawStep:
        self._env.reset(seed=seed, options=options)
        self._present, self._gone, self._turns, self._remarks = [], set(), None, []
        self.ledger = Ledger()
        if not agents_at_reset(self._env):
            return RawStep({}, {}, {}, {}, {}, (), ())
        # What an agent holds at the start has no step of its own, so it stays due for the first.
        self.ledger.pay(self._held())
        return self._next_move()

    def step(self, actions: dict[Any, Any]) -> RawStep:
        (action,) = actions.values()
        self._env.step(action)
        self.ledger.pay(self._env.rewards)
        raw_step = self._next_move()
        return raw_step._replace(rewards=self.ledger.take_rewards())

    def _next_move(self) -> RawStep:
        """Sees finished agents out until it is a live one's turn.

        A finished agent leaves when its turn comes, since an env need not let it be observed
        before that.
        """
        env, gone = self._env, self._gone
        observations, infos = {}, dict(env.infos)
        terminations, truncations = dict(env.terminations), dict(env.truncations)
        left: dict[Any, None] = {}
        acting, idle_steps, has_stepped = [], 0, False
        while (agent := self._next_turn()) is not MISSING:
            observation, reward, terminated, truncated, info = self._last(agent)
            self.ledger.settle(agent, reward)
            if not (terminated or truncated):
                acting.append(agent)
                gone.discard(agent)
                break
            if agent not in gone:
                observations[agent], infos[agent] = snapshot(observation), copy_of(info)
                terminations[agent], truncations[agent] = terminated, truncated
            if agent not in gone and agent not in left:
                left[agent], idle_steps = None, 0
            elif (idle_steps := idle_steps + 1) > len(env.agents) + len(left):
                raise SpecError(f"agent {show_id(agent)} has finished, but keeps getting the turn")
            gone.add(agent)
            env.step(None)
            self.ledger.pay_unless_stale(env.rewards)
            has_stepped = True

        present = [agent for agent in env.agents if agent not in gone]
        if has_stepped:
            now = env.terminations, env.truncations, env.infos
            for other in present:
                terminations[other], truncations[other], infos[other] = (d.get(other) for d in now)
                if left.pop(other, MISSING) is not MISSING:
                    observations.pop(other)
                    problem = "ignored its end and final observation, as it came back at once"
                    self._remarks.append(Remark(other, ("done",), problem, Code.VALUE))
        if acting:
            if self._observe_idle:
                observation = snapshot(observation)
                for other in present:
                    if other != agent:
                        observations[other] = snapshot(env.observe(other))
                        # An env may put its mask into the infos in `observe`.
                        infos[other] = env.infos.get(other)
            observations[agent], infos[agent] = observation, info
            terminations[agent] = truncations[agent] = False

        ends_for_all = terminations.get(EVERYONE) or truncations.get(EVERYONE)
        if ends_for_all or not acting:
            if not ends_for_all:
                truncations[EVERYONE] = True  # `agent_iter` has stopped, whoever is still listed.
            terminations, truncations = flags_for_all(present, terminations, truncations)
            self._present, present, acting = self._present + present, [], []
        if present != self._present:
            accounted = {*present, *left}
            for other in dict.fromkeys(self._present):
                if other not in accounted:
                    left[other] = None
                    is_settled = other in observations and other == agent
                    self.ledger.write_off(other, 0 if is_settled else self._held().get(other))
        self._present = present
        remarks, self._remarks = self._remarks + self.ledger.take_remarks(), []
        told = observations, infos, {}, terminations, truncations
        return RawStep(*told, present, acting, list(left), False, remarks)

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
        return env.observe(agent), self.ledger.paid(agent), *flags, env.infos.get(agent)

    def _held(self) -> Any:
        """What the env has gathered for each agent since its last turn, if it says."""
        return getattr(self._env, "_cumulative_rewards", {})
