"""How a group is stacked and sorted into kinds, as one transform after another changes it."""

from collections.abc import Sequence
from typing import Any

from marlspec.data.kinds import Kinds, sorted_by
from marlspec.envs.schema import Schema
from marlspec.specs.composite import CompositeSpec


def finer_kinds(stages: Sequence[Schema]) -> dict[str, tuple[Kinds, int]]:
    """For each lazy group, kinds whose agents are alike at every stage, and the stack dim.

    Empty if the last stage's kinds serve, as they do unless a transform makes two kinds alike.
    """
    last, finer = stages[-1].lazy_groups, {}
    for name, form in last.items():
        forms = [stage.lazy_groups[name] for stage in stages if name in stage.lazy_groups]
        labels = [
            other.kinds.numbers
            for other in forms
            if (other.kinds.count, other.dim) == (form.kinds.count, form.dim)
        ]
        if name in stages[0].shown:
            finer[name] = sorted_by(zip(*labels)), form.dim
    return finer if any(finer[name][0] is not last[name].kinds for name in finer) else {}


def lazy_dim(spec: Any) -> int | None:
    """The batch dim along which a group is a stack, or holds one."""
    if not isinstance(spec, CompositeSpec):
        return getattr(spec, "stack_dim", None)
    dims = (lazy_dim(entry) for entry in spec.values())
    return next((dim for dim in dims if dim is not None and dim < spec.ndim), None)
