"""A batch of lists of any length, as a tensor that can be a tensordict's leaf."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from marlspec.data.arrays import take_rows, to_array
from marlspec.data.errors import SpecError, show_dtype
from marlspec.data.shapes import Shape

Dims = tuple[int, ...]
"""Which dims of an element vary in size."""
_FIRST: Dims = (0,)


class Ragged(Tensor):
    """A read-only tensor whose elements are lists of *items*, each list of its own length.

    Its `shape` is just the batch dims, so it sits in an ordinary tensordict. It keeps a start and
    a length for each list, over one pool of items, so indexing and reshaping touch no item. An
    index that leaves no batch dim gives that list as a plain tensor.

    Whatever only moves elements works: `reshape`, `permute`, `gather`, `cat`, `stack`, `unbind`,
    `where` and their like. So do `clone`, `detach`, `to` and pickling, and `==` compares two of
    them list by list. Arithmetic, reductions and writes raise: use `values` or `padded`.

    A dynamic dim that isn't the spec's first keeps its place in an element and in `padded`, and
    comes first in `values`. With several, the mask of `padded` has a dim for each, and the methods
    about items raise.

    Args:
        values: The items of all lists, one list after another, as `(total, *item)`.
        lengths: The number of items in each list, in the batch shape.

    >>> seen = Ragged(torch.tensor([1, 2, 3]), torch.tensor([2, 0, 1]))
    >>> seen
    Ragged(shape=(3,), lengths=0..2, item=(), dtype=int64)
    >>> seen[0], seen.flip(0).values()
    (tensor([1, 2]), tensor([3, 1, 2]))
    >>> seen.padded()[0].tolist()
    [[1, 2], [0, 0], [3, 0]]
    """

    _pool: Tensor
    _scattered_starts: Tensor | None
    """`None` if the pool holds just these lists, in the order of the flattened batch."""
    _sizes: tuple[Tensor, ...]
    """For each dynamic dim, its size in each element."""
    _dims: Dims

    def __new__(cls, values: Tensor, lengths: Tensor | Sequence[Any]) -> "Ragged":
        if not isinstance(values, Tensor) or isinstance(values, Ragged) or not values.ndim:
            raise SpecError("expected values as a plain tensor of shape (total, *item)")
        counts = torch.as_tensor(lengths, device=values.device)
        if counts.numel() and (counts.is_floating_point() or counts.dtype is torch.bool):
            raise SpecError(f"expected integer lengths, found {show_dtype(counts.dtype)}")
        if (counts < 0).any():
            raise SpecError(f"expected lengths of at least 0, found {int(counts.min())}")
        if (total := int(counts.sum())) != len(values):
            raise SpecError(f"expected {total} values, the sum of the lengths, found {len(values)}")
        return packed(values, (counts.to(torch.int64, copy=True),))

    def __init__(self, values: Tensor, lengths: Tensor | Sequence[Any]) -> None:
        """`__new__` has done it all."""

    @staticmethod
    def from_list(tensors: Sequence[Tensor]) -> "Ragged":
        """A list for each tensor of shape `(length, *item)`, with batch shape `(len(tensors),)`."""
        if not len(tensors):
            raise SpecError("expected at least one tensor, to tell the shape of an item")
        return stack_lists([torch.as_tensor(tensor) for tensor in tensors], 0)

    @staticmethod
    def from_padded(padded: Tensor, mask: Tensor) -> "Ragged":
        """The items of `(*batch, length, *item)` at which a `(*batch, length)` mask is true."""
        if mask.dtype is not torch.bool or not mask.ndim or padded.shape[: mask.ndim] != mask.shape:
            raise SpecError(
                f"expected a bool mask with the first dims of shape {tuple(padded.shape)}, "
                f"found {show_dtype(mask.dtype)} of shape {tuple(mask.shape)}"
            )
        return packed(padded[mask], (mask.sum(-1),))

    def lengths(self) -> Tensor:
        """The number of items in each list, in the batch shape."""
        self._require_one_dim("lengths")
        return self._sizes[0].clone(memory_format=torch.contiguous_format)

    def values(self) -> Tensor:
        """All items as `(total, *item)`, in the order of the flattened batch. It may be a view."""
        self._require_one_dim("values")
        return items_of(self)

    def offsets(self) -> Tensor:
        """Where each list starts in `values()`, and then their total: `numel() + 1` numbers."""
        self._require_one_dim("offsets")
        return torch.nn.functional.pad(self._sizes[0].flatten().cumsum(0), (1, 0))

    def with_values(self, values: Tensor) -> "Ragged":
        """The same lists with other items, such as a network's output. Gradients flow."""
        self._require_one_dim("with_values")
        total = len(self._pool) if self._is_packed else int(self._sizes[0].sum())
        if values.shape[:1] != (total,):
            found = tuple(values.shape)
            raise SpecError(f"expected {total} values, one for each item, found shape {found}")
        # Items of another rank have no place for the dynamic dim but the first.
        return with_items(self, values, self._dims if values.ndim == self._pool.ndim else _FIRST)

    def padded(self, length: int | None = None, fill: float = 0) -> tuple[Tensor, Tensor]:
        """The lists as `(*batch, length, *item)`, and a `(*batch, length)` mask of the real items.

        Args:
            length: By default that of the longest list, and at least 1.
            fill: What stands in the padding.

        Raises:
            SpecError: If a list is longer than `length`. Nothing is cut.
        """
        mask = _mask(self, length)
        shape = (*mask.shape, *self._pool.shape[1:])
        padded = self._pool.new_full(shape, fill).index_put_((mask,), items_of(self))
        return _in_place(padded, self.ndim, self._dims), mask

    # These are asked for often, and would each go through `__torch_function__`.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._sizes[0].shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return self._sizes[0].ndim

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._pool.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._pool.device

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self._pool.requires_grad

    def __getitem__(self, index: Any) -> Any:
        return _moved(self, lambda positions: positions[index])

    def __iter__(self) -> Any:
        return iter(self.unbind(0))

    def tolist(self) -> list[Any]:
        return [element.tolist() for element in self] if self.ndim else _element(self).tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        spans = [f"{int(n.min())}..{int(n.max())}" if n.numel() else "none" for n in self._sizes]
        fields = [f"shape={tuple(self.shape)}", f"lengths={' x '.join(spans)}"]
        fields += [f"item={tuple(self._pool.shape[1:])}", f"dtype={show_dtype(self.dtype)}"]
        if not self._pool.is_cpu:
            fields.append(f"device={self.device}")
        return f"Ragged({', '.join(fields)})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        own: Any = self.detach().clone()
        return packed, (own._pool, own._sizes, own._dims)

    def __deepcopy__(self, memo: Any) -> Self:
        return self.detach().clone()  # type: ignore[return-value]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        if kwargs.get("out") is not None:
            _refuse(f"{name}(out=)")
        if name in _COMBINING:
            return _COMBINING[name](*args, **kwargs)
        if args and isinstance(args[0], Ragged):
            lists, rest = args[0], args[1:]
            if name in _MOVING:
                # Starts and lengths may be laid out otherwise than a user expects of a view.
                func = Tensor.reshape if name == "view" else func
                return _moved(lists, lambda x: func(x, *rest, **kwargs), name in _RESHAPING)
            if name in _CONVERTING:
                return _converted(lists, name, lambda pool: func(pool, *rest, **kwargs))
        # What asks only for the shape is answered here. Any kernel ends in `__torch_dispatch__`.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse(func.overloadpacket.__name__)

    def __setitem__(self, index: Any, value: Any) -> None:
        _refuse("a write")

    def numpy(self, *, force: bool = False) -> NoReturn:
        _refuse("numpy")

    @property
    def _is_packed(self) -> bool:
        return self._scattered_starts is None

    @property
    def _starts(self) -> Tensor:
        """Where each list starts in the pool."""
        if self._scattered_starts is not None:
            return self._scattered_starts
        counts = _counts(self._sizes)
        return counts.flatten().cumsum(0).view_as(counts).sub_(counts)

    def _require_one_dim(self, method: str) -> None:
        if len(self._dims) > 1:
            raise SpecError(
                f"{method}() needs lists with one dynamic dim, found {len(self._dims)}: "
                "use padded(), or index a single element"
            )


