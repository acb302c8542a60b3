"""Discounted returns and advantages for batched rollouts.

Row `t` holds what `env.step(action[t])` returned: `rewards[t]` is R_{t+1}, and the flags say that
this step ended its episode. `values[t]` is V(S_t). Every estimator takes these keywords:

    gamma          A number in [0, 1], one a step, or a `continuous_discount(...)`.
    time_axis      Required above rank 1. Every other axis is a batch axis.
    terminated     The episode is over: no bootstrap. It wins if both flags are set.
    truncated      The episode was cut short: bootstrap from the successor's value, and stop.
    mask           False rows are skipped, and their results are 0. Their flags still count.
    stop_gradient  False gives gradients for every float input.
    backend        "auto", "scan", "blocked" or "kernel".

The successor's value V' comes from one of these:

    next_values    V' of each step, with the shape of `rewards`.
    last_value     The value after the last row. Other rows take the next row's entry of `values`.
"""

from jaxreturns import adapters, reference
from jaxreturns._src.backends import choose_backend
from jaxreturns._src.durations import ContinuousDiscount
from jaxreturns._src.estimators.linear import linear_recurrence
from jaxreturns._src.estimators.n_step import n_step_returns, n_step_transitions
from jaxreturns._src.estimators.off_policy import retrace, vtrace
from jaxreturns._src.estimators.on_policy import discounted_returns, gae, lambda_returns
from jaxreturns._src.estimators.totals import episode_totals
from jaxreturns._src.helpers.baselines import group_advantages
from jaxreturns._src.helpers.diagnosis import check_rollout
from jaxreturns._src.helpers.horizons import (
    continuous_discount,
    discount_factor,
    discount_rate,
    geometric_return,
    horizon,
    rate_for_horizon,
)
from jaxreturns._src.helpers.reward_scaling import scale_rewards
from jaxreturns._src.helpers.timestamps import intervals
from jaxreturns._src.helpers.whitening import moments, normalize
from jaxreturns.types import Advantages, EpisodeTotals, Moments, NStep, Running, RunningScale, ScaledRewards

__version__ = "0.2.0"

__all__ = [
    "Advantages",
    "ContinuousDiscount",
    "EpisodeTotals",
    "Moments",
    "NStep",
    "Running",
    "RunningScale",
    "ScaledRewards",
    "adapters",
    "check_rollout",
    "choose_backend",
    "continuous_discount",
    "discount_factor",
    "discount_rate",
    "discounted_returns",
    "episode_totals",
    "gae",
    "geometric_return",
    "group_advantages",
    "horizon",
    "intervals",
    "lambda_returns",
    "linear_recurrence",
    "moments",
    "n_step_returns",
    "n_step_transitions",
    "normalize",
    "rate_for_horizon",
    "reference",
    "retrace",
    "scale_rewards",
    "vtrace",
]
