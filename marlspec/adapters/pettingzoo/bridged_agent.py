"""One agent of ours as PettingZoo sees it: its spaces, observation, reward and info."""

from typing import Any

import numpy as np
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase

from marlspec.adapters.agents.env import AdaptedEnv
from marlspec.adapters.agents.table import AgentCodecs
from marlspec.adapters.pettingzoo.converter import Converter, as_plain, cast_mask, space_mask
from marlspec.adapters.spaces import Misfit
from marlspec.data.errors import Key, SpecError, show_id
from marlspec.data.values import MISSING
from marlspec.envs.base import EnvBase
from marlspec.envs.findings import Finding
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import keys_of

# PettingZoo tells these in other ways.
_TOLD = ("action_mask", "present", "observed", "occupant", "info")
_NEVER_OBSERVED = ("mask", "episode_reward")


class BridgedAgent:
    """One position of one group, as PettingZoo sees it."""

    def __init__(self, env: EnvBase, inner: EnvBase, group: str, position: int, name: Any) -> None:
        self.group, self.position, self.name = group, position, name
        seen, actions, rewards = (
            _member(spec, group, position)
            for spec in (env.observation_spec, env.full_action_spec, env.full_reward_spec)
        )
        before = _member(inner.observation_spec, group, position)
        codecs = _codecs(inner, group, position)

        is_bare = list(actions.keys()) == ["action"]
        self._action_key = "action" if is_bare else None
        action = actions["action"] if is_bare else actions
        raw_action = _member(inner.full_action_spec, group, position).get("action")
        self.action = Converter(
            action, codecs.spaces[1] if codecs and action == raw_action else None
        )
        self.idle_action = actions.project(actions.zero())
        self._mask_spec = seen.get("action_mask")
        self._masks_one_entry = not is_bare and "action" in actions

        names = [name for name in seen.keys() if name not in _TOLD + _NEVER_OBSERVED]
        if "observation" in names:
            names = [name for name in names if name == "observation" or name in before]
        self._rest = seen.exclude(*_TOLD, *names, *(["mask"] if codecs else []))
        self._info_spec = seen.get("info")
        self._sees_root = not names
        whole = seen.select(*names) if names else env.observation_spec.exclude(*env.groups)
        self._observation_key = "observation" if list(whole.keys()) == ["observation"] else None
        spec = whole[self._observation_key] if self._observation_key else whole

        raw: Any = codecs and codecs.spaces[0]
        wrapped = codecs is not None and codecs.is_wrapped
        kept = codecs is not None and spec == before["observation"]
        self._observation = Converter(
            spec, (raw["observation"] if wrapped else raw) if kept else None
        )
        self.observation_space = self._observation.space
        self._mask_space = None
        if wrapped and self._mask_spec == before["action_mask"]:
            self._mask_space = raw["action_mask"]
            changed = spaces.Dict(observation=self._observation.space, action_mask=self._mask_space)
            self.observation_space = raw if kept else changed

        self._has_own_reward = bool(keys_of(rewards))
        if not self._has_own_reward:
            rewards = env.full_reward_spec.exclude(*env.groups)
        self._reward_key = self._the_reward(rewards)

    def observe(self, own: TensorDictBase, root: TensorDictBase) -> Any:
        data = root if self._sees_root else own
        value = data.get(self._observation_key) if self._observation_key else data
        observation = self._observation.read(value, is_real=read_flag(own, "observed", True))
        if self._mask_space is None:
            return observation
        mask = self._mask(own)
        return {"observation": observation, "action_mask": cast_mask(self._mask_space, mask)}

    def info(self, own: TensorDictBase) -> dict[Any, Any]:
        info: dict[Any, Any] = as_plain(self._rest, own)
        if self._info_spec is not None:
            given = as_plain(self._info_spec, own.get("info"))
            given = given if isinstance(given, dict) else {"info": given}
            other = given.pop("other") if isinstance(given.get("other"), dict) else {}
            info |= _overlaid(_those_there(given), other)
        if self._mask_spec is not None and (mask := self._mask(own)) is not None:
            info["action_mask"] = mask
        return info

    def reward(self, own: TensorDictBase, root: TensorDictBase) -> float:
        data = own if self._has_own_reward else root
        return 0.0 if self._reward_key is None else float(data[self._reward_key])

    def encode(self, action: Any, agent: Any) -> Any:
        name = (self._action_key,) if self._action_key else ()
        try:
            if action is MISSING:
                raise Misfit((), "expected an action, found it missing")
            value = self.action.write(action)
        except Misfit as misfit:
            key = (self.group, *name, *misfit.key)
            raise Finding(key, misfit.problem, agent, (self.position,)).error() from None
        return TensorDict({name[0]: value}, device=self.idle_action.device) if name else value

    def _mask(self, own: TensorDictBase) -> Any:
        masks = as_plain(self._mask_spec, own.get("action_mask"))
        return space_mask(self.action.space, {"action": masks} if self._masks_one_entry else masks)

    def _the_reward(self, spec: Any) -> Key | None:
        keys = keys_of(spec)
        keys = [("reward",)] if ("reward",) in keys else keys
        if len(keys) > 1 or (keys and spec[keys[0]].shape.numel() != 1):
            found = ", ".join(f"{key} of shape {tuple(spec[key].shape)}" for key in keys)
            raise SpecError(f"agent {show_id(self.name)}: expected one reward, found {found}")
        return keys[0] if keys else None


def _member(spec: Any, group: str, position: int) -> Any:
    team = spec.get(group)
    return CompositeSpec() if team is None or position >= len(team) else team[position]


def _codecs(env: EnvBase, group: str, position: int) -> AgentCodecs | None:
    slots = env._slots.get(group, []) if isinstance(env, AdaptedEnv) else []
    return slots[position].codecs if position < len(slots) else None


def read_flag(data: TensorDictBase, name: str, default: bool = False) -> bool:
    flag = data.get(name, None)
    return default if flag is None else bool(flag.any())


def _those_there(entries: dict[str, Any]) -> dict[str, Any]:
    """An info without the flags, and without the entries whose flag says that they are missing."""
    flags = {f"_{name}" for name in entries}
    kept = {}
    for name, value in entries.items():
        if isinstance(value, dict) and f"_{name}" not in entries:
            if inner := _those_there(value):
                kept[name] = inner
        elif name not in flags and entries.get(f"_{name}") is not np.False_:
            kept[name] = value
    return kept


def _overlaid(numbers: dict[Any, Any], other: dict[Any, Any]) -> dict[Any, Any]:
    """An info dict again, from the two parts that `info=True` makes of it."""
    for key, value in other.items():
        both = isinstance(value, dict) and isinstance(numbers.get(key), dict)
        numbers[key] = _overlaid(numbers[key], value) if both else value
    return numbers
