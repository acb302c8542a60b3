"""One control task sampled at several rates: why to discount in time, and how the three rules converge.

The right-point sum follows De Asis and Sutton (2024). The task and the figures are our own.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import jaxreturns as jr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plot", default="continuous_time.png")
parser.add_argument("--quick", action="store_true")
args = parser.parse_args()

DURATION, RATE = 120, 0.1
MEAN_STEPS = np.geomspace(0.5, 0.005, 3 if args.quick else 9)

# A cart starts at 0 and drives to a station, at 1 m/s and then easing in. The near station pays
# 1 a second and the far one 2, less the further the cart is from them.
STATIONS = {"near": (-1.5, 1), "far": (5.0, 2)}


def reward_rate(policy, time):
    goal = STATIONS[policy][0]
    braking = abs(goal) - 1
    position = np.sign(goal) * np.where(time < braking, time, abs(goal) - np.exp(braking - time))
    return sum(pay / (1 + (position - place) ** 2) for place, pay in STATIONS.values())


def sample(policy, mean_step):
    """Step lengths with 50% jitter, and the reward rate seen at the end of each."""
    dt = mean_step * np.random.default_rng(0).uniform(0.5, 1.5, round(DURATION / mean_step))
    dt *= DURATION / dt.sum()
    return reward_rate(policy, dt.cumsum()), dt


def per_step(rewards, dt):
    return jr.discounted_returns(rewards * dt, gamma=0.99)[0]


def in_time(rewards, dt, rule="right"):
    return jr.discounted_returns(rewards, gamma=jr.continuous_discount(dt, rate=RATE, reward_kind="rate", rule=rule))[0]


figure = Figure(figsize=(12, 3.4), layout="constrained")
*ranking_axes, error_axes = figure.subplots(1, 3)

for axes, title, score in zip(
    ranking_axes, ("γ = 0.99 a step", "rate = 0.1 a second"), (per_step, in_time), strict=True
):
    scores = {policy: [score(*sample(policy, step)) for step in MEAN_STEPS] for policy in STATIONS}
    print(
        f"{title}: best from slow to fast sampling:",
        *np.where(np.greater(scores["far"], scores["near"]), "far", "near"),
    )
    for policy, returns in scores.items():
        axes.loglog(MEAN_STEPS, returns, "o-", label=f"drive to the {policy} station")
    axes.set(title=title, ylabel="return")

fine = np.linspace(0, DURATION, 2_000_001)
integral = np.trapezoid(np.exp(-RATE * fine) * reward_rate("far", fine), fine)
for rule in ("left", "hold", "right"):
    errors = [abs(in_time(*sample("far", step), rule) / integral - 1) for step in MEAN_STEPS]
    print(f"{rule:>5} rule: error {errors[0]:.1e} at {MEAN_STEPS[0]} s a step, {errors[-1]:.1e} at {MEAN_STEPS[-1]} s")
    error_axes.loglog(MEAN_STEPS, errors, "o-", label=rule)
error_axes.set(title="against the integral", ylabel="relative error")

for axes in figure.axes:
    axes.set_xlabel("mean step, s")
    axes.legend()
figure.savefig(args.plot, dpi=80)
