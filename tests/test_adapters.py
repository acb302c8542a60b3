"""The adapters on real Gymnasium vector environments, against the same episodes solved one by one."""

import numpy as np
import pytest
from rollouts import assert_close

import jaxreturns as jr
from jaxreturns import adapters

ENVS, STEPS, LIMIT = 3, 45, 14


def critic(observations):
    return np.asarray(observations) @ [3.0, -2.0, 5.0, 1.0] + 1


def collect(mode):
    """The rows that a training loop would store, and each real step's true successor value."""
    gym = pytest.importorskip("gymnasium")
    successors = [[] for _ in range(ENVS)]

    class Recorded(gym.Wrapper):
        def step(self, action):
            result = super().step(action)
            self.log.append((len(rows), critic(result[0])))
            return result

    def make(log):
        env = Recorded(gym.make("CartPole-v1", max_episode_steps=LIMIT))
        env.log = log
        return env

    envs = gym.vector.SyncVectorEnv([lambda log=log: make(log) for log in successors], autoreset_mode=mode)
    observations, _ = envs.reset(seed=0)
    rows, random = [], np.random.default_rng(0)
    for _ in range(STEPS + 1):
        values = critic(observations)
        observations, rewards, terminated, truncated, info = envs.step((random.random(ENVS) < 0.7).astype(int))
        finals = [np.nan if x is None else critic(x) for x in info.get("final_obs", [None] * ENVS)]
        if mode == "Disabled":
            finals = critic(observations)
            if (terminated | truncated).any():
                observations, _ = envs.reset(options={"reset_mask": terminated | truncated})
        rows.append((values, rewards, terminated, truncated, finals))
    return *map(np.array, zip(*rows, strict=True)), [dict(log) for log in successors]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_every_window_equals_its_episodes_solved_apart(mode):
    values, rewards, terminated, truncated, finals, successors = collect(mode)
    ends = terminated | truncated
    assert terminated.any()
    assert (truncated & ~terminated).any()

    for start in range(STEPS - 9):
        window = slice(start, start + 9)
        flags = {"terminated": terminated[window], "truncated": truncated[window], "time_axis": 0}
        mask, hidden = None, {"truncated": truncated[window], "final_values": finals[window]}
        if mode == "NextStep":
            mask, hidden = adapters.reset_mask(**flags, previous_end=ends[start - 1] if start else False), {}
        by_name = "same_step" if hidden else "next_step"
        autoreset = pytest.importorskip("gymnasium").vector.AutoresetMode(mode) if start % 2 else by_name
        next_values = adapters.next_values(
            values[window], values[window.stop], autoreset=autoreset, **hidden, time_axis=0
        )
        got = jr.gae(rewards[window], values[window], next_values=next_values, mask=mask, gamma=0.9, lam=0.8, **flags)

        expected = np.zeros((STEPS, ENVS))
        for env, successor in enumerate(successors):
            real = np.array([t for t in range(start, window.stop) if t in successor])
            for episode in filter(len, np.split(real, np.flatnonzero(ends[real, env]) + 1)):
                last_value = 0 if terminated[episode[-1], env] else successor[episode[-1]]
                alone = jr.reference.gae(
                    rewards[episode, env], values[episode, env], last_value=last_value, gamma=0.9, lam=0.8
                )
                expected[episode, env] = alone.advantages
        assert_close(got.advantages, expected[window])


def test_ends_from_starts():
    ends = adapters.ends_from_starts([[1.0, 0, 1], [0, 1, 0]], [0, 1], time_axis=1)
    np.testing.assert_array_equal(ends, [[0, 1, 0], [1, 0, 1]])


def test_place_scores():
    rewards = adapters.place_scores([2, 3, np.nan], [[1, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]], time_axis=-1)
    np.testing.assert_array_equal(rewards, [[0, 0, 2, 0], [0, 0, 0, 3], [0, 0, 0, 0]])
