"""A call on arrays in the host's memory, straight to the CPU's kernel.

On small inputs this file is most of the time, on a new shape as on a known one, so it is lean. It words no
refusal of its own: what it cannot take, it leaves to `staged_call`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray, Tracer

from jaxreturns._src import host
from jaxreturns._src.axes import Shape, batch_shape
from jaxreturns._src.backends import cpu
from jaxreturns._src.call import kinds
from jaxreturns._src.call.arrays import Refusal
from jaxreturns._src.call.description import Definition, Given, rebuilt, routine_for, without_steps
from jaxreturns._src.call.kinds import SETTINGS
from jaxreturns._src.call.shapes import find_time_axis
from jaxreturns._src.graph import Structure

Form = tuple[Any, ...]
"""For each argument: its name, with its structure if it has parts, or with its type and value if it is a setting."""
Memory = tuple[np.dtype, Shape, Shape, bool] | None
"""An array's dtype, shape and strides, and whether JAX has it as weakly typed. `None` stands for a Python number."""

_PLAIN_SETTINGS = frozenset({type(None), bool, int, str})
_NUMBER = (None, (), (), False)
_LEAF = jax.tree.structure(0)
_FLOAT64 = np.dtype(np.float64)


def run(definition: Definition, arguments: Mapping[str, Any]) -> Any:
    """The results, or `None` if this is no call for the host, or is wrong."""
    form, operands, on_devices = [], [], []
    for name, value in arguments.items():
        kind = type(value)
        if name in SETTINGS:
            if kind not in _PLAIN_SETTINGS and not isinstance(value, np.generic | str | int):
                return None  # It may have no hash.
            form.append((name, kind, value))
        elif value is None:
            continue
        elif kind is float or (kind is np.ndarray and value.ndim):
            form.append(name)
            operands.append(value)
        elif isinstance(value, jax.Array):
            form.append(name)
            operands.append(value)
            on_devices.append(value)
        else:
            parts, structure = jax.tree.flatten(kinds.convert(name, definition.contract.kinds[name], value))
            form.append((name, structure))
            operands += parts
            on_devices += parts

    guest, place = host.guest.get(), None
    if guest is None:
        place = host.place_for(on_devices)
        if place is None:
            return None
    elif any(isinstance(x, Tracer) for x in on_devices):
        return None

    memory = []
    for position, x in enumerate(operands):
        if type(x) is float:
            memory.append(None)
        elif type(x) is np.ndarray:
            memory.append((x.dtype, x.shape, x.strides, False))
        else:
            array = operands[position] = np.asarray(x)
            memory.append((array.dtype, array.shape, array.strides, getattr(x, "weak_type", False)))

    try:
        prepared = _prepare(definition, tuple(form), tuple(memory), host.float64_allowed(), guest is not None)
    except Refusal:
        return None
    if prepared is None:
        return None
    launch, result_types, ranges, structure = prepared
    for position, in_range in ranges:
        if not in_range(operands[position]):
            return None

    host.release_results()
    results, alarm = launch(operands)
    if alarm:
        # The kernel tests values as it reads them. Only now are passes spent on finding the one at fault.
        definition.contract.require_ranges(definition.contract.convert(arguments))
    return structure.unflatten(results if place is None else map(place.as_jax, results, result_types))


class _Call(NamedTuple):
    """What is the same for every shape."""

    inputs: tuple[Given, ...]
    kernel: Any
    """A `direct.Caller`, whose module is imported on first use."""
    time_axis: int | None
    extents: tuple[tuple[str, str], ...]
    """The name and the extent of the argument that each operand is part of."""
    owner: int
    """The place of the operand that sets the shape."""
    ranges: tuple[tuple[int, Callable[[float], bool]], ...]
    """For each plain number that has a range, its place among the operands and the test."""
    structure: Structure


