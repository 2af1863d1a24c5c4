"""Whole batches in the workers. Each runs the one loop on its own envs, in one exchange a batch."""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.data.buffer import Buffer
from marlspec.data.errors import Key, Place, SpecError
from marlspec.data.over_time import Stacker
from marlspec.data.recording import stacked_steps
from marlspec.data.step_form import StepForm
from marlspec.data.steps import NEXT, Columns, Step
from marlspec.data.teams import members_of
from marlspec.data.values import MISSING, whole_shape
from marlspec.envs.base import EnvBase
from marlspec.envs.loop import MOVED, Loop, Plan, Policy, StepPolicy
from marlspec.envs.schema import Schema
from marlspec.envs.seeding import derived
from marlspec.specs.base import TensorSpec
from marlspec.transforms import copies
from marlspec.transforms.statistics import Moments, Statistics, WithStatistics
from marlspec.vector.base import STARTUP_ALLOWANCE, VectorEnv
from marlspec.vector.pickling import pickled, unpickled
from marlspec.vector.serialization import SentStep
from marlspec.vector.shard import Shard

if TYPE_CHECKING:
    from marlspec.vector.remote import RemoteEnv

_CHANGED = (
    "a transform has changed, but the workers go on with their copies of it as it was: "
    "call batches again to send it, which starts new episodes"
)
_UNLIKE_WORKERS = (
    "expected the same entry from each worker, found others: "
    "have the policy write it in one shape and dtype in every step"
)


class _Request(NamedTuple):
    """What the workers get for one batch.

    Attributes:
        frozen: That attribute of each transform with statistics.
        moments: Those of each distinct `Statistics`.
    """

    policy: Policy | None
    frozen: list[bool]
    moments: list[dict[Key, Moments]]


class WorkerBatch(NamedTuple):
    """What a worker gives for one batch: its steps, and what each `Statistics` has counted."""

    steps: list[SentStep]
    tallies: list[dict[Key, Moments]]


class _KnownObjects:
    """The objects of an env and its transforms, which both ends list in the same order."""

    def __init__(self, envs: Sequence[Any]) -> None:
        transforms = [each for env in envs[1:] for each in copies.each_transform(env.transform)]
        self.transforms = transforms
        self.scalers = [each for each in transforms if isinstance(each, WithStatistics)]
        self.stats: list[Statistics] = list({id(x.stats): x.stats for x in self.scalers}.values())
        self.all = [*envs, envs[0].generator, *transforms, *self.stats]

    def settings(self) -> bytes:
        """All of the transforms that is sent only once. Specs are left out, as they hold caches."""
        found = [
            value
            for transform in self.transforms
            for name, value in vars(transform).items()
            if name != "frozen" and not isinstance(value, TensorSpec)
        ]
        return pickled(found, self.all, "a transform", without_schemas=True)


# The caller's end


def batches_in_workers(
    env: EnvBase, vector: "RemoteEnv", policy: Policy | None, plan: Plan
) -> Iterator[TensorDictBase]:
    """Refuses what can't be sent at once, and collects when a batch is asked for."""
    envs = copies.nested_envs(env)
    if vector._home.type != "cpu":
        raise TypeError(f"expected envs on the CPU for in_workers, found them on {vector._home}")
    _pickled_layers(envs)
    pickled(_policy_for(env, policy), _KnownObjects(envs).all, _policy_name(policy))
    return _batches(envs, vector, policy, plan)


def _batches(
    envs: list[EnvBase], vector: "RemoteEnv", policy: Policy | None, plan: Plan
) -> Iterator[TensorDictBase]:
    known, token, sent = _KnownObjects(envs), None, b""
    while True:
        frozen = [scaler.frozen for scaler in known.scalers]
        moments = [stats.moments for stats in known.stats]
        request = pickled(
            _Request(_policy_for(envs[-1], policy), frozen, moments),
            known.all,
            _policy_name(policy),
        )
        if token is None or vector._collecting is not token:
            if token is not None:
                raise RuntimeError(MOVED)
            _prepare(envs, vector, request, plan)
            vector._collecting = token = object()
            sent = known.settings()
        elif known.settings() != sent:
            warnings.warn(_CHANGED, stacklevel=2)
        yield _collected(envs[-1], vector, known, request, plan)


