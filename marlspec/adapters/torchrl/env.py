"""An env of ours as a TorchRL env."""

from typing import Any

import torch
from torchrl.data import Composite
from torchrl.envs import EnvBase as TorchRLEnv

from marlspec.adapters.torchrl.limits import LatestEnd, agent_flags, outside_limit
from marlspec.adapters.torchrl.specs import exported, exported_data
from marlspec.data.overlay import merge
from marlspec.envs.base import EnvBase
from marlspec.envs.flags import FLAGS
from marlspec.envs.interface import has_rules_for_actions, pin_specs, schema_of
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.consolidation import check_no_exclusive_keys
from marlspec.specs.interface import map_parts, merged
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.specs.leaves.interface import arguments_of
from marlspec.specs.leaves.ranges import BoundedTensorSpec
from marlspec.specs.stack import LazyStackedTensorSpec
from marlspec.transforms.consolidate import Consolidate
from marlspec.transforms.env import TransformedEnv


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
        self._has_agent_flags = bool(agent_flags(schema_of(env)))
        self._latest_end: LatestEnd | None = None
        flags = env.full_done_spec
        self._has_root_flags = "done" in flags
        if self._has_root_flags:
            root = flags.select(*FLAGS)
        else:
            flag = DiscreteTensorSpec(2, (*env.batch_size, 1), env.device, torch.bool)
            root = CompositeSpec(dict.fromkeys(FLAGS, flag), shape=flags.shape, device=env.device)
        # TorchRL starts a new trajectory at any flag of the done spec, so it gets only the root's.
        seen = merged([env.observation_spec, flags.exclude(*FLAGS)])
        if self._has_agent_flags:
            # Without this key in the done spec, TorchRL refuses `set_truncated`, in any process.
            seen["truncated"] = root["truncated"]
            root = root.exclude("truncated")
        for group in env.groups:
            if (group, "observed") in seen:
                seen[group] = _holding_zero(seen[group])
        self.observation_spec = exported(seen)
        self.state_spec = exported(env.state_spec)
        self.full_reward_spec = exported(env.full_reward_spec)
        self.full_done_spec = exported(root)
        # A clone makes a stack of like members dense, and TorchRL's transforms compare the two.
        actions = exported(env.full_action_spec).clone()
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
        masks = None if tensordict is None else self._inward(tensordict).copy()
        actions = self._outward(self.source.rand_action(masks))
        actions = actions.select(*self.action_keys, strict=False)
        return actions if tensordict is None else merge(tensordict, actions)

    def add_truncated_keys(self) -> Any:
        """TorchRL's way to allow `set_truncated`, which is refused if the agents have flags."""
        if self._has_agent_flags:
            raise outside_limit("set_truncated")
        return super().add_truncated_keys()

    def render(self) -> Any:
        return self.source.render()

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.source.close()
        super().close(raise_if_closed=raise_if_closed)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.source.set_seed(seed)

    def _reset(self, tensordict: Any = None, **kwargs: Any) -> Any:
        if self._has_agent_flags:
            self._refuse_outside_limits(tensordict)
        if tensordict is not None:
            tensordict = self._inward(tensordict)
        return self._shown(self.source.reset(tensordict, **kwargs))

    def _step(self, tensordict: Any) -> Any:
        if self._has_agent_flags:
            self._refuse_outside_limits(tensordict)
        current = self._inward(tensordict.exclude("_reset"))
        data = self._shown(self.source.step(current).get("next"))
        if self._has_agent_flags:
            self._latest_end = LatestEnd(schema_of(self.source), data)
        return data

    def _post_step_mdp_hooks(self, step: Any, following: Any) -> tuple[Any, Any]:
        """TorchRL's rollouts and collectors call this after the transforms around the env."""
        if self._latest_end is not None:
            self._latest_end.pass_on(step.get("next"))
        return step, following

    @property
    def _has_moved(self) -> bool:
        """Whether `to` has given this env another device than the source's."""
        return bool(self.device != self.source.device)

    def _inward(self, data: Any) -> Any:
        return data.to(self.source.generator.device) if self._has_moved else data

    def _outward(self, data: Any) -> Any:
        return exported_data(data.to(self.device) if self._has_moved else data)

    def _shown(self, data: Any) -> Any:
        if not self._has_root_flags:
            # In an env of ours without root flags, any other flag ends the episode.
            schema = schema_of(self.source)
            step = schema.form.split(data)
            for name in FLAGS:
                columns = [i for i in schema.dones if schema.columns[i].key[-1] == name]
                data.set(name, schema.any_flag(step, columns).unsqueeze(-1))
        return self._outward(data)

    def _refuse_outside_limits(self, given: Any) -> None:
        """Raises if an end has missed the agents. `given` is a step's or a reset's input."""
        latest, self._latest_end = self._latest_end, None
        if getattr(self.collector, "set_truncated", False):
            raise outside_limit("set_truncated")
        if latest is None:
            return
        latest.require_no_other(latest.result.get("done", None))
        if given is not None:
            latest.require_no_other(given.get("_reset", None))


class LegalActions(Composite):  # type: ignore[misc]
    """An action spec whose `rand()` obeys the env's masks.

    A collector without a policy samples its own clone of the action spec, which a mask set on
    the env's spec would never reach.
    """

    _source: EnvBase | None = None

    def rand(self, shape: Any = None) -> Any:
        if shape or self._source is None:
            return super().rand(shape)
        actions = exported_data(self._source.rand_action())
        return actions if self.device is None else actions.to(self.device)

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
    if isinstance(spec, CompositeSpec | LazyStackedTensorSpec):
        return map_parts(spec, _holding_zero)
    if not isinstance(spec, BoundedTensorSpec):
        return spec
    low, high = arguments_of(spec).values()
    zero = torch.zeros_like(low)
    return BoundedTensorSpec(
        low.minimum(zero), high.maximum(zero), spec.shape, spec.device, spec.dtype
    )
