"""Parquet and Arrow files."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from jaxreturns.files.columns import Wanted
from jaxreturns.files.readers.source import GROUP, Source

PART_ROWS = 1 << 22


class Columnar(Source):
    """Either format may hold one Minari episode, in a folder named by its number, with a last row of padding."""

    def describe(self, names: list[str], layout: str) -> None:
        minari = self.path.parent.name.isdigit() and {"rewards", "terminations", "truncations"} <= set(names)
        self.grouped = minari and self.path.name.startswith("part-")
        self.names, self.layout = (
            names,
            f"{layout}, a folder an episode (Minari)" if self.grouped else f"{layout} table",
        )

    def read(self, names: Sequence[str], first_row: int, rows: int) -> Iterator[Any]:
        stored = [name for name in names if name != GROUP]
        tables = (pa.table(batch) for batch in self.batches(stored, first_row, rows) if batch.num_rows)
        if not self.grouped:
            yield from tables
            return
        for table, following in itertools.pairwise(itertools.chain(tables, [None])):
            assert table is not None
            table = table[:-1] if following is None else table
            yield table.append_column(GROUP, pa.repeat(int(self.path.parent.name), table.num_rows))

    @abc.abstractmethod
    def batches(self, names: list[str], first_row: int, rows: int) -> Iterator[Any]:
        """As `read`, but record batches of stored columns."""


class Parquet(Columnar):
    def look(self, wanted: Wanted) -> None:
        with pyarrow.parquet.ParquetFile(self.path) as file:
            self.describe(file.schema_arrow.names, "Parquet")
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        self.row_groups: dict[int, list[int]] = {}
        part = row = 0
        for group, size in enumerate(sizes):
            part = row if row - part >= PART_ROWS and not self.grouped else part
            self.row_groups.setdefault(part, []).append(group)
            row += size

    def parts(self) -> list[int]:
        return list(self.row_groups)

    def batches(self, names: list[str], first_row: int, rows: int) -> Iterator[Any]:
        # Buffered, so that a huge row group is not read whole.
        with pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(rows, self.row_groups[first_row], names, use_threads=False)


class Arrow(Columnar):
    def look(self, wanted: Wanted) -> None:
        with pa.OSFile(str(self.path)) as file:
            self.describe(pa.ipc.open_file(file).schema.names, "Arrow")

    def batches(self, names: list[str], first_row: int, rows: int) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(included_fields=[self.names.index(name) for name in names])
        with pa.OSFile(str(self.path)) as file:
            reader = pa.ipc.open_file(file, options=options)
            yield from map(reader.get_batch, range(reader.num_record_batches))
