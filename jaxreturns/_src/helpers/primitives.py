"""The few steps that NumPy and JAX spell differently. The helpers' maths is written once, over these and `xp`.

NumPy's results are made in aligned memory, which JAX adopts without a copy.
"""

import math
from types import ModuleType
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreturns._src import axes, buffers
from jaxreturns._src.axes import Shape

AnyArray: TypeAlias = Any
"""An array of the library `xp`. NumPy's and JAX's types share no base that a type checker could follow."""

BLOCK = 2**17
"""So many entries and their temporaries stay in the cache through all of NumPy's passes."""


def blocks(xp: ModuleType, x: AnyArray, multiple: int = 1) -> list[slice]:
    """Runs of a `multiple` of the rows of `x`, to work on one at a time. None if that would gain nothing."""
    if xp is not np or x.size <= 2 * BLOCK or not x.flags.c_contiguous:
        return []
    rows = multiple * max(1, BLOCK * len(x) // (x.size * multiple))
    return [slice(start, start + rows) for start in range(0, len(x), rows)] if rows < len(x) else []


def rows_of(mask: AnyArray | None, rows: slice) -> AnyArray | None:
    """The part of a mask, which may be broadcast, that goes with a block."""
    return mask[rows] if mask is not None and mask.ndim and len(mask) > 1 else mask


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return buffers.allocate(shape, dtype, math.prod(shape) * dtype.itemsize)[0]


def _zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    result = empty(shape, dtype)
    result.fill(0)
    return result


def as_floats(xp: ModuleType, x: AnyArray) -> AnyArray:
    """At least float32. NumPy keeps every digit of what float32 cannot hold."""
    x = xp.asarray(x)
    is_long = x.dtype == np.float64 or (xp is np and x.dtype.kind in "iu" and x.dtype.itemsize >= 4)
    return x.astype(np.float64 if is_long else np.float32, copy=False)


def as_bools(xp: ModuleType, flags: AnyArray) -> AnyArray:
    flags = xp.asarray(flags)
    return flags if flags.dtype == np.bool_ else flags != 0


def frozen(xp: ModuleType, x: AnyArray) -> AnyArray:
    """`x` without a gradient."""
    return x if xp is np else lax.stop_gradient(x)


def fresh(xp: ModuleType, operation: str, x: AnyArray, y: AnyArray) -> AnyArray:
    """`xp.operation(x, y)` with the shape of `x`, in memory that later steps may overwrite."""
    if xp is np:
        return getattr(np, operation)(x, y, out=empty(x.shape, x.dtype))
    return getattr(jnp, operation)(x, y)


def overwrite(xp: ModuleType, x: AnyArray, where: AnyArray | None, value: AnyArray = 0) -> AnyArray:
    """`x`, which must be the caller's own, with `value` in the places `where`."""
    if where is None:
        return x
    if xp is not np:
        return jnp.where(where, value, x)
    np.copyto(x, value, where=where)
    return x


def clipped(xp: ModuleType, x: AnyArray, limit: AnyArray) -> AnyArray:
    """`x`, which must be the caller's own, within ±`limit`."""
    return x.clip(-limit, limit, out=x) if xp is np else jnp.clip(x, -limit, limit)


def shifted(xp: ModuleType, x: AnyArray, edge: AnyArray, axis: int, backwards: bool) -> AnyArray:
    """Each row's successor, or else its predecessor, and `edge` where it has none."""
    if xp is not np:
        return axes.next_row(x, edge, axis, backwards) if x.size else x
    result = empty(x.shape, x.dtype)
    target, source = result.swapaxes(0, axis), x.swapaxes(0, axis)
    if not backwards:
        target, source = target[::-1], source[::-1]
    target[:-1] = source[1:]
    target[-1:] = edge.swapaxes(0, axis) if edge.ndim else edge
    return result


def differs_from_next(xp: ModuleType, x: AnyArray, axis: int) -> AnyArray:
    """False on the last row."""
    if xp is not np:
        return x != shifted(jnp, x, lax.slice_in_dim(x, -1, None, axis=axis), axis, True) if x.size else x != x
    result, rows = _zeros(x.shape, np.dtype(bool)), x.swapaxes(0, axis)
    np.not_equal(rows[:-1], rows[1:], out=result.swapaxes(0, axis)[:-1])
    return result


def on_last_true(xp: ModuleType, values: AnyArray, mask: AnyArray, axis: int) -> AnyArray:
    """Zeros, but for each trajectory's entry of `values` on its last true row."""
    nothing = xp.zeros((), values.dtype)
    if xp is not np:
        rows = axes.row_numbers(mask.shape, axis)
        return jnp.where(rows == jnp.where(mask, rows, -1).max(axis, keepdims=True, initial=-1), values, nothing)
    result = _zeros(mask.shape, values.dtype)
    if mask.size:
        from_the_end = np.flip(mask, axis).argmax(axis, keepdims=True)
        values = np.where(mask.any(axis, keepdims=True), values, nothing)
        np.put_along_axis(result, mask.shape[axis] - 1 - from_the_end, values, axis)
    return result


def last_true_before(xp: ModuleType, mask: AnyArray, stops: AnyArray) -> AnyArray:
    """For each of `stops`, the last true row of a flat `mask` that comes before it, or -1."""
    if xp is np:
        rows = np.flatnonzero(mask)
        return np.concatenate(([-1], rows))[rows.searchsorted(stops)]
    latest = lax.cummax(jnp.where(mask, axes.row_numbers(mask.shape, 0), -1))
    return jnp.pad(latest, (1, 0), constant_values=-1)[stops]


def scattered(xp: ModuleType, values: AnyArray, rows: AnyArray, used: AnyArray, length: int) -> AnyArray:
    """So many zeros, but for the `used` ones of `values` on their `rows`."""
    if xp is not np:
        return jnp.zeros(length, values.dtype).at[jnp.where(used, rows, length)].set(values, mode="drop")
    result = _zeros((length,), values.dtype)
    result[rows[used]] = values[used] if values.ndim else values
    return result
