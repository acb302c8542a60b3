"""The fused GPU kernel: it runs a rule on tiles in registers, in Pallas for Mosaic GPU.

`plan` deals rows to threads, `program` finds them in memory, `tiles` solves them and `launches`
puts these together. `machine` is the card, and `interpreter` stands in for it on a CPU.
"""

import importlib.util

import jax

from jaxreturns._src.backends.site import Site
from jaxreturns._src.extras import install_command

OLDEST_JAX = (0, 12, 2)
OLDEST_CARD = 9.0
"""As a compute capability: Hopper."""


def obstacle(site: Site) -> str | None:
    """What keeps the kernel from being compiled for this site, if anything does."""
    if site.platform != "cuda":
        return f"needs a CPU or an NVIDIA GPU but is being compiled for {site.platform!r}"
    device = site.device
    if device is None and jax.default_backend() == "gpu":
        device = jax.local_devices()[0]
    if device is not None and float(getattr(device, "compute_capability", OLDEST_CARD)) < OLDEST_CARD:
        return f"needs a Hopper card or newer but got {device.device_kind}"
    if jax.__version_info__ < OLDEST_JAX:
        return f"needs jax {'.'.join(map(str, OLDEST_JAX))} or newer but got {jax.__version__}"
    if importlib.util.find_spec("absl") is None:
        return f"needs absl-py: run {install_command('cuda')}"
    return None
