"""A TorchRL env as one of ours."""

from collections.abc import Iterator, Mapping
from inspect import signature
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import data as rl_data
from torchrl import envs as rl

from marlspec.adapters.torchrl.specs import exported_data, imported
from marlspec.adapters.torchrl.states import is_empty, warn_of_missing_states
from marlspec.data.errors import Key, SpecError, show_key
from marlspec.data.overlay import merge, without
from marlspec.envs.base import EnvBase
from marlspec.envs.checkpoints import State, another_envs, snapshot
from marlspec.envs.flags import reset_mask
from marlspec.envs.schema import ROLES
from marlspec.specs.leaves.discrete import BinaryDiscreteTensorSpec
from marlspec.specs.leaves.interface import choices_ndim
from marlspec.specs.mapping import as_key


class TorchRLEnv(EnvBase):
    """What `from_torchrl` returns for an env.

    Attributes:
        unwrapped: The TorchRL env.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env.batch_size, env.device)
        self.unwrapped = env
        for role in ROLES:
            name = f"full_{role}_spec"
            setattr(self, name, imported(getattr(env, name)))
        ndim, actions = len(self.batch_size), self.full_action_spec
        groups = _group_map(env)
        # A transform may have renamed or joined the groups, and left the map as it was.
        if groups and all(
            name in actions and actions[name].shape[ndim:] == (len(ids),)
            for name, ids in groups.items()
        ):
            self.groups = groups
        self._shown_masks = self._declare_masks()
        """For each action whose mask is only in its spec, the key that shows it."""
        keys = self._schema.keys
        outputs = [key for key in keys["observation"] + keys["done"] if key not in keys["state"]]
        self._not_inputs = frozenset([("next",), ("_reset",), *outputs])
        self._own: TensorDictBase | None = None
        """The coming step's input as TorchRL gave it, which our transforms haven't changed."""

    def render(self) -> Any:
        render: Any = getattr(self.unwrapped, "render", super().render)
        # VMAS opens a window unless it is asked for an array.
        return render(mode="rgb_array") if "mode" in signature(render).parameters else render()

    def close(self) -> None:
        self.unwrapped.close(raise_if_closed=False)

    def load_state_dict(self, state: State) -> None:
        # The first release kept nothing of the TorchRL env.
        if isinstance(state, Mapping) and state.get("own") == {}:
            state = {**state, "own": self._own_state()}
            if not is_empty(state["own"]):
                warn_of_missing_states("from_torchrl(env)")
        super().load_state_dict(state)

    def _own_state(self) -> State:
        return {"transform": snapshot(self.unwrapped.state_dict())}

    def _load_own(self, state: State) -> None:
        try:
            self.unwrapped.load_state_dict(snapshot(state["transform"]))
        except (KeyError, RuntimeError) as error:
            raise another_envs(f"the TorchRL env refused its share: {error}") from error

    def _set_seed(self, seed: int) -> None:
        self.unwrapped.set_seed(seed)

    def _reset(self, tensordict: Any = None) -> TensorDictBase:
        now = None if tensordict is None else self._schema.form.split(tensordict)
        env, chosen = self.unwrapped, reset_mask(now, self.batch_size)
        if self._own is None and chosen is not None and not chosen.all():
            raise RuntimeError("can't reset part of a batch before all of it: call reset() first")
        given = None if tensordict is None else self._input(tensordict)
        if given is not None and chosen is not None:
            for key, mask in self._reset_entries(chosen).items():
                given.set(key, mask)
        options = {} if self.reset_options is None else {"options": self.reset_options}
        data = env.reset(given, **options).exclude(*env.reset_keys)
        own: TensorDictBase = without(data, self._schema.spent)
        self._own = own
        return self._with_masks(own)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._own is None:
            raise RuntimeError("no episode is running: call reset() before step()")
        schema = self._schema
        given, written = self._input(tensordict), tensordict.get("next", None)
        # TorchRL lets what is under "next" win over its results, so an earlier step's must go.
        if written is not None and not schema.is_a_result(schema.form.split(written)):
            given.set("next", exported_data(written))
        following: TensorDictBase = self.unwrapped.step(given).get("next")
        self._own = merge(without(given, schema.spent), without(following, schema.rewards))
        return self._with_masks(following)

    def _input(self, tensordict: TensorDictBase) -> TensorDictBase:
        """TorchRL's envs and transforms keep their state in their data, so they get it back."""
        inputs = without(tensordict, self._not_inputs)
        if self._own is not None:
            inputs = merge(self._own.copy(), inputs)
        given: TensorDictBase = exported_data(inputs)
        return given

    def _reset_entries(self, chosen: Tensor) -> dict[Any, Tensor]:
        """TorchRL wants a `"_reset"` beside each outermost done flag, and in its shape."""
        keys = list(map(as_key, self.unwrapped.reset_keys))
        entries = {}
        for key in [("_reset",)] if ("_reset",) in keys else keys:
            shape = self.full_done_spec[(*key[:-1], "done")].shape
            further = (1,) * (len(shape) - chosen.ndim)
            entries[key] = chosen.reshape(chosen.shape + further).expand(shape).clone()
        return entries

    def _declare_masks(self) -> dict[Key, Key]:
        """Adds an `"action_mask"` observation for each mask that is only in a dense spec."""
        shown, observations = {}, self.observation_spec.clone()
        for key, mask in self._hidden_masks():
            if "action" in key and mask is not None:
                at, leaf = key.index("action"), self.full_action_spec[key]
                shown[key] = (*key[:at], "action_mask", *key[at + 1 :])
                shape = (*leaf.shape[: leaf.ndim - choices_ndim(leaf)], mask.shape[-1])
                for end in range(1, len(key)):
                    if shown[key][:end] not in observations:
                        node = self.full_action_spec[key[:end]]
                        observations[shown[key][:end]] = node.select()
                observations[shown[key]] = BinaryDiscreteTensorSpec(
                    shape[-1], shape, leaf.device, torch.bool
                )
        self.observation_spec = observations
        return shown

    def _hidden_masks(self) -> Iterator[tuple[Key, Tensor | None]]:
        """The masks in TorchRL's action spec that no observation shows."""
        schema = self._schema
        shown = {schema.columns[i].key for i in schema.mask_of}
        masks = _masks_in(self.unwrapped.full_action_spec, ())
        return ((key, mask) for key, mask in masks if key not in shown)

    def _with_masks(self, result: TensorDictBase) -> TensorDictBase:
        if hidden := [key for key, _ in self._hidden_masks()]:
            raise SpecError(
                f"key {show_key(hidden[0])}: the env keeps a mask in its action spec, where "
                'no policy sees it: have it give an "action_mask" beside its "action"'
            )
        result = result.copy() if self._shown_masks else result
        for action, key in self._shown_masks.items():
            mask, spec = self.unwrapped.full_action_spec[action].mask, self.observation_spec[key]
            masks = spec.one() if mask is None else mask.expand(spec.shape).clone()
            merge(result, self.observation_spec.select(key).zero().set(key, masks))
        return result


