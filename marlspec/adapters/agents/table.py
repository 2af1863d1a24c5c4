"""The places that an adapted env has for agents, and who is in them."""

import heapq
import math
import operator
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from gymnasium import Env, Space, spaces

from marlspec.adapters.spaces import codec_for
from marlspec.adapters.spaces.codec import Codec
from marlspec.adapters.spaces.leaves import ObjectCodec
from marlspec.adapters.spaces.records import FieldsCodec
from marlspec.data.errors import SpecError, show_id
from marlspec.data.values import MISSING, describe
from marlspec.envs.agents import Groups
from marlspec.specs.leaves.interface import choices_of, takes_mask

_WRAPPING = {"observation", "action_mask"}


@dataclass(frozen=True)
class Slots:
    """Room for `count` agents with these spaces, in an env whose agents aren't known up front.

    Slots are named `slot_0`, `slot_1` and so on in `env.groups`. A newcomer takes a slot of its
    kind that was free before this step, and the slot's flags start afresh. If there is none, a
    `SpecError` names the agent and says how to make room.

    `env.occupants` says who is where, with `None` for a free slot. A leaver is still listed in the
    step in which it leaves. In the data, `"occupant"` numbers a slot's agents from 1 in each
    episode, and is 0 until the first one comes.
    """

    count: int
    observation_space: Space[Any]
    action_space: Space[Any]

    def __post_init__(self) -> None:
        if operator.index(self.count) < 1:
            raise SpecError(f"expected a count of at least 1 slot, found {self.count}")


class AgentCodecs:
    """How the observations and actions of agents with two given spaces are converted."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        self.spaces = observation_space, action_space
        self.action = codec_for(action_space)
        self.takes_masks = any(takes_mask(leaf) for _, leaf in self.action.leaves)
        names = set(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else ()
        self.sees_mask = self.takes_masks and "action_mask" in names
        if self.sees_mask and _is_over_combinations(observation_space["action_mask"], self.action):
            self.sees_mask = False  # We mask each choice by itself, so it stays in the observation.
        self.is_wrapped = self.sees_mask and names == _WRAPPING
        inner = observation_space["observation"] if self.is_wrapped else observation_space
        self.observation = codec_for(inner)
        self.object_spaces = _object_spaces(self.observation)
        self.kind = self.observation, self.action, self.sees_mask, self.is_wrapped
        # A custom space may well contain such dicts itself.
        is_custom = isinstance(self.observation, ObjectCodec) and not isinstance(inner, spaces.Text)
        self._may_wrap = not (is_custom or "action_mask" in names or names == {"observation"})

    def wraps(self, observation: Any) -> bool:
        """Whether an observation holds the real one beside a mask, declared so or not."""
        return self.is_wrapped or (
            self._may_wrap and isinstance(observation, Mapping) and observation.keys() == _WRAPPING
        )


def _is_over_combinations(mask_space: Space[Any], action: Codec) -> bool:
    """Whether a mask has a value for each combination of an action's choices."""
    leaves = [leaf for _, leaf in action.leaves if takes_mask(leaf)]
    sizes = [size for leaf in leaves for size in choices_of(leaf).sizes]
    if mask_space.shape is None or len(sizes) < 2:
        return False
    return math.prod(mask_space.shape) == math.prod(sizes) != sum(sizes)


def _object_spaces(codec: Codec) -> list[Any]:
    """For each leaf, its space if it is non-tensor data, else `None`."""
    if isinstance(codec, FieldsCodec):
        return [space for field in codec.fields for space in _object_spaces(field)]
    return [codec.space] if isinstance(codec, ObjectCodec) else [None] * len(codec.leaves)


