"""The back ends. Each solves the recurrence on one device and knows no estimator."""

import importlib.util
from types import ModuleType
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxreturns._src.backends import blocked, in_place, scan
from jaxreturns._src.backends.choice import choose_backend
from jaxreturns._src.extras import install_command
from jaxreturns._src.recurrence import Span
from jaxreturns.types import Backend

KERNEL_JAX = (0, 12, 2)
KERNEL_CARD = 9.0
"""The oldest JAX, and the lowest compute capability (Hopper), that the kernel is written for."""


class Site(NamedTuple):
    """Where one device's part of a call runs. It is known only once the call is being compiled."""

    axis: int
    platform: str
    time_shards: tuple[str, ...] | None = None
    """The mesh axes that time is split over."""
    device: Any = None
    """One of the devices, where JAX says which they are."""


def solve(span: Span, site: Site, reverse: bool, backend: Backend) -> Array:
    """The recurrence's value at each row, starting from 0."""
    if backend == "auto":
        backend = choose_backend(span.offset.shape, time_axis=site.axis, platform=site.platform)
    if backend == "kernel":
        return kernel(site).run(lambda span, sweep: sweep.solve(span)[0], span, site.axis, reverse)
    solver = scan if backend == "scan" else in_place if site.platform == "cpu" else blocked
    return solver.solve(span, site.axis, reverse)


def kernel(site: Site) -> ModuleType:
    """The kernel back end, or an error that says why it cannot run here."""
    if obstacle := kernel_obstacle(site.platform, site.device):
        raise RuntimeError(f'backend="kernel" {obstacle}. Write backend="blocked", which runs anywhere.')
    from jaxreturns._src.backends.gpu import launches

    return launches


def kernel_obstacle(platform: str, device: Any = None) -> str | None:
    """What keeps the kernel from being compiled for this platform and device, if anything does."""
    if platform != "cuda":
        target = "several platforms at once" if platform == "any" else repr(platform)
        return f"needs an NVIDIA GPU but is being compiled for {target}"
    if device is None and jax.default_backend() == "gpu":
        device = jax.local_devices()[0]
    if device is not None and float(getattr(device, "compute_capability", KERNEL_CARD)) < KERNEL_CARD:
        return f"needs a Hopper card or newer but got {device.device_kind}"
    if jax.__version_info__ < KERNEL_JAX:
        return f"needs jax {'.'.join(map(str, KERNEL_JAX))} or newer but got {jax.__version__}"
    if importlib.util.find_spec("absl") is None:
        return f"needs absl-py: run {install_command('cuda')}"
    return None
