"""Returns and advantages of the policy that gathered the rollout."""

from jax import Array

from jaxreturns._src.call.contract import a_successor
from jaxreturns._src.call.estimator import Estimator
from jaxreturns._src.convention import Steps
from jaxreturns._src.durations import Discount
from jaxreturns._src.recurrence import keep_where, zero_where
from jaxreturns.types import Advantages, Backend, Data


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
    stop_gradient: bool = True,
    backend: Backend = "auto",
) -> Array:
    """The discounted return from each step (Sutton and Barto, 2018, section 3.3).

        G_t = R_{t+1} + γ_t G_{t+1}

    Args:
        rewards: R_{t+1}: what each step earned. It sets the shape of the results.
        next_values, last_value: what to bootstrap from at a truncation or the last row. Without either, 0.
        gamma and the other keywords: as for every estimator. See `help(jaxreturns)`.

    Returns:
        G_t for each step.

    >>> print(discounted_returns([1, 2, 4, 8], terminated=[0, 1, 0, 0], gamma=0.5))
    [2. 2. 8. 8.]
    """
    return DISCOUNTED_RETURNS.run(locals())


def _discounted_returns(steps: Steps) -> Array:
    offsets = steps.rewards
    if "next_values" in steps:
        offsets = steps.backup(keep_where(steps.ends, steps.next_values))
    return steps.accumulate(offsets, steps.gamma, steps.per_trajectory("last_value"))[0]


DISCOUNTED_RETURNS = Estimator(discounted_returns, _discounted_returns, needs=[])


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
    stop_gradient: bool = True,
    backend: Backend = "auto",
) -> Advantages:
    """Generalised advantage estimates (Schulman et al., 2016), and the critic's targets.

        δ_t = R_{t+1} + γ_t V'_t − V_t
        A_t = δ_t + γ_t λ_t A_{t+1}
        targets = A + V

    Args:
        rewards: R_{t+1}: what each step earned. It sets the shape of the results.
        values: V(S_t), the value of the state that each step started from.
        lam: λ, in any form that `gamma` takes. `lam[t]` weights the link from row `t` to the next.
        next_values, last_value: the successor's value, at each step or after the last row. Give one.
        gamma and the other keywords: as for every estimator. See `help(jaxreturns)`.

    Returns:
        `Advantages(advantages, targets)`, each with an entry for each step.

    >>> print(gae([1, 2, 3], [1, 1, 1], last_value=8, gamma=0.5, lam=1).advantages)
    [2.75 4.5  6.  ]
    """
    return GAE.run(locals())


def _gae(steps: Steps) -> Advantages:
    values = steps["values"]
    advantages, _ = steps.accumulate(steps.td_errors(values), steps.gamma.times(steps.lam))
    return Advantages(advantages, advantages + values)


GAE = Estimator(gae, _gae, needs=[a_successor])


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
    stop_gradient: bool = True,
    backend: Backend = "auto",
) -> Array:
    """The λ-return (Sutton and Barto, 2018, chapter 12).

        G_t = R_{t+1} + γ_t ((1 − λ_t) V'_t + λ_t G_{t+1})

    Args:
        rewards: R_{t+1}: what each step earned. It sets the shape of the results.
        values: V(S_t). Needed only with `last_value`.
        lam: λ, in any form that `gamma` takes. `lam[t]` weights the link from row `t` to the next.
        next_values, last_value: the successor's value, at each step or after the last row. Give one.
        gamma and the other keywords: as for every estimator. See `help(jaxreturns)`.

    Returns:
        G_t for each step.

    >>> print(lambda_returns([1, 1, 1], next_values=[2, 4, 8], gamma=0.5, lam=0.5))
    [2.3125 3.25   5.    ]
    """
    return LAMBDA_RETURNS.run(locals())


def _lambda_returns(steps: Steps) -> Array:
    at_ends, within = keep_where(steps.ends, steps.next_values), zero_where(steps.ends, steps.next_values)
    offsets = steps.backup(at_ends + steps.lam.shortfall * within)
    return steps.accumulate(offsets, steps.gamma.times(steps.lam))[0]


LAMBDA_RETURNS = Estimator(lambda_returns, _lambda_returns, needs=[a_successor])
