"""Envs whose agents come and go, and whose data doesn't depend on the actions."""

from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack

import marlspec as ms
from tests.adapters.pettingzoo.toys import InTurns, Role, Together, box

Floats = ms.UnboundedContinuousTensorSpec


class Uneven:
    """The length of an episode depends on its seed."""

    def _begin(self, seed, options):
        super()._begin(seed, options)
        self.length = 2 + self.seed % 7


class UnevenTurns(Uneven, InTurns):
    pass


class Returning(Uneven, Together):
    """Agents who leave before step 4 live their lives again every four steps."""

    def _joining(self):
        due = [agent for agent, role in self.roles.items() if role.joins == self._own_time(agent)]
        return due if self.time < self.length else []

    def _own_time(self, agent):
        return self.time % 4 if self.roles[agent].leaves < 4 else self.time

    def _flags(self, agent):
        return self._own_time(agent) >= self.roles[agent].leaves, self.time >= self.length


class Scripted(ms.EnvBase):
    """A custom env, batched or not, with a root state and just the `flags` that are named.

    Env `i` of a batch draws from `seed + i`, as in a vector. All values are views of one tensor
    for each key, which the env writes again.
    """

    def __init__(self, widths, flags, batch_size=()):
        super().__init__(batch_size)
        self.widths, self.flags = widths, flags
        flag = ms.DiscreteTensorSpec(2, (), dtype=torch.bool)
        seen = {name: flag for name in flags if name != "done"}

        def team(entries):
            members = [ms.CompositeSpec(entries(width)) for width in widths]
            return torch.stack(members).expand(*batch_size, len(widths))

        self.observation_spec = {
            "agents": team(lambda width: {"observation": Floats(width), **seen}),
            "state": Floats((*batch_size, 2)),
        }
        self.action_spec = {"agents": team(lambda _: {"action": ms.DiscreteTensorSpec(2)})}
        self.reward_spec = {"agents": team(lambda _: {"reward": Floats(1)})}
        if "done" in flags:
            self.done_spec["agents"] = team(lambda _: {"done": flag.unsqueeze(0)})
        self.values = torch.zeros(*batch_size, len(widths), 8)
        self._set_seed(0)

    def _set_seed(self, seed):
        self.rngs = [np.random.default_rng(seed + i) for i in range(self.batch_size.numel())]

    def _draw(self, chosen):
        for row, rng, is_chosen in zip(self.values.view(len(self.rngs), -1), self.rngs, chosen):
            if is_chosen:
                row[:] = torch.from_numpy(rng.integers(1, 5, len(row)))

    def _shown(self, *more):
        members = []
        for own, width in zip(self.values.unbind(-2), self.widths):
            here, seen = own[..., 4] > 1, own[..., 5] > 1
            entries = {"present": here, "observed": seen, "done": ~here[..., None]}
            entries = {name: entries[name] for name in self.flags}
            entries["observation"] = own[..., :width]
            if "observed" in self.flags:
                entries["observation"] = own[..., :width] * seen[..., None]
            members.append(
                TensorDict(entries | dict.fromkeys(more, own[..., 6:7]), self.batch_size)
            )
        stack = lazy_stack if len(set(self.widths)) > 1 else torch.stack
        entries = {
            "agents": stack(members, len(self.batch_size)),
            "state": self.values[..., 0, 2:4],
        }
        return TensorDict(entries, self.batch_size)

    def _reset(self, tensordict=None):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        self._draw([True] * len(self.rngs) if chosen is None else chosen.flatten())
        return self._shown()

    def _step(self, tensordict):
        self._draw([True] * len(self.rngs))
        return self._shown("reward").set("done", self.values[..., 0, 7:] == 1)


SPACES = [box(2), box(3), box(2, high=99), spaces.Box(1, 9, (), np.int32), box(2, 2, low=1)]


@st.composite
def adapted(draw):
    """A function that makes a PettingZoo env with deaths, births, returns, slots or turns."""
    kinds = draw(st.lists(st.sampled_from(SPACES), min_size=1, max_size=3))
    roles = [Role(kinds[0])]
    for _ in range(draw(st.integers(1, 3))):
        joins = draw(st.integers(0, 2))
        roles.append(Role(draw(st.sampled_from(kinds)), joins=joins, leaves=joins + 1))
    form, slots = draw(st.sampled_from([Returning, UnevenTurns])), draw(st.booleans())
    counts = {repr(role.sees): role for role in roles}.values()
    roster = [ms.Slots(sum(r.sees == k.sees for r in roles), k.sees, k.does) for k in counts]
    return lambda: ms.from_pettingzoo(
        form(*roles, listed=not slots), roster=roster if slots else None
    )


def scripted():
    widths = st.sampled_from([(2, 2), (1,), (2, 3, 2), (1, 2, 1, 1)])
    flags = st.sampled_from([(), ("done",), ("present",), ("present", "observed"), ("observed",)])
    return st.builds(partial, st.just(Scripted), widths, flags)


class Vandal(ms.Transform):
    """Doubles the observations in place, as a later transform may."""

    def _step(self, tensordict, result):
        group = result["agents"]
        group.update(group.select("observation").mul_(2))
        return result

    _reset = _step
