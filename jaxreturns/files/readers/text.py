"""CSV and JSON lines, gzipped or not."""

import csv
import functools
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.csv

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.files.cells import pc
from jaxreturns.files.columns import Wanted
from jaxreturns.files.readers.source import Source

HEADER_WITHIN_LINES = 50
SAMPLE_BYTES = 1 << 20


def _open(source: Source) -> Any:
    return pa.input_stream(source.path, compression="gzip" if source.path.suffix.lower() == ".gz" else None)


class Csv(Source):
    layout, typed = "CSV table", False

    def look(self, wanted: Wanted) -> None:
        with io.TextIOWrapper(_open(self), "utf-8-sig", "replace") as file:
            sample = file.readlines(SAMPLE_BYTES)
        lines = sample[:HEADER_WITHIN_LINES]
        guesses = []
        for separator in ",;\t|":
            rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines]
            filled = [(number, row) for number, row in enumerate(rows) if any(map(str.strip, row))]
            for (number, row), (_, below) in zip(filled, [*filled[1:], *filled[-1:]], strict=True):
                has_reward = bool(wanted.candidates("reward", row))
                guesses.append(((has_reward, len(row), len(below) == len(row), -number), separator, row))
        if not guesses:
            raise Refusal(f"{self.path}: the file is empty.")
        # The header is the widest line that names a reward. Whatever stands above it is a title.
        (*_, above), self.separator, header = max(guesses, key=lambda guess: guess[0])
        self.header_lines, self.names = 1 - above, [name.strip() for name in header]
        self.has_rows = any(map(str.strip, sample[self.header_lines :]))
        if self.separator == ";":
            columns = itertools.zip_longest(*csv.reader(sample[self.header_lines :], delimiter=";"), fillvalue="")
            texts = zip(self.names, map("".join, columns), strict=False)
            self.decimal_commas = frozenset(name for name, text in texts if "," in text or "." not in text)

    def read(self, names: Sequence[str], first_row: int, rows: int) -> Iterator[Any]:
        if not self.has_rows:
            return
        ragged = []

        def on_ragged_row(row: Any) -> str:
            if not row.text.strip(f' \t"{self.separator}'):
                return "skip"
            ragged.append(row)
            return "error"

        places = [str(place) for place in range(len(self.names))]
        wanted = [places[self.names.index(name)] for name in names]
        # One more column tells an empty row from one that only lacks the cells we want.
        included = list(dict.fromkeys([*wanted, places[0], places[-1]]))
        try:
            with _open(self) as file:
                for batch in pyarrow.csv.open_csv(
                    file,
                    pyarrow.csv.ReadOptions(
                        use_threads=False, block_size=1 << 22, skip_rows=self.header_lines, column_names=places
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.separator, newlines_in_values=True, invalid_row_handler=on_ragged_row
                    ),
                    pyarrow.csv.ConvertOptions(
                        check_utf8=False, column_types=dict.fromkeys(included, pa.string()), include_columns=included
                    ),
                ):
                    filled = (pc.not_equal(pc.ascii_trim_whitespace(column), "") for column in batch.columns)
                    batch = batch.filter(functools.reduce(pc.or_, filled))
                    yield pa.table([batch[place] for place in wanted], names)
        except pa.ArrowInvalid:
            if not ragged:
                raise
            row = ragged[0]
            cause = "a separator inside a cell" if row.actual_columns > len(places) else "a file that was cut off"
            lacking = "".join(f", column {name!r}" for name in self.names[row.actual_columns :][:1])
            raise Refusal(
                f"{self.path}, row {row.number - self.header_lines}{lacking}: it has {row.actual_columns} cells "
                f"but the header has {len(places)}, as with {cause}: {row.text[:60]!r}."
            ) from None


class JsonLines(Source):
    def look(self, wanted: Wanted) -> None:
        first = next(self._records(), None)
        if first is None:
            raise Refusal(f"{self.path}: the file is empty.")
        self.names = list(first)
        self.batched = [name for name in wanted.candidates("reward", self.names) if isinstance(first[name], list)]
        self.layout = "JSON lines, a batch a line (RLlib)" if self.batched else "JSON lines, a step a line"

    def read(self, names: Sequence[str], first_row: int, rows: int) -> Iterator[Any]:
        steps = itertools.chain.from_iterable(self._steps(record, names) for record in self._records())
        while batch := list(itertools.islice(steps, min(rows, 1 << 16))):
            yield pa.table([_array(cells) for cells in zip(*batch, strict=True)], names)

    def _steps(self, record: dict[str, Any], names: Sequence[str]) -> Any:
        cells = [record.get(name) for name in names]
        rewards = record.get(self.batched[0]) if self.batched else None
        if not isinstance(rewards, list):
            return [cells]
        for name, column in zip(names, cells, strict=True):
            if isinstance(column, list) and len(column) != len(rewards):
                raise Refusal(f"{self.path}, column {name!r}: a line has {len(column)} for {len(rewards)} rewards.")
        return zip(*(column if isinstance(column, list) else [column] * len(rewards) for column in cells), strict=True)

    def _records(self) -> Iterator[dict[str, Any]]:
        with io.TextIOWrapper(_open(self), "utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.isspace():
                    continue
                try:
                    record = json.loads(line)
                except json.JSONDecodeError as error:
                    record = f"{error.msg} at character {error.pos + 1}"
                if not isinstance(record, dict):
                    raise Refusal(
                        f"{self.path}, line {number}: expected one whole JSON object a line, but got "
                        f"{str(record)[:60]!r}. Was the file cut off, or saved as a single document?"
                    )
                yield record


def _array(cells: Sequence[Any]) -> Any:
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):  # Mixed types: as text, each cell is judged by itself.
        return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())
