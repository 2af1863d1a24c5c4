"""Tells files from envs on the command line, and compares the two sides of `diff`."""

from pathlib import Path
from typing import Any

from marlspec import storage
from marlspec.cli.arguments import Simulator
from marlspec.cli.sources import open_env
from marlspec.cli.specs import is_an_envs, one_env
from marlspec.storage.compare import EnvSide, diff_envs

_SAVE = "marlspec.safetensors"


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
