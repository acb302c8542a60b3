"""Users' data as arrays, and the refusals that every function shares.

Values are checked only on the host. On a device a check would stall it, so bad values give NaN there.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Refusal(ValueError):
    """Input that cannot give a right answer. The message names the cause and the cure."""


def names_refusals(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Start each refusal with the name of the function that the user called."""

    @functools.wraps(function)
    def named(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except Refusal as refusal:
            raise named_refusal(function, refusal) from None

    return named


def named_refusal(function: Callable[..., Any], refusal: Refusal) -> ValueError:
    return ValueError(f"{function.__name__}: {refusal}")


def require_arguments(function: Callable[..., Any], given: Any) -> None:
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is parameter.empty and name not in given:
            raise Refusal(f"{name} is required, but got None. Write {function.__name__}(..., {name}=...).")


def as_array(name: str, value: Any) -> Any:
    """A JAX array as it is, a number as a `float`, and anything else as a real NumPy array."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, np.ma.MaskedArray):
        raise Refusal(f"{name} is a NumPy masked array, whose mask would be lost. Write {name}.data and mask=.")
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError:
        raise Refusal(f"{name} has rows of different lengths. Pad them, and write mask=.") from None
    require_real(name, array)
    if array.ndim == 0:
        return float(array)
    if array.dtype.kind in "iu" and array.itemsize == 8 and not x64_enabled():
        return array.astype(np.float64)  # JAX would wrap large values around.
    return array if array.dtype.isnative and array.itemsize <= 8 else array.astype(np.float64)


def as_flags(name: str, value: Any, kept: Any = None) -> Any:
    """Host flags as booleans, after checking that they are 0 or 1."""
    flags = as_array(name, value)
    if isinstance(flags, jax.Array) or getattr(flags, "dtype", None) == np.bool_:
        return flags
    cure = "must be true or false, 1 or 0. A probability of continuing goes in gamma"
    judged = require_values(name, flags, (flags == 0) | (flags == 1), cure, kept)
    return np.asarray(flags != 0) if judged else flags


def require_real(name: str, array: Any) -> None:
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    if array.dtype.kind not in "fiub" and (
        array.dtype.kind == "m" or not any(jnp.issubdtype(array.dtype, kind) for kind in kinds)
    ):
        raise Refusal(f"{name} must hold real numbers or booleans, but has dtype {array.dtype}. Convert it first.")


def require_values(name: str, values: Any, good: Any, rule: str, kept: Any = None) -> bool:
    """Refuse host values that are not `good` on a kept row. False if the mask is traced and may excuse them."""
    if good is True or np.all(good):
        return True
    bad = ~np.asarray(good)
    if bad.ndim and kept is not None:
        if isinstance(kept, Tracer) or not fits(bad.shape, np.shape(kept), either_way=True):
            return False
        bad = bad & (np.asarray(kept) != 0)
    if not bad.any():
        return True
    index = np.unravel_index(np.argmax(bad), bad.shape)
    place = f"[{', '.join(map(str, index))}]" if index else ""
    raise Refusal(f"{name}{place} is {np.broadcast_to(values, bad.shape)[index]:.9g}, but {name} {rule}.")


def fits(shape: tuple[int, ...], full: tuple[int, ...], either_way: bool = False) -> bool:
    """Whether `shape` is a scalar's, or `full` with some axes of size 1."""
    if not shape or (either_way and not full):
        return True
    sizes = zip(shape, full, strict=False)
    return len(shape) == len(full) and all(n in (1, m) or (either_way and m == 1) for n, m in sizes)


def require_fit(name: str, value: Any, owner: str, full: tuple[int, ...]) -> None:
    shape = np.shape(value)
    if fits(shape, full):
        return
    cure = "Give a number, or the same rank with each axis matching or of size 1"
    if len(shape) < len(full):
        cure += f": add the missing axes yourself, as in {name}[:, None] or {name}[None, :]"
    raise Refusal(f"{name} has shape {shape} but {owner} has {full}. {cure}.")


def require_shape(name: str, value: Any, owner: str, full: tuple[int, ...]) -> None:
    shape = np.shape(value)
    if shape != full:
        cure = f"{name}[..., 0]" if shape == (*full, 1) else f"{name} with exactly that shape"
        raise Refusal(f"{name} has shape {shape} but {owner} has {full}. Pass {cure}.")


def per_trajectory(name: str, value: Any, full: tuple[int, ...], axis: int) -> Any:
    """A number, or an array of the batch shape, which is given a time axis of size 1."""
    shape, batch = np.shape(value), full[:axis] + full[axis + 1 :]
    if not shape:
        return value
    if shape != batch:
        raise Refusal(f"{name} has shape {shape}. Pass a number, or one a trajectory: shape {batch}.")
    return value.reshape(*batch[:axis], 1, *batch[axis:])


def find_time_axis(name: str, shape: tuple[int, ...], time_axis: Any) -> int:
    if not shape:
        raise Refusal(f"{name} is a single number, but needs a time axis. Write [{name}] for one step.")
    if time_axis is None:
        if len(shape) == 1:
            return 0
        raise Refusal(
            f"{name} has shape {shape}, so time_axis is required. "
            "Write time_axis=0 for [time, batch], or time_axis=-1 for [batch, time]."
        )
    axis = static_integer("time_axis", time_axis)
    if not -len(shape) <= axis < len(shape):
        raise Refusal(f"time_axis is {axis} but {name} has shape {shape}. Write 0 to {len(shape) - 1}, or -1.")
    return axis % len(shape)


def static_integer(name: str, value: Any) -> int:
    if isinstance(value, Tracer):
        raise Refusal(f"{name} is traced but must be static. Write jax.jit(..., static_argnames={name!r}).")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise Refusal(f"{name} is {value!r} but must be an integer. Write {name}=int(...).")
    return operator.index(value)


def optional_integer(name: str, value: Any) -> int | None:
    return value if value is None or type(value) is int else static_integer(name, value)


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise Refusal(f"{name} is {value!r}. Write one of {', '.join(map(repr, choices))}.")


def working_dtype(arrays: Any) -> Any:
    """float32, or float64 where an input is. Python numbers follow the arrays."""
    wide = any(x.dtype == jnp.float64 and not jax.typeof(x).weak_type for x in jax.tree.leaves(arrays))
    return jnp.float64 if wide else jnp.float32


def settled(results: Result, *operands: Any) -> Result:
    """Wait for `results` if they are made from NumPy arrays, which JAX reads late and the caller may refill."""
    if any(type(x) is np.ndarray for x in jax.tree.leaves(operands)):
        for result in jax.tree.leaves(results):
            if not isinstance(result, Tracer):
                result.block_until_ready()
    return results


def x64_enabled() -> bool:
    return jax.enable_x64.value


def is_set(flags: Array | None) -> Array | None:
    return flags if flags is None or flags.dtype == jnp.bool_ else flags != 0


def library_of(*values: Any) -> Any:
    """`jax.numpy` if any value is on a device or traced. Otherwise NumPy, which keeps float64."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np
