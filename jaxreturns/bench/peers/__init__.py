"""Other ways to get the same results, each in its best form."""

import importlib
import importlib.metadata
import importlib.util

from jaxreturns.bench.cases import Contender

_NEEDS = {"plain": "jax", "with_rlax": "rlax", "with_numba": "numba", "with_torchrl": "torchrl"}


def installed(full: bool = True) -> list[Contender]:
    """TorchRL is slow to import and to run, so only a `full` list has it."""
    wanted = [module for module in _NEEDS if full or module != "with_torchrl"]
    modules = [module for module in wanted if importlib.util.find_spec(_NEEDS[module])]
    return [peer for module in modules for peer in importlib.import_module(f"{__name__}.{module}").PEERS]


def versions() -> dict[str, str]:
    packages = ("numpy", "llvmlite", "rlax", "numba", "torch", "torchrl")
    return {name: importlib.metadata.version(name) for name in packages if importlib.util.find_spec(name)}
