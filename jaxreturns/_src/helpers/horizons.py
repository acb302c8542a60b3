"""Discounting in time rather than in steps: rates, horizons and the weight of a step's reward."""

import math
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxreturns._src.call import arrays, helper_call
from jaxreturns._src.call.arrays import Refusal, names_refusals
from jaxreturns._src.call.kinds import require_durations
from jaxreturns._src.durations import ContinuousDiscount, RewardKind, Timing
from jaxreturns.types import Data

INSTANT = 1e30
"""Stands in for an infinite rate, which would give NaN at Δt = 0."""


@names_refusals
def continuous_discount(
    dt: Data,
    *,
    reward_kind: RewardKind | None = None,
    rule: Timing = "right",
    rate: Data | None = None,
    gamma_per_unit: Data | None = None,
    half_life: Data | None = None,
) -> ContinuousDiscount:
    """A discount for steps of uneven length, to pass as `gamma` or `lam`.

        γ_t = exp(−rate · Δt_t)

    Args:
        dt: how long each step took. See `intervals` if you have timestamps.
        reward_kind: `"rate"` if rewards are per unit of time, `"amount"` if they are per step.
            `gamma` needs it, and `lam` does not.
        rule: when a step's reward is earned: at its end (`"right"`, as in De Asis and Sutton, 2024),
            at its start (`"left"`) or evenly through it (`"hold"`).
        rate: the discount rate, in 1/time. Give exactly one of this and the next two.
        gamma_per_unit: the discount over one unit of time.
        half_life: the time in which a reward loses half its worth.

    >>> from jaxreturns import discounted_returns
    >>> gamma = continuous_discount([1, 2, 1], half_life=1, reward_kind="amount")
    >>> print(discounted_returns([4, 8, 16], gamma=gamma))
    [4. 4. 8.]
    """
    speeds = {"rate": rate, "gamma_per_unit": gamma_per_unit, "half_life": half_life}
    given = [name for name, value in speeds.items() if value is not None]
    if len(given) != 1:
        raise Refusal(f"got {' and '.join(given) or 'no rate'}. Write exactly one of {'=, '.join(speeds)}=.")
    arrays.require_choice("rule", rule, get_args(Timing))
    if reward_kind is not None:
        arrays.require_choice("reward_kind", reward_kind, get_args(RewardKind))

    # Durations in an array are checked by the estimator, which knows which rows are masked.
    dt = arrays.as_array("dt", dt)
    if isinstance(dt, float):
        require_durations(dt)
    if gamma_per_unit is not None:
        per_time = _rate_of(_checked("gamma_per_unit", gamma_per_unit, "in [0, 1]"))
    elif half_life is not None:
        per_time = math.log(2) / _checked("half_life", half_life, "above 0")
    else:
        per_time = _checked("rate", rate, "0 or more")
    if isinstance(per_time, float):
        return ContinuousDiscount(dt, min(float(per_time), INSTANT), reward_kind, rule)
    return ContinuousDiscount(dt, arrays.library_of(per_time).minimum(per_time, INSTANT), reward_kind, rule)


@names_refusals
def discount_factor(rate: Data, dt: Data) -> Any:
    """The discount over a step of length `dt`: `exp(−rate · dt)`.

    >>> print(round(discount_factor(0.1, 0.05), 3))
    0.995
    """
    rate, dt = _checked("rate", rate, "0 or more"), _checked("dt", dt, "0 or more")
    library = arrays.library_of(rate, dt)
    return library.exp(-library.minimum(rate, INSTANT) * dt)


@names_refusals
def discount_rate(gamma: Data, dt: Data) -> Any:
    """The rate that discounts a step of length `dt` by `gamma`: `−ln(gamma) / dt`."""
    gamma, dt = _checked("gamma", gamma, "in [0, 1]"), _checked("dt", dt, "above 0")
    return _rate_of(gamma) / dt


@names_refusals
def horizon(rate: Data, epsilon: Data) -> Any:
    """The time after which a reward counts for less than `epsilon`: `ln(1/ε) / rate`.

    >>> print(round(horizon(0.1, 0.1), 2))
    23.03
    """
    rate, epsilon = _checked("rate", rate, "0 or more"), _checked("epsilon", epsilon, "in (0, 1)")
    with np.errstate(divide="ignore"):
        return _rate_of(epsilon) / rate


@names_refusals
def rate_for_horizon(horizon: Data, epsilon: Data) -> Any:
    """The rate at which a reward `horizon` away counts for `epsilon`: `ln(1/ε) / horizon`."""
    return _rate_of(_checked("epsilon", epsilon, "in (0, 1)")) / _checked("horizon", horizon, "above 0")


@names_refusals
def geometric_return(reward: Data, gamma: Data) -> Any:
    """The value of a constant reward for ever, `r / (1 − γ)`. Use it as `last_value`.

    >>> print(geometric_return(7, 0.5))
    14.0
    """
    return arrays.as_array("reward", reward) / (1 - _checked("gamma", gamma, "in [0, 1)"))


_RANGES = {
    "0 or more": lambda x: x >= 0,
    "above 0": lambda x: x > 0,
    "in [0, 1]": lambda x: (x >= 0) & (x <= 1),
    "in [0, 1)": lambda x: (x >= 0) & (x < 1),
    "in (0, 1)": lambda x: (x > 0) & (x < 1),
}


def _checked(name: str, value: Any, allowed: str) -> Any:
    """`value` in at least float32. Outside its range it is refused on the host, and NaN on a device."""
    value = arrays.as_array(name, value)
    if isinstance(value, jax.Array):
        value = value if jax.typeof(value).weak_type else value.astype(helper_call.result_dtype(value))
        return jnp.where(_RANGES[allowed](value), value, jnp.nan)
    arrays.require_values(name, value, _RANGES[allowed](value), f"must be {allowed}")
    return value if isinstance(value, float) else value.astype(np.float64)


def _rate_of(discount: Any) -> Any:
    """−ln(discount), with a finite gradient at 0."""
    library = arrays.library_of(discount)
    return library.where(discount == 0, math.inf, 0 - library.log(library.where(discount == 0, 1, discount)))[()]