def _refuse(operation: str) -> NoReturn:
    # Python would swallow the text of a TypeError from an operator.
    raise RuntimeError(
        f"a Ragged is read-only, and doesn't support {operation}: work on its values() or on "
        "padded(), and make a new one with with_values(). For a storage that writes in place, "
        "pad observations with PadSequences, and store other lists as padded() gives them"
    )


# Making one


def _made(pool: Tensor, starts: Tensor | None, sizes: Sequence[Tensor], dims: Dims) -> Ragged:
    lists: Ragged = Tensor._make_wrapper_subclass(
        Ragged, sizes[0].shape, dtype=pool.dtype, device=pool.device
    )
    lists._pool, lists._scattered_starts = pool, starts
    lists._sizes, lists._dims = tuple(sizes), dims
    return lists


def packed(items: Tensor, sizes: Sequence[Tensor], dims: Dims = _FIRST) -> Ragged:
    """Lists from all their items in order, and their sizes in each dynamic dim. Unchecked."""
    return _made(items, None, sizes, dims)


def with_items(lists: Ragged, items: Tensor, dims: Dims | None = None) -> Ragged:
    """The same lists with other items, in the order of `items_of`. Unchecked."""
    sizes: Sequence[Tensor] = lists._sizes
    if items.device != sizes[0].device:
        sizes = [size.to(items.device) for size in sizes]
    return packed(items, sizes, dims or lists._dims)


