"""A rule's sweep calls on one vector, for the two things that a lane can be.

Each call has a *carry*: a vector that holds, for each lane, the value that reaches it from earlier vectors.
"""

import abc
import dataclasses
from collections.abc import Sequence

import jax

from jaxreturns._src.backends.cpu.code import Value
from jaxreturns._src.backends.cpu.operations import BOOL, Vectors
from jaxreturns._src.recurrence import Span


class Lanes(abc.ABC):
    def __init__(self, vectors: Vectors, reverse: bool) -> None:
        self.vectors, self.reverse = vectors, reverse

    @abc.abstractmethod
    def solve(self, span: Span, carry: Value) -> tuple[Value, Value, Value]:
        """The two results of `Sweep.solve`, and the new carry."""

    @abc.abstractmethod
    def shift(self, x: Value, among: Value | None, carry: Value) -> tuple[Value, Value]:
        """The result of `Sweep.shift`, and the new carry."""


class Trajectories(Lanes):
    """A lane is a trajectory, and a vector is part of one row."""

    def solve(self, span: Span, carry: Value) -> tuple[Value, Value, Value]:
        y = self.vectors.apply(Span.step, span, carry)
        return y, carry, y

    def shift(self, x: Value, among: Value | None, carry: Value) -> tuple[Value, Value]:
        return carry, x if among is None else self.vectors.builder.select(among, x, carry)


class Rows(Lanes):
    """A lane is a row of one trajectory. Each lane joins those 1, 2, 4... further on, and then takes the carry."""

    def solve(self, span: Span, carry: Value) -> tuple[Value, Value, Value]:
        vectors = self.vectors
        nothing = jax.tree.map(lambda x: x.type(None), span)
        if nothing.gain is not None:
            nothing = nothing._replace(gain=dataclasses.replace(nothing.gain, factor=vectors.constant(1)))
        for distance in self._distances():
            later = jax.tree.map(lambda x, beyond, by=distance: self._ahead(x, by, beyond), span, nothing)
            span = vectors.apply(Span.then, span, later)
        y = vectors.apply(Span.step, span, carry)
        return y, self._ahead(y, 1, carry), self._handed_on(y)

    def shift(self, x: Value, among: Value | None, carry: Value) -> tuple[Value, Value]:
        builder = self.vectors.builder
        if among is not None:
            # `among` comes to say which lanes have found a row. The others take the carry in the end.
            for distance in self._distances():
                x = builder.select(among, x, self._ahead(x, distance, x))
                among = builder.or_(among, self._ahead(among, distance, self.vectors.constant(0, BOOL)))
            x = builder.select(among, x, carry)
        return self._ahead(x, 1, carry), self._handed_on(x)

    def _distances(self) -> Sequence[int]:
        return [1 << level for level in range(self.vectors.lanes.bit_length() - 1)]

    def _ahead(self, x: Value, by: int, beyond: Value) -> Value:
        """`x` as the lane that is solved `by` rows before has it."""
        lanes = self.vectors.lanes
        if self.reverse:
            return self.vectors.shuffle(x, beyond, range(by, by + lanes))
        return self.vectors.shuffle(beyond, x, range(lanes - by, 2 * lanes - by))

    def _handed_on(self, x: Value) -> Value:
        """The lane that is solved last, in every lane."""
        lanes = self.vectors.lanes
        return self.vectors.shuffle(x, x, [0 if self.reverse else lanes - 1] * lanes)
