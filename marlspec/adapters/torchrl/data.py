"""Our data in the form that TorchRL has."""

from typing import Any

from tensordict import TensorDict

from marlspec.data.group_stack import GroupStack
from marlspec.data.ragged import Ragged
from marlspec.data.values import is_lazy, is_node, lazy_stack, names_of, table_of, tensordict_of


def exported_data(data: Any) -> Any:
    """New tensordicts of the same memory, in tensordict's own classes.

    TorchRL reads each key that a stack lists, and ours lists exclusive keys too. It has lists as
    plain tensors, so envs and agents that hold any lie apart in lazy stacks.
    """
    if not is_node(data):
        return data
    if data.ndim and _has_lists(data):
        return lazy_stack([exported_data(part) for part in data.unbind(0)], 0)
    if is_lazy(data):
        return lazy_stack([exported_data(member) for member in data.tensordicts], data.stack_dim)
    entries = {name: exported_data(entry) for name, entry in data.items()}
    return tensordict_of(entries, data.batch_size, data.device, names_of(data))


def _has_lists(value: Any) -> bool:
    if type(value) is TensorDict:
        return any(map(_has_lists, table_of(value).values()))
    if type(value) is GroupStack:
        return any(map(_has_lists, value.group.tensordicts))
    return isinstance(value, Ragged)
