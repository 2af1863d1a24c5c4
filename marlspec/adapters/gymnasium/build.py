"""The way in from Gymnasium."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs import registration

from marlspec.adapters.gymnasium.tuples import TupleTeam
from marlspec.adapters.pettingzoo.env import PettingZooEnv
from marlspec.adapters.pettingzoo.grouping import NOT_GIVEN, Rule, route_kinds
from marlspec.data.errors import SpecError
from marlspec.specs.base import Device, TensorSpec


class GymnasiumEnv(PettingZooEnv):
    """What `from_gymnasium` returns.

    Attributes:
        unwrapped: The Gymnasium env, as it was given or made.
    """

    def __init__(
        self, team: TupleTeam, groups: Rule, kinds: Rule | None, info: Any, device: Device | None
    ) -> None:
        # The probing reset draws from a fixed stream, or no seed could repeat a run of lbforaging,
        # whose episodes depend on the one before.
        inner = team.env.unwrapped
        own, inner.np_random = inner.np_random, np.random.default_rng(0)
        try:
            super().__init__(team, groups, None, False, info, False, device, kinds=kinds)
        finally:
            inner.np_random = own
        self._team, self.unwrapped = team, team.env

    def render(self) -> Any:
        return self._team.render()


def from_gymnasium(
    env: Any,
    *,
    groups: str | Mapping[str, Sequence[Hashable]] = "all",
    kinds: str | Mapping[str, Sequence[Hashable]] | None = NOT_GIVEN,
    info: bool | TensorSpec | None = None,
    device: Device | None = None,
    **kwargs: Any,
) -> GymnasiumEnv:
    """Adapts a Gymnasium env whose spaces are `Tuple`s, with a part for each agent.

    The agents are `"agent_0"`, `"agent_1"` and so on, and the data has the layout of
    `from_pettingzoo`. Rewards and flags may be one for each agent or one for all. The env is reset
    once to learn its layout.

    Args:
        env: An env, or an id. `"package:id"` first imports the package that registers it.
        groups: `"all"`, `"kind"`, `"name"`, `"agent"` or a dict, as for `from_pettingzoo`.
        kinds: `"name"` or a dict, as for `from_pettingzoo`.
        info: As for `from_pettingzoo`. Each agent gets the env's info.
        device: Where the data is put.
        **kwargs: For `gymnasium.make`, if the env is given by its id.

    Returns:
        The env, with the Gymnasium env as `unwrapped`.

    Raises:
        SpecError: For an unknown id, or an env that has no spaces for each agent.

    >>> env = from_gymnasium("lbforaging:Foraging-8x8-2p-1f-v3")
    >>> env.groups, env.rollout(5)["agents", "observation"].shape
    ({'agents': ['agent_0', 'agent_1']}, torch.Size([5, 2, 9]))
    """
    kinds, kwargs = route_kinds(kinds, _makers_of(env), kwargs)
    if isinstance(env, gymnasium.Env):
        if kwargs:
            raise TypeError(f"can't pass {sorted(kwargs)} to an env that is already made")
        return GymnasiumEnv(TupleTeam(env), groups, kinds, info, device)
    if not isinstance(env, str | gymnasium.envs.registration.EnvSpec):
        raise TypeError(f"expected a gymnasium.Env or its id, found {_what(env)}")
    made = _make(env, kwargs)
    try:
        return GymnasiumEnv(TupleTeam(made), groups, kinds, info, device)
    except BaseException:
        made.close()
        raise


def _makers_of(env: Any) -> Iterator[Any]:
    """The entry point of an id or an `EnvSpec`."""
    with suppress(Exception):  # `_make` tells why there is no such env.
        if isinstance(env, str):
            package, _, name = env.rpartition(":")
            if package:
                import_module(package)
            namespace, name, version = registration.parse_env_id(name)
            if version is None:
                version = registration.find_highest_version(namespace, name)
            env = gymnasium.spec(registration.get_env_id(namespace, name, version))
        if isinstance(env, registration.EnvSpec):
            entry = env.entry_point
            yield registration.load_env_creator(entry) if isinstance(entry, str) else entry


def _make(name: Any, arguments: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    try:
        # Gymnasium's checker is for single agents, and complains of a list of rewards.
        return gymnasium.make(name, **{"disable_env_checker": True, **arguments})
    except gymnasium.error.UnregisteredEnv as error:
        way_out = "" if ":" in name else " If a package registers it, write 'package:id'."
        raise SpecError(f"unknown Gymnasium id {name!r}: {error}{way_out}") from None
    except ModuleNotFoundError as error:
        absent = getattr(error.__cause__, "name", None)
        if not str(name).startswith((f"{absent}:", f"{absent}.")):
            raise
        raise ModuleNotFoundError(
            f"can't make {name!r}, as there is no module {absent!r}: install it, or mend the name",
            name=absent,
        ) from None


def _what(env: object) -> str:
    if isinstance(env, gymnasium.vector.VectorEnv):
        return "a vector of them: adapt each env, and batch those with SerialEnv or ParallelEnv"
    packages = {cls.__module__.partition(".")[0] for cls in type(env).__mro__}
    if "gym" in packages:
        return "one of the old gym package: wrap it in Shimmy's GymV26CompatibilityV0 or V21"
    return f"{type(env).__name__}{': see from_pettingzoo' * ('pettingzoo' in packages)}"
