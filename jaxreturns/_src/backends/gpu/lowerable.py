"""Differentiating leaves things in a rule that Mosaic GPU cannot lower. This takes them out."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import ad, partial_eval


def call(function: Callable[[], Any]) -> Any:
    """`function()`, without dead code such as the tangents of flags, and in plainer operations."""
    traced, types = jax.make_jaxpr(function, return_shape=True)()
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    results = eval_jaxpr(_in_plain_operations(needed), traced.consts)
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _in_plain_operations(jaxpr: Jaxpr) -> Jaxpr:
    def rewritten(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive is ad.add_jaxvals_p:
            return equation.replace(primitive=lax.add_p)
        if equation.primitive is lax.integer_pow_p and equation.params["y"] < 0:  # jax 0.11 has no such powers.
            return _calling(lambda x: 1 / x ** -equation.params["y"], equation)
        if equation.primitive.name == "jit":
            called = _in_plain_operations(equation.params["jaxpr"])
            return equation.replace(params=equation.params | {"jaxpr": called})
        return equation

    return jaxpr.replace(eqns=[rewritten(equation) for equation in jaxpr.eqns])


def _calling(function: Callable[..., Any], equation: JaxprEqn) -> JaxprEqn:
    """An equation that calls `function` on the same variables."""
    [call] = jax.make_jaxpr(jax.jit(function))(*(x.aval for x in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
