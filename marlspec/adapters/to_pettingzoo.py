"""An env of ours behind PettingZoo's Parallel API."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDict

from marlspec.adapters.pettingzoo import infos
from marlspec.adapters.pettingzoo.env import PettingZooEnv
from marlspec.adapters.pettingzoo.roster import Senses
from marlspec.adapters.spaces import Misfit, codec_for, space_from_spec
from marlspec.envs.base import EnvBase
from marlspec.envs.findings import Finding, show_id
from marlspec.envs.schema import keys_of
from marlspec.envs.transforms.base import TransformedEnv
from marlspec.specs.arrays import to_array
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.data import MISSING, describe, lazy_stack, merge, payload, wrap_objects
from marlspec.specs.errors import Key, SpecError, show_some
from marlspec.specs.shapes import fits
from marlspec.specs.stack import LazyStackedTensorSpec

# PettingZoo tells these in other ways.
_TOLD = ("action_mask", "present", "observed", "occupant", "info")
_NEVER_OBSERVED = ("mask", "episode_reward")


def to_pettingzoo(env: EnvBase) -> ParallelEnv:
    """An unbatched multi-agent env as a PettingZoo `ParallelEnv`, with its agents' own ids.

    An agent of an adapted env keeps the raw env's spaces, unless a transform changed their specs.
    Action masks are in `info["action_mask"]`, and also in the observation if the raw env has them
    there. In a turn-based env a step is one move, by `info["active_agent"]`.

    Raises:
        SpecError: The env is batched, has no agents, or has an action that belongs to none.

    >>> from marlspec import from_pettingzoo
    >>> env = to_pettingzoo(from_pettingzoo("mpe2.simple_speaker_listener_v4"))
    >>> {agent: env.action_space(agent) for agent in env.possible_agents}
    {'speaker_0': Discrete(3), 'listener_0': Discrete(5)}
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"expected a marlspec env, found {describe(env)}")
    if env.batch_size:
        raise SpecError(f"expected an unbatched env, found batch size {tuple(env.batch_size)}")
    if not env.groups:
        raise SpecError("expected an env with a group of agents, found none")
    for key in keys_of(env.full_action_spec):
        if key[0] not in env.groups:
            raise Finding(key, "expected an agent's action, found one outside the groups").error()
    env._pin_specs()
    return MarlspecParallelEnv(env)


