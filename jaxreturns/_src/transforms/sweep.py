"""Running an estimator's rule on a back end, with gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns._src import backends, recurrence
from jaxreturns._src.backends import Site
from jaxreturns._src.recurrence import Span, Sweep, full_shape, next_row, starting_from, zero_where
from jaxreturns._src.transforms.sharding import value_after_shard
from jaxreturns._src.transforms.staging import along_time
from jaxreturns.types import Backend

Operands = TypeVar("Operands")


@dataclasses.dataclass(frozen=True)
class ArraySweep:
    """A `Sweep` over whole arrays, differentiable to any order in both modes."""

    shape: tuple[int, ...]
    axis: int
    backend: Backend
    reverse: bool = True

    def run(self, rule: Callable[[Operands, Sweep], Any], operands: Operands) -> Any:
        """Apply a rule. XLA fuses what it can around each solve; the kernel takes the rule in whole."""
        if self.backend != "kernel" or 0 in self.shape:
            return rule(operands, self)

        def fused(operands: Operands, site: Site) -> Any:
            if site.time_shards is None:
                return backends.kernel(site).run(rule, operands, site.axis, self.reverse)
            return rule(operands, _ShardSweep(full_shape(operands), site, self.backend, self.reverse))

        return self.on_each_shard(fused, lambda operands: rule(operands, self), operands)

    def on_each_shard(
        self, local: Callable[[Operands, Site], Any], plain: Callable[[Operands], Any], operands: Operands
    ) -> Any:
        """Run `local` on each shard. `plain` gives the same results, and is what gets differentiated."""

        @jax.custom_jvp
        def call(operands: Operands) -> Any:
            return along_time(local, operands, jax.eval_shape(plain, operands), self.axis)

        call.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
        return plain(operands) if 0 in self.shape else call(operands)

    def solve(self, span: Span, initial: Array | None = None) -> tuple[Array, Array]:
        span = span._replace(offset=jnp.broadcast_to(span.offset, self.shape))
        offset, gain, cut = starting_from(span, initial, self.axis, self.reverse)

        # The recurrence is a bidiagonal system, and its transpose is the recurrence run the other way.
        def left_side(y: Array) -> Array:
            following = zero_where(cut, self.shift(y))
            return y - (following if gain is None else zero_where(cut, gain.factor) * following)

        def forwards(_: Any, offset: Array) -> Array:
            return self._solve(Span(offset, gain, cut), self.reverse)

        def backwards(_: Any, offset: Array) -> Array:
            by = -1 if self.reverse else 1
            links = jax.tree.map(lambda x: recurrence.shift(x, by, self.axis), (gain, cut))
            return self._solve(Span(offset, *links), not self.reverse)

        if jnp.issubdtype(offset.dtype, jnp.floating):
            y = lax.custom_linear_solve(left_side, offset, forwards, backwards)
        else:
            y = forwards(None, offset)
        return y, self.shift(y, initial)

    def shift(self, x: Array, initial: Array | None = None) -> Array:
        return next_row(jnp.broadcast_to(x, self.shape), initial, self.axis, self.reverse)

    def last_row(self) -> Array:
        return recurrence.last_row(self.shape, self.axis, self.reverse)

    def _solve(self, span: Span, reverse: bool) -> Array:
        if span.offset.size == 0:
            return span.offset

        def local(span: Span, site: Site) -> Array:
            return _ShardSweep(full_shape(span), site, self.backend, reverse).solve(span)[0]

        return along_time(local, span, span.offset, self.axis)


@dataclasses.dataclass(frozen=True)
class _ShardSweep:
    """A `Sweep` over the rows on one device."""

    shape: tuple[int, ...]
    site: Site
    backend: Backend
    reverse: bool

    def solve(self, span: Span, initial: Array | None = None) -> tuple[Array, Array]:
        axis = self.site.axis
        span = span._replace(offset=jnp.broadcast_to(span.offset, self.shape))
        if self.site.time_shards is not None:
            initial = value_after_shard(span, initial, self.site, self.reverse)
        y = backends.solve(starting_from(span, initial, axis, self.reverse), self.site, self.reverse, self.backend)
        return y, next_row(y, initial, axis, self.reverse)

    def shift(self, x: Array, initial: Array | None = None) -> Array:
        return self.solve(Span(x, cut=jnp.ones((), bool)), initial)[1]

    def last_row(self) -> Array:
        return self.shift(jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32)) > 0
