"""Differentiating leaves things in a rule that Mosaic GPU cannot lower. This takes them out."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters import ad, partial_eval


def call(function: Callable[[], Any]) -> Any:
    """`function()`, without dead code such as the tangents of flags, and with plain sums of tangents."""
    traced, types = jax.make_jaxpr(function, return_shape=True)()
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    results = jax.core.eval_jaxpr(_with_plain_sums(needed), traced.consts)
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _with_plain_sums(jaxpr: Jaxpr) -> Jaxpr:
    def rewritten(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive is ad.add_jaxvals_p:
            return equation.replace(primitive=lax.add_p)
        if equation.primitive.name == "jit":
            called = equation.params["jaxpr"]
            called = ClosedJaxpr(_with_plain_sums(called.jaxpr), called.consts)
            return equation.replace(params=equation.params | {"jaxpr": called})
        return equation

    return jaxpr.replace(eqns=[rewritten(equation) for equation in jaxpr.eqns])