def _masks_in(spec: Any, key: Key) -> Iterator[tuple[Key, Tensor | None]]:
    """Each key that has a mask, with that mask; or with `None`, if it lies in a lazy stack."""
    if isinstance(spec, rl_data.Stacked | rl_data.StackedComposite):
        for member in spec.unbind(spec.stack_dim):
            yield from ((inner, None) for inner, _ in _masks_in(member, key))
    elif isinstance(spec, rl_data.Composite):
        for name, entry in spec.items():
            yield from _masks_in(entry, (*key, name))
    elif getattr(spec, "mask", None) is not None:
        yield key, spec.mask


def _group_map(env: Any) -> Mapping[str, Any] | None:
    if isinstance(env, rl.TransformedEnv):
        return _group_map(env.base_env)
    if isinstance(env, rl.ParallelEnv):
        # A worker dies of being asked for an attribute that its env lacks, so one more is made.
        sample = env.create_env_fn[0](**env.create_env_kwargs[0])
        try:
            return _group_map(sample)
        finally:
            sample.close(raise_if_closed=False)
    # A `SerialEnv` reads its envs' attributes only once they run, and gives a list of them.
    if isinstance(env, rl.SerialEnv) and env.is_closed:
        env.start()
    found = getattr(env, "group_map", None)
    while isinstance(found, list):
        found = found[0]
    return found if isinstance(found, Mapping) else None
