"""The view with one dense tensordict per kind."""

from collections.abc import Iterable, Mapping
from typing import Any

from tensordict import TensorDict, TensorDictBase

from marlspec.data.errors import Code, SpecError, fault, show_some
from marlspec.data.teams import entries_of
from marlspec.data.values import describe
from marlspec.envs.base import EnvBase
from marlspec.envs.interface import agent_names, is_lazy_group, named_kinds
from marlspec.specs.base import TensorSpec
from marlspec.specs.composite import CompositeSpec
from marlspec.specs.interface import take
from marlspec.views.dense import Leading, leading_of_dense
from marlspec.views.team import Team


class ByKind:
    """A team's data as one dense entry per kind, without padding.

    The entries have the kinds' names, or else are `"kind_0"`, `"kind_1"`, ..., in the order of the
    kinds' first members. Each has its members along the agent dim, in the team's order.

    Data may have any leading dims and any subset of the keys. A key that the spec lacks is carried
    along. The members of a kind must all hold it in one shape and dtype, or all lack it.

    A leaf with a dynamic dim is a `Ragged`, in the dense form and after `inverse`. It may also come
    in as a plain tensor, whose lists have one length, as a list of tensors, or in a lazy stack.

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
        SpecError: If the spec has a stack of unlike members inside a member; or unless each member
            is of one named kind, whose members have equal specs.

    >>> import torch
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
        self._team, self._forms = team, dict(zip(team.names, team.forms))
        self._shape = team.shape[: team.dim]
        entries = {name: form.spec.clone() for name, form in self._forms.items()}
        self.spec = CompositeSpec(entries, shape=self._shape, device=team.device)
        self.specs: dict[str, CompositeSpec] = {
            name: take(spec, team.dim, 0) for name, spec in entries.items()
        }
        self.members = {name: list(form.members) for name, form in self._forms.items()}

    def __call__(self, data: TensorDictBase) -> TensorDict:
        """The dense form of `data`. Its leaves are views or copies, as those of `reshape` are.

        Raises:
            SpecError: If an entry doesn't fit its spec, or the members of a kind differ in one.
        """
        parts, lead = self._team.parts_of(data)
        return lead.tensordict(dict(zip(self._forms, parts)), self._shape)

    def inverse(self, dense: TensorDictBase | Mapping[str, Any]) -> TensorDictBase:
        """The team's data from a tensordict or a dict of kinds.

        For a view of an env, the result is dense or lazy as that env's group is. For a view of a
        spec with `members`, it is lazy if the spec is, as `env.agent_spec()` always is. For a spec
        alone, it is lazy unless there is one kind. The members of a kind that `dense` lacks get no
        entries.

        Raises:
            SpecError: If an entry doesn't fit. Also if the group is dense and its kinds differ in
                keys, shapes or dtypes, since it can't hold an entry for only some agents.
        """
        given = entries_of(dense)
        if given is None:
            raise SpecError(f"expected a tensordict or a dict of kinds, found {describe(dense)}")
        filled = {}
        for name, part in given.items():
            if name not in self._forms:
                problem = f"expected only the kinds {show_some(list(self._forms))}"
                raise fault((str(name),), problem, code=Code.UNDECLARED)
            part = self._forms[name].nested(part)
            if entries_of(part):
                filled[name] = part
        if filled:
            lead = leading_of_dense([(self._forms[name], part) for name, part in filled.items()])
        else:
            batch = tuple(getattr(dense, "batch_size", ()))
            lead = Leading.of(dense, batch[: len(batch) - len(self._shape)])
        forms = self._forms.items()
        parts = [form.read(filled.get(name, {}), lead, (name,)) for name, form in forms]
        return self._team.join(parts, lead)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._team!r})"
