"""Generated envs with deaths, births, slots, turns and unequal episodes, and their lives."""

from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, product

import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict, is_non_tensor

import marlspec as ms
from tests.adapters.pettingzoo.toys import BOTH_FORMS, Role, box

EXTRAS = ("present", "mask", "observed", "occupant", "reward", "flags")
quickly = partial(settings, phases=[Phase.generate], deadline=None)


def flag(*shape):
    return ms.DiscreteTensorSpec(2, shape, dtype=torch.bool)


class Arena(ms.EnvBase):
    """Agents come, go, move and earn at random. Their group has only the `EXTRAS` in `has`."""

    def __init__(self, widths=(1, 2, 1), batch=(), has=EXTRAS, late=False):
        super().__init__(batch)
        self.widths, self.has, self.late = widths, has, late
        self.shape, self.rng = (*batch, len(widths)), torch.Generator().manual_seed(0)
        seen = {name: flag() for name in EXTRAS[:3] if name in has}
        if "occupant" in has:
            seen["occupant"] = ms.UnboundedDiscreteTensorSpec(())
        real = ms.UnboundedContinuousTensorSpec
        self.observation_spec = self._team(lambda width: {"observation": real(width), **seen})
        self.action_spec = self._team(lambda width: {"action": ms.DiscreteTensorSpec(width + 2)})
        if "reward" in has:
            self.reward_spec = self._team(lambda _: {"reward": real(1)})
        if "flags" in has:
            self.done_spec = self._team(lambda _: {"done": flag(1)}) | {"done": flag(*batch, 1)}
        self.state = self._start()

    def _team(self, entries):
        members = [ms.CompositeSpec(entries(width)) for width in self.widths]
        return {"agents": torch.stack(members).expand(self.shape)}

    def _set_seed(self, seed):
        self.rng.manual_seed(seed)

    def _chance(self, chance, shape=None):
        return torch.rand(self.shape if shape is None else shape, generator=self.rng) < chance

    def _start(self):
        present, never = self._chance(0.7 if "present" in self.has else 2), self._chance(0)
        state = {"present": present, "occupant": present.long()}
        return TensorDict(state | {"terminated": never, "truncated": never}, self.shape)

    def _reset(self, tensordict=None):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        fresh = self._start()
        self.state = fresh if chosen is None else fresh.where(chosen.expand(self.shape), self.state)
        return self._shown(self._chance(0))

    def _step(self, tensordict):
        state, was = self.state, self.state["present"]
        mortal = "present" in self.has or "flags" in self.has
        over, lost = self._chance(0.12, (*self.batch_size, 1)), self._chance(0.5, (1,))
        leaves, comes = was & self._chance(0.15 * mortal), ~was & self._chance(0.3) & ~over
        dies = leaves & self._chance(0.6) | was & ~leaves & over & lost
        state["terminated"] = state["terminated"] & ~comes | dies
        state["truncated"] = state["truncated"] & ~comes | was & (leaves | over) & ~dies
        state["present"] = (was & ~leaves | comes) & ~over
        state["occupant"] = state["occupant"] + comes
        data = self._shown(was & ~state["present"] & self._chance(0.7))
        reward = torch.randint(-5, 6, self.shape, generator=self.rng).float()
        if "reward" in self.has:
            data["agents", "reward"] = (reward * (was | comes | self.late))[..., None]
        else:
            data["reward"] = reward[..., :1]
        return data.update({"terminated": over & lost, "truncated": over & ~lost})

    def _shown(self, last_seen):
        state = self.state.clone()
        state["mask"] = state["present"] & self._chance(0.5 if "mask" in self.has else 2)
        state["observed"] = state["mask"] | last_seen
        shown = state.select(*(name for name in EXTRAS[:4] if name in self.has))
        for name in ("terminated", "truncated") if "flags" in self.has else ():
            shown[name] = state[name][..., None]
        sizes = [(*self.batch_size, width) for width in self.widths]
        seen = [torch.rand(size, generator=self.rng) for size in sizes]
        axis = len(self.batch_size)
        if len(set(self.widths)) == 1:
            shown["observation"] = torch.stack(seen, axis)
        else:
            members = [own.set("observation", x) for own, x in zip(shown.unbind(axis), seen)]
            shown = LazyStackedTensorDict(*members, stack_dim=axis)
        return TensorDict({"agents": shown}, self.batch_size)


def vector(*envs):
    return ms.SerialEnv(len(envs), partial(next, iter(envs)))


@st.composite
def arenas(draw):
    widths = draw(st.sampled_from([(1, 2, 1), (2, 2), (1,), (1, 1, 2, 1)]))
    has = [name for name in EXTRAS if draw(st.booleans())]
    return Arena(widths, draw(st.sampled_from([(), (2,), (2, 2)])), has, draw(st.booleans()))


@st.composite
def roles(draw):
    joins = draw(st.integers(0, 4))
    leaves, sees = joins + draw(st.integers(1, 7)), box(draw(st.integers(1, 2)))
    return Role(sees, joins=joins, leaves=leaves, cut_off=draw(st.booleans()))


@st.composite
def zoos(draw):
    """PettingZoo envs, alone or in a vector whose episodes differ in length."""
    toy, others = draw(st.sampled_from(BOTH_FORMS)), draw(st.lists(roles(), max_size=2))
    patient, roster = draw(st.booleans()), draw(st.sampled_from([None, 3]))

    def make(length):
        raw = toy(Role(box(1)), Role(box(2)), *others, length=length, patient=patient, masks="info")
        return ms.from_pettingzoo(raw, roster=roster)

    return make(6) if draw(st.booleans()) else vector(make(4), make(7))


