"""The blocked back end on accelerators: blocks of rows, then blocks of their summaries, with no loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns._src.recurrence import Gain, Span, next_row

BLOCK = 32
"""Three levels reach 32,768 rows. A level is two launches, and longer blocks compile slowly."""
SMALL_BLOCK = 8
"""For more rows than that. Rounding errors add up over the rows of a block and over the levels."""


def solve(span: Span, axis: int, reverse: bool) -> Array:
    return _solve(span, axis, reverse, BLOCK if span.offset.shape[axis] <= BLOCK**3 else SMALL_BLOCK)


def _solve(span: Span, axis: int, reverse: bool, block: int) -> Array:
    blocks = _blocks(span, axis, reverse, block)
    rows = _rows(blocks, axis, reverse)
    y = jnp.zeros_like(rows[0].offset)
    if blocks.offset.shape[axis] > 1:
        starts = _solve(_join(rows, axis), axis, reverse, block)
        y = jnp.expand_dims(next_row(starts, None, axis, reverse), axis + 1)

    values = [y := row.apply(y) for row in rows]
    if blocks.offset.shape[axis] > 1 or (span.gain is not None and span.gain.factor.ndim):
        # Stored before they are stacked, the rows share one pass. Otherwise each redoes those
        # before it, which saves a launch and is cheap enough for a single block with one gain.
        values = _stored(values)
    y = lax.concatenate(values[::-1] if reverse else values, axis + 1)

    length = span.offset.shape[axis]
    y = lax.collapse(y, axis, axis + 2)
    start = y.shape[axis] - length if reverse else 0
    return lax.slice_in_dim(y, start, start + length, axis=axis)


def summarize(span: Span, axis: int, reverse: bool) -> Span:
    """One span for the whole of `axis`, which keeps size 1."""
    while span.offset.shape[axis] > 1:
        span = _join(_rows(_blocks(span, axis, reverse, SMALL_BLOCK, neutral=True), axis, reverse), axis)
    return span


def _blocks(span: Span, axis: int, reverse: bool, block: int, neutral: bool = False) -> Span:
    """Split `axis` into blocks and rows. Padding goes where it is solved last, so no row depends on it."""
    length = span.offset.shape[axis]
    size = min(block, length)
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
    return _stored(blocks)


def _stored(values: Any) -> Any:
    """Keep XLA from fusing across these arrays. Scalars stay free, or each level would launch for its own."""
    leaves, structure = jax.tree.flatten(values)
    arrays = iter(lax.optimization_barrier([x for x in leaves if x.ndim]))
    return structure.unflatten([next(arrays) if x.ndim else x for x in leaves])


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
