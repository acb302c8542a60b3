"""Other ways to get the same results, each in its best form."""

import importlib
import importlib.util

from jaxreturns.bench.cases import Contender

_NEEDS = {"plain": "jax", "with_rlax": "rlax", "with_numba": "numba", "with_torchrl": "torchrl"}


def installed() -> list[Contender]:
    modules = [module for module, package in _NEEDS.items() if importlib.util.find_spec(package)]
    return [peer for module in modules for peer in importlib.import_module(f"{__name__}.{module}").PEERS]
