"""The one recurrence, `y[t] = offset[t] + gain[t] * y[t + 1]`, and the summary of a stretch of it.

`None` stands for an absent part (a gain of 1, no cut), so that an option left out costs nothing.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def zero_where(condition: Array | None, x: Array) -> Array:
    """Drop entries by selecting, as multiplying by 0 would keep a NaN."""
    return x if condition is None else jnp.where(condition, jnp.zeros_like(x), x)


def keep_where(condition: Array | None, x: Array, otherwise: float = 0) -> Array:
    return x if condition is None else jnp.where(condition, x, jnp.full_like(x, otherwise))


def either(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a | b


class Gain(NamedTuple):
    """A multiplier that keeps its precision near 1 as well as near 0.

    In float32, 0.999999 is 1% off in its distance from 1, and so is the horizon it stands for.
    `decay` holds that distance, `1 - factor`, by itself. It is `None` where `factor` is exact.
    """

    factor: Array
    decay: Array | None = None

    @property
    def shortfall(self) -> Array:
        return 1 - self.factor if self.decay is None else self.decay

    @property
    def near_one(self) -> Array:
        return jnp.abs(self.shortfall) < 0.5

    def parts(self, y: Array) -> tuple[Array, Array]:
        """`gain * y` as a sum of two terms. Add small numbers to the second before the first."""
        near_one = self.near_one
        return keep_where(near_one, y), jnp.where(near_one, -self.shortfall, self.factor) * y

    def times(self, other: Gain) -> Gain:
        factor = self.factor * other.factor
        decay = jnp.where(self.near_one, self.shortfall + self.factor * other.shortfall, 1 - factor)
        return Gain(jnp.where(jnp.abs(decay) < 0.5, 1 - decay, factor), decay)

    def only_where(self, kept: Array | None) -> Gain:
        """This gain on kept rows, and 1 on the others."""
        decay = None if self.decay is None else keep_where(kept, self.decay)
        return Gain(keep_where(kept, self.factor, 1), decay)


class Span(NamedTuple):
    """What a stretch of rows does to the value after it: `offset + gain * y`, or `offset` if cut.

    One row is a span, and so is a block, a device's shard or a chunk of a file.
    """

    offset: Array
    gain: Gain | None = None
    cut: Array | None = None

    def apply(self, y: Array) -> Array:
        """The value at the start of the span, given the value after it."""
        y = zero_where(self.cut, y)
        if self.gain is None:
            return self.offset + y
        whole, rest = self.gain.parts(y)
        joined = whole + (self.offset + rest)
        return joined if self.cut is None else jnp.where(self.cut, self.offset, joined)

    def then(self, later: Span) -> Span:
        """The summary of this span and the one that follows it. Both have the same parts."""
        gain = None
        if self.gain is not None and later.gain is not None:
            factor, decay = self.gain.times(later.gain)
            # A product of gains above 1 may overflow where the values do not, and inf * 0 is NaN.
            largest = float(jnp.finfo(factor.dtype).max)
            gain = Gain(jnp.clip(factor, -largest, largest), decay)
        return Span(self.apply(later.offset), gain, either(self.cut, later.cut))


class Sweep(Protocol):
    """The only ways in which an estimator's rule looks beyond its own row.

    "Next" is the row that is solved just before: `t + 1`, or `t - 1` in a forward sweep.
    `initial` stands after the last row, and `None` means 0.
    """

    def solve(self, span: Span, initial: Array | None = None) -> tuple[Array, Array]:
        """The recurrence's value at each row, and at the next row."""
        ...

    def shift(self, x: Array, initial: Array | None = None) -> Array:
        """`x` at the next row."""
        ...

    def last_row(self) -> Array:
        """True on the row that has no next."""
        ...


def full_shape(operands: Any) -> tuple[int, ...]:
    """The shape that every array in a pytree broadcasts to."""
    return np.broadcast_shapes(*(x.shape for x in jax.tree.leaves(operands)))


def shift(x: Array, by: int, axis: int, fill: ArrayLike = 0) -> Array:
    """`x[t + by]` at each `t`, and `fill` beyond the edge. What is constant in time stays as it is."""
    if x.ndim == 0 or x.shape[axis] == 1:
        return x
    padding = [(-by, by, 0) if dimension == axis else (0, 0, 0) for dimension in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), padding)


def row_numbers(shape: tuple[int, ...], axis: int) -> Array:
    """0, 1, 2... along `axis`, with size 1 on the other axes."""
    return lax.broadcasted_iota(jnp.int32, tuple(n if d == axis else 1 for d, n in enumerate(shape)), axis)


def last_row(shape: tuple[int, ...], axis: int, reverse: bool) -> Array:
    return row_numbers(shape, axis) == (shape[axis] - 1 if reverse else 0)


def next_row(x: Array, initial: Array | None, axis: int, reverse: bool) -> Array:
    """`x` at the row solved just before, and `initial` where there is none."""
    moved = shift(x, 1 if reverse else -1, axis) if x.shape[axis] > 1 else jnp.zeros_like(x)
    return moved if initial is None else jnp.where(last_row(x.shape, axis, reverse), initial, moved)


def starting_from(span: Span, initial: Array | None, axis: int, reverse: bool) -> Span:
    """Fold `initial` into the last row, so that back ends always start from 0."""
    if initial is None:
        return span
    return span._replace(offset=span.apply(keep_where(last_row(span.offset.shape, axis, reverse), initial)))