class MarlspecParallelEnv(ParallelEnv):  # type: ignore[misc]
    """What `to_pettingzoo` returns. An env with slots has no `possible_agents`."""

    def __init__(self, env: EnvBase) -> None:
        self._env = inner = env
        while isinstance(inner, TransformedEnv):
            inner = inner.base_env
        adapter = inner if isinstance(inner, PettingZooEnv) else None
        raw = adapter and adapter.unwrapped
        self.metadata = {"name": type(inner).__name__, "render_modes": []}
        self.metadata |= getattr(raw, "metadata", {})
        self.render_mode = getattr(raw, "render_mode", None)
        self._turn_based = adapter is not None and adapter._turn_based
        self._has_slots = adapter is not None and adapter._roster.has_slots

        self._shared = env.observation_spec.exclude(*env.groups, "state")
        self._places = [place for group in env.groups for place in _places(env, inner, group)]
        names = [place.name for place in self._places]
        if len(set(names)) < len(names):
            for place in self._places:
                place.name = f"{place.group}_{place.name}"
        if adapter is not None:
            order = {seat.name: i for i, seat in enumerate(adapter._roster.seats)}
            self._places.sort(key=lambda place: order.get(place.name, 0))
        self._place_of = dict(self._seated())
        if not self._has_slots:
            self.possible_agents = list(self._place_of)
            self.observation_spaces = {a: self.observation_space(a) for a in self._place_of}
            self.action_spaces = {a: self.action_space(a) for a in self._place_of}

        self._state = None
        if "state" in env.observation_spec:
            spec = env.observation_spec["state"]
            kept = adapter is not None and adapter.observation_spec.get("state") == spec
            self._state = _Form(spec, getattr(raw, "state_space", None) if kept else None)
            self.state_space = self._state.space
        self.agents: list[Any] = []
        self._gone: set[Any] = set()
        self._data: Any = None
        self._running = False

    def observation_space(self, agent: Any) -> Space[Any]:
        return self._place(agent).observation_space

    def action_space(self, agent: Any) -> Space[Any]:
        return self._place(agent).action.space

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._data = self._env.reset(seed=seed, options=options)
        self.agents, self._gone = [], set()
        if self._has_slots:
            self._place_of = {}
        told = self._take(self._data)
        told = {agent: told[agent] for agent in self.agents}
        return self._observations(told), self._infos(told)

    def step(self, actions: Mapping[Any, Any]) -> Any:
        if not self._running:
            raise RuntimeError("no episode is running: call reset() before step()")
        stepped = self._env.step(merge(self._data.copy(), self._encoded(actions)))
        following, self._data = stepped["next"], self._env.step_mdp(stepped)
        told = self._take(following)
        rewards, terminations, truncations = {}, {}, {}
        for agent, own in told.items():
            rewards[agent] = self._place_of[agent].reward(own, following)
            terminated, truncated = _flag(own, "terminated"), _flag(own, "truncated")
            if not (terminated or truncated or agent in self.agents):
                terminated = self._running or _flag(following, "terminated")
                truncated = not terminated or _flag(following, "truncated")
            terminations[agent], truncations[agent] = terminated, truncated
        return self._observations(told), rewards, terminations, truncations, self._infos(told)

    def state(self) -> Any:
        if self._state is None:
            raise NotImplementedError("the env has no 'state': see from_pettingzoo(state=True)")
        if self._data is None:
            raise RuntimeError("no episode is running: call reset() before state()")
        return self._state.read(self._data.get("state"))

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._running = False
        self._env.close()

    def _place(self, agent: Any) -> "_Place":
        if agent not in self._place_of:
            known = show_some(list(self._place_of), 20)
            raise KeyError(f"no agent {show_id(agent)}; the agents are: {known}")
        return self._place_of[agent]

    def _seated(self) -> list[tuple[Any, "_Place"]]:
        if not self._has_slots:
            return [(place.name, place) for place in self._places]
        occupants = self._env.occupants
        pairs = [(occupants[place.group][place.position], place) for place in self._places]
        return [(agent, place) for agent, place in pairs if agent is not None]

    def _take(self, data: Any) -> dict[Any, Any]:
        """Updates `agents`. Returns the data of those who are in the env or have just left it."""
        members = {group: data[group].unbind(0) for group in self._env.groups if group in data}
        self._running = self._env._finished(data) is None
        before, told, self.agents = set(self.agents), {}, []
        for agent, place in self._seated():
            own = members[place.group][place.position] if place.group in members else TensorDict()
            done = _flag(own, "done")
            present = not done and _flag(own, "present", agent not in self._gone)
            if present or agent in before or (done and agent not in self._gone):
                told[agent], self._place_of[agent] = own, place
                if present and self._running:
                    self.agents.append(agent)
                else:
                    self._gone.add(agent)
        self._acting = [agent for agent in self.agents if _flag(told[agent], "mask", True)]
        return told

    def _observations(self, told: dict[Any, Any]) -> dict[Any, Any]:
        return {a: self._place_of[a].observe(own, self._data) for a, own in told.items()}

    def _infos(self, told: dict[Any, Any]) -> dict[Any, Any]:
        shared = _plain(self._shared, self._data)
        if self._turn_based:
            shared["active_agent"] = next(iter(self._acting), None)
        return {a: shared | self._place_of[a].info(own) for a, own in told.items()}

    def _encoded(self, actions: Mapping[Any, Any]) -> Any:
        if not isinstance(actions, Mapping):
            raise TypeError(f"expected a dict of actions by agent, found {describe(actions)}")
        groups: dict[str, Any] = {name: [None] * len(ids) for name, ids in self._env.groups.items()}
        for place in self._places:
            groups[place.group][place.position] = place.idle_action
        for agent in self._acting:
            place = self._place_of[agent]
            groups[place.group][place.position] = place.encode(actions.get(agent, MISSING), agent)
        result = TensorDict(device=self._env.device)
        for name, spec in self._env.full_action_spec.items():
            is_dense = isinstance(spec, CompositeSpec) and not _holds_stack(spec)
            stack = torch.stack(groups[name]) if is_dense else lazy_stack(groups[name], 0).clone()
            result.set(name, stack)
        return result


