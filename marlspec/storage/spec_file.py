"""Specs as JSON text."""

import os
from pathlib import Path

import torch

from marlspec.data.errors import SpecError
from marlspec.specs.base import TensorSpec
from marlspec.storage import limits
from marlspec.storage.document import Node, inside, require_format
from marlspec.storage.spec_reader import measure, read_tree
from marlspec.storage.spec_writer import as_text, write_tree

_FORMAT, _VERSION = "marlspec.spec", 1


def to_json(spec: TensorSpec) -> str:
    """The spec as strict JSON, which `from_json` reads back. A stack stores each kind once.

    Raises:
        SpecError: For a leaf class of your own, or a spec past the format's limits.
    """
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, found {type(spec).__name__}")
    document = {"format": _FORMAT, "version": _VERSION, "spec": write_tree(spec)}
    measure(Node(document)["spec"])
    text = as_text(document)
    _require_size(text)
    return text


def from_json(text: str | bytes) -> TensorSpec:
    """The spec that `spec.to_json()` wrote.

    Raises:
        SpecError: For any other text, with the place in it and the cause.

    >>> from marlspec import DiscreteTensorSpec
    >>> from_json(to_json(DiscreteTensorSpec(3)))
    DiscreteTensorSpec(n=3, shape=(), dtype=int64)
    """
    if not isinstance(text, str | bytes):
        raise SpecError(f"expected JSON text, found {type(text).__name__}")
    return parse_spec(text.removeprefix("\ufeff") if isinstance(text, str) else text)


def read_spec(path: str | os.PathLike[str]) -> TensorSpec:
    """The spec in a JSON file.

    Raises:
        OSError: If the file can't be read.
        SpecError: As `from_json` does, with the file's name in front.
    """
    with Path(path).open("rb") as file, inside(path):
        return parse_spec(file.read(limits.SPEC_BYTES + 1))


def parse_spec(text: str | bytes, device: torch.device | None = None) -> TensorSpec:
    """`from_json`, with `device` in place of each device that the text names, if one is given."""
    _require_size(text)
    document = Node.parse(text)
    require_format(document, _FORMAT, _VERSION)
    document.only("format", "version", "spec")
    return read_tree(document["spec"], device)


def _require_size(text: str | bytes) -> None:
    if len(text) > limits.SPEC_BYTES:
        raise SpecError(f"the spec's JSON is past the limit of {limits.SPEC_BYTES // 2**20} MiB")
