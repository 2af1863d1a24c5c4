"""Batches from workers. With `in_workers`, each runs the one loop on its own envs."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from marlspec.data.buffer import Buffer
from marlspec.data.errors import Key, Place, SpecError
from marlspec.data.over_time import Stacker
from marlspec.data.recording import Recording, stacked_steps
from marlspec.data.step_form import StepForm
from marlspec.data.steps import NEXT, Columns, Step
from marlspec.data.teams import members_of
from marlspec.data.values import MISSING, whole_shape
from marlspec.envs.base import EnvBase
from marlspec.envs.batches import Batches
from marlspec.envs.checkpoints import snapshot
from marlspec.envs.loop import MOVED, Loop, Plan, Policy, StepPolicy, Transition
from marlspec.envs.schema import Schema
from marlspec.envs.seeding import derived
from marlspec.specs.base import TensorSpec
from marlspec.transforms import copies
from marlspec.transforms.base import StepTransform
from marlspec.transforms.env import TransformedEnv
from marlspec.transforms.statistics import Moments, Statistics, WithStatistics
from marlspec.vector.base import STARTUP_ALLOWANCE, VectorEnv
from marlspec.vector.pickling import RandomSource, Unpickled, dumps, pickled, unpickled
from marlspec.vector.serialization import SentStep, packed_states
from marlspec.vector.shard import Shard

if TYPE_CHECKING:
    from marlspec.vector.remote import RemoteEnv

HEARTBEAT = 0.25
"""After so many seconds of a batch, a worker says at the end of a step that it is going on."""

_UNLIKE_WORKERS = (
    "expected the same entry from each worker, found others: "
    "have the policy write it in one shape and dtype in every step"
)

_LOST = "a worker has changed {}, which can't come back: {}, or collect without in_workers"

_Attributes = dict[tuple[int, str], bytes]
"""Pickled attributes of transforms, by the transform's number and the attribute's name."""


class Setup(NamedTuple):
    """What the workers get before the first batch: so many `wrappers`, as pickled `layers`."""

    wrappers: int
    layers: bytes
    plan: Plan


class _Request(NamedTuple):
    """What the workers get for each batch.

    Attributes:
        changes: What the caller has changed in the transforms.
        moments: Those of each distinct `Statistics`.
    """

    policy: Policy | None
    interaction: InteractionType | None
    changes: _Attributes
    moments: list[dict[Key, Moments]]


class WorkerBatch(NamedTuple):
    """What a worker gives for one batch.

    Attributes:
        tallies: What each `Statistics` has counted.
        states: Those of its envs, packed.
        all_finished: Whether the last step ended all its episodes.
    """

    steps: list[SentStep]
    tallies: list[dict[Key, Moments]]
    states: bytes
    all_finished: bool


class _KnownObjects:
    """The objects of an env and its transforms, which both ends list in the same order."""

    def __init__(self, env: EnvBase) -> None:
        envs = [env]
        while isinstance(envs[0], TransformedEnv):
            envs.insert(0, envs[0].base_env)
        outermost = [each.transform for each in envs if isinstance(each, TransformedEnv)]
        self.transforms = [each for own in outermost for each in copies.each_transform(own)]
        stats = [each.stats for each in self.transforms if isinstance(each, WithStatistics)]
        self.stats: list[Statistics] = list({id(each): each for each in stats}.values())
        self.users_transforms = [x for x in self.transforms if not isinstance(x, StepTransform)]
        self.all = [*envs, envs[0].generator, *self.transforms, *self.stats]

    def attributes(self) -> _Attributes:
        """Those of the transforms, and their classes. Specs are left out, as they hold caches."""
        found = {}
        for i, transform in enumerate(self.transforms):
            what = f"the transform {type(transform).__name__}"
            for name, value in (vars(transform) | {"__class__": type(transform)}).items():
                if not isinstance(value, TensorSpec | Schema):
                    found[i, name] = pickled(value, self.all, what, without_schemas=True)
        return found


# The caller's end


class BatchesOfSteps(Batches):
    """The policy runs here, and each step is an exchange. A lost batch leaves no trace."""

    def __init__(self, env: EnvBase, vector: "RemoteEnv", loop: Loop, prefetch: bool) -> None:
        super().__init__(env, loop, prefetch, keeps_gradients=not prefetch)
        self._vector = vector

    def _start(self) -> None:
        known, generator = _KnownObjects(self._env), self._env.generator
        position, has_moved = generator.get_state(), self._vector._has_moved
        moments = [dict(stats.moments) for stats in known.stats]
        states = [snapshot(transform.state_dict()) for transform in known.users_transforms]
        try:
            super()._start()
            self._vector._keep_states()
        except BaseException:
            self._outcome, self._vector._has_moved = None, has_moved
            generator.set_state(position)
            for stats, own in zip(known.stats, moments):
                stats.moments.update(own)
            for transform, state in zip(known.users_transforms, states):
                transform.load_state_dict(state)
            raise


class BatchesInWorkers(Batches):
    """Each worker collects a whole batch. What can't be sent is refused at once."""

    def __init__(self, env: EnvBase, vector: "RemoteEnv", loop: Loop, prefetch: bool) -> None:
        super().__init__(env, loop, prefetch, keeps_gradients=False)
        if vector._home.type != "cpu":
            found = vector._home
            raise TypeError(f"expected envs on the CPU for in_workers, found them on {found}")
        self._vector, self._envs, self._known = vector, copies.nested_envs(env), _KnownObjects(env)
        self._episodes: object = None
        """Stands for the episodes that the next batch goes on with, if there are any."""
        self._all_finished = False
        self._sent: _Attributes = {}
        self._pickled_layers()
        self._pickled_request({})

    def _forget_episodes(self) -> None:
        self._episodes = None

    def _start(self) -> None:
        vector = self._vector
        vector._require_open()
        if self._episodes is not None and vector._collecting is not self._episodes:
            self._forget_episodes()
            if not self._all_finished:
                raise RuntimeError(MOVED)
        self._prepare()
        generator = self._env.generator
        position = generator.get_state()
        seeds = torch.randint(2**62, (len(vector._spans),), generator=generator, device="cpu")
        undo = partial(generator.set_state, position)
        try:
            requests = [dumps(("collect", (seed,), [])) for seed in seeds.tolist()]
            vector._request(requests, vector._timeout)
        except BaseException:
            undo()
            raise
        vector._finish_batch = partial(self._finish, undo)

    def _prepare(self) -> None:
        """Has each worker read the policy; for new episodes, also wrap its envs. No env moves."""
        vector, known = self._vector, _KnownObjects(self._env)
        if self._episodes is not None and list(map(id, known.all)) != list(
            map(id, self._known.all)
        ):
            self._forget_episodes()
            raise RuntimeError(
                "a transform, its stats or the env's generator has been changed for another "
                "between two batches: call batches again to start anew"
            )
        self._known, attributes = known, known.attributes()
        if self._episodes is None:
            setup = Setup(len(self._envs) - 1, self._pickled_layers(), self._loop.plan)
            request, vector._collecting = self._pickled_request({}), None
        else:
            changes = {at: own for at, own in attributes.items() if own != self._sent.get(at)}
            setup, request = None, self._pickled_request(changes)
        timeout = vector._timeout and vector._timeout + STARTUP_ALLOWANCE
        refusals = vector._ask_each("prepare", [(setup,)] * len(vector._spans), timeout, request)
        for refusal in filter(None, refusals):
            raise TypeError(
                f"a worker can't make its copy of the policy and the transforms: {refusal}; "
                "see that it can import them, or collect without in_workers"
            )
        # The running episodes are the workers' from now on, so a step here takes a reset.
        self._sent, vector._running = attributes, False
        vector._collecting = self._episodes = object()
        for env in self._envs:
            env._latest_data = None

    def _finish(self, undo: Callable[[], object]) -> None:
        try:
            self._outcome = self._received()
        except BaseException as error:
            undo()
            self._forget_episodes()
            if not isinstance(error, Exception):
                raise
            self._outcome = error

    def _received(self) -> TensorDictBase:
        vector, plan, form = self._vector, self._loop.plan, self._env._schema.form
        batches = vector._results(vector._timeout and vector._timeout + HEARTBEAT)
        for batch in batches:
            if isinstance(batch, SpecError):
                raise batch
        if plan.contiguous:
            form = form.with_batch_size((*form.batch_size, plan.steps))
        steps = [joined(own, form) for own in zip(*(batch.steps for batch in batches))]
        for batch in batches:
            for stats, tally in zip(self._known.stats, batch.tallies):
                stats.add_tally(tally)
        vector._states, vector._has_moved = [batch.states for batch in batches], False
        self._all_finished = all(batch.all_finished for batch in batches)
        return stacked_steps(steps, plan.contiguous)

    def _pickled_request(self, changes: _Attributes) -> bytes:
        policy, known = self._loop.policy, self._known
        what = f"the policy {getattr(policy, '__name__', type(policy).__name__)}"
        if isinstance(policy, StepPolicy):
            # It may have been made for another env of these agents, which needn't travel.
            policy = policy._for_env(self._env)
        moments = [stats.moments for stats in known.stats]
        return pickled(_Request(policy, interaction_type(), changes, moments), known.all, what)

    def _pickled_layers(self) -> bytes:
        vector, layers = self._vector, copies.layers_of(self._envs[1:])
        known = [*self._envs, vector.generator]
        try:
            return pickled((vector._specs, layers), known, "a transform", without_schemas=True)
        except TypeError:
            self._known.attributes()  # Its error names the transform.
            raise