class _Form:
    """A spec with its space, and the conversion of values between them."""

    def __init__(self, spec: Any, space: Space[Any] | None = None) -> None:
        self.spec = spec
        self.space = space_from_spec(spec) if space is None else space
        self._codec = codec_for(self.space)

    def read(self, value: Any, *, is_real: bool = True) -> Any:
        """A value of the space. The zeros of an unobserved agent may have to be moved into it."""
        plain = _plain(self.spec, value if is_real else self.spec.project(value))
        parts = [infos.lookup(plain, key) for key, _ in self._codec.leaves]
        for i, sampler in () if is_real else self._codec.samplers.items():
            parts[i] = sampler(0)
        return self._codec.join(parts)

    def write(self, value: Any) -> Any:
        keys = (key for key, _ in self._codec.leaves)
        return _built(self.spec, dict(zip(keys, self._codec.split(value))), ())


class _Place:
    """One position of one group, as PettingZoo sees it."""

    def __init__(self, env: EnvBase, inner: EnvBase, group: str, position: int) -> None:
        self.group, self.position, self.name = group, position, env.groups[group][position]
        seen, actions, rewards = (
            _member(spec, group, position)
            for spec in (env.observation_spec, env.full_action_spec, env.full_reward_spec)
        )
        before = _member(inner.observation_spec, group, position)
        senses = _senses(inner, group, position)

        is_bare = list(actions.keys()) == ["action"]
        self._action_key = "action" if is_bare else None
        action = actions["action"] if is_bare else actions
        raw_action = _member(inner.full_action_spec, group, position).get("action")
        self.action = _Form(action, senses.spaces[1] if senses and action == raw_action else None)
        self.idle_action = actions.project(actions.zero())
        self._mask_spec = seen.get("action_mask")
        self._masks_one_entry = not is_bare and "action" in actions

        names = [name for name in seen.keys() if name not in _TOLD + _NEVER_OBSERVED]
        if "observation" in names:
            names = [name for name in names if name == "observation" or name in before]
        self._rest = seen.exclude(*_TOLD, *names, *(["mask"] if senses else []))
        self._info_spec = seen.get("info")
        self._sees_root = not names
        whole = seen.select(*names) if names else env.observation_spec.exclude(*env.groups)
        self._observation_key = "observation" if list(whole.keys()) == ["observation"] else None
        spec = whole[self._observation_key] if self._observation_key else whole

        raw: Any = senses and senses.spaces[0]
        wrapped = senses is not None and senses.is_wrapped
        kept = senses is not None and spec == before["observation"]
        self._observation = _Form(spec, (raw["observation"] if wrapped else raw) if kept else None)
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

    def observe(self, own: Any, root: Any) -> Any:
        data = root if self._sees_root else own
        value = data.get(self._observation_key) if self._observation_key else data
        observation = self._observation.read(value, is_real=_flag(own, "observed", True))
        if self._mask_space is None:
            return observation
        mask = self._mask(own)
        return {"observation": observation, "action_mask": _cast_mask(self._mask_space, mask)}

    def info(self, own: Any) -> dict[Any, Any]:
        info: dict[Any, Any] = _plain(self._rest, own)
        if self._info_spec is not None:
            given = _plain(self._info_spec, own.get("info"))
            given = given if isinstance(given, dict) else {"info": given}
            other = given.pop("other") if isinstance(given.get("other"), dict) else {}
            info |= _overlaid(given, other)
        if self._mask_spec is not None and (mask := self._mask(own)) is not None:
            info["action_mask"] = mask
        return info

    def reward(self, own: Any, root: Any) -> float:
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

    def _mask(self, own: Any) -> Any:
        masks = _plain(self._mask_spec, own.get("action_mask"))
        return _space_mask(self.action.space, {"action": masks} if self._masks_one_entry else masks)

    def _the_reward(self, spec: Any) -> Key | None:
        keys = keys_of(spec)
        keys = [("reward",)] if ("reward",) in keys else keys
        if len(keys) > 1 or (keys and spec[keys[0]].shape.numel() != 1):
            found = ", ".join(f"{key} of shape {tuple(spec[key].shape)}" for key in keys)
            raise SpecError(f"agent {show_id(self.name)}: expected one reward, found {found}")
        return keys[0] if keys else None


def _places(env: EnvBase, inner: EnvBase, group: str) -> list[_Place]:
    return [_Place(env, inner, group, position) for position in range(len(env.groups[group]))]


def _member(spec: Any, group: str, position: int) -> Any:
    team = spec.get(group)
    return CompositeSpec() if team is None or position >= len(team) else team[position]


def _senses(env: EnvBase, group: str, position: int) -> Senses | None:
    seats = env._seats.get(group, []) if isinstance(env, PettingZooEnv) else []
    return seats[position].senses if position < len(seats) else None


def _holds_stack(spec: Any) -> bool:
    if isinstance(spec, CompositeSpec):
        return any(map(_holds_stack, spec.values()))
    return isinstance(spec, LazyStackedTensorSpec)


