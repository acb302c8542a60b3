"""Running a computation along time on each device's shard, and what the shards tell each other."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxreturns.backends import Site, scan, tree
from jaxreturns.recurrence import Span, full_shape, next_row, starting_from

Operands = TypeVar("Operands")
Local = Callable[[Sequence[Array], Site], list[Array]]


def along_time(local: Callable[[Operands, Site], Any], operands: Operands, like: Any, axis: int) -> Any:
    """Call `local(operands, site)` on each device, once the platform and the sharding are known.

    Operands are scalars, or of one rank with size-1 axes allowed. Results have their full
    shape, and the structure and dtypes of `like`. `vmap` adds a batch axis, so that back ends see
    the real layout. There is no gradient: callers bring their own.
    """
    leaves, structure = jax.tree.flatten(operands)
    templates, result_structure = jax.tree.flatten(like)
    results = _along_time.bind(
        *leaves,
        local=lambda leaves, site: jax.tree.leaves(local(structure.unflatten(leaves), site)),
        dtypes=tuple(template.dtype for template in templates),
        axis=axis,
    )
    return result_structure.unflatten(results)


def value_after_shard(span: Span, initial: Array | None, site: Site, reverse: bool) -> Array:
    """The recurrence's value just beyond this device's rows, from one summary a shard and trajectory."""
    assert site.time_shards is not None
    summary = tree.summarize(span, site.axis, reverse)
    summaries = jax.tree.map(lambda x: gather_shards(jnp.broadcast_to(x, summary.offset.shape), site), summary)
    starts = scan.solve(starting_from(summaries, initial, site.axis, reverse), site.axis, reverse)
    after = next_row(starts, initial, site.axis, reverse)
    return lax.dynamic_index_in_dim(after, lax.axis_index(site.time_shards), site.axis)


def gather_shards(x: Array, site: Site) -> Array:
    """Every time shard's `x`, end to end."""
    return lax.all_gather(x, site.time_shards, axis=site.axis, tiled=True)


def sharded_like(template: Array, function: Callable[..., Any]) -> Callable[..., Any]:
    """Let `function` slice and shift along axes of an explicit mesh. Results are sharded as `template`."""
    sharding = jax.typeof(template).sharding
    if not sharding.mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, axes=sharding.mesh.explicit_axes, out_sharding=sharding)


def _result_types(*operands: Any, dtypes: Sequence[Any], **_: Any) -> list[Any]:
    # Inside shard_map, a result varies over every mesh axis that an operand varies over.
    varying = frozenset().union(*(x.manual_axis_type.varying for x in operands))
    widest = max(operands, key=lambda x: (x.ndim, x.size))
    result = widest.update(
        shape=full_shape(operands),
        weak_type=False,
        manual_axis_type=widest.manual_axis_type.update(varying=varying),
    )
    return [result.update(dtype=dtype) for dtype in dtypes]


def _run_eagerly(*operands: Array, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_along_time.bind, **parameters))(*operands)


def _add_batch_axis(
    operands: Sequence[Array], batch_axes: Sequence[int | None], *, axis: int, **parameters: Any
) -> tuple[list[Array], list[int]]:
    """Put the new axis where the largest mapped operand has it, so that nothing is transposed."""
    mapped = [(x, at) for x, at in zip(operands, batch_axes, strict=True) if at is not None]
    rank = max(x.ndim - (at is not None) for x, at in zip(operands, batch_axes, strict=True))
    _, position = max(mapped, key=lambda pair: pair[0].size)

    def align(x: Array, at: int | None) -> Array:
        if at is None:
            return jnp.expand_dims(x, position) if x.ndim else x
        x = jnp.moveaxis(x, at, 0)
        return jnp.moveaxis(jnp.expand_dims(x, range(x.ndim, rank + 1)), 0, position)

    aligned = [align(x, at) for x, at in zip(operands, batch_axes, strict=True)]
    results = _along_time.bind(*aligned, axis=axis + (position <= axis), **parameters)
    return results, [position] * len(results)


def _lower(context: Any, *operands: Any, local: Local, dtypes: Sequence[Any], axis: int) -> Any:
    platform, *others = context.platforms or context.module_context.platforms
    site = Site(axis, "any" if others else platform)
    devices = context.module_context.axis_context

    def run(*operands: Array) -> list[Array]:
        if isinstance(devices, mlir.ShardingContext) and devices.num_devices > 1:
            return _partitioned(local, operands, site, len(dtypes))
        return local(operands, site)

    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _partitioned(local: Local, operands: Sequence[Array], site: Site, results: int) -> list[Array]:
    """Have XLA's partitioner hand `local` the shards as they are, whatever the sharding turns out to be."""
    from jax.experimental.custom_partitioning import custom_partitioning

    shape = full_shape(operands)

    def partition(mesh: Any, _: Any, result_types: Any) -> tuple[Any, ...]:
        wanted = (*result_types[0].sharding.spec, *[None] * len(shape))
        splits = [_if_even(names, size, mesh) for names, size in zip(wanted, shape, strict=False)]

        def sharding(sizes: tuple[int, ...]) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*(splits[d] if n > 1 else None for d, n in enumerate(sizes))))

        shard_site = site._replace(time_shards=splits[site.axis])
        inputs = tuple(sharding(x.shape) for x in operands)
        return mesh, lambda *shards: local(shards, shard_site), [sharding(shape)] * results, inputs

    def factors(sizes: tuple[int, ...], name: str) -> str:
        return " ".join(f"d{d}" if n == shape[d] else f"{name}_{d}" for d, n in enumerate(sizes))

    inputs = ", ".join(factors(x.shape, f"x{i}") for i, x in enumerate(operands))
    outputs = ", ".join([factors(shape, "y")] * results)
    function = custom_partitioning(lambda *operands: local(operands, site))
    function.def_partition(partition, sharding_rule=f"{inputs} -> {outputs}")
    return function(*operands)


def _if_even(names: str | tuple[str, ...] | None, size: int, mesh: Any) -> str | tuple[str, ...] | None:
    shards = math.prod(mesh.shape[name] for name in jax.tree.leaves(names))
    return names if shards > 1 and size % shards == 0 else None


_along_time = Primitive("along_time")
_along_time.multiple_results = True
_along_time.def_abstract_eval(_result_types)
_along_time.def_impl(_run_eagerly)
batching.primitive_batchers[_along_time] = _add_batch_axis
mlir.register_lowering(_along_time, _lower)
