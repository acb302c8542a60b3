"""Calling an estimator on host arrays of any length, with few compilations."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

SHORTEST = 1 << 12


def call_padded(estimator: Callable[..., Any], operands: dict[str, Any], **settings: Any) -> Any:
    """In float64 on the CPU, with zeros appended up to a power of two. The last real row must be an end."""
    rows = max(np.size(x) for x in jax.tree.leaves(operands))
    spare = max(SHORTEST, 1 << (rows - 1).bit_length()) - rows
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        padded = jax.tree.map(lambda x: np.pad(x, (0, spare)) if np.ndim(x) and spare else x, operands)
        return jax.tree.map(lambda y: np.asarray(y)[:rows], estimator(**padded, **settings))
