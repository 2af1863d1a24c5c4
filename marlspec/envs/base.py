"""The base class of environments."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from tensordict import TensorDictBase

from marlspec.data.errors import show_some
from marlspec.data.overlay import merge, overlay
from marlspec.data.shapes import ShapeLike, as_shape
from marlspec.data.steps import Step
from marlspec.data.values import describe, is_node
from marlspec.envs import agents, checkpoints, stepping
from marlspec.envs.batches import Batches
from marlspec.envs.checkpoints import State
from marlspec.envs.devices import default_specs, device_of_leaves, generator_on
from marlspec.envs.episodes import MAX_STEPS, play_episodes
from marlspec.envs.findings import Finding
from marlspec.envs.flags import completed_flags
from marlspec.envs.loop import Loop, Plan, Policy
from marlspec.envs.sampling import Samplers, random_actions
from marlspec.envs.schema import ROLES, Schema, default_groups
from marlspec.envs.seeding import derived, nesting, read_seed
from marlspec.envs.stepping import built_in
from marlspec.specs.base import Device, TensorSpec, as_device
from marlspec.specs.cache import Cached
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.composite_stack import LazyStackedCompositeSpec
from marlspec.specs.interface import as_stack, fitted, is_composite, merged, take
from marlspec.specs.mapping import NestedKey, SpecMapping, short_key


def _full_spec(role: str, doc: str) -> Any:
    """A property for one of an env's five composites."""

    def get(env: "EnvBase") -> Any:
        return env._specs[role]

    def put(env: "EnvBase", spec: Any) -> None:
        if not isinstance(spec, SpecMapping | Mapping):
            raise TypeError(f"expected a composite as the {role} spec, found {describe(spec)}")
        spec = fitted(env._specs, spec, ()).clone()
        env._specs.set(role, completed_flags(spec) if role == "done" else spec)
        env._follow_leaves()

    return property(get, put, doc=doc)


def _short_spec(role: str) -> Any:
    """A property that takes and gives a bare leaf where the composite holds nothing else."""

    def get(env: "EnvBase") -> Any:
        spec = env._specs[role]
        entries = spec.values() if isinstance(spec, CompositeSpec) else []
        return entries[0] if len(entries) == 1 and not is_composite(entries[0]) else spec

    def put(env: "EnvBase", spec: Any) -> None:
        is_leaf = isinstance(spec, TensorSpec) and not is_composite(spec)
        setattr(env, f"full_{role}_spec", {role: spec} if is_leaf else spec)

    doc = f"`full_{role}_spec`, or its only entry if that is a leaf. A leaf is set as `{role!r}`."
    return property(get, put, doc=doc)


