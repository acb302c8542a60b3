"""The same functions for PyTorch: tensors in, tensors out. Needs the `torch` extra.

Results are on the inputs' device, and `stop_gradient=False` joins autograd.
"""

import os

from jaxreturns._src.extras import require_extra

require_extra("torch", "jaxreturns.torch", "torch")
# Left alone, JAX takes three quarters of a GPU's memory when it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jaxreturns  # noqa: E402
from jaxreturns.torch import adapters  # noqa: E402
from jaxreturns.torch.crossing import for_tensors  # noqa: E402
from jaxreturns.torch.deferral import deferred  # noqa: E402
from jaxreturns.torch.lengths import with_few_lengths  # noqa: E402
from jaxreturns.types import Moments, RunningScale, ScaledRewards  # noqa: E402

discounted_returns = with_few_lengths(jaxreturns.discounted_returns)
gae = with_few_lengths(jaxreturns.gae)
lambda_returns = with_few_lengths(jaxreturns.lambda_returns)
n_step_returns = with_few_lengths(jaxreturns.n_step_returns)
n_step_transitions = with_few_lengths(jaxreturns.n_step_transitions)
vtrace = with_few_lengths(jaxreturns.vtrace)
retrace = with_few_lengths(jaxreturns.retrace)
linear_recurrence = with_few_lengths(jaxreturns.linear_recurrence, owner="b")
episode_totals = with_few_lengths(jaxreturns.episode_totals, forwards=True, masked=True)
normalize = with_few_lengths(jaxreturns.normalize, owner="x", masked=True)
scale_rewards = with_few_lengths(jaxreturns.scale_rewards, forwards=True, masked=True)

moments = for_tensors(jaxreturns.moments)
group_advantages = for_tensors(jaxreturns.group_advantages)
geometric_return = for_tensors(jaxreturns.geometric_return)
discount_factor = for_tensors(jaxreturns.discount_factor)
discount_rate = for_tensors(jaxreturns.discount_rate)
horizon = for_tensors(jaxreturns.horizon)
rate_for_horizon = for_tensors(jaxreturns.rate_for_horizon)
intervals = for_tensors(jaxreturns.intervals, differentiable=False)
check_rollout = for_tensors(jaxreturns.check_rollout, differentiable=False)
continuous_discount = deferred(jaxreturns.continuous_discount)

__all__ = [
    "Moments",
    "RunningScale",
    "ScaledRewards",
    "adapters",
    "check_rollout",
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
    "retrace",
    "scale_rewards",
    "vtrace",
]
