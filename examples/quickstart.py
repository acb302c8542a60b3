"""Advantages for rollouts with uneven steps, then the same job in NumPy."""

import timeit

import jax
import numpy as np

import jaxreturns as jr

STEPS, ENVS = 1024, 256
random = np.random.default_rng(0)

# Steps take 20 to 80 ms, rewards are per second, and some episodes end or hit a time limit.
timestamps = 1.7e9 + random.uniform(0.02, 0.08, (STEPS, ENVS)).cumsum(axis=0)
dt = jr.intervals(timestamps, time_axis=0)
rewards, values, next_values = random.normal(size=(3, STEPS, ENVS)).astype(np.float32)
terminated, truncated = random.random((2, STEPS, ENVS)) < 0.005

rollout = dict(
    rewards=rewards,
    values=values,
    next_values=next_values,
    terminated=terminated,
    truncated=truncated,
    gamma=jr.continuous_discount(dt, rate=0.1, reward_kind="rate"),
)
advantages, targets = jr.gae(**rollout, lam=0.95, time_axis=0)
print(f"At a rate of 0.1 a second, rewards count for under a tenth after {jr.horizon(0.1, 0.1):.2f} s.")
print(f"Advantages {advantages.shape}, starting {np.asarray(advantages[:3, 0]).round(3)}")

exact = jr.reference.gae(**rollout, lam=0.95, time_axis=0).advantages
error = np.abs(np.asarray(advantages) - exact).max() / np.abs(exact).max()
print(f"Largest error against float64: {error:.0e} of the largest value")


def milliseconds(gae, rollout):
    return 1e3 * min(timeit.repeat(lambda: jax.block_until_ready(gae(**rollout, lam=0.95, time_axis=0)), number=1))


ours, numpy = milliseconds(jr.gae, jax.device_put(rollout)), milliseconds(jr.reference.gae, rollout)
print(f"jaxreturns {ours:.2f} ms, NumPy reference {numpy:.2f} ms: {numpy / ours:.0f} times faster")
print("Run `jaxreturns bench` to compare with other libraries.")
