"""A JAX primitive for a computation along time, whose form is chosen when it is compiled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.core import Primitive  # jax.extend has it too, but takes longer to import than this package.
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.interpreters import batching, mlir

from jaxreturns._src.backends import Site
from jaxreturns._src.recurrence import full_shape
from jaxreturns._src.transforms.sharding import Local, partitioned

Operands = TypeVar("Operands")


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


def _result_types(*operands: Any, dtypes: Sequence[Any], **_: Any) -> list[Any]:
    # Inside shard_map, a result varies over every mesh axis that an operand varies over.
    varying = frozenset().union(*(x.manual_axis_type.varying for x in operands))
    widest = max(operands, key=lambda x: (x.ndim, x.size))
    result = widest.update(
        shape=full_shape(operands), weak_type=False, manual_axis_type=widest.manual_axis_type.update(varying=varying)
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
    # There are none to share among inside shard_map, or when exporting for an abstract mesh.
    devices = getattr(context.module_context.axis_context, "device_assignment", None) or ()
    site = Site(axis, "any" if others else platform, device=next(iter(devices), None))

    def run(*operands: Array) -> list[Array]:
        if len(devices) > 1:
            return partitioned(local, operands, site, devices, len(dtypes))
        return local(operands, site)

    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


_along_time = Primitive("along_time")
_along_time.multiple_results = True
_along_time.def_abstract_eval(_result_types)
_along_time.def_impl(_run_eagerly)
batching.primitive_batchers[_along_time] = _add_batch_axis
mlir.register_lowering(_along_time, _lower)
prim_requires_devices_during_lowering.add(_along_time)  # custom_partitioning does, inside it.
