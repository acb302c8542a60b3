"""Which entries are each other's peers, and the statistics that peers share."""

import abc
import math
from collections.abc import Hashable
from types import ModuleType
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreturns._src.axes import Shape
from jaxreturns._src.helpers.primitives import AnyArray, fresh, frozen, overwrite

Reduction = Literal["sum", "min", "max"]

TIE = 4
"""Values that all lie within so many units in the last place are equal."""

SHORT_SUM = 32
"""float32 can add up so many numbers one after another."""
DOT_BLOCK = 1024
"""And so many in a dot product, which keeps several sums side by side."""

_UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_OF_NOTHING = {"sum": 0, "min": math.inf, "max": -math.inf}
_COLLECTIVES = {"sum": lax.psum, "min": lax.pmin, "max": lax.pmax}


class Pools(abc.ABC):
    """A split of an array's entries into pools."""

    xp: ModuleType

    @abc.abstractmethod
    def reduce(self, how: Reduction, x: AnyArray) -> AnyArray:
        """One number a pool."""

    def spread(self, statistic: AnyArray) -> AnyArray:
        """One number a pool, in a form that broadcasts to its entries."""
        return statistic

    def sum_of_squares(self, x: AnyArray) -> AnyArray:
        return self.reduce("sum", x * x)

    def count(self, x: AnyArray, kept: AnyArray | None) -> AnyArray:
        ones = self.xp.ones(x.shape, np.int32) if kept is None else self.xp.broadcast_to(kept, x.shape)
        return self.reduce("sum", ones).astype(x.dtype)


def along_axes(xp: ModuleType, shape: Shape, axes: Shape, axis_name: Hashable | None = None) -> Pools:
    """Entries that differ only along `axes`, which are in order, and along the mapped axis `axis_name`."""
    return _NumPyAxes(shape, axes) if xp is np else _JaxAxes(axes, axis_name)


def by_number(xp: ModuleType, numbers: AnyArray, columns: int) -> Pools:
    """In each column of a matrix, the rows that have the same one of `numbers`, which count from 0."""
    return _NumPyNumbers(numbers, columns) if xp is np else _JaxNumbers(numbers)


class _JaxAxes(Pools):
    xp = jnp

    def __init__(self, axes: Shape, axis_name: Hashable | None) -> None:
        self.axes, self.axis_name = axes, axis_name

    def reduce(self, how: Reduction, x: AnyArray) -> AnyArray:
        own = getattr(jnp, how)(x, self.axes, keepdims=True, initial=_OF_NOTHING[how])
        return own if self.axis_name is None else _COLLECTIVES[how](own, self.axis_name)


class _NumPyAxes(Pools):
    xp = np

    def __init__(self, shape: Shape, axes: Shape) -> None:
        self.axes, self.size = axes, math.prod([shape[axis] for axis in axes])
        self.shape = tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
        self.are_last = not axes or axes[0] == len(shape) - len(axes)

    def reduce(self, how: Reduction, x: AnyArray) -> AnyArray:
        # NumPy adds up pairwise only along the fastest axes. Along the others float32 would drift.
        if how == "sum" and x.dtype == np.float32 and self.size > SHORT_SUM and not self._lie_together(x):
            return np.add.reduce(x, self.axes, np.float64, keepdims=True).astype(np.float32)
        return _UFUNCS[how].reduce(x, self.axes, keepdims=True, initial=_OF_NOTHING[how])

    def sum_of_squares(self, x: AnyArray) -> AnyArray:
        """With no array of squares, where the layout allows."""
        if self.axes == (0,) and self.size <= SHORT_SUM:
            return np.einsum("i...,i...->...", x, x)[None]
        if not x.size or not self._lie_together(x):
            return super().sum_of_squares(x)
        rows, in_blocks = x.reshape(-1, self.size), self.size - self.size % DOT_BLOCK
        total = np.vecdot(rows[:, in_blocks:], rows[:, in_blocks:])
        if in_blocks:
            blocks = rows[:, :in_blocks].reshape(len(rows), -1, DOT_BLOCK)
            total += np.vecdot(blocks, blocks).sum(1)
        return total.reshape(self.shape)

    def count(self, x: AnyArray, kept: AnyArray | None) -> AnyArray:
        if kept is None:
            return np.full(self.shape, self.size, x.dtype)
        if kept.size == self.size == x.size:
            return np.full(self.shape, np.count_nonzero(kept), x.dtype)
        return super().count(x, kept)

    def _lie_together(self, x: np.ndarray) -> bool:
        return self.are_last and x.flags.c_contiguous


