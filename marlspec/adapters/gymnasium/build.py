"""The way in from Gymnasium."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import gymnasium

from marlspec.adapters.agents.drivers import ParallelDriver
from marlspec.adapters.agents.env import AdaptedEnv
from marlspec.adapters.agents.grouping import Rule
from marlspec.adapters.gymnasium.dicts import DictDriver, DictTeam, speaks_in_dicts
from marlspec.adapters.gymnasium.tuples import TupleTeam, speaks_in_tuples
from marlspec.data.errors import SpecError
from marlspec.specs.base import Device, TensorSpec


class GymnasiumEnv(AdaptedEnv):
    """What `from_gymnasium` returns.

    Attributes:
        unwrapped: The Gymnasium env, as it was given or made.
    """

    _has_root_infos = False

    def __init__(
        self,
        env: Any,
        groups: Rule,
        kinds: Rule | None,
        state: bool,
        info: Any,
        device: Device | None,
    ) -> None:
        team = _team_of(env)
        driver = DictDriver(team) if isinstance(team, DictTeam) else ParallelDriver(team)
        with team.probing():
            super().__init__(team, driver, groups, None, state, info, device, kinds=kinds)
        self._team, self.unwrapped = team, env
        self._infos_by_agent = team.infos_by_agent

    def render(self) -> Any:
        return self._team.render()


def from_gymnasium(
    env: Any,
    *,
    groups: str | Mapping[str, Sequence[Hashable]] = "all",
    kinds: str | Mapping[str, Sequence[Hashable]] | None = None,
    state: bool = False,
    info: bool | TensorSpec | None = None,
    device: Device | None = None,
    **kwargs: Any,
) -> GymnasiumEnv:
    """Adapts a Gymnasium env with several agents, which speaks in tuples or in dicts by agent id.

    The data has the layout of `from_pettingzoo`. The env is reset once to learn its layout.
    Rewards and flags may be one for each agent, or one for all.

    **In tuples**, as in lbforaging and rware, both spaces are `Tuple`s with a part for each
    agent. The agents are `"agent_0"`, `"agent_1"` and so on, and all act in each step. For one
    who is out, the env gets the first option of a discrete space, or the value nearest 0.

    **In dicts**, as in RLlib's `MultiAgentEnv`, the agents keep their ids. That needs no `ray`.

    - The spaces are `observation_spaces` and `action_spaces`, or `get_observation_space(id)` and
      `get_action_space(id)`, or two `Dict`s with the same keys. The agents are `possible_agents`,
      or else the keys of the spaces, or else `_agent_ids` or `agents`. A set of ids is sorted.
    - Those who get an observation, and haven't finished, act next, and only their actions are
      sent. So the agents may take turns, `"mask"` says whose it is, and a step may be nobody's.
      An env with two `Dict`s that never gives `"__all__"` also gets an action, as in tuples, for
      a finished agent whom it goes on observing.
    - An agent is present from its first observation or reward until its own true flag or that of
      `"__all__"`, and doesn't come back. The episode ends when nobody is left.
    - A reward may come for anyone who hasn't left. A missing one, or `None`, is 0, and a missing
      flag is false. A team reward is a bare number, or a dict with only `"__all__"`. It goes to
      those who are present.

    Args:
        env: An env, or an id. `"package:id"` first imports the package that registers it. One
            that speaks in dicts needn't have Gymnasium's base class.
        groups: `"all"`, `"kind"`, `"name"`, `"agent"` or a dict, as for `from_pettingzoo`.
        kinds: `"name"` or a dict, as for `from_pettingzoo`.
        state: Whether to add `env.state()` under `"state"`, as for `from_pettingzoo`.
        info: As for `from_pettingzoo`. An entry of the env's info that is named after an agent is
            that agent's, and each agent gets all the others.
        device: Where the data is put.
        **kwargs: For `gymnasium.make`, if the env is given by its id. If one has the name of an
            argument above, make the env yourself and pass that.

    Returns:
        The env, with the Gymnasium env as `unwrapped`.

    Raises:
        SpecError: For an unknown id, or an env that has no spaces for each agent. In a reset or a
            step, for an observation, a reward or a true flag for an unknown agent, and for a
            reward for one who has left.

    >>> env = from_gymnasium("lbforaging:Foraging-8x8-2p-1f-v3")
    >>> env.groups, env.reset()["agents", "observation"].shape
    ({'agents': ['agent_0', 'agent_1']}, torch.Size([2, 9]))

    Two players who take turns, for three moves:

    >>> from gymnasium.spaces import Discrete
    >>> class Turns(gymnasium.Env):
    ...     observation_spaces = action_spaces = {"x": Discrete(4), "o": Discrete(4)}
    ...
    ...     def reset(self, seed=None, options=None):
    ...         self.moves = 0
    ...         return {"x": 0}, {}
    ...
    ...     def step(self, actions):
    ...         self.moves += 1
    ...         mover = "xo"[self.moves % 2]
    ...         return {mover: self.moves}, {}, {"__all__": self.moves == 3}, {}, {}
    >>> from_gymnasium(Turns()).rollout(9)["agents", "mask"].tolist()
    [[True, False], [False, True], [True, False]]
    """
    if not isinstance(state, bool):
        raise TypeError(f"expected True or False as state, found {state!r}")
    if _is_env(env):
        if kwargs:
            raise TypeError(f"can't pass {sorted(kwargs)} to an env that is already made")
        return GymnasiumEnv(env, groups, kinds, state, info, device)
    if not isinstance(env, str | gymnasium.envs.registration.EnvSpec):
        raise TypeError(f"expected a gymnasium.Env or its id, found {_what(env)}")
    made = _make(env, kwargs)
    try:
        return GymnasiumEnv(made, groups, kinds, state, info, device)
    except BaseException:
        made.close()
        raise


def _is_env(env: Any) -> bool:
    """Whether it is a Gymnasium env, or one of no library's that speaks in dicts."""
    if isinstance(env, gymnasium.Env):
        return True
    # PettingZoo's envs have dicts of spaces too, and methods in place of `observation_space`.
    if isinstance(env, type) or callable(getattr(env, "observation_space", None)):
        return False
    is_foreign = bool(_packages_of(env) & {"gym", "gymnasium", "pettingzoo"})
    return not is_foreign and hasattr(env, "step") and speaks_in_dicts(env)


