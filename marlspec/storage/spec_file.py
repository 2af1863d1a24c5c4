"""Specs as JSON text."""

import json
import os
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from marlspec.data.errors import Index, Key, SpecError, fault
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import entries_in, take, variants_of
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.storage import limits
from marlspec.storage.document import Node, inside, require_format
from marlspec.storage.leaf_json import TYPE_NAMES, write_leaf
from marlspec.storage.spec_reader import measure, read_tree

_FORMAT, _VERSION = "marlspec.spec", 1


def to_json(spec: TensorSpec) -> str:
    """The spec as strict JSON, which `from_json` reads back. A stack stores each kind once.

    Raises:
        SpecError: For a leaf class of your own, or a spec past the format's limits.
    """
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, found {type(spec).__name__}")
    document = {"format": _FORMAT, "version": _VERSION, "spec": _write_tree(spec)}
    measure(Node(document)["spec"])
    text = _as_text(document)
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


def _write_tree(spec: TensorSpec, key: Key = (), index: Index = ()) -> dict[str, Any]:
    if isinstance(spec, Leaf) and type(spec) in TYPE_NAMES:
        return write_leaf(spec)
    if len(key) + len(index) >= limits.DEPTH:
        raise SpecError(f"the spec is nested deeper than the limit of {limits.DEPTH} levels")
    if isinstance(spec, CompositeSpec):
        return {
            "type": "composite",
            "shape": list(spec.shape),
            "device": None if spec.device is None else str(spec.device),
            "entries": {n: _write_tree(e, (*key, n), index) for n, e in entries_in(spec).items()},
        }
    if isinstance(spec, LazyStackedTensorSpec):
        return _write_stack(spec, key, index)
    problem = f"expected one of marlspec's own spec classes, found {type(spec).__name__}"
    raise fault(key, problem, index)


def _as_text(value: Any, margin: str = "") -> str:
    """JSON with a line for each leaf, which reads well and makes small diffs."""
    inner = margin + "  "
    if isinstance(value, dict) and value and value.get("type", {}) not in TYPE_NAMES.values():
        lines = [f"{inner}{json.dumps(name)}: {_as_text(v, inner)}" for name, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{margin}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _as_text(v, inner) for v in value) + f"\n{margin}]"
    return json.dumps(value, allow_nan=False)


def _write_stack(stack: LazyStackedTensorSpec, key: Key, index: Index) -> dict[str, Any]:
    # Equal members may list their keys in different orders, and each must get its own back.
    variants = variants_of(stack)
    firsts = [positions[0] for positions in variants.members]
    kinds = [_write_tree(take(stack, stack.stack_dim, i), key, (*index, i)) for i in firsts]
    runs = [(number, len(list(run))) for number, run in groupby(variants.numbers)]
    members = [number if count == 1 else [number, count] for number, count in runs]
    return {"type": "stack", "dim": stack.stack_dim, "members": members, "kinds": kinds}