class EnvBase(ABC):
    """An environment that takes and gives tensordicts.

    A subclass calls this constructor, sets its specs, and defines `_reset`, `_step` and
    `_set_seed`. Without other specs it has one float reward and the three done flags at the root.
    Its own `step`, `reset`, `_step` or `_reset` runs in every rollout, also under a transform or
    in a vector.

    Attributes:
        batch_size: The dims that lead every spec and all data.
        device: Where the data lies. With `None` it lies where the specs' leaves do, and
            `generator` and the default reward and flags go where the action specs are. An adapted
            env is on torch's default device.
        reset_options: The `options` of the latest `reset`, for `_reset` to read.
        kinds: The ids of each named kind's agents, as `by_agent` has them; `None` if the kinds
            have no names. Every agent is of one kind, a kind lies in one group, and its agents
            have equal specs.

    >>> from marlspec import DiscreteTensorSpec
    >>> class Countdown(EnvBase):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.observation_spec = {"left": DiscreteTensorSpec(4)}
    ...         self.action_spec = DiscreteTensorSpec(2)
    ...     def _reset(self, tensordict=None):
    ...         return {"left": 3}
    ...     def _step(self, tensordict):
    ...         left = tensordict["left"] - 1
    ...         return {"left": left, "reward": torch.ones(1), "done": (left == 0).reshape(1)}
    ...     def _set_seed(self, seed):
    ...         pass
    >>> Countdown().rollout(10)["next", "left"]
    tensor([2, 1, 0])
    """

    observation_spec = _full_spec("observation", "What `reset` and `step` show, as a composite.")
    state_spec = _full_spec("state", "Inputs of `step` other than actions, as a composite.")
    full_observation_spec, full_state_spec = observation_spec, state_spec
    full_action_spec = _full_spec("action", "The actions, as a composite.")
    full_reward_spec = _full_spec("reward", "The rewards, as a composite.")
    full_done_spec = _full_spec("done", "The done flags, as a composite. Missing ones are added.")
    action_spec = _short_spec("action")
    reward_spec = _short_spec("reward")
    done_spec = _short_spec("done")

    kinds: dict[str, list[Hashable]] | None = None

    _is_inside = False
    _findings: list[Finding] | None = None
    _latest_data: Step | None = None
    """What the latest `reset` returned, or the latest `step` put under `"next"`."""
    _one_thread: AbstractContextManager[None] = nullcontext()
    """The innermost env's is held by whatever moves it or reads its state."""
    _batch_ahead: object = None
    """In the innermost env, stands for a prefetched batch until that is discarded."""

    def __init__(self, batch_size: ShapeLike = (), device: Device | None = None) -> None:
        self.batch_size = as_shape(batch_size)
        self.device = None if device is None else as_device(device)
        self.reset_options: dict[str, Any] | None = None
        self._home = self.device or torch.get_default_device()
        """Where the generators and the default specs are."""
        self._generator, self._inner_generator = generator_on(self._home), generator_on(self._home)
        self._seed_generators(int(torch.randint(2**62, (), device="cpu")))
        self._groups: dict[str, list[Hashable]] | None = None
        self._samplers: Samplers = {}
        self._cached_schema: Cached[Schema] = Cached()
        self._last_schema: Schema | None = None
        self._kinds_in_schema: object = None
        specs: dict[str, Any] = {role: {} for role in ROLES}
        specs |= default_specs(self.batch_size, self._home)
        self._specs = CompositeSpec(specs, shape=self.batch_size, device=self.device)
        self._defaults = {role: self._specs[role] for role in ("reward", "done")}

    # What a subclass defines

    @abstractmethod
    def _reset(self, tensordict: Any = None) -> Any:
        """Starts an episode and returns its first observations.

        If `tensordict` has a `"_reset"` entry, only those envs of the batch start again. The other
        rows of the result are then taken from `tensordict`, where it has them.
        """

    @abstractmethod
    def _step(self, tensordict: Any) -> Any:
        """Takes the actions in `tensordict`, and returns observations, rewards and done flags.

        Missing flags are derived from the others, at the root and in groups: `done` alone counts
        as terminated, and no flag at all as not done. `done` is set wherever one of the other two
        is, whatever the env gives for it.

        The result is copied, so the env may change its tensors in place later.
        """

    @abstractmethod
    def _set_seed(self, seed: int) -> None:
        """Seeds the env's own randomness."""

    def render(self) -> Any:
        """Draws the env, if it can be drawn."""
        raise NotImplementedError(f"{type(self).__name__} doesn't render")

    def close(self) -> None:  # noqa: B027
        """Frees what the env holds. It may be called more than once."""

    # Specs

    @property
    def specs(self) -> CompositeSpec:
        """A locked copy of all specs, under `input_spec` and `output_spec`."""
        sides = {
            "input_spec": ("action", "state"),
            "output_spec": ("observation", "reward", "done"),
        }
        entries = {
            side: {f"full_{role}_spec": self._specs[role].clone() for role in roles}
            for side, roles in sides.items()
        }
        return CompositeSpec(entries, shape=self.batch_size, device=self.device).lock_(recurse=True)

    @property
    def action_keys(self) -> list[NestedKey]:
        """The key of each action, exclusive ones too."""
        return [short_key(key) for key in self._schema.keys["action"]]

    @property
    def reward_keys(self) -> list[NestedKey]:
        """The key of each reward."""
        return [short_key(key) for key in self._schema.keys["reward"]]

    @property
    def done_keys(self) -> list[NestedKey]:
        """The key of each done flag."""
        return [short_key(key) for key in self._schema.keys["done"]]

    @property
    def groups(self) -> dict[str, list[Hashable]]:
        """The ids of each group's agents.

        Unless it is set, the groups are the root entries that hold an action and have one more
        batch dim than the env, and the ids are positions.
        """
        return default_groups(self._specs["action"]) if self._groups is None else self._groups

    @groups.setter
    def groups(self, groups: Mapping[str, Sequence[Hashable]]) -> None:
        self._groups = {name: list(ids) for name, ids in groups.items()}
        self._cached_schema = Cached()

    @property
    def occupants(self) -> dict[str, list[Any]]:
        """For each group, who is in each place now. An env with slots has `None` in free ones."""
        return {name: list(ids) for name, ids in self.groups.items()}

    def agent_spec(self, group: str = "agents") -> LazyStackedCompositeSpec:
        """An unbatched lazy stack of each agent's observation, action, reward and flags."""
        if group not in self.groups:
            known = show_some(list(self.groups), 20) or "none"
            raise KeyError(f"no group {group!r}; the groups are: {known}")
        spec = merged(self._only(role, group) for role in ROLES if role != "state")[group]
        for _ in self.batch_size:
            spec = take(spec, 0, 0)
        stack: LazyStackedCompositeSpec = as_stack(spec, 0)
        return stack

    def by_agent(self, data: TensorDictBase) -> dict[Hashable, TensorDictBase]:
        """Each agent's part of a step, of a rollout or of their `"next"`, by id.

        The parts are views, so a write in place reaches `data`. So does setting an entry, for a
        lazy group; the parts of a dense one are locked against that.

        If groups share an id, all are named `"{group}_{id}"`, as `to_pettingzoo` names them.

        >>> from marlspec import from_pettingzoo
        >>> env = from_pettingzoo("mpe2.simple_speaker_listener_v4")
        >>> env.by_agent(env.rollout(5))["listener_0"]["observation"].shape
        torch.Size([5, 11])
        """
        return agents.by_agent(self.groups, data)

    def fake_tensordict(self) -> TensorDictBase:
        """Zeros with the keys, shapes and dtypes of one step, `"next"` included."""
        spec = self._specs
        root = merged(spec[role] for role in ROLES if role != "reward").zero()
        following = merged(spec[role] for role in ("observation", "reward", "done")).zero()
        return root.set("next", following)  # type: ignore[no-any-return]

    # Running

    @property
    def generator(self) -> torch.Generator:
        """The source of random actions and random primers.

        Inside `_reset`, `_step` and `_set_seed` it gives a separate generator, so that an env's own
        draws don't depend on where its actions come from. If you assign a generator, that one is
        used in both places.
        """
        return self._inner_generator if self._is_inside else self._generator

    @generator.setter
    def generator(self, generator: torch.Generator) -> None:
        self._generator = self._inner_generator = generator

    def set_seed(self, seed: int) -> None:
        """Seeds the env and `generator`, so that what follows can be repeated.

        A random rollout then doesn't depend on torch's global generator. `generator` gets a hash
        of the seed, so it doesn't repeat the draws of another generator with the same seed.

        Raises:
            ValueError: The seed doesn't fit 64 bits.
        """
        seed = read_seed(seed)
        with self._innermost()._one_thread, nesting(self._generator) as depth:
            self._discard_batch()
            self._seed_generators(seed, depth)
            self._inside(self._set_seed, seed)

    @built_in
    def reset(
        self,
        tensordict: TensorDictBase | None = None,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
    ) -> TensorDictBase:
        """Starts an episode and returns its first observations and flags.

        Args:
            tensordict: Passed to `_reset`; its other entries are kept in the result. With a bool
                `"_reset"` entry only those envs of the batch start again, and the rest keep
                their values.
            seed: Given to `set_seed` first.
            options: For the env, as `reset_options`.
        """
        with self._innermost()._one_thread:
            if seed is not None:
                self.set_seed(seed)
            given = None if tensordict is None else self._schema.form.split(tensordict)
            return stepping.plain_start(self, given, options).tensordict()

    @built_in
    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Takes the actions in `tensordict`, and writes what follows under `"next"`.

        With a bool `"_step"` entry only those envs of a vector move. The others, which may have
        finished, keep their data and earn nothing, whatever their actions. The entry holds for one
        step: `step_mdp` drops it.

        Returns:
            `tensordict` itself. What a policy wrote under `"next"` stays, unless the env gives it.
        """
        if not is_node(tensordict):
            raise TypeError(f"expected a tensordict with the actions, found {describe(tensordict)}")
        form = self._schema.form
        with self._innermost()._one_thread:
            if stepping.is_built_in(self, "_step"):
                now = form.split(tensordict, self._names_read())
                after = stepping.plain_advance(self, now)
            else:
                result = stepping.result_of(self, "_step", tensordict)
                written = form.split(tensordict.select("next", strict=False))
                after = stepping.with_written(self, written, result)
        return tensordict.set("next", after.tensordict())

    @built_in
    def step_mdp(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The input of the following step: `"next"` moved to the root, less actions and rewards.

        Entries that no spec has, such as a policy's own, are kept.
        """
        following = tensordict.get("next", None)
        if following is None:
            raise KeyError("expected a tensordict with the key 'next': call step first")
        schema = self._schema
        now: TensorDictBase = overlay(tensordict, following, schema.spent, schema.rewards)
        return now

    @built_in
    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Writes random actions that obey the `"action_mask"` entries of `tensordict`.

        A mask is a bool observation beside an `"action"`, nested like it. One with nothing legal
        is ignored.

        Returns:
            `tensordict`. Without one, a new one with just actions, which obey the latest masks.
        """
        schema, masks = self._schema, self._latest_data
        if tensordict is not None and schema.mask_of:
            masks = schema.form.split(tensordict, names=schema.names_of(schema.mask_of.values()))
        actions = random_actions(schema, masks, self._samplers, self.generator).tensordict()
        return actions if tensordict is None else merge(tensordict, actions)

    def rand_step(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """`rand_action`, then `step`. Without a tensordict it goes on from the latest step."""
        actions = self.rand_action(tensordict)
        if tensordict is not None or self._latest_data is None:
            return self.step(actions)
        given = merge(stepping.current(self).tensordict(), actions.copy())
        return actions.set("next", self.step(given).get("next"))

    def rollout(
        self,
        max_steps: int,
        policy: Policy | None = None,
        *,
        break_when_any_done: bool = True,
        return_contiguous: bool = True,
        auto_reset: bool = True,
        tensordict: TensorDictBase | None = None,
        options: dict[str, Any] | None = None,
    ) -> TensorDictBase:
        """Runs up to `max_steps` steps, and stacks them along a last batch dim named `"time"`.

        Args:
            max_steps: The most steps to take.
            policy: From a tensordict to one with actions, the same or a new one. All that it writes
                is kept, with gradients. What it writes under `"next"` is in its next input, and
                zero after a restart unless a spec says otherwise. By default `rand_action`.
            break_when_any_done: Whether to stop when an episode ends. If not, finished envs start
                again, and `"next"` keeps their final observations.
            return_contiguous: Whether the steps become one tensordict. If not, the result is a
                lazy stack of steps, which a policy whose keys or shapes vary needs. An env with
                dynamic specs needs it too; `batches` and `episodes` give such an env's steps as one
                tensordict.
            auto_reset: Whether to reset first. If not, `tensordict` is where to go on from.
            tensordict: The input of the first reset, or of the first step. If it is a whole step,
                such as the last of another rollout, the rollout goes on from its `"next"`.
            options: Given to every `reset` of this rollout.

        Returns:
            The steps, with batch size `(*env.batch_size, time)`.
        """
        if return_contiguous and self._schema.is_dynamic:
            raise RuntimeError(
                "The environment specs are dynamic. Call rollout with return_contiguous=False. "
                "Or call batches or episodes, which give each dynamic leaf as a Ragged."
            )
        loop = Loop(
            self, policy, Plan(max_steps, not break_when_any_done, return_contiguous, options)
        )
        with self._innermost()._one_thread:
            first = loop.start(tensordict) if auto_reset else loop.resume(tensordict)
            recording, _ = loop.run(first)
        return recording.finish()

    def batches(
        self,
        steps: int,
        policy: Policy | None = None,
        *,
        return_contiguous: bool = True,
        options: dict[str, Any] | None = None,
        in_workers: bool = False,
        prefetch: bool = False,
    ) -> Iterator[TensorDictBase]:
        """Consecutive rollouts of `steps` steps each, without end.

        `policy`, `return_contiguous` and `options` are as for `rollout`. A leaf with a dynamic dim
        is a `Ragged`. The env is reset when the first batch is asked for, and finished envs
        restart. Joined, the batches equal one `rollout(..., break_when_any_done=False)`, but no
        gradient passes between them. If the env, or one inside it, is reset or stepped between two
        batches while an episode runs, the next batch is a `RuntimeError`. So evaluate in another
        env.

        With `in_workers`, each worker of a `ParallelEnv` or a `RayEnv` collects a whole batch from
        its own envs, with its own copy of the policy and of the transforms around the vector. Any
        other env then collects in this process. Either way the data has no gradients.

        - Before each batch the workers get the policy and the transforms as they are then, with
          the globals and class attributes of your own modules, and tensordict's interaction type.
          Where they refer to the env or its transforms, they find the worker's.
        - Each random generator that they hold, the global ones and the worker's `generator` are
          seeded from this env's `generator` for each worker and batch. So a run repeats for the
          same seed and number of workers.
        - Each batch starts from this env's running statistics, and adds the workers' to them. A
          worker's change to a parameter, a buffer or another transform's `state_dict` is an error.
          Its changes to other attributes and to globals don't come back.
        - The running episodes stay in the workers, so call `reset` before you `step` by hand.

        With `prefetch`, the next batch starts just before you get the current one, with the policy
        and the statistics as they are then. So the data is one update behind, and has no gradients.
        With `in_workers` the workers collect while you learn; otherwise the same data is collected
        early. `state_dict` and `call` wait for that batch, and keep it. `set_seed`, `reset`,
        `step`, `load_state_dict` and a new `batches` discard it, and the next batch then starts
        with a reset; after `reset` or `step` it first raises, as without `prefetch`. `close`
        doesn't wait.

        After an error you may ask for another batch. If any env had moved, it starts with a reset.

        Raises:
            TypeError: With `in_workers`, if the policy or a transform can't be pickled or is on
                a GPU, or if an env's class has its own `step` or `reset`. No env has moved then.

        >>> from marlspec import from_pettingzoo
        >>> batches = from_pettingzoo("mpe2.simple_v3", max_cycles=3).batches(2)
        >>> [next(batches)["next", "done"].flatten().tolist() for _ in range(2)]
        [[False, False], [True, False]]
        """
        loop = Loop(self, policy, Plan(steps, True, return_contiguous, options))
        with self._innermost()._one_thread:
            batches = self._innermost()._make_batches(self, loop, in_workers, prefetch)
            self._discard_batch()
        return batches

    def episodes(
        self,
        n: int,
        policy: Policy | None = None,
        *,
        max_steps: int = MAX_STEPS,
        options: dict[str, Any] | None = None,
    ) -> TensorDictBase:
        """Exactly `n` whole episodes, with batch size `(n, time)`, from an env of any batch size.

        Which are taken doesn't depend on their lengths: in a batch of `k` envs, episode `i` is the
        next one of env `i % k`. An env that has played its share goes on until all have.

        Args:
            n: The number of episodes.
            policy: As for `rollout`.
            max_steps: Where an episode is truncated; at the default, with a warning.
            options: Given to every `reset`.

        Returns:
            The episodes, as long as the longest. The root's `"filled"` is false in the padding,
            where all else is zero, an empty list, or `None` for non-tensor data.

        >>> from marlspec import from_pettingzoo
        >>> games = from_pettingzoo("classic/tictactoe-v3").episodes(4)
        >>> games["next", "done"].sum((1, 2)).tolist(), games.names
        ([1, 1, 1, 1], [None, 'time'])
        """
        with self._innermost()._one_thread:
            return play_episodes(self, n, policy, max_steps, options)

    # Checkpoints

    def state_dict(self) -> State:
        """Generators, seed streams and transforms' statistics, in a form that `torch.save` takes.

        A new env that loads it gives the same data as this one, starting at the next `reset()` of
        each. For that, this env must have been seeded, and have no other source of randomness. The
        running episode isn't kept. After a failure has closed a vector, it is the state after the
        last whole batch.

        To keep more, such as a curriculum's level, override this and `load_state_dict`, and add
        entries to the dict that `super()` gives.

        >>> from marlspec import from_pettingzoo
        >>> env, twin = (from_pettingzoo("mpe2.simple_v3") for _ in range(2))
        >>> env.set_seed(0)
        >>> twin.load_state_dict(env.state_dict())
        >>> (env.rollout(3) == twin.rollout(3)).all()
        True
        """
        with self._innermost()._one_thread:
            self._innermost()._wait_for_batch()
            return checkpoints.state_of(self)

    def load_state_dict(self, state: State) -> None:
        """Takes what `state_dict` gave. Call `reset`, or start a rollout, afterwards.

        Raises:
            SpecError: The state is that of an env with other specs or transforms. Nothing changes.
        """
        with self._innermost()._one_thread:
            self._innermost()._wait_for_batch()
            checkpoints.load(self, state)
            self._discard_batch()

    def __repr__(self) -> str:
        if "_specs" not in vars(self):
            return super().__repr__()
        groups = {name: len(ids) for name, ids in self.groups.items()}
        return f"{type(self).__name__}(batch_size={tuple(self.batch_size)}, groups={groups})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Shared steps, and hooks for the envs of this package

    @property
    def _schema(self) -> Schema:
        if self.kinds is not self._kinds_in_schema:
            self._cached_schema, self._kinds_in_schema = Cached(), self.kinds
        return self._cached_schema.get(self._make_schema)

    def _make_schema(self) -> Schema:
        """The same object for as long as this env's own specs, groups and kinds stay."""
        groups, last = self.groups, self._last_schema
        names = agents.kind_names(self.kinds, groups)
        if last is None or (last.specs, last.groups, last.names) != (self._specs, groups, names):
            self._follow_leaves()
            self._last_schema = last = Schema(self._specs, groups, names)
        return last

    def _follow_leaves(self) -> None:
        """Without a `device`, takes the generators and the default specs to the leaves' device."""
        device = self.device or device_of_leaves(self._specs) or self._home
        if device == self._home:
            return
        before, after = (default_specs(self.batch_size, d) for d in (self._home, device))
        self._home = device
        for role, spec in self._defaults.items():
            if self._specs[role] is spec and spec == before[role]:
                self._defaults[role] = after[role]
                self._specs.set(role, after[role])
        if self._generator is not self._inner_generator:  # Else it was assigned.
            self._generator = generator_on(device, self._generator.initial_seed())
            self._inner_generator = generator_on(device, self._inner_generator.initial_seed())

    def _only(self, role: str, name: str) -> CompositeSpec:
        spec = self._specs[role]
        return CompositeSpec({name: spec[name]} if name in spec else {}, shape=spec.shape)

    def _whole_input(self, now: Step) -> Step:
        """An input with what it lacks of the latest result, if the env depends on that."""
        return now

    def _make_batches(
        self, env: "EnvBase", loop: Loop, in_workers: bool, prefetch: bool
    ) -> Batches:
        """The batches of `env`, whose innermost env this is. Without workers they are made here."""
        return Batches(env, loop, prefetch, keeps_gradients=not (in_workers or prefetch))

    def _wait_for_batch(self) -> None:  # noqa: B027
        """Returns when no batch is running in workers. Its failure is left to its iterator."""

    def _discard_batch(self) -> None:
        """Ends a prefetched batch, which then isn't handed over."""
        base = self._innermost()
        base._wait_for_batch()
        base._batch_ahead = None

    def _take_specs(self, specs: CompositeSpec) -> None:
        """Puts these in place of all five specs."""
        self._specs, self._cached_schema = specs, Cached()

    def _innermost(self) -> "EnvBase":
        """The env under all transforms."""
        return self

    def _names_read(self) -> Collection[str] | None:
        """The entries of the root and of its groups that `_on_step` reads; `None` for all."""
        return None

    def _agent_at(self, group: str, position: int, env: tuple[int, ...]) -> Any:
        """The id to call the agent at `position` by, in env `env` of the batch."""
        agent = self._occupants_of(env)[group][position]
        return self.groups[group][position] if agent is None else agent

    def _occupants_of(self, env: tuple[int, ...]) -> Any:
        return self.occupants

    def _own_state(self) -> State:
        """What this class adds to `state_dict`. A wrapper adds its inner env's `state_dict()`."""
        return {}

    def _load_own(self, state: State) -> None:  # noqa: B027
        """Takes what `_own_state` gave. If it raises, it is called again with the earlier state."""

    def _seed_generators(self, seed: int, depth: int = 0) -> None:
        # The batch size sets a vector's random actions apart from those of its env 0.
        self._inner_generator.manual_seed(derived(seed, "own"))
        self._generator.manual_seed(derived(seed, "actions", depth, *self.batch_size))

    def _inside(self, method: Callable[[Any], Any], argument: Any) -> Any:
        """Calls one of a subclass's three methods, with `generator` as the env's own stream."""
        before, self._is_inside = self._is_inside, True
        try:
            return method(argument)
        finally:
            self._is_inside = before

    def _report_to(self, findings: list[Finding] | None) -> None:
        """Makes the env list the faults that only it can see, until it is given `None`."""
        self._findings = findings

    def _first_picture(self) -> tuple[Any, float | None]:
        """What `render` gives, for which a vector draws only its first env; and the frame rate."""
        metadata = getattr(getattr(self, "unwrapped", self), "metadata", None) or {}
        return self.render(), metadata.get("render_fps")

    def _cut_graph(self) -> None:
        """Detaches what the env keeps, so that no later `backward` reaches into a freed graph."""
        if self._latest_data is not None:
            self._latest_data = self._latest_data.detached()

    def _pin_specs(self) -> None:  # noqa: B027
        """Says that a wrapper has copied the specs, so they must stay as they are."""


class StepEnv(EnvBase):
    """An env of this package. It is written on steps, and has its tensordict methods from here."""

    @abstractmethod
    def _on_reset(self, now: Step | None) -> Step:
        """`_reset`. In a partial one, the result has a row for every env."""

    @abstractmethod
    def _on_step(self, now: Step) -> Step:
        """`_step`."""

    @built_in
    def _reset(self, tensordict: Any = None) -> TensorDictBase:
        given = None if tensordict is None else self._schema.form.split(tensordict)
        return self._on_reset(given).tensordict()

    @built_in
    def _step(self, tensordict: Any) -> TensorDictBase:
        return self._on_step(self._schema.form.split(tensordict)).tensordict()

    def _steps_its_own_way(self) -> bool:
        """Whether a subclass has a method of its own, and so answers for its own specs."""
        names = "reset", "step", "_reset", "_step"
        return not all(stepping.is_built_in(self, name) for name in names)


def overrides(instance: object, base: type, *names: str) -> bool:
    """Whether a subclass, or the instance itself, has a method of its own for any of these."""
    own = (getattr(getattr(instance, name), "__func__", None) for name in names)
    return any(method is not getattr(base, name) for method, name in zip(own, names))
