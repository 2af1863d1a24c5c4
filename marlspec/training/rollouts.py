"""Checking a rollout, bringing its groups into the one form, and reading their entries."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.errors import Code, Key, SpecError, fault, show_key
from marlspec.data.group_stack import GroupStack
from marlspec.data.over_time import densified
from marlspec.data.teams import with_agent_dim
from marlspec.data.values import MISSING, describe, is_lazy, is_node, is_plain, table_of

_ROOT_FLAGS = ("done", "terminated")
_GROUP_ENTRIES = (*_ROOT_FLAGS, "mask", "present", "observed", "occupant", "valid", "observation")
_REWARDS = ("reward", "episode_reward", "discount")
_ROOT_ENTRIES = ("reward", "filled", "_step", "step_count", "observation", "state")


def require_share(name: str, factor: float) -> None:
    """Raises unless it can be a discount."""
    if not 0 <= factor <= 1:
        raise ValueError(f"expected {name} in [0, 1], found {factor}")


def require_steps(rollout: TensorDictBase) -> None:
    """Raises unless it is a tensordict with steps along its last batch dim."""
    if not is_node(rollout):
        raise TypeError(f"expected a rollout, found {describe(rollout)}")
    if not rollout.ndim:
        raise ValueError(
            f"expected a rollout of at least one step, with time as its last batch dim, "
            f"found {describe(rollout)}"
        )
    if min(rollout.batch_size) < 1:
        raise ValueError(f"expected a rollout of at least one step, found {describe(rollout)}")
    if "time" in rollout.names[:-1]:
        raise SpecError(f"expected time as the last batch dim, found the dims {rollout.names}")


def require_group(rollout: TensorDictBase, group: str) -> None:
    """Raises unless it is a rollout with this group."""
    require_steps(rollout)
    if not is_node(rollout.get(group, None)):
        nodes = [
            name for name in rollout.keys() if not issubclass(rollout.entry_class(name), Tensor)
        ]
        groups = [name for name in nodes if is_node(rollout.get(name)) and name != "next"]
        raise KeyError(
            f"expected a rollout with the group {group!r}, and keys such as {(group, 'mask')}; "
            f"pass group= one of {groups}"
        )


def dense_steps(rollout: TensorDictBase, group: str) -> TensorDictBase:
    """The rollout, dense in its steps, with at least the flags, rewards and observations.

    If the data has to be copied for that, all else is left out, and so may differ among steps.
    """
    require_group(rollout, group)
    following = following_of(rollout)
    nodes = rollout, following, rollout.get(group), following.get(group, None)
    if all(node is None or is_in_one_form(node, rollout.ndim) for node in nodes):
        return rollout
    keys: list[Key] = []
    for prefix, root in ((), rollout), (("next",), following):
        keys += [(*prefix, *key) for name in _ROOT_FLAGS for key in _flag_keys(root, name)]
        keys += [(*prefix, name) for name in _ROOT_ENTRIES]
        keys += [(*prefix, group, name) for name in (*_GROUP_ENTRIES, *_REWARDS)]
    selected = densified(rollout.select(*keys, strict=False))
    # A group given as a dict may have no leaf left that tells the number of agents.
    if selected.get(group).ndim == rollout.ndim:
        count = _count_agents(rollout[(0,) * rollout.ndim].get(group), 0, (group,))
        selected.set(group, with_agent_dim(selected.get(group), rollout.ndim, count))
    return selected


def following_of(rollout: TensorDictBase) -> TensorDictBase:
    """The `"next"` entry, which a rollout must have."""
    following: TensorDictBase | None = rollout.get("next", None)
    if following is None:
        raise KeyError("expected a rollout with the key 'next'")
    return following


def filled_steps(rollout: TensorDictBase) -> Tensor | None:
    """Which steps aren't padding. The env's own `"filled"` has another form, or a `"next"`."""
    filled = rollout.get("filled", None)
    if not is_plain(filled) or filled.dtype is not torch.bool or filled.shape != rollout.shape:
        return None
    return None if ("next", "filled") in rollout.keys(True) else filled


# The root's flags, as `(*envs, time)`


def env_flag(root: TensorDictBase, name: str) -> Tensor:
    """The root's flag. An env without a `"done"` there starts again at any other."""
    first, *others = _flag_keys(root, name)
    flag = any_flag(root, first)
    for key in others:
        flag = flag | any_flag(root, key)
    return flag


