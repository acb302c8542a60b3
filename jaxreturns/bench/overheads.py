"""What a call from the host costs apart from its steps: a tiny one, and one on a shape never seen."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreturns
from jaxreturns.bench.cases import Case, on_device, waiting
from jaxreturns.bench.runs import Row
from jaxreturns.bench.timing import time_calls

NEW_SHAPES = 2000


def measure(seconds: float) -> list[Row]:
    """A row for each interface. There are none on an accelerator, where each new shape is compiled."""
    if jax.default_backend() != "cpu":
        return []
    interfaces: dict[str, Callable[[Case], Callable[[], Any]]] = {"NumPy": _from_numpy}
    if importlib.util.find_spec("torch"):
        interfaces["PyTorch"] = _from_tensors

    tiny = Case("gae", 4, 2, 0)
    bare = jax.jit(lambda rewards, values, last_value, terminated: (rewards + last_value[None], values + terminated))
    calls = {"bare": on_device(bare, tiny.arrays())} | {name: prepare(tiny) for name, prepare in interfaces.items()}
    for call in calls.values():
        call()
    timings = time_calls(calls, seconds)
    return [
        {
            "interface": name,
            "tiny_seconds": timings[name].seconds,
            "bare_seconds": timings["bare"].seconds,
            **_new_shapes(prepare),
        }
        for name, prepare in interfaces.items()
    ]


def _from_numpy(case: Case) -> Callable[[], Any]:
    return waiting(functools.partial(jaxreturns.gae, **case.arrays(), **case.settings))


def _from_tensors(case: Case) -> Callable[[], Any]:
    import torch  # pyright: ignore[reportMissingImports]

    import jaxreturns.torch

    tensors = {name: torch.from_numpy(x) for name, x in case.arrays().items()}
    return functools.partial(jaxreturns.torch.gae, **tensors, **case.settings)


def _new_shapes(prepare: Callable[[Case], Callable[[], Any]]) -> Row:
    """Shapes are small, so that the cost of a new one has nothing to hide behind."""
    shapes = [(steps, batch) for steps in range(5, 105) for batch in range(3, 3 + NEW_SHAPES // 100)]
    ratios, before = [], _resident_bytes()
    for steps, batch in np.random.default_rng(0).permutation(shapes).tolist():
        times = []
        for _ in range(2):
            call = prepare(
                Case("gae", steps, batch, 0)
            )  # Each time, as making arrays pushes our code out of the cache.
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        ratios.append(times[0] / times[1])
    after = _resident_bytes()
    return {"new_shape_ratio": statistics.median(ratios), "new_shapes_bytes": before and after and after - before}


def _resident_bytes() -> int | None:
    status = Path("/proc/self/status")
    return int(status.read_text().partition("VmRSS:")[2].split()[0]) * 1024 if status.exists() else None
