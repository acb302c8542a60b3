"""The blocked back end on a CPU: a loop that overwrites the offsets with the results, a tile at a time.

XLA runs elementwise passes on every core but a loop on one, so the loop does as little as it can.
It carries its value in float64, so that errors do not build up.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns._src.recurrence import Gain, Span

LANES = 4
"""Trajectories solved side by side, so that no step waits for the last. More would evict each other from the cache."""
LONG = 1 << 14
"""From this length, each of a few trajectories is cut into stretches that fill the lanes."""
SHORT, VECTOR = 128, 8
"""Up to this length errors have no room to build up, and from this width float32 is faster."""


class _Links(NamedTuple):
    """How each row depends on the next. If `packed`, a negative gain stands for that much less than 1."""

    gain: Array | None
    cut: Array | None
    packed: bool

    def map(self, function: Any) -> "_Links":
        gain, cut = jax.tree.map(function, (self.gain, self.cut))
        return _Links(gain, cut, self.packed)

    def step(self, offset: Array, following: Array) -> Array:
        if self.gain is None:
            value = offset + following
        elif not self.packed:
            value = offset + self.gain.astype(following.dtype) * following
        elif following.dtype == jnp.float32:
            value = (self.gain < 0).astype(jnp.float32) * following + (offset + self.gain * following)
        else:
            # Adds 1 to a negative gain, faster than `where` does: scaled, any other float32 has a floor of 0.
            gain = self.gain.astype(following.dtype)
            value = offset + (gain - jnp.floor(gain * 2.0**-128)) * following
        return value if self.cut is None else jnp.where(self.cut, offset, value)


def solve(span: Span, axis: int, reverse: bool) -> Array:
    shape = span.offset.shape
    packed = span.gain is not None and span.gain.decay is not None and span.offset.dtype == jnp.float32
    gain = None if span.gain is None else _pack(span.gain) if packed else span.gain.factor
    y = _around_time(span.offset, shape, axis)
    links = _Links(gain, span.cut, packed).map(lambda x: _around_time(x, shape, axis))
    few_and_long = len(y) < LANES and y.shape[1] >= LONG and y.ndim == 2
    with jax.enable_x64(True):
        return (_solve_in_stretches if few_and_long else _solve_in_lanes)(y, links, reverse).reshape(shape)


def _solve_in_lanes(y: Array, links: _Links, reverse: bool) -> Array:
    outer, _, *after = y.shape
    lanes = max(1, LANES // math.prod(after))
    tiles, left_over = divmod(outer, lanes)

    # Where they divide evenly, lanes lie far apart and each runs through memory without a jump.
    groups = 1 if left_over else lanes

    def grouped(x: Array) -> Array:
        return x[None] if len(x) == 1 else x.reshape(groups, -1, *x.shape[1:])

    def solve_tile(done: Array, y: Array) -> Array:
        width = lanes // groups
        return _solve_tile(y, links, reverse, _place(done, tiles, reverse) * width, width)

    y, links = grouped(y), links.map(grouped)
    if left_over:
        y = _solve_tile(y, links, reverse, tiles * lanes, left_over)
    return lax.fori_loop(0, tiles, solve_tile, y) if tiles else y


def _solve_tile(y: Array, links: _Links, reverse: bool, first: Array | int, width: int) -> Array:
    """`y` is (groups, trajectories, time, ...). Solve `width` trajectories of each group, from the `first`."""
    groups, _, length, *after = y.shape
    dtype = y.dtype if length <= SHORT and math.prod(after) >= VECTOR else _widest(y)

    def step(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        following, y = state
        corner = _unsigned(0, first, _place(done, length, reverse), 0)[: y.ndim]

        def read(x: Array) -> Array:
            return lax.dynamic_slice(x, corner, (len(x), min(width, x.shape[1]), 1, *x.shape[3:]))

        value = links.map(read).step(read(y).astype(dtype), following)
        return value, lax.dynamic_update_slice(y, value.astype(y.dtype), corner)

    return lax.fori_loop(0, length, step, (jnp.zeros_like(y, dtype, shape=(groups, width, 1, *after)), y))[1]


def _solve_in_stretches(y: Array, links: _Links, reverse: bool) -> Array:
    """Solve each stretch from 0. Then add what reaches it from the next, until that is cut or has faded."""
    outer, length = y.shape
    spare, size = -length % LANES, math.ceil(length / LANES)
    edges = (spare, 0) if reverse else (0, spare)

    def split(x: Array) -> Array:
        if x.size == 1:
            return x[None]
        return jnp.pad(jnp.broadcast_to(x, (outer, length)), ((0, 0), edges)).reshape(-1, 1, size)

    links = links.map(split)
    y = _solve_tile(split(y), links, reverse, 0, 1)
    faded = jnp.finfo(y.dtype).tiny if jnp.issubdtype(y.dtype, jnp.floating) else 1

    def read(x: Array, stretch: Array, row: Array | int) -> Array:
        return lax.dynamic_slice(x, _unsigned(stretch, 0, row), (1, 1, 1))

    def mend(done: Array, y: Array) -> Array:
        stretch = done // (LANES - 1) * LANES + _place(done % (LANES - 1) + 1, LANES, reverse)

        def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            rows, reaching, y = state
            row = _place(rows, size, reverse)
            reaching = links.map(lambda x: read(x, stretch, row)).step(jnp.zeros_like(reaching), reaching)
            mended = (read(y, stretch, row) + reaching).astype(y.dtype)
            return rows + 1, reaching, lax.dynamic_update_slice(y, mended, _unsigned(stretch, 0, row))

        beyond = read(y, stretch + 1, 0) if reverse else read(y, stretch - 1, size - 1)
        start = (jnp.int32(0), beyond.astype(_widest(y)), y)
        return lax.while_loop(lambda state: (state[0] < size) & ~(jnp.abs(state[1].squeeze()) < faded), step, start)[2]

    y = lax.fori_loop(0, outer * (LANES - 1), mend, y)
    return y.reshape(outer, -1)[:, edges[0] : edges[0] + length]


def _pack(gain: Gain) -> Array:
    """A gain that is not negative, in one number: itself, or minus its decay if it is just under 1."""
    decay = gain.shortfall
    return jnp.where((decay > 0) & (decay < 0.5), -decay, gain.factor)


def _around_time(x: Array, shape: tuple[int, ...], axis: int) -> Array:
    """View `x` as (before time, time, after time). A group along which it is constant keeps size 1."""
    x = x.reshape(x.shape or (1,) * len(shape))
    groups = (slice(axis), slice(axis, axis + 1), slice(axis + 1, None))
    sizes = [shape[group] if math.prod(x.shape[group]) > 1 else x.shape[group] for group in groups]
    # Older XLA copies an array to move a last axis of size 1, so there is none.
    rank = 3 if math.prod(shape[axis + 1 :]) > 1 else 2
    return jnp.broadcast_to(x, sum(sizes, ())).reshape([math.prod(size) for size in sizes[:rank]])


def _place(done: Array, count: int, reverse: bool) -> Array:
    return count - 1 - done if reverse else done


def _unsigned(*indices: Array | int) -> list[Array]:
    """JAX would test signed indices for being negative, on every step."""
    return [jnp.asarray(index, jnp.uint32) for index in indices]


def _widest(x: Array) -> Any:
    return jnp.float64 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
