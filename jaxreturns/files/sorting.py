"""A sample sort for more rows than fit in memory, and the way back.

A sample gives *splitters*, which cut the sorted order into blocks of about equal size. Each chunk is sorted and cut at
the splitters, and each block is the sorted union of its share of every chunk. Every step is a task of its own.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxreturns.files import cells
from jaxreturns.files.cells import pc
from jaxreturns.files.chunks import CHUNK_BYTES, CHUNK_ROWS, Block
from jaxreturns.files.engine import Engine
from jaxreturns.files.episodes import Placed, place
from jaxreturns.files.scratch import Scratch, Shelved

SAMPLES_A_BLOCK = 64
MOST_SMALL_BLOCKS = 1024
"""The table of shares is chunks times blocks, so small chunks in a large store do not get blocks as small."""


class Share(NamedTuple):
    """The rows that one chunk and one block have in common."""

    shelved: Shelved
    part: int


@dataclasses.dataclass(frozen=True)
class Sorted:
    """Each row has gained "row", its place in the input, and "arrival", its place in its block before sorting."""

    blocks: list[Placed]
    sizes: np.ndarray
    """`sizes[chunk, block]` is how many rows they have in common."""

    def shares(self, results: Sequence[Shelved]) -> Iterator[list[Share]]:
        """For each chunk, where its results are, given each block's from `shelve_results`."""
        return _shares(results, self.sizes)


def sort(chunks: list[Placed], by: list[str], scratch: Scratch, chunk_rows: int, engine: Engine) -> Sorted:
    """Rows that tie keep the input's order."""
    steps = sum(placed.block.rows for placed in chunks)
    bytes_a_row = max(placed.block.edges.nbytes // 2 for placed in chunks)
    wanted_rows = max(chunk_rows, min(steps // MOST_SMALL_BLOCKS, CHUNK_ROWS))
    block_rows = max(1, min(wanted_rows, CHUNK_BYTES // bytes_a_row))
    rate = min(1, SAMPLES_A_BLOCK / block_rows)
    sample = pa.concat_tables(engine.map("Sampling", functools.partial(_sample, by, rate), chunks)).combine_chunks()
    spacing = round(rate * block_rows)
    splitters = sample.take(stable_order(sample.select(by))[spacing::spacing])

    runs, sizes = zip(*engine.map("Sorting", functools.partial(_cut, splitters, scratch), chunks), strict=True)
    sizes = np.stack(sizes)
    sizes = sizes[:, sizes.any(axis=0)]
    merge = functools.partial(_merge, by, scratch)
    blocks = list(engine.map("Merging", merge, _shares(runs, sizes.T), 2, total=sizes.shape[1]))
    for run in runs:
        run.discard()
    return Sorted(place(blocks, chunks[0].signs), sizes)


def shelve_results(results: pa.Table, block: pa.Table, sizes: np.ndarray, scratch: Scratch) -> Shelved:
    """A block's results with a part for each chunk, ready for `in_input_order`. `sizes` are those of its shares."""
    by_chunk = results.append_column("row", block["row"]).take(_inverse(block["arrival"].to_numpy()))
    return scratch.shelve(by_chunk, sizes[sizes > 0].tolist())


def in_input_order(shares: Sequence[Share], first_row: int) -> pa.Table:
    """One chunk's results."""
    results = _gather(shares)
    return results.drop_columns("row").take(_inverse(results["row"].to_numpy() - first_row))


def stable_order(keys: pa.Table) -> np.ndarray:
    """The order that sorts a table by all its columns.

    Where the keys and the row's number fit one integer, NumPy sorts that many times faster than Arrow does the columns.
    """
    if not len(keys):
        return np.zeros(0, np.int64)
    row_bits = len(keys).bit_length()
    packed, bits = np.arange(len(keys)), row_bits
    for column in keys.columns[::-1]:
        codes = _codes(cells.whole(column))
        width = int(codes.max()).bit_length()
        if bits + width > 63:
            return pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).to_numpy().view(np.int64)
        packed |= codes << bits
        bits += width
    packed.sort()
    return packed & ((1 << row_bits) - 1)


def _codes(column: pa.Array) -> np.ndarray:
    """Small whole numbers in the same order as the values."""
    if pa.types.is_integer(column.type):
        values = column.to_numpy().astype(np.int64, copy=False)
        lowest = values.min()
        if int(values.max()) - int(lowest) < 1 << 24:
            return values - lowest
    coded = column.dictionary_encode()
    return _inverse(pc.sort_indices(coded.dictionary).to_numpy())[coded.indices.to_numpy()]


def _sample(by: list[str], rate: float, placed: Placed) -> pa.Table:
    random, rows = np.random.default_rng(placed.first_row), placed.block.rows
    chosen = random.choice(rows, random.binomial(rows, rate), replace=False)
    return placed.load().select(by).take(chosen).append_column("row", pa.array(chosen + placed.first_row))


def _cut(splitters: pa.Table, scratch: Scratch, placed: Placed) -> tuple[Shelved, np.ndarray]:
    """A chunk, sorted, and the size of each block's share of it. The splitters are sorted along with its rows."""
    table, keys = placed.load(), splitters.drop_columns("row")
    # A splitter that ties with a row goes by which came first, so that one long episode is cut into blocks too.
    earlier = splitters["row"].to_numpy() < placed.first_row
    together = pa.concat_tables([keys.filter(earlier), table.select(keys.column_names), keys.filter(~earlier)])
    order = stable_order(together) - np.count_nonzero(earlier)
    is_a_row = (order >= 0) & (order < len(table))
    cuts = np.flatnonzero(~is_a_row) - np.arange(len(splitters))
    order = order[is_a_row]
    run = table.take(order).append_column("row", pa.array(order + placed.first_row))
    sizes = np.diff(cuts, prepend=0, append=len(table)).astype(np.int32)
    return scratch.shelve(run, sizes[sizes > 0].tolist()), sizes


def _merge(by: list[str], scratch: Scratch, shares: Sequence[Share]) -> Block:
    table = _gather(shares)
    order = stable_order(table.select(by))
    return Block.shelve(table.take(order).append_column("arrival", pa.array(order.astype(np.int32))), scratch)


def _shares(tables: Sequence[Shelved], sizes: np.ndarray) -> Iterator[list[Share]]:
    """For each row of `sizes`, the next part of every table that it has rows in."""
    taken = np.zeros(len(tables), int)
    for row in sizes:
        yield [Share(tables[at], int(taken[at])) for at in np.flatnonzero(row).tolist()]
        taken += row > 0


def _gather(shares: Sequence[Share]) -> pa.Table:
    return pa.concat_tables(share.shelved.load_part(share.part) for share in shares).combine_chunks()


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty(len(order), np.int64)
    inverse[order] = np.arange(len(order))
    return inverse
