"""Returns over a window of n steps."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from jaxreturns._src.call.dispatch import estimate
from jaxreturns._src.convention import Steps
from jaxreturns._src.helpers.horizons import Discount
from jaxreturns._src.recurrence import Span, keep_where, row_numbers, zero_where
from jaxreturns._src.transforms.sweep import ArraySweep
from jaxreturns._src.transforms.window import fold_windows
from jaxreturns.types import Backend, Data, NStep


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
    stop_gradient: bool = True,
    backend: Backend = "auto",
) -> Array:
    """The n-step return (Sutton and Barto, 2018, section 7.1). A window stops at an episode's end.

        G_t = R_{t+1} + γ R_{t+2} + ... + γ^(n−1) R_{t+n} + γ^n V'_{t+n−1}

    `n` is static. Give `next_values`, or `values` and `last_value`. See `help(jaxreturns)` for the keywords.

    >>> print(n_step_returns([1, 2, 4], next_values=[8, 8, 8], n=2, gamma=0.5))
    [4. 6. 8.]
    """
    return estimate(n_step_returns, _n_step_returns, locals())


def _n_step_returns(steps: Steps, n: int) -> Array:
    one_step = steps.backup(steps.next_values)
    span = Span(jnp.where(steps.ends, one_step, steps.rewards), steps.gamma, steps.ends)
    return fold_windows([(span, one_step)], steps.mask, n, cast(ArraySweep, steps.sweep))[0]


def n_step_transitions(
    rewards: Data,
    *,
    n: int,
    gamma: Discount,
    terminated: Data | None = None,
    truncated: Data | None = None,
    mask: Data | None = None,
    time_axis: int | None = None,
    stop_gradient: bool = True,
    backend: Backend = "auto",
) -> NStep:
    """Each row's n-step window without its bootstrap, for a replay buffer to store.

    Returns the discounted sum of its rewards, the discount for the bootstrap (0 after a
    termination), the row of its last step and its number of steps. All are 0 on a masked row.
    See `help(jaxreturns)` for the keywords.

    >>> window = n_step_transitions([1, 2, 4], n=2, gamma=0.5)
    >>> print(window.rewards, window.discounts, window.index, window.steps)
    [2. 4. 4.] [0.25 0.25 0.5 ] [1 2 2] [2 2 1]
    """
    return estimate(n_step_transitions, _n_step_transitions, locals())


def _n_step_transitions(steps: Steps, n: int) -> NStep:
    sweep, ends = cast(ArraySweep, steps.sweep), steps.ends
    discounts = steps.spoil(zero_where(steps.terminated, steps.gamma.factor))
    rows, one = row_numbers(sweep.shape, sweep.axis), jnp.ones((), jnp.int32)
    windows = [
        (Span(steps.rewards, steps.gamma, ends), steps.rewards),
        (Span(steps.spoil(keep_where(ends, discounts)), steps.gamma, ends), discounts),
        (Span(keep_where(ends, rows), cut=ends), rows),
        (Span(one, cut=ends), one),
    ]
    return NStep(*fold_windows(windows, steps.mask, n, sweep))