class _JaxNumbers(Pools):
    xp = jnp

    def __init__(self, numbers: AnyArray) -> None:
        self.numbers = numbers

    def reduce(self, how: Reduction, x: AnyArray) -> AnyArray:
        x = x.astype(np.int32) if x.dtype == np.bool_ else x
        return getattr(jax.ops, f"segment_{how}")(x, self.numbers, len(self.numbers))

    def spread(self, statistic: AnyArray) -> AnyArray:
        return statistic[self.numbers]


class _NumPyNumbers(Pools):
    xp = np

    def __init__(self, numbers: np.ndarray, columns: int) -> None:
        self.numbers, self.shape = numbers.astype(np.intp), (int(numbers.max()) + 1, columns)
        # NumPy's scatters are fast in one dimension only.
        self.cells = self.numbers if columns == 1 else (self.numbers[:, None] * columns + np.arange(columns)).ravel()

    def reduce(self, how: Reduction, x: AnyArray) -> AnyArray:
        if how == "sum":
            sums = np.bincount(self.cells, x.ravel()).reshape(self.shape)
            return sums.astype(np.float32) if x.dtype == np.float32 else sums
        extremes = np.full(self.shape, _OF_NOTHING[how], x.dtype)
        _UFUNCS[how].at(extremes.ravel(), self.cells, x.ravel())
        return extremes

    def spread(self, statistic: AnyArray) -> AnyArray:
        return statistic.take(self.numbers, axis=0)


class Centred(NamedTuple):
    """Entries less their pool's mean, and 0 where they are masked. The other fields have one number a pool."""

    entries: AnyArray
    count: AnyArray
    top: AnyArray
    offset: AnyArray
    """From the largest entry, `top`, to the mean."""
    width: AnyArray
    """From the smallest entry to the largest. Like `tied`, it is `None` unless it was asked for."""
    tied: AnyArray


def centre(pools: Pools, x: AnyArray, kept: AnyArray | None, ties_in: np.dtype | None = None) -> Centred:
    """`ties_in` is the dtype whose last place decides which pools are tied."""
    xp, dropped = pools.xp, None if kept is None else ~kept
    count = pools.count(x, kept)

    # Entries are first measured from the largest. Then a large mean cannot swamp the spread.
    top = pools.reduce("max", frozen(xp, x if kept is None else xp.where(kept, x, -math.inf)))
    if kept is not None or not x.size:  # A pool of nothing has a mean of 0.
        top = xp.where(count > 0, top, 0)
    entries = overwrite(xp, fresh(xp, "subtract", x, pools.spread(top)), dropped)
    width = tied = None
    if ties_in is not None:
        width = -pools.reduce("min", frozen(xp, entries))
        tied = width <= TIE * last_place(xp, xp.maximum(top, width - top), ties_in)

    offset = pools.reduce("sum", entries) / xp.maximum(count, 1)
    entries -= pools.spread(offset)
    return Centred(overwrite(xp, entries, dropped), count, top, offset, width, tied)


def last_place(xp: ModuleType, x: AnyArray, dtype: np.dtype) -> AnyArray:
    """The gap from `|x|` to the next number of `dtype`, or of its own dtype if that is coarser."""
    size = abs(x)
    if dtype.itemsize >= size.dtype.itemsize:
        return xp.spacing(size)
    return xp.spacing(size.astype(dtype)).astype(size.dtype)


def standardize(pools: Pools, centred: Centred, ddof: int, eps: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The entries, which are used up, in a unit of their own. Then that unit, and 1 / (deviation + eps) in it."""
    xp, entries = pools.xp, centred.entries
    # In units of the pool's width, no square overflows or vanishes.
    unit = xp.where(centred.tied, 1, centred.width)
    entries /= pools.spread(unit)
    squares = pools.sum_of_squares(entries)
    return entries, unit, inverse_deviation(xp, squares, centred.count - ddof, eps / unit, centred.tied)


def inverse_deviation(xp: ModuleType, squares: AnyArray, freedom: AnyArray, eps: AnyArray, tied: AnyArray) -> AnyArray:
    """1 / (sqrt(squares / freedom) + eps), and 0, with a gradient of 0, where that means nothing."""
    undefined = tied | (freedom <= 0)
    variance = xp.where(undefined, 1, squares) / xp.where(undefined, 1, freedom)
    return xp.where(undefined, 0, 1 / (xp.sqrt(variance) + eps))
