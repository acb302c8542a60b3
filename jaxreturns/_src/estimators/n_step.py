"""Returns over a window of n steps."""

import jax.numpy as jnp
from jax import Array

from jaxreturns._src.call.contract import a_successor
from jaxreturns._src.call.estimator import Estimator
from jaxreturns._src.convention import Steps
from jaxreturns._src.durations import Discount
from jaxreturns._src.recurrence import Span, Window, keep_where, zero_where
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

    Args:
        rewards: R_{t+1}: what each step earned. It sets the shape of the results.
        values: V(S_t). Needed only with `last_value`.
        n: the most steps in a window. It is static.
        next_values, last_value: the successor's value, at each step or after the last row. Give one.
        gamma and the other keywords: as for every estimator. See `help(jaxreturns)`.

    Returns:
        G_t for each step.

    >>> print(n_step_returns([1, 2, 4], next_values=[8, 8, 8], n=2, gamma=0.5))
    [4. 6. 8.]
    """
    return N_STEP_RETURNS.run(locals())


def _n_step_returns(steps: Steps, n: int) -> Array:
    one_step = steps.backup(steps.next_values)
    span = Span(jnp.where(steps.ends, one_step, steps.rewards), steps.gamma, steps.ends)
    return steps.windows(n, Window(span, one_step))[0]


N_STEP_RETURNS = Estimator(n_step_returns, _n_step_returns, needs=[a_successor])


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

    Args:
        rewards: R_{t+1}: what each step earned. It sets the shape of the results.
        n: the most steps in a window. It is static.
        gamma and the other keywords: as for every estimator. See `help(jaxreturns)`.

    Returns:
        `NStep(rewards, discounts, index, steps)`: each window's discounted sum of rewards, the discount for its
        bootstrap (0 after a termination), the row of its last step and its number of steps. All are 0 on a masked row.

    >>> window = n_step_transitions([1, 2, 4], n=2, gamma=0.5)
    >>> print(window.rewards, window.discounts, window.index, window.steps)
    [2. 4. 4.] [0.25 0.25 0.5 ] [1 2 2] [2 2 1]
    """
    return N_STEP_TRANSITIONS.run(locals())


def _n_step_transitions(steps: Steps, n: int) -> NStep:
    ends, row, one = steps.ends, steps.sweep.row_number(), jnp.ones((), jnp.int32)
    discounts = steps.spoil(zero_where(steps.terminated, steps.gamma.factor))
    fields = steps.windows(
        n,
        Window(Span(steps.rewards, steps.gamma, ends), steps.rewards),
        Window(Span(steps.spoil(keep_where(ends, discounts)), steps.gamma, ends), discounts),
        Window(Span(keep_where(ends, row), cut=ends), row),
        Window(Span(one, cut=ends), one),
    )
    return NStep(*fields)


N_STEP_TRANSITIONS = Estimator(n_step_transitions, _n_step_transitions, needs=[])
