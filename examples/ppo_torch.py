"""PPO in PyTorch. The usual backwards loop for GAE is one call."""

import argparse

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

import jaxreturns.torch as jt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true")
args = parser.parse_args()

ENVS, STEPS, EPOCHS, MINIBATCHES = 16, 128, 4, 4
UPDATES = 30 if args.quick else 150
torch.manual_seed(args.seed)
torch.set_num_threads(1)

actor, critic = (
    nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)) for n in (2, 1)
)
parameters = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.Adam(parameters, 2e-3)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, UPDATES)


def value_of(observations):
    return 20 * critic(observations)[..., 0]  # Returns reach 100, so the critic is scaled to match.


envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", ENVS), buffer_length=20)
observation, ended = torch.tensor(envs.reset(seed=args.seed)[0]), torch.zeros(ENVS, dtype=torch.bool)

for update in range(1, UPDATES + 1):
    rows = []
    with torch.no_grad():
        for _ in range(STEPS):
            policy = Categorical(logits=actor(observation))
            action = policy.sample()
            successor, reward, terminated, truncated = map(torch.tensor, envs.step(action.numpy())[:4])
            rows.append(
                (observation, successor, action, policy.log_prob(action), reward, terminated, truncated, ~ended)
            )
            observation, ended = successor, terminated | truncated
        observations, successors, actions, log_probs, rewards, terminated, truncated, real = map(
            torch.stack, zip(*rows, strict=True)
        )

        # `real` is false on the step after an end, which only resets the environment.
        advantages, targets = jt.gae(
            rewards,
            value_of(observations),
            next_values=value_of(successors),
            terminated=terminated,
            truncated=truncated,
            mask=real,
            gamma=0.99,
            lam=0.95,
            time_axis=0,
        )

    data = [x[real] for x in (observations, actions, log_probs, advantages, targets)]
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(data[0])).chunk(MINIBATCHES):
            seen, taken, old_log_prob, advantage, target = (x[batch] for x in data)
            ratio = (Categorical(logits=actor(seen)).log_prob(taken) - old_log_prob).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            optimizer.zero_grad()
            (((value_of(seen) - target) / 20) ** 2 - gain).mean().backward()
            nn.utils.clip_grad_norm_(parameters, 0.5)
            optimizer.step()
    schedule.step()
    if update % (UPDATES // 10) == 0:
        print(f"step {update * STEPS * ENVS:>7}: mean return {sum(envs.return_queue) / len(envs.return_queue):.0f}")
