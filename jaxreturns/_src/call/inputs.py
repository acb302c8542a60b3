"""The rules for an estimator's arguments, which go by their names."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreturns._src.call import arrays
from jaxreturns._src.call.arrays import Refusal
from jaxreturns._src.helpers.horizons import ContinuousDiscount, require_durations

Inputs = dict[str, Any]

FLAGS = ("terminated", "truncated", "cut", "mask")
DISCOUNTS = ("gamma", "lam")
CLIPS = ("max_rho", "max_c", "max_pg_rho")
FULL_SHAPE = ("values", "next_values", "q_values")
PER_TRAJECTORY = ("last_value", "initial")


def convert(name: str, value: Any, mask: Any) -> Any:
    """One argument as an array, refusing what can be seen to be wrong on the host."""
    if name in FLAGS:
        return arrays.as_flags(name, value, None if name == "mask" else mask)
    if name in DISCOUNTS and isinstance(value, ContinuousDiscount):
        if isinstance(value.dt, jax.Array):
            return value
        dt = arrays.as_array("dt", value.dt)
        require_durations(dt, mask)
        return dataclasses.replace(value, dt=dt)
    value = arrays.as_array(name, value)
    if isinstance(value, jax.Array):
        return value
    if name in DISCOUNTS:
        cure = "must be in [0, 1]. For a rate in time, write continuous_discount(dt, rate=...)"
        arrays.require_values(name, value, (value >= 0) & (value <= 1), cure, mask)
    elif name in CLIPS:
        arrays.require_values(name, value, value >= 0, "must be 0 or more. Write math.inf for no clipping", mask)
    return value


def convert_all(arguments: Inputs) -> Inputs:
    return {name: convert(name, x, arguments.get("mask")) for name, x in arguments.items() if x is not None}


def check(function: Callable[..., Any], inputs: Inputs, time_axis: Any) -> tuple[Inputs, tuple[int, ...], int]:
    """Refuse wrong shapes and combinations. Returns the inputs at one rank, their shape and the time axis."""
    arrays.require_arguments(function, {*inputs, "n"})
    first = owner(inputs)
    shape = np.shape(inputs[first])
    axis = arrays.find_time_axis(first, shape, time_axis)

    checked = dict(inputs)
    for name, value in inputs.items():
        parts = vars(value) if isinstance(value, ContinuousDiscount) else {name: value}
        for label, part in parts.items():
            for array in jax.tree.leaves(None if isinstance(part, str) else part):
                if not isinstance(array, float):
                    arrays.require_real(label, array)
                if name in FULL_SHAPE:
                    _refuse_extra_row(function.__name__, name, np.shape(array), shape, axis)
                    arrays.require_shape(name, array, first, shape)
                elif name in PER_TRAJECTORY:
                    checked[name] = arrays.per_trajectory(name, array, shape, axis)
                else:
                    arrays.require_fit(label, array, first, shape)
    _check_bootstrap(function.__name__, inputs)
    if isinstance(gamma := inputs.get("gamma"), ContinuousDiscount) and gamma.reward_kind is None:
        raise Refusal(
            "gamma is a continuous discount with no reward_kind. Write continuous_discount(dt, ..., "
            "reward_kind='rate') if rewards are per unit of time, or 'amount' if they are per step."
        )
    return checked, shape, axis


def owner(inputs: Inputs) -> str:
    """The argument that sets the shape."""
    return "rewards" if "rewards" in inputs else "b"


def window_length(n: Any) -> int:
    n = arrays.static_integer("n", n)
    if n < 1:
        raise Refusal(f"n is {n} but must be at least 1. Write n=1 for one-step returns.")
    return n


def _refuse_extra_row(function: str, name: str, got: tuple[int, ...], shape: tuple[int, ...], axis: int) -> None:
    if name == "values" and got == (*shape[:axis], shape[axis] + 1, *shape[axis + 1 :]):
        before = ":, " * axis
        raise Refusal(
            f"values has shape {got} but rewards has {shape}. If the extra row is the value after the last "
            f"step, write {function}(rewards, values[{before}:-1], last_value=values[{before}-1], ...)."
        )


def _check_bootstrap(function: str, inputs: Inputs) -> None:
    has_last, has_next = "last_value" in inputs, "next_values" in inputs
    if has_last and has_next:
        raise Refusal("got both next_values and last_value. Drop last_value: next_values already ends with it.")
    if has_last and "truncated" in inputs:
        raise Refusal(
            "got truncated with last_value, but the row after a truncation belongs to another episode. Write "
            "next_values=adapters.next_values(values, last_value, autoreset=..., ...) in place of last_value."
        )
    if function in ("gae", "vtrace", "lambda_returns", "n_step_returns") and not has_next:
        if not has_last:
            raise Refusal(
                "got neither next_values nor last_value, so there is nothing to bootstrap from. "
                f"Write {function}(rewards, values, last_value=...), with 0 if nothing follows, or next_values=..."
            )
        if "values" not in inputs:
            raise Refusal(f"got last_value but no values. Write {function}(rewards, values, last_value=...).")
