"""The blocked back end on a CPU: a loop that overwrites the offsets with the results, a tile at a time.

XLA runs elementwise passes on every core but a loop on one, so the loop does as little as it can.
It carries its value in float64, which a CPU has at almost no cost, so errors do not build up.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns.recurrence import Gain, Span

LANES = 8
"""Trajectories solved side by side, so that the processor need not wait for each step's result."""


def solve(span: Span, axis: int, reverse: bool) -> Array:
    shape = span.offset.shape
    packed = span.gain is not None and span.gain.decay is not None
    gain = None if span.gain is None else _pack(span.gain) if packed else span.gain.factor
    y, gain, cut = jax.tree.map(lambda x: _as_three_axes(x, shape, axis), (span.offset, gain, span.cut))
    outer, length, inner = y.shape
    wide = jnp.float64 if jnp.issubdtype(y.dtype, jnp.floating) else y.dtype

    def solve_tile(y: Array, first: Array | int, lanes: int) -> Array:
        def step(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            following, y = state
            corner = [jnp.asarray(i, jnp.uint32) for i in (first, length - 1 - done if reverse else done, 0)]

            def read(x: Array) -> Array:
                return lax.dynamic_slice(x, corner, (min(lanes, x.shape[0]), 1, x.shape[2]))

            offset = read(y).astype(wide)
            if gain is not None:
                factor = read(gain).astype(wide)
                following *= jnp.where(factor < 0, 1 + factor, factor) if packed else factor
            value = offset + following if cut is None else jnp.where(read(cut), offset, offset + following)
            return value, lax.dynamic_update_slice(y, value.astype(y.dtype), corner)

        return lax.fori_loop(0, length, step, (jnp.zeros_like(y, wide, shape=(lanes, 1, inner)), y))[1]

    lanes = max(1, LANES // inner)
    tiles, left_over = divmod(outer, lanes)
    with jax.enable_x64(True):
        if left_over:
            y = solve_tile(y, tiles * lanes, left_over)
        if tiles:
            y = lax.fori_loop(0, tiles, lambda tile, y: solve_tile(y, tile * lanes, lanes), y)
    return y.reshape(shape)


def _pack(gain: Gain) -> Array:
    """A gain that is not negative, in one number: itself, or minus its decay if it is just under 1."""
    decay = gain.shortfall
    return jnp.where((decay > 0) & (decay < 0.5), -decay, gain.factor)


def _as_three_axes(x: Array, shape: tuple[int, ...], axis: int) -> Array:
    """View `x` as (before time, time, after time). A group along which it is constant keeps size 1."""
    x = x.reshape(x.shape or (1,) * len(shape))
    groups = (slice(axis), slice(axis, axis + 1), slice(axis + 1, None))
    sizes = [shape[group] if math.prod(x.shape[group]) > 1 else x.shape[group] for group in groups]
    return jnp.broadcast_to(x, sum(sizes, ())).reshape([math.prod(size) for size in sizes])
