"""The mean and variance of a batch or of a stream of batches, and scaling by them."""

import functools
import math
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from jax import Array, lax

from jaxreturns._src.axes import Shape
from jaxreturns._src.call import arrays, helper_call, kinds, shapes
from jaxreturns._src.call.arrays import Refusal, names_refusals
from jaxreturns._src.call.helper_call import FLOAT32, FLOAT64
from jaxreturns._src.helpers import pools
from jaxreturns._src.helpers.primitives import AnyArray, as_floats, blocks, fresh, frozen, overwrite, rows_of
from jaxreturns.types import Data, Moments

Axes = int | Sequence[int] | None

_NO_MOMENTS = (None, None, None)


@names_refusals
def moments(
    x: Data,
    *,
    mask: Data | None = None,
    axis: Axes = None,
    axis_name: Hashable | None = None,
    running: Moments | None = None,
) -> Moments:
    """The count, mean and variance of `x`, and of all that `running` has seen.

    Args:
        x: any array. A sharded one is taken as a whole.
        mask: false entries are not read.
        axis: the axis or axes to pool over. The default is all of them.
        axis_name: a mapped axis of `shard_map`, `vmap` or `pmap` to pool over as well.
        running: the result of an earlier call.

    Returns:
        `Moments(count, mean, variance)`, each with the shape of `x` less `axis`. The variance is
        divided by `count`. With nothing seen, all three are 0.

    >>> first = moments([1, 3, 100], mask=[1, 1, 0])
    >>> print(*moments([5, 7], running=first))
    4.0 4.0 5.0
    """
    values, kept, axes = checked_batch(x, mask, axis, axis_name)
    earlier = _NO_MOMENTS if running is None else checked_moments("running", running, np.shape(values), axes)
    dtype = helper_call.result_dtype(values, *earlier)
    return helper_call.run(batch_moments, values, kept, *earlier, dtype=dtype, axes=axes, axis_name=axis_name)


def batch_moments(
    xp: ModuleType,
    x: AnyArray,
    mask: AnyArray,
    *earlier: AnyArray,
    axes: tuple[int, ...],
    axis_name: Hashable | None = None,
) -> Moments:
    """`earlier` is the fields of other `Moments`, or is absent, or `None`s."""
    x, kept = masked_floats(xp, x, mask)
    parts = [_own_moments(xp, x[rows], rows_of(kept, rows), axes) for rows in blocks(xp, x)]
    if not parts:
        own = _own_moments(xp, x, kept, axes, axis_name)
    elif 0 in axes:
        own = functools.reduce(Moments.merge, [_converted(xp, part, FLOAT64) for part in parts])
    else:
        own = Moments(*map(xp.concatenate, zip(*parts, strict=True)))
    if not earlier or earlier[0] is None:
        return own
    dtype = FLOAT64 if xp is np else helper_call.result_dtype(*earlier, *own)
    return _converted(xp, earlier, dtype).merge(_converted(xp, own, dtype))


def _own_moments(
    xp: ModuleType, x: AnyArray, kept: AnyArray | None, axes: Shape, axis_name: Hashable | None = None
) -> Moments:
    peers = pools.along_axes(xp, x.shape, axes, axis_name)
    entries, count, top, offset, _, _ = pools.centre(peers, x, kept)
    # A rounded mean would add to the variance when it is merged.
    mean = np.add(top, offset, dtype=FLOAT64) if xp is np else top + offset
    variance = peers.sum_of_squares(entries) / xp.maximum(count, 1)
    return Moments(*[statistic.squeeze(axes) for statistic in (count, mean, variance)])


def _converted(xp: ModuleType, fields: Sequence[AnyArray], dtype: np.dtype) -> Moments:
    return Moments(*[xp.asarray(field).astype(dtype) for field in fields])


@names_refusals
def normalize(
    x: Data,
    *,
    mask: Data | None = None,
    axis: Axes = None,
    ddof: int = 0,
    eps: float = 0,
    axis_name: Hashable | None = None,
    moments: Moments | None = None,
) -> Array:
    """Zero mean and unit deviation: `(x − mean) / (deviation + eps)`.

    Masked entries, a single sample and ties give 0. Values are tied if they all lie within 4 units in
    the last place of the largest: float64's for float64 input, and otherwise float32's.

    Args:
        x: usually advantages. A sharded array is normalised as a whole.
        mask: false entries are not read.
        axis: the axis or axes to pool over. The default is all of them.
        ddof: the variance is divided by `count − ddof`. PyTorch's `std` uses 1.
        eps: only to match another library. Without it the result does not depend on the unit of `x`.
        axis_name: a mapped axis of `shard_map`, `vmap` or `pmap` to pool over as well.
        moments: statistics to use in place of those of `x`, from `moments` with the same `axis`.

    Returns:
        An array of the shape of `x`.

    >>> print(normalize([1, 3, 100], mask=[1, 1, 0]))
    [-1.  1.  0.]
    >>> print(normalize([0, 8], moments=Moments(count=100, mean=4, variance=4)))
    [-2.  2.]
    """
    values, kept, axes = checked_batch(x, mask, axis, axis_name)
    degrees, added, dtype = checked_ddof(ddof), checked_eps(eps), helper_call.result_dtype(values)
    if moments is None:
        settings: dict[str, Any] = dict(axes=axes, axis_name=axis_name, ddof=degrees, ties_in=tie_dtype(values))
        return helper_call.run(_normalize, values, kept, added, dtype=dtype, **settings)
    if axis_name is not None:
        raise Refusal("got both moments and axis_name. Pass axis_name to the call of moments(...), and drop it here.")
    given = checked_moments("moments", moments, np.shape(values), axes)
    ties_in = FLOAT64 if isinstance(given.mean, float) and dtype == FLOAT64 else tie_dtype(given.mean)
    return helper_call.run(
        _normalize_by, values, kept, added, *given, dtype=dtype, axes=axes, ddof=degrees, ties_in=ties_in
    )