def joined(parts: Sequence[SentStep], form: StepForm, under: Key = ()) -> Step:
    """The steps of all workers as one of the whole vector."""
    columns: Columns = {}
    for address in dict.fromkeys(address for part in parts for address in part.columns):
        own: list[Any] = [part.column(address) for part in parts]
        at = Place((*under, *address[0]))
        if any(column is None for column in own):
            raise at.error(0, _UNLIKE_WORKERS)
        if all(isinstance(column, Tensor) for column in own):
            columns[address] = _joined_tensors(own, 1, at)
        else:
            columns[address] = [_joined_entries(each, at) for each in zip(*map(members_of, own))]
    if all(part.next is None for part in parts):
        return Step(columns, form)
    following = [part.next or SentStep({}, None) for part in parts]
    return Step(columns, form, joined(following, form, NEXT))


def _joined_tensors(tensors: Sequence[Tensor], env_dim: int, at: Place) -> Tensor:
    """`torch.cat`, which alone would promote a dtype."""
    if len({(x.dtype, x.ndim, tuple(whole_shape(x)[env_dim + 1 :])) for x in tensors}) > 1:
        raise at.error(0, _UNLIKE_WORKERS)
    return torch.cat(list(tensors), env_dim)


def _joined_entries(entries: Sequence[Any], at: Place) -> Any:
    """What each worker has for one agent in a column of objects."""
    if all(entry is MISSING for entry in entries):
        return MISSING
    if any(entry is MISSING for entry in entries):
        raise at.error(0, _UNLIKE_WORKERS)
    if all(isinstance(entry, Tensor) for entry in entries):
        return _joined_tensors(entries, 0, at)
    envs = [env for entry in entries for env in entry.unbind(0)]
    try:
        return Stacker(0, "", lists=True).stack(envs, at, len(envs[0].shape))
    except SpecError:
        raise at.error(0, _UNLIKE_WORKERS) from None