def _flag_keys(root: TensorDictBase, name: str) -> list[Key]:
    if "done" in root.keys():
        return [(name,)]
    nested = [key for key in root.keys(True, True) if isinstance(key, tuple) and key[-1] == name]
    return [(name,), *nested]


def any_flag(root: TensorDictBase, key: Key) -> Tensor:
    """For each env and step, whether any flag under this key is set, by any agent that has one."""
    flags = [flag.bool().reshape(*root.batch_size, -1) for flag in _tensors_under(root, key)]
    if not flags:
        return everywhere(root, False)
    whole = flags[0] if len(flags) == 1 else torch.cat(flags, -1)
    return whole[..., 0] if whole.shape[-1] == 1 else whole.any(-1)


def _tensors_under(entry: Any, key: Key) -> Iterator[Tensor]:
    """The tensor under a key, or each kind's if the way leads through a lazy group."""
    if not key:
        if is_plain(entry):
            yield entry
    elif is_node(entry):
        for holder in entry.group.tensordicts if type(entry) is GroupStack else [entry]:
            yield from _tensors_under(holder.get(key[0], None), key[1:])


def everywhere(root: TensorDictBase, value: bool | int) -> Tensor:
    """One value for all envs and steps."""
    device = root.device or root.get("done", root).device
    return torch.full(root.batch_size, value, device=device)


# Groups, as `(*envs, time, agents)`


def groups_of(rollout: TensorDictBase) -> list[str]:
    """The root entries with one batch dim more, or given as dicts, with rewards for each agent."""
    found = []
    for name, node in rollout.items():
        if name == "next" or not is_node(node):
            continue
        if node.ndim == rollout.ndim + 1 or _is_paid_for_actions(rollout, name):
            found.append(name)
    return found


def _is_paid_for_actions(rollout: TensorDictBase, name: str) -> bool:
    keys = rollout.keys(True)
    return (name, "action") in keys and ("next", name, "reward") in keys


def is_in_one_form(node: object, ndim: int) -> bool:
    """Whether it is an ordinary tensordict, or a lazy group with its agents behind `ndim` dims."""
    return type(node) is TensorDict or (type(node) is GroupStack and node.stack_dim == ndim)


def as_group(node: TensorDictBase, ndim: int, key: Key) -> TensorDictBase:
    """A dense or a lazy group, from any node that has `ndim` dense dims and then the agents."""
    if node.ndim != ndim + 1:
        node = with_agent_dim(node, ndim, _count_agents(node, ndim, key))
    if is_in_one_form(node, ndim):
        return node
    if not is_lazy(node):
        return node.to_tensordict()
    # A group takes no parameters, but copies of them.
    members = [densified(member).clone() for member in node.tensordicts]
    return GroupStack(*members, stack_dim=ndim, stack_dim_name=node.names[ndim])


def _count_agents(node: TensorDictBase, ndim: int, key: Key) -> int:
    """The number of agents in a group given as a dict, which has no batch dim for them."""
    if node.ndim == ndim:
        counts = {leaf.shape[ndim : ndim + 1] for leaf in node.values(True, True)}
        if len(counts) == 1 and () not in counts:
            return int(counts.pop()[0])
    raise SpecError(
        f"key {show_key(key)}: expected a group, which has one batch dim more than the data, "
        f"found {describe(node)}"
    )


def names_in(group: TensorDictBase) -> Collection[str]:
    """The keys that any agent has."""
    if type(group) is not GroupStack:
        return table_of(group).keys()
    return {name for holder in group.group.tensordicts for name in table_of(holder)}


def entry_of(group: TensorDictBase, name: str, agent: int) -> tuple[Any, int]:
    """The entry in which an agent has its value under a key, or `MISSING`, and its place there."""
    if type(group) is GroupStack:
        return group.group.place_of(name, agent)
    return table_of(group).get(name, MISSING), agent


def agent_error(key: Key, agent: int, problem: str) -> SpecError:
    """An error about the form of one agent's entry."""
    return fault(key, problem, (agent,), Code.SHAPE)
