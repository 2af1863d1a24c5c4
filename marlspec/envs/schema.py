"""What follows from an env's five specs, worked out once."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.block_stack import members_of
from marlspec.data.overlay import key_tree
from marlspec.data.values import MISSING
from marlspec.envs.flags import FLAGS
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import (
    entries_in,
    is_composite,
    keys_of,
    layout_of,
    map_parts,
    merged,
    with_entries,
)
from marlspec.specs.leaves.interface import takes_mask

ROLES = ("observation", "state", "action", "reward", "done")


class Schema:
    """One layout for all of an env's data, and the columns that play each role.

    In one layout an agent's action, mask and flags have the same position in their columns.
    """

    def __init__(self, specs: CompositeSpec) -> None:
        self.specs = specs.clone()
        whole = merged(specs[role] for role in ROLES)
        self.layout, self.is_dynamic = layout_of(whole), whole.is_dynamic
        self.columns = self.layout.columns
        self.keys = {role: keys_of(specs[role]) for role in ROLES}
        self.lazy_groups = {key[0]: form for key, form in self.layout.stacks() if len(key) == 1}

        self.actions = self.playing("action")
        self.states = self.playing("state")
        self.dones = self.playing("done")
        self.at_reset = self.playing("observation", "state", "done")
        self.at_step = self.playing("observation", "state", "done", "reward")
        self.mask_of = {i: m for i in self.actions if (m := self._mask_column(i)) is not None}

        flags = [key for key in self.keys["done"] if key[-1] in FLAGS]
        self.flag_nodes = list(dict.fromkeys(key[:-1] for key in flags))
        self.ends = [i for i in self.dones if self.columns[i].key == ("done",)] or [
            i for i in self.dones if self.columns[i].key[-1] == "done"
        ]
        """The columns that end an episode: the root `done`, or without one, any other."""

        self.shown = {key[0] for role in ("observation", "done") for key in self.keys[role]}
        """The names at the root of what a reset gives."""
        self.spent = key_tree([("next",), ("_step",), *self.keys["action"], *self.keys["reward"]])
        self.rewards = key_tree(self.keys["reward"])

    def playing(self, *roles: str) -> list[int]:
        """The columns of these roles."""
        return self.layout.under([key for role in roles for key in self.keys[role]])

    def any_flag(self, data: TensorDictBase, columns: Sequence[int]) -> Tensor:
        """For each env of the batch, whether any flag in these columns is set."""
        batch = self.specs.shape
        found = self.layout.split(data, wanted=columns).values()
        flags = [x for values in found for x in members_of(values) if x is not MISSING]
        if not flags:
            return torch.zeros(batch, dtype=torch.bool, device=self.specs.device)
        return torch.cat([flag.reshape(*batch, -1) for flag in flags], -1).bool().any(-1)

    def is_a_step(self, following: Any) -> bool:
        """Whether a `"next"` entry is what `step` gave, and not just what a policy wrote there."""
        return following is not None and bool(self.layout.split(following, wanted=self.dones))

    def _mask_column(self, action: int) -> int | None:
        key, leaf, _ = self.columns[action]
        if "action" not in key or not takes_mask(leaf):
            return None
        at = key.index("action")
        return self.layout.beside(action, (*key[:at], "action_mask", *key[at + 1 :]))


def completed_flags(spec: Any) -> Any:
    """A done spec with all three flags wherever it has one of them."""
    if not is_composite(spec):
        return spec
    spec = map_parts(spec, completed_flags)
    if isinstance(spec, CompositeSpec):
        given = next((spec[name] for name in FLAGS if name in spec), None)
        if given is not None:
            return with_entries(spec, {**dict.fromkeys(FLAGS, given), **entries_in(spec)})
    return spec
