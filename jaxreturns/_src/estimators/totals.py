"""Each episode's undiscounted return and length, across windows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns._src.call import arrays, inputs
from jaxreturns._src.call.arrays import Refusal, names_refusals
from jaxreturns._src.call.inputs import Inputs
from jaxreturns._src.convention import Steps
from jaxreturns._src.recurrence import keep_where, zero_where
from jaxreturns._src.transforms.sharding import sharded_like
from jaxreturns._src.transforms.sweep import ArraySweep
from jaxreturns.types import Data, EpisodeTotals, Running


@names_refusals
def episode_totals(
    rewards: Data,
    *,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    running: Running | None = None,
    time_axis: int | None = None,
) -> EpisodeTotals:
    """Each episode's undiscounted return and length, at its flagged row and 0 elsewhere.

    Masked rows add to neither, but a flag on one still reports its episode. Pass the result's
    `running` to the next window's call, to carry unfinished episodes over.

    >>> first = episode_totals([1, 2, 4], terminated=[0, 1, 0])
    >>> second = episode_totals([8], terminated=[1], running=first.running)
    >>> print(first.returns, second.returns, second.lengths)
    [0. 3. 0.] [12.] [2]
    """
    operands = inputs.convert_all({"rewards": rewards, "terminated": terminated, "truncated": truncated, "mask": mask})
    if running is not None and not (isinstance(running, tuple) and len(running) == 2):
        raise Refusal(f"running is a {type(running).__name__}. Write running=previous_totals.running.")
    so_far = [arrays.as_array("running", part) for part in running or (0, 0)]
    totals = _episode_totals(operands, so_far, arrays.optional_integer("time_axis", time_axis))
    return arrays.settled(totals, operands, so_far)


@functools.partial(jax.jit, static_argnums=2)
def _episode_totals(operands: Inputs, so_far: list[Array], time_axis: int | None) -> EpisodeTotals:
    operands, shape, axis = inputs.check(episode_totals, operands, time_axis)
    so_far = [arrays.per_trajectory("running", part, shape, axis) for part in so_far]
    sweep = ArraySweep(shape, axis, "auto", reverse=False)

    def totals(operands: Inputs, so_far: list[Array]) -> Any:
        steps = Steps(operands, sweep)
        ended = jnp.zeros((), bool) if steps.flagged is None else steps.flagged
        starts = sweep.shift(ended)

        def total(amounts: Array, before: Array) -> tuple[Array, Array]:
            sums, _ = steps.solve(amounts, None, starts, before.astype(amounts.dtype))
            if not shape[axis]:
                return sums, (before.astype(sums.dtype) + sums.sum(axis, sums.dtype, keepdims=True)).squeeze(axis)
            return keep_where(ended, sums), lax.index_in_dim(zero_where(ended, sums), -1, axis, keepdims=False)

        returns, lengths = total(steps.rewards, so_far[0]), total(jnp.ones((), jnp.int32), so_far[1])
        return EpisodeTotals(returns[0], lengths[0], Running(returns[1], lengths[1]))

    def shardings(per_step: Any) -> EpisodeTotals:
        per_trajectory: Any = per_step.update(spec=jax.P(*per_step.spec[:axis], *per_step.spec[axis + 1 :]))
        return EpisodeTotals(per_step, per_step, Running(per_trajectory, per_trajectory))

    return sharded_like(operands["rewards"], totals, shardings)(operands, so_far)