def _team_of(env: Any) -> DictTeam | TupleTeam:
    if speaks_in_dicts(env):
        return DictTeam(env)
    if speaks_in_tuples(env):
        return TupleTeam(env)
    observations, actions = (
        type(getattr(env, name, None)).__name__ for name in ("observation_space", "action_space")
    )
    raise SpecError(
        f"expected spaces for each agent, found {observations} observations and {actions} actions. "
        "If it speaks in dicts by agent, give it the dicts observation_spaces and action_spaces. "
        "If it is a single-agent env, wrap its spaces and values in tuples, as a team of one."
    )


def _make(name: Any, arguments: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    try:
        # Gymnasium's checker is for single agents, and complains of a list of rewards.
        return gymnasium.make(name, **{"disable_env_checker": True, **arguments})
    except gymnasium.error.UnregisteredEnv as error:
        way_out = "If a package registers it, write 'package:id'."
        if ":" in name:
            way_out = "The part behind the colon is read as an id that the package registers."
        raise SpecError(f"unknown Gymnasium id {name!r}: {error} {way_out}") from None
    except ModuleNotFoundError as error:
        absent = getattr(error.__cause__, "name", None)
        if not str(name).startswith((f"{absent}:", f"{absent}.")):
            raise
        raise ModuleNotFoundError(
            f"can't make {name!r}, as there is no module {absent!r}: install it, or mend the name",
            name=absent,
        ) from None


def _packages_of(env: object) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in type(env).__mro__}


def _what(env: object) -> str:
    if isinstance(env, type):
        return f"the class {env.__name__}: call it to make an env"
    if isinstance(env, gymnasium.vector.VectorEnv):
        return "a vector of them: adapt each env, and batch those with SerialEnv or ParallelEnv"
    packages = _packages_of(env)
    if "gym" in packages:
        return "one of the old gym package: wrap it in Shimmy's GymV26CompatibilityV0 or V21"
    return f"{type(env).__name__}{': see from_pettingzoo' * ('pettingzoo' in packages)}"
