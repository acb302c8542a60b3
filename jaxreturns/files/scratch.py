"""Where tables wait between passes: a folder on disk or, for a data frame, memory."""

import contextlib
import dataclasses
import itertools
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa


@dataclasses.dataclass(frozen=True)
class Shelved:
    """A handle on a table."""

    place: Path | list[pa.Table]

    def load(self) -> pa.Table:
        if isinstance(self.place, list):
            return pa.concat_tables(self.place)
        with pa.memory_map(str(self.place)) as file:  # The table keeps the map alive, without an open file.
            return pa.ipc.open_file(file).read_all()

    def load_part(self, number: int) -> pa.Table:
        if isinstance(self.place, list):
            return self.place[number]
        # Read, not mapped: a map of each of many files would bring in far more than the parts.
        with pa.OSFile(str(self.place)) as file:
            return pa.Table.from_batches([pa.ipc.open_file(file).get_batch(number)])

    def discard(self) -> None:
        if isinstance(self.place, Path):
            self.place.unlink()


@dataclasses.dataclass(frozen=True)
class Scratch:
    folder: Path | None

    def shelve(self, table: pa.Table, sizes: Iterable[int] | None = None) -> Shelved:
        """With `sizes`, in parts of so many rows, which can be loaded one by one."""
        table = table.combine_chunks()
        edges = [0, len(table)] if sizes is None else [0, *itertools.accumulate(sizes)]
        parts = [table[start:stop] for start, stop in itertools.pairwise(edges)]
        if self.folder is None:
            return Shelved(parts)
        # A task that runs twice must not write over the file of its other run.
        path = self.folder / f"{uuid.uuid4().hex}.rows"
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            for part in parts:
                writer.write_table(part)
        return Shelved(path)


@contextlib.contextmanager
def working_folder(parent: Path | None) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=".jaxreturns-", dir=parent)).absolute()
    try:
        yield folder
    finally:
        # Renamed first, so that a task which is still running fails instead of adding files.
        with contextlib.suppress(OSError):
            folder = folder.rename(f"{folder}-done")
        shutil.rmtree(folder, ignore_errors=True)
