"""Turns the names on the command line into envs, spec files and saves."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium

from marlspec import extras, storage
from marlspec.adapters.gymnasium import from_gymnasium
from marlspec.adapters.pettingzoo.build import from_pettingzoo
from marlspec.adapters.vmas import from_vmas
from marlspec.cli.arguments import Simulator
from marlspec.cli.specs import is_an_envs, one_env
from marlspec.data.errors import SpecError
from marlspec.envs.base import EnvBase
from marlspec.storage.compare import EnvSide, diff_envs

_SAVE = "marlspec.safetensors"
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


def is_spec_file(name: str) -> bool:
    """A pipe counts, and so does a missing `.json` file, so that the error is about the file."""
    path = Path(name)
    return path.suffix == ".json" or (path.exists() and not path.is_dir())


def save_at(name: str) -> Path | None:
    """The folder of the save that `name` stands for, if any.

    A package is a folder too, so one without a save counts only if no module could be named so.
    """
    path = Path(name)
    if path.name == _SAVE:
        return path.parent
    if path.is_dir() and ((path / _SAVE).exists() or not _may_be_a_module(name)):
        return path
    return None


def differences(names: list[str], simulator: Simulator, arguments: dict[str, Any]) -> list[str]:
    """The lines of `diff` for two envs or spec files. The envs are built with `arguments`."""
    if arguments and all(map(is_spec_file, names)):
        raise ValueError("--arg is for envs, and both sides are spec files")
    a, b = (_side(name, simulator, arguments) for name in names)
    if not (is_an_envs(a.specs) and is_an_envs(b.specs)):
        return storage.diff(a.specs, b.specs)
    sizes = [tuple(side.specs.shape) for side in (a, b)]
    lines = diff_envs(*(side._replace(specs=one_env(side.specs)) for side in (a, b)))
    if sizes[0] != sizes[1]:
        return [f"batch size {sizes[0]} != {sizes[1]}", *lines]
    # The envs of a batch can differ too, in their bounds.
    return lines or storage.diff(a.specs, b.specs)


def _side(name: str, simulator: Simulator, arguments: dict[str, Any]) -> EnvSide:
    if is_spec_file(name):
        return EnvSide(storage.read_spec(name))
    if save_at(name) is not None:
        raise ValueError(f"expected an env or a spec file, found the save '{name}': see inspect")
    with open_env(name, simulator, arguments) as env:
        return EnvSide(env.specs, env.groups)


def _may_be_a_module(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _factory(name: str) -> Callable[..., Any] | None:
    """What `module:factory` names. Any other name is left to the adapter, to find or refuse."""
    module, _, attribute = name.partition(":")
    if not (_may_be_a_module(module) and attribute.isidentifier()):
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
