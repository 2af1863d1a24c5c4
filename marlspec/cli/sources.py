"""Turns the names on the command line into envs."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium

from marlspec import extras
from marlspec.adapters.gymnasium import from_gymnasium
from marlspec.adapters.pettingzoo.build import from_pettingzoo
from marlspec.adapters.vmas import from_vmas
from marlspec.cli.arguments import Simulator
from marlspec.data.errors import SpecError
from marlspec.envs.base import EnvBase

_ADAPTERS: dict[Simulator, Callable[..., EnvBase]] = {
    Simulator.PETTINGZOO: from_pettingzoo,
    Simulator.GYMNASIUM: from_gymnasium,
    Simulator.VMAS: lambda scenario, num_envs=1, **rest: from_vmas(scenario, num_envs, **rest),
}


def open_env(name: str, simulator: Simulator, arguments: dict[str, Any]) -> EnvBase:
    """The env of this name. Modules in the working directory are found, as with `python -m`."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        if (factory := _factory(name)) is not None:
            return _from_factory(factory, simulator, arguments)
        return _ADAPTERS[simulator](name, **arguments)
    except ImportError as error:
        if (explained := extras.explain(error)) is error:
            raise
        raise explained from error
    except SpecError as error:
        if simulator is Simulator.PETTINGZOO and str(error).startswith("unknown env"):
            raise SpecError(f"{error}; for others, pass --from vmas or --from gymnasium") from None
        if ":" in name and str(error).startswith("unknown Gymnasium id"):
            raise SpecError(f"{error} Nor has the module a factory of that name.") from None
        raise


def open_to_film(name: str, simulator: Simulator, arguments: dict[str, Any]) -> EnvBase:
    """The env, asked to render as arrays unless it takes no `render_mode` or was given one."""
    try:
        return open_env(name, simulator, {"render_mode": "rgb_array", **arguments})
    except TypeError as error:
        if "render_mode" in arguments or "render_mode" not in str(error):
            raise
    return open_env(name, simulator, arguments)


def _factory(name: str) -> Callable[..., Any] | None:
    """What `module:factory` names. Any other name is left to the adapter, to find or refuse."""
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), attribute)):
        return None
    try:
        factory = getattr(import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            return None
        raise
    return factory if callable(factory) else None


def _from_factory(
    factory: Callable[..., Any], simulator: Simulator, arguments: dict[str, Any]
) -> EnvBase:
    """Only what the factory gives tells whether an adapter is there to take its own arguments."""
    adapter = _ADAPTERS[simulator]
    # A VMAS scenario gets its arguments when the world is made.
    names = list(arguments) if simulator is Simulator.VMAS else _keywords(adapter)
    kept = {name: value for name, value in arguments.items() if name in names}
    try:
        made = factory(**{name: value for name, value in arguments.items() if name not in kept})
    except Exception:
        # An env of ours may need the arguments that were kept back. Any other doesn't take them.
        with suppress(TypeError):
            if kept and isinstance(made := factory(**arguments), EnvBase):
                return made
        raise
    if isinstance(made, EnvBase) and kept:
        made.close()
        made = factory(**arguments)
    if isinstance(made, EnvBase):
        return made
    try:
        if isinstance(made, gymnasium.Env) and simulator is not Simulator.GYMNASIUM:
            raise TypeError("the factory gives a Gymnasium env: pass --from gymnasium")
        return adapter(made, **kept)
    except BaseException:
        if hasattr(made, "close"):
            made.close()
        raise


def _keywords(adapter: Callable[..., EnvBase]) -> list[str]:
    parameters = inspect.signature(adapter).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
