"""The code of docs/migration.md, against the libraries that it replaces."""

import ast
import importlib.metadata
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rollouts import assert_close

import jaxreturns as jr

torch = pytest.importorskip("torch")
sb3 = pytest.importorskip("stable_baselines3")
pytest.importorskip("torchrl")


@pytest.fixture(scope="module")
def page():
    """The names that the page leaves behind."""
    names, text = {}, (Path(__file__).parents[1] / "docs" / "migration.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def functions_of(package, path, names, **namespace):
    """Some functions of an installed package, without importing the simulators or models that it depends on."""
    try:
        source = importlib.metadata.distribution(package).locate_file(path).read_text()
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"{package} is not installed")
    definitions = [node for node in ast.parse(source).body if getattr(node, "name", None) in names]
    exec("from __future__ import annotations\n" + ast.unparse(definitions), namespace)
    return namespace


def test_brax(page):
    brax = functions_of("brax", "brax/training/agents/ppo/losses.py", ["compute_gae"], jax=jax, jnp=jnp)
    truncation, termination = (np.float32(x) for x in (page["truncated"], page["done"] & ~page["truncated"]))
    theirs = brax["compute_gae"](
        truncation, termination, page["rewards"], page["values"], page["last_value"], 0.95, 0.99
    )
    assert truncation.any()
    assert_close((page["brax_targets"], page["brax_advantages"]), theirs)


def test_trl(page):
    trl = functions_of("trl", "trl/core.py", ["masked_mean", "masked_var", "masked_whiten"], torch=torch)
    values = page["token_values"] * page["score_mask"]
    errors = np.asarray(page["token_rewards"]) + np.pad(values[:, 1:], ((0, 0), (0, 1))) - values
    advantages = jr.reference.linear_recurrence(0.95, errors, time_axis=1)  # Its loop knows no mask.
    mask = torch.as_tensor(page["response_mask"])
    assert_close(page["advantages"], (trl["masked_whiten"](torch.as_tensor(advantages), mask) * mask).numpy())


def test_stable_baselines3_learns_the_same_with_the_buffer(page):
    def learned(**buffer):
        envs = page["make_vec_env"]("CartPole-v1", 2, env_kwargs={"max_episode_steps": 18})
        model = sb3.PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=0, **buffer).learn(256)
        return model.rollout_buffer.advantages, model.rollout_buffer.returns

    assert_close(learned(rollout_buffer_class=page["Buffer"]), learned(), 1e-4)


def test_stable_baselines3_discounts_by_dt_and_bootstraps_at_a_time_limit(page):
    rows = []

    class Watch(page["NoteDurations"]):
        def _on_step(self):
            infos, policy = self.locals["infos"], self.model.policy
            successors = np.stack(
                [info.get("terminal_observation", x) for info, x in zip(infos, self.locals["new_obs"], strict=True)]
            )
            next_values = policy.predict_values(policy.obs_to_tensor(successors)[0]).detach().numpy()[:, 0]
            truncated = [info.get("TimeLimit.truncated", False) for info in infos]
            values, durations = self.locals["values"].numpy()[:, 0], [info["dt"] for info in infos]
            rows.append(
                (self.locals["rewards"].copy(), values, next_values, self.locals["dones"], truncated, durations)
            )
            return super()._on_step()

    envs = page["make_vec_env"](
        "CartPole-v1", 2, wrapper_class=page["UnevenSteps"], env_kwargs={"max_episode_steps": 18}
    )
    model = sb3.PPO("MlpPolicy", envs, n_steps=64, gamma=1, rollout_buffer_class=page["TimedBuffer"], seed=0)
    model.learn(128, callback=Watch())

    rewards, values, next_values, ends, truncated, dt = map(np.array, zip(*rows, strict=True))
    assert truncated.any()
    assert (ends & ~truncated).any()
    gamma = jr.continuous_discount(dt, half_life=1.5, reward_kind="amount")
    flags = dict(terminated=ends & ~truncated, truncated=truncated, time_axis=0)
    expected = jr.reference.gae(rewards, values, next_values=next_values, gamma=gamma, lam=0.95, **flags)
    assert_close(model.rollout_buffer.advantages.reshape(2, 64).T, expected.advantages)  # It stores them flat.


@pytest.mark.parametrize("envs", [None, 3])
def test_torchrl_from_a_collector_to_the_loss(page, envs):
    from tensordict.nn import TensorDictModule
    from torchrl import collectors, modules, objectives
    from torchrl.envs import GymEnv, SerialEnv

    def make():
        return GymEnv("CartPole-v1", max_episode_steps=14)

    torch.manual_seed(0)
    logits = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"])
    actor = modules.ProbabilisticActor(
        logits, ["logits"], distribution_class=modules.OneHotCategorical, return_log_prob=True
    )
    critic = modules.ValueOperator(torch.nn.Linear(4, 1))
    env = make() if envs is None else SerialEnv(envs, make)
    env.set_seed(0)
    (data,) = collectors.Collector(env, actor, frames_per_batch=150, total_frames=150)
    assert (data["next", "truncated"] & ~data["next", "terminated"]).any()

    ours = page["add_advantages"](data.clone(), critic)
    with torch.no_grad():
        theirs = objectives.value.GAE(gamma=0.99, lmbda=0.95, value_network=critic)(data.clone())
    for key in ("advantage", "value_target"):
        assert_close(ours[key], theirs[key])
    loss = objectives.ClipPPOLoss(actor, critic)
    for key in ("loss_objective", "loss_critic"):
        assert_close(loss(ours)[key].detach(), loss(theirs)[key].detach())