def as_lists(value: Tensor, ndim: int, dims: Dims = _FIRST) -> Ragged:
    """Lists with these dynamic dims. A plain tensor has `ndim` batch dims, and one length."""
    if isinstance(value, Ragged):
        if value._dims == dims and value.ndim == ndim:
            return value
        elements = list(value.reshape(-1))
        rest = stack_lists(elements, ndim - value.ndim, dims)
        lists: Any = rest.reshape(*value.shape, *rest.shape[1:])
        return lists  # type: ignore[no-any-return]
    if value.ndim <= ndim + dims[-1]:
        raise SpecError(f"expected lists, found a tensor of shape {tuple(value.shape)}")
    items = _in_front(value, ndim, dims).flatten(0, ndim + len(dims) - 1)
    batch = value.shape[:ndim]
    sizes = [torch.full(batch, value.shape[ndim + dim], device=value.device) for dim in dims]
    return packed(items, sizes, dims)


def stack_lists(values: Sequence[Tensor], ndim: int, dims: Dims = _FIRST) -> Ragged:
    """`torch.stack` along a new first dim, of lists that each have `ndim` batch dims."""
    if ndim or any(isinstance(value, Ragged) or value.ndim <= dims[-1] for value in values):
        return _joined(torch.stack, [as_lists(value, ndim, dims) for value in values], 0)
    pools = [_in_front(value, 0, dims).flatten(0, len(dims) - 1) for value in values]
    device = values[0].device
    sizes = [torch.tensor([value.shape[dim] for value in values], device=device) for dim in dims]
    return packed(_pooled(pools), sizes, dims)


def emptied(lists: Ragged, flags: Tensor) -> Ragged:
    """The lists, but empty where `flags`, which broadcasts against the batch shape, is true."""
    sizes = [size.masked_fill(flags.to(size.device), 0) for size in lists._sizes]
    return _made(lists._pool, lists._starts, sizes, lists._dims)


# Reading one, however many dynamic dims it has


