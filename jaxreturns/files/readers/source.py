"""What every reader offers."""

import abc
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from jaxreturns.files.cells import pc
from jaxreturns.files.columns import Wanted

GROUP = "(group)"
"""The column of episode ids that a reader adds where the file is laid out by episode."""

BATCH_BYTES = 1 << 23
"""About how much a reader hands over at once."""


class Source(abc.ABC):
    """Steps of which only the columns' names are known so far. It holds nothing open, so it can go to a worker."""

    layout: str
    names: list[str]
    grouped = False
    """Whether it adds the column `GROUP`."""
    typed = True
    """False if every cell is text."""
    sparse = False
    """Whether a flag may be left out where it is not set."""
    padding_rows = 0
    """Rows that the format itself says are no steps."""
    decimal_commas: frozenset[str] = frozenset()
    """The columns in which 1,5 is a number and 1.500 is not."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.unfit: dict[str, str] = {}
        """What it holds that cannot be read as a column of steps, each with the reason."""
        self.inner: dict[str, tuple[str, str]] = {}
        """Fields of structs, which may be signs too: for a name such as `info.done`, its column and its field."""

    @abc.abstractmethod
    def read(self, names: Sequence[str], first_row: int, rows: int) -> Iterator[pa.Table]:
        """Tables of the named columns, of about `rows` rows or fewer, for the part that starts at `first_row`."""

    def note_inner(self, schema: pa.Schema) -> None:
        for column in schema:
            for field in column.type if pa.types.is_struct(column.type) else ():
                if (name := f"{column.name}.{field.name}") not in self.names:
                    self.inner[name] = (column.name, field.name)

    def read_with_inner(self, names: Sequence[str], first_row: int, rows: int) -> Iterator[pa.Table]:
        """As `read`, where some of the names may be `inner` ones."""
        fields = {name: self.inner[name] for name in names if name in self.inner}
        columns = dict.fromkeys(fields[name][0] if name in fields else name for name in names)
        for table in self.read(list(columns), first_row, rows):
            for name, (column, field) in fields.items():
                table = table.append_column(name, pc.struct_field(table[column], [field]))
            yield table

    def parts(self) -> list[int]:
        """The first row of each stretch that can be read by itself."""
        return [0]

    def locate(self, row: int) -> str:
        return f"{self.where}, row {row + 1}"


class FileSource(Source):
    def __init__(self, path: Path, wanted: Wanted) -> None:
        super().__init__(str(path))
        self.path = path
        self.look(wanted)

    @abc.abstractmethod
    def look(self, wanted: Wanted) -> None:
        """Find the layout and the columns' names."""

    def open_bytes(self) -> pa.NativeFile:
        return pa.input_stream(self.path, compression="gzip" if self.path.suffix.lower() == ".gz" else None)


def rows_at_once(rows: int, bytes_a_row: float) -> int:
    return max(1, min(rows, int(BATCH_BYTES / max(bytes_a_row, 1))))
