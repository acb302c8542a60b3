"""The helpers beside their memory floors, from NumPy and under jit, and packed GAE beside padded.

A floor reads each input once and fills a fresh array for each result, on one thread, with no arithmetic.
"""

import argparse
import functools
import time

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

import jaxreturns as jr
from jaxreturns import adapters

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=1024, help="sequences, a multiple of 8")
parser.add_argument("--length", type=int, default=4096, help="tokens in each")
parser.add_argument("--seconds", type=float, default=0.5, help="spent on each figure")
options = parser.parse_args()

shape, random = (options.batch, options.length), np.random.default_rng(0)
x, values = random.normal(size=(2, *shape)).astype(np.float32)
mask = np.arange(options.length) < random.integers(1, options.length + 1, (options.batch, 1))
ends, scores = random.random(shape) < 0.01, x[:, 0].copy()
offsets = np.arange(options.batch + 1, dtype=np.int32) * options.length
ids = np.arange(x.size, dtype=np.int32) // 8
by_row, gae = dict(time_axis=1), dict(last_value=0, gamma=1, lam=0.95)
flat = dict(rewards=x.ravel(), values=values.ravel(), mask=mask.ravel())

# Each has the function, its arrays and its settings.
CASES = {
    "moments": (jr.moments, dict(x=x), {}),
    "moments, masked": (jr.moments, dict(x=x, mask=mask), {}),
    "normalize": (jr.normalize, dict(x=x), {}),
    "normalize, masked": (jr.normalize, dict(x=x, mask=mask), {}),
    "normalize, by moments": (jr.normalize, dict(x=x), dict(moments=jr.moments(x))),
    "group_advantages, group_size": (jr.group_advantages, dict(scores=x.ravel()), dict(group_size=8)),
    "group_advantages, groups": (jr.group_advantages, dict(scores=x.ravel(), groups=ids), {}),
    "scale_rewards": (jr.scale_rewards, dict(rewards=x, terminated=ends), dict(gamma=0.99, time_axis=0)),
    "next_values, masked": (
        adapters.next_values,
        dict(values=values, mask=mask),
        dict(last_value=0, autoreset="next_step", **by_row),
    ),
    "ends_from_ids": (adapters.ends_from_ids, dict(ids=ids), {}),
    "ends_from_offsets": (adapters.ends_from_offsets, dict(offsets=offsets), dict(length=x.size)),
    "place_scores": (adapters.place_scores, dict(scores=scores, mask=mask), by_row),
    "place_scores, packed": (adapters.place_scores, dict(scores=scores, mask=mask.ravel(), offsets=offsets), {}),
    "gae, padded": (jr.gae, dict(rewards=x, values=values, mask=mask), gae | by_row),
    "gae, packed": (jr.gae, flat | {"terminated": np.array(adapters.ends_from_offsets(offsets, length=x.size))}, gae),
}


def microseconds(call):
    """The median, after a first call that may compile."""
    jax.block_until_ready(call())
    times, stop = [], time.perf_counter() + options.seconds
    while len(times) < 3 or time.perf_counter() < stop:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return 1e6 * np.median(times)


def floor(inputs, results):
    for array in inputs:
        array.view(np.uint8).max()
    for result in results:
        np.empty(result.nbytes, np.uint8).fill(0)


table = Table("function", "floor, µs", "NumPy, µs", "× floor", "jit, µs", "× floor", title=f"{shape}, float32")
for name, (function, arrays, settings) in CASES.items():
    call = functools.partial(function, **settings)
    least = microseconds(functools.partial(floor, arrays.values(), jax.tree.leaves(call(**arrays))))
    from_numpy = microseconds(functools.partial(call, **arrays))
    under_jit = microseconds(functools.partial(jax.jit(call), **jax.device_put(arrays)))
    figures = [text for spent in (from_numpy, under_jit) for text in (f"{spent:.0f}", f"{spent / least:.1f}")]
    table.add_row(name, f"{least:.0f}", *figures)
Console().print(table)