def _prepare(envs: list[EnvBase], vector: "RemoteEnv", request: bytes, plan: Plan) -> None:
    """Has each worker wrap its envs, and see that it can read the policy."""
    vector._collecting = None
    given = len(envs) - 1, _pickled_layers(envs), request, plan
    timeout = vector._timeout and vector._timeout + STARTUP_ALLOWANCE
    for refusal in vector._ask_each("prepare", [given] * len(vector._spans), timeout):
        if refusal is not None:
            raise TypeError(
                f"a worker can't make its copy of the policy and the transforms: {refusal}; "
                "see that it can import them, or collect without in_workers"
            )
    # The running episodes are the workers' from now on, so a step here takes a reset.
    vector._running = False
    for env in envs:
        env._latest_data = None


def _collected(
    env: EnvBase, vector: "RemoteEnv", known: _KnownObjects, request: bytes, plan: Plan
) -> TensorDictBase:
    seeds = torch.randint(2**62, (len(vector._spans),), generator=env.generator, device="cpu")
    timeout = vector._timeout and vector._timeout * plan.steps
    batches = vector._ask_each("collect", [(request, seed) for seed in seeds.tolist()], timeout)
    form = env._schema.form
    if plan.contiguous:
        form = form.with_batch_size((*form.batch_size, plan.steps))
    steps = [joined(own, form) for own in zip(*(batch.steps for batch in batches))]
    for batch in batches:
        for stats, tally in zip(known.stats, batch.tallies):
            stats.add_tally(tally)
    return stacked_steps(steps, plan.contiguous)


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


def _pickled_layers(envs: list[EnvBase]) -> bytes:
    layers = copies.layers_of(envs[1:])
    known = [*envs, envs[0].generator]
    try:
        return pickled((envs[0]._specs, layers), known, "a transform", without_schemas=True)
    except TypeError:
        # The innermost one that fails is the one to name.
        for layer in layers:
            for transform in reversed(list(copies.each_transform(layer.transform))):
                what = f"the transform {type(transform).__name__}"
                pickled(transform, known, what, without_schemas=True)
        raise


def _policy_for(env: EnvBase, policy: Policy | None) -> Policy | None:
    """A `TeamPolicy` may have been made for another env of these agents, which needn't travel."""
    return policy._for_env(env) if isinstance(policy, StepPolicy) else policy


def _policy_name(policy: Policy | None) -> str:
    return f"the policy {getattr(policy, '__name__', type(policy).__name__)}"


# A worker's end


class Collector:
    """A worker's envs, under its own copy of the caller's transforms."""

    def __init__(self, shard: Shard, envs: range, count: int, layers: bytes, plan: Plan) -> None:
        vector, wrappers = _OwnEnvs(shard, envs), copies.unmade_wrappers(count)
        specs, copied = unpickled(layers, [vector, *wrappers, vector.generator]).value
        vector._take_specs(copies.part_of(specs, list(envs)))
        self._env = copies.wrap(vector, wrappers, copied, list(envs))
        self._known = _KnownObjects([vector, *wrappers])
        self._loop = Loop(self._env, None, plan)
        self._batches = self._loop.batches()

    def read(self, data: bytes) -> _Request:
        request: _Request = unpickled(data, self._known.all).value
        return request

    def collect(self, data: bytes, seed: int) -> WorkerBatch:
        request, known = self.read(data), self._known
        self._loop.policy = request.policy
        for scaler, frozen in zip(known.scalers, request.frozen):
            scaler.frozen = frozen
        for stats, moments in zip(known.stats, request.moments):
            stats.moments = moments
            stats.start_tally()
        self._env.generator.manual_seed(derived(seed, "actions"))
        torch.manual_seed(derived(seed, "global"))
        with torch.no_grad():
            steps = next(self._batches).steps()
        return WorkerBatch(list(map(SentStep.of, steps)), [stats.tally() for stats in known.stats])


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
