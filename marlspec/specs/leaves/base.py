"""What all leaf specs share: shape algebra, checks, conversions and printing."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, reduce
from inspect import signature
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from marlspec.data import shapes
from marlspec.data.arrays import NUMPY_DTYPES, as_numbers, cast, to_array
from marlspec.data.errors import Code, Place, SpecError, Violation, show_dtype
from marlspec.data.kinds import Kinds, crossed, one_kind, sorted_by
from marlspec.data.layout import Column, Node
from marlspec.data.ragged import Ragged, items_of, map_items, map_padded
from marlspec.data.shapes import Shape, ShapeLike
from marlspec.data.teams import Values, members_of, stacked
from marlspec.data.values import MISSING, describe, form_problem, is_plain, whole_shape
from marlspec.specs.audit import Audit
from marlspec.specs.base import Columns, Device, TensorSpec, as_device
from marlspec.specs.indexing import Selection
from marlspec.specs.leaves.choices import Choices

Move = Callable[[Tensor], Tensor]
"""A change of shape, applied to a parameter that broadcasts against the spec's shape."""


_VERBS = ("rand", "zero", "one", "is_in", "project", "encode", "to_numpy")


class Space(SimpleNamespace):
    """A read-only copy of a leaf's `low` and `high`, `n` or `nvec`."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"can't set {name!r}: a leaf spec is immutable")


class Leaf(TensorSpec):
    """An immutable spec of one tensor.

    A subclass defines `_sample`, `_nearest` and `_expected`, and `_arguments` if its constructor
    takes more than a shape. These see *blocks*: values with any leading dims.
    """

    _event_ndim = 0
    """How many trailing dims hold options, and so can't be reshaped or indexed."""

    _overridden: frozenset[str] = frozenset()
    """The public verbs that a user's subclass defines. Whatever holds such a leaf calls them."""

    def __init__(self, shape: ShapeLike, device: Device | None, dtype: torch.dtype | None) -> None:
        if dtype not in NUMPY_DTYPES:
            raise SpecError(f"expected a torch dtype of real numbers or bools, found {dtype!r}")
        self._shape = shapes.as_shape(shape)
        self._device = torch.get_default_device() if device is None else as_device(device)
        self._dtype: Any = dtype

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def dtype(self) -> torch.dtype | None:
        return self._dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def is_dynamic(self) -> bool:
        return -1 in self._shape

    @property
    def space(self) -> Space:
        """Repeats `low` and `high`, `n` or `nvec`, for code that looks for them here."""
        return Space(**{name: getattr(self, name) for name in self._arguments()})

    def clone(self) -> Self:
        return self._with()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        changed = (verb for verb in _VERBS if getattr(cls, verb) is not getattr(TensorSpec, verb))
        cls._overridden = frozenset(changed)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        fields = [f"{name}={_show(value)}" for name, value in self._arguments().items()]
        fields.append(f"shape={tuple(self._shape)}")
        if self._dtype is not None:
            fields.append(f"dtype={show_dtype(self._dtype)}")
        if self._device.type != "cpu":
            fields.append(f"device={self._device}")
        return f"{type(self).__name__}({', '.join(fields)})"

    # What a subclass defines

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments other than shape, device and dtype."""
        return {}

    @abstractmethod
    def _sample(self, shape: Shape, generator: torch.Generator | None) -> Tensor:
        """A random block of this whole shape."""

    @abstractmethod
    def _nearest(self, block: Tensor) -> Tensor:
        """A new block of the closest values in the spec, from any dtype."""

    @abstractmethod
    def _expected(self, position: Shape) -> str:
        """What belongs at a position of a value, for messages."""

    def _corrected(self, block: Tensor) -> Tensor | None:
        """A block that equals this one just where it is in the spec; `None` if all of it must be.

        All checks of values rest on this. A subclass may know a cheaper way than `_nearest`.
        """
        return self._nearest(block)

    def _contains(self, block: Tensor) -> Tensor | None:
        """Which elements, or vectors of options, are in the spec; `None` if all must be."""
        corrected = self._corrected(block)
        return None if corrected is None else corrected == block

    def _moved(self, shape: Shape, move: Move) -> Self:
        """This leaf in a new shape. A subclass with parameters per element moves them too."""
        return self._with(_shape=torch.Size(shape))

    def _placeholder(self, shape: Shape) -> Self:
        """A leaf of this class and dtype for a shape that is usually empty."""
        return self._with(_shape=torch.Size(shape))

    # What a subclass defines if it takes masks

    @property
    def _choices(self) -> Choices | None:
        return None

    @property
    def _choices_ndim(self) -> int:
        """How many trailing dims of a value one row of a mask is about."""
        return self._event_ndim

    def _from_picks(self, picks: Tensor) -> Tensor:
        """A block from one index per choice."""
        own = self._shape[self.ndim - self._choices_ndim :]
        return picks.reshape(picks.shape[:-1] + own).to(self._dtype)

    def _options(self, mask: Tensor) -> Tensor:
        """A mask with one bool per option, if this class has a shorter way to write one."""
        return mask

    # Identity and copies

    @cached_property
    def _identity(self) -> Hashable:
        arguments = [
            (value.shape, to_array(value).tobytes()) if isinstance(value, Tensor) else value
            for value in self._arguments().values()
        ]
        # A user's subclass may keep parameters of its own, which its verbs go by.
        arguments += [repr(item) for item in vars(self).items() if not item[0].startswith("_")]
        return type(self), self._shape, self._dtype, self._device, *arguments

    def _signature(self) -> Hashable:
        return self._identity

    def _with(self, **fields: Any) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **fields)
        copy.__dict__.pop("_identity", None)
        copy.__dict__.pop("_cached_columns", None)
        return copy

    def _fork(self) -> Self:
        return self

    def _to(self, dest: torch.device | torch.dtype) -> Self:
        if isinstance(dest, torch.device):
            return self._with(_device=dest)
        return type(self)(**self._arguments(), shape=self._shape, device=self._device, dtype=dest)

    # Shapes

    @property
    def _free_ndim(self) -> int:
        return len(self._shape) - self._event_ndim

    def _expand(self, ndim: int, sizes: Shape) -> Self:
        shape = (*shapes.expanded(self._shape[:ndim], sizes), *self._shape[ndim:])
        if self._event_ndim and shape[-1] != self._shape[-1]:
            raise self._options_error()
        return self._moved(shape, lambda parameter: parameter)

    def _regroup(self, start: int, stop: int, sizes: Shape) -> Self:
        old = self._shape[start:stop]
        new = shapes.regrouped(old, sizes)
        if stop > self._free_ndim:
            raise self._options_error()

        def move(parameter: Tensor) -> Tensor:
            if parameter.ndim <= self.ndim - stop:
                return parameter
            parameter = parameter[(None,) * (self.ndim - parameter.ndim)]
            if parameter.shape[start:stop].numel() == 1:
                return parameter.reshape(
                    shapes.spliced(parameter.shape, start, stop, (1,) * len(new))
                )
            if -1 in old:
                raise SpecError(f"can't join a dynamic dim with one along which {self!r} varies")
            full = parameter.expand(shapes.spliced(parameter.shape, start, stop, old))
            return full.reshape(shapes.spliced(parameter.shape, start, stop, new))

        return self._moved(shapes.spliced(self._shape, start, stop, new), move)

    def _take(self, dim: int, selection: Selection) -> Self:
        if dim >= self._free_ndim:
            raise IndexError(str(self._options_error()))
        kept = () if isinstance(selection, int) else (len(selection),)

        def move(parameter: Tensor) -> Tensor:
            axis = dim - self.ndim + parameter.ndim
            if axis < 0:
                return parameter
            if parameter.shape[axis] == 1:
                return parameter if kept else parameter.select(axis, 0)
            return parameter[(*[slice(None)] * axis, selection)]

        return self._moved(shapes.spliced(self._shape, dim, dim + 1, kept), move)

    def _alike_along(self, dim: int) -> Kinds:
        sortings = []

        def look_at(parameter: Tensor) -> Tensor:
            axis = dim - self.ndim + parameter.ndim
            if axis >= 0 and parameter.shape[axis] > 1:
                rows = np.moveaxis(to_array(parameter), axis, 0)
                sortings.append(sorted_by(row.tobytes() for row in rows))
            return parameter

        # Only the parameters that move with the shape can differ by position.
        self._moved(self._shape, look_at)
        return reduce(crossed, sortings, one_kind(self._shape[dim]))

    def _options_error(self) -> SpecError:
        return SpecError(f"the last dim of {self!r} holds its options, so it must stay last")

    # Making values

    def _node(self, at: Place, columns: Columns) -> Node:
        columns.append(Column(at.key, self, at.members))
        return len(columns) - 1

    def _overrides(self, verb: str, at: Place) -> bool:
        """Whether to call a subclass's `verb`. For a leaf alone, that is what called us."""
        return verb in self._overridden and bool(at.key or at.members[0])

    def _block_shape(self, at: Place) -> Shape:
        return (len(at.members), *at.lead, *shapes.concrete(self._shape))

    def _value_shape(self, at: Place) -> Shape:
        return (*at.lead, *self._shape) if at.lead else self._shape

    def _full(self, at: Place, value: float) -> Values:
        if self._overrides(verb := "one" if value else "zero", at):
            return [getattr(self, verb)(at.lead) for _ in at.members]
        shape = self._block_shape(at) if at.members[0] else shapes.concrete(self._value_shape(at))
        # torch parses a shape that is passed by name in half the time.
        filled = torch.full(size=shape, fill_value=value, dtype=self._dtype, device=self._device)
        return filled if at.members[0] else [filled]

    def _rand(self, at: Place, masks: Tensor | None, generator: torch.Generator | None) -> Values:
        if self._overrides("rand", at):
            takes = signature(self.rand).parameters
            given: Any = {"generator": generator} if "generator" in takes else {}
            if masks is None:
                return [self.rand(at.lead, **given) for _ in at.members]
            return [self.rand(at.lead, mask=mask, **given) for mask in masks]
        if masks is None and not at.members[0]:
            return [self._sample(shapes.concrete(self._value_shape(at)), generator)]
        return self._draw(self._block_shape(at), masks, generator)

    def _draw(self, shape: Shape, mask: Tensor | None, generator: torch.Generator | None) -> Tensor:
        if mask is None or self._choices is None:
            return self._sample(shape, generator)
        return self._from_picks(self._choices.draw(mask, generator))

    def _masks_have_lead(self, values: Values, at: Place) -> bool:
        """Whether the masks of members have a dim for each batch dim, and one for the options."""
        ndim = len(at.lead) + self.ndim - self._choices_ndim + 1
        if isinstance(values, Tensor):
            return values.ndim > ndim
        masks = members_of(values) if at.members[0] else ()
        return all(getattr(mask, "ndim", ndim) >= ndim for mask in masks)

    def _read_masks(self, values: Values, at: Place, audit: Audit | None) -> Tensor | None:
        """The members' masks as one block. `audit` learns of choices with nothing legal."""
        given: Sequence[int] = range(len(values))
        if isinstance(values, list):
            given = [i for i, mask in enumerate(values) if mask is not MISSING and mask is not None]
        choices = self._choices
        if not given:
            return None
        if choices is None:
            raise at.error(given[0], f"expected no mask, as a {type(self).__name__} has no options")
        batch = shapes.concrete(self._shape[: self.ndim - self._choices_ndim])
        shape = (*at.lead, *batch, choices.total)
        block = stacked(values)
        if block is None or block.shape[1:] != shape or block.dtype is not torch.bool:
            block = torch.ones((len(values), *shape), dtype=torch.bool, device=self._device)
            masks = members_of(values)
            for i in given:
                block[i] = self._read_mask(masks[i], shape, at.only([i]))
        block = block.to(self._device)
        if audit is not None:
            fine = choices.has_legal(block)
            problem = "expected a mask with a legal option, found a row with none"
            audit.require(
                fine,
                lambda: [
                    at.violation(i, problem, Code.MASK) for i, x in enumerate(fine) if not x.all()
                ],
            )
        return block

    def _read_mask(self, mask: Any, shape: Shape, at: Place) -> Tensor:
        if isinstance(mask, (np.ndarray, list)) and (array := as_numbers(mask)) is not None:
            mask = torch.from_numpy(array.copy())
        if not is_plain(mask) or mask.dtype is not torch.bool:
            found = show_dtype(mask.dtype) if is_plain(mask) else describe(mask)
            raise at.error(0, f"expected a mask of dtype bool, found {found}")
        options = self._options(mask)
        pairs = zip(options.shape[-2::-1], shape[-2::-1])
        broadcasts = options.ndim <= len(shape) and all(size in (1, full) for size, full in pairs)
        if options.shape[-1:] != shape[-1:] or not broadcasts:
            raise at.error(0, f"expected a mask of shape {shape}, found {tuple(mask.shape)}")
        return options

    # Reading values

    def _lead(self, x: Any) -> Shape | None:
        if isinstance(x, Ragged):
            return shapes.leading(whole_shape(x), self.ndim)
        known = is_plain(x) or isinstance(x, np.ndarray)
        return shapes.leading(x.shape, self.ndim) if known else None

    def _audit(self, values: Values, at: Place, audit: Audit) -> None:
        shape, alone = self._value_shape(at), type(values) is list and len(values) == 1
        block: Any = values[0] if alone else stacked(values)
        is_tensor = is_plain(block) or isinstance(block, Ragged)
        fits = is_tensor and shapes.fits(whole_shape(block)[0 if alone else 1 :], shape)
        if fits and block.dtype is self._dtype:
            self._audit_values(block, at, audit)
            return
        if not alone:
            for i, value in enumerate(members_of(values)):
                self._audit([value], at.only([i]), audit)
            return
        if problem := form_problem(block, shape):
            audit.add(at.violation(0, *problem))
        if is_tensor and block.dtype is not self._dtype:
            expected, found = show_dtype(self._dtype), show_dtype(block.dtype)
            audit.add(at.violation(0, f"expected dtype {expected}, found {found}", Code.DTYPE))

    def _audit_values(self, block: Tensor, at: Place, audit: Audit) -> None:
        if isinstance(block, Ragged):
            self._audit_lists(block, at, audit)
        elif self._overridden and self._overrides("is_in", at):
            values = block if block.ndim > len(self._value_shape(at)) else block[None]
            fine = [bool(self.is_in(value)) for value in values]
            problem = f"expected a value that {type(self).__name__}.is_in accepts, found another"
            faults = [at.violation(i, problem, Code.VALUE) for i, ok in enumerate(fine) if not ok]
            audit.require(torch.tensor(fine), lambda: faults)
        elif (corrected := self._corrected(block)) is not None:
            audit.require_equal(corrected, block, lambda: self._outliers(block, at))

    def _audit_lists(self, lists: Ragged, at: Place, audit: Audit) -> None:
        def outliers() -> Iterator[Violation]:
            padded, _ = lists.padded()
            inside, _ = self._nearest_lists(lists).padded()
            # Whatever the padding is, it must not count as a fault.
            real, _ = map_items(lists, torch.ones_like).padded()
            return self._outliers(padded.where(real.bool(), self._nearest(inside)), at)

        audit.require_equal(items_of(self._nearest_lists(lists)), items_of(lists), outliers)

    def _nearest_lists(self, lists: Ragged) -> Ragged:
        """`_nearest` on the items. They are padded only if the bounds vary along a batch dim."""
        element, ndim = self, self.ndim - (len(whole_shape(lists)) - lists.ndim)
        for _ in range(ndim):
            if element.shape[0] < 1 or len(element._alike_along(0).members) > 1:
                return map_padded(lists, self._nearest)
            element = element._take(0, 0)
        return map_items(lists, element._nearest)

    def _outliers(self, block: Tensor, at: Place) -> Iterator[Violation]:
        """A violation for each member of `block` that has values outside the spec."""
        if block.ndim == len(self._value_shape(at)):
            block = block.unsqueeze(0)
        fine = self._contains(block)
        assert fine is not None
        for i in (~fine).reshape(len(fine), -1).any(1).nonzero().flatten().tolist():
            outside = (~fine[i]).nonzero()
            position = tuple(outside[0].tolist())
            found = _show(block[i][position]) + (f" at {list(position)}" if position else "")
            more = f" and {len(outside) - 1} more" if len(outside) > 1 else ""
            code = Code.NAN if block[i][position].isnan().any() else Code.VALUE
            yield at.violation(i, f"expected {self._expected(position)}, found {found}{more}", code)

    def _converted(self, values: Values, at: Place, convert: Callable[[Tensor], Tensor]) -> Values:
        """`convert` on each member's value, in one call if they are alike."""
        shape = self._value_shape(at)
        block = stacked(values) if at.members[0] else None
        if block is not None and shapes.fits(whole_shape(block)[1:], shape):
            return convert(block)
        for i, value in enumerate(members := members_of(values)):
            if problem := form_problem(value, shape):
                raise at.error(i, *problem)
        return list(map(convert, members))

    def _project(self, values: Values, at: Place) -> Values:
        if self._overrides("project", at):
            return list(map(self.project, members_of(values)))

        def nearest(block: Tensor) -> Tensor:
            block = block.to(self._device)
            return self._nearest_lists(block) if isinstance(block, Ragged) else self._nearest(block)

        return self._converted(values, at, nearest)

    def _to_numpy(self, values: Values, at: Place) -> list[Any]:
        if self._overrides("to_numpy", at):
            return list(map(self.to_numpy, members_of(values)))

        def to_raw(block: Tensor) -> Any:
            if isinstance(block, Ragged):
                return [to_raw(element) for element in block]
            return to_array(self._to_raw(block.detach()).to("cpu", copy=True))

        raw: Any = self._converted(values, at, to_raw)
        return raw if isinstance(raw, list) else [raw[i, ...] for i in range(len(raw))]

    def _encode(self, values: Values, at: Place) -> Values:
        raws = members_of(values)
        if self._overrides("encode", at):
            return list(map(self.encode, raws))
        if all(isinstance(raw, Ragged) for raw in raws):
            return [self._encode_lists(raw, at.only([i])) for i, raw in enumerate(raws)]
        arrays: list[Any] = [as_numbers(raw) for raw in raws]
        for i, array in enumerate(arrays):
            if array is None:
                problem = f"expected numbers of one shape, found {describe(raws[i])}"
                raise at.error(i, problem, Code.TYPE)
        if len({(array.shape, array.dtype) for array in arrays}) == 1:
            try:
                return self._from_raw(np.stack(arrays), at)
            except SpecError:
                if len(raws) == 1:
                    raise
        # One by one, which also finds the member that is at fault.
        return [self._from_raw(array[None], at.only([i]))[0] for i, array in enumerate(arrays)]

    def _encode_lists(self, lists: Ragged, at: Place) -> Ragged:
        element = self
        for _ in range(len(self._raw_shape) - (len(whole_shape(lists)) - lists.ndim)):
            element = element._take(0, 0)
        return map_items(lists, lambda items: element._from_raw(to_array(items)[None], at)[0])

    @property
    def _raw_shape(self) -> Shape:
        """The shape that `encode` takes and `to_numpy` gives."""
        return self._shape

    def _to_raw(self, block: Tensor) -> Tensor:
        return block

    def _from_raw(self, block: np.ndarray, at: Place) -> Tensor:
        return self._tensor(block, self._shape, self._dtype, at)

    def _tensor(self, block: np.ndarray, shape: Shape, dtype: torch.dtype, at: Place) -> Tensor:
        """A copy of `block`, whose values must end in `shape` and keep their values in `dtype`."""
        block = block[:, None] if block.ndim == 1 and shape == (1,) else block
        found = block.shape[1:]
        if found == (0,) and len(shape) > 1 and shape[0] in (0, -1):
            # An empty list can't say what shape its items would have.
            found = (0, *shapes.concrete(shape[1:]))
            block = block.reshape(len(block), *found)
        if not shapes.fits(found[max(len(found) - len(shape), 0) :], shape):
            raise at.error(0, f"expected shape {tuple(shape)}, found {found}", Code.SHAPE)
        array, changed = cast(block, NUMPY_DTYPES[dtype])
        tensor = torch.from_numpy(array).to(dtype)
        if changed is None and dtype is torch.bfloat16 and block.dtype.kind != "f":
            changed = next(iter(block[to_array(tensor) != block]), None)
        if changed is not None:
            raise at.error(
                0, f"expected values that {show_dtype(dtype)} holds, found {changed}", Code.VALUE
            )
        return tensor.to(self._device)


def _show(value: Any) -> str:
    """A parameter or a value on one short line."""
    if not isinstance(value, Tensor):
        return str(value)
    array = to_array(value)
    items = ", ".join(map(str, array.flat[:6])) + (", ..." if array.size > 6 else "")
    return f"[{items}]" if array.ndim else items
