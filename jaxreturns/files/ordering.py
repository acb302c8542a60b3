"""Bringing steps into episode order where they are not, and their results back into the input's."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.files.chunks import CHUNK_BYTES, Block
from jaxreturns.files.engine import MOST_THREADS, Engine
from jaxreturns.files.episodes import Episodes, Placed, place
from jaxreturns.files.scratch import Scratch, Shelved

SORT_MEMORY = "350MB"
MOST_RUNS_IN_MEMORY = 1 << 20
"""With more runs of one id than this, sorting is how to learn whether an id comes back."""


class Order(NamedTuple):
    """What one block shows of the order of the steps."""

    runs: int
    keys_rise: bool
    restarts: bool


class Share(NamedTuple):
    """The results in a sorted block that belong to one chunk of the input."""

    shelved: Shelved
    start: int
    stop: int


def into_episode_order(chunks: list[Placed], scratch: Scratch, chunk_rows: int, engine: Engine) -> list[Placed]:
    """The same chunks if each key's rows are together and in order, or else sorted blocks."""
    signs = chunks[0].signs
    if not signs.key:
        return chunks
    orders = list(engine.map("Checking the order", _order, chunks))
    together = all(order.keys_rise for order in orders)
    if not together and sum(order.runs for order in orders) <= MOST_RUNS_IN_MEMORY:
        keys = pa.concat_tables(engine.map("Comparing ids", _run_keys, chunks))
        together = len(keys.group_by(signs.key, use_threads=False).aggregate([])) == len(keys)
    if together and not any(order.restarts for order in orders):
        return chunks

    sort = functools.partial(_sort, chunks, scratch=scratch, chunk_rows=chunk_rows, workers=engine.workers)
    if signs.ids and signs.has("step"):
        blocks = sort([*signs.key, "step"])
        if not any(order.restarts for order in engine.map("Checking the steps", _order, blocks)):
            return blocks
        # An id has one step twice, so it names several episodes, and only the input's order can part them.
        for placed in blocks:
            placed.block.shelved.discard()
    return chunks if together else sort([*signs.key, "row"])


def _order(placed: Placed) -> Order:
    episodes = Episodes(placed)
    tied, falls = np.ones(episodes.rows + 1, bool), False
    for name in placed.signs.key:
        falls = falls or bool((tied & episodes.compare("greater", name)).any())
        tied &= episodes.compare("equal", name)
    restarts = placed.signs.has("step") and bool(episodes.restarts.any())
    return Order(int(np.count_nonzero(~tied)), not falls, restarts)


def _run_keys(placed: Placed) -> pa.Table:
    episodes, key = Episodes(placed), placed.signs.key
    starts = episodes.changes(key)[:-1]
    starts[0] |= placed.before is None
    return episodes.table.select(key).filter(starts)


def _sort(chunks: list[Placed], by: list[str], scratch: Scratch, chunk_rows: int, workers: int) -> list[Placed]:
    """With DuckDB, which spills to the scratch folder. Each row gains its place in the input, as "row"."""
    import duckdb

    signs = chunks[0].signs
    names = [*signs.schema.names, "row"]
    # Some names are the user's, so the query goes by position.
    aliases = [f"c{position}" for position in range(len(names))]
    schema = pa.schema(zip(aliases, [*signs.schema.types, pa.int64()], strict=True))

    def batches() -> Iterator[pa.RecordBatch]:
        for placed in chunks:
            rows = np.arange(placed.first_row, placed.first_row + placed.block.rows)
            yield from pa.table([*placed.load().columns, rows], schema=schema).to_batches()

    settings = {"threads": str(min(workers, MOST_THREADS)), "temp_directory": ""}
    if scratch.folder is not None:
        settings |= {"temp_directory": str(scratch.folder / "sort"), "memory_limit": SORT_MEMORY}
    bytes_a_row = max(placed.block.edges.nbytes // 2 + 8 for placed in chunks)
    block_rows = max(1, min(chunk_rows, CHUNK_BYTES // bytes_a_row))
    try:
        with duckdb.connect(config=dict(settings)) as database:
            database.execute("SET enable_progress_bar = false")
            steps = database.from_arrow(pa.RecordBatchReader.from_batches(schema, batches()).__arrow_c_stream__())
            ordered = steps.order(", ".join(aliases[names.index(name)] for name in by))
            tables = (pa.table(batch.columns, names) for batch in ordered.to_arrow_reader(block_rows))
            return place([Block.shelve(table, scratch) for table in tables if len(table)], signs)
    except duckdb.Error as error:
        raise Refusal(f"the steps could not be sorted into episodes: {error}") from None


def deal(results: pa.Table, chunk_starts: np.ndarray, scratch: Scratch) -> tuple[Shelved, np.ndarray, np.ndarray]:
    """Shelve a sorted block's results by the chunk that each is for. Returns those chunks and their offsets too."""
    owners = np.searchsorted(chunk_starts, results["row"].to_numpy(), "right") - 1
    # On narrow integers a stable sort is a radix sort.
    order = np.argsort(owners.astype(np.min_scalar_type(len(chunk_starts))), kind="stable")
    counts = np.bincount(owners)
    present = np.flatnonzero(counts)
    return scratch.shelve(results.take(order)), present, np.append(0, np.cumsum(counts[present]))


class Dealt:
    """Every sorted block's results, ready to be gathered chunk by chunk."""

    def __init__(self, hands: Sequence[tuple[Shelved, np.ndarray, np.ndarray]]) -> None:
        self.hands = hands

    def shares(self, chunk: int) -> list[Share]:
        found = []
        for shelved, owners, offsets in self.hands:
            at = owners.searchsorted(chunk)
            if at < len(owners) and owners[at] == chunk:
                found.append(Share(shelved, int(offsets[at]), int(offsets[at + 1])))
        return found


def gather(shares: Sequence[Share], first_row: int) -> pa.Table:
    """One chunk's results, in its order."""
    # Each is copied at once, so that only one file is mapped at a time.
    parts = [share.shelved.load().take(np.arange(share.start, share.stop)) for share in shares]
    results = pa.concat_tables(parts).combine_chunks()
    order = np.empty(len(results), np.int64)
    order[results["row"].to_numpy() - first_row] = np.arange(len(results))
    return results.drop_columns("row").take(order)