def items_of(lists: Ragged) -> Tensor:
    """`values()`. Several dynamic dims count as one, flattened."""
    if lists._is_packed:
        return lists._pool
    counts = _counts(lists._sizes).flatten()
    return take_rows(lists._pool, _rows(lists._starts.flatten(), counts))


def first_items(lists: Ragged, index: tuple[Any, ...]) -> tuple[np.ndarray, np.ndarray]:
    """For the lists at an index, the number of items, and the first item or zeros."""
    every, pool = to_array(_counts(lists._sizes)), lists._pool
    counts, total = every[index], pool.shape[0]
    if not total:
        return counts, np.zeros((*counts.shape, *pool.shape[1:]), to_array(pool).dtype)
    if lists._scattered_starts is None:
        starts = every.cumsum().reshape(every.shape)[index] - counts
    else:
        starts = to_array(lists._scattered_starts)[index]
    rows = np.minimum(starts, total - 1)
    items = to_array(pool).take(rows, 0) if pool.is_cpu else to_array(pool[torch.from_numpy(rows)])
    items[counts == 0] = 0
    return counts, items


def take_lists(lists: Ragged, index: Tensor, ndim: int) -> Ragged:
    """`lists.flatten(0, ndim - 1)[index].clone()` for an index of one dim, but quicker."""
    starts = take_rows(lists._starts.flatten(0, ndim - 1), index)
    sizes = [take_rows(size.flatten(0, ndim - 1), index) for size in lists._sizes]
    rows = _rows(starts.flatten(), _counts(sizes).flatten())
    return packed(take_rows(lists._pool, rows), sizes, lists._dims)


def _rows(starts: Tensor, counts: Tensor) -> Tensor:
    """The positions of runs with these starts and lengths, one run after another."""
    if counts.is_cpu and not is_compiling():
        # The same in NumPy, which takes a third of the time for a step's few lists.
        own = counts.numpy()
        rows = (starts.numpy() - own.cumsum() + own).repeat(own)
        return torch.from_numpy(rows + np.arange(len(rows)))
    shifts = (starts - counts.cumsum(0) + counts).repeat_interleave(counts)
    return shifts + torch.arange(len(shifts), device=shifts.device)


def sizes_of(lists: Ragged) -> tuple[Tensor, ...]:
    """For each dynamic dim, its size in each element. Don't write into them."""
    return lists._sizes


def dims_of(lists: Ragged) -> Dims:
    return lists._dims


def element_shape(lists: Ragged) -> Shape:
    """The shape of one list, with -1 in its dynamic dims."""
    shape = list(lists._pool.shape[1:])
    for dim in lists._dims:
        shape.insert(dim, -1)
    return tuple(shape)


def dynamic_dims(shape: Shape) -> Dims:
    return tuple(dim for dim, size in enumerate(shape) if size == -1)


def map_items(lists: Ragged, change: Callable[[Tensor], Tensor]) -> Ragged:
    """`change` on all items at once, which it gets as one long element and keeps in number."""
    items, dims = items_of(lists), lists._dims
    element = _in_place(items.reshape(len(items), *[1] * len(dims[1:]), *items.shape[1:]), 0, dims)
    return with_items(lists, _in_front(change(element), 0, dims).flatten(0, len(dims) - 1))


def map_padded(lists: Ragged, change: Callable[[Tensor], Tensor]) -> Ragged:
    """`change` on the padded lists, for one that depends on the position in the batch."""
    padded, mask = lists.padded()
    return with_items(lists, _in_front(change(padded), lists.ndim, lists._dims)[mask])


def _counts(sizes: Sequence[Tensor]) -> Tensor:
    """The number of items in each element."""
    counts = sizes[0]
    for size in sizes[1:]:
        counts = counts * size
    return counts


def _in_front(tensor: Tensor, ndim: int, dims: Dims) -> Tensor:
    """Moves the dynamic dims to right behind the `ndim` batch dims."""
    if dims == _FIRST:
        return tensor
    return tensor.movedim([ndim + dim for dim in dims], list(range(ndim, ndim + len(dims))))


