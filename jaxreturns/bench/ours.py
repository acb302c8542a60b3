"""jaxreturns itself as contenders: through each interface, with each option and on each back end."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxreturns
from jaxreturns._src.backends import gpu
from jaxreturns._src.backends.site import Site
from jaxreturns.bench.cases import GAMMA, LONGEST_PYTHON_LOOP, Arrays, Case, Contender, N, on_device, waiting
from jaxreturns.bench.floor import memory_floor

Call = Callable[[], Any]


def function_for(case: Case, **changes: Any) -> Callable[..., Any]:
    return functools.partial(getattr(jaxreturns, case.estimator), **case.settings | changes)


def _floor(case: Case, arrays: Arrays) -> Call:
    results = jax.tree.leaves(jax.eval_shape(function_for(case), **arrays))
    return memory_floor([x for x in arrays.values() if x.shape == case.shape], len(results))


def _eagerly(backend: str, case: Case, arrays: Arrays) -> Call:
    return on_device(function_for(case, backend=backend), arrays)


def _from_tensors(case: Case, arrays: Arrays) -> Call:
    import torch  # pyright: ignore[reportMissingImports]

    import jaxreturns.torch

    tensors = {name: torch.tensor(x) for name, x in arrays.items()}
    return functools.partial(getattr(jaxreturns.torch, case.estimator), **tensors, **case.settings)


def _reference(case: Case, arrays: Arrays) -> Call:
    return functools.partial(getattr(jaxreturns.reference, case.estimator), **arrays, **case.settings)


def _with_option(option: str, case: Case, arrays: Arrays) -> Call | None:
    """What else might be asked for on the shape of a plain GAE."""
    if case.estimator != "gae":
        return None
    noise, time = np.random.default_rng(1).random(case.shape, np.float32), {"time_axis": case.time_axis}
    if option == "a mask":
        return on_device(function_for(case), arrays | {"mask": noise < 0.8})
    if option == "Δt":
        gamma = jaxreturns.ContinuousDiscount(jax.numpy.array(noise), 0.02, "rate", "right")
        return on_device(function_for(case, gamma=gamma), arrays)
    if option == "V-trace":
        return on_device(functools.partial(jaxreturns.vtrace, **case.settings), arrays | {"log_ratios": noise - 0.5})
    if option == "a masked window":
        n_step = functools.partial(jaxreturns.n_step_returns, n=N, gamma=GAMMA, **time)
        return on_device(n_step, arrays | {"mask": noise < 0.8})

    def with_gradient(terminated: Any, cotangent: Any, **floats: Any) -> list[Any]:
        gae = function_for(case, terminated=terminated, stop_gradient=False)
        advantages, pull_back = jax.vjp(lambda floats: gae(**floats).advantages, floats)
        return jax.tree.leaves((advantages, pull_back(cotangent)))

    return on_device(jax.jit(with_gradient), arrays | {"cotangent": noise})


FLOOR = Contender("memory floor", "floor", _floor)
PLAIN = Contender("jaxreturns", "ours", functools.partial(_eagerly, "auto"))
OPTIONS = ("a mask", "Δt", "V-trace", "a masked window", "a gradient")


def contenders() -> list[Contender]:
    found = [
        FLOOR,
        PLAIN,
        Contender("under jit", "interface", lambda case, arrays: on_device(jax.jit(function_for(case)), arrays)),
        Contender("from NumPy", "interface", lambda case, x: waiting(functools.partial(function_for(case), **x))),
        *(Contender(option, "option", functools.partial(_with_option, option)) for option in OPTIONS),
        Contender('backend="scan"', "backend", functools.partial(_eagerly, "scan"), slow_on_a_cpu=True),
        Contender('backend="blocked"', "backend", functools.partial(_eagerly, "blocked"), slow_on_a_cpu=True),
        Contender("NumPy reference", "reference", _reference, LONGEST_PYTHON_LOOP),
    ]
    if jax.default_backend() == "cpu" and importlib.util.find_spec("torch"):
        found.insert(4, Contender("from PyTorch", "interface", _from_tensors))
    if jax.default_backend() == "gpu" and gpu.obstacle(Site(0, "cuda")) is None:
        found.append(Contender('backend="kernel"', "backend", functools.partial(_eagerly, "kernel")))
    return found
