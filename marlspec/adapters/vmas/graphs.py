"""Cutting a scenario's state off from the graph of the steps so far."""

from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_LEFT_ALONE = (type, ModuleType, FunctionType, nn.Module)


def detach_state(scenario: object) -> None:
    """Replaces each computed tensor that the scenario holds, at any depth, with a detached copy.

    VMAS's `zero_grad` covers only the bodies, and scenarios keep more, such as earlier distances.
    Parameters stay as they are.
    """
    # The originals are kept, so that no id comes twice.
    copies: dict[int, tuple[Tensor, Tensor]] = {}
    seen: set[int] = set()
    pending: list[Any] = [scenario]
    for holder in pending:
        if id(holder) in seen or isinstance(holder, _LEFT_ALONE):
            continue
        seen.add(id(holder))
        if isinstance(holder, tuple):
            pending.extend(holder)
            continue
        table: Any = holder if isinstance(holder, list | dict) else getattr(holder, "__dict__", {})
        for name, value in list(enumerate(table) if isinstance(table, list) else table.items()):
            if not isinstance(value, Tensor):
                pending.append(value)
            elif value.grad_fn is not None:
                # A copy, as the next step writes into tensors that the old graph may still need.
                table[name] = copies.setdefault(id(value), (value, value.detach().clone()))[1]
