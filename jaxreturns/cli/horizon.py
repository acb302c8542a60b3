"""`jaxreturns horizon`: one discount, said in every way."""

import math
from typing import Annotated

from typer import Option

from jaxreturns._src.call.arrays import Refusal, names_refusals
from jaxreturns._src.helpers import horizons as continuous

DEFAULT_EPSILON = 1 / math.e


@names_refusals
def horizon(
    gamma: Annotated[float | None, Option(help="Discount per step.")] = None,
    rate: Annotated[float | None, Option(help="Discount rate, in 1/time.")] = None,
    half_life: Annotated[float | None, Option(help="Time in which a reward loses half its worth.")] = None,
    horizon: Annotated[float | None, Option(help="Time after which a reward counts for less than epsilon.")] = None,
    dt: Annotated[float | None, Option(help="Length of a step.")] = None,
    epsilon: Annotated[float | None, Option(help="Weight at the horizon. It is 1/e unless given or implied.")] = None,
) -> None:
    """Convert between a discount per step, a rate, a half-life and a horizon."""
    if dt is not None and not 0 < dt < math.inf:
        raise Refusal(f"--dt is {dt:g} but must be above 0.")
    rates: dict[str, float] = {}
    if rate is not None:
        rates["--rate"] = continuous.continuous_discount(1, rate=rate).rate
    if half_life is not None:
        rates["--half-life"] = continuous.continuous_discount(1, half_life=half_life).rate
    if gamma is not None and dt is not None:
        rates["--gamma with --dt"] = float(continuous.discount_rate(gamma, dt))
    if horizon is not None and (epsilon is not None or not rates):
        epsilon = DEFAULT_EPSILON if epsilon is None else epsilon
        rates["--horizon"] = float(continuous.rate_for_horizon(horizon, epsilon))
    unit = ""
    if not rates:
        if gamma is None:
            raise Refusal("give one of --gamma, --rate, --half-life and --horizon.")
        dt, unit = 1, " steps"
        rates["--gamma"] = float(continuous.discount_rate(gamma, dt))
    rate = next(iter(rates.values()))
    if not all(math.isclose(rate, other, rel_tol=1e-3) for other in rates.values()):
        said = ", ".join(f"{option} means a rate of {value:.6g}" for option, value in rates.items())
        raise Refusal(f"the options disagree: {said}. Drop one.")

    if epsilon is None:
        epsilon = DEFAULT_EPSILON if horizon is None else float(continuous.discount_factor(rate, horizon))
    if horizon is None:
        horizon = float(continuous.horizon(rate, epsilon))
    if gamma is not None and dt is None:
        per_step = float(continuous.discount_rate(gamma, 1))
        if not (0 < rate < math.inf and 0 < per_step < math.inf):
            raise Refusal(f"no --dt follows from --gamma {gamma:g} and a rate of {rate:g}. Give --dt.")
        dt = per_step / rate

    print(f"rate       {rate:.6g}{unit and ' a step'}")
    print(f"half-life  {continuous.horizon(rate, 0.5):.6g}{unit}")
    print(f"horizon    {horizon:.6g}{unit}")
    print(f"epsilon    {epsilon:.6g}")
    if dt is None:
        print("gamma      needs --dt")
    else:
        print(f"dt         {dt:.6g}{unit and ' step'}")
        print(f"gamma      {continuous.discount_factor(rate, dt):.10g}")
        print(f"steps      {horizon / dt:.6g} to the horizon")
