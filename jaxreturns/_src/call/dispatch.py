"""From a user's call to one compiled function. On small inputs this is most of the time, so it is lean."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreturns._src.call import arrays, inputs
from jaxreturns._src.call.arrays import Refusal
from jaxreturns._src.call.inputs import Inputs
from jaxreturns._src.convention import Steps
from jaxreturns._src.recurrence import Gain, keep_where
from jaxreturns._src.transforms.sharding import sharded_like
from jaxreturns._src.transforms.sweep import ArraySweep
from jaxreturns.types import Backend

Rule = Callable[..., Any]
"""An estimator's maths: `Steps` in, per-step results out."""

_STATIC = frozenset({"time_axis", "backend", "stop_gradient", "reverse", "n"})


def estimate(function: Callable[..., Any], rule: Rule, arguments: dict[str, Any]) -> Any:
    """Run `rule` on the arguments that `function` was called with."""
    try:
        operands, settings, on_host = {}, [], False
        for name, value in arguments.items():
            if name in _STATIC:
                settings.append(value)
            elif isinstance(value, jax.Array):
                operands[name] = value
            elif type(value) in (float, int):
                operands[name] = _number(name, value, arrays.x64_enabled())
            elif value is not None:
                operands[name] = _operand(name, inputs.convert(name, value, arguments["mask"]))
                on_host = True
        try:
            compiled = _compiled(function, rule, *settings)
        except TypeError:  # A traced setting has no hash. Without the cache it gets its own refusal.
            compiled = _compiled.__wrapped__(function, rule, *settings)
        return arrays.settled(compiled(operands), operands) if on_host else compiled(operands)
    except Refusal as refusal:
        raise arrays.named_refusal(function, refusal) from None


@functools.lru_cache(maxsize=256)
def _number(name: str, value: float, x64: bool) -> Any:
    """A number as an operand. It is kept on the device, as sending it takes longer than a small call."""
    del x64  # It is part of the key, as it decides the dtype.
    operand = _operand(name, inputs.convert(name, value, None))
    with jax.ensure_compile_time_eval():
        placed = jax.device_put(operand)
    # Under a mesh it would be tied to that mesh's devices.
    return operand if jax.tree.leaves(placed)[0].committed else placed


def _operand(name: str, value: Any) -> Any:
    """Take a discount's distance from 1 while the host still has it in float64."""
    if name not in inputs.DISCOUNTS:
        return value
    if isinstance(value, float):
        return Gain(np.float64(value), np.float64(1 - value))  # pyright: ignore[reportArgumentType]
    if isinstance(value, np.ndarray) and value.dtype == np.float64 and not arrays.x64_enabled():
        return Gain(value, 1 - value)  # pyright: ignore[reportArgumentType]
    return value


@functools.lru_cache(maxsize=None, typed=True)
def _compiled(function: Callable[..., Any], rule: Rule, *values: Any) -> Callable[[Inputs], Any]:
    names = [name for name in function.__code__.co_varnames if name in _STATIC]
    settings = dict(zip(names, values, strict=True))
    arrays.require_choice("backend", settings["backend"], get_args(Backend))
    window = {"n": inputs.window_length(settings["n"])} if "n" in settings else {}

    def run(operands: Inputs) -> Any:
        operands, shape, axis = inputs.check(function, operands, settings["time_axis"])
        operands = jax.tree.map(jnp.asarray, operands)
        if settings.get("stop_gradient"):
            operands = lax.stop_gradient(operands)
        sweep = ArraySweep(shape, axis, settings["backend"], settings.get("reverse", True))

        def masked_rule(operands: Inputs, sweep: Any) -> Any:
            steps = Steps(operands, sweep)
            return jax.tree.map(lambda x: keep_where(steps.mask, x), rule(steps, **window))

        # A window is no recurrence, so there is nothing to fuse it into.
        evaluate = (
            (lambda operands: masked_rule(operands, sweep)) if window else functools.partial(sweep.run, masked_rule)
        )
        return sharded_like(operands[inputs.owner(operands)], evaluate)(operands)

    run.__name__ = function.__name__
    return jax.jit(run)
