"""From other libraries' conventions to ours."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from jaxreturns._src.axes import next_row, row_numbers
from jaxreturns._src.call import arrays, shapes
from jaxreturns._src.call.arrays import Refusal, as_array, as_flags, names_refusals
from jaxreturns._src.recurrence import keep_where
from jaxreturns._src.transforms.partitioning import sharded_like
from jaxreturns.types import Data

__all__ = ["ends_from_starts", "next_values", "place_scores", "reset_mask"]

Autoreset = Literal["next_step", "same_step"]


@names_refusals
def next_values(
    values: Data,
    last_value: Data,
    *,
    autoreset: Autoreset,
    truncated: Data | None = None,
    final_values: Data | None = None,
    time_axis: int | None = None,
) -> Array:
    """The value of each step's true successor, for an estimator's `next_values`.

    Args:
        values: V of the observation that each step started from.
        last_value: V of the observation after the last row.
        autoreset: `"next_step"` if the step after an end only resets (Gymnasium's default), and
            `"same_step"` if the ending step already returns the next episode's first observation.
        truncated: for `"same_step"`, the rows whose successor is hidden.
        final_values: for `"same_step"`, V of the final observation on those rows. Where the
            environment does not give it (Brax, gymnax), `values` is the usual approximation.
        time_axis: required above rank 1.

    >>> print(next_values([1, 2, 3], 4, autoreset="same_step", truncated=[0, 1, 0], final_values=[0, 9, 0]))
    [2. 9. 4.]
    """
    arrays.require_choice("autoreset", autoreset, get_args(Autoreset))
    finals = ()
    if autoreset == "same_step":
        if truncated is None or final_values is None:
            raise Refusal(
                "autoreset='same_step' hides the successor of a truncated step. Write truncated=... and "
                "final_values=..., the value of each final observation (final_values=values approximates it)."
            )
        finals = (as_flags("truncated", truncated), as_array("final_values", final_values))
    elif final_values is not None:
        raise Refusal("got final_values, which autoreset='next_step' has no use for. Did you mean 'same_step'?")
    return _run(
        _next_values, "values", time_axis, as_array("values", values), as_array("last_value", last_value), *finals
    )


def _next_values(axis: int, values: Array, last_value: Array, *finals: Array) -> Array:
    dtype = arrays.working_dtype((values, last_value, finals[1:]))
    last_value = shapes.per_trajectory("last_value", last_value, values.shape, axis)
    shifted = next_row(values.astype(dtype), last_value.astype(dtype), axis, reverse=True)
    if not finals:
        return shifted
    truncated, final_values = finals
    shapes.require_fit("truncated", truncated.shape, "values", values.shape)
    shapes.require_shape("final_values", final_values.shape, "values", values.shape)
    return jnp.where(truncated, final_values.astype(dtype), shifted)


@names_refusals
def reset_mask(terminated: Data, truncated: Data, *, previous_end: Data, time_axis: int | None = None) -> Array:
    """False on the filler row that next-step autoreset puts after each end. Pass it as `mask`.

    `previous_end` says, for each trajectory, whether the row before this window was an end.

    >>> print(reset_mask([0, 1, 0, 0], [0, 0, 0, 0], previous_end=True))
    [False  True False  True]
    """
    flags = as_flags("terminated", terminated), as_flags("truncated", truncated)
    return _run(_reset_mask, "terminated", time_axis, *flags, as_flags("previous_end", previous_end))


def _reset_mask(axis: int, terminated: Array, truncated: Array, previous_end: Array) -> Array:
    shapes.require_fit("truncated", truncated.shape, "terminated", terminated.shape)
    before = shapes.per_trajectory("previous_end", previous_end != 0, terminated.shape, axis)
    return ~next_row((terminated != 0) | (truncated != 0), before, axis, reverse=False)


@names_refusals
def ends_from_starts(starts: Data, next_start: Data, *, time_axis: int | None = None) -> Array:
    """End flags, from the start flags that CleanRL and Stable-Baselines3 store.

    `next_start` is the start flag of the row after this window: CleanRL's `next_done`.

    >>> print(ends_from_starts([1, 0, 1, 0], next_start=True))
    [False  True False  True]
    """
    return _run(_ends_from_starts, "starts", time_axis, as_flags("starts", starts), as_flags("next_start", next_start))


def _ends_from_starts(axis: int, starts: Array, next_start: Array) -> Array:
    after = shapes.per_trajectory("next_start", next_start != 0, starts.shape, axis)
    return next_row(starts != 0, after, axis, reverse=True)


@names_refusals
def place_scores(scores: Data, mask: Data, *, time_axis: int | None = None) -> Array:
    """Per-token rewards from one score a sequence, which goes on its last kept token.

    >>> print(place_scores(5, [1, 0, 1, 0]))
    [0. 0. 5. 0.]
    """
    return _run(_place_scores, "mask", time_axis, as_flags("mask", mask), as_array("scores", scores))


def _place_scores(axis: int, mask: Array, scores: Array) -> Array:
    scores = shapes.per_trajectory("scores", scores.astype(arrays.working_dtype(scores)), mask.shape, axis)
    rows = row_numbers(mask.shape, axis)
    last = jnp.where(mask, rows, -1).max(axis, keepdims=True, initial=-1)
    return keep_where(rows == last, scores)


def _run(adapter: Callable[..., Array], owner: str, time_axis: int | None, *operands: Any) -> Array:
    """Compile an adapter whose result has the shape and sharding of its first operand, called `owner`."""
    compiled = _compiled(adapter, owner, arrays.optional_integer("time_axis", time_axis))
    return arrays.settled(compiled(*map(arrays.for_jax, operands)), operands)


@functools.cache
def _compiled(adapter: Callable[..., Array], owner: str, time_axis: int | None) -> Callable[..., Array]:
    def run(first: Array, *others: Array) -> Array:
        axis = shapes.find_time_axis(owner, first.shape, time_axis)
        return sharded_like(first, functools.partial(adapter, axis))(first, *others)

    return jax.jit(run)
