"""Where a routine runs."""

from typing import NamedTuple

import jax


class Site(NamedTuple):
    """Where one device's part of a call runs. It is known only once the call is being compiled."""

    axis: int
    platform: str
    portable: bool = False
    """Whether the program has to run in other processes too, as under `jax.export`."""
    time_shards: tuple[str, ...] | None = None
    """The mesh axes that time is split over."""
    device: jax.Device | None = None  # pyright: ignore[reportInvalidTypeForm]
    """One of the devices, where JAX says which they are."""
