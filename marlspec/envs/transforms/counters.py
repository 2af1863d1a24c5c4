"""Transforms that count: each agent's return, and the steps of an episode."""

import operator
from typing import Any

import torch
from torch import Tensor

from marlspec.data.blocks import stacked
from marlspec.data.errors import SpecError
from marlspec.data.layout import Found
from marlspec.data.overlay import merge
from marlspec.envs.flags import FLAGS
from marlspec.envs.lives import Lives, widened
from marlspec.envs.transforms.base import RunningTransform
from marlspec.envs.transforms.clashes import report_clashes
from marlspec.envs.transforms.env import TransformedEnv
from marlspec.envs.transforms.flag_guard import FlagGuard
from marlspec.envs.transforms.writer import Writer
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import is_composite, map_parts, merged, with_entries
from marlspec.specs.leaves.discrete import DiscreteTensorSpec
from marlspec.specs.leaves.interface import filled
from marlspec.specs.leaves.ranges import UnboundedContinuousTensorSpec, UnboundedDiscreteTensorSpec


class RewardSum(RunningTransform):
    """Adds `episode_reward` beside each `reward`: its sum since the agent's life began.

    A reward under another name gets the same prefix. A sum starts afresh with each episode, when
    an agent comes back, and with each occupant of a slot, from the reward of the step of arrival.
    Until then a leaver's sum stays.

    >>> from marlspec import TransformedEnv, from_pettingzoo
    >>> after = TransformedEnv(from_pettingzoo("mpe2.simple_v3"), RewardSum()).rollout(5)["next"]
    >>> torch.allclose(after["agents", "episode_reward"], after["agents", "reward"].cumsum(0))
    True
    """

    def transform_observation_spec(self, spec: Any) -> Any:
        return merged([spec, _sums_spec(self.parent.full_reward_spec)])

    def _attach(self, env: TransformedEnv) -> None:
        before = env._schema
        super()._attach(env)
        report_clashes(type(self).__name__, before, self._stage, _sums_spec(env.full_reward_spec))
        layout = self._stage.layout
        self._columns = []
        for reward in self._stage.playing("reward"):
            *path, name = layout.columns[reward].key
            total = layout.beside(reward, (*path, f"episode_{name}"))
            if total is not None:
                self._columns.append((reward, total, Lives(self._stage, reward)))
                env._read_back.add(layout.columns[total].key)
        flags = {i for _, _, lives in self._columns for i in lives.columns}
        self._before = flags | {total for _, total, _ in self._columns}
        self._after = flags | {reward for reward, _, _ in self._columns}
        self._guard = FlagGuard(env.base_env, layout, flags)
        self._writer = Writer(layout, self._before - flags)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        layout = self._stage.layout
        columns = {total: layout.columns[total] for _, total, _ in self._columns}
        zeros = {i: filled(column.leaf, column.at(), 0) for i, column in columns.items()}
        return merge(self._guard(tensordict_reset), layout.join(zeros))

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        layout = self._stage.layout
        before = layout.split(tensordict, wanted=self._before)
        after = layout.split(next_tensordict, wanted=self._after)
        written: dict[int, Tensor] = {}
        for reward, total, lives in self._columns:
            earned, so_far = _block(after, reward), _block(before, total)
            if earned is None:
                continue
            if so_far is None:
                so_far = torch.zeros_like(earned)
            elif (born := lives.arrivals(lives.presence(before), after)) is not None:
                so_far = so_far.masked_fill(widened(born, so_far), 0)
            written[total] = so_far + earned
        return self._guard(self._writer.write(next_tensordict, written))


class StepCounter(RunningTransform):
    """Adds `step_count` at the root, and truncates an episode after `max_steps` steps.

    The cut sets `truncated` and `done` at the root, and for each agent that was still playing.
    """

    def __init__(self, max_steps: int | None = None) -> None:
        if max_steps is not None and operator.index(max_steps) < 1:
            raise ValueError(f"expected max_steps of at least 1, found {max_steps}")
        self.max_steps = max_steps

    def transform_observation_spec(self, spec: Any) -> Any:
        if self.parent is not None and "step_count" in self.parent.groups:
            raise SpecError("StepCounter writes 'step_count', which is a group: rename the group")
        self._count = UnboundedDiscreteTensorSpec((*spec.shape, 1), spec.device)
        return spec.set("step_count", self._count)

    def _attach(self, env: TransformedEnv) -> None:
        before = env._schema
        super()._attach(env)
        added = CompositeSpec(step_count=self._count)
        report_clashes(type(self).__name__, before, self._stage, added)
        env._read_back.add(("step_count",))

    def transform_done_spec(self, spec: Any) -> Any:
        self._adds_root_flags = self.max_steps is not None and "done" not in spec
        if self._adds_root_flags:
            # The root flag takes over from the nested ones, so it must end what they ended.
            self._inner_ends = self.parent.base_env._finished
            spec.set("done", DiscreteTensorSpec(2, (*spec.shape, 1), spec.device, torch.bool))
        return spec

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        if self._adds_root_flags:
            for name in FLAGS:
                tensordict_reset.set(name, self._count.zero().bool())
        return tensordict_reset.set("step_count", self._count.zero())

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        before = tensordict.get("step_count", None)
        count = (self._count.zero() if before is None else before) + 1
        if self._adds_root_flags:
            ended = self._inner_ends(next_tensordict.exclude("done"))
            ended = torch.zeros_like(count).bool() if ended is None else ended.unsqueeze(-1)
            flags = {
                "done": ended,
                "terminated": ended.clone(),
                "truncated": torch.zeros_like(ended),
            }
            next_tensordict.update(flags)
        if self.max_steps is not None and (cut := count[..., 0] >= self.max_steps).any():
            next_tensordict = self._truncated(next_tensordict, cut)
        return next_tensordict.set("step_count", count)

    def _truncated(self, data: Any, cut: Tensor) -> Any:
        layout = self._stage.layout
        found = layout.split(data)
        flags: Found = {}
        for i in self._stage.dones:
            *path, name = layout.columns[i].key
            beside = layout.beside(i, (*path, "truncated"))
            done, truncated = _block(found, i), _block(found, beside)
            if name != "done" or beside is None or done is None or truncated is None:
                continue
            own = widened(self._cut_of(layout.columns[i].members, cut), done)
            if path:
                own = own & done.logical_not()
                if (present := _block(found, layout.beside(i, (*path, "present")))) is not None:
                    own = own & present.reshape(done.shape)
            flags[i], flags[beside] = done | own, truncated | own
        return merge(data, layout.join(flags))

    def _cut_of(self, members: Any, cut: Tensor) -> Tensor:
        """`cut` with a first dim for the members, who may be envs of the batch themselves."""
        dim = next((form.dim for key, form in self._stage.layout.stacks() if not key), None)
        return cut[None] if dim is None else cut.movedim(dim, 0)[[index[0] for index in members]]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_steps={self.max_steps})"


def _sums_spec(spec: Any) -> Any:
    if isinstance(spec, CompositeSpec):
        return with_entries(
            spec,
            {
                f"episode_{name}" if not is_composite(entry) else name: _sums_spec(entry)
                for name, entry in spec.items()
            },
        )
    if hasattr(spec, "stack_dim"):
        return map_parts(spec, _sums_spec)
    return UnboundedContinuousTensorSpec(spec.shape, spec.device, spec.dtype)


def _block(found: Found, column: int | None) -> Tensor | None:
    return stacked(found[column]) if column in found else None