@functools.lru_cache(maxsize=256)
def _prepare(
    definition: Definition, form: Form, memory: tuple[Memory, ...], float64_allowed: bool, for_guest: bool
) -> tuple[Callable[..., Any], list[ShapedArray], Any, Structure] | None:
    """The launch for these shapes, the types of its results, and the call's `ranges` and `structure`."""
    call = _describe(
        definition, form, tuple([x and (x[0], not x[1], x[3]) for x in memory]), float64_allowed, for_guest
    )
    if call is None:
        return None
    contract, owner = definition.contract, memory[call.owner]
    shape = owner[1] if owner else ()
    axis = find_time_axis(contract.owner, shape, call.time_axis)
    batch, constant = batch_shape(shape, axis), (0,) * len(shape)

    strides = []
    for (name, extent), x in zip(call.extents, memory, strict=True):
        _, own_shape, own_strides, _ = x or _NUMBER
        if own_shape == shape and extent != "trajectory":
            strides.append(own_strides)
        elif not own_shape and extent != "exact":
            strides.append(constant)
        elif own_shape == batch and extent == "trajectory":
            strides.append((*own_strides[:axis], 0, *own_strides[axis:]))
        else:
            contract.require_shape(name, name, own_shape, shape, axis)
            strides.append(tuple([0 if n == 1 else step for n, step in zip(own_shape, own_strides, strict=True)]))

    launch = (
        functools.partial(_skip, call, shape, batch) if 0 in shape else call.kernel.prepare(shape, axis, strides).run
    )
    result_types, previous = [], None
    for slot in () if for_guest else call.kernel.results:
        like = (
            result_types[-1] if slot == previous else ShapedArray(batch if slot.per_trajectory else shape, slot.dtype)
        )
        result_types.append(like)
        previous = slot
    return launch, result_types, call.ranges, call.structure


def _skip(call: _Call, shape: Shape, batch: Shape, operands: list[Any]) -> tuple[list[np.ndarray], bool]:
    running = rebuilt(call.inputs, operands).get("running")
    return without_steps(call.kernel.results, shape, batch, running, np), False


@functools.cache
def _describe(
    definition: Definition,
    form: Form,
    types: tuple[tuple[np.dtype, bool, bool] | None, ...],
    float64_allowed: bool,
    for_guest: bool,
) -> _Call | None:
    """`types` has each array's dtype, whether it is a scalar and whether it is weakly typed."""
    contract, entries = definition.contract, [(entry, _LEAF) if isinstance(entry, str) else entry for entry in form]
    settings = contract.settings({name: rest[-1] for name, *rest in entries if name in SETTINGS})
    if settings.backend not in cpu.NAMES or any(x and x[0] not in cpu.READABLE for x in types):
        return None
    from jaxreturns._src.backends.cpu import direct

    inputs, names, ranges, wants_float64 = [], [], [], False
    for name, structure in (entry for entry in entries if entry[0] not in SETTINGS):
        kind, parts = contract.kinds[name], types[len(names) : len(names) + structure.num_leaves]
        is_number = structure == _LEAF and parts[0] is None
        if is_number and kind.in_range:
            ranges.append((len(names), kind.in_range))
        dtypes = tuple(x[0] if x else _FLOAT64 for x in parts)
        inputs.append(Given(name, structure, dtypes, all(x is None or x[1] for x in parts), is_checked=is_number))
        names += [name] * len(parts)
        wants_float64 |= kind.sets_precision and any(x and x[0] == _FLOAT64 and not x[2] for x in parts)
    contract.require_combination(rebuilt(inputs, types))

    dtype = _FLOAT64 if wants_float64 and float64_allowed else np.dtype(np.float32)
    routine = routine_for(definition, tuple(inputs), dtype, settings.reverse, settings.n, alarm=True)
    structure, alarm = routine.outline.structure.children()
    scalars = [cpu.Access.NUMBER if x is None else cpu.Access.SCALAR if x[1] else None for x in types]
    kernel = direct.Caller(routine, tuple(scalars), has_alarm=alarm.num_leaves > 0, long_integers=for_guest)
    extents, owner = tuple((name, contract.kinds[name].extent) for name in names), names.index(contract.owner)
    return _Call(tuple(inputs), kernel, settings.time_axis, extents, owner, tuple(ranges), structure)
