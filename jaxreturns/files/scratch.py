"""Where tables wait between passes: a folder on disk or, for a data frame, memory."""

import contextlib
import dataclasses
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa


@dataclasses.dataclass(frozen=True)
class Shelved:
    """A handle on a table."""

    place: Path | pa.Table

    def load(self) -> pa.Table:
        if not isinstance(self.place, Path):
            return self.place
        with pa.memory_map(str(self.place)) as file:  # The table keeps the map alive, without an open file.
            return pa.ipc.open_stream(file).read_all()

    def discard(self) -> None:
        if isinstance(self.place, Path):
            self.place.unlink()


@dataclasses.dataclass(frozen=True)
class Scratch:
    folder: Path | None

    def shelve(self, table: pa.Table) -> Shelved:
        table = table.combine_chunks()
        if self.folder is None:
            return Shelved(table)
        # A task that runs twice must not write over the file of its other run.
        path = self.folder / f"{uuid.uuid4().hex}.rows"
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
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
