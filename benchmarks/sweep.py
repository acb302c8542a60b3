"""Every estimator through every interface and with every option, on shapes drawn afresh, ranked worst first.

An interface is set against the fastest peer, where there is one, and an option against the plain call.
benchmarks/helpers.py does the same for the helpers and adapters.
"""

import argparse
import functools
import importlib.util
import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxreturns as jr
from jaxreturns.bench import cases, peers
from jaxreturns.bench.floor import memory_floor
from jaxreturns.bench.report import title
from jaxreturns.bench.timing import time_calls

INTERFACES = ["eager", "numpy", "jit", "vmap", *(["torch"] if importlib.util.find_spec("torch") else [])]
OPTIONS = [
    *["truncation", "mask", "per-step gamma", "dt", "gradient", "sparse rewards"],
    *["bfloat16", "float64", "strided", "three batch axes", "time in the middle"],
]
SMALL = 10_000
"""Up to so many steps, a call is mostly Python."""


def draw_case(random, estimator, largest, multiple=1):
    """Sizes are mostly odd, and one batch in four is narrower than a vector."""
    total = math.exp(random.uniform(math.log(8), math.log(largest)))
    batch = random.integers(1, 8) if random.random() < 0.25 else total ** random.uniform(0, 0.8)
    batch = max(1, round(batch / multiple)) * multiple
    return cases.Case(estimator, max(2, round(total / batch)), batch, int(random.integers(2)) if batch > 1 else 0)


def with_option(option, case):
    """The interface to call through, the arrays and the settings."""
    arrays, settings, random = case.arrays(), case.settings, np.random.default_rng(1)
    floats = [name for name, x in arrays.items() if x.dtype.kind == "f" and x.shape == case.shape]
    if option == "gradient":
        return "gradient", arrays, settings
    if option == "truncation":
        arrays["truncated"] = random.random(case.shape) < 0.01
        if arrays.pop("last_value", None) is not None:
            arrays["next_values"] = arrays["values"] + 1
    elif option == "mask":
        arrays["mask"] = random.random(case.shape) < 0.8
    elif option in ("per-step gamma", "dt"):
        gamma = random.random(case.shape, np.float32) * 0.1 + settings.pop("gamma") - 0.1
        arrays["gamma"] = jr.continuous_discount(gamma, rate=0.01, reward_kind="rate") if option == "dt" else gamma
    elif option == "sparse rewards":
        arrays = {name: x * (random.random(x.shape) < 1e-5) for name, x in arrays.items()}
    elif option in ("bfloat16", "float64"):
        arrays |= {name: arrays[name].astype(jnp.dtype(option)) for name in floats}
    elif option == "strided":
        arrays |= {name: np.repeat(arrays[name], 2, axis=-1)[..., ::2] for name in floats}
    else:
        batch, axis = ((-1, 2, 2), 3 * case.time_axis) if option == "three batch axes" else ((-1, 4), 1)
        shape = (*batch[:axis], case.steps, *batch[axis:])
        arrays = {name: x.reshape(shape if x.shape == case.shape else batch) for name, x in arrays.items()}
        settings["time_axis"] = axis
    return "numpy", arrays, settings


def through(interface, name, arrays, settings):
    """A call that waits for its results."""
    function = functools.partial(getattr(jr, name), **settings)
    if interface == "numpy":
        return cases.waiting(functools.partial(function, **arrays))
    if interface == "torch":
        import torch

        import jaxreturns.torch as jt

        return functools.partial(getattr(jt, name), **jax.tree.map(torch.tensor, arrays), **settings)
    if interface == "vmap":
        batch_axis = 1 - settings["time_axis"]
        axes = {key: 0 if key == "last_value" else batch_axis for key in arrays}
        mapped = jax.vmap(lambda arrays: function(**arrays, time_axis=0), (axes,), batch_axis)
        return cases.on_device(jax.jit(lambda **arrays: mapped(arrays)), arrays)
    if interface == "gradient":
        flowing = function if name == "linear_recurrence" else functools.partial(function, stop_gradient=False)
        return cases.on_device(jax.jit(functools.partial(with_gradient, flowing)), arrays)
    return cases.on_device(jax.jit(function) if interface == "jit" else function, arrays)


