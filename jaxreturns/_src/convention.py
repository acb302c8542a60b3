"""The convention, written once: what flags, masks and successors mean to every estimator."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreturns._src.call.arrays import is_set, working_dtype
from jaxreturns._src.call.inputs import CLIPS, DISCOUNTS, FLAGS, Inputs
from jaxreturns._src.helpers.horizons import ContinuousDiscount
from jaxreturns._src.recurrence import Gain, Span, Sweep, either, keep_where, zero_where


class Rows:
    """A call's arguments in the working dtype, with masked rows blanked so that nothing reads them."""

    def __init__(self, inputs: Inputs, sweep: Sweep) -> None:
        self.inputs = inputs
        self.sweep = sweep
        # A Gain was made from the host's numbers, and like them it follows the arrays.
        self.dtype = working_dtype([x for name, x in inputs.items() if name not in FLAGS and not isinstance(x, Gain)])
        self.mask = self.flag("mask")

    def __getitem__(self, name: str) -> Array:
        return self.per_step(self.inputs[name])

    def flag(self, name: str) -> Array | None:
        return is_set(self.inputs.get(name))

    def per_step(self, x: Array) -> Array:
        x = x.astype(self.dtype)
        return keep_where(self.mask, x) if x.ndim else x

    def per_trajectory(self, name: str) -> Array | None:
        return self.inputs[name].astype(self.dtype) if name in self.inputs else None

    def spoil(self, x: Array) -> Array:
        """NaN on each kept row with a value that the host would have refused."""
        checks = [good for name, value in self.inputs.items() if (good := _is_valid(name, value)) is not None]
        if not checks:
            return x
        return keep_where(self.mask, keep_where(functools.reduce(jnp.logical_and, checks), x, math.nan))

    def solve(
        self, offset: Array, gain: Gain | None, cut: Array | None, initial: Array | None = None
    ) -> tuple[Array, Array]:
        """`y = offset + gain * y_next` over kept rows, and `y_next`, which is 0 at a cut."""
        span = Span(keep_where(self.mask, offset), gain and gain.only_where(self.mask), cut)
        y, following = self.sweep.solve(span, initial)
        return y, zero_where(cut, following)


class Steps(Rows):
    """A rollout as an estimator sees it. Each part is worked out only if the estimator asks for it."""

    def __init__(self, inputs: Inputs, sweep: Sweep) -> None:
        super().__init__(inputs, sweep)
        self.terminated = self.flag("terminated")
        self.flagged = either(self.terminated, self.flag("truncated"))

    @functools.cached_property
    def rewards(self) -> Array:
        """w_t r_t."""
        rewards, gamma = self["rewards"], self.inputs.get("gamma")
        return self.spoil(self._in_time(gamma).weigh(rewards) if isinstance(gamma, ContinuousDiscount) else rewards)

    @functools.cached_property
    def gamma(self) -> Gain:
        return self._discount("gamma")

    @functools.cached_property
    def lam(self) -> Gain:
        return self._discount("lam")

    @functools.cached_property
    def next_values(self) -> Array:
        """V'_t, and 0 at a termination."""
        if "next_values" in self.inputs:
            following = self["next_values"]
        elif self.mask is None:
            following = self.sweep.shift(self["values"], self.per_trajectory("last_value"))
        else:
            # A kept row hands its value back, a masked termination 0, and other rows what they were handed.
            span = Span(self["values"], cut=either(self.mask, self.terminated))
            following = keep_where(self.mask, self.sweep.solve(span, self.per_trajectory("last_value"))[1])
        return zero_where(self.terminated, following)

    @functools.cached_property
    def ends(self) -> Array:
        """Kept rows that no later kept row of the same episode follows."""
        if self.mask is None:
            last = self.sweep.last_row()
        else:
            span = Span(self.mask.astype(self.dtype), cut=either(self.mask, self.flagged))
            last = self.sweep.solve(span)[1] == 0
        ends = last if self.flagged is None else last | self.flagged
        return ends if self.mask is None else ends & self.mask

    def backup(self, x: Array) -> Array:
        """w_t r_t + γ_t x."""
        return Span(self.rewards, self.gamma).apply(x)

    def td_errors(self, values: Array) -> Array:
        """δ_t = w_t r_t + γ_t V'_t − V_t, ordered so that two large values cancel before they are rounded."""
        whole, rest = self.gamma.parts(self.next_values)
        return (whole - values) + (self.rewards + rest)

    def accumulate(self, offset: Array, gain: Gain, initial: Array | None = None) -> tuple[Array, Array]:
        """`y = offset + [gain * y_next]` within each episode, and `y_next`, which is 0 at an end."""
        return self.solve(offset, gain, self.flagged, initial)

    def ratios(self, at_most: Array | float) -> Array:
        """min(at_most, ρ_t). The exponent is capped first, so that value and gradient stay finite."""
        log_ratios, cap = self["log_ratios"], math.log(jnp.finfo(self.dtype).max) - 2
        ratios = jnp.exp(jnp.where(log_ratios > cap, cap, log_ratios))
        return jnp.where(ratios > at_most, at_most, ratios)

    def _discount(self, name: str) -> Gain:
        value = self.inputs[name]
        if isinstance(value, ContinuousDiscount):
            return self._in_time(value).gain()
        gain = value if isinstance(value, Gain) else Gain(value)
        # Invalid rows have NaN rewards. Their gain is made harmless, so that gradients keep it in its episode.
        return jax.tree.map(lambda x: x.astype(self.dtype), gain).only_where(_is_valid(name, value))

    def _in_time(self, discount: ContinuousDiscount) -> ContinuousDiscount:
        dt, rate = (keep_where(_is_duration(x), x.astype(self.dtype)) for x in (discount.dt, discount.rate))
        return dataclasses.replace(discount, dt=dt, rate=rate)


def _is_valid(name: str, value: Any) -> Array | None:
    """Where an argument is within its range, or `None` if it always is."""
    if isinstance(value, ContinuousDiscount):
        return _is_duration(value.dt) & _is_duration(value.rate)
    if isinstance(value, Gain):
        return None if value.factor.ndim == 0 else (value.factor >= 0) & (value.shortfall >= 0)
    if name in DISCOUNTS:
        return (value >= 0) & (value <= 1)
    if name in CLIPS:
        return value >= 0
    if name in FLAGS and value.dtype != jnp.bool_:
        return (value == 0) | (value == 1)
    return None


def _is_duration(x: Array) -> Array:
    return (x >= 0) & (x < math.inf) if jnp.issubdtype(x.dtype, jnp.floating) else x >= 0
