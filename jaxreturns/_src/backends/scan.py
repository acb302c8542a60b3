"""The recurrence as the textbook writes it: one row after another."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns._src.recurrence import Span


def solve(span: Span, axis: int, reverse: bool) -> Array:
    def step(following: Array, row: Span) -> tuple[Array, Array]:
        y = row.apply(following)
        return y, y

    rows = jax.tree.map(lambda x: jnp.moveaxis(jnp.broadcast_to(x, span.offset.shape), axis, 0), span)
    _, ys = lax.scan(step, jnp.zeros_like(rows.offset[0]), rows, reverse=reverse)
    return jnp.moveaxis(ys, 0, axis)
