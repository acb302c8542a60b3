"""What people write for themselves, in JAX and in NumPy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreturns.bench.cases import GAMMA, LAM, LONGEST_PYTHON_LOOP, Arrays, Case, Contender, on_device

COVERED = ("gae", "discounted_returns")


def gae_step(carry: Any, row: Any) -> tuple[Any, Any]:
    (advantage, next_value), (reward, value, terminated) = carry, row
    discount = GAMMA * (1 - terminated.astype("float32"))
    advantage = reward + discount * next_value - value + discount * LAM * advantage
    return (advantage, value), advantage


def returns_step(following: Any, row: Any) -> tuple[Any, Any]:
    reward, terminated = row
    following = reward + GAMMA * (1 - terminated.astype("float32")) * following
    return following, following


def _with_loop(loop: Callable[..., Any], library: Any, axis: int) -> Callable[..., Any]:
    def solve(rewards: Any, terminated: Any, values: Any = None, last_value: Any = None) -> Any:
        rows = [library.moveaxis(x, axis, 0) for x in (rewards, values, terminated) if x is not None]
        zeros = library.zeros_like(rows[0][0])
        if values is None:
            return library.moveaxis(loop(returns_step, zeros, rows), 0, axis)
        advantages = library.moveaxis(loop(gae_step, (zeros, last_value), rows), 0, axis)
        return advantages, advantages + values

    return solve


def lax_scan(axis: int) -> Callable[..., Any]:
    """The loop of PureJaxRL-style code, with δ worked out inside it."""
    return _with_loop(lambda step, carry, rows: lax.scan(step, carry, rows, reverse=True)[1], jnp, axis)


def _scan(case: Case, arrays: Arrays) -> Callable[[], Any] | None:
    return on_device(jax.jit(lax_scan(case.time_axis)), arrays) if case.estimator in COVERED else None


def _numpy(case: Case, arrays: Arrays) -> Callable[[], Any] | None:
    def loop(step: Callable[..., Any], carry: Any, rows: list[np.ndarray]) -> np.ndarray:
        results = np.empty_like(rows[0])
        for t in reversed(range(len(results))):
            carry, results[t] = step(carry, [x[t] for x in rows])
        return results

    return (lambda: _with_loop(loop, np, case.time_axis)(**arrays)) if case.estimator in COVERED else None


def _associative_scan(case: Case, arrays: Arrays) -> Callable[[], Any] | None:
    axis = case.time_axis

    def compose(later: Any, earlier: Any) -> Any:
        return earlier[0] * later[0], earlier[1] + earlier[0] * later[1]

    def solve(rewards: Any, terminated: Any, values: Any = None, last_value: Any = None) -> Any:
        discounts = GAMMA * (1 - terminated.astype("float32"))
        if values is None:
            return lax.associative_scan(compose, (discounts, rewards), reverse=True, axis=axis)[1]
        following = jnp.concatenate(
            [lax.slice_in_dim(values, 1, None, axis=axis), jnp.expand_dims(last_value, axis)], axis
        )
        errors = rewards + discounts * following - values
        advantages = lax.associative_scan(compose, (discounts * LAM, errors), reverse=True, axis=axis)[1]
        return advantages, advantages + values

    return on_device(jax.jit(solve), arrays) if case.estimator in COVERED else None


PEERS = [
    Contender("lax.scan", "peer", _scan),
    Contender("associative_scan", "peer", _associative_scan, slow_on_a_cpu=True),
    Contender("NumPy loop", "peer", _numpy, LONGEST_PYTHON_LOOP, slow_on_a_cpu=True),
]