# A worker's end


class Collector:
    """A worker's envs, under its own copy of the caller's transforms."""

    def __init__(self, shard: Shard, envs: range, setup: Setup) -> None:
        vector, wrappers = _OwnEnvs(shard, envs), copies.unmade_wrappers(setup.wrappers)
        layers = unpickled(setup.layers, [vector, *wrappers, vector.generator])
        specs, copied = layers.value
        vector._take_specs(copies.part_of(specs, list(envs)))
        self._shard, self._env = shard, copies.wrap(vector, wrappers, copied, list(envs))
        self._known = _KnownObjects(self._env)
        self._loop = Loop(self._env, None, setup.plan)
        self._last: Transition | None = None
        self._held: dict[object, Unpickled] = {"layers": layers}
        """All that has come and is still in use."""

    def read(self, data: bytes) -> None:
        """Unpickles what the next batch needs."""
        self._held["request"] = request = unpickled(data, self._known.all)
        changes: _Attributes = request.value.changes
        self._changes = {at: unpickled(own, self._known.all) for at, own in changes.items()}

    def collect(self, seed: int) -> Iterator[WorkerBatch | None]:
        """Yields `None` after each step, and then the batch.

        Raises:
            SpecError: If an action is illegal, or the batch has changed what can't go back.
        """
        request: _Request = self._held["request"].value
        self._take(request)
        self._seed(seed)
        before, loop, plan = snapshot(self._callers_values()), self._loop, self._loop.plan
        recording = Recording(self._env._schema.form, plan.contiguous, plan.steps)
        # The modes are set for each step, as they must not hold while this generator waits.
        with torch.no_grad(), set_interaction_type(request.interaction):
            steps = loop.steps(loop.start() if self._last is None else loop.following(self._last))
        for _ in range(plan.steps):
            yield None
            with torch.no_grad(), set_interaction_type(request.interaction):
                self._last = last = next(steps)
            recording.add(last.now, last.after)
        after = self._callers_values()
        for name in before | after:
            if name not in before or name not in after or not _same(before[name], after[name]):
                raise SpecError(name[1])
        yield WorkerBatch(
            list(map(SentStep.of, recording.steps())),
            [stats.tally() for stats in self._known.stats],
            packed_states(self._shard.states),
            last.finished is not None and bool(last.finished.all()),
        )

    def _take(self, request: _Request) -> None:
        self._loop.policy = request.policy
        for (i, name), change in self._changes.items():
            self._held[i, name] = change
            if name != "__class__":  # Unpickling has brought that up to date.
                vars(self._known.transforms[i])[name] = change.value
        for stats, moments in zip(self._known.stats, request.moments):
            stats.moments = moments
            stats.start_tally()

    def _seed(self, seed: int) -> None:
        self._env.generator.manual_seed(derived(seed, "actions"))
        torch.manual_seed(derived(seed, "global"))
        random.seed(derived(seed, "python"))
        np.random.seed(derived(seed, "numpy") % 2**32)
        generators = chain.from_iterable(own.generators for own in self._held.values())
        for number, generator in enumerate(generators):
            _seed_generator(generator, derived(seed, "held", number))

    def _callers_values(self) -> dict[tuple[int, str], object]:
        """What a batch must not change, by its owner's id and the error to give if it does."""
        found: dict[tuple[int, str], object] = {}
        for transform in self._known.users_transforms:
            for name, value in transform.state_dict().items():
                what = f"{name!r} in the state_dict of the transform {type(transform).__name__}"
                way_out = "put that transform inside make_env, where each env has its own"
                found[id(transform), _LOST.format(what, way_out)] = value
        for network in chain.from_iterable(own.networks for own in self._held.values()):
            own = *network.named_parameters(recurse=False), *network.named_buffers(recurse=False)
            for name, tensor in own:
                what = f"{name!r} of a {type(network).__name__}"
                way_out = "make or change it between batches (for a norm layer, call eval())"
                is_unmade = nn.parameter.is_lazy(tensor)
                found[id(network), _LOST.format(what, way_out)] = None if is_unmade else tensor
        return found


