"""A rule as the textbook runs it: one row after another, in `lax.scan`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxreturns._src.axes import batch_shape, full_shape
from jaxreturns._src.backends.site import Site
from jaxreturns._src.recurrence import Span, Sweep
from jaxreturns._src.routine import Rehearsal, Routine


class RowSweep(Sweep):
    """One row. Each call of `solve` takes the value that the same call left on the next row, and leaves its own."""

    def __init__(self, number: Array, length: int, batch: tuple[int, ...], reverse: bool, taken: list[Array]) -> None:
        self.number, self.length, self.batch, self.reverse = number, length, batch, reverse
        self.taken = iter(taken)
        self.left: list[Array] = []

    def solve(self, span: Span, initial: Array | None = None) -> tuple[Array, Array]:
        following = next(self.taken)
        self.left.append(span.step(following))
        return self.left[-1], following

    def row_number(self) -> Array:
        return self.number

    def spread(self, x: Array) -> Array:
        return jnp.broadcast_to(x, self.batch)


def run(routine: Routine, operands: Sequence[Array], site: Site) -> list[Array]:
    shape = full_shape(operands)
    length, batch = shape[site.axis], batch_shape(shape, site.axis)
    time_first = [jnp.moveaxis(x, site.axis, 0) if x.ndim else x[None] for x in operands]
    first_row = [x[0] for x in time_first]
    changing = [None if x.shape[0] == 1 else x for x in time_first]

    def step(carries: list[Array], row: tuple[Array, list[Array | None]]) -> tuple[list[Array], list[Array]]:
        number, changes = row
        sweep = RowSweep(number, length, batch, routine.reverse, carries)
        operands = [constant if x is None else x for x, constant in zip(changes, first_row, strict=True)]
        results = routine.apply(operands, sweep)
        return sweep.left, [sweep.spread(x) for x in results]

    # A dry run shows which carries the rule has, and what they start from.
    rehearsal = Rehearsal(routine.reverse, batch)
    routine.values(first_row, rehearsal)
    carries = [jnp.full(batch, 0 if start is None else start, span.offset.dtype) for span, start in rehearsal.calls]

    _, results = lax.scan(step, carries, (lax.iota(jnp.int32, length), changing), reverse=routine.reverse)
    return routine.finish([jnp.moveaxis(x, 0, site.axis) for x in results], shape, site.axis)
