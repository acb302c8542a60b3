"""Calling a JAX function on tensors, over DLPack."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from jaxreturns._src import host
from jaxreturns._src.extras import install_command
from jaxreturns.torch.deferral import Deferred
from jaxreturns.torch.host_tensors import as_numpy, is_differentiated, on_the_host


def for_tensors(function: Callable[..., Any], differentiable: bool = True) -> Callable[..., Any]:
    return on_the_host(function, through_jax(function, differentiable), differentiable)


def through_jax(function: Callable[..., Any], differentiable: bool = True) -> Callable[..., Any]:
    stop_gradient = inspect.signature(function).parameters.get("stop_gradient")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_plain_list)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        tensors = [leaves[place] for place in places]

        def run(*arrays: Any) -> Any:
            given = dict(zip(places, arrays, strict=True))
            args, kwargs = structure.unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)])
            return function(*args, **{name: _resolve(value) for name, value in kwargs.items()})

        guest = _Guest(function.__name__, tensors)
        stopped = not differentiable or (stop_gradient is not None and kwargs.get("stop_gradient", True))
        if stopped or not any(map(is_differentiated, tensors)):
            with guest.running():
                return jax.tree.map(guest.to_tensor, run(*map(guest.to_array, tensors)))
        structures: list[Any] = []
        results = _Differentiable.apply(run, guest, structures, *tensors)
        return structures[0].unflatten(results)

    return call


class _Guest:
    """JAX on the tensors' device, in their precision."""

    def __init__(self, name: str, tensors: list[Any]) -> None:
        # As in PyTorch, a single number on the CPU goes with any device.
        devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu} or {torch.device("cpu")}
        if len(devices) > 1:
            raise ValueError(f"{name}: the tensors are on {sorted(map(str, devices))}. Move them to one device.")
        (self.device,) = devices
        self.jax_device = _jax_device(name, self.device)
        self.float64 = any(tensor.dtype == torch.float64 for tensor in tensors)
        self.wide = self.float64 or any(tensor.dtype == torch.int64 and not tensor.is_cpu for tensor in tensors)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # Each side of DLPack is given the other's current stream, which orders the work.
        current = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        token = host.guest.set(host.Guest(self.float64) if self.device.type == "cpu" else None)
        try:
            with current, jax.enable_x64(self.wide), jax.default_device(self.jax_device):
                yield
        finally:
            host.guest.reset(token)

    def to_array(self, tensor: Any) -> Any:
        if tensor.is_cpu:
            return as_numpy(tensor)  # As a host array it gets the host's checks, and crosses faster.
        return jax.dlpack.from_dlpack(tensor.detach().resolve_neg().contiguous())

    def to_tensor(self, array: Any) -> Any:
        if isinstance(array, jax.Array):
            tensor = torch.from_dlpack(array)
            return tensor.long() if tensor.dtype == torch.int32 else tensor  # PyTorch indexes with int64.
        if isinstance(array, np.ndarray | np.generic | float):
            tensor = torch.as_tensor(np.asarray(array), device=self.device)
            return tensor.to(torch.float64 if self.float64 else torch.float32) if tensor.is_floating_point() else tensor
        return array


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[..., Any], guest: _Guest, structures: list[Any], *tensors: Any) -> Any:
        def with_inputs(wanted: dict[int, Any]) -> Any:
            results, structure = jax.tree.flatten(run(*(wanted.get(place, x) for place, x in enumerate(arrays))))
            structures.append(structure)
            return results

        with guest.running():
            arrays = [guest.to_array(tensor) for tensor in tensors]
            wanted = {place: arrays[place] for place, tensor in enumerate(tensors) if tensor.requires_grad}
            results, context.pull_back = jax.vjp(with_inputs, wanted)
            # The gradient may be worked out from a result's memory, which the caller is free to change.
            results = tuple(guest.to_tensor(result).clone() for result in results)
        context.guest, context.floats = guest, [result.is_floating_point() for result in results]
        context.function, context.arrays = with_inputs, arrays
        # JAX may share their memory, so autograd must notice if they are changed in place.
        context.save_for_backward(*tensors)
        return results

    @staticmethod
    def jvp(context: Any, *incoming: Any) -> Any:
        guest = context.guest
        with guest.running():
            tangents = {
                place: guest.to_array(x)
                for place, x in enumerate(incoming[3:])
                if x is not None and x.is_floating_point()
            }
            _, changes = jax.jvp(context.function, ({place: context.arrays[place] for place in tangents},), (tangents,))
            pairs = zip(changes, context.floats, strict=True)
            return tuple(guest.to_tensor(x).clone() if is_float else None for x, is_float in pairs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *incoming: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        guest, tensors = context.guest, context.saved_tensors
        with guest.running():
            cotangents = [
                guest.to_array(x) if is_float else np.zeros(x.shape, jax.dtypes.float0)
                for x, is_float in zip(incoming, context.floats, strict=True)
            ]
            (gradients,) = context.pull_back(cotangents)
            found = {place: guest.to_tensor(x).to(tensors[place].device) for place, x in gradients.items()}
        return None, None, None, *map(found.get, range(len(tensors)))


@functools.cache
def _jax_device(name: str, device: Any) -> Any:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name}: the tensors are on {device}, which JAX cannot share. Write tensor.cpu().")
    try:
        return jax.local_devices(backend=device.type)[device.index or 0]
    except RuntimeError:
        raise RuntimeError(
            f"{name}: the tensors are on {device}, but this JAX has no CUDA support. "
            f'Run pip install "jax[cuda13]", or {install_command("cuda")}.'
        ) from None


def _resolve(value: Any) -> Any:
    return value.function(*value.args, **value.kwargs) if isinstance(value, Deferred) else value


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, torch.Tensor) for item in value[:1])
