"""Moving an env's data from one step to the next, on dense and lazy groups alike."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_non_tensor
from torch import Tensor

from marlspec.envs.schema import KeyTree
from marlspec.specs.data import (
    MISSING,
    describe,
    entries_of,
    is_lazy,
    is_node,
    lazy_stack,
    unwrap_objects,
    wrap_objects,
)
from marlspec.specs.errors import Key, SpecError
from marlspec.specs.shapes import Shape


def carried(old: Any, new: Any, spent: KeyTree, rewards: KeyTree) -> Any:
    """Fresh tensordicts with what `new` has but `rewards`, and what `old` has but `spent`."""
    lazy = new if is_lazy(new) else old if is_lazy(old) else None
    if lazy is not None:
        dim, count = lazy.stack_dim, len(lazy.tensordicts)
        olds, news = ([None] * count if td is None else td.unbind(dim) for td in (old, new))
        return lazy_stack([carried(a, b, spent, rewards) for a, b in zip(olds, news)], dim)
    olds, news = _without(old, spent), _without(new, rewards)
    entries = olds | news
    for name in [name for name, value in entries.items() if type(value) is not Tensor]:
        if is_node(entries[name]):
            before = olds[name] if is_node(olds.get(name)) else None
            trees = _inside(spent, name), _inside(rewards, name)
            entries[name] = node = carried(before, news.get(name), *trees)
            if any(trees) and not is_lazy(node) and not list(node.keys()):
                del entries[name]
    model = old if new is None or (old is not None and old.ndim > new.ndim) else new
    return TensorDict(entries, model.batch_size, model.device)


def _without(data: Any, keys: KeyTree) -> dict[str, Any]:
    entries = {} if data is None else dict(data.items())
    for name, inner in keys.items():
        if inner is True:
            entries.pop(name, None)
    return entries


def _inside(keys: KeyTree, name: str) -> KeyTree:
    inner = keys.get(name)
    return inner if isinstance(inner, dict) else {}


def complete_flags(data: Any, path: Key) -> bool:
    """Derives the done flags that the node at `path` lacks. False if it has none to go by."""
    if is_lazy(data):
        return all([complete_flags(member, path) for member in data.tensordicts])  # noqa: C419
    if path:
        node = data.get(path[0], None)
        return is_node(node) and complete_flags(node, path[1:])
    done, terminated, truncated = (data.get(n, None) for n in ("done", "terminated", "truncated"))
    given = [flag for flag in (done, terminated, truncated) if flag is not None]
    if len(given) in (0, 3) or not all(isinstance(flag, Tensor) for flag in given):
        return bool(given)
    never = torch.zeros_like(given[0], dtype=torch.bool)
    if done is None:
        done = given[0].logical_or(given[-1])
        data.set("done", done)
    if terminated is None:
        terminated = done.logical_and(~never if truncated is None else truncated.logical_not())
        data.set("terminated", terminated)
    if truncated is None:
        data.set("truncated", done.logical_and(terminated.logical_not()))
    return True


def reset_rows(tensordict: Any, batch_size: Shape) -> Tensor | None:
    """Which envs of the batch the `"_reset"` entry names; `None` if there is no such entry."""
    mask = None if tensordict is None else tensordict.get("_reset", None)
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.numel() != torch.Size(batch_size).numel():
        expected = (*batch_size, 1)
        raise SpecError(f"key '_reset': expected bools of shape {expected}, found {describe(mask)}")
    return mask.reshape(batch_size).bool()


def where(mask: Tensor, new: Any, old: Any) -> Any:
    """`new`, with the values of `old` in the rows where `mask` is false, if `old` has them."""
    if old is MISSING or mask.ndim == 0:
        return new if old is MISSING or mask else old
    if is_node(new) and is_node(old):
        lazy = new if is_lazy(new) else old if is_lazy(old) else None
        if lazy is not None:
            dim = lazy.stack_dim
            masks = mask.unbind(dim) if dim < mask.ndim else [mask] * len(lazy.tensordicts)
            members = map(_where_member, masks, new.unbind(dim), old.unbind(dim))
            return lazy_stack(list(members), dim)
        kept = entries_of(old)
        entries = {name: where(mask, value, kept.get(name, MISSING)) for name, value in new.items()}
        return TensorDict(entries, new.batch_size, new.device)
    if getattr(old, "shape", None) != new.shape:
        return new
    mask = mask.reshape(mask.shape + (1,) * (new.ndim - mask.ndim))
    if is_non_tensor(new):
        objects = (unwrap_objects(value, new.shape) for value in (new, old))
        return wrap_objects(np.where(mask.numpy(force=True), *objects))
    return torch.where(mask.to(new.device), new, old)


def _where_member(mask: Tensor, new: Any, old: Any) -> Any:
    if mask.ndim:
        return where(mask, new, old)
    return new if mask else carried(new, old, {}, {})
