"""Windows too long for shifts: a queue of spans for each trajectory, at a constant cost a row.

Kept rows are taken in blocks of `reach`. A row's window is then the rows of its own block so far, whose summary
is kept up, and the start of the block before, for which every answer was worked out when that block was full.
Nothing is subtracted. The first block has none before it, but its first row is an end, which cuts.
"""

from typing import TypeVar

import jax
from llvmlite import ir

from jaxreturns._src.backends.cpu.code import WORD_BYTES, Code, Value, Word
from jaxreturns._src.backends.cpu.operations import Vectors
from jaxreturns._src.recurrence import Span, Window

Size = TypeVar("Size", Word, int)

ENTRY_BYTES = 4 * WORD_BYTES
"""An offset, a gain, a cut and a worth. A queue has `reach` entries, after one for its own bookkeeping."""


def queue_bytes(reach: Size) -> Size:
    return (reach + 1) * ENTRY_BYTES


def empty(queue: Word) -> None:
    queue[3] = 0


def push_lanes(
    vectors: Vectors, window: Window, wanted: Value, first: Word, step: Word, reach: Word, reverse: bool
) -> Value:
    """Push each `wanted` lane on its queue, at `first + step * lane`. Gives the vector of their windows' values."""
    code, builder, single = vectors.code, vectors.builder, Vectors(vectors.code, 1, vectors.precision)
    results = code.stack(vectors.lanes * WORD_BYTES)
    with code.loop(0, vectors.lanes) as turn:
        lane = code.word(vectors.lanes - 1) - turn if reverse else turn
        with builder.if_then(builder.extract_element(wanted, lane.value)):
            row = jax.tree.map(lambda x: single.repeat(builder.extract_element(x, lane.value)), window)
            value = _push(single, row, first + step * lane, reach)
            (results + lane * _size(value)).store(value)
    return results.load(_type(window.last))


def _push(single: Vectors, row: Window, queue: Word, reach: Word) -> Value:
    code, count = single.code, queue[3]
    entry = queue + (count + 1) * ENTRY_BYTES
    with code.either(count.equals(0)) as (first_of_block, later):
        with first_of_block:
            _write(code, queue, row.span)
        with later:
            _write(code, queue, single.apply(Span.then, row.span, _read(code, queue, row.span)))
    value = single.apply(Span.step, _read(code, queue, row.span), entry.at(3).load(_type(row.last)))

    _write(code, entry, row.span)
    entry.at(3).store(row.last)
    queue[3] = count + 1
    with code.when((count + 1).equals(reach)):
        _answer_block(single, row, queue, reach)
        empty(queue)
    return value


def _answer_block(single: Vectors, like: Window, queue: Word, reach: Word) -> None:
    """Replace each entry's worth with what it comes to at the start of the block, which is the last entry."""
    code = single.code
    _write(code, queue, like.span)
    with code.loop(1, reach) as done:
        entry = queue + (reach - done) * ENTRY_BYTES
        before = _read(code, queue, like.span)
        entry.at(3).store(single.apply(Span.step, before, entry.at(3).load(_type(like.last))))
        _write(code, queue, single.apply(Span.then, before, _read(code, entry, like.span)))


def _write(code: Code, entry: Word, span: Span) -> None:
    for place, part in enumerate(jax.tree.leaves(span)):
        entry.at(place).store(code.builder.extract_element(part, ir.IntType(32)(0)))


def _read(code: Code, entry: Word, like: Span) -> Span:
    parts, structure = jax.tree.flatten(like)
    elements = [entry.at(place).load(part.type.element) for place, part in enumerate(parts)]
    first = ir.IntType(32)(0)
    return structure.unflatten(
        [code.builder.insert_element(x, new, first) for x, new in zip(parts, elements, strict=True)]
    )


def _type(vector: Value) -> Value:
    """Windows and spans hold LLVM values here, where their annotations say arrays."""
    return vector.type


def _size(vector: Value) -> int:
    element = vector.type.element
    return element.width // 8 if isinstance(element, ir.IntType) else WORD_BYTES
