"""What the layers above may do with an env beyond its public methods."""

from collections.abc import Hashable

from tensordict import TensorDictBase
from torch import Tensor

from marlspec.envs.agents import kind_names, unique_names
from marlspec.envs.base import EnvBase
from marlspec.envs.schema import Schema


def agent_names(env: EnvBase) -> dict[str, list[Hashable]]:
    """Each group's agents by names that no two share: their ids, or else `"{group}_{id}"`."""
    return unique_names(env.groups)


def named_kinds(env: EnvBase, group: str) -> dict[str, tuple[int, ...]] | None:
    """The positions of each named kind's agents in a group; `None` if the kinds have no names."""
    return kind_names(env.kinds, env.groups).get(group)


def is_lazy_group(env: EnvBase, group: str) -> bool:
    """Whether the group's data is a lazy stack."""
    form = env._schema.form.groups.get(group)
    return form is not None and form.is_lazy


def schema_of(env: EnvBase) -> Schema:
    """The layout of the env's data as its specs are now, and the columns of each role."""
    return env._schema


def finished(env: EnvBase, data: TensorDictBase) -> Tensor | None:
    """Which envs of the batch have ended their episode in `data`, or `None` if none has."""
    return env._schema.finished(env._schema.form.split(data))


def has_rules_for_actions(env: EnvBase) -> bool:
    """Whether it takes `rand_action`, and not just the spec's `rand`, to draw a legal action."""
    return bool(env._schema.mask_of or env._samplers)


def pin_specs(env: EnvBase) -> None:
    """Says that a wrapper has copied the specs, so a later seed must not change them."""
    env._pin_specs()


def innermost(env: EnvBase) -> EnvBase:
    """The env under all transforms."""
    return env._innermost()
