"""Calling a function on CPU tensors as the NumPy arrays that they already are. Nothing is copied or compiled."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch  # pyright: ignore[reportMissingImports]
from torch import Tensor  # pyright: ignore[reportMissingImports]
from torch.autograd import forward_ad  # pyright: ignore[reportMissingImports]

from jaxreturns._src import host
from jaxreturns._src.backends import cpu
from jaxreturns.torch.deferral import Deferred

_NARROW, _WIDE = host.Guest(float64=False), host.Guest(float64=True)
_PLAIN = frozenset({float, int, bool, str, type(None)})


class _NotForTheHost(Exception):
    """A tensor is on another device, or is being differentiated."""


def as_numpy(tensor: Tensor) -> np.ndarray:
    """A CPU tensor's own memory, unless it is only marked as negated."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy(force=True) if tensor.requires_grad or tensor.is_neg() else tensor.numpy()


def is_differentiated(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def on_the_host(
    function: Callable[..., Any], otherwise: Callable[..., Any], differentiable: bool
) -> Callable[..., Any]:
    """`function` for tensors. Calls that need JAX, for a device, a gradient or a back end, go to `otherwise`."""
    stops_by_default = "stop_gradient" in inspect.signature(function).parameters

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend", "auto") not in cpu.NAMES:
            return otherwise(*args, **kwargs)
        seen: set[torch.dtype] = set()
        stopped = not differentiable or kwargs.get("stop_gradient", stops_by_default)
        try:
            arrays = [_unwrap(x, stopped, seen) for x in args]
            keywords = {name: x if type(x) in _PLAIN else _unwrap(x, stopped, seen) for name, x in kwargs.items()}
        except _NotForTheHost:
            return otherwise(*args, **kwargs)

        wide = torch.float64 in seen
        token = host.guest.set(_WIDE if wide else _NARROW)
        try:
            if not wide:
                return _wrap(function(*arrays, **keywords), torch.float32)
            with jax.enable_x64(True):
                return _wrap(function(*arrays, **keywords), torch.float64)
        finally:
            host.guest.reset(token)

    return call


def _unwrap(value: Any, stopped: bool, seen: set[torch.dtype]) -> Any:
    """`value`, with arrays for its tensors, whose dtypes are added to `seen`."""
    if isinstance(value, Tensor):
        if not value.is_cpu or (not stopped and is_differentiated(value)):
            raise _NotForTheHost
        seen.add(value.dtype)
        return as_numpy(value)
    if isinstance(value, Deferred):
        keywords = {name: _unwrap(x, stopped, seen) for name, x in value.kwargs.items()}
        return value.function(*_unwrap(value.args, stopped, seen), **keywords)
    if isinstance(value, tuple) or (isinstance(value, list) and value and isinstance(value[0], Tensor)):
        return jax.tree.map(lambda x: _unwrap(x, stopped, seen) if isinstance(x, Tensor) else x, value)
    return value


def _wrap(result: Any, floats: torch.dtype) -> Any:
    if isinstance(result, tuple):
        return type(result)(*[_wrap(x, floats) for x in result])
    if type(result) is np.ndarray and result.flags.writeable:
        tensor = torch.from_numpy(result)
    elif isinstance(result, jax.Array):
        tensor = torch.from_dlpack(result)
    elif isinstance(result, np.ndarray | np.generic | float):
        tensor = torch.from_numpy(np.array(result))
    else:
        return result
    dtype = tensor.dtype
    if dtype is floats or dtype is torch.int64 or dtype is torch.bool:
        return tensor
    return tensor.to(floats if dtype.is_floating_point else torch.int64)  # PyTorch indexes with int64.