@dataclass(eq=False)
class Slot:
    """One position of one group."""

    name: Hashable
    """Its id in `env.groups`: the agent's own, unless it is open."""
    codecs: AgentCodecs
    group: str = ""
    position: int = 0
    agent: Any = MISSING
    """Whose rewards and infos go here; `MISSING` in a free slot."""
    occupant: int = 0
    present: bool = False
    leaving: bool = False
    acts: bool = False
    observed: bool = False
    terminated: bool = False
    truncated: bool = False
    reward_shape: tuple[int, ...] = (1,)

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class AgentTable:
    """Gives agents their slots as they join, and frees those after they have left.

    Attributes:
        slot_of: The slot of each agent who has one now.
        has_open_slots: Whether any agent of a kind may take a slot, as with `Slots`.
        ever_present: Those who have been in this episode.
    """

    def __init__(
        self, env: Any, roster: Any, first_agents: Sequence[Any], has_reward_spaces: bool
    ) -> None:
        self._env = env
        self._codecs: dict[tuple[int, int], AgentCodecs] = {}
        if roster is None:
            roster = getattr(env, "possible_agents", None)
            if roster is None:
                raise SpecError(
                    "the env has no possible_agents: pass roster= with a list of ids, a list of "
                    "Slots, or a number of slots for each kind of agent"
                )
        elif isinstance(roster, Integral) and not isinstance(roster, bool):
            if not first_agents:
                raise no_agents(env)
            kinds = {codecs.kind: codecs for codecs in map(self._codecs_of, first_agents)}
            roster = [Slots(int(roster), *codecs.spaces) for codecs in kinds.values()]
        elif isinstance(roster, Slots):
            roster = [roster]
        if isinstance(roster, str | bool) or not hasattr(roster, "__iter__"):
            raise TypeError(f"expected ids, Slots or a number as the roster, found {roster!r}")
        entries = list(roster)
        declared = [entry for entry in entries if isinstance(entry, Slots)]
        if not entries and roster is getattr(env, "possible_agents", None):
            raise no_agents(env)
        if not entries or 0 < len(declared) < len(entries):
            raise SpecError(f"expected a roster of only ids or only Slots, found {entries!r}")
        self.has_open_slots = bool(declared)
        if declared:
            each = [(s.count, AgentCodecs(s.observation_space, s.action_space)) for s in declared]
            kinds_in_order = [codecs for count, codecs in each for _ in range(count)]
            self.slots = [Slot(f"slot_{i}", codecs) for i, codecs in enumerate(kinds_in_order)]
        else:
            if len(set(entries)) < len(entries):
                twice = next(agent for agent in entries if entries.count(agent) > 1)
                raise SpecError(f"agent {show_id(twice)} is listed twice")
            self.slots = [Slot(agent, self._codecs_of(agent)) for agent in entries]
        if has_reward_spaces:
            self._shape_rewards(first_agents)
        self._codecs.clear()
        self._numbers = {slot: number for number, slot in enumerate(self.slots)}
        self.clear()

    def clear(self) -> None:
        """Empties all slots for a new episode."""
        for slot in self.slots:
            slot.agent, slot.occupant = MISSING if self.has_open_slots else slot.name, 0
            slot.present = slot.leaving = slot.terminated = slot.truncated = False
        self.slot_of = {} if self.has_open_slots else {slot.name: slot for slot in self.slots}
        self.ever_present: set[Any] = set()
        self._free: dict[Hashable, list[int]] = {}
        """For each kind, a heap of the numbers of its free slots."""
        if self.has_open_slots:
            for number, slot in enumerate(self.slots):
                self._free.setdefault(slot.codecs.kind, []).append(number)

    def release(self) -> None:
        """Frees the slots of those who left in the step before."""
        for slot in self.slots:
            if slot.leaving:
                slot.leaving = False
                if self.has_open_slots:
                    del self.slot_of[slot.agent]
                    slot.agent = MISSING
                    heapq.heappush(self._free[slot.codecs.kind], self._numbers[slot])

    def admit(self, agent: Any) -> Slot:
        """The slot of an agent who is in the env, which it takes if it is new."""
        slot = self.slot_of.get(agent) or self._free_slot(agent)
        if not slot.present:
            slot.agent, slot.present = agent, True
            slot.occupant += 1
            self.slot_of[agent] = slot
            self.ever_present.add(agent)
        return slot

    def codecs_now(self, agents: Sequence[Any]) -> list[AgentCodecs]:
        """Each agent's codecs, by the spaces that the env gives for it now."""
        found = list(map(self._codecs_of, agents))
        self._codecs.clear()
        return found

    def has_room_for(self, agents: Sequence[Any]) -> bool:
        """Whether there is a free slot of its kind for each of these agents."""
        wanted = Counter(codecs.kind for codecs in self.codecs_now(agents))
        return all(len(self._free.get(kind, ())) >= count for kind, count in wanted.items())

    def _free_slot(self, agent: Any) -> Slot:
        who = f"agent {show_id(agent)}"
        if not self.has_open_slots:
            raise SpecError(
                f"{who} joined, but has no slot: add it to possible_agents or to the roster, or "
                "pass roster=[Slots(count, observation_space, action_space)]"
            )
        codecs = AgentCodecs(*self._spaces_of(agent))
        if free := self._free.get(codecs.kind):
            return self.slots[heapq.heappop(free)]
        if fitting := [slot for slot in self.slots if slot.codecs.kind == codecs.kind]:
            raise SpecError(
                f"{who} joined, but all {len(fitting)} slots of its kind are taken: "
                "give the roster more slots"
            )
        raise SpecError(
            f"{who} joined, but there is no slot for its kind: add "
            f"Slots(count, {codecs.spaces[0]}, {codecs.spaces[1]}) to the roster"
        )

    def _codecs_of(self, agent: Any) -> AgentCodecs:
        pair = self._spaces_of(agent)
        identity = id(pair[0]), id(pair[1])
        if identity not in self._codecs:
            self._codecs[identity] = AgentCodecs(*pair)
        return self._codecs[identity]

    def _spaces_of(self, agent: Any) -> tuple[Any, Any]:
        env = self._env
        return _space(env, "observation_space", agent), _space(env, "action_space", agent)

    def _shape_rewards(self, first_agents: Sequence[Any]) -> None:
        """An open slot goes by the first agent of its kind, or if the reset had none, of any."""
        if self.has_open_slots and not first_agents:
            return
        firsts = {self._codecs_of(a).kind: a for a in reversed(first_agents) if self.has_open_slots}
        for slot in self.slots:
            agent = (
                firsts.get(slot.codecs.kind, first_agents[0]) if self.has_open_slots else slot.name
            )
            slot.reward_shape = tuple(self._env.reward_space(agent).shape or (1,))


