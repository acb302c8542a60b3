"""Calling a function on CPU tensors as the NumPy arrays that they already are. Nothing is copied or compiled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch  # pyright: ignore[reportMissingImports]
from torch import Tensor  # pyright: ignore[reportMissingImports]
from torch.autograd import forward_ad  # pyright: ignore[reportMissingImports]

from jaxreturns._src import host
from jaxreturns.torch.deferral import Deferred

_NARROW, _WIDE = host.Guest(float64=False), host.Guest(float64=True)
_PLAIN = frozenset({float, int, bool, str, type(None)})
_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})


class _NotForTheHost(Exception):
    """A tensor is on another device, is of a special kind such as nested, or is being differentiated."""


def as_numpy(tensor: Tensor) -> np.ndarray:
    """A CPU tensor's own memory, unless it is only marked as negated."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy(force=True) if tensor.requires_grad or tensor.is_neg() else tensor.numpy()


def _is_differentiated(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], stopped: bool) -> Any:
    """`function`'s results as tensors, or `None` if this is no call for the host. `stopped` is for gradients."""
    seen: set[torch.dtype] = set()
    try:
        arrays = [_unwrap(x, stopped, seen) for x in args]
        keywords = {name: x if type(x) in _PLAIN else _unwrap(x, stopped, seen) for name, x in kwargs.items()}
    except _NotForTheHost:
        return None

    wide = torch.float64 in seen
    token = host.guest.set(_WIDE if wide else _NARROW)
    try:
        if not wide:
            return _wrap(function(*arrays, **keywords), torch.float32)
        with jax.enable_x64(True):
            return _wrap(function(*arrays, **keywords), torch.float64)
    finally:
        host.guest.reset(token)


def _unwrap(value: Any, stopped: bool, seen: set[torch.dtype]) -> Any:
    """`value`, with arrays for its tensors, whose dtypes are added to `seen`."""
    if isinstance(value, Tensor):
        if type(value) not in _PLAIN_TENSORS or not value.is_cpu or value.is_nested:
            raise _NotForTheHost
        if not stopped and _is_differentiated(value):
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
