"""Laws that tie the estimators to each other and to calculus."""

import gzip
import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rollouts import ESTIMATORS, RECURRENCES, arguments, assert_close, rollout, split

import jaxreturns as jr

seeds = st.integers(0, 2**16)
WITH_FLOAT_RESULTS = [*RECURRENCES, "n_step_returns"]


def rows(given, index):
    return {key: x[index] if np.ndim(x) else x for key, x in given.items()}


@pytest.mark.parametrize("name", WITH_FLOAT_RESULTS)
@pytest.mark.parametrize("bootstrap", ["next_values", "last_value"])
@given(seed=seeds)
def test_masking_unflagged_rows_deletes_them(name, bootstrap, seed):
    data = rollout((16,), seed=seed, ends=0.3)
    kept = np.random.default_rng(seed).permutation(16) < 10
    data |= {"mask": kept, "terminated": data["terminated"] & kept, "truncated": data["truncated"] & kept}
    given = arguments(name, data, bootstrap=bootstrap)
    masked = getattr(jr, name)(**given)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[kept], masked), getattr(jr, name)(**rows(given, kept)))


@pytest.mark.parametrize("name", WITH_FLOAT_RESULTS)
@given(seed=seeds, flag=st.sampled_from(["terminated", "truncated"]))
def test_joined_episodes_equal_episodes_apart(name, seed, flag):
    given = arguments(name, rollout((16,), seed=seed))
    given[flag][7] = True
    apart = [getattr(jr, name)(**rows(given, half)) for half in (slice(8), slice(8, None))]
    assert_close(getattr(jr, name)(**given), jax.tree.map(lambda *x: np.concatenate(x), *apart))


@given(seed=seeds)
def test_the_ends_of_lambda_and_n(seed):
    data = rollout((16,), seed=seed)

    def call(name, **changes):
        return getattr(jr, name)(**arguments(name, data, **changes))

    one_step = data["mask"] * (data["rewards"] + 0.9 * data["next_values"] * ~data["terminated"])
    for shortest in (call("lambda_returns", lam=0), call("gae", lam=0).targets, call("n_step_returns", n=1)):
        assert_close(shortest, one_step)
    for longest in (call("lambda_returns", lam=1), call("n_step_returns", n=16), call("n_step_returns", n=10**9)):
        assert_close(longest, call("discounted_returns"))
    assert_close(call("vtrace", log_ratios=0), call("gae"))
    returns = call("discounted_returns", bootstrap="last_value")
    assert_close(call("gae", bootstrap="last_value", lam=1).targets, returns)


@given(seed=seeds, share=st.floats(0, 1))
def test_splitting_a_held_step_changes_nothing(seed, share):
    rewards, dt = np.random.default_rng(seed).random((2, 8))

    def returns(rewards, dt):
        return jr.discounted_returns(
            rewards, gamma=jr.continuous_discount(dt, rate=0.7, rule="hold", reward_kind="rate")
        )

    halves = np.concatenate([dt[:3], [share * dt[3], (1 - share) * dt[3]], dt[4:]])
    assert_close(np.delete(returns(np.insert(rewards, 3, rewards[3]), halves), 4), returns(rewards, dt))


@pytest.mark.parametrize("rule", ["left", "right", "hold"])
@pytest.mark.parametrize("kind", ["rate", "amount"])
@given(seed=seeds, unit=st.sampled_from([1e-6, 1e-3, 60, 86400]))
def test_the_unit_of_time_changes_nothing(rule, kind, seed, unit):
    rewards, dt = np.random.default_rng(seed).random((2, 8))

    def returns(unit):
        gamma = jr.continuous_discount(dt / unit, half_life=2 / unit, rule=rule, reward_kind=kind)
        return jr.discounted_returns(rewards * (unit if kind == "rate" else 1), gamma=gamma)

    assert_close(returns(unit), returns(1))


@pytest.mark.parametrize("jitter", [0, 0.9])
def test_the_right_point_sum_converges_to_the_integral(jitter):
    integral = (1 - np.exp(-5) * (0.5 * np.sin(10) + np.cos(10))) / 1.25  # of exp(-t / 2) sin(t), up to t = 10
    errors = []
    for steps in (100, 1000, 10_000):
        dt = 1 + jitter * np.random.default_rng(0).uniform(-1, 1, steps)
        dt *= 10 / dt.sum()
        gamma = jr.continuous_discount(dt, rate=0.5, reward_kind="rate")
        errors.append(abs(jr.discounted_returns(np.sin(dt.cumsum()), gamma=gamma)[0] - integral))
    assert errors[0] > 3 * errors[1] > 9 * errors[2]
    assert errors[2] < 1e-4


@pytest.mark.parametrize("name", ESTIMATORS)
def test_gradients_are_stopped_by_default(name):
    arrays, rest = split(arguments(name, rollout((6,))))
    gradient = jax.grad(lambda r: jax.tree.leaves(getattr(jr, name)(**(arrays | {"rewards": r}), **rest))[0].sum())
    np.testing.assert_array_equal(gradient(arrays["rewards"]), 0)


def test_rllib_value_targets(real_data):
    with gzip.open(real_data / "cartpole.json.gz") as file:
        batches = [json.loads(line) for line in file]
    rewards, ends, targets = (
        np.concatenate([b[key] for b in batches]) for key in ("rewards", "dones", "value_targets")
    )
    assert len(rewards) == 4137
    np.testing.assert_allclose(jr.discounted_returns(rewards, terminated=ends, gamma=0.99), targets, rtol=3e-7)
