"""Functions, interfaces and options on random shapes, ranked worst first.

A case is set against the fastest peer that does the same work, or else the memory floor.
"""

import argparse
import functools
import importlib.util
import math
import operator
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxreturns as jr
from jaxreturns.bench import cases, peers
from jaxreturns.bench.floor import memory_floor
from jaxreturns.bench.timing import time_calls

INTERFACES = ["eager", "numpy", "jit", "vmap", "gradient", *(["torch"] if importlib.util.find_spec("torch") else [])]
OPTIONS = ["truncation", "mask", "per-step gamma", "dt", "bfloat16", "three batch axes", "time in the middle"]

# Each helper's arguments, as the names of GAE's arrays, and its settings.
HELPERS = {
    "normalize": ({"x": "rewards", "mask": "terminated"}, {}),
    "episode_totals": ({"rewards": "rewards", "terminated": "terminated"}, {}),
    "adapters.next_values": ({"values": "values", "last_value": "last_value"}, {"autoreset": "next_step"}),
    "adapters.reset_mask": ({"terminated": "terminated", "truncated": "terminated"}, {"previous_end": False}),
    "adapters.ends_from_starts": ({"starts": "terminated"}, {"next_start": False}),
    "adapters.place_scores": ({"scores": "last_value", "mask": "terminated"}, {}),
    "group_advantages": ({"scores": "rewards", "groups": "terminated"}, {}),
}


def draw_case(random, estimator, largest, multiple=1):
    total = math.exp(random.uniform(math.log(8), math.log(largest)))
    steps = max(2, round(total ** random.uniform(0.2, 1)))
    batch = max(1, round(total / steps / multiple)) * multiple
    return cases.Case(estimator, steps, batch, int(random.integers(2)) if batch > 1 else 0)


def with_option(option, case):
    arrays, settings, random = case.arrays(), case.settings, np.random.default_rng(1)
    if option == "truncation":
        arrays["truncated"] = random.random(case.shape) < 0.01
        if arrays.pop("last_value", None) is not None:
            arrays["next_values"] = arrays["values"] + 1
    elif option == "mask":
        arrays["mask"] = random.random(case.shape) < 0.8
    elif option in ("per-step gamma", "dt"):
        gamma = random.random(case.shape, np.float32) * 0.1 + settings.pop("gamma") - 0.1
        arrays["gamma"] = jr.continuous_discount(gamma, rate=0.01, reward_kind="rate") if option == "dt" else gamma
    elif option == "bfloat16":
        arrays = {name: x.astype(jnp.bfloat16) if x.dtype.kind == "f" else x for name, x in arrays.items()}
    else:
        batch, axis = ((-1, 2, 2), 3 * case.time_axis) if option == "three batch axes" else ((-1, 4), 1)
        shape = (*batch[:axis], case.steps, *batch[axis:])
        arrays = {name: x.reshape(shape if x.shape == case.shape else batch) for name, x in arrays.items()}
        settings["time_axis"] = axis
    return arrays, settings


def through(interface, name, arrays, settings):
    """A call that waits for its results."""
    function = functools.partial(operator.attrgetter(name)(jr), **settings)
    if interface == "numpy":
        return lambda: jax.block_until_ready(function(**arrays))
    if interface == "torch":
        import torch

        import jaxreturns.torch as jt

        return functools.partial(operator.attrgetter(name)(jt), **jax.tree.map(torch.tensor, arrays), **settings)
    placed = jax.device_put(arrays)
    if interface == "vmap":
        batch_axis = 1 - settings["time_axis"]
        axes = {key: 0 if key == "last_value" else batch_axis for key in arrays}
        mapped = jax.jit(jax.vmap(lambda x: function(**x, time_axis=0), (axes,), batch_axis))
        return lambda: jax.block_until_ready(mapped(placed))
    if interface == "gradient":
        floats = {key: x for key, x in placed.items() if x.dtype.kind == "f"}
        flowing = {} if name == "linear_recurrence" else {"stop_gradient": False}
        gradient = jax.jit(jax.grad(lambda x, rest: (jax.tree.leaves(function(**rest | x, **flowing))[0] ** 2).sum()))
        return lambda: jax.block_until_ready(gradient(floats, placed))
    function = jax.jit(function) if interface == "jit" else function
    return lambda: jax.block_until_ready(function(**placed))


