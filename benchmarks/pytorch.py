"""GAE on CPU tensors, the crossing included, beside TorchRL and the CleanRL-style loop."""

import functools

import torch

import jaxreturns.torch
from jaxreturns.bench import cases, race, report
from jaxreturns.bench.cases import GAMMA, LAM, Contender
from jaxreturns.bench.peers import with_torchrl


def ours(case, arrays):
    tensors = {name: torch.tensor(x) for name, x in arrays.items()}
    # A wrapper of its own for each case, as a trainer with one fixed shape has.
    return functools.partial(jaxreturns.torch.with_few_lengths(jaxreturns.gae), **tensors, **case.settings)


def cleanrl(case, arrays):
    rewards, values, ended = (
        torch.tensor(arrays[name]).float().movedim(case.time_axis, 0) for name in ("rewards", "values", "terminated")
    )

    def loop():
        advantages, advantage, next_value = torch.zeros_like(rewards), 0, torch.as_tensor(arrays["last_value"])
        for t in reversed(range(len(rewards))):
            going_on = 1.0 - ended[t]
            delta = rewards[t] + GAMMA * next_value * going_on - values[t]
            advantages[t] = advantage = delta + GAMMA * LAM * going_on * advantage
            next_value = values[t]
        return advantages.movedim(0, case.time_axis), (advantages + values).movedim(0, case.time_axis)

    return loop


contenders = [race.ours()[0], Contender("jaxreturns.torch", "ours", ours), *with_torchrl.PEERS]
contenders.append(Contender("CleanRL-style loop", "reference", cleanrl, race.LONGEST_PYTHON_LOOP))
rows = [row for case in cases.grid(["gae"], cases.FULL_SHAPES) for row in race.race(case, contenders, 1)]
report.show({"machine": race.machine() | {"torch": torch.__version__}, "rows": rows})
print('"Reference" is the CleanRL-style loop.')
