"""What a step of a raw env tells, whatever its API, and the driver of the Parallel API."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from marlspec.data.errors import Code, Key, SpecError
from marlspec.data.values import describe

EVERYONE = "__all__"
"""The key in terminations and truncations that ends the episode, as in RLlib."""


class Remark(NamedTuple):
    """How the driver read something ambiguous about an agent. Only a check tells of it."""

    agent: Any
    key: Key
    problem: str
    code: Code = Code.OTHER


class RawStep(NamedTuple):
    """The state of play after a reset or a step. The mappings are by agent id."""

    observations: Mapping[Any, Any]
    infos: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    terminations: Mapping[Any, Any]
    truncations: Mapping[Any, Any]
    present: Sequence[Any]
    acting: Sequence[Any]
    left: Sequence[Any] = ()
    """Who left in this step."""
    steady: bool = False
    """Whether the same agents are present and acting as before, and none has finished."""
    remarks: Sequence[Remark] = ()
    is_first: bool = False
    """Whether it is a reset's."""


class Driver(Protocol):
    """Speaks one API of raw envs. It knows nothing of slots or columns."""

    def reset(self, seed: int | None, options: Any) -> RawStep: ...

    def step(self, actions: dict[Any, Any]) -> RawStep: ...


class ParallelDriver:
    """All agents act in each step, for as long as `env.agents` lists any."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._present: list[Any] = []
        self._gone: set[Any] = set()

    def reset(self, seed: int | None, options: Any) -> RawStep:
        observations, infos = _dicts(self._env.reset(seed=seed, options=options), 2, "reset")
        self._present, self._gone = agents_at_reset(self._env), set()
        return RawStep(observations, infos, {}, {}, {}, self._present, self._present, is_first=True)

    def step(self, actions: dict[Any, Any]) -> RawStep:
        results = _dicts(self._env.step(actions), 5, "step")
        observations, rewards, terminations, truncations, infos = results
        before, agents = self._present, list(self._env.agents)
        if agents == before and not (any(terminations.values()) or any(truncations.values())):
            return RawStep(
                observations, infos, rewards, terminations, truncations, before, before, (), True
            )

        def finished(agent: Any) -> Any:
            return terminations.get(agent) or truncations.get(agent)

        known = {*before, *self._gone}
        # An agent can join and finish in one step.
        here = before + [
            agent
            for agent in dict.fromkeys([*agents, *observations])
            if agent not in known and agent != EVERYONE and finished(agent)
        ]
        remarks = []
        if finished(EVERYONE):
            here = list(dict.fromkeys(here + [agent for agent in agents if not finished(agent)]))
            terminations, truncations = flags_for_all(here, terminations, truncations)
        else:
            problem = "counted as gone, as it has finished but is still in env.agents"
            remarks = [Remark(a, ("present",), problem, Code.VALUE) for a in agents if finished(a)]
        self._present = present = [agent for agent in agents if not finished(agent)]
        staying = set(present)
        left = [agent for agent in here if agent not in staying]
        remarks = [remark for remark in remarks if remark.agent in left]
        self._gone.update(left)
        told = observations, infos, rewards, terminations, truncations
        return RawStep(*told, present, present, left, remarks=remarks)


def close(env: Any) -> None:
    """Closes an env. One without PettingZoo's base class may have nothing to close."""
    if hasattr(env, "close"):
        env.close()


def agents_at_reset(env: Any) -> list[Any]:
    """A copy of `env.agents`."""
    agents = getattr(env, "agents", None)
    if agents is None:
        raise SpecError(
            "expected env.agents after the env's reset(), found none: "
            "set self.agents = list(self.possible_agents) there"
        )
    return list(agents)


def flags_for_all(
    agents: Iterable[Any], terminations: Mapping[Any, Any], truncations: Mapping[Any, Any]
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The two dicts, with the flags of `EVERYONE` for those of `agents` who have set none."""
    open_ended = [a for a in agents if not (terminations.get(a) or truncations.get(a))]
    first, second = (
        {**flags, **dict.fromkeys(open_ended, flags.get(EVERYONE, False))}
        for flags in (terminations, truncations)
    )
    return first, second


def _dicts(result: Any, count: int, method: str) -> Any:
    if isinstance(result, (tuple, list)) and len(result) == count:
        for i, part in enumerate(result):
            if not isinstance(part, (dict, Mapping)):  # The test for a dict is much quicker.
                found = f"{describe(part)} as item {i}"
                break
        else:
            return result
    else:
        found = describe(result)
    raise SpecError(
        f"expected the env's {method}() to return {count} dicts by agent, found {found}"
    )
