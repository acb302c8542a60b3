"""Opening a set of files as one store of steps."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.files import links
from jaxreturns.files.chunks import Chunk, File, split
from jaxreturns.files.columns import Wanted, recognise
from jaxreturns.files.engine import Engine
from jaxreturns.files.readers import reader_for, reading
from jaxreturns.files.readers.source import GROUP


def look_at(paths: Sequence[Path], wanted: Wanted, engine: Engine) -> list[File]:
    """Read every header, so that a wrong file is refused before any long work."""
    files = list(engine.map("Opening", functools.partial(_look, wanted=wanted), list(enumerate(paths)), 64))
    for file in files:
        if differences := _meaning(file) ^ _meaning(files[0]):
            raise Refusal(
                f"{file.source.path} and {files[0].source.path} are laid out differently: only one of them has "
                f"{' and '.join(sorted(differences))}. Give them one at a time."
            )
    return files


def load(files: Sequence[File], scratch: Path, chunk_rows: int, engine: Engine) -> list[Chunk]:
    """Check every row and write it to scratch, as chunks whose pieces know their neighbours."""
    if not 1 <= chunk_rows <= 1 << 24:
        raise Refusal(f"--chunk-rows is {chunk_rows} but must be from 1 to {1 << 24}.")
    parts = [(file, first_row) for file in files for first_row in file.source.parts()]
    task = functools.partial(split, scratch=scratch, chunk_rows=chunk_rows)
    chunks = list(itertools.chain.from_iterable(engine.map("Reading", task, parts, 4)))
    if not chunks:
        raise Refusal(f"{files[0].source.path}: there are columns but no steps.")
    links.link(chunks, links.meet_neighbours)
    return chunks


def _look(numbered: tuple[int, Path], wanted: Wanted) -> File:
    number, path = numbered
    with reading(path):
        source = reader_for(path)(path, wanted)
    roles, kept = recognise(source.names, wanted, str(path))
    if source.grouped:
        roles["episode"] = GROUP
    if "env" in roles and "episode" not in roles:
        kept.setdefault(roles["env"], roles["env"])  # Episodes are then counted in each environment.
    return File(number, source, roles, kept)


def _meaning(file: File) -> set[str]:
    columns = {f"a column for {role}" for role in file.roles if role in ("episode", "env", "value", "start", "time")}
    return columns | ({"episodes in groups"} if file.source.grouped else set())
