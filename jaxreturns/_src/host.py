"""Work that the host can do at once, without XLA: when that is so, and how its results become JAX arrays."""

import contextvars
import ctypes
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray, Tracer
from jax.sharding import Sharding
from jaxlib import xla_client

ALIGNMENT = 64
"""JAX adopts a NumPy array's memory only if it is aligned to this."""

_DATA_POINTER = object.__basicsize__
"""Where NumPy's C interface has it in an array. `array.ctypes.data` takes five times as long."""


class Guest(NamedTuple):
    """Another library's call on CPU memory. It gets NumPy results, and decides their precision."""

    float64: bool


guest: contextvars.ContextVar[Guest | None] = contextvars.ContextVar("guest", default=None)


class Place(NamedTuple):
    """The CPU device on which JAX would put a call's results."""

    devices: list[Any]
    sharding: Sharding
    committed: bool

    def as_jax(self, x: np.ndarray, like: ShapedArray | None = None) -> Array:
        """`x`, which nothing else may hold, without a copy if it is aligned. `like` is its type, if that is at hand."""
        # jax.device_put ends in this call, but takes longer to get there than a small call takes in all.
        like = ShapedArray(x.shape, x.dtype) if like is None else like
        return xla_client.batched_device_put(like, self.sharding, [x], self.devices, self.committed, enable_x64=True)


def place_for(values: Iterable[Any]) -> Place | None:
    """Where results made from `values` go. `None` unless that is one CPU device, and none of them is traced."""
    if not jax.sharding.get_abstract_mesh().empty or _jax_is_watching():
        return None
    sharding = None
    for x in values:
        if isinstance(x, Tracer):
            return None
        if getattr(x, "committed", False):
            if sharding is not None and sharding != x.sharding:
                return None
            sharding = x.sharding
    return _default_place(jax.default_device.value) if sharding is None else _place(sharding, committed=True)


def _jax_is_watching() -> bool:
    """Its checks for NaNs see only what it runs, and its guard would take our results for a transfer."""
    guard = jax.config.jax_transfer_guard_host_to_device  # pyright: ignore[reportAttributeAccessIssue]
    return jax.debug_nans.value or jax.debug_infs.value or guard not in (None, "allow")


@functools.cache
def _default_place(default: Any) -> Place | None:
    device = jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default
    return _place(jax.sharding.make_single_device_sharding(device), committed=False)


@functools.lru_cache(maxsize=64)
def _place(sharding: Sharding, committed: bool) -> Place | None:
    device, *others = sharding.device_set
    has_mesh = isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty
    return None if others or has_mesh or device.platform != "cpu" else Place([device], sharding, committed)


def address(array: np.ndarray) -> int:
    """Of its first element."""
    return ctypes.c_size_t.from_address(id(array) + _DATA_POINTER).value


def allocate(shape: tuple[int, ...], dtype: np.dtype, size: int) -> tuple[np.ndarray, int]:
    """An aligned array of `size` bytes, not yet filled, and its address."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = address(memory)
    offset = -start % ALIGNMENT
    return np.ndarray(shape, dtype, memory, offset), start + offset