def measure(label, case, ours, arrays, rivals):
    """Median seconds of our call, of the floor for its bytes, and of each rival."""
    start = time.perf_counter()
    results = [x for x in jax.tree.leaves(ours()) if math.prod(x.shape) == case.steps * case.batch]
    first = time.perf_counter() - start
    per_step = {str(i): x for i, x in enumerate(jax.tree.leaves(arrays)) if np.size(x) == case.steps * case.batch}
    floor = cases.on_device(race.elementwise_pass(results[0].shape, len(results)), per_step)
    calls = {"ours": ours, "floor": floor, **rivals}
    times = {name: statistics.median(x) for name, x in race.interleave(calls, 0.03 * len(calls)).items()}
    fastest = min((name for name in rivals if name != "plain"), key=times.get, default="floor")
    return times | {
        "label": f"{label}, {case.steps} × {case.batch} {case.layout}",
        "rival": fastest,
        "ratio": times["ours"] / times[fastest],
        "compile": first - times["ours"],
        "bytes": sum(x.nbytes for x in (*per_step.values(), *results)),
    }


def sweep(random, largest):
    """One case for each estimator with each interface and each option, and each helper with some interfaces."""
    rivals = [peer for peer in peers.installed() if peer.most_steps is None and "TorchRL" not in peer.name]
    for name in cases.ESTIMATORS:
        for interface in INTERFACES:
            case = draw_case(random, name, largest, 2 if interface == "vmap" else 1)
            arrays = case.arrays()
            if interface == "gradient":
                calls = {"plain": through("jit", name, arrays, case.settings)}
            else:
                calls = {peer.name: call for peer in rivals if (call := peer.prepare(case, arrays))}
            for call in calls.values():
                call()
            ours = through(interface, name, arrays, case.settings)
            yield interface, measure(f"{name}, {interface}", case, ours, arrays, calls)
        for option in OPTIONS * (name != "linear_recurrence"):
            case = draw_case(random, name, largest, 4 if "axes" in option or "middle" in option else 1)
            plain, (arrays, settings) = case.arrays(), with_option(option, case)
            calls = {"plain": through("eager", name, plain, case.settings)}
            results = jax.tree.leaves(calls["plain"]())
            row = measure(f"{name}, {option}", case, through("eager", name, arrays, settings), arrays, calls)
            explained = max(1, row["bytes"] / sum(x.nbytes for x in (*plain.values(), *results)))
            yield option, row | {"plain": row["plain"] * explained}
    for name, (renamed, settings) in HELPERS.items():
        for interface in ("eager", "numpy", "jit"):
            case = draw_case(random, "gae", min(largest, 1e5) if name == "group_advantages" else largest)
            source = case.arrays()
            arrays = {key: source[value] for key, value in renamed.items()}
            axis = {} if name in ("normalize", "group_advantages") else {"time_axis": case.time_axis}
            yield (
                "helper",
                measure(f"{name}, {interface}", case, through(interface, name, arrays, settings | axis), arrays, {}),
            )


def fixed_checks():
    def seconds(**calls):
        return {name: statistics.median(x) for name, x in race.interleave(calls, 1).items()}

    def gae(steps, batch):
        case = cases.Case("gae", steps, batch, 0)
        bare = cases.on_device(race.elementwise_pass(case.shape, 2), case.arrays())
        return seconds(ours=through("eager", "gae", case.arrays(), case.settings), bare=bare)

    tiny, small, large = gae(4, 2), gae(10_000, 1001), gae(100_000, 1001)
    print(f"tiny eager call: {tiny['ours'] * 1e6:.1f} µs, {tiny['ours'] / tiny['bare']:.2f}× a bare jitted call")
    ours, floor = (large[name] / small[name] for name in ("ours", "bare"))
    print(f"ten times the input: {ours:.1f}× the time, and {floor:.1f}× for the floor")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--largest", type=float, default=1e8)
    args = parser.parse_args()

    rows = list(sweep(np.random.default_rng(args.seed), args.largest))
    for _, row in sorted(rows, key=lambda pair: -pair[1]["ratio"]):
        cost = f", {row['ours'] / row['plain']:.1f}× plain" if "plain" in row else ""
        print(f"{row['ratio']:7.2f}× {row['rival']:<17}{row['ours'] * 1e6:>10,.0f} µs  {row['label']}{cost}")

    contested = [row for _, row in rows if row["rival"] != "floor"]
    won = [max(1 / row["ratio"], 2 * (row["ours"] <= NEAR_FLOOR * row["floor"])) for row in contested]
    behind = sum(row["ratio"] > 1.1 for row in contested)
    mean = statistics.geometric_mean
    print(f"\n{len(contested)} cases with a peer: {mean(1 / row['ratio'] for row in contested):.2f}× the fastest,")
    print(f"{mean(won):.2f}× if near the floor counts as 2×, and over 10% behind in {behind}")
    for kind in ["gradient", *OPTIONS]:
        costs = [row["ours"] / row["plain"] for label, row in rows if label == kind]
        print(f"{kind}: {mean(costs):.2f}× the plain call, less any extra bytes; worst {max(costs):.2f}×")
    slowest = max((row for _, row in rows), key=lambda row: row["compile"])
    print(f"slowest first call: {slowest['compile']:.2f} s more, for {slowest['label']}")
    fixed_checks()
