"""Making a PettingZoo env from its name."""

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, cast

import pettingzoo
from pettingzoo import AECEnv

from marlspec import extras
from marlspec.data.errors import SpecError

_FORMS = "such as 'mpe2.simple_tag_v4', 'my_module:make_env' or 'classic/tictactoe-v3'"


def load(env: Any, arguments: dict[str, Any]) -> Any:
    """The Parallel or AEC env that `env` is, or names."""
    if type(env).__module__.startswith("vmas."):
        raise TypeError("expected a PettingZoo env, found a VMAS one: give from_vmas its scenario")
    if _is_env(env):
        if arguments:
            raise TypeError(f"can't pass {sorted(arguments)} to an env that is already made")
        return env
    try:
        made = _factory(env)(**arguments)
    except Exception as error:  # The registry wraps a failed import in an error of its own.
        explained = extras.explain(cast(ImportError, error))
        if explained is error:
            raise
        raise explained from error
    if not _is_env(made):
        raise TypeError(f"expected {env!r} to make a PettingZoo env, found {type(made).__name__}")
    return made


def _is_env(env: Any) -> bool:
    """Whether it has PettingZoo's methods, which a class or a single-agent env doesn't count as."""
    if isinstance(env, type | ModuleType) or not (hasattr(env, "reset") and hasattr(env, "step")):
        return False
    has_agents = hasattr(env, "possible_agents") or hasattr(env, "agents")
    return has_agents or callable(getattr(env, "observation_space", None))


def _factory(env: Any) -> Any:
    if isinstance(env, ModuleType):
        return _from_module(env)
    if callable(env):
        return env
    if not isinstance(env, str):
        raise TypeError(f"expected a PettingZoo env or a name {_FORMS}, found {type(env).__name__}")
    name, colon, attribute = env.partition(":")
    if name.endswith(".py"):
        raise SpecError(f"unknown env {env!r}: expected a module's name, without '.py', {_FORMS}")
    module = _imported(name) if all(part.isidentifier() for part in name.split(".")) else None
    if module is None:
        return _from_registry(env)
    if not colon:
        return _from_module(module)
    if not callable(getattr(module, attribute, None)):
        raise SpecError(f"unknown env {env!r}: module {name!r} has no function {attribute!r}")
    return getattr(module, attribute)


def _imported(name: str) -> ModuleType | None:
    """The module, or `None` if there is none of that name and no extra would bring it."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}.") and extras.explain(error) is error:
            return None
        raise


def _from_module(module: ModuleType) -> Any:
    raw = getattr(module, "raw_env", None)
    # A turn-based game may offer a `parallel_env` that only raises.
    turn_based = isinstance(raw, type) and issubclass(raw, AECEnv)
    turn_based = turn_based and not getattr(raw, "metadata", {}).get("is_parallelizable")
    for name in ("env", "raw_env") if turn_based else ("parallel_env", "env", "raw_env"):
        if callable(getattr(module, name, None)):
            return getattr(module, name)
    raise SpecError(f"unknown env {module.__name__!r}: the module has no parallel_env() or env()")


def _from_registry(name: str) -> Any:
    if not hasattr(pettingzoo, "spec"):
        return _from_module(_module_for_id(name))
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    if name.startswith("mpe/"):
        import_module("mpe2")  # It registers its envs when it is imported.
    for kind in ("parallel", "aec"):
        try:
            pettingzoo.spec(kind, name)
        except (PettingZooRegistryError, ValueError):
            continue
        return partial(pettingzoo.make, kind, name)
    raise SpecError(
        f"unknown env {name!r}: expected a module, a factory or an id of PettingZoo's registry, "
        + _FORMS
    )


def _module_for_id(name: str) -> ModuleType:
    """Before 1.27 PettingZoo has no registry, and a module for each id of its own."""
    family, _, own = name.replace("-", "_").partition("/")
    package = "mpe2" if family == "mpe" else f"pettingzoo.{family}"
    module = _imported(f"{package}.{own}") if family.isidentifier() and own.isidentifier() else None
    if module is None:
        raise SpecError(
            f"unknown env {name!r}: expected a module, a factory or an id with its version, "
            + _FORMS
        )
    return module