def with_gradient(function, **arrays):
    floats = {key: x for key, x in arrays.items() if x.dtype.kind == "f"}
    result, pull_back = jax.vjp(lambda floats: jax.tree.leaves(function(**arrays | floats))[0], floats)
    return jax.tree.leaves((result, pull_back(result)))


def measure(label, case, ours, rivals):
    start = time.perf_counter()
    ours()
    first = time.perf_counter() - start
    for call in rivals.values():
        call()
    seconds = {name: x.seconds for name, x in time_calls({"ours": ours, **rivals}, 0.05 * (1 + len(rivals))).items()}
    fastest = min(rivals, key=seconds.get)
    speed = seconds[fastest] / seconds["ours"]
    return dict(label=label, case=case, seconds=seconds["ours"], rival=fastest, speed=speed, first=first)


def against_peers(random, largest):
    rivals = [peer for peer in peers.installed(full=False) if peer.most_steps is None and not peer.slow_on_a_cpu]
    for name in cases.ESTIMATORS:
        # GAE and returns have the fastest peers, so they get the most cases.
        for interface in INTERFACES * (3 if name in ("gae", "discounted_returns") else 1):
            case = draw_case(random, name, largest, 2 if interface == "vmap" else 1)
            arrays = case.arrays()
            if calls := {peer.name: call for peer in rivals if (call := peer.prepare(case, arrays))}:
                yield measure(interface, case, through(interface, name, arrays, case.settings), calls)


def against_the_plain_call(random, largest):
    for name in cases.ESTIMATORS:
        for option in OPTIONS[4:] if name == "linear_recurrence" else OPTIONS:
            case = draw_case(random, name, largest, 4 if "axes" in option or "middle" in option else 1)
            interface, arrays, settings = with_option(option, case)
            plain = through("jit" if interface == "gradient" else interface, name, case.arrays(), case.settings)
            yield measure(option, case, through(interface, name, arrays, settings), {"the plain call": plain})


def show(rows):
    for row in sorted(rows, key=lambda row: row["speed"]):
        microseconds = row["seconds"] * 1e6
        print(f"{row['speed']:6.2f}× {row['rival']:<16}{microseconds:>10,.0f} µs  {row['label']}: {title(row['case'])}")


def growth():
    """Of the time, from ten to a hundred million steps."""
    seconds = []
    for steps in (10_000, 100_000):
        case = cases.Case("gae", steps, 1001, 0)
        arrays = case.arrays()
        floor = memory_floor([x for x in arrays.values() if x.shape == case.shape], 2)
        timings = time_calls({"ours": through("eager", "gae", arrays, case.settings), "floor": floor}, 1)
        seconds.append(np.array([timing.seconds for timing in timings.values()]))
    ours, floor = seconds[1] / seconds[0]
    print(f"ten times the input: {ours:.1f}× the time, and {floor:.1f}× for the floor")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--largest", type=float, default=1e8)
    args = parser.parse_args()
    random, mean = np.random.default_rng(args.seed), statistics.geometric_mean

    show(contested := list(against_peers(random, args.largest)))
    show(options := list(against_the_plain_call(random, args.largest)))

    large = [row["speed"] for row in contested if row["case"].steps * row["case"].batch > SMALL]
    print(f"\n{len(contested)} cases with a peer: {mean(row['speed'] for row in contested):.2f}× the fastest")
    print(f"{len(large)} above {SMALL:,} steps: {mean(large):.2f}×, and {sum(x < 0.9 for x in large)} under 0.9×")
    for option in OPTIONS:
        costs = [1 / row["speed"] for row in options if row["label"] == option]
        print(f"{option}: {mean(costs):.2f}× the plain call's time; worst {max(costs):.2f}×")
    slowest = max(contested + options, key=lambda row: row["first"] - row["seconds"])
    print(f"slowest first call: {slowest['first'] - slowest['seconds']:.2f} s more, for {slowest['label']}")
    if args.largest >= 1e8:
        growth()
