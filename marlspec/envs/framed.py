"""Envs that work on frames, and make tensordicts only where a caller needs them."""

from abc import abstractmethod
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from marlspec.envs.actions import ActionReader
from marlspec.envs.base import EnvBase
from marlspec.envs.frames import Frame, Tape
from marlspec.envs.transitions import reset_rows
from marlspec.specs.arrays import to_array


class FrameEnv(EnvBase):
    """An env that reads its actions from `_frame`, and writes its results there.

    The frame's `lead` is the env's batch size.
    """

    _gives_all_flags = True
    _frame: Frame
    _running = False

    def _use(self, frame: Frame) -> None:
        self._frame = frame
        self._action_reader: ActionReader | None = None
        self._ends = [frame.arrays[i] for i in frame.schema.ends]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy of a view is no view, so all that look into the frame are made again.
        self.__dict__.update(state)
        self._use(self._frame)

    @abstractmethod
    def _restart(self, which: np.ndarray | None, options: Any, given: Sequence[int] = ()) -> None:
        """Starts the episodes of `which` envs, or of all. `given` are the input columns."""

    @abstractmethod
    def _advance(self) -> None:
        """Steps with the actions in the frame, which are legal."""

    def _reset(self, tensordict: Any = None) -> Any:
        self._require_open()
        rows = reset_rows(tensordict, self.batch_size)
        which = None if rows is None or rows.all() else to_array(rows)
        if which is not None and not self._running:
            raise RuntimeError("can't reset part of a batch before all of it: call reset() first")
        schema = self._frame.schema
        wanted = tensordict is not None and schema.states
        given = self._frame.write(tensordict, schema.states) if wanted else ()
        self._restart(which, self.reset_options, given)
        return self._frame.read(self._frame.schema.at_reset)

    def _step(self, tensordict: Any) -> Any:
        self._require_running()
        ended = self._ended()
        if ended is not None:
            who = f" in env {int(ended.argmax())}" if self.batch_size else ""
            raise RuntimeError(f"the episode{who} has ended: call reset() before the next step")
        self._action_reader = self._action_reader or ActionReader(self._frame)
        self._action_reader.read(tensordict, self._agent_at)
        self._advance()
        return self._frame.read(self._frame.schema.at_step)

    def _require_open(self) -> None:
        """Raises if the env can't be reset any more."""

    def _require_running(self) -> None:
        self._require_open()
        if not self._running:
            raise RuntimeError("no episode is running: call reset() before step()")

    def _ended(self) -> np.ndarray | None:
        """Which envs have ended their episode, or `None` if none has."""
        for flags in self._ends:
            if np.count_nonzero(flags):
                rows = [end.reshape(*self._frame.lead, -1) for end in self._ends]
                return np.asarray(np.concatenate(rows, -1).any(-1))
        return None

    def _last_masks(self) -> Any:
        self._require_open()
        masks = self._frame.schema.mask_of.values()
        return self._frame.read(masks) if masks else None

    def _random_rollout(self, steps: int, restart: bool) -> Any:
        # The same draws and steps as the general loop, with no tensordict until the end.
        self._require_open()
        frame = self._frame
        schema = frame.schema
        overridden = any(
            getattr(getattr(self, name), "__func__", None) is not getattr(EnvBase, name)
            for name in ("rand_action", "reset", "step", "step_mdp")
        )
        if overridden or any(i in frame.objects for i in schema.actions):
            return None
        draws = []
        for i in schema.actions:
            target, masks = frame.rows_first(i), schema.mask_of.get(i)
            mask = None if masks is None else torch.from_numpy(frame.rows_first(masks))
            draws.append((schema.columns[i].leaf, target, mask))
        tape, times, generator = Tape(frame), array("q"), self.generator
        self._restart(None, None)
        tape.add()
        for step in range(steps):
            for leaf, target, mask in draws:
                legal = None if mask is None else leaf._options(mask.to(leaf.device, torch.bool))
                target[...] = to_array(leaf._draw(target.shape, legal, generator))
            self._advance()
            times.append(tape.length)
            tape.add()
            ended = self._ended()
            if ended is not None:
                if not restart or step == steps - 1:
                    break
                self._restart(None if ended.all() else ended, None)
                tape.add()
        after = np.frombuffer(times, np.int64)
        seen, actions, following = tape.read(
            (schema.at_reset, after - 1), (schema.actions, after), (schema.at_step, after)
        )
        lead = (*frame.lead, len(after))
        return schema.join(seen | actions, lead).set("next", schema.join(following, lead))
