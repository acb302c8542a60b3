"""The recurrence in plain XLA: blocks of rows, then blocks of their summaries."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns._src.axes import is_symbolic, next_row
from jaxreturns._src.recurrence import Span

BLOCK = 32
"""Three levels reach 32,768 rows. A level is two launches, and longer blocks compile slowly."""
SMALL_BLOCK = 8
"""For more rows than that. Rounding errors add up over the rows of a block and over the levels."""
OPEN_LEVELS = 5
"""Where the length is left open, so many levels of small blocks, and then a loop over what remains."""
CPU_LEVELS = 2
"""The same on a CPU, at any length. Its compiler looks through barriers, and can take minutes over a deep tree."""
SHORT = 16
"""Up to so many rows, redoing the work for each row costs an accelerator less than a second launch."""


def solve(span: Span, axis: int, reverse: bool) -> Array:
    """The recurrence's value at each row, starting from 0."""
    length = span.offset.shape[axis]
    if is_symbolic(length):
        return _solve(span, axis, reverse, SMALL_BLOCK, OPEN_LEVELS)
    return _solve(span, axis, reverse, SMALL_BLOCK if length > BLOCK**3 else BLOCK, math.inf)


def solve_on_a_cpu(span: Span, axis: int, reverse: bool) -> Array:
    """`solve` in float64, where a loop over the top summaries loses nothing."""
    return _solve(span, axis, reverse, SMALL_BLOCK, CPU_LEVELS)


def solve_in_few_launches(span: Span, axis: int, reverse: bool) -> Array:
    """`solve` for an accelerator. On a short axis nothing is stored, so XLA may fuse it with the rule around it."""
    length = span.offset.shape[axis]
    if is_symbolic(length) or length > SHORT:
        return solve(span, axis, reverse)

    def row_at(t: int) -> Span:
        return jax.tree.map(lambda x: x if x.ndim == 0 or x.shape[axis] == 1 else lax.index_in_dim(x, t, axis), span)

    y = jnp.zeros_like(row_at(0).offset)
    values = [y := row_at(t).step(y) for t in (reversed(range(length)) if reverse else range(length))]
    return lax.concatenate(values[::-1] if reverse else values, axis)


def solve_in_order(span: Span, axis: int, reverse: bool) -> Array:
    """The same in a loop, for a few summaries."""

    def step(following: Array, row: Span) -> tuple[Array, Array]:
        y = row.step(following)
        return y, y

    rows = jax.tree.map(lambda x: jnp.moveaxis(jnp.broadcast_to(x, span.offset.shape), axis, 0), span)
    _, ys = lax.scan(step, jnp.zeros(rows.offset.shape[1:], rows.offset.dtype), rows, reverse=reverse)
    return jnp.moveaxis(ys, 0, axis)


def _solve(span: Span, axis: int, reverse: bool, block: int, levels: float) -> Array:
    if not levels:
        return solve_in_order(span, axis, reverse)
    blocks = _blocks(span, axis, reverse, block)
    rows = _rows(blocks, axis, reverse)
    several_blocks = blocks.offset.shape[axis] != 1
    y = jnp.zeros_like(rows[0].offset)
    if several_blocks:
        starts = _solve(_join(rows, axis), axis, reverse, block, levels - 1)
        y = jnp.expand_dims(next_row(starts, None, axis, reverse), axis + 1)

    values = [y := row.step(y) for row in rows]
    if several_blocks or (span.gain is not None and span.gain.factor.ndim):
        # Stored before they are stacked, the rows share one pass. Otherwise each redoes those
        # before it, which saves a launch and is cheap enough for a single block with one gain.
        values = _stored(values)
    y = lax.concatenate(values[::-1] if reverse else values, axis + 1)

    length = span.offset.shape[axis]
    y = lax.collapse(y, axis, axis + 2)
    return _pad(y, axis, reverse, length - y.shape[axis])


def summarize(span: Span, axis: int, reverse: bool) -> Span:
    """One span for the whole of `axis`, which keeps size 1."""
    while span.offset.shape[axis] > 1:
        span = _join(_rows(_blocks(span, axis, reverse, SMALL_BLOCK, neutral=True), axis, reverse), axis)
    return span


def _blocks(span: Span, axis: int, reverse: bool, block: int, neutral: bool = False) -> Span:
    """Split `axis` into blocks and rows. Padding goes where it is solved last, so no row depends on it."""
    length = span.offset.shape[axis]
    size = block if is_symbolic(length) else min(block, length)
    count = (length - 1) // size + 1
    spare = count * size - length
    if neutral and spare:
        # A summary takes the padding in, so there it needs a gain of 1, even beside a constant gain.
        span = jax.tree.map(lambda x: jnp.broadcast_to(x, span.offset.shape), span)

    def split(x: Array, fill: int = 0) -> Array:
        if x.ndim == 0:
            return x
        if x.shape[axis] == 1:
            return jnp.expand_dims(x, axis + 1)
        return _pad(x, axis, reverse, spare, fill).reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])

    blocks = jax.tree.map(split, span)
    if span.gain is not None and blocks.gain is not None:
        blocks = blocks._replace(gain=dataclasses.replace(blocks.gain, factor=split(span.gain.factor, 1)))
    return _stored(blocks)


def _pad(x: Array, axis: int, reverse: bool, rows: int, fill: int = 0) -> Array:
    """Add rows on the side that is solved last. A negative number takes them off."""
    edges = (rows, 0, 0) if reverse else (0, rows, 0)
    return lax.pad(x, jnp.asarray(fill, x.dtype), [edges if d == axis else (0, 0, 0) for d in range(x.ndim)])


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
