"""Checking contenders and timing them side by side."""

import dataclasses
import functools
import operator
import os
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import track

import jaxreturns
from jaxreturns._src.backends import gpu
from jaxreturns._src.backends.site import Site
from jaxreturns.bench.cases import Arrays, Case, Contender, on_device

TOLERANCE = 1e-4
"""A contender further than this from float64 is reported, and not timed."""

ROUNDS = 7
LONGEST_PYTHON_LOOP = 1024


def run(cases: Sequence[Case], peers: Callable[[], list[Contender]], seconds: float) -> dict[str, Any]:
    """One row for each case and contender, and the machine they ran on."""
    contenders = [*ours(), *peers()]
    console = Console(stderr=True)
    bar = track(cases, "Timing", console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    return {"machine": machine(), "rows": [row for case in bar for row in race(case, contenders, seconds)]}


def ours() -> list[Contender]:
    def backend(name: str, case: Case, arrays: Arrays) -> Callable[[], Any]:
        return on_device(functools.partial(getattr(jaxreturns, case.estimator), **case.settings, backend=name), arrays)

    def reference(case: Case, arrays: Arrays) -> Callable[[], Any]:
        return functools.partial(getattr(jaxreturns.reference, case.estimator), **arrays, **case.settings)

    def floor(case: Case, arrays: Arrays) -> Callable[[], Any]:
        results = jax.eval_shape(functools.partial(getattr(jaxreturns, case.estimator), **case.settings), **arrays)
        return on_device(elementwise_pass(case.shape, len(jax.tree.leaves(results))), arrays)

    has_kernel = jax.default_backend() == "gpu" and gpu.obstacle(Site(0, "cuda")) is None
    names = ["blocked", "scan", *["kernel"] * has_kernel]
    return [
        Contender("memory floor", "floor", floor),
        Contender("jaxreturns", "ours", functools.partial(backend, "auto")),
        *(Contender(f'backend="{name}"', "backend", functools.partial(backend, name)) for name in names),
        Contender("NumPy reference", "reference", reference, LONGEST_PYTHON_LOOP),
    ]


def elementwise_pass(shape: tuple[int, ...], results: int) -> Callable[..., Any]:
    """A compiled function that reads each per-step input once and writes each result once."""

    def move(**arrays: Any) -> list[Any]:
        inputs = [x.astype(jnp.float32) for x in jax.tree.leaves(arrays) if x.shape == shape]
        shares = [inputs[number::results] or [jnp.zeros(shape)] for number in range(results)]
        return [functools.reduce(operator.add, share, number + 1) for number, share in enumerate(shares)]

    return jax.jit(move)


def race(case: Case, contenders: Sequence[Contender], seconds: float) -> list[dict[str, Any]]:
    arrays = case.arrays()
    truth = _float64_results(case, arrays)
    moved = sum(x.nbytes for x in arrays.values()) + sum(4 * x.size for x in truth)
    rows, calls, scales = {}, {}, {}
    for name, kind, prepare, most_steps in contenders:
        part = dataclasses.replace(case, steps=min(case.steps, most_steps or case.steps))
        call = prepare(part, arrays if part == case else {key: case.tail(x, part.steps) for key, x in arrays.items()})
        if call is None:
            continue
        start = time.perf_counter()
        results = call()
        row = {"contender": name, "kind": kind, "first_call_seconds": time.perf_counter() - start}
        row["error"] = None if kind == "floor" else _error(case, part.steps, results, truth)
        rows[name] = dataclasses.asdict(case) | {"layout": case.layout, "scaled": part != case} | row
        if (row["error"] or 0) <= TOLERANCE:
            calls[name], scales[name] = call, case.steps / part.steps

    for name, samples in interleave(calls, seconds).items():
        low, median, high = np.quantile(samples, [0.25, 0.5, 0.75]).tolist()
        taken = median * scales[name]
        rows[name] |= {
            "seconds": taken,
            "spread": (high - low) / median,
            "compile_seconds": max(rows[name]["first_call_seconds"] - median, 0),
            "steps_per_second": case.steps * case.batch / taken,
            "gigabytes_per_second": moved / taken / 1e9,
        }
        rows[name]["share_of_floor"] = rows["memory floor"]["seconds"] / taken
    return list(rows.values())


def interleave(calls: dict[str, Callable[[], Any]], seconds: float) -> dict[str, list[float]]:
    """Seconds a call, once a round. Contenders take turns, so that a noisy moment hits them all."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    turn = seconds / ROUNDS / len(calls)
    for _ in range(ROUNDS):
        for name, call in calls.items():
            times, stop = [], time.perf_counter() + turn
            # The first call of a turn only warms the caches, unless it is too slow for that to matter.
            while not times or (times[0] < 0.05 and (len(times) < 2 or time.perf_counter() < stop)):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            samples[name].append(float(np.median(times[1:] or times)))
    return samples


def machine() -> dict[str, Any]:
    return {
        "device": jax.devices()[0].device_kind,
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "jaxreturns": jaxreturns.__version__,
    }


def _float64_results(case: Case, arrays: Arrays) -> list[np.ndarray]:
    """The plain scan in float64, as the reference is too slow for long rows. The reference is checked against it."""
    wide = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in arrays.items()}
    with jax.enable_x64(True):
        results = getattr(jaxreturns, case.estimator)(**wide, **case.settings, backend="scan")
    return [np.asarray(x) for x in jax.tree.leaves(results)]


def _error(case: Case, steps: int, results: Any, truth: list[np.ndarray]) -> float:
    """Largest error over largest true value, among the float results."""
    errors = []
    for got, true in zip(jax.tree.leaves(results), truth, strict=False):
        if true.dtype.kind == "f":
            true = true if steps == case.steps else case.tail(true, steps)
            values = np.asarray(got.cpu() if hasattr(got, "cpu") else got).reshape(true.shape)
            errors.append(np.abs(values - true).max() / np.abs(true).max())
    return float(np.nan_to_num(np.max(errors), nan=1e300))
