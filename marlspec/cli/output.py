"""Writing to the terminal: results on stdout, all else on stderr, and users' text as text."""

import io
import os
import re
import sys
import traceback
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from marlspec.data.errors import Key, show_key

SHARED = "(shared)"
"""Stands for the agent of a reward that lies outside the groups."""
Earner = tuple[str, Hashable, Key]
"""A group, an agent, and the key of a reward within the agent's data."""

_PACKAGE = Path(__file__).parents[1]
_UNWRAPPED = 10_000


class ClosedPipe(BaseException):
    """Nobody reads the output any more. typer and rich turn a `BrokenPipeError` into status 1."""


class _Descriptor(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            # What is still buffered must go somewhere when the process ends.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            raise ClosedPipe from None


def text_stream(descriptor: int) -> TextIO:
    """A stream that writes each line at once, and raises `ClosedPipe` if its reader has gone."""
    binary = io.BufferedWriter(_Descriptor(descriptor, "w", closefd=False))
    return io.TextIOWrapper(binary, sys.stdout.encoding, "backslashreplace", line_buffering=True)


def claim_stdout() -> Console:
    """A console on stdout. Whatever else this process prints there from now on goes to stderr.

    Envs print from Python and from C, on import and at exit, so the descriptor itself is moved.
    """
    sys.stdout.flush()
    stream = text_stream(os.dup(1))
    os.dup2(2, 1)
    width = None if stream.isatty() else _UNWRAPPED
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def printable(item: object) -> str:
    r"""`item` as one line, with control characters spelled out.

    >>> print(printable("[red]\x1b[2J\n"))
    [red]\x1b[2J\n
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(item))


def say(console: Console, line: str, *, label: str = "", style: str = "") -> None:
    """Prints one line, after a styled label if there is one."""
    prefix = Text(f"{printable(label)}: " if label else "", style)
    console.print(Text.assemble(prefix, printable(line)), soft_wrap=True)


def count(number: int, noun: str) -> str:
    """Such as `1 agent` and `2 agents`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def cause_of(error: BaseException) -> str:
    """An error on one line. One from outside marlspec gets its type and where it was raised."""
    # The class of usage errors has moved between versions of typer; this method has stayed.
    if callable(usage := getattr(error, "format_message", None)):
        return printable(f"{usage()} (see marlspec --help)")
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    # The error of an env in a vector has that env's traceback in its text.
    text, _, inner = text.partition("Traceback (most recent call last):")
    text = "; ".join(filter(None, map(str.strip, text.splitlines())))
    if places := re.findall(r'File "(.*)", line (\d+)', inner):
        file, line = places[-1]
        return printable(text + f" ({file}:{line})" * (not Path(file).is_relative_to(_PACKAGE)))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(frame.filename).is_relative_to(_PACKAGE)
    # An error about a file, such as a missing one or a SyntaxError, names that file itself.
    if text and (is_ours or getattr(error, "filename", None)):
        return printable(text)
    name = type(error).__name__
    cause = f"{name}{f': {text}' if text else ''} ({frame.filename}:{frame.lineno})"
    return printable("; ".join([cause, *getattr(error, "__notes__", ())]))


# Tables


def table(*columns: str | Column) -> Table:
    # A narrow terminal folds a long name, where the default would cut it short.
    folded = (Column(c, overflow="fold") if isinstance(c, str) else c for c in columns)
    return Table(*folded, box=box.ROUNDED, border_style="dim")


def right(header: str) -> Column:
    """A column of numbers."""
    return Column(header, justify="right", no_wrap=True)


def key_name(key: Key) -> str:
    # Dots read best, as long as they can't be mistaken for part of a name.
    plain = all(part and "." not in part for part in key)
    return printable(".".join(key) if plain else show_key(key))


def return_cells(earner: Earner, total: Iterable[float] | None) -> tuple[str, str, str]:
    """The group, the agent and its return, which has a number for each element of the reward."""
    group, agent, key = earner
    name = printable(agent) + f" ({key_name(key)})" * (key != ("reward",))
    return printable(group), name, "" if total is None else ", ".join(f"{x:.3f}" for x in total)
