"""Envs that work on a buffer, and make tensordicts only where a caller needs them."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from marlspec.data.arrays import to_array
from marlspec.data.buffer import Buffer
from marlspec.data.errors import SpecError
from marlspec.data.shapes import ShapeLike
from marlspec.data.steps import Step, where
from marlspec.envs.actions import ActionReader
from marlspec.envs.base import StepEnv
from marlspec.envs.edits import Edits
from marlspec.envs.findings import Finding
from marlspec.envs.flags import reset_mask, step_mask
from marlspec.envs.schema import Schema
from marlspec.envs.stepping import no_reward
from marlspec.specs.base import Device


class Runner(Protocol):
    """Runs a shard's envs. `envs` are some of their numbers within the shard, in rising order."""

    @property
    def at(self) -> int:
        """The env that was being run when an exception came."""

    def report_to(self, i: int, findings: list[Finding] | None) -> None: ...

    def reset(self, envs: Sequence[int], options: Any, given: Sequence[int]) -> None: ...

    def step(self, envs: Sequence[int], given: Sequence[int], written: Sequence[int]) -> None: ...


class BufferEnv(StepEnv):
    """An env that reads its actions from `_buffer`, and writes its results there.

    Attributes:
        _buffer: Its `lead` is the env's batch size.
        _served: The unbatched schema of the buffer, which no edit to the env's specs changes.
        _batched: The same with the env's batch size.
    """

    _NO_STAND_IN = "expected an env from from_pettingzoo or from_gymnasium, or a vector of them"

    _running = False
    _first_env = 0
    """The number by which errors call the batch's first env."""

    def __init__(self, batch_size: ShapeLike = (), device: Device | None = None) -> None:
        # Specs that come from spaces are on the CPU, whatever torch's default is.
        default = torch.get_default_device()
        super().__init__(
            batch_size, default if device is None and default.type != "cpu" else device
        )

    def _use(self, served: Schema, buffer: Buffer) -> None:
        self._served, self._buffer = served, buffer
        self._batched = served.batched(buffer.lead)
        self._ends = [buffer.arrays[i] for i in served.ends]
        self._action_names = served.names_of(served.actions) | {"_step"}
        self._action_reader: ActionReader | None = None
        self._edits_seen: tuple[Schema | None, Edits | None] = None, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": self._running and not self._loses_episode_in_a_copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy of a view is no view, so all that look into the buffer are made again.
        self.__dict__.update(state)
        self._use(self._served, self._buffer)

    @abstractmethod
    def _restart(self, which: np.ndarray | None, options: Any, given: Sequence[int] = ()) -> None:
        """Starts the episodes of `which` envs, or of all. `given` are the input columns."""

    @abstractmethod
    def _advance(self, which: np.ndarray | None = None) -> None:
        """Steps `which` envs, or all, with the actions in the buffer, which are legal."""

    def _on_reset(self, now: Step | None) -> Step:
        self._require_open()
        self._edits()
        chosen = reset_mask(now, self.batch_size)
        which = None if chosen is None or chosen.all() else to_array(chosen)
        if which is not None and not self._running:
            raise RuntimeError("can't reset part of a batch before all of it: call reset() first")
        states = self._served.states
        given = self._buffer.write(now.tensordict(), states) if now is not None and states else ()
        self._restart(which, self.reset_options, given)
        return self._result(self._served.at_reset, anew=True)

    def _on_step(self, now: Step) -> Step:
        self._require_running()
        moving = step_mask(now, self.batch_size)
        self._take_step(now, self._edits(), None if moving is None else to_array(moving))
        result = self._result(self._served.at_step, anew=False)
        if moving is None:
            return result
        # The buffer still has the last results of an env that rests, its rewards too.
        return where(moving, result, no_reward(self))

    def _names_read(self) -> Collection[str] | None:
        return self._action_names

    def _take_step(self, now: Step, edits: Edits | None, which: np.ndarray | None) -> None:
        if any(map(np.count_nonzero, self._ends)):
            flags = np.concatenate([end.reshape(*self.batch_size, -1) for end in self._ends], -1)
            ended = flags.any(-1) if which is None else flags.any(-1) & which
            if ended.any():
                who = f" in env {int(ended.argmax())}" if self.batch_size else ""
                raise RuntimeError(f"the episode{who} has ended: call reset() before the next step")
        if self._action_reader is None:
            limits = edits.action_limits(self._buffer, self._served.actions) if edits else ()
            self._action_reader = ActionReader(self._served, self._buffer, limits)
        actions = self._batched.values(now, self._served.actions)
        self._action_reader.read(actions, self._agent_at, which, self._first_env)
        self._advance(which)

    def _result(self, columns: Sequence[int], *, anew: bool) -> Step:
        schema, buffer, edits = self._batched, self._buffer, self._edits_seen[1]
        result = schema.step(buffer.columns(columns, anew=anew))
        return result if edits is None else edits.declared(result)

    def _edits(self) -> Edits | None:
        """How the specs differ from those that the buffer was laid out for, if they do."""
        schema = self._schema
        if schema is not self._edits_seen[0]:
            served = self._batched.specs
            edited = schema.specs != served and not self._steps_its_own_way()
            self._edits_seen = schema, Edits(served, schema) if edited else None
            self._action_reader = None
        return self._edits_seen[1]

    def _can_share_a_buffer(self) -> bool:
        """Whether a vector may use `_runner_for`, and make no tensordict."""
        return self._edits() is None and not self._steps_its_own_way()

    def _runner_for(self, envs: Sequence[Any], served: Schema, buffer: Buffer) -> Runner:
        """For an adapter: what runs these envs of its class, each in its part of the buffer."""
        raise NotImplementedError

    def _stand_in_maker(self) -> Callable[[], "StandIn"]:
        """What makes one env like this, or like those of this vector, without a raw env.

        Raises:
            SpecError: If that can't be done.
        """
        raise SpecError(f"{self._NO_STAND_IN}, found {type(self).__name__}")

    def _loses_episode_in_a_copy(self) -> bool:
        return is_remade_in_a_copy(getattr(self, "unwrapped", None))

    def _require_open(self) -> None:
        """Raises if the env can't be reset any more."""

    def _require_running(self) -> None:
        self._require_open()
        if not self._running:
            raise RuntimeError("no episode is running: call reset() before step()")


class StandIn(BufferEnv):
    """An adapted env whose raw env is the caller's to step."""

    @abstractmethod
    def _see(
        self,
        observations: Mapping[Hashable, Any],
        infos: Mapping[Hashable, Any] | None,
        acting: Iterable[Hashable] | None,
        *,
        is_first: bool,
    ) -> Step:
        """Takes what the raw env gave, and returns it as a result. A reset then shows it too."""

    @abstractmethod
    def _raw_actions(self, now: Step) -> dict[Hashable, Any]:
        """The checked actions of those who act, in the form that the raw env takes."""


def is_remade_in_a_copy(raw: object) -> bool:
    """Whether a copy of this raw env is a new one, made from its constructor's arguments."""
    from gymnasium.utils import EzPickle

    layers = raw, getattr(raw, "unwrapped", raw)
    return any(type(layer).__getstate__ is EzPickle.__getstate__ for layer in layers)
