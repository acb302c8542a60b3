"""A2C on Gymnasium's vector CartPole, with its time limit and the filler rows of its autoreset."""

import argparse

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreturns as jr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true")
args = parser.parse_args()

ENVS, STEPS = 32, 32
UPDATES = 200 if args.quick else 1000

actor_key, critic_key = jax.random.split(jax.random.key(args.seed))
networks = eqx.nn.MLP(4, 2, 64, 2, jnp.tanh, key=actor_key), eqx.nn.MLP(4, "scalar", 64, 2, jnp.tanh, key=critic_key)
weights, structure = eqx.partition(networks, eqx.is_array)
optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(optax.linear_schedule(2e-3, 0, UPDATES)))


@jax.jit
def logits(weights, observations):
    return jnp.vectorize(eqx.combine(weights, structure)[0], signature="(4)->(2)")(observations)


def loss(weights, observations, actions, rewards, flags):
    # There is one more observation than there are steps. Returns reach 100, so the critic is scaled.
    values = 20 * jax.vmap(jax.vmap(eqx.combine(weights, structure)[1]))(observations)
    next_values = jr.adapters.next_values(values[:-1], values[-1], autoreset="next_step", time_axis=0)
    advantages, targets = jr.gae(rewards, values[:-1], next_values=next_values, gamma=0.99, lam=1, **flags, time_axis=0)
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits(weights, observations[:-1]), actions)
    losses = surprise * advantages / 20 + ((values[:-1] - targets) / 20) ** 2
    return losses.mean(where=flags["mask"])


@jax.jit
def learn(weights, state, *rollout):
    updates, state = optimizer.update(jax.grad(loss)(weights, *rollout), state)
    return optax.apply_updates(weights, updates), state


envs, random = gym.make_vec("CartPole-v1", ENVS), np.random.default_rng(args.seed)
observation, _ = envs.reset(seed=args.seed)
state, previous_end, running, returns = optimizer.init(weights), np.zeros(ENVS, bool), None, []

for update in range(1, UPDATES + 1):
    observations, rows = [observation], []
    for _ in range(STEPS):
        action = np.argmax(np.asarray(logits(weights, observation)) + random.gumbel(size=(ENVS, 2)), axis=1)
        observation, reward, terminated, truncated, _ = envs.step(action)
        observations.append(observation)
        rows.append((action, reward, terminated, truncated))
    actions, rewards, terminated, truncated = map(np.array, zip(*rows, strict=True))

    # The step after an end only resets the environment, so it is no part of any episode.
    mask = jr.adapters.reset_mask(terminated, truncated, previous_end=previous_end, time_axis=0)
    previous_end = terminated[-1] | truncated[-1]
    flags = dict(terminated=terminated, truncated=truncated, mask=mask)
    weights, state = learn(weights, state, np.array(observations), actions, rewards, flags)

    totals, _, running = jr.episode_totals(rewards, running=running, **flags, time_axis=0)
    returns += list(np.asarray(totals)[terminated | truncated])
    if update % (UPDATES // 10) == 0:
        print(f"step {update * STEPS * ENVS:>7}: mean return {np.mean(returns):.0f}")
        returns = []