def _in_place(tensor: Tensor, ndim: int, dims: Dims) -> Tensor:
    """The inverse of `_in_front`."""
    if dims == _FIRST:
        return tensor
    return tensor.movedim(list(range(ndim, ndim + len(dims))), [ndim + dim for dim in dims])


def _element(lists: Ragged) -> Tensor:
    """The one list of a batch without dims."""
    sizes = [int(size) for size in lists._sizes]
    items = lists._pool.narrow(0, int(lists._starts), math.prod(sizes))
    return _in_place(items.reshape((*sizes, *items.shape[1:])), 0, lists._dims)


def _mask(lists: Ragged, length: int | None) -> Tensor:
    """Where the real items are among the padded ones, with a dim for each dynamic one."""
    masks = []
    for i, size in enumerate(lists._sizes):
        longest = int(size.max()) if size.numel() else 0
        if length is not None and longest > length:
            raise SpecError(f"expected lists of at most {length} items, found one of {longest}")
        width = max(longest, 1) if length is None else length
        shape = [width if j == i else 1 for j in range(len(lists._sizes))]
        places = torch.arange(width, device=size.device).reshape(shape)
        masks.append(places < size.reshape(*size.shape, *[1] * len(shape)))
    return _counts(masks)


# What torch's functions do to one


def _moved(lists: Ragged, move: Callable[[Tensor], Any], keeps_order: bool = False) -> Any:
    """The lists at the positions to which `move` takes the elements of a tensor of their shape."""

    def at(starts: Tensor | None, *sizes: Tensor) -> Tensor:
        result = _made(lists._pool, starts, sizes, lists._dims)
        return result if result.ndim else _element(result)

    sizes = [move(size) for size in lists._sizes]
    if keeps_order and lists._is_packed:
        return at(None, *sizes)
    starts = move(lists._starts)
    return at(starts, *sizes) if isinstance(starts, Tensor) else tuple(map(at, starts, *sizes))


def _converted(lists: Ragged, name: str, convert: Callable[[Tensor], Tensor]) -> Ragged:
    """A conversion of the items. One that copies takes only those of these lists."""
    if name == "detach":
        return _made(convert(lists._pool), lists._scattered_starts, lists._sizes, lists._dims)
    if name == "contiguous":
        return lists if lists._is_packed else with_items(lists, items_of(lists))
    if name == "clone":
        # Gathering the items of scattered lists has copied them.
        items = convert(lists._pool) if lists._is_packed else items_of(lists)
        sizes = [size.clone(memory_format=torch.contiguous_format) for size in lists._sizes]
        return packed(items, sizes, lists._dims)
    nothing = lists._pool[:0]
    return lists if convert(nothing) is nothing else with_items(lists, convert(items_of(lists)))


def _pooled(pools: Sequence[Tensor]) -> Tensor:
    """The items of several pools, which must be alike. An empty list fits any."""
    filled = [pool for pool in pools if pool.shape != (0,)] or pools
    first = filled[0]
    for pool in filled:
        if pool.shape[1:] != first.shape[1:] or pool.dtype is not first.dtype:
            expected, found = (
                f"shape {tuple(x.shape[1:])} and dtype {show_dtype(x.dtype)}" for x in (first, pool)
            )
            raise SpecError(f"expected lists with items of {expected}, found {found}")
    return torch.cat(list(filled))