def _normalize(
    xp: ModuleType,
    x: AnyArray,
    mask: AnyArray,
    eps: AnyArray,
    *,
    axes: tuple[int, ...],
    axis_name: Hashable | None,
    ddof: int,
    ties_in: np.dtype,
) -> AnyArray:
    x, kept = masked_floats(xp, x, mask)
    peers = pools.along_axes(xp, x.shape, axes, axis_name)
    entries, _, factor = pools.standardize(peers, pools.centre(peers, x, kept, ties_in), ddof, eps)
    return scaled(peers, entries, factor, kept)


def _normalize_by(
    xp: ModuleType,
    x: AnyArray,
    mask: AnyArray,
    eps: AnyArray,
    *given: AnyArray,
    axes: tuple[int, ...],
    ddof: int,
    ties_in: np.dtype,
) -> AnyArray:
    x, kept = masked_floats(xp, x, mask)
    count, mean, variance = [
        xp.expand_dims(part, axes) if part.ndim else part for part in _converted(xp, given, x.dtype)
    ]
    # Tied values deviate from their mean by at most half of their spread.
    tied = xp.sqrt(frozen(xp, variance)) <= pools.TIE / 2 * pools.last_place(xp, frozen(xp, mean), ties_in)
    freedom = (count - ddof) / xp.where(count > 0, count, 1)
    entries = overwrite(xp, fresh(xp, "subtract", x, mean), None if kept is None else ~kept)
    factor = pools.inverse_deviation(xp, variance, freedom, eps, tied)
    return scaled(pools.along_axes(xp, x.shape, axes), entries, factor, kept)


def scaled(peers: pools.Pools, entries: AnyArray, factor: AnyArray, kept: AnyArray | None) -> AnyArray:
    """`entries`, which are used up, times their pool's `factor`. Masked ones stay 0 even where that is NaN."""
    xp = peers.xp
    entries *= peers.spread(factor)
    if xp is np and factor.min(initial=1) > 0 and factor.max(initial=1) < math.inf:
        return entries  # The passes below would change nothing.
    entries = overwrite(xp, entries, peers.spread(factor == 0) & (entries == 0))  # A tie would print as -0.
    return overwrite(xp, entries, None if kept is None else ~kept)


def masked_floats(xp: ModuleType, x: AnyArray, mask: AnyArray | None) -> tuple[AnyArray, AnyArray | None]:
    """`x` as floats and `mask` as booleans. A mask that the host has not checked spoils `x` where it is no flag."""
    x = as_floats(xp, x)
    if mask is None:
        return x, None
    flags = xp.asarray(mask)
    if flags.dtype == np.bool_:
        return x, flags
    return xp.where(arrays.is_flag(flags), x, math.nan), flags != 0


def tie_dtype(values: Any) -> np.dtype:
    return FLOAT64 if helper_call.is_float64(values) else FLOAT32


def checked_batch(x: Data, mask: Data | None, axis: Axes, axis_name: Hashable | None) -> tuple[Any, Any, Shape]:
    """`x` and `mask` as arrays, and the axes to pool over, counted from 0."""
    values, kept = arrays.as_real("x", x), None
    shape = np.shape(values)
    if mask is not None:
        kept = helper_call.fetched_for(values, arrays.as_flags("mask", mask))
        shapes.require_fit("mask", np.shape(kept), "x", shape)
    if axis_name is not None:
        _require_mapped(axis_name)
    if axis is None:
        return values, kept, tuple(range(len(shape)))
    given = [arrays.static_integer("axis", a) for a in (axis if isinstance(axis, Sequence) else [axis])]
    axes = {a % len(shape) for a in given if -len(shape) <= a < len(shape)}
    if len(axes) != len(given):
        raise Refusal(f"axis is {axis} but x has shape {shape}. Name each axis once, or write axis=None for all.")
    return values, kept, tuple(sorted(axes))


def _require_mapped(axis_name: Hashable) -> None:
    try:
        hash(axis_name)
        lax.axis_size(axis_name)
    except (NameError, TypeError):
        raise Refusal(
            f"axis_name is {axis_name!r}, but no shard_map, vmap or pmap around this call has that axis. Drop it: "
            "a sharded array is pooled as a whole. Across processes, join their moments(...) with Moments.merge."
        ) from None


def checked_moments(name: str, given: Moments, shape: Shape, axes: Shape) -> Moments:
    """Statistics that go with an array of this shape, pooled over `axes`."""
    if not isinstance(given, tuple) or len(given) != len(Moments._fields):
        raise Refusal(f"{name} is a {type(given).__name__}. Pass the result of moments(...), or a Moments.")
    parts = Moments(*[arrays.as_real(name, part) for part in given])
    expected = tuple([size for axis, size in enumerate(shape) if axis not in axes])
    for part in parts:
        if np.shape(part) not in ((), expected):
            raise Refusal(
                f"{name} has shape {np.shape(part)}, but x less the pooled axes has {expected}. "
                f"Pass the same axis= as when {name} was made."
            )
    kinds.require_range(f"{name}.count", kinds.AMOUNT, parts.count, None)
    return parts


def checked_ddof(ddof: int) -> int:
    ddof = ddof if type(ddof) is int else arrays.static_integer("ddof", ddof)
    if ddof < 0:
        raise Refusal(f"ddof is {ddof}. Write 0 for the population deviation, or 1 for the sample's.")
    return ddof


def checked_eps(eps: float) -> Any:
    added = arrays.as_number("eps", eps)
    kinds.require_range("eps", kinds.AMOUNT, added, None)
    return added
