"""An env of ours as a TorchRL env."""

from typing import Any

import torch
from torchrl import envs as rl

from marlspec.adapters.torchrl.specs import exported
from marlspec.envs.base import EnvBase
from marlspec.envs.schema import FLAGS, merged
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.discrete import DiscreteTensorSpec


class MarlspecEnv(rl.EnvBase):  # type: ignore[misc]
    """What `to_torchrl` returns for an env.

    Attributes:
        source: The marlspec env.
    """

    def __init__(self, env: EnvBase) -> None:
        super().__init__(device=env.device, batch_size=env.batch_size)
        env._pin_specs()
        self.source = env
        flags = env.full_done_spec
        self._has_root_flags = "done" in flags
        if self._has_root_flags:
            root = flags.select(*FLAGS)
        else:
            flag = DiscreteTensorSpec(2, (*env.batch_size, 1), env.device, torch.bool)
            root = CompositeSpec(dict.fromkeys(FLAGS, flag), shape=flags.shape, device=env.device)
        # TorchRL starts a new trajectory at any flag of the done spec, so it gets only the root's.
        self.observation_spec = exported(merged([env.observation_spec, flags.exclude(*FLAGS)]))
        self.state_spec = exported(env.state_spec)
        self.full_action_spec = exported(env.full_action_spec)
        self.full_reward_spec = exported(env.full_reward_spec)
        self.full_done_spec = exported(root)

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
        return self._flagged(self.source.reset(tensordict, **kwargs))

    def _step(self, tensordict: Any) -> Any:
        return self._flagged(self.source._following(tensordict))

    def _flagged(self, data: Any) -> Any:
        """Without root flags in our env, any other flag ends its episode."""
        if not self._has_root_flags:
            schema = self.source._schema
            columns = schema.layout.split(data)
            for name in FLAGS:
                rows = [
                    r for i in schema.dones if schema.columns[i].key[-1] == name for r in columns[i]
                ]
                flags = torch.cat([row.reshape(*self.batch_size, -1) for row in rows], -1)
                data.set(name, flags.bool().any(-1, keepdim=True))
        return data
