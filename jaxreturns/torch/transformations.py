"""PyTorch's gradients and `vmap`, carried out by JAX. Each is a word added to an operator's arguments.

So the gradient of an operator is a call of the same operator, which can be compiled, mapped and differentiated again.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax

Flat = Callable[..., list[Any]]
"""From arrays to a list of arrays."""


def extended(transformations: str, name: str, *details: Any) -> str:
    return json.dumps([*json.loads(transformations), [name, *details]])


def applied(transformations: str, function: Flat) -> Flat:
    for name, *details in json.loads(transformations):
        function = {"vjp": _vjp, "jvp": _jvp, "vmap": _vmap}[name](function, *details)
    return function


def _vjp(function: Flat, inputs: list[int], outputs: list[int]) -> Flat:
    """From the arrays, and then cotangents of these `outputs`, to those of these `inputs`."""

    def pull_back(*arrays: Any) -> list[Any]:
        primals, cotangents = arrays[: -len(outputs)], arrays[-len(outputs) :]
        results, back = jax.vjp(_partly(function, primals, inputs, outputs), *[primals[i] for i in inputs])
        return list(back([_like(x, result) for x, result in zip(cotangents, results, strict=True)]))

    return pull_back


def _jvp(function: Flat, inputs: list[int], outputs: list[int]) -> Flat:
    """From the arrays, and then tangents of these `inputs`, to those of these `outputs`."""

    def push_forward(*arrays: Any) -> list[Any]:
        primals, tangents = arrays[: -len(inputs)], arrays[-len(inputs) :]
        point = [primals[i] for i in inputs]
        return jax.jvp(_partly(function, primals, inputs, outputs), point, list(map(_like, tangents, point)))[1]

    return push_forward


def _vmap(function: Flat, axes: list[int | None]) -> Flat:
    return jax.vmap(function, tuple(axes))


def _partly(function: Flat, primals: Sequence[Any], inputs: list[int], outputs: list[int]) -> Flat:
    def part(*varied: Any) -> list[Any]:
        changes = dict(zip(inputs, varied, strict=True))
        results = function(*[changes.get(place, x) for place, x in enumerate(primals)])
        return [results[place] for place in outputs]

    return part


def _like(x: Any, model: Any) -> Any:
    return x if x.dtype == model.dtype else x.astype(model.dtype)
