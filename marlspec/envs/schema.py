"""What follows from an env's five specs, worked out once."""

from collections.abc import Iterable, Sequence
from typing import Any

from marlspec.specs.base import Rows
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.errors import Key
from marlspec.specs.layout import Layout
from marlspec.specs.mapping import leaves_of
from marlspec.specs.shapes import Shape

ROLES = ("observation", "state", "action", "reward", "done")
FLAGS = ("done", "terminated", "truncated")

KeyTree = dict[str, Any]
"""A set of keys as nested dicts, with `True` at the leaves."""


class Schema:
    """One layout for all of an env's data, and the columns that play each role.

    In one layout an agent's action, mask and flags have the same row in their columns.
    """

    def __init__(self, specs: CompositeSpec) -> None:
        self.specs = specs.clone()
        self.layout = Layout(merged(specs[role] for role in ROLES))
        self.columns = self.layout.columns
        self.is_dynamic = self.layout.spec.is_dynamic
        self.keys = {role: keys_of(specs[role]) for role in ROLES}
        self._numbers = {(c.key, c.rows[0]): i for i, c in enumerate(self.columns)}

        self.actions = self._playing("action")
        self.states = self._playing("state")
        self.dones = self._playing("done")
        self.at_reset = self._playing("observation", "state", "done")
        self.at_step = self._playing("observation", "state", "done", "reward")
        self.mask_of = {i: m for i in self.actions if (m := self._mask_column(i)) is not None}

        flags = [key for key in self.keys["done"] if key[-1] in FLAGS]
        self.flag_nodes = list(dict.fromkeys(key[:-1] for key in flags))
        self.ends = [i for i in self.dones if self.columns[i].key == ("done",)] or [
            i for i in self.dones if self.columns[i].key[-1] == "done"
        ]
        """The columns that end an episode: the root `done`, or without one, any other."""

        self.spent = key_tree([("next",), *self.keys["action"], *self.keys["reward"]])
        self.rewards = key_tree(self.keys["reward"])

    def beside(self, column: int, key: Key) -> int | None:
        """The column under `key` for the same members."""
        found = self._numbers.get((key, self.columns[column].rows[0]))
        same = found is not None and self.columns[found].rows == self.columns[column].rows
        return found if same else None

    def join(self, columns: dict[int, Rows], lead: Shape = ()) -> Any:
        """Data with just these columns."""
        data = self.layout.join([columns.get(i) for i in range(len(self.columns))], lead)
        return self.layout.spec.empty().zero(lead) if data is None else data  # type: ignore[attr-defined]

    def _playing(self, *roles: str) -> list[int]:
        keys = {key for role in roles for key in self.keys[role]}
        return [i for i, column in enumerate(self.columns) if column.key in keys]

    def _mask_column(self, action: int) -> int | None:
        key, leaf, _ = self.columns[action]
        if "action" not in key or leaf._choices is None:
            return None
        at = key.index("action")
        return self.beside(action, (*key[:at], "action_mask", *key[at + 1 :]))


def merged(specs: Iterable[Any]) -> Any:
    """A new composite with the entries of all. What is lazy in one of them is lazy in it."""
    result, *others = specs
    result = result.clone()
    for spec in others:
        if isinstance(result, CompositeSpec) and not isinstance(spec, CompositeSpec):
            result = result._as_stack(spec.stack_dim)
        # Not `update`, which would outdate every cached schema although only `result` changes.
        result._update(spec, ())
    return result


def keys_of(spec: Any) -> list[Key]:
    """The key of every leaf, exclusive ones too."""
    return list(dict.fromkeys(key for key, _ in leaves_of(spec)))


def key_tree(keys: Sequence[Key]) -> KeyTree:
    tree: KeyTree = {}
    for *path, name in keys:
        node = tree
        for part in path:
            if node.get(part) is True:
                break
            node = node.setdefault(part, {})
        else:
            node[name] = True
    return tree


def completed_flags(spec: Any) -> Any:
    """A done spec with all three flags wherever it has one of them."""
    if spec._leaves_only:
        return spec
    spec = spec._each(completed_flags)
    if isinstance(spec, CompositeSpec):
        given = next((spec[name] for name in FLAGS if name in spec), None)
        if given is not None:
            return spec._like({**dict.fromkeys(FLAGS, given), **spec._entries})
    return spec