def _seed_generator(generator: RandomSource, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState | Space):
        generator.seed(seed % 2**32)
    else:
        generator.seed(seed)


def _same(before: object, after: object) -> bool:
    """Whether two parts of a state are equal, with NaN equal to itself."""
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        if before.shape != after.shape or before.is_meta or after.is_meta:
            return before.shape == after.shape and before.is_meta == after.is_meta
        old, new = before.to_dense(), after.to_dense()
        return torch.equal(old, new) or bool(((old == new) | (old.isnan() & new.isnan())).all())
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        return list(before) == list(after) and _same([*before.values()], [*after.values()])
    if isinstance(before, list | tuple) and isinstance(after, list | tuple):
        return len(before) == len(after) and all(map(_same, before, after))
    return dumps(before) == dumps(after)


class _OwnEnvs(VectorEnv):
    """A worker's shard as a vector, on the buffers that it has already."""

    def __init__(self, shard: Shard, envs: range) -> None:
        self._shard, self._first_env = shard, envs.start
        self._set_up([shard.describe()], shard.adapted)

    def _allocate(self, schema: Schema, adapted: bool) -> tuple[Buffer, Buffer]:
        return self._shard.buffer, self._shard.written

    def _command(self, name: str, *arguments: Any) -> list[Any]:
        if name in ("reset", "step") and arguments[0] is not None:
            # A shard reads its part of a list for the whole vector.
            arguments = [False] * self._first_env + arguments[0], *arguments[1:]
        return [getattr(self._shard, name)(*arguments)]

    def _release(self) -> None:
        """The envs are the caller's to close."""
