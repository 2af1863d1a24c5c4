"""Reading JSON that can't be trusted, with errors that say where the fault is."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch

from marlspec.data.errors import SpecError
from marlspec.storage import limits


@dataclass(slots=True)
class Node:
    """A JSON value and the way to it."""

    value: Any
    parent: "Node | None" = None
    step: str | int = ""

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """The root of a document."""
        try:
            return cls(json.loads(text, object_pairs_hook=_as_object))
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            if not error.doc[error.pos :].strip():
                cause = "the text ends too soon"
            place = f"line {error.lineno}, column {error.colno}"
            raise SpecError(f"{place}: not valid JSON: {cause}") from None
        except UnicodeDecodeError as error:
            raise SpecError(f"byte {error.start}: not valid {error.encoding} text") from None
        except ValueError:
            raise SpecError("found an integer with thousands of digits") from None
        except RecursionError:
            raise SpecError(f"nested deeper than the limit of {limits.DEPTH} levels") from None

    def __getitem__(self, name: str) -> "Node":
        fields = self._object()
        if name not in fields:
            raise self.error(f"the field {show(name)} is missing")
        return Node(fields[name], self, name)

    def only(self, *names: str) -> None:
        """Refuses other fields, so that a misspelt one isn't ignored."""
        for name in self._object():
            if name not in names:
                raise self.error(f"unknown field {show(name)}; the fields are {', '.join(names)}")

    def fields(self) -> dict[str, "Node"]:
        return {name: Node(value, self, name) for name, value in self._object().items()}

    def items(self) -> Iterator["Node"]:
        if not isinstance(self.value, list):
            raise self.unexpected("a list")
        return (Node(value, self, i) for i, value in enumerate(self.value))

    def integer(self, least: int, most: int = 2**63 - 1) -> int:
        if type(self.value) is not int or not least <= self.value <= most:
            raise self.unexpected(f"an integer from {least} to {most}")
        return self.value

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.unexpected("a string")
        return self.value

    def shape(self, least: int) -> torch.Size:
        if not isinstance(self.value, list) or len(self.value) > limits.DIMS:
            raise self.unexpected(f"a list of at most {limits.DIMS} sizes")
        return torch.Size([size.integer(least) for size in self.items()])

    def choice(self, options: Any) -> str:
        if not isinstance(self.value, str) or self.value not in options:
            raise self.unexpected(f"one of {', '.join(options)}")
        return self.value

    def require_depth(self, depth: int) -> None:
        if depth > limits.DEPTH:
            raise self.error(f"nested deeper than the limit of {limits.DEPTH} levels")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Reports at this place what a constructor, ours or a library's, refuses."""
        try:
            yield
        except (ValueError, RuntimeError, OverflowError, IndexError, TypeError, KeyError) as error:
            raise self.error(str(error).partition("\n")[0][:300]) from None

    def unexpected(self, expected: str) -> SpecError:
        return self.error(f"expected {expected}, found {show(self.value)}")

    def error(self, problem: str) -> SpecError:
        steps, node = [], self
        while node.parent is not None:
            step = node.step
            plain = isinstance(step, str) and step.isidentifier() and len(step) <= _SHOWN
            steps.append(f".{step}" if plain else f"[{show(step)}]")
            node = node.parent
        if len(steps) > 20:
            steps[10:-10] = [".<more>"]
        place = "".join(reversed(steps)).removeprefix(".") or "top level"
        return SpecError(f"{place}: {problem}")

    def _object(self) -> dict[str, Any]:
        if isinstance(self.value, _Repeated):
            raise self.error(f"the field {show(self.value.name)} is there twice")
        if not isinstance(self.value, dict):
            raise self.unexpected("an object")
        return self.value


def require_format(header: Node, name: str, newest: int) -> None:
    """Refuses another kind of file, and one of a version that this code doesn't know."""
    fields = header.fields()
    if "format" not in fields or fields["format"].value != name:
        found = show(fields["format"].value) if "format" in fields else "none"
        raise header.error(f"expected the format {show(name)}, found {found}")
    version = header["version"].integer(1)
    if version > newest:
        raise header["version"].error(
            f"format version {version} is newer than {newest}, the last that this marlspec "
            "reads: upgrade marlspec"
        )


@contextmanager
def inside(where: object) -> Iterator[None]:
    """Puts the name of a file, or of a part of one, in front of any `SpecError`."""
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{where}: {error}") from None


_SHOWN = 60


def show(value: Any) -> str:
    """A JSON value in a few characters."""
    if isinstance(value, list):
        return f"a list of length {len(value)}"
    if isinstance(value, dict | _Repeated):
        return "an object"
    text = json.dumps(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


@dataclass
class _Repeated:
    """Stands for an object that has a name twice, until a reader arrives and knows its place."""

    name: str


def _as_object(pairs: list[tuple[str, Any]]) -> Any:
    fields = dict(pairs)
    if len(fields) == len(pairs):
        return fields
    return _Repeated(Counter(name for name, _ in pairs).most_common(1)[0][0])
