"""The view with one dense tensordict per kind."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec.data.errors import Code, SpecError, show_some
from marlspec.data.teams import dense_form, entries_of
from marlspec.data.values import describe, tensordict_of
from marlspec.envs.base import EnvBase
from marlspec.envs.interface import agent_names, is_lazy_group, named_kinds
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import take
from marlspec.views.kind import fault
from marlspec.views.team import Team, as_nested, leading_of, leading_of_dense


class ByKind:
    """A team's data as one dense entry per kind, without padding.

    The entries have the kinds' names, or else are `"kind_0"`, `"kind_1"`, ..., in the order of the
    kinds' first members. Each has its members along the agent dim, in the team's order.

    Data may have any leading dims and any subset of the keys. A key that the spec lacks is carried
    along for each kind whose members all hold it in one shape and dtype, and otherwise left out.

    Args:
        stack: A stack of composites, or an env, whose `kinds` give the names. A dense composite is
            one kind along its last dim.
        group: The env's group.
        members: The positions of each kind's members, by its name. Named kinds stay apart even
            where their specs are equal.

    Attributes:
        spec: The spec of the dense form.
        specs: By kind's name, one agent's spec.
        members: By kind's name, the agents' positions.

    Raises:
        SpecError: If the spec has a dynamic dim, or a stack of unlike members inside a member; or
            unless each member is of one named kind, whose members have equal specs.

    >>> from marlspec import UnboundedContinuousTensorSpec as Real
    >>> scout, tank = CompositeSpec(observation=Real(3)), CompositeSpec(observation=Real(5))
    >>> team = torch.stack([scout, tank, scout])
    >>> ByKind(team)(team.rand((10,)))["kind_0", "observation"].shape
    torch.Size([10, 2, 3])
    >>> ByKind(team, members={"scout": [0, 2], "tank": [1]}).specs["tank"] == tank
    True
    """

    def __init__(
        self,
        stack: TensorSpec | EnvBase,
        group: str = "agents",
        *,
        members: Mapping[str, Iterable[int]] | None = None,
    ) -> None:
        if isinstance(stack, EnvBase):
            spec = stack.agent_spec(group)
            if members is None:
                members = named_kinds(stack, group)
            team = Team(spec, members, is_lazy_group(stack, group), agent_names(stack)[group])
        elif group == "agents":
            team = Team(stack, members)
        else:
            raise TypeError(f"expected a group only with an env, found {group!r} with a spec")
        self._team, self._kinds = team, dict(zip(team.names, team.kinds))
        self._shape = team.shape[: team.dim]
        entries = {name: kind.spec.clone() for name, kind in self._kinds.items()}
        self.spec = CompositeSpec(entries, shape=self._shape, device=team.device)
        self.specs: dict[str, CompositeSpec] = {
            name: take(spec, team.dim, 0) for name, spec in entries.items()
        }
        self.members = {name: list(kind.members) for name, kind in self._kinds.items()}

    def __call__(self, data: TensorDictBase) -> TensorDict:
        """The dense form of `data`. It may share memory with that, for all kinds or for none."""
        blocks, lead = self._team.split(data)
        axis, batch = len(lead.shape) + self._team.dim, (*lead.shape, *self._shape)
        laid_out: Callable[[Tensor], Tensor]
        if not axis and self._team.holds_as_they_lie(data):
            laid_out = _as_it_is
        elif len(blocks) == 1:
            laid_out = Tensor.contiguous
        else:
            # Else a write in place would reach just those kinds that happen to need no copy.
            laid_out = _copy
        dense = {name: dense_form(b, axis, laid_out) for name, b in zip(self._kinds, blocks)}
        return tensordict_of(dense, batch, lead.device, lead.names_for(len(batch)))

    def inverse(self, dense: TensorDictBase | Mapping[str, Any]) -> TensorDictBase:
        """The team's data from a tensordict or a dict of kinds.

        It has the form of the env's group, or of the spec that came with `members`, which for
        `env.agent_spec()` is always lazy. For a spec alone it is lazy unless there is one kind.
        The members of a kind that `dense` lacks get no entries.

        Raises:
            SpecError: If an entry doesn't fit. Also if the group is dense and its kinds differ in
                keys, shapes or dtypes, since it can't hold an entry for only some agents.
        """
        given = entries_of(dense)
        if given is None:
            raise SpecError(f"expected a tensordict or a dict of kinds, found {describe(dense)}")
        for name in given:
            if name not in self._kinds:
                problem = f"expected only the kinds {show_some(list(self._kinds))}"
                raise fault((str(name),), problem, code=Code.UNDECLARED)
        parts = {name: as_nested(part) for name, part in given.items()}
        filled = [(self._kinds[name], part) for name, part in parts.items() if list(part.keys())]
        if filled:
            lead = leading_of_dense(filled)
        else:
            batch = tuple(getattr(dense, "batch_size", ()))
            lead = leading_of(dense, batch[: len(batch) - len(self._shape)])
        blocks = [
            kind.read(parts.get(name, {}), lead, (name,)) for name, kind in self._kinds.items()
        ]
        return self._team.join(blocks, lead)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._team!r})"


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
