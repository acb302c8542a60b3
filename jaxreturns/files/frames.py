"""Data frames in and out, through narwhals."""

from collections.abc import Iterator, Sequence

import narwhals as nw
import pyarrow as pa
from narwhals.typing import IntoDataFrame

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.files.kept import as_json
from jaxreturns.files.readers.source import Source


class Frame(Source):
    layout = "data frame"

    def __init__(self, native: object) -> None:
        super().__init__("the frame")
        if isinstance(native, pa.RecordBatch | pa.RecordBatchReader):
            native = pa.table(native)
        try:
            frame = nw.from_native(native, pass_through=True)
        except nw.exceptions.DuplicateError as error:
            raise Refusal(f"the frame has columns of the same name. Rename them. {error}") from None
        if isinstance(frame, nw.LazyFrame):
            raise Refusal("the frame is lazy. Collect it first.")
        if not isinstance(frame, nw.DataFrame):
            raise Refusal(f"expected paths or a pandas, Polars or Arrow table, but got {type(native).__name__}.")
        self.frame = frame
        self.columns = {str(name): name for name in frame.columns}
        # pandas users often keep the episode and the step in the index.
        self.index = nw.maybe_get_index(frame)
        levels = [] if self.index is None else self.index.names
        self.names = [*self.columns, *(name for name in levels if isinstance(name, str) and name not in self.columns)]
        structs = [str(name) for name, dtype in frame.schema.items() if dtype == nw.Struct]
        self.note_inner(pa.schema({name: self._column(name).type for name in structs}))

    def read(self, names: Sequence[str], first_row: int, rows: int) -> Iterator[pa.Table]:
        yield pa.table({name: self._column(name) for name in names})

    def with_results(self, results: pa.Table) -> IntoDataFrame:
        """A new frame of the same library. It keeps its own `episode` and `step`."""
        backend, added = self.frame.implementation, []
        for name in results.column_names:
            if name != "reward" and name not in self.names:
                added.append(nw.from_arrow(results.select([name]), backend=backend)[name])
        return self.frame.with_columns(added).to_native()

    def _column(self, name: str) -> pa.Array | pa.ChunkedArray:
        if name not in self.columns and self.index is not None:
            return pa.array(self.index.get_level_values(name))
        series = self.frame.get_column(self.columns[name])
        try:
            return series.to_arrow()
        except pa.ArrowException:  # Objects of mixed types: as text, each cell is judged by itself.
            return as_json(series.to_list())
