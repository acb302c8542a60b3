"""Each episode's undiscounted return and length, across windows."""

import jax.numpy as jnp
from jax import Array

from jaxreturns._src.call import kinds
from jaxreturns._src.call.estimator import Estimator
from jaxreturns._src.convention import Steps
from jaxreturns._src.recurrence import Span, keep_where, zero_where
from jaxreturns._src.routine import final
from jaxreturns.types import Data, EpisodeTotals, Running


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

    Args:
        rewards: what each step earned.
        terminated, truncated: either ends an episode.
        mask: false rows add to neither total, but a flag on one still reports its episode.
        running: the last window's `running`, to carry its unfinished episodes over.
        time_axis: required above rank 1.

    Returns:
        `EpisodeTotals(returns, lengths, running)`. The first two have an entry for each step, and `running` has
        the return and length so far of each trajectory's unfinished episode.

    >>> first = episode_totals([1, 2, 4], terminated=[0, 1, 0])
    >>> second = episode_totals([8], terminated=[1], running=first.running)
    >>> print(first.returns, second.returns, second.lengths)
    [0. 3. 0.] [12.] [2]
    """
    return EPISODE_TOTALS.run(locals() | {"running": (0, 0) if running is None else running, "reverse": False})


def _episode_totals(steps: Steps) -> EpisodeTotals:
    ended = jnp.zeros((), bool) if steps.flagged is None else steps.flagged

    def total(amounts: Array, before: Array) -> tuple[Array, Array]:
        """The total at each end, and what is left unfinished after each row."""
        span = Span(zero_where(ended, amounts), cut=ended)
        unfinished, so_far = steps.sweep.solve(span, before.astype(amounts.dtype))
        return keep_where(ended, so_far + amounts), unfinished

    before = steps.given("running")
    returns, unfinished_returns = total(steps.rewards, before.returns)
    lengths, unfinished_lengths = total(keep_where(steps.mask, jnp.ones((), jnp.int32)), before.lengths)
    return EpisodeTotals(returns, lengths, Running(final(unfinished_returns), final(unfinished_lengths)))


EPISODE_TOTALS = Estimator(
    episode_totals, _episode_totals, needs=[], own_kinds={"running": kinds.running(Running)}, blanks_masked_rows=False
)
