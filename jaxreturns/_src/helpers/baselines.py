"""Centring and scaling advantages, over a batch or within groups."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from jaxreturns._src.call import arrays, shapes
from jaxreturns._src.call.arrays import Refusal, names_refusals
from jaxreturns._src.recurrence import keep_where, zero_where
from jaxreturns._src.transforms.partitioning import sharded_like
from jaxreturns.types import Data

Baseline = Literal["mean", "leave_one_out"]
Pool = Callable[[str, Array], Array]
"""The `"sum"`, `"min"` or `"max"` of each entry's peers, broadcastable to the entries."""


@names_refusals
def normalize(x: Data, *, mask: Data | None = None, axis: int | Sequence[int] | None = None, ddof: int = 0) -> Array:
    """Zero mean and unit deviation. Constant input, a single sample and masked entries give 0.

    There is no epsilon, so the result does not depend on the unit of `x`. A sharded `x` is
    normalised as a whole.

    Args:
        x: usually advantages.
        mask: false entries are left out of the statistics.
        axis: the axis or axes to pool over. The default is all of them.
        ddof: the variance is divided by `count − ddof`. PyTorch's `std` uses 1.

    >>> print(normalize([1, 3, 100], mask=[1, 1, 0]))
    [-1.  1.  0.]
    """
    values: Any = arrays.for_jax(arrays.as_array("x", x))
    kept = None if mask is None else arrays.as_flags("mask", mask)
    if kept is not None:
        shapes.require_fit("mask", np.shape(kept), "x", np.shape(values))
    axes = None
    if axis is not None:
        axes = tuple(arrays.static_integer("axis", a) for a in (axis if isinstance(axis, Sequence) else [axis]))
        if not all(-np.ndim(values) <= a < np.ndim(values) for a in axes):
            raise Refusal(f"axis is {axis} but x has shape {np.shape(values)}. Write axis=None for all axes.")
    if _would_be_rounded(values) and not isinstance(kept, Tracer):
        usable = np.isfinite(values) & (True if kept is None else np.asarray(kept) != 0)
        values = values - values.sum(axes, where=usable, keepdims=True) / usable.sum(axes, keepdims=True).clip(1)
    return arrays.settled(_normalize(values, kept, axes, _degrees(ddof)), values, kept)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _normalize(x: Array, mask: Array | None, axes: tuple[int, ...] | None, ddof: int) -> Array:
    def pool(how: str, entries: Array) -> Array:
        return getattr(jnp, how)(entries, axes, keepdims=True)

    x = _as_floats("x", x)
    if mask is not None and mask.dtype != jnp.bool_:
        x = keep_where((mask == 0) | (mask == 1), x, jnp.nan)
    return _standardize(x, arrays.is_set(mask), pool, ddof, scale=True)[0] if x.size else x


@names_refusals
def group_advantages(
    scores: Data, *, groups: Any, baseline: Baseline = "mean", scale: bool = True, ddof: int = 1
) -> Array:
    """One advantage a sequence, against the others with its group id. A group of one, or of equals, gives 0.

    The defaults are GRPO (Shao et al., 2024), with no epsilon. `baseline="leave_one_out", scale=False`
    is RLOO (Ahmadian et al., 2024).

    Args:
        scores: one number a sequence.
        groups: ids in any order, with the shape of `scores`. On the host they may be strings.
        baseline: subtract the group's `"mean"`, or the mean of its other members.
        scale: divide by the group's standard deviation.
        ddof: the variance is divided by `count − ddof`.

    >>> print(group_advantages([1, 5, 3, 5], groups=["a", "b", "a", "b"], scale=False))
    [-1.  0.  1.  0.]
    """
    arrays.require_choice("baseline", baseline, get_args(Baseline))
    values: Any = arrays.for_jax(arrays.as_array("scores", scores))
    shapes.require_shape("groups", np.shape(groups), "scores", np.shape(values))
    if not isinstance(groups, jax.Array):
        _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
        if _would_be_rounded(values):
            values = values - values.ravel()[firsts][groups]
    return arrays.settled(_group_advantages(values, groups, baseline, bool(scale), _degrees(ddof)), values)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _group_advantages(scores: Array, groups: Array, baseline: Baseline, scale: bool, ddof: int) -> Array:
    def advantages(scores: Array, groups: Array) -> Array:
        numbers = jnp.unique(groups, return_inverse=True, size=groups.size)[1].ravel()

        def pool(how: str, entries: Array) -> Array:
            return getattr(jax.ops, f"segment_{how}")(entries, numbers, groups.size)[numbers]

        centred, count = _standardize(scores.ravel(), None, pool, ddof, scale)
        if baseline == "leave_one_out":
            centred *= count / jnp.maximum(count - 1, 1)
        return centred.reshape(scores.shape)

    scores = _as_floats("scores", scores)
    return sharded_like(scores, advantages)(scores, groups) if scores.size else scores


def _standardize(x: Array, mask: Array | None, pool: Pool, ddof: int, scale: bool) -> tuple[Array, Array]:
    """`x` less its peers' mean, over their deviation if `scale`. Also returns how many they are."""
    count = pool("sum", keep_where(mask, jnp.ones_like(x, jnp.int32))).astype(x.dtype)

    # Entries are first measured from the largest, and in units of their range. Then a large mean cannot
    # swamp the spread, no square overflows, and equal entries give exactly 0. Neither alters the result.
    below = keep_where(mask, x - pool("max", keep_where(mask, lax.stop_gradient(x), -jnp.inf)))
    centred = keep_where(mask, below - pool("sum", below) / jnp.maximum(count, 1))
    if not scale:
        return centred, count
    width = -pool("min", lax.stop_gradient(below))
    centred /= jnp.where(width > 0, width, 1)
    squares = pool("sum", centred * centred)
    undefined = (squares == 0) | (count <= ddof)
    inverse = lax.rsqrt(jnp.where(undefined, 1, squares / jnp.maximum(count - ddof, 1)))
    return keep_where(mask, zero_where(undefined, centred * inverse)), count


def _as_floats(name: str, x: Array) -> Array:
    arrays.require_real(name, x)
    return x.astype(arrays.working_dtype(x))


def _would_be_rounded(values: Any) -> bool:
    """Host float64 is centred before JAX rounds it, or a large mean would take the spread with it."""
    return isinstance(values, np.ndarray) and values.dtype == np.float64 and not jax.enable_x64.value


def _degrees(ddof: Any) -> int:
    ddof = arrays.static_integer("ddof", ddof)
    if ddof < 0:
        raise Refusal(f"ddof is {ddof}. Write 0 for the population deviation, or 1 for the sample's.")
    return ddof