def place_in_groups(slots: Sequence[Slot], groups: Groups) -> dict[str, list[Slot]]:
    """Gives each slot its group and position, and returns the slots of each group."""
    by_name = {slot.name: slot for slot in slots}
    placed = {group: [by_name[name] for name in names] for group, names in groups.items()}
    for group, own in placed.items():
        for position, slot in enumerate(own):
            slot.group, slot.position = group, position
    return placed


def no_agents(env: Any) -> SpecError:
    """The error for a reset after which nobody is there."""
    if env.agents:
        found, cure = "that all have finished", "clear terminations and truncations there"
    elif env.agents is getattr(env, "possible_agents", None):
        found, cure = "env.agents empty", "it must be a copy of possible_agents, not the same list"
    else:
        found, cure = "env.agents empty", "reset() must list there the agents who start"
    return SpecError(f"expected agents after the env's reset(), found {found}: {cure}")


def _space(env: Any, name: str, agent: Any) -> Any:
    method = getattr(env, name, MISSING)
    cure = f"define {name}(self, agent), which returns a Gymnasium space"
    if not callable(method):
        if isinstance(env, Env):
            cure = "for a Gymnasium env, such as RLlib's, use from_gymnasium"
        raise SpecError(f"expected a method as the env's {name}, found {describe(method)}: {cure}")
    try:
        return method(agent)
    except LookupError as error:
        raise SpecError(f"the env has no spaces for agent {show_id(agent)}") from error
    except AttributeError as error:
        # PettingZoo's base classes look into a dict of this name.
        if error.name != f"{name}s":
            raise
        raise SpecError(f"the env has no {name} for agent {show_id(agent)}: {cure}") from error
