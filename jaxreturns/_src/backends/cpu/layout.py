"""Cutting a shape into tasks. The outcome is a *plan*: a row of words that the compiled code reads.

Batch axes are merged where strides allow. The last is then the *columns*, and the others are *outer*. A task is a
*strip* of columns at one outer index, for all of time or, where that leaves cores idle, for a *chunk* of it.
A row's *turn* is the number of rows solved before it.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from jaxreturns._src.axes import Shape
from jaxreturns._src.backends.cpu import Access, queues
from jaxreturns._src.routine import Slot

STATE_BYTES = 1 << 15
"""A task's carries, which have to stay in the first cache."""
VECTORS_A_THREAD = 2048
"""With less work, a thread costs more to call on than it saves."""
TASKS_A_THREAD, VECTORS_A_TASK = 8, 1 << 15
"""Several tasks, if they are this long, let threads that are held up do fewer."""
NARROWEST_STRIP = 32
VISIT = 2
"""Rows that a vector of columns is taken through before the next. More would evict each other from the cache."""
SEGMENT_VECTORS, SEGMENTS_A_CHUNK = 512, 4
"""A chunk keeps a checkpoint after each segment."""
LONG_COLUMN = 1 << 15
"""A single column shorter than this is not worth compiling another loop for."""
MOST_ARRAYS = 512
MOST_STEPS = 2**31 - 1
"""Of one trajectory. Row numbers are int32."""

_REPEATED, _DENSE, _STRIDED = Access.REPEATED, Access.DENSE, Access.STRIDED


class Header(NamedTuple):
    """How a plan starts. Then come the arrays' strides in time and over the columns, and for each outer axis its
    size and their strides. The arrays are the operands and then the results."""

    arrays: int
    outer_axes: int
    length: int
    columns: int
    strip: int
    strips: int
    segment: int
    """Turns in a segment."""
    chunk: int
    """Segments in a chunk."""
    chunks: int
    visit: int
    tasks: int
    tasks_at_once: int
    threads: int
    state_bytes: int
    reach: int
    """Of a long window."""
    queue_bytes: int
    """For each thread, at the start of the workspace. Checkpoints follow."""


FIELD = Header(*range(len(Header._fields)))
"""The place of each word of the header."""


class Demands(NamedTuple):
    """What the layout needs to know of a compiled loop."""

    lanes: int
    carry_bytes: int
    """For one vector."""
    queues: int
    window: int


class Arrangement(NamedTuple):
    along_time: bool
    """Whether a lane is a row rather than a trajectory."""
    accesses: tuple[Access, ...]
    length: int
    time_strides: Sequence[int]
    batch: list[tuple[int, Sequence[int]]]
    """Each merged axis's size, and the arrays' strides along it."""


def arrange(
    shape: Shape, axis: int, strides: Sequence[Shape], slots: Sequence[Slot], scalars: Sequence[Access | None]
) -> Arrangement:
    """`strides` are each array's, in bytes, and 0 along an axis that it is broadcast over."""
    length, by_axis, batch = shape[axis], list(zip(*strides, strict=True)), []
    if length > MOST_STEPS:
        raise ValueError(f"A trajectory has {length:,} steps, and the most is {MOST_STEPS:,}. Solve it in chunks.")
    for dimension, size in enumerate(shape):
        if dimension == axis or size == 1:
            continue
        steps = by_axis[dimension]
        if batch and all(outer == inner * size for outer, inner in zip(batch[-1][1], steps, strict=True)):
            size *= batch.pop()[0]
        batch.append((size, steps))
    batch = batch or [(1, (0,) * len(strides))]

    # A size should not decide which loop is compiled, so a short [time, 1] goes the way of any other batch.
    may_be_wider = len(shape) == 2 and axis == 0 and length < LONG_COLUMN
    along_time = math.prod(shape[axis + 1 :]) == 1 and not may_be_wider
    lane_count, lane_strides = (length, by_axis[axis]) if along_time else batch[-1]
    accesses = []
    for scalar, step, (dtype, per_trajectory) in zip(scalars, lane_strides, slots, strict=True):
        if scalar or (along_time and per_trajectory):
            accesses.append(scalar or _REPEATED)
        elif step == dtype.itemsize or lane_count == 1:
            accesses.append(_DENSE)
        else:
            accesses.append(_STRIDED if step else _REPEATED)
    return Arrangement(along_time, tuple(accesses), length, by_axis[axis], batch)


def make_plan(arrangement: Arrangement, demands: Demands, cores: int) -> tuple[bytes, int, int]:
    """The plan, the bytes of workspace that it needs, and how many threads it can use."""
    along_time, _, length, time_strides, (*outer_axes, (columns, column_strides)) = arrangement
    lanes, vector_state, queue_count, window = demands
    outer = math.prod([size for size, _ in outer_axes])
    rows_a_vector, columns_a_vector = (lanes, 1) if along_time else (1, lanes)
    height, width = _ceil(length, rows_a_vector), _ceil(columns, columns_a_vector)  # In vectors, as is `strip`.
    vectors = outer * width * height
    threads = max(1, min(cores, vectors // VECTORS_A_THREAD))

    if along_time:
        tasks_wanted = threads * max(1, min(TASKS_A_THREAD, vectors // threads // VECTORS_A_TASK))
        strip = _ceil(width, _ceil(tasks_wanted, outer))
    else:
        widest = 1 if queue_count else STATE_BYTES // vector_state
        shares = min(_ceil(threads, outer), _ceil(columns, NARROWEST_STRIP))
        strip = _ceil(width, shares * _ceil(width, shares * widest))
    strips = _ceil(width, strip)

    segment, chunk, chunks = length, 1, 1
    # A checkpoint holds one trajectory's carries if lanes are rows, and a whole strip's if not.
    if outer * (width if along_time else strips) < threads and not queue_count:
        segment = SEGMENT_VECTORS * rows_a_vector
        chunk = max(SEGMENTS_A_CHUNK, _ceil(_ceil(length, segment), _ceil(threads, outer * strips)))
        chunks = _ceil(length, segment * chunk)

    tasks, reach = outer * strips * chunks, min(window - 1, length)
    threads, state_bytes = min(threads, tasks), vector_state * (1 if along_time else strip)
    queue_bytes = queue_count and queue_count * min(columns, columns_a_vector) * queues.queue_bytes(reach)
    header = Header(
        len(time_strides),
        len(outer_axes),
        length,
        columns,
        strip * columns_a_vector,
        strips,
        segment if chunks > 1 else length,
        chunk,
        chunks,
        length if along_time or strip == 1 else VISIT,
        tasks,
        max(1, tasks // (threads * TASKS_A_THREAD)),
        threads,
        state_bytes,
        reach,
        queue_bytes,
    )
    words = [*header, *time_strides, *column_strides]
    for size, steps in reversed(outer_axes):
        words += [size, *steps]
    checkpoints = tasks * chunk * state_bytes if chunks > 1 else 0
    return struct.pack(f"{len(words)}q", *words), threads * queue_bytes + checkpoints, threads


def dense_strides(shape: Shape, item_size: int) -> Shape:
    """Of a row-major array, and 0 along axes of size 1."""
    strides, step = [], item_size
    for size in reversed(shape):
        strides.append(0 if size == 1 else step)
        step *= size
    return tuple(reversed(strides))


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
