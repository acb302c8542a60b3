"""The types that calls take and return."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
from jax import Array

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


for _results in (Advantages, NStep, Running, EpisodeTotals):
    jax.export.register_namedtuple_serialization(_results, serialized_name=f"jaxreturns.{_results.__name__}")
