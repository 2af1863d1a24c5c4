"""A spec as a tree of JSON values, and that tree as readable text."""

import json
from collections.abc import Hashable
from itertools import groupby
from typing import Any

from marlspec.data.errors import Index, Key, SpecError, Violation, error_for
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import entries_in, is_composite
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.storage import limits
from marlspec.storage.leaf_json import TYPE_NAMES, write_leaf


def write_tree(spec: TensorSpec, key: Key = (), index: Index = ()) -> dict[str, Any]:
    if isinstance(spec, Leaf) and type(spec) in TYPE_NAMES:
        return write_leaf(spec)
    _require_depth(len(key) + len(index) + 1)
    if isinstance(spec, CompositeSpec):
        return {
            "type": "composite",
            "shape": list(spec.shape),
            "device": None if spec.device is None else str(spec.device),
            "entries": {n: write_tree(e, (*key, n), index) for n, e in entries_in(spec).items()},
        }
    if isinstance(spec, LazyStackedTensorSpec):
        return _write_stack(spec, key, index)
    problem = f"expected one of marlspec's own spec classes, found {type(spec).__name__}"
    raise error_for([Violation(key, index, problem)])


def as_text(value: Any, margin: str = "") -> str:
    """JSON with a line for each leaf, which reads well and makes small diffs."""
    inner = margin + "  "
    if isinstance(value, dict) and value and value.get("type", {}) not in TYPE_NAMES.values():
        lines = [f"{inner}{json.dumps(name)}: {as_text(v, inner)}" for name, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{margin}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + as_text(v, inner) for v in value) + f"\n{margin}]"
    return json.dumps(value, allow_nan=False)


def _write_stack(stack: LazyStackedTensorSpec, key: Key, index: Index) -> dict[str, Any]:
    kind_of = {i: number for number, kind in enumerate(stack.kinds) for i in kind}
    numbers: dict[Hashable, int] = {}
    kinds: list[dict[str, Any]] = []
    order = []
    for i, member in enumerate(stack.unbind(stack.stack_dim)):
        # Equal members may list their keys in different orders, and each must get its own back.
        variant = kind_of[i], _key_order(member, len(key) + len(index) + 2)
        if variant not in numbers:
            numbers[variant] = len(kinds)
            kinds.append(write_tree(member, key, (*index, i)))
        order.append(numbers[variant])
    runs = [(number, len(list(run))) for number, run in groupby(order)]
    members = [number if count == 1 else [number, count] for number, count in runs]
    return {"type": "stack", "dim": stack.stack_dim, "members": members, "kinds": kinds}


def _key_order(spec: Any, depth: int) -> Hashable:
    if not is_composite(spec):
        return None
    _require_depth(depth)
    if hasattr(spec, "_members"):
        return tuple([_key_order(member, depth + 1) for member in spec.unbind(spec.stack_dim)])
    return tuple([(name, _key_order(entry, depth + 1)) for name, entry in entries_in(spec).items()])


def _require_depth(depth: int) -> None:
    if depth > limits.DEPTH:
        raise SpecError(f"the spec is nested deeper than the limit of {limits.DEPTH} levels")
