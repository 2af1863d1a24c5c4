"""The verbs that every spec answers, written once over a few steps that each kind of spec has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from marlspec.data import shapes
from marlspec.data.errors import Place, SpecError, Violation, show_some
from marlspec.data.kinds import Kinds
from marlspec.data.layout import Column, Found, Layout, Node
from marlspec.data.shapes import Shape, ShapeLike
from marlspec.data.teams import Values, holders, members_of
from marlspec.data.values import has_tensors
from marlspec.specs import indexing
from marlspec.specs.audit import Audit, FormAudit
from marlspec.specs.cache import Cached
from marlspec.specs.indexing import Selection

if TYPE_CHECKING:
    from marlspec.specs.leaves.base import Leaf

Device = torch.device | str | int
Columns = list[Column["Leaf"]]


def as_device(device: Device) -> torch.device:
    """The device as tensors report it, so `cuda` gets its number and `cpu:0` loses it."""
    device = torch.device(device)
    return torch.device("cpu") if device.type == "cpu" else torch.empty(0, device=device).device


class TensorSpec(ABC):
    """The base of all specs. Leaves, composites and stacks have the same methods."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """The shape of a value, with -1 where sizes vary. For a composite, its batch size."""

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype | None:
        """The dtype of a value; `None` for composites and non-tensor data."""

    @property
    @abstractmethod
    def device(self) -> torch.device | None:
        """Where values are made. A composite may leave that to its entries."""

    @property
    @abstractmethod
    def is_dynamic(self) -> bool:
        """Whether any dim inside may have any size. A stack that is only uneven is not dynamic."""

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    # Making values

    def rand(
        self, shape: ShapeLike = (), *, mask: Any = None, generator: torch.Generator | None = None
    ) -> Any:
        """Draws a random value in the spec.

        Args:
            shape: Batch dims to put in front.
            mask: Which options of a discrete spec are legal: bools along the last dim, or for a
                composite a tensordict of them. Entries that it lacks are drawn freely.
            generator: The source of randomness, instead of torch's global one.

        Returns:
            A tensor for a leaf, a tensordict for a composite, and a lazy one for a stack of them.

        Raises:
            SpecError: If the mask has the wrong form, or leaves a row nothing legal.
        """
        lead, layout = _lead(shape), self._columns()
        masks = {} if mask is None else self._masks(mask, lead)
        drawn = {
            i: column.leaf._rand(column.at(lead), masks.get(i), generator)
            for i, column in enumerate(layout.columns)
        }
        return layout.join(drawn, lead)

    def zero(self, shape: ShapeLike = ()) -> Any:
        """A value filled with 0, with `shape` in front. It need not be in the spec."""
        return self._filled(_lead(shape), 0)

    def one(self, shape: ShapeLike = ()) -> Any:
        """A value filled with 1, with `shape` in front. It need not be in the spec."""
        return self._filled(_lead(shape), 1)

    # Checking values

    def is_in(self, x: Any) -> bool:
        """Whether `x` has the spec's keys, shapes, dtypes and values. Never raises.

        Extra leading dims and extra keys are fine. NaN is in no spec.
        """
        return self._audited(x, Audit()).passed()

    def violations(self, x: Any) -> list[Violation]:
        """Every fault of `x`, by member and key. Empty exactly when `is_in(x)`."""
        return self._audited(x, Audit()).violations()

    def assert_is_in(self, x: Any) -> None:
        """Raises `SpecError` with the first few violations, if there are any."""
        self._audited(x, Audit()).raise_any()

    def type_check(self, x: Any, key: Any = None) -> None:
        """Like `assert_is_in`, for keys, shapes and dtypes but not values.

        With a `key`, only that entry is checked, and `x` is the entry or the whole tensordict.
        """
        self._audited(x, FormAudit()).raise_any()

    # Converting values

    def project(self, x: Any) -> Any:
        """The nearest value in the spec, from any dtype. NaN goes to the value nearest 0."""
        return members_of(self._project([x], Place(lead=self._lead(x) or ())))[0]

    def encode(self, raw: Any) -> Any:
        """Copies arrays, lists, numbers and dicts into tensors of the spec's dtype and device.

        A stack takes a sequence with one item per member, and a one-hot spec takes indices.
        Leading dims are allowed. Bounds are not checked.

        Raises:
            SpecError: For a wrong shape, or a cast that would change an integer's value.
            KeyError: For a key that the spec lacks.
        """
        return members_of(self._encode([raw], Place()))[0]

    def to_numpy(self, x: Any) -> Any:
        """The inverse of `encode`. An uneven stack gives a list with one item per member."""
        return self._to_numpy([x], Place(lead=self._lead(x) or ()))[0]

    def to_json(self) -> str:
        """This spec as strict JSON, which `from_json` reads. A stack stores each kind once."""
        from marlspec.storage import to_json

        return to_json(self)

    # Copies

    def clone(self) -> Self:
        """An equal, unlocked spec that can be changed without changing this one."""
        return self._fork()

    def to(self, dest: Device | torch.dtype) -> Self:
        """This spec on another device, or with another dtype in every leaf."""
        return self._to(dest if isinstance(dest, torch.dtype) else as_device(dest))

    def cpu(self) -> Self:
        """This spec on the CPU."""
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> Self:
        """This spec on a CUDA device."""
        return self.to("cuda" if device is None else f"cuda:{device}")

    # Shapes

    def expand(self, *shape: ShapeLike) -> Self:
        """Broadcasts to the whole new `shape`, in which -1 keeps a dim as it is."""
        return self._expand(self.ndim, tuple(shapes.from_arguments(shape)))

    def unsqueeze(self, dim: int) -> Any:
        """Adds a dim of size 1."""
        dim = shapes.as_dim(dim, self.ndim + 1)
        return self._regroup(dim, dim, (1,))

    def squeeze(self, dim: int | None = None) -> Any:
        """Drops `dim` if its size is 1, or all such dims. The options' dim of a one-hot stays."""
        dims = range(self.ndim) if dim is None else [shapes.as_dim(dim, max(self.ndim, 1))]
        spec = self._fork()
        for each in reversed(dims):
            if each < self._free_ndim and self.shape[each] == 1:
                spec = spec._regroup(each, each + 1, ())
        return spec

    def reshape(self, *shape: ShapeLike) -> Any:
        """The same elements in another shape. A -1 is worked out, unless it is a dynamic dim."""
        start, stop, new = shapes.changed_span(self.shape, shapes.from_arguments(shape))
        return self._regroup(start, stop, new) if new or stop > start else self._fork()

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        """Joins the dims from `start_dim` to `end_dim` into one."""
        if self.ndim == 0:
            return self.unsqueeze(0)
        start, end = shapes.as_dim(start_dim, self.ndim), shapes.as_dim(end_dim, self.ndim)
        if start > end:
            raise IndexError(f"expected start_dim <= end_dim, found {start_dim} and {end_dim}")
        return self._fork() if start == end else self._regroup(start, end + 1, (-1,))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Any:
        """Splits `dim` into dims of the given sizes."""
        dim = shapes.as_dim(dim, self.ndim)
        return self._regroup(dim, dim + 1, tuple(shapes.as_shape(sizes)))

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        """One spec for each position along `dim`."""
        dim = shapes.as_dim(dim, self.ndim)
        return tuple(self._take(dim, i) for i in range(self._fixed_size(dim)))

    def __getitem__(self, index: Any) -> Any:
        items = indexing.index_items(index, self.ndim)
        arrays = [item for item in items if isinstance(item, np.ndarray)]
        if len(arrays) > 1 or any(array.ndim > 1 for array in arrays):
            return self._pick(items)
        spec, dim = self._fork(), 0
        for item in items:
            if item is None:
                spec = spec.unsqueeze(dim)
            elif not indexing.is_everything(item):
                spec = spec._take(dim, indexing.select(item, spec.shape[dim]))
            if not isinstance(item, int):
                dim += 1
        return spec

    def __len__(self) -> int:
        if not self.shape or self.shape[0] == -1:
            raise TypeError(f"a spec of shape {tuple(self.shape)} has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind(0))

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorSpec):
            return NotImplemented
        return self._signature() == other._signature()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from marlspec.specs.stacking import stack_specs

        return stack_specs(*args, **(kwargs or {})) if func is torch.stack else NotImplemented

    # Shared steps

    def _columns(self) -> "Layout[Leaf]":
        """The layout of this spec's values, with a column for each leaf of each kind."""

        def lay_out() -> "Layout[Leaf]":
            columns: Columns = []
            return Layout(self._node(Place(), columns), columns)

        if "_cached_columns" not in self.__dict__:
            self._cached_columns: Cached[Layout[Leaf]] = Cached()
        return self._cached_columns.get(lay_out)

    def _fixed_size(self, dim: int) -> int:
        """The size of a dim that is to be taken apart."""
        if self.shape[dim] == -1:
            raise SpecError(f"can't unbind dim {dim} of shape {tuple(self.shape)}: its size varies")
        return self.shape[dim]

    def _filled(self, lead: Shape, value: float) -> Any:
        layout = self._columns()
        filled = {i: c.leaf._full(c.at(lead), value) for i, c in enumerate(layout.columns)}
        return layout.join(filled, lead)

    def _masks(self, mask: Any, lead: Shape) -> dict[int, torch.Tensor | None]:
        """Each column's masks. To be split among members, they have all leading dims or none."""
        layout, audit = self._columns(), Audit()
        strays: list[Place] = []
        found: Found | None = None
        with suppress(SpecError):
            found = layout.split(mask, lead, strays=strays) if lead else None
        if found is None or not all(
            layout.columns[i].leaf._masks_have_lead(masks, layout.columns[i].at(lead))
            for i, masks in found.items()
        ):
            strays = []
            found = layout.split(mask, strays=strays)
        if strays:
            at = strays[0]
            depth = len(at.key) - 1
            beside = [c.key[depth] for c in layout.columns if c.key[:depth] == at.key[:-1]]
            raise unknown_key(at, 0, list(dict.fromkeys(beside)))
        masks = {
            i: layout.columns[i].leaf._read_masks(values, layout.columns[i].at(lead), audit)
            for i, values in found.items()
        }
        audit.raise_any()
        return masks

    def _audited(self, x: Any, audit: Audit) -> Audit:
        self._audit([x], Place(lead=self._lead(x) or ()), audit)
        return audit

    def _encoded_lead(self, value: Any) -> Shape | None:
        """`_lead` of what `_encode` gave. Without tensors, a value can take on any leading dims."""
        lead = self._lead(value)
        return lead if lead or has_tensors(value) else None

    def _pick(self, items: list[Any]) -> Any:
        """Indexing by arrays that span several dims, as a choice among flat positions."""
        while indexing.is_everything(items[-1]):
            items.pop()
        span = sum(map(indexing.dims_used, items))
        picked = indexing.positions(items, self.shape[:span])
        flat = self._regroup(0, span, (-1,))._take(0, picked.flatten().tolist())
        return flat._regroup(0, 1, tuple(picked.shape))

    # The steps that leaves, composites and stacks each define. Those on data take a value for
    # each member of a `Place`, so that a stack can pass a whole kind down in one call.

    _leaves_only = True
    """Whether values are tensors, not tensordicts."""
    _is_stack = False

    @property
    def _free_ndim(self) -> int:
        """How many leading dims may be reshaped and indexed."""
        return self.ndim

    @property
    def _uneven_dim(self) -> int | None:
        """`stack_dim` if values are lists of tensors."""
        return None

    def _key_order(self) -> Hashable:
        """What may differ between equal specs, and must survive a copy."""
        return None

    def _replica(self) -> Self:
        """A `_fork` that is locked where this spec is."""
        return self

    @abstractmethod
    def _signature(self) -> Hashable:
        """A snapshot that is equal exactly for equal specs."""

    @abstractmethod
    def _fork(self) -> Self:
        """A copy that shares only what can't be changed."""

    @abstractmethod
    def _to(self, dest: torch.device | torch.dtype) -> Self: ...

    @abstractmethod
    def _expand(self, ndim: int, sizes: Shape) -> Self:
        """Broadcasts the first `ndim` dims to `sizes`."""

    @abstractmethod
    def _regroup(self, start: int, stop: int, sizes: Shape) -> Any:
        """Reshapes the dims from `start` up to `stop` to `sizes`."""

    @abstractmethod
    def _take(self, dim: int, selection: Selection) -> Any:
        """Indexes one dim. The result shares only what can't be changed."""

    @abstractmethod
    def _alike_along(self, dim: int) -> Kinds:
        """The positions of a dim, sorted such that `_take` gives the same for all of a kind."""

    @abstractmethod
    def _lead(self, x: Any) -> Shape | None:
        """The dims that `x` has in front of this spec's, if `x` tells."""

    @abstractmethod
    def _node(self, at: Place, columns: Columns) -> Node:
        """This spec as a part of a layout. Its leaves are added to `columns`."""

    @abstractmethod
    def _audit(self, values: Values, at: Place, audit: Audit) -> None: ...

    @abstractmethod
    def _project(self, values: Values, at: Place) -> Values: ...

    @abstractmethod
    def _encode(self, values: Values, at: Place) -> Values: ...

    @abstractmethod
    def _to_numpy(self, values: Values, at: Place) -> list[Any]: ...


def on_present(step: Callable[[Values, Place], Values], values: Values, at: Place) -> list[Any]:
    """Each member's result of `step`, which is applied to the values that aren't `MISSING`."""
    present = holders(values)
    if len(present) == len(values):
        return list(members_of(step(values, at)))
    results = list(members_of(values))
    stepped = step([results[i] for i in present], at.only(present))
    for i, result in zip(present, members_of(stepped)):
        results[i] = result
    return results


def unknown_key(at: Place, member: int, known: Sequence[str]) -> KeyError:
    return KeyError(
        str(at.violation(member, f"unknown; the keys are: {show_some(known, 20) or 'none'}"))
    )


def _lead(shape: ShapeLike | None) -> Shape:
    if shape is None or (isinstance(shape, tuple) and not shape):
        return ()
    return tuple(shapes.concrete(shapes.as_shape(shape)))
