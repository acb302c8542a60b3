"""What a step's duration means: its discount, and the weight of its reward."""

import dataclasses
import math
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxreturns._src.recurrence import Gain, keep_where
from jaxreturns.types import Data

RewardKind = Literal["rate", "amount"]
Timing = Literal["right", "left", "hold"]
"""When in its step a reward is earned."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ContinuousDiscount:
    """What `continuous_discount` returns. It is a pytree, so it passes through `jit`, `vmap` and `grad`."""

    dt: Any
    rate: Any
    reward_kind: RewardKind | None = dataclasses.field(metadata={"static": True})
    rule: Timing = dataclasses.field(metadata={"static": True})

    def gain(self) -> Gain:
        """γ_t, with its distance from 1 taken straight from the rate."""
        exponent = self.rate * self.dt
        gain = Gain(jnp.exp(-exponent), at_most_one=True)
        if gain.is_wide:
            return gain
        decay = jnp.where(_is_small(exponent), exponent * _series(exponent), 1 - gain.factor)
        return dataclasses.replace(gain, decay=decay)

    def weigh(self, rewards: Array) -> Array:
        """w_t r_t: each reward as it is worth at the start of its step."""
        amounts = rewards * self.dt if self.reward_kind == "rate" else rewards
        if self.rule == "left":
            return amounts
        exponent, factor = self.rate * self.dt, self.gain().factor
        if self.rule == "right":
            return amounts * factor
        small = _is_small(exponent)
        return amounts * jnp.where(small, _series(exponent), (1 - factor) / jnp.where(small, 1, exponent))


jax.export.register_pytree_node_serialization(
    ContinuousDiscount,
    serialized_name="jaxreturns.ContinuousDiscount",
    serialize_auxdata=lambda settings: " ".join(setting or "" for setting in settings).encode(),
    deserialize_auxdata=lambda text: tuple(setting or None for setting in text.decode().split(" ")),
)

Discount: TypeAlias = Data | ContinuousDiscount
"""A number in [0, 1], one a step, or a `continuous_discount(...)`."""


def is_duration(x: Any) -> Any:
    """Where `x`, a number or an array of any library, can be a duration or a rate."""
    if isinstance(x, float) or jnp.issubdtype(x.dtype, jnp.floating):
        return (x >= 0) & (x < math.inf)
    return x >= 0


def _is_small(exponent: Array) -> Array:
    """Where `1 − exp(−x)` would cancel, and the series is exact. The series is also faster than `expm1`."""
    return exponent < (1 / 16 if exponent.dtype == jnp.float64 else 1 / 2)


def _series(x: Array) -> Array:
    """(1 − exp(−x)) / x, where `x` is small."""
    x, total = keep_where(_is_small(x), x), jnp.zeros_like(x)
    for order in range(8, 0, -1):
        total = 1 / math.factorial(order) - x * total
    return total
