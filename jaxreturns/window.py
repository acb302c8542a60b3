"""Sums over a window of n rows, by doubling spans: O(T) memory, log n passes, and no subtraction."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns import backends
from jaxreturns.backends import Site
from jaxreturns.recurrence import Span, full_shape, row_numbers, shift
from jaxreturns.sharding import gather_shards
from jaxreturns.sweep import ArraySweep

Window = tuple[Span, Array]
"""What each row does inside a window, and what it is worth as the window's last. Every end is a cut."""


def fold_windows(windows: list[Window], mask: Array | None, n: int, sweep: ArraySweep) -> list[Array]:
    """For each row, apply the spans of `n - 1` kept rows from it onwards to the worth of the `n`th."""
    shape, axis = sweep.shape, sweep.axis
    reach = max(min(n, shape[axis]) - 1, 0)
    windows = [
        (span._replace(offset=jnp.broadcast_to(span.offset, shape)), jnp.broadcast_to(last, shape))
        for span, last in windows
    ]

    def on_shard(operands: tuple[list[Window], Array | None], site: Site) -> list[Array]:
        if sweep.backend == "kernel":
            backends.kernel(site)
        length = full_shape(operands)[site.axis]
        if site.time_shards is not None and reach:
            operands = _with_halo(*operands, min(reach, length), site)
        return [lax.slice_in_dim(y, 0, length, axis=site.axis) for y in _fold(*operands, reach, site.axis)]

    return sweep.on_each_shard(on_shard, lambda operands: _fold(*operands, reach, axis), (windows, mask))


def _fold(windows: list[Window], mask: Array | None, reach: int, axis: int) -> list[Array]:
    if mask is None or not reach:
        return [_double(span, last, reach, axis) for span, last in windows]
    packed, places = _close_gaps(windows, mask, axis)
    return [jnp.take_along_axis(y, places, axis, mode="clip") for y in _fold(packed, None, reach, axis)]


def _double(span: Span, y: Array, reach: int, axis: int) -> Array:
    for bit in range(reach.bit_length()):
        rows = 1 << bit
        if reach & rows:
            y = span.apply(shift(y, rows, axis))
        span = span.then(jax.tree.map(lambda x, rows=rows: shift(x, rows, axis), span))
    return y


def _close_gaps(rows: Any, mask: Array, axis: int) -> tuple[Any, Array]:
    """Move kept rows to the front. Also returns where each went."""
    shape = full_shape((rows, mask))
    kept = jnp.broadcast_to(mask, shape)
    places = jnp.cumsum(kept, axis, dtype=jnp.int32) - 1
    numbers = jnp.broadcast_to(row_numbers(shape, axis), shape)
    targets = jnp.where(kept, places, shape[axis])
    sources = jnp.put_along_axis(numbers, targets, numbers, axis, inplace=False, mode="drop")

    def take(x: Array) -> Array:
        return jnp.take_along_axis(jnp.broadcast_to(x, shape), sources, axis, mode="clip") if x.ndim else x

    return jax.tree.map(take, rows), places


def _with_halo(windows: list[Window], mask: Array | None, size: int, site: Site) -> tuple[list[Window], Array | None]:
    """Append the first `size` kept rows of each later time shard."""
    assert site.time_shards is not None
    axis, shape = site.axis, full_shape((windows, mask))
    kept = jnp.broadcast_to(True if mask is None else mask, shape)
    fronts = windows if mask is None else _close_gaps(windows, mask, axis)[0]
    front_kept = row_numbers(shape, axis) < kept.sum(axis, keepdims=True, dtype=jnp.int32)

    def extend(own: Array, front: Array) -> Array:
        if not own.ndim:
            return own
        halos = gather_shards(lax.slice_in_dim(jnp.broadcast_to(front, shape), 0, size, axis=axis), site)
        # Rolled round, earlier shards come after the rollout's last row, whose cut keeps them out.
        later = jnp.roll(halos, -size * (lax.axis_index(site.time_shards) + 1), axis)
        return jnp.concatenate([jnp.broadcast_to(own, shape), later], axis)

    return jax.tree.map(extend, windows, fronts), None if mask is None else extend(kept, front_kept)
