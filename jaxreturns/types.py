"""The types that calls take and return."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

Data: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
"""A number, a list, a NumPy array or a JAX array."""

Backend: TypeAlias = Literal["auto", "scan", "blocked", "kernel"]


class Advantages(NamedTuple):
    """What the actor and the critic learn from."""

    advantages: Array
    targets: Array


class NStep(NamedTuple):
    """Each row's n-step window. Its return is `rewards + discounts * next_values[index]`."""

    rewards: Array
    discounts: Array
    index: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    steps: Array


class Running(NamedTuple):
    """The return and length so far of each trajectory's unfinished episode."""

    returns: Array
    lengths: Array


class EpisodeTotals(NamedTuple):
    """Each episode's return and length at its flagged row, and what is left unfinished."""

    returns: Array
    lengths: Array
    running: Running


class Moments(NamedTuple):
    """How many values there were, their mean, and their mean squared distance from it."""

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mean: Array
    variance: Array

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of values together, such as those of two processes.

        Args:
            other: moments of the same shape. Both may hold numbers, arrays or tensors.

        Returns:
            `Moments` in the same array library.

        >>> Moments(2, 2.0, 1.0).merge(Moments(2, 6.0, 1.0))
        Moments(count=4, mean=4.0, variance=5.0)
        """
        parts = (*self, *other)
        shapes = [tuple(x.shape) for x in parts if getattr(x, "ndim", 0)]
        if any(shape != shapes[0] for shape in shapes):
            raise ValueError(
                f"merge: the moments have shapes {shapes[0]} and {shapes[-1]}. Make both with the same axis=."
            )
        of_jax = [x for x in parts if isinstance(x, Array)]
        if not of_jax or not all(map(_is_on_one_cpu, of_jax)):
            return Moments(*_merged(*parts))
        # JAX would compile each operator for each shape.
        dtype = np.result_type(np.float32, *(x.dtype for x in of_jax if x.dtype.kind == "f"))
        merged = [np.asarray(x, dtype) for x in _merged(*(np.asarray(x, np.float64) for x in parts))]
        return Moments(*jax.device_put(merged, next((x.sharding for x in of_jax if x.committed), None)))


def _is_on_one_cpu(x: Array) -> bool:
    return not isinstance(x, Tracer) and [device.platform for device in x.devices()] == ["cpu"]


def _merged(count: Any, mean: Any, variance: Any, other_count: Any, other_mean: Any, other_variance: Any) -> Any:
    """With operators alone, which every array library has."""
    total = count + other_count
    divisor = total + 1e-30  # It changes no total but 0.
    share, other_share, gap = count / divisor, other_count / divisor, other_mean - mean
    between = (share * gap) * (other_share * gap)
    return total, mean + other_share * gap, share * variance + other_share * other_variance + between


class RunningScale(NamedTuple):
    """Each trajectory's discounted sum so far, and the moments of all such sums."""

    returns: Array
    moments: Moments


class ScaledRewards(NamedTuple):
    """Rewards over the deviation of their discounted sums, and what the next window carries on from."""

    rewards: Array
    running: RunningScale


for _results in (Advantages, NStep, Running, EpisodeTotals, Moments, RunningScale, ScaledRewards):
    jax.export.register_namedtuple_serialization(_results, serialized_name=f"jaxreturns.{_results.__name__}")
