"""Handing rows from many tables to many tasks, each of which takes a share of every table."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxreturns.files.engine import Engine
from jaxreturns.files.scratch import Scratch, Shelved

MOST_SHARES_A_TASK = 128
"""On average. Beyond it, opening the shares costs more than copying them into fewer and larger ones."""
MAPPED_AT_ONCE = 16
"""A map brings in far more than a small share, so this bounds memory."""


class Share(NamedTuple):
    """The rows of one table that one task takes."""

    shelved: Shelved
    start: int
    stop: int
    is_last: bool


class Tile(NamedTuple):
    """What some neighbouring tasks take from some neighbouring tables."""

    shares: list[Share]
    sizes: np.ndarray
    first_task: int


def deal(tables: Sequence[Shelved], sizes: np.ndarray, scratch: Scratch, engine: Engine) -> Iterator[list[Share]]:
    """Each task's shares, in the tables' order. A table holds `sizes[table, task]` rows for each task in turn."""
    if np.count_nonzero(sizes) > MOST_SHARES_A_TASK * max(sizes.shape):
        tables, sizes = _regroup(tables, sizes, scratch, engine)
    return _shares(tables, sizes)


def gather(shares: Sequence[Share]) -> pa.Table:
    copies = []
    for first in range(0, len(shares), MAPPED_AT_ONCE):
        mapped = [share.shelved.load()[share.start : share.stop] for share in shares[first : first + MAPPED_AT_ONCE]]
        copies.append(pa.concat_tables(mapped).combine_chunks())
    return pa.concat_tables(copies).combine_chunks()


def release(shares: Sequence[Share]) -> None:
    """Discard the tables that no later task needs. Call it as results come in, not in a task, which may run again."""
    for share in shares:
        if share.is_last:
            share.shelved.discard()


def _shares(tables: Sequence[Shelved], sizes: np.ndarray) -> Iterator[list[Share]]:
    starts, ends = np.zeros(len(tables), int), sizes.sum(axis=1)
    for rows in sizes.T:
        stops = starts + rows
        yield [
            Share(tables[at], int(starts[at]), int(stops[at]), bool(stops[at] == ends[at]))
            for at in np.flatnonzero(rows).tolist()
        ]
        starts = stops


def _regroup(
    tables: Sequence[Shelved], sizes: np.ndarray, scratch: Scratch, engine: Engine
) -> tuple[list[Shelved], np.ndarray]:
    """The same rows in about as many tables, of which a task needs only the square root."""
    tiles = list(_tiles(tables, sizes))
    regrouped, new_sizes = [], np.zeros((len(tiles), sizes.shape[1]), sizes.dtype)
    for number, shelved in enumerate(engine.map("Regrouping", functools.partial(_by_task, scratch), tiles, 2)):
        tile = tiles[number]
        release(tile.shares)
        regrouped.append(shelved)
        new_sizes[number, tile.first_task : tile.first_task + tile.sizes.shape[1]] = tile.sizes.sum(axis=0)
    return regrouped, new_sizes


def _tiles(tables: Sequence[Shelved], sizes: np.ndarray) -> Iterator[Tile]:
    """Each is about as large as a table, however unevenly the rows are spread."""
    group_size, tile_rows = math.isqrt(len(tables)), sizes.sum(axis=1).max()
    for first in range(0, len(tables), group_size):
        group = slice(first, first + group_size)
        rows = sizes[group].sum(axis=0)
        tasks = np.flatnonzero(rows)
        tile_of_task = (np.cumsum(rows) - rows)[tasks] // tile_rows
        first_tasks = tasks[np.diff(tile_of_task, prepend=-1) > 0]
        tile_shares = _shares(tables[group], np.add.reduceat(sizes[group], first_tasks, axis=1))
        edges = itertools.pairwise([*first_tasks.tolist(), sizes.shape[1]])
        for shares, (start, stop) in zip(tile_shares, edges, strict=True):
            yield Tile(shares, sizes[group, start:stop], start)


def _by_task(scratch: Scratch, tile: Tile) -> Shelved:
    tables, tasks = tile.sizes.shape
    numbers = np.arange(tasks, dtype=np.min_scalar_type(tasks))  # NumPy sorts narrow integers in linear time.
    task_of_row = np.repeat(np.tile(numbers, tables), tile.sizes.ravel())
    return scratch.shelve(gather(tile.shares).take(np.argsort(task_of_row, kind="stable")))
