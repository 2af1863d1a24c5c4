"""An env of ours as a TorchRL env."""

from typing import Any

import torch
from torchrl.data import Composite
from torchrl.envs import EnvBase as TorchRLEnv

from marlspec.adapters.torchrl.specs import exported
from marlspec.consolidation import check_no_exclusive_keys
from marlspec.envs.base import EnvBase
from marlspec.envs.sampling import random_actions
from marlspec.envs.schema import FLAGS, merged
from marlspec.envs.transforms.base import TransformedEnv
from marlspec.envs.transforms.consolidate import Consolidate
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.discrete import DiscreteTensorSpec
from marlspec.specs.ranges import BoundedTensorSpec


class MarlspecEnv(TorchRLEnv):  # type: ignore[misc]
    """What `to_torchrl` returns for an env.

    Attributes:
        source: The marlspec env, under `Consolidate` if it has exclusive keys.
    """

    def __init__(self, env: EnvBase) -> None:
        super().__init__(device=env.device, batch_size=env.batch_size)
        env._pin_specs()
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
        self._drawer = _Drawer(env)
        actions = exported(env.full_action_spec)
        if type(actions) is Composite and (env._schema.mask_of or env._samplers):
            actions = LegalActions(dict(actions.items()), shape=actions.shape, device=env.device)
            actions._drawer = self._drawer
        self.full_action_spec = actions

    @property
    def group_map(self) -> dict[str, list[Any]]:
        """The ids of each group's agents, under the name that TorchRL's multi-agent envs use."""
        return self.source.groups

    def rand_action(self, tensordict: Any = None) -> Any:
        """Writes random actions that obey the env's action masks."""
        return self._drawer.draw() if tensordict is None else self.source.rand_action(tensordict)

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
        return self._shown(self.source._following(tensordict))

    def _shown(self, data: Any) -> Any:
        self._drawer.latest = data
        if self._has_root_flags:
            return data
        # In an env of ours without root flags, any other flag ends the episode.
        schema = self.source._schema
        found = schema.layout.split(data)
        for name in FLAGS:
            columns = [found[i] for i in schema.dones if schema.columns[i].key[-1] == name]
            rows = [row.reshape(*self.batch_size, -1) for column in columns for row in column]
            data.set(name, torch.cat(rows, -1).bool().any(-1, keepdim=True))
        return data


class _Drawer:
    """Draws actions that are legal after an env's latest reset or step."""

    def __init__(self, env: EnvBase) -> None:
        self._env = env
        self.latest: Any = None

    def draw(self) -> Any:
        env = self._env
        return random_actions(env._schema, self.latest, env._samplers, env.generator)


class LegalActions(Composite):  # type: ignore[misc]
    """An action spec whose `rand()` obeys the env's masks.

    A collector without a policy samples its own clone of the action spec, which a mask set on
    the env's spec would never reach.
    """

    _drawer: _Drawer | None = None

    def rand(self, shape: Any = None) -> Any:
        return super().rand(shape) if shape or self._drawer is None else self._drawer.draw()

    def clone(self) -> Any:
        return self._linked(super().clone())

    def to(self, dest: Any) -> Any:
        return self._linked(super().to(dest))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as a plain composite: specs are sent between processes, and the env isn't."""
        return _composite, (dict(self.items()), self.shape, self.device)

    def _linked(self, copy: Any) -> Any:
        copy._drawer = self._drawer
        return copy


def _composite(entries: dict[str, Any], shape: Any, device: Any) -> Any:
    return Composite(entries, shape=shape, device=device)


def _holding_zero(spec: Any) -> Any:
    """Widens bounds to the zeros of an unobserved agent, which TorchRL's check doesn't skip."""
    if not isinstance(spec, BoundedTensorSpec):
        return spec._each(_holding_zero) if hasattr(spec, "_each") else spec
    low, high = spec._arguments().values()
    zero = torch.zeros_like(low)
    return BoundedTensorSpec(
        low.minimum(zero), high.maximum(zero), spec.shape, spec.device, spec.dtype
    )
