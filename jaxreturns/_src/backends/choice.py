"""Which back end `"auto"` stands for."""

from collections.abc import Sequence

import jax

from jaxreturns.types import Backend


def choose_backend(shape: Sequence[int], *, time_axis: int = 0, platform: str | None = None) -> Backend:
    """The back end that `backend="auto"` runs for rewards of this shape.

    Args:
        shape: the shape of the rewards on one device.
        time_axis: which axis of `shape` is time.
        platform: `"cpu"`, `"gpu"` or `"tpu"`. The default is JAX's own.

    >>> choose_backend((128, 1024), time_axis=0)
    'blocked'
    """
    on_cpu = (platform or jax.default_backend()) == "cpu"
    return "scan" if on_cpu and shape[time_axis] <= 1 else "blocked"
