"""Every estimator as a float64 NumPy loop over time, vectorised over the batch.

This is the maths stated a second time, on purpose. It shares the rules for arguments with the
rest of the package, and no arithmetic.
"""

import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxreturns._src.call.arrays import as_array, names_refusals
from jaxreturns._src.call.estimator import Estimator
from jaxreturns._src.durations import ContinuousDiscount, Discount
from jaxreturns._src.estimators import linear, n_step, off_policy, on_policy, totals
from jaxreturns._src.helpers.horizons import geometric_return
from jaxreturns.types import Advantages, Data, EpisodeTotals, NStep, Running

__all__ = [
    "discounted_returns",
    "episode_totals",
    "gae",
    "geometric_return",
    "group_advantages",
    "lambda_returns",
    "linear_recurrence",
    "n_step_returns",
    "n_step_transitions",
    "normalize",
    "retrace",
    "vtrace",
]

# A NaN on a row that is not read is no cause for a warning.
_quietly = np.errstate(all="ignore")


class _Rollout(types.SimpleNamespace):
    """A call's arguments by name, in float64, at full shape and with time first."""

    def __init__(self, estimator: Estimator, arguments: dict[str, Any]) -> None:
        contract = estimator.contract
        settings, given = contract.settings(arguments), contract.convert(arguments)
        contract.require_ranges(given)
        given, shape, self.axis = contract.check(given, settings.time_axis)
        given.pop("running", None)

        def spread(x: Any) -> np.ndarray:
            return np.moveaxis(np.broadcast_to(np.asarray(x, np.float64), shape), self.axis, 0)

        zero = spread(0)
        self.length, self.nothing = len(zero), np.zeros(zero.shape[1:])
        self.given, weights = set(given), 1
        for name, x in ({"mask": 1, "terminated": 0, "truncated": 0, "cut": 0, "values": 0} | given).items():
            if isinstance(x, ContinuousDiscount):
                dt, rate = spread(x.dt), spread(x.rate)
                if name == "gamma":
                    weights = _weights(dt, rate, x)
                setattr(self, name, np.exp(-rate * dt))
            elif name in ("last_value", "initial"):
                setattr(self, name, self.nothing + (np.squeeze(x, self.axis) if np.ndim(x) else x))
            else:
                setattr(self, name, spread(x) != 0 if name in ("mask", "terminated", "truncated", "cut") else spread(x))
        self.flagged = self.terminated | self.truncated
        if "rewards" in given:
            self.rewards: Any = weights * self.rewards

    def backwards(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """From the last row to the first: `t`, whether it is an end, and V'_t."""
        end, successor = self.nothing == 0, getattr(self, "last_value", self.nothing)
        for t in reversed(range(self.length)):
            end = end | self.flagged[t]
            if "next_values" in self.given:
                successor = self.next_values[t]
            successor = np.where(self.terminated[t], 0, successor)
            yield t, end, successor
            end = end & ~self.mask[t]
            successor = np.where(self.mask[t], self.values[t], successor)

    def backup(self, t: int, x: np.ndarray) -> np.ndarray:
        return self.rewards[t] + self.gamma[t] * x

    def carry(self, t: int, new: Any, old: Any) -> np.ndarray:
        return np.where(self.mask[t], new, old)

    def empty(self, dtype: Any = np.float64) -> np.ndarray:
        return np.zeros(self.mask.shape, dtype)

    def result(self, rows: np.ndarray) -> Any:
        return np.moveaxis(np.where(self.mask, rows, 0), 0, self.axis)


def _weights(dt: np.ndarray, rate: np.ndarray, discount: ContinuousDiscount) -> np.ndarray:
    held = np.where(rate * dt == 0, 1, -np.expm1(-rate * dt) / (rate * dt))
    weights = {"left": np.ones_like(dt), "right": np.exp(-rate * dt), "hold": held}[discount.rule]
    return weights * dt if discount.reward_kind == "rate" else weights


@names_refusals
@_quietly
def discounted_returns(
    rewards: Data,
    *,
    gamma: Discount,
    next_values: Data | None = None,
    last_value: Data | None = None,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    time_axis: int | None = None,
) -> np.ndarray:
    """See `jaxreturns.discounted_returns`."""
    r = _Rollout(on_policy.DISCOUNTED_RETURNS, locals())
    returns, following = r.empty(), r.nothing
    for t, end, successor in r.backwards():
        returns[t] = r.backup(t, np.where(end, successor, following))
        following = r.carry(t, returns[t], following)
    return r.result(returns)


@names_refusals
@_quietly
def gae(
    rewards: Data,
    values: Data,
    *,
    gamma: Discount,
    lam: Discount,
    next_values: Data | None = None,
    last_value: Data | None = None,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    time_axis: int | None = None,
) -> Advantages:
    """See `jaxreturns.gae`."""
    r = _Rollout(on_policy.GAE, locals())
    advantages, following = r.empty(), r.nothing
    for t, end, successor in r.backwards():
        delta = r.backup(t, successor) - r.values[t]
        advantages[t] = delta + np.where(end, 0, r.gamma[t] * r.lam[t] * following)
        following = r.carry(t, advantages[t], following)
    return Advantages(r.result(advantages), r.result(advantages + r.values))


@names_refusals
@_quietly
def lambda_returns(
    rewards: Data,
    values: Data | None = None,
    *,
    gamma: Discount,
    lam: Discount,
    next_values: Data | None = None,
    last_value: Data | None = None,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    time_axis: int | None = None,
) -> np.ndarray:
    """See `jaxreturns.lambda_returns`."""
    r = _Rollout(on_policy.LAMBDA_RETURNS, locals())
    returns, following = r.empty(), r.nothing
    for t, end, successor in r.backwards():
        returns[t] = r.backup(t, successor + np.where(end, 0, r.lam[t] * (following - successor)))
        following = r.carry(t, returns[t], following)
    return r.result(returns)


@names_refusals
@_quietly
def vtrace(
    rewards: Data,
    values: Data,
    *,
    log_ratios: Data,
    gamma: Discount,
    lam: Discount = 1,
    max_rho: Data = 1,
    max_c: Data = 1,
    max_pg_rho: Data = 1,
    next_values: Data | None = None,
    last_value: Data | None = None,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    time_axis: int | None = None,
) -> Advantages:
    """See `jaxreturns.vtrace`."""
    r = _Rollout(off_policy.VTRACE, locals())
    advantages, corrections, following = r.empty(), r.empty(), r.nothing
    for t, end, successor in r.backwards():
        rho, delta = np.exp(r.log_ratios[t]), r.backup(t, successor) - r.values[t]
        trace = np.where(end, 0, r.gamma[t] * r.lam[t] * following)
        corrections[t] = np.minimum(r.max_rho[t], rho) * delta + np.minimum(r.max_c[t], rho) * trace
        advantages[t] = np.minimum(r.max_pg_rho[t], rho) * (delta + trace)
        following = r.carry(t, corrections[t], following)
    return Advantages(r.result(advantages), r.result(corrections + r.values))


@names_refusals
@_quietly
def retrace(
    rewards: Data,
    q_values: Data,
    *,
    next_values: Data,
    log_ratios: Data,
    gamma: Discount,
    lam: Discount = 1,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    time_axis: int | None = None,
) -> np.ndarray:
    """See `jaxreturns.retrace`."""
    r = _Rollout(off_policy.RETRACE, locals())
    returns, correction = r.empty(), r.nothing
    for t, end, successor in r.backwards():
        returns[t] = r.backup(t, successor + np.where(end, 0, r.lam[t] * correction))
        correction = r.carry(t, np.minimum(1, np.exp(r.log_ratios[t])) * (returns[t] - r.q_values[t]), correction)
    return r.result(returns)


def _windows(r: _Rollout, n: int) -> tuple[np.ndarray, ...]:
    """Walk up to `n` kept rows from every row. Gives the fields of `NStep`, then V' of the last step."""
    ends, successors, next_kept = r.empty(bool), r.empty(), r.empty(int)
    following = r.nothing.astype(int)
    for t, end, successor in r.backwards():
        ends[t], successors[t], next_kept[t] = end, successor, following
        following = r.carry(t, t, following)

    def at(rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x, rows, 0)

    total, discount, steps, going = r.empty(), r.empty() + 1, r.empty(int), r.mask
    last = row = np.indices(r.mask.shape)[0]
    for _ in range(min(n, r.length)):
        total = np.where(going, total + discount * at(row, r.rewards), total)
        discount = np.where(going, discount * at(row, r.gamma), discount)
        last, steps = np.where(going, row, last), steps + going
        going, row = going & ~at(row, ends), at(row, next_kept)
    return total, np.where(at(last, r.terminated), 0, discount), last, steps, at(last, successors)


@names_refusals
@_quietly
def n_step_returns(
    rewards: Data,
    values: Data | None = None,
    *,
    n: int,
    gamma: Discount,
    next_values: Data | None = None,
    last_value: Data | None = None,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    time_axis: int | None = None,
) -> np.ndarray:
    """See `jaxreturns.n_step_returns`."""
    r = _Rollout(n_step.N_STEP_RETURNS, locals())
    total, discount, _, _, successor = _windows(r, n)
    return r.result(total + discount * successor)


@names_refusals
@_quietly
def n_step_transitions(
    rewards: Data,
    *,
    n: int,
    gamma: Discount,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    time_axis: int | None = None,
) -> NStep:
    """See `jaxreturns.n_step_transitions`."""
    r = _Rollout(n_step.N_STEP_TRANSITIONS, locals())
    return NStep(*map(r.result, _windows(r, n)[:4]))


@names_refusals
@_quietly
def linear_recurrence(
    a: Data,
    b: Data,
    *,
    cut: Data | None = None,
    mask: Data | None = None,
    initial: Data = 0,
    reverse: bool = True,
    time_axis: int | None = None,
) -> np.ndarray:
    """See `jaxreturns.linear_recurrence`."""
    r = _Rollout(linear.LINEAR_RECURRENCE, locals())
    results, y = r.empty(), r.initial
    for t in reversed(range(r.length)) if reverse else range(r.length):
        results[t] = r.b[t] + np.where(r.cut[t], 0, r.a[t] * y)
        y = r.carry(t, results[t], np.where(r.cut[t], 0, y))
    return r.result(results)


@names_refusals
@_quietly
def episode_totals(
    rewards: Data,
    *,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    running: Running | None = None,
    time_axis: int | None = None,
) -> EpisodeTotals:
    """See `jaxreturns.episode_totals`."""
    r = _Rollout(totals.EPISODE_TOTALS, locals())
    returns, lengths = r.empty(), r.empty(int)
    total, length = (r.nothing + np.asarray(part) for part in running or (0, 0))
    for t in range(r.length):
        total, length = r.carry(t, total + r.rewards[t], total), length + r.mask[t]
        returns[t], lengths[t] = np.where(r.flagged[t], total, 0), np.where(r.flagged[t], length, 0)
        total, length = np.where(r.flagged[t], 0, total), np.where(r.flagged[t], 0, length)
    fields: list[Any] = [np.moveaxis(returns, 0, r.axis), np.moveaxis(lengths, 0, r.axis), total, length.astype(int)]
    return EpisodeTotals(fields[0], fields[1], Running(fields[2], fields[3]))


@names_refusals
@_quietly
def normalize(
    x: Data, *, mask: Data | None = None, axis: int | Sequence[int] | None = None, ddof: int = 0
) -> np.ndarray:
    """See `jaxreturns.normalize`."""
    values = np.asarray(as_array("x", x), np.float64)
    kept = np.broadcast_to(np.asarray(True if mask is None else mask) != 0, values.shape)
    over: Any = {"axis": tuple(axis) if isinstance(axis, Sequence) else axis, "where": kept, "keepdims": True}
    count = np.sum(kept, **over)
    centred = values - np.sum(values, **over) / count
    constant = np.max(values, initial=-np.inf, **over) == np.min(values, initial=np.inf, **over)
    deviation = np.sqrt(np.sum(centred**2, **over) / (count - ddof))
    return np.where(~kept | constant | (count <= ddof), 0, centred / deviation)


@names_refusals
@_quietly
def group_advantages(
    scores: Data, *, groups: Any, baseline: str = "mean", scale: bool = True, ddof: int = 1
) -> np.ndarray:
    """See `jaxreturns.group_advantages`."""
    values, ids = np.asarray(as_array("scores", scores), np.float64), np.asarray(groups)
    advantages = np.zeros_like(values)
    for group in np.unique(ids):
        own = values[ids == group]
        if own.min() == own.max() or (scale and len(own) <= ddof):
            continue
        others = {"mean": own.mean(), "leave_one_out": (own.sum() - own) / (len(own) - 1)}[baseline]
        advantages[ids == group] = (own - others) / (own.std(ddof=ddof) if scale else 1)
    return advantages