def _joined(join: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int) -> Ragged:
    """`cat` or `stack`. A plain tensor among them is lists of one length."""
    first = next(tensor for tensor in tensors if isinstance(tensor, Ragged))
    parts = [as_lists(tensor, first.ndim, first._dims) for tensor in tensors]
    pool = _pooled([items_of(part) for part in parts])
    # In that pool the parts follow each other, as they do along a first dim.
    each = list(zip(*(part._sizes for part in parts)))
    if join is torch.stack:
        whole = packed(pool, [torch.stack(own) for own in each], first._dims)
        return whole if dim == 0 else _moved(whole, lambda x: x.movedim(0, dim))
    sizes = [torch.cat(own, dim) for own in each]
    if dim == 0:
        return packed(pool, sizes, first._dims)
    flat = packed(pool, [torch.cat([size.flatten() for size in own]) for own in each], first._dims)
    starts = flat._starts.split([part.shape.numel() for part in parts])
    joined = torch.cat([own.reshape(part.shape) for own, part in zip(starts, parts)], dim)
    return _made(pool, joined, sizes, first._dims)


def _where(condition: Tensor, chosen: Tensor, other: Tensor) -> Any:
    if isinstance(condition, Ragged) or not all(isinstance(x, Tensor) for x in (chosen, other)):
        _refuse("where() with a number")
    both = _joined(torch.stack, [chosen, other], 0)
    return _moved(both, lambda pair: torch.where(condition, pair[0], pair[1]))


def _torch_where(*args: Any, **kwargs: Any) -> Any:
    """`torch.where(condition, a, b)` and `a.where(condition, b)` have one name."""
    first, second, *rest = *args, *kwargs.values()
    if isinstance(first, Ragged):
        return _where(second, first, *rest)
    return _where(first, second, *rest)


def _same_lists(a: Any, b: Any) -> Tensor:
    """For each position, whether two batches have equal lists there."""
    if not (isinstance(a, Ragged) and isinstance(b, Ragged)):
        _refuse("a comparison with anything but a Ragged")
    if a.shape != b.shape:
        raise SpecError(f"expected lists of batch shape {tuple(a.shape)}, found {tuple(b.shape)}")
    if element_shape(a) != element_shape(b):
        return torch.zeros(a.shape, dtype=torch.bool, device=a.device)
    same = _counts([mine == theirs for mine, theirs in zip(a._sizes, b._sizes)])
    a, b = emptied(a, ~same), emptied(b, ~same)
    unequal = items_of(a) != items_of(b)
    differs = unequal.reshape(len(unequal), unequal.shape[1:].numel()).any(1)
    owners = torch.repeat_interleave(_counts(a._sizes).flatten())
    return same.flatten().index_fill(0, owners[differs], False).reshape(a.shape)


def _equal(a: Any, b: Any) -> bool:
    return a.shape == b.shape and bool(_same_lists(a, b).all())


_RESHAPING = frozenset(
    {"reshape", "reshape_as", "view", "view_as", "flatten", "ravel", "unflatten"}
    | {"squeeze", "unsqueeze"}
)
_MOVING = _RESHAPING | frozenset(
    {"permute", "transpose", "t", "movedim", "moveaxis", "swapaxes", "swapdims", "flip", "roll"}
    | {"expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile"}
    | {"select", "narrow", "index_select", "gather", "take", "take_along_dim", "masked_select"}
    | {"unbind", "split", "split_with_sizes", "tensor_split", "chunk"}
)
_CONVERTING = frozenset(
    {"clone", "contiguous", "detach", "to", "cpu", "cuda", "pin_memory"}
    | {"float", "double", "half", "bfloat16", "long", "int", "bool"}
)
_COMBINING: dict[str, Callable[..., Any]] = {
    "cat": lambda tensors, dim=0, out=None: _joined(torch.cat, tensors, dim),
    "stack": lambda tensors, dim=0, out=None: _joined(torch.stack, tensors, dim),
    "where": _torch_where,
    "equal": _equal,
    **dict.fromkeys(("eq", "__eq__"), _same_lists),
    **dict.fromkeys(("ne", "__ne__"), lambda a, b: ~_same_lists(a, b)),
}
_COMBINING["concat"] = _COMBINING["concatenate"] = _COMBINING["cat"]

torch.serialization.add_safe_globals([packed])
