"""Giving each device its shard as it is, and what time shards tell each other."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxreturns._src.backends import Site, blocked, scan
from jaxreturns._src.recurrence import Span, full_shape, next_row, starting_from

Local = Callable[[Sequence[Array], Site], list[Array]]


def value_after_shard(span: Span, initial: Array | None, site: Site, reverse: bool) -> Array:
    """The recurrence's value just beyond this device's rows, from one summary a shard and trajectory."""
    assert site.time_shards is not None
    summary = blocked.summarize(span, site.axis, reverse)
    summaries = jax.tree.map(lambda x: gather_shards(jnp.broadcast_to(x, summary.offset.shape), site), summary)
    starts = scan.solve(starting_from(summaries, initial, site.axis, reverse), site.axis, reverse)
    after = next_row(starts, initial, site.axis, reverse)
    return lax.dynamic_index_in_dim(after, lax.axis_index(site.time_shards), site.axis)


def gather_shards(x: Array, site: Site) -> Array:
    """Every time shard's `x`, end to end."""
    return lax.all_gather(x, site.time_shards, axis=site.axis, tiled=True)


def sharded_like(
    template: Array, function: Callable[..., Any], for_results: Callable[[Any], Any] = lambda sharding: sharding
) -> Callable[..., Any]:
    """Let `function` slice and shift along axes of an explicit mesh. Results follow `template`'s sharding."""

    def call(*operands: Any) -> Any:
        # An unsharded template gives way to an operand of its shape, and then to the mesh in use.
        peers = [template, *(x for x in jax.tree.leaves(operands) if x.shape == template.shape)]
        replicated = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
        for sharding in [*(jax.typeof(x).sharding for x in peers), replicated]:
            if axes := sharding.mesh.explicit_axes:
                return jax.sharding.auto_axes(function, axes=axes, out_sharding=for_results(sharding))(*operands)
        return function(*operands)

    return call


def partitioned(local: Local, operands: Sequence[Array], site: Site, devices: Sequence[Any], results: int) -> Any:
    """Have XLA's partitioner call `local` on each shard, whatever the sharding turns out to be."""
    from jax.experimental.custom_partitioning import custom_partitioning

    shape = full_shape(operands)

    def partition(_mesh: Any, _operand_types: Any, result_types: Any) -> tuple[Any, ...]:
        mesh, splits = _as_mesh(result_types[0].sharding, devices, len(shape))
        # Uneven shards would be padded with anything, so such an axis is gathered.
        splits = [
            names if names and size % math.prod(mesh.shape[name] for name in names) == 0 else None
            for names, size in zip(splits, shape, strict=True)
        ]

        def sharding(sizes: tuple[int, ...]) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*(splits[d] if n > 1 else None for d, n in enumerate(sizes))))

        def on_shards(*shards: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # The caller's mesh means nothing here.
                return local(shards, site._replace(time_shards=splits[site.axis]))

        return mesh, on_shards, [sharding(shape)] * results, tuple(sharding(x.shape) for x in operands)

    def factors(sizes: tuple[int, ...], name: str) -> str:
        return " ".join(f"d{d}" if n == shape[d] else f"{name}_{d}" for d, n in enumerate(sizes))

    inputs = ", ".join(factors(x.shape, f"x{i}") for i, x in enumerate(operands))
    outputs = ", ".join([factors(shape, "y")] * results)
    function = custom_partitioning(lambda *operands: local(operands, site))
    function.def_partition(partition, decode_shardings=False, sharding_rule=f"{inputs} -> {outputs}")
    return function(*operands)


def _as_mesh(sharding: Any, devices: Sequence[Any], rank: int) -> tuple[Mesh, list[tuple[str, ...]]]:
    """A mesh that can express `sharding`, and its axes for each dimension.

    The caller's own mesh may not do: a reshape can spread one of its axes over two dimensions.
    """
    slices = sharding.devices_indices_map((len(devices),) * rank)
    corners = np.array([[part.start or 0 for part in slices[device]] for device in devices])
    # The devices met by walking from the first along each dimension, and then its replicas.
    walks = [np.unique(column, return_index=True)[1] for column in corners.T]
    walks.append(np.flatnonzero((corners == corners[0]).all(axis=1)))

    axes, splits = [], []
    for walk in walks:
        names = ()
        while len(walk) > 1:
            stride = walk[1] - walk[0]
            regular = np.cumprod(walk == walk[0] + stride * np.arange(len(walk))).sum()
            size = int(regular) if len(walk) % regular == 0 else len(walk)
            names = (f"axis{len(axes)}", *names)
            axes.append((-stride, size, names[0]))
            walk = walk[::size]
        splits.append(names)
    _, sizes, names = zip(*sorted(axes), strict=True)
    return Mesh(np.reshape(devices, sizes), names), splits[:rank]
