"""Closed intervals of numbers in one dtype: testing, sampling and clamping, exact at the ends."""

from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from marlspec.data.arrays import NUMPY_DTYPES, as_numbers, to_array
from marlspec.data.compiling import lasting_tensors
from marlspec.data.errors import SpecError, show_dtype
from marlspec.data.shapes import Shape

_MIN, _MAX = -(2**63), 2**63 - 1
# torch can store these dtypes but can't compare or clamp them.
_STORAGE_ONLY = (torch.bool, torch.uint16, torch.uint32, torch.uint64)


def limits(dtype: torch.dtype) -> tuple[Any, Any]:
    """The least and the greatest finite value of a dtype."""
    if dtype is torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


class Interval:
    """All values from `low` to `high`, elementwise.

    The bounds are CPU tensors in their smallest form that broadcasts, so equal intervals have
    equal bytes and a batch costs no memory.
    """

    def __init__(self, low: Tensor, high: Tensor) -> None:
        if not (low.numel() and high.numel()):
            low = high = low.new_zeros(())
        self.low, self.high, self.dtype = _compact(low), _compact(high), low.dtype
        self._by_device: dict[torch.device, tuple[Tensor, Tensor]] = {}

    @classmethod
    def between(cls, low: Any, high: Any, dtype: torch.dtype) -> Self:
        """Checks a user's bounds, and rounds them inwards for an integer dtype."""
        interval = cls(_read_bound("low", low, dtype), _read_bound("high", high, dtype))
        lows, highs = np.broadcast_arrays(to_array(interval.low), to_array(interval.high))
        empty = (lows > highs) | (lows == np.inf) | (highs == -np.inf)
        if empty.any():
            raise SpecError(
                f"expected low <= high with a finite {show_dtype(dtype)} between them, "
                f"found low {lows[empty].flat[0]} and high {highs[empty].flat[0]}"
            )
        return interval

    def real_bounds(self) -> tuple[Tensor, Tensor]:
        """Where a float interval has a lower bound, and where an upper one.

        Envs write the greatest float for "no bound": that of their dtype, or float32's.
        """
        far = min(limits(self.dtype)[1], limits(torch.float32)[1])
        return self.low > -far, self.high < far

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrays, as torch can't unpickle wide unsigned tensors and sends others as shared memory.
        return _from_arrays, (to_array(self.low), to_array(self.high), self.dtype)

    def clamped(self, x: Tensor) -> Tensor | None:
        """A tensor that equals `x` just where `x` is inside; `None` if all of `x` must be."""
        if x.dtype is not self.dtype:
            return self.nearest(x)
        if self._is_whole:
            return x if self.dtype.is_floating_point else None
        return self.nearest(x) if self.dtype in _STORAGE_ONLY else x.clamp(*self._bounds(x.device))

    def nearest(self, x: Tensor) -> Tensor:
        """The closest values inside, from any dtype. NaN counts as 0."""
        if self.dtype.is_floating_point:
            if x.dtype is not self.dtype:
                cast = x.to(self.dtype)
                x = torch.where(cast.isinf() & x.isfinite(), cast.nan_to_num(), cast)
            x = x.nan_to_num(0.0, torch.inf, -torch.inf)
            return x if self._is_whole else x.clamp(*self._bounds(x.device))
        if x.dtype is self.dtype and self.dtype not in _STORAGE_ONLY:
            return x.clamp(*self._bounds(x.device))
        return _from_ordinal(to_ordinal(x, self.dtype).clamp(*self._bounds(x.device)), self.dtype)

    def sample(
        self, shape: Shape, device: torch.device, generator: torch.Generator | None
    ) -> Tensor:
        """Finite values inside: uniform between finite bounds, and normal towards infinite ones."""
        draw = self._sample_floats if self.dtype.is_floating_point else self._sample_integers
        return draw(shape, device, generator)

    def _sample_integers(
        self, shape: Shape, device: torch.device, generator: torch.Generator | None
    ) -> Tensor:
        if self._ends is not None:
            start, end = self._ends
            dtype = torch.int64 if self.dtype in _STORAGE_ONLY else self.dtype
            values = torch.empty(size=shape, dtype=dtype, device=device)
            values.random_(start, None if end == _MAX else end + 1, generator=generator)
            return values if dtype is self.dtype else _from_ordinal(values, self.dtype)
        low, high = (bound.long() for bound in self._bounds(device))
        bits = torch.empty(shape, dtype=torch.int64, device=device)
        bits.random_(_MIN, None, generator=generator)
        count = high - low + 1
        # A count that overflows spans half of all int64s, so `bits` or its opposite is inside.
        wide = torch.where(bits.clamp(low, high) == bits, bits, bits ^ _MIN)
        values = torch.where(count > 0, low + bits % count.clamp(min=1), wide)
        return _from_ordinal(values, self.dtype)

    def _sample_floats(
        self, shape: Shape, device: torch.device, generator: torch.Generator | None
    ) -> Tensor:
        # torch parses a shape that is passed by name in half the time.
        values = torch.empty(size=shape, dtype=self.dtype, device=device)
        if self._is_whole:
            return values.normal_(generator=generator)
        if self._uniform_ends is not None:
            start, end = self._uniform_ends
            return values.uniform_(start, end, generator=generator).clamp_(start, end)
        largest = limits(self.dtype)[1]
        work = torch.promote_types(self.dtype, torch.float32)
        low, high = (bound.to(work) for bound in self._bounds(device))
        share = torch.rand(shape, dtype=work, device=device, generator=generator)
        values = low * (1 - share) + high * share
        if not self._is_finite:
            noise = torch.randn(shape, dtype=work, device=device, generator=generator)
            # Beside a large bound, a step of 1 would be rounded away.
            above = low + noise.abs() * (low.abs() / 16).clamp(min=1)
            below = high - noise.abs() * (high.abs() / 16).clamp(min=1)
            values = torch.where(
                low.isfinite(),
                torch.where(high.isfinite(), values, above),
                torch.where(high.isfinite(), below, noise),
            )
        return values.clamp(low, high).clamp(-largest, largest).to(self.dtype)

    def _bounds(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The bounds on `device`, in a dtype that torch can compare."""
        bounds = self._by_device.get(device)
        if bounds is None:
            low, high = self.low, self.high
            if self.dtype in _STORAGE_ONLY:
                low, high = to_ordinal(low, self.dtype), to_ordinal(high, self.dtype)
            with lasting_tensors():
                bounds = self._by_device[device] = low.to(device).clone(), high.to(device).clone()
        return bounds

    @cached_property
    def _ends(self) -> tuple[Any, Any] | None:
        """The bounds as Python numbers, if all elements share them."""
        low, high = self.low, self.high
        if self.dtype in _STORAGE_ONLY:
            low, high = self._bounds(low.device)
        return None if low.ndim or high.ndim else (low.item(), high.item())

    @cached_property
    def _uniform_ends(self) -> tuple[Any, Any] | None:
        """`_ends`, if the dtype holds the distance between them."""
        ends = self._ends
        return ends if ends is not None and ends[1] - ends[0] <= limits(self.dtype)[1] else None

    @cached_property
    def _is_whole(self) -> bool:
        ends = (-torch.inf, torch.inf) if self.dtype.is_floating_point else limits(self.dtype)
        return not (self.low.ndim or self.high.ndim) and (self.low.item(), self.high.item()) == ends

    @cached_property
    def _is_finite(self) -> bool:
        return bool(self.low.isfinite().all() and self.high.isfinite().all())


@cache
def everything(dtype: torch.dtype) -> Interval:
    """The interval of all values of a dtype."""
    return Interval.between(-np.inf, np.inf, dtype)


def _from_arrays(low: np.ndarray, high: np.ndarray, dtype: torch.dtype) -> Interval:
    return Interval(torch.from_numpy(low).to(dtype), torch.from_numpy(high).to(dtype))


def _read_bound(name: str, bound: Any, dtype: torch.dtype) -> Tensor:
    array = as_numbers(bound)
    if array is None or np.isnan(array).any():
        raise SpecError(f"expected numbers for {name}, found {bound!r}")
    least, greatest = limits(dtype)
    infinite = np.isinf(array)
    if dtype.is_floating_point:
        # Adding 0 turns -0.0 into 0.0, so that equal bounds have equal bytes.
        result = torch.tensor(array.astype(np.float64), device="cpu").to(dtype) + 0.0
        misfits = np.isinf(to_array(result)) & ~infinite
    else:
        whole = array
        if array.dtype.kind == "f":
            whole = (np.ceil if name == "low" else np.floor)(np.where(infinite, 0, array))
        exact = np.asarray(whole).astype(object)
        misfits = (exact < least) | (exact > greatest)
        exact[infinite & (array < 0)] = least
        exact[(infinite & (array > 0)) | misfits] = greatest
        result = torch.from_numpy(exact.astype(NUMPY_DTYPES[dtype]))
    if np.any(misfits):
        raise SpecError(
            f"expected {name} in [{least}, {greatest}], the range of {show_dtype(dtype)}, "
            f"found {array[misfits].flat[0]}"
        )
    return result


def _compact(bound: Tensor) -> Tensor:
    """Shrinks each dim along which `bound` is constant to 1, and drops such dims in front."""
    if bound.ndim == 0:
        return bound
    array = to_array(bound)
    for dim in range(array.ndim):
        first = array.take([0], axis=dim)
        if (array == first).all():
            array = first
    while array.ndim and len(array) == 1:
        array = array[0, ...]
    return torch.from_numpy(array.copy()).to(bound.dtype)


def to_ordinal(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Any numbers as the closest int64s. For `dtype` uint64 they are shifted down by 2**63."""
    if x.dtype is torch.uint64:
        bits = x.view(torch.int64)
        return bits ^ _MIN if dtype is torch.uint64 else bits.masked_fill(bits < 0, _MAX)
    if x.is_floating_point():
        x = x.to(torch.promote_types(x.dtype, torch.float32)).nan_to_num().round()
        whole = _saturated(x)
        if dtype is torch.uint64:
            return torch.where(x < 2.0**63, whole.clamp(min=0) + _MIN, _saturated(x - 2.0**63))
        return whole
    return x.long().clamp(min=0) + _MIN if dtype is torch.uint64 else x.long()


def _from_ordinal(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x ^ _MIN).view(dtype) if dtype is torch.uint64 else x.to(dtype)


def _saturated(x: Tensor) -> Tensor:
    too_big = x >= 2.0**63
    return x.masked_fill(too_big, 0).clamp(min=float(_MIN)).long().masked_fill(too_big, _MAX)
