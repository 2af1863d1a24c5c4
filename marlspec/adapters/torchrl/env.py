"""An env of ours as a TorchRL env."""

from typing import Any

import torch
from torchrl.data import Composite
from torchrl.envs import EnvBase as TorchRLEnv

from marlspec.adapters.torchrl.specs import exported
from marlspec.consolidation import check_no_exclusive_keys
from marlspec.envs.base import EnvBase
from marlspec.envs.flags import FLAGS
from marlspec.envs.interface import has_rules_for_actions, pin_specs, schema_of
from marlspec.envs.transforms.base import TransformedEnv
from marlspec.envs.transforms.consolidate import Consolidate
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import map_parts, merged
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.specs.leaves.interface import arguments_of
from marlspec.specs.leaves.ranges import BoundedTensorSpec
from marlspec.specs.stack import LazyStackedTensorSpec


class MarlspecEnv(TorchRLEnv):  # type: ignore[misc]
    """What `to_torchrl` returns for an env.

    Attributes:
        source: The marlspec env, under `Consolidate` if it has exclusive keys.
    """

    def __init__(self, env: EnvBase) -> None:
        super().__init__(device=env.device, batch_size=env.batch_size)
        pin_specs(env)
        if not check_no_exclusive_keys(env.specs):
            env = TransformedEnv(env, Consolidate())
        self.source = env
        flags = env.full_done_spec
        self._has_root_flags = "done" in flags
        if self._has_root_flags:
            root = flags.select(*FLAGS)
        else:
            flag = DiscreteTensorSpec(2, (*env.batch_size, 1), env.device, torch.bool)
            root = CompositeSpec(dict.fromkeys(FLAGS, flag), shape=flags.shape, device=env.device)
        # TorchRL starts a new trajectory at any flag of the done spec, so it gets only the root's.
        seen = merged([env.observation_spec, flags.exclude(*FLAGS)])
        for group in env.groups:
            if (group, "observed") in seen:
                seen[group] = _holding_zero(seen[group])
        self.observation_spec = exported(seen)
        self.state_spec = exported(env.state_spec)
        self.full_reward_spec = exported(env.full_reward_spec)
        self.full_done_spec = exported(root)
        actions = exported(env.full_action_spec)
        if type(actions) is Composite and has_rules_for_actions(env):
            actions = LegalActions(dict(actions.items()), shape=actions.shape, device=env.device)
            actions._source = env
        self.full_action_spec = actions

    @property
    def group_map(self) -> dict[str, list[Any]]:
        """The ids of each group's agents, under the name that TorchRL's multi-agent envs use."""
        return self.source.groups

    def rand_action(self, tensordict: Any = None) -> Any:
        """Writes random actions that obey the env's action masks."""
        return self.source.rand_action(tensordict)

    def render(self) -> Any:
        return self.source.render()

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.source.close()
        super().close(raise_if_closed=raise_if_closed)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.source.set_seed(seed)

    def _reset(self, tensordict: Any = None, **kwargs: Any) -> Any:
        return self._shown(self.source.reset(tensordict, **kwargs))

    def _step(self, tensordict: Any) -> Any:
        return self._shown(self.source.step(tensordict.exclude("_reset")).get("next"))

    def _shown(self, data: Any) -> Any:
        if self._has_root_flags:
            return data
        # In an env of ours without root flags, any other flag ends the episode.
        schema = schema_of(self.source)
        for name in FLAGS:
            columns = [i for i in schema.dones if schema.columns[i].key[-1] == name]
            ended = schema.any_flag(data, columns)
            data.set(name, ended.unsqueeze(-1))
        return data


class LegalActions(Composite):  # type: ignore[misc]
    """An action spec whose `rand()` obeys the env's masks.

    A collector without a policy samples its own clone of the action spec, which a mask set on
    the env's spec would never reach.
    """

    _source: EnvBase | None = None

    def rand(self, shape: Any = None) -> Any:
        return super().rand(shape) if shape or self._source is None else self._source.rand_action()

    def clone(self) -> Any:
        return self._linked(super().clone())

    def to(self, dest: Any) -> Any:
        return self._linked(super().to(dest))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as a plain composite: specs are sent between processes, and the env isn't."""
        return _composite, (dict(self.items()), self.shape, self.device)

    def _linked(self, copy: Any) -> Any:
        copy._source = self._source
        return copy


def _composite(entries: dict[str, Any], shape: Any, device: Any) -> Any:
    return Composite(entries, shape=shape, device=device)


def _holding_zero(spec: Any) -> Any:
    """Widens bounds to the zeros of an unobserved agent, which TorchRL's check doesn't skip."""
    if not isinstance(spec, BoundedTensorSpec):
        return (
            map_parts(spec, _holding_zero)
            if isinstance(spec, CompositeSpec | LazyStackedTensorSpec)
            else spec
        )
    low, high = arguments_of(spec).values()
    zero = torch.zeros_like(low)
    return BoundedTensorSpec(
        low.minimum(zero), high.maximum(zero), spec.shape, spec.device, spec.dtype
    )
