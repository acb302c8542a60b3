"""A look at the data itself, for the mistakes that no shape check can catch."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from jaxreturns._src.call import kinds
from jaxreturns._src.call.arrays import Refusal, names_refusals
from jaxreturns._src.call.contract import Contract
from jaxreturns._src.durations import ContinuousDiscount, Discount
from jaxreturns.types import Data


class Finding(NamedTuple):
    """One kind of trouble: the argument, what is wrong, on how many rows, and the index of the first."""

    argument: str
    problem: str
    rows: int
    first: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.argument}: {self.problem} (rows: {self.rows}, first at {list(self.first)})"


@dataclasses.dataclass(frozen=True)
class Report:
    """What `check_rollout` found. Print it, or assert `report.ok`."""

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings)) or "No problems found."


@names_refusals
def check_rollout(
    rewards: Data,
    values: Data | None = None,
    *,
    gamma: Discount | None = None,
    lam: Discount | None = None,
    next_values: Data | None = None,
    last_value: Data | None = None,
    q_values: Data | None = None,
    log_ratios: Data | None = None,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    time_axis: int | None = None,
) -> Report:
    """Report what looks wrong in a rollout. It takes an estimator's arguments, and runs on the host.

    It finds NaNs and infinities that would be read, rewards on masked rows, discounts and flags
    out of range, unflagged rows where `next_values[t]` is not `values[t + 1]`, and a time axis of
    length 1 beside longer axes.

    Args:
        rewards: as for `gae`. So are the other arguments, all of which are optional here.

    Returns:
        A report to print, with `ok` and `findings`.

    >>> print(check_rollout([1, 1, 5], mask=[1, 1, 0]))
    rewards: not 0 on a masked row, where it is dropped (rows: 1, first at [2])
    """
    given = {name: value for name, value in locals().items() if value is not None and name != "time_axis"}
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(given)):
        raise Refusal("got traced values, but has to read the data. Call it outside jit.")
    given, shape, axis = _CONTRACT.check(_CONTRACT.convert(given), time_axis)
    data = jax.tree.map(lambda x: np.asarray(x, np.float64), given)

    def flag(name: str, default: int) -> np.ndarray:
        return np.broadcast_to(data.get(name, default), shape) != 0

    kept, over = flag("mask", 1), flag("terminated", 0)
    findings = []

    def note(argument: str, problem: str, rows: Any) -> None:
        if rows.any():
            first = tuple(map(int, np.unravel_index(rows.argmax(), rows.shape)))
            findings.append(Finding(argument, problem, int(rows.sum()), first))

    if shape[axis] == 1 and max(shape) > 1:
        problem = f"time has length 1 in the shape {shape}, so nothing is carried along it"
        if axis == len(shape) - 1:
            problem += ". TorchRL's [batch, time, 1] needs time_axis=-2"
        note("time_axis", problem, np.ones(shape, bool))
    for name, x in data.items():
        if isinstance(x, ContinuousDiscount):
            note("dt", "negative or not finite", kept & ~(np.isfinite(x.dt) & (x.dt >= 0)))
        elif _CONTRACT.kinds[name] in (kinds.FLAG, kinds.END_FLAG):
            note(name, "neither 0 nor 1", kept & (x != 0) & (x != 1))
        elif _CONTRACT.kinds[name] == kinds.DISCOUNT:
            note(name, "outside [0, 1]", kept & ~((x >= 0) & (x <= 1)))
        elif name == "log_ratios":
            note(name, "NaN", kept & np.isnan(x))
        elif name == "last_value":
            # It is read if the last row that is kept or terminated is not terminated.
            numbers = np.arange(shape[axis]).reshape([-1 if d == axis else 1 for d in range(len(shape))])
            latest = [np.where(rows, numbers, -1).max(axis, keepdims=True, initial=-1) for rows in (kept, over)]
            note(name, "NaN or infinite", (numbers == latest[0]) & (latest[0] > latest[1]) & ~np.isfinite(x))
        else:
            note(name, "NaN or infinite", kept & ~np.isfinite(x) & ~(over & (name == "next_values")))
    note("rewards", "not 0 on a masked row, where it is dropped", ~kept & (np.abs(data["rewards"]) > 0))
    if "values" in data and "next_values" in data:
        problem = "differs from the next row's value with no flag between: is a flag off by one?"
        note("next_values", problem, _broken_links(data, kept, over | flag("truncated", 0), axis))
    return Report(tuple(findings))


_CONTRACT = Contract(check_rollout)


def _broken_links(data: dict[str, Any], kept: np.ndarray, flagged: np.ndarray, axis: int) -> np.ndarray:
    values, next_values, kept, flagged = (
        np.moveaxis(x, axis, -1) for x in (data["values"], data["next_values"], kept, flagged)
    )
    rows = np.flatnonzero(kept)
    here, there = rows[:-1], rows[1:]
    flags_before = np.cumsum(flagged) - flagged.ravel()
    linked = (flags_before[here] == flags_before[there]) & (here // kept.shape[-1] == there // kept.shape[-1])
    # Two passes of one network over one observation can differ in their last bits.
    same = np.isclose(next_values.ravel()[here], values.ravel()[there], rtol=1e-4, atol=1e-5, equal_nan=True)
    broken = np.zeros(kept.size, bool)
    broken[here] = linked & ~same
    return np.moveaxis(broken.reshape(kept.shape), -1, axis)
