"""A spec as a tree of JSON values, and that tree as readable text."""

import json
from itertools import groupby
from typing import Any

from marlspec.data.errors import Index, Key, SpecError, Violation, error_for
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import entries_in, take, variants_of
from marlspec.specs.leaves.base import Leaf
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.storage import limits
from marlspec.storage.leaf_json import TYPE_NAMES, write_leaf


def write_tree(spec: TensorSpec, key: Key = (), index: Index = ()) -> dict[str, Any]:
    if isinstance(spec, Leaf) and type(spec) in TYPE_NAMES:
        return write_leaf(spec)
    if len(key) + len(index) >= limits.DEPTH:
        raise SpecError(f"the spec is nested deeper than the limit of {limits.DEPTH} levels")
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
    # Equal members may list their keys in different orders, and each must get its own back.
    variants = variants_of(stack)
    firsts = [positions[0] for positions in variants.members]
    kinds = [write_tree(take(stack, stack.stack_dim, i), key, (*index, i)) for i in firsts]
    runs = [(number, len(list(run))) for number, run in groupby(variants.numbers)]
    members = [number if count == 1 else [number, count] for number, count in runs]
    return {"type": "stack", "dim": stack.stack_dim, "members": members, "kinds": kinds}
