"""The recurrence itself, for whatever the estimators do not cover."""

from jax import Array

from jaxreturns._src.call import kinds
from jaxreturns._src.call.estimator import Estimator
from jaxreturns._src.convention import Steps
from jaxreturns.types import Backend, Data


def linear_recurrence(
    a: Data,
    b: Data,
    *,
    cut: Data | None = None,
    mask: Data | None = None,
    initial: Data = 0,
    reverse: bool = True,
    time_axis: int | None = None,
    backend: Backend = "auto",
) -> Array:
    """A first-order linear recurrence, always differentiable.

        y_t = b_t + a_t y_{t+1}

    Args:
        a: any real number, or one a step.
        b: sets the shape of the result.
        cut: rows where `y_t = b_t`. A cut on a masked row hands on 0.
        mask: false rows are skipped, and their results are 0.
        initial: the value beyond the last row solved: a number, or one a trajectory.
        reverse: false runs forwards in time, `y_t = b_t + a_t y_{t−1}`, as eligibility traces do.
        time_axis: required above rank 1.
        backend: `"auto"`, `"scan"`, `"blocked"` or `"kernel"`.

    Returns:
        y_t for each row.

    >>> print(linear_recurrence(0.5, [8, 0, 0, 1], reverse=False))
    [8. 4. 2. 2.]
    """
    return LINEAR_RECURRENCE.run(locals())


def _linear_recurrence(steps: Steps) -> Array:
    offsets, gain = steps.spoil(steps["b"]), steps.gain("a")
    return steps.solve(offsets, gain, steps.flag("cut"), steps.per_trajectory("initial"))[0]


_KINDS = {"a": kinds.GAIN, "b": kinds.VALUE, "cut": kinds.END_FLAG, "initial": kinds.TRAJECTORY}
LINEAR_RECURRENCE = Estimator(linear_recurrence, _linear_recurrence, needs=[], own_kinds=_KINDS, owner="b")