def _flag(data: Any, name: str, default: bool = False) -> bool:
    flag = data.get(name, None)
    return default if flag is None else bool(flag.any())


def _overlaid(numbers: dict[Any, Any], other: dict[Any, Any]) -> dict[Any, Any]:
    """An info dict again, from the two parts that `info=True` makes of it."""
    for key, value in other.items():
        both = isinstance(value, dict) and isinstance(numbers.get(key), dict)
        numbers[key] = _overlaid(numbers[key], value) if both else value
    return numbers


def _plain(spec: Any, value: Any) -> Any:
    """Nested dicts of new NumPy values, with the keys of the codec of `space_from_spec(spec)`."""
    if isinstance(spec, LazyStackedTensorSpec):
        rows = value if isinstance(value, list) else value.unbind(spec.stack_dim)
        members = spec.unbind(spec.stack_dim)
        return {str(i): _plain(member, rows[i]) for i, member in enumerate(members)}
    if isinstance(spec, CompositeSpec):
        return {name: _plain(entry, value.get(name)) for name, entry in spec.items()}
    if spec.dtype is None:
        return infos.snapshot(payload(value))
    is_one_hot = spec._raw_shape != spec.shape
    return np.array(spec.to_numpy(value) if is_one_hot else to_array(value))[()]


def _built(spec: Any, parts: dict[Key, Any], key: Key) -> Any:
    """The value of `spec` that has these parts."""
    if isinstance(spec, LazyStackedTensorSpec):
        rows = [_built(member, parts, (*key, str(i))) for i, member in enumerate(spec.unbind(0))]
        return torch.stack(rows) if spec._leaves_only else lazy_stack(rows, 0)
    if isinstance(spec, CompositeSpec):
        entries = {name: _built(entry, parts, (*key, name)) for name, entry in spec.items()}
        return TensorDict(entries, () if -1 in spec.shape else spec.shape, spec.device)
    if spec.dtype is None:
        objects = np.empty(spec.shape, dtype=object)
        objects.fill(parts[key])
        return wrap_objects(objects)
    try:
        value = spec.encode(parts[key])
    except SpecError as error:
        raise Misfit(key, str(error)) from None
    if not fits(value.shape, spec.shape):
        raise Misfit(key, f"expected shape {tuple(spec._raw_shape)}, found {np.shape(parts[key])}")
    return value


def _space_mask(space: Space[Any], legal: Any) -> Any:
    """Our bool masks in the form that `space.sample` takes; `None` where it takes none."""
    if legal is None:
        return None
    match space:
        case spaces.Discrete():
            return np.asarray(legal, np.int8)
        case spaces.MultiDiscrete():
            flat = np.resize(legal, space.nvec.sum()).astype(np.int8)
            return _nested(iter(np.split(flat, space.nvec.cumsum()[:-1])), space.shape)
        case spaces.MultiBinary() if legal.shape[-1] == space.shape[-1]:
            return np.resize(legal, space.shape).astype(np.int8) * np.int8(2)
        case spaces.MultiBinary():
            pairs = np.resize(legal, (*space.shape, 2))
            return np.where(pairs[..., 0] == pairs[..., 1], 2, pairs[..., 1]).astype(np.int8)
        case spaces.Dict():
            return {key: _space_mask(part, legal.get(str(key))) for key, part in space.items()}
        case spaces.Tuple() | spaces.OneOf():
            return tuple(_space_mask(s, legal.get(str(i))) for i, s in enumerate(space.spaces))
        case spaces.Sequence():
            return None, _space_mask(space.feature_space, legal)
    return None


def _nested(items: Iterator[Any], shape: tuple[int, ...]) -> Any:
    return tuple(_nested(items, shape[1:]) for _ in range(shape[0])) if shape else next(items)


def _cast_mask(space: Space[Any], mask: Any) -> Any:
    """A mask of `_space_mask` as a value of the space that the raw env declares for its masks."""
    if isinstance(space, spaces.Dict):
        return {key: _cast_mask(part, mask[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_cast_mask, space.spaces, mask))
    return _flat(mask).astype(space.dtype).reshape(space.shape or -1)


def _flat(mask: Any) -> np.ndarray:
    if isinstance(mask, np.ndarray):
        return mask.ravel()
    parts = mask.values() if isinstance(mask, dict) else mask or ()
    return np.concatenate([np.zeros(0, np.int8), *map(_flat, parts)])
