"""The back ends. Each solves the recurrence on one device and knows no estimator."""

from types import ModuleType
from typing import NamedTuple

from jax import Array

from jaxreturns.backends import in_place, scan, tree
from jaxreturns.backends.choice import choose_backend
from jaxreturns.recurrence import Span
from jaxreturns.types import Backend


class Site(NamedTuple):
    """Where one device's part of a call runs. It is known only once the call is being compiled."""

    axis: int
    platform: str
    time_shards: tuple[str, ...] | None = None
    """The mesh axes that time is split over."""


def solve(span: Span, site: Site, reverse: bool, backend: Backend) -> Array:
    """The recurrence's value at each row, starting from 0."""
    if backend == "auto":
        backend = choose_backend(span.offset.shape, time_axis=site.axis, platform=site.platform)
    if backend == "kernel":
        return kernel(site).run(lambda span, sweep: sweep.solve(span)[0], span, site.axis, reverse)
    solver = scan if backend == "scan" else in_place if site.platform == "cpu" else tree
    return solver.solve(span, site.axis, reverse)


def kernel(site: Site) -> ModuleType:
    """The kernel back end, or an error that says why it cannot run here."""
    raise NotImplementedError('backend="kernel" is not built yet.')
