"""The blocked back end on accelerators: blocks of rows, then blocks of their summaries, with no loop."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns.recurrence import Gain, Span, next_row

BLOCK = 16


def solve(span: Span, axis: int, reverse: bool) -> Array:
    blocks = _blocks(span, axis, reverse)
    rows = _rows(blocks, axis, reverse)
    y = jnp.zeros_like(rows[0].offset)
    if blocks.offset.shape[axis] > 1:
        starts = solve(_join(rows, axis), axis, reverse)
        y = jnp.expand_dims(next_row(starts, None, axis, reverse), axis + 1)

    # Each row redoes the part of its block that it depends on. Were the rows stacked instead,
    # XLA would load the inputs again for every one of them.
    place = lax.broadcasted_iota(jnp.int32, blocks.offset.shape, axis + 1)
    place = len(rows) - 1 - place if reverse else place
    for done, row in enumerate(rows):
        y = jnp.where(place >= done, row.apply(y), y)

    length = span.offset.shape[axis]
    y = lax.collapse(y, axis, axis + 2)
    start = y.shape[axis] - length if reverse else 0
    return lax.slice_in_dim(y, start, start + length, axis=axis)


def summarize(span: Span, axis: int, reverse: bool) -> Span:
    """One span for the whole of `axis`, which keeps size 1."""
    while span.offset.shape[axis] > 1:
        span = _join(_rows(_blocks(span, axis, reverse, neutral=True), axis, reverse), axis)
    return span


def _blocks(span: Span, axis: int, reverse: bool, neutral: bool = False) -> Span:
    """Split `axis` into blocks and rows. Padding goes where it is solved last, so no row depends on it."""
    length = span.offset.shape[axis]
    size = min(BLOCK, length)
    spare = -length % size
    if neutral and spare:
        # A summary takes the padding in, so there it needs a gain of 1, even beside a constant gain.
        span = jax.tree.map(lambda x: jnp.broadcast_to(x, span.offset.shape), span)

    def split(x: Array, fill: int = 0) -> Array:
        if x.ndim == 0:
            return x
        if x.shape[axis] == 1:
            return jnp.expand_dims(x, axis + 1)
        edges = (spare, 0, 0) if reverse else (0, spare, 0)
        x = lax.pad(x, jnp.asarray(fill, x.dtype), [edges if d == axis else (0, 0, 0) for d in range(x.ndim)])
        return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])

    blocks = jax.tree.map(split, span)
    if span.gain is not None and blocks.gain is not None:
        blocks = blocks._replace(gain=Gain(split(span.gain.factor, 1), blocks.gain.decay))
    return lax.optimization_barrier(blocks)


def _rows(blocks: Span, axis: int, reverse: bool) -> list[Span]:
    """Each block's rows, in the order they are solved."""

    def pick(x: Array, row: int) -> Array:
        return x if x.ndim == 0 or x.shape[axis + 1] == 1 else lax.index_in_dim(x, row, axis + 1)

    size = blocks.offset.shape[axis + 1]
    rows = [jax.tree.map(functools.partial(pick, row=row), blocks) for row in range(size)]
    return rows[::-1] if reverse else rows


def _join(rows: list[Span], axis: int) -> Span:
    summary = functools.reduce(lambda later, row: row.then(later), rows)
    return jax.tree.map(lambda x: x if x.ndim == 0 else x.squeeze(axis + 1), summary)
