"""Worked cases: Sutton and Barto's, and one for each mistake reported against other libraries."""

from math import log, nan

from jaxreturns import continuous_discount

# name: (function, arguments, expected result or fields of it)
CASES = {
    "Sutton and Barto 3.3: -1 then 5 at 0.9": ("discounted_returns", dict(rewards=[-1, 5], gamma=0.9), [3.5, 5]),
    "Sutton and Barto 3.3: the same at 0.5": ("discounted_returns", dict(rewards=[-1, 5], gamma=0.5), [1.5, 5]),
    "Sutton and Barto 3.3: a myopic agent": ("discounted_returns", dict(rewards=[-1, 5], gamma=0), [-1, 5]),
    "Sutton and Barto 3.3: a four-step episode": (
        "discounted_returns",
        dict(rewards=[-1, -1, -1, 5], gamma=0.9),
        [0.935, 2.15, 3.5, 5],
    ),
    "Sutton and Barto, exercise 3.8": (
        "discounted_returns",
        dict(rewards=[-1, 2, 6, 3, 2], gamma=0.5),
        [2, 6, 8, 4, 2],
    ),
    "Sutton and Barto, exercise 3.9: 2, then 7 for ever": (
        "discounted_returns",
        dict(rewards=[2, 7], gamma=0.9, last_value=70),
        [65, 70],
    ),
    "a time limit bootstraps and cuts the trace": (
        "gae",
        dict(
            rewards=[1, 1, 1, 1],
            values=[2, 4, 10, 6],
            next_values=[4, 8, 6, 2],
            truncated=[0, 1, 0, 0],
            gamma=0.5,
            lam=0.5,
        ),
        {"advantages": [1.25, 1, -7, -4]},
    ),
    "the filler row of next-step autoreset is skipped": (
        "gae",
        dict(
            rewards=[1, 1, 0, 1, 1],
            values=[2, 4, 8, 10, 6],
            next_values=[4, 8, 10, 6, 2],
            truncated=[0, 1, 0, 0, 0],
            mask=[1, 1, 0, 1, 1],
            gamma=0.5,
            lam=0.5,
        ),
        {"advantages": [1.25, 1, 0, -7, -4]},
    ),
    "a flag ends the row it stands on": (
        "discounted_returns",
        dict(rewards=[1, 2, 4, 8], terminated=[0, 1, 0, 0], gamma=0.5),
        [2, 2, 8, 8],
    ),
    "the window's last row bootstraps": (
        "gae",
        dict(rewards=[1, 2, 3], values=[1, 1, 1], last_value=8, gamma=0.5, lam=1),
        {"advantages": [2.75, 4.5, 6]},
    ),
    "V-trace stops at a truncation": (
        "vtrace",
        dict(
            rewards=[1, 1, 1, 1],
            values=[2, 4, 10, 6],
            next_values=[4, 8, 6, 2],
            truncated=[0, 1, 0, 0],
            log_ratios=[-log(2), log(2), 0.0, -log(2)],
            gamma=0.5,
        ),
        {"targets": [2.75, 5, 3, 4], "advantages": [0.75, 1, -7, -2]},
    ),
    "an n-step window stops at an end": (
        "n_step_returns",
        dict(rewards=[1, 2, 4, 8, 16], truncated=[0, 1, 0, 0, 0], n=3, gamma=0.5, next_values=[10, 20, 30, 40, 50]),
        [7, 12, 18.25, 28.5, 41],
    ),
    "a short window has a larger bootstrap discount": (
        "n_step_transitions",
        dict(rewards=[1, 2, 4, 8, 16], truncated=[0, 1, 0, 0, 0], n=3, gamma=0.5),
        {"discounts": [0.25, 0.5, 0.125, 0.25, 0.5], "index": [1, 1, 4, 4, 4], "steps": [2, 1, 3, 2, 1]},
    ),
    "integer rewards give real returns": ("discounted_returns", dict(rewards=[1, 0, 1], gamma=0.9), [1.81, 0.9, 1]),
    "NaN behind a termination is not read": (
        "gae",
        dict(
            rewards=[1, 1, 1, 1],
            values=[2, 4, 10, 6],
            next_values=[4, nan, 6, 2],
            terminated=[0, 1, 0, 0],
            gamma=0.5,
            lam=0.5,
        ),
        {"advantages": [0.25, -3, -7, -4]},
    ),
    "padding may hold anything": (
        "gae",
        dict(rewards=[1, 2, nan, nan], values=[1, 1, 100, nan], mask=[1, 1, 0, 0], last_value=0, gamma=0.5, lam=0.5),
        {"advantages": [0.75, 1, 0, 0]},
    ),
    "tool output between turns is not discounted": (
        "discounted_returns",
        dict(rewards=[0, 0, 0, 0, 0, 1], mask=[1, 1, 0, 0, 1, 1], gamma=0.5),
        [0.125, 0.25, 0, 0, 0.5, 1],
    ),
    "the successor is the next unmasked row": (
        "gae",
        dict(
            rewards=[0, 0, 0, 0, 0, 1],
            values=[0.5, 0.25, 9, 9, 0.5, 0.75],
            mask=[1, 1, 0, 0, 1, 1],
            last_value=0,
            gamma=1,
            lam=0.5,
        ),
        {"advantages": [-0.03125, 0.4375, 0, 0, 0.375, 0.25]},
    ),
    "a flag on a masked row still ends the episode": (
        "discounted_returns",
        dict(rewards=[1, 0, 100], terminated=[0, 1, 0], mask=[1, 0, 1], gamma=0.9),
        [1, 0, 100],
    ),
    "a tiny discount does not underflow into NaN": (
        "discounted_returns",
        dict(rewards=[1, 1, 1, 1], gamma=1e-20),
        [1, 1, 1, 1],
    ),
    "uneven steps: amounts, left rule": (
        "discounted_returns",
        dict(
            rewards=[4, 8, 2],
            gamma=continuous_discount(dt=[1, 2, 0.5], gamma_per_unit=0.25, rule="left", reward_kind="amount"),
        ),
        [6.03125, 8.125, 2],
    ),
    "uneven steps: amounts, right rule": (
        "discounted_returns",
        dict(
            rewards=[4, 8, 2],
            gamma=continuous_discount(dt=[1, 2, 0.5], gamma_per_unit=0.25, rule="right", reward_kind="amount"),
        ),
        [1.140625, 0.5625, 1],
    ),
    "uneven steps: rates, held": (
        "discounted_returns",
        dict(
            rewards=[4, 8, 2],
            gamma=continuous_discount(dt=[1, 2, 0.5], gamma_per_unit=0.25, rule="hold", reward_kind="rate"),
        ),
        [3.52784, 5.455191, 0.721348],
    ),
    "uneven steps: rates, the right-point sum": (
        "discounted_returns",
        dict(
            rewards=[1, 1], gamma=continuous_discount(dt=[1, 2], gamma_per_unit=0.9, rule="right", reward_kind="rate")
        ),
        [2.358, 1.62],
    ),
    "lambda-returns blend the successor's value": (
        "lambda_returns",
        dict(rewards=[1, 1, 1], next_values=[2, 4, 8], gamma=0.5, lam=0.5),
        [2.3125, 3.25, 5],
    ),
    "Retrace clips the next row's ratio": (
        "retrace",
        dict(
            rewards=[1, 1, 1],
            q_values=[2, 4, 6],
            next_values=[3, 5, 7],
            log_ratios=[log(9), -log(2), log(2)],
            gamma=0.5,
        ),
        [2.1875, 2.75, 4.5],
    ),
}
