"""The part of `state_dict` that every env has, and the checks on loading a state."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from marlspec.data.errors import SpecError, show_dtype, show_some
from marlspec.data.values import describe
from marlspec.envs.schema import ROLES, Schema
from marlspec.specs.interface import layout_of, merged

if TYPE_CHECKING:
    from marlspec.envs.base import EnvBase

State = dict[str, Any]
"""Tensors, numbers and strings in dicts and lists: all that a default `torch.load` takes."""

_OUTLINES: WeakKeyDictionary[Schema, dict[str, str]] = WeakKeyDictionary()
"""They are kept, as workers take their envs' states after each batch."""


def state_of(env: "EnvBase") -> State:
    generators = [generator.get_state() for generator in _generators(env)]
    return {"outline": _outline(env), "generators": generators, "own": env._own_state()}


def load(env: "EnvBase", state: State) -> None:
    """Applies `state`. If any part of the env refuses its share, nothing changes."""
    if not isinstance(state, Mapping):
        raise TypeError(f"expected what state_dict() gives, found {describe(state)}")
    # A subclass's `state_dict` may have further entries.
    if not {"outline", "generators", "own"} <= state.keys():
        raise _other_entries(("outline", "generators", "own"), state)
    expected, given = _outline(env), state["outline"]
    for name in expected | given:
        if _gist(name, expected.get(name, "")) != _gist(name, given.get(name, "")):
            ours, theirs = (side.get(name, "none") for side in (expected, given))
            raise another_envs(f"{name}: expected {ours}, found {theirs}")
    if (own := env._own_state()).keys() != state["own"].keys():
        raise _other_entries(own, state["own"])
    generators = _generators(env)
    positions = _checked(generators, state["generators"])
    load_or_undo(env._load_own, state["own"], own)
    for generator, position in zip(generators, positions):
        generator.set_state(position)


def load_or_undo(load: Callable[[State], None], state: State, before: State) -> None:
    """Loads `state`, or if that raises halfway, `before` again."""
    try:
        load(state)
    except Exception:
        load(before)
        raise


def snapshot(state: Any) -> Any:
    """A deep copy without autograd graphs, which `deepcopy` refuses."""
    if isinstance(state, Tensor):
        return state.detach().clone()
    if type(state) in (list, tuple):
        return type(state)(map(snapshot, state))
    if not isinstance(state, dict):
        return deepcopy(state)
    result = copy(state)  # It keeps the versions that a module's state has as an attribute.
    for name, value in state.items():
        result[name] = snapshot(value)
    return result


def another_envs(problem: str) -> SpecError:
    return SpecError(f"the state is another env's: {problem}")


def _other_entries(expected: Collection[str], found: Collection[str]) -> SpecError:
    ours, theirs = (show_some(list(keys), 10) or "none" for keys in (expected, found))
    return another_envs(f"expected the entries {ours}, found {theirs}")


def _generators(env: "EnvBase") -> list[torch.Generator]:
    return [env._generator, env._inner_generator]


def _outline(env: "EnvBase") -> dict[str, str]:
    """The batch size, and each key's shapes and dtypes: what tells one env from another."""
    schema = env._schema
    if schema not in _OUTLINES:
        _OUTLINES[schema] = _forms_of_keys(env)
    return {"batch size": str(tuple(env.batch_size)), **_OUTLINES[schema]}


def _forms_of_keys(env: "EnvBase") -> dict[str, str]:
    forms: dict[str, list[str]] = {}
    for key, leaf, members in layout_of(merged(env._specs[role] for role in ROLES)).columns:
        dtype = "objects" if leaf.dtype is None else show_dtype(leaf.dtype)
        form = f"{dtype} {tuple(leaf.shape)}"
        if members[0]:
            form = f"{len(members)} of {form}"
        forms.setdefault(f"key {key[0] if len(key) == 1 else key!r}", []).append(form)
    return {key: " and ".join(sorted(own)) for key, own in forms.items()}


def _gist(name: str, forms: str) -> Counter[str]:
    """How many agents have each form in an entry of an outline.

    It leaves out what releases differ in: how agents of one form fall into kinds, and the dtypes
    of action masks and of sums of rewards.
    """
    ignores_dtype = re.search("'action_mask'|'episode_", name)
    counts: Counter[str] = Counter()
    for form in forms.split(" and "):
        agents, of, own = form.rpartition(" of ")
        counts[of + (own.partition(" ")[2] if ignores_dtype else own)] += int(agents or 1)
    return counts


def _checked(generators: Sequence[torch.Generator], states: Sequence[Tensor]) -> list[Tensor]:
    # `torch.load(map_location=...)` may have moved them, and a generator takes them on the CPU.
    states = [state.cpu() for state in states]
    try:
        for generator, state in zip(generators, states, strict=True):
            torch.Generator(generator.device).set_state(state)
    except (RuntimeError, TypeError, ValueError) as error:
        problem = f"expected the states of generators on {generators[0].device}: {error}"
        raise another_envs(problem) from None
    return states
