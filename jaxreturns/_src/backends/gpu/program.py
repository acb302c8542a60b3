"""One program's threads: where their rows lie in memory, and how they talk to each other."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreturns._src.backends.gpu.machine import Machine, Ref
from jaxreturns._src.backends.gpu.plan import THREADS, WARP, Plan


class Program:
    """A row's *turn* is the number of rows solved before it, so only this class knows the direction.

    Threads beyond an edge read the nearest row and write nothing. Their turns come last, so no
    real row depends on them.
    """

    def __init__(self, machine: Machine, plan: Plan, number: Array, shared: Ref) -> None:
        self.machine, self.plan, self.shared = machine, plan, shared
        self.threads = machine.threads()
        self.segment_stride, column_stride = (1, plan.segments) if plan.time_is_last else (plan.width, 1)
        self.segment = _digit(self.threads, self.segment_stride, plan.segments)
        self.chunk = _digit(number, plan.groups, plan.chunks)
        self.trajectory = _digit(number, 1, plan.groups) * plan.width + _digit(self.threads, column_stride, plan.width)

    def split(self, tile: Any) -> list[Any]:
        """A pytree of tiles as each thread's rows, in turn."""

        def row(i: int) -> Any:
            return jax.tree.map(lambda x: lax.slice(x, [i * THREADS], [(i + 1) * THREADS]) if x.ndim else x, tile)

        return self._directed([row(i) for i in range(self.plan.rows)])

    def join(self, rows: list[Array]) -> Array:
        """The inverse of `split`."""
        return lax.concatenate([self.machine.spread(row) for row in self._directed(rows)], 0)

    def turns(self, tile: Array | int) -> Array:
        """The turn of each row in a tile, counting tiles from the start of the whole sweep."""
        first = tile * self.plan.height + self.segment * self.plan.rows
        return self.join([first + row for row in range(self.plan.rows)])

    def load(self, ref: Ref, shape: tuple[int, ...], turns: Array, run: int = 1) -> Array:
        """An array of this shape at these turns."""
        if not shape:
            return self.machine.scalar(ref)
        run = run if shape[self.plan.axis] > 1 else 1
        return self.machine.load(ref, self._places(shape, turns, run), run)

    def store(self, ref: Ref, shape: tuple[int, ...], turns: Array, x: Array, run: int = 1) -> None:
        wanted = (turns < shape[self.plan.axis]) & _repeat(self.trajectory < self.plan.trajectories, turns)
        self.machine.store(ref, self._places(shape, turns, run), self.machine.spread(x, turns.size), wanted, run)

    def exchange(self, values: Any, segments: int) -> Any:
        """A pytree of rows, as the thread with segment number `segment ^ segments` has it."""
        distance = segments * self.segment_stride
        leaves, structure = jax.tree.flatten(values)
        words = [self.machine.spread(_to_word(x)) for x in leaves if x.ndim]
        if distance < WARP:
            theirs = [self.machine.shuffle(word, distance) for word in words]
        else:
            self.machine.publish(self.shared, lax.concatenate(words, 0))
            places = lax.concatenate([(self.threads ^ distance) + i * THREADS for i in range(len(words))], 0)
            both = self.machine.load(self.shared, places)
            theirs = [lax.slice(both, [i * THREADS], [(i + 1) * THREADS]) for i in range(len(words))]
        return structure.unflatten([_from_word(theirs.pop(0), x.dtype) if x.ndim else x for x in leaves])

    def _directed(self, rows: list[Any]) -> list[Any]:
        return rows[::-1] if self.plan.reverse else rows

    def _places(self, shape: tuple[int, ...], turns: Array, run: int) -> Array:
        """Flat indices into an array that may have size 1 along any axis."""
        plan, length = self.plan, shape[self.plan.axis]
        trajectory = lax.min(self.trajectory, jnp.int32(plan.trajectories - 1))
        start, later_trajectories = 0 * trajectory, 1
        for d in reversed(range(len(shape))):
            if d != plan.axis and shape[d] > 1:
                start += _digit(trajectory, later_trajectories, shape[d]) * math.prod(shape[d + 1 :])
            later_trajectories *= 1 if d == plan.axis else plan.shape[d]
        # A run is found by its first row, which has to stay aligned at the edges too.
        time = lax.clamp(jnp.int32(0), length - 1 - turns if plan.reverse else turns, jnp.int32(length - run))
        return _repeat(start, turns) + time * math.prod(shape[plan.axis + 1 :])


def _digit(number: Array, stride: int, base: int) -> Array:
    """`number // stride % base`, without the cost of allowing for negative numbers."""
    # Clearing the sign tells the compiler so. A cast would not do: Mosaic keeps a uint32 unsigned when it is cast back.
    return lax.rem(lax.div(number & jnp.int32(2**31 - 1), jnp.int32(stride)), jnp.int32(base))


def _repeat(row: Array, like: Array) -> Array:
    return lax.concatenate([row] * (like.size // THREADS), 0)


def _to_word(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32) if x.dtype == jnp.float32 else x.astype(jnp.int32)


def _from_word(word: Array, dtype: Any) -> Array:
    if dtype == jnp.bool_:
        return word != 0
    return lax.bitcast_convert_type(word, dtype) if dtype == jnp.float32 else word.astype(dtype)
