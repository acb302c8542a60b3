"""A function as an operator in `torch.ops.jaxreturns`, with its shapes, gradients and `vmap` rule."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch  # pyright: ignore[reportMissingImports]
from torch import Tensor  # pyright: ignore[reportMissingImports]

from jaxreturns.torch import notation, transformations
from jaxreturns.torch.crossing import Crossing
from jaxreturns.torch.transformations import Flat

SCHEMA = "(Tensor[] tensors, Tensor[] constants, SymInt[] integers, str call, str transformations) -> Tensor[]"
"""The first four are a call as `notation` writes it."""

_library = torch.library.Library("jaxreturns", "DEF")


def register(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    name = function.__name__
    _library.define(name + SCHEMA)
    operator = getattr(torch.ops.jaxreturns, name).default

    def flat(constants: Sequence[np.ndarray], integers: Sequence[int], call: str, transformed: str) -> Flat:
        def plain(*arrays: Any) -> list[Any]:
            args, kwargs = notation.read(call, arrays, constants, integers)
            return jax.tree.leaves(function(*args, **kwargs))

        return transformations.applied(transformed, plain)

    def compute(tensors: list[Tensor], constants: list[Tensor], integers: list[int], *texts: str) -> list[Tensor]:
        crossing = Crossing(name, tensors)
        with crossing.running():
            arrays = flat([x.numpy(force=True) for x in constants], integers, *texts)(*map(crossing.to_array, tensors))
            return _unshared(list(map(crossing.to_tensor, arrays)), [*tensors, *constants])

    def describe(tensors: list[Tensor], constants: list[Tensor], integers: list[int], *texts: str) -> list[Tensor]:
        crossing = Crossing(name, tensors)
        sizes = _Sizes([*(size for x in (*tensors, *constants) for size in x.shape), *integers])
        operands = [jax.ShapeDtypeStruct(sizes.typical(x.shape), _jax_dtype(x.dtype)) for x in tensors]
        # Numbers are not known yet. This one is in every range, and a shape depends on none.
        stand_ins = [np.full(sizes.typical(x.shape), 0 if x.ndim else 0.5, _jax_dtype(x.dtype)) for x in constants]
        with jax.enable_x64(crossing.x64):
            results = jax.eval_shape(flat(stand_ins, sizes.typical(integers), *texts), *operands)
        return [
            torch.empty(sizes.symbolic(x.shape), dtype=crossing.result_dtype(x.dtype), device=crossing.device)
            for x in results
        ]

    def map_over(_: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
        results = operator(*arguments[:-1], transformations.extended(arguments[-1], "vmap", axes[0]))
        return results, [0] * len(results)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors, constants, integers, text, transformed = inputs
        ctx.call = _Call(operator, integers, text, transformed, len(tensors))
        ctx.save_for_backward(*tensors, *constants)

    def backward(ctx: Any, cotangents: list[Tensor | None]) -> tuple[Any, ...]:
        tensors, constants = ctx.needs_input_grad[:2]
        # PyTorch takes an empty list for a list of tensors.
        for_integers = None if ctx.call.integers else []
        return _derivative(ctx, "vjp", cotangents, tensors), [None] * len(constants), for_integers, None, None

    _library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, describe, lib=_library)
    torch.library.register_vmap(operator, map_over, lib=_library)
    torch.library.register_autograd(operator, backward, setup_context=remember, lib=_library)
    return operator


def apply(operator: Callable[..., list[Tensor]], parts: notation.Parts, text: str, transformed: str = "[]") -> Any:
    """The operator's results, under any of PyTorch's transformations."""
    if torch.compiler.is_compiling():
        return operator(*parts, text, transformed)
    # Autograd cannot keep a tensor that was made under `inference_mode`, but can keep its copy.
    data = [x.clone() if torch.is_grad_enabled() and x.is_inference() else x for x in parts.tensors + parts.constants]
    return _Differentiable.apply(_Call(operator, parts.integers, text, transformed, len(parts.tensors)), *data)


@dataclasses.dataclass
class _Call:
    """An operator and those of its arguments that are no tensors."""

    operator: Callable[..., list[Tensor]]
    integers: list[int]
    text: str
    transformed: str
    tensors: int
    """How many of the others are its `tensors`. The rest are its `constants`."""


class _Differentiable(torch.autograd.Function):
    """The operator for `torch.func` and forward mode, which an operator's own gradient does not serve."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *data: Tensor) -> tuple[Tensor, ...]:
        tensors, constants = list(data[: call.tensors]), list(data[call.tensors :])
        return tuple(call.operator(tensors, constants, call.integers, call.text, call.transformed))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, ctx.floats = inputs[0], [x.is_floating_point() for x in output]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_derivative(ctx, "vjp", cotangents, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(_derivative(ctx, "jvp", tangents[1 : 1 + ctx.call.tensors], ctx.floats))


def _derivative(ctx: Any, kind: str, given: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
    """From the tangents or cotangents that are `given` on one side of the call to those `wanted` on the other."""
    sources = {place: x for place, x in enumerate(given) if x is not None and x.is_floating_point()}
    targets = [place for place, is_wanted in enumerate(wanted) if is_wanted]
    if not sources or not targets:
        return [None] * len(wanted)
    call, saved = ctx.call, ctx.saved_tensors
    inputs, outputs = (list(sources), targets) if kind == "jvp" else (targets, list(sources))
    transformed = transformations.extended(call.transformed, kind, inputs, outputs)
    parts = notation.Parts([*saved[: call.tensors], *sources.values()], list(saved[call.tensors :]), call.integers)
    found = dict(zip(targets, apply(call.operator, parts, call.text, transformed), strict=True))
    return [found.get(place) for place in range(len(wanted))]


def _unshared(results: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """An operator's results may share memory neither with its inputs nor with each other."""
    taken = {x.data_ptr() for x in inputs}
    for place, result in enumerate(results):
        if result.data_ptr() in taken:
            results[place] = result.clone()
        taken.add(results[place].data_ptr())
    return results


def _jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


class _Sizes:
    """JAX works out shapes on the sizes that symbols have now. A result's sizes are then matched to the symbols."""

    def __init__(self, sizes: Sequence[int | torch.SymInt]) -> None:
        self.sizes = sizes
        self.unknown: dict[str, int] = {}

    def typical(self, sizes: Sequence[int | torch.SymInt]) -> tuple[int, ...]:
        return tuple(map(self._typical, sizes))

    def symbolic(self, shape: Sequence[int]) -> list[int | torch.SymInt]:
        return list(map(self._symbolic, shape))

    def _typical(self, size: int | torch.SymInt) -> int:
        if isinstance(size, int):
            return size
        if size.node.hint is not None:
            return int(size.node.hint)
        # It depends on data. Any size will do that is like no other, and that groups divide.
        return self.unknown.setdefault(str(size), math.lcm(*range(1, 11)) * (len(self.unknown) + 11))

    def _symbolic(self, size: int) -> int | torch.SymInt:
        first, *others = [x for x in self.sizes if self._typical(x) == size] or [size]
        # Each comparison leaves a guard, so that the graph is made anew when sizes that are equal now differ.
        assert all(bool(other == first) for other in others)
        return first
