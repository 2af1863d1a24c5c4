"""The data of a step as columns, which is how the parts of this package hand it to each other."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor
from torch import Tensor

from marlspec.data.errors import Key
from marlspec.data.ragged import Ragged, emptied
from marlspec.data.teams import members_of
from marlspec.data.values import MISSING, unwrap_objects, whole_shape, widened, wrap_objects

if TYPE_CHECKING:
    from marlspec.data.step_form import StepForm

Address = tuple[Key, int]
"""A key from the root, and the number of the kind that holds it. The root's number is 0."""
Objects: TypeAlias = list[Any]
"""For each agent, an entry that is no row of a tensor, such as its texts; or `MISSING`."""
Column: TypeAlias = Tensor | Objects
"""One key of one kind: a tensor or a `Ragged` of shape `(agents, *envs, ...)`, or objects."""
Columns = dict[Address, Column]
Keys = frozenset[Key]

NEXT: Key = ("next",)
NO_KEYS: Keys = frozenset()


class Step(NamedTuple):
    """The input or the result of a step. Nothing in it is ever written in place.

    Attributes:
        columns: The root counts as a kind of one agent.
        form: How they lie in a tensordict.
        next: What a policy wrote under `"next"`.
    """

    columns: Columns
    form: "StepForm"
    next: "Step | None" = None

    def tensordict(self, *, copy: bool = True) -> TensorDictBase:
        """The data for user code, which may write into it. Only a step's last use needs no copy."""
        data = self.form.join(self.columns, copy=copy)
        if self.next is not None:
            data.set("next", self.next.tensordict(copy=copy))
        return data

    def root(self, name: str) -> Any:
        """An entry at the root, or `None`."""
        if self.form.is_lazy:
            return self.tensordict(copy=False).get(name, None)
        column = self.columns.get(((name,), 0))
        return None if column is None else column[0]

    def keys(self) -> set[Key]:
        """Those of all leaves, whichever agents have them."""
        return {key for key, _ in self.columns}

    def without(self, keys: Keys) -> "Step":
        """The step less the leaves under these keys, and with `NEXT`, less what is there."""
        columns = {address: x for address, x in self.columns.items() if address[0] not in keys}
        return Step(columns, self.form, None if NEXT in keys else self.next)

    def detached(self) -> "Step":
        columns = {address: _detached(column) for address, column in self.columns.items()}
        return Step(columns, self.form, self.next and self.next.detached())


def over(old: Step, new: Step, not_old: Keys = NO_KEYS, not_new: Keys = NO_KEYS) -> Step:
    """The entries of `new` over those of `old`, each less some keys, in the form of `new`."""
    old = new.form.read(old.without(not_old) if not_old else old)
    new = new.without(not_new) if not_new else new
    written = over(old.next, new.next) if old.next and new.next else old.next or new.next
    return Step(old.columns | new.columns, new.form, written)


def where(envs: Tensor, new: Step, old: Step) -> Step:
    """`new` in these envs of the batch, and elsewhere `old`, as far as that has the entries."""
    form = new.form
    columns, others = dict(new.columns), form.read(old).columns
    for address, column in new.columns.items():
        other = others.get(address, column)
        if other is column:
            continue
        rows = form.rows_of(envs, address[1])
        if isinstance(column, Tensor) and isinstance(other, Tensor):
            columns[address] = _where(rows, column, other)
        else:
            flags = rows.expand(len(column), *rows.shape[1:])
            columns[address] = list(map(_where, flags, members_of(column), members_of(other)))
    return Step(columns, form)


def _where(flags: Tensor, new: Any, old: Any) -> Any:
    """`torch.where` on two entries, with flags for their first dims."""
    if not flags.ndim:
        return new if flags or old is MISSING else old
    if new is MISSING or old is MISSING:
        return new
    if isinstance(new, Tensor):
        if not isinstance(old, Tensor) or whole_shape(old) != whole_shape(new):
            return new
        return new.where(widened(flags, new).to(new.device), old)
    if isinstance(old, Tensor) or old.shape != new.shape:
        return new
    if is_non_tensor(new):
        objects = (unwrap_objects(value, new.shape) for value in (new, old))
        return wrap_objects(np.where(widened(flags, new).numpy(force=True), *objects))
    return new.where(widened(flags, new).expand(new.shape), old)


def _detached(column: Column) -> Column:
    if isinstance(column, Tensor):
        return column.detach() if column.requires_grad else column
    return [x if x is MISSING or is_non_tensor(x) else x.detach() for x in column]


def copy_of(column: Column) -> Column:
    """A contiguous copy."""
    if type(column) is Tensor:
        return column.clone() if column.is_contiguous() else column.contiguous()
    if isinstance(column, Tensor):
        return column.clone()
    return [entry if entry is MISSING else entry.clone() for entry in column]


def blank_of(value: Any) -> Any:
    """Zeros in the form of a column or an entry; or empty lists, or `None` for non-tensor data."""
    if isinstance(value, list):
        return [entry if entry is MISSING else blank_of(entry) for entry in value]
    if isinstance(value, Ragged):
        return emptied(value, torch.tensor(True))
    if is_non_tensor(value):
        return wrap_objects(np.full(value.shape, None))
    return torch.zeros_like(value)
