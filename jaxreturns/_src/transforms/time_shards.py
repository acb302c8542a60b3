"""What devices tell each other when each has a stretch of time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns._src.axes import full_shape, next_row, row_numbers, starting_from
from jaxreturns._src.backends import blocked
from jaxreturns._src.backends.site import Site
from jaxreturns._src.recurrence import Span, Window


def gather(x: Array, site: Site) -> Array:
    """Every time shard's `x`, end to end."""
    return lax.all_gather(x, site.time_shards, axis=site.axis, tiled=True)


def value_beyond(span: Span, initial: Array | None, site: Site, reverse: bool) -> Array:
    """The recurrence's value just beyond this device's rows, from one summary a shard and trajectory."""
    assert site.time_shards is not None
    if initial is not None and initial.ndim:
        initial = lax.index_in_dim(initial, 0, site.axis)  # A gradient spreads it over all rows.
    summary = blocked.summarize(span, site.axis, reverse)
    summaries = jax.tree.map(lambda x: gather(jnp.broadcast_to(x, summary.offset.shape), site), summary)
    starts = blocked.solve_in_order(starting_from(summaries, initial, site.axis, reverse), site.axis, reverse)
    beyond = next_row(starts, initial, site.axis, reverse)
    return lax.dynamic_index_in_dim(beyond, lax.axis_index(site.time_shards), site.axis)


def with_halo(windows: list[Window], mask: Array | None, size: int, site: Site) -> tuple[list[Window], Array | None]:
    """Append the first `size` kept rows of each later time shard."""
    assert site.time_shards is not None
    axis, shape = site.axis, full_shape((windows, mask))
    order = row_numbers(shape, axis) if mask is None else jnp.argsort(~jnp.broadcast_to(mask, shape), axis, stable=True)
    front = lax.slice_in_dim(order, 0, size, axis=axis)
    own_halo_ends = size * (lax.axis_index(site.time_shards) + 1)

    def extend(own: Array) -> Array:
        if not own.ndim or not size:
            return own
        own = jnp.broadcast_to(own, shape)
        halos = gather(jnp.take_along_axis(own, front, axis), site)
        # Rolled round, earlier shards come after the rollout's last row, whose cut keeps them out.
        return jnp.concatenate([own, jnp.roll(halos, -own_halo_ends, axis)], axis)

    return jax.tree.map(extend, (windows, mask))
