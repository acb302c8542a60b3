"""Sums over a window of n rows, by doubling spans: O(T) memory, log n passes, and no subtraction."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns._src import backends
from jaxreturns._src.backends import Site
from jaxreturns._src.recurrence import Span, full_shape, keep_where, row_numbers, shift
from jaxreturns._src.transforms.sharding import gather_shards
from jaxreturns._src.transforms.sweep import ArraySweep

Window = tuple[Span, Array]
"""What each row does inside a window, and what it is worth as the window's last. Every end is a cut."""

Jump = int | Array
"""How to reach the row after a span: so many rows on or, under a mask, a row number for each row."""

UNROLLED = 8
"""Longer windows are built in a loop, as XLA would otherwise keep every pass's arrays at once."""


def fold_windows(windows: list[Window], mask: Array | None, n: int, sweep: ArraySweep) -> list[Array]:
    """For each row, apply the spans of `n - 1` kept rows from it onwards to the worth of the `n`th."""
    shape, reach = sweep.shape, min(n, sweep.shape[sweep.axis]) - 1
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
        results = _fold(*operands, reach, site.axis, lambda span: backends.solve(span, site, True, sweep.backend))
        return [lax.slice_in_dim(y, 0, length, axis=site.axis) for y in results]

    def plain(operands: tuple[list[Window], Array | None]) -> list[Array]:
        return _fold(*operands, reach, sweep.axis, lambda span: sweep.solve(span)[0])

    return sweep.on_each_shard(on_shard, plain, (windows, mask))


def _fold(windows: list[Window], mask: Array | None, reach: int, axis: int, solve: Callable[[Span], Array]) -> Any:
    spans, lasts = zip(*windows, strict=True)
    if reach < 1:
        return list(lasts)
    shape = lasts[0].shape

    def at_next_kept_row(x: Array) -> Array:
        return shift(solve(Span(keep_where(mask, jnp.broadcast_to(x, shape)), cut=mask)), 1, axis)

    if mask is not None and reach < UNROLLED:
        # A few sweeps are faster than the gathers that doubling needs under a mask.
        for _ in range(reach):
            lasts = [span.apply(at_next_kept_row(last)) for span, last in zip(spans, lasts, strict=True)]
        return list(lasts)

    def ahead(x: Array, jump: Jump) -> Array:
        """What lies beyond the last row is never used, as that row is a cut."""
        if isinstance(jump, int) or x.ndim == 0 or x.shape[axis] == 1:
            return shift(x, jump if isinstance(jump, int) else 0, axis)
        if jump.ndim == 0:
            return jnp.roll(x, -jump, axis)
        return jnp.take_along_axis(jnp.broadcast_to(x, shape), jump.astype(jnp.uint32), axis, mode="promise_in_bounds")

    def join(first: Any, second: Any) -> Any:
        (spans, jump), (later, further) = first, second
        joined = tuple(map(Span.then, spans, jax.tree.map(lambda x: ahead(x, jump), later)))
        return joined, jump + further if mask is None else ahead(further, jump)

    # Read the binary digits of `reach` from the top: each doubles the window, and a 1 adds a row.
    whole = one = (spans, 1 if mask is None else at_next_kept_row(row_numbers(shape, axis)))
    top = reach.bit_length() - 2
    if reach < UNROLLED:
        for place in range(top, -1, -1):
            whole = join(whole, whole)
            whole = join(one, whole) if reach >> place & 1 else whole
    else:

        def double(done: Array | int, whole: Any) -> Any:
            doubled = join(whole, whole)
            return lax.cond(reach >> (top - done) & 1, lambda: join(one, doubled), lambda: doubled)

        # The first pass stands outside, as it gives the spans the shapes that they keep.
        whole = lax.fori_loop(1, top + 1, double, double(0, one))
    return [span.apply(ahead(last, whole[1])) for span, last in zip(whole[0], lasts, strict=True)]


def _with_halo(windows: list[Window], mask: Array | None, size: int, site: Site) -> tuple[list[Window], Array | None]:
    """Append the first `size` kept rows of each later time shard."""
    assert site.time_shards is not None
    axis, shape = site.axis, full_shape((windows, mask))
    order = row_numbers(shape, axis) if mask is None else jnp.argsort(~jnp.broadcast_to(mask, shape), axis, stable=True)
    front = lax.slice_in_dim(order, 0, size, axis=axis)

    def extend(own: Array) -> Array:
        if not own.ndim:
            return own
        own = jnp.broadcast_to(own, shape)
        halos = gather_shards(jnp.take_along_axis(own, front, axis), site)
        # Rolled round, earlier shards come after the rollout's last row, whose cut keeps them out.
        return jnp.concatenate([own, jnp.roll(halos, -size * (lax.axis_index(site.time_shards) + 1), axis)], axis)

    return jax.tree.map(extend, (windows, mask))
