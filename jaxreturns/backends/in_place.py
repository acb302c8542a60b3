"""The blocked back end on a CPU: a loop that overwrites the offsets with the results, a tile at a time.

XLA runs elementwise passes on every core but a loop on one, so the loop does as little as it can.
It carries its value in float64, so that errors do not build up.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns.recurrence import Gain, Span

LANES = 8
"""Trajectories solved side by side, so that the processor need not wait for each step's result."""
LONG = 1 << 14
"""From this length, a few trajectories are cut into stretches that fill the lanes."""
SHORT = 128
"""Up to this length errors have no room to build up, and vectors of float32 are faster."""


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
            gain = self.gain.astype(following.dtype)
            value = offset + jnp.where(gain < 0, 1 + gain, gain) * following
        return value if self.cut is None else jnp.where(self.cut, offset, value)


def solve(span: Span, axis: int, reverse: bool) -> Array:
    shape = span.offset.shape
    packed = span.gain is not None and span.gain.decay is not None
    gain = None if span.gain is None else _pack(span.gain) if packed else span.gain.factor
    y = _around_time(span.offset, shape, axis)
    links = _Links(gain, span.cut, packed).map(lambda x: _around_time(x, shape, axis))
    few_and_long = y.shape[0] < LANES // 2 and y.shape[1] >= LONG and y.ndim == 2
    with jax.enable_x64(True):
        return (_solve_in_stretches if few_and_long else _solve)(y, links, reverse).reshape(shape)


def _solve(y: Array, links: _Links, reverse: bool) -> Array:
    outer, length, *after = y.shape
    inner = math.prod(after)
    dtype = y.dtype if length <= SHORT and inner >= LANES else _widest(y)
    lanes = max(1, LANES // inner)
    tiles, left_over = divmod(outer, lanes)

    # Where they divide evenly, lanes lie far apart and each runs through memory without a jump.
    groups = 1 if left_over else lanes

    def grouped(x: Array) -> Array:
        return x[None] if len(x) == 1 else x.reshape(groups, -1, *x.shape[1:])

    y, links = grouped(y), links.map(grouped)

    def solve_tile(y: Array, first: Array | int, width: int) -> Array:
        def step(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            following, y = state
            corner = _unsigned(0, first, _place(done, length, reverse), 0)[: y.ndim]

            def read(x: Array) -> Array:
                return lax.dynamic_slice(x, corner, (len(x), min(width, x.shape[1]), 1, *x.shape[3:]))

            value = links.map(read).step(read(y).astype(dtype), following)
            return value, lax.dynamic_update_slice(y, value.astype(y.dtype), corner)

        return lax.fori_loop(0, length, step, (jnp.zeros_like(y, dtype, shape=(groups, width, 1, *after)), y))[1]

    if left_over:
        y = solve_tile(y, tiles * lanes, left_over)
    if tiles:
        width = lanes // groups
        y = lax.fori_loop(0, tiles, lambda done, y: solve_tile(y, _place(done, tiles, reverse) * width, width), y)
    return y.reshape(outer, length, *after)


def _solve_in_stretches(y: Array, links: _Links, reverse: bool) -> Array:
    """Solve each stretch from 0. Then add what reaches it from the next, until that is cut or has faded."""
    outer, length = y.shape
    spare, size = -length % LANES, math.ceil(length / LANES)
    edges = (spare, 0) if reverse else (0, spare)

    def split(x: Array) -> Array:
        if x.size == 1:
            return x
        return jnp.pad(jnp.broadcast_to(x, (outer, length)), ((0, 0), edges)).reshape(-1, size)

    links = links.map(split)
    y = _solve(split(y), links, reverse)
    faded = jnp.finfo(y.dtype).tiny if jnp.issubdtype(y.dtype, jnp.floating) else 1

    def mend(done: Array, y: Array) -> Array:
        stretch = done // (LANES - 1) * LANES + _place(done % (LANES - 1) + 1, LANES, reverse)

        def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            rows, reaching, y = state
            corner = _unsigned(stretch, _place(rows, size, reverse))
            row = links.map(lambda x: lax.dynamic_slice(x, corner, (1, 1)))
            reaching = row.step(jnp.zeros_like(reaching), reaching)
            mended = lax.dynamic_slice(y, corner, (1, 1)) + reaching
            return rows + 1, reaching, lax.dynamic_update_slice(y, mended.astype(y.dtype), corner)

        beyond = _unsigned(stretch + 1, 0) if reverse else _unsigned(stretch - 1, size - 1)
        start = (jnp.int32(0), lax.dynamic_slice(y, beyond, (1, 1)).astype(_widest(y)), y)
        return lax.while_loop(lambda state: (state[0] < size) & ~(jnp.abs(state[1][0, 0]) < faded), step, start)[2]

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
