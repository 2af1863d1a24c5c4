"""Turns the names on the command line into envs and specs."""

import sys
from pathlib import Path
from typing import Any

from marlspec.adapters.pettingzoo.build import from_pettingzoo
from marlspec.envs.base import EnvBase
from marlspec.specs.base import TensorSpec
from marlspec.storage import read_spec


def open_env(name: str, arguments: dict[str, Any]) -> EnvBase:
    """The env of this name. Modules in the working directory are found, as with `python -m`."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    return from_pettingzoo(name, **arguments)


def read_specs(names: list[str], arguments: dict[str, Any]) -> list[TensorSpec]:
    """The spec in each file, or the specs of each env, built with `arguments`."""
    if arguments and all(map(_is_file, names)):
        raise ValueError("--arg is for envs, and both sides are spec files")
    return [read_spec(name) if _is_file(name) else _specs_of(name, arguments) for name in names]


def _is_file(name: str) -> bool:
    """A pipe counts, and so does a missing `.json` file, so that the error is about the file."""
    path = Path(name)
    return path.suffix == ".json" or (path.exists() and not path.is_dir())


def _specs_of(name: str, arguments: dict[str, Any]) -> TensorSpec:
    with open_env(name, arguments) as env:
        return env.specs
