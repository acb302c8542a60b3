"""Returns of a target policy, from a rollout that another policy gathered."""

from jax import Array

from jaxreturns._src.call import kinds
from jaxreturns._src.call.contract import a_successor
from jaxreturns._src.call.estimator import Estimator
from jaxreturns._src.convention import Steps
from jaxreturns._src.durations import Discount
from jaxreturns._src.recurrence import Gain
from jaxreturns.types import Advantages, Backend, Data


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
    stop_gradient: bool = True,
    backend: Backend = "auto",
) -> Advantages:
    """V-trace targets and policy-gradient advantages (Espeholt et al., 2018), as rlax defines them.

        D_t = min(max_rho, ρ_t) δ_t + γ_t λ_t min(max_c, ρ_t) D_{t+1}
        targets = D + V
        advantages = min(max_pg_rho, ρ_t) (δ_t + γ_t λ_t D_{t+1})

    Args:
        rewards: R_{t+1}: what each step earned. It sets the shape of the results.
        values: V(S_t), the value of the state that each step started from.
        log_ratios: log π(a|s) − log μ(a|s) of each row's own action: the target policy over the behaviour policy.
        lam: λ, in any form that `gamma` takes. `lam[t]` weights the link from row `t` to the next.
        max_rho, max_c, max_pg_rho: the clips in the equations. `math.inf` means none.
        next_values, last_value: the successor's value, at each step or after the last row. Give one.
        gamma and the other keywords: as for every estimator. See `help(jaxreturns)`.

    Returns:
        `Advantages(advantages, targets)`, each with an entry for each step.

    >>> print(vtrace([1, 1], [2, 4], last_value=8, log_ratios=[0, 5], gamma=0.5).targets)
    [3.5 5. ]
    """
    return VTRACE.run(locals())


def _vtrace(steps: Steps) -> Advantages:
    rho, c, pg_rho = (steps.ratios(at_most=steps[name]) for name in ("max_rho", "max_c", "max_pg_rho"))
    values, trace = steps["values"], steps.gamma.times(steps.lam)
    errors = steps.td_errors(values)
    corrections, following = steps.accumulate(rho * errors, trace.times(Gain(c)))
    return Advantages(pg_rho * (errors + trace.factor * following), values + corrections)


_CLIPS = dict.fromkeys(["max_rho", "max_c", "max_pg_rho"], kinds.CLIP)
VTRACE = Estimator(vtrace, _vtrace, needs=[a_successor], own_kinds=_CLIPS)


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
    stop_gradient: bool = True,
    backend: Backend = "auto",
) -> Array:
    """Retrace targets for action values (Munos et al., 2016).

        G_t = R_{t+1} + γ_t (V'_t + λ_t min(1, ρ_{t+1}) (G_{t+1} − Q_{t+1}))

    Args:
        rewards: R_{t+1}: what each step earned. It sets the shape of the results.
        q_values: Q of the action that each step took.
        next_values: the target policy's expected Q at each step's successor.
        log_ratios: log π(a|s) − log μ(a|s) of each row's own action: the target policy over the behaviour policy.
        lam: λ, in any form that `gamma` takes. `lam[t]` weights the link from row `t` to the next.
        gamma and the other keywords: as for every estimator. See `help(jaxreturns)`.

    Returns:
        G_t for each step.

    >>> print(retrace([1, 1], [2, 4], next_values=[3, 8], log_ratios=0, gamma=0.5))
    [3. 5.]
    """
    return RETRACE.run(locals())


def _retrace(steps: Steps) -> Array:
    # What is carried is the correction c_t (G_t − Q_t) that a row hands to the row before it.
    c, trace = steps.ratios(at_most=1), steps.gamma.times(steps.lam)
    errors = steps.td_errors(steps["q_values"])
    _, correction = steps.accumulate(c * errors, trace.times(Gain(c, at_most_one=True)))
    return steps.backup(steps.next_values) + trace.factor * correction


RETRACE = Estimator(retrace, _retrace, needs=[a_successor])
