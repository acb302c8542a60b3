"""Each row's successor under a mask, which has to be handed back across the masked rows."""

import jax.numpy as jnp
from jax import Array

from jaxreturns._src.call import kinds
from jaxreturns._src.call.estimator import Estimator
from jaxreturns._src.convention import Steps
from jaxreturns._src.recurrence import either, zero_where


def next_values(values: Array, last_value: Array, mask: Array, final_values: Array | None = None) -> None:
    """The name and the signature under which `adapters.next_values` runs the rule below."""


def _next_kept_values(steps: Steps) -> Array:
    values, last_value = steps.given("values").astype(steps.dtype), steps.per_trajectory("last_value")
    assert steps.mask is not None
    among, truncated = either(steps.mask, steps.flagged), steps.flag("truncated")
    if truncated is None:
        return steps.sweep.shift(steps["values"], last_value, among)

    if "final_values" in steps:
        finals = steps.given("final_values").astype(steps.dtype)
    else:
        finals = steps.sweep.shift(values, last_value)  # The filler row has it, although it is masked.
    # A kept row hands its own value back, and a masked end the value in which its episode finished.
    handed_back = jnp.where(steps.mask, values, zero_where(either(steps.terminated, ~truncated), finals))
    return jnp.where(truncated, finals, steps.sweep.shift(handed_back, last_value, among))


NEXT_KEPT_VALUES = Estimator(next_values, _next_kept_values, needs=[], own_kinds={"final_values": kinds.VALUE})
