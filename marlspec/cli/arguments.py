"""Reads the `--from` and `--arg name=value` options."""

import ast
import json
from contextlib import suppress
from enum import StrEnum
from typing import Any


class Simulator(StrEnum):
    """Which adapter an env's name is for."""

    PETTINGZOO = "pettingzoo"
    VMAS = "vmas"
    GYMNASIUM = "gymnasium"


def read_arguments(options: list[str] | None) -> dict[str, Any]:
    """The options as keyword arguments. A value is a Python literal, else JSON, else a string.

    >>> read_arguments(["N=3", "groups=kind", "state=true", "roster=['a', 'b']"])
    {'N': 3, 'groups': 'kind', 'state': True, 'roster': ['a', 'b']}
    """
    arguments = {}
    for option in options or ():
        name, equals, text = option.partition("=")
        if not (equals and name.isidentifier()):
            raise ValueError(f"expected --arg NAME=VALUE, found {option!r}")
        if name in arguments:
            raise ValueError(f"--arg {name} is given twice")
        arguments[name] = _read_value(name, text)
    return arguments


def _read_value(name: str, text: str) -> Any:
    for read in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    if text.startswith(("[", "{", "(")):
        raise ValueError(f"--arg {name}: expected a literal with quoted strings, found {text!r}")
    return text
