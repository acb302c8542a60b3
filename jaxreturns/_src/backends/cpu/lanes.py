"""A rule's sweep calls on one vector, for the two things that a lane can be.

Each call has a *carry*: a vector that holds the values that reach this vector from those solved before it.
"""

import abc
import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreturns._src.backends.cpu.code import Value
from jaxreturns._src.backends.cpu.operations import BOOL, Vectors
from jaxreturns._src.recurrence import Span


class Pick(NamedTuple):
    """A stretch of rows in a shift: it hands on `x` if it has `found` a row, and otherwise what it was handed."""

    x: Array
    found: Array

    def step(self, y: Array) -> Array:
        return jnp.where(self.found, self.x, y)

    def then(self, later: "Pick") -> "Pick":
        return Pick(self.step(later.x), self.found | later.found)


class Passage(NamedTuple):
    """A span that says where it is not cut. Processors mask an instruction by where it has an effect."""

    span: Span
    goes_on: Array

    def step(self, y: Array) -> Array:
        return jnp.where(self.goes_on, self.span.step(y), self.span.offset)

    def then(self, later: "Passage") -> "Passage":
        joined = self.span.then(later.span)._replace(offset=self.step(later.span.offset))
        return Passage(joined, self.goes_on & later.goes_on)


Link = Span | Pick | Passage


class Lanes(abc.ABC):
    vectors: Vectors
    carried: Vectors
    """For carries, which may be narrower."""
    places: Sequence[int]
    """Which of the entries that are neighbours in memory each lane has."""

    @abc.abstractmethod
    def solve(self, link: Link, carry: Value) -> tuple[Value, Value, Value]:
        """The value at each row and at the next, and the new carry."""

    @abc.abstractmethod
    def shift(self, x: Value, carry: Value) -> tuple[Value, Value]:
        """`x` at the next row, and the new carry."""

    def from_memory(self, x: Value) -> Value:
        return self.vectors.shuffle(x, x, self.places)

    def to_memory(self, x: Value) -> Value:
        return self.vectors.shuffle(x, x, np.argsort(self.places).tolist())

    def as_carry(self, initial: Value) -> Value:
        return self.vectors.shuffle(initial, initial, range(self.carried.lanes))


class Trajectories(Lanes):
    """A lane is a trajectory, and a vector is part of one row."""

    def __init__(self, vectors: Vectors) -> None:
        self.vectors, self.carried, self.places = vectors, vectors, range(vectors.lanes)

    def solve(self, link: Link, carry: Value) -> tuple[Value, Value, Value]:
        y = self.vectors.apply(type(link).step, link, carry)
        return y, carry, y

    def shift(self, x: Value, carry: Value) -> tuple[Value, Value]:
        return carry, x


class Rows(Lanes):
    """A lane is a row of one trajectory, and a vector is a few registers.

    Consecutive rows make a *segment*, and lie in the same lane of those registers, so that joining them takes no
    shuffle. Then each segment joins those 1, 2, 4... further on, takes the carry, and hands a value to its rows.
    """

    def __init__(self, vectors: Vectors, segments: int, reverse: bool) -> None:
        self.vectors, self.carried = vectors, Vectors(vectors.code, segments, vectors.precision)
        self.segments, self.rows, self.reverse = segments, vectors.lanes // segments, reverse
        self.places = [segment * self.rows + row for row in range(self.rows) for segment in range(segments)]

    def solve(self, link: Link, carry: Value) -> tuple[Value, Value, Value]:
        if isinstance(link, Span) and link.cut is not None:
            link = Passage(link._replace(cut=None), self.vectors.apply(operator.invert, link.cut))
        then, step = (functools.partial(self.carried.apply, f) for f in (type(link).then, type(link).step))
        rows = self._split(link)
        total = functools.reduce(lambda solved, row: then(row, solved), rows)
        nothing = self._no_rows(total)
        for level in range(self.segments.bit_length() - 1):
            total = then(total, jax.tree.map(functools.partial(self._ahead, by=1 << level), total, nothing))

        handed_on = step(total, carry)
        values = [self._ahead(handed_on, carry, by=1)]
        for row in rows[:-1]:
            values.append(step(row, values[-1]))
        return self._join([*values[1:], handed_on]), self._join(values), self._solved_last(handed_on)

    def shift(self, x: Value, carry: Value) -> tuple[Value, Value]:
        *others, handed_on = self._split(x)
        return self._join([self._ahead(handed_on, carry, by=1), *others]), self._solved_last(handed_on)

    def _split(self, link: Link | Value) -> list[Value]:
        """Each register, in the order that its rows are solved."""

        def register(row: int, x: Value) -> Value:
            return self.vectors.shuffle(x, x, range(row * self.segments, (row + 1) * self.segments))

        rows = [jax.tree.map(functools.partial(register, row), link) for row in range(self.rows)]
        return rows[::-1] if self.reverse else rows

    def _join(self, rows: list[Value]) -> Value:
        parts = rows[::-1] if self.reverse else rows
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.vectors.shuffle(a, b, range(2 * a.type.count)) for a, b in pairs]
        return parts[0]

    def _no_rows(self, like: Link) -> Value:
        """A stretch that hands on what it is handed."""
        if isinstance(like, Passage):
            return Passage(self._no_rows(like.span), self.carried.constant(1, BOOL))
        zeros = jax.tree.map(lambda x: x.type(None), like)
        if not isinstance(zeros, Span) or zeros.gain is None:
            return zeros
        return zeros._replace(gain=dataclasses.replace(zeros.gain, factor=self.carried.constant(1)))

    def _ahead(self, x: Value, beyond: Value, by: int) -> Value:
        """`x` as the segment that is solved `by` before has it."""
        if self.reverse:
            return self.carried.shuffle(x, beyond, range(by, by + self.segments))
        return self.carried.shuffle(beyond, x, range(self.segments - by, 2 * self.segments - by))

    def _solved_last(self, x: Value) -> Value:
        """That segment's entry, in every lane."""
        return self.carried.shuffle(x, x, [0 if self.reverse else self.segments - 1] * self.segments)