@st.composite
def envs(draw):
    env = draw(st.one_of(arenas(), arenas(), zoos()))
    env.set_seed(draw(st.integers(0, 99)))
    return env


def cut(rollout, data):
    """The rollout in consecutive pieces, each with the step that it starts at."""
    steps = rollout.shape[-1]
    starts = sorted({0, *data.draw(st.lists(st.integers(0, steps - 1), max_size=3))})
    return [(a, rollout[..., a:b]) for a, b in zip(starts, [*starts[1:], steps])]


def has_no_members(rollout):
    """Whether its lazy groups are still read and written whole, and not agent by agent."""
    views = [getattr(part["agents"], "_members", None) for part in (rollout, rollout["next"])]
    return not any(own and own.held for own in views)


class Track:
    """One agent of one env over time, read as the contract says."""

    def __init__(self, rollout, position):
        self.roots = {"before": rollout, "after": rollout["next"]}
        self.own = {side: root["agents"].unbind(1)[position] for side, root in self.roots.items()}
        self.over = rollout["next", "done"].flatten().tolist()
        self.reward = self.read("after", "reward")
        self.terminated = self.read("after", "terminated")
        self.observed = self.read("after", "observed") or [True] * len(rollout)
        self.was, self.stays = (self.present(side) for side in self.roots)
        self.moves = self.read("before", "mask") or self.was
        self.to_move = self.read("after", "mask") or self.stays

    def read(self, side, name):
        found = self.own[side].get(name, None)
        found = self.roots[side].get(name, None) if found is None else found
        return None if found is None else found.flatten().tolist()

    def present(self, side):
        return self.read(side, "present") or [not done for done in self.read(side, "done")]

    def lives(self):
        lives, life = [], None
        for time, over in enumerate(self.over):
            if life is None and (self.was[time] or self.stays[time]):
                lives.append(life := Life())
            if life is None:
                continue
            life.total += self.reward[time]
            if self.moves[time]:
                life.moves.append(Move(time))
            if life.moves and (move := life.moves[-1]).outcome is None:
                move.reward += self.reward[time]
                if self.to_move[time] or over or not self.stays[time]:
                    move.outcome = time
            if over or not self.stays[time]:
                life.end, life = time, None
        return lives


@dataclass
class Move:
    time: int
    outcome: int | None = None
    reward: float = 0


@dataclass
class Life:
    moves: list = field(default_factory=list)
    total: float = 0
    end: int | None = None


def tracks(rollout):
    """For each agent, its track in each env. They are copies, so the rollout stays as it is."""
    flat = rollout.clone().reshape(-1, rollout.shape[-1])
    each = [flat[i] for i in range(len(flat))]
    return [[Track(env, agent) for env in each] for agent in range(rollout["agents"].shape[-1])]


def holed(rollout, data):
    """The rollout with some steps marked as padding. Their values stay, and mustn't count."""
    holes = data.draw(st.lists(st.integers(0, rollout.numel() - 1), min_size=1, max_size=6))
    filled = torch.ones(rollout.numel(), dtype=torch.bool).index_fill(0, torch.tensor(holes), False)
    return rollout.set("filled", filled.reshape(rollout.shape))


def runs_of(rollout):
    """The index of each run of one env's steps that has no padding."""
    filled = rollout.get("filled", torch.ones(rollout.shape, dtype=torch.bool))
    for env in product(*map(range, rollout.shape[:-1])):
        for is_filled, run in groupby(range(rollout.shape[-1]), filled[env].tolist().__getitem__):
            if is_filled:
                times = list(run)
                yield (*env, slice(times[0], times[-1] + 1))


def entries(data):
    """Every entry as plain values, and a lazy stack as a list of its members."""
    if isinstance(data, torch.Tensor) or is_non_tensor(data):
        return data.tolist()
    if isinstance(data, LazyStackedTensorDict):
        return [entries(member) for member in data.copy().unbind(data.stack_dim)]
    return {name: entries(value) for name, value in data.items()}


def odd_rollout():
    """Two envs with a state, texts, and an agent with keys of its own."""
    rollout = Arena(batch=(2,)).rollout(7, break_when_any_done=False)
    numbers = torch.arange(1, 15).reshape(2, 7)
    for side in rollout, rollout["next"]:
        texts = torch.stack([NonTensorData(f"step {i}") for i in range(14)]).reshape(2, 7)
        side.update({"state": {"map": torch.rand(2, 7, 3)}, "text": texts})
        own = {"lidar": {"range": numbers.to(torch.uint16)}, "none": torch.ones(2, 7, 0)}
        side["agents"].unbind(2)[1].update(own | {"text": texts})
    return rollout


def random_lists(shape, *item):
    lengths = torch.randint(4, shape)
    return ms.Ragged(torch.randint(1, 9, (int(lengths.sum()), *item)).float(), lengths)


def with_lists(rollout):
    """Adds lists: at the root, for all agents, in a nested node, and for the last agent alone."""
    for side in rollout, rollout["next"]:
        group = side["agents"]
        side["lists"] = random_lists(side.shape)
        group["lists"] = random_lists(group.shape, 2)
        group["near", "lists"] = random_lists(group.shape)
        if isinstance(group, LazyStackedTensorDict):
            group[..., -1]["own_lists"] = random_lists(side.shape, 3)
    return rollout


def with_few_flags(rollout):
    """Takes flags and rewards from the second agent, which then goes by what is left."""
    rollout["next", "reward"] = torch.randint(5, (*rollout.shape, 1)).float()
    for side in rollout, rollout["next"]:
        for name in "mask", "observed", "occupant", "terminated", "reward":
            side["agents"][..., 1].pop(name, None)
    return rollout
